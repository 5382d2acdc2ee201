"""Estimated parameters: bounds, initial values and priors."""

import math

from stangen.errors import SpecError
from stangen.model.distributions import FAMILIES
from stangen.model.lowering.distributions import lower_distribution
from stangen.model.lowering.individuals import get_declared_bounds, infer_scale
from stangen.model.lowering.symbol_table import POPULATION, SymbolTable
from stangen.model.model import BORROWED, Distribution, Parameter, Scale
from stangen.model.text import format_number_literal
from stangen.model.tree import ONE, ZERO
from stangen.spec import schema
from stangen.spec.document import Node, suggest_name
from stangen.spec.load import Spec

type Interval = tuple[float, float]

SCALE_RANGES: dict[Scale, Interval] = {
    "log": (0.0, math.inf),
    "logit": (0.0, 1.0),
    "identity": (-math.inf, math.inf),
}


def _format_interval(interval: Interval) -> str:
    low, high = interval
    if math.isinf(low) or math.isinf(high):
        return f"above {low:g}" if math.isinf(high) else f"below {high:g}"
    return f"between {low:g} and {high:g}"


def _resolve_bounds(spec: Spec, symbols: SymbolTable, name: str, scale: Scale) -> Interval:
    lower, upper = get_declared_bounds(spec, symbols, name)
    low, high = SCALE_RANGES[scale]
    for key, bound in (("lower", lower), ("upper", upper)):
        if bound is not None and not low <= bound <= high:
            cause = f"on the {scale} scale `{name}` lies {_format_interval((low, high))}"
            hint = "Change this bound, or the scale."
            raise spec.get_node("parameters", name, key).make_error(cause, hint)
    low, high = low if lower is None else lower, high if upper is None else upper
    if low >= high:
        cause = f"the bounds of `{name}` define an empty interval"
        hint = "Put `lower` below `upper`, or fix it by `value`."
        raise spec.get_node("parameters", name, "upper").make_error(cause, hint)
    return low, high


def validate_fixed_parameter(spec: Spec, symbols: SymbolTable, name: str, scale: Scale) -> None:
    node, entry = spec.get_node("parameters", name), spec.content.parameters[name]
    for key in ("init", "faster_than"):
        if getattr(entry, key) is not None:
            cause = f"`{name}` is fixed by `value`, so `{key}` does nothing"
            hint = f"Remove one of them; in a patch, write `{key}: null`."
            raise node.entries[key].make_key_error(cause, hint)
    low, high = _resolve_bounds(spec, symbols, name, scale)
    if not low <= symbols.constants[name] <= high:
        cause = f"`{name}` must lie {_format_interval((low, high))}"
        raise node.entries["value"].make_error(cause, "Change the value or the bounds.")


def lower_init(spec: Spec, symbols: SymbolTable, name: str, interval: Interval) -> float | None:
    if spec.content.parameters.get(name, schema.Parameter()).init is None:
        return None
    node = spec.get_node("parameters", name, "init")
    if not interval[0] < (init := symbols.evaluate_number(node)) < interval[1]:
        cause = f"`{name}` starts at {init:g}, but must lie {_format_interval(interval)}"
        hint = "Move `init` strictly inside its bounds and its prior's support."
        raise node.make_error(cause, hint)
    return init


def _suggest_prior(interval: Interval, init: float | None) -> str:
    low, high = interval
    if math.isfinite(low) and math.isfinite(high):
        return f"uniform({format_number_literal(low)}, {format_number_literal(high)})"
    if init is None:
        return "normal(0, 10)"
    if low >= 0:
        return f"lognormal(log({format_number_literal(init)}), 1)"
    return f"normal({format_number_literal(init)}, {format_number_literal(max(abs(init), 1))})"


def _compute_support(
    symbols: SymbolTable, node: Node, prior: Distribution, bounds: Interval
) -> Interval:
    family = FAMILIES[prior.name]

    def get_fixed_argument(argument: str) -> float:
        value = symbols.fold_constant(prior.arguments[family.arguments.index(argument)])
        if value is None:
            raise node.make_error(
                f"the support of this `{prior.name}` prior depends on an estimated parameter",
                f"Make `{argument}` a number or a constant. To order two parameters, "
                "use `faster_than`, or estimate their ratio.",
            )
        return value

    if prior.name == "von_mises":  # periodic, so proper only within one period
        low, high = get_fixed_argument("mu") - math.pi, get_fixed_argument("mu") + math.pi
        if any(math.isfinite(bound) and not low <= bound <= high for bound in bounds):
            hint = f"Keep the bounds {_format_interval((low, high))}, or leave them out."
            raise node.make_error("a `von_mises` prior covers one period around its mean", hint)
        return low, high
    low, high = (
        default if end is None else get_fixed_argument(end) if isinstance(end, str) else float(end)
        for end, default in ((family.lower, -math.inf), (family.upper, math.inf))
    )
    if low >= high:
        raise node.make_error("this prior's support is empty", "Put the lower bound first.")
    return low, high


