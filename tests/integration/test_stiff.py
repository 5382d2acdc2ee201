"""The Rosenbrock solver, its adapted grid, and the guard that judges it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import stangen
from scripts import simulate_example_data as example_data
from stangen.dataset.reader import read_records
from stangen.inference.evaluation import compute_outputs
from stangen.inference.grid_adaptation import adapt_grid, list_step_ends
from stangen.inference.grid_refinement import measure_posterior_change, refine_grid_until_accurate
from stangen.inference.inits import build_initial_population, build_zero_effects, draw_effects
from stangen.inference.posterior import CompiledPosterior
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import compute_initial_values
from stangen.spec.load import load_spec
from tests.helpers import oracle, stiff
from tests.helpers.predictions import assert_gradient_matches_differences, predict_typical_values
from tests.helpers.stiff import build_dosed_rows, build_occupancy_spec, build_occupancy_system

EXAMPLES = example_data.DATA.parent
OCCUPANCY_TABLE = pd.concat(
    [
        build_dosed_rows([0.3, 1, 5, 13, 40], AMT=100, II=12, ADDL=1, SS=0).assign(ID=1),
        build_dosed_rows([2, 20], AMT=30, II=12, ADDL=0, SS=1).assign(ID=2),
    ],
    ignore_index=True,
)


def build_posterior(spec, table, runtime="stanli"):
    model = replace(lower_spec(load_spec(spec)), runtime_choice=runtime)
    return CompiledPosterior.from_model(model, read_records(model, table))


def predict_on_grid(posterior, level, values=None):
    values = compute_initial_values(posterior.model) | (values or {})
    population = {name: np.array([value], float) for name, value in values.items()}
    effects = build_zero_effects(posterior.model, posterior.records)
    refined = replace(posterior, refinement_level=level)
    return compute_outputs(refined, population, effects)[0]["ipred"][0]


@pytest.mark.parametrize(
    ("subject", "order"), [(1, 2), pytest.param(2, 1, marks=pytest.mark.validation)]
)
def test_forced_stiff_model_matches_the_oracle(subject, order):
    """A fast state that follows a smooth input converges below the method's order of 3."""
    table = OCCUPANCY_TABLE.query(f"ID == {subject}").reset_index(drop=True)
    spec, is_sample = build_occupancy_spec(), table.EVID == 0
    expected = oracle.predict_rows(build_occupancy_system(), table)[is_sample]
    posterior = build_posterior(spec, table)
    assert posterior.model.solver.method == "rosenbrock"
    errors = [np.abs(predict_on_grid(posterior, level) / expected - 1).max() for level in (0, 2)]
    assert errors[1] < min(1e-4, errors[0] / 4**order)
    simulated = predict_typical_values(spec, table, "stanli")[is_sample]
    np.testing.assert_allclose(simulated, expected, rtol=1e-5)


def test_gradient_with_an_estimated_lag_and_a_steady_state_matches_finite_differences():
    assert_gradient_matches_differences(
        build_occupancy_spec(("CL", "KOFF", "KINT", "LAG")), OCCUPANCY_TABLE
    )


@pytest.mark.validation
def test_cmdstan_agrees_with_stanli_on_rosenbrock_and_newton_steps():
    spec = build_occupancy_spec(("CL", "KOFF", "KINT", "LAG")) | {"random_effects": ["CL", "KOFF"]}
    densities = []
    for runtime in ("stanli", "cmdstan"):
        posterior = build_posterior(spec, OCCUPANCY_TABLE, runtime)
        population = build_initial_population(posterior.model, 3)
        rng = np.random.default_rng(0)
        effects = draw_effects(posterior.model, posterior.records, population, rng)
        parameters = posterior.to_stan_parameters(population, effects)
        values, gradients, _ = posterior.sampling_program.compute_log_density(parameters)
        densities.append(np.column_stack([values - values[0], gradients]))
    assert np.isfinite(densities).all()
    np.testing.assert_allclose(*densities, rtol=1e-6, atol=1e-6)


