"""Savic's transit model with any count, against convolution and against chains of compartments."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import quad, solve_ivp

import stangen
from stangen.dataset.reader import read_records
from stangen.errors import DataError, SpecError, StangenError
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import build_initial_population
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers import oracle
from tests.helpers import structures as s
from tests.helpers.densities import compute_densities
from tests.helpers.predictions import (
    assert_gradient_matches_differences,
    predict_on_initial_grid,
    predict_typical_values,
)
from tests.helpers.runtimes import parametrize_runtimes
from tests.helpers.schedules import generate_random_table

KA, KE = 1.3, 0.2
TIMES = [0.05, 0.5, 1.9, 2.2, 5, 13, 30]
EVENTS = ("bolus", "addl", "ss", "ss2", "reset")


def build_spec(count="N * COUNT", mean_time="M * MTT", compartments=None, **keys):
    transit = {"transit": {"count": count, "mean_time": mean_time}}
    compartments = compartments or {
        "depot": {"flows": {"central": KA}},
        "central": {"flows": {"out": KE}},
    }
    first = next(iter(compartments))
    return {
        "compartments": compartments | {first: compartments[first] | transit},
        "parameters": {name: {"lower": 0, "init": 1} for name in "NM"},
        "priors": dict.fromkeys("NM", "normal(1, 1)"),
        "observations": {"y": {"prediction": [*compartments][-1], "error": "additive(1)"}},
    } | keys


def build_table(subjects, times=TIMES, **dose):
    """`subjects` holds each one's count and mean time."""
    rows = [
        {"ID": number, "TIME": time, "COUNT": count, "MTT": mean_time} | cells
        for number, (count, mean_time) in enumerate(subjects)
        for time, cells in [(0, {"AMT": 100} | dose), *((time, {"DV": 1}) for time in times)]
    ]
    return pd.DataFrame(rows)


def convolve_dose(time, count, mean_time):
    """The amount in the central compartment after a dose of 100."""
    delay = stats.gamma(count + 1, scale=mean_time / (count + 1))
    log_scale = delay.logpdf(mean_time) + count + 1

    def compute_integrand(x):
        density = np.exp(log_scale + count * np.log(x / mean_time) - (count + 1) * x / mean_time)
        return density * KA / (KA - KE) * (np.exp(-KE * (time - x)) - np.exp(-KA * (time - x)))

    start, end = delay.ppf(1e-15), min(time, delay.isf(1e-15))
    return 100 * quad(compute_integrand, start, end, epsrel=1e-9)[0] if end > start else 0


def convolve_doses(table, dose_times):
    return [
        sum(convolve_dose(row.TIME - time, row.COUNT, row.MTT) for time in dose_times)
        for row in table[table.DV.notna()].itertuples()
    ]


def assert_predictions(spec, table, expected, runtime="stanli"):
    predicted = predict_typical_values(spec, table, runtime)[table.DV.notna()]
    np.testing.assert_allclose(predicted, expected, rtol=1e-5, atol=1e-7)


SUBJECTS = [(0.05, 2), (0.5, 2), (2.7, 0.3), (7.4, 9), (100, 2)]
SCHEDULES = {
    "single": ({}, [0]),
    "overlapping": ({"II": 4, "ADDL": 2}, [0, 4, 8]),
    "steady state": ({"II": 12, "SS": 1}, range(0, -150, -12)),
}


def mark_validation(*values):
    return pytest.param(*values, marks=pytest.mark.validation)


@pytest.mark.parametrize(
    "schedule", [mark_validation("single"), "overlapping", mark_validation("steady state")]
)
@pytest.mark.parametrize("method", ["auto", mark_validation("rk45"), mark_validation("bdf")])
def test_predictions_match_convolution(schedule, method):
    dose, dose_times = SCHEDULES[schedule]
    table = build_table(SUBJECTS, **dose)
    solver = {"method": method} | ({} if method == "auto" else {"rel_tol": 1e-9, "abs_tol": 1e-11})
    assert_predictions(build_spec(solver=solver), table, convolve_doses(table, dose_times))


@pytest.mark.parametrize("count", [2.5, 150])
def test_a_constant_count_that_no_chain_represents(count):
    table = build_table([(count, 2)])
    assert_predictions(build_spec(count, 2), table, convolve_doses(table, [0]))


