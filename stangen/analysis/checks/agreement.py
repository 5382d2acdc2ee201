"""z statistics of MCMC draws against a reference summary, with the Monte Carlo error of both."""

from collections.abc import Sequence

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats
from scipy.special import exprel, ndtri

from stangen.arrays import Floats

FALSE_POSITIVE_RATE = 0.001  # of a correct fit, over all its quantities together
QUANTILE_LEVELS = {"q5": 0.05, "q95": 0.95}
_MIN_SKEWED_LOG_SD = 0.4
_MAX_LOG_SD = 3.0


def compute_z_limit(quantity_count: int) -> float:
    """Return the Bonferroni limit on |z|, from Student's t since the errors are estimated."""
    tail_count = 2 * 3 * quantity_count  # two-sided tests of the mean, the SD and the quantiles
    return float(stats.t.isf(FALSE_POSITIVE_RATE / tail_count, df=100))


def compare_moments(
    draws: Floats, mean: float, sd: float, ess: float, limit: float
) -> dict[str, float]:
    """Return mean, sd, z_mean and z_sd of `draws` as [chains, draws]."""
    fit_mean, fit_sd = draws.mean(), draws.std(ddof=1)
    moments = {"mean": fit_mean, "sd": fit_sd}
    if np.ptp(draws) == 0 or sd == 0:  # a constant, which the reference may have rounded
        same = np.isclose(fit_mean, mean, rtol=1e-4, atol=0) and max(fit_sd, sd) <= 1e-9 * abs(mean)
        return moments | dict.fromkeys(["z_mean", "z_sd"], 0 if same else np.inf)
    squares = ((draws - fit_mean) / fit_sd) ** 2
    fit_ess, squares_ess = array_stats.ess(np.stack([draws, squares]), method="mean")
    # The reference's tails and mixing are taken to be like the fit's.
    reference_squares_ess = ess * min(squares_ess / fit_ess, 1)
    # Draws that miss a long tail understate both the SD and its error, so the kurtosis is at
    # least that of a shifted lognormal with the same quantiles. Its shape errs in the same
    # direction, and is raised by about two standard errors.
    log_sd = _estimate_log_sd(draws) * (1 + 3 / np.sqrt(fit_ess))
    scores = ndtri((np.arange(draws.size) + 0.5) / draws.size)
    kurtosis = stats.kurtosis(scores * exprel(log_sd * scores), fisher=False)
    squares_sd = max(squares.std(), np.sqrt(kurtosis - 1))
    sd_error = 0.5 * squares_sd * np.sqrt(1 / squares_ess + 1 / reference_squares_ess)
    if fit_sd < sd:
        sd_error = np.hypot(sd_error, _compute_outlier_inflation(log_sd, ess, limit) / limit)
    return moments | {
        "z_mean": (fit_mean - mean) / (max(fit_sd, sd) * np.sqrt(1 / fit_ess + 1 / ess)),
        "z_sd": np.log(fit_sd / sd) / sd_error,
    }


def compare_quantiles(draws: Floats, quantiles: Sequence[float], ess: float) -> float:
    """Return the largest z of the reference's quantiles; NaN unless the draws are skewed.

    The SD of a skewed quantity is too noisy to show a wrong spread, but its quantiles are not.
    """
    if _estimate_log_sd(draws) < _MIN_SKEWED_LOG_SD or np.isnan(quantiles).any():
        return np.nan
    bulk_ess, z_values = array_stats.ess(draws, method="bulk"), []
    for level, quantile in zip(QUANTILE_LEVELS.values(), quantiles, strict=True):
        # With ties, the quantile covers a range of probabilities.
        fraction = np.clip(level, np.mean(draws < quantile), np.mean(draws <= quantile))
        tail_ess = array_stats.ess(draws, method="quantile", prob=level)
        variance = 1 / tail_ess + 1 / (ess * min(tail_ess / bulk_ess, 1))
        # The arcsine transform stabilizes the variance of a proportion.
        difference = 2 * (np.arcsin(np.sqrt(level)) - np.arcsin(np.sqrt(fraction)))
        z_values.append(float(difference / np.sqrt(variance)))
    return max(z_values, key=abs)


def _estimate_log_sd(draws: Floats) -> float:
    """Return the shape of the shifted lognormal with the draws' quantile skewness; 0 if normal."""
    lower, upper = np.diff(np.quantile(draws, [0.05, 0.5, 0.95]))
    if min(lower, upper) == 0:
        return 0.0
    return float(min(abs(np.log(upper / lower)) / ndtri(0.95), _MAX_LOG_SD))


def _compute_outlier_inflation(log_sd: float, ess: float, limit: float) -> float:
    """Return the increase in the reference's log SD from one draw as improbable as `limit`."""
    score = -ndtri(stats.t.sf(limit, df=100) / max(ess, 1))
    deviation = score * exprel(log_sd * score)
    variance = np.exp(log_sd**2) * exprel(log_sd**2)
    return float(0.5 * np.log1p(deviation**2 / (variance * ess)))
