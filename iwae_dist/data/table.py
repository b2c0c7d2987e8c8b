"""A CSV, TSV or Parquet file, a DataFrame or an array, as named columns of cells. Text keeps its spelling."""

__lazy_modules__ = ["pandas"]

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from iwae_dist.data.cells import MISSING_MARKERS, Cells, get_decimal_evidence, parse_cells, parse_number
from iwae_dist.errors import UserError

type DataFrame = pd.DataFrame  # evaluated on use; a dataclass would import pandas to read "pd.DataFrame"
TEXT_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data"), (".parquet", ".pq")
DELIMITERS = "\t;|,"  # in order of precedence: a comma may also be a decimal mark
SAMPLE_ROWS = 1000  # that decide the delimiter, the decimal mark and the header


@dataclass(frozen=True)
class TextFile:
    """What is needed to write a text table back as it was."""

    records: list[str]  # as stored, with their line endings
    row_records: list[int]  # the record of each row, the header included
    delimiter: str
    encoding: str
    byte_order_mark: bytes


@dataclass(frozen=True, eq=False)
class Table:
    content: DataFrame  # for a text file, with the header as its first row
    has_header: bool
    text: TextFile | None = None
    decimal_mark: str = "."
    is_array: bool = False

    @cached_property
    def frame(self) -> DataFrame:
        """The rows of data."""
        return self.content.iloc[1:] if self.text and self.has_header else self.content

    @cached_property
    def names(self) -> list[str]:
        """Distinct. A column without a name has its index."""
        names = self.content.iloc[0] if self.text else self.content.columns
        counts, distinct = Counter[str](), []
        for index, name in enumerate(names):
            name = (str(name).strip() if self.has_header else "") or str(index)
            distinct.append(f"{name}.{counts[name]}" if counts[name] else name)
            counts[name] += 1
        return distinct

    @cached_property
    def cells(self) -> list[Cells]:
        return [parse_cells(column, self.decimal_mark) for _, column in self.frame.items()]

    def with_header(self, has_header: bool) -> "Table":
        return replace(self, has_header=has_header) if self.text and has_header != self.has_header else self

    def has_text_above_numbers(self) -> bool:
        """Whether the first line of a text file is certainly a header."""
        first, *rows = self.content.iloc[:SAMPLE_ROWS].to_numpy(object).tolist()
        for name, *column in zip(first, *rows, strict=True):
            observed = [cell.strip() for cell in column if cell.strip() not in MISSING_MARKERS]
            numeric_count = sum(not np.isnan(parse_number(cell, self.decimal_mark)) for cell in observed)
            is_text = name.strip() not in MISSING_MARKERS and np.isnan(parse_number(name.strip(), self.decimal_mark))
            if is_text and name.strip() not in observed and numeric_count > 0.8 * len(observed):
                return True
        return False


def wrap_frame(frame: DataFrame) -> Table:
    return Table(frame, has_header=list(frame.columns) != list(range(frame.shape[1])))


def wrap_array(array: np.ndarray) -> Table:
    return Table(pd.DataFrame(np.asarray(array, np.float64)), has_header=False, is_array=True)


def read_text_table(path: Path) -> tuple[Table, list[str]]:
    """The table, and notes on the lines that are not part of it."""
    content = path.read_bytes()
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8", b"": "utf-8"}
    mark = next(mark for mark in marks if content.startswith(mark))
    # Bytes of another 8-bit encoding pass through unchanged.
    lines = io.StringIO(content[len(mark) :].decode(marks[mark], "surrogateescape"), newline="").readlines()
    delimiter = max(DELIMITERS, key=lambda delimiter: _score_delimiter(lines[:SAMPLE_ROWS], delimiter))
    reader, rows, ends = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), [], [0]
    try:
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error as error:
        raise UserError(
            f"cannot read {path}: line {ends[-1] + 1} has a misplaced or unclosed quote ({error})"
        ) from None
    row_records, skipped = _select_rows(rows, path, ends)
    records = ["".join(lines[start:end]) for start, end in pairwise(ends)]
    frame = pd.DataFrame([rows[index] for index in row_records], dtype=object)
    text = TextFile(records, row_records, delimiter, marks[mark], mark)
    table = Table(frame, True, text, _infer_decimal_mark(frame, delimiter, path))
    notes = [
        f"line {ends[index] + 1} of {path} is not part of the table: {records[index].strip()[:60]!r}"
        for index in skipped
    ]
    return table.with_header(table.has_text_above_numbers() or _has_unique_first_row(table)), notes[:5]


