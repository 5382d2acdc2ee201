"""`prior_correlations`: a multivariate normal prior, as a chain of conditional normals."""

from dataclasses import replace

import numpy as np

from stangen.model import tree
from stangen.model.lowering.symbol_table import SymbolTable
from stangen.model.model import Distribution, Parameter
from stangen.model.tree import Number, Ref
from stangen.spec.document import Node, suggest_name
from stangen.spec.load import Spec


def correlate_priors(
    spec: Spec, symbols: SymbolTable, parameters: list[Parameter]
) -> list[Parameter]:
    by_name = {parameter.name: parameter for parameter in parameters}
    moments: dict[str, list[float]] = {}
    correlations: dict[frozenset[str], float] = {}
    for first, entry in spec.root.get_section("prior_correlations").items():
        for second, node in entry.entries.items():
            moments[first] = _get_normal_moments(symbols, by_name, first, entry)
            moments[second] = _get_normal_moments(symbols, by_name, second, node)
            if (pair := frozenset((first, second))) in correlations or first == second:
                cause = f"the correlation of `{first}` and `{second}` is already defined"
                raise node.make_key_error(cause, "List each pair of different parameters once.")
            correlations[pair] = symbols.evaluate_number(node)
    if not correlations:
        return parameters
    if spec.content.joint_prior:  # its robust form needs each prior's normalizing constant
        cause = "`prior_correlations` cannot be combined with `joint_prior`"
        raise spec.get_node("prior_correlations").make_key_error(cause, "Remove one of them.")
    names = [name for name in by_name if name in moments]
    matrix = np.array(
        [[correlations.get(frozenset((a, b)), float(a == b)) for b in names] for a in names]
    )
    if np.linalg.eigvalsh(matrix)[0] <= 0:
        cause = "the prior correlations are not positive definite"
        raise spec.get_node("prior_correlations").make_key_error(cause, "Move them towards 0.")
    for index, name in enumerate(names[1:], 1):
        weights = np.linalg.solve(matrix[:index, :index], matrix[:index, index])
        mean, sd = moments[name]
        terms = [
            tree.multiply(
                Number(float(weight * sd / moments[other][1])),
                tree.subtract(Ref("population", other), Number(moments[other][0])),
            )
            for other, weight in zip(names, weights, strict=False)
        ]
        conditional_sd = float(sd * np.sqrt(1 - weights @ matrix[:index, index]))
        arguments = tree.sum_terms([Number(mean), *terms]), Number(conditional_sd)
        prior = Distribution("normal", arguments)
        by_name[name] = replace(by_name[name], prior=prior, is_jointly_truncated=True)
    return list(by_name.values())


def _get_normal_moments(
    symbols: SymbolTable, parameters: dict[str, Parameter], name: str, node: Node
) -> list[float]:
    """Return the mean and the SD of the prior of `name`."""
    if name not in parameters:
        hint = suggest_name(name, parameters, "Remove this entry.")
        raise node.make_key_error(f"`{name}` is not an estimated parameter", hint)
    prior = parameters[name].prior
    values = [x for x in map(symbols.fold_constant, prior.arguments) if x is not None]
    if prior.name != "normal" or len(values) < 2:
        cause = f"a correlation needs `{name}` to have a `normal` prior with fixed arguments"
        raise node.make_key_error(cause, "Change its prior, or remove this entry.")
    return values
