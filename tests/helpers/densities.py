"""Evaluates the programs of one spec at the same seeded points, to compare them."""

import numpy as np

from stangen.commands.inputs import select_runtime
from stangen.dataset.reader import read_records
from stangen.inference.inits import draw_effects
from stangen.inference.posterior import CompiledPosterior
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import compute_initial_values
from stangen.spec.load import load_spec
from tests.helpers.paths import ROOT_DIRECTORY

EXAMPLES = ROOT_DIRECTORY / "examples"


def draw_test_points(model, records, count=5):
    """Return population values jittered from the inits, and effects drawn at those values."""
    rng = np.random.default_rng(1)
    population = {
        name: value * rng.uniform(0.9, 1.1, count)
        for name, value in compute_initial_values(model).items()
    }
    return population, draw_effects(model, records, population, rng)


def build_test_points(spec, *overrides, data=None, count=5, runtime="auto", threads=1):
    """Return the compiled posterior, and population values and effects jittered from the inits."""
    model = select_runtime(lower_spec(load_spec(spec, overrides=overrides)), runtime)
    records = read_records(model, data)
    posterior = CompiledPosterior.from_model(model, records, threads=threads)
    return posterior, *draw_test_points(model, records, count)


def compute_densities(spec, *overrides, data=None, runtime="auto", threads=1, **options):
    posterior, population, effects = build_test_points(
        spec, *overrides, data=data, runtime=runtime, threads=threads
    )
    parameters = posterior.to_stan_parameters(population, effects)
    result = posterior.load_program(**options).compute_log_density(parameters)[:2]
    assert np.isfinite(result[1]).all()
    return result
