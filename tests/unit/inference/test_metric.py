"""The estimators of the inverse metric."""

import numpy as np
import pytest

from stangen.inference.metric import estimate_diagonal_metric, estimate_low_rank_metric


def test_metrics_recover_a_normal_covariance():
    rng = np.random.default_rng(0)
    covariance = np.array([[4, 1.98, 0], [1.98, 1, 0], [0, 0, 1e-6]])
    positions = rng.multivariate_normal(np.zeros(3), covariance, 300)
    gradients = -np.linalg.solve(covariance, positions.T).T
    assert estimate_diagonal_metric(positions, gradients)[2] == pytest.approx(1e-6)
    ratios = np.linalg.eigvals(
        np.linalg.solve(covariance, estimate_low_rank_metric(positions, gradients))
    )
    np.testing.assert_allclose(ratios.real, 1, atol=0.05)


@pytest.mark.parametrize(
    ("variance", "microseconds", "ndim"), [(3, 50, 1), (3, 5000, 2), (100, 50, 2)]
)
def test_a_dense_metric_must_repay_its_cost(variance, microseconds, ndim):
    direction = np.full(200, 200**-0.5)
    covariance = np.eye(200) + (variance - 1) * np.outer(direction, direction)
    positions = np.random.default_rng(0).multivariate_normal(np.zeros(200), covariance, 1000)
    gradients = -np.linalg.solve(covariance, positions.T).T
    assert estimate_low_rank_metric(positions, gradients, microseconds).ndim == ndim
