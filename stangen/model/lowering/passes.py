"""A validated spec to the frozen model, pass by pass."""

from typing import Literal

from stangen.errors import SpecError
from stangen.model.lowering import symbol_table
from stangen.model.lowering.aggregate import lower_aggregate_data
from stangen.model.lowering.compartments import lower_compartments
from stangen.model.lowering.computed_columns import lower_computed_columns
from stangen.model.lowering.declarations import declare_names
from stangen.model.lowering.effects import lower_effects
from stangen.model.lowering.endpoints import list_hazard_compartments, lower_endpoints
from stangen.model.lowering.individuals import define_individuals
from stangen.model.lowering.joint_prior import lower_joint_prior, validate_borrowed_names
from stangen.model.lowering.mixture import add_mixture, declare_classes, lower_mixture
from stangen.model.lowering.parameters import lower_parameters
from stangen.model.lowering.prior_correlations import correlate_priors
from stangen.model.lowering.rejections import lower_rejection
from stangen.model.lowering.symbol_table import COLUMNS, POPULATION, ROWS, SymbolTable
from stangen.model.model import DataRules, Model, Parameter, Solver
from stangen.model.tree import Expr, iter_references, make_call
from stangen.spec.categorical import (
    expand_categorical_covariates,
    list_categorical_keys,
    read_levels,
)
from stangen.spec.document import suggest_name
from stangen.spec.expression import extract_names
from stangen.spec.load import Spec
from stangen.spec.patch import COMMAND_LINE

_ALWAYS_READ_ITEMS = ("ID", "TIME", "DV", "EVID", "MDV", "AMT", "RATE", "II", "ADDL", "SS")


def lower_spec(spec: Spec) -> Model:
    covariates, keys = spec.content.covariates, list_categorical_keys(spec)
    category_levels = {str(covariates[key].column): read_levels(spec, key) for key in keys}
    spec = expand_categorical_covariates(spec)
    content = spec.content
    symbols = declare_names(spec)
    declare_classes(spec, symbols)
    define_individuals(spec, symbols)
    mixture = lower_mixture(spec, symbols)
    compartments, routes = lower_compartments(spec, symbols)
    endpoints = lower_endpoints(spec, symbols)
    initial_time = symbols.lower_optional(spec.root, "initial_time", COLUMNS)
    data = _lower_data_rules(spec, symbols)
    rejection = lower_rejection(spec, symbols)
    derived = _lower_derived(spec, symbols)
    aggregate = lower_aggregate_data(spec, symbols)
    _validate_prior_names(spec, symbols)
    validate_borrowed_names(spec, symbols)
    parameters = correlate_priors(spec, symbols, lower_parameters(spec, symbols))
    blocks, omegas = lower_effects(spec, symbols)
    _validate_acyclic_priors(symbols, parameters + omegas)
    _validate_unused_names(spec, symbols)
    model = Model(
        name=spec.name,
        description=content.description.strip(),
        data=data,
        constants=symbols.constants,
        parameters=(*parameters, *omegas),
        blocks=blocks,
        definitions=symbols.definitions,
        derived=derived,
        compartments=(*compartments, *list_hazard_compartments(endpoints)),
        routes=routes,
        initial_time=initial_time,
        endpoints=endpoints,
        parameterization=content.parameterization,
        target=content.target,
        threading=content.threading,
        solver=Solver(**content.solver.model_dump()),
        locations=symbols.locations,
        ranges=tuple(symbols.ranges.values()),
        rejection=rejection,
        positive_columns=frozenset(symbols.positive_columns),
        category_levels=category_levels,
        aggregate=aggregate,
        joint_prior=lower_joint_prior(spec, symbols, parameters + omegas, blocks),
    )
    return add_mixture(spec, model, mixture)


