"""A joint prior: a mixture of multivariate normals on transformed population values.

Each value is mapped to the real line by its bounds, and then to a score by a sinh-arcsinh transform
(Jones and Pewsey 2009), which removes skewness. A block's correlations enter as partial
correlations, which vary freely between -1 and 1.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats
from stangen.model import tree
from stangen.model.evaluate import compute_expression
from stangen.model.tree import Expr, Number, Ref, make_call

BORROWED_WEIGHT = "borrowed_weight"  # the probability of the borrowed part of a robust prior
SINGLE_SHARE = 0.2  # times the weight, the fraction of the rest that goes to single parameters
MIN_SINGLE_COORDINATES = 6


@dataclass(frozen=True)
class Coordinate:
    """A population value, or a partial correlation under the name of its correlation."""

    name: str
    lower: float | None
    upper: float | None

    def _build_log_distances(self) -> list[Expr]:
        """Return the log distance to the lower and the upper bound; 0 where there is none."""
        value = Ref("population", self.name)
        below = above = None
        if self.lower is not None:
            below = (tree.subtract if self.lower > 0 else tree.add)(value, Number(abs(self.lower)))
        if self.upper is not None:
            above = tree.subtract(Number(self.upper), value)
        return [
            make_call("log", distance) if distance else tree.ZERO for distance in (below, above)
        ]

    @property
    def unconstrained(self) -> Expr:
        if self.lower is None and self.upper is None:
            return Ref("population", self.name)
        return tree.subtract(*self._build_log_distances())

    @property
    def log_jacobian(self) -> Expr:
        """The log derivative of `unconstrained`."""
        total = tree.negate(tree.sum_terms(self._build_log_distances()))
        if self.lower is None or self.upper is None:
            return total
        return tree.add(make_call("log", Number(self.upper - self.lower)), total)

    def constrain_values(self, values: Floats) -> Floats:
        if self.upper is None:
            return values if self.lower is None else self.lower + np.exp(values)
        if self.lower is None:
            return self.upper - np.exp(-values)
        return np.asarray(self.lower + (self.upper - self.lower) / (1 + np.exp(-values)))


@dataclass(frozen=True)
class CoordinateSystem:
    """Maps population values by name to vectors in an unconstrained space, and back."""

    coordinates: tuple[Coordinate, ...]
    correlations: tuple[tuple[str, ...], ...]  # each block's cor_X_Y, in the order of its pairs

    @property
    def names(self) -> list[str]:
        return [coordinate.name for coordinate in self.coordinates]

    def unconstrain_values(self, population: Mapping[str, ArrayLike]) -> tuple[Floats, Floats]:
        """Return the vectors, [draws, coordinates], and the log Jacobian of each."""
        values = {name: np.asarray(population[name], float) for name in self.names}
        log_jacobian = np.zeros(())
        for names in self.correlations:
            partial = _compute_partial_correlations(np.stack([values[name] for name in names], -1))
            values |= dict(zip(names, partial.T, strict=True))
            exponents = list_jacobian_exponents(len(names), is_cholesky=False)
            log_jacobian = log_jacobian - np.log1p(-(partial**2)) @ exponents

        def evaluate(expr: Expr) -> Floats:
            return compute_expression(expr, lambda ref: values[ref.name])

        vectors = np.stack([evaluate(item.unconstrained) for item in self.coordinates], axis=-1)
        return vectors, log_jacobian + sum(evaluate(item.log_jacobian) for item in self.coordinates)

    def constrain_vectors(self, vectors: Floats) -> dict[str, Floats]:
        with np.errstate(over="ignore"):
            values = {
                coordinate.name: coordinate.constrain_values(column)
                for coordinate, column in zip(self.coordinates, vectors.T, strict=True)
            }
        for names in self.correlations:
            partial = np.stack([values[name] for name in names], axis=-1)
            values |= dict(zip(names, _compute_correlations(partial).T, strict=True))
        return values


def _count_effects(pair_count: int) -> int:
    return round((1 + math.sqrt(1 + 8 * pair_count)) / 2)


def list_jacobian_exponents(pair_count: int, *, is_cholesky: bool) -> list[float]:
    """Return the power of each 1 - partial^2 in the Jacobian of a correlation matrix or its factor.

    See Lewandowski, Kurowicka and Joe (2009).
    """
    size = _count_effects(pair_count)
    pairs = itertools.combinations(range(size), 2)
    return [((j if is_cholesky else size - 1) - i - 1) / 2 for i, j in pairs]


def _compute_partial_correlations(correlations: Floats) -> Floats:
    """Map [draws, pairs] to the correlation of each pair given the effects before its first."""
    size = _count_effects(correlations.shape[-1])
    first, second = np.triu_indices(size, 1)
    matrix = np.tile(np.eye(size), (len(correlations), 1, 1))
    matrix[:, first, second] = matrix[:, second, first] = correlations
    factor = np.linalg.cholesky(matrix)
    remainder = np.cumsum(factor[..., ::-1] ** 2, axis=-1)[..., ::-1]
    return np.asarray(factor[:, second, first] / np.sqrt(remainder[:, second, first]))


def _compute_correlations(partial: Floats) -> Floats:
    size = _count_effects(partial.shape[-1])
    first, second = np.triu_indices(size, 1)
    factor = np.tile(np.eye(size), (len(partial), 1, 1))
    factor[:, second, first] = partial
    factor[..., 1:] *= np.sqrt(np.cumprod(1 - factor**2, axis=-1))[..., :-1]
    return np.asarray((factor @ factor.mT)[:, first, second])


@dataclass(frozen=True, eq=False)
class ScoreTransform:
    """score = sinh(tail * asinh((x - center) / width) - skew), for each coordinate x."""

    center: Floats
    width: Floats
    skew: Floats
    tail: Floats

    def compute_scores(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the scores, and the log Jacobian summed over the coordinates."""
        scaled = (vectors - self.center) / self.width
        scores = np.sinh(self.tail * np.arcsinh(scaled) - self.skew)
        log_slopes = np.log(self.tail / self.width * np.hypot(1, scores) / np.hypot(1, scaled))
        return scores, log_slopes.sum(axis=-1)

    def invert_scores(self, scores: Floats) -> Floats:
        scaled = np.sinh((np.arcsinh(scores) + self.skew) / self.tail)
        return np.asarray(self.center + self.width * scaled)


