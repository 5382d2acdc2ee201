"""The limits on estimated lags and durations never truncate a posterior."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.errors import InputError
from stangen.runtime.selection import SelectedExecutable

TIMES = np.array([0.2, 0.5, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24])
SIGMA = 4.0


def predict_amounts(key, delay):
    """A depot that empties at 0.5/h into a compartment that empties at 0.1/h."""

    def integrate_response(time):
        time = np.maximum(time, 0)
        return 1.25 * (-np.expm1(-0.1 * time) / 0.1 + np.expm1(-0.5 * time) / 0.5)

    if key == "duration":
        return 100 * (integrate_response(TIMES) - integrate_response(TIMES - delay)) / delay
    elapsed = np.maximum(TIMES - delay, 0)
    return 125 * (np.exp(-0.1 * elapsed) - np.exp(-0.5 * elapsed))


def build_spec(key, delay="DELAY"):
    return {
        "name": "delayed",
        "compartments": {
            "depot": {"flows": {"central": 0.5}, key: delay},
            "central": {"flows": {"out": 0.1}},
        },
        "parameters": {"DELAY": {"lower": 0, "init": 0.05}},
        "priors": {"DELAY": "normal(0, 10)"},
        "observations": {"y": {"prediction": "central", "error": f"additive({SIGMA})"}},
    }


def build_table(key):
    """The delay is 70 times its init, so far beyond the first limit."""
    dv = predict_amounts(key, 3.5) + np.random.default_rng(1).normal(0, SIGMA, len(TIMES))
    dose = {"TIME": [0], "AMT": 100, "RATE": -2 if key == "duration" else 0}
    return pd.concat([pd.DataFrame(dose), pd.DataFrame({"TIME": TIMES, "DV": dv})]).assign(ID=1)


def compute_log_posterior(key, delay):
    dv = build_table(key).DV.to_numpy()[1:]
    log_likelihood = stats.norm.logpdf(dv, predict_amounts(key, delay), SIGMA).sum()
    return log_likelihood + stats.norm.logpdf(delay, 0, 10)


@pytest.mark.parametrize("key", ["lag", "duration"])
def test_posterior_beyond_the_initial_limit_matches_quadrature(key, tmp_path):
    grid = np.linspace(1, 8, 400)
    weights = np.exp([compute_log_posterior(key, delay) for delay in grid])
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    fit = stangen.fit(build_spec(key), tmp_path / "fit", data=build_table(key), seed=1)
    assert fit.converged
    assert fit.summary.loc["DELAY", "mean"] == pytest.approx(mean, abs=0.2 * sd)
    assert fit.summary.loc["DELAY", "sd"] == pytest.approx(sd, rel=0.15)


@pytest.mark.parametrize("key", ["lag", "duration"])
def test_exported_data_cover_every_delay(key):
    files = stangen.render(build_spec(key), data=build_table(key), with_data=True)
    program = SelectedExecutable(files["delayed.stan"]).load_data(
        json.loads(files["delayed.data.json"])
    )
    delays = np.array([0.01, 3.5, 11, 23, 500])
    expected = [compute_log_posterior(key, delay) + np.log(delay) for delay in delays]
    actual = program.compute_log_density({"DELAY": delays}).values
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), rtol=1e-9)


def test_export_that_is_too_large_asks_for_a_bound():
    dose = {"TIME": [0], "AMT": 100, "RATE": -2, "II": 12, "ADDL": 999}
    samples = {"TIME": 12 * np.arange(1000) + 1, "DV": 1}
    table = pd.concat([pd.DataFrame(dose), pd.DataFrame(samples)]).assign(ID=1)
    with pytest.raises(InputError, match=r"min\(LAG, 6\)"):
        stangen.render(build_spec("duration"), data=table, with_data=True)
    files = stangen.render(build_spec("duration", "min(DELAY, 6)"), data=table, with_data=True)
    assert json.loads(files["delayed.data.json"])["n_knots"] <= 3 * 1000
