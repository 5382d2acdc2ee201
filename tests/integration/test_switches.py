"""Discontinuous derivatives, against a reference that integrates between the known switch times."""

import subprocess
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import stangen
from stangen.errors import DataError, StangenError
from stangen.runtime.cmdstan.toolchain import find_toolchain
from tests.helpers.paths import DATA_DIRECTORY
from tests.helpers.predictions import assert_gradient_matches_differences, predict_typical_values
from tests.helpers.torsten_signatures import add_torsten_declarations

CASES = DATA_DIRECTORY / "cases"
VALUES = {"CL": 2.0, "KA": 0.8, "EXTRA": 25.0, "SHIFT": 1.0, "MEAL": 3.0}
WINDOW = "(t > ON * SHIFT and t <= OFF * SHIFT)"
MEAL = "(1 if abs(tad - MEAL) < HALF else 0)"
RAMP = "min(max(t - ON * SHIFT, 0), 2)"


def build_spec(kind, is_estimated, method="auto"):
    """An oral model with a window on t in its clearance, and one on tad in its absorption."""
    clearance = f"CL + EXTRA * {WINDOW}" + f" + 4 * {RAMP} / (1 + central)" * (kind == "nonlinear")
    compartments = {
        "depot": {"flows": {"central": f"KA * (1 + 5 * {MEAL})"}},
        "central": {"volume": 30, "clearance": clearance},
        "response": {"derivative": f"central * {WINDOW} + {RAMP} - 0.2 * response"},
    }
    estimated = VALUES if is_estimated else ["CL", "KA", "EXTRA"]
    return {
        "compartments": compartments,
        "parameters": VALUES | {name: {"lower": 0, "init": VALUES[name]} for name in estimated},
        "priors": dict.fromkeys(estimated, "normal(0, 100)"),
        "observations": {
            "y": {
                "prediction": "response" if kind == "turnover" else "central",
                "error": "additive(1)",
            }
        },
        "solver": {"method": method},
    }


def draw_table(seed):
    """Windows from a minute to a day wide, which may start at a record or outside the data."""
    rng, subjects = np.random.default_rng(seed), []
    for subject in range(1, 9):
        samples = np.sort(np.append(rng.uniform(0.5, 60, 3).round(1), 60))
        start = rng.choice([rng.uniform(-5, 62), rng.uniform(0, 40), samples[0]])
        table = pd.DataFrame({"ID": subject, "TIME": [0, *samples], "DV": [None, 1, 2, 3, 4]})
        table[["AMT", "II", "ADDL"]] = 0
        table.loc[0, ["AMT", "II", "ADDL"]] = 100, rng.choice([8, 24]), 2
        window = {"ON": start, "OFF": start + 10 ** rng.uniform(-1.8, 1.4)}
        subjects.append(table.assign(**window, HALF=10 ** rng.uniform(-2, 0.6)))
    return pd.concat(subjects, ignore_index=True)


def integrate_piecewise(kind, subject):
    first = subject.iloc[0]
    doses = first.II * np.arange(first.ADDL + 1)
    meals = np.add.outer(doses + VALUES["MEAL"], [-first.HALF, first.HALF]).ravel()
    times = np.unique([*subject.TIME, *doses, *meals, first.ON, first.ON + 2, first.OFF])
    amounts, predictions = np.zeros(3), {}

    def compute_derivative(t, y, midpoint):
        is_on = first.ON < midpoint < first.OFF
        is_meal = abs(midpoint - doses[doses < midpoint].max() - VALUES["MEAL"]) < first.HALF
        ramp = np.clip(t - first.ON, 0, 2)
        absorbed = VALUES["KA"] * (1 + 5 * is_meal) * y[0]
        clearance = VALUES["CL"] + VALUES["EXTRA"] * is_on
        clearance += 4 * ramp / (1 + y[1]) * (kind == "nonlinear")
        return [-absorbed, absorbed - clearance / 30 * y[1], y[1] * is_on + ramp - 0.2 * y[2]]

    for start, end in pairwise(times[(times >= 0) & (times <= 60)]):
        amounts[0] += first.AMT * (start in doses)
        options = {"args": [(start + end) / 2], "rtol": 1e-11, "atol": 1e-14}
        amounts = solve_ivp(compute_derivative, (start, end), amounts, "DOP853", **options).y[:, -1]
        predictions[end] = amounts[2 if kind == "turnover" else 1]
    return [predictions[time] for time in subject.TIME[1:]]


def assert_matches_reference(spec, kind, seed):
    table = draw_table(seed)
    expected = [integrate_piecewise(kind, subject) for _, subject in table.groupby("ID")]
    predicted = predict_typical_values(spec, table)[table.AMT == 0]
    np.testing.assert_allclose(predicted, np.ravel(expected), rtol=1e-5, atol=1e-8)


