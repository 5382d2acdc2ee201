"""Hazard endpoints, against Weibull and Poisson results."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.analysis.checks.kaplan_meier import estimate_survival
from stangen.errors import DataError
from tests.helpers.evaluation import evaluate_at_inits


def build_spec(hazard="2 * RATE0 * t", **endpoint):
    """The cumulative hazard is t^2 / 100."""
    return {
        "initial_time": 0,
        "parameters": {"RATE0": {"lower": 0, "init": 0.01}},
        "observations": {"relapse": {"hazard": hazard} | endpoint},
        "priors": {"RATE0": "lognormal(log(0.01), 2)"},
    }


def build_design(count, end=12):
    return pd.DataFrame({"ID": range(count), "TIME": end, "DV": 0})


def test_likelihood_of_a_single_event_is_weibull():
    table = pd.DataFrame({"ID": [1, 1, 1, 2], "TIME": [0, 3, 7, 12], "DV": [0, 0, 1, 0]})
    outputs, weibull = evaluate_at_inits(build_spec(), table), stats.weibull_min(2, scale=10)
    np.testing.assert_allclose(outputs["log_lik"][0], [weibull.logpdf(7), weibull.logsf(12)])
    np.testing.assert_allclose(outputs["ipred"][0], weibull.sf([7, 12]))


def test_likelihood_of_repeated_events_is_that_of_a_poisson_process():
    table = pd.DataFrame({"ID": [1, 1, 1, 2], "TIME": [3, 7, 9, 5], "DV": [1, 1, 0, 1]})
    actual = evaluate_at_inits(build_spec(events="repeated"), table)["log_lik"][0]
    np.testing.assert_allclose(
        [actual[:3].sum(), actual[3]], np.log([0.06 * 0.14, 0.1]) - [0.81, 0.25]
    )


@pytest.mark.validation
def test_simulated_single_events_are_weibull_and_can_be_fitted():
    table = stangen.simulate(build_spec(), data=build_design(300), seed=1)
    weibull = stats.weibull_min(2, scale=10)
    assert list(table.ID) == list(range(300))
    assert (table.TIME[table.DV == 0] == 12).all()
    assert stats.binomtest(int(table.DV.sum()), 300, weibull.cdf(12)).pvalue > 0.01
    assert (
        stats.kstest(weibull.cdf(table.TIME[table.DV == 1]) / weibull.cdf(12), "uniform").pvalue
        > 0.01
    )
    assert "300 observations" in stangen.check(build_spec(), data=table)


def test_simulated_repeated_events_follow_a_covariate_that_changes():
    design = pd.concat([build_design(100, 4).assign(X=50), build_design(100, 10).assign(X=10)])
    spec = build_spec("RATE0 * X", events="repeated")
    table = stangen.simulate(spec, data=design.sort_values(["ID", "TIME"]), seed=1)
    events = table[table.DV == 1]
    assert ((events.X == 50) == (events.TIME < 4)).all()
    assert (events.TIME < 4).sum() == pytest.approx(200, abs=3 * np.sqrt(200))
    assert (events.TIME > 4).sum() == pytest.approx(60, abs=3 * np.sqrt(60))
    assert f"{len(events) + 100} observations" in stangen.check(spec, data=table)


def test_kaplan_meier_matches_scipy():
    rng = np.random.default_rng(1)
    end, is_event, times = rng.integers(1, 9, 50), rng.random(50) < 0.6, np.arange(10)
    expected = stats.ecdf(stats.CensoredData.right_censored(end, ~is_event)).sf.evaluate(times)
    np.testing.assert_allclose(estimate_survival(np.zeros(50), end, is_event, times), expected)


@pytest.mark.parametrize(
    ("hazard", "verdict"),
    [("2 * RATE0 * t", "the model reproduces the data"), ("RATE0", "does not reproduce relapse")],
)
@pytest.mark.validation
def test_report_tells_the_right_hazard_from_a_wrong_one(tmp_path, hazard, verdict):
    rng = np.random.default_rng(1)
    event, end = 10 * rng.weibull(2, 100), rng.uniform(8, 20, 100)
    table = build_design(100, np.minimum(event, end)).assign(DV=1 * (event < end))
    fit = stangen.fit(build_spec(hazard), tmp_path / "fit", data=table, seed=1)
    page = stangen.report(fit).read_text(encoding="utf-8")
    assert "Kaplan-Meier" in page
    assert verdict in page


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"TIME": [0, 5], "DV": [0, 2]}, "must be 1 at an event"),
        ({"TIME": [0, 5, 6], "DV": [0, 1, 0]}, "follow its event"),
        ({"TIME": [5], "DV": [1]}, "Set initial_time: 0"),
        ({"TIME": [0, 2, 5], "DV": [0, 0, 1], "EVID": [0, 3, 0]}, "A reset would discard"),
    ],
)
def test_invalid_event_rows_are_refused(columns, message):
    with pytest.raises(DataError, match=message):
        stangen.check(
            build_spec(), data=pd.DataFrame({"ID": 1} | columns), overrides=["initial_time=null"]
        )


def test_events_are_simulated_among_doses_and_samples():
    observations = {
        "level": {"prediction": "central", "error": "additive(0.1)", "when": "DVID == 1"},
        "relapse": {"hazard": "RATE0 * central", "when": "DVID == 2"},
    }
    spec = build_spec() | {
        "compartments": {"central": {"flows": {"out": 0.1}}},
        "observations": observations,
    }
    rows = {"TIME": [0, 2, 9, 12], "EVID": [1, 0, 0, 0], "AMT": [20, 0, 0, 0], "DVID": [0, 1, 1, 2]}
    design = pd.concat(
        [pd.DataFrame(rows).assign(ID=number, MDV=[1, 0, 0, 0]) for number in range(12)]
    )
    table = stangen.simulate(spec, data=design, seed=1)
    np.testing.assert_allclose(
        table.DV[(table.DVID == 1) & (table.TIME == 9)], 20 / np.exp(0.9), atol=0.4
    )
    assert 0 < table.DV[table.DVID == 2].sum() < 12
    explanation = stangen.check(spec, data=table)
    assert "level: 24 observations" in explanation
    assert "relapse: 12 observations" in explanation
    with pytest.raises(DataError, match="A steady state would replace"):
        stangen.check(spec, data=table.assign(SS=table.EVID, II=24 * table.EVID))
