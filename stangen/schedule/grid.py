"""Extra breakpoints that bound the length of quadrature panels and ODE steps."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stangen.arrays import Floats, Mask
from stangen.dataset.doses import concatenate_ranges
from stangen.dataset.records import Records
from stangen.model.structure.analysis import SolverKind
from stangen.model.structure.linear import is_time_dependent
from stangen.model.tree import ZERO
from stangen.schedule.cycles import find_series_spans, repeat_cycles
from stangen.schedule.plan import Plan
from stangen.schedule.segments import find_switch_keys, insert_floating_breakpoints
from stangen.schedule.time_scales import TimeScaleEstimator
from stangen.schedule.timeline import (
    BreakpointKind,
    Timeline,
    build_timeline,
    estimate_durations,
    get_sort_keys,
    insert_breakpoints,
    select_inner_keys,
)
from stangen.schedule.transit import compute_transit_grading

# Beyond these multiples of the stiff solver's step count, the other solvers cost more than it.
MAX_STEP_RATIOS = {SolverKind.RUNGE_KUTTA: 3, SolverKind.QUADRATURE: 15}
# A matrix exponential's cost grows with the cube of this count, and Rosenbrock's about linearly.
MAX_EXPONENTIAL_STATES = 6
_STIFF_FIRST_STEP = 8.0  # in time constants
_STIFF_GROWTH = 2.0  # a step's length, relative to the time since the input last changed
MIN_STIFF_STEPS = 24  # in a reset interval
# A refinement moves its points by this fraction of a step, so that it evaluates a periodic input
# at other phases than the coarser grids do.
_POINT_SHIFT = -0.146


@dataclass(frozen=True, eq=False)
class _Events:
    """Sorted keys, as in `get_sort_keys`, with doses and switches at their typical times."""

    entries: np.ndarray  # of doses
    ends: np.ndarray  # of infusions
    changes: np.ndarray  # of any input
    knots: np.ndarray  # the changes and the breakpoints
    unlagged: np.ndarray  # the doses' recorded times, if their lags are estimated


def add_solver_breakpoints(
    plan: Plan,
    records: Records,
    timeline: Timeline,
    time_scales: TimeScaleEstimator,
    refinement_level: int,
) -> pd.DataFrame:
    """Return the timeline's breakpoints plus those for tad, switch times and the solver grid."""
    if timeline.breakpoints.empty:
        return timeline.breakpoints.assign(interval_start=0.0, interval_end=0.0)
    breakpoints, switches = _add_switch_breakpoints(plan, records, timeline, time_scales)
    if plan.structure.numerical_states:
        events = _collect_events(timeline, breakpoints, switches, time_scales)
        knots = _build_grid(events, time_scales, refinement_level)
        breakpoints = insert_breakpoints(breakpoints, np.setdiff1d(knots, events.changes))
    return insert_floating_breakpoints(plan, breakpoints)


def is_too_stiff(
    plan: Plan, records: Records | None, reference_values: Mapping[str, float] | None = None
) -> bool:
    """Whether the Rosenbrock solver would be faster at `reference_values`, or else the inits."""
    if plan.structure.linear_solver is SolverKind.MATRIX_EXPONENTIAL:
        return max(map(len, plan.structure.components)) > MAX_EXPONENTIAL_STATES
    if records is None or plan.structure.numerical_solver not in MAX_STEP_RATIOS:
        return False
    time_scales = TimeScaleEstimator(plan, records, reference_values)
    timeline = build_timeline(plan, records, np.arange(len(records.time)), time_scales, 0)
    timeline = repeat_cycles(timeline) if plan.solves_steady_states else timeline
    breakpoints, switches = _add_switch_breakpoints(plan, records, timeline, time_scales)
    events = _collect_events(timeline, breakpoints, switches, time_scales)
    _, step_counts = _count_stable_steps(events, time_scales)
    stiff_count = len(_build_stiff_mesh(events, time_scales))
    return bool(step_counts.sum() > MAX_STEP_RATIOS[plan.structure.numerical_solver] * stiff_count)


def _add_switch_breakpoints(
    plan: Plan, records: Records, timeline: Timeline, time_scales: TimeScaleEstimator
) -> tuple[pd.DataFrame, np.ndarray]:
    """Add the breakpoints for tad and fixed switches. Also return the keys of all switches."""
    breakpoints, switches = timeline.breakpoints, np.zeros(0, complex)
    if plan.dose_histories or plan.estimated_switch_times:
        breakpoints = insert_breakpoints(breakpoints, get_sort_keys(timeline.all_doses))
    if plan.model.switch_times:
        fixed_keys, switches = find_switch_keys(plan, records, breakpoints, timeline, time_scales)
        breakpoints = insert_breakpoints(breakpoints, fixed_keys)
    return breakpoints, switches


