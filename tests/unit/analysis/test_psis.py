import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose

from stangen.analysis.comparison.psis import compute_psis_loo


@pytest.mark.parametrize("draw_count", [100, 400, 2000])
def test_psis_gives_the_results_of_arviz(draw_count):
    scales = np.geomspace(0.01, 3, 20)[:, None]
    log_lik = -scales * np.random.default_rng(0).normal(1, 1, (20, draw_count)) ** 2
    expected = np.array([array_stats.loo(row[None]) for row in log_lik], dtype=float)
    assert expected[:, 1].min() < 0.3 < 1 < expected[:, 1].max()
    assert_allclose(compute_psis_loo(log_lik), expected, rtol=1e-8, atol=1e-10)
