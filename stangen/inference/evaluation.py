"""Predictions and log likelihoods at given values, computed by the model's own program."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.errors import StangenError
from stangen.inference.posterior import CompiledPosterior, compute_medians
from stangen.model.model import Model
from stangen.runtime.cores import count_available_cores
from stangen.runtime.draws import Draws, count_draws, get_thinned_indices, index_draws
from stangen.schedule.cycles import NO_STEADY_STATE_MESSAGE
from stangen.schedule.delays import find_longest_delays

log = logging.getLogger(__name__)

type OutputKind = Literal["rows", "subjects"]

MAX_REFINEMENT_LEVEL = 8
# Between successive grids. The finer result is returned; its error is at least 16 times smaller.
RELATIVE_TOLERANCE = 1e-6
LOG_LIKELIHOOD_TOLERANCE = 1e-4
_PROBE_DRAW_COUNT = 8
_STEADY_STATE_LEVEL = 3


def evaluate_model(
    model: Model,
    records: Records,
    population: Draws,
    effects: Draws,
    *,
    rows: Ints | None = None,
    output: OutputKind = "rows",
    seed: int = 0,
) -> dict[str, Floats]:
    """Return the program's outputs. A rejected draw is NaN; raises StangenError if all are."""
    medians = compute_medians(population)
    posterior = CompiledPosterior.from_model(model, records, reference_values=medians)
    if posterior.model.solver.method == "rosenbrock":
        # Without gradients, bdf reaches the tolerance far sooner than third-order steps do.
        posterior = posterior.switch_solver(method="bdf", uses_newton=True)
    rows = np.flatnonzero(records.observed) if rows is None else np.asarray(rows)
    count = count_draws({**population, **effects})
    if output == "rows" and rows.size:
        posterior, effects, rows = _subset_subjects(posterior, effects, rows)
    if posterior.program.backend.has_delay_limits:
        longest = find_longest_delays(
            posterior.program.plan, posterior.records, population, effects
        )
        posterior = replace(posterior, delay_limits=longest.scale(1.001))
    rng = np.random.default_rng(seed)
    reasons: Counter[str] = Counter()

    def evaluate_draws(posterior: CompiledPosterior, draws: Ints) -> dict[str, Floats]:
        values = index_draws(population, draws), index_draws(effects, draws)
        draw_seed = int(rng.integers(2**31))
        outputs, rejections = compute_outputs(posterior, *values, rows, output, draw_seed)
        reasons.clear()
        reasons.update(rejections)
        return outputs

    def refine_until_converged(
        posterior: CompiledPosterior, pending: Ints
    ) -> tuple[dict[str, Floats], CompiledPosterior]:
        """Return each draw's converged outputs, and the coarsest grid on which any converged."""
        outputs, unconverged = evaluate_draws(posterior, pending), np.arange(len(pending))
        first_converged = None
        while unconverged.size and posterior.program.has_grid:
            finer = posterior.refine_grid(MAX_REFINEMENT_LEVEL)
            fine_outputs = evaluate_draws(finer, pending[unconverged])
            is_converged = _is_within_tolerance(index_draws(outputs, unconverged), fine_outputs)
            if finer.has_fixed_steps:  # a coarse grid can cause non-finite outputs
                is_defined = _find_defined_draws(finer, rows, fine_outputs)
                is_converged &= is_defined | _lacks_steady_state(finer, reasons, is_defined)
            for name, values in fine_outputs.items():
                outputs[name][unconverged] = values
            if is_converged.any():
                first_converged = first_converged or posterior
            posterior, unconverged = finer, unconverged[~is_converged]
        return outputs, first_converged or posterior

    if posterior.program.has_grid and count > 4 * _PROBE_DRAW_COUNT:
        probe_indices = get_thinned_indices(count, _PROBE_DRAW_COUNT)
        _, posterior = refine_until_converged(posterior, probe_indices)
    outputs, _ = refine_until_converged(posterior, np.arange(count))
    if reasons:
        rejected_count = int((~_find_defined_draws(posterior, rows, outputs)).sum())
        reason = reasons.most_common(1)[0][0]
        if rejected_count == count:
            raise StangenError(f"The model cannot be evaluated at these values: {reason}")
        log.warning("The model rejects %d of %d draws: %s", rejected_count, count, reason)
    return outputs


