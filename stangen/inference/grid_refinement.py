"""Checks that the sampled density is the model's: grid error, and predictions of zero."""

import logging
from dataclasses import replace

import numpy as np

from stangen.arrays import Floats, Mask
from stangen.inference.evaluation import compute_outputs
from stangen.inference.grid_adaptation import MIN_ERROR_RATIO, adapt_grid, can_adapt, list_step_ends
from stangen.inference.posterior import CompiledPosterior
from stangen.model.error_models import ERROR_MODELS
from stangen.runtime.draws import Draws, count_draws, get_thinned_indices, index_draws
from stangen.schedule.time_scales import NO_ADAPTATION, AdaptedGrid

log = logging.getLogger(__name__)

CHECKED_DRAW_COUNT = 96
FINAL_DRAW_COUNT = 400
MAX_REFINEMENT_LEVEL = 4
MAX_POSTERIOR_CHANGE = 0.03  # of any parameter's or random effect's mean or SD, in SDs
MAX_WEIGHT_SD = 0.2  # below it, the reweighted draws keep 96% of their effective size
_PILOT_MARGIN = 2
_MAX_STALLS = 2  # adaptations that gain little; then every step is halved
_MAX_STATIONARY_SPREAD = 4
_BURN_IN_ADAPTATIONS = 3
_BURN_IN_DRAW_COUNT = 24
_REFERENCE_STEP_COUNT = 3000
_NEWTON_COST = 30  # about how often bdf takes each step of a steady state's cycle
_REFERENCE_DRAW_COUNT = 8
_REFERENCE_ABSOLUTE_TOLERANCE = 1e-14
LOG_FLOOR = 1e-248  # the program takes log(prediction + 1e-250)

_NONZERO_MODELS = " or ".join(sorted(m.name for m in ERROR_MODELS if m.requires_nonzero_prediction))
ZERO_PREDICTION_HINT = (
    f"A {_NONZERO_MODELS} error cannot explain an observation where the prediction is 0. "
    "Leave such rows out (MDV = 1, or `ignore` under `data`), mark them as `censored`, add a "
    "baseline to the prediction, or use error: combined(a, b)."
)


def refine_grid_until_accurate(
    posterior: CompiledPosterior, population: Draws, effects: Draws, *, is_final: bool = False
) -> CompiledPosterior:
    """Return `posterior` itself if its grid is accurate at these draws, else a refined copy.

    A pilot's draws must pass with a margin, so that the final draws seldom force a restart. Those
    are compared with a finer grid than a pilot's, and with an independent solver.
    """
    if posterior.prior_only or not posterior.program.has_grid:
        return posterior
    population, effects = thin_values(population, effects, FINAL_DRAW_COUNT)
    original, previous_excess, stall_count = posterior, np.inf, 0
    if not is_final:
        posterior = adapt_burn_in_grid(posterior, population, effects, _MAX_STATIONARY_SPREAD)
        if posterior.adapted_grid.is_provisional:
            return posterior
    while posterior.program.has_grid:
        is_judged = is_final and posterior is original
        errors = _compute_density_errors(posterior, population, effects, 1 + is_judged)
        excess = measure_posterior_change(errors, population, effects)
        excess *= 1 if is_judged else _PILOT_MARGIN
        log.debug("Grid error: %.2g times the limit; SD %.2g.", excess, np.std(errors))
        if excess <= 1 and (
            not is_final or _matches_adaptive_solver(posterior, population, effects)
        ):
            break
        stall_count += excess > 0.7 * previous_excess
        adapted, previous_excess = None, excess
        if 1 < excess < np.inf and can_adapt(posterior) and stall_count < _MAX_STALLS:
            draws = thin_values(population, effects, CHECKED_DRAW_COUNT)
            adapted = adapt_grid(posterior, *draws, 0.5 / excess)
        stall_count = stall_count if adapted else 0
        posterior = _limit_step_count(adapted or posterior.refine_grid(MAX_REFINEMENT_LEVEL))
    if posterior is not original:
        grid = replace(posterior.adapted_grid, is_provisional=False)
        posterior = replace(posterior, adapted_grid=grid)
    return posterior


def adapt_burn_in_grid(
    posterior: CompiledPosterior, population: Draws, effects: Draws, min_spread: float = 0
) -> CompiledPosterior:
    """Replace any provisional knots of an implicit solver by those that these draws need.

    Far from the posterior, accuracy would take many steps in the wrong places. The density only
    has to be smooth enough there for the chains to move. No knots are added unless its SD exceeds
    `min_spread` times that of a normal posterior.
    """
    if posterior.adapted_grid.is_settled or not (
        posterior.has_implicit_steps and can_adapt(posterior)
    ):
        return posterior
    if posterior.adapted_grid.is_provisional:
        posterior = replace(posterior, adapted_grid=NO_ADAPTATION)
    draws = thin_values(population, effects, _BURN_IN_DRAW_COUNT)
    parameters = posterior.to_stan_parameters(*draws)
    fine_program = posterior.load_program(grid=posterior.refinement_level + 1)
    values, gradients, _ = fine_program.compute_log_density(parameters)
    # In a normal posterior, the log density's variance is half the dimension.
    spread = np.std(values) / np.sqrt(gradients.shape[1] / 2)
    if not spread > min_spread:
        return posterior
    for _ in range(_BURN_IN_ADAPTATIONS):
        error = np.std(_compute_density_errors(posterior, *draws, 1))
        log.debug("Burn-in grid error: SD %.2g, at a spread of %.2g.", error, spread)
        if not error > MAX_WEIGHT_SD * np.sqrt(max(spread, 1)):
            break
        posterior = adapt_grid(posterior, *draws, MIN_ERROR_RATIO) or posterior
    return replace(posterior, adapted_grid=replace(posterior.adapted_grid, is_provisional=True))


