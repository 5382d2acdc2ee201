"""Latent classes of subjects, in the model's two forms.

As lowered, the class is a function of a standard normal random effect, so simulation and prediction
treat it like any other. NUTS cannot sample that step function, so a fit sums the class out: the
class becomes a data column, and each subject is solved once for each class.

The classes then share the subject's sampled effects. If an effect kept its value in every class,
dense data would give it one narrow mode for each. So it is shifted by the classes' difference in
typical values, which keeps the individual parameter equal. Any shift gives the same posterior.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats
from stangen.model import tree
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Definition, Mixture, Model
from stangen.model.population import compute_initial_values, evaluate_population
from stangen.model.rewriting import rewrite_model
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.structure.signs import is_positive
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, iter_references, make_call

_FOLDED = {"+": tree.add, "-": tree.subtract, "*": tree.multiply}


def compute_class_probabilities(model: Model, population: Mapping[str, ArrayLike]) -> Floats:
    """Return the population's probabilities, with the classes on the last axis."""
    assert model.mixture is not None
    return evaluate_population(model, make_call("list", *model.mixture.probabilities), population)


def list_class_expressions(model: Model, class_index: int) -> list[Expr]:
    """Return what the likelihood reads in one class, with the definitions inlined."""
    assert model.mixture is not None
    indicators = model.mixture.indicators

    @cache
    def specialize(expr: Expr) -> Expr:
        if isinstance(expr, Ref) and expr.kind == "definition":
            if expr.name in indicators:
                return Number(float(expr.name == indicators[class_index]))
            return specialize(model.definitions[expr.name].expr)
        if not isinstance(expr, Call):
            return expr
        arguments = tuple(map(specialize, expr.arguments))
        if expr.function == "if" and isinstance(arguments[0], Number):
            return arguments[1 if arguments[0].value else 2]
        if all(isinstance(argument, Number) for argument in arguments) and expr.function != "list":
            return Number(float(evaluate_expression(model, Call(expr.function, arguments), {})))
        folding = _FOLDED.get(expr.function)
        return folding(*arguments) if folding else Call(expr.function, arguments)

    exprs = [expr for item in model.compartments for expr in (item.derivative, item.initial)]
    exprs += [expr for route in model.routes for expr in route.modifiers]
    exprs += [expr for endpoint in model.endpoints for expr in list_endpoint_expressions(endpoint)]
    return list(map(specialize, exprs))


