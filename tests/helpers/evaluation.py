"""A spec's row outputs and log density at chosen values."""

import numpy as np

from stangen.commands.inputs import load_model
from stangen.dataset.reader import read_records
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import build_initial_population


def evaluate_at_inits(spec, table, count=1):
    """Return ipred, log_lik and replicate, each [count, observed rows], without random effects."""
    model = load_model(spec, (), (), None, table)
    population = build_initial_population(model, count)
    return evaluate_model(model, read_records(model, table), population, {}, seed=1)


def compute_log_densities(posterior, population, effects, **options):
    """Return the log density at each draw, after checking that its gradient is finite."""
    parameters = posterior.to_stan_parameters(population, effects)
    values, gradients, _ = posterior.load_program(**options).compute_log_density(parameters)
    assert np.isfinite(gradients).all()
    return values
