"""Pareto-smoothed leave-one-out (Vehtari et al. 2024), for many points at once.

It gives ArviZ's results, whose loop over the points takes a millisecond for each.
"""

import numpy as np
from scipy.special import exprel, logsumexp, softmax

from stangen.arrays import Floats

_PRIOR_SIZE = 10  # of the prior that pulls k towards 0.5


def compute_psis_loo(log_lik: Floats) -> Floats:
    """Map [points, draws] to elpd, Pareto k and p_loo, as [points, 3]."""
    count = log_lik.shape[1]
    tail_size = max(5, int(min(count / 5, 3 * np.sqrt(count))))
    log_ratios = np.sort(-log_lik)
    log_weights = log_ratios - log_ratios[:, -1:]
    tail, cutoff = log_weights[:, -tail_size:], log_weights[:, -tail_size - 1, None]
    with np.errstate(all="ignore"):
        shape, scale = _fit_generalized_pareto(-np.exp(tail) * np.expm1(cutoff - tail))
        survival = -np.log1p(-(np.arange(tail_size) + 0.5) / tail_size)
        quantiles = np.exp(cutoff) + scale * survival * exprel(shape * survival)
        tail[:] = np.where(np.isfinite(shape), np.minimum(np.log(quantiles), 0), tail)
        elpd = logsumexp(log_weights - log_ratios, axis=1) - logsumexp(log_weights, axis=1)
        lppd = logsumexp(log_lik, axis=1) - np.log(count)
    return np.column_stack([elpd, shape, lppd - elpd])


def _fit_generalized_pareto(excess: Floats) -> tuple[Floats, Floats]:
    """Return the shape and scale of each sorted row, as [rows, 1] (Zhang and Stephens 2009)."""
    count = excess.shape[1]
    grid_size, quartile = 30 + int(np.sqrt(count)), excess[:, [int(count / 4 - 0.5)]]
    steps = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    grid = 1 / excess[:, -1:] + steps / (3 * quartile)
    shapes = np.transpose([np.log1p(-theta[:, None] * excess).mean(axis=1) for theta in grid.T])
    weights = softmax(count * (np.log(-grid / shapes) - shapes - 1), axis=1)
    theta = np.sum(grid * weights, axis=1, keepdims=True)
    shape = np.log1p(-theta * excess).mean(axis=1, keepdims=True)
    regularized = (count * shape + 0.5 * _PRIOR_SIZE) / (count + _PRIOR_SIZE)
    return np.where(quartile > excess[:, :1], regularized, np.nan), -shape / theta