def _collect_events(
    timeline: Timeline,
    breakpoints: pd.DataFrame,
    switches: np.ndarray,
    time_scales: TimeScaleEstimator,
) -> _Events:
    plan = time_scales.plan
    if plan.solves_steady_states:  # the solver skips the geometric series
        breakpoints = breakpoints[~breakpoints.span.isin(find_series_spans(timeline))]
    entries, ends = _estimate_dose_times(plan, time_scales.records, timeline, time_scales)
    starts = get_sort_keys(breakpoints[breakpoints.kind < BreakpointKind.REGULAR])
    events = np.concatenate([starts, entries, ends, switches])
    changes = np.union1d(starts, select_inner_keys(breakpoints, events))
    knots = np.union1d(changes, get_sort_keys(breakpoints))
    unlagged = get_sort_keys(timeline.doses if plan.has_estimated_lag else timeline.doses[:0])
    return _Events(entries, ends, changes, knots, select_inner_keys(breakpoints, unlagged))


def _build_grid(
    events: _Events, time_scales: TimeScaleEstimator, refinement_level: int
) -> np.ndarray:
    plan, adapted = time_scales.plan, time_scales.adapted_grid
    structure, points = plan.structure, np.array(adapted.points, complex)
    if not structure.uses_fixed_grid:
        return np.union1d(_resolve_forcing(events, time_scales, 20.0, 7.0), points)
    if structure.numerical_solver is SolverKind.ROSENBROCK:
        knots = _build_stiff_mesh(events, time_scales)
    else:
        knots = subdivide_intervals(*_count_stable_steps(events, time_scales))
    knots = subdivide_intervals(knots, 2**adapted.level, _POINT_SHIFT)
    knots = np.union1d(knots, points)
    knots = subdivide_intervals(knots, 2 ** (refinement_level - adapted.level), _POINT_SHIFT)
    if plan.reads_time:  # a power of t, as in a Weibull hazard, is not smooth at the start
        knots = _refine_after(knots, np.diff(knots.real, prepend=-1) != 0, 6 * refinement_level)
    # A drug effect can saturate in a small fraction of the first panel, and a transit input rises
    # as time^count, which is not smooth at the dose.
    if structure.turnovers or plan.transit_routes:
        knots = _refine_after(knots, np.isin(knots, events.changes), 2 * refinement_level)
    return knots


def _resolve_forcing(
    events: _Events, time_scales: TimeScaleEstimator, time_constants: float, growth: float
) -> np.ndarray:
    """Return the knots, graded after each change for transit and the fastest linear rate."""
    knots = events.knots
    if time_scales.plan.transit_routes:  # a subject's lag may be shorter than the typical one
        knots, starts = (np.union1d(keys, events.unlagged) for keys in (knots, events.changes))
        knots = _grade_mesh(knots, starts, *compute_transit_grading(time_scales))
    rate = time_scales.estimate_rates(time_scales.plan.structure.network.states).max(initial=0)
    if not rate > 0:
        return knots
    return _grade_mesh(knots, events.changes, time_constants / rate, growth)


def _build_stiff_mesh(events: _Events, time_scales: TimeScaleEstimator) -> np.ndarray:
    """Implicit steps are stable at any length, so they only follow the transient of each change."""
    knots = _resolve_forcing(events, time_scales, 0.7, 0.5)
    rate = _estimate_numerical_rates(time_scales, np.zeros(1))[0]
    if rate > 0:
        knots = _grade_mesh(knots, events.changes, _STIFF_FIRST_STEP / rate, _STIFF_GROWTH)
    return knots if time_scales.plan.has_linear_derivatives else _limit_step_length(knots)


def _limit_step_length(knots: np.ndarray) -> np.ndarray:
    """A nonlinear system can change abruptly long after a dose, as when a target is freed."""
    length = _compute_lengths(knots)
    _, span = np.unique(knots.real[:-1], return_inverse=True)
    max_length = np.bincount(span, length)[span] / MIN_STIFF_STEPS
    counts: Floats = length / (max_length + 1e-300)
    return subdivide_intervals(knots, np.ceil(counts).clip(1))


