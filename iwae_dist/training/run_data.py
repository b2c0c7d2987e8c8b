"""A run's schema and splits: inferred from the data, or taken from the checkpoint that it continues or starts from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.checkpointing.training_data import is_held_out, match_training_sources
from iwae_dist.config import Config
from iwae_dist.data.examples import Examples, to_model_input
from iwae_dist.data.schema import OUTLIER_LIMIT, Schema, infer_schema, infer_table_schema, is_tabular
from iwae_dist.data.source import Source
from iwae_dist.data.splits import SPLITS, read_given_splits, repeats_by_chance, split_sources
from iwae_dist.errors import UserError
from iwae_dist.options import apply_options

STATISTICS_VALUES = 2**23  # the data's location, scale and mean come from about this many values
MAX_TEST_DEVIATION = 1e12  # in scales from the location; beyond it, a squared error overflows float32
MAX_CACHED_DATA_SETS = 3
SPLIT_SETTINGS = ("validation", "validation_path", "test_path")


class RunData(NamedTuple):
    settings: dict[str, Any]  # those that the data decides, with no `auto` left
    schema: Schema
    splits: dict[str, Examples]
    split_header: dict[str, Any]  # the `split` of a checkpoint's header
    notes: list[str]
    mean: torch.Tensor  # (D,): of the training examples, as model inputs


class DataCache:
    """The data of the last few runs, so that the runs of a grid read it once and share it on the device."""

    def __init__(self) -> None:
        self.entries: dict[str, RunData] = {}

    def load(
        self,
        config: Config,
        schema: Schema | None,
        own: Checkpoint | None,
        parent: Checkpoint | None,
        device: torch.device,
    ) -> RunData:
        data_keys = sorted(key for key in config.explicit_keys if key.startswith("data."))
        bases = [
            base and (base.header["data"], base.header["split"], base.header["schema"], base.header["parent"])
            for base in (own, parent)
        ]
        key = repr((config.data, data_keys, config.model.likelihood, config.init, schema and schema.shape, bases))
        data = self.entries.pop(key, None) or load_run_data(config, {}, schema, own, parent, device)
        self.entries = dict([*self.entries.items(), (key, data)][-MAX_CACHED_DATA_SETS:])
        return data


def load_run_data(
    config: Config,
    arrays: Mapping[str, Source],
    schema: Schema | None,
    own: Checkpoint | None,
    parent: Checkpoint | None,
    device: torch.device,
    has_test: bool = True,
) -> RunData:
    """`own` is a checkpoint of this run, and `parent` the one that it starts from. `schema` is a user's model's."""
    is_format_1 = bool(own and own.header["split"]["is_format_1"])
    if parent and parent.header["split"] and _is_parents_data(config, arrays, parent):
        config, is_format_1 = _inherit_split_settings(config, parent), parent.header["split"]["is_format_1"]
    elif own and own.header["parent"] and not own.header["split"]["is_builtin"]:  # its parent may be gone by now
        config = _inherit_split_settings(config, own)
    sources = read_given_splits(config.data, arrays, is_format_1)
    if "validation" in sources and "data.validation" in config.explicit_keys and not own:
        raise UserError(f"data.validation has no effect here: {sources['validation'].name} is the validation set")

    base = own or parent
    schema = (
        _inherit_schema(config, sources["train"], base, bool(own))
        if base
        else _infer_schema(config, sources["train"], schema)
    )
    held_out_of_train = [split for split in SPLITS if split not in sources and (has_test or split != "test")]
    splits = split_sources(sources, schema, config.data.validation, held_out_of_train, is_format_1)
    if not base and schema.kind in ("reals", "table"):
        schema = schema.fit_scale(splits["train"].read(splits["train"].sample_index(STATISTICS_VALUES)))
    notes = [note for source in dict.fromkeys(part.source for part in splits.values()) for note in source.notes]
    if schema.scale is not None:
        splits = _limit_outliers(splits, schema, notes)

    likelihood = schema.likelihood if config.model.likelihood == "auto" else config.model.likelihood
    settings = {f"data.{name}": getattr(config.data, name) for name in SPLIT_SETTINGS}
    settings |= {"model.likelihood": likelihood, "data.binarize": schema.binarize}
    rules = {"is_format_1": is_format_1, "held_out_of_train": held_out_of_train}
    header = own.header["split"] if own else _describe_split(splits, parent) | rules
    index = splits["train"].sample_index(STATISTICS_VALUES)
    mean = to_model_input(splits["train"].take(index), index, "none").mean(0)
    mean = torch.zeros_like(mean) if schema.columns else mean  # a table is centred, and an index has no mean
    splits = {split: examples.to(device, config.data.device_gb) for split, examples in splits.items()}
    return RunData(settings, schema, splits, header, notes, mean)


def _infer_schema(config: Config, train: Source, declared: Schema | None) -> Schema:
    data, likelihood = config.data, config.model.likelihood
    if likelihood == "mixed" or (likelihood == "auto" and is_tabular(train)):
        if data.shape:
            raise UserError("data.shape has no effect here: the examples are the rows of a table")
        return infer_table_schema(train, data.columns, data.header).with_binarize(data.binarize)
    for key in config.explicit_keys & {"data.columns", "data.header"}:
        raise UserError(f"{key} has no effect here: it needs model.likelihood mixed")
    schema = infer_schema(train, config.model.likelihood, config.data.binarize, config.data.shape)
    if declared and declared.shape != schema.shape:  # a user's modules take the shape that they declare
        return replace(schema, shape=declared.shape, channels_last=False)
    return schema


def _inherit_schema(config: Config, train: Source, base: Checkpoint, is_resumed: bool) -> Schema:
    schema, data = base.schema, config.data
    if data.shape and "data.shape" in config.explicit_keys:
        schema.get_layout(data.shape, "data.shape")  # refuses a shape that contradicts the stored one
    for key in config.explicit_keys & {"data.columns", "data.header"} if not is_resumed else ():
        raise UserError(f"{key} has no effect here: the columns are those of --init")
    if is_resumed:  # format 1 accepted data.binarize with any likelihood
        return schema.with_binarize(data.binarize) if schema.likelihood == "bernoulli" else schema
    if data.binarize == "auto" and train.is_builtin and (schema.kind, schema.binarize) == ("bits", "none"):
        return schema.with_binarize("dynamic")
    return schema.with_binarize(data.binarize)


def _is_parents_data(config: Config, arrays: Mapping[str, Source], parent: Checkpoint) -> bool:
    sources = read_given_splits(config.data, arrays, parent.header["split"]["is_format_1"])
    return match_training_sources(parent, sources) is not None


def _inherit_split_settings(config: Config, parent: Checkpoint) -> Config:
    settings = {f"data.{name}": getattr(parent.data_config, name) for name in SPLIT_SETTINGS}
    return apply_options(
        config, {key: value for key, value in settings.items() if value and key not in config.explicit_keys}, False
    )


def _limit_outliers(splits: dict[str, Examples], schema: Schema, notes: list[str]) -> dict[str, Examples]:
    """One outlier would decide the gradient or the best epoch, so it is clipped there. Test values never are."""
    limited = {}
    for split, examples in splits.items():
        chunks = (
            (schema.standardize(examples.read(index)) * schema.is_numeric).nan_to_num().abs().amax(1)
            for index in examples.iterate_index()
        )
        deviations = torch.cat(list(chunks))
        name = examples.describe_row(int(deviations.argmax()))
        if split == "test" and deviations.max() > MAX_TEST_DEVIATION:
            raise UserError(
                f"{name} is too far from the training data to score: {deviations.max():.3g} times its scale"
            )
        if count := int((deviations > OUTLIER_LIMIT).sum()):
            effect = "they can dominate the test NLL" if split == "test" else "they are clipped there"
            notes.append(
                f"{count} {split} rows, such as {name}, lie over {OUTLIER_LIMIT:g} scales from the location; {effect}"
            )
        limited[split] = replace(examples, schema=schema, limit=np.inf if split == "test" else OUTLIER_LIMIT)
    return limited


def _describe_split(splits: dict[str, Examples], parent: Checkpoint | None) -> dict[str, Any]:
    train, validation, test = splits["train"], splits["validation"], splits.get("test")
    shared_count, min_seen_hash = 0, 0.0
    if not (train.source.is_builtin and test and test.source.is_builtin) and not repeats_by_chance(train):
        shared_count = int(np.isin(test.row_hashes, train.row_hashes).sum()) if test else 0
        min_seen_hash = float(min(train.row_hashes.min(), validation.row_hashes.min()))
    if parent:
        min_seen_hash = min(min_seen_hash, (parent.header["split"] or {}).get("min_seen_hash", 0.0))
    first_row = train.read(torch.zeros(1, dtype=torch.long))
    is_constant = torch.stack([(train.read(index) == first_row).all(0) for index in train.iterate_index()]).all(0)
    return {
        "is_builtin": train.source.is_builtin,
        "is_held_out": not shared_count and (not parent or not test or is_held_out(parent, test)),
        "test_rows_in_training": shared_count,
        "min_seen_hash": min_seen_hash,
        "constant_dimensions": int(is_constant.sum()),
    }
