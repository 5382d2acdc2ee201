"""Mixtures, against the exact likelihood of a normal model with a random intercept."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import stangen
from stangen.analysis.classes import compute_class_memberships
from stangen.commands.inputs import load_model, select_runtime
from stangen.dataset.mixture import sum_out_classes
from stangen.dataset.reader import read_records
from stangen.errors import SpecError
from stangen.inference.mixture import find_label_switching
from stangen.inference.posterior import CompiledPosterior
from stangen.model.text import format_expression
from tests.helpers.densities import EXAMPLES
from tests.helpers.evaluation import compute_log_densities

OMEGA, SD, ROW_COUNT = 0.6, 0.2, 3
SPEC = {
    "mixture": {"name": "POP", "classes": {"low": "P", "high": "1 - P"}},
    "parameters": {"MU": 0, "GAP": {"lower": 0}, "P": {"lower": 0, "upper": 1}, "omega_MU": OMEGA},
    "random_effects": ["MU"],
    "observations": {"y": {"prediction": 'MU + GAP * (POP == "high")', "error": f"additive({SD})"}},
    "priors": {"GAP": "normal(2, 1)", "P": "beta(2, 2)"},
}
_RNG = np.random.default_rng(1)
_LEVELS = _RNG.normal(2 * (_RNG.random(20) < 0.6), OMEGA)
VALUES = _RNG.normal(_LEVELS[:, None], SD, (20, ROW_COUNT))
TABLE = pd.DataFrame({"ID": np.arange(60) // 3, "TIME": np.arange(60) % 3, "DV": VALUES.ravel()})


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    return stangen.fit(
        SPEC, tmp_path_factory.mktemp("mixture") / "fit", data=TABLE, seed=1, draws=1000
    )


def compute_exact_posterior():
    """Return grids of GAP and P, their posterior weights, and P(high) of each subject on them."""
    gap, p = np.meshgrid(np.linspace(0.005, 5, 300), np.linspace(0.002, 0.998, 200))
    means, sd = VALUES.mean(axis=1)[:, None, None], np.sqrt(OMEGA**2 + SD**2 / ROW_COUNT)
    low, high = p * stats.norm.pdf(means, 0, sd), (1 - p) * stats.norm.pdf(means, gap, sd)
    log_density = np.log(low + high).sum(axis=0) + stats.norm.logpdf(gap, 2) + np.log(p * (1 - p))
    return gap, p, special.softmax(log_density), high / (low + high)


def test_posterior_and_class_probabilities_are_exact(fit):
    gap, p, weights, is_high = compute_exact_posterior()
    assert fit.converged
    for name, values in (("GAP", gap), ("P", p)):
        mean = (weights * values).sum()
        sd = np.sqrt((weights * (values - mean) ** 2).sum())
        assert fit.summary["mean"][name] == pytest.approx(mean, abs=0.1 * sd)
        assert fit.summary["sd"][name] == pytest.approx(sd, rel=0.07)
    expected = (weights * is_high).sum(axis=(1, 2))
    assert ((expected > 0.1) & (expected < 0.9)).any()
    np.testing.assert_allclose(
        compute_class_memberships(fit)["POP_high_probability"], expected, atol=0.04
    )


def test_stored_effects_and_classes_predict_each_subject(fit):
    predicted = stangen.predict(fit, draws=200)["IPRED_q50"].to_numpy()[::ROW_COUNT]
    np.testing.assert_allclose(predicted, VALUES.mean(axis=1), atol=0.08)


def test_new_subjects_come_from_both_classes(fit):
    gap, p, weights, _ = compute_exact_posterior()
    table = stangen.predict(fit, data=TABLE[:1], targets=["IPRED > 1"], draws=2000)
    expected = p * stats.norm.sf(1, 0, OMEGA) + (1 - p) * stats.norm.sf(1, gap, OMEGA)
    assert table.iloc[0, -1] == pytest.approx((weights * expected).sum(), abs=0.04)


@pytest.mark.parametrize("shards", [1, 3])
def test_density_sums_over_three_classes_with_censoring_and_an_unobserved_subject(shards):
    classes = {"low": "P", "mid": "(1 - P) / 4", "high": "(1 - P) * 3 / 4"}
    endpoint = {
        "prediction": 'MU + (0 if POP == "low" else GAP)',
        "error": 'additive(0.5 if POP != "high" else 1)',
        "censored": {"when": "DV < 0", "below": 0},
    }
    spec = SPEC | {"mixture": {"name": "POP", "classes": classes}, "observations": {"y": endpoint}}
    table = TABLE.assign(DV=TABLE.DV.mask(TABLE.ID == 0))
    overrides = ["parameterization=semi_centered", f"threading={shards > 1}"]
    model = select_runtime(load_model(spec, (), overrides, None), "stanli")
    posterior = CompiledPosterior.from_model(*sum_out_classes(model, read_records(model, table)))
    gap, p, level = np.array([1.5, 2.5]), np.array([0.3, 0.6]), _LEVELS + np.array([[0.1], [-0.2]])
    actual = compute_log_densities(posterior, {"GAP": gap, "P": p}, {"MU": level}, shards=shards)
    terms = []
    for probability, mean, sd in (
        (p, 0 * gap, 0.5),
        ((1 - p) / 4, gap, 0.5),
        ((1 - p) * 0.75, gap, 1),
    ):
        error = stats.norm(level[..., None], sd)
        log_lik = np.where(VALUES < 0, error.logcdf(0), error.logpdf(VALUES)).sum(axis=-1)
        terms.append(
            np.log(probability)[:, None] + stats.norm.logpdf(level, mean[:, None], OMEGA) + log_lik
        )
    expected = special.logsumexp(terms, axis=0)[:, 1:].sum(axis=1) + stats.norm.logpdf(
        level[:, 0], 0, OMEGA
    )
    expected += stats.norm.logpdf(gap, 2) + np.log(gap) + 2 * np.log(p * (1 - p))
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=1e-7)


@pytest.mark.parametrize(
    ("clearance", "expected"),
    [
        ("CL", "-log(SLOW_RATIO)"),
        ('(P_SLOW if POP == "slow" else SIGMA) * 3 * exp(eta_CL)', "log(SIGMA) - log(P_SLOW)"),
    ],
)
def test_shift_keeps_the_individual_parameter_equal_in_all_classes(clearance, expected):
    overrides = [f"compartments.central.clearance={clearance}"]
    model, _ = sum_out_classes(load_model(EXAMPLES / "mixture.yaml", (), overrides, None), None)
    assert {k: list(map(format_expression, v)) for k, v in model.mixture.shifts.items()} == {
        "CL": ["0", expected]
    }


def test_the_header_states_the_model_as_the_spec_does_and_then_the_shift():
    header = stangen.render(EXAMPLES / "mixture.yaml")["mixture.stan"].partition("functions {")[0]
    assert "- CL = population(CL) * (SLOW_RATIO if POP_slow else 1) * exp(eta_CL)\n" in header
    assert "- in class fast, eta_CL = sampled eta_CL + log(SLOW_RATIO)\n" in header


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mixture.classes.high=0.5"], "sum to 1"),
        (["observations.y.prediction=MU + GAP"], "are the same"),
        (['observations.y.prediction=MU + GAP * (POP == "hihg")'], "has no class `hihg`"),
        (["observations.y.prediction=MU + GAP * POP"], "Compare it with a label"),
        (
            [
                'observations.y.prediction=MU + (GAP if POP == "high" else BASE)',
                "parameters.BASE={lower: 0}",
                "priors.BASE=normal(2, 1)",
            ],
            "could switch",
        ),
    ],
)
def test_unidentifiable_classes_are_refused(overrides, message):
    with pytest.raises(SpecError, match=message):
        stangen.check(SPEC, overrides=overrides)


def test_draws_in_both_orders_are_reported(fit):
    def list_warnings(gap):
        return list(find_label_switching(fit.model, fit.records, {"GAP": np.array([gap])}))

    assert not list_warnings([1, 2, 3, 4])
    assert "change order in 25% of the draws" in list_warnings([1, 2, 3, -2])[0]


@pytest.mark.validation
def test_report_gives_each_subjects_class_probabilities(fit):
    page = stangen.report(fit).read_text(encoding="utf-8")
    assert "Classes of POP" in page
    assert "POP_high_probability" in pd.read_csv(fit.path / "individuals.csv")


def test_classes_may_differ_in_a_lag_without_any_random_effect(tmp_path):
    spec = {
        "compartments": {"central": {"flows": {"out": 0.2}, "lag": 'LAG * (POP == "late")'}},
        "mixture": {"name": "POP", "classes": {"early": 0.5, "late": 0.5}},
        "parameters": {"LAG": {"lower": 0, "init": 1}},
        "observations": {"y": {"prediction": "central", "error": "additive(0.2)"}},
        "priors": {"LAG": "normal(2, 0.5)"},
    }
    lag, time = np.repeat([0, 2, 2, 0], 3), np.tile([0, 6, 8], 4)
    dv = np.where(time > 0, 10 * np.exp(-0.2 * (time - lag)), np.nan)
    table = pd.DataFrame(
        {"ID": np.arange(12) // 3, "TIME": time, "AMT": 10 * (time == 0), "DV": dv}
    )
    fit = stangen.fit(
        spec, tmp_path / "fit", data=table, seed=1, chains=2, draws=100, runtime="stanli"
    )
    assert fit.summary["q5"]["LAG"] < 2 < fit.summary["q95"]["LAG"]
    assert list(compute_class_memberships(fit)["POP_late_probability"]) == [0, 1, 1, 0]
