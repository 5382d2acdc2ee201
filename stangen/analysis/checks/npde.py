"""Normalized prediction distribution errors (Brendel et al. 2006), on normal scores."""

import numpy as np
from scipy.special import ndtri

from stangen.arrays import Floats, Ints

_REPLICATES_PER_OBSERVATION = 4  # needed to estimate the covariance of a subject's observations


def compute_npde(values: Floats, subject: Ints, rng: np.random.Generator) -> Floats:
    """Return the NPDE of each row of `values`, [1 + replicates, observations], against the others.

    The data and the replicates are treated alike, so under the model each NPDE is exactly standard
    normal, up to the resolution of the ranks. Decorrelating the normal scores, and not the values,
    keeps a skewed error model from leaving correlations. Ties are ranked at random.
    """
    scores = _compute_normal_scores(values.T, rng)
    max_size = max(1, len(values) // _REPLICATES_PER_OBSERVATION)
    for rows in np.split(scores, np.flatnonzero(np.diff(subject)) + 1):
        for block in np.array_split(rows, -(-len(rows) // max_size)):
            covariance = block @ block.T / len(values) + 1e-8 * np.eye(len(block))
            block[:] = np.linalg.inv(np.linalg.cholesky(covariance)) @ block
    return _compute_normal_scores(scores, rng).T


def _compute_normal_scores(values: Floats, rng: np.random.Generator) -> Floats:
    """Replace each row by the normal scores of its ranks."""
    order = np.argsort(values)
    has_ties = (np.diff(np.take_along_axis(values, order, axis=1)) == 0).any(axis=1)
    order[has_ties] = np.lexsort((rng.random(values[has_ties].shape), values[has_ties]))
    scores, count = np.empty(values.shape), values.shape[1]
    np.put_along_axis(scores, order, ndtri((np.arange(count) + 0.5) / count), axis=1)
    return scores


def compute_npde_p_value(npde: Floats, subject: Ints) -> float:
    """Return the fraction of rows with moments and a serial correlation as extreme as row 0's."""
    squares = npde * npde
    serial = npde[:, 1:] * npde[:, :-1] * (np.diff(subject) == 0)
    statistics = np.array([x.sum(axis=1) for x in (npde, squares, squares * npde, serial)])
    statistics = statistics[statistics.std(axis=1) > 0].T
    distance = np.square((statistics - statistics.mean(axis=0)) / statistics.std(axis=0)).sum(
        axis=1
    )
    return float(np.mean(distance >= distance[0]))
