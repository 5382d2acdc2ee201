"""Random effects in their blocks, with their SDs and the priors on their covariances."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from stangen.model.lowering import declarations
from stangen.model.lowering.declarations import EffectDeclaration, get_affected_parameters
from stangen.model.lowering.distributions import parse_call
from stangen.model.lowering.individuals import infer_scale
from stangen.model.lowering.parameters import lower_init, lower_parameter, validate_fixed_parameter
from stangen.model.lowering.symbol_table import COLUMNS, CONSTANT, POPULATION, SymbolTable
from stangen.model.model import Distribution, Effect, EffectBlock, Parameter, Scale
from stangen.model.tree import ZERO, Call, Expr, Number, Ref
from stangen.spec.document import Node
from stangen.spec.expression import SyntaxNode
from stangen.spec.load import Spec

_BLOCK_PRIORS = {"lkj": ["eta"], "wishart": ["df", "S"], "inv_wishart": ["df", "S"]}


def lower_effects(
    spec: Spec, symbols: SymbolTable
) -> tuple[tuple[EffectBlock, ...], list[Parameter]]:
    """Return the effect blocks, and the SDs that are separate parameters."""
    blocks: list[EffectBlock] = []
    omegas: list[Parameter] = []
    targets = _find_centering_targets(spec, symbols)
    for declared in declarations.group_effects(spec):
        group = _drop_zero_sd_effects(spec, symbols, declared)
        prior = _lower_block_prior(spec, symbols, group)
        is_wishart = prior is not None and prior.name != "lkj"
        for effect in declared.effects:
            name = f"omega_{effect}"
            if is_wishart and effect in group.effects:
                _validate_block_member(spec, name, f"the `{declared.block}` block's Wishart prior")
            elif name in symbols.constants:
                validate_fixed_parameter(spec, symbols, name, "log")
            else:
                affected = get_affected_parameters(spec, "random_effects", effect)
                scales = [infer_scale(spec, symbols, key) for key in affected]
                has_default = bool(scales) and "identity" not in scales
                omegas.append(lower_parameter(spec, symbols, name, "log", has_default))
        if not group.effects:
            continue
        name = group.block if prior and group.block else group.effects[0]
        if prior and any(block.name == name for block in blocks):
            location = symbols.locations[name]
            name = symbols.create_unique_name(f"{name}_{group.per or 'subject'}", location)
        effects = tuple(
            Effect(key, targets.get(key), _list_shifted(spec, key)) for key in group.effects
        )
        per = _lower_level_column(spec, symbols, group)
        inits = _lower_block_inits(spec, symbols, group)
        df = _lower_df(spec, symbols, group)
        is_group = spec.content.random_effects[group.effects[0]].group is not None
        blocks.append(EffectBlock(name, effects, per, prior, inits, df, is_group))
    return tuple(blocks), omegas


def _list_shifted(spec: Spec, effect: str) -> tuple[str, ...]:
    has_factor = spec.content.random_effects[effect].times is not None
    return () if has_factor else tuple(get_affected_parameters(spec, "random_effects", effect))


def _drop_zero_sd_effects(
    spec: Spec, symbols: SymbolTable, group: EffectDeclaration
) -> EffectDeclaration:
    """Return `group` without the effects whose SD is fixed at 0."""
    effects = tuple(name for name in group.effects if symbols.bindings[f"eta_{name}"] != ZERO)
    active = replace(group, effects=effects)
    for name in group.correlations:
        _validate_block_member(spec, name, f"the prior of the block `{group.block}`")
        if name not in active.correlations and name in symbols.used_names:
            cause = f"`{name}` is used, but one of its effects has an SD of 0"
            node = spec.get_node("random_effects", group.effects[0])
            raise node.make_key_error(cause, f"Remove `{name}`.")
    return active


def _find_centering_targets(spec: Spec, symbols: SymbolTable) -> dict[str, tuple[Ref, Scale]]:
    targets: dict[str, tuple[Ref, Scale]] = {}
    for name, effect in spec.content.random_effects.items():
        affected = get_affected_parameters(spec, "random_effects", name)
        is_plain = effect.times is None and not (effect.per or effect.group) and len(affected) == 1
        if is_plain and symbols.bindings[f"eta_{name}"] != ZERO:
            ref, scale = symbols.population[affected[0]], infer_scale(spec, symbols, affected[0])
            assert isinstance(ref, Ref) and scale is not None
            boundaries = {"log": [0], "logit": [0, 1], "identity": []}[scale]
            is_interior = symbols.constants.get(ref.name) not in boundaries
            if (ref, scale) not in targets.values() and is_interior:
                targets[name] = (ref, scale)
    return targets


def _lower_level_column(spec: Spec, symbols: SymbolTable, group: EffectDeclaration) -> str | None:
    if group.per is None:
        return None
    effects = spec.content.random_effects
    key = "per" if effects[group.effects[0]].group is None else "group"
    node = spec.get_node("random_effects", group.effects[0], key)
    if symbols.lower_expression(node, COLUMNS) != Ref("column", group.per):
        hint = "Write one such as `per: OCC`, or `group: STUDY`."
        raise node.make_error(f"`{key}` must name a column", hint)
    if key == "group" and any(effect.per == group.per for effect in effects.values()):
        raise node.make_error(f"`{group.per}` is both a `group` and a `per`", "Use it as one only.")
    if any(effects[name].per and effects[name].group for name in group.effects):
        hint = "`per` varies within a subject, and `group` between groups of subjects: remove one."
        raise node.make_key_error("an effect cannot have both `per` and `group`", hint)
    return group.per


def _lower_df(spec: Spec, symbols: SymbolTable, group: EffectDeclaration) -> Expr | None:
    """The effects of a block are jointly Student-t, so they all state the same `df`."""
    nodes = [spec.get_node("random_effects", name) for name in group.effects]
    values = [symbols.lower_optional(node, "df", POPULATION) for node in nodes]
    for node, value in zip(nodes, values, strict=True):
        if value != values[0]:
            cause = f"the effects of the block `{group.block}` differ in `df`"
            raise node.make_key_error(cause, "Give them all the same `df`, or none.")
    return symbols.lower_positive(
        f"the df of eta_{group.effects[0]}", nodes[0].get_child("df"), POPULATION
    )


def _validate_block_member(spec: Spec, name: str, owner: str) -> None:
    """Reject a prior, bounds or a value for `name`, as its block's prior determines them."""
    hint = "With `lkj`, each `omega_X` can be fixed, bounded and given a prior."
    if name.startswith("cor_"):
        hint = "Give it only an `init`. For no correlation, put the effects in separate blocks."
    if name in spec.content.priors:
        raise spec.get_node("priors", name).make_key_error(f"`{name}` is governed by {owner}", hint)
    natural = {"lower": "-1", "upper": "1"} if name.startswith("cor_") else {"lower": "0"}
    entry = spec.root.get_section("parameters").get(name)
    for key, node in entry.entries.items() if entry else ():
        is_default = node.value in (None, natural.get(key))
        if key not in ("init", "unit", "description") and not is_default:
            cause = f"`{name}` is governed by {owner}, so it takes no `{key}`"
            raise node.make_key_error(cause, hint)


