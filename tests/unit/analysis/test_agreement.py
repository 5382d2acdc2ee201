"""The error rates of `verify`, on simulated autocorrelated chains."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal, stats

from stangen.analysis.checks import agreement

DISTRIBUTIONS = {"normal": (stats.norm(), np.positive), "lognormal": (stats.lognorm(1), np.exp)}


def simulate_chains(rng, draw_count, correlation=0.5):
    """Four stationary AR(1) chains with a standard normal marginal."""
    noise = rng.standard_normal((4, draw_count))
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise)


def count_failures(name, reference, run_count, scale=1.0, draw_count=1000, quantity_count=1):
    """Count the failing quantities. `scale` multiplies the deviations from the true mean."""
    rng, (distribution, transform) = np.random.default_rng(1), DISTRIBUTIONS[name]
    limit, true_mean = agreement.compute_z_limit(quantity_count), distribution.mean()
    summary, quantiles = (true_mean, distribution.std(), 1e9), [np.nan, np.nan]
    ess = array_stats.ess(simulate_chains(rng, draw_count))
    failure_count = 0
    for _ in range(run_count):
        if reference == "sampled":
            other = transform(simulate_chains(rng, draw_count))
            summary = other.mean(), other.std(ddof=1), ess
            quantiles = np.quantile(other, [0.05, 0.95])
        draws = true_mean + scale * (transform(simulate_chains(rng, draw_count)) - true_mean)
        result = agreement.compare_moments(draws, *summary, limit)
        z_quantile = agreement.compare_quantiles(draws, quantiles, summary[2])
        failure_count += (np.abs([result["z_mean"], result["z_sd"], z_quantile]) > limit).any()
    return failure_count


@pytest.mark.parametrize("reference", ["exact", "sampled"])
def test_correct_lognormal_draws_pass(reference):
    assert count_failures("lognormal", reference, 400, draw_count=300) <= 1


@pytest.mark.parametrize(
    ("name", "reference"), [("normal", "exact"), ("normal", "sampled"), ("lognormal", "sampled")]
)
def test_sd_understated_by_30_percent_fails(name, reference):
    assert count_failures(name, reference, 50, scale=0.7, quantity_count=20) == 50


@pytest.mark.validation
@pytest.mark.parametrize("reference", ["exact", "sampled"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_false_positive_rate_is_at_most_stated_rate(name, reference):
    failure_count = count_failures(name, reference, 5000, draw_count=300)
    print(f"{name}, {reference} reference: {failure_count} of 5,000")
    assert failure_count <= 5


@pytest.mark.validation
@pytest.mark.parametrize("reference", ["exact", "sampled"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_detection_rate_of_understated_sd(name, reference):
    """An exact reference has no quantiles here, so a lognormal quantity needs longer chains."""
    draw_count = 8000 if (name, reference) == ("lognormal", "exact") else 1000
    failure_count = count_failures(name, reference, 100, 0.7, draw_count, quantity_count=20)
    print(f"{name}, {reference} reference, {draw_count} draws a chain: {failure_count} of 100")
    assert failure_count >= 80
