"""Endpoints: the prediction, likelihood, row selection and censoring of each."""

from stangen.model.distributions import FAMILIES
from stangen.model.error_models import ERROR_MODELS
from stangen.model.lowering.distributions import lower_distribution, parse_call
from stangen.model.lowering.symbol_table import COLUMNS, LIKELIHOOD, MODEL, ROWS, SymbolTable
from stangen.model.model import (
    Censoring,
    Compartment,
    Endpoint,
    EventProcess,
    IntervalCensoring,
    ResidualError,
    Truncation,
)
from stangen.model.tree import ZERO, Expr, Ref, make_call, negate
from stangen.spec.document import Node
from stangen.spec.load import Spec


def lower_endpoints(spec: Spec, symbols: SymbolTable) -> tuple[Endpoint, ...]:
    entries = spec.root.get_section("observations")
    endpoints = tuple(_lower_endpoint(spec, symbols, name, node) for name, node in entries.items())
    for endpoint in endpoints:
        if endpoint.when is None and len(endpoints) > 1:
            cause = f"`{endpoint.name}` has no `when` to select its rows"
            hint = "With several endpoints, give each a `when`, such as `when: DVID == 2`."
            raise entries[endpoint.name].make_key_error(cause, hint)
    return endpoints


def _lower_endpoint(spec: Spec, symbols: SymbolTable, name: str, node: Node) -> Endpoint:
    entry, keys = spec.content.observations[name], node.entries
    forms = ("error", "distribution", "log_likelihood", "hazard")
    declared = [key for key in forms if getattr(entry, key) is not None]
    if len(declared) != 1:
        raise (keys[declared[1]] if declared else node).make_key_error(
            f"`{name}` needs exactly one of `error`, `distribution`, `log_likelihood` and `hazard`",
            "Remove all but one." if declared else "Add one, such as `error: proportional(SIGMA)`.",
        )
    if entry.error is not None and entry.prediction is None:
        hint = "Add the expression that DV measures."
        raise node.make_key_error(f"`{name}` has no `prediction`", hint)
    if entry.error is None and entry.df is not None:
        raise keys["df"].make_key_error("`df` is valid only with `error`", "Remove it.")
    distribution = None
    if entry.distribution is not None:
        distribution = lower_distribution(symbols, keys["distribution"], MODEL)
    events = _lower_event_process(spec, symbols, name, node)
    has_cdf = entry.error is not None or (distribution and FAMILIES[distribution.name].has_cdf)
    if entry.censored and not has_cdf:
        raise keys["censored"].make_key_error(
            "censoring needs a CDF, and Stan has none for "
            f"`{distribution.name if distribution else 'log_likelihood'}`",
            "Use a distribution that has one, or write these rows' term in `log_likelihood`.",
        )
    rules = [node.find_nearest(("censored", index)) for index in range(len(entry.censored))]
    sides = [rule for rule in rules if not _is_interval(rule)]
    endpoint = Endpoint(
        name=name,
        prediction=symbols.lower_optional(node, "prediction", MODEL)
        or (_build_event_prediction(events) if events else None),
        events=events,
        error=None if entry.error is None else _lower_residual_error(symbols, name, node),
        distribution=distribution,
        log_likelihood=symbols.lower_optional(node, "log_likelihood", LIKELIHOOD),
        when=symbols.lower_optional(node, "when", ROWS),
        censoring=tuple(_lower_censoring(symbols, rule) for rule in sides),
        location=node.key_location,
        intervals=tuple(_lower_interval(symbols, rule) for rule in rules if _is_interval(rule)),
        truncation=_lower_truncation(symbols, keys["truncated"]) if entry.truncated else None,
    )
    _validate_limits(endpoint, keys)
    return endpoint


def _lower_event_process(
    spec: Spec, symbols: SymbolTable, name: str, node: Node
) -> EventProcess | None:
    entry, keys = spec.content.observations[name], node.entries
    hazard = symbols.lower_positive(f"the hazard of {name}", keys.get("hazard"), MODEL)
    if hazard is None:
        if entry.events:
            raise keys["events"].make_key_error(
                "`events` is valid only with `hazard`", "Remove it."
            )
        return None
    if entry.censored:
        hint = "End a subject's follow-up with a row whose DV is 0."
        raise keys["censored"].make_key_error("`censored` is not valid with `hazard`", hint)
    state = symbols.create_unique_name(f"{name}_cumulative_hazard", node.key_location)
    return EventProcess(hazard, Ref("state", state), entry.events == "repeated")


