"""NPDE and the covariate screen, on trials that NumPy simulates."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from stangen.analysis.checks.missed_covariates import measure_associations, select_significant
from stangen.analysis.checks.npde import compute_npde, compute_npde_p_value

SUBJECT_COUNT, TIMES = 300, np.array([0.5, 1, 2, 4, 8, 12, 24])
SUBJECT = np.arange(SUBJECT_COUNT).repeat(len(TIMES))


def simulate_trials(count, seed, omega=0.5, sigma=0.15, clearance=1):
    rng = np.random.default_rng(seed)
    cl, v = np.exp(rng.normal(0, omega, (2, count, SUBJECT_COUNT, 1)))
    log_dv = np.log(10 / v) - clearance * cl / (10 * v) * TIMES
    return np.exp(rng.normal(log_dv, sigma)).reshape(count, -1)


REPLICATES = simulate_trials(500, 0)


def compute_trial_npde(data, limit=0):
    values = np.maximum(np.vstack([data, REPLICATES]), limit)
    return compute_npde(values, SUBJECT, np.random.default_rng(0))


@pytest.mark.parametrize("limit", [0, 1], ids=["uncensored", "censored"])
def test_npde_of_the_true_model_are_standard_normal_and_uncorrelated(limit):
    data = simulate_trials(1, 1)
    npde = compute_trial_npde(data, limit)
    pairs = np.triu_indices(len(TIMES), 1)
    before, after = (
        np.abs(np.corrcoef(x.reshape(SUBJECT_COUNT, -1).T)[pairs]) for x in (np.log(data), npde[0])
    )
    print(f"mean {npde[0].mean():.3f}, SD {npde[0].std():.3f}, largest |r| {after.max():.2f}")
    assert before.max() > 0.85
    assert after.max() < 3.3 / np.sqrt(SUBJECT_COUNT)  # 2% over the 21 pairs
    assert stats.kstest(npde[0], "norm").pvalue > 0.05
    assert compute_npde_p_value(npde, SUBJECT) > 0.05


@pytest.mark.parametrize("error", [{"sigma": 0.18}, {"omega": 0.35}, {"clearance": 1.3}])
def test_npde_show_a_wrong_model(error):
    npde = compute_trial_npde(simulate_trials(1, 1, **error))
    assert compute_npde_p_value(npde, SUBJECT) < 0.01


def test_covariate_screen_matches_scipy_and_finds_the_true_covariate():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"WT": rng.uniform(size=60), "AGE": rng.uniform(size=60)})
    table["RACE"] = rng.choice(list("abc"), 60)
    eta = pd.Series(rng.normal(3 * table["WT"]))
    associations = measure_associations(table, {"eta": eta})
    expected = {name: stats.spearmanr(table[name], eta).pvalue for name in ("WT", "AGE")}
    expected["RACE"] = stats.f_oneway(*(x for _, x in eta.rank().groupby(table["RACE"]))).pvalue
    assert {x.covariate: x.p_value for x in associations} == pytest.approx(expected)
    assert [x.covariate for x in select_significant(associations)] == ["WT"]
