"""The conditional parameterization, mostly on a linear model with effects by subject."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from stangen.codegen.conditional import Linearisation, find_likelihood_parameters
from stangen.dataset.reader import read_records
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.reparameterization import estimate_linearization
from stangen.inference.sampling import sample_posterior
from stangen.inference.settings import Settings
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.normal_means import COUNTS, TABLE
from tests.helpers.paths import ROOT_DIRECTORY

EXAMPLES = ROOT_DIRECTORY / "examples"
POSITIVE = ["S1", "S2", "omega_A", "omega_B"]
SPEC = {
    "name": "lines",
    "parameters": {"S1": {"lower": 0}, "A": {}, "B": {}, "S2": {"lower": 0}},
    "random_effects": ["A", "B"],
    "observations": {"y": {"prediction": "A + B * TIME", "error": "additive(sqrt(S1^2 + S2^2))"}},
    "priors": dict.fromkeys(["A", "B", *POSITIVE], "normal(0, 2)"),
}
SUBJECTS, POINTS = len(COUNTS), 15
SUBJECT = np.repeat(np.arange(SUBJECTS), COUNTS)
TIME, DV = TABLE["TIME"].to_numpy(), TABLE["DV"].to_numpy()


@pytest.fixture(scope="module")
def posterior():
    model = lower_spec(load_spec(SPEC))
    return CompiledPosterior.from_model(model, read_records(model, TABLE))


def draw_points(rng):
    population = {name: rng.lognormal(0, 0.5, POINTS) for name in ["A", "B", *POSITIVE]}
    return population, {name: rng.normal(size=(POINTS, SUBJECTS)) for name in "AB"}


def compute_exact_density(population, effects):
    """Return the log density of the effects and of the logs of the positive parameters."""
    values = {name: value[:, None] for name, value in population.items()}
    level, slope = ((values[name] + effects[name])[:, SUBJECT] for name in "AB")
    terms = [norm.logpdf(DV, level + slope * TIME, np.hypot(values["S1"], values["S2"]))]
    terms += [norm.logpdf(effects[name], 0, values[f"omega_{name}"]) for name in "AB"]
    terms += [norm.logpdf(value, 0, 2) for value in values.values()]
    terms += [np.log(values[name]) for name in POSITIVE]
    return np.hstack(terms).sum(axis=1)


def test_any_linearisation_is_only_a_change_of_variables(posterior):
    rng = np.random.default_rng(0)
    factor = rng.normal(0, 3, (SUBJECTS, 2, 2))
    arbitrary = Linearisation(
        information=factor @ factor.mT,
        score=rng.normal(0, 9, (SUBJECTS, 2)),
        cross_information=rng.normal(0, 9, (SUBJECTS, 2, 4)),
        theta_reference=rng.normal(size=4),
        box_cox_lambda=rng.normal(size=4),
        residual_variance_fraction=np.array([0.7, 0, 0, 0.2]),
    )
    posterior, (population, effects) = replace(posterior, linearisation=arbitrary), draw_points(rng)
    points = posterior.to_stan_parameters(population, effects)
    # z is affine in the effects, so unit steps give its Jacobian.
    stepped = [
        posterior.to_stan_parameters(population, effects | {e: effects[e] + 1})["z"] for e in "AB"
    ]
    jacobian = np.linalg.slogdet(np.stack(stepped, axis=-1) - points["z"][..., None])[1].sum(axis=1)
    density = posterior.sampling_program.compute_log_density(points).values
    assert np.ptp(density + jacobian - compute_exact_density(population, effects)) < 1e-7


def test_the_information_follows_the_residual_variance(posterior):
    population, effects = draw_points(np.random.default_rng(1))
    sigma = population["S1"]
    population |= {"S1": 0.6 * sigma, "S2": 0.8 * sigma}
    z_columns = len(population) + np.arange(2 * SUBJECTS).reshape(2, -1).T
    estimate = estimate_linearization(
        SimpleNamespace(gradient_count=0), posterior, population, effects, z_columns
    )
    assert_allclose(estimate.residual_variance_fraction, [0.36, 0, 0, 0.64], atol=1e-8)
    designs = np.split(np.vander(TIME, 2, increasing=True), np.cumsum(COUNTS)[:-1])
    expected = np.array([design.T @ design for design in designs]) / np.median(sigma) ** 2
    assert_allclose(estimate.information, expected, rtol=1e-6, atol=1e-6)


def test_with_no_information_the_form_is_the_non_centered_one():
    rng = np.random.default_rng(2)
    factor = np.tril(rng.uniform(0.2, 1, (POINTS, 3, 3)))
    z = rng.normal(size=(POINTS, SUBJECTS, 3))
    uninformative = Linearisation.create_uninformative(SUBJECTS, 3, 0)
    assert_allclose(
        uninformative.standardize_effects(z @ factor.mT, factor @ factor.mT, np.zeros((POINTS, 0))),
        z,
    )


def test_a_typical_value_acts_through_its_log_however_the_curvature_varies():
    """The data see only log(VMAX) + eta, yet they fix it more loosely the larger KM is."""
    model = lower_spec(load_spec(EXAMPLES / "michaelis_menten.yaml"))
    table = pd.read_csv(EXAMPLES / "data" / "michaelis_menten.csv", na_values=".")
    result = sample_posterior(model, read_records(model, table), Settings(seed=1, draws=10))
    names = [parameter.name for parameter in find_likelihood_parameters(model)]
    powers = dict(zip(names, result.posterior.linearisation.box_cox_lambda, strict=True))
    assert_allclose([powers["VMAX"], powers["V"]], 0, atol=1e-6)
