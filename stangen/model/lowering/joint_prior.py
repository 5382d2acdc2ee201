"""The joint prior, checked against the parameters and blocks of the spec that uses it."""

import math
import re

import numpy as np

from stangen.model.joint_prior import (
    BORROWED_WEIGHT,
    MIN_SINGLE_COORDINATES,
    Coordinate,
    CoordinateSystem,
    JointPrior,
    NormalMixture,
    ScoreTransform,
)
from stangen.model.lowering.declarations import get_affected_parameters
from stangen.model.lowering.symbol_table import SymbolTable
from stangen.model.model import EffectBlock, Parameter
from stangen.model.population import get_correlation_indices
from stangen.spec import schema
from stangen.spec.document import Node, suggest_name
from stangen.spec.load import Spec

_SELECTION_HINT = "`stangen prior FIT --parameters A,B` writes a prior for some quantities only."
_FINGERPRINT = re.compile(r"[1-9]\d{0,8}:[0-9a-f]+")


def validate_borrowed_names(spec: Spec, symbols: SymbolTable) -> None:
    """Run before the parameters are lowered, so that a renamed one is not reported as priorless."""
    if (entry := spec.content.joint_prior) is None:
        return
    if not (entry.parameters and entry.components):
        hint = "Write `joint_prior: {file: FILE}`, with the output of `stangen prior FIT -o FILE`."
        raise spec.get_node("joint_prior").make_key_error("the joint prior is empty", hint)
    names = symbols.list_names("a parameter", "a random effect's SD", "a correlation")
    for name in entry.parameters:
        node = spec.get_node("joint_prior", "parameters", name)
        if name not in names or name in symbols.constants:
            cause = f"the joint prior covers `{name}`, which this spec does not estimate"
            similar = suggest_name(name, set(names) - set(entry.parameters) - {name}, " ").strip()
            raise node.make_key_error(cause, f"{similar} {_SELECTION_HINT}".strip())
    if entry.weight < 1:
        node = spec.get_node("joint_prior", "weight")
        symbols.declare_name(BORROWED_WEIGHT, "the joint prior's posterior weight", node, None)


def list_covariate_references(spec: Spec, symbols: SymbolTable, name: str) -> dict[str, str]:
    """Return, by column, the covariate values at which `name` is the typical value."""
    references = {}
    for key, covariate in spec.content.covariates.items():
        if covariate.column and name in get_affected_parameters(spec, "covariates", key):
            node = spec.get_node("covariates", key, "reference")
            value = 0 if covariate.reference is None else symbols.evaluate_number(node)
            references["".join(covariate.column.split())] = f"{value:.12g}"
    return references


def lower_joint_prior(
    spec: Spec, symbols: SymbolTable, parameters: list[Parameter], blocks: tuple[EffectBlock, ...]
) -> JointPrior | None:
    if (entry := spec.content.joint_prior) is None:
        return None
    for parameter in parameters:
        if parameter.name in entry.parameters:
            _validate_meaning(spec, symbols, parameter, entry)
    correlations = [_find_borrowed_correlations(spec, block, entry) for block in blocks]
    known = {parameter.name for parameter in parameters}
    coordinates = []
    for name, item in entry.parameters.items():
        node = spec.get_node("joint_prior", "parameters", name)
        if name not in known:
            bounds = (-1, 1) if any(name in names for names in correlations) else (0, None)
            if not any(name in _list_block_names(block) for block in blocks):
                cause = f"the joint prior covers `{name}`, whose random effect is switched off"
                raise node.make_key_error(cause, _SELECTION_HINT)
            if (item.lower, item.upper) != bounds:
                hint = f"Give it `lower: {bounds[0]}`" + " and `upper: 1`" * (bounds[0] < 0) + "."
                raise node.make_key_error(f"`{name}` cannot have these bounds in its block", hint)
        coordinates.append(Coordinate(name, item.lower, item.upper))
    shapes = [(item.center, item.width, item.skew, item.tail) for item in entry.parameters.values()]
    fingerprints = entry.fingerprints.split()
    if not all(map(_FINGERPRINT.fullmatch, fingerprints)):
        node = spec.get_node("joint_prior", "fingerprints")
        raise node.make_key_error("`fingerprints` is damaged", "Run `stangen prior` again.")
    single_names = tuple(
        item.name
        for item in parameters
        if item.name in entry.parameters and symbols.categories[item.name] == "a parameter"
        if entry.weight < 1 and len(coordinates) >= MIN_SINGLE_COORDINATES
    )
    return JointPrior(
        CoordinateSystem(tuple(coordinates), tuple(filter(None, correlations))),
        ScoreTransform(*np.transpose(shapes)),
        _lower_mixture(spec, entry).discount_information(entry.power),
        entry.weight,
        entry.power,
        entry.source.name,
        entry.source.subjects,
        fingerprints,
        single_names,
    )


