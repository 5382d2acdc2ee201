"""The visual predictive check: statistics of the data in bins, against those of replicates."""

from dataclasses import dataclass

import numpy as np

from stangen.analysis.checks.binning import MIN_BIN_SIZE, Bins, assign_bins
from stangen.arrays import Floats, Mask

_MAX_CATEGORIES = 6


@dataclass(frozen=True, eq=False)
class VpcData:
    """One endpoint's observations. In `values`, row 0 is the data and the rest are replicates."""

    x: Floats
    values: Floats  # [1 + replicates, observations]; censored values equal their limits
    is_censored: Floats  # same shape, 0 or 1
    typical: Floats  # the population prediction
    is_relative: bool  # the error grows with the prediction
    is_discrete: bool


@dataclass(frozen=True, eq=False)
class VpcStatistics:
    x: Floats  # each bin's median
    statistics: dict[str, Floats]  # each [1 + replicates, bins]
    censored: Floats  # same shape: the fraction of censored values
    points: Floats | None  # the observations after any correction; None for categories

    @property
    def p_value(self) -> float:
        """The fraction of rows whose standardized distance from the mean is at least the data's."""
        cells = np.hstack([*self.statistics.values(), self.censored])
        cells = np.hstack([np.log(c[:, None]) if c.min() > 0 else c[:, None] for c in cells.T])
        sd = cells.std(axis=0)
        varies = sd > 1e-12 * np.abs(cells).max(axis=0)
        distance = (((cells - cells.mean(axis=0))[:, varies] / sd[varies]) ** 2).sum(axis=1)
        return float(np.mean(distance >= distance[0]))


def compute_vpc(data: VpcData, *, corrected: bool = False, bins: Bins = None) -> VpcStatistics:
    """`corrected` rescales each value to its bin's median prediction (Bergstrand et al. 2011)."""
    groups, values = assign_bins(data.x, bins, data.typical), data.values
    if corrected and not data.is_discrete:
        values = values.copy()
        for rows in groups:
            typical = data.typical[rows]
            if data.is_relative and typical.min() > 1e-200:
                values[:, rows] *= np.median(typical) / typical
            else:
                values[:, rows] += np.median(typical) - typical

    def average_bins(matrix: Floats | Mask) -> Floats:
        return np.transpose([matrix[:, rows].mean(axis=1) for rows in groups])

    points: Floats | None = values[0]
    if data.is_discrete and len(levels := np.unique(values)) <= _MAX_CATEGORIES:
        categories = levels[1:] if len(levels) == 2 else levels
        statistics = {f"fraction of {k:g}": average_bins(values == k) for k in categories}
        points = None
    else:
        probs = {"median": 0.5}
        if np.median([len(rows) for rows in groups]) >= MIN_BIN_SIZE:
            probs = {"5th percentile": 0.05, "median": 0.5, "95th percentile": 0.95}
        by_bin = [np.quantile(values[:, rows], list(probs.values()), axis=1) for rows in groups]
        statistics = dict(zip(probs, np.stack(by_bin, axis=-1), strict=True))
    x = np.array([np.median(data.x[rows]) for rows in groups])
    return VpcStatistics(x, statistics, average_bins(data.is_censored), points)