def _compute_density_errors(
    posterior: CompiledPosterior, population: Draws, effects: Draws, level_increase: int
) -> Floats:
    """Return each draw's log density on a finer grid, minus that on the present one."""
    parameters = posterior.to_stan_parameters(population, effects)
    coarse = posterior.sampling_program.compute_log_density(parameters).values
    fine_program = posterior.load_program(grid=posterior.refinement_level + level_increase)
    with np.errstate(invalid="ignore"):
        return fine_program.compute_log_density(parameters).values - coarse


def measure_posterior_change(errors: Floats, population: Draws, effects: Draws) -> float:
    """How far adding `errors` to the log density moves the posterior, as a multiple of the limits.

    The draws are reweighted by exp(errors), as in importance sampling. The weights' relative SD
    bounds the change of any expectation, in SDs.
    """
    if not np.isfinite(errors).all():
        return np.inf
    weights = np.exp(errors - errors.max())
    weights = weights / weights.mean() - 1
    values = np.column_stack([*population.values(), *effects.values()])
    scores = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-300)
    changes = weights @ np.hstack([scores, scores**2 / 2]) / len(weights)  # of the means and SDs
    spread = max(weights.std(), errors.std())
    return float(max(np.abs(changes).max() / MAX_POSTERIOR_CHANGE, spread / MAX_WEIGHT_SD))


def thin_values(population: Draws, effects: Draws, max_count: int) -> tuple[Draws, Draws]:
    indices = get_thinned_indices(count_draws({**population, **effects}), max_count)
    return index_draws(population, indices), index_draws(effects, indices)


def _limit_step_count(posterior: CompiledPosterior) -> CompiledPosterior:
    """Change to the next solver if the grid has grown beyond the last refinement level."""
    if not can_adapt(posterior):
        return posterior
    initial = replace(posterior, refinement_level=0, adapted_grid=NO_ADAPTATION)
    if len(list_step_ends(posterior)) <= 2**MAX_REFINEMENT_LEVEL * len(list_step_ends(initial)):
        return posterior
    return posterior.switch_solver(method="bdf" if posterior.has_implicit_steps else "rosenbrock")


def _matches_adaptive_solver(
    posterior: CompiledPosterior, population: Draws, effects: Draws
) -> bool:
    """Whether Stan's bdf solver agrees on the log likelihood of a sample of subjects and draws.

    A finer grid can repeat an error: an implicit step damps a growth that it does not resolve.
    bdf restarts at every step of the grid, so it cannot miss what the grid resolves.
    """
    plan, records = posterior.program.plan, posterior.records
    if not posterior.has_implicit_steps:
        return True
    subjects = np.unique(records.subject[records.observed])
    step_ends = list_step_ends(posterior)
    step_count = len(step_ends) * (_NEWTON_COST if plan.solves_steady_states else 1)
    count = max(1, _REFERENCE_STEP_COUNT * len(subjects) // step_count)
    subjects = subjects[get_thinned_indices(len(subjects), count)]
    rows = np.flatnonzero(records.observed & np.isin(records.subject, subjects))
    solver = replace(plan.model.solver, method="bdf", uses_newton=True)
    solver = replace(solver, abs_tol=_REFERENCE_ABSOLUTE_TOLERANCE)
    model = replace(posterior.model, solver=solver, threading=False, runtime_choice="stanli")
    reference = replace(
        CompiledPosterior.from_model(model, records, reference_values=posterior.reference_values),
        delay_limits=posterior.delay_limits,
        refinement_level=posterior.refinement_level,
        adapted_grid=AdaptedGrid(tuple(step_ends.tolist())),
    )
    draws = thin_values(population, effects, _REFERENCE_DRAW_COUNT)
    expected, actual = (compute_outputs(p, *draws, rows)[0] for p in (reference, posterior))
    errors = (expected["log_lik"] - actual["log_lik"]).sum(axis=1)
    errors = errors[np.isfinite(errors)]
    log.debug("Log likelihood errors against bdf: %s", errors)
    return not errors.size or bool(np.median(np.abs(errors - np.median(errors))) <= MAX_WEIGHT_SD)


def find_zero_predictions(posterior: CompiledPosterior, population: Draws, effects: Draws) -> Mask:
    """Return a [draws, records] mask of predictions below LOG_FLOOR that must be nonzero."""
    records = posterior.records
    errors = [endpoint.error for endpoint in posterior.model.endpoints]
    indices = [
        i for i, error in enumerate(errors) if error and error.model.requires_nonzero_prediction
    ]
    at_risk = records.observed & (records.censored >= 0) & np.isin(records.endpoint, indices)
    if posterior.prior_only or not at_risk.any():
        return np.zeros((1, len(at_risk)), dtype=bool)
    predicted = compute_outputs(posterior, population, effects)[0]["ipred"]
    is_zero = np.zeros((len(predicted), len(at_risk)), dtype=bool)
    is_zero[:, records.observed] = np.abs(predicted) < LOG_FLOOR
    return is_zero & at_risk
