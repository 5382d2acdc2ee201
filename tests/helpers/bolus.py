"""One small population model for all that follows a fit, with its closed form as the reference.

Its variations come from constants and data, so that they share one compiled program.
"""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp

import stangen

TIMES = (1, 3, 6, 12, 24)
TRUTH = {"CL": 1.0, "V": 10.0, "WT_CL": 0.9, "SIGMA": 0.15, "omega_CL": 0.2, "omega_V": 0.25}


def build_spec(**changes):
    constants = {"prior_CL": 1, "prior_CL_sd": 0.4, "LLOQ": 0.1} | changes.pop("constants", {})
    return {
        "name": "bolus",
        "description": "An IV bolus.",
        "constants": constants,
        "compartments": {"central": {"volume": "V", "clearance": "CL"}},
        "parameters": {
            "CL": {"lower": 0, "unit": "L/h"},
            "V": {"lower": 0, "unit": "L"},
            "WT_CL": {},
            "SIGMA": {"lower": 0},
        },
        "covariates": {
            "WT_CL": {"column": "WT", "form": "power", "reference": 70, "affects": "CL"}
        },
        "random_effects": ["CL", "V"],
        "observations": {
            "concentration": {
                "prediction": "central / V",
                "error": "lognormal(SIGMA)",
                "censored": {"when": "BLQ == 1", "below": "LLOQ"},
            }
        },
        "priors": {
            "CL": "lognormal(log(prior_CL), prior_CL_sd)",
            "V": "lognormal(log(10), 0.4)",
            "WT_CL": "normal(0.75, 0.5)",
            "SIGMA": "lognormal(log(0.2), 0.4)",
            "omega_CL": "lognormal(log(0.25), 0.5)",
            "omega_V": "lognormal(log(0.25), 0.5)",
        },
    } | changes


def compute_clearance_and_volume(values, weight, eta_cl, eta_v):
    clearance = values["CL"] * (weight / 70) ** values["WT_CL"] * np.exp(eta_cl)
    return clearance, values["V"] * np.exp(eta_v)


def compute_concentration(clearance, volume, time):
    return 100 / volume * np.exp(-clearance / volume * time)


def build_subject(name, weight, samples):
    """A dose of 100 at time 0, and samples as {time: DV}."""
    rows = [{"TIME": 0, "EVID": 1, "AMT": 100, "DV": np.nan}]
    rows += [{"TIME": time, "EVID": 0, "AMT": 0, "DV": dv} for time, dv in samples.items()]
    table = pd.DataFrame(rows).assign(WT=weight, BLQ=lambda t: (t["DV"] < 0.1).astype(int))
    table.insert(0, "ID", name)
    return table


def simulate_trial(subjects=12, seed=1, distribution_phase=0):
    rng, time, tables = np.random.default_rng(seed), np.array(TIMES), []
    for number, weight in enumerate(np.geomspace(25, 160, subjects).round(1), 1):
        eta = rng.normal(0, [TRUTH["omega_CL"], TRUTH["omega_V"]])
        concentration = compute_concentration(
            *compute_clearance_and_volume(TRUTH, weight, *eta), time
        )
        concentration += distribution_phase * np.exp(-time)
        dv = concentration * np.exp(rng.normal(0, TRUTH["SIGMA"], len(time)))
        tables.append(build_subject(number, weight, dict(zip(TIMES, dv.round(4), strict=True))))
    return pd.concat(tables, ignore_index=True)


def run_fit(data, model=None, name="fit", seed=1, **settings):
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return stangen.fit(
        model or build_spec(), Path(directory, name), data=data, seed=seed, **settings
    )


@cache
def get_cached_fit():
    return run_fit(simulate_trial(), name="with_weight", draws=1000)


def compute_log_predictive_density(fit, rows, draws=1000):
    """Of one new subject's rows, by a plain sum over a fine grid of their two random effects."""
    population = fit.get_population_draws()
    draw_indices = np.linspace(0, len(population["CL"]) - 1, draws).astype(int)
    values = {name: samples[draw_indices, None, None] for name, samples in population.items()}
    z = np.linspace(-5, 5, 61)
    eta = values["omega_CL"] * z[:, None], values["omega_V"] * z
    individual = compute_clearance_and_volume(values, rows["WT"].iloc[0], *eta)
    total = stats.norm.logpdf(z)[:, None] + stats.norm.logpdf(z) + 2 * np.log(z[1] - z[0])
    for row in rows[rows["EVID"] == 0].itertuples():
        log_median, sd = (
            np.log(compute_concentration(*individual, row.TIME) + 1e-300),
            values["SIGMA"],
        )
        if row.BLQ:
            total = total + stats.norm.logcdf(np.log(0.1), log_median, sd)
        else:
            total = total + stats.norm.logpdf(np.log(row.DV), log_median, sd) - np.log(row.DV)
    return logsumexp(total) - np.log(draws)
