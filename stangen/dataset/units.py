"""Units in a header or in the row under it. They are compared, never converted."""

import re
from dataclasses import replace

import numpy as np

from stangen.arrays import Mask
from stangen.dataset.cells import Column
from stangen.dataset.table import RawDataset
from stangen.dataset.view import DatasetView

TIME_UNIT_PATTERNS = {
    "s": r"s|secs?|seconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hrs?|hours?",
    "d": r"d|days?",
    "week": r"wks?|weeks?",
    "month": r"mo|months?",
    "year": r"y|yrs?|years?",
}


def parse_time_unit(text: str) -> str | None:
    text = text.strip("()[]. ").casefold()
    units = (unit for unit, regex in TIME_UNIT_PATTERNS.items() if re.fullmatch(regex, text))
    return next(units, None)


def get_time_unit(column: Column) -> str | None:
    bracketed = re.search(r"[(\[].*", column.header)
    return parse_time_unit(bracketed[0] if bracketed else column.unit)


def find_units_row(view: DatasetView, comment_rows: Mask) -> Mask:
    """The first row, if it holds no number and its TIME is a unit or a format such as hh:mm."""
    is_units_row = ~view.all_rows
    for row in np.flatnonzero(~comment_rows)[:1]:
        time = view.get_column("TIME").text[row]
        numbers = [column.numbers[row] for column in view.table.columns]
        if re.search(r"\d", time) or not np.isnan(numbers).all():
            break
        is_units_row[row] = True
        if not parse_time_unit(time) and "hh:mm" not in time.casefold():
            view.add_error(
                is_units_row,
                "The row under the header holds no number. If it is a units row, give TIME a unit "
                "such as h; otherwise delete it, or start it with #.",
                view.get_column("TIME").text,
            )
    return is_units_row


def attach_units(table: RawDataset, is_units_row: Mask) -> RawDataset:
    if not is_units_row.any():
        return table
    columns = [replace(column, unit=column.text[is_units_row][0]) for column in table.columns]
    return replace(table, columns=columns)


def check_time_unit(view: DatasetView, column: Column, expected_unit: str | None) -> None:
    unit = get_time_unit(column)
    if unit and expected_unit and unit != expected_unit and not view.is_stored:
        view.errors.messages.append(
            f"{column.header} is in {unit}, but the model's time is in {expected_unit}. "
            f"Units are not converted: give the column in {expected_unit}."
        )
