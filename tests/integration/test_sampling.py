import logging
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.codegen.conditional import Linearisation
from stangen.dataset.reader import read_records
from stangen.errors import StangenError
from stangen.inference import diagnostics, divergences, sampling, warmup
from stangen.inference.inits import find_inits
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.settings import Settings
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.normal_means import COUNTS, MEANS, SIGMA, SPEC, TABLE, compute_exact_posterior

MODEL = lower_spec(load_spec(SPEC))
RECORDS = read_records(MODEL, TABLE)


def run_fit(directory, **options):
    return stangen.fit(SPEC, directory / "fit", data=TABLE, seed=1, **options)


def assert_exact(saved):
    result = stangen.verify(saved, compute_exact_posterior())
    assert result.passed, str(result)


@pytest.mark.parametrize("options", [{}, {"chains": 1}, {"warmup": 300, "draws": 1000}])
def test_the_posterior_is_the_exact_one(tmp_path, options):
    saved = run_fit(tmp_path, **options)
    assert_exact(saved)
    assert saved.summary["rhat"].max() <= 1.01
    assert saved.summary[["ess_bulk", "ess_tail"]].min().min() >= 400
    assert saved.run["gradients"] > saved.posterior["sample_stats"]["n_steps"].sum()


def test_individual_effects_follow_their_exact_conditional_posterior(tmp_path):
    saved = run_fit(tmp_path)
    mu, omega = (saved.get_population_draws()[name][:, None] for name in ("MU", "omega_MU"))
    precision = COUNTS / SIGMA**2 + 1 / omega**2
    z = (saved.get_effect_draws()["MU"] - COUNTS / SIGMA**2 * (MEANS - mu) / precision) * np.sqrt(
        precision
    )
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.15)
    np.testing.assert_allclose(z.std(axis=0), 1, atol=0.15)


def test_bad_linearisation_data_leave_the_posterior_unchanged(tmp_path, monkeypatch):
    rng, shape = np.random.default_rng(2), (len(COUNTS), 1, 1)
    bad = Linearisation(
        rng.uniform(0, 60, shape),
        rng.normal(20, 30, shape[:2]),
        rng.normal(0, 9, shape),
        np.ones(1),
        np.full(1, 0.5),
        np.zeros(1),
    )
    monkeypatch.setattr(warmup, "estimate_linearization", lambda *_: bad)
    assert (
        sampling.sample_posterior(
            MODEL, RECORDS, Settings(seed=1, draws=10)
        ).posterior.linearisation
        is bad
    )
    assert_exact(run_fit(tmp_path))


def test_a_normal_likelihood_is_linearised_exactly():
    estimate = sampling.sample_posterior(
        MODEL, RECORDS, Settings(seed=1, draws=10)
    ).posterior.linearisation
    information = COUNTS / SIGMA**2
    np.testing.assert_allclose(estimate.information.ravel(), information, rtol=1e-5)
    np.testing.assert_allclose(estimate.cross_information.ravel(), information, rtol=1e-5)
    np.testing.assert_allclose(
        estimate.score.ravel(), information * (MEANS - estimate.theta_reference), atol=1e-4
    )


def test_prior_only_gives_the_prior(tmp_path):
    half_normal = ("omega_MU", np.sqrt(2 / np.pi), np.sqrt(1 - 2 / np.pi), 1e12)
    prior = pd.DataFrame(
        [("MU", 1, 2, 1e12), half_normal], columns=compute_exact_posterior().columns
    )
    assert stangen.verify(run_fit(tmp_path, prior_only=True), prior).passed


def test_a_seed_gives_the_same_draws_on_any_number_of_cores():
    def sample_mu(**options):
        return sampling.sample_posterior(
            MODEL, RECORDS, Settings(draws=20, **options)
        ).draws.population["MU"]

    first = sample_mu(seed=1, cores=1)
    np.testing.assert_array_equal(first, sample_mu(seed=1, cores=3))
    assert len({*first[:, -1], *sample_mu(seed=2)[:, -1]}) == 8


def test_every_chain_has_distinct_inits():
    _, inits = find_inits(CompiledPosterior.from_model(MODEL, RECORDS), 4, np.random.default_rng(0))
    assert len(set(inits["MU"])) == len(set(inits["omega_MU"])) == 4


def test_divergences_cause_a_restart(tmp_path, monkeypatch, caplog):
    def warm_up_with_large_step_size(*arguments):
        state = warmup.run_warmup(*arguments)
        return replace(
            state,
            tunings=[replace(tuning, step_size=3 * tuning.step_size) for tuning in state.tunings],
        )

    monkeypatch.setattr(sampling, "run_warmup", warm_up_with_large_step_size)
    monkeypatch.setattr(
        divergences, "extend_warmup", lambda *args: warmup.extend_warmup(*args).scale_step_size(4)
    )
    with caplog.at_level(logging.INFO, "stangen"):
        saved = run_fit(tmp_path)
    assert re.search("(?s)a longer warm-up.*Pilot 7.*a smaller step size", caplog.text)
    assert saved.run["divergences"] == 0
    logged_counts = [int(count) for count in re.findall(r"(\d+) divergences;", caplog.text)]
    assert [restart["divergences"] for restart in saved.run["restarts"]] == logged_counts
    assert saved.run["discarded_divergences"] == sum(logged_counts) > 0
    assert f"{sum(logged_counts):,} of the" in stangen.report(saved).read_text()
    assert_exact(saved)


def test_draws_grow_up_to_max_draws_and_non_convergence_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "MIN_ESS", 1e6)
    saved = run_fit(tmp_path, max_draws=700)
    assert (saved.run["draws"], saved.converged) == (700, False)
    assert "Not converged after 700 draws" in str(saved)
    assert not stangen.verify(saved, compute_exact_posterior()).passed


def test_sampling_continues_until_each_sd_is_precise(tmp_path):
    """1,000 draws of this prior pass R-hat and ESS, and leave its SD an error of about 10%."""
    overrides = ["priors.omega_MU=lognormal(0, 0.4)"]
    saved = run_fit(tmp_path, prior_only=True, overrides=overrides)
    assert saved.run["draws"] > 500
    assert saved.summary["sd"]["var_MU"] == pytest.approx(stats.lognorm(0.8).std(), rel=0.15)


def test_an_infinite_sd_ends_sampling_and_is_reported(tmp_path):
    saved = run_fit(tmp_path, prior_only=True, overrides=["priors.omega_MU=cauchy(0, 1)"])
    assert saved.converged
    assert saved.run["draws"] < Settings.max_draws
    assert saved.summary["pareto_k"]["omega_MU"] > 0.5
    assert re.search(r"imprecise: .*omega_MU \(.*Pareto k", " ".join(saved.run["warnings"]))


def test_a_model_that_rejects_every_init_reports_stans_message(tmp_path):
    with pytest.raises(
        StangenError, match=r"(?s)Initialization failed.*residual SD of y is below 0"
    ):
        run_fit(tmp_path, overrides=["constants.SPOIL=-1"])
    assert not list(tmp_path.iterdir())


def test_stan_num_threads_in_the_environment_is_ignored(monkeypatch):
    monkeypatch.setenv("STAN_NUM_THREADS", "3")
    assert (
        sampling.sample_posterior(MODEL, RECORDS, Settings(seed=1, draws=10)).draws.draws_per_chain
        == 10
    )
