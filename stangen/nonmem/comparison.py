"""Compares an imported model with NONMEM's own counts and predictions."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import special

from stangen.arrays import Floats
from stangen.dataset.records import Records
from stangen.errors import StangenError
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import build_initial_population, build_zero_effects
from stangen.model.mixture import compute_class_probabilities
from stangen.model.model import Model
from stangen.nonmem.code import Interpreter
from stangen.nonmem.run_files import PredictionTable, read_listing_counts, read_prediction_table

# Estimates are printed to six digits, and a prediction can amplify their rounding a hundredfold.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-6  # as a fraction of the endpoint's median |PRED|
_MAX_SOLVER_TOLERANCE = 1e-2


@dataclass(frozen=True)
class RunReference:
    """What NONMEM computed, or would compute, from the control stream."""

    data_counts: dict[str, int]  # of subjects and observations, by NM-TRAN's rules
    listing: tuple[Path, dict[str, int]] | None  # the counts that the run reported
    table: PredictionTable | None
    estimates: dict[str, float]  # at which NONMEM computed PRED, by the spec's names
    solver_tolerance: float  # relative; 0 for a closed form


@dataclass(frozen=True)
class Comparison:
    differences: list[str]
    notes: list[str]


def build_run_reference(
    code: Interpreter, estimates: dict[str, float], *, has_final_estimates: bool
) -> RunReference:
    control, options = code.control, code.control.estimation_options
    counts = {} if code.data.cells is None else code.data.count_records()
    simulation = control.get_text("SIMULATION")
    source = "\n".join(map(control.get_text, code.protocols))
    # These change the data or the parameters in ways that the run's files do not record.
    is_resampled = "DESIGN" in control.texts or re.search("BOOT|REWIND|PRIOR", simulation)
    is_altered = is_resampled or (simulation and "ICALL" in source)
    listing = None if is_altered else read_listing_counts(control)
    if listing and code.is_single_subject:  # NONMEM counts each observation as a subject
        listing[1].pop("subjects", None)
    is_estimated = bool(options) and options.get("MAXEVALS") != "0"
    has_known_values = has_final_estimates or not (is_estimated or "CHAIN" in control.texts)
    # Other control streams may name the same table, so there must be a sign that this one ran.
    has_table = has_known_values and (has_final_estimates or listing) and not is_altered
    digits = re.search(r"\bTOL\s*=?\s*(\d+)", control.get_text("SUBROUTINES"))
    tolerance = 10.0 ** (1 - int(digits[1])) if digits and "DES" in control.texts else 0.0
    table = read_prediction_table(control) if has_table else None
    return RunReference(counts, listing, table, estimates, min(tolerance, _MAX_SOLVER_TOLERANCE))


def compare_with_run(model: Model, records: Records, reference: RunReference) -> Comparison:
    actual = {"subjects": len(records.subject_ids), "observations": int(records.observed.sum())}
    sources = {"NM-TRAN's rules give": reference.data_counts}
    summary = ", ".join(f"{count:,} {name}" for name, count in actual.items())
    notes = [f"The spec has {summary}. No NONMEM listing was compared."]
    if reference.listing:
        sources[f"{reference.listing[0]} has"] = reference.listing[1]
        notes = [f"The counts match NONMEM's {reference.listing[0]}: {summary}."]
    differences = [
        f"The spec has {actual[name]:,} {name}, and {source} {count:,}."
        for source, counts in sources.items()
        for name, count in counts.items()
        if count != actual[name]
    ]
    if (table := reference.table) is None or differences:
        return Comparison(differences, [*notes, "PRED was not compared with a NONMEM table."])
    row_count = len(records.time)
    if not len(table.values) or len(table.values) % row_count:  # subproblems repeat the records
        cause = f"The spec has {row_count:,} records, and {table.path} has {len(table.values):,}."
        return Comparison([cause], notes)
    rows = np.flatnonzero(records.observed)
    expected, resolution = table.values[-row_count:][rows], table.resolution[-row_count:][rows]
    try:
        candidates = _compute_predictions(model, records, reference.estimates)
    except StangenError as error:
        return Comparison([f"PRED cannot be compared with {table.path}. {error}"], notes)
    nearest = np.nan_to_num(np.abs(candidates - expected), nan=np.inf).argmin(axis=0)
    predictions = candidates[nearest, np.arange(len(rows))]
    scale, endpoints = np.abs(expected), records.endpoint[rows]
    median = np.array([np.median(scale[endpoints == index]) for index in np.unique(endpoints)])
    median = median[np.unique(endpoints, return_inverse=True)[1]]
    tolerance = resolution + _RELATIVE_TOLERANCE * scale + _ABSOLUTE_TOLERANCE * median
    errors = np.abs(predictions - expected)
    is_different = ~(errors <= tolerance + reference.solver_tolerance * (scale + median))
    if is_different.any():
        index = int(np.argmax(is_different))
        row, subject = rows[index], records.subject_ids[records.subject[rows[index]]]
        differences.append(
            f"PRED differs from {table.path} on {is_different.sum():,} of {len(rows):,} "
            f"observations. The first is subject {subject} at TIME {records.time[row]:g}: "
            f"{predictions[index]:.6g}, where NONMEM has {expected[index]:.6g}."
        )
    largest = np.max(errors / np.maximum(scale, np.maximum(median, 1e-300)))
    note = f"PRED matches NONMEM's {table.path} on {len(rows):,} observations"
    return Comparison(differences, [*notes, f"{note}, to {largest:.0e}."])


def _compute_predictions(model: Model, records: Records, estimates: dict[str, float]) -> Floats:
    """Return the values that PRED may hold, by observation: NONMEM prints Y, whatever it means."""
    population = dict(build_initial_population(model))
    population |= {name: np.full_like(population[name], x) for name, x in estimates.items()}
    effects = build_zero_effects(model, records)
    if model.mixture:  # NONMEM predicts in each subject's most probable class, so try them all
        probabilities = np.ravel(compute_class_probabilities(model, population))
        midpoints = special.ndtri(np.cumsum(probabilities) - probabilities / 2)
        population = {name: np.repeat(x, len(midpoints)) for name, x in population.items()}
        effects = build_zero_effects(model, records, len(midpoints))
        effects[model.mixture.name] += midpoints[:, None]
    outputs = evaluate_model(replace(model, runtime_choice="stanli"), records, population, effects)
    has_prediction = np.array([endpoint.prediction is not None for endpoint in model.endpoints])
    is_prediction = (has_prediction[records.endpoint] & (records.censored == 0))[records.observed]
    predictions, log_likelihood = outputs["ipred"], outputs["log_lik"]
    with np.errstate(over="ignore"):
        others = (predictions, np.exp(log_likelihood), -2 * log_likelihood)
    return np.concatenate([np.where(is_prediction, predictions, values) for values in others])