def integrate_model(table, derivative, initial):
    """The last state, with the input of one dose added to the first."""
    results = []
    for _, rows in table[table.DV.notna()].groupby("ID"):
        shape, mean_time = rows.COUNT.iloc[0] + 1, rows.MTT.iloc[0]
        delay = stats.gamma(shape, scale=mean_time / shape)
        inlet = 100 * np.eye(len(initial))[0]

        # The states exclude the cumulative input, so that no step can miss it.
        def compute_slopes(time, x, delay=delay, inlet=inlet):
            return derivative(*(x + inlet * delay.cdf(time)))

        solution = solve_ivp(
            compute_slopes, (0, TIMES[-1]), initial, "LSODA", TIMES, rtol=1e-10, atol=1e-11
        )
        results += [*(solution.y + np.outer(inlet, delay.cdf(TIMES)))[-1]]
    return results


NONLINEAR_MODELS = {
    "saturable": (
        {"central": {"derivative": "-9 * central / (15 + central)"}},
        lambda central: [-9 * central / (15 + central)],
        [0],
    ),
    "turnover": (
        {
            "central": {"flows": {"out": KE}},
            "response": {"derivative": "5 / (1 + central / 3) - 0.5 * response", "initial": 10},
        },
        lambda central, response: [-KE * central, 5 / (1 + central / 3) - 0.5 * response],
        [0, 10],
    ),
    "stiff": (
        {"depot": {"flows": {"central": 3000}}, "central": {"derivative": "-0.01 * central^2"}},
        lambda depot, central: [-3000 * depot, 3000 * depot - 0.01 * central**2],
        [0, 0],
    ),
}


@pytest.mark.parametrize("name", NONLINEAR_MODELS)
def test_the_input_drives_a_nonlinear_model(name):
    compartments, *system = NONLINEAR_MODELS[name]
    spec = build_spec(compartments=compartments, solver={"rel_tol": 1e-9, "abs_tol": 1e-11})
    table = build_table([(0.3, 2), (100, 2)])
    assert_predictions(spec, table, integrate_model(table, *system))


def test_rosenbrock_steps_follow_the_input():
    compartments, *system = NONLINEAR_MODELS["stiff"]
    spec, table = build_spec(compartments=compartments), build_table([(4.5, 2)], TIMES)
    table = table.assign(DV=table.DV.where(table.TIME > 0))
    assert "Rosenbrock" in stangen.check(spec, data=table)
    expected = integrate_model(table, *system)
    np.testing.assert_allclose(predict_on_initial_grid(spec, table), expected, rtol=0.02, atol=0.02)


def predict_subject(spec, table, effect):
    model = replace(lower_spec(load_spec(spec)), runtime_choice="stanli")
    records, effects = read_records(model, table), {"M": np.array([[np.log(effect)]])}
    return evaluate_model(model, records, build_initial_population(model), effects)["ipred"][0]


@pytest.mark.parametrize("ratio", [0.01, 15])
def test_a_pulse_far_from_the_typical_one_is_not_missed(ratio):
    spec = build_spec(random_effects=["M"])
    spec["priors"]["omega_M"] = "normal(0, 1)"
    predicted = predict_subject(spec, build_table([(100, 2)]), ratio)
    expected = convolve_doses(build_table([(100, 2 * ratio)]), [0])
    np.testing.assert_allclose(predicted, expected, rtol=1e-5, atol=1e-7)


def test_a_pulse_that_an_adaptive_solver_could_miss_is_rejected():
    spec = build_spec(random_effects=["M"], solver={"method": "rk45"})
    spec["priors"]["omega_M"] = "normal(0, 1)"
    with pytest.raises(StangenError, match="transit delay is too narrow"):
        predict_subject(spec, build_table([(100, 2)]), 1e-4)


def build_chain_case(modifiers, seed, varying=True, ties=True, subjects=3, **keys):
    """An estimated count of 2, and the oracle's chain of that count."""
    structure = s.TRANSIT.add_modifiers(*modifiers) if modifiers else s.TRANSIT
    table = generate_random_table(structure, seed, subjects, (*EVENTS, "rate"), varying, ties)
    table["MTT"] = table.MTT.clip(1, 8) / 3
    table["RATE"] = table.RATE.where(table.CMT == 2, 0)
    depot = structure.compartments["depot"] | {"transit": {"count": "N", "mean_time": "mtt"}}
    spec = replace(structure, compartments=structure.compartments | {"depot": depot}).build_spec()
    spec["parameters"]["N"], spec["priors"]["N"] = {"lower": 0, "init": 2}, "normal(2, 1)"
    return spec | keys, table, structure.system