SOLVERS = [("linear", "auto"), ("turnover", "auto"), ("nonlinear", "auto"), ("nonlinear", "rk45")]


@pytest.mark.parametrize("is_estimated", [False, True])
@pytest.mark.parametrize(("kind", "method"), SOLVERS)
def test_random_windows_match_piecewise_integration(kind, method, is_estimated):
    for seed in range(4):
        assert_matches_reference(build_spec(kind, is_estimated, method), kind, seed)


@pytest.mark.parametrize(("kind", "method"), SOLVERS)
def test_gradient_in_estimated_switch_times_matches_finite_differences(kind, method):
    table = draw_table(10)
    # The density has a kink where a switch meets a record.
    table[["ON", "OFF"]] += 0.013
    spec = build_spec(kind, True, method)
    spec["solver"] |= {"rel_tol": 1e-11, "abs_tol": 1e-12} if method != "auto" else {}
    assert_gradient_matches_differences(spec, table, step=1e-6)


@pytest.mark.parametrize("is_estimated", [False, True])
def test_linear_model_keeps_its_closed_form(is_estimated):
    text = stangen.check(build_spec("linear", is_estimated))
    assert "depot, central: sums of exponentials" in text


def test_dialysis_window_gives_one_result_wherever_it_lies():
    table = pd.read_csv(CASES / "switch_window/data.csv")
    shifted = [table.assign(ID=start, HDON=start, HDOFF=start + 4) for start in range(4, 68, 4)]
    shifted = pd.concat(shifted, ignore_index=True)
    np.testing.assert_allclose(
        predict_typical_values(CASES / "switch_window/spec.yaml", shifted), shifted.EXPECTED
    )


def integrate_dialysis_posterior(table):
    """The posterior mean of CL in switch_window, by a grid sum over its closed form."""
    axes = [(0.02, 0.8, 40), (54, 67, 30), (0, 14, 60), (0.05, 0.14, 20)]
    cl, v, cld, sigma = np.meshgrid(*(np.linspace(*axis) for axis in axes), sparse=True)
    log_density = stats.lognorm.logpdf(cl, 1, scale=0.3) + stats.lognorm.logpdf(v, 1, scale=60)
    log_density = log_density + stats.norm.logpdf(cld, 8, 4) + stats.norm.logpdf(sigma, 0, 0.5)
    for row in table.dropna(subset="DV").itertuples():
        dialysis_time = np.clip(row.TIME, row.HDON, row.HDOFF) - row.HDON
        residual = np.log(row.DV * v / 1000) + (cl * row.TIME + cld * dialysis_time) / v
        log_density -= 0.5 * (residual / sigma) ** 2 + np.log(sigma)
    weight = np.exp(log_density - log_density.max())
    return (weight * cl).sum() / weight.sum()


def test_fit_with_a_dialysis_window_recovers_the_clearance(tmp_path):
    case = CASES / "switch_window"
    fit = stangen.fit(case / "spec.yaml", tmp_path / "fit", data=case / "fit_44h.csv", seed=1)
    assert fit.converged
    expected = integrate_dialysis_posterior(pd.read_csv(case / "fit_44h.csv", na_values="."))
    assert fit.summary.loc["CL", "mean"] == pytest.approx(expected, abs=0.01)
    assert fit.summary.loc["CL", "q5"] < 0.3 < fit.summary.loc["CL", "q95"]  # the true value


def test_switch_on_tad_matches_its_expected_values():
    table = pd.read_csv(CASES / "switch_tad/data.csv")
    np.testing.assert_allclose(
        predict_typical_values(CASES / "switch_tad/spec.yaml", table), table.EXPECTED
    )


def test_steady_state_with_a_switch_on_tad_equals_a_long_dose_series():
    table = pd.DataFrame({"TIME": [0, 3, 6.2, 20], "AMT": [100, 0, 0, 0], "II": [24, 0, 0, 0]})
    table = table.assign(ID=1, MEAL=6)
    steady = table.assign(SS=[1, 0, 0, 0])
    repeated = table.assign(ADDL=[60, 0, 0, 0], TIME=table.TIME + 60 * 24 * (table.AMT == 0))
    spec = CASES / "switch_tad/spec.yaml"
    np.testing.assert_allclose(
        predict_typical_values(spec, steady)[1:],
        predict_typical_values(spec, repeated)[1:],
        rtol=1e-6,
    )


def test_rate_that_is_negative_only_between_records_is_rejected():
    with pytest.raises(StangenError, match="clearance of central is below 0"):
        stangen.simulate(CASES / "negative_rate/spec.yaml", typical=True)


