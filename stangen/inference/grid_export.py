"""Checks the grid and delay limits of data for a standalone run, where nothing refines them."""

import logging
from dataclasses import replace

import numpy as np

from stangen.dataset.records import Records
from stangen.errors import StangenError
from stangen.inference.evaluation import compute_outputs, evaluate_model
from stangen.inference.grid_adaptation import adapt_grid, can_adapt
from stangen.inference.inits import build_initial_population, draw_effects, is_within_bounds
from stangen.inference.posterior import CompiledPosterior
from stangen.model.model import Model
from stangen.runtime.draws import Draws
from stangen.schedule.delays import DelayLimits
from stangen.schedule.time_scales import NO_ADAPTATION, AdaptedGrid

log = logging.getLogger(__name__)

INITIAL_LEVEL = 2  # the posterior may lie far from the values that are checked
RELATIVE_TOLERANCE = 1e-3
_DRAW_COUNT = 8
_JITTER = 0.3  # the SD of each parameter's logarithm
_MAX_REFINEMENTS = 5


def find_export_grid(
    model: Model, records: Records, limits: DelayLimits
) -> tuple[int, AdaptedGrid]:
    """Return a level and knots on which the predictions near the inits are the converged ones."""
    model = replace(model, runtime_choice="stanli", threading=False)
    draws = _draw_near_inits(model, records)
    try:
        expected = evaluate_model(model, records, *draws)
    except StangenError as rejection:
        log.warning("The solver's grid in the data file is not checked. %s", rejection)
        return INITIAL_LEVEL, NO_ADAPTATION
    posterior = CompiledPosterior.from_model(model, records)
    posterior = replace(posterior, refinement_level=INITIAL_LEVEL, delay_limits=limits)
    for refinement in range(_MAX_REFINEMENTS + 1):
        actual, reasons = compute_outputs(posterior, *draws)
        if (error := _measure_error(actual, expected)) <= RELATIVE_TOLERANCE:
            return posterior.refinement_level, posterior.adapted_grid
        if refinement == _MAX_REFINEMENTS or not posterior.program.has_grid:
            break
        adapted = None
        if np.isfinite(error) and can_adapt(posterior):
            adapted = adapt_grid(posterior, *draws, 0.3 * RELATIVE_TOLERANCE / error)
        posterior = adapted or replace(posterior, refinement_level=posterior.refinement_level + 1)
    raise StangenError(
        f"No data file gives accurate predictions near the `init` values: their relative error is "
        f"{error:.2g}, above {RELATIVE_TOLERANCE}. {''.join(f'{r}. ' for r in reasons)}"
        "Set `solver: {method: bdf}`, or use `stangen fit`."
    )


def _draw_near_inits(model: Model, records: Records) -> tuple[Draws, Draws]:
    """The first draw is the inits, with random effects of 0."""
    rng, scales = np.random.default_rng(0), np.sign(np.arange(_DRAW_COUNT))
    population = build_initial_population(model, _DRAW_COUNT)
    for name in (parameter.name for parameter in model.parameters):
        moved = population[name] * np.exp(rng.normal(0, _JITTER * scales))
        is_valid = is_within_bounds(model, population | {name: moved})
        population[name] = np.where(is_valid, moved, population[name])
    effects = draw_effects(model, records, population, rng)
    return population, {name: scales[:, None] * values for name, values in effects.items()}


def _measure_error(actual: Draws, expected: Draws) -> float:
    """The largest relative error of a prediction or, where there is none, of a likelihood."""
    predicted = expected["ipred"]
    # A prediction that passes through zero has no relative accuracy.
    floor = 1e-6 * np.abs(np.nan_to_num(predicted)).max(initial=1e-300)
    errors = np.where(
        np.isfinite(predicted),
        np.abs(actual["ipred"] - predicted) / (np.abs(predicted) + floor),
        np.abs(actual["log_lik"] - expected["log_lik"]) / (1 + np.abs(expected["log_lik"])),
    )
    is_defined = np.isfinite(predicted) | np.isfinite(expected["log_lik"])
    return float(np.nan_to_num(errors[is_defined], nan=np.inf, posinf=np.inf).max(initial=0))
