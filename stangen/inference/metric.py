"""The inverse metric, from pilot draws and the log density's gradients at them.

For a normal posterior the gradients' covariance is the inverse of the draws'. The geometric
mean of the two estimates needs far fewer draws than either; this is nutpie's estimator.
"""

import numpy as np

from stangen.arrays import Floats

# Stan multiplies by a dense metric four times per step; past this size that outweighs its gain.
MAX_DENSE_DIMENSION = 400
EIGENVALUE_CUTOFF = 2.0
DENSE_MICROSECONDS_PER_ELEMENT = 0.0025  # per leapfrog step


def estimate_diagonal_metric(positions: Floats, gradients: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = positions.std(axis=0) / gradients.std(axis=0)
    return np.asarray(np.clip(np.nan_to_num(ratio, nan=1.0), 1e-20, 1e10))


def estimate_low_rank_metric(
    positions: Floats, gradients: Floats, gradient_microseconds: float = np.inf
) -> Floats:
    """Correct the diagonal metric along eigenvectors whose eigenvalue is beyond the cutoff.

    The metric stays diagonal unless the predicted gain in ESS exceeds the added time per step.
    """
    diagonal = estimate_diagonal_metric(positions, gradients)
    if len(diagonal) > MAX_DENSE_DIMENSION:
        return diagonal
    scale = np.sqrt(diagonal)
    position_covariance = _estimate_covariance(positions / scale)
    gradient_covariance = _estimate_covariance(gradients * scale)
    sqrt = _compute_matrix_power(gradient_covariance, 0.5)
    inverse_sqrt = _compute_matrix_power(gradient_covariance, -0.5)
    whitened_mean = _compute_matrix_power(sqrt @ position_covariance @ sqrt, 0.5)
    eigenvalues, eigenvectors = np.linalg.eigh(inverse_sqrt @ whitened_mean @ inverse_sqrt)
    is_outlier = (eigenvalues > EIGENVALUE_CUTOFF) | (eigenvalues < 1 / EIGENVALUE_CUTOFF)
    eigenvalues = np.clip(eigenvalues, 1e-6, 1e6)
    variances, basis = eigenvalues[is_outlier], eigenvectors[:, is_outlier]
    # A trajectory grows with the widest direction, and its steps shrink with the narrow ones.
    stiffness = np.sum(eigenvalues**-2.0) / np.sum(np.where(is_outlier, 1, eigenvalues) ** -2.0)
    gain = np.sqrt(variances.max(initial=1)) * stiffness**0.25
    if gain <= 1 + DENSE_MICROSECONDS_PER_ELEMENT * len(scale) ** 2 / gradient_microseconds:
        return diagonal
    dense = np.outer(scale, scale) * (np.eye(len(scale)) + (basis * (variances - 1)) @ basis.T)
    return np.asarray((dense + dense.T) / 2)


def _estimate_covariance(samples: Floats) -> Floats:
    """Regularized towards the diagonal metric, more strongly with fewer draws per dimension."""
    count, dimension = samples.shape
    centered = samples - samples.mean(axis=0)
    shrinkage = 0.3 * (dimension / count) ** 2
    return np.asarray(centered.T @ centered / count + shrinkage * np.eye(dimension))


def _compute_matrix_power(matrix: Floats, exponent: float) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray((eigenvectors * np.maximum(eigenvalues, 1e-12) ** exponent) @ eigenvectors.T)
