"""Limits on estimated lags, infusion durations and transit delays.

A program has one candidate for each interval in which a dose can enter or stop within these
limits, and rejects a draw that exceeds them. Inference keeps the limits well above the posterior.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stangen.arrays import Floats, Ints
from stangen.dataset.doses import DOSE_AMOUNT_COLUMNS
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model, Route
from stangen.model.population import compute_initial_values
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, add, divide, make_call, multiply
from stangen.schedule.plan import Plan, find_segment_starts, get_route_rates, is_estimated

LIMIT_HEADROOM = 4.0  # a new limit is this multiple of the longest delay
MIN_HEADROOM = 2.0  # below this multiple, the limit could truncate the posterior
TRANSIT_TAIL_EXPONENT = 23.0  # at most exp(-this) of a dose is in transit beyond its horizon
_MIN_RATIO = 1e-3
_MAX_BATCH_VALUES = 2_000_000
GIVEN_RATE = Ref("column", "RATE")


class DelayLimits(NamedTuple):
    """Multiples of each dose's lag and duration at the inits, or else times."""

    lag: float
    duration: float
    is_relative: bool = True

    def scale(self, factor: float) -> "DelayLimits":
        return self._replace(lag=self.lag * factor, duration=self.duration * factor)

    def cover(self, longest: "DelayLimits") -> "DelayLimits":
        """Raise each limit that is too close to the `longest` delay."""
        lag, duration = (
            limit if limit >= MIN_HEADROOM * delay else LIMIT_HEADROOM * delay
            for limit, delay in ((self.lag, longest.lag), (self.duration, longest.duration))
        )
        return DelayLimits(lag, duration)


INITIAL_LIMITS = DelayLimits(LIMIT_HEADROOM, LIMIT_HEADROOM)


def build_duration_expression(route: Route, rate: int) -> Expr:
    """The duration of a dose whose RATE is -2, -1 or, for any other `rate`, positive."""
    if rate == -2:
        return route.duration or ZERO
    amount = multiply(route.bioavailability or ONE, Ref("column", "AMT"))
    return divide(amount, (route.rate or ONE) if rate == -1 else GIVEN_RATE)


def _build_horizon_expression(route: Route) -> Expr:
    """The time after which a dose has left the chain, by Bernstein's bound on a gamma's tail."""
    tail = divide(Number(TRANSIT_TAIL_EXPONENT), add(route.transit_count or ZERO, ONE))
    progress = add(add(ONE, make_call("sqrt", multiply(Number(2), tail))), tail)
    # As a quotient, its factors are maximized separately over the segments.
    return divide(route.transit_time or ZERO, divide(ONE, progress))


def compute_transit_horizons(
    plan: Plan, records: Records, limits: DelayLimits, route: Route, doses: Ints
) -> Floats:
    """For how long the program follows these records' doses through the transit chain.

    The limit on durations applies. Nothing raises a standalone program's, so it has none, unless
    a steady state needs a finite number of earlier doses.
    """
    standalone = LIMIT_HEADROOM**2 if plan.features.steady_states else np.inf
    expr = _build_horizon_expression(route)
    units = compute_delay_units(plan, records, expr, doses, is_duration=True)
    return units * (limits.duration if limits.is_relative else standalone)


def get_dose_columns(records: Records, dose_records: Ints) -> dict[Ref, Floats]:
    """The columns that a modifier reads from the dose record, wherever the dose enters."""
    columns = {Ref("column", name): records.amt[dose_records] for name in DOSE_AMOUNT_COLUMNS}
    return columns | {GIVEN_RATE: records.rate[dose_records]}


def compute_delay_units(
    plan: Plan, records: Records, expr: Expr, doses: Ints, *, is_duration: bool
) -> Floats:
    """`expr` for these dose records at the inits. It is above 0, so that a limit can grow."""
    distinct, inverse = np.unique(doses, return_inverse=True)
    inits = compute_initial_values(plan.model)
    maxima = _find_max_delays(plan, records, expr, distinct, is_duration, inits, {})
    return np.asarray(maxima[inverse] + 1e-6 * (1 + np.ptp(records.time)))


def find_longest_delays(
    plan: Plan, records: Records, population: Mapping[str, ArrayLike], effects: Mapping[str, Floats]
) -> DelayLimits:
    """An upper bound on the estimated lags and durations at these draws; absent effects are 0."""

    def find_max_ratio(expr: Expr, doses: Ints, is_duration: bool) -> float:
        maxima = _find_max_delays(plan, records, expr, doses, is_duration, population, effects)
        units = compute_delay_units(plan, records, expr, doses, is_duration=is_duration)
        return float(np.max(maxima / units, initial=0))

    lags, durations = [_MIN_RATIO], [_MIN_RATIO]
    for route in plan.features.routes:
        doses = np.flatnonzero(records.cmt == route.number)
        if route.lag and is_estimated(plan.model, route.lag):
            lags.append(find_max_ratio(route.lag, doses, is_duration=False))
        if route.transit_count:
            expr = _build_horizon_expression(route)
            durations.append(find_max_ratio(expr, doses, is_duration=True))
        rates = np.where(records.amt > 0, get_route_rates(records, route), 0)[doses]
        for rate, selected in ((-2, rates == -2), (-1, rates == -1), (1, rates > 0)):
            if selected.any() and has_estimated_duration(plan, route, rate):
                expr = build_duration_expression(route, rate)
                durations.append(find_max_ratio(expr, doses[selected], is_duration=True))
    return DelayLimits(max(lags), max(durations))


