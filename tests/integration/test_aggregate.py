"""Aggregate data, against the exact likelihood of a linear mixed model."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.analysis.arms import simulate_arm_means
from stangen.commands.inputs import load_model, select_runtime
from stangen.dataset.reader import read_records
from stangen.dataset.sampling_form import to_sampling_form
from stangen.errors import DataError, SpecError
from stangen.inference.posterior import CompiledPosterior
from tests.helpers.densities import draw_test_points
from tests.helpers.evaluation import compute_log_densities

TIMES = np.array([0.0, 1, 3])
_RNG = np.random.default_rng(1)
_VALUES = (
    _RNG.normal(1, 0.7, (8, 1))
    + _RNG.normal(0.5, 0.3, (8, 1)) * TIMES
    + _RNG.normal(0, 0.4, (8, 3))
)
TABLE = pd.DataFrame({"ID": np.arange(24) // 3, "TIME": np.tile(TIMES, 8), "DV": _VALUES.ravel()})
ARMS = pd.DataFrame(
    {
        "ID": ["a", "a", "a", "b", "b"],
        "TIME": [0, 2, 4, 1, 5],
        "N": [60, 60, 40, 25, 25],
        "DV": [1.1, 2.6, 4.3, 1.7, 4.9],
    }
)
SPEC = {
    "parameters": {
        "A": {"init": 1},
        "B": {"init": 0.5},
        "DELTA": {"init": 0.3},
        "SD": {"lower": 0},
        "cor_A_B": {"init": 0.4},
    },
    "random_effects": {"A": {"block": "Omega"}, "B": {"block": "Omega"}},
    "observations": {"y": {"prediction": "A + B * t", "error": "additive(SD)"}},
    "priors": dict.fromkeys(["A", "B", "DELTA", "SD", "omega_A", "omega_B"], "normal(0, 1)"),
    "aggregate_data": {"table": ARMS.to_csv(index=False), "shifts": {"B": "DELTA"}},
}


def build_mean_distribution(arm, values):
    """The exact distribution of an arm's means, where dropouts do not return."""
    design, sd = (
        np.c_[np.ones(len(arm)), arm.TIME],
        np.array([values["omega_A"], values["omega_B"]]),
    )
    omega = np.outer(sd, sd) * [[1, values["cor_A_B"]], [values["cor_A_B"], 1]]
    covariance = design @ omega @ design.T + values["SD"] ** 2 * np.eye(len(arm))
    sizes = arm.N.to_numpy()
    covariance *= np.minimum.outer(sizes, sizes) / np.outer(sizes, sizes)
    return stats.multivariate_normal(
        design @ [values["A"], values["B"] + values["DELTA"]], covariance
    )


def compute_aggregate_terms(spec, shards=1):
    """Return the log density with the aggregate data minus that without, and its points."""
    densities = []
    for source in (spec, {key: value for key, value in spec.items() if key != "aggregate_data"}):
        model = select_runtime(load_model(source, (), [f"threading={shards > 1}"], None), "stanli")
        records = read_records(model, TABLE)
        population, effects = draw_test_points(model, records)
        posterior = CompiledPosterior.from_model(*to_sampling_form(model, records))
        densities.append(compute_log_densities(posterior, population, effects, shards=shards))
    return densities[0] - densities[1], pd.DataFrame(population).to_dict("records")


