"""`floor`, `mod` and `pi`, categorical covariates, and Student-t effects."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.errors import DataError, SpecError
from stangen.inference.inits import draw_effects
from stangen.model.heavy_tails import convert_tails
from tests.helpers.densities import build_test_points
from tests.helpers.evaluation import compute_log_densities, evaluate_at_inits

TABLE = pd.DataFrame(
    {
        "ID": [1, 2, 3, 4],
        "TIME": [1.5, 7, 26, 50],
        "DV": 1.0,
        "RACE": ["White", "Black", "Other/mixed", "White"],
    }
).assign(SITE=[10, 2, 2, 3.5])


def build_spec(prediction, **keys):
    endpoint = {"prediction": prediction, "error": "additive(1)"}
    spec = {"parameters": {"A": {"lower": 0, "init": 2}}, "observations": {"y": endpoint}}
    return spec | {"priors": {"A": "normal(0, 5)"}} | keys


def predict_rows(spec, table=TABLE):
    return evaluate_at_inits(spec, table)["ipred"][0]


def test_floor_mod_and_pi_match_numpy():
    time = TABLE.TIME.to_numpy()
    actual = predict_rows(build_spec("floor(A * t / 5) + mod(-t, A + 1) + cos(2 * pi * t / 24)"))
    np.testing.assert_allclose(actual, np.floor(0.4 * time) + -time % 3 + np.cos(np.pi * time / 12))


def test_spec_and_data_can_define_pi():
    np.testing.assert_allclose(predict_rows(build_spec("A * pi", constants={"pi": 3})), 6)
    np.testing.assert_allclose(predict_rows(build_spec("A * pi"), TABLE.assign(pi=5)), 10)
    with pytest.raises(SpecError, match="could be the number, or the column PI"):
        stangen.check(build_spec("A * pi"), data=TABLE.assign(PI=1))


@pytest.mark.parametrize(
    ("rate", "expected"),
    [("A * (mod(t, 24) < 2)", [3, 4, 8, 12]), ("A * floor(t / 24)", [0, 0, 4, 56])],
)
def test_a_solver_steps_over_no_jump_of_floor(rate, expected):
    spec = build_spec("total", compartments={"total": {"derivative": rate}}, initial_time=0)
    np.testing.assert_allclose(predict_rows(spec), expected, atol=1e-4)


def build_categorical(column="RACE", reference="White", **keys):
    effect = {
        "column": column,
        "form": "categorical",
        "reference": reference,
        "affects": "A",
    } | keys
    spec = build_spec("A", covariates={"B": effect})
    spec["parameters"] |= {"B": {"init": 0.5}}
    spec["priors"] |= {"B": "normal(0, 1)"}
    return spec


def test_each_level_has_a_coefficient_with_the_shared_entries_or_its_own():
    spec = build_categorical()
    spec["parameters"]["B_Black"] = {"init": -1}
    spec["priors"]["B_Other_mixed"] = "normal(0, 0.2)"
    np.testing.assert_allclose(predict_rows(spec), 2 * np.exp([0, -1, 0.5, 0]))
    explanation = stangen.check(spec, data=TABLE)
    assert "B_Black ~ normal(0, 1)" in explanation
    assert "B_Other_mixed ~ normal(0, 0.2)" in explanation


def test_numeric_levels_come_from_the_retained_rows():
    spec = build_categorical("SITE", 2.0) | {
        "data": {"ignore": "ID == LAST"},
        "constants": {"LAST": 4},
    }
    explanation = stangen.check(spec, data=TABLE)
    assert "B_10 ~" in explanation
    assert "B_3_5" not in explanation


def test_a_fit_keeps_its_levels_for_new_data(tmp_path):
    fit = stangen.fit(build_categorical(), tmp_path / "fit", data=TABLE, chains=1, draws=50, seed=1)
    assert list(fit.summary.index) == ["A", "B_Black", "B_Other_mixed"]
    assert len(stangen.predict(fit.path, data=TABLE[1:2], draws=20)) == 1
    with pytest.raises(DataError, match="never held"):
        stangen.predict(fit.path, data=TABLE.assign(RACE="Asian"), draws=20)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (build_categorical(reference="white"), SpecError, "never holds the reference level white"),
        (build_categorical(levels=["Black"]), DataError, "does not list"),
    ],
)
def test_no_level_silently_becomes_the_reference(spec, error, message):
    with pytest.raises(error, match=message):
        stangen.check(spec, data=TABLE)


HEAVY_TAILS = {
    "parameters": {
        "A": 0,
        "B": 0,
        "C": 0,
        "NU": {"lower": 1, "init": 4},
        "omega_A": 0.5,
        "omega_B": 2,
        "omega_C": 1,
    },
    "random_effects": {
        "A": {"block": "Omega", "df": "NU"},
        "B": {"block": "Omega", "df": "NU"},
        "C": {},
    },
    "observations": {"y": {"prediction": "A + B + C", "error": "additive(1)"}},
    "priors": {"NU": "normal(0, 5)"},
}


@pytest.mark.parametrize("form", ["auto", "non_centered", "centered"])
def test_student_t_effects_have_the_multivariate_density(form):
    posterior, _, effects = build_test_points(HEAVY_TAILS, f"parameterization={form}", data=TABLE)
    nu = np.array([2, 3, 5, 9, 30.0])
    actual = compute_log_densities(posterior, {"NU": nu, "cor_A_B": 0.3}, effects)
    pairs = np.stack([effects["A"], effects["B"]], axis=-1)
    shape = [[0.25, 0.3], [0.3, 4]]
    expected = [
        stats.multivariate_t(None, shape, df).logpdf(x).sum()
        for df, x in zip(nu, pairs, strict=True)
    ]
    expected += (stats.norm.logpdf(effects["C"]) + stats.norm.logpdf(sum(effects.values()), 1)).sum(
        axis=1
    )
    expected += stats.norm(0, 5).logpdf(nu) + np.log(nu - 1)
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=1e-8)


def test_student_t_effects_are_simulated_and_whitened():
    posterior, _, _ = build_test_points(HEAVY_TAILS, data=TABLE)
    model, rng = posterior.model, np.random.default_rng(1)
    population = {"NU": np.full(2000, 3.0), "cor_A_B": np.zeros(2000)}
    effects = draw_effects(model, posterior.records, population, rng)
    assert stats.kstest(effects["B"].ravel(), stats.t(3, 0, 2).cdf).pvalue > 0.001
    whitened = np.stack([effects["A"] / 0.5, effects["B"] / 2], axis=-1)
    normal = convert_tails(model, model.blocks[0], population, whitened, to_normal=True)
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.001
