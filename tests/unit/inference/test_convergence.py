"""R-hat and ESS equal ArviZ's, and the other statistics their definitions."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats
from scipy.signal import lfilter

from stangen.inference import convergence
from stangen.inference.summary import summarize_draws


@pytest.mark.parametrize("shape", [(4, 250), (3, 251), (2, 20), (2, 4), (1, 400)])
@pytest.mark.parametrize("autocorrelation", [-0.6, 0, 0.5, 0.995])
@pytest.mark.parametrize("defect", [None, "ties", "constant chain"])
def test_statistics_equal_those_of_arviz(shape, autocorrelation, defect):
    for seed in range(5):
        values = lfilter([1], [1, -autocorrelation], np.random.default_rng(seed).normal(size=shape))
        if defect == "ties":
            values = values.round(1)
        elif defect and len(values) > 1:
            values[0] = 0.5
        chains = values if len(values) > 1 else values.reshape(2, -1)
        actual = [
            convergence.compute_rank_rhat(values),
            convergence.compute_split_rhat(values),
            convergence.compute_bulk_ess(values),
            min(convergence.compute_quantile_ess(values, level) for level in (0.05, 0.95)),
        ]
        expected = [
            array_stats.rhat(chains),
            array_stats.rhat(chains, method="split"),
            array_stats.ess(values, method="bulk"),
            array_stats.ess(values, method="tail", prob=(0.05, 0.95)),
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("autocorrelation", [0, 0.8])
@pytest.mark.parametrize("transform", [np.asarray, np.exp])
def test_monte_carlo_errors_match_the_spread_over_replicates(autocorrelation, transform):
    noise = np.random.default_rng(1).normal(size=(200, 4, 1100))
    scale = 0.4 * np.sqrt(1 - autocorrelation**2)
    replicates = transform(scale * lfilter([1], [1, -autocorrelation], noise)[..., 100:])
    summary = summarize_draws(dict(enumerate(replicates)))
    for name in ("mean", "sd", "q5", "q95"):
        assert summary[f"mcse_{name}"].mean() == pytest.approx(summary[name].std(), rel=0.15)


@pytest.mark.parametrize("shape", [-0.2, 0, 0.3, 0.7])
@pytest.mark.parametrize("sign", [1, -1])
def test_pareto_k_recovers_the_shape_of_either_tail(shape, sign):
    values = sign * stats.genpareto(shape).rvs((4, 250_000), random_state=1)
    assert convergence.compute_pareto_k(values) == pytest.approx(shape, abs=0.08)
