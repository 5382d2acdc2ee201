"""Breakpoints at switch times, and the segments over which a solver's inputs are constant."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stangen.arrays import Floats, Ints
from stangen.dataset.records import Records
from stangen.model.dose_history import DoseHistory
from stangen.model.tree import Expr, Ref
from stangen.schedule.plan import Plan
from stangen.schedule.time_scales import TimeScaleEstimator
from stangen.schedule.timeline import BreakpointKind, Timeline, get_sort_keys, insert_breakpoints

type Arrays = dict[str, NDArray[Any]]


def get_history_array_name(history: DoseHistory, quantity: str) -> str:
    return f"segment_{quantity}" + (f"({history.compartment})" if history.compartment else "")


def get_interval_starts(breakpoints: pd.DataFrame) -> Floats:
    """Return the start of the interval that each breakpoint ends, which is empty at a reset."""
    time = breakpoints.time.to_numpy()
    return np.where(breakpoints.kind <= BreakpointKind.SS1, time, np.roll(time, 1))


def find_latest_doses(
    plan: Plan,
    records: Records,
    breakpoints: pd.DataFrame,
    timeline: Timeline,
    history: DoseHistory,
) -> pd.DataFrame:
    """Return the `dose` (index or -1), `time` and `amt` in force in each breakpoint's interval."""
    doses = timeline.all_doses
    doses = doses[history.match_doses(plan.model, records.cmt[doses.record])]
    span, time = breakpoints.span.to_numpy(), breakpoints.time.to_numpy()
    # A dose at the start of a reset interval also applies to the empty intervals before it.
    is_at_start = time == breakpoints.time.groupby(span).transform("min").to_numpy()
    keys = get_sort_keys(doses), get_sort_keys(breakpoints)
    latest = np.where(is_at_start, np.searchsorted(*keys, "right"), np.searchsorted(*keys)) - 1
    latest[np.append(doses.span.to_numpy(), -1)[latest] != span] = -1
    values = {name: np.append(doses[name].to_numpy(), 0.0)[latest] for name in ("time", "amt")}
    return pd.DataFrame({"dose": latest, **values})


def _evaluate_switch_times(
    plan: Plan,
    records: Records,
    breakpoints: pd.DataFrame,
    timeline: Timeline,
    time_scales: TimeScaleEstimator,
) -> dict[Expr, Floats]:
    """Each switch time in each breakpoint's interval, at typical values if it is estimated."""
    overrides = {}
    for history in plan.dose_histories:
        latest = find_latest_doses(plan, records, breakpoints, timeline, history)
        overrides[Ref("dose_time", history.get_column("tad"))] = latest.time.to_numpy()
        overrides[Ref("column", history.get_column("last_dose"))] = latest.amt.to_numpy()
    rows, exprs = breakpoints.row.to_numpy(), plan.model.switch_times
    return {expr: time_scales.evaluate_typical(expr, rows, overrides) for expr in exprs}


def find_switch_keys(
    plan: Plan,
    records: Records,
    breakpoints: pd.DataFrame,
    timeline: Timeline,
    time_scales: TimeScaleEstimator,
) -> tuple[NDArray[np.complex128], NDArray[np.complex128]]:
    """The sort keys of the switches that the data fix, and of all at their typical times."""
    start, end = get_interval_starts(breakpoints), breakpoints.time.to_numpy()
    span, keys = breakpoints.span.to_numpy(), {}
    times = _evaluate_switch_times(plan, records, breakpoints, timeline, time_scales)
    for expr, time in times.items():
        is_inside = (start < time) & (time <= end)
        keys[expr] = span[is_inside] + 1j * time[is_inside]
    fixed = [values for expr, values in keys.items() if expr not in plan.estimated_switch_times]
    empty = np.zeros(0, complex)
    return np.concatenate([empty, *fixed]), np.concatenate([empty, *keys.values()])


def insert_floating_breakpoints(plan: Plan, breakpoints: pd.DataFrame) -> pd.DataFrame:
    """Split each interval once per estimated switch. The Stan program sets the split times."""
    count = len(plan.estimated_switch_times)
    if not count:
        return breakpoints
    start, end = get_interval_starts(breakpoints), breakpoints.time.to_numpy()
    breakpoints = breakpoints.assign(interval_start=start, interval_end=end)
    fractions = np.arange(1, count + 1)[:, None] / (count + 1)
    keys = breakpoints.span.to_numpy() + 1j * (start + fractions * (end - start))
    return insert_breakpoints(breakpoints, keys[:, end > start].ravel())


def assign_segments(
    plan: Plan,
    records: Records,
    breakpoints: pd.DataFrame,
    timeline: Timeline,
    time_scales: TimeScaleEstimator,
) -> Arrays:
    """A segment ends where a covariate changes, at a dose that tad reads, and at a switch."""
    keys, columns = [breakpoints.segment.to_numpy()], {"segment_row": breakpoints.row.to_numpy()}
    for history in plan.dose_histories:
        latest = find_latest_doses(plan, records, breakpoints, timeline, history)
        keys.append(latest.dose.to_numpy())
        values = {"is_dosed": 1.0 * (latest.dose >= 0), "dose_time": latest.time}
        for quantity, column in (values | {"last_dose": latest.amt}).items():
            columns[get_history_array_name(history, quantity)] = column.to_numpy()
    midpoint = (get_interval_starts(breakpoints) + breakpoints.time.to_numpy()) / 2
    columns["segment_midpoint"] = midpoint
    if plan.estimated_switch_times:
        keys = [np.arange(len(breakpoints))]
        columns |= _locate_floating_breakpoints(plan, breakpoints)
    else:
        times = _evaluate_switch_times(plan, records, breakpoints, timeline, time_scales).values()
        keys += [np.nan_to_num(np.sign(midpoint - time)).astype(np.int64) for time in times]
    segment = pd.DataFrame(dict(enumerate(keys))).groupby(list(range(len(keys)))).ngroup()
    _, first = np.unique(segment, return_index=True)
    arrays = {name: values[first] for name, values in columns.items()}
    return arrays | {"breakpoint_segment": segment.to_numpy()}


def _locate_floating_breakpoints(plan: Plan, breakpoints: pd.DataFrame) -> Arrays:
    """Each breakpoint's fixed interval, and the indices of its ends in `sort_switch_times`."""
    index: Ints = np.arange(len(breakpoints))
    is_fixed = (breakpoints.time == breakpoints.interval_end).to_numpy()
    rank = index - np.maximum.accumulate(np.where(np.roll(is_fixed, 1), index, 0))
    end_rank = np.where(is_fixed, len(plan.estimated_switch_times) + 1, rank + 1)
    return {
        "segment_earliest": breakpoints.interval_start.to_numpy(),
        "segment_latest": breakpoints.interval_end.to_numpy(),
        "segment_start_rank": rank * len(breakpoints) + index,
        "segment_end_rank": end_rank * len(breakpoints) + index,
    }
