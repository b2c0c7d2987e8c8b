"""What the commands that reuse a model share: the model, its rows, and checks on the output."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from iwae_dist.api.functions import call_factory, restore_model
from iwae_dist.atomic_io import check_output_path
from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.cli.files import check_not_input
from iwae_dist.config import Config
from iwae_dist.data.examples import Examples
from iwae_dist.data.schema import is_image
from iwae_dist.data.source import CHUNK_VALUES
from iwae_dist.data.table_writer import OUTPUT_SUFFIXES
from iwae_dist.errors import UserError, log_warning
from iwae_dist.evaluation.selection import Selection, select_builtin_rows, select_file_rows, select_own_rows
from iwae_dist.options import apply_options, check_effective

Options = Mapping[str, Any]
MAX_GRID_IMAGES, MAX_BLOCK_VALUES = 10_000, 2**26


class Command:
    """A checkpoint's model on a device, and the data that the options name."""

    def __init__(self, checkpoint: Checkpoint, options: Options, device: torch.device, seed: int) -> None:
        self.checkpoint, self.seed, self.config = checkpoint, seed, apply_options(Config(), options)
        check_effective(self.config)
        if len({"data.name", "data.path", "data.test_path"} & options.keys()) > 1:
            raise UserError("give the examples as one of --data.name, --data.path and --data.test_path")
        self.schema = checkpoint.schema.with_binarize(self.config.data.binarize)
        factory = self.config.model.factory
        self.model = restore_model(checkpoint, call_factory(factory, 0) if factory else None).to(device)

    def select_rows(self, split: str | None, allow_nan: bool = False) -> Selection:
        selection = self._select_rows(split, allow_nan)
        if os.environ.get("RANK", "0") == "0":
            for note in dict.fromkeys(note for part in selection.parts.values() for note in part.source.notes):
                log_warning(note)
        return selection

    def _select_rows(self, split: str | None, allow_nan: bool) -> Selection:
        given, stored = self.config.data, self.checkpoint.data_config
        root = given.root or (stored.root if stored.root and Path(stored.root).is_dir() else None)
        data = replace(stored, root=root, mirror=given.mirror)
        if path := given.path or given.test_path:
            return select_file_rows(self.checkpoint, self.schema, path, split, allow_nan)
        builtin = replace(data, name=given.name, path=None, validation_path=None, test_path=None)
        if "data.name" in self.config.explicit_keys and (builtin != data or not self.checkpoint.header["split"]):
            return select_builtin_rows(self.checkpoint, self.schema, builtin, split)
        return select_own_rows(self.checkpoint, self.schema, data, split)

    def check_output(self, name: str, *suffixes: str, inputs: tuple[str, ...] = ()) -> Path:
        path = check_output_path(name, *suffixes)
        for data in (self.config.data, self.checkpoint.data_config):
            check_not_input(path, [data.path, data.validation_path, data.test_path, *inputs])
        return path

    def check_image_or_array(
        self, name: str, image_count: int, inputs: tuple[str, ...] = (), may_be_table: bool = False
    ) -> Path:
        if may_be_table and self.schema.columns:
            return self.check_output(name, *OUTPUT_SUFFIXES, inputs=inputs)
        can_render = is_image(self.schema.shape) and image_count <= min(
            MAX_GRID_IMAGES, MAX_BLOCK_VALUES // self.model.size
        )
        return self.check_output(name, ".npy", *[".png"] * can_render, inputs=inputs)

    def split_blocks(self, count: int, examples_per_row: int = 1) -> Iterator[np.ndarray]:
        size = max(1, CHUNK_VALUES // (self.model.size * examples_per_row))
        return (np.arange(start, min(start + size, count)) for start in range(0, count, size))

    def read_inputs(self, selection: Selection, index: np.ndarray, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Model inputs and noise keys, on the device."""

        def read(part: Examples, part_index: Tensor, positions: np.ndarray) -> Tensor:
            x, key = part.get_inputs(part_index, self.seed, None if mask is None else mask[positions])
            return torch.cat([x.double(), key[:, None].double()], 1)

        table = selection.gather(index, read).to(self.model.device)
        return table[:, :-1].float(), table[:, -1].int()

    def to_images(self, x: Tensor) -> Tensor:
        return self.schema.unstandardize(x).unflatten(-1, self.schema.shape)