def _is_positive_definite(matrix: ArrayLike) -> bool:
    square = np.asarray(matrix, dtype=float)
    is_symmetric = np.isfinite(square).all() and np.array_equal(square, square.T)
    return bool(is_symmetric and np.linalg.eigvalsh(square)[0] > 0)


def _lower_block_inits(
    spec: Spec, symbols: SymbolTable, group: EffectDeclaration
) -> dict[str, float]:
    ranges = {f"omega_{effect}": (0.0, math.inf) for effect in group.effects}
    ranges |= dict.fromkeys(group.correlations, (-1.0, 1.0))
    declared = {name: lower_init(spec, symbols, name, ranges[name]) for name in ranges}
    inits = {name: value for name, value in declared.items() if value is not None}
    matrix = np.eye(len(group.effects))
    for name, pair in group.correlations.items():
        row, column = map(group.effects.index, pair)
        matrix[row, column] = matrix[column, row] = inits.get(name, 0)
    if not _is_positive_definite(matrix):
        cause = f"the initial correlations of `{group.block}` are not positive definite"
        hint = "Move their `init` values towards 0."
        raise spec.get_node("parameters", list(inits)[-1]).make_key_error(cause, hint)
    return inits


def _lower_block_prior(
    spec: Spec, symbols: SymbolTable, group: EffectDeclaration
) -> Distribution | None:
    size = len(group.effects)
    node = spec.root.get_section("priors").get(group.block or "")
    if node is None or size == 0:
        return Distribution("lkj", (Number(2.0),), is_default=True) if size > 1 else None
    syntax = parse_call(node, "a prior for a block of random effects", _BLOCK_PRIORS)
    first = symbols.lower_expression(node, CONSTANT, syntax.arguments[0])
    minimum = 0 if syntax.text == "lkj" else size - 1
    if not minimum < (value := symbols.fold_constant(first) or 0) < math.inf:
        cause = f"`{_BLOCK_PRIORS[syntax.text][0]}` of `{syntax.text}` is {value:g}"
        raise node.make_error(cause, f"Make it greater than {minimum}.", syntax.arguments[0].offset)
    if syntax.text == "lkj":
        return Distribution("lkj", (first,)) if size > 1 else None
    scale_matrix = _lower_scale_matrix(symbols, node, syntax.arguments[1], group)
    return Distribution(syntax.text, (first, scale_matrix))


def _lower_scale_matrix(
    symbols: SymbolTable, node: Node, syntax: SyntaxNode, group: EffectDeclaration
) -> Expr:
    size = len(group.effects)
    lower_item = partial(symbols.lower_expression, node, CONSTANT)
    rows: list[list[Expr]] = []
    if syntax.kind == "call" and syntax.text == "diag" and len(syntax.arguments) == size:
        diagonal = map(lower_item, syntax.arguments)
        rows = [[item if i == j else ZERO for j in range(size)] for i, item in enumerate(diagonal)]
    elif syntax.kind == "list" and all(row.kind == "list" for row in syntax.arguments):
        rows = [list(map(lower_item, row.arguments)) for row in syntax.arguments]
    if [len(row) for row in rows] != [size] * size:
        cause = f"`S` must be {size} by {size}, for the effects {', '.join(group.effects)}"
        hint = f"Write `diag({', '.join(['0.1'] * size)})`, or a list of rows."
        raise node.make_error(cause, hint, syntax.offset)
    values = [[symbols.fold_constant(item) or 0 for item in row] for row in rows]
    if not _is_positive_definite(values):
        hint = "Give it a positive diagonal, and the same smaller covariances on both sides."
        raise node.make_error("`S` is not symmetric and positive definite", hint, syntax.offset)
    return Call("list", tuple(Call("list", tuple(row)) for row in rows))
