"""Candidate intervals for doses whose entry or stop time depends on parameters.

The program gives each candidate a weight of 0 or 1, so its indices depend on the data alone.
"""

from itertools import product

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints
from stangen.dataset.doses import TIME_RELATIVE_TOLERANCE, concatenate_ranges
from stangen.errors import InputError
from stangen.model.tree import Expr
from stangen.schedule.delays import (
    build_duration_expression,
    compute_delay_units,
    get_dose_columns,
    has_estimated_duration,
)
from stangen.schedule.plan import find_segment_starts, is_estimated
from stangen.schedule.segments import Arrays
from stangen.schedule.time_scales import TimeScaleEstimator
from stangen.schedule.timeline import (
    INFINITE_INTERVAL,
    BreakpointKind,
    find_next_breakpoints,
    get_sort_keys,
    insert_breakpoints,
)

UNBOUNDED = 1e150  # its square is finite
MAX_INTERVAL_DOSES = 3
MAX_CANDIDATES = 10_000_000


def split_dose_series(breakpoints: pd.DataFrame, doses: pd.DataFrame) -> pd.DataFrame:
    """Add breakpoints within long runs of doses, as sorting an interval's knots is quadratic."""
    keys = np.unique(get_sort_keys(doses))
    counts = np.bincount(np.searchsorted(get_sort_keys(breakpoints), keys))
    is_split = concatenate_ranges(counts) % MAX_INTERVAL_DOSES == MAX_INTERVAL_DOSES - 1
    return insert_breakpoints(breakpoints, keys[is_split])


def expand_entry_candidates(
    doses: pd.DataFrame, breakpoints: pd.DataFrame, time_scales: TimeScaleEstimator
) -> pd.DataFrame:
    """Repeat each dose for every breakpoint that it can precede."""
    plan, limits = time_scales.plan, time_scales.delay_limits
    earliest, latest = doses.time.to_numpy(copy=True), doses.time.to_numpy(copy=True)
    for index, route in enumerate(plan.features.routes):
        is_on_route = (doses.route == index).to_numpy()
        records = doses.record.to_numpy()[is_on_route]
        if route.lag and is_estimated(plan.model, route.lag):
            latest[is_on_route] += limits.lag * _get_units(
                time_scales, route.lag, records, is_duration=False
            )
        elif route.lag:
            lag = time_scales.evaluate_typical(route.lag, records)
            earliest[is_on_route] = latest[is_on_route] = earliest[is_on_route] + lag
    doses = doses.assign(earliest=earliest, latest=latest)
    if plan.uses_superposition and not any(route.bioavailability for route in plan.features.routes):
        # A bolus at a breakpoint that has no output may enter after it, which saves a candidate.
        following = breakpoints.iloc[doses.breakpoint]
        is_silent = (following.kind == BreakpointKind.REGULAR) & (following.read < 0)
        doses["breakpoint"] += (is_silent & (following.time <= earliest)).to_numpy()
    return _expand_candidates(doses, breakpoints)


def group_entry_candidates(
    entries: pd.DataFrame, breakpoints: pd.DataFrame, time_scales: TimeScaleEstimator
) -> pd.DataFrame:
    """Number as one `dose` the candidates of a dose over which its modifiers are the same."""
    starts = find_segment_starts(time_scales.records, time_scales.plan.modifier_columns)
    segment = np.cumsum(starts)[breakpoints.row.to_numpy()[entries.breakpoint]]
    is_first = (entries.start_slack == -UNBOUNDED) | (np.diff(segment, prepend=-1) != 0)
    return entries.assign(dose=np.cumsum(is_first.to_numpy()) - 1)


def expand_stop_candidates(
    doses: pd.DataFrame, breakpoints: pd.DataFrame, time_scales: TimeScaleEstimator
) -> pd.DataFrame:
    """Repeat each infusion for every breakpoint that its stop can precede."""
    plan, stops = time_scales.plan, doses[doses.rate != 0]
    shortest, longest = np.zeros((2, len(stops)))
    rate_kind = np.minimum(np.ceil(stops.rate.to_numpy()), 1)
    for (index, route), rate in product(enumerate(plan.features.routes), (-2, -1, 1)):
        selected = (stops.route.to_numpy() == index) & (rate_kind == rate)
        expr, records = build_duration_expression(route, rate), stops.record.to_numpy()[selected]
        if not selected.any():
            continue
        if has_estimated_duration(plan, route, rate):
            units = _get_units(time_scales, expr, records, is_duration=True)
            longest[selected] = time_scales.delay_limits.duration * units
        else:
            rows = breakpoints.row.to_numpy()[stops.breakpoint.to_numpy()[selected]]
            columns = get_dose_columns(time_scales.records, records)
            shortest[selected] = time_scales.evaluate_typical(expr, rows, columns)
            longest[selected] = shortest[selected]
    is_constant = (stops.amt == INFINITE_INTERVAL).to_numpy()
    shortest[is_constant], longest[is_constant] = 0, UNBOUNDED
    stops = stops.assign(earliest=stops.earliest + shortest, latest=stops.latest + longest)
    return _expand_candidates(stops, breakpoints)


