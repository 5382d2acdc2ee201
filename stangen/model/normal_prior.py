"""The normal and lognormal CDF and quantiles, as in scipy.stats, whose import takes a second."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats

_erfc = np.vectorize(math.erfc, otypes=[float])


@dataclass(frozen=True)
class NormalPrior:
    """Has the method names of a frozen scipy distribution. Invalid arguments give NaN."""

    mu: Floats
    sigma: Floats
    is_lognormal: bool

    def cdf(self, value: float) -> Floats:
        return np.asarray(_erfc(-self._standardize_value(value) / math.sqrt(2)) / 2)

    def sf(self, value: float) -> Floats:
        return np.asarray(_erfc(self._standardize_value(value) / math.sqrt(2)) / 2)

    def ppf(self, probability: ArrayLike) -> Floats:
        return self._unstandardize_score(_compute_normal_quantiles(probability))

    def isf(self, probability: ArrayLike) -> Floats:
        return self._unstandardize_score(-_compute_normal_quantiles(probability))

    def _standardize_value(self, value: float) -> Floats:
        normal_value = np.log(max(value, 0)) if self.is_lognormal else value
        return np.where(self.sigma > 0, (normal_value - self.mu) / self.sigma, np.nan)

    def _unstandardize_score(self, score: Floats) -> Floats:
        value = np.where(self.sigma > 0, self.mu + self.sigma * score, np.nan)
        return np.exp(value) if self.is_lognormal else value


def _compute_normal_quantiles(probability: ArrayLike) -> Floats:
    values = np.asarray(probability, dtype=float)
    quantiles = np.select([values == 0, values == 1], [-np.inf, np.inf], np.nan)
    is_interior = (values > 0) & (values < 1)
    quantiles[is_interior] = list(map(NormalDist().inv_cdf, values[is_interior].tolist()))
    return quantiles
