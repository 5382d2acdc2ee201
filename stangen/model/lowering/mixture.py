"""The mixture: its class indicators, as functions of a standard normal random effect."""

import itertools
import re
from dataclasses import replace

import numpy as np

from stangen.model import tree
from stangen.model.lowering.symbol_table import POPULATION, SymbolTable, validate_name
from stangen.model.mixture import (
    compute_class_probabilities,
    iter_differences,
    list_class_expressions,
)
from stangen.model.model import Definition, Effect, EffectBlock, Mixture, Model
from stangen.model.population import draw_from_prior
from stangen.model.tree import Expr, Ref, make_call
from stangen.spec import limits
from stangen.spec.load import Spec

_CHECKED_DRAW_COUNT = 200


def declare_classes(spec: Spec, symbols: SymbolTable) -> None:
    """Declare the class indicators, with a definition that has their dependencies."""
    if (entry := spec.content.mixture) is None:
        return
    node, name = spec.get_node("mixture", "name"), entry.name
    validate_name(name, node)
    symbols.declare_name(name, "the mixture's class", node, None)
    for prefix in ("eta", "omega"):
        symbols.declare_name(f"{prefix}_{name}", "reserved by the mixture", node, None)
    classes = spec.get_node("mixture", "classes")
    if not 2 <= len(entry.classes) <= limits.MAX_CLASSES:
        hint = "Write `classes: {slow: P_SLOW, fast: 1 - P_SLOW}`."
        raise classes.make_key_error(f"a mixture has 2 to {limits.MAX_CLASSES} classes", hint)
    symbols.class_name = name
    for label, item in classes.entries.items():
        if not re.fullmatch(r"[A-Za-z0-9_]{1,64}", label):
            raise item.make_key_error(f"`{label}` cannot be a class", "Use A-Z, a-z, digits and _.")
        indicator = symbols.create_unique_name(f"{name}_{label}", item.key_location)
        symbols.class_indicators[label] = indicator
        symbols.definitions[indicator] = Definition(Ref("effect", name), False)


def lower_mixture(spec: Spec, symbols: SymbolTable) -> Mixture | None:
    """Define the indicators: Phi(eta) falls into intervals as long as the probabilities."""
    if (entry := spec.content.mixture) is None:
        return None
    nodes = spec.get_node("mixture", "classes").entries
    probabilities = tuple(symbols.lower_expression(node, POPULATION) for node in nodes.values())
    uniform = make_call("Phi", Ref("effect", entry.name))
    ends = list(itertools.accumulate(probabilities[:-1], tree.add))
    for index, indicator in enumerate(symbols.class_indicators.values()):
        tests: list[Expr] = [make_call(">=", uniform, ends[index - 1])] if index else []
        tests += [make_call("<", uniform, end) for end in ends[index : index + 1]]
        expr = make_call("and", *tests) if tests[1:] else tests[0]
        symbols.definitions[indicator] = Definition(expr, False)
    indicators = tuple(symbols.class_indicators.values())
    return Mixture(entry.name, tuple(nodes), probabilities, indicators)


def add_mixture(spec: Spec, model: Model, mixture: Mixture | None) -> Model:
    """Return `model` with the mixture and its random effect, if its classes are identifiable."""
    if mixture is None:
        return model
    block = EffectBlock(mixture.name, (Effect(mixture.name, None),), None, None, {})
    constants = {**model.constants, f"omega_{mixture.name}": 1.0}
    model = replace(model, mixture=mixture, blocks=(*model.blocks, block), constants=constants)
    node = spec.get_node("mixture", "classes")
    draws = draw_from_prior(model, _CHECKED_DRAW_COUNT, np.random.default_rng(0))
    probabilities = compute_class_probabilities(model, draws)
    if not ((probabilities >= 0).all() and np.allclose(probabilities.sum(axis=-1), 1, atol=1e-8)):
        raise node.make_key_error(
            "the class probabilities must be 0 or more and sum to 1, throughout the prior",
            "Bound P by 0 and 1, and write P and 1 - P. For three classes, write P, (1 - P) * Q "
            "and (1 - P) * (1 - Q).",
        )
    exprs = [make_call("list", *list_class_expressions(model, k)) for k in range(len(node.entries))]
    for (first, a), (second, b) in itertools.combinations(
        zip(mixture.labels, exprs, strict=True), 2
    ):
        if not (differences := list(iter_differences(a, b))):
            hint = (
                f'Use the class in an expression, as in `A if {mixture.name} == "{first}" else B`.'
            )
            raise node.make_key_error(f"the classes `{first}` and `{second}` are the same", hint)
        if all(_are_exchangeable(model, *pair) for pair in differences):
            low, high = (ref.name for ref in differences[0] if isinstance(ref, Ref))
            raise node.make_key_error(
                f"the labels `{first}` and `{second}` could switch, as `{low}` and `{high}` have "
                "the same prior",
                f"Order them: give the larger one `faster_than`, as in `faster_than: {low}`.",
            )
    return model


def _are_exchangeable(model: Model, first: Expr, second: Expr) -> bool:
    parameters = {Ref("population", item.name): item for item in model.parameters}
    if not (first in parameters and second in parameters):
        return False
    a, b = (item for ref, item in parameters.items() if ref in (first, second))
    is_ordered = a.faster_than == b.name or b.faster_than == a.name
    is_alike = (a.prior, a.lower, a.upper) == (b.prior, b.lower, b.upper)
    return is_alike and not (is_ordered or model.is_borrowed(a))
