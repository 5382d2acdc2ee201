"""The flat arrays that a program reads, named as in its data block.

Steps are stored batch by batch: every subject's first step, then every second one, longest
subject first. One slice then advances all subjects at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stangen.arrays import Ints
from stangen.dataset.doses import TIME_RELATIVE_TOLERANCE
from stangen.dataset.records import Records
from stangen.model.structure.analysis import SolverKind
from stangen.schedule.batches import batch_steps
from stangen.schedule.candidates import (
    arrange_diagonals,
    build_knot_pairs,
    expand_entry_candidates,
    expand_stop_candidates,
    group_entry_candidates,
    split_dose_series,
)
from stangen.schedule.cycles import build_cycle_arrays, repeat_cycles
from stangen.schedule.grid import add_solver_breakpoints
from stangen.schedule.plan import Plan
from stangen.schedule.segments import Arrays, assign_segments
from stangen.schedule.ties import count_passes
from stangen.schedule.time_scales import TimeScaleEstimator
from stangen.schedule.timeline import (
    INFINITE_INTERVAL,
    BreakpointKind,
    build_timeline,
    find_last_breakpoints,
    find_next_breakpoints,
    get_sort_keys,
)
from stangen.schedule.transit import build_transit_arrays

KNOT_COLUMNS = ("dose", "breakpoint", "deadline", "start_slack", "end_slack")


@dataclass(frozen=True, eq=False)
class EventArrays:
    """Indices count from 0. `obs_` arrays follow the requested rows."""

    arrays: Mapping[str, NDArray[Any]]
    doses: pd.DataFrame  # record, route, rate and amt, in the order of the dose_ arrays
    pass_count: int = 1


def build_event_arrays(
    plan: Plan, records: Records, rows: Ints, time_scales: TimeScaleEstimator, refinement_level: int
) -> EventArrays:
    timeline = build_timeline(plan, records, rows, time_scales, refinement_level)
    timeline = repeat_cycles(timeline) if plan.solves_steady_states else timeline
    breakpoints = add_solver_breakpoints(plan, records, timeline, time_scales, refinement_level)
    if plan.schedules_in_stan and not plan.uses_superposition:
        breakpoints = split_dose_series(breakpoints, timeline.all_doses)
    arrays = assign_segments(plan, records, breakpoints, timeline, time_scales)
    breakpoints["segment"] = arrays.pop("breakpoint_segment")
    breakpoints["subject"] = records.subject[breakpoints.row]
    breakpoints["keep"] = (breakpoints.kind != BreakpointKind.RESET).astype(float)
    breakpoints["is_start"] = breakpoints.kind <= BreakpointKind.SS1
    breakpoints["adds"] = (breakpoints.kind == BreakpointKind.SS2).astype(float)
    run_in_end = find_last_breakpoints(breakpoints, breakpoints.source.to_numpy())
    breakpoints["added"] = np.where(breakpoints.adds, run_in_end, breakpoints.index)
    outputs = breakpoints.read[breakpoints.read >= 0]
    row_breakpoint = np.zeros(len(records.time), np.int64)
    row_breakpoint[outputs] = outputs.index
    obs_breakpoint = row_breakpoint[rows]

    doses = _assign_dose_breakpoints(timeline.doses, breakpoints)
    is_reset = breakpoints.kind == BreakpointKind.RESET
    starts = breakpoints[is_reset & (breakpoints.period == INFINITE_INTERVAL)]
    arrays["obs_segment"] = breakpoints.segment.to_numpy()[obs_breakpoint]
    arrays |= {"start_segment": starts.segment.to_numpy(), "start_time": starts.time.to_numpy()}
    if plan.schedules_in_stan:
        doses = expand_entry_candidates(doses, breakpoints, time_scales)
    if plan.uses_superposition:
        steps, breakpoint_step, doses = _build_superposition_steps(
            plan, breakpoints, doses, arrays, obs_breakpoint
        )
    elif plan.schedules_in_stan:
        entries = group_entry_candidates(doses, breakpoints, time_scales)
        doses = entries.drop_duplicates("dose")
        stops = expand_stop_candidates(doses, breakpoints, time_scales)
        steps, breakpoint_step = _build_candidate_steps(breakpoints, entries, stops, arrays)
    else:
        steps, breakpoint_step = _build_knot_steps(breakpoints, doses, arrays)
    arrays |= steps
    if plan.transit_routes:
        first_rank = (
            steps["step_rank"][breakpoint_step[doses.breakpoint - 1]] + 1
            if plan.schedules_in_stan
            else steps["step_rank"][arrays["dose_step"]]
        )
        arrays |= build_transit_arrays(time_scales, doses, first_rank, steps)
    if plan.solves_steady_states:
        arrays |= build_cycle_arrays(plan, arrays, refinement_level)
    arrays["dose_segment"] = breakpoints.segment.to_numpy()[doses.breakpoint]
    arrays["dose_record_segment"] = doses.record_segment.to_numpy()
    arrays |= {"dose_time": doses.time.to_numpy(), "dose_interval": doses.interval.to_numpy()}
    arrays["obs_step"] = breakpoint_step[obs_breakpoint]
    arrays["start_step"] = breakpoint_step[starts.index]
    has_series = (
        plan.structure.linear_solver is SolverKind.CLOSED_FORM and plan.structure.components[1:]
    )
    return EventArrays(arrays, doses, count_passes(time_scales, arrays) if has_series else 1)


def _assign_dose_breakpoints(doses: pd.DataFrame, breakpoints: pd.DataFrame) -> pd.DataFrame:
    """Add to each dose the index of the breakpoint that it precedes, ignoring any lag."""
    if doses.empty and not breakpoints.empty:
        # A dose of amount 0 keeps the program's vectors non-empty.
        doses = breakpoints.iloc[1:2][["span", "slot", "time"]].assign(record=breakpoints.row[1])
        doses = doses.assign(amt=0.0, interval=INFINITE_INTERVAL, route=0, rate=0.0)
    span = doses.span.to_numpy()
    slots = breakpoints.span.to_numpy() + 1j * breakpoints.slot.to_numpy()
    first = np.searchsorted(slots, span + 1j * doses.slot.to_numpy())
    index = find_next_breakpoints(breakpoints, span, doses.time.to_numpy(), first)
    return doses.assign(breakpoint=index, record_segment=breakpoints.segment.to_numpy()[first])


def _build_steps(ends: pd.DataFrame) -> Arrays:
    """Build one step for each row of `ends`, starting at the previous row."""
    _, arrays = batch_steps(ends.subject.to_numpy())
    position, rank, time = arrays["step_order"], arrays["step_rank"], ends.time.to_numpy()
    length = np.where(ends.is_start, 0, np.diff(time, prepend=0))
    length = ends.length.to_numpy() if "length" in ends else length
    names = {"segment": "segment", "carryover": "keep", "is_ss2": "adds", "ss_interval": "period"}
    columns = {f"step_{name}": ends[column].to_numpy() for name, column in names.items()}
    columns |= {"step_length": length, "step_time": time - length}
    columns["step_end_key"] = get_sort_keys(ends)
    columns["step_ss2_source"] = position[ends.added.to_numpy()]
    return arrays | {name: values[rank] for name, values in columns.items()}


def _build_candidate_steps(
    breakpoints: pd.DataFrame, entries: pd.DataFrame, stops: pd.DataFrame, arrays: Arrays
) -> tuple[Arrays, Ints]:
    """Build a step for each breakpoint and each knot. The program sets their lengths."""
    knots = pd.concat([entries, stops])
    following, knot_count = knots.breakpoint.to_numpy(), len(knots)
    arrays |= build_knot_pairs(following)
    index = np.append(following, breakpoints.index)
    order = np.argsort(index, kind="stable")
    step_index, is_knot = np.argsort(order), order < knot_count
    ends = breakpoints.iloc[index[order]].reset_index(drop=True)
    ends["added"] = step_index[knot_count + ends.added]
    ends.loc[is_knot, "adds"] = 0.0
    steps = _build_steps(ends)
    position, breakpoint_index = steps["step_order"], breakpoints.index.to_numpy()
    steps["step_is_contiguous"] = 1.0 - ends.is_start.to_numpy()[steps["step_rank"]]
    is_stop = np.arange(knot_count) >= len(entries)
    arrays |= {f"knot_{name}": knots[name].to_numpy() for name in KNOT_COLUMNS}
    arrays |= {
        "dose_first_knot": np.flatnonzero(np.diff(entries.dose, prepend=-1)),
        "dose_last_knot": np.flatnonzero(np.diff(entries.dose, append=-1)),
        "knot_is_stop": 1.0 * is_stop,
        "knot_sign": np.where(is_stop, -1.0, knots.rate != 0),
        "knot_end_step": position[step_index[:knot_count]],
        "knot_next_step": position[step_index[:knot_count] + 1],
        "breakpoint_time": breakpoints.time.to_numpy(),
        "breakpoint_segment": breakpoints.segment.to_numpy(),
        "breakpoint_previous": breakpoint_index - ~breakpoints.is_start.to_numpy(),
        "breakpoint_step": position[step_index[knot_count:]],
    }
    return steps, arrays["breakpoint_step"]


def _build_superposition_steps(
    plan: Plan, breakpoints: pd.DataFrame, doses: pd.DataFrame, arrays: Arrays, obs_breakpoint: Ints
) -> tuple[Arrays, Ints, pd.DataFrame]:
    """Build steps that each sum, by superposition, the doses that enter during them."""
    # A dose that enters after the last output of its reset interval has no effect.
    is_step = ((breakpoints.kind != BreakpointKind.END) | (breakpoints.slot == 0)).to_numpy(
        copy=True
    )
    ends, doses = breakpoints.copy(), doses[is_step[doses.breakpoint]]
    if plan.samples_between_steps:
        latest_dose = doses.groupby("breakpoint").time.max().reindex(breakpoints.index)
        is_regular = (breakpoints.kind == BreakpointKind.REGULAR).to_numpy()
        is_step = ~is_regular | latest_dose.notna().to_numpy()
        ends["time"] = ends.time.where(~is_regular, np.minimum(latest_dose, ends.time))
        # A reset interval that starts with a dose needs no empty step before it.
        follows_reset = (breakpoints.kind.shift() == BreakpointKind.RESET).to_numpy()
        starts_with_dose = is_step & is_regular & follows_reset
        ends.loc[starts_with_dose, ["keep", "is_start"]] = [0.0, True]
        is_step &= ~np.roll(starts_with_dose, -1)
    step_index = np.cumsum(is_step) - 1
    ends = ends[is_step].assign(added=step_index[breakpoints.added[is_step]])
    steps = _build_steps(ends)
    breakpoint_step, end_time = steps["step_order"][step_index], ends.time.to_numpy()[step_index]
    arrays["obs_offset"] = (breakpoints.time.to_numpy() - end_time)[obs_breakpoint]

    doses = doses.assign(step=breakpoint_step[doses.breakpoint])
    doses = doses.sort_values(["step", "route", "time"], ignore_index=True)
    steady = (doses.interval < INFINITE_INTERVAL) & plan.has_exact_steady_state
    doses["period"] = doses.interval.where(steady, 1.0)
    doses["repeats"] = np.where(steady, INFINITE_INTERVAL, 1)
    if plan.uses_geometric_series and not plan.has_lag:  # each lagged dose has its own weight
        doses = _merge_dose_series(doses)
    order, arrays["diagonal_start"], arrays["step_group_rank"] = arrange_diagonals(
        doses.step.to_numpy(), len(ends)
    )
    doses = doses.iloc[order]
    arrays["dose_elapsed"] = np.maximum(end_time[doses.breakpoint] - doses.time.to_numpy(), 0)
    arrays["dose_series_interval"] = doses.period.to_numpy()
    arrays["dose_series_duration"] = (doses.period * doses.repeats).to_numpy()
    if plan.has_estimated_lag:
        time = breakpoints.time.to_numpy()
        arrays["dose_min_lag"] = (
            time[doses.breakpoint - 1] - doses.time + doses.start_slack
        ).to_numpy()
        arrays["dose_max_lag"] = (time[doses.breakpoint] - doses.time + doses.end_slack).to_numpy()
        arrays["dose_lag_limit"] = (doses.deadline - doses.time).to_numpy()
    return steps, breakpoint_step, doses


def _merge_dose_series(doses: pd.DataFrame) -> pd.DataFrame:
    """Replace equal, equally spaced doses within a step by the last one and a repeat count."""
    gap = doses.time.diff()
    is_repeat = (doses[["step", "route", "amt"]].diff() == 0).all(axis=1) & (gap > 0)
    is_regular = gap.diff().abs() <= TIME_RELATIVE_TOLERANCE * doses.time.abs()
    series = (~is_repeat | (is_repeat.shift(fill_value=False) & ~is_regular)).cumsum()
    size = series.map(series.value_counts())
    length = doses.time - doses.time.groupby(series).transform("first")
    period = doses.period.where(size == 1, length / (size - 1))
    repeats = doses.repeats.where(size == 1, size)
    return doses.assign(period=period, repeats=repeats)[series != series.shift(-1)]


def _build_knot_steps(
    breakpoints: pd.DataFrame, doses: pd.DataFrame, arrays: Arrays
) -> tuple[Arrays, Ints]:
    """Steps that end at every breakpoint and at every change of input."""
    span, entry, entry_index = (doses[name].to_numpy() for name in ("span", "time", "breakpoint"))
    infused = np.flatnonzero(doses.rate > 0)
    stop = entry[infused] + (doses.amt / doses.rate).to_numpy()[infused]
    stop_index = find_next_breakpoints(breakpoints, span[infused], stop, entry_index[infused])
    index = np.concatenate([entry_index, stop_index, breakpoints.index])
    fixed_time, change_count = breakpoints.time.to_numpy(), len(entry) + len(stop)
    time = np.concatenate([entry, stop, fixed_time])
    following = index[:change_count]
    time[:change_count] = time[:change_count].clip(fixed_time[following - 1], fixed_time[following])
    order = np.lexsort((time, index))

    knots = breakpoints.iloc[index[order]].assign(time=time[order]).reset_index(drop=True)
    knots["length"] = np.where(knots.is_start, 0, np.diff(knots.time, prepend=0))
    is_change = order < change_count
    # A change acts at the start of the next step. An empty step in which nothing acts is skipped.
    is_required = (knots.read >= 0) | knots.kind.isin([BreakpointKind.SS2, BreakpointKind.END])
    is_step = ((knots.length > 0) | np.roll(is_change, 1) | (~is_change & is_required)).to_numpy()
    step_index = np.cumsum(is_step) - is_step
    knot_steps = np.empty_like(step_index)
    knot_steps[order] = np.where(is_change, np.roll(step_index, -1), step_index)
    ends = knots[is_step].assign(keep=knots.keep.groupby(step_index).min().to_numpy())
    steps = _build_steps(ends.assign(added=knot_steps[change_count + ends.added.to_numpy()]))
    knot_positions = steps["step_order"][knot_steps]

    arrays["dose_step"] = knot_positions[: len(entry)]
    arrays["dose_stop_step"] = arrays["dose_step"].copy()
    arrays["dose_stop_step"][infused] = knot_positions[len(entry) : change_count]
    return steps, knot_positions[change_count:]
