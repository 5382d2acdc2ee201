"""Y as endpoints: their rows, predictions and error models."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from stangen.model import tree
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, divide, make_call, multiply
from stangen.nonmem import intervals
from stangen.nonmem.code import Interpreter, get_subscript, is_element_of
from stangen.nonmem.equations import fold_call
from stangen.nonmem.intervals import INTERVAL_BOUNDS, TRUNCATION_BOUNDS

_NEGATED_OPERATORS = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_MAX_ENDPOINTS = 64


@dataclass(frozen=True)
class _Case:
    conditions: tuple[Expr, ...]
    y: Expr
    flag: Expr  # F_FLAG: Y is a prediction (0), a likelihood (1) or -2 log likelihood (2)

    @property
    def when(self) -> Expr:
        return reduce(partial(fold_call, "and"), dict.fromkeys([ONE, *self.conditions]))


def get_likelihood_flag(code: Interpreter) -> Expr:
    options = code.control.get_text("ESTIMATION")
    if re.search(r"(?<![^\s,])-2L", options):
        return Number(2.0)
    return ONE if re.search(r"(?<![^\s,])LIK", options) else code.variables.get("F_FLAG", ZERO)


def get_bounds(code: Interpreter) -> dict[str, Expr]:
    """Those of YLO, YUP, CTLO and CTUP that the code assigns."""
    names = (*TRUNCATION_BOUNDS, *INTERVAL_BOUNDS)
    return {name: code.variables[name] for name in names if name in code.variables}


def translate_observations(code: Interpreter, error_names: set[str]) -> dict[str, dict[str, Any]]:
    """`error_names` are $ERROR's definitions, whose conditions on columns separate endpoints."""
    cases = []
    root = _Case((), code.variables["Y"], get_likelihood_flag(code))
    for case in _split_cases(code, root, error_names):
        cases.append(case)
        if len(cases) > _MAX_ENDPOINTS:
            cause = f"Y has more than {_MAX_ENDPOINTS} cases, so it cannot be translated"
            raise code.control.make_error(code.record, "Y", cause)
    # Without data, a Y of 0 is assumed to be the case that no indicator selects.
    cases = [case for case in cases if code.data.cells is not None or case.y != ZERO] or cases
    predictions = (case for case in cases if code.resolve_ref(case.flag) == ZERO)
    continuous = {case: _translate_continuous_endpoint(code, case.y) for case in predictions}
    bounds = get_bounds(code)
    is_mixed = bounds.keys() & TRUNCATION_BOUNDS and bounds.keys() & INTERVAL_BOUNDS
    if bounds and (is_mixed or len(continuous) < len(cases)):
        hint = "Use only one of YLO and YUP, CTLO and CTUP, or a likelihood in Y."
        code.control.add_refusal(code.record, next(iter(bounds)), hint)
    entries = []
    for case in cases:
        if case in continuous:
            continue
        flag = code.resolve_ref(case.flag)
        if flag not in (ONE, Number(2.0)) or code.find_elements("EPS", case.y):
            code.control.add_refusal(code.record, "F_FLAG")
        merges = (_merge_censoring(code, case, *item) for item in continuous.items())
        if flag != ONE or not any(merges):
            term = make_call("log", case.y) if flag == ONE else divide(case.y, Number(-2.0))
            entries.append({"log_likelihood": term, "when": case.when})
    entries = [{"when": case.when} | entry for case, entry in continuous.items()] + entries
    if len(entries) == 1:
        del entries[0]["when"]
        return {"y": entries[0]}
    return {f"y{number}": entry for number, entry in enumerate(entries, 1)}


def _find_branch_condition(code: Interpreter, expr: Expr, error_names: set[str]) -> Expr | None:
    """The outermost condition on columns that $ERROR branches on."""
    pending, visited = [expr], set()
    while pending:
        match part := pending.pop(0):
            case Call("if", (condition, _, _)) if code.is_data_only(condition):
                return condition
            case Call(_, arguments):
                pending += arguments
            case Ref("definition", name) if name in error_names and part not in visited:
                visited.add(part)
                pending.append(code.definitions[name])
    return None


