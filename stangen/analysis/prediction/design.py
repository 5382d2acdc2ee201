"""Prediction designs: time grids, dosing intervals, and records with added sample rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset import covariates, doses
from stangen.dataset.computed import compute_rows
from stangen.dataset.records import Records
from stangen.dataset.view import list_column_names
from stangen.errors import DataError, InputError
from stangen.model.computed_columns import list_source_columns
from stangen.model.dose_history import list_computed_columns
from stangen.model.model import Model
from stangen.model.structure.analysis import list_endpoint_expressions

MAX_GRID_ROWS = 2_000_000
_SPACING_WINDOW = 3
_SPACING_TOLERANCE = 0.25  # range over median, which allows for actual dosing times


@dataclass(frozen=True, eq=False)
class Periods:
    """Runs of one subject's records between resets, within which time does not decrease."""

    index_of_row: Ints
    subject: Ints
    number: Ints  # within the subject, from 1
    start: Floats
    end: Floats  # the last record, or the end of the last dosing interval if that is later


def find_periods(records: Records, until: float | None = None) -> Periods:
    """Split the records into periods. `until` is the end of each subject's last period."""
    starts = doses.find_first_rows(records.subject) | (records.evid >= 3)
    first = np.flatnonzero(starts)
    subject, start = records.subject[first], records.time[first]
    last = np.maximum.reduceat(records.time, first)
    end = np.maximum.reduceat(records.time + records.ii * (records.addl + 1), first)
    is_final = np.diff(subject, append=-1) != 0
    next_start = np.roll(start, -1)
    is_contiguous = ~is_final & (next_start >= last) & (next_start > start)
    end = np.where(is_contiguous, next_start, end)
    if until is not None:
        end[is_final] = until
    number = np.arange(len(first)) - np.searchsorted(subject, subject) + 1
    return Periods(np.cumsum(starts) - 1, subject, number, start, end)


def find_predictable_rows(model: Model, records: Records) -> Mask:
    """Return a mask of the rows that have an endpoint and a value in each column that it reads."""
    usable = np.zeros(len(records.time), dtype=bool)
    for index, endpoint in enumerate(model.endpoints):
        names = list_column_names(model, list_endpoint_expressions(endpoint))
        is_missing = np.any([pd.isna(records.columns[name]) for name in names], axis=0)
        usable |= (records.endpoint == index) & ~is_missing
    return usable


def insert_sample_rows(
    model: Model, records: Records, period: Ints, time: Floats, endpoint: int
) -> tuple[Records, Ints]:
    """Return the records with a sample after any rows at each time, and the samples' row indices.

    A sample takes its covariates from the record that drives its interval, so that it changes
    nothing for any other row.
    """
    count, row_period = len(records.time), find_periods(records).index_of_row
    # Complex numbers sort by real part first, so one search serves every period.
    previous = np.searchsorted(row_period + 1j * records.time, period + 1j * time, side="right") - 1
    has_next = ~np.append(doses.find_reset_rows(records), True)[previous + 1]
    is_backward = model.data.carry == "backward"
    source = previous + (has_next & is_backward & (time > records.time[previous]))
    order = np.lexsort((np.r_[records.time, time], np.r_[2 * np.arange(count), 2 * previous + 1]))
    origin, added = np.r_[np.arange(count), source][order], order >= count
    rows = np.argsort(order)[count:]

    blank = {"dv": np.nan, "limit": np.nan, "endpoint": endpoint, "observed": False}
    blank |= dict.fromkeys(["evid", "amt", "cmt", "rate", "ii", "addl", "ss", "censored"], 0)
    extended = records.copy_rows(origin)
    for name, value in blank.items():
        getattr(extended, name)[added] = value
    extended.time[rows] = time

    columns = dict(extended.columns)
    exprs = covariates.list_dynamics_exprs(model) + covariates.list_dose_modifiers(model)
    driving = list_column_names(model, exprs)
    required = list_column_names(model, list_endpoint_expressions(model.endpoints[endpoint]))
    occasions = [block.per for block in model.blocks]
    skipped = {*driving, *occasions, *list_computed_columns(model), "TIME", "AMT", "DV"}
    computed = {name: expr for name, expr in model.data.computed.items() if name not in skipped}
    for name in {*required, *list_source_columns(computed)} - skipped:
        columns[name][rows] = _fill_from_nearest_row(records, name, endpoint, is_backward)[source]
    items = {"TIME": extended.time, "AMT": extended.amt, "DV": extended.dv}
    columns |= {name: values for name, values in items.items() if name not in driving}
    columns |= doses.compute_dose_histories(model, extended)
    if computed:  # each sample follows the record before it, and not another sample
        event = dict.fromkeys(["EVID", "MDV", "AMT", "RATE", "II", "ADDL", "SS"], 0)
        inputs = {name: np.where(added, x, columns.get(name, 0)) for name, x in event.items()}
        inputs = columns | inputs | {"TIME": extended.time}
        compute_rows(computed, inputs, rows, np.flatnonzero(~added)[previous])
    if missing := [name for name in required if pd.isna(columns[name][rows]).any()]:
        raise DataError(
            f"{records.source}: {model.endpoints[endpoint].name} needs {', '.join(missing)}, "
            "which has no value for the times between some subject's rows."
        )
    return replace(extended, columns=columns), rows


def _fill_from_nearest_row(records: Records, name: str, endpoint: int, is_backward: bool) -> Any:
    """Return the column filled from the subject's nearest row of `endpoint`."""
    values = pd.Series(records.columns[name])
    selected = values.where((records.endpoint == endpoint) & (values != ""))
    by_subject = selected.groupby(records.subject)
    later, earlier = by_subject.bfill(), by_subject.ffill()
    return (later.fillna(earlier) if is_backward else earlier.fillna(later)).fillna(values).values