def iter_differences(first: Expr, second: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Yield the smallest subtrees at which two expressions differ."""
    if isinstance(first, Call) and isinstance(second, Call) and first.function == second.function:
        for pair in zip(first.arguments, second.arguments, strict=True):
            yield from iter_differences(*pair)
    elif first != second:
        yield first, second


def sum_out_model(model: Model) -> Model:
    """Return the form that reads the class from the column of the mixture's name, from 1."""
    mixture = model.mixture
    assert mixture is not None
    shifts = _find_shifts(model, mixture)
    column = Ref("column", mixture.name)
    definitions = {
        name: Definition(make_call("==", column, Number(number)), False)
        for number, name in enumerate(mixture.indicators, 1)
    }
    shifted: dict[Expr, Expr] = {}
    for effect, values in shifts.items():
        flags = (Ref("definition", name) for name in mixture.indicators)
        total = tree.sum_terms(map(tree.multiply, flags, values))
        name, value = _get_shifted_name(effect), tree.subtract(Ref("effect", effect), total)
        comment = (
            f"The model's eta_{effect} in this class: the sampled effect, shifted to cancel the "
            "classes' difference in typical values. compute_shift_log_ratios accounts for that "
            "difference; see the header."
        )
        definitions[name] = Definition(value, False, comment)
        shifted[Ref("effect", effect)] = Ref("definition", name)
    model = rewrite_model(model, shifted.get)
    others = {name: item for name, item in model.definitions.items() if name not in definitions}
    return replace(
        model,
        definitions=definitions | others,
        blocks=tuple(block for block in model.blocks if block.name != mixture.name),
        constants={k: v for k, v in model.constants.items() if k != f"omega_{mixture.name}"},
        mixture=replace(mixture, shifts=shifts),
    )


def _get_shifted_name(effect: str) -> str:
    return f"eta_{effect} in class"  # the spaces keep it apart from every name of a spec


def remove_shifts(model: Model) -> Model:
    """Return the model with its equations as the spec states them, for a description."""
    effects = (model.mixture and model.mixture.shifts) or ()
    originals: dict[Expr, Expr] = {
        Ref("definition", _get_shifted_name(effect)): Ref("effect", effect) for effect in effects
    }
    items = model.definitions.items()
    definitions = {name: item for name, item in items if Ref("definition", name) not in originals}
    return rewrite_model(replace(model, definitions=definitions), originals.get)


def _find_shifts(model: Model, mixture: Mixture) -> dict[str, tuple[Expr, ...]]:
    """Return, by effect, each class's typical value minus the first's, on the effect's scale."""
    classes = [list_class_expressions(model, index) for index in range(len(mixture.labels))]
    inits, shifts = compute_initial_values(model), {}
    for block in model.blocks:
        for effect in block.effects if block.per is None and block.df is None else ():
            ref = Ref("effect", effect.name)
            uses = [
                next((e for e in exprs if ref in iter_references(e)), None) for exprs in classes
            ]
            offsets = [
                Counter(_collect_offsets(model, use, ref)[0]) if use else None for use in uses
            ]
            first = next((terms for terms in offsets if terms is not None), Counter())
            values = tuple(
                ZERO
                if terms is None
                else tree.subtract(
                    *(tree.sum_terms(x.elements()) for x in (terms - first, first - terms))
                )
                for terms in offsets
            )
            is_finite = np.isfinite(evaluate_population(model, make_call("list", *values), inits))
            if set(values) != {ZERO} and is_finite.all():
                shifts[effect.name] = values
    return shifts


def _collect_offsets(model: Model, expr: Expr, effect: Ref) -> tuple[list[Expr], str]:
    """Return the population terms that add to `effect` in `expr`, and the form of `expr`.

    The form is "+" for effect + terms, "*" for exp(effect + terms), and otherwise "".
    """
    if not isinstance(expr, Call):
        return [], "+"
    index = next(k for k, item in enumerate(expr.arguments) if effect in iter_references(item))
    terms, form = _collect_offsets(model, expr.arguments[index], effect)
    if form == "+" and expr.function == "exp":
        return terms, "*"
    inverse = {"+": "-", "*": "/"}.get(form)
    if expr.function == form or (expr.function == inverse and index == 0):
        kinds = {ref.kind for ref in iter_references(expr.arguments[1 - index])}
        # Another effect in a divisor, as in CL / V, has its own shift.
        if "state" not in kinds and not (expr.function == "/" and "effect" in kinds):
            new = _list_population_terms(model, expr.arguments[1 - index], form)
            return terms + (new if expr.function == form else list(map(tree.negate, new))), form
    return terms, ""


def _list_population_terms(model: Model, expr: Expr, form: str) -> list[Expr]:
    """Return the population-level terms of a sum, or the logs of such factors of a product."""
    match expr, form:
        case (Call("+" | "-", (left, right)), "+") | (Call("*" | "/", (left, right)), "*"):
            terms = _list_population_terms(model, right, form)
            is_inverse = isinstance(expr, Call) and expr.function != form
            return _list_population_terms(model, left, form) + (
                list(map(tree.negate, terms)) if is_inverse else terms
            )
        case Call("exp", (inner,)), "*":
            return _list_population_terms(model, inner, "+")
    if {ref.kind for ref in iter_references(expr)} - {"population", "constant"}:
        return []
    if form == "+" or expr == ONE:
        return [expr] if form == "+" else []
    return [make_call("log", expr if is_positive(model, expr) else make_call("abs", expr))]
