"""All that follows a fit, on occasions, labels, a covariance prior and every kind of endpoint."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import stangen
from stangen import plots
from stangen.analysis.checks import sensitivity
from stangen.analysis.comparison import loo
from stangen.analysis.draws import load_fitted_draws
from tests.helpers import bolus

SPEC = {
    "name": "mixed",
    "compartments": {"central": {"volume": "V", "clearance": "CL"}},
    "parameters": {"CL": {"lower": 0}, "V": {"lower": 0}, "SEX_V": {}, "SLOPE": {}, "RISK": {}},
    "covariates": {"SEX_V": {"column": 'SEX == "F"', "form": "exponential", "affects": "V"}},
    "random_effects": {
        "CL": {"block": "Omega"},
        "V": {"block": "Omega"},
        "IOV": {"per": "OCC", "affects": "CL"},
    },
    "observations": {
        "level": {"when": "DVID == 1", "prediction": "central / V", "error": "lognormal(0.1)"},
        "nausea": {"when": "DVID == 2", "distribution": "bernoulli_logit(SLOPE * central / V - 2)"},
        "dropout": {"when": "DVID == 3", "log_likelihood": "DV * RISK - exp(RISK)"},
    },
    "priors": {
        "CL": "lognormal(0, 0.5)",
        "V": "lognormal(log(10), 0.5)",
        "SEX_V": "normal(0, 0.5)",
        "SLOPE": "normal(0, 1)",
        "RISK": "normal(0, 1)",
        "Omega": "inv_wishart(6, diag(0.3, 0.3))",
        "omega_IOV": "lognormal(log(0.3), 0.2)",
    },
}


@pytest.fixture(scope="module")
def data():
    rng, rows = np.random.default_rng(3), []
    for subject in range(1, 21):
        clearance, volume = np.exp(rng.normal([0, np.log(10)], 0.25))
        subject_columns = {"ID": f"S{subject}", "SEX": "FM"[subject % 2]}
        for occasion in range(1, 2 + subject % 3):
            occasion_clearance, occasion_columns = (
                clearance * np.exp(rng.normal(0, 0.3)),
                subject_columns | {"OCC": occasion},
            )
            rows.append(occasion_columns | {"TIME": 0, "EVID": 4, "AMT": 100})
            for time in (1, 6, 12):
                concentration = bolus.compute_concentration(occasion_clearance, volume, time)
                observations = (
                    concentration * np.exp(rng.normal(0, 0.1)),
                    int(rng.random() < expit(concentration / 3 - 2)),
                )
                for dvid, dv in enumerate(observations, 1):
                    rows.append(
                        occasion_columns | {"TIME": time, "EVID": 0, "DVID": dvid, "DV": dv}
                    )
        rows.append(occasion_columns | {"TIME": 12, "EVID": 0, "DVID": 3, "DV": subject % 2})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def fit(data):
    return bolus.run_fit(data, SPEC, draws=2000)  # fixed, as Pareto k of S1 is near its limit


def test_occasions_are_matched_by_label_and_conditioned_one_by_one(fit, data):
    fitted = stangen.predict(fit)
    second = (data["ID"] == "S5") & (data["OCC"] == 2)
    known = stangen.predict(fit, data=data[second], known=True)
    assert_allclose(known["IPRED_q50"], fitted.loc[second, "IPRED_q50"], rtol=1e-9)
    # Twenty subjects fix the population, so counting one of them twice changes little.
    is_selected = data["ID"].isin(["S3", "S5"])
    conditioned = stangen.predict(fit, data=data[is_selected], condition=True)
    for column in ("IPRED_q5", "IPRED_q50", "IPRED_q95"):
        assert_allclose(conditioned[column], fitted.loc[is_selected, column], rtol=0.04)


def test_a_batch_of_rows_gets_the_effects_of_its_own_subjects_and_occasions(fit, data):
    sample, rng = load_fitted_draws(fit, 5), np.random.default_rng(0)
    values, eta = sample.population, sample.effects
    rows = rng.choice(np.flatnonzero(data["DVID"] == 1), 6, replace=False)
    subject, occasion = (
        data.groupby(by, sort=False).ngroup()[rows] for by in ("ID", ["ID", "OCC"])
    )
    clearance = values["CL"][:, None] * np.exp(eta["CL"][:, subject] + eta["IOV"][:, occasion])
    sex = np.outer(values["SEX_V"], data["SEX"][rows] == "F")
    volume = values["V"][:, None] * np.exp(sex + eta["V"][:, subject])
    expected = bolus.compute_concentration(clearance, volume, data["TIME"].to_numpy()[rows])
    assert_allclose(sample.evaluate_rows(fit.records, rows, rng)["ipred"], expected, rtol=1e-9)


def test_a_grid_serves_each_endpoint_that_can_be_simulated(fit, data):
    table = stangen.predict(fit, data=data[data["ID"] == "S1"], step=6, targets=["DV == 1"])
    assert table.groupby(["endpoint", "period"]).size().tolist() == [3] * 4
    nausea = table[(table["endpoint"] == "nausea") & (table["period"] == 1)]
    assert nausea["P(DV == 1)"].is_monotonic_decreasing
    assert set(nausea["DV_q50"]) <= {0, 1}


def test_loo_by_subject_is_stable_with_up_to_five_effects_each(fit):
    first, second = (loo.compute_subject_loo(fit, seed) for seed in (1, 2))
    assert_allclose(first["elpd"].drop("S1"), second["elpd"].drop("S1"), atol=0.1)
    # S1 was simulated 2.0 and 2.6 SDs from the typical values, too far for importance sampling.
    assert all(
        table.loc["S1", "pareto_k"] > table.loc["S1", "k_limit"] for table in (first, second)
    )


def test_a_covariance_prior_is_scaled_by_its_own_density(fit):
    values = fit.get_population_draws()
    determinant = values["var_CL"] * values["var_V"] - values["cov_CL_V"] ** 2
    trace = 0.3 * (values["var_CL"] + values["var_V"]) / determinant
    exact = -(6 + 3) / 2 * np.log(determinant) - trace / 2
    assert np.ptp(sensitivity.compute_log_priors(fit.model, values)["Omega"] - exact) < 1e-8


def test_the_report_serves_each_endpoint(fit):
    html = stangen.report(fit).read_text()
    for text in ("Checks of level", "Checks of nausea", "dropout is given as a log likelihood"):
        assert text in html
    assert "in strata of SEX" in html
    assert len(pd.read_csv(fit.path / "individuals.csv")) == 41
    labels = [label.get_text() for label in plots.covariate_forest(fit).axes[0].get_yticklabels()]
    assert labels == ["V at SEX M vs F"]
