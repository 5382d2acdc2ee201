"""Initial values and prior draws, against closed-form results."""

import math

import numpy as np
import pytest
from scipy import stats

from stangen.errors import SpecError
from stangen.model.distributions import FAMILIES
from stangen.model.population import (
    build_covariance_matrix,
    compute_initial_values,
    draw_from_prior,
)
from tests.helpers.specs import build_model

BLOCK = "random_effects={CL: {block: B}, V: {block: B}, SD: {block: B}}"
X = 0.7
# Stan's densities at X, from its Functions Reference.
DENSITIES = {
    "normal": ((1, 2), math.exp(-(0.15**2) / 2) / (2 * math.sqrt(2 * math.pi))),
    "std_normal": ((), math.exp(-(X**2) / 2) / math.sqrt(2 * math.pi)),
    "student_t": ((2, 1, 3), (1 + 0.1**2 / 2) ** -1.5 / (3 * math.sqrt(8))),
    "cauchy": ((1, 3), 1 / (3 * math.pi * 1.01)),
    "double_exponential": ((1, 3), math.exp(-0.1) / 6),
    "logistic": ((1, 3), math.exp(0.1) / (3 * (1 + math.exp(0.1)) ** 2)),
    "gumbel": ((1, 3), math.exp(0.1 - math.exp(0.1)) / 3),
    "skew_normal": (
        (1, 3, 2),
        math.exp(-0.005) * math.erfc(0.2 / 2**0.5) / (3 * (2 * math.pi) ** 0.5),
    ),
    "exp_mod_normal": (
        (1, 2, 3),
        1.5 * math.exp(1.5 * (14 - 2 * X)) * math.erfc((13 - X) / 8**0.5),
    ),
    "skew_double_exponential": ((1, 3, 0.2), 2 * 0.2 * 0.8 / 3 * math.exp(-2 * 0.8 * 0.1)),
    "von_mises": ((1, 2), math.exp(2 * math.cos(0.3)) / (2 * math.pi * float(np.i0(2)))),
    "lognormal": ((1, 2), math.exp(-((math.log(X) - 1) ** 2) / 8) / (2 * X * (2 * math.pi) ** 0.5)),
    "chi_square": ((4,), X * math.exp(-X / 2) / 4),
    "inv_chi_square": ((4,), X**-3 * math.exp(-0.5 / X) / 4),
    "scaled_inv_chi_square": ((4, 3), 4 * 3**4 * X**-3 * math.exp(-18 / X)),
    "exponential": ((3,), 3 * math.exp(-3 * X)),
    "gamma": ((2, 3), 9 * X * math.exp(-3 * X)),
    "inv_gamma": ((2, 3), 9 * X**-3 * math.exp(-3 / X)),
    "weibull": ((2, 3), 2 / 3 * (X / 3) * math.exp(-((X / 3) ** 2))),
    "frechet": ((2, 3), 2 / 3 * (X / 3) ** -3 * math.exp(-((X / 3) ** -2))),
    "rayleigh": ((3,), X / 9 * math.exp(-(X**2) / 18)),
    "loglogistic": ((3, 2), 2 / 3 * (X / 3) / (1 + (X / 3) ** 2) ** 2),
    "pareto": ((0.5, 3), 3 * 0.5**3 / X**4),
    "pareto_type_2": ((0.5, 2, 3), 1.5 * 1.1**-4),
    "beta": ((2, 3), 12 * X * 0.3**2),
    "beta_proportion": ((0.4, 5), 12 * X * 0.3**2),
    "uniform": ((0.5, 3), 0.4),
}


def sample_prior(model, count=40_000):
    return draw_from_prior(model, count, np.random.default_rng(1))


@pytest.mark.parametrize(
    "name", [name for name, family in FAMILIES.items() if not family.is_discrete]
)
def test_scipy_equivalent_has_stans_density(name):
    arguments, density = DENSITIES[name]
    assert FAMILIES[name].to_scipy(*arguments).pdf(X) == pytest.approx(density, rel=1e-10)


def test_default_init_is_the_median_of_the_truncated_prior(tmp_path):
    assert compute_initial_values(build_model(tmp_path))["SD"] == pytest.approx(0.6744897502)
    far = build_model(tmp_path, "parameters.SD.lower=1000", "priors.SD=exponential(0.1)")
    assert compute_initial_values(far)["SD"] == pytest.approx(1000 + 10 * math.log(2))


def test_initial_values_respect_faster_than(tmp_path):
    settings = ["parameters.KA={lower: 0, faster_than: disposition}", "priors.KA=exponential(10)"]
    assert compute_initial_values(build_model(tmp_path, *settings))["KA"] == pytest.approx(
        0.2 + math.log(2) / 10
    )
    with pytest.raises(SpecError, match=r"start above 0\.2"):
        compute_initial_values(build_model(tmp_path, *settings, "parameters.KA.init=0.1"))


def test_faster_than_restricts_the_joint_prior(tmp_path):
    model = build_model(
        tmp_path,
        "parameters.V.faster_than=CL",
        "priors.CL=uniform(0, 12)",
        "priors.V=uniform(0, 12)",
    )
    draws = sample_prior(model)
    assert (draws["V"] > draws["CL"]).all()
    # The smaller and the larger of two uniform draws; renormalising would leave CL uniform.
    assert [draws["CL"].mean(), draws["V"].mean()] == pytest.approx([4, 8], abs=0.06)


def test_a_truncated_hierarchical_prior_preserves_hyperprior_marginal(tmp_path):
    model = build_model(
        tmp_path, "parameters.mu={}", "priors.mu=normal(0, 1)", "priors.CL=normal(mu, 1)"
    )
    draws = sample_prior(model)
    assert stats.kstest(draws["mu"], "norm").pvalue > 0.001
    probability = stats.truncnorm(-draws["mu"], np.inf, loc=draws["mu"]).cdf(draws["CL"])
    assert stats.kstest(probability, "uniform").pvalue > 0.001


def test_lkj_correlations_have_their_beta_marginals(tmp_path):
    draws = sample_prior(build_model(tmp_path, BLOCK, "priors.B=lkj(3)"))
    for name in ("cor_CL_V", "cor_CL_SD", "cor_V_SD"):
        assert stats.kstest(draws[name], stats.beta(3.5, 3.5, -1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize(("name", "factor"), [("wishart", 12), ("inv_wishart", 1 / 8)])
def test_wishart_draws_have_the_known_mean(tmp_path, name, factor):
    scale = [[2, 1, 0], [1, 3, -1], [0, -1, 1]]
    model = build_model(tmp_path, BLOCK, f"priors.B={name}(12, {scale})")
    mean = build_covariance_matrix(model.blocks[0], model, sample_prior(model)).mean(axis=0)
    np.testing.assert_allclose(mean / factor, scale, atol=0.04)
