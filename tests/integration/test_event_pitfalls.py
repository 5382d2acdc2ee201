"""Faults that users of similar tools have reported, each with its known right answer.

Unless a case says otherwise: CL 1, V 10, and doses of 100 into the central compartment.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import stangen
from stangen.errors import DataError
from tests.helpers import oracle
from tests.helpers.nonmem_scenarios import NEUTRAL
from tests.helpers.predictions import (
    RK45,
    assert_gradient_matches_differences,
    compute_density_near_inits,
    predict_typical_values,
)
from tests.helpers.schedules import EVERY_EVENT, generate_random_table
from tests.helpers.structures import INTRAVENOUS, ORAL, TURNOVER

DEFAULT_ITEMS = dict.fromkeys(("EVID", "AMT", "CMT", "RATE", "II", "ADDL", "SS"), 0)
DEFAULT_PARAMETERS = NEUTRAL | {"CL": 1, "V": 10, "KOUT": 0.2, "E0": 10, "EMAX": 0.9, "EC50": 1}


def make_dose(time, **items):
    return {"TIME": time, "EVID": 1, "AMT": 100, "CMT": 2} | items


def make_oral_dose(time, **items):
    return make_dose(time, CMT=1, **items)


def make_sample(time, expected=np.nan, **items):
    return {"TIME": time, "EXPECTED": expected, "DV": 1} | items


def make_subject(*rows, **columns):
    return [DEFAULT_ITEMS | DEFAULT_PARAMETERS | columns | row for row in rows]


def build_table(subjects, structure=None, random_count=60):
    """With a structure, random subjects follow, so that the program handles every event."""
    tables = [pd.DataFrame(rows).assign(ID=name) for name, rows in subjects.items()]
    if structure:
        events = [event for event in EVERY_EVENT if event != "ss2" or structure.system.matrix]
        tables.append(generate_random_table(structure, 1, random_count, events))
    return pd.concat(tables, ignore_index=True)


def make_equal_rate_subject(ka):
    return make_subject(make_oral_dose(0), make_sample(10, 1.5163), V=20, KA=ka)


EVENTS = {
    "trough then peak": make_subject(
        make_dose(0), make_sample(24, 0.9072), make_dose(24), make_sample(24, 10.9072)
    ),
    "lagged dose ties with a sample": make_subject(
        make_dose(0, ADDL=1, II=24), make_sample(29, 10.9072), LAG2=5
    ),
    "occasions stay apart": make_subject(
        make_dose(0), make_sample(1, 9.0484), make_dose(0, EVID=4), make_sample(1, 9.0484)
    ),
    "ADDL does not repeat a reset": make_subject(
        make_dose(0, EVID=4, ADDL=1, II=12), make_sample(13, 11.7737)
    ),
    "reset stops an infusion": make_subject(
        make_dose(0, RATE=1), make_dose(4, EVID=4, RATE=10), make_sample(5, 0.9516)
    ),
    "reset with a lag": make_subject(
        make_dose(0), make_dose(12, EVID=4), make_sample(13, 0), LAG2=2
    ),
    "steady state with a lag": make_subject(
        make_oral_dose(0, SS=1, II=12), make_sample(1, 5.2925), LAG1=2
    ),
    "reset to steady state": make_subject(
        make_oral_dose(0, EVID=4, SS=1, II=12), make_sample(1, 5.2925), LAG1=2
    ),
    "steady states add": make_subject(
        make_dose(0, SS=1, II=24), make_dose(12, AMT=50, SS=2, II=24), make_sample(13, 7.9728)
    ),
    "F shortens an infusion": make_subject(make_dose(0, RATE=10), make_sample(5, 3.9347), F2=0.5),
    "F slows a timed infusion": make_subject(
        make_dose(0, RATE=-2), make_sample(5, 1.9673), F2=0.5, D2=10
    ),
    "a rounding error apart": make_subject(
        make_dose(0.1, AMT=20, RATE=100), make_sample(0.3, 1.9801)
    ),
    "covariate carried backward": make_subject(make_dose(0), make_sample(10, 1.3534, CL=2)),
    "equal rates": make_equal_rate_subject(0.05),
    "rates just above": make_equal_rate_subject(0.05 * (1 + 1e-9)),
    "rates just below": make_equal_rate_subject(0.05 * (1 - 1e-9)),
}
SOLVERS = {"default": {}, "rk45": RK45}
MODEL = ORAL.add_modifiers()


def build_event_table(solver):
    """The adaptive solver is slower, so fewer random subjects follow."""
    return build_table(EVENTS, MODEL, 60 if solver == "default" else 8)


@cache
def predict_samples(solver):
    table = build_event_table(solver)
    spec = MODEL.build_spec(**SOLVERS[solver])
    return table.assign(PRED=predict_typical_values(spec, table)).dropna(subset="EXPECTED")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", EVENTS)
def test_event_predictions_match_expected_values(name, solver):
    rows = predict_samples(solver).query("ID == @name")
    assert rows.PRED.round(4).tolist() == rows.EXPECTED.tolist() != []


def test_covariate_carried_forward():
    table = build_table({"a": EVENTS["covariate carried backward"]}, MODEL)
    assert (
        round(predict_typical_values(MODEL.build_spec(data={"carry": "forward"}), table)[1], 4)
        == 3.6788
    )


def test_steady_state_with_a_lag_of_ii_is_rejected():
    table = build_table(
        {"late": make_subject(make_oral_dose(0, SS=1, II=12), make_sample(1), LAG1=12)}, MODEL
    )
    with pytest.raises(DataError, match=r"(?s)lag.*II.*row 1, subject late"):
        predict_typical_values(MODEL.build_spec(), table)


@pytest.mark.parametrize("solver", SOLVERS)
def test_gradient_is_finite_at_every_tie(solver):
    density_and_gradient = compute_density_near_inits(
        MODEL.build_spec(**SOLVERS[solver]),
        build_event_table(solver),
        np.zeros((1, len(MODEL.columns))),
    )
    assert all(np.isfinite(values).all() for values in density_and_gradient)


@pytest.mark.parametrize(
    "rows",
    [
        *(
            make_subject(make_oral_dose(0), make_sample(1), make_sample(2, CL=2), LAG1=lag)
            for lag in (0.9, 1.1)
        ),
        *(make_equal_rate_subject(0.05 * (1 + gap)) for gap in (0, 1e-9, -1e-9)),
    ],
)
def test_gradient_with_a_lag_across_a_change_and_at_equal_rates(rows):
    assert_gradient_matches_differences(MODEL.build_spec(), build_table({"a": rows}, MODEL))


@pytest.mark.parametrize("error", ["lognormal(0.2)", "proportional(0.2)"])
def test_zero_prediction_is_rejected_before_sampling(tmp_path, error):
    spec = ORAL.build_spec(observations={"y": {"prediction": "central / v", "error": error}})
    table = build_table(
        {"a": make_subject(make_oral_dose(0), make_sample(0, DV=0.74), make_sample(1))}
    )
    with pytest.raises(DataError, match=r"(?s)combined.*row 2, subject a"):
        stangen.fit(spec, tmp_path / "fit", data=table)


@pytest.mark.parametrize("solver", SOLVERS)
def test_turnover_starts_at_each_subjects_first_record_and_resolves_an_isolated_peak(solver):
    structure = TURNOVER.add_modifiers()
    subjects = {
        "late": make_subject(make_sample(3, 10), make_sample(30, 10)),
        "early": make_subject(make_sample(-1, 10), make_sample(30, 10)),
        "gap": make_subject(make_oral_dose(0), make_sample(672), KOUT=0.002),
    }
    predicted = predict_typical_values(
        structure.build_spec(**SOLVERS[solver]), build_table(subjects)
    )
    assert predicted[:4] == pytest.approx(10, rel=1e-6)
    expected = oracle.predict_rows(structure.system, build_table(subjects))[5]
    assert 10 - expected > 0.1
    assert 10 - predicted[5] == pytest.approx(10 - expected, rel=1e-3)


LIMITS = [{"when": "SIDE == -1", "below": "LIMIT"}, {"when": "SIDE == 1", "above": "LIMIT"}]
EXTREMES = INTRAVENOUS.build_spec(
    observations={
        "log": {"when": "DVID == 1", "prediction": "central / v", "error": "lognormal(1)"},
        "hill": {
            "when": "DVID == 2",
            "prediction": "hill_curve(central / v, cl, 1.5 * cl)",
            "error": "additive(1)",
        },
        "tail": {
            "when": "DVID == 3",
            "prediction": "central / v",
            "error": "additive(1)",
            "censored": LIMITS,
        },
    }
)


def compute_extreme_density(distance):
    """The prediction of 10 lies this many SDs on the wrong side of each limit."""
    rows = make_subject(
        make_sample(0, DVID=2),
        make_dose(0, CMT=1),
        make_sample(0, DVID=3, SIDE=-1, LIMIT=10 - distance),
        make_sample(0, DVID=3, SIDE=1, LIMIT=10 + distance),
        make_sample(1, DVID=3),
        make_sample(2000 * np.log(2) / 0.1, DVID=1),
        make_sample(20_000, DVID=2),
    )
    return compute_density_near_inits(EXTREMES, build_table({"a": rows}), np.zeros((1, 2)))


def test_underflow_hill_at_zero_and_censored_tails_keep_a_finite_gradient():
    (far, gradient), (at_limit, _) = compute_extreme_density(40), compute_extreme_density(0)
    assert np.isfinite(gradient).all()
    assert (far - at_limit) / 2 + np.log(0.5) == pytest.approx(-804.6084, abs=1e-4)
