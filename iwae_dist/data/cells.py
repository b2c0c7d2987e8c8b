"""One column's cells, however they are spelled, as numbers, labels and missing values."""

__lazy_modules__ = ["pandas"]

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd

MISSING_MARKERS = {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null"}
NUMERIC_MISSING_MARKERS = {"none", "na", "missing", ".", "-", "--"}  # in a column of text, these are labels
POINT_NUMBER = re.compile(r"[+-]?((\d+|\d{1,3}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[+-]?[iI]nf(inity)?", re.ASCII)
COMMA_NUMBER = re.compile(r"[+-]?((\d+|\d{1,3}(\.\d{3})+)(,\d+)?|,\d+)([eE][+-]?\d+)?", re.ASCII)
GROUPED_INTEGER = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})")  # 1,234: a thousand, or a fraction
NUMBER_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": "", "\N{NARROW NO-BREAK SPACE}": ""})


class Cells(NamedTuple):
    numbers: np.ndarray  # (N,) float64; NaN where a cell is missing or is text
    labels: np.ndarray | None  # (N,) stripped text; None for a column of a numeric dtype
    is_missing: np.ndarray

    @property
    def is_numeric(self) -> bool:
        return not (np.isnan(self.numbers) & ~self.is_missing).any()


def parse_number(text: str, decimal_mark: str) -> float:
    """NaN if `text` is no number."""
    text = text.translate(NUMBER_SPELLING)
    if decimal_mark == ".":
        return float(text.replace(",", "")) if POINT_NUMBER.fullmatch(text) else np.nan
    return float(text.replace(".", "").replace(",", ".")) if COMMA_NUMBER.fullmatch(text) else np.nan


def get_decimal_evidence(text: str) -> str | None:
    """The decimal mark that `text` proves, `?` for a number like 1,234, or None."""
    if GROUPED_INTEGER.fullmatch(text):
        return "?" if "," in text else None
    is_point, is_comma = bool(POINT_NUMBER.fullmatch(text)), bool(COMMA_NUMBER.fullmatch(text))
    return None if is_point == is_comma else "." if is_point else ","


def parse_cells(column: "pd.Series", decimal_mark: str) -> Cells:
    if column.dtype.kind in "iuf":
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        return Cells(numbers, None, np.isnan(numbers))
    codes, distinct = pd.factorize(column)  # -1 for a missing value, which selects the last label
    labels = [*(unicodedata.normalize("NFC", str(value).strip()) for value in distinct), ""]
    numbers = np.array([parse_number(label, decimal_mark) for label in labels])
    is_missing = np.array([label in MISSING_MARKERS for label in labels])
    is_marker = np.array([label.lower() in NUMERIC_MISSING_MARKERS for label in labels])
    if (~np.isnan(numbers)).sum() >= max(1, 4 * int((np.isnan(numbers) & ~is_missing & ~is_marker).sum())):
        is_missing |= is_marker
    return Cells(numbers[codes], np.array(labels, object)[codes], is_missing[codes])
