"""Every dose that the records give, ADDL doses included."""

from dataclasses import dataclass

import numpy as np

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Items
from stangen.model.dose_history import list_dose_histories
from stangen.model.model import Model

MAX_DOSES = 10_000_000
TIME_RELATIVE_TOLERANCE = 1e-12  # times within this tolerance are equal
DOSE_AMOUNT_COLUMNS = ("AMT", "last_dose")  # in a dose modifier, both are that dose's amount


@dataclass(frozen=True, eq=False)
class Doses:
    """Doses in order of administration. Times exclude any lag."""

    record: Ints  # the row of the dose record
    repeat: Ints  # 0 for the record's own dose, k for its k-th ADDL dose
    time: Floats
    row: Ints  # `record` for its own dose, else the row that the ADDL dose comes just before


def concatenate_ranges(counts: Ints) -> Ints:
    """Return 0, 1, ..., count - 1 for each of `counts`, concatenated."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def find_first_rows(subject: Ints) -> Mask:
    return np.diff(subject, prepend=-1) != 0


def find_reset_rows(records: Items) -> Mask:
    """Return a mask of the rows that start a reset interval: first rows, EVID 3 or 4, SS = 1."""
    return find_first_rows(records.subject) | (records.evid >= 3) | (records.ss == 1)


def expand_doses(records: Items) -> Doses:
    """Expand ADDL, omitting the doses after the last record of their reset interval."""
    is_reset = find_reset_rows(records)
    reset_interval = np.cumsum(is_reset) - 1
    last_time = records.time[np.roll(is_reset, -1)][reset_interval]
    rows = np.flatnonzero((records.evid == 1) | (records.evid == 4))
    start, interval = records.time[rows], np.where(records.ii > 0, records.ii, np.inf)[rows]
    tolerance = TIME_RELATIVE_TOLERANCE * np.maximum(np.abs(start), np.abs(last_time[rows]))
    with np.errstate(over="ignore"):
        max_repeats = (last_time[rows] - start + tolerance) // interval
    counts = 1 + np.minimum(records.addl[rows], max_repeats).astype(np.int64)
    if (total := counts.sum(dtype=float)) > MAX_DOSES:
        raise make_data_error(
            records,
            rows[counts == counts.max()],
            f"ADDL expands to {total:,.0f} doses, and the limit is {MAX_DOSES:,}. "
            "Check ADDL and II, or use SS. The longest series:",
        )

    record = np.repeat(rows, counts)
    repeat = concatenate_ranges(counts)
    time = np.minimum(records.time[record] + repeat * records.ii[record], last_time[record])
    tolerance = TIME_RELATIVE_TOLERANCE * np.maximum(np.abs(time), np.abs(records.time[record]))
    # Complex numbers sort by real part first, so one search covers all reset intervals.
    keys = reset_interval + 1j * records.time
    row = np.searchsorted(keys, reset_interval[record] + 1j * (time - tolerance))
    row = np.where(repeat == 0, record, np.maximum(row, record + 1))
    time = np.where(records.time[row] - time <= tolerance, records.time[row], time)
    order = np.lexsort((time, repeat == 0, row))
    return Doses(record[order], repeat[order], time[order], row[order])


def compute_dose_histories(model: Model, records: Items) -> dict[str, Floats]:
    """The columns tad and last_dose of each dose history; 0 before its first dose."""
    doses, rows, columns = expand_doses(records), np.arange(len(records.time)), {}
    start = np.maximum.accumulate(np.where(find_reset_rows(records), rows, 0))
    for history in list_dose_histories(model):
        is_counted = history.match_doses(model, records.cmt[doses.record])
        latest = np.searchsorted(doses.row[is_counted], rows, side="right") - 1
        record = np.append(doses.record[is_counted], -1)[latest]
        elapsed = records.time - np.append(doses.time[is_counted], 0)[latest]
        columns[history.get_column("tad")] = np.where(record >= start, elapsed, 0.0)
        columns[history.get_column("last_dose")] = np.where(record >= start, records.amt[record], 0)
    return columns