def _validate_meaning(
    spec: Spec, symbols: SymbolTable, parameter: Parameter, entry: schema.JointPrior
) -> None:
    """Reject a parameter that has the name of a borrowed one, but another meaning or range."""
    name, earlier = parameter.name, entry.parameters[parameter.name]
    node = spec.get_node("joint_prior", "parameters", name)
    comparisons = {"unit": (earlier.unit, parameter.unit)}
    if f"omega_{name}" in entry.parameters:
        comparisons["scale"] = earlier.scale or "", parameter.scale
    for column, value in list_covariate_references(spec, symbols, name).items():
        comparisons[f"reference {column}"] = earlier.references.get(column, ""), value
    for label, (old, new) in comparisons.items():
        if old and new and old != new:
            cause = f"the {label} of `{name}` is {old} in the joint prior, but {new} in this spec"
            raise node.make_key_error(cause, f"Use {old} in the spec. {_SELECTION_HINT}")
    for key, sign in (("lower", -1), ("upper", 1)):
        old_bound, new_bound = getattr(earlier, key), getattr(parameter, key)
        if old_bound is not None and (new_bound is None or sign * new_bound > sign * old_bound):
            cause = f"the joint prior has `{key}: {old_bound:g}` for `{name}`, and this spec not"
            hint = f"With a `weight` below 1, give `{name}` that bound under `parameters`."
            raise node.make_key_error(cause, hint)


def _list_block_names(block: EffectBlock) -> list[str]:
    return [*(f"omega_{effect.name}" for effect in block.effects), *get_correlation_indices(block)]


def _find_borrowed_correlations(
    spec: Spec, block: EffectBlock, entry: schema.JointPrior
) -> tuple[str, ...]:
    """The quantities under one block prior are borrowed together, or not at all."""
    correlations = list(get_correlation_indices(block))
    is_wishart = block.prior is not None and block.prior.name != "lkj"
    names = _list_block_names(block) if is_wishart else correlations
    missing = [name for name in names if name not in entry.parameters]
    if 0 < len(missing) < len(names):
        present = next(name for name in names if name in entry.parameters)
        raise spec.get_node("joint_prior", "parameters", present).make_key_error(
            f"the joint prior covers `{present}` of the block `{block.name}`, but not "
            f"`{missing[0]}`",
            f"Give the block the earlier fit's effects, in their order. {_SELECTION_HINT}",
        )
    return () if missing else tuple(correlations)


def _lower_mixture(spec: Spec, entry: schema.JointPrior) -> NormalMixture:
    size, covariances = len(entry.parameters), []
    for index, component in enumerate(entry.components):
        node = spec.get_node("joint_prior", "components", index)
        if not len(component.mean) == len(component.sd) == size:
            hint = "Give one for each entry of `parameters`, in that order."
            raise node.make_error(f"`mean` and `sd` must have {size} values each", hint)
        covariances.append(
            _lower_correlation(node, component) * np.outer(component.sd, component.sd)
        )
    weights = np.array([component.weight for component in entry.components])
    if not math.isclose(weights.sum(), 1, abs_tol=1e-3):
        cause = f"the weights of the components sum to {weights.sum():g}"
        raise spec.get_node("joint_prior", "components").make_key_error(cause, "Make it 1.")
    means = np.array([component.mean for component in entry.components])
    return NormalMixture(weights / weights.sum(), means, np.array(covariances))


def _lower_correlation(node: Node, component: schema.PriorComponent) -> np.ndarray:
    size, rows = len(component.mean), component.correlation
    if not rows:
        return np.eye(size)
    node = node.entries["correlation"]
    if [len(row) for row in rows] != list(range(1, size + 1)) or any(row[-1] != 1 for row in rows):
        hint = "Write the lower triangle, as in `[[1], [0.3, 1]]`."
        raise node.make_key_error(f"`correlation` must have {size} rows that end in 1", hint)
    matrix = np.zeros((size, size))
    matrix[np.tril_indices(size)] = np.concatenate(rows)
    matrix += np.tril(matrix, -1).T
    if np.linalg.eigvalsh(matrix)[0] < 1e-12:
        hint = "Move its entries towards 0, or give them more digits."
        raise node.make_key_error("`correlation` is not positive definite", hint)
    return matrix
