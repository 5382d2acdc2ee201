"""The CSV dialect of every output file, in which no text cell is a spreadsheet formula."""

import re

import pandas as pd

# Leading apostrophes are matched too, so that escaping is reversible.
_FORMULA_PREFIX = re.compile(r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"'*[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def format_csv(table: pd.DataFrame, missing_value: str = ".") -> str:
    """Serialize `table` without its index. Formula-like text gets a leading apostrophe."""
    escaped = table.rename(columns=_escape_cell)
    for index, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(index, table.iloc[:, index].map(_escape_cell).array)
    return escaped.to_csv(index=False, na_rep=missing_value, lineterminator="\n")


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `format_csv` added."""
    return cell[1:] if cell.startswith("'") and _needs_escape(cell) else cell


def _escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _needs_escape(cell) else cell


def _needs_escape(cell: str) -> bool:
    return bool(_FORMULA_PREFIX.match(cell)) and not _SIGNED_NUMBER.fullmatch(cell)
