"""The solver grid is refined until results are accurate."""

import numpy as np
import pandas as pd
import pytest

import stangen

TIME = np.arange(0.0, 41, 2)
W, K = 9, 0.1
# The input oscillates several times between records, which the initial grid does not resolve.
OSCILLATING_SPEC = {
    "constants": {"W": W, "K": K},
    "compartments": {"x": {"derivative": "A * cos(W * t) - K * x"}},
    "parameters": {"A": {"init": 10}},
    "observations": {"y": {"prediction": "x", "error": "additive(0.2)"}},
    "priors": {"A": "normal(0, 100)"},
}
UNIT_RESPONSE = (K * np.cos(W * TIME) + W * np.sin(W * TIME) - K * np.exp(-K * TIME)) / (
    K**2 + W**2
)
TABLE = pd.DataFrame(
    {"ID": 1, "TIME": TIME, "DV": np.random.default_rng(0).normal(10 * UNIT_RESPONSE, 0.2)}
)


def test_simulate_refines_until_it_is_exact():
    predicted = stangen.simulate(OSCILLATING_SPEC, data=TABLE, typical=True)["PRED"]
    np.testing.assert_allclose(predicted, 10 * UNIT_RESPONSE, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"warmup": 200}], ids=["after a pilot", "after the fit"])
def test_fit_refines_and_finds_the_exact_posterior(tmp_path, options):
    saved = stangen.fit(OSCILLATING_SPEC, tmp_path / "fit", data=TABLE, seed=1, **options)
    precision = UNIT_RESPONSE @ UNIT_RESPONSE / 0.2**2 + 1 / 100**2
    mean = UNIT_RESPONSE @ TABLE["DV"] / 0.2**2 / precision
    exact = pd.DataFrame([{"name": "A", "mean": mean, "sd": precision**-0.5, "ess_bulk": 1e12}])
    assert saved.run["grid"] > 0
    assert stangen.verify(saved, exact).passed


def test_a_stiff_model_gets_the_rosenbrock_solver(tmp_path):
    spec = {
        "compartments": {"x": {"derivative": "-VM * x / (0.001 + x)"}},
        "parameters": {"VM": {"lower": 0, "init": 2}},
        "observations": {"y": {"prediction": "x", "error": "additive(0.2)"}},
        "priors": {"VM": "normal(2, 1)"},
    }
    # Elimination is saturated throughout, so the decline is linear to within 0.002.
    linear_decline = 100 - 2 * TIME[1:]
    table = pd.DataFrame(
        {"ID": 1, "TIME": TIME, "AMT": 100 * (TIME == 0), "DV": [None, *linear_decline]}
    )
    saved = stangen.fit(spec, tmp_path / "fit", data=table, seed=1)
    sd = 0.2 / np.linalg.norm(TIME)
    exact = pd.DataFrame([{"name": "VM", "mean": 2, "sd": sd, "ess_bulk": 1e12}])
    assert saved.run["solver"] == "rosenbrock"
    assert stangen.verify(saved, exact).passed
