"""`transit` follows Savic et al. (2007): count + 1 transfers at rate (count + 1) / mean_time."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

import stangen
from stangen.model.evaluate import evaluate_expression
from stangen.model.lowering.passes import lower_spec
from stangen.model.tree import Ref
from stangen.spec.load import load_spec
from tests.helpers.predictions import assert_gradient_matches_differences, predict_typical_values


@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_delay_has_the_gamma_distributions_mean_and_variance(count):
    model = lower_spec(
        load_spec(
            {
                "compartments": {"central": {"transit": {"count": count, "mean_time": 6}}},
                "observations": {"y": {"prediction": "central", "error": "additive(1)"}},
            }
        )
    )
    chain = [compartment for compartment in model.compartments if compartment.number is None]
    amounts = dict(zip([Ref("state", c.name) for c in chain], np.eye(len(chain)), strict=True))
    rates = np.array(
        [evaluate_expression(model, compartment.derivative, amounts) for compartment in chain]
    )
    dose = np.array([compartment.name == model.routes[0].entry_state for compartment in chain])
    # The moments of a phase-type distribution.
    residence = np.linalg.inv(-rates)
    mean = (residence @ dose).sum()
    variance = 2 * (residence @ residence @ dose).sum() - mean**2
    assert (mean, variance) == pytest.approx((6, 6**2 / (count + 1)))


@pytest.mark.parametrize("count", [1, 8])
def test_transit_chain_into_a_cycle_with_an_inflow_matches_scipy(count):
    rate = "K * SCALE"
    spec = {
        "compartments": {
            "a": {
                "transit": {"count": count, "mean_time": 2},
                "derivative": f"0.5 * c - {rate} * a",
            },
            "b": {"derivative": f"{rate} * (a - b)"},
            "c": {"derivative": f"3 + {rate} * b - 0.6 * c"},
        },
        "parameters": {"K": {"lower": 0, "init": 0.7}},
        "priors": {"K": "normal(0, 1)"},
        "observations": {"y": {"prediction": "c", "error": "additive(1)"}},
    }
    times, scales = [0, 0.01, 1, 5, 200], [0.01, 1, 100]
    table = pd.DataFrame({"ID": np.repeat(range(3), 5), "SCALE": np.repeat(scales, 5)})
    table = table.assign(TIME=times * 3, AMT=[100, 0, 0, 0, 0] * 3, DV=[None, 1, 1, 1, 1] * 3)
    expected = []
    for scale in scales:
        # The states are the chain, a, b, c and a constant 1.
        exit_rates = np.array([*[(count + 1) / 2] * (count + 1), 0.7 * scale, 0.7 * scale, 0.6, 0])
        generator = np.diag([*exit_rates[:-2], 0], -1) - np.diag(exit_rates)
        generator[-4, -2], generator[-2, -1] = 0.5, 3
        expected += [expm(generator * time)[-2, [0, -1]] @ [100, 1] for time in times[1:]]
    assert "matrix exponential" in stangen.check(spec)
    predicted = predict_typical_values(spec, table)
    np.testing.assert_allclose(predicted[table.AMT == 0], expected, rtol=1e-10)
    assert_gradient_matches_differences(spec, table)