@pytest.mark.validation
@pytest.mark.parametrize(("name", "level"), [("pbpk", 4), ("binding_kinetics", 4)])
def test_library_model_matches_the_oracle(name, level):
    values = example_data.TRUE_VALUES[name] | {"SIGMA": 0, "SIGMA_T": 0}
    rows = example_data.DESIGNS[name](SimpleNamespace(**values), 1, np.random.default_rng(0))
    posterior = build_posterior(EXAMPLES / f"{name}.yaml", rows)
    assert posterior.model.solver.method == "rosenbrock"
    predicted = predict_on_grid(posterior, level, example_data.TRUE_VALUES[name])
    np.testing.assert_allclose(predicted, rows.DV.dropna(), rtol=1e-4)


@pytest.mark.validation
def test_quasi_steady_state_model_matches_an_implicit_reference():
    p = SimpleNamespace(**example_data.TRUE_VALUES["stiff_tmdd"])

    def compute_free(amounts, _=None):
        """The root of free + bound = total, with bound = receptor x free / (KSS + free)."""
        total = amounts[0] / p.V1
        linear = amounts[2] + p.KSS - total
        return 2 * p.KSS * total / (linear + np.sqrt(linear**2 + 4 * p.KSS * total))

    def compute_derivative(amounts, _):
        free = compute_free(amounts)
        bound, exchange = amounts[0] / p.V1 - free, p.Q * (free - amounts[1] / p.V2)
        turnover = p.KSYN - p.KDEG * (amounts[2] - bound) - p.KINT * bound
        return np.array([-p.CL * free - exchange - p.KINT * bound * p.V1, exchange, turnover])

    system = oracle.System(3, {1: [oracle.Route(0)]}, compute_free, derivative=compute_derivative)
    system.initial = lambda _: [0, 0, p.KSYN / p.KDEG]
    table = pd.read_csv(example_data.DATA / "stiff_tmdd.csv", na_values=".").query("ID == 1")
    expected, spec = (
        oracle.predict_rows(system, table)[table.EVID == 0],
        EXAMPLES / "stiff_tmdd.yaml",
    )
    np.testing.assert_allclose(
        predict_on_grid(build_posterior(spec, table), 4), expected, rtol=1e-4
    )
    simulated = predict_typical_values(spec, table)[table.EVID == 0]
    np.testing.assert_allclose(simulated, expected, rtol=1e-5)


def test_only_the_subject_with_a_steep_decline_gets_more_steps():
    spec = {
        "compartments": {"x": {"derivative": "-VM * x / (0.5 + x) - 0.01 * x + 0.5"}},
        "parameters": {"VM": {"lower": 0, "init": 30}},
        "observations": {"y": {"prediction": "x", "error": "lognormal(0.05)"}},
        "priors": {"VM": "normal(30, 5)"},
    }
    subjects = [
        build_dosed_rows([8, 9.5], AMT=dose).assign(ID=number, DV=value)
        for number, (dose, value) in enumerate([(290, 0.5), (0.01, 0.0085)])
    ]
    posterior = build_posterior(spec, pd.concat(subjects).assign(MDV=lambda rows: rows.EVID))
    population = {"VM": np.linspace(29.9, 30.1, 40)}
    adapted = refine_grid_until_accurate(posterior, population, {})
    before, after = (
        np.unique(list_step_ends(p).real, return_counts=True)[1] for p in (posterior, adapted)
    )
    assert adapted.model.solver.method == "rosenbrock"
    assert after[0] > before[0]
    assert after[1] == before[1]


def test_a_subjects_first_step_is_divided_too():
    spec = {
        "compartments": {"x": {"derivative": "-K * x^2"}},
        "parameters": {"K": {"lower": 0, "init": 0.004}},
        "observations": {"y": {"prediction": "x", "error": "additive(0.05)"}},
        "priors": {"K": "normal(0, 1)"},
    }
    posterior = build_posterior(spec, build_dosed_rows([1], AMT=100).assign(ID=1))
    population = {"K": np.linspace(0.0039, 0.0041, 20)}
    adapted = adapt_grid(posterior, population, {}, error_ratio=0.1)
    errors = [abs(predict_on_grid(p, 0)[0] - 100 / 1.4) for p in (posterior, adapted)]
    assert len(list_step_ends(posterior)) == 1
    assert errors[1] < 0.1 * errors[0]


