"""The rows that a command reads for a trained model, each with its split and its source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.checkpointing.training_data import is_held_out, label_rows, match_training_sources
from iwae_dist.config import DataConfig
from iwae_dist.data.examples import Examples, read_examples
from iwae_dist.data.readers import read_sources
from iwae_dist.data.schema import Schema
from iwae_dist.data.source import Source
from iwae_dist.data.splits import SPLITS, get_given_splits, read_given_splits, select_source, split_sources
from iwae_dist.errors import UserError


@dataclass(frozen=True)
class Selection:
    parts: dict[str, Examples]  # by split
    is_held_out: bool | None = None  # of the test part; None where that is unknown

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @cached_property
    def order(self) -> np.ndarray:
        """For each row in input order, its index in the concatenated parts."""
        sources = [part.source for part in self.parts.values()]
        source_index = np.concatenate([np.full(len(part), sources.index(part.source)) for part in self.parts.values()])
        return np.lexsort((np.concatenate([part.rows for part in self.parts.values()]), source_index))

    def locate(self, index: np.ndarray) -> Iterator[tuple[str, Examples, np.ndarray, np.ndarray]]:
        """For each part that holds some of the rows `index`: their positions in `index`, and in the part."""
        start = 0
        for split, part in self.parts.items():
            part_index = self.order[index] - start
            if len(positions := np.flatnonzero((part_index >= 0) & (part_index < len(part)))):
                yield split, part, positions, part_index[positions]
            start += len(part)

    def gather(self, index: np.ndarray, read: Callable[[Examples, Tensor, np.ndarray], Tensor]) -> Tensor:
        """`read(part, index in the part, positions in index)`, for the rows `index` in order."""
        located = [(part, torch.from_numpy(rows), positions) for _, part, positions, rows in self.locate(index)]
        return torch.cat([read(*item) for item in located])[np.concatenate([item[2] for item in located]).argsort()]

    def describe_row(self, index: int) -> str:
        _, part, _, part_index = next(self.locate(np.array([index])))
        return part.describe_row(part_index[0])

    def list_sources(self, count: int) -> list[tuple[str, str]]:
        """The first `count` rows' source row or file, and split."""
        sources = [("", "")] * count
        for split, part, positions, part_index in self.locate(np.arange(count)):
            names = part.source.file_names
            for position, row in zip(positions.tolist(), part.rows[part_index].tolist(), strict=True):
                sources[position] = (names[row] if names else str(row), split)
        return sources


def select_own_rows(checkpoint: Checkpoint, schema: Schema, data: DataConfig, split: str | None) -> Selection:
    """From the model's own data, which must be unchanged. The default is its test set."""
    if not (header := checkpoint.header["split"]):
        raise UserError("this model has no data of its own; name the examples with --data.path")
    split, is_format_1 = split or "test", header["is_format_1"]
    sources = read_given_splits(data, is_format_1=is_format_1, test_only=split == "test")
    held_out_of_train = [name for name in header["held_out_of_train"] if name not in sources]
    parts = _keep_split(
        split_sources(sources, schema, data.validation, held_out_of_train, is_format_1), split, "the model's data"
    )
    for name, part in parts.items():
        if part.digest != checkpoint.header["data"][name]:
            raise UserError(
                f"{part.source.name} has changed since training; to use it anyway, name it with --data.path"
            )
    return Selection(parts, header["is_held_out"])


def select_builtin_rows(checkpoint: Checkpoint, schema: Schema, data: DataConfig, split: str | None) -> Selection:
    """From a built-in set other than the model's own. The default is its test set."""
    split = split or "test"
    splits = split_sources(read_given_splits(data, test_only=split == "test"), schema, data.validation, ["validation"])
    return Selection(_keep_split(splits, split, data.name))


def select_file_rows(
    checkpoint: Checkpoint, schema: Schema, path: str, split: str | None, allow_nan: bool = False
) -> Selection:
    """From the user's file. The default is every row, or the test split of another file that has splits."""
    found, header = read_sources(Path(path)), checkpoint.header["split"] or {}
    is_format_1 = header.get("is_format_1", False)
    as_trained = read_sources(Path(path), True) if is_format_1 and Path(path).is_dir() else found
    if parts := match_training_sources(checkpoint, get_given_splits(as_trained, is_format_1)):
        parts = {name: replace(part, schema=schema) for name, part in parts.items()}
        is_own_test = "test" not in parts or parts["test"].digest == checkpoint.header["data"]["test"]
        return Selection(_keep_split(parts, split or "all", path), header["is_held_out"] if is_own_test else None)
    if len(found) > 1 and split:
        sources = get_given_splits(found, False)
        return Selection(
            {
                name: read_examples(source, schema, allow_nan=allow_nan)
                for name, source in _keep_split(sources, split, path).items()
            }
        )
    selection = _select_unsplit_rows(checkpoint, schema, select_source(found, "test", path), allow_nan)
    return replace(selection, parts=_keep_split(selection.parts, split or "all", path))


def _select_unsplit_rows(checkpoint: Checkpoint, schema: Schema, source: Source, allow_nan: bool) -> Selection:
    """Every row counts as a test row, except those that the model is known to have seen."""
    header = checkpoint.header["split"] or {}
    examples = read_examples(source, schema, allow_nan=allow_nan)
    as_trained = read_examples(source, schema, True, allow_nan) if header.get("is_format_1") else examples
    if header and as_trained.digest == checkpoint.header["data"]["test"]:
        if header["is_builtin"] and not checkpoint.data_config.test_path:  # with its own binarization
            as_trained = replace(as_trained, source=replace(source, is_builtin=True))
        return Selection({"test": as_trained}, header["is_held_out"])
    labels = label_rows(checkpoint, examples)
    if labels is None:
        return Selection({"test": examples}, is_held_out(checkpoint, examples) or None)
    parts = {name: examples.subset(labels == name) for name in SPLITS}
    return Selection(
        {name: part for name, part in parts.items() if len(part)}, None if checkpoint.header["parent"] else True
    )


def _keep_split[Part](parts: dict[str, Part], split: str, name: str) -> dict[str, Part]:
    if split != "all" and split not in parts:
        raise UserError(f"{name} has no {split} rows for this model, only {' and '.join(parts)} rows")
    return {key: parts[key] for key in SPLITS if key in parts and split in (key, "all")}
