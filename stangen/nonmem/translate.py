"""The importer's pipeline: runs the passes from a control stream to the text of a spec."""

import re
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import pandas as pd

from stangen.errors import InputError, SpecError
from stangen.model.computed_columns import FIRST_RECORD, list_source_columns
from stangen.model.tree import ZERO, Call, Expr, Number, Ref, make_call, rewrite_tree
from stangen.nonmem.code import CLASS_NUMBER, Interpreter, is_element_of
from stangen.nonmem.comparison import RunReference, build_run_reference
from stangen.nonmem.compartments import Entries, read_routine, translate_compartments
from stangen.nonmem.control import ControlStream, RefusalsError
from stangen.nonmem.covariance import factor_constrained_blocks
from stangen.nonmem.coverage import merge_occasions, resolve_placeholders
from stangen.nonmem.data_edits import (
    add_evid_column,
    apply_data_edits,
    validate_switched_compartments,
)
from stangen.nonmem.dataset import Dataset
from stangen.nonmem.dose_items import validate_dose_items
from stangen.nonmem.estimates import Estimates
from stangen.nonmem.individual import IndividualMatcher
from stangen.nonmem.levels import assign_groups
from stangen.nonmem.mixture import read_class_probabilities, replace_class_number
from stangen.nonmem.model_times import translate_model_times
from stangen.nonmem.naming import NameAllocator, iter_expressions
from stangen.nonmem.observations import get_bounds, get_likelihood_flag, translate_observations
from stangen.nonmem.population import PopulationBuilder
from stangen.nonmem.prior_record import read_prior
from stangen.nonmem.priors import STRENGTHS
from stangen.nonmem.rejection import translate_exits
from stangen.nonmem.run_files import read_final_estimates
from stangen.spec.yaml_text import write_yaml

_COMMENTS = {
    "parameters": "omega_X and the residual errors are standard deviations, not variances.",
    "priors": "Weak priors around NONMEM's values. Replace them with what you knew before.",
    "variants": (
        "The moderate and informative priors are centred on estimates from this run's data.\n"
        "# Fitting those same data with them counts the data twice, and narrows the intervals."
    ),
}
_PRIOR_COMMENTS = {
    "parameters": "omega_X is a standard deviation, as is a residual error not named _VARIANCE.",
    "priors": "From $PRIOR. A parameter that it omits has a weak prior around NONMEM's value.",
}


@dataclass(frozen=True)
class Translation:
    content: dict[str, Any]  # the spec, without its data file
    comments: dict[str, str]  # by key of `content`
    data_path: Path
    data_copy: pd.DataFrame | None  # as NONMEM reads the data, if stangen would read them otherwise
    is_design: bool  # every DV is null
    reference: RunReference
    notes: list[str]  # for the user

    def format_spec(self, data_file: str) -> str:
        content = self.content | {"data": {"file": data_file} | self.content["data"]}
        return "\n".join(
            (f"# {self.comments[key]}\n" if key in self.comments else "") + write_yaml({key: value})
            for key, value in content.items()
            if value
        )


@dataclass(frozen=True)
class _Structure:
    """The model's expressions, before its THETAs, ETAs and definitions have names."""

    compartments: Entries
    observations: Entries
    rejection: Expr
    classes: dict[str, Expr]  # the probability of each
    occasions: dict[range, str | None]  # the column that selects a SAME block's copy, by its ETAs


def translate_control_stream(path: Path, problem: int | None = None) -> Translation:
    """`problem` is the number of a $PROBLEM, by default the first."""
    control = ControlStream(path, 1 if problem is None else problem)
    try:
        translation = _build_translation(control)
    except SpecError as error:
        control.refusals += error.errors if isinstance(error, RefusalsError) else [error]
        raise RefusalsError(control.refusals) from None
    except InputError:
        control.raise_refusals()
        raise
    except RecursionError:
        cause = "code with this many dependent statements cannot be translated"
        control.add_error("PRED" if "PRED" in control.texts else "PK", "", cause, "Shorten it.")
    control.raise_refusals()
    if problem is None and control.problem_count > 1:
        note = f"{path} has {control.problem_count} problems, and the spec is of the first."
        translation.notes.append(f"{note} --problem selects another.")
    return translation


def _is_single_subject(control: ControlStream) -> bool:
    """NM-TRAN infers single-subject data where $OMEGA is the only level of variability."""
    code = "\n".join(map(control.get_text, ("PK", "ERROR", "PRED")))
    kinds = set(re.findall(r"\b(ETA|ERR|EPS)\s*\(", code))
    is_likelihood = "F_FLAG" in code or re.search(r"LIK|-2L", " ".join(control.estimation_options))
    return kinds in ({"ETA"}, {"ERR"}) and "SIGMA" not in control.texts and not is_likelihood


