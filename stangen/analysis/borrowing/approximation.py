"""Approximates posterior draws by a mixture of multivariate normals."""

import numpy as np
from scipy import optimize

from stangen.arrays import Floats
from stangen.model.joint_prior import NormalMixture, ScoreTransform

MAX_COMPONENTS = 6
_MAX_MIXTURE_VALUES = 8000  # keeps the prior within the size limit of a spec
_MAX_ITERATIONS = 200
_TOLERANCE = 1e-4  # in the mean log density
# 0.5 gives exponential tails and 1 normal ones. The log of a value with a normal tail needs more,
# or its SD is overstated; still lighter tails would overstate a conflict with later data.
_TAIL_RANGE = (0.5, 1.5)


def approximate_draws(
    vectors: Floats, effective_size: float
) -> tuple[ScoreTransform, NormalMixture]:
    """Fit to `vectors`, [draws, coordinates], and select the form with the lowest BIC.

    The BIC counts `effective_size` draws, so that no component fits the chains' autocorrelation.
    """
    size = vectors.shape[1]
    values_per_component = (size + 1) * (size + 2) // 2
    penalty = np.log(effective_size) / (2 * effective_size)  # for each value, in mean log density
    linear = ScoreTransform(
        vectors.mean(axis=0), vectors.std(axis=0), np.zeros(size), np.ones(size)
    )
    rng, candidates = np.random.default_rng(0), []
    for transform in (linear, _fit_transform(vectors, penalty)):
        scores, log_slopes = transform.compute_scores(vectors)
        shape_count = np.count_nonzero(transform.skew) + np.count_nonzero(transform.tail - 1)
        previous = -np.inf
        for count in range(1, MAX_COMPONENTS + 1):
            fits = (_fit_mixture(scores, count, rng) for _ in range(min(count, 3)))
            log_density, mixture = max(fits, key=lambda fit: fit[0])
            value_count = count * values_per_component + shape_count
            criterion = log_density + log_slopes.mean() - penalty * value_count
            if criterion <= previous or (count > 1 and value_count > _MAX_MIXTURE_VALUES):
                break
            candidates.append((previous := criterion, transform, mixture))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _fit_transform(vectors: Floats, penalty: float) -> ScoreTransform:
    """Fit each coordinate's transform by maximum likelihood; keep it linear where that suffices."""

    def compute_loss(shape: Floats, standardized: Floats) -> float:
        scores, log_slopes = ScoreTransform(*shape[:, None]).compute_scores(standardized[:, None])
        return float(np.mean(0.5 * scores[:, 0] ** 2 - log_slopes))

    shapes, linear = [], np.array([0.0, 1, 0, 1])
    bounds = [(-5, 5), (0.02, 5), (-3, 3), _TAIL_RANGE]
    for column in vectors.T:
        mean, sd = column.mean(), column.std()
        standardized = (column - mean) / sd
        result = optimize.minimize(compute_loss, linear, (standardized,), bounds=bounds)
        is_better = result.fun + 2 * penalty < compute_loss(linear, standardized)
        center, width, skew, tail = result.x if is_better else linear
        shapes.append((mean + sd * center, sd * width, skew, tail))
    return ScoreTransform(*np.transpose(shapes))


def _fit_mixture(
    points: Floats, count: int, rng: np.random.Generator
) -> tuple[float, NormalMixture]:
    """Run EM from a random partition. Return the mean log density, and the mixture.

    Each covariance is shrunk towards the pooled one, so that no component collapses.
    """
    pooled, pseudo_count = np.atleast_2d(np.cov(points.T)), points.shape[1] + 2
    pooled = pooled + 1e-9 * np.diag(np.diag(pooled))
    seeds = points[rng.choice(len(points), count, replace=False)]
    log_terms = -0.5 * ((points - seeds[:, None]) ** 2).sum(axis=-1)
    log_density = -np.inf
    for _ in range(_MAX_ITERATIONS):
        memberships = np.exp(log_terms - np.logaddexp.reduce(log_terms))
        totals = memberships.sum(axis=1) + 1e-9
        means = memberships @ points / totals[:, None]
        centered = points - means[:, None]
        scatter = (centered * memberships[..., None]).mT @ centered + pseudo_count * pooled
        covariances = scatter / (totals + pseudo_count)[:, None, None]
        mixture = NormalMixture(totals / totals.sum(), means, covariances)
        log_terms = mixture.compute_log_terms(points)
        previous, log_density = log_density, float(np.logaddexp.reduce(log_terms).mean())
        if abs(log_density - previous) < _TOLERANCE:
            break
    return log_density, mixture
