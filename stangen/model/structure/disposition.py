"""The lower bound that `faster_than: disposition` puts on an absorption rate."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats
from stangen.errors import SpecError
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model, Parameter
from stangen.model.structure import analysis
from stangen.model.structure.linear import Network, build_network
from stangen.model.tree import ONE, ZERO, Expr, Ref, iter_references, make_call, rewrite_tree


def strip_effects(model: Model, expr: Expr) -> Expr:
    """Return `expr` at population values, without covariate and random effects, in class 1."""

    def strip_effect(part: Expr) -> Expr | None:
        match part:
            case Ref("effect", _):
                return ZERO
            case Ref("definition", name) if model.mixture and name in model.mixture.indicators:
                return ONE if name == model.mixture.indicators[0] else ZERO
            case Ref("definition", name):
                definition = model.definitions[name]
                inner = definition.expr
                if definition.is_parameter:  # its first reference is the population value
                    inner = next(iter_references(inner))
                return rewrite_tree(inner, strip_effect)
        return None

    return rewrite_tree(expr, strip_effect)


def find_disposition_network(model: Model, parameter: Parameter) -> Network:
    """Return the disposition compartments downstream of the absorption rate `parameter`."""
    states = [compartment.name for compartment in model.compartments]
    network = build_network(analysis.find_constant_linear_forms(model, states))
    inputs = {s: model.collect_dependencies([network.get_exit_rate(s)]) for s in network.states}
    absorbing = {s for s, refs in inputs.items() if Ref("population", parameter.name) in refs}
    upstream, components = analysis.get_ancestors(network), analysis.find_strong_components(network)
    with_volume = {c.name for c in model.compartments if c.volume is not None}
    downstream = [c for c in components if upstream[c[0]] & absorbing and not absorbing & set(c)]
    block = next((c for c in downstream if with_volume & set(c)), next(iter(downstream), ()))

    def restrict_rates(rates: Mapping[tuple[str, str], Expr]) -> dict[tuple[str, str], Expr]:
        return {k: strip_effects(model, v) for k, v in rates.items() if set(k) <= set(block)}

    losses = {s: strip_effects(model, network.get_exit_rate(s, leaving=block)) for s in block}
    transfers, gains = restrict_rates(network.transfers), restrict_rates(network.gains)
    refs = model.collect_dependencies([*transfers.values(), *gains.values(), *losses.values()])
    reads_column = any(ref.kind == "column" for ref in refs)
    if not block or not analysis.has_real_eigenvalues(network, block) or reads_column:
        raise SpecError(
            parameter.location,
            f"{parameter.name} does not lead to one to three linear compartments whose rates "
            "follow from population values, so there is no disposition rate to exceed.",
            "Name another parameter in faster_than, or remove it.",
        )
    return Network(block, transfers, gains, losses, {})


def compute_faster_than_bound(
    model: Model, parameter: Parameter, values: Mapping[str, ArrayLike]
) -> Floats:
    """Return the lower bound on `parameter` at the population `values`."""
    other = parameter.faster_than
    assert other is not None
    if other != "disposition":
        return np.asarray(values[other] if other in values else model.constants[other], float)
    network = find_disposition_network(model, parameter)
    known = {Ref("population", name): value for name, value in values.items()}
    rates = [
        network.get_exit_rate(origin) if origin == target else network.get_rate(origin, target)
        for target in network.states
        for origin in network.states
    ]
    size = len(network.states)
    entries = evaluate_expression(model, make_call("list", *rates), known)
    matrix = entries.reshape(*entries.shape[:-1], size, size) * (2 * np.eye(size) - 1)
    return np.asarray(np.linalg.eigvals(np.nan_to_num(matrix)).real.max(axis=-1))
