"""The commands' outputs for a table model."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from iwae_dist.api.tables import DEFAULT_K, impute_table, to_table
from iwae_dist.cli.command import MAX_BLOCK_VALUES, Command
from iwae_dist.cli.files import MaskReader, write_output
from iwae_dist.data.table_writer import OUTPUT_SUFFIXES
from iwae_dist.errors import UserError
from iwae_dist.estimators.importance import ImportanceSampler

MAX_TABLE_CELLS = MAX_BLOCK_VALUES // 2  # an output table is built in memory


def write_new_table(command: Command, path: Path, blocks: Iterator[Tensor], row_count: int) -> None:
    if row_count * command.model.size > MAX_TABLE_CELLS:
        raise UserError(f"--n must be at most {MAX_TABLE_CELLS // command.model.size} for this table")
    table = to_table(command.model, torch.cat(list(blocks)))
    write_output(path, table.render(path.suffix.lower(), escapes_names=True))


def write_imputed_tables(
    command: Command,
    out: str,
    n: int | None,
    k: int | None,
    split: str | None,
    mask: str | None,
    draw_count: int | None,
) -> None:
    """By default every row of the table: that of --data.path, or else the one that the model was trained on."""
    stem, suffix = os.path.splitext(out)
    names = [f"{stem}-{index + 1}{suffix}" for index in range(draw_count)] if draw_count and draw_count > 1 else [out]
    paths = [command.check_output(name, *OUTPUT_SUFFIXES, inputs=(mask or "",)) for name in names]
    selection = command.select_rows(split or "all")
    first, *others = selection.parts.values()
    if any(part.source is not first.source for part in others):
        raise UserError("this model's data is in several tables; choose one with --data.path or --split")
    rows = np.sort(np.concatenate([part.rows for part in selection.parts.values()]))[:n]
    if len(paths) > 1 and len(paths) * len(rows) * command.model.size > 8 * MAX_TABLE_CELLS:
        raise UserError(
            f"--num_imputations must be at most {8 * MAX_TABLE_CELLS // (len(rows) * command.model.size)} here"
        )
    hidden = (
        MaskReader(mask, command.schema, selection, len(rows), command.seed).read(np.arange(len(rows)))
        if mask
        else None
    )
    sampler = ImportanceSampler(command.model, k or DEFAULT_K)
    tables = impute_table(sampler, replace(first, rows=rows), command.seed, hidden, draw_count)
    for path, table in zip(paths, tables, strict=True):
        write_output(path, table.render(suffix.lower()))