def _build_translation(control: ControlStream) -> Translation:
    for name in ("INPUT", "DATA", "PRED" if "PRED" in control.texts else "ERROR"):
        control.require_record(name)
    data, estimates = Dataset(control), Estimates(control)
    is_single_subject = _is_single_subject(control) and bool(estimates.omegas)
    apply_data_edits(data, is_single_subject=is_single_subject)
    has_prior, notes = read_prior(control, estimates), []
    if has_prior:
        notes.append("The priors are those of $PRIOR. A parameter that it omits has a weak prior.")
    elif "PRIOR" in control.texts:
        notes.append("The last estimation step does not use $PRIOR, so the spec does not either.")
    if ext_path := read_final_estimates(control, estimates):
        notes.append(f"The inits are the estimates in {ext_path}.")
    if is_single_subject:
        estimates.omegas, estimates.sigmas = [], estimates.omegas
    factor_constrained_blocks(control, estimates)
    if "LEVEL" in control.texts:
        assign_groups(data, estimates)
        notes.append("The effects of $LEVEL are not constrained to sum to 0, as with LEVCENTER=0.")
    routine = None if control.get_records("PRED") else read_routine(control)
    states = routine.states if routine else []
    validate_switched_compartments(data, len(states))
    code = Interpreter(control, data, estimates, states, is_single_subject=is_single_subject)
    classes = read_class_probabilities(code)
    compartments = translate_compartments(code, routine) if routine else {}
    structure = _translate_structure(code, compartments, classes)
    control.raise_refusals()
    content, population, copy = _build_content(code, structure)
    if ext_path and not has_prior:
        patches = {name: {"priors": population.get_priors(name)} for name in STRENGTHS[1:]}
        content["variants"] = {"prior_set": {"weak": {}} | patches}
    reference = build_run_reference(code, population.estimates, has_final_estimates=bool(ext_path))
    comments = _COMMENTS | (_PRIOR_COMMENTS if has_prior else {})
    is_design = data.compute_null_dv_fraction() == 1
    return Translation(content, comments, data.path, copy, is_design, reference, notes)


def _translate_structure(
    code: Interpreter, compartments: Entries, classes: dict[str, Expr]
) -> _Structure:
    control, prediction = code.control, code.variables.get("F")
    pk_names = set(list(code.definitions)[:-1])  # F, the last, belongs to $ERROR
    code.run_record("ERROR" if compartments else "PRED")
    if "Y" not in code.variables:
        raise control.make_error(code.record, "", f"${code.record} does not define Y", "Define it.")
    rejection = translate_exits(code)
    dynamics = [*iter_expressions(compartments), rejection]
    terms = [code.variables["Y"], get_likelihood_flag(code), *get_bounds(code).values()]
    observation = reduce(partial(make_call, "+"), terms)
    translate_model_times(code, compartments, [observation, rejection])
    resolve_placeholders(code, dynamics, observation)
    validate_dose_items(code, compartments)
    for ref in code.find_elements("EPS", *dynamics):
        cause = "a residual error that changes the kinetics cannot be translated"
        control.add_error("PK", ref.name.replace("EPS", "ETA"), cause, "Add a $SIGMA record.")
    if code.unobserved_compartments and prediction in code.collect_refs(observation):
        is_unobserved = reduce(partial(make_call, "or"), code.unobserved_compartments)
        code.refuse_rows(is_unobserved, observed=True)
    occasions = {
        block.copies[0]: merge_occasions(code, block, [*dynamics, observation])
        for block in list(code.estimates.omegas)
        if len(block.copies) > 1
    }
    replace_class_number(code, list(classes))
    if FIRST_RECORD in code.collect_refs(*dynamics, observation):
        code.replace_refs({FIRST_RECORD: code.data.computed.first_record_column})
    error_names = set(code.definitions) - pk_names
    if not compartments:  # $PRED holds the covariate model too, whose cases are not endpoints
        error_names = {name for name in error_names if _defines_error_or_flag(code, name)}
    observations = translate_observations(code, error_names)
    if 0 < code.data.compute_null_dv_fraction() < 1 and not any(
        "censored" in e for e in observations.values()
    ):
        cause = "a null DV on an observation record, which NONMEM reads as 0, cannot be translated"
        hint = "Give those records MDV 1 to leave them out, or write 0 in DV."
        control.add_error("INPUT", "DV", cause, hint)
    _constrain_sd_thetas(code, dynamics, observations)
    return _Structure(compartments, observations, rejection, classes, occasions)