@pytest.mark.parametrize(
    ("modifiers", "varying", "carry", "method", "seed"),
    [
        ((), True, "backward", "auto", 10),
        mark_validation(("lag", "bioavailability"), True, "forward", "rk45", 31),
        mark_validation((), False, "forward", "auto", 33),
        mark_validation(("bioavailability",), True, "forward", "auto", 15),
        mark_validation(("lag", "bioavailability"), True, "backward", "auto", 16),
        mark_validation(("lag",), False, "backward", "auto", 5),
    ],
)
def test_an_integer_count_matches_the_chain(modifiers, varying, carry, method, seed):
    solver = {"method": method, "rel_tol": 1e-9, "abs_tol": 1e-11}
    keys = {"data": {"carry": carry}, "solver": solver}
    spec, table, system = build_chain_case(modifiers, seed, varying, **keys)
    assert {1, 2} <= set(table.SS[table.CMT == 1])
    predicted = predict_typical_values(spec, table, "stanli")
    expected = oracle.predict_rows(system, table, carry)
    np.testing.assert_allclose(predicted, expected, rtol=1e-5, atol=1e-7)


def test_gradient_matches_finite_differences():
    spec, table, system = build_chain_case(("lag", "bioavailability"), 13, ties=False, subjects=2)
    assert {1, 2} <= set(table.SS[table.CMT == 1])
    spec["parameters"]["N"]["init"] = 0.6
    table["DV"] = np.where(table.EVID == 0, oracle.predict_rows(system, table), 0)
    assert_gradient_matches_differences(spec, table)


def test_a_dose_keeps_the_count_with_which_it_entered():
    table = build_table([(0.7, 2)], II=4, ADDL=1)
    table.loc[table.TIME > 1, "COUNT"] = 12.5
    expected = [convolve_dose(t, 0.7, 2) + convolve_dose(t - 4, 12.5, 2) for t in TIMES]
    assert_predictions(build_spec(), table, expected)


def test_two_compartments_have_their_own_delays():
    slow = {"doses_from": "fast", "flows": {"central": KA}, "bioavailability": 0.25}
    compartments = {
        "fast": {"flows": {"central": KA}, "bioavailability": 0.75},
        "slow": slow | {"transit": {"count": 20.5, "mean_time": 6}},
        "central": {"flows": {"out": KE}},
    }
    expected = [0.75 * convolve_dose(t, 1.5, 1) + 0.25 * convolve_dose(t, 20.5, 6) for t in TIMES]
    assert_predictions(build_spec(compartments=compartments), build_table([(1.5, 1)]), expected)


@pytest.mark.parametrize("dose", [{"RATE": 50}, {"AMT": 0, "RATE": 5, "SS": 1}])
def test_an_infusion_into_the_chain_is_refused(dose):
    with pytest.raises(DataError, match="depot takes no infusions"):
        stangen.check(build_spec(), data=build_table([(2.5, 2)], **dose))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (build_spec(target="torsten"), "Torsten has no solver for Savic's model"),
        (build_spec(compartments={"central": {"duration": 1}}), "`duration` is for infusions"),
        (build_spec(mean_time="M * AMT"), "cannot read a dose's amount"),
        (build_spec(mean_time="M * t"), "`t`"),
        (build_spec(count="N * central"), "the compartment `central`"),
    ],
)
def test_an_unsupported_spec_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        stangen.render(spec)


@parametrize_runtimes
def test_the_threaded_density_is_the_serial_one(runtime):
    spec, table, system = build_chain_case(("lag", "bioavailability"), 16)
    spec["parameters"]["N"]["init"] = 2.6
    table["DV"] = np.where(table.EVID == 0, oracle.predict_rows(system, table), 0)
    expected = compute_densities(spec, data=table, runtime="stanli")
    threads = 2 if runtime == "cmdstan" else 1
    actual = compute_densities(
        spec | {"threading": True}, data=table, runtime=runtime, threads=threads, shards=3
    )
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-9)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-6, atol=1e-6)
