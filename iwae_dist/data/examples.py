"""Rows of a source, read by a schema: flat and channels first, as 8-bit levels or float32."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.data.columns import encode_cells, match_columns
from iwae_dist.data.schema import Schema, find_colour_rows
from iwae_dist.data.source import CHUNK_VALUES, Source, get_table
from iwae_dist.errors import UserError


def to_model_input(values: Tensor, key: Tensor, binarize: str) -> Tensor:
    """Values (b, D) as `Examples.take` gives them, and a key for each row -> what the model sees."""
    x = values.float() / 255 if values.dtype == torch.uint8 else values
    if binarize == "none":
        return x
    threshold = 0.5 if binarize == "threshold" else rng.sample_uniform(key, x.shape[-1])
    return (x - threshold).ceil().abs()  # x > threshold; compiled CPU code is slow to write booleans


def derive_evaluation_keys(x: Tensor, schema: Schema, seed: int) -> Tensor:
    """Model inputs (n, D) -> (n,). They follow from the values, so no score depends on a row's index or its batch."""
    if schema.kind in ("grey", "levels"):  # the last bit of a division by 255 depends on the device
        x = (255 * x).round()
    return rng.derive_keys(rng.hash_rows(x), seed, "evaluation")


def check_finite(outputs: Tensor, noun: str, describe_row: Callable[[int], str]) -> Tensor:
    """`outputs` (n, ...), or an error that names the first example whose output is not finite."""
    if len(rows := (~outputs.isfinite()).reshape(len(outputs), -1).any(1).nonzero()):
        raise UserError(
            f"{describe_row(int(rows[0]))} has no finite {noun}: its values are too far from the training data"
        )
    return outputs