@pytest.mark.validation
def test_a_growth_that_every_implicit_grid_damps_is_found():
    spec = {
        "compartments": {
            "fast": {"derivative": "-1000 * fast^2 - 1000 * fast"},
            "x": {"initial": 1e-12, "derivative": "G * x * (1 - x) - fast * x"},
        },
        "parameters": {"G": {"lower": 0, "init": 5}, "A": {"init": 1}},
        "observations": {"y": {"prediction": "A * x", "error": "additive(0.1)"}},
        "priors": {"G": "normal(5, 1)", "A": "normal(1, 1)"},
    }
    table = build_dosed_rows([1000], AMT=1e-3).assign(ID=1)
    posterior = build_posterior(spec, table)
    population = {"G": np.linspace(4, 6, 20), "A": np.linspace(0.7, 1.3, 20)}
    refined = refine_grid_until_accurate(posterior, population, {}, is_final=True)
    predicted = compute_outputs(refined, population, {})[0]["ipred"]
    np.testing.assert_allclose(predicted[:, 0], population["A"], rtol=1e-3)


@pytest.mark.parametrize(
    ("linear", "quadratic", "noise", "is_accurate"),
    [(0.02, 0, 0, True), (0.04, 0, 0, False), (0, 0.04, 0, False), (0, 0, 0.15, True)],
)
def test_guard_limits_the_change_of_a_normal_posterior(linear, quadratic, noise, is_accurate):
    """Adding a z + b z^2 to the log density moves the mean by a, and the SD by about b."""
    z, unrelated = np.random.default_rng(0).standard_normal((2, 20_000))
    errors = 100 + linear * z + quadratic * z**2 + noise * unrelated
    assert (measure_posterior_change(errors, {"x": 5 + 3 * z}, {}) <= 1) == is_accurate


def assert_covers_true_values(fit, true_values):
    assert fit.converged
    assert fit.run["solver"] == "rosenbrock"
    summary = fit.summary.loc[list(true_values)]
    scores = (summary["mean"] - pd.Series(true_values)) / summary["sd"]
    assert scores.abs().max() < 3.3


@pytest.mark.validation
def test_fit_of_a_forced_stiff_model_covers_its_true_values(tmp_path):
    rng, subjects = np.random.default_rng(1), []
    for number in range(12):
        rows = build_dosed_rows(
            [1, 3, 8, 23, 30, 48, 96], AMT=20 * 3 ** (number % 3), II=24, ADDL=1
        )
        system = build_occupancy_system(CL=4 * rng.lognormal(0, 0.3))
        predicted = oracle.predict_rows(system, rows.assign(ID=number))
        observed = rows.DV * predicted * rng.lognormal(0, 0.1, len(rows))
        subjects.append(rows.assign(ID=number, DV=observed))
    spec = build_occupancy_spec(("CL", "KOFF", "KINT", "KDEG")) | {"random_effects": ["CL"]}
    fit = stangen.fit(spec, tmp_path / "fit", data=pd.concat(subjects), seed=1)
    true_values = {"CL": 4, "KOFF": 150, "KINT": 0.4, "KDEG": 0.05, "omega_CL": 0.3}
    assert_covers_true_values(fit, true_values)


@pytest.mark.validation
def test_membrane_target_model_matches_the_oracle():
    spec, table = stiff.build_membrane_target_spec(), stiff.simulate_membrane_target_trial()
    for name, value in stiff.MEMBRANE_TARGET_VALUES.items():
        spec["parameters"].setdefault(name, {})["init"] = value
    table = table[table.ID < 3]
    predicted = predict_typical_values(spec, table)[table.EVID == 0]
    expected = stiff.predict_membrane_target(table)[table.EVID == 0]
    np.testing.assert_allclose(predicted, expected, rtol=1e-4)


@pytest.mark.validation
def test_fit_of_a_membrane_target_model_covers_its_true_values(tmp_path):
    spec, table = stiff.build_membrane_target_spec(), stiff.simulate_membrane_target_trial()
    fit = stangen.fit(spec, tmp_path / "fit", data=table, seed=1)
    assert_covers_true_values(fit, stiff.MEMBRANE_TARGET_VALUES)
