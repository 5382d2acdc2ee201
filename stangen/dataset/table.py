"""A file or a DataFrame as named columns of text, with each row's line number in the source."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from stangen.arrays import Ints, Mask
from stangen.dataset.binary_formats import decode_text, read_excel_sheets, read_sas_file
from stangen.dataset.cells import Column, normalize_numbers
from stangen.dataset.csv_format import unescape_cell
from stangen.errors import DataError

SEPARATORS = ",;\t| "
MAX_TITLE_ROWS = 200
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".rds", ".rda", ".rdata")
BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xpt", ".sas7bdat", ".parquet", ".pq", *_UNSUPPORTED_SUFFIXES)

type Spellings = Sequence[Sequence[str]]  # the accepted headers of each required column


def normalize_header(header: str) -> str:
    """Strip a comment prefix and a unit, and fold case: `#id` gives id, `Time (h)` gives time."""
    return re.sub(r"^[#@\s]+|\s*(\(.*\)|\[.*\])\s*$", "", unescape_cell(header)).strip().casefold()


def match_headers(name: str, headers: Sequence[str]) -> list[str]:
    """Return the `headers` equal to `name`, or else those that match it once normalized."""
    exact = [header for header in headers if header == name]
    return exact or [header for header in headers if normalize_header(header) == name.casefold()]


@dataclass(frozen=True, eq=False)
class RawDataset:
    source: str
    line_label: str  # what `line` counts
    line: Ints
    columns: list[Column]
    ragged: Mask  # the row has more or fewer cells than the header

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    def select_rows(self, rows: Mask) -> "RawDataset":
        if rows.all():
            return self
        columns = [column.select_rows(rows) for column in self.columns]
        return replace(self, line=self.line[rows], columns=columns, ragged=self.ragged[rows])

    def find_column(self, header: str) -> Column | None:
        matches = match_headers(header, self.headers)
        if len(matches) > 1:
            cause = f"{len(matches)} columns could be {header}: {', '.join(matches)}"
            raise DataError(f"{self.source}: {cause}. Rename all but one.")
        return next((column for column in self.columns if column.header in matches), None)

    def rename_column(self, old_header: str, new_header: str) -> "RawDataset":
        if (source := self.find_column(old_header)) is None:
            return self
        if self.find_column(new_header) not in (None, source):
            raise DataError(
                f"{self.source} has both {source.header} and {new_header}, and either could be the "
                f"model's {old_header}. Keep one, or rename the other."
            )
        columns = list(self.columns)
        columns[columns.index(source)] = replace(source, header=new_header)
        return replace(self, columns=columns)


def read_table(
    source: str | Path | pd.DataFrame | RawDataset,
    headers: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    *,
    encoding: str | None = None,
    is_stored: bool = False,
) -> RawDataset:
    """The header is the first row that holds `headers`. Blank rows are left out.

    `aliases` gives another name that a header may have in the source.
    """
    aliases = aliases or {}
    required = [(header, aliases.get(header, header)) for header in headers]
    if isinstance(source, RawDataset):
        table = source
    elif isinstance(source, pd.DataFrame):
        table = _convert_frame(source, "DataFrame")
    else:
        try:
            table = _read_file(Path(source), required, encoding, is_stored)
        except OSError as error:
            raise DataError(f"Cannot read {source}: {error.strerror or error}") from error
    for header, alias in aliases.items():
        table = table.rename_column(alias, header)
    if any(table.find_column(header) is None for header in headers):
        raise _make_header_error(table.source, required, [table.headers])
    return table.select_rows(np.any([column.map_cells(bool) for column in table.columns], axis=0))


def _read_file(
    path: Path, required: Spellings, encoding: str | None, is_stored: bool
) -> RawDataset:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(f"{path}: {suffix} files cannot be read. Save it as .csv or .xlsx.")
    if suffix not in BINARY_SUFFIXES:
        text = decode_text(path.read_bytes(), encoding).removeprefix("\ufeff")
        return _parse_text(text, str(path), required, is_stored)
    content = io.BytesIO(path.read_bytes())
    try:
        if suffix in (".xlsx", ".xlsm"):
            return _convert_sheets(read_excel_sheets(content), str(path), required)
        if suffix in (".parquet", ".pq"):
            return _convert_frame(pd.read_parquet(content), str(path))
        return _convert_frame(read_sas_file(path, encoding), str(path))
    except DataError:
        raise
    except Exception as error:  # these libraries have no common error for a damaged file
        raise DataError(f"Cannot read {path} as a {suffix} file: {error}") from error


def _find_missing_headers(cells: Iterable[object], required: Spellings) -> list[str]:
    names = {name for cell in map(str, cells) for name in (cell.casefold(), normalize_header(cell))}
    return [headers[0] for headers in required if names.isdisjoint(map(str.casefold, headers))]


def _make_header_error(
    source: str, required: Spellings, rows: Iterable[Iterable[object]]
) -> DataError:
    def rank_row(cells: list[str]) -> tuple[int, int]:
        return len(_find_missing_headers(cells, required)), -len(cells)

    nonblank_rows = ([text for cell in row if (text := str(cell).strip())] for row in rows)
    closest = min(nonblank_rows, key=rank_row, default=[])
    missing = _find_missing_headers(closest, required)
    return DataError(
        f"{source}: no header names the column{'s' * (len(missing) > 1)} {' and '.join(missing)}. "
        f"The closest row is {', '.join(closest)[:300]!r}.\n"
        "Add a header, or say which columns they are: data: {columns: {ID: USUBJID, TIME: AFRLT}}."
    )


def _convert_frame(
    frame: pd.DataFrame, source: str, first_row: int = 1, separator: str = ","
) -> RawDataset:
    """Text cells are read as in a file with this `separator`."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [Column.from_cells(str(header).strip(), cells) for header, cells in frame.items()]
    rows = np.arange(len(frame)) + first_row
    columns = normalize_numbers(columns, separator)
    return RawDataset(source, "row", rows, columns, np.zeros(len(frame), bool))


