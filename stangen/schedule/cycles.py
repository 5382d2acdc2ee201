"""Steady states that a fixed-step solver solves as an equation, over one dosing cycle.

Each takes two reset intervals. The first gives the linear compartments their exact troughs, as a
geometric series; they are wrong inside it, so the numerical solver skips it. The second is the
cycle, which starts from those troughs.
"""

import numpy as np
import pandas as pd

from stangen.arrays import Ints, Mask
from stangen.schedule.batches import batch_steps
from stangen.schedule.plan import Plan
from stangen.schedule.segments import Arrays
from stangen.schedule.timeline import INFINITE_INTERVAL, BreakpointKind, Timeline

NO_STEADY_STATE_MESSAGE = "a dose with SS has no steady state: the amounts keep changing"
NEWTON_STEP_COUNT = 12  # reaches 99% of the maximal rate of Michaelis-Menten elimination
_LINEAR_STEP_COUNT = 4  # one undamped step solves a linear cycle; the others refine it
_MIN_DAMPING = 1e-6  # far above the rounding error of the Jacobian's finite differences


def find_series_spans(timeline: Timeline) -> Ints:
    breakpoints = timeline.breakpoints
    return np.unique(breakpoints.span[breakpoints.period < INFINITE_INTERVAL])


def repeat_cycles(timeline: Timeline) -> Timeline:
    """Follow the reset interval of each geometric series by a copy, which is the cycle."""
    series_spans = find_series_spans(timeline)

    def repeat_events(events: pd.DataFrame) -> pd.DataFrame:
        series = events[events.span.isin(series_spans)]
        copies = series.assign(span=2 * series.span), events.assign(span=2 * events.span + 1)
        return pd.concat(copies, ignore_index=True)

    repeated = repeat_events(timeline.breakpoints).sort_values(
        "span", kind="stable", ignore_index=True
    )
    is_cycle = (repeated.period < INFINITE_INTERVAL) & (repeated.span % 2 == 1)
    repeated.loc[is_cycle & (repeated.kind == BreakpointKind.RESET), "kind"] = BreakpointKind.SS1
    repeated.loc[is_cycle, "period"] = INFINITE_INTERVAL
    repeated["source"] = 2 * repeated.source + 1
    all_doses = repeat_events(timeline.all_doses).sort_values("span", kind="stable")
    return Timeline(repeated, repeat_events(timeline.doses), all_doses)


def build_cycle_arrays(plan: Plan, arrays: Arrays, refinement_level: int) -> Arrays:
    """Return the arrays with which a solver finds the steady states among these steps."""
    order, rank = arrays["step_order"], arrays["step_rank"]
    span = arrays["step_end_key"].real[order].astype(np.int64)  # from here on, in time order
    is_series = arrays["step_ss_interval"][order] < INFINITE_INTERVAL
    is_cycle = np.isin(span, span[is_series] + 1)
    first, last = np.searchsorted(span, span), np.searchsorted(span, span, "right") - 1
    by_step = {
        "step_is_solved": 1.0 * ~is_series,
        "step_is_cycle": 1.0 * is_cycle,
        "step_cycle_start": np.where(is_cycle, first - 1, 0),
        "step_cycle_end": np.where(is_cycle, last, 0),
    }
    result = {name: values[rank] for name, values in by_step.items()}
    if plan.structure.ode_states:
        copy_count = len(plan.structure.ode_states) + 1
        result |= _build_slots(arrays, span, is_cycle, ~is_series & ~is_cycle, copy_count)
        count = NEWTON_STEP_COUNT + 2 * refinement_level
        damping = np.maximum(
            0.1 ** (np.arange(count - 1) * NEWTON_STEP_COUNT / count), _MIN_DAMPING
        )
        if plan.transit_routes and plan.has_linear_derivatives:
            count = _LINEAR_STEP_COUNT + refinement_level // 2
            damping = np.full(count - 1, _MIN_DAMPING)
        result["newton_damping"] = np.r_[1e60, damping][: count * is_cycle.any()]
    return result


def _build_slots(
    arrays: Arrays, span: Ints, is_cycle: Mask, is_regular: Mask, copy_count: int
) -> Arrays:
    """Batch `copy_count` copies of each cycle, and then the reset intervals that have records.

    A slot holds the amounts after one step, or the troughs from which one copy starts.
    """
    order = arrays["step_order"]
    cycle_steps, regular_steps = np.flatnonzero(is_cycle), np.flatnonzero(is_regular)
    _, first, cycle = np.unique(span[cycle_steps], return_index=True, return_inverse=True)
    trough_count = len(first) * copy_count
    copy = (cycle + len(first) * np.arange(copy_count)[:, None]).ravel()
    copy_position, copy_batches = batch_steps(copy)
    regular_position, regular_batches = batch_steps(span[regular_steps])
    copy_slot, offset = trough_count + copy_position, trough_count + len(copy)
    regular_slot = offset + regular_position

    step_slot = np.zeros(len(span), np.int64)
    step_slot[cycle_steps], step_slot[regular_steps] = cycle, regular_slot
    slot_step, slot_previous = np.zeros((2, offset + len(regular_steps)), np.int64)
    slot_step[copy_slot] = np.tile(order[cycle_steps], copy_count)
    slot_step[regular_slot] = order[regular_steps]
    is_first = np.diff(copy, prepend=-1) != 0
    slot_previous[copy_slot] = np.where(is_first, copy, np.roll(copy_slot, 1))
    slot_previous[regular_slot] = step_slot[np.maximum(regular_steps - 1, 0)]
    cycle_batch_start = trough_count + copy_batches["batch_start"][:-1]
    return {
        "step_slot": step_slot[arrays["step_rank"]],
        "slot_step": slot_step,
        "slot_previous": slot_previous,
        "slot_batch_start": np.r_[cycle_batch_start, offset + regular_batches["batch_start"]],
        "cycle_batch_count": np.array(len(cycle_batch_start)),
        "cycle_segment": arrays["step_segment"][order[cycle_steps[first]]],
        "copy_cycle": np.tile(np.arange(len(first)), copy_count),
        "copy_end_slot": copy_slot[np.diff(copy, append=-1) != 0],
    }
