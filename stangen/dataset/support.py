"""The values of DV that an endpoint's distribution allows."""

from collections.abc import Iterator

from stangen.arrays import Floats, Mask
from stangen.dataset.view import DatasetView
from stangen.model.distributions import FAMILIES
from stangen.model.model import Endpoint
from stangen.model.text import format_expression
from stangen.model.tree import Call, Expr, Number


def find_support_violations(
    view: DatasetView, endpoint: Endpoint, dv: Floats
) -> Iterator[tuple[Mask, str]]:
    """Yield, for each constraint on DV, a mask of the rows that violate it and a message."""
    if endpoint.error and endpoint.error.model.requires_positive_dv:
        description = f"the {endpoint.error.model.name} error of {endpoint.name}"
        hint = "Mark the row as censored, set its MDV to 1, or use a combined or additive error."
        yield dv <= 0, f"DV must be above 0 for {description}. {hint}"
    if (distribution := endpoint.distribution) is None:
        return
    name, family = distribution.name, FAMILIES[distribution.name]
    arguments = dict(zip(family.arguments, distribution.arguments, strict=True))
    reason = f"for the {name} distribution of {endpoint.name}."

    def get_bound(value: float | str | None) -> Expr | None:
        expr = arguments[value] if isinstance(value, str) else Number(value or 0)
        return expr if value is not None and view.is_data(expr) else None

    lower, upper = get_bound(family.lower), get_bound(family.upper)
    for kind, argument in zip(family.kinds, distribution.arguments, strict=True):
        if kind == "vector" and isinstance(argument, Call):  # n cut points make n + 1 categories
            upper = Number(len(argument.arguments) + name.startswith("ordered"))
        if kind == "int":
            is_fractional = view.evaluate_expr(argument) % 1 > 0
            yield is_fractional, f"{format_expression(argument)} must be whole {reason}"
    if family.is_discrete:
        yield dv % 1 > 0, f"DV must be a whole number {reason}"
    is_closed = family.is_discrete or isinstance(family.lower, str) or name == "exponential"
    bounds = ((lower, 1, ("above", "at least")), (upper, -1, ("below", "at most")))
    for bound, sign, relations in bounds:
        if bound is not None:
            margin = sign * (dv - view.evaluate_expr(bound))
            invalid = margin < 0 if is_closed else margin <= 0
            yield invalid, f"DV must be {relations[is_closed]} {format_expression(bound)} {reason}"
