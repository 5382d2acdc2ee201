"""The sums of exponentials of `regimens`, against adaptive nodes of the generated program."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from stangen import resources
from stangen.analysis.draws import isolate_prediction
from stangen.analysis.prediction.formulas import EXPOSURE_QUANTITIES, Formula
from stangen.analysis.regimens import population, scenarios, simulation
from stangen.analysis.regimens.schedules import is_dose_proportional
from stangen.analysis.regimens.schema import read_regimens_file
from stangen.analysis.regimens.superposition import SuperpositionSolver
from stangen.commands.inputs import load_model
from stangen.dataset.reader import read_records
from stangen.dataset.table import read_table
from stangen.inference.inits import build_initial_population


def load_example(name, overrides=()):
    return load_model(
        resources.get_resource_directory("examples") / f"{name}.yaml", (), overrides, None
    )


def simulate_regimen(model, endpoint, regimen, threshold):
    fitted, isolated = read_records(model), isolate_prediction(model, endpoint)
    table = population.select_subjects(
        population.tabulate_fitted_subjects(model, fitted), np.arange(10)
    )
    _, root = read_regimens_file(
        {"regimens": {"a": regimen}, "endpoint": f"time_above({threshold})"}
    )
    names = population.create_namespace(isolated, table, EXPOSURE_QUANTITIES)
    thresholds = Formula.from_node(root.entries["endpoint"], names).thresholds
    selected = scenarios.build_scenarios(isolated, fitted, table, root.get_section("regimens"), [])
    draws = {name: np.repeat(x, 10) for name, x in build_initial_population(model).items()}
    rng = np.random.default_rng(0)
    (exposure,) = scenarios.iter_scenario_exposures(
        isolated, fitted, selected, thresholds, draws, rng
    )
    return exposure.get_metrics(slice(None), slice(None))


STEADY = {"amount": 100, "interval": 24, "doses": "steady_state"}
LOADING = {"amount": 300, "interval": 8, "doses": 2, "compartment": "central", "duration": 2}
SLOW = pytest.mark.validation


@pytest.mark.parametrize(
    ("name", "overrides", "endpoint", "regimen", "threshold"),
    [
        ("somatrogon", [], 0, {"amount": "0.66 * WT", "interval": 168, "doses": 3}, 20),
        ("oral_three", [], 0, [LOADING, STEADY | {"doses": 2, "compartment": "depot"}], 1),
        pytest.param("zero_order", [], 0, STEADY, 1, marks=SLOW),
        pytest.param("somatrogon", [], 0, STEADY, 5000, marks=SLOW),
        pytest.param("parent_metabolite", [], 1, STEADY, 0.5, marks=SLOW),
        pytest.param("iv_two", [], 0, STEADY | {"duration": 24}, 0.8, marks=SLOW),
        pytest.param(
            "iv_one",
            ["compartments.central.lag=V / 20", "compartments.central.bioavailability=0.6"],
            0,
            STEADY | {"duration": 3},
            0.5,
            marks=SLOW,
        ),
    ],
)
def test_metrics_agree_with_the_program(monkeypatch, name, overrides, endpoint, regimen, threshold):
    model = load_example(name, overrides)
    with monkeypatch.context() as patch:
        patch.delattr(simulation, "sample_curves")  # a fallback to the program would fail
        actual = simulate_regimen(model, endpoint, regimen, threshold)
    monkeypatch.setattr(SuperpositionSolver, "is_applicable", False)
    expected = simulate_regimen(model, endpoint, regimen, threshold)
    for metric in ("AUC", "Cavg", "Cmax", "Ctrough"):
        assert_allclose(actual[metric], expected[metric], rtol=0.002, err_msg=metric)
    length = expected["AUC"] / expected["Cavg"]
    time_above = actual[name := f"time_above({threshold})"]
    assert np.ptp(time_above) > 0
    assert_allclose(time_above / length, expected[name] / length, atol=0.005)
    is_peaked = expected["Cmax"] > 1.01 * expected["Cavg"]
    assert_allclose(actual["Tmax"][is_peaked], expected["Tmax"][is_peaked], rtol=0.02, atol=0.02)


def test_a_lag_beyond_the_interval_falls_back_to_the_program():
    regimen = {"amount": 100, "interval": 12, "doses": 3}
    lagged = simulate_regimen(
        load_example("iv_one", ["compartments.central.lag=12"]), 0, regimen, 1
    )
    expected = simulate_regimen(load_example("iv_one"), 0, regimen | {"doses": 2}, 1)
    assert_allclose(lagged["AUC"], expected["AUC"], rtol=0.002)


@pytest.mark.parametrize(
    ("name", "overrides", "endpoint", "expected"),
    [
        ("oral_two", [], 0, True),
        ("inhibit_loss", [], 0, True),
        ("inhibit_loss", [], 1, False),
        ("michaelis_menten", [], 0, False),
        ("iv_one", ["compartments.central.bioavailability=1 / (1 + AMT / 50)"], 0, False),
        ("iv_one", ["compartments.central.initial=5"], 0, False),
        ("iv_one", ["observations.concentration.prediction=1 + central / V"], 0, False),
    ],
)
def test_only_proportional_models_are_scaled_by_dose(name, overrides, endpoint, expected):
    model = isolate_prediction(load_example(name, overrides), endpoint)
    assert is_dose_proportional(model) is expected


@SLOW
@pytest.mark.parametrize("name", ["mixture", "pooled_studies", "truncated"])
def test_classes_groups_and_truncation_agree_with_the_program(monkeypatch, name):
    model = load_example(name)
    actual = simulate_regimen(model, 0, STEADY, 1)
    monkeypatch.setattr(SuperpositionSolver, "is_applicable", False)
    assert_allclose(actual["AUC"], simulate_regimen(model, 0, STEADY, 1)["AUC"], rtol=0.002)


def test_a_renamed_covariate_goes_by_either_name():
    model = load_example("oral_one", ["data.columns.WT=Weight"])
    table = read_table(pd.DataFrame({"WT": [70]}), [])
    _, root = read_regimens_file(
        {"population": {"set": {"Weight": "Weight / 2"}}, "regimens": {"a": STEADY}}
    )
    table = population.apply_settings(
        model, table, root.entries["population"].get_section("set"), None
    )
    assert [(column.header, column.numbers[0]) for column in table.columns] == [("WT", 35)]
