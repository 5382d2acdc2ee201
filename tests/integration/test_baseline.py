"""The generated somatrogon program against one written by hand, record by record."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cases import CASES_BY_NAME
from benchmarks.runs import build_posterior
from stangen.model.population import compute_initial_values
from stangen.runtime.cmdstan.build import compile_program
from stangen.runtime.cmdstan.executable import CmdStanExecutable
from stangen.runtime.stanli.executable import translate_executable
from tests.helpers.runtimes import parametrize_runtimes

CASE = CASES_BY_NAME["somatrogon"]
POINT_COUNT = 40


@pytest.fixture(scope="module")
def points():
    posterior, rng = build_posterior(CASE, "non_centered"), np.random.default_rng(1)
    inits = compute_initial_values(posterior.model)
    points = {
        parameter.name: inits[parameter.name] * rng.lognormal(0, 0.2, POINT_COUNT)
        for parameter in posterior.model.parameters
    }
    points["LAG"] = np.r_[1e-9, 5, rng.uniform(0, 5, POINT_COUNT - 2)]
    factor = rng.normal(0, 0.1, (POINT_COUNT, 4, 8))
    points["Omega"] = factor @ factor.swapaxes(1, 2)
    points["z"] = rng.standard_normal((POINT_COUNT, len(posterior.records.subject_ids), 4))
    return points


def compute_etas(points):
    return points["z"] @ np.linalg.cholesky(points["Omega"]).swapaxes(1, 2)


def build_covering_posterior(points, parameterization, runtime):
    """Return the posterior whose delay limits cover the lags of `points`."""
    posterior = build_posterior(replace(CASE, runtime=runtime), parameterization)
    [block] = posterior.model.blocks
    etas = compute_etas(points)
    effects = {effect.name: etas[..., index] for index, effect in enumerate(block.effects)}
    population = {name: values for name, values in points.items() if values.ndim == 1}
    return posterior.cover_delays(population, effects)


def compute_baseline_density(points, runtime):
    if runtime == "cmdstan":
        baseline = CASE.load_baseline()
    else:
        baseline = translate_executable(CASE.baseline_code).load_data(CASE.baseline_data)
    return baseline.compute_log_density(CASE.to_baseline_parameters(points)).values


@parametrize_runtimes
def test_the_log_density_is_the_baselines_up_to_a_constant(points, runtime):
    program = build_covering_posterior(points, "non_centered", runtime).sampling_program
    generated_lp = program.compute_log_density(points).values
    assert np.isfinite(generated_lp).all()
    assert np.ptp(generated_lp - compute_baseline_density(points, runtime)) < 1e-8


@pytest.mark.validation
def test_stancs_optimiser_changes_neither_density_nor_gradient(points):
    posterior = build_covering_posterior(points, "non_centered", "cmdstan")
    fast = posterior.sampling_program.compute_log_density(points)
    executable = CmdStanExecutable(compile_program(posterior.program.code, build="unoptimised"))
    unoptimized = executable.load_data(posterior.build_stan_data()).compute_log_density(points)
    np.testing.assert_allclose(fast[0], unoptimized[0], rtol=1e-12, equal_nan=False)
    np.testing.assert_allclose(fast[1], unoptimized[1], rtol=1e-9, atol=1e-8, equal_nan=False)


@parametrize_runtimes
@pytest.mark.parametrize("parameterization", ["centered", "semi_centered"])
def test_every_parameterization_has_the_baselines_posterior(points, parameterization, runtime):
    """Its density is the baseline's, less the Jacobian of eta = L z."""
    eta = compute_etas(points)
    centers = np.log([points["CL"], points["VC"], points["KA"], np.ones(POINT_COUNT)]).T
    effects = {"phi": eta + centers[:, None]} if parameterization == "centered" else {"eta": eta}
    program = build_covering_posterior(points, parameterization, runtime).sampling_program
    generated_lp = program.compute_log_density(points | effects).values
    log_jacobian = eta.shape[1] * np.linalg.slogdet(points["Omega"])[1] / 2
    assert np.ptp(generated_lp + log_jacobian - compute_baseline_density(points, runtime)) < 1e-8
