"""YLO, YUP, CTLO and CTUP as truncation and censoring, or else as a log likelihood."""

import math
from typing import Any

from stangen.model.tree import (
    ONE,
    ZERO,
    Expr,
    Number,
    Ref,
    add,
    divide,
    make_call,
    multiply,
    subtract,
)
from stangen.nonmem.equations import Equations

TRUNCATION_BOUNDS = ("YLO", "YUP")
INTERVAL_BOUNDS = ("CTLO", "CTUP")
_TWO = Number(2.0)
# Phi underflows to 0 below -37.5, where the truncated log likelihood would be +infinity.
_MIN_PROBABILITY = Number(1e-300)


def match_bounds(equations: Equations, bounds: dict[str, Expr]) -> dict[str, Any] | None:
    """Return the endpoint's `truncated` or `censored` entry, if the data fix the bounds."""
    if not all(map(equations.is_data_only, bounds.values())):
        return None
    bounds = {name: equations.inline_refs(value) for name, value in bounds.items()}
    if bounds.keys() <= set(INTERVAL_BOUNDS):
        rule: dict[str, Any] = {"when": make_call("==", Ref("column", "MDV"), ZERO)}
        if len(bounds) == 2:
            return {"censored": rule | {"between": list(bounds.values())}}
        return {
            "censored": rule | {{"CTLO": "above", "CTUP": "below"}[k]: bounds[k] for k in bounds}
        }
    match bounds.get("YLO"), bounds.get("YUP"):
        case _ if "DV" in equations.find_columns(*bounds.values()):
            return None
        case Number(lower), Number(upper) if lower < upper:
            return {"truncated": {"lower": Number(lower), "upper": Number(upper)}}
        case (limit, None) | (None, limit):
            return {"truncated": {"lower" if "YLO" in bounds else "upper": limit}}
    return None  # YLO may exceed YUP


def build_interval_log_likelihood(bounds: dict[str, Expr], mean: Expr, sd: Expr) -> Expr:
    """`bounds` holds either one or both TRUNCATION_BOUNDS, or one or both INTERVAL_BOUNDS."""
    if bounds.keys() <= set(INTERVAL_BOUNDS):
        probability = _build_probability(bounds.get("CTLO"), bounds.get("CTUP"), mean, sd)
        return make_call("log", probability)
    lower, upper = bounds.get("YLO"), bounds.get("YUP")
    probability = _build_probability(lower, upper, mean, sd)
    if lower is not None and upper is not None:  # YLO > YUP selects the outside of the interval
        tails = [_build_probability(a, b, mean, sd) for a, b in ((lower, None), (None, upper))]
        probability = make_call("if", make_call("<", lower, upper), probability, add(*tails))
    residual = divide(subtract(Ref("column", "DV"), mean), sd)
    log_density = subtract(
        multiply(Number(-0.5), make_call("^", residual, _TWO)),
        make_call("log", multiply(Number(math.sqrt(2 * math.pi)), sd)),
    )
    return subtract(log_density, make_call("log", make_call("max", probability, _MIN_PROBABILITY)))


def _build_probability(lower: Expr | None, upper: Expr | None, mean: Expr, sd: Expr) -> Expr:
    """P(lower < x < upper) for a normal x, where a bound of None is infinite."""

    def build_cdf(value: Expr, location: Expr) -> Expr:
        return make_call("Phi", divide(subtract(value, location), sd))

    if lower is None:
        return ONE if upper is None else build_cdf(upper, mean)
    if upper is None:
        return build_cdf(mean, lower)
    # Subtract in the lower tail: in the upper tail both terms round to 1.
    reflected = subtract(build_cdf(mean, lower), build_cdf(mean, upper))
    direct = subtract(build_cdf(upper, mean), build_cdf(lower, mean))
    return make_call("if", make_call("<", mean, lower), reflected, direct)
