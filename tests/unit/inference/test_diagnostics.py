"""Convergence criteria and sampler warnings, on synthetic draws."""

import inspect
from collections import Counter

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from stangen.inference import diagnostics
from stangen.inference.summary import summarize_draws
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.normal_means import SPEC

MODEL = lower_spec(load_spec(SPEC))


def test_chains_that_disagree_only_on_one_subject_have_not_converged():
    rng = np.random.default_rng(0)
    summary = summarize_draws(
        {name: rng.normal(size=(4, 2000)) for name in ("MU", "omega_MU", "twice")}
    )
    effects, stats = {"MU": rng.normal(size=(4, 2000, 5))}, {"lp": rng.normal(size=(4, 2000))}
    assert diagnostics.find_convergence_failures(MODEL, summary, effects, stats) == []
    effects["MU"][0, :, 3] += 2
    assert diagnostics.find_convergence_failures(MODEL, summary, effects, stats) == [
        "R-hat of eta_MU is above 1.05 at 1 of its levels"
    ]


@pytest.mark.parametrize(
    ("distribution", "warning_count"), [("exponential", 1), ("lognormal", 0), ("rayleigh", 0)]
)
def test_concentration_at_a_bound_is_distinguished_from_skew(distribution, warning_count):
    omega = getattr(np.random.default_rng(0), distribution)(size=(4, 1000))
    assert (
        len(list(diagnostics.find_boundary_estimates(MODEL, {"MU": omega, "omega_MU": omega})))
        == warning_count
    )


@pytest.mark.parametrize(("autocorrelation", "warning_count"), [(0.875, 1), (0.825, 0)])
def test_low_bfmi_warns_at_arviz_threshold(autocorrelation, warning_count):
    """The E-BFMI of an AR(1) energy is 2 (1 - autocorrelation): 0.25 and 0.35 here."""
    threshold = inspect.signature(arviz_stats.diagnose).parameters["bfmi_threshold"].default
    assert threshold == diagnostics.MIN_BFMI
    noise = np.random.default_rng(0).normal(size=(2, 20_000))
    stats = dict.fromkeys(["diverging", "tree_depth"], np.zeros(noise.shape))
    stats["energy"] = lfilter([1], [1, -autocorrelation], noise)
    assert len(list(diagnostics.collect_sampler_warnings(stats, 10, Counter()))) == warning_count


def test_failures_name_the_statistic_its_value_and_its_limit():
    summary = pd.DataFrame(
        {"sd": [1, 0], "rhat": [1.02, 1.3], "ess_bulk": [212.2, 900], "ess_tail": [900, 399.6]},
        index=["MU", "omega_MU"],
    )
    stats = {"lp": np.random.default_rng(0).normal(size=(4, 2000))}
    assert diagnostics.find_convergence_failures(MODEL, summary, {}, stats) == [
        "posterior SD of omega_MU is 0",
        "R-hat of omega_MU is 1.300, of MU is 1.020, above 1.01",
        "bulk ESS of MU is 212, below 400",
        "tail ESS of omega_MU is 399, below 400",
    ]