def _lacks_steady_state(
    posterior: CompiledPosterior, reasons: Counter[str], is_defined: Mask
) -> bool:
    """Whether every undefined draw has no steady state, even after more Newton steps."""
    count = sum(n for reason, n in reasons.items() if NO_STEADY_STATE_MESSAGE in reason)
    return posterior.refinement_level >= _STEADY_STATE_LEVEL and count == np.sum(~is_defined)


def _subset_subjects(
    posterior: CompiledPosterior, effects: Draws, rows: Ints
) -> tuple[CompiledPosterior, Draws, Ints]:
    """Restrict the records to the subjects of `rows`, so that the cost scales with the batch."""
    records = posterior.records
    subjects = np.unique(records.subject[rows])
    if len(subjects) == len(records.subject_ids):
        return posterior, effects, rows
    subset, source_rows = records.select_subjects(subjects)
    subset_effects: dict[str, Floats] = {}
    for block in posterior.model.blocks:
        levels = pd.unique(build_effect_levels(records, block.per).index_of_row[source_rows])
        for effect in block.effects:
            subset_effects[effect.name] = effects[effect.name][..., levels]
    return replace(posterior, records=subset), subset_effects, np.searchsorted(source_rows, rows)


def compute_outputs(
    posterior: CompiledPosterior,
    population: Draws,
    effects: Draws,
    rows: Ints | None = None,
    output: OutputKind = "rows",
    seed: int = 0,
) -> tuple[dict[str, Floats], Counter[str]]:
    """Return the outputs on the current grid, without refinement, and the rejection messages."""
    # Generated quantities do not need the likelihood, which would double the time to load.
    data = {**posterior.build_stan_data(rows=rows, output=output), "prior_only": 1}
    program = posterior.load_data(data)
    parameters, cores = posterior.to_stan_parameters(population, effects), count_available_cores()
    draws, reasons = program.generate_quantities(parameters, seed=seed, cores=cores)
    outputs = posterior.program.extract_outputs(draws, posterior.records, rows)
    return {name: np.array(values) for name, values in outputs.items()}, reasons


def _find_defined_draws(posterior: CompiledPosterior, rows: Ints, outputs: Draws) -> Mask:
    """Return a mask of the draws for which every expected output is defined."""
    if "subject_log_lik" in outputs:
        return np.asarray(~np.isnan(outputs["subject_log_lik"]).any(axis=1))
    records, endpoints = posterior.records, posterior.model.endpoints
    predicted = [i for i, endpoint in enumerate(endpoints) if endpoint.prediction is not None]
    is_expected = np.isin(records.endpoint, predicted) | np.isfinite(records.dv) & records.observed
    is_finite = np.isfinite(outputs["ipred"]) | np.isfinite(outputs["log_lik"])
    return np.asarray(is_finite[:, is_expected[rows]].all(axis=1))


def _is_within_tolerance(coarse: Draws, fine: Draws) -> Mask:
    checks = []
    for name in fine.keys() - {"replicate"}:
        atol: float | Floats = LOG_LIKELIHOOD_TOLERANCE
        if name == "ipred":  # a prediction that passes through zero has no relative accuracy
            magnitude = np.abs(np.nan_to_num(fine[name], posinf=0, neginf=0))
            atol = 1e-10 * magnitude.max(axis=1, keepdims=True, initial=0)
        is_close = np.isclose(coarse[name], fine[name], RELATIVE_TOLERANCE, atol, equal_nan=True)
        checks.append(is_close.all(axis=1))
    return np.asarray(np.logical_and.reduce(checks))
