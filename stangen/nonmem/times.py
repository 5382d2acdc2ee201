"""NM-TRAN's translation of dates and clock times to relative times."""

import datetime
import re

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Mask

DATE_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_COMMON_YEAR = 2001  # a date with no year is in one that has no leap day


def parse_hours(cell: str) -> float:
    """Read hh:mm, hh:mm:ss or a number of hours. Raises ValueError."""
    if cell in ("", "."):
        return 0.0
    return sum(float(part) / 60.0**index for index, part in enumerate(cell.split(":")))


def parse_day(cell: str, order: str, last20: int) -> int:
    """Return the day number of a date. Years up to `last20` are in the 2000s. Raises ValueError."""
    if cell in ("", "."):
        return 0
    if re.fullmatch(r"[-+]?\d+(\.0*)?", cell):
        return int(float(cell))
    parts = re.split(r"\D", cell)
    keys = order if len(parts) == 3 else order.replace("y", "")
    fields = dict(zip(keys, map(int, parts), strict=True))
    year = fields.get("y", _COMMON_YEAR)
    if year < 100:
        year += 2000 if year <= last20 else 1900
    return datetime.date(year, fields["m"], fields["d"]).toordinal()


def compute_relative_times(hours: Floats, is_origin: Mask) -> Floats:
    """Subtract from each of `hours` the latest one at which `is_origin` holds."""
    return np.asarray(hours - pd.Series(hours).where(is_origin).ffill().to_numpy())
