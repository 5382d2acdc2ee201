"""Equations, and each parameter's individual value after covariates and random effects."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from stangen.model import tree
from stangen.model.lowering.declarations import get_affected_parameters
from stangen.model.lowering.symbol_table import CONSTANT, COVARIATE, LIKELIHOOD, MODEL, SymbolTable
from stangen.model.model import Definition, Scale
from stangen.model.tree import ONE, ZERO, Expr, Ref, make_call, multiply, sum_terms
from stangen.spec.document import Node
from stangen.spec.load import Spec

_TYPICAL = re.compile(r"typical\s*\([\s(+]*(\w+)")
_INFINITE = ("inf", ".inf", "infinity")


def get_declared_bounds(
    spec: Spec, symbols: SymbolTable, name: str
) -> tuple[float | None, float | None]:
    entry = spec.root.get_section("parameters").get(name)

    def read_bound(key: str, sign: str) -> float | None:
        node = entry and entry.get_child(key)
        if node is None or node.value is None:
            return None
        is_infinite = str(node.value).lower().lstrip("+") in (sign + text for text in _INFINITE)
        return None if is_infinite else symbols.evaluate_number(node)

    return read_bound("lower", "-"), read_bound("upper", "")


def infer_scale(spec: Spec, symbols: SymbolTable, name: str) -> Scale | None:
    """Return the declared scale, or the one that the bounds imply; None if they are ambiguous."""
    if declared := spec.content.parameters[name].scale:
        return declared
    match get_declared_bounds(spec, symbols, name):
        case None, None:
            return "identity"
        case float(lower), None if lower >= 0:
            return "log"
    return None


@dataclass
class _Terms:
    factors: list[Expr] = field(default_factory=list)
    additive: list[Expr] = field(default_factory=list)
    shifts: list[Expr] = field(default_factory=list)
    effects: list[Expr] = field(default_factory=list)

    def apply_covariates(self, population: Expr) -> Expr:
        return sum_terms([tree.multiply_factors([population, *self.factors]), *self.additive])

    def build_value(self, population: Expr, scale: Scale | None) -> Expr:
        value = self.apply_covariates(population)
        shift = sum_terms(self.shifts + self.effects)
        if shift == ZERO:
            return value
        if scale == "log":
            return multiply(value, make_call("exp", shift))
        if scale == "logit":
            logit = sum_terms([make_call("logit", value), *self.shifts, *self.effects])
            return make_call("inv_logit", logit)
        return sum_terms([value, *self.shifts, *self.effects])


def define_individuals(spec: Spec, symbols: SymbolTable) -> None:
    """Fill `symbols.definitions` with the individual parameters and the equations."""
    content = spec.content
    affected: set[str] = set()
    for key in content.covariates:
        affected.update(get_affected_parameters(spec, "covariates", key))
    for effect in content.random_effects:
        names = get_affected_parameters(spec, "random_effects", effect)
        affected |= set(names) if symbols.bindings[f"eta_{effect}"] != ZERO else set()
    individual = [name for name in content.parameters if name in affected]
    # Bounds are read first, while a fixed parameter's name is still bound to its constant.
    scales = {name: infer_scale(spec, symbols, name) for name in individual}
    for name in individual:
        symbols.bindings[name] = Ref("definition", name)
    for _, node in spec.root.walk_tree():
        uses = _TYPICAL.findall(node.value) if isinstance(node.value, str) else []
        for name in filter(scales.__contains__, uses):
            symbols.get_typical_ref(name)

    # Dependencies are complete only after the first pass, so the second pass checks them.
    for _ in range(2):
        terms = _collect_terms(spec, symbols, scales)
        for name in individual:
            value = terms[name].build_value(symbols.population[name], scales[name])
            symbols.check_size(value, symbols.locations[name])
            symbols.definitions[name] = Definition(value, True)
        symbols.definitions |= {
            name: Definition(symbols.lower_expression(node, LIKELIHOOD), False)
            for name, node in spec.root.get_section("equations").items()
        }
        _define_typical_values(symbols, terms, scales)
        symbols.sort_definitions()
    for name in individual:
        if scales[name] == "log" and (terms[name].factors or terms[name].additive):
            typical_value = terms[name].apply_covariates(symbols.population[name])
            symbols.require_nonnegative(name, typical_value)


def _define_typical_values(
    symbols: SymbolTable, terms: dict[str, _Terms], scales: dict[str, Scale | None]
) -> None:
    def strip_effect(part: Expr) -> Expr | None:
        match part:
            case Ref("effect", _):
                return ZERO
            case Ref("definition", name) if name not in symbols.typical_names.values():
                effects = {ref.name for ref in symbols.find_leaves(part) if ref.kind == "effect"}
                if effects - {symbols.class_name}:
                    return symbols.get_typical_ref(name)
        return None

    defined: set[str] = set()
    while pending := [name for name in symbols.typical_names if name not in defined]:
        for name in pending:
            definition = symbols.definitions[name]
            expr = definition.expr
            if definition.is_parameter:
                covariate_terms = replace(terms[name], effects=[])
                expr = covariate_terms.build_value(symbols.population[name], scales[name])
            typical = replace(definition, expr=tree.rewrite_tree(expr, strip_effect))
            symbols.definitions[symbols.typical_names[name]] = typical
            defined.add(name)


def _collect_terms(
    spec: Spec, symbols: SymbolTable, scales: dict[str, Scale | None]
) -> dict[str, _Terms]:
    def require_scale(name: str) -> None:
        if scales[name] is None:
            cause = f"`{name}` needs a `scale`, as its bounds do not imply one"
            hint = "Add `scale: log`, `scale: logit` (between 0 and 1) or `scale: identity`."
            raise spec.get_node("parameters", name).make_key_error(cause, hint)

    terms: dict[str, _Terms] = defaultdict(_Terms)
    for key, covariate in spec.content.covariates.items():
        node = spec.get_node("covariates", key)
        term = _lower_covariate_term(spec, symbols, key, node)
        for name in get_affected_parameters(spec, "covariates", key):
            if covariate.form == "shift":
                require_scale(name)
                terms[name].shifts.append(term)
            elif scales[name] == "logit":
                cause = f"`{name}` is on the logit scale, and this form could leave (0, 1)"
                raise node.find_nearest(("form",)).make_error(cause, "Use `form: shift`.")
            elif covariate.form == "additive":
                terms[name].additive.append(term)
            else:
                terms[name].factors.append(term)
    for key, effect in spec.content.random_effects.items():
        times_node = spec.get_node("random_effects", key, "times")
        times = symbols.lower_expression(times_node, MODEL) if effect.times else ONE
        names = get_affected_parameters(spec, "random_effects", key)
        if effect.times and not names:
            cause = "`times` does nothing where an effect shifts no parameter"
            hint = f"Multiply `eta_{key}` in the equation that uses it."
            raise times_node.make_key_error(cause, hint)
        for name in names if symbols.bindings[f"eta_{key}"] != ZERO else ():
            require_scale(name)
            terms[name].effects.append(multiply(times, Ref("effect", key)))
    return terms


def _lower_covariate_term(spec: Spec, symbols: SymbolTable, key: str, node: Node) -> Expr:
    covariate, keys = spec.content.covariates[key], node.entries
    if covariate.factor is not None:
        for other in ("column", "form", "reference"):
            if getattr(covariate, other) is not None:
                cause = f"`{other}` cannot be combined with `factor`"
                raise keys[other].make_key_error(cause, "Remove one.")
        return symbols.lower_expression(keys["factor"], MODEL)
    if covariate.column is None or covariate.form is None:
        cause = f"the covariate effect `{key}` needs a `column` and a `form`, or else a `factor`"
        hint = "Write `{column: WT, form: power, reference: 70, affects: CL}`."
        raise node.make_key_error(cause, hint)
    known = [*spec.content.parameters, *spec.content.constants, *spec.content.equations]
    if key not in known or (coefficient := symbols.bindings[key]) is None:
        hint = f"Add `{key}: {{}}` to `parameters` to estimate it, or `{key}: 0.75` to fix it."
        raise node.make_key_error(f"the coefficient `{key}` is not a parameter", hint)
    symbols.used_names.add(key)
    if covariate.column.strip() == key:
        hint = f"Rename the coefficient, as in `{key}_{covariate.affects[0]}`."
        raise keys["column"].make_error(f"`{key}` names both the column and its coefficient", hint)
    column = symbols.lower_expression(keys["column"], COVARIATE)
    reference: Expr = ZERO
    if covariate.reference is not None:
        number = symbols.evaluate_number(keys["reference"])
        reference = symbols.lower_expression(keys["reference"], CONSTANT)
    if covariate.form in ("allometric", "power"):
        if covariate.reference is None or number <= 0:
            cause = f"the form `{covariate.form}` needs a positive `reference`"
            hint = "Give the column's typical value, as in `reference: 70`."
            raise node.find_nearest(("reference",)).make_error(cause, hint)
        if isinstance(column, Ref) and column.kind == "column":
            symbols.positive_columns.add(column.name)
        return make_call("^", tree.divide(column, reference), coefficient)
    change = multiply(coefficient, tree.subtract(column, reference))
    if covariate.form == "proportional":
        return tree.add(ONE, change)
    return make_call("exp", change) if covariate.form == "exponential" else change