@pytest.mark.parametrize("shards", [1, 3])
def test_likelihood_is_exact_for_a_linear_model(shards):
    actual, points = compute_aggregate_terms(SPEC, shards)
    expected = [
        sum(build_mean_distribution(arm, x).logpdf(arm.DV) for _, arm in ARMS.groupby("ID"))
        for x in points
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_lognormal_errors_give_the_arithmetic_mean():
    endpoint = {"prediction": "exp(A / 4 + 0 * B)", "error": "lognormal(SD)"}
    arms = {"table": "ID,TIME,N,DV\n1,0,30,1.7"}
    spec = SPEC | {"observations": {"y": endpoint}, "aggregate_data": arms}
    spec["data"] = {"ignore": "DV <= 0"}
    actual, points = compute_aggregate_terms(spec)
    dv = [
        stats.lognorm(np.hypot(x["omega_A"] / 4, x["SD"]), scale=np.exp(x["A"] / 4)) for x in points
    ]
    expected = [stats.norm(x.mean(), x.std() / np.sqrt(30)).logpdf(1.7) for x in dv]
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_simulated_means_have_the_exact_distribution():
    model, rng = load_model(SPEC, (), (), None), np.random.default_rng(1)
    values = {
        "A": 1,
        "B": 0.5,
        "DELTA": 0.3,
        "SD": 0.4,
        "omega_A": 0.7,
        "omega_B": 0.3,
        "cor_A_B": 0.4,
    }
    population = {name: np.full(300, float(value)) for name, value in values.items()}
    means = simulate_arm_means(model, read_records(model, TABLE).arms, population, rng)
    exact = build_mean_distribution(ARMS[:3], values)
    whitened = np.linalg.solve(np.linalg.cholesky(exact.cov), (means[:, :3] - exact.mean).T)
    assert stats.kstest(whitened.ravel(), "norm").pvalue > 0.01


@pytest.mark.validation
def test_posterior_is_exact_and_the_fit_stores_the_arms(tmp_path):
    """With known variances, the posterior of A, B and DELTA is normal."""
    known = {"SD": 0.4, "omega_A": 0.7, "omega_B": 0.3}
    ARMS.to_csv(path := tmp_path / "arms.csv", index=False)
    spec = SPEC | {
        "parameters": {"A": {}, "B": {}, "DELTA": {}} | known,
        "random_effects": ["A", "B"],
        "priors": dict.fromkeys(["A", "B", "DELTA"], "normal(0, 1)"),
        "aggregate_data": {"file": str(path), "shifts": {"B": "DELTA"}},
    }
    stangen.fit(spec, tmp_path / "fit", data=TABLE, seed=1, draws=750)
    path.unlink()
    fit, precision, score = stangen.open_fit(tmp_path / "fit"), np.eye(3), np.zeros(3)
    for is_arm, table in ((0, TABLE.assign(N=1)), (1, ARMS)):
        for _, rows in table.groupby("ID"):
            design = np.c_[np.ones(len(rows)), rows.TIME, is_arm * rows.TIME]
            covariance = build_mean_distribution(
                rows, known | dict.fromkeys(["A", "B", "DELTA", "cor_A_B"], 0)
            ).cov
            precision += design.T @ np.linalg.solve(covariance, design)
            score += design.T @ np.linalg.solve(covariance, rows.DV)
    sd = np.sqrt(np.diag(np.linalg.inv(precision)))
    assert fit.converged
    assert np.abs((fit.summary["mean"] - np.linalg.solve(precision, score)) / sd).max() < 0.1
    np.testing.assert_allclose(fit.summary["sd"], sd, rtol=0.06)
    assert list(fit.records.arms.dv) == list(ARMS.DV)
    assert len(stangen.predict(fit, draws=20)) == len(TABLE)


@pytest.mark.validation
def test_too_few_virtual_subjects_fail_the_fit(tmp_path):
    arms = {"table": "ID,TIME,N,DV\n1,0,5000,9", "virtual_subjects": 16}
    spec = {
        "parameters": {"A": {}, "omega_A": 2},
        "random_effects": ["A"],
        "observations": {"y": {"prediction": "exp(A)", "error": "additive(5)"}},
        "priors": {"A": "normal(0, 1)"},
        "aggregate_data": arms,
    }
    fit = stangen.fit(spec, tmp_path / "fit", data=TABLE, seed=1, draws=250)
    assert not fit.converged
    assert "Raise aggregate_data.virtual_subjects from 16" in str(fit.run["warnings"])


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ('aggregate_data.table="ID,TIME,DV\\n1,0,1"', DataError, "the arm's size in N"),
        ('aggregate_data.table="ID,TIME,N,DV\\n1,0,.,1"', DataError, "N must be the number"),
        ('aggregate_data.table="ID,TIME,N,DV\\n1,0,9,n/a"', DataError, "must be the arm's mean"),
        ("observations.y.df=4", DataError, "without `df`"),
        ("random_effects.A.per=OCC", SpecError, "a random effect with `per`"),
        ("aggregate_data.shifts={C: DELTA}", SpecError, "not an estimated parameter"),
    ],
)
def test_unusable_aggregate_data_are_refused(override, error, message):
    spec = SPEC | {"parameters": {k: v for k, v in SPEC["parameters"].items() if k != "cor_A_B"}}
    with pytest.raises(error, match=message):
        stangen.check(spec, data=TABLE, overrides=[override])