def _convert_sheets(
    sheets: dict[str, pd.DataFrame], source: str, required: Spellings
) -> RawDataset:
    tables = {}
    for name, sheet in sheets.items():
        for row, cells in enumerate(sheet.head(MAX_TITLE_ROWS).to_numpy()):
            if not _find_missing_headers(cells, required):
                body = sheet.iloc[row + 1 :].set_axis(list(cells), axis="columns")
                tables[name] = _convert_frame(body, source, first_row=row + 2, separator="\t")
                break
    if not tables:
        rows = (row for sheet in sheets.values() for row in sheet.head(MAX_TITLE_ROWS).to_numpy())
        raise _make_header_error(source, required, rows)
    if len(tables) > 1:
        cause = f"the sheets {', '.join(tables)} all hold data"
        raise DataError(f"{source}: {cause}. Save the one to use as a file of its own.")
    return next(iter(tables.values()))


def _split_lines(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the cells of each row, and the line number on which each row ends."""
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, end_lines = [], []
    for row in reader:
        rows.append(row)
        end_lines.append(reader.line_num)
    return rows, end_lines


def _find_header(lines: list[str], source: str, required: Spellings) -> tuple[int, str]:
    """The header's line and separator."""
    rows = {
        (index, separator): _split_lines([line], separator)[0][0]
        for separator in SEPARATORS
        for index, line in enumerate(lines[:MAX_TITLE_ROWS])
    }
    candidates = [key for key, cells in rows.items() if not _find_missing_headers(cells, required)]
    if not candidates:
        raise _make_header_error(source, required, rows.values())
    # A title such as "Sorted by ID and time" splits at spaces too, so the last such line counts.
    return min((key for key in candidates if key[1] != " "), default=candidates[-1])


def _parse_text(text: str, source: str, required: Spellings, is_stored: bool) -> RawDataset:
    if "\0" in text:
        raise DataError(
            f"{source} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx, "
            "or set data.encoding, as in data: {encoding: utf-16}."
        )
    lines = io.StringIO(text, newline=None).readlines()
    try:
        start, separator = _find_header(lines, source, required)
        (header, *rows), end_lines = _split_lines(lines[start:], separator)
    except csv.Error as error:
        raise DataError(f"{source}: {error}. Look for a quote that is never closed.") from error
    line = np.array(end_lines[:-1], dtype=np.int64) + start + 1
    if separator == " " and header[0] == "#":
        del header[0]
    width = len(header)
    named_width = max(index for index, name in enumerate(header) if name.strip()) + 1
    ragged = np.fromiter(map(len, rows), np.int64, len(rows)) != width
    for index in np.flatnonzero(ragged):
        row = rows[index]
        ragged[index] = len(row) < named_width or any(cell.strip() for cell in row[width:])
        rows[index] = (row + [""] * width)[:width]
    # An unterminated quote merges the following rows into one cell.
    for index in np.flatnonzero(np.diff(end_lines) > 1):
        quoted_lines = lines[line[index] : start + end_lines[index + 1]]
        if any(raw.count(separator) >= named_width - 1 for raw in quoted_lines if '"' not in raw):
            raise DataError(f"{source}: line {line[index]} opens a quote that it never closes.")
    cells = np.array(rows, dtype=object).reshape(len(rows), width)
    columns = [Column.from_cells(name.strip(), cells[:, i]) for i, name in enumerate(header)]
    columns = normalize_numbers(columns, separator, is_stored)
    return RawDataset(source, "line", line, columns, ragged)
