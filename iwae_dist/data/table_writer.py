"""A table with some cells filled in by the model. Every other cell is copied verbatim."""

__lazy_modules__ = ["pandas"]

import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from iwae_dist.data.columns import Column
from iwae_dist.data.table import PARQUET_SUFFIXES, Table
from iwae_dist.errors import UserError, format_error

OUTPUT_SUFFIXES = (".csv", ".tsv", ".parquet", ".npy")


def format_value(value: float, column: Column, decimal_mark: str = ".") -> str:
    if column.is_text:
        return str(column.categories[int(value)])
    text = (
        repr(float(value)) if column.decimals is None else f"{round(value, column.decimals) + 0.0:.{column.decimals}f}"
    )
    return text.replace(".", decimal_mark)


def escape_formula(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if re.match(r"\s*[=+@-]", text) else text


def _quote(text: str, delimiter: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(f'["\r\n{re.escape(delimiter)}]', text) else text


@dataclass(frozen=True)
class FilledTable:
    table: Table
    rows: np.ndarray  # (n,): the rows of `table` to output, ascending
    columns: dict[int, Column]  # the modelled ones, by their index in `table`
    values: np.ndarray  # (n, modelled columns), from `decode_values`
    mask: np.ndarray  # true where a cell takes its value from `values`

    def to_frame(self, is_text_output: bool = False) -> "pd.DataFrame":
        """With the input's index, names and dtypes. A text file's numeric columns become numbers."""
        table, frame = self.table, self.table.frame.iloc[self.rows].copy()
        for (index, column), values, mask in zip(self.columns.items(), self.values.T, self.mask.T, strict=True):
            series, cells = frame.iloc[:, index], table.cells[index]
            if table.text and not is_text_output and not column.is_text and cells.is_numeric:
                series = pd.Series(cells.numbers[self.rows], series.index)
            if mask.any():
                series = self._fill_series(series, index, column, values[mask], mask, is_text_output)
            frame.isetitem(index, series)
        return frame.set_axis(table.names, axis=1) if table.text else frame

    def _fill_series(
        self,
        series: "pd.Series",
        index: int,
        column: Column,
        values: np.ndarray,
        mask: np.ndarray,
        is_text_output: bool,
    ) -> "pd.Series":
        new: list[Any] = values.tolist()
        cells, originals = self.table.cells[index], self.table.frame.iloc[:, index].to_numpy(object)
        if column.is_text:  # as the table's own objects, so that True stays a boolean
            own = {} if cells.labels is None else dict(zip(cells.labels.tolist(), originals.tolist(), strict=True))
            new = [own.get(label, label) for label in (column.categories[int(value)] for value in values)]
            new = [escape_formula(cell) if is_text_output and isinstance(cell, str) else cell for cell in new]
        elif series.dtype.name != "category" and any(isinstance(cell, str) for cell in series):
            new = [format_value(value, column, self.table.decimal_mark) for value in values]
        filled = series.to_numpy(object, copy=True)
        filled[mask] = new
        result = pd.Series(filled, series.index, object)
        if series.dtype.name == "category":
            return result.astype(series.cat.add_categories(sorted(set(new) - set(series.cat.categories))).dtype)
        if series.dtype == object:
            return result.infer_objects() if mask.all() else result
        is_number = not column.is_text and (series.dtype.kind == "f" or not (values % 1).any())
        return result.astype(series.dtype) if is_number or series.dtype.kind not in "iuf" else result.infer_objects()

    def to_array(self) -> np.ndarray:
        try:
            return self.to_frame().to_numpy(np.float64, na_value=np.nan)
        except (ValueError, TypeError):
            raise UserError("this table holds text, so it is no array; write it as .csv, .tsv or .parquet") from None

    def render(self, suffix: str, escapes_names: bool = False) -> bytes:
        """`escapes_names` is for a header that the product writes, and does not copy."""
        text, buffer = self.table.text, io.BytesIO()
        if suffix == ".npy":
            np.save(buffer, self.to_array())
        elif suffix in PARQUET_SUFFIXES:
            try:
                self.to_frame().rename(columns=str).to_parquet(buffer)
            except (ValueError, TypeError) as error:
                raise UserError(f"cannot write this table as Parquet: {format_error(error)}") from error
        elif text and (text.delimiter == "\t") == (suffix == ".tsv"):
            return self._render_verbatim()
        else:
            frame = self.to_frame(is_text_output=True)
            frame = frame.rename(columns=lambda name: escape_formula(str(name))) if escapes_names else frame
            has_index = not text and not pd.api.types.is_integer_dtype(frame.index)
            content = frame.to_csv(sep="\t" if suffix == ".tsv" else ",", index=has_index, header=self.table.has_header)
            return content.encode(errors="surrogateescape")
        return buffer.getvalue()

    def _render_verbatim(self) -> bytes:
        """The input file, with its quotes, line endings, encoding and other lines."""
        text = self.table.text
        assert text
        records, row_records = list(text.records), text.row_records[self.table.has_header :]
        for row in set(range(len(row_records))) - set(self.rows.tolist()):
            records[row_records[row]] = ""
        delimiter, columns = re.escape(text.delimiter), list(self.columns.items())
        field_pattern = re.compile(rf'{delimiter}( *"(?:[^"]|"")*"|[^{delimiter}]*)')
        for position in np.flatnonzero(self.mask.any(1)):
            record = records[record_index := row_records[self.rows[position]]]
            body = record.rstrip("\r\n")
            fields = field_pattern.findall(text.delimiter + body)
            for column_position in np.flatnonzero(self.mask[position]):
                index, column = columns[column_position]
                cell = format_value(self.values[position, column_position], column, self.table.decimal_mark)
                indent = fields[index][: len(fields[index]) - len(fields[index].lstrip(" "))]
                fields[index] = indent + _quote(escape_formula(cell) if column.is_text else cell, text.delimiter)
            records[record_index] = text.delimiter.join(fields) + record[len(body) :]
        return text.byte_order_mark + "".join(records).encode(text.encoding, "surrogateescape")


def build_table(columns: tuple[Column, ...], values: np.ndarray, has_header: bool, is_array: bool) -> FilledTable:
    """A new table of the model's own `values`. An array keeps its width; otherwise, only modelled columns appear."""
    columns = tuple(column for column in columns if is_array or column.kind != "ignore")
    dtypes = [
        object if column.is_text else "Int64" if column.decimals == 0 and not is_array else float for column in columns
    ]
    frame = pd.DataFrame(
        {
            column.name: pd.Series(index=range(len(values)), dtype=dtype)
            for column, dtype in zip(columns, dtypes, strict=True)
        }
    )
    modelled = {index: column for index, column in enumerate(columns) if column.kind != "ignore"}
    return FilledTable(Table(frame, has_header), np.arange(len(values)), modelled, values, np.ones(values.shape, bool))
