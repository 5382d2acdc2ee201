"""Seeded random subjects for the structures."""

import numpy as np
import pandas as pd

from tests.helpers.structures import RANGES

BOLUSES = ("bolus", "addl")
DOSE_SERIES = (*BOLUSES, "dose_series")
EVERY_EVENT = (*BOLUSES, "rate", "modelled", "ss", "ss2", "constant", "reset")
# Rates that a closed form would divide by the difference of.
DEGENERATE_VALUES = {
    "KA": lambda p: p.get("CL", 2) / p["V"],
    "KE0": lambda p: p["KA"],
    "MTT": lambda p: 4 / p["KA"],
}


def generate_random_table(structure, seed, subjects, events=EVERY_EVENT, varying=True, ties=True):
    """With `ties`, half of the subjects have integer times, so that events coincide."""
    rng = np.random.default_rng(seed)
    rows = [
        {"ID": subject, **row}
        for subject in range(1, subjects + 1)
        for row in _generate_subject(structure, rng, events, varying, ties and subject % 2 == 0)
    ]
    return pd.DataFrame(rows)


def _generate_subject(structure, rng, events, varying, on_grid):
    gap = rng.choice([np.nan, np.nan, 0, 1e-9, 1e-5])

    def draw_parameters():
        values = {name: rng.uniform(*RANGES[name]) for name in structure.columns}
        for name in values:
            if on_grid and name[:-1] in ("LAG", "D"):
                values[name] = float(rng.integers(name[0] == "D", RANGES[name][1] + 1))
            elif name in DEGENERATE_VALUES and gap >= 0:
                values[name] = DEGENERATE_VALUES[name](values) * (1 + gap)
        return values

    time, values = float(rng.integers(-3, 4)), draw_parameters()
    for index in range(rng.integers(1, 18)):
        if varying and rng.random() < 0.4:
            values = draw_parameters()
        row = dict.fromkeys(("EVID", "AMT", "CMT", "RATE", "II", "ADDL", "SS"), 0)
        if "dose_series" in events and index == 0:
            ii, addl = rng.choice([0.25, 0.3]), rng.integers(100, 400)
            row |= {"EVID": 1, "AMT": 2, "CMT": 1, "II": ii, "ADDL": addl}
        elif rng.random() < (0.05 if "dose_series" in events else 0.4):
            row |= _generate_dose(structure, rng, events)
        elif "reset" in events and rng.random() < 0.05:
            row["EVID"] = 3
        elif rng.random() < 0.15:
            row["EVID"] = 2
        if row["EVID"] >= 3 and rng.random() < 0.5:
            time = 0.0
        yield {"TIME": time, **row, **values}
        if rng.random() < 0.85:
            time += float(rng.integers(1, 9)) if on_grid else rng.exponential(5)


def _generate_dose(structure, rng, events):
    def draw_event(event, probability):
        return event in events and rng.random() < probability

    cmt = int(rng.choice(list(structure.system.routes)))
    dose = {
        "EVID": 4 if draw_event("reset", 0.12) else 1,
        "AMT": 20 * rng.integers(1, 6),
        "CMT": cmt,
    }
    route, *others = structure.system.routes[cmt]
    if draw_event("rate", 0.25):
        dose["RATE"] = rng.choice([5, 10, 40])
    elif route.rate and draw_event("modelled", 0.2):
        dose["RATE"] = -1
    elif route.duration and draw_event("modelled", 0.25):
        dose["RATE"] = -2
    if draw_event("ss", 0.25):
        dose["SS"] = 2 if draw_event("ss2", 0.4) else 1
        if dose.get("RATE", 0) not in (0, -2) and not others and draw_event("constant", 0.3):
            return dose | {"AMT": 0, "RATE": min(dose["RATE"], 10)}
    if draw_event("addl", 0.5):
        dose["ADDL"] = rng.integers(1, 7)
    if "SS" in dose:
        dose["II"] = rng.choice([6, 8, 12])  # above every lag
    elif "ADDL" in dose:
        dose["II"] = rng.choice([2, 6, 12])
    return dose