def _score_delimiter(lines: list[str], delimiter: str) -> int:
    """How many lines have the most common field count, if that is more than one."""
    unquoted = re.sub(r'"[^"]*"', "", "".join(lines)).splitlines()
    counts = Counter(count for line in unquoted if (count := line.count(delimiter)))
    return max(counts.values(), default=0 if delimiter == "," else -1)


def _select_rows(rows: list[list[str]], path: Path, ends: list[int]) -> tuple[list[int], list[int]]:
    """The indices of the table's rows, and of the titles and footnotes around them."""
    filled = [index for index, row in enumerate(rows) if any(cell.strip() for cell in row)]
    if not filled:
        raise UserError(f"{path} is empty")
    width = Counter(len(rows[index]) for index in reversed(filled)).most_common(1)[0][0]

    def is_caption(row: list[str]) -> bool:
        is_lone_text = not any(cell.strip() for cell in row[1:]) and bool(re.search(r"\w.*[\s:=]|^#", row[0].strip()))
        return (row[0].startswith("#") and len(row) != width) or (width > 1 and (len(row) == 1 or is_lone_text))

    body = [index for index in filled if not is_caption(rows[index])] or filled
    # Between the first and last rows, lone text is a row whose other cells are missing.
    first_cells = {rows[index][0] for index in body}
    body = [
        index
        for index in filled
        if body[0] <= index <= body[-1] or (len(rows[index]) == width and rows[index][0] in first_cells)
    ]
    for index in (index for index in body if len(rows[index]) != width):
        raise UserError(
            f"cannot read {path}: line {ends[index] + 1} has {len(rows[index])} fields, and most lines have {width}"
        )
    skipped = sorted(set(filled) - set(body))
    # A row of empty cells is data only where empty cells occur in every column; else it is a spacer.
    if all(any(not rows[index][column].strip() for index in body[1:]) for column in range(width)):
        whole_rows = [index for index in range(body[0], len(rows)) if len(rows[index]) == width]
        body = [index for index in whole_rows if index <= body[-1] or not any(rows[index])]
    return body, skipped


def _infer_decimal_mark(frame: DataFrame, delimiter: str, path: Path) -> str:
    sample = frame.iloc[:: 1 + len(frame) // SAMPLE_ROWS].to_numpy(object).flat
    examples = {cell: get_decimal_evidence(cell.strip()) for cell in sample if "," in cell or "." in cell}
    counts = Counter(examples.values())
    if counts[","] or counts["."]:
        return "," if counts[","] > counts["."] else "."
    if counts["?"] and delimiter == "\t":
        cell = next(cell for cell, evidence in examples.items() if evidence == "?")
        raise UserError(
            f"cannot read {path}: the comma in {cell} may be a decimal or a thousands mark; use a decimal point"
        )
    return "," if counts["?"] and delimiter != "," else "."


def _has_unique_first_row(table: Table) -> bool:
    """Without a column of numbers to tell, a header is a row of text that never recurs, or pandas's own 0, 1, 2."""
    first = [cell.strip() for cell in table.content.iloc[0]]
    if len(first) > 2 and first == list(map(str, range(len(first)))):
        return True
    is_text = all(np.isnan(parse_number(cell, table.decimal_mark)) for cell in first)
    return is_text and not any(
        name and (table.content.iloc[1:, index] == table.content.iloc[0, index]).any()
        for index, name in enumerate(first)
    )
