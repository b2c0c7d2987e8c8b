"""The splits that a checkpoint was trained on, and whether other examples are held out from them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.data.builtin import get_builtin_path
from iwae_dist.data.examples import Examples
from iwae_dist.data.source import Source
from iwae_dist.data.splits import read_given_splits, repeats_by_chance, split_sources
from iwae_dist.errors import UserError


def match_training_sources(checkpoint: Checkpoint, sources: Mapping[str, Source]) -> dict[str, Examples] | None:
    """`sources` in the checkpoint's own splits if they hold its training data, wherever it is stored now."""
    if not (split := checkpoint.header["split"]) or "train" not in sources:
        return None
    if split["is_builtin"] != sources["train"].is_builtin:
        sources = {**sources, "train": replace(sources["train"], is_builtin=split["is_builtin"])}
    sources = {name: source for name, source in sources.items() if name not in split["held_out_of_train"]}
    try:
        count, is_format_1 = checkpoint.data_config.validation, split["is_format_1"]
        splits = split_sources(sources, checkpoint.schema, count, split["held_out_of_train"], is_format_1)
    except UserError:
        return None
    return splits if splits["train"].digest == checkpoint.header["data"]["train"] else None


def label_rows(checkpoint: Checkpoint, examples: Examples) -> np.ndarray | None:
    """(n,): `train` or `validation` for the rows that the run has seen, else `test`. None if its data has moved."""
    if not (split := checkpoint.header["split"]):
        return None
    data = replace(checkpoint.data_config, validation_path=None, test_path=None)
    if split["is_builtin"] and not all(get_builtin_path(data, name).exists() for name in ("train", "test")):
        return None  # not worth a download
    try:
        splits = match_training_sources(checkpoint, read_given_splits(data, is_format_1=split["is_format_1"]))
    except UserError:
        return None
    if not splits or repeats_by_chance(splits["train"]):
        return None
    labels = np.full(len(examples), "test", object)
    for name in (name for name in ("validation", "train") if name in splits):
        seen = replace(splits[name], as_levels=examples.as_levels)  # hashed in the same form
        labels[np.isin(examples.row_hashes, seen.row_hashes)] = name
    return labels


def is_held_out(checkpoint: Checkpoint, examples: Examples) -> bool:
    """Whether it is certain that neither the checkpoint nor an ancestor of it was trained on any of `examples`."""
    if not (split := checkpoint.header["split"]):
        return False
    if examples.digest == checkpoint.header["data"]["test"]:
        return split["is_held_out"]
    if examples.row_hashes.max() < split["min_seen_hash"]:
        return True
    labels = None if checkpoint.header["parent"] else label_rows(checkpoint, examples)
    return labels is not None and not (labels == "train").any()