def has_estimated_duration(plan: Plan, route: Route, rate: int) -> bool:
    """Whether only the program knows when this route's infusions with RATE `rate` stop."""
    is_varying = rate == -1 and has_varying_rate(plan, route)
    return is_varying or is_estimated(plan.model, build_duration_expression(route, rate))


def has_varying_rate(plan: Plan, route: Route) -> bool:
    """Whether the route's modelled rate can change while an infusion runs."""
    model = plan.model
    refs = model.collect_dependencies([route.rate or ONE])
    by_occasion = any(ref.kind == "effect" for ref in refs) and any(b.per for b in model.blocks)
    by_record = any(ref.kind == "column" and ref.name not in DOSE_AMOUNT_COLUMNS for ref in refs)
    return (
        plan.features.modelled_rates and not plan.has_constant_rates and (by_record or by_occasion)
    )


def _find_max_delays(
    plan: Plan,
    records: Records,
    expr: Expr,
    doses: Ints,
    is_duration: bool,
    population: Mapping[str, ArrayLike],
    effects: Mapping[str, Floats],
) -> Floats:
    """For each dose record, the largest finite value over draws and, for a duration, segments."""
    if is_duration and isinstance(expr, Call) and expr.function == "/":
        # An amount from one segment may run at the rate of another.
        numerator, denominator = expr.arguments
        factors = numerator, Call("^", (denominator, Number(-1)))
        first, second = (
            _find_max_delays(plan, records, factor, doses, True, population, effects)
            for factor in factors
        )
        return first * second
    index, rows, maxima = np.arange(len(doses)), doses, np.zeros(len(doses))
    if is_duration:
        starts = np.flatnonzero(find_segment_starts(records, plan.modifier_columns))
        segments = pd.DataFrame({"subject": records.subject[starts], "row": starts})
        pairs = pd.DataFrame({"subject": records.subject[doses], "dose": index}).merge(segments)
        index, rows = pairs.dose.to_numpy(), pairs.row.to_numpy()
    draw_count = max(map(len, map(np.atleast_1d, [0, *population.values(), *effects.values()])))
    batch_count = 1 + len(rows) * draw_count // _MAX_BATCH_VALUES
    for batch in np.array_split(np.arange(len(rows)), batch_count):
        points = doses[index[batch]], rows[batch]
        values = _evaluate_delays(plan, records, expr, *points, population, effects)
        np.maximum.at(maxima, index[batch], values.max(0, initial=0, where=np.isfinite(values)))
    return maxima


def _evaluate_delays(
    plan: Plan,
    records: Records,
    expr: Expr,
    doses: Ints,
    rows: Ints,
    population: Mapping[str, ArrayLike],
    effects: Mapping[str, Floats],
) -> Floats:
    """Return `expr` as [draws, doses], with the covariates of `rows`."""
    model = plan.model
    values: dict[Ref, ArrayLike] = dict(get_dose_columns(records, doses).items())
    for ref in model.collect_dependencies([expr]):
        if ref.kind == "column" and ref not in values:
            values[ref] = records.columns[ref.name][rows]
        elif ref.kind == "population":
            values[ref] = np.reshape(population[ref.name], (-1, 1))
        elif ref.kind == "effect":
            per = next(b.per for b in model.blocks if ref.name in (e.name for e in b.effects))
            levels = build_effect_levels(records, per).index_of_row[rows]
            values[ref] = effects[ref.name][:, levels] if ref.name in effects else 0
    return np.asarray(evaluate_expression(model, expr, values) + np.zeros((1, len(rows))))


def find_declared_limits(plan: Plan, records: Records) -> DelayLimits:
    """Limits that no draw can exceed: infinite, unless the spec bounds the delays."""
    model, lags, durations = plan.model, [0.0], [0.0]
    for route in plan.features.routes:
        if route.lag and is_estimated(model, route.lag):
            lags.append(_get_upper_bound(model, route.lag))
        is_dosed = records.cmt == route.number
        rates, amounts = get_route_rates(records, route)[is_dosed], records.amt[is_dosed]
        if (rates == -2).any() and route.duration and is_estimated(model, route.duration):
            durations.append(_get_upper_bound(model, route.duration))
        if (rates > 0).any() and is_estimated(model, fraction := route.bioavailability or ONE):
            nominal = (amounts[rates > 0] / rates[rates > 0]).max()
            durations.append(_get_upper_bound(model, fraction) * max(nominal, 1e-100))
        if (rates == -1).any() and has_estimated_duration(plan, route, -1):
            durations.append(np.inf)
    return DelayLimits(max(lags), max(durations), is_relative=False).scale(1.001)


def _get_upper_bound(model: Model, expr: Expr) -> float:
    match expr:
        case Number(value):
            return value
        case Ref("constant", name):
            return model.constants[name]
        case Ref("population", name):
            return next((p.upper for p in model.parameters if p.name == name and p.upper), np.inf)
        case Ref("definition", name):
            return _get_upper_bound(model, model.definitions[name].expr)
        case Call("min", arguments):
            return min(_get_upper_bound(model, argument) for argument in arguments)
        case Call("inv_logit", _):
            return 1.0
    return np.inf
