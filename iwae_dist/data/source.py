"""An array of examples as it was stored, and the limits on its size."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from iwae_dist.data.table import Table, wrap_array, wrap_frame
from iwae_dist.errors import UserError
from iwae_dist.runtime.memory import get_memory_budget

MAX_EXAMPLES = 100_000_000
MAX_EXAMPLE_VALUES = 2**20
MAX_COMPRESSION_RATIO, MIN_RATIO_CHECK_BYTES = 200, 2**28  # real data stays far below; zeros reach 1,000
CHUNK_VALUES = 2**22  # converted at a time, so that a mapped file is never copied whole
TABLE_BYTES_PER_CELL = 40  # a table is held in memory, with its parsed and encoded forms
LEVEL_TOLERANCE = 0.07  # in 8-bit levels: the rounding of float16


def check_size(name: object, shape: tuple[int, ...], loaded_bytes: int = 0, stored_bytes: float = math.inf) -> None:
    """Call this before allocating. `loaded_bytes` is what reading will hold in memory."""
    if shape and (shape[0] > MAX_EXAMPLES or math.prod(shape[1:]) > MAX_EXAMPLE_VALUES):
        raise UserError(
            f"{name} has shape {shape}; the limit is {MAX_EXAMPLES} examples of {MAX_EXAMPLE_VALUES} values"
        )
    remedy = "use fewer rows, or save complete data as .npy, which is memory-mapped"
    if loaded_bytes > get_memory_budget():
        raise UserError(
            f"{name} needs {loaded_bytes / 1e9:.1f} GB, over the limit of {get_memory_budget() / 1e9:.1f}; {remedy}"
        )
    if loaded_bytes > max(MIN_RATIO_CHECK_BYTES, MAX_COMPRESSION_RATIO * stored_bytes):
        raise UserError(
            f"{name} expands to {loaded_bytes / 1e9:.1f} GB, over {MAX_COMPRESSION_RATIO} times its size; {remedy}"
        )


def to_tensor(values: Any) -> Tensor:
    """An array of any real dtype and byte order, as bytes or else as float64."""
    if isinstance(values, Tensor):
        return values if values.dtype == torch.uint8 else values.double()
    array = np.asarray(values)
    if array.dtype.kind not in "buif":
        raise UserError(f"expected real numbers, not {array.dtype} values")
    return torch.from_numpy(np.array(array, np.uint8 if array.dtype in (np.uint8, bool) else np.float64, order="C"))


class ValueSummary(NamedTuple):
    """What the numbers are, whatever their dtype. NaN counts as 0, except in `nan_row`."""

    low: float
    high: float
    is_integer: bool
    is_black_and_white: bool  # every value is 0 or 255
    is_level_fraction: bool  # every value is a multiple of 1/255
    nan_row: int | None
    infinite_row: int | None

    @property
    def is_unit(self) -> bool:
        return self.low >= 0 and self.high <= 1

    @property
    def is_bytes(self) -> bool:
        return self.is_integer and self.low >= 0 and self.high <= 255

    @property
    def is_bits(self) -> bool:
        return self.is_black_and_white or (self.is_unit and self.is_integer)

    @property
    def has_levels(self) -> bool:
        """Bytes, or bytes divided by 255."""
        return self.is_bytes or (self.is_unit and self.is_level_fraction and self.high > 0.5 / 255)


def summarize_values(chunks: Iterator[Tensor]) -> ValueSummary:
    """Over consecutive chunks (n, D) from `to_tensor`."""
    low, high, is_integer, is_black_and_white, is_level_fraction = math.inf, -math.inf, True, True, True
    first_rows: dict[str, int] = {}
    start = 0
    for chunk in chunks:
        if chunk.is_floating_point():
            if not chunk.sum().isfinite():
                for name, rows in [("nan", chunk.isnan().any(1)), ("infinite", chunk.isinf().any(1))]:
                    if rows.any():
                        first_rows.setdefault(name, start + int(rows.nonzero()[0]))
                chunk = chunk.nan_to_num(0, 0, 0)
            is_integer = is_integer and not chunk.frac().any()
            if is_level_fraction and not is_integer:
                is_level_fraction = bool((255 * chunk - (255 * chunk).round()).abs().max() <= LEVEL_TOLERANCE)
        is_black_and_white = is_black_and_white and bool(((chunk == 0) | (chunk == 255)).all())
        low, high, start = min(low, chunk.min().item()), max(high, chunk.max().item()), start + len(chunk)
    rows_found = first_rows.get("nan"), first_rows.get("infinite")
    return ValueSummary(low, high, is_integer, is_black_and_white, is_level_fraction, *rows_found)


@dataclass(eq=False)
class Source:
    name: str  # for messages
    array: np.ndarray  # (N, ...), perhaps memory-mapped
    file_names: list[str] | None = None  # of each row, for a directory of images
    notes: list[str] = field(default_factory=list)  # what the user should know about how it was read
    is_builtin: bool = False
    table: Table | None = None  # the cells that `array` holds as numbers
    column_index: list[int] | None = None  # once it is encoded: the table's column for each of the array's

    def __post_init__(self) -> None:
        if self.array.dtype.kind not in "buif":
            raise UserError(f"{self.name} holds {self.array.dtype} values, not real numbers")
        if not self.array.size:
            raise UserError(f"{self.name} is empty")
        if self.array.ndim < 2:
            raise UserError(f"{self.name} has shape {self.array.shape}, like labels; examples need (N, ...)")
        check_size(self.name, self.array.shape)
        self._mapped_file = getattr(self.array, "filename", None)
        self._status = os.stat(self._mapped_file) if self._mapped_file else None

    def __len__(self) -> int:
        return len(self.array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    def read_rows(self, rows: np.ndarray | slice) -> Tensor:
        """(n, values in a stored example), as `to_tensor` gives them."""
        self._check_unchanged()  # before, since a truncated mapping raises SIGBUS
        values = to_tensor(self.array[rows]).flatten(1)
        self._check_unchanged()
        return values

    def iterate_chunks(self) -> Iterator[Tensor]:
        step = CHUNK_VALUES // math.prod(self.shape)
        return (self.read_rows(slice(start, start + step)) for start in range(0, len(self), step))

    @cached_property
    def summary(self) -> ValueSummary:
        return summarize_values(self.iterate_chunks())

    def describe_row(self, row: int) -> str:
        return f"{self.file_names[row]} in {self.name}" if self.file_names else f"row {row} of {self.name}"

    def _check_unchanged(self) -> None:
        if self._mapped_file and (before := self._status):
            with suppress(FileNotFoundError):  # a file that was removed or replaced by a rename stays mapped as it was
                now = os.stat(self._mapped_file)
                if now.st_ino == before.st_ino and (now.st_size, now.st_mtime_ns) != (
                    before.st_size,
                    before.st_mtime_ns,
                ):
                    raise UserError(
                        f"{self.name} has changed while it was in use; restore it and run the command again"
                    )


def build_table_source(name: str, table: Table, notes: list[str] | None = None) -> Source:
    if not table.frame.size:
        raise UserError(f"{name} is empty")
    check_size(name, table.frame.shape)
    return Source(name, np.stack([cells.numbers for cells in table.cells], 1), notes=notes or [], table=table)


def wrap_data(name: str, data: Any) -> Source:
    """A DataFrame, a tensor or an array."""
    if hasattr(data, "iloc") and data.ndim == 2:
        return build_table_source(name, wrap_frame(data))
    if isinstance(data, Tensor):
        data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    return Source(name, np.asarray(data))


def get_table(source: Source) -> Table:
    if source.table:
        return source.table
    if source.array.ndim != 2:
        raise UserError(f"{source.name} has shape {source.array.shape}, but a table has two axes")
    check_size(source.name, source.array.shape, TABLE_BYTES_PER_CELL * source.array.size)
    return wrap_array(source.array)
