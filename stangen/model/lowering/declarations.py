"""Declares every name of a spec, and evaluates its constants."""

import itertools
from dataclasses import dataclass

from stangen.model.lowering.symbol_table import SymbolTable, sort_topologically, validate_name
from stangen.model.tree import ZERO, Expr, Number, Ref, make_call, multiply
from stangen.spec import limits
from stangen.spec.document import Node, suggest_name
from stangen.spec.expression import extract_names
from stangen.spec.load import Spec


@dataclass(frozen=True)
class EffectDeclaration:
    """Effects that share a block and a `per`, or one effect with no block."""

    block: str | None
    per: str | None
    effects: tuple[str, ...]

    @property
    def correlations(self) -> dict[str, tuple[str, str]]:
        return {f"cor_{a}_{b}": (a, b) for a, b in itertools.combinations(self.effects, 2)}


def group_effects(spec: Spec) -> list[EffectDeclaration]:
    members: dict[tuple[str | None, str | None, str], list[str]] = {}
    for name, effect in spec.content.random_effects.items():
        key = effect.block, effect.per or effect.group, effect.block or name
        members.setdefault(key, []).append(name)
    return [EffectDeclaration(key[0], key[1], tuple(names)) for key, names in members.items()]


def list_variance_names(spec: Spec) -> list[str]:
    """Return the name of each omega_X and cor_X_Y."""
    omegas = [f"omega_{name}" for name in spec.content.random_effects]
    return omegas + [name for group in group_effects(spec) for name in group.correlations]


def get_affected_parameters(spec: Spec, section: str, name: str) -> list[str]:
    """Return the parameters that the covariate or random effect `name` acts on."""
    listed = getattr(spec.content, section)[name].affects
    variances = set(list_variance_names(spec))
    known = [key for key in spec.content.parameters if key not in variances]
    names: list[str] = [name] if listed is None else listed
    for index, target in enumerate(names):
        node = spec.get_node(section, name, "affects", index)
        if target not in known:
            hint = "Add it to `parameters`, or name the parameters to change in `affects`."
            hint = suggest_name(target, known, hint)
            raise node.make_error(f"`{target}` is not a parameter", hint)
        if target in names[:index]:
            raise node.make_error(f"`{target}` is listed twice", "Remove one.")
    if not names and section == "covariates":
        hint = "Name a parameter."
        raise spec.get_node(section, name).make_key_error(f"`{name}` affects nothing", hint)
    return names


def declare_names(spec: Spec) -> SymbolTable:
    symbols, content = SymbolTable(), spec.content
    symbols.declared_columns = {*content.data.columns, *content.data.computed}
    for path, node in spec.root.walk_tree():
        words = [word for word in (*path[-1:], node.value) if isinstance(word, str)]
        symbols.reserved_names |= extract_names(" ".join(words))
    sections = ("constants", "parameters", "compartments", "equations", "derived", "random_effects")
    for section in (*sections, "covariates", "observations"):
        for name, node in spec.root.get_section(section).items():
            validate_name(name, node)
    if len(content.random_effects) > limits.MAX_EFFECTS:
        cause = f"there are more than {limits.MAX_EFFECTS} random effects"
        raise spec.get_node("random_effects").make_key_error(cause, "Use fewer.")
    variances = set(list_variance_names(spec))
    fixed = dict(spec.root.get_section("constants"))
    for name, node in fixed.items():
        symbols.declare_name(name, "a constant", node, Ref("constant", name))
    for name, node in spec.root.get_section("parameters").items():
        is_fixed = content.parameters[name].value is not None
        if is_fixed:
            fixed[name] = node.entries["value"]
        symbols.population[name] = Ref("constant" if is_fixed else "population", name)
        if name not in variances:
            symbols.declare_name(name, "a parameter", node, symbols.population[name])
    for name, node in spec.root.get_section("compartments").items():
        symbols.declare_name(name, "a compartment", node, Ref("state", name))
    for name, node in spec.root.get_section("equations").items():
        symbols.declare_name(name, "an equation", node, None)
    for name, node in spec.root.get_section("derived").items():
        symbols.declare_name(name, "a derived quantity", node, None)
    _declare_effects(spec, symbols)
    _evaluate_constants(fixed, symbols)
    for name in content.equations:
        symbols.bindings[name] = Ref("definition", name)
    for name in content.random_effects:
        if symbols.constants.get(f"omega_{name}") == 0:  # NONMEM's way to switch an effect off
            symbols.bindings[f"eta_{name}"] = ZERO
    return symbols


def _declare_effects(spec: Spec, symbols: SymbolTable) -> None:
    def declare_name(name: str, category: str, node: Node, binding: Expr | None = None) -> Expr:
        binding = binding or symbols.population.get(name, Ref("population", name))
        node = spec.root.get_section("parameters").get(name, node)
        symbols.declare_name(name, category, node, binding)
        return binding

    omega = {}
    for name, node in spec.root.get_section("random_effects").items():
        declare_name(f"eta_{name}", "a random effect", node, Ref("effect", name))
        omega[name] = declare_name(f"omega_{name}", "a random effect's SD", node)
        declare_name(f"var_{name}", "a variance", node, make_call("^", omega[name], Number(2.0)))
    for group in group_effects(spec):
        for name, (a, b) in group.correlations.items():
            node = spec.get_node("random_effects", b)
            correlation = declare_name(name, "a correlation", node)
            product = multiply(multiply(correlation, omega[a]), omega[b])
            declare_name(f"cov_{a}_{b}", "a covariance", node, product)
        if group.block is not None and symbols.categories.get(group.block) != "a block":
            node = spec.get_node("random_effects", group.effects[0], "block")
            validate_name(group.block, node)
            symbols.declare_name(group.block, "a block", node, None)


def _evaluate_constants(fixed: dict[str, Node], symbols: SymbolTable) -> None:
    dependencies = {name: sorted(extract_names(str(node.value))) for name, node in fixed.items()}
    for name in sort_topologically(dependencies, symbols.locations):
        symbols.constants[name] = symbols.evaluate_number(fixed[name])
