"""Render a plan as a Stan program."""

import zlib
from dataclasses import dataclass, replace

from stangen.codegen.aggregate import emit_arm_likelihood
from stangen.codegen.backends.base import Backend
from stangen.codegen.conditional import Linearisation, declare_linearisation
from stangen.codegen.data_variables import CodegenContext, ShardVariable, StanDataVariable
from stangen.codegen.functions import infer_arguments, infer_signature
from stangen.codegen.likelihood import EndpointEmitter
from stangen.codegen.mixture import MixtureEmitter
from stangen.codegen.population import PopulationEmitter
from stangen.codegen.run_variables import (
    CHECKSUM,
    RunVariable,
    declare_constants,
    declare_settings,
    declare_subject_sums,
)
from stangen.codegen.shards import ShardEmitter
from stangen.codegen.stan_ir.formatting import format_stan_code
from stangen.codegen.stan_ir.symbols import find_free_symbols, make_symbol
from stangen.codegen.templates import link_library, render_template
from stangen.model.description import (
    describe_class_sum,
    describe_compartments,
    describe_endpoint,
    describe_equations,
)
from stangen.model.mixture import remove_shifts
from stangen.schedule.plan import Plan
from stangen.schedule.stan_types import Matrix


@dataclass(frozen=True)
class RenderedProgram:
    """Stan code, and the variables that its data block declares."""

    code: str
    program_id: int
    context: CodegenContext
    population: PopulationEmitter
    run_variables: list[RunVariable]
    data_variables: list[ShardVariable]
    linearisation_variables: list[StanDataVariable[Linearisation]]


def render_program(backend: Backend) -> RenderedProgram:
    plan, context = backend.plan, CodegenContext(backend.plan)
    model, symbols = plan.model, context.symbols
    population = PopulationEmitter(context)
    endpoints = [EndpointEmitter(context, endpoint) for endpoint in model.endpoints]
    predictor = backend.create_predictor(context, endpoints)
    scope: dict[str, object] = {"model": model, "plan": plan, "symbols": symbols}
    scope.update(population=population, endpoints=endpoints, predict=predictor)

    mixture = None
    if model.mixture and model.mixture.shifts is not None:
        mixture = MixtureEmitter(population, model.mixture)
    scope.update(mixture=mixture, arms=emit_arm_likelihood(context, endpoints))

    candidates = context.list_data_variables()
    types = population.get_symbol_types()
    types |= {make_symbol("L_eta"): Matrix(1, 1)} if mixture else {}
    solver_variables = {**predictor.transformed_data, **predictor.parameters}
    types |= {make_symbol(name): type_ for name, type_ in solver_variables.items()}
    types |= {variable.symbol: variable.type for variable in candidates}
    functions = predictor.render_functions(scope, types)
    body = render_template(predictor.template, scope)
    predict_signature = infer_signature(body, types, context.data_variables)
    settings, constants = declare_settings(population), declare_constants(population)
    subject_sums = declare_subject_sums(mixture.count if mixture else None)
    prior_variables = population.joint_prior.declare_data() if population.joint_prior else []
    scope.update(subject_sums=subject_sums, prior_variables=prior_variables)
    conditional = [group for group in population.groups if group.parameterization == "conditional"]
    linearisation = declare_linearisation(model, len(conditional[0].names)) if conditional else []
    scope.update(arguments=predict_signature.arguments, predict_sizes=predict_signature.sizes)
    scope.update(equations=_list_equations(plan), solvers=backend.describe_solvers())
    scope.update(class_sum=list(describe_class_sum(model)))
    scope.update(run_settings=settings, constants=constants, linearisation_variables=linearisation)

    # The serial skeleton references the arguments of predict and the likelihood's data variables.
    scope.update(body="", functions="", library="", shards=None, data_variables=[])
    referenced = find_free_symbols(render_template("program.j2", scope))
    for variable in candidates:
        if variable.symbol in referenced:
            referenced |= {variable.count_symbol, *variable.bound_symbols}
    variables = [variable for variable in candidates if variable.symbol in referenced]
    scope.update(body=body, functions=functions, data_variables=variables)
    if model.threading:
        likelihood = render_template("shard_likelihood.j2", scope)
        scope.update(shards=ShardEmitter(context), shard_likelihood=likelihood)
        scope.update(shard_arguments=infer_arguments(likelihood, types))

    # The library's local variables cannot collide with the program's, so it is linked last.
    unlinked = render_template("program.j2", scope)
    library = link_library(unlinked)
    symbols.assign_identifiers(unlinked, library)
    code = render_template("program.j2", scope | {"library": "\n".join(library.values())})
    # The checksum covers what gives the data their meaning, so a change of prior leaves it alone.
    signature = [functions, body, *plan.describe_features()]
    signature += [f"{variable.symbol} {variable.comment}" for variable in variables]
    program_id = zlib.crc32(symbols.resolve_symbols("\n".join(signature)).encode()) >> 1
    code = format_stan_code(symbols.resolve_symbols(code.replace(CHECKSUM, str(program_id))))
    run_variables = settings + constants + prior_variables + subject_sums
    return RenderedProgram(
        code, program_id, context, population, run_variables, variables, linearisation
    )


def _list_equations(plan: Plan) -> list[str]:
    model = remove_shifts(replace(plan.model, routes=plan.features.routes))
    lines = [*describe_compartments(model, model.routes), *describe_equations(model)]
    return lines + ["; ".join(describe_endpoint(endpoint)) for endpoint in model.endpoints]
