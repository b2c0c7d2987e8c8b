"""Imputing and sampling tables: what the model's methods, the commands and IWAEImputer share."""

import numpy as np
import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.data.examples import Examples, check_finite, derive_evaluation_keys
from iwae_dist.data.table_writer import FilledTable, build_table
from iwae_dist.estimators import posterior
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.model.iwae import IWAE

DEFAULT_K = 200


@torch.no_grad()
def impute_table(
    sampler: ImportanceSampler,
    examples: Examples,
    seed: int,
    hidden: Tensor | None = None,
    draw_count: int | None = None,
) -> list[FilledTable]:
    """The rows of `examples`, with their missing cells and those under `hidden` (n, D) filled in.

    That is one table of posterior means, or `draw_count` tables of samples.
    """
    model, schema, table = sampler.model, examples.schema, examples.source.table
    assert table and examples.source.column_index
    columns = dict(zip(examples.source.column_index, schema.modelled_columns, strict=True))
    # A cell outside its column's support is unobserved for the model, but it is not missing.
    mask = torch.from_numpy(np.stack([table.cells[index].is_missing[examples.rows] for index in columns], 1))
    mask = mask if hidden is None else mask | hidden
    values = np.zeros((draw_count or 1, *mask.shape))
    for index in mask.any(1).nonzero()[:, 0].split(sampler.round_rows) if mask.any() else ():
        x = examples.take(index).masked_fill(mask[index], torch.nan).to(model.device)
        key = derive_evaluation_keys(x, schema, seed)
        if draw_count:
            with rng.fork_generator(rng.derive_seed(seed, int(index[0])), model.device):
                imputed = posterior.sample_imputations(sampler, x, key, draw_count)
        else:
            imputed = posterior.impute(sampler, x, x.isnan(), key)[:, None]
        check_finite(imputed, "imputation", lambda position, index=index: examples.describe_row(int(index[position])))  # type: ignore[misc]
        values[:, index.numpy()] = schema.unstandardize(imputed).transpose(0, 1).cpu().numpy()
    if not draw_count:  # a mean outside the observed range is an extrapolation
        for position, column in enumerate(columns.values()):
            if column.low < column.high:
                values[..., position] = values[..., position].clip(column.low, column.high)
    return [FilledTable(table, examples.rows, columns, draw, mask.numpy()) for draw in values]


def to_table(model: IWAE, x: Tensor) -> FilledTable:
    """Model inputs (n, D) as a new table."""
    schema = model.schema
    return build_table(schema.columns, schema.unstandardize(x).cpu().numpy(), schema.is_named, schema.is_array)