def _build_content(
    code: Interpreter, structure: _Structure
) -> tuple[dict[str, Any], PopulationBuilder, pd.DataFrame | None]:
    """Name the quantities. Return the spec, its population model and any copy of the data."""
    control, data, compartments = code.control, code.data, structure.compartments
    exprs = list(iter_expressions([compartments, structure.observations, structure.rejection]))
    exprs += structure.classes.values()
    rates = [
        {key: value for key, value in entry.items() if key not in ("derivative", "initial")}
        for entry in compartments.values()
    ]
    individuals = IndividualMatcher(code, exprs, list(iter_expressions(rates))).individuals
    exprs += [factor for individual in individuals.values() for factor in individual.factors]
    used = code.collect_refs(*exprs)

    names = NameAllocator(code, [*data.names, *data.computed.exprs, *code.states])
    mixture = {}
    if structure.classes:
        names.by_ref[CLASS_NUMBER] = names.allocate_name("POP")
        mixture = {"name": names.by_ref[CLASS_NUMBER], "classes": structure.classes}
    for ref, individual in individuals.items():
        if individual.name and "(" not in individual.name:
            names.by_ref[ref] = names.allocate_name(individual.name)
    named = names.name_equations(exprs)
    equations = {names.by_ref[ref]: code.definitions[ref.name] for ref in named}
    constants = {name: expr for name, expr in equations.items() if isinstance(expr, Number)}
    population = PopulationBuilder(code, names, individuals)
    population.add_thetas(used)
    population.add_sigmas(used)
    for block in code.estimates.omegas:
        population.add_effects(block, structure.occasions.get(block.copies[0]), used)
    data_entry, copy = _build_data_entry(code, structure, exprs)
    title = " ".join(" ".join(control.texts.get("PROBLEM", [""])[0].split("\n")[:1]).split())
    content = {
        "name": re.sub(r"\W+", "_", control.path.stem),
        "description": f"{title} (imported from {control.path.name})".strip(),
        "data": data_entry,
        "compartments": compartments,
        "parameters": population.parameters,
        "constants": constants,
        "covariates": population.build_covariates(),
        "random_effects": population.random_effects,
        "mixture": mixture,
        "equations": {name: expr for name, expr in equations.items() if name not in constants},
        "derived": population.derived,
        "reject": None if structure.rejection == ZERO else structure.rejection,
        "observations": structure.observations,
        "priors": population.get_priors("weak"),
        "prior_correlations": population.build_prior_correlations(),
    }
    return names.format_expressions(content), population, copy


def _build_data_entry(
    code: Interpreter, structure: _Structure, exprs: list[Expr]
) -> tuple[dict[str, Any], pd.DataFrame | None]:
    data = code.data
    inputs, refused = code.find_columns(*exprs), code.build_refuse_condition()
    refused = rewrite_tree(
        refused, lambda x: data.computed.first_record_column if x == FIRST_RECORD else None
    )
    columns = inputs + code.find_columns(refused) + [*filter(None, structure.occasions.values())]
    columns += [block.group for block in code.estimates.omegas if block.group]
    computed = data.computed.select_columns(columns)
    if "EVID" in inputs + list_source_columns(computed):
        add_evid_column(data)
    columns += list_source_columns(computed) + code.find_columns(data.ignore or ZERO)
    entry, copy = data.build_spec_entry(columns)
    selectors = set(code.find_columns(*iter_expressions(structure.observations)))
    headers = data.header if copy is None and data.header else data.names
    if unused := data.find_unused(headers, set(inputs), selectors):
        entry["unused"] = unused
    if data.has_missing_codes([*columns, "DV"]):
        entry["missing"] = []
    rules = {"ignore": data.ignore, "computed": computed, "refuse": refused}
    return entry | {key: rule for key, rule in rules.items() if rule and rule != ZERO}, copy


def _defines_error_or_flag(code: Interpreter, name: str) -> bool:
    return name.startswith("F_FLAG#") or bool(code.find_elements("EPS", code.definitions[name]))


def _constrain_sd_thetas(code: Interpreter, dynamics: list[Expr], observations: Entries) -> None:
    """Bound at 0 each THETA that is used only as an SD, or its posterior would be bimodal."""

    def match_abs_theta(part: Expr) -> Ref | None:
        if isinstance(part, Call) and part.function == "abs":
            inner = code.resolve_ref(part.arguments[0])
            return inner if isinstance(inner, Ref) and is_element_of(inner, "THETA") else None
        return None

    exprs = [*dynamics, *iter_expressions(observations)]
    signed = code.collect_refs(
        *(rewrite_tree(expr, lambda part: match_abs_theta(part) and Number(0)) for expr in exprs)
    )

    def constrain_theta(part: Expr) -> Expr | None:
        if not isinstance(part, Call) or (ref := match_abs_theta(part)) is None or ref in signed:
            return None
        if (estimate := code.get_theta(ref)).prior:  # folding it would change its prior
            return None
        estimate.upper = max(estimate.upper, -estimate.lower)
        estimate.value, estimate.lower = abs(estimate.value), 0.0
        return part.arguments[0]

    for entry in observations.values():
        if "error" in entry:
            entry["error"] = rewrite_tree(entry["error"], constrain_theta)