def _build_event_prediction(events: EventProcess) -> Expr:
    """Return the expected number of repeated events, or the probability of no single one."""
    total = events.cumulative_hazard
    return total if events.is_repeated else make_call("exp", negate(total))


def list_hazard_compartments(endpoints: tuple[Endpoint, ...]) -> list[Compartment]:
    processes = [endpoint.events for endpoint in endpoints if endpoint.events]
    return [Compartment(p.cumulative_hazard.name, None, p.hazard, ZERO, None) for p in processes]


def _validate_limits(endpoint: Endpoint, keys: dict[str, Node]) -> None:
    error, distribution = endpoint.error, endpoint.distribution
    if endpoint.truncation and not error:
        hint = "Write the truncated density under `log_likelihood`."
        raise keys["truncated"].make_key_error("`truncated` is valid only with `error`", hint)
    if error and error.df and (endpoint.truncation or error.model.scale == "box_cox"):
        feature = "truncated" if endpoint.truncation else "box_cox"
        raise keys["df"].make_key_error(f"`df` cannot be combined with `{feature}`", "Remove one.")
    if endpoint.intervals and distribution and FAMILIES[distribution.name].is_discrete:
        cause = f"`between` needs a continuous distribution, and `{distribution.name}` is discrete"
        raise keys["censored"].make_key_error(cause, "Write these rows' term in `log_likelihood`.")


def _lower_truncation(symbols: SymbolTable, node: Node) -> Truncation:
    lower, upper = (symbols.lower_optional(node, side, COLUMNS) for side in ("lower", "upper"))
    if lower is None and upper is None:
        raise node.make_key_error("`truncated` has no limit", "Write `truncated: {lower: 0}`.")
    return Truncation(lower, upper)


def _is_interval(rule: Node) -> bool:
    return [key for key, node in rule.entries.items() if key != "when" and node.value] == [
        "between"
    ]


def _lower_interval(symbols: SymbolTable, node: Node) -> IntervalCensoring:
    ends = node.entries["between"].value
    if not isinstance(ends, list) or len(ends) != 2:
        hint = "Write `between: [LOD, LLOQ]`."
        raise node.entries["between"].make_key_error("`between` takes two values", hint)
    when, low, high = (symbols.lower_expression(n, ROWS) for n in (node.entries["when"], *ends))
    return IntervalCensoring(when, low, high)


def _lower_residual_error(symbols: SymbolTable, name: str, endpoint: Node) -> ResidualError:
    node = endpoint.entries["error"]
    signatures = {model.name: [a.name for a in model.arguments] for model in ERROR_MODELS}
    syntax = parse_call(node, "an error model", signatures)
    [model] = (model for model in ERROR_MODELS if model.name == syntax.text)
    exprs = tuple(symbols.lower_expression(node, MODEL, operand) for operand in syntax.arguments)
    for argument, operand, expr in zip(model.arguments, syntax.arguments, exprs, strict=True):
        if argument.is_signed:
            continue
        description = f"the {argument.description} of {name}"
        if (value := symbols.fold_constant(expr)) is not None and not value >= 0:
            hint = "Make it positive."
            raise node.make_error(f"{description} is {value:g}", hint, operand.offset)
        symbols.require_nonnegative(description, expr)
    df = symbols.lower_positive(f"the df of {name}", endpoint.get_child("df"), MODEL)
    return ResidualError(model, exprs, df)


def _lower_censoring(symbols: SymbolTable, node: Node) -> Censoring:
    below, above = (symbols.lower_optional(node, side, ROWS) for side in ("below", "above"))
    when = symbols.lower_expression(node.entries["when"], ROWS)
    if node.get_child("between") and node.entries["between"].value:
        below = above = None
    if below is not None and above is None:
        return Censoring("below", when, below)
    if above is not None and below is None:
        return Censoring("above", when, above)
    hint = "For both, write a list: `[{when: BLQ == 1, below: 1}, {when: ALQ == 1, above: 90}]`."
    raise node.make_key_error(
        "censoring needs exactly one of `below` and `above`, or else `between`", hint
    )
