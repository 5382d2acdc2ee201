"""R-hat, effective sample size (ESS) and Monte Carlo standard error (MCSE): Vehtari et al. (2021).

The tests hold these to ArviZ's values. Importing ArviZ would take a third of a small fit's time,
and the estimators in stanli overstate the tail ESS of chains that mix slowly.
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np
import pandas as pd

from stangen.arrays import Floats


def compute_split_rhat(values: Floats) -> Floats:
    """Split R-hat of [chains, draws, ...], without rank normalization, which is slow."""
    halves = _split_chains(values if len(values) > 1 else _split_chains(values))
    return _compute_rhat(halves)


def compute_rank_rhat(values: Floats) -> float:
    """The larger of the rank-normalized and the folded split R-hat of [chains, draws]."""
    halves = _split_chains(values if len(values) > 1 else _split_chains(values))
    folded = np.abs(halves - np.median(halves))
    return max(float(_compute_rhat(_normalize_ranks(series))) for series in (halves, folded))


def compute_bulk_ess(values: Floats) -> float:
    return _compute_ess(_normalize_ranks(_split_chains(values)))


def compute_mean_mcse(values: Floats) -> float:
    return float(values.std(ddof=1) / np.sqrt(_compute_ess(_split_chains(values))))


def compute_sd_mcse(values: Floats) -> float:
    """The delta method, from the MCSE of the mean squared deviation."""
    squares = (values - values.mean()) ** 2
    return float(np.sqrt(squares.var() / _compute_ess(_split_chains(squares)) / squares.mean()) / 2)


def compute_quantile_ess(values: Floats, level: float) -> float:
    return _compute_ess(_split_chains(1.0 * (values <= np.quantile(values, level))))


def compute_quantile_mcse(values: Floats, level: float, ess: float) -> float:
    """Half the distance between the quantiles one standard error of the level to each side."""
    level_error = np.sqrt(level * (1 - level) / ess)
    levels = np.clip([level - level_error, level + level_error], 0, 1)
    return float(np.ptp(np.quantile(values, levels)) / 2)


def compute_pareto_k(values: Floats) -> float:
    """The generalized Pareto shape of the heavier tail. Moments of order 1 / k are infinite.

    It is the estimator of Zhang and Stephens (2009), on the tail that Vehtari et al. (2024) use.
    """
    ordered, count = np.sort(values, axis=None), int(min(3 * np.sqrt(values.size), values.size / 5))
    if count < 5:
        return np.nan
    tails = ordered[-count:] - ordered[-count - 1], ordered[count] - ordered[count - 1 :: -1]
    return float(np.fmax(*map(_fit_pareto_shape, tails)))


def _fit_pareto_shape(excess: Floats) -> float:
    count, grid_size = len(excess), 30 + int(np.sqrt(len(excess)))
    if (quartile := excess[int(count / 4 + 0.5) - 1]) <= 0:
        return np.nan
    grid = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    slopes = grid / (3 * quartile) + 1 / excess[-1]
    shapes = np.log1p(-slopes[:, None] * excess).mean(axis=1)
    profile = count * (np.log(-slopes / shapes) - shapes - 1)
    slope = np.average(slopes, weights=np.exp(profile - profile.max()))
    return float((count * np.log1p(-slope * excess).mean() + 5) / (count + 10))


def _split_chains(values: Floats) -> Floats:
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, -half:]])


def _normalize_ranks(values: Floats) -> Floats:
    ranks = pd.Series(values.ravel()).rank().to_numpy().reshape(values.shape)
    return np.asarray(_compute_normal_scores(values.size)[(2 * ranks).astype(int) - 2])


@lru_cache(maxsize=1)
def _compute_normal_scores(count: int) -> Floats:
    """Blom's scores of the ranks 1, 1.5, ..., `count`: ties have their mean rank."""
    probabilities = (np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4)
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())))


def _compute_rhat(values: Floats) -> Floats:
    draw_count = values.shape[1]
    if draw_count < 2:
        return np.full(values.shape[2:], np.nan)
    with np.errstate(all="ignore"):
        between, within = values.mean(axis=1).var(axis=0, ddof=1), values.var(axis=1, ddof=1)
        return np.asarray(np.sqrt(between / within.mean(axis=0) + 1 - 1 / draw_count))


def _compute_ess(values: Floats) -> float:
    """Geyer's initial monotone sequence estimator, over [chains, draws]."""
    if np.ptp(values) == 0:
        return float(values.size)
    count, means = values.shape[1], values.mean(axis=1, keepdims=True)
    power = np.abs(np.fft.rfft(values - means, 2 * count)) ** 2
    autocovariance = np.fft.irfft(power.mean(axis=0))[:count] / count
    within = autocovariance[0] * count / (count - 1)
    correlation = 1 - (within - autocovariance) / (autocovariance[0] + means.var(ddof=1))
    correlation[0] = 1
    pair_count = max((count - 1) // 2, 1)
    pairs = correlation[: 2 * pair_count].reshape(-1, 2).sum(axis=1)
    end = np.flatnonzero(np.r_[pairs[:-1] <= 0, True])[0]
    remainder = correlation[2 * end] if pairs[end] >= 0 else max(correlation[2 * end], 0)
    autocorrelation_time = 2 * np.minimum.accumulate(pairs[:end]).sum() + remainder - 1
    return float(values.size / max(autocorrelation_time, 1 / np.log10(values.size)))
