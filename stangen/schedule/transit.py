"""The schedule of Savic's transit model: which doses are in transit during each step.

A dose leaves the chain at a rate that follows a gamma density. That rate is summed over pairs of a
dose and a step, from the first step in which the dose can enter until its horizon.
"""

import math

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints
from stangen.dataset.doses import concatenate_ranges
from stangen.errors import InputError
from stangen.schedule.candidates import MAX_CANDIDATES, arrange_diagonals
from stangen.schedule.delays import compute_transit_horizons
from stangen.schedule.segments import Arrays
from stangen.schedule.time_scales import TimeScaleEstimator
from stangen.schedule.timeline import INFINITE_INTERVAL

_EARLY_FRACTION = 1e-4  # of a dose, which arrives before the steps begin to lengthen
_MAX_GROWTH = 0.6
_MAX_GRID_SHAPE = 1e4  # a narrower pulse is left to grid refinement


def get_pair_array_name(state: str, quantity: str) -> str:
    return f"{quantity}({state})"


def compute_transit_grading(time_scales: TimeScaleEstimator) -> tuple[float, float]:
    """Return the first step after a dose, and the ratio of later steps to the time since it.

    The delay's SD is its mean / sqrt(count + 1). Steps in that ratio to the time since the dose
    therefore resolve the pulse at any mean time, not only at the typical one.
    """
    first_step, growth = math.inf, _MAX_GROWTH
    for route in time_scales.plan.transit_routes:
        assert route.transit_count and route.transit_time
        rows = np.flatnonzero(time_scales.records.cmt == route.number)
        exprs = route.transit_count, route.transit_time
        typical = np.column_stack([time_scales.evaluate_typical(expr, rows) for expr in exprs])
        for count, mean_time in np.unique(typical, axis=0):
            if count >= 0 and mean_time > 0:  # the program rejects any other values
                shape = min(count + 1, _MAX_GRID_SHAPE)
                # The leading term of the gamma distribution's series gives the early quantile.
                onset = math.exp((math.log(_EARLY_FRACTION) + math.lgamma(shape + 1)) / shape)
                growth = min(growth, shape**-0.5)
                first_step = min(first_step, growth * mean_time * onset / shape)
    return first_step, growth


def build_transit_arrays(
    time_scales: TimeScaleEstimator, doses: pd.DataFrame, first_rank: Ints, steps: Arrays
) -> Arrays:
    """Return each compartment's pairs. `first_rank` is each dose's first step, in time order."""
    plan, records = time_scales.plan, time_scales.records
    horizons: dict[str, Floats] = {}
    for route in plan.transit_routes:
        is_on_route = (doses.route == plan.features.routes.index(route)) & (doses.amt > 0)
        horizon = horizons.setdefault(route.entry_state, np.full(len(doses), np.nan))
        horizon[is_on_route] = compute_transit_horizons(
            plan, records, time_scales.delay_limits, route, doses.record[is_on_route].to_numpy()
        )
    # A steady-state dose's lag is below its interval.
    latest = np.minimum(doses.get("latest", doses.time), doses.time + doses.interval)
    is_solved = steps["step_ss_interval"][steps["step_order"][first_rank]] == INFINITE_INTERVAL
    arrays: Arrays = {}
    for state, horizon in horizons.items():
        dose = np.flatnonzero(is_solved & ~np.isnan(horizon))
        end_time: Floats = np.minimum(np.asarray(latest) + horizon, INFINITE_INTERVAL)
        pairs = _build_pairs(steps, dose, first_rank[dose], end_time[dose])
        pairs["amt"] = doses.amt.to_numpy()[pairs["dose"]] * (np.arange(len(pairs["dose"])) > 0)
        arrays |= {get_pair_array_name(state, name): values for name, values in pairs.items()}
    return arrays


def _build_pairs(steps: Arrays, dose: Ints, first_rank: Ints, end_time: Floats) -> Arrays:
    """List each dose's steps in time order, after one empty pair."""
    order = steps["step_order"]
    keys = steps["step_end_key"][order]
    span = keys.real[first_rank]
    span_end = np.searchsorted(keys.real, span, "right") - 1
    last_rank = np.searchsorted(keys, span + 1j * end_time).clip(first_rank, span_end)
    # The steps that end at an interval's knots all have the key of that interval.
    last_rank = np.searchsorted(keys, keys[last_rank], "right") - 1
    counts: Ints = last_rank - first_rank + 1
    if counts.sum() > 10 * MAX_CANDIDATES:
        raise InputError(
            f"The doses in transit overlap {counts.sum():,} solver steps, and the limit is "
            f"{10 * MAX_CANDIDATES:,}. Use fewer subjects or doses, or an integer transit `count`."
        )
    position = concatenate_ranges(counts)
    rank: Ints = first_rank.repeat(counts) + position
    index = np.arange(len(rank))
    is_final = (rank == last_rank.repeat(counts)) & (keys.imag[rank] >= end_time.repeat(counts))
    pairs = {
        "dose": dose.repeat(counts),
        "step": order[rank],
        "previous": index,
        "first": index - position + 1,
        "is_final": 1.0 * is_final,
    }
    padding = np.zeros(min(len(order), 1), np.int64)
    pairs = {name: np.append(padding, values) for name, values in pairs.items()}
    return pairs | _group_by_step(pairs["step"], len(order))


def _group_by_step(step: Ints, step_count: int) -> Arrays:
    """Return the pairs in diagonals for `sum_by_group`, and in one slice for each step."""
    names = "diagonal_order", "diagonal_start", "step_rank"
    diagonals = dict(zip(names, arrange_diagonals(step, step_count), strict=True))
    # Every slice starts with the empty pair, so that none is empty.
    owner = np.append(np.arange(step_count), step[1:])
    order = np.argsort(owner, kind="stable")
    return diagonals | {
        "by_step": np.maximum(order - step_count + 1, 0),
        "step_start": np.searchsorted(owner[order], np.arange(step_count + 1)),
    }
