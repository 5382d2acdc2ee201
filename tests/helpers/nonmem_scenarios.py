"""Dosing scenarios with NONMEM's own predictions, restated for the structures.

They are outside data, found through STANGEN_REFERENCE_DATA. Their README defines models A to N.
"""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy import exp

from tests.helpers.structures import ORAL, THREE_COMPARTMENT, WARFARIN

SCENARIO_DIRECTORY = Path(os.environ.get("STANGEN_REFERENCE_DATA", "")) / "nonmem-events"
AVAILABLE = (SCENARIO_DIRECTORY / "index.csv").exists()
needs_scenarios = pytest.mark.skipif(
    not AVAILABLE, reason="STANGEN_REFERENCE_DATA does not hold nonmem-events/"
)

NEUTRAL = {"KA": 1, "Q2": 0, "V2": 1, "Q3": 0, "V3": 1} | {
    f"{name}{cmt}": value
    for cmt in (1, 2)
    for name, value in {"LAG": 0, "F": 1, "D": 1, "R": 1}.items()
}


def compute_model_a_parameters(d):
    return {"CL": 1.1, "V": 20, "KA": 1.5, "F2": d.BIOAV, "LAG2": d.LAGT, "D2": d.DUR2}


def compute_model_l_parameters(d):
    size = d.WT / 70
    health = (d.EGFR / 90) ** 0.484779275 * (d.AGE / 35) ** -0.037729078
    return {
        "KA": exp(0.443121830),
        "V": size * exp(4.119063427),
        "V2": size * exp(4.209398892),
        "Q2": size**0.75 * exp(1.284571191),
        "CL": size**0.75 * exp(1.171985378) * health * (d.ALB / 4.5) ** 0.418747548,
    }


PARAMETERS = {
    "A": compute_model_a_parameters,
    "A2": lambda d: compute_model_a_parameters(d) | {"CL": 1, "V": 30},
    "B": lambda d: {"CL": 1.1 * (d.WT / 70) ** 0.75, "V": 20, "KA": 1.5},
    "C": lambda d: {"CL": 1.1 * d.CRCL / 100, "V": 20, "KA": 1.5},
    "D": lambda d: {"CL": 0.5 * d.X, "V": 10},
    "E": lambda d: {"CL": 0.5, "V": 10, "F1": 1 / d.X},
    "F": lambda d: {"CL": 0.5, "V": 10, "LAG1": d.LAGT},
    "G": lambda d: {"CL": 0.5, "V": 10, "D2": d.X, "R2": 50 / d.X},
    "H": lambda d: {"CL": 2, "V": 20, "KA": 0.15, "LAG1": d.LAGT},
    "I": lambda d: {"CL": 10 * (w := (d.WT / 70) ** 0.75), "KA": w, "V": 50, "LAG1": 0.7},
    "J": lambda d: {
        "CL": 0.004695549225 * d.WT,
        "V": 0.9842582357 * d.WT * (1 + 0.1589200203 * (d.APGR < 5)),
    },
    "K": lambda d: {
        "CL": exp(1.370340365),
        "V": exp(4.198149110),
        "Q2": exp(1.380034936),
        "V2": exp(3.876573420),
    },
    "L": compute_model_l_parameters,
    "M": lambda d: {"CL": 5, "V": 50, "Q2": 3, "V2": 80, "Q3": 1, "V3": 120},
    "N": lambda d: {
        "KE0": exp(6.245e-7),
        "KA": exp(-3.569e-6),
        "CL": exp(-1.994385902),
        "V": exp(2.049233346),
        "EMAX": 1 / (1 + exp(-9.975333443)),
        "EC50": exp(0.130630777),
        "KOUT": exp(-2.962196990),
        "E0": exp(4.571362897),
    },
}
WITHOUT_DEPOT = ("D", "G", "J", "K")
IN_THOUSANDTHS = ("A", "A2", "B", "C", "L")
STRUCTURES = {
    "oral": ORAL.add_modifiers(),
    "three": THREE_COMPARTMENT.add_modifiers(),
    "warfarin": WARFARIN,
}


@dataclass(frozen=True)
class Scenario:
    name: str
    model: str
    digits: int

    @property
    def structure(self):
        return {"K": "three", "L": "three", "M": "three", "N": "warfarin"}.get(self.model, "oral")

    @property
    def tolerance(self):
        by_model = {"K": 6e-5, "N": 6e-5, "M": 1e-5}
        return by_model.get(self.model, 5.1e-5 if self.digits == 5 else 1e-12)

    @property
    def table(self):
        table = pd.read_csv(SCENARIO_DIRECTORY / f"{self.name}.csv").fillna(0)
        return table.assign(
            **(NEUTRAL | PARAMETERS[self.model](table)),
            ID=self.name + "/" + table.ID.astype(str),
            CMT=table.CMT + (self.model in WITHOUT_DEPOT),
            EXPECTED=table.EXPECTED / (1000 if self.model in IN_THOUSANDTHS else 1),
            SCENARIO=self.name,
        )

    def assert_matches(self, predictions):
        np.testing.assert_allclose(predictions, self.table.EXPECTED, rtol=self.tolerance, atol=0)


@cache
def load_scenarios():
    if not AVAILABLE:
        return ()
    index = pd.read_csv(SCENARIO_DIRECTORY / "index.csv")
    return tuple(Scenario(Path(r.file).stem, r.model, r.digits) for r in index.itertuples())


parametrize_scenarios = pytest.mark.parametrize(
    "scenario", load_scenarios(), ids=lambda scenario: scenario.name
)
