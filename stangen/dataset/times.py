"""TIME as numbers, from numbers, clock times or date-times."""

import re

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints
from stangen.dataset.table import normalize_header
from stangen.dataset.units import check_time_unit
from stangen.dataset.view import DatasetView

SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86400, "week": 604800}
MIN_SERIAL_DATE = 10_000  # days: 1927 in Excel, 1987 in SAS
CLOCK_PATTERN = re.compile(r"-?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
DATE_PATTERN = re.compile(r"\d{1,4}([-/. ])\w{1,9}\1\d{2,4}|\d\d[A-Za-z]{3}\d{4}")
DATE_FORMATS = ["ISO8601"] + [
    day + clock
    for day in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d%b%Y", "%d-%b-%Y", "%d %b %Y")
    for clock in ("", " %H:%M", " %H:%M:%S", ":%H:%M", ":%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


def read_time(view: DatasetView, subject: Ints) -> Floats:
    column = view.get_column("TIME")
    view.add_error(column.missing, f"{column.header} is missing.")
    if not np.isnan(column.numbers).all():
        check_time_unit(view, column, view.model.data.time_unit)
        if view.model.data.time_unit and np.nanmin(column.numbers) > MIN_SERIAL_DATE:
            view.add_error(
                view.all_rows,
                f"{column.header} looks like dates saved as a spreadsheet's or SAS's serial "
                "numbers. Save them as dates; or, if they are elapsed times, remove time_unit.",
                column.text,
            )
        return view.read_numbers("TIME", view.all_rows)
    is_clock = column.map_cells(lambda cell: bool(CLOCK_PATTERN.fullmatch(cell)))
    if not (is_clock.any() or column.map_cells(lambda cell: bool(DATE_PATTERN.match(cell))).any()):
        return view.read_numbers("TIME", view.all_rows)
    if (unit := view.model.data.time_unit) is None:
        view.add_error(
            ~column.missing,
            f"{column.header} holds dates or clock times. State the model's unit of time, as in "
            f"data: {{time_unit: h}}; the units are {', '.join(SECONDS_PER_UNIT)}.",
            column.text,
        )
        return column.numbers
    if is_clock.any():
        seconds = column.map_cells(_parse_clock_seconds, float)
        view.add_error(~is_clock & ~column.missing, "TIME is not hh:mm.", column.text)
        if view.has_column("DATE"):
            view.add_error(view.get_column("DATE").missing, "DATE is missing.")
            seconds = seconds + _read_date_seconds(view, "DATE")
        elif np.nanmax(seconds) < SECONDS_PER_UNIT["d"]:
            _check_unread_dates(view, subject)
    else:
        seconds = _read_date_seconds(view, "TIME")
    origin = pd.Series(seconds).groupby(subject).transform("first").to_numpy(dtype=float)
    view.notes.append(f"TIME is counted in {unit} from each subject's first record.")
    return np.asarray((seconds - origin) / SECONDS_PER_UNIT[unit])


def _check_unread_dates(view: DatasetView, subject: Ints) -> None:
    """Clock times without DATE fall on one day, which a date under another header contradicts."""
    unused = {view.get_header(name).casefold() for name in view.model.data.unused}
    for column in view.table.columns:
        key = normalize_header(column.header)
        if view.is_stored or key in unused or not re.fullmatch(r"dat[123]|day|.*date", key):
            continue
        cells = pd.Series(column.text).mask(column.missing)
        view.add_error(
            (cells != cells.groupby(subject).transform("first")).to_numpy() & ~column.missing,
            f"TIME holds clock times of one day, but {column.header} changes within the subject. "
            "Give the dates in a column DATE, or name theirs in data.columns. If it is not the "
            f"record's date, set data: {{unused: [{key.upper()}]}}.",
            column.text,
        )


def _parse_clock_seconds(cell: str) -> float:
    if not (match := CLOCK_PATTERN.fullmatch(cell)):
        return np.nan
    hours, minutes, seconds = map(float, match.groups("0"))
    return (3600 * hours + 60 * minutes + seconds) * (-1 if cell.startswith("-") else 1)


def _read_date_seconds(view: DatasetView, name: str) -> Floats:
    """Parse with the format that matches the most cells; report tied formats that disagree."""
    column = view.get_column(name)
    codes, cells = pd.factorize(column.text)
    candidates = []
    for date_format in DATE_FORMATS:
        if pd.to_datetime(cells[:20], format=date_format, errors="coerce", utc=True).notna().any():
            dates = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
            candidates.append((dates - dates.min()).total_seconds().to_numpy()[codes])
    candidates.sort(key=lambda seconds: int(np.isnan(seconds).sum()))
    seconds = candidates[0] if candidates else np.full(view.row_count, np.nan)
    unparsed = np.isnan(seconds)
    hint = "Write dates as in 2024-01-31 08:30."
    view.add_error(unparsed & ~column.missing, f"{name} is not a date. {hint}", column.text)
    if len(candidates) > 1 and np.isnan(candidates[1]).sum() == unparsed.sum():
        ambiguous = (candidates[1] != seconds) & ~unparsed
        view.add_error(ambiguous, f"{name} could be day/month or month/day. {hint}", column.text)
        return np.where(ambiguous, np.nan, seconds)
    has_zone = column.match_cells(r":\d\d(\.\d+)? ?(Z|[+-][\d:]+)$")
    if has_zone.any():
        cause = f"{name} has a time zone on other rows, but none here."
        view.add_error(~has_zone & ~unparsed, cause, column.text)
    return seconds
