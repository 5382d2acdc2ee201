"""A model as equations, for `stangen check` and the header of its generated program."""

from collections.abc import Iterable, Iterator

from stangen.model.model import BORROWED, Distribution, Endpoint, Model, Route
from stangen.model.text import format_expression
from stangen.model.tree import ONE, ZERO, Call, Expr, Ref, add, rewrite_tree, subtract


def describe_compartments(model: Model, routes: Iterable[Route]) -> Iterator[str]:
    for compartment in model.compartments:
        initial = (
            ""
            if compartment.initial == ZERO
            else f", from {format_expression(compartment.initial)}"
        )
        yield f"d({compartment.name})/dt = {format_expression(compartment.derivative)}{initial}"
    for route in routes:
        modifiers = [
            f", {key} {format_expression(expr)}"
            for key in ("lag", "bioavailability", "duration", "rate")
            if (expr := getattr(route, key)) is not None
        ]
        if route.transit_count and route.transit_time:
            shape = format_expression(add(route.transit_count, ONE))
            delay = f"of shape {shape} and mean {format_expression(route.transit_time)}"
            modifiers.append(f", after a gamma-distributed transit delay {delay}")
        yield f"Doses with CMT {route.number} enter {route.entry_state}{''.join(modifiers)}"


def describe_equations(model: Model) -> Iterator[str]:
    def tag_population(part: Expr) -> Expr | None:
        is_shared = isinstance(part, Ref) and part.name in model.definitions
        is_population = isinstance(part, Ref) and part.kind in ("population", "constant")
        return Call("population", (part,)) if is_shared and is_population else None

    indicators: tuple[str, ...] = ()
    if mixture := model.mixture:
        indicators = mixture.indicators
        for label, name, value in zip(
            mixture.labels, indicators, mixture.probabilities, strict=True
        ):
            test = f'{mixture.name} == "{label}"'
            yield f"{name} = {test}, with probability {format_expression(value)}"
    for name, definition in model.definitions.items():
        if name in indicators:
            continue
        yield f"{name} = {format_expression(rewrite_tree(definition.expr, tag_population))}"


def describe_class_sum(model: Model) -> Iterator[str]:
    """How a fit's program sums out a mixture's classes, and why it shifts random effects."""
    if not (mixture := model.mixture) or mixture.shifts is None:
        return
    yield f"{mixture.name} is summed out: each subject is solved once for each class."
    if not mixture.shifts:
        return
    yield (
        "With dense data, a random effect that kept its value in all classes would have one narrow "
        "mode for each, and the sampler could not move between them. So the program samples one "
        "`eta` for each subject, and shifts it by class:"
    )
    for effect, shifts in mixture.shifts.items():
        for label, shift in zip(mixture.labels, shifts, strict=True):
            value = format_expression(subtract(Ref("column", f"sampled eta_{effect}"), shift))
            yield f"- in class {label}, eta_{effect} = {value}"
    yield (
        "The shift cancels the classes' difference in typical values, so `predict` does not show "
        "that difference. It acts through the density of the shifted effects, which "
        "compute_shift_log_ratios adds to each class's log likelihood. This change of variables "
        "has a Jacobian of 1, so the posterior is that of the equations above."
    )


def describe_joint_prior(model: Model) -> Iterator[str]:
    if prior := model.joint_prior:
        source = f", from {prior.source_name}" if prior.source_name else ""
        source += f" with {prior.source_subjects:,} subjects" if prior.source_subjects else ""
        yield f"{', '.join(prior.names)}{source}"
        rest = f", and {1 - prior.weight:g} for the priors above" if prior.is_robust else ""
        yield f"Weight {prior.weight:g}{rest}; power {prior.power:g}"


def format_distribution(distribution: Distribution) -> str:
    if distribution == BORROWED:
        return distribution.name
    text = format_expression(Call(distribution.name, distribution.arguments))
    return f"{text} by default" if distribution.is_default else text


def describe_endpoint(endpoint: Endpoint) -> Iterator[str]:
    yield endpoint.name + (f", when {format_expression(endpoint.when)}" if endpoint.when else "")
    if endpoint.prediction is not None:
        yield f"  prediction: {format_expression(endpoint.prediction)}"
    if error := endpoint.error:
        tails = f", Student-t with df {format_expression(error.df)}" if error.df else ""
        yield f"  error: {format_expression(Call(error.model.name, error.arguments))}{tails}"
    if endpoint.distribution:
        yield f"  DV ~ {format_distribution(endpoint.distribution)}"
    if endpoint.log_likelihood is not None:
        yield f"  log likelihood: {format_expression(endpoint.log_likelihood)}"
    if events := endpoint.events:
        kind = "repeated events" if events.is_repeated else "a single event"
        yield f"  hazard of {kind}: {format_expression(events.hazard)}"
    for rule in endpoint.censoring:
        limit, condition = format_expression(rule.limit), format_expression(rule.when)
        yield f"  censored {rule.side} {limit} when {condition}"
    for interval in endpoint.intervals:
        low, high = map(format_expression, (interval.low, interval.high))
        yield f"  censored between {low} and {high} when {format_expression(interval.when)}"
    if endpoint.truncation:
        yield f"  truncated to [{', '.join(map(format_expression, endpoint.truncation.limits))}]"