@dataclass(frozen=True, eq=False)
class Examples:
    source: Source
    schema: Schema
    rows: np.ndarray  # the rows of `source` that belong to this set
    layout: Tensor  # from `Schema.get_layout`
    divisor: int
    as_levels: bool  # held as bytes, a quarter of the memory
    is_format_1: bool = False  # a format-1 run's own split, whose pixels and noise follow from the row index
    limit: float = math.inf  # standardized values are clipped to it
    resident: Tensor | None = None  # all of them, on the device

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_likelihood(self) -> bool:
        return self.schema.kind != "grey" or self.source.summary.is_bits

    def describe_row(self, index: int) -> str:
        return self.source.describe_row(int(self.rows[index]))

    def read(self, index: Tensor) -> Tensor:
        """(n,) -> (n, D) uint8 levels, or float64 values in the data's units: the same however they were stored."""
        values = self.source.read_rows(self.rows[index.cpu().numpy()])
        if values.shape[1] != len(self.layout) or not self.layout.equal(torch.arange(len(self.layout))):
            values = values[:, self.layout]
        if self.schema.columns:
            return values + 0.0
        if not self.as_levels:
            return values.double().nan_to_num() / self.divisor + 0.0  # the addition turns -0.0 into 0.0
        if values.dtype == torch.uint8:
            return values * (255 // self.divisor)
        return (values.nan_to_num() * (255 / self.divisor)).round().to(torch.uint8)

    def take(self, index: Tensor) -> Tensor:
        """(n,) -> (n, D) uint8 levels or standardized float32 values, on the device if the set is resident."""
        if self.resident is not None:
            return self.resident.index_select(0, index.to(self.resident.device))
        values = self.read(index)
        if self.as_levels:
            return values
        x = self.schema.standardize(values)
        return x.clamp(-self.limit, self.limit).where(self.schema.is_numeric, x).float()

    def get_inputs(self, index: Tensor, seed: int = 0, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For evaluation, on the device of `index`: model inputs (n, D), binarized alike in every run, and noise keys.

        Where `mask` is true, a value counts as 0.
        """
        values, binarize = self.take(index).to(index.device), self.schema.binarize
        values = values if mask is None else values.masked_fill(mask, 0)
        is_by_value = binarize in ("dynamic", "static") and not (self.is_format_1 or self.source.is_builtin)
        pixel_key = rng.derive_keys(rng.hash_rows(values) if is_by_value else index, "held-out pixels")
        x = to_model_input(values, pixel_key, binarize)
        if self.is_format_1:
            return x, rng.derive_keys(index, seed, "evaluation")
        return x, derive_evaluation_keys(x, self.schema, seed)

    def iterate_index(self) -> Iterator[Tensor]:
        return iter(torch.arange(len(self)).split(CHUNK_VALUES // len(self.layout)))

    def sample_index(self, value_count: int) -> Tensor:
        """Evenly spaced rows that hold about `value_count` values."""
        return torch.arange(0, len(self), 1 + len(self) * len(self.layout) // value_count)

    def subset(self, index: np.ndarray) -> "Examples":
        return replace(self, rows=self.rows[index], resident=None)

    def to(self, device: torch.device, limit_gb: float) -> "Examples":
        """Resident on `device` if the set is within the limit, else unchanged."""
        dtype = torch.uint8 if self.as_levels else torch.float32
        if len(self) * len(self.layout) * dtype.itemsize > limit_gb * 1e9:
            return self
        resident = torch.empty(len(self), len(self.layout), dtype=dtype, device=device)
        for index in self.iterate_index():
            resident[index[0] : index[-1] + 1] = self.take(index)
        return replace(self, resident=resident)

    @cached_property
    def digest(self) -> str:
        """The same for the same examples in the same order, however they were stored."""
        digest = hashlib.sha256()
        for values in map(self.read, self.iterate_index()):
            digest.update((values.float() if self.is_format_1 and not self.as_levels else values).numpy().data)
        return digest.hexdigest()

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """(n,) float64, uniform in [0, 1), and equal for equal examples."""

        def hash_chunk(values: Tensor) -> Iterator[int]:
            # Rows of bytes are hashed as bytes under any schema, so that the likelihood does not change the split.
            as_bytes = values.to(torch.uint8)
            for row, byte_row, is_bytes in zip(
                values.numpy(), as_bytes.numpy(), (values == as_bytes).all(1).tolist(), strict=True
            ):
                yield int.from_bytes(hashlib.sha256((byte_row if is_bytes else row).data).digest()[:6])

        integers = chain.from_iterable(hash_chunk(self.read(index)) for index in self.iterate_index())
        hashes = np.fromiter(integers, np.float64, len(self)) * 2.0**-48
        if self.schema.columns:  # a row with no observed cell would be a test row with a perfect score
            hashes[np.isnan(self.source.array[self.rows]).all(1)] = 1 - 2.0**-48
        return hashes


def encode_table(source: Source, schema: Schema) -> Source:
    """The modelled columns as numbers. A cell outside its column's support is named in a note, and not observed."""
    table, column_index = match_columns(get_table(source), schema.columns, schema.is_named, source.name)
    encoded, notes = [], list(source.notes)
    for index, column in zip(column_index, schema.modelled_columns, strict=True):
        cells = table.cells[index]
        encoded.append(encode_cells(cells, column))
        if len(rows := np.flatnonzero(np.isnan(encoded[-1]) & ~cells.is_missing)):
            values = dict.fromkeys((cells.numbers if cells.labels is None else cells.labels)[rows].tolist())
            notes.append(
                f"column {column.name!r} of {source.name} has values that the model has no probability for, such as "
                f"{', '.join(map(repr, list(values)[:3]))}; those {len(rows)} cells count as unobserved"
            )
    return Source(source.name, np.stack(encoded, 1), notes=notes, table=table, column_index=column_index)


def read_examples(source: Source, schema: Schema, is_format_1: bool = False, allow_nan: bool = False) -> Examples:
    """All rows of `source`, checked against `schema`. With `allow_nan`, NaN is read as 0; in a table it stays."""
    if schema.columns:
        source = encode_table(source, schema)
        return Examples(source, schema, np.arange(len(source)), torch.arange(schema.shape[0]), 1, as_levels=False)
    summary, layout = source.summary, schema.get_layout(source.shape, source.name)
    if (row := summary.infinite_row) is not None or ((row := summary.nan_row) is not None and not allow_nan):
        raise UserError(f"{source.describe_row(row)} holds NaN or infinite values" + ", or text" * bool(source.table))
    if math.prod(source.shape) > len(layout) and (
        rows := find_colour_rows(source, source.shape[1:] != schema.shape[1:])
    ):
        raise UserError(f"{source.describe_row(rows[0])} is in colour, but the model takes grey images {schema.shape}")
    divisor = schema.get_divisor(summary, source.name)
    schema.check_support(summary, source.name)
    as_levels = summary.has_levels and schema.kind != "reals"
    if is_format_1 and schema.kind == "reals":  # there, the dtype decided
        is_integer_bits = source.array.dtype.kind != "f" and summary.is_unit
        as_levels = is_integer_bits or source.array.dtype == np.uint8
        divisor = 255 if as_levels and not is_integer_bits else 1
    return Examples(source, schema, np.arange(len(source)), layout, divisor, as_levels, is_format_1)
