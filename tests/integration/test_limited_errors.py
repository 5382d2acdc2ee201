"""Truncated errors, M4, interval censoring and Box-Cox errors, against scipy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.errors import DataError, SpecError
from tests.helpers.densities import build_test_points
from tests.helpers.evaluation import compute_log_densities, evaluate_at_inits

# FLAG is 0 where DV is measured, 1 below 0.5, 2 above 3, and 3 between 0.5 and 1.
TABLE = (
    pd.DataFrame(
        {"ID": 1, "TIME": [0.3, 1, 2, 0.4, 2.5, 1.2], "DV": [1.1, 1.5, 2.9, *[np.nan] * 3]}
    )
    .assign(FLAG=[0, 0, 0, 1, 2, 3], TOP=4.0)
    .sort_values("TIME")
)
RULES = [
    {"when": "FLAG == 1", "below": 0.5},
    {"when": "FLAG == 2", "above": 3},
    {"when": "FLAG == 3", "between": [0.5, 1]},
]
MEAN, SD = TABLE.TIME.to_numpy(), 0.8


def build_spec(**endpoint):
    endpoint = {"prediction": "A * t", "censored": RULES} | endpoint
    parameters = {
        "A": {"lower": 0, "init": 1},
        "SD": {"lower": 0, "init": SD},
        "POWER": {"init": 0.6},
    }
    priors = dict.fromkeys(parameters, "normal(0, 1)")
    return {"parameters": parameters, "observations": {"y": endpoint}, "priors": priors}


class BoxCox:
    """Without the renormalization, which the truncation to (0, inf) adds."""

    def __init__(self, power):
        self.power, self.normal = power, stats.norm(stats.boxcox(MEAN, power), SD)

    def cdf(self, value):
        with np.errstate(divide="ignore"):
            return self.normal.cdf((np.float64(value) ** self.power - 1) / self.power)

    def pdf(self, value):
        return self.normal.pdf((value**self.power - 1) / self.power) * value ** (self.power - 1)


NORMAL, LOGNORMAL = stats.norm(MEAN, SD), stats.lognorm(SD, scale=MEAN)
CASES = {
    "interval": ({"error": "additive(SD)"}, NORMAL, -np.inf, np.inf),
    "interval, t": ({"error": "additive(SD)", "df": 4}, stats.t(4, MEAN, SD), -np.inf, np.inf),
    "interval, weibull": (
        {"distribution": "weibull(SD, A * t)"},
        stats.weibull_min(SD, 0, MEAN),
        0,
        np.inf,
    ),
    "M4": ({"error": "additive(SD)", "truncated": {"lower": 0}}, NORMAL, 0, np.inf),
    "both limits": (
        {"error": "lognormal(SD)", "truncated": {"lower": 0.2, "upper": "TOP"}},
        LOGNORMAL,
        0.2,
        4,
    ),
    "box_cox": ({"error": "box_cox(SD, POWER)"}, BoxCox(0.6), 0, np.inf),
    "box_cox, negative": ({"error": "box_cox(SD, -0.5)"}, BoxCox(-0.5), 0, np.inf),
    "box_cox, 0": ({"error": "box_cox(SD, 0)", "truncated": {"upper": 4}}, LOGNORMAL, 0, 4),
}


@pytest.mark.parametrize("case", CASES)
def test_log_likelihood_and_replicates_follow_the_distribution(case):
    endpoint, distribution, lower, upper = CASES[case]
    cdf, outputs = distribution.cdf, evaluate_at_inits(build_spec(**endpoint), TABLE, count=400)
    choices = (
        distribution.pdf(TABLE.DV.to_numpy()),
        cdf(0.5) - cdf(lower),
        cdf(upper) - cdf(3),
        cdf(1) - cdf(0.5),
    )
    mass = cdf(upper) - cdf(lower)
    np.testing.assert_allclose(
        outputs["log_lik"][0], np.log(np.choose(TABLE.FLAG, choices) / mass), atol=1e-6
    )
    uniform = (cdf(outputs["replicate"]) - cdf(lower)) / mass
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.001


def test_m4_is_accurate_and_has_a_gradient_far_in_the_tail():
    spec = build_spec(error="additive(SD)", truncated={"lower": 0})
    posterior, _, _ = build_test_points(spec, data=TABLE[TABLE.FLAG == 1])
    slope = np.array([1, 30, 400.0])
    actual = compute_log_densities(posterior, {"A": slope, "SD": SD, "POWER": 0}, {})
    mean = 0.4 * slope
    expected = (
        stats.truncnorm(-mean / SD, np.inf, mean, SD).logcdf(0.5) - slope**2 / 2 + np.log(slope)
    )
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=1e-4)


def test_rounded_values_are_censored_around_dv():
    rounded = {"when": 1, "between": ["DV - 0.5", "DV + 0.5"]}
    table = TABLE.assign(DV=[0, 1, np.nan, 2, 2, 3]).drop(columns="FLAG")
    actual = evaluate_at_inits(build_spec(error="additive(SD)", censored=rounded), table)[
        "log_lik"
    ][0]
    expected = np.log(NORMAL.cdf(table.DV + 0.5) - NORMAL.cdf(table.DV - 0.5))
    np.testing.assert_allclose(actual, expected[table.DV.notna()], rtol=1e-9)


def test_simulate_flags_the_values_in_an_interval():
    design = pd.concat([TABLE.assign(ID=number) for number in range(30)])
    table = stangen.simulate(build_spec(error="additive(SD)"), data=design, seed=1)
    expected = np.select([table.DV < 0.5, table.DV > 3, table.DV < 1], [1, 2, 3], 0)
    np.testing.assert_array_equal(table.FLAG, expected)


@pytest.mark.parametrize(
    ("endpoint", "error", "message"),
    [
        ({"truncated": {"upper": 2}}, DataError, "DV is outside the range"),
        ({"truncated": {"lower": 0.5}}, DataError, "censoring limit is not inside"),
        ({"censored": {"when": "FLAG > 0", "between": [2, 1]}}, DataError, "the lower first"),
        ({"censored": {"when": "FLAG > 0", "between": [2]}}, SpecError, "takes two values"),
        ({"truncated": {"lower": 0}, "df": 4}, SpecError, "cannot be combined with `truncated`"),
        ({"truncated": {"lower": "A"}}, SpecError, "cannot depend on the estimated parameter"),
    ],
)
def test_invalid_limits_are_refused(endpoint, error, message):
    with pytest.raises(error, match=message):
        stangen.check(build_spec(error="additive(SD)", **endpoint), data=TABLE)
