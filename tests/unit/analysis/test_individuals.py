"""Which random effects have a CV% in the report."""

import pytest

from stangen.analysis.individuals import find_lognormal_effects
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec


@pytest.mark.parametrize(
    ("equations", "is_lognormal"),
    [
        ({"F": "THETA * exp(eta_X)"}, True),
        ({"F": "exp(THETA + eta_X) / WT"}, True),
        ({"F": "THETA * exp((WT > 70) * eta_X)"}, True),
        ({"phi": "THETA + eta_X", "F": "exp(phi)"}, True),
        ({"EC50": "THETA * exp(eta_X)", "F": "WT / (EC50 + WT)"}, True),
        ({"F": "exp(THETA + eta_X) / (1 + exp(THETA + eta_X))"}, False),
        ({"phi": "THETA + eta_X", "F": "exp(phi) / (1 + exp(phi))"}, False),
        ({"F": "1 / (1 + exp(THETA + eta_X))"}, False),
        ({"odds": "exp(THETA + eta_X)", "F": "odds / (odds + 1)"}, False),
        ({"odds": "exp(THETA + eta_X)", "F": "1 / (1 + odds)"}, False),
        ({"phi": "exp(eta_X)", "F": "THETA * exp((phi^0.5 - 1) / 0.5)"}, False),
        ({"F": "THETA + exp(eta_X)"}, False),
        ({"F": "THETA * exp(2 * eta_X)"}, False),
        ({"F": "THETA + eta_X"}, False),
    ],
)
def test_only_lognormal_effects_have_a_cv(equations, is_lognormal):
    spec = {
        "name": "transform",
        "parameters": {"THETA": {}, "SIGMA": {"lower": 0}},
        "random_effects": {"X": {"affects": []}},
        "equations": equations,
        "observations": {"y": {"prediction": "F", "error": "additive(SIGMA)"}},
        "priors": dict.fromkeys(["THETA", "SIGMA", "omega_X"], "normal(0, 1)"),
    }
    expected = {"X"} if is_lognormal else set()
    assert find_lognormal_effects(lower_spec(load_spec(spec))) == expected
