"""Exposure metrics against closed forms, and the dosing intervals that they cover."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import stangen
from stangen import resources
from stangen.analysis.draws import load_fitted_draws
from stangen.analysis.prediction import design
from stangen.analysis.prediction.exposure import compute_metrics, iter_exposure_batches
from stangen.dataset.reader import read_records
from stangen.errors import InputError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers import bolus
from tests.helpers.paths import DATA_DIRECTORY

CASE = DATA_DIRECTORY / "cases" / "exposure_trough"
RNG = np.random.default_rng(0)
RATE, DURATION, LAG = np.exp(RNG.normal(np.log([0.2, 2, 1]), 0.5, (300, 3))).T[..., None]


def make_infusion(lag, duration, rate=RATE):
    """Return the curve of a unit dose, its peak and its integral to 24 h."""

    def predict(time):
        infused = np.clip(time - lag, 0, duration)
        decay = np.exp(-rate * np.maximum(time - lag - duration, 0))
        return -np.expm1(-rate * infused) / (rate * duration) * decay

    return predict, predict(lag + duration), (1 - predict(24)) / rate


def make_lagged_bolus():
    def predict(time):
        return (time >= LAG) * np.exp(-RATE * (time - LAG))

    return predict, np.ones_like(LAG), (1 - predict(24)) / RATE


def make_downward_step():
    def predict(time):
        return np.where(time < 4 * LAG, time, time / 10)

    step = np.minimum(4 * LAG, 24)
    return predict, np.maximum(step, 2.4), step**2 / 2 + (24**2 - step**2) / 20


def make_oral_dose():
    def predict(time):
        elapsed = np.maximum(time - LAG, 0)
        return np.exp(-RATE * elapsed) - np.exp(-6 * RATE * elapsed)

    area = (-np.expm1(-RATE * (24 - LAG)) + np.expm1(-6 * RATE * (24 - LAG)) / 6) / RATE
    return predict, predict(LAG + np.log(6) / (5 * RATE)), area


CURVES = {
    "modelled_duration": (make_infusion(0, DURATION), 0),
    "shortened_infusion": (make_infusion(0, np.minimum(DURATION, 3)), 3),
    "lagged_infusion": (make_infusion(LAG, 1), 1),
    "short_infusion_fast_elimination": (make_infusion(LAG, DURATION / 20, 10 * RATE), 0),
    "lagged_bolus": (make_lagged_bolus(), 0),
    "downward_step": (make_downward_step(), 0),
    "lagged_oral_dose": (make_oral_dose(), 0),
}


@pytest.mark.parametrize("name", CURVES)
def test_auc_and_cmax_are_within_tolerance_in_every_draw(name, caplog):
    (predict, peak, area), infusion = CURVES[name]
    intervals = pd.DataFrame({"period": [0], "start": 0.0, "end": 24.0, "infusion": infusion})
    node_counts = []

    def predict_nodes(_, times):
        node_counts.append(len(times))
        return predict(times)

    metrics = compute_metrics(predict_nodes, intervals, {})
    errors = [
        np.abs(metrics[key] / exact - 1).max() for key, exact in [("Cmax", peak), ("AUC", area)]
    ]
    print(f"{name}: Cmax {errors[0]:.3%}, AUC {errors[1]:.3%}, nodes {node_counts}")
    assert max(errors) < 0.002
    assert not caplog.records


def make_doses(times, last_time, **items):
    doses = pd.DataFrame({"TIME": times, "AMT": 100, **items})
    return pd.concat([doses, pd.DataFrame({"TIME": [last_time]})]).fillna(0).assign(ID=1, WT=70)


@pytest.mark.parametrize(
    ("table", "until", "expected"),
    [
        (make_doses([0, 12, 24], 25), None, [24, 36]),
        (make_doses([0, 12, 24], 24), None, [24, 36]),
        (make_doses([0, 12, 24], 96), None, [24, 36]),
        (make_doses([0, 12, 24], 25), 13, [12, 24]),
        (make_doses([0, 12, 24], 25), 26, [24, 36]),
        (make_doses([0], 1, II=12, ADDL=5), 25, [24, 36]),
        (make_doses([0, 12], 13, II=24, ADDL=2), None, [60, 72]),
        (make_doses([0, 8, 24], 25), None, [24, np.nan]),
        (make_doses([0, 8, 24], 25), 32, [24, 32]),
        (make_doses([0, 0.5], 2, RATE=[0, 10]), None, [0.5, np.nan]),
    ],
)
def test_last_interval_is_complete(table, until, expected):
    records = read_records(lower_spec(load_spec(bolus.build_spec())), table, need_dv=False)
    assert_allclose(
        design.find_dosing_intervals(records, until)[["start", "end"]].iloc[-1], expected
    )


def test_trough_does_not_depend_on_last_row():
    fit = bolus.get_cached_fit()
    data = pd.read_csv(CASE / "new.csv").replace({"ID": {101: 1, 102: 2}}).assign(WT=70)
    table = stangen.predict(fit, data=data, known=True, doses=[-1], draws=10**6)
    assert table[["start", "end"]].to_numpy().tolist() == [[36, 48], [36, 48]]
    effects = fit.get_effect_draws()
    parameters = bolus.compute_clearance_and_volume(
        fit.get_population_draws(), 70, effects["CL"][:, 0], effects["V"][:, 0]
    )
    trough = sum(5 * bolus.compute_concentration(*parameters, time) for time in (12, 24, 36, 48))
    assert table.loc[0, "Ctrough_q50"] == pytest.approx(np.median(trough), rel=1e-3)


def test_interval_is_completed_past_reset():
    data = make_doses([0, 5], 6, EVID=[1, 4], II=12, ADDL=1)
    table = stangen.predict(bolus.get_cached_fit(), data=data, known=True, exposure=True, draws=20)
    assert table[["start", "end"]].to_numpy().tolist() == [[0, 12], [5, 17], [17, 29]]
    assert table.loc[0, "Ctrough_q50"] == pytest.approx(table.loc[1, "Ctrough_q50"], rel=1e-5)


def test_unknown_interval_has_no_trough():
    fit, single, irregular = bolus.get_cached_fit(), make_doses([0], 1), make_doses([0, 8, 24], 25)
    assert stangen.predict(fit, data=single, exposure=True, draws=20)["Ctrough_q50"].isna().all()
    with pytest.raises(InputError, match=r"(?s)single dose.*--until"):
        stangen.predict(fit, data=single, targets=["Ctrough > 1"], draws=20)
    with pytest.raises(InputError, match=r"(?s)irregular.*--until"):
        stangen.predict(fit, data=irregular, doses=[-1], draws=20)
    assert list(stangen.predict(fit, data=irregular, exposure=True, draws=20)["end"]) == [8, 24]


def test_cmax_with_modelled_duration_matches_closed_form(tmp_path):
    spec = resources.get_resource_directory("examples") / "zero_order.yaml"
    fit = stangen.fit(spec, tmp_path / "fit", seed=1, chains=1, draws=100)
    records, population, effects = fit.records, fit.get_population_draws(), fit.get_effect_draws()
    intervals = design.find_dosing_intervals(records, None).query("dose == 1")
    draws = load_fitted_draws(fit, 100)
    ((_, metrics),) = iter_exposure_batches(draws, records, intervals, 0, {})
    clearance, volume, duration = (
        population[name][:, None] * np.exp(effects[name]) for name in ("CL", "V", "D")
    )
    amount = records.amt[intervals["record"]]
    peak = -amount / (duration * clearance) * np.expm1(-clearance / volume * duration)
    trough = peak * np.exp(-clearance / volume * (intervals["end"].to_numpy() - duration))
    assert_allclose(metrics["Cmax"], peak, rtol=0.002)
    assert_allclose(metrics["AUC"], (amount - trough * volume) / clearance, rtol=0.002)