@dataclass(frozen=True, eq=False)
class NormalMixture:
    weights: Floats  # [components]
    means: Floats  # [components, coordinates]
    covariances: Floats  # [components, coordinates, coordinates]

    @cached_property
    def cholesky_factors(self) -> Floats:
        return np.asarray(np.linalg.cholesky(self.covariances))

    def compute_log_terms(self, points: Floats) -> Floats:
        """Return log(weight * density) of each component, [components, points]."""
        factors = self.cholesky_factors
        whitened = (points - self.means[:, None]) @ np.linalg.inv(factors).mT
        log_scales = np.log(np.sqrt(2 * np.pi) * np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
        log_constants = np.log(self.weights) - log_scales
        return np.asarray(log_constants[:, None] - 0.5 * (whitened**2).sum(axis=-1))

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return the mean and the variance of each coordinate."""
        mean = self.weights @ self.means
        variances = np.diagonal(self.covariances, axis1=1, axis2=2) + (self.means - mean) ** 2
        return mean, self.weights @ variances

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        indices = rng.choice(len(self.weights), count, p=self.weights)
        points = rng.standard_normal((count, self.means.shape[1]))
        for index, (mean, factor) in enumerate(zip(self.means, self.cholesky_factors, strict=True)):
            points[indices == index] = mean + points[indices == index] @ factor.T
        return points

    def discount_information(self, power: float) -> "NormalMixture":
        """Divide the covariance, within and between the components, by `power`."""
        mean = self.weights @ self.means
        means = mean + (self.means - mean) / np.sqrt(power)
        return NormalMixture(self.weights, means, self.covariances / power)


@dataclass(frozen=True, eq=False)
class JointPrior:
    system: CoordinateSystem
    transform: ScoreTransform
    mixture: NormalMixture  # of the scores, already discounted by `power`
    weight: float = 1  # the rest goes to the spec's own priors
    power: float = 1
    source_name: str = ""
    source_subjects: int | None = None
    fingerprints: Sequence[str] = ()  # of the subjects that it was estimated from
    # Parameters that a robust prior may also take from the spec's priors singly. Without that, a
    # conflict in one of many would have to outweigh the agreement of all the others.
    single_names: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return self.system.names

    @property
    def is_robust(self) -> bool:
        return self.weight < 1

    @property
    def part_weights(self) -> Floats:
        """The probabilities of borrowing all, none, and all except each of `single_names`."""
        count = len(self.single_names)
        share = SINGLE_SHARE * self.weight if count else 0
        rest = (1 - self.weight) * np.r_[1 - share, np.full(count, share / max(count, 1))]
        return np.asarray(np.r_[self.weight, rest])

    def compute_log_density(self, population: Mapping[str, ArrayLike]) -> Floats:
        """Return the log density of the borrowed part, over values, SDs and correlations."""
        vectors, log_jacobian = self.system.unconstrain_values(population)
        scores, log_slope = self.transform.compute_scores(vectors)
        log_density = np.logaddexp.reduce(self.mixture.compute_log_terms(scores))
        return np.asarray(log_density + log_slope + log_jacobian)

    def convert_scores(self, scores: Floats) -> dict[str, Floats]:
        """Return the population values at `scores`, [draws, coordinates]."""
        return self.system.constrain_vectors(self.transform.invert_scores(scores))

    def compute_center(self) -> dict[str, float]:
        values = self.convert_scores(self.mixture.compute_moments()[0][None])
        return {name: float(value[0]) for name, value in values.items()}
