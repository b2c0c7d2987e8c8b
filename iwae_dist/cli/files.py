"""The commands' own files: masks in; arrays, images and tables out."""

import csv
import io
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.atomic_io import get_existing_parent, open_atomic, write_atomic
from iwae_dist.data.readers import read_mask
from iwae_dist.data.schema import Schema
from iwae_dist.data.source import to_tensor
from iwae_dist.errors import UserError
from iwae_dist.evaluation.selection import Selection


class MaskReader:
    """`--mask`, for the rows of a selection."""

    def __init__(self, name: str, schema: Schema, selection: Selection, count: int, seed: int) -> None:
        self.name, self.schema, self.selection, self.seed = name, schema, selection, seed
        self.array: np.ndarray | None = None
        if name in ("top", "bottom", "left", "right"):
            mask = torch.zeros(schema.shape, dtype=torch.bool)
            axis = -2 if name in ("top", "bottom") and mask.ndim > 1 else -1
            mask.tensor_split(2, axis)[name in ("bottom", "right")].fill_(True)
            self.array = mask[None].numpy()
        elif name != "random":
            array = read_mask(Path(os.path.expanduser(name)))
            self.array = array[None] if schema.is_one_mask(array.shape) else array
            schema.get_layout(self.array.shape[1:], f"the mask {name}")
            if 1 < len(self.array) < count:
                raise UserError(f"the mask {name} has {len(self.array)} rows, for {count} examples")

    def read(self, index: np.ndarray) -> Tensor:
        """(n, D): true where a value is hidden."""
        if self.array is None:
            keys = rng.derive_keys(torch.from_numpy(index), self.seed, "mask")
            return rng.sample_uniform(keys, math.prod(self.schema.shape)) < 0.5
        rows = index if len(self.array) > 1 else index * 0
        sources = {part.source for part in self.selection.parts.values()}
        if len(sources) == 1 and len(self.array) == len(*sources):  # a row for each row of the file
            rows = self.selection.gather(
                index, lambda part, part_index, _: torch.from_numpy(part.rows)[part_index]
            ).numpy()
        return (to_tensor(self.array[rows]) != 0).flatten(1)[:, self.schema.get_layout(self.array.shape[1:], self.name)]


def check_not_input(output: Path, inputs: Iterable[str | None]) -> None:
    for path in (Path(os.path.expanduser(name)) for name in inputs if name):
        if (
            path.exists()
            and output.exists()
            and (output.samefile(path) or (output.suffix.lower() == ".png" and _is_data_image(output, path)))
        ):
            raise UserError(f"the output {output} would overwrite an input")


def _is_data_image(image: Path, directory: Path) -> bool:
    """A run directory's images are not data, even inside the data's directory."""
    is_inside = image.resolve().is_relative_to(directory.resolve()) or image.absolute().is_relative_to(
        directory.absolute()
    )
    return is_inside and not (image.parent / "run.json").exists()


def write_output(path: Path, content: bytes) -> None:
    write_atomic(path, content)
    print(path)


def write_array(path: Path, blocks: Iterator[Tensor], row_count: int) -> None:
    """`row_count` rows as an .npy file, with one block in memory at a time."""
    arrays = (block.cpu().numpy() for block in blocks)
    first = next(arrays)
    byte_count, free = row_count * first[0].nbytes, shutil.disk_usage(get_existing_parent(path)).free
    if byte_count > free:
        raise UserError(f"{path} needs {byte_count / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} free; lower --n")
    with open_atomic(path) as file:
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": (row_count, *first.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        for array in chain([first], arrays):
            file.write(np.ascontiguousarray(array, first.dtype).data)
    print(path)


def write_table(path: Path, selection: Selection, count: int, columns: dict[str, Sequence[str]]) -> None:
    """A row for each example: its index, `columns`, its source row or file, and its split."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["index", *columns, "source", "split"])
    for index, (source, split) in enumerate(selection.list_sources(count)):
        is_formula = source.lstrip().startswith(("=", "+", "-", "@"))  # as a spreadsheet would read it
        writer.writerow([index, *(column[index] for column in columns.values()), "./" * is_formula + source, split])
    write_atomic(path, text.getvalue())
