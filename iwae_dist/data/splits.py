"""Settings to training, validation and test sets. The splits are the same for every run and seed."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch

from iwae_dist import rng
from iwae_dist.config import DataConfig
from iwae_dist.data.builtin import read_builtin
from iwae_dist.data.examples import Examples, read_examples
from iwae_dist.data.readers import UNSPLIT, read_sources
from iwae_dist.data.schema import Schema
from iwae_dist.data.source import Source
from iwae_dist.errors import UserError

SPLITS = ("train", "validation", "test")
MIN_TABLE_VALIDATION_ROWS = 50
HELD_OUT_FRACTION = 0.1
MIN_DISTINCT_FRACTION = 0.9
ENTROPY_PAIRS, ENTROPY_VALUES = 2000, 2**22  # the most pairs of rows, and values, that estimate a row's entropy


def read_given_splits(
    data: DataConfig, arrays: Mapping[str, Source] | None = None, is_format_1: bool = False, test_only: bool = False
) -> dict[str, Source]:
    """The splits that the user or a built-in set supplies. `train` holds the rows of any that are missing."""
    sources = dict(arrays or {})
    for split, path in [("validation", data.validation_path), ("test", data.test_path)]:
        if path and split not in sources:
            sources[split] = select_source(read_sources(Path(path), is_format_1), split, path)
    if "train" in sources or (test_only and "test" in sources):
        return sources
    if data.path:
        found = read_sources(Path(data.path), is_format_1)
        select_source(found, "train", data.path)
        return get_given_splits(found, is_format_1) | sources
    if data.name == "custom":
        raise UserError("this run's examples were arrays passed in Python; pass train_data, or --data.path")
    missing = [split for split in ("train", "test")[test_only:] if split not in sources]
    return sources | {split: read_builtin(data, split) for split in missing}


def get_given_splits(found: dict[str, Source], is_format_1: bool) -> dict[str, Source]:
    """A training file's sources by split. Format 1 ignored a file's own validation and test splits."""
    splits = {"train" if name == UNSPLIT or len(found) == 1 else name: source for name, source in found.items()}
    return {name: source for name, source in splits.items() if name == "train" or not is_format_1}


def select_source(found: dict[str, Source], split: str, path: str) -> Source:
    if len(found) > 1 and not found.keys() & {split, UNSPLIT}:
        raise UserError(f"{path} has no {split} split, only {' and '.join(found)}")
    return found.get(split) or found.get(UNSPLIT) or next(iter(found.values()))


def split_sources(
    sources: Mapping[str, Source],
    schema: Schema,
    validation_count: int,
    held_out_of_train: Collection[str],
    is_format_1: bool = False,
) -> dict[str, Examples]:
    """The given splits, and those named in `held_out_of_train`, which take rows of `train`."""
    splits = {split: read_examples(source, schema, is_format_1) for split, source in sources.items()}
    if "train" not in splits:
        return splits
    whole = splits["train"]
    remaining = np.arange(len(whole))
    is_by_value = bool(held_out_of_train) and not (is_format_1 or whole.source.is_builtin or repeats_by_chance(whole))
    is_by_value = is_by_value and len(np.unique(whole.row_hashes)) >= 3
    for split in (split for split in ("test", "validation") if split in held_out_of_train):
        if len(remaining) < 2:
            raise UserError(f"{whole.source.name} has too few examples to hold out a {split} set")
        count = max(1, len(remaining) // 10)
        if schema.columns and split == "validation":  # a table's own rows are imputed, so more of them are trained on
            count = min(count, max(MIN_TABLE_VALIDATION_ROWS, count // 2))
        count = min(count, validation_count) if split == "validation" else count
        if is_by_value:
            keys = whole.row_hashes[remaining]
            # A fixed threshold, so that a test row stays one whatever other rows the file gains.
            threshold = HELD_OUT_FRACTION if split == "test" else np.partition(keys, count - 1)[count - 1]
            distinct = np.unique(keys)  # each later split keeps at least one
            threshold = np.clip(threshold, distinct[0], distinct[-3 if split == "test" else -2])
        else:
            keys = rng.derive_keys(torch.arange(len(remaining)), "split", split).numpy()
            threshold = np.partition(keys, count - 1)[count - 1]
        splits[split], remaining = whole.subset(remaining[keys <= threshold]), remaining[keys > threshold]
    splits["train"] = whole.subset(remaining)
    return {split: splits[split] for split in SPLITS if split in splits}


def repeats_by_chance(examples: Examples) -> bool:
    """Whether equal rows are independent observations, as short rows of bits are, and not copies of one example."""
    _, distinct = np.unique(examples.row_hashes, return_index=True)  # in the order of the hashes, so shuffled
    if len(distinct) >= MIN_DISTINCT_FRACTION * len(examples):
        return False
    count = max(2, min(ENTROPY_PAIRS, ENTROPY_VALUES // len(examples.layout)))
    values = examples.read(torch.from_numpy(distinct[:count])).double().nan_to_num(math.pi)
    collision_rates = (values == values.roll(1, 0)).double().mean(0).clamp(min=1 / len(values))
    # With this many bits in a row, not even one pair in the set would be equal by chance.
    return bool(-collision_rates.log2().sum() < 2 * math.log2(len(examples)) + 4)
