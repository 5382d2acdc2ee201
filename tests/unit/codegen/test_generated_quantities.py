"""Replicates and log likelihoods by row and by subject, against scipy."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from stangen.dataset.reader import read_records
from stangen.inference.evaluation import compute_outputs, evaluate_model
from stangen.inference.posterior import CompiledPosterior
from stangen.model.distributions import FAMILIES
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec

ROW_COUNT = 2000
CUTPOINTS = np.array([-np.inf, 0, 1.5, np.inf])
# `A` is 1, except on a last row where it is NaN.
DISCRETE_CASES = {
    "bernoulli(0.3 * A)": stats.bernoulli(0.3),
    "binomial(5, 0.3 * A)": stats.binom(5, 0.3),
    "beta_binomial(5, 2 * A, 3)": stats.betabinom(5, 2, 3),
    "poisson(3 * A)": stats.poisson(3),
    "neg_binomial(3 * A, 2)": stats.nbinom(3, 2 / 3),
    "neg_binomial_2(3 * A, 2)": stats.nbinom(2, 2 / 5),
    "categorical([0.2 * A, 0.3, 0.5])": stats.rv_discrete(values=([1, 2, 3], [0.2, 0.3, 0.5])),
    "ordered_logistic(A, [0, 1.5])": stats.rv_discrete(
        values=([1, 2, 3], np.diff(special.expit(CUTPOINTS - 1)))
    ),
    "ordered_probit(A, [0, 1.5])": stats.rv_discrete(
        values=([1, 2, 3], np.diff(special.ndtr(CUTPOINTS - 1)))
    ),
}


def build_model(observation, table):
    spec = {
        "name": "rows",
        "equations": {"A": "SCALE * sqrt(X)"},
        "parameters": {"SCALE": {"lower": 0}},
        "priors": {"SCALE": "lognormal(0, 1)"},
        "observations": {"y": observation},
    }
    model = lower_spec(load_spec(spec))
    return model, read_records(model, table)


def evaluate_rows(observation, dv):
    """Return the log_lik of a row with this `dv`, and the replicates of the complete rows."""
    table = pd.DataFrame({"ID": 1, "TIME": np.arange(ROW_COUNT + 1.0), "X": 1.0, "DV": np.nan})
    table.loc[0, "DV"], table.loc[ROW_COUNT, "X"] = dv, -1
    model, records = build_model(observation, table)
    outputs = evaluate_model(model, records, {"SCALE": np.ones(1)}, {}, rows=np.arange(len(table)))
    replicates = outputs["replicate"][0]
    assert np.flatnonzero(np.isnan(replicates)).tolist() == [ROW_COUNT]
    return outputs["log_lik"][0, 0], replicates[:-1]


def assert_continuous_rows(observation, expected):
    dv = expected.ppf(0.7)
    log_lik, replicates = evaluate_rows(observation, dv)
    assert log_lik == pytest.approx(expected.logpdf(dv), rel=1e-10)
    assert stats.kstest(replicates, expected.cdf).pvalue > 1e-5


@pytest.mark.parametrize(
    "name",
    [k for k, family in FAMILIES.items() if family.build and family.arguments and k != "von_mises"],
)
def test_continuous_distribution_matches_scipy(name):
    family = FAMILIES[name]
    values = [0.3 if kind == "probability" else 2.5 + k for k, kind in enumerate(family.kinds)]
    arguments = ", ".join([f"{values[0]} * A", *map(str, values[1:])])
    assert_continuous_rows({"distribution": f"{name}({arguments})"}, family.to_scipy(*values))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"error": "additive(0.5)"}, stats.norm(3, 0.5)),
        ({"error": "proportional(0.2)"}, stats.norm(3, 0.6)),
        ({"error": "lognormal(0.5)"}, stats.lognorm(0.5, scale=3)),
        ({"error": "additive(0.5)", "df": 4}, stats.t(4, 3, 0.5)),
    ],
)
def test_error_model_matches_scipy(keys, expected):
    assert_continuous_rows({"prediction": "3 * A", **keys}, expected)


@pytest.mark.parametrize("distribution", DISCRETE_CASES)
def test_discrete_distribution_matches_scipy(distribution):
    expected = DISCRETE_CASES[distribution]
    log_lik, replicates = evaluate_rows({"distribution": distribution}, 1)
    assert log_lik == pytest.approx(expected.logpmf(1), rel=1e-10)
    for value in range(4):
        count = int((replicates == value).sum())
        assert stats.binomtest(count, ROW_COUNT, expected.pmf(value)).pvalue > 1e-5


def test_subject_log_lik_sums_unequal_numbers_of_rows():
    table = pd.DataFrame({"ID": [1, 2, 2, 2, 3, 4, 4], "TIME": range(7), "X": 1.0})
    table["DV"] = [0.5, 1, 2, 3, np.nan, 4, 5]
    model, records = build_model({"prediction": "A", "error": "additive(2)"}, table)
    posterior = CompiledPosterior.from_model(model, records)
    outputs, _ = compute_outputs(posterior, {"SCALE": np.ones(1)}, {}, output="subjects")
    expected = pd.Series(stats.norm(1, 2).logpdf(table.DV)).groupby(table.ID).sum()
    np.testing.assert_allclose(outputs["subject_log_lik"][0], expected)