def _count_stable_steps(
    events: _Events, time_scales: TimeScaleEstimator
) -> tuple[np.ndarray, Floats]:
    """Return knots, and how many explicit steps or panels the fastest rate needs between them."""
    plan = time_scales.plan
    if plan.structure.numerical_solver is SolverKind.RUNGE_KUTTA:
        knots, time_constants = _resolve_forcing(events, time_scales, 0.7, 0.5), 1.0
    else:
        losses = [turnover.loss for turnover in plan.structure.turnovers]
        time_constants = 2.0 if is_time_dependent(plan.model, *losses) else 8.0
        knots = _resolve_forcing(events, time_scales, 4.0, 1.0)
    started, ended = (
        np.searchsorted(keys, knots[:-1], "right") for keys in (events.entries, events.ends)
    )
    ages = np.where(started > ended, 0, _compute_ages(knots[:-1], events.changes))
    rates = _estimate_numerical_rates(time_scales, ages)
    return knots, np.maximum(np.ceil(_compute_lengths(knots) * rates / time_constants), 1)


def _estimate_dose_times(
    plan: Plan, records: Records, timeline: Timeline, time_scales: TimeScaleEstimator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys of the doses' start and end times, at typical values."""
    entries, ends = [np.zeros(0, complex)], [np.zeros(0, complex)]
    for index, route in enumerate(plan.features.routes):
        doses = timeline.doses[timeline.doses.route == index]
        rows = doses.record.to_numpy()
        lag = time_scales.evaluate_typical(route.lag or ZERO, rows)
        entries.append(get_sort_keys(doses) + 1j * lag)
        ends.append(entries[-1] + 1j * estimate_durations(records, route, rows, time_scales))
    return np.sort(np.concatenate(entries)), np.sort(np.concatenate(ends))


def _compute_ages(knots: np.ndarray, changes: np.ndarray) -> Floats:
    """The time since the latest change of input."""
    return np.asarray((knots - changes[np.searchsorted(changes, knots, side="right") - 1]).imag)


def _estimate_numerical_rates(time_scales: TimeScaleEstimator, ages: Floats) -> Floats:
    """Estimate the numerical states' fastest rate. Its drug-induced excess decays with `ages`."""
    structure = time_scales.plan.structure
    numerical, forcing = structure.numerical_states, structure.network.states
    dosed_rate = time_scales.estimate_rates(numerical).max(initial=0)
    baseline_rate = time_scales.estimate_rates(numerical, empty_states=forcing).max(initial=0)
    decay_rates = time_scales.estimate_rates(forcing)
    # Safety factors of 2 on the size and decay time cover subjects with above-typical exposure.
    excess_rate = 2 * max(dosed_rate - baseline_rate, 0)
    decay_rate = decay_rates.min() / 2 if len(decay_rates) else 0
    return np.asarray(baseline_rate + excess_rate * np.exp(-decay_rate * ages))


def _grade_mesh(
    knots: np.ndarray, changes: np.ndarray, first_step: float, growth: float
) -> np.ndarray:
    """Add knots that limit a step to max(first_step, growth * time since the last change)."""
    start, remaining, points = knots[:-1], _compute_lengths(knots), [knots]
    age = _compute_ages(start, changes)
    while True:
        max_step = np.maximum(first_step, growth * age)
        is_long = remaining > max_step
        if not is_long.any():
            return np.unique(np.concatenate(points))
        step = np.minimum(max_step, remaining / 2)[is_long]
        start = start[is_long] + 1j * step
        age, remaining = age[is_long] + step, remaining[is_long] - step
        points.append(start)


def _compute_lengths(knots: np.ndarray) -> Floats:
    """The time from each knot to the next, or 0 at the end of a reset interval."""
    return np.where(np.diff(knots.real) == 0, np.diff(knots.imag), 0)


def subdivide_intervals(knots: np.ndarray, counts: ArrayLike, shift: float = 0) -> np.ndarray:
    """Divide each interval into `counts` steps, with the new knots moved by `shift` steps."""
    length = _compute_lengths(knots)
    added = np.broadcast_to(counts, length.shape).astype(np.int64) - 1
    step_length: Floats = length / (added + 1)
    position: Floats = concatenate_ranges(added) + (1 + shift)
    offsets: Floats = position * step_length.repeat(added)
    points: np.ndarray = knots[:-1].repeat(added) + 1j * offsets
    return np.union1d(knots, points)


def _refine_after(knots: np.ndarray, is_selected: Mask, halvings: int) -> np.ndarray:
    """Repeatedly halve the step that follows each selected knot."""
    starts = np.flatnonzero(is_selected[:-1])
    offsets = np.outer(0.5 ** np.arange(1, halvings + 1), _compute_lengths(knots)[starts])
    points: np.ndarray = knots[starts] + 1j * offsets
    return np.union1d(knots, points)
