"""Jittered initial values at which the log density and its gradient are finite."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from stangen.arrays import Floats, Mask
from stangen.dataset.errors import make_data_error
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.errors import StangenError
from stangen.inference.grid_refinement import (
    MAX_REFINEMENT_LEVEL,
    ZERO_PREDICTION_HINT,
    find_zero_predictions,
)
from stangen.inference.posterior import CompiledPosterior
from stangen.model.heavy_tails import convert_tails
from stangen.model.model import Model, Parameter
from stangen.model.population import (
    build_covariance_matrix,
    compute_initial_values,
    draw_from_prior,
)
from stangen.model.structure.disposition import compute_faster_than_bound
from stangen.runtime.draws import Draws, concatenate_draws, count_draws, index_draws

_PRIOR_DRAW_COUNT = 40
_JITTER_SCALES = (0.5, 0.5, 0.25, 0.1, 0.02, 0.002)  # unconstrained scale; tried in this order


def build_initial_population(model: Model, count: int = 1) -> dict[str, Floats]:
    return {name: np.full(count, value) for name, value in compute_initial_values(model).items()}


def build_zero_effects(model: Model, records: Records, count: int = 1) -> dict[str, Floats]:
    return {
        effect.name: np.zeros((count, len(build_effect_levels(records, block.per).subject)))
        for block in model.blocks
        for effect in block.effects
    }


def draw_effects(
    model: Model, records: Records, population: Draws, rng: np.random.Generator, scale: float = 1
) -> dict[str, Floats]:
    """Draw random effects for each population draw, with their SDs multiplied by `scale`."""
    effects: dict[str, Floats] = {}
    for block in model.blocks:
        level_count = len(build_effect_levels(records, block.per).subject)
        shape = (count_draws(population), level_count, len(block.effects))
        factor = np.linalg.cholesky(build_covariance_matrix(block, model, population))
        whitened = convert_tails(model, block, population, rng.standard_normal(shape))
        eta = scale * whitened @ np.swapaxes(factor, -1, -2)
        effects |= {effect.name: eta[..., i] for i, effect in enumerate(block.effects)}
    return effects


def is_within_bounds(model: Model, population: Draws) -> Mask:
    is_inside = np.ones(count_draws(population), dtype=bool)
    for parameter in model.parameters:
        value = population[parameter.name]
        is_inside &= value > (-np.inf if parameter.lower is None else parameter.lower)
        is_inside &= value < (np.inf if parameter.upper is None else parameter.upper)
        if parameter.faster_than:
            is_inside &= value > compute_faster_than_bound(model, parameter, population)
    return is_inside


def find_inits(
    posterior: CompiledPosterior, chains: int, rng: np.random.Generator
) -> tuple[CompiledPosterior, Draws]:
    """Return the posterior, refined until the log density is finite, and each chain's inits."""
    while True:
        inits, reasons = _jitter_inits(posterior, _find_center(posterior, rng), chains, rng)
        if inits is not None:
            return posterior, inits
        if not (posterior.program.has_grid and posterior.model.solver.is_automatic):
            details = "".join(f"  {reason}\n" for reason, _ in reasons.most_common(3))
            raise StangenError(
                "Initialization failed: the log density or its gradient is not finite at the "
                f"`init` values, near them, or at draws from the prior.\n{details}"
                "Give the parameters `init` values of the right magnitude, and bounds that keep "
                "the model defined. `stangen simulate --typical` shows their predictions."
            )
        posterior = posterior.refine_grid(MAX_REFINEMENT_LEVEL)


def _evaluate_candidates(
    posterior: CompiledPosterior, population: Draws, effects: Draws
) -> tuple[Floats, Counter[str]]:
    parameters = posterior.to_stan_parameters(population, effects)
    lp, gradient, reasons = posterior.sampling_program.compute_log_density(parameters)
    return np.where(np.isfinite(lp) & np.isfinite(gradient).all(axis=1), lp, -np.inf), reasons


def _find_center(posterior: CompiledPosterior, rng: np.random.Generator) -> dict[str, float]:
    """Return the `init` values or, if the model is undefined there, the best prior draw."""
    model, records = posterior.model, posterior.records
    population = build_initial_population(model)
    effects = build_zero_effects(model, records, count_draws(population))
    has_zero_prediction = find_zero_predictions(posterior, population, effects).any()
    if has_zero_prediction or not np.isfinite(
        _evaluate_candidates(posterior, population, effects)[0][0]
    ):
        population = concatenate_draws([population, draw_from_prior(model, _PRIOR_DRAW_COUNT, rng)])
        population = index_draws(population, is_within_bounds(model, population))
        effects = build_zero_effects(model, records, count_draws(population))
        if (
            has_zero_prediction
            and (rows := find_zero_predictions(posterior, population, effects).all(0)).any()
        ):
            cause = f"The prediction is 0 at the `init` values and {_PRIOR_DRAW_COUNT} prior draws"
            raise make_data_error(records, rows, f"{cause}. {ZERO_PREDICTION_HINT}")
        lp, _ = _evaluate_candidates(posterior, population, effects)
        population = index_draws(population, [np.argmax(lp)])
    return {name: float(values[0]) for name, values in population.items()}


def _jitter_inits(
    posterior: CompiledPosterior, center: Mapping[str, float], chains: int, rng: np.random.Generator
) -> tuple[Draws | None, Counter[str]]:
    model, records = posterior.model, posterior.records
    jitter = np.repeat(_JITTER_SCALES, 2 * chains)
    population = {name: np.full(len(jitter), value) for name, value in center.items()}
    for parameter in model.parameters:
        shift = jitter * rng.uniform(-1, 1, len(jitter))
        population[parameter.name] = _shift_unconstrained(parameter, center[parameter.name], shift)
    population = index_draws(population, is_within_bounds(model, population))
    effects = draw_effects(model, records, population, rng, scale=0.1)
    lp, reasons = _evaluate_candidates(posterior, population, effects)
    # An init with a far lower log density has a parameter whose natural scale is not about 1.
    max_lp = lp.max(initial=-np.inf)
    tolerance = 3 * abs(max_lp) + 10 * records.observed.sum()
    usable = np.flatnonzero(np.isfinite(lp) & (lp >= max_lp - tolerance))
    if not usable.size:
        return None, reasons
    selected = np.r_[usable, np.setdiff1d(np.flatnonzero(np.isfinite(lp)), usable)]
    selected = np.resize(selected, chains)
    population, effects = index_draws(population, selected), index_draws(effects, selected)
    return posterior.to_stan_parameters(population, effects), reasons


def _shift_unconstrained(parameter: Parameter, value: float, shift: Floats) -> Floats:
    lower, upper = parameter.lower, parameter.upper
    if lower is not None and upper is not None:
        odds = np.exp(shift) * (value - lower) / (upper - value)
        return lower + (upper - lower) * odds / (1 + odds)
    if (bound := upper if lower is None else lower) is not None:
        return bound + (value - bound) * np.exp(shift)
    return value + shift * (abs(value) or 1)
