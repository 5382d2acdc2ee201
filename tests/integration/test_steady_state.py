"""Steady states of compartments with no closed form, which are solved as an equation."""

import json

import numpy as np
import pandas as pd
import pytest
import stanli
from ruamel.yaml import YAML
from scipy.optimize import brentq

import stangen
from stangen.errors import StangenError
from tests.helpers import oracle
from tests.helpers import structures as s
from tests.helpers.paths import DATA_DIRECTORY
from tests.helpers.predictions import predict_row_batches, predict_typical_values
from tests.helpers.stiff import build_dosed_rows

CASE = DATA_DIRECTORY / "cases" / "saturated_ss"
SPEC = CASE / "spec.yaml"


def compute_trough(dose, km=4):
    """A day eliminates the dose: km log(peak / trough) + peak - trough = VM / V."""
    return dose / 50 / np.expm1((500 - dose) / 50 / km)


def build_trough_rows(*doses):
    rows = [build_dosed_rows([1], AMT=dose, SS=1, II=1).assign(ID=dose) for dose in doses]
    return pd.concat(rows, ignore_index=True)


@pytest.mark.parametrize("km", [4, 0.1], ids=["explicit", "stiff"])
def test_troughs_are_exact_up_to_99_percent_of_the_maximal_rate(km):
    doses = np.array([450, 475, 485, 495])
    overrides = [f"parameters.KM.init={km}"]
    table = stangen.simulate(
        SPEC, data=build_trough_rows(*doses), typical=True, overrides=overrides
    )
    np.testing.assert_allclose(table.PRED[1::2], compute_trough(doses, km), rtol=1e-4)


@pytest.mark.parametrize("dose", [500.5, 520])
def test_a_dose_above_the_maximal_rate_is_rejected(dose):
    with pytest.raises(StangenError, match="has no steady state"):
        predict_typical_values(SPEC, build_trough_rows(dose))


def test_a_constant_infusion_reaches_its_equilibrium():
    table = build_dosed_rows([0], AMT=0, RATE=485, SS=1).assign(ID=1)
    assert predict_typical_values(SPEC, table)[1] == pytest.approx(4 * 485 / 15, rel=1e-6)


def test_a_conserved_total_keeps_its_initial_value():
    spec = {
        "compartments": {
            "drug": {"derivative": "-K * drug"},
            "receptor": {"initial": 3, "derivative": "0.2 * bound - 0.1 * drug * receptor"},
            "bound": {"derivative": "0.1 * drug * receptor - 0.2 * bound"},
        },
        "parameters": {"K": {"lower": 0, "init": 0.5}},
        "observations": {"y": {"prediction": "bound", "error": "additive(1)"}},
        "priors": {"K": "normal(0, 1)"},
    }
    table = build_dosed_rows([0], AMT=0, RATE=2, SS=1).assign(ID=1)
    expected = brentq(lambda bound: 0.1 * 4 * (3 - bound) - 0.2 * bound, 0, 3)
    assert predict_typical_values(spec, table)[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "structure",
    [s.TURNOVER, pytest.param(s.SATURABLE, marks=pytest.mark.validation)],
    ids=lambda value: value.name,
)
def test_steady_states_among_other_records_match_the_oracle(structure):
    values = {name: np.mean(s.RANGES[name]) for name in structure.columns}
    first = build_dosed_rows([1, 7], AMT=40, II=8, SS=1, RATE=0)
    overlapping = build_dosed_rows([2, 30], AMT=60, II=6, SS=1, RATE=8)
    later = overlapping.assign(TIME=overlapping.TIME + 10)
    unrelated = build_dosed_rows([3], AMT=20, II=0, SS=0, RATE=0).assign(ID=2)
    table = pd.concat([first.assign(ID=1), later.assign(ID=1), unrelated], ignore_index=True)
    table = table.assign(CMT=table.EVID, **values)
    np.testing.assert_allclose(
        predict_typical_values(structure.build_spec(), table),
        oracle.predict_rows(structure.system, table),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("threading", [False, True])
def test_rows_with_no_steady_state_are_predicted_by_a_program_that_has_them(threading):
    single_dose = build_dosed_rows([0], AMT=100, SS=0, II=0).assign(ID=1)
    table = pd.concat([single_dose, build_trough_rows(450)], ignore_index=True)
    spec = YAML(typ="safe").load(SPEC) | {"threading": threading, "random_effects": []}
    del spec["data"], spec["priors"]["omega_VM"]
    predicted = np.concatenate(predict_row_batches(spec, table, [[1], [1, 3]]))
    np.testing.assert_allclose(predicted, [2, 2, compute_trough(450)], rtol=1e-6)


def run_rendered_program(spec, table):
    """Return the predictions at the inits, from the files of `render --with-data` alone."""
    code, data, inits = stangen.render(spec, data=table, with_data=True).values()
    data = json.dumps(json.loads(data) | {"save_rows": 1})
    model = stanli.bridgestan_model(mir=stanli.stan_to_mir(code), data=data)
    position = model.param_unconstrain_json(inits)
    values = model.param_constrain(position, include_gq=True, rng=model.new_rng(1))
    return values[[name.startswith("ipred") for name in model.param_names(include_gq=True)]]


def test_rendered_program_solves_the_steady_states_and_rejects_the_one_that_does_not_exist():
    table = pd.read_csv(CASE / "render.csv", na_values=".")
    predicted = run_rendered_program(SPEC, table[table.ID < 3])
    np.testing.assert_allclose(predicted, table.EXPECTED[[1, 3]], rtol=1e-5)
    with pytest.raises(RuntimeError, match="has no steady state"):
        run_rendered_program(SPEC, table)


def test_render_refines_a_grid_that_misses_an_oscillation():
    spec = {
        "compartments": {"x": {"derivative": "A * cos(40 * t) + 1"}},
        "parameters": {"A": {"init": 100}},
        "observations": {"y": {"prediction": "x", "error": "additive(1)"}},
        "priors": {"A": "normal(0, 100)"},
    }
    time = np.array([0, 2.0, 4.0])
    predicted = run_rendered_program(spec, pd.DataFrame({"ID": 1, "TIME": time, "DV": 1}))
    np.testing.assert_allclose(predicted, 100 * np.sin(40 * time) / 40 + time, rtol=1e-3)


@pytest.mark.validation
def test_trial_near_saturation_converges(tmp_path):
    fit = stangen.fit(SPEC, tmp_path / "fit", data=CASE / "trial.csv", seed=1)
    assert fit.converged
    assert fit.summary.q5["VM"] < 500 < fit.summary.q95["VM"]
