"""Simulation-based calibration of each kind of likelihood, on a small model."""

import numpy as np
import pandas as pd
import pytest

import stangen

pytestmark = pytest.mark.validation

DESIGN = pd.DataFrame({"ID": np.arange(24) // 3, "TIME": np.tile([1, 2, 3], 8), "FLAG": 0})
DESIGN["STUDY"] = DESIGN.ID // 2
BASE = {
    "parameters": {"A": {"lower": 0}, "SD": {"lower": 0}},
    "priors": {"A": "lognormal(0, 0.5)", "SD": "lognormal(-0.5, 0.3)"},
}
ADDITIVE = {"prediction": "A * t", "error": "additive(SD)"}
RULES = [{"when": "FLAG == 1", "below": 0.7}, {"when": "FLAG == 2", "between": [0.7, 1.5]}]
EFFECT = ["random_effects.A={}", "parameters.omega_A=0.3"]
COEFFICIENT = ["parameters.B={}", "priors.B=normal(0.4, 0.3)"]
HAZARD = {"hazard": "A * exp(-SD * t)"}
CASES = {
    "M4 and intervals": (ADDITIVE | {"truncated": {"lower": 0}, "censored": RULES}, []),
    "box_cox": ({"prediction": "A * t", "error": "box_cox(SD, B)"}, COEFFICIENT),
    "student_t effects": (ADDITIVE, [*EFFECT, "random_effects.A.df=4"]),
    "group effects": (
        ADDITIVE,
        [*EFFECT, "random_effects.G={affects: A, group: STUDY}", "parameters.omega_G=0.3"],
    ),
    "mixture": (
        ADDITIVE | {"prediction": 'A * (R if POP == "low" else 1) * t'},
        [
            *EFFECT,
            "mixture={name: POP, classes: {low: P, high: 1 - P}}",
            *(f"parameters.{name}={{lower: 0, upper: 1}}" for name in "PR"),
            *(f"priors.{name}=beta(4, 4)" for name in "PR"),
        ],
    ),
    "single event": (HAZARD, ["initial_time=0"]),
    "repeated events": (HAZARD | {"events": "repeated"}, ["initial_time=0"]),
    "aggregate data": (
        ADDITIVE,
        [
            *EFFECT,
            *COEFFICIENT,
            'aggregate_data={table: "ID,TIME,N,DV\\n1,1,50,1\\n1,4,40,1", shifts: {A: B}}',
            "aggregate_data.virtual_subjects=32",
        ],
    ),
    "joint prior": (
        ADDITIVE,
        [
            "joint_prior={weight: 0.6, parameters: {A: {lower: 0}}}",
            "joint_prior.components=[{mean: [0.3], sd: [0.15]}]",
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ranks_are_uniform(case):
    endpoint, overrides = CASES[case]
    spec = BASE | {"observations": {"y": endpoint}}
    options = {"simulations": 50, "chains": 1, "draws": 300, "seed": 1, "runtime": "stanli"}
    result = stangen.calibrate(spec, data=DESIGN, overrides=overrides, **options)
    assert result.passed, result