def build_time_grid(records: Records, step: float, until: float | None) -> tuple[Ints, Floats]:
    """Return the period index and the time of each grid point."""
    periods = find_periods(records, until)
    counts = np.maximum(np.floor((periods.end - periods.start) / step + 1e-9) + 1, 0)
    if not 0 < counts.sum() <= MAX_GRID_ROWS:
        raise InputError(
            f"That grid has {counts.sum():,.0f} times; it needs from 1 to {MAX_GRID_ROWS:,}. "
            "Change --step or --until."
        )
    period = np.repeat(np.arange(len(counts)), counts.astype(np.int64))
    position = np.arange(len(period)) - np.searchsorted(period, period)
    # Rounded so that 3 x 0.3 is the data's 0.9, and comes after a dose given then.
    time = np.char.mod("%.14g", periods.start[period] + position * step).astype(float)
    return period, np.maximum(time, periods.start[period])


def find_dosing_intervals(records: Records, until: float | None) -> pd.DataFrame:
    """Return period, dose (number in the subject), record, start, end, infusion (length), is_open.

    An interval ends at the next dose or after II, and is never truncated by the last row, a reset
    or `until`. Without either, it is as long as the preceding intervals, or lasts to `until` if
    that is later; `end` is NaN if neither is known. A single dose has no interval: it is followed
    to `until`, or else to the end of its period and marked `is_open`.
    """
    periods = find_periods(records, until)
    indices = np.arange(len(periods.end))
    count = len(records.time)
    # ADDL doses are expanded only up to the last row, so append one at each period's end.
    last_rows = np.searchsorted(periods.index_of_row, indices, side="right") - 1
    origin = np.sort(np.r_[np.arange(count), last_rows])
    closing = np.diff(origin, prepend=-1) == 0
    items = {name: getattr(records, name)[origin] for name in ("subject", "time", "ii", "addl")}
    items["time"][closing] = np.maximum(periods.end, records.time[last_rows])
    items |= {name: getattr(records, name)[origin] * ~closing for name in ("evid", "ss")}
    expanded = doses.expand_doses(replace(records, **items, line=records.line[origin]))

    record = origin[expanded.record]
    rate, interval = records.rate[record], records.ii[record]
    period = periods.index_of_row[record]
    table = pd.DataFrame({"period": period, "record": record, "start": expanded.time})
    table["end"] = np.where(interval > 0, expanded.time + interval, np.inf)
    table["infusion"] = np.where(rate > 0, records.amt[record] / np.where(rate > 0, rate, 1), 0)
    is_constant_infusion = (records.ss[record] > 0) & (interval == 0)
    # Of interleaved ADDL series, as for morning and evening doses, the other one is due first.
    previous = table.groupby("period")[["record", "end"]].shift()
    is_interleaved = (expanded.repeat > 0) & (previous["record"] != table["record"])
    is_interleaved &= previous["end"].between(table["start"], table["end"], inclusive="neither")
    table["end"] = table["end"].mask(is_interleaved, previous["end"])
    # Simultaneous doses share one interval.
    by_start = table[~is_constant_infusion].groupby(["period", "start"], as_index=False)
    table = by_start.agg({"record": "first", "end": "min", "infusion": "max"})
    period, start = table["period"].to_numpy(), table["start"].to_numpy()
    next_start = table.groupby("period")["start"].shift(-1).fillna(np.inf)
    end = np.minimum(table["end"].to_numpy(), next_start.to_numpy())
    has_until = (np.diff(periods.subject, append=-1) != 0)[period] & (until is not None)
    has_no_end, is_single = np.isinf(end), np.diff(period, prepend=-1) != 0
    period_end = periods.end[period]
    extrapolated = start + _infer_interval_lengths(table)
    extrapolated = np.where(has_until | is_single, np.fmax(extrapolated, period_end), extrapolated)
    table["end"] = np.where(has_no_end, extrapolated, end)
    table["is_open"] = has_no_end & is_single & ~has_until
    table["dose"] = table.groupby(periods.subject[period]).cumcount() + 1
    is_record = start == records.time[table["record"]]
    is_included = (start < period_end) | (is_record & ~has_until)
    return table[is_included & ~(table["end"] <= start)].reset_index(drop=True)


def _infer_interval_lengths(table: pd.DataFrame) -> Floats:
    """Return the median spacing of the doses before each one, or NaN if it is irregular."""
    spacing = table.groupby("period")["start"].diff()
    recent = spacing.groupby(table["period"]).rolling(_SPACING_WINDOW, min_periods=1)
    median = recent.median().to_numpy()
    is_regular = (recent.max() - recent.min()).to_numpy() <= _SPACING_TOLERANCE * median
    return np.where(is_regular & (table["infusion"] <= median * (1 + 1e-6)), median, np.nan)


def compute_time_before(end: Any, start: Any) -> Any:
    """Return a time just before `end` that excludes a dose at `end`, even after rounding."""
    return end - np.minimum(1e-9 * (end - start) + 1e-11 * np.abs(end), (end - start) / 2)


def build_period_labels(model: Model, records: Records, period: Ints) -> dict[str, Any]:
    """Return the ID column of the output rows, and `period` if any subject has several."""
    periods, header = find_periods(records), model.data.columns.get("ID", "ID")
    first = np.searchsorted(periods.index_of_row, period)
    labels = {header: records.table[header].to_numpy()[first]}
    return labels | ({"period": periods.number[period]} if periods.number.max() > 1 else {})
