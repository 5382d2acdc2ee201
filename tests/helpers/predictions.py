"""stangen's predictions and gradients, for comparing with the oracle."""

import numpy as np

import stangen
from stangen.dataset.reader import read_records
from stangen.inference.evaluation import compute_outputs, evaluate_model
from stangen.inference.inits import build_initial_population
from stangen.inference.posterior import CompiledPosterior
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import compute_initial_values
from stangen.spec.load import load_spec

RK45 = {"solver": {"method": "rk45"}}


def predict_typical_values(spec, table, runtime="auto"):
    return stangen.simulate(spec, data=table, typical=True, runtime=runtime)["PRED"].to_numpy()


def predict_row_batches(spec, table, batches):
    """The predictions at the inits, from one run of the program for each batch of rows."""
    model = lower_spec(load_spec(spec))
    records, inits = read_records(model, table, need_dv=False), build_initial_population(model)
    return [evaluate_model(model, records, inits, {}, rows=rows)["ipred"][0] for rows in batches]


def predict_on_initial_grid(spec, table):
    """The observed rows' predictions at the inits, on the first grid."""
    model = lower_spec(load_spec(spec))
    posterior = CompiledPosterior.from_model(model, read_records(model, table))
    return compute_outputs(posterior, build_initial_population(model), {})[0]["ipred"][0]


def compute_density_near_inits(spec, table, shifts, **options):
    """Log densities and gradients with each parameter's logarithm moved by a row of `shifts`."""
    model = lower_spec(load_spec(spec))
    records = read_records(model, table)
    posterior = CompiledPosterior.from_model(model, records)
    inits = compute_initial_values(model)
    population = {
        parameter.name: inits[parameter.name] * np.exp(shift)
        for parameter, shift in zip(model.parameters, np.transpose(shifts), strict=True)
    }
    parameters = posterior.to_stan_parameters(population, {})
    return posterior.load_program(**options).compute_log_density(parameters)[:2]


def assert_gradient_matches_differences(spec, table, step=1e-5, tolerance=1e-5):
    """Every parameter must be bounded below by 0 alone, so that it moves on the log scale."""
    steps = step * np.eye(len(spec["priors"]))
    density, gradient = compute_density_near_inits(
        spec, table, np.vstack([0 * steps[0], steps, -steps])
    )
    above, below = np.split(density[1:], 2)
    assert np.isfinite(density).all()
    rounding = 1e-14 * max(1, abs(density[0])) / step
    differences = (above - below) / (2 * step)
    np.testing.assert_allclose(gradient[0], differences, rtol=tolerance, atol=tolerance + rounding)