def _get_units(
    time_scales: TimeScaleEstimator, expr: Expr, doses: Ints, *, is_duration: bool
) -> Floats | float:
    if not time_scales.delay_limits.is_relative:
        return 1.0
    return compute_delay_units(
        time_scales.plan, time_scales.records, expr, doses, is_duration=is_duration
    )


def _expand_candidates(events: pd.DataFrame, breakpoints: pd.DataFrame) -> pd.DataFrame:
    """A candidate takes the times after its interval's start + `start_slack`, up to its end's."""
    earliest, latest = (
        np.nan_to_num(events[name].to_numpy()).clip(max=UNBOUNDED)
        for name in ("earliest", "latest")
    )
    span, start = events.span.to_numpy(), events.breakpoint.to_numpy()
    first, last = (find_next_breakpoints(breakpoints, span, t, start) for t in (earliest, latest))
    if "interval_end" in breakpoints:  # estimated switches move within their fixed intervals
        fixed = np.flatnonzero(breakpoints.time == breakpoints.interval_end)
        first = np.maximum(fixed[np.searchsorted(fixed, first) - 1] + 1, start)
        last = fixed[np.searchsorted(fixed, last)]
    counts = last - first + 1
    _validate_size(float(counts.sum()))
    index = first.repeat(counts) + concatenate_ranges(counts)
    # Times that differ only by rounding are one time. A negative dose time may sum to exactly 0.
    start_tolerance, end_tolerance = 1e-100 + TIME_RELATIVE_TOLERANCE * np.maximum(
        np.abs(breakpoints.time.to_numpy()[np.stack([index - 1, index])]),
        np.abs(events.time.to_numpy()).repeat(counts),
    )
    # The limits do not cover the placeholder dose, whose amount is 0.
    is_limited = (latest > earliest) & (events.amt.to_numpy() != 0)
    candidates = events.assign(deadline=np.where(is_limited, latest, UNBOUNDED))
    return candidates.iloc[np.arange(len(events)).repeat(counts)].assign(
        breakpoint=index,
        start_slack=np.where(index == first.repeat(counts), -UNBOUNDED, start_tolerance),
        end_slack=np.where(index == last.repeat(counts), UNBOUNDED, end_tolerance),
    )


def _validate_size(count: float) -> None:
    if count > MAX_CANDIDATES:
        raise InputError(
            f"The estimated lags and durations allow {count:,.0f} orderings of doses and records, "
            f"and the limit is {MAX_CANDIDATES:,}. Bound them in the spec, as in "
            "`lag: min(LAG, 6)`, or give those parameters an `upper`."
        )


def arrange_diagonals(group: Ints, group_count: int) -> tuple[Ints, Ints, Ints]:
    """Return the item order, `diagonal_start` and `group_rank` that `sum_by_group` reads.

    Diagonal k holds item k of every group that has one, with the largest groups first.
    """
    sizes = np.bincount(group, minlength=group_count)
    group_rank = np.argsort(np.argsort(-sizes, kind="stable"))
    diagonal = np.empty(len(group), np.int64)
    diagonal[np.argsort(group, kind="stable")] = concatenate_ranges(sizes)
    diagonal_start = np.concatenate([[0], np.cumsum(np.bincount(diagonal))])
    return np.lexsort((group_rank[group], diagonal)), diagonal_start, group_rank


def build_knot_pairs(knot_breakpoint: Ints) -> Arrays:
    """Return each knot's position in its interval, and every pair of knots in one interval."""
    order = np.argsort(knot_breakpoint, kind="stable")
    sizes = np.bincount(knot_breakpoint)
    _validate_size(np.square(sizes.astype(float)).sum())
    position = np.empty(len(order))
    position[order] = concatenate_ranges(sizes)
    counts, offsets = sizes[knot_breakpoint], (np.cumsum(sizes) - sizes)[knot_breakpoint]
    knot = np.arange(len(order)).repeat(counts)
    other = order[offsets.repeat(counts) + concatenate_ranges(counts)]
    pair_order, diagonal_start, group_rank = arrange_diagonals(knot, len(order))
    return {
        "pair_knot": knot[pair_order],
        "pair_other": other[pair_order],
        "diagonal_start": diagonal_start,
        "knot_group_rank": group_rank,
        "knot_position": position,
    }