def _split_cases(code: Interpreter, case: _Case, error_names: set[str]) -> Iterator[_Case]:
    condition = _find_branch_condition(code, make_call("+", case.flag, case.y), error_names)
    if condition is None:
        yield case
        return
    branches = []
    for holds in (False, True):
        test = condition if holds else _negate_condition(code, case, condition)
        values: dict[Expr, Expr] = {condition: ONE if holds else ZERO}
        conditions = (*case.conditions, test)
        match test:
            case Call("==", (Ref("column", _) as column, Number() as level)):
                values[column] = level
                others = (code.substitute_values(term, {column: level}) for term in case.conditions)
                conditions = (*others, test)
        y, flag = (code.substitute_values(expr, values) for expr in (case.y, case.flag))
        branches.append(_Case(conditions, y, flag))
    if code.data.cells is not None:
        observed = [branch for branch in branches if code.has_rows(branch.when, observed=True)]
        observed = observed or branches[:1]
        for branch in branches:
            if branch not in observed:
                code.refuse_rows(branch.when, observed=True)
        branches = observed
    for branch in branches:
        yield from _split_cases(code, branch, error_names)


def _negate_condition(code: Interpreter, case: _Case, condition: Expr) -> Expr:
    """The opposite test: `CMT == 2` for `not CMT == 3`, where the data hold no other level."""
    if not (isinstance(condition, Call) and condition.function in _NEGATED_OPERATORS):
        return make_call("not", condition)
    column = condition.arguments[0]
    is_selector = column in (Ref("column", "CMT"), Ref("column", "DVID"))
    if condition.function == "==" and is_selector and code.data.cells is not None:
        rest = code.inline_refs(make_call("and", case.when, make_call("not", condition)))
        rows = code.data.evaluate_rows(rest, observed=True) != 0
        levels = np.unique(code.data.evaluate_rows(column, observed=True)[rows])
        if len(levels) == 1 and levels[0]:
            return make_call("==", column, Number(float(levels[0])))
    return Call(_NEGATED_OPERATORS[condition.function], condition.arguments)


def _build_partial(code: Interpreter, expr: Expr, eps: Ref, at_zero: dict[Expr, Expr]) -> Expr:
    """The partial derivative by `eps` with every EPS at 0. NONMEM linearizes Y in EPS."""
    if eps not in code.collect_refs(expr):
        return ZERO
    inner = code.resolve_ref(expr)
    if not isinstance(inner, Call):
        return ONE
    values = [code.substitute_values(argument, at_zero) for argument in inner.arguments]
    partials = [_build_partial(code, argument, eps, at_zero) for argument in inner.arguments]
    match inner.function:
        case "+" | "-" | "neg":
            return fold_call(inner.function, *partials)
        case "*":
            return tree.add(multiply(partials[0], values[1]), multiply(values[0], partials[1]))
        case "/" if partials[1] == ZERO:
            return divide(partials[0], values[1])
        case "exp":
            return multiply(fold_call("exp", values[0]), partials[0])
        case "log":
            return divide(partials[0], values[0])
        case "if" if partials[0] == ZERO:
            return fold_call("if", values[0], *partials[1:])
    cause = f"{eps.name} inside `{inner.function}` cannot be translated"
    code.control.add_error(code.record, eps.name, cause)
    return ONE


def _translate_continuous_endpoint(code: Interpreter, y: Expr) -> dict[str, Any]:
    eps_refs = code.find_elements("EPS", y)
    if not eps_refs:
        hint = "Give Y a residual error. For data with one observation each, write it as an EPS."
        cause = "Y has no EPS, so it cannot be translated"
        if not any(ref.name.startswith("refused") for ref in code.collect_refs(y)):
            code.control.add_error(code.record, "Y", cause, hint)
        return {"prediction": y, "error": make_call("additive", ONE)}
    blocks = [code.estimates.locate_sigma(get_subscript(ref))[0] for ref in eps_refs]
    for block in blocks:
        is_correlated = any(i != j and entry.value for (i, j), entry in block.entries.items())
        is_shared = sum(other is block for other in blocks) > 1 or code.data.is_usable("L2")
        if is_correlated and is_shared:
            cause = "correlated EPS in $SIGMA cannot be translated"
            code.control.add_error("SIGMA", "BLOCK", cause)
    if code.data.is_usable("L2"):
        code.control.add_refusal("INPUT", "L2")
    at_zero: dict[Expr, Expr] = dict.fromkeys(eps_refs, ZERO)
    prediction = code.substitute_values(y, at_zero)
    sigmas = [code.build_residual_sd(get_subscript(ref)) for ref in eps_refs]
    partials = [_build_partial(code, y, ref, at_zero) for ref in eps_refs]
    sds = list(map(multiply, sigmas, partials))
    bounds = get_bounds(code)
    keys = intervals.match_bounds(code, bounds) if bounds else {}
    if keys is None:
        sd = _build_total_sd(code, sds)
        log_likelihood = intervals.build_interval_log_likelihood(bounds, prediction, sd)
        return {"prediction": prediction, "log_likelihood": log_likelihood}
    return {"prediction": prediction, "error": _match_error_model(code, prediction, sds)} | keys