def _lower_data_rules(spec: Spec, symbols: SymbolTable) -> DataRules:
    data = spec.content.data
    fill: dict[str, float | Literal["forward", "backward"]] = {}
    for column, rule in data.fill.items():
        node = spec.get_node("data", "fill", column)
        if rule in ("forward", "backward"):
            fill[column] = "forward" if rule == "forward" else "backward"
        elif extract_names(rule) and rule.isidentifier() and rule not in symbols.constants:
            hint = "Write a number, `forward` or `backward`."
            raise node.make_error(f"cannot fill with `{rule}`", hint)
        else:
            fill[column] = symbols.evaluate_number(node)
    try:
        "".encode(data.encoding or "utf-8")
    except (LookupError, ValueError):
        cause = f"`{data.encoding}` is not a text encoding"
        hint = "Write one such as cp1252 or utf-16."
        raise spec.get_node("data", "encoding").make_error(cause, hint) from None
    for name in data.unused:
        if name.upper() in _ALWAYS_READ_ITEMS:
            cause = f"`{name}` is a data item, which is always read"
            hint = "Remove the column from the file."
            raise spec.get_node("data", "unused").make_error(cause, hint)
    return DataRules(
        file=None if data.file is None else str(spec.directory / data.file),
        columns=data.columns,
        ignore=symbols.lower_optional(spec.get_node("data"), "ignore", ROWS),
        refuse=symbols.lower_optional(spec.get_node("data"), "refuse", ROWS),
        carry=data.carry,
        fill=fill,
        time_unit=data.time_unit,
        renumbered=spec.renumbered,
        missing=None if data.missing is None else tuple(data.missing),
        encoding=data.encoding,
        unused=tuple(data.unused),
        reset_on=data.reset_on,
        computed=lower_computed_columns(spec, symbols),
    )


def _lower_derived(spec: Spec, symbols: SymbolTable) -> dict[str, Expr]:
    nodes = spec.root.get_section("derived")
    dependencies = {name: sorted(extract_names(str(node.value))) for name, node in nodes.items()}
    for name in symbol_table.sort_topologically(dependencies, symbols.locations):
        symbols.population[name] = symbols.lower_expression(nodes[name], POPULATION)
    return {name: symbols.population[name] for name in nodes}


def _validate_prior_names(spec: Spec, symbols: SymbolTable) -> None:
    names = symbols.list_names("a parameter", "a random effect's SD", "a correlation", "a block")
    estimated = [name for name in names if name not in symbols.constants]
    for name, node in spec.root.get_section("priors").items():
        if name in symbols.constants:
            entry = f"{name}: {{init: {symbols.constants[name]:g}}}"
            hint = f"Remove the prior, or estimate it: `{entry}` under `parameters`."
            raise node.make_key_error(f"`{name}` is fixed, so it takes no prior", hint)
        if name not in estimated:
            hint = suggest_name(name, estimated, "Add it to `parameters`, or remove this prior.")
            raise node.make_key_error(f"`{name}` is not an estimated quantity", hint)


def _validate_acyclic_priors(symbols: SymbolTable, parameters: list[Parameter]) -> None:
    priors = {p.name: make_call(p.prior.name, *p.prior.arguments) for p in parameters}
    dependencies = {name: [ref.name for ref in iter_references(priors[name])] for name in priors}
    symbol_table.sort_topologically(dependencies, symbols.locations)
    symbol_table.sort_topologically(
        {p.name: [p.faster_than or ""] for p in parameters}, symbols.locations
    )


def _validate_unused_names(spec: Spec, symbols: SymbolTable) -> None:
    """Reject an unused name where the likely cause is a misspelling."""
    undeclared = symbols.used_names - {"t", "pi"} - set(symbols.bindings)
    columns = {name.lower(): name for name in sorted(undeclared)}
    for name in symbols.list_names("a constant", "a parameter", "an equation"):
        if name in symbols.used_names:
            continue
        if column := columns.get(name.lower()):
            cause = f"`{column}` would be read as a data column, while `{name}` is never used"
            hint = f"Names are case-sensitive. Did you mean `{name}`?"
            raise SpecError(symbols.locations[column], cause, hint)
        if symbols.locations[name].file == COMMAND_LINE and name in spec.content.constants:
            used = [key for key in symbols.bindings if key in symbols.used_names]
            hint = suggest_name(name, used, "Check the name.")
            raise SpecError(symbols.locations[name], f"the model does not use `{name}`", hint)
