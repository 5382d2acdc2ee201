"""A column's cells as text and as numbers. Each distinct cell is parsed once."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from stangen.arrays import AnyArray, Floats, Ints, Mask
from stangen.dataset.csv_format import unescape_cell

MISSING_TOKENS = frozenset({"", ".", "NA", "N/A", "#N/A", "NAN", "NULL"})
BOOLEAN_VALUES = {"TRUE": 1.0, "FALSE": 0.0}
# In 1,234 and 1.234, the locale decides between a decimal and a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} \xa0\u202f]\d{{3}})+)([{decimal}]\d+)?([eE][+-]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}


def parse_number(cell: str) -> float:
    try:
        value = float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return BOOLEAN_VALUES.get(cell.upper(), math.nan)
    return value if math.isfinite(value) and "_" not in cell else math.nan


def _format_cell(cell: object) -> str:
    if not isinstance(cell, timedelta):
        return str(cell).strip()
    minutes, seconds = divmod(round(abs(cell.total_seconds()), 6), 60)
    clock = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    return "-" * (cell.total_seconds() < 0) + clock


@dataclass(frozen=True, eq=False)
class Column:
    header: str
    unique_cells: Sequence[str]
    codes: Ints  # each row's index in `unique_cells`
    ambiguous_cells: frozenset[str] = frozenset()  # unresolved AMBIGUOUS_NUMBER matches
    typed_indices: frozenset[int] = frozenset()  # unique cells that were not text in the source
    unit: str = ""  # from a units row

    @classmethod
    def from_cells(cls, header: str, cells: "AnyArray | pd.Series[Any]") -> "Column":
        codes, unique_cells = pd.factorize(cells)
        texts = [*map(unescape_cell, map(_format_cell, unique_cells)), ""]  # a null has the code -1
        typed = frozenset(i for i, cell in enumerate(unique_cells) if not isinstance(cell, str))
        return cls(unescape_cell(header), texts, codes.astype(np.int64), typed_indices=typed)

    @property
    def text_cells(self) -> list[str]:
        """The unique cells that were text in the source."""
        return [cell for i, cell in enumerate(self.unique_cells) if i not in self.typed_indices]

    def select_rows(self, rows: Mask) -> "Column":
        return replace(self, codes=self.codes[rows])

    def map_cells[T](self, function: Callable[[str], T], dtype: type = bool) -> AnyArray:
        return np.asarray(np.array(list(map(function, self.unique_cells)), dtype)[self.codes])

    def match_cells(self, pattern: str | re.Pattern[str]) -> Mask:
        """Return a mask of the rows in which `re.search` finds `pattern`."""
        return self.map_cells(lambda cell: bool(re.search(pattern, cell)))

    @cached_property
    def text(self) -> AnyArray:
        return self.map_cells(str, object)

    @cached_property
    def numbers(self) -> Floats:
        """NaN where the cell is missing or non-numeric."""
        numbers = [
            math.nan
            if cell in self.ambiguous_cells and index not in self.typed_indices
            else parse_number(cell)
            for index, cell in enumerate(self.unique_cells)
        ]
        return np.asarray(np.array(numbers, dtype=float)[self.codes])

    @cached_property
    def missing(self) -> Mask:
        return self.map_cells(lambda cell: cell.upper() in MISSING_TOKENS)

    @property
    def non_numeric(self) -> Mask:
        return np.isnan(self.numbers) & ~self.missing

    @property
    def levels(self) -> AnyArray:
        """The cells as numbers, or as text if any is non-numeric."""
        return self.text if self.non_numeric.any() else self.numbers


def _detect_decimal_separators(cells: Iterable[str]) -> set[str]:
    """Return the decimal separators that occur unambiguously in `cells`."""
    unambiguous = [cell for cell in cells if not AMBIGUOUS_NUMBER.fullmatch(cell)]
    return {
        decimal
        for decimal, pattern in NUMBER_PATTERNS.items()
        if any(decimal in cell and pattern.fullmatch(cell) for cell in unambiguous)
    }


def normalize_numbers(
    columns: list[Column], separator: str, is_stored: bool = False
) -> list[Column]:
    """Rewrite numbers with decimal points, inferring the format per column, else per file."""
    if separator != ";" and not any("," in "".join(column.unique_cells) for column in columns):
        return columns
    column_decimals = [_detect_decimal_separators(column.text_cells) for column in columns]
    file_decimals = set().union(*column_decimals)
    return [
        _normalize_cells(column, decimals or file_decimals, separator, is_stored)
        for column, decimals in zip(columns, column_decimals, strict=True)
    ]


def _normalize_cells(column: Column, decimals: set[str], separator: str, is_stored: bool) -> Column:
    has_comma = any(AMBIGUOUS_NUMBER.fullmatch(cell) and "," in cell for cell in column.text_cells)
    allows_point = separator == "," or (separator != ";" and "," not in decimals)
    point_is_decimal = allows_point and not has_comma
    # A comma delimiter implies decimal points, which the file's other numbers contradict.
    is_contradictory = point_is_decimal and decimals == {","} and not is_stored
    ambiguous = set()

    def normalize_cell(cell: str) -> str:
        matches = [decimal for decimal, regex in NUMBER_PATTERNS.items() if regex.fullmatch(cell)]
        if AMBIGUOUS_NUMBER.fullmatch(cell):
            matches = ["."] if point_is_decimal else list(decimals)
            if len(matches) != 1 or is_contradictory:
                ambiguous.add(cell)
                return cell
        if not matches:
            return cell
        return re.sub(rf"[^\deE+{matches[0]}-]", "", cell).replace(",", ".")

    cells = [
        cell if cell == "." or index in column.typed_indices else normalize_cell(cell)
        for index, cell in enumerate(column.unique_cells)
    ]
    return replace(column, unique_cells=cells, ambiguous_cells=frozenset(ambiguous))
