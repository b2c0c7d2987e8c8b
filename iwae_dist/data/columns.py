"""Each column's kind, inferred from its cells, and a table's cells as numbers by those kinds."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from iwae_dist.data.cells import Cells
from iwae_dist.data.table import Table
from iwae_dist.errors import UserError

ColumnKind = Literal["real", "nonnegative", "integer", "binary", "categorical", "ignore"]
MAX_INFERRED_CATEGORIES, MAX_CATEGORIES, MAX_LISTED_INTEGERS = 100, 2000, 20
MIN_ZERO_FRACTION = 0.01
IDENTIFIER_NAME = re.compile(r"(^|[\s_.-])(id|index|key|number|no|nr)\.?$|^id[\s_]|[a-z](?-i:I[dD])$|^unnamed", re.I)
DATE = re.compile(r"\d{1,4}[-/.](\d{1,2}|[A-Za-z]{3,})[-/.]\d{1,4}\b|\d{1,2}:\d{2}\b|\d{4}-\d{2}$")


@dataclass(frozen=True)
class Column:
    name: str
    kind: ColumnKind
    # Where there are any, the model sees a cell's index among them: the labels, or the few values of an integer column.
    categories: tuple[str, ...] | tuple[float, ...] = ()
    decimals: int | None = None  # the most that a cell has; 0 for integers, None for full precision
    low: float = 0.0
    high: float = 0.0

    @property
    def is_text(self) -> bool:
        return bool(self.categories) and isinstance(self.categories[0], str)

    def describe(self) -> str:
        details = [f"{len(self.categories)} distinct"] * (self.kind != "binary" and bool(self.categories))
        details += ["integers"] * (self.decimals == 0 and self.kind in ("real", "nonnegative"))
        return f"{self.name}: {'passed through' if self.kind == 'ignore' else self.kind}" + "".join(
            f" ({text})" for text in details
        )


def infer_columns(table: Table, overrides: str | None, name: str) -> tuple[Column, ...]:
    """`overrides` is `data.columns`: NAME:KIND,NAME:KIND."""
    pattern, kinds = rf"(.+?):\s*({'|'.join(get_args(ColumnKind))})\s*(?:,|$)", {}
    if overrides is not None:
        if re.sub(pattern, "", overrides) or not overrides:
            raise UserError(f"data.columns must read NAME:KIND,NAME:KIND, with kinds {', '.join(get_args(ColumnKind))}")
        kinds = {key.strip(): kind for key, kind in re.findall(pattern, overrides)}
    for unknown in kinds.keys() - set(table.names):
        raise UserError(f"data.columns names {unknown!r}, but {name} has the columns {', '.join(table.names)}")
    columns = []
    for index, (key, cells) in enumerate(zip(table.names, table.cells, strict=True)):
        try:
            columns.append(_build_column(key, cells, kinds.get(key) or _infer_kind(table, index), key in kinds))
        except ValueError as error:
            raise UserError(f"column {key!r} of {name} {error}") from None
    if all(column.kind == "ignore" for column in columns):
        raise UserError(f"{name} has no column of numbers or categories; fields must be separated by , ; | or tabs")
    return tuple(columns)


def _infer_kind(table: Table, index: int) -> ColumnKind:
    cells, dtype = table.cells[index], table.frame.dtypes.iloc[index]
    if not (count := int((~cells.is_missing).sum())) or dtype.kind in "mM":
        return "ignore"
    labels = [] if cells.labels is None else sorted(set(cells.labels[~cells.is_missing]))
    is_code = any(re.fullmatch(r"0\d+", label) for label in labels)  # such as a postal code
    if dtype.name == "category":
        return "binary" if len(labels) == 2 else "categorical" if len(labels) <= MAX_CATEGORIES else "ignore"
    if is_code or not cells.is_numeric:
        numbers = cells.numbers[~np.isnan(cells.numbers)]
        if not is_code and len(numbers) > 0.8 * count and len(np.unique(numbers)) > MAX_LISTED_INTEGERS / 2:
            return "real"  # with a few stray cells, which `_build_column` names
        is_prose = np.mean([len(label.split()) for label in labels]) >= 4 and len(labels) > 0.05 * count
        if is_prose or all(map(DATE.match, labels)) or len(labels) > min(MAX_INFERRED_CATEGORIES, max(2, 0.4 * count)):
            return "ignore"
        return "binary" if len(labels) == 2 else "categorical"

    values = cells.numbers[~cells.is_missing]
    distinct, is_integer = np.unique(values), not (values % 1).any() if np.isfinite(values).all() else False
    if is_integer and not table.is_array and not cells.is_missing.any() and len(distinct) > MAX_LISTED_INTEGERS:
        is_sequence = len(distinct) == count and (distinct[-1] - distinct[0] < 2 * count or (values == distinct).all())
        if is_sequence or (IDENTIFIER_NAME.search(table.names[index]) and len(distinct) > 0.1 * count):
            return "ignore"
    if len(distinct) <= 2 and (count > 10 or is_integer):
        return "binary" if len(distinct) == 2 else "categorical"
    if is_integer and _is_listed(distinct, count):
        return "integer"
    has_zeros = distinct[0] == 0 and (values == 0).sum() >= max(2, MIN_ZERO_FRACTION * count)
    return "nonnegative" if has_zeros else "integer" if is_integer else "real"


def _is_listed(distinct: np.ndarray, count: int) -> bool:
    """Whether an integer column has so few values that each gets a probability of its own."""
    return len(distinct) <= min(MAX_LISTED_INTEGERS, count / 5)


def _build_column(name: str, cells: Cells, kind: ColumnKind, is_overridden: bool) -> Column:
    if kind == "ignore":
        return Column(name, kind)
    if cells.is_missing.all():
        raise ValueError("has no observed cell")
    values = cells.numbers[~cells.is_missing]
    if np.isinf(values).any():
        raise ValueError(f"has an infinite value in row {np.isinf(cells.numbers).argmax()}")
    if kind in ("binary", "categorical"):
        labels = [] if cells.labels is None else sorted(set(cells.labels[~cells.is_missing]))
        is_text = not cells.is_numeric or any(re.fullmatch(r"0\d+", label) for label in labels)
        categories = tuple(labels if is_text else np.unique(values).tolist())
        if len(categories) > (limit := 2 if kind == "binary" else MAX_CATEGORIES):
            raise ValueError(f"has {len(categories)} distinct values; the limit for {kind} is {limit}")
        return Column(name, kind, categories, None if is_text else _count_decimals(values))
    if not cells.is_numeric:
        assert cells.labels is not None
        row = (np.isnan(cells.numbers) & ~cells.is_missing).argmax()
        remedy = "" if is_overridden else f"; correct it, or pass --data.columns '{name}:ignore'"
        raise ValueError(f"holds numbers, but row {row} has {cells.labels[row]!r}{remedy}")
    distinct, decimals = np.unique(values), _count_decimals(values)
    if (kind == "integer" and decimals != 0) or (kind == "nonnegative" and distinct[0] < 0):
        raise ValueError(
            f"is not {kind}: it has values such as "
            f"{distinct[0] if kind == 'nonnegative' else values[(values % 1).argmax()]:g}"
        )
    listed = tuple(distinct.tolist()) if kind == "integer" and _is_listed(distinct, len(values)) else ()
    return Column(name, kind, listed, decimals, float(distinct[0]), float(distinct[-1]))


def _count_decimals(values: np.ndarray) -> int | None:
    if not (values % 1).any():
        return 0
    return next((count for count in range(1, 9) if np.allclose(values.round(count), values, 1e-12, 0)), None)


def match_columns(table: Table, columns: tuple[Column, ...], is_named: bool, name: str) -> tuple[Table, list[int]]:
    """The table with its header decided, and the index there of each modelled column: by name, or else by position."""
    modelled = [column.name for column in columns if column.kind != "ignore"]
    if is_named and set(modelled) <= set(table.with_header(True).names) and (table.text or table.has_header):
        table = table.with_header(True)
        return table, list(map(table.names.index, modelled))
    if not is_named and table.text:
        table = table.with_header(table.has_text_above_numbers())
    if is_named and table.has_header:
        raise UserError(f"{name} lacks the column {next(key for key in modelled if key not in table.names)!r}")
    if len(table.names) == len(columns):
        return table, [index for index, column in enumerate(columns) if column.kind != "ignore"]
    if len(table.names) != len(modelled):
        raise UserError(f"{name} has {len(table.names)} columns, but the model takes {len(columns)}")
    return table, list(range(len(modelled)))


def encode_cells(cells: Cells, column: Column) -> np.ndarray:
    """(N,) float64: values, or indices of categories. NaN for a cell that is missing or outside the support."""
    if column.categories:
        index = {category: position for position, category in enumerate(column.categories)}
        keys = cells.numbers if not column.is_text else cells.labels
        keys = np.array([f"{number:g}" for number in cells.numbers]) if keys is None else keys
        return np.array([index.get(key, np.nan) for key in keys.tolist()], np.float64)
    values = np.where(np.isfinite(cells.numbers), cells.numbers, np.nan)
    is_outside = ((values % 1 > 0) & (column.decimals == 0)) | ((values < 0) & (column.kind == "nonnegative"))
    return np.where(is_outside | np.isnan(values), np.nan, values)


def decode_values(values: np.ndarray, column: Column) -> np.ndarray:
    """The inverse of `encode_cells`, for the model's outputs. Text categories stay indices."""
    if column.categories:
        return values if column.is_text else np.array(column.categories)[np.nan_to_num(values).round().astype(int)]
    return (values if column.decimals is None else values.round(column.decimals)) + 0.0
