"""NONMEM's event rules, as far as the data fix them.

Records become breakpoints and doses. A reset interval (the column `span`) starts from the initial
state: at a subject's first record, at a reset, or as the run-in that approximates a steady state.
A breakpoint is a time in it at which a prediction is output or a parameter changes; its row
supplies the parameters of the interval that it ends. A dose acts just before the first breakpoint
at or after its entry time. A later dose is assigned to the END breakpoint, which has no output,
so a reset cancels it.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints
from stangen.dataset.doses import (
    TIME_RELATIVE_TOLERANCE,
    concatenate_ranges,
    expand_doses,
    find_first_rows,
    find_reset_rows,
)
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records
from stangen.model.model import Route
from stangen.model.tree import ONE, ZERO
from stangen.schedule.delays import compute_transit_horizons
from stangen.schedule.plan import Plan, find_segment_starts, get_route_rates
from stangen.schedule.time_scales import TimeScaleEstimator

INFINITE_INTERVAL = 1e100
RUN_IN_TIME_CONSTANTS = 12
RUN_IN_DOSE_RANGE = (3, 500)


class BreakpointKind(IntEnum):
    RESET = 0  # amounts start from their initial values
    SS1 = 1  # SS = 1: amounts are the preceding run-in's final amounts
    SS2 = 2  # SS = 2: a run-in's final amounts are added
    REGULAR = 3
    END = 4


class EventPhase(IntEnum):
    """The order of events at one record. The column `slot` is row * len(EventPhase) + phase."""

    ARRIVAL = 0
    SS2 = 1
    EVENT = 2
    END = 3


@dataclass(frozen=True, eq=False)
class Timeline:
    # span, slot, time, row, kind, period (of a run-in), source (SS2's run-in), read (output row)
    breakpoints: pd.DataFrame
    # span, slot, time, record, amt, interval (of an implied steady-state dose), route, rate
    doses: pd.DataFrame
    all_doses: pd.DataFrame  # span, time, amt of each dose to any compartment, for tad


def build_timeline(
    plan: Plan, records: Records, rows: Ints, time_scales: TimeScaleEstimator, refinement_level: int
) -> Timeline:
    """Build the breakpoints and doses that predict `rows`."""
    count = len(records.time)
    reset_interval = np.cumsum(find_reset_rows(records)) - 1
    last_output_row = np.full(reset_interval[-1] + 1, -1)
    np.maximum.at(last_output_row, reset_interval[rows], rows)
    is_needed = np.arange(count) <= last_output_row[reset_interval]
    # Run-ins sort before the reset interval that they initialize, that of SS = 1 last.
    main_span = reset_interval * (count + 2) + count + 1
    run_in_span = reset_interval * (count + 2) + np.where(records.ss == 1, count, np.arange(count))
    ss_rows = np.flatnonzero(is_needed & (records.ss > 0) & plan.features.steady_states)
    cycles, length = _compute_run_in_lengths(plan, records, ss_rows, time_scales, refinement_level)

    run_ins = pd.DataFrame({"span": run_in_span[ss_rows], "row": ss_rows})
    run_ins["period"] = length if plan.sums_steady_states else INFINITE_INTERVAL
    candidates = _build_record_breakpoints(plan, records, rows, time_scales, main_span, run_in_span)
    starts = run_ins.assign(slot=-1, time=records.time[ss_rows] - length, kind=BreakpointKind.RESET)
    ends = run_ins.assign(slot=0, time=records.time[ss_rows], kind=BreakpointKind.END)
    breakpoints = pd.concat([candidates[is_needed.repeat(len(EventPhase))], starts, ends])
    breakpoints = breakpoints.fillna({"read": -1, "source": -1, "exists": 1}).query("exists == 1")
    dtypes = dict.fromkeys(["span", "slot", "row", "kind", "read", "source"], np.int64)
    breakpoints = breakpoints.astype(dtypes).sort_values(["span", "slot"], ignore_index=True)
    breakpoints = _drop_unused_breakpoints(plan, records, breakpoints)

    expanded = expand_doses(records)
    doses = pd.DataFrame({"record": expanded.record, "time": expanded.time})
    doses["span"] = main_span[expanded.record]
    doses["slot"] = expanded.record * len(EventPhase) + EventPhase.EVENT
    doses["amt"] = records.amt[expanded.record]
    doses["interval"] = INFINITE_INTERVAL
    doses = doses[is_needed[expanded.row]]
    implied = _build_implied_doses(records, ss_rows, cycles, length).assign(slot=0)
    implied["span"] = run_in_span[implied.record]
    all_doses = pd.concat([implied[implied.amt < INFINITE_INTERVAL], doses])
    all_doses = all_doses.sort_values(["span", "time"], kind="stable")

    routed = []
    for index, route in enumerate(plan.features.routes):
        overlap = _count_overlapping_doses(
            plan, records, route, ss_rows, time_scales, refinement_level
        )
        counts = cycles + np.maximum(overlap - 1, 0)
        earlier = _build_implied_doses(records, ss_rows, counts, length)
        earlier = earlier.assign(span=run_in_span[earlier.record], slot=0)
        running = _build_implied_doses(records, ss_rows, overlap, length)
        running["span"] = main_span[running.record]
        running["slot"] = running.record * len(EventPhase) + EventPhase.EVENT
        route_doses = pd.concat([doses, earlier, running])
        route_doses = route_doses[records.cmt[route_doses.record] == route.number]
        rate = get_route_rates(records, route)[route_doses.record]
        routed.append(route_doses.assign(route=index, rate=rate))
    empty = doses.iloc[:0].assign(route=0, rate=0.0)
    return Timeline(breakpoints, pd.concat([empty, *routed], ignore_index=True), all_doses)


def _build_record_breakpoints(
    plan: Plan,
    records: Records,
    rows: Ints,
    time_scales: TimeScaleEstimator,
    span: Ints,
    run_in_span: Ints,
) -> pd.DataFrame:
    """Build one candidate breakpoint for each phase of each record."""
    count, phases = len(records.time), len(EventPhase)
    indices = np.arange(count)
    is_reset = find_reset_rows(records)
    ss = records.ss * plan.features.steady_states
    time, row = np.tile(records.time[:, None], phases), np.tile(indices[:, None], phases)
    if plan.model.data.carry == "forward":
        row[:, EventPhase.ARRIVAL] -= ~is_reset
    if (initial_time := plan.model.initial_time) is not None:
        first = np.flatnonzero(find_first_rows(records.subject) & (records.evid < 3) & (ss != 1))
        time[first, EventPhase.ARRIVAL] = time_scales.evaluate_typical(initial_time, first)
    kind = np.full((count, phases), BreakpointKind.REGULAR)
    kind[:, [EventPhase.SS2, EventPhase.END]] = BreakpointKind.SS2, BreakpointKind.END
    reset_kind = np.where(ss == 1, BreakpointKind.SS1, BreakpointKind.RESET)
    kind[is_reset, EventPhase.ARRIVAL] = reset_kind[is_reset]
    read, source = np.full((count, phases), -1), np.full((count, phases), -1)
    read[rows, EventPhase.EVENT] = rows
    source[:, EventPhase.SS2] = run_in_span
    exists = np.ones((count, phases), np.int64)
    exists[:, EventPhase.SS2] = ss == 2
    exists[:, EventPhase.END] = 0
    if plan.schedules_in_stan or plan.features.infusions:
        sorted_rows = np.sort(rows)
        exists[sorted_rows[np.diff(span[sorted_rows], append=-1) != 0], EventPhase.END] = 1
    columns = {"time": time, "row": row, "kind": kind, "read": read, "source": source}
    columns |= {"exists": exists, "span": span.repeat(phases), "slot": np.arange(count * phases)}
    flattened = {name: values.ravel() for name, values in columns.items()}
    return pd.DataFrame(flattened).assign(period=INFINITE_INTERVAL)


def _drop_unused_breakpoints(
    plan: Plan, records: Records, breakpoints: pd.DataFrame
) -> pd.DataFrame:
    """Drop the regular breakpoints that have no output and end no segment."""
    segment = np.cumsum(find_segment_starts(records, plan.segment_columns))[breakpoints.row]
    ends_segment = np.diff(segment, append=-1) != 0
    before_ss2 = breakpoints.kind.shift(-1) == BreakpointKind.SS2
    is_used = (breakpoints.kind != BreakpointKind.REGULAR) | (breakpoints.read >= 0)
    is_used |= ends_segment | before_ss2
    return breakpoints.assign(segment=segment)[is_used].reset_index(drop=True)


def _compute_run_in_lengths(
    plan: Plan,
    records: Records,
    ss_rows: Ints,
    time_scales: TimeScaleEstimator,
    refinement_level: int,
) -> tuple[Ints, Floats]:
    """Doses and time in each run-in. A closed form needs one cycle, repeated indefinitely."""
    interval = records.ii[ss_rows]
    if plan.has_exact_steady_state or not ss_rows.size:
        return np.ones(len(ss_rows), np.int64), np.where(interval > 0, interval, 1.0)
    slowest_rate = time_scales.estimate_rates(plan.structure.states).min(initial=np.inf)
    if plan.solves_steady_states:  # any length is a cycle of a constant infusion
        return np.ones(len(ss_rows), np.int64), np.where(interval > 0, interval, 1 / slowest_rate)
    settling_time = RUN_IN_TIME_CONSTANTS / slowest_rate
    interval = np.where(interval > 0, interval, settling_time / RUN_IN_DOSE_RANGE[0])
    cycles = np.ceil(np.clip(settling_time / interval, *RUN_IN_DOSE_RANGE)).astype(np.int64)
    cycles *= 1 + refinement_level
    return np.where(records.ii[ss_rows] > 0, cycles, 1), cycles * interval


def _build_implied_doses(
    records: Records, ss_rows: Ints, counts: Ints, length: Floats
) -> pd.DataFrame:
    """The latest doses that each steady-state record implies."""
    record = ss_rows.repeat(counts)
    interval, cycles_before = records.ii[record], concatenate_ranges(counts) + 1
    # A constant infusion began long before its run-in, and stops at the run-in's END breakpoint.
    is_constant = interval == 0
    elapsed = np.where(is_constant, 1e9 * length.repeat(counts), cycles_before * interval)
    doses = pd.DataFrame({"record": record, "time": records.time[record] - elapsed})
    doses["amt"] = np.where(is_constant, INFINITE_INTERVAL, records.amt[record])
    return doses.assign(interval=np.where(is_constant, INFINITE_INTERVAL, interval))


def _count_overlapping_doses(
    plan: Plan,
    records: Records,
    route: Route,
    ss_rows: Ints,
    time_scales: TimeScaleEstimator,
    refinement_level: int,
) -> Ints:
    """How many implied doses may still be infused or in transit at each steady-state record."""
    interval = records.ii[ss_rows]
    is_on_route = (records.cmt[ss_rows] == route.number) & (interval > 0)
    is_late = is_on_route & (time_scales.evaluate_typical(route.lag or ZERO, ss_rows) >= interval)
    if is_late.any():
        raise make_data_error(
            records,
            ss_rows[is_late],
            f"The lag of {route.name} is not below II, so NONMEM's steady state is not defined. "
            "Give these doses with ADDL, or shorten the lag.",
        )
    if route.transit_count:
        horizon = compute_transit_horizons(plan, records, time_scales.delay_limits, route, ss_rows)
        counts = np.ceil(horizon / np.where(is_on_route, interval, 1)) + (route.lag is not None)
        return np.asarray(np.where(is_on_route, counts, 0), np.int64)
    rate = get_route_rates(records, route)[ss_rows]
    duration = estimate_durations(records, route, ss_rows, time_scales)
    if plan.schedules_in_stan:
        duration = interval + 3 * 2**refinement_level * duration
    infused = is_on_route & (rate != 0)
    overlap = np.where(infused, duration, 0) / np.where(infused, interval, 1)
    return np.asarray(np.ceil(overlap), np.int64)


def estimate_durations(
    records: Records, route: Route, rows: Ints, time_scales: TimeScaleEstimator
) -> Floats:
    """How long these records' doses run at typical values; exact where the data fix it."""
    rate, evaluate = get_route_rates(records, route)[rows], time_scales.evaluate_typical
    amount = evaluate(route.bioavailability or ONE, rows) * records.amt[rows]
    infusion_rate = np.where(rate == -1, evaluate(route.rate or ONE, rows), rate)
    duration = np.divide(amount, infusion_rate, out=np.zeros(len(rows)), where=infusion_rate > 0)
    return np.where(rate == -2, evaluate(route.duration or ZERO, rows), duration)


