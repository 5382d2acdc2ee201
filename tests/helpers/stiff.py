"""Stiff models that a closed form drives, with their equations for the oracle."""

import numpy as np
import pandas as pd

from tests.helpers.oracle import Route, System, predict_rows

OCCUPANCY_VALUES = {"CL": 4, "KA": 1.2, "KOFF": 150, "KDEG": 0.05, "KINT": 0.4, "LAG": 0.6}
MEMBRANE_TARGET_VALUES = {"KA": 0.3, "CL": 0.25, "V": 4, "BASE": 2, "KDEG": 3, "KINT": 1.5}
MEMBRANE_TARGET_VALUES |= {"KOFF": 20, "SIGMA": 0.15, "omega_CL": 0.3, "omega_KA": 0.3}


def build_occupancy_spec(estimated=("CL", "KOFF", "KINT")):
    """A receptor that binds in seconds, and is lost faster while it is bound."""
    return {
        "compartments": {
            "depot": {"flows": {"central": "KA"}, "lag": "LAG"},
            "central": {"volume": 40, "clearance": "CL"},
            "receptor": {"initial": 1, "derivative": "KDEG * (1 - receptor) - binding"},
            "bound": {"derivative": "binding - KINT * bound"},
        },
        "equations": {"binding": "100 * central / 40 * receptor - KOFF * bound"},
        "parameters": OCCUPANCY_VALUES
        | {name: {"lower": 0, "init": OCCUPANCY_VALUES[name]} for name in estimated},
        "observations": {"y": {"prediction": "receptor", "error": "lognormal(0.1)"}},
        "priors": {
            name: f"lognormal(log({1.3 * OCCUPANCY_VALUES[name]}), 1)" for name in estimated
        },
    }


def build_occupancy_system(**changes):
    p = OCCUPANCY_VALUES | changes

    def compute_derivative(amounts, _):
        depot, central, receptor, bound = amounts
        binding = 100 * central / 40 * receptor - p["KOFF"] * bound
        return np.array(
            [
                -p["KA"] * depot,
                p["KA"] * depot - p["CL"] * central / 40,
                p["KDEG"] * (1 - receptor) - binding,
                binding - p["KINT"] * bound,
            ]
        )

    return System(
        4,
        {1: [Route(0, lag=lambda _: p["LAG"])]},
        lambda amounts, _: amounts[2],
        derivative=compute_derivative,
        initial=lambda _: [0, 0, 1, 0],
    )


def build_dosed_rows(times, **dose):
    samples = [{"TIME": time, "EVID": 0, "DV": 1} for time in times]
    table = pd.DataFrame([{"TIME": 0, "EVID": 1, "DV": np.nan} | dose, *samples])
    return table.fillna(dict.fromkeys(dose, 0))


def build_membrane_target_spec():
    """A subcutaneous antibody that its target clears, with binding in minutes. Time in days."""
    estimated = {k: v for k, v in MEMBRANE_TARGET_VALUES.items() if not k.startswith("omega")}
    return {
        "compartments": {
            "depot": {"derivative": "-KA * depot"},
            "central": {"derivative": "KA * depot - CL * central / V - binding * V"},
            "receptor": {"initial": "BASE", "derivative": "KDEG * (BASE - receptor) - binding"},
            "bound": {"derivative": "binding - KINT * bound"},
        },
        "equations": {"binding": "40 * central / V * receptor - KOFF * bound"},
        "parameters": {name: {"lower": 0} for name in estimated},
        "random_effects": ["CL", "KA"],
        "observations": {
            "drug": {"when": "DVID == 1", "prediction": "central / V", "error": "lognormal(SIGMA)"},
            "free": {"when": "DVID == 2", "prediction": "receptor", "error": "lognormal(SIGMA)"},
        },
        "priors": {name: f"lognormal(log({1.4 * v:g}), 0.7)" for name, v in estimated.items()},
    }


def predict_membrane_target(rows, **changes):
    p = MEMBRANE_TARGET_VALUES | changes

    def compute_derivative(amounts, _):
        depot, central, receptor, bound = amounts
        binding = 40 * central / p["V"] * receptor - p["KOFF"] * bound
        return np.array(
            [
                -p["KA"] * depot,
                p["KA"] * depot - p["CL"] * central / p["V"] - binding * p["V"],
                p["KDEG"] * (p["BASE"] - receptor) - binding,
                binding - p["KINT"] * bound,
            ]
        )

    system = System(
        4,
        {1: [Route(0)]},
        lambda amounts, row: amounts[1] / p["V"] if row.DVID == 1 else amounts[2],
        derivative=compute_derivative,
        initial=lambda _: [0, 0, p["BASE"], 0],
    )
    return predict_rows(system, rows)


def simulate_membrane_target_trial():
    rng, subjects, p = np.random.default_rng(1), [], MEMBRANE_TARGET_VALUES
    for number in range(12):
        times = np.repeat([0.5, 2, 5, 9, 14, 21, 28], 2)
        rows = build_dosed_rows(times, AMT=100 * 3 ** (number % 3))
        rows = rows.assign(ID=number, DVID=2 - rows.index % 2)
        values = {name: p[name] * rng.lognormal(0, p[f"omega_{name}"]) for name in ("CL", "KA")}
        noise = rng.lognormal(0, p["SIGMA"], len(rows))
        subjects.append(rows.assign(DV=rows.DV * predict_membrane_target(rows, **values) * noise))
    return pd.concat(subjects, ignore_index=True)
