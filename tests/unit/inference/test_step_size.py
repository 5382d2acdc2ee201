import numpy as np
import pytest
from scipy.stats import norm

from stangen.inference.step_size import estimate_step_sizes, split_iterations


def compute_acceptance_rate(step_size):
    return 2 * norm.cdf(-1.3 * step_size**2)


@pytest.mark.parametrize("step_size", [0.25, 0.5, 1.2])
@pytest.mark.parametrize("target", [0.8, 0.99])
def test_one_update_reaches_the_target_rate_of_a_normal_posterior(step_size, target):
    step_sizes = np.full(4, step_size)
    estimates = estimate_step_sizes(step_sizes, compute_acceptance_rate(step_sizes), target)
    np.testing.assert_allclose(compute_acceptance_rate(estimates), target)


def test_a_chain_that_accepts_nothing_gets_its_own_step_size():
    estimates = estimate_step_sizes(np.full(4, 0.5), np.array([0.8, 0.7, 0, 0.9]), 0.8)
    np.testing.assert_allclose(estimates[[0, 1, 3]], 0.5)
    assert estimates[2] < 0.25


@pytest.mark.parametrize("iterations", [1, 20, 25, 200])
@pytest.mark.parametrize("first_length", [1, 3])
def test_runs_add_up_to_the_phase(iterations, first_length):
    lengths = split_iterations(iterations, first_length)
    assert sum(lengths) == iterations and min(lengths) >= 1
