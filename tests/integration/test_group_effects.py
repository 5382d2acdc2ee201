"""Group effects and `--new-group`, against the exact posterior of a nested normal model."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import stangen
from stangen.analysis.comparison.loo import compute_subject_loo
from stangen.errors import DataError, InputError
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import draw_from_prior
from stangen.spec.load import load_spec

OMEGA, SD, STUDY_COUNT, STUDY_SIZE = 0.5, 0.3, 6, 5
SPEC = {
    "parameters": {"MU": {}, "omega_MU": OMEGA},
    "random_effects": {"MU": {}, "STUDY_MU": {"affects": "MU", "group": "STUDY"}},
    "observations": {"y": {"prediction": "MU", "error": f"additive({SD})"}},
    "priors": {"MU": "normal(0, 2)", "omega_STUDY_MU": "normal(0, 1)"},
}
_RNG = np.random.default_rng(1)
_STUDY = np.tile(np.arange(STUDY_COUNT), STUDY_SIZE)  # a study's subjects need not be adjacent
_VALUES = _RNG.normal(_RNG.normal(1, 0.8, STUDY_COUNT)[_STUDY], np.hypot(OMEGA, SD))
TABLE = pd.DataFrame(
    {"ID": range(len(_STUDY)), "TIME": 0, "STUDY": [f"S{k}" for k in _STUDY], "DV": _VALUES}
)

MU, TAU = np.meshgrid(np.linspace(-3, 5, 400), np.linspace(0.004, 4, 500))
_MEANS = TABLE.groupby("STUDY").DV.mean().to_numpy()[:, None, None]
_VARIANCE = (OMEGA**2 + SD**2) / STUDY_SIZE
_LOG_LIKELIHOOD = stats.norm.logpdf(_MEANS, MU, np.sqrt(TAU**2 + _VARIANCE)).sum(axis=0)
WEIGHTS = special.softmax(_LOG_LIKELIHOOD + stats.norm.logpdf(MU, 0, 2) + stats.norm.logpdf(TAU))
STUDY_MEANS = (WEIGHTS * (MU + (_MEANS - MU) * TAU**2 / (TAU**2 + _VARIANCE))).sum(axis=(1, 2))


def compute_new_study_cdf(value, extra_variance=0):
    return (WEIGHTS * stats.norm.cdf(value, MU, np.sqrt(TAU**2 + extra_variance))).sum()


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    return stangen.fit(
        SPEC, tmp_path_factory.mktemp("groups") / "fit", data=TABLE, seed=1, draws=1000
    )


def test_posterior_is_exact(fit):
    assert fit.converged
    for name, values in (("MU", MU), ("omega_STUDY_MU", TAU)):
        mean = (WEIGHTS * values).sum()
        sd = np.sqrt((WEIGHTS * (values - mean) ** 2).sum())
        assert fit.summary["mean"][name] == pytest.approx(mean, abs=0.1 * sd)
        assert fit.summary["sd"][name] == pytest.approx(sd, rel=0.1)


def test_a_new_subject_has_the_effect_of_its_fitted_study_or_a_new_one(fit):
    design = pd.DataFrame({"ID": [1, 2, 3], "TIME": 0, "STUDY": ["S4", "new", "S1"]})
    table = stangen.predict(fit, data=design, draws=3000)
    np.testing.assert_allclose(table["IPRED_q50"][[0, 2]], STUDY_MEANS[[4, 1]], atol=0.05)
    assert compute_new_study_cdf(table["IPRED_q95"][1], OMEGA**2) == pytest.approx(0.95, abs=0.015)


@pytest.mark.validation
def test_conditioning_and_loo_keep_the_study_effect(fit):
    design = pd.DataFrame({"ID": [1], "TIME": 0, "STUDY": "S4", "DV": STUDY_MEANS[4]})
    table = stangen.predict(fit, data=design, condition=True)
    assert table["IPRED_q50"][0] == pytest.approx(STUDY_MEANS[4], abs=0.05)
    # Given the other subjects of its study, a subject is normal at each MU and TAU.
    others = (_MEANS[_STUDY] * STUDY_SIZE - _VALUES[:, None, None]) / (STUDY_SIZE - 1)
    variance = OMEGA**2 + SD**2
    reliability = TAU**2 / (TAU**2 + variance / (STUDY_SIZE - 1))
    sd = np.sqrt(variance + TAU**2 * (1 - reliability))
    density = stats.norm.pdf(_VALUES[:, None, None], MU + reliability * (others - MU), sd)
    expected = -np.log((WEIGHTS / np.maximum(density, 1e-300)).sum(axis=(1, 2))).sum()
    assert compute_subject_loo(fit)["elpd"].sum() == pytest.approx(expected, abs=0.5)


def test_new_group_gives_the_predictive_prior(fit, tmp_path):
    stangen.prior(fit, tmp_path / "new.yaml", new_group=True)
    spec = SPEC | {
        "random_effects": ["MU"],
        "priors": {},
        "joint_prior": str(tmp_path / "new.yaml"),
    }
    draws = draw_from_prior(lower_spec(load_spec(spec)), 20_000, np.random.default_rng(1))
    levels = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
    actual = [compute_new_study_cdf(value) for value in np.quantile(draws["MU"], levels)]
    standard_errors = np.sqrt(levels * (1 - levels) / 4000)  # of the fit's draws, at best
    assert (np.abs(actual - levels) < 3 * standard_errors).all()


@pytest.mark.validation
def test_new_group_needs_a_group_effect(tmp_path):
    spec = SPEC | {"random_effects": ["MU"], "priors": {"MU": "normal(0, 2)"}}
    with pytest.raises(InputError, match="needs a fit with a group effect"):
        stangen.prior(stangen.fit(spec, tmp_path / "fit", data=TABLE, seed=1), new_group=True)


@pytest.mark.parametrize(
    ("table", "message"),
    [(TABLE.assign(STUDY=1), "only one level"), (TABLE.assign(ID=TABLE.ID // 2), "changes within")],
)
def test_invalid_groups_are_refused(table, message):
    with pytest.raises(DataError, match=message):
        stangen.check(SPEC, data=table)