@pytest.mark.parametrize("method", ["auto", "rk45"])
def test_smooth_rate_that_is_negative_only_between_records_is_rejected(method):
    spec = {
        "compartments": {"central": {"flows": {"out": "K * (1 + DEPTH * sin(t / 4))"}}},
        "parameters": {"K": {"lower": 0, "init": 0.1}},
        "priors": {"K": "normal(0, 1)"},
        "observations": {"y": {"prediction": "central", "error": "additive(1)"}},
        "solver": {"method": method},
    }
    table = pd.DataFrame({"ID": 1, "TIME": [0, 2, 26], "AMT": [100, 0, 0]})
    expected = 100 * np.exp(-0.1 * (table.TIME + 0.5 * 4 * (1 - np.cos(table.TIME / 4))))
    np.testing.assert_allclose(
        predict_typical_values(spec, table.assign(DEPTH=0.5)), expected, rtol=1e-6
    )
    with pytest.raises(StangenError, match="flow from central to out is below 0"):
        predict_typical_values(spec, table.assign(DEPTH=1.5))


def test_time_above_a_threshold_includes_a_brief_excursion():
    spec = {
        "compartments": {
            "depot": {"flows": {"central": 1}},
            "central": {"flows": {"out": "K"}},
            "time_above": {"derivative": "central > LIMIT"},
        },
        "parameters": {"K": {"lower": 0, "init": 0.5}},
        "priors": {"K": "normal(0, 1)"},
        "observations": {"y": {"prediction": "time_above", "error": "additive(1)"}},
    }
    peak_time, limits = 2 * np.log(2), [5, 45, 49.9, 49.999]  # the peak is 50

    def compute_excess(t, limit):
        return 200 * (np.exp(-0.5 * t) - np.exp(-t)) - limit

    expected = [
        brentq(compute_excess, peak_time, 48, limit) - brentq(compute_excess, 0, peak_time, limit)
        for limit in limits
    ]
    table = pd.DataFrame({"ID": np.repeat(range(4), 2), "TIME": [0, 48] * 4, "AMT": [100, 0] * 4})
    predicted = predict_typical_values(spec, table.assign(LIMIT=np.repeat(limits, 2)))[1::2]
    np.testing.assert_allclose(predicted, expected, atol=1e-4)


@pytest.mark.parametrize("guard", ["max(central, 0)", "max(central, 1e-12)", "(central > 0)"])
def test_sign_guard_keeps_the_fixed_step_solver(guard):
    spec = build_spec("turnover", False)
    spec["compartments"]["response"]["derivative"] = f"{guard} - 0.2 * response"
    assert "Gauss-Legendre" in stangen.check(spec)


def test_dose_history_of_one_compartment_ignores_other_routes(tmp_path):
    case = CASES / "dose_compartment"
    with pytest.raises(DataError, match=r"reads last_dose.*last_dose\(depot\)"):
        mixed = pd.DataFrame({"ID": 1, "TIME": [0, 1, 2], "AMT": [200, 100, 0], "CMT": [1, 2, 2]})
        stangen.check(case / "spec.yaml", data=mixed.assign(DV=[None, None, 1]))
    text = (case / "spec.yaml").read_text().replace("tad", "tad(depot)")
    (tmp_path / "spec.yaml").write_text(text.replace("last_dose", "last_dose(depot)"))
    predicted = predict_typical_values(tmp_path / "spec.yaml", case / "data.csv")[1:]
    np.testing.assert_allclose(predicted, [6.0929, 3.6587, 0.6048], atol=1e-4)


@pytest.mark.parametrize("is_estimated", [False, True])
@pytest.mark.parametrize(("kind", "method"), SOLVERS)
def test_torsten_program_with_switches_passes_type_checking(kind, method, is_estimated, tmp_path):
    spec = build_spec(kind, is_estimated, method) | {"name": "switches"}
    files = stangen.render(spec, data=draw_table(0), target="torsten", with_data=True)
    (tmp_path / "model.stan").write_text(add_torsten_declarations(files["switches.stan"]))
    command = [find_toolchain().stanc, "--allow-undefined", tmp_path / "model.stan"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_rate_that_a_state_makes_negative_between_records_is_rejected():
    spec = {
        "compartments": {"central": {"flows": {"out": "K * (LIMIT - central) / 200"}}},
        "parameters": {"K": {"lower": 0, "init": 0.1}},
        "priors": {"K": "normal(0, 1)"},
        "observations": {"y": {"prediction": "1 + central", "error": "additive(1)"}},
    }
    table = pd.DataFrame({"ID": 1, "TIME": [0, 2, 6], "AMT": [100, 0, 0]})
    expected = 1 + 200 / (1 + np.exp(0.1 * table.TIME))
    np.testing.assert_allclose(
        predict_typical_values(spec, table.assign(LIMIT=200)), expected, rtol=1e-6
    )
    with pytest.raises(StangenError, match="flow from central to out is below 0"):
        predict_typical_values(spec, table.assign(LIMIT=90))