def find_next_breakpoints(breakpoints: pd.DataFrame, span: Ints, time: Floats, first: Ints) -> Ints:
    """Return the first breakpoint at or after `time`, from index `first` and within `span`."""
    # Complex numbers sort by real part first, so one search covers all reset intervals.
    keys = span + 1j * (time - TIME_RELATIVE_TOLERANCE * np.abs(time))
    indices = np.searchsorted(get_sort_keys(breakpoints), keys)
    return np.asarray(np.clip(indices, first, find_last_breakpoints(breakpoints, span)))


def find_last_breakpoints(breakpoints: pd.DataFrame, span: Ints) -> Ints:
    return np.searchsorted(breakpoints.span.to_numpy(), span, side="right") - 1


def get_sort_keys(events: pd.DataFrame) -> np.ndarray:
    """Encode (reset interval, time) as complex numbers, which sort lexicographically."""
    return np.asarray(events.span.to_numpy() + 1j * events.time.to_numpy())


def select_inner_keys(breakpoints: pd.DataFrame, keys: np.ndarray) -> np.ndarray:
    """Return the `keys` after their reset interval's first breakpoint, up to its last."""
    following = np.searchsorted(get_sort_keys(breakpoints), keys)
    span = np.append(breakpoints.span.to_numpy(), -1)
    return np.asarray(keys[(span[following] == keys.real) & (span[following - 1] == keys.real)])


def insert_breakpoints(breakpoints: pd.DataFrame, keys: np.ndarray) -> pd.DataFrame:
    """Split intervals at `keys`. A new breakpoint takes the row of the one that follows it."""
    keys = select_inner_keys(breakpoints, np.setdiff1d(keys, get_sort_keys(breakpoints)))
    inserted = breakpoints.iloc[np.searchsorted(get_sort_keys(breakpoints), keys)]
    inserted = inserted.assign(time=keys.imag, kind=BreakpointKind.REGULAR, read=-1, source=-1)
    merged = pd.concat([inserted, breakpoints])
    return merged.sort_values(["span", "slot", "time"], ignore_index=True)
