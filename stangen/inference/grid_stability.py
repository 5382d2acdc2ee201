"""Tells divergences at unstable solver steps from those that the posterior's shape causes."""

import numpy as np

from stangen.arrays import Floats
from stangen.inference.grid_refinement import FINAL_DRAW_COUNT, MAX_REFINEMENT_LEVEL, thin_values
from stangen.inference.inits import is_within_bounds
from stangen.inference.posterior import CompiledPosterior
from stangen.runtime.draws import Draws

_DISPERSION = 0.3  # of each value's distance from its median
_MAX_STABLE_ERROR = 5  # of the log density


def refine_unstable_grid(
    posterior: CompiledPosterior, population: Draws, effects: Draws
) -> CompiledPosterior:
    """Return a refined copy if the grid can explain divergences, else `posterior` itself.

    No draw lies where the steps are unstable, so the grid is tested just beyond the draws.
    """
    if not posterior.has_fixed_steps:
        return posterior
    population, effects = thin_values(population, effects, FINAL_DRAW_COUNT)
    parameters = posterior.to_stan_parameters(*_disperse_draws(posterior, population, effects))
    fine_program = posterior.load_program(grid=posterior.refinement_level + 1)
    coarse = posterior.sampling_program.compute_log_density(parameters).values
    fine = fine_program.compute_log_density(parameters).values
    is_finite = np.isfinite(fine)
    coarse, fine = coarse[is_finite], fine[is_finite]
    # Far from the posterior, a small error in a prediction makes a large one in the density.
    is_stable = np.abs(fine - coarse) <= _MAX_STABLE_ERROR + 0.1 * np.abs(fine - np.median(fine))
    return posterior if is_stable.all() else posterior.refine_grid(MAX_REFINEMENT_LEVEL)


def _disperse_draws(
    posterior: CompiledPosterior, population: Draws, effects: Draws
) -> tuple[Draws, Draws]:
    """Move the parameters and effects away from their medians, as far as their bounds allow."""

    def disperse(values: Floats) -> Floats:
        return np.asarray(values + _DISPERSION * (values - np.median(values, axis=0)))

    population = dict(population)
    for name in (parameter.name for parameter in posterior.model.parameters):
        values = population[name]
        moved = np.exp(disperse(np.log(values))) if (values > 0).all() else disperse(values)
        is_valid = is_within_bounds(posterior.model, population | {name: moved})
        population[name] = np.where(is_valid, moved, values)
    return population, {name: disperse(values) for name, values in effects.items()}