def _strip_guard(code: Interpreter, factor: Expr) -> list[Expr]:
    """The factors of x, where `factor` replaces x = 0 with a tiny number to avoid a zero SD."""
    match code.inline_refs(factor):
        case Call("if", (Call("==", (tested, Number(0))), Number(tiny), x)):
            if tested == x and abs(tiny) <= 1e-10:
                return code.split_factors(x)
    return [factor]


def _match_proportional_coefficient(code: Interpreter, sd: Expr, prediction: Expr) -> Expr | None:
    """b, where the SD is b times the prediction."""
    factors = [part for factor in code.split_factors(sd) for part in _strip_guard(code, factor)]
    for factor in map(code.inline_refs, code.split_factors(prediction)):
        inlined = list(map(code.inline_refs, factors))
        if factor not in inlined:
            return None
        del factors[inlined.index(factor)]
    return tree.multiply_factors(factors)


def _match_square_root(code: Interpreter, square: Expr) -> Expr | None:
    """x, where `square` is syntactically x squared."""
    roots: list[Expr] = []
    unpaired: list[Expr] = []
    for factor in code.split_factors(square):
        if isinstance(factor, Call) and factor.function == "^" and factor.arguments[1] == Number(2):
            roots.append(factor.arguments[0])
        elif factor in unpaired:
            unpaired.remove(factor)
            roots.append(factor)
        else:
            unpaired.append(factor)
    return None if unpaired else tree.multiply_factors(roots)


def _match_error_model(code: Interpreter, prediction: Expr, sds: list[Expr]) -> Expr:
    name, terms = "combined", sds
    match code.resolve_ref(sds[0]) if len(sds) == 1 else None:
        case Call("sqrt", (variance,)):
            roots = [_match_square_root(code, term) for term in code.split_terms(variance)]
            terms = [root for root in roots if root is not None] if all(roots) else sds
        case Call("+", _) as linear:
            name, terms = "combined_linear", code.split_terms(linear)
    slopes = [_match_proportional_coefficient(code, term, prediction) for term in terms]
    additive = [term for term, slope in zip(terms, slopes, strict=True) if slope is None]
    match additive, [slope for slope in slopes if slope is not None]:
        case [], [b]:
            return make_call("proportional", _drop_sign(code, b))
        case [a], [b] if name == "combined" or _is_positive(code, multiply(a, b)):
            return make_call(name, _drop_sign(code, a), _drop_sign(code, b))
    return make_call("additive", _build_total_sd(code, sds))


def _build_total_sd(code: Interpreter, sds: list[Expr]) -> Expr:
    if len(sds) == 1:
        return _drop_sign(code, sds[0])
    return make_call("sqrt", tree.sum_terms(make_call("^", sd, Number(2.0)) for sd in sds))


def _is_positive(code: Interpreter, expr: Expr) -> bool:
    match code.resolve_ref(expr):
        case Number(value):
            return value >= 0
        case Ref("population", _) as ref:
            return is_element_of(ref, "SIGMA") or code.get_theta(ref).lower >= 0
        case Call("+" | "*" | "/", arguments) | Call("if", (_, *arguments)):
            return all(_is_positive(code, argument) for argument in arguments)
        case Call("sqrt" | "exp" | "abs" | "inv_logit", _):
            return True
    return False


def _drop_sign(code: Interpreter, sd: Expr) -> Expr:
    """NONMEM squares an SD, so its sign is irrelevant."""
    return sd if _is_positive(code, sd) else make_call("abs", sd)


def _merge_censoring(code: Interpreter, case: _Case, other: _Case, entry: dict[str, Any]) -> bool:
    """Add the case to an endpoint as censoring, if its Y is that endpoint's own M3 term."""
    match y := code.inline_refs(case.y):
        case Call("+", (term, Number(guard))) if 0 <= guard <= 1e-10:  # a guard against log(0)
            y = term
    match y:
        case Call("Phi", (Call("/", (Call("-", (limit, mean)), sd)),)) if code.is_data_only(limit):
            prediction = entry["prediction"]
            error = _match_error_model(code, prediction, [sd])
            is_same = "error" in entry and code.inline_refs(entry["error"]) == code.inline_refs(
                error
            )
            if not is_same or mean != code.inline_refs(prediction):
                return False
            when = case.when
            if code.data.is_usable("MDV"):  # NONMEM skips a censored row whose MDV is 1
                when = make_call("and", when, make_call("==", Ref("column", "MDV"), ZERO))
            entry.setdefault("censored", []).append({"when": when, "below": limit})
            entry["when"] = make_call("or", entry.get("when", other.when), case.when)
            return True
    return False