def lower_parameter(
    spec: Spec, symbols: SymbolTable, name: str, scale: Scale, has_default: bool = False
) -> Parameter:
    entry = spec.content.parameters.get(name, schema.Parameter())
    bounds = _resolve_bounds(spec, symbols, name, scale)
    truncation: tuple[float | None, float | None] = (None, None)
    joint = spec.content.joint_prior
    if joint and joint.weight == 1 and (borrowed := joint.parameters.get(name)):
        prior = BORROWED
        low = max(bounds[0], -math.inf if borrowed.lower is None else borrowed.lower)
        bounds = low, min(bounds[1], math.inf if borrowed.upper is None else borrowed.upper)
        if bounds[0] >= bounds[1]:
            cause = f"the joint prior lies outside the bounds of `{name}`"
            raise SpecError(symbols.locations[name], cause, "Change the bounds.")
    elif node := spec.root.get_section("priors").get(name):
        prior = lower_distribution(symbols, node, POPULATION)
        support = _compute_support(symbols, node, prior, bounds)
        if max(bounds[0], support[0]) >= min(bounds[1], support[1]):
            cause = f"this prior lies {_format_interval(support)}, outside the bounds of `{name}`"
            raise node.make_error(cause, "Change the prior or the bounds.")
        if any(symbols.fold_constant(argument) is None for argument in prior.arguments):
            truncation = (
                bounds[0] if bounds[0] > support[0] else None,
                bounds[1] if bounds[1] < support[1] else None,
            )
        if truncation != (None, None) and not FAMILIES[prior.name].has_cdf:
            cause = f"bounds on `{prior.name}` with estimated arguments need a CDF that Stan lacks"
            hint = "Remove the bounds, fix the arguments, or use another distribution."
            raise node.make_error(cause, hint)
        bounds = max(bounds[0], support[0]), min(bounds[1], support[1])
    elif has_default:
        prior = Distribution("normal", (ZERO, ONE), is_default=True)
    else:
        proposal = _suggest_prior(bounds, lower_init(spec, symbols, name, bounds))
        hint = f"Add one on its own scale under `priors`, such as `{name}: {proposal}`."
        if symbols.categories[name] != "a parameter":
            hint += " Only an effect on a log- or logit-scale parameter has a default."
        if joint and name in joint.parameters:
            hint += " With a `weight` below 1, the joint prior is mixed with it."
        raise SpecError(symbols.locations[name], f"`{name}` has no prior", hint)
    lower, upper = (bound if math.isfinite(bound) else None for bound in bounds)
    return Parameter(
        name=name,
        lower=lower,
        upper=upper,
        init=lower_init(spec, symbols, name, bounds),
        scale=scale,
        prior=prior,
        faster_than=_lower_faster_than(spec, symbols, name, entry.faster_than),
        unit=entry.unit,
        description=entry.description,
        location=symbols.locations[name],
        truncation=truncation,
    )


def _lower_faster_than(
    spec: Spec, symbols: SymbolTable, name: str, other: str | None
) -> str | None:
    if other is None:
        return None
    node = spec.get_node("parameters", name, "faster_than")
    if symbols.categories[name] != "a parameter":
        raise node.make_key_error(f"`{name}` is not a rate", "Remove `faster_than`.")
    choices = [key for key in symbols.list_names("a parameter") if key != name]
    choices += ["disposition"] if spec.content.compartments else []
    if other not in choices:
        hint = suggest_name(other, choices)
        raise node.make_error(f"`{name}` cannot be faster than `{other}`", hint)
    symbols.used_names.add(other)
    return other


def lower_parameters(spec: Spec, symbols: SymbolTable) -> list[Parameter]:
    """Lower the estimated entries of `parameters`, except the SDs of random effects."""
    parameters = []
    for name in symbols.list_names("a parameter"):
        scale = infer_scale(spec, symbols, name) or "identity"
        if name in symbols.constants:
            validate_fixed_parameter(spec, symbols, name, scale)
        else:
            parameters.append(lower_parameter(spec, symbols, name, scale))
    return parameters
