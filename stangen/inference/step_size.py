"""Adapts the step size of NUTS between short runs, from their acceptance rates.

Stan's dual averaging oscillates too much to converge in a short phase, and neither runtime exposes
its `gamma`. For a normal posterior the acceptance rate is 2 * Phi(-c * step_size^2) (Beskos et al.
2013), so one measured rate predicts the step size that gives the target rate.
"""

from statistics import NormalDist

import numpy as np

from stangen.arrays import Floats

_MIN_ACCEPTANCE_RATE = 1e-3  # below it the rate carries no information about the scale
_MAX_STEP_SIZE_GROWTH = 2.5
_OUTLIER_STEP_SIZE_RATIO = 2.0


def split_iterations(iterations: int, first_length: int) -> list[int]:
    """Return the lengths of the runs: few, because a run of CmdStan costs a process launch."""
    lengths: list[int] = []
    length = float(first_length)
    while (remaining := iterations - sum(lengths)) > 0:
        lengths.append(int(length) if remaining >= 2 * length else remaining)
        length *= 1.4 if first_length == 1 else 2
    return lengths


def estimate_step_sizes(step_sizes: Floats, acceptance_rates: Floats, target: float) -> Floats:
    """Return each chain's step size for the `target` rate, pooled over the chains that agree."""
    estimates = step_sizes * [_compute_step_factor(rate, target) for rate in acceptance_rates]
    is_pooled = estimates > np.median(estimates) / _OUTLIER_STEP_SIZE_RATIO
    # Rates are averaged before they are inverted, because the inverse is not linear.
    mean_step_size = np.exp(np.log(step_sizes[is_pooled]).mean())
    pooled = mean_step_size * _compute_step_factor(acceptance_rates[is_pooled].mean(), target)
    return np.where(is_pooled, pooled, estimates)


def _compute_step_factor(rate: float, target: float) -> float:
    if not rate > _MIN_ACCEPTANCE_RATE:
        return 0.2
    quantile = NormalDist().inv_cdf
    ratio = quantile(target / 2) / quantile(min(rate, 1 - 1e-9) / 2)
    return min(float(np.sqrt(ratio)), _MAX_STEP_SIZE_GROWTH)
