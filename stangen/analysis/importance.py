"""Importance sampling of each subject's random effects, for all subjects at once.

It works on z, the effects divided by the Cholesky factor of their covariance, whose prior is
standard normal at every population draw. A subject's z includes its between-occasion effects.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from stangen.analysis.draws import MAX_BATCH_VALUES, JointDraws
from stangen.arrays import Floats, Ints
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.inference.evaluation import evaluate_model
from stangen.model.heavy_tails import convert_tails
from stangen.model.population import build_covariance_matrix
from stangen.runtime.draws import Draws, count_draws, index_draws

_DF = 7
_PRIOR_WEIGHT = 0.1  # defensive mixture component, which bounds the importance weights


class WhitenedEffects:
    """Converts between random effects and z, as [..., draws, all effects], at population draws."""

    def __init__(self, draws: JointDraws, records: Records) -> None:
        """The effects of groups belong to no one subject, so they keep their values in `draws`."""
        model, population = draws.model, draws.population
        self.model, self.records, self.population = model, records, population
        self._blocks = [block for block in model.blocks if not block.is_group]
        shared = [
            effect.name for block in model.blocks if block.is_group for effect in block.effects
        ]
        self._group_effects = {name: draws.effects[name] for name in shared}
        self.size = count_draws(population)
        block_subjects = [
            build_effect_levels(records, block.per).subject.repeat(len(block.effects))
            for block in self._blocks
        ]
        self._block_ends = np.cumsum([len(ids) for ids in block_subjects], dtype=np.int64)
        subjects = np.concatenate([np.empty(0, np.int64), *block_subjects])
        counts = np.bincount(subjects, minlength=len(records.subject_ids))
        self.columns: list[Ints] = np.split(subjects.argsort(stable=True), counts.cumsum()[:-1])
        self.dimension = len(subjects)
        self._factors = [
            np.linalg.cholesky(build_covariance_matrix(block, model, population))
            for block in self._blocks
        ]
        # Normal scores of the ranks, which are robust to heavy tails.
        varying = [values for values in population.values() if np.ptp(values) > 0]
        varying += [level for eta in self._group_effects.values() for level in eta.T]
        ranks = stats.rankdata(np.reshape(varying, (-1, self.size)), axis=1).T
        self.regressors: Floats = stats.norm.ppf(ranks / (self.size + 1))

    def to_z(self, effects: Draws) -> Floats:
        parts = [np.empty((self.size, 0))]
        for block, factor in zip(self._blocks, self._factors, strict=True):
            eta = np.stack([effects[effect.name] for effect in block.effects], axis=-1)
            whitened = eta @ np.linalg.inv(factor).mT
            z = convert_tails(self.model, block, self.population, whitened, to_normal=True)
            parts.append(z.reshape(self.size, -1))
        return np.hstack(parts)

    def to_effects(self, z: Floats) -> dict[str, Floats]:
        """Return effects by name; any leading axis of z is flattened into the draws."""
        repeats = int(np.prod(z.shape[:-2]))
        effects = {name: np.tile(eta, (repeats, 1)) for name, eta in self._group_effects.items()}
        parts = np.split(z, self._block_ends, axis=-1)
        for block, factor, part in zip(self._blocks, self._factors, parts, strict=False):
            normal = part.reshape(*z.shape[:-1], -1, len(block.effects))
            eta = convert_tails(self.model, block, self.population, normal) @ factor.mT
            eta = eta.reshape(-1, *eta.shape[-2:])
            effects |= {effect.name: eta[..., k] for k, effect in enumerate(block.effects)}
        return effects

    def compute_log_likelihood(self, z: Floats) -> Floats:
        """Map z [proposals, draws, effects] to [proposals, draws, subjects]; NaN if rejected."""
        population = index_draws(self.population, np.tile(np.arange(self.size), len(z)))
        effects = self.to_effects(z)
        outputs = evaluate_model(self.model, self.records, population, effects, output="subjects")
        return outputs["subject_log_lik"].reshape(len(z), self.size, -1)


@dataclass(frozen=True, eq=False)
class Proposal:
    """Per subject, a mixture of the prior and a Student t centered by the population draw."""

    effects: WhitenedEffects
    location: Floats  # [draws, all effects]
    cholesky_factors: list[Floats]  # the Cholesky factor of each subject's scale

    @classmethod
    def from_prior(cls, effects: WhitenedEffects) -> Self:
        factors = [np.eye(len(columns)) for columns in effects.columns]
        return cls(effects, np.zeros((effects.size, effects.dimension)), factors)

    @classmethod
    def from_draws(cls, effects: WhitenedEffects, z: Floats, weights: Floats | None = None) -> Self:
        """Fit by ridge regression of z on the population draws, weighted per subject."""
        location, factors = np.zeros(z.shape[1:]), []
        x = np.c_[np.ones(effects.size), effects.regressors]
        ridge = np.diag(np.r_[0, np.full(x.shape[1] - 1, x.shape[1])])
        for subject, columns in enumerate(effects.columns):
            w = np.ones(z.shape[:2]) if weights is None else weights[..., subject]
            w = w * w.sum() / np.sum(w**2)  # rescaled to sum to the effective sample size
            subject_z = z[..., columns]
            moment = x.T @ np.einsum("ts,tsq->sq", w, subject_z)
            location[:, columns] = x @ np.linalg.solve((x.T * w.sum(axis=0)) @ x + ridge, moment)
            residual = (subject_z - location[:, columns]).reshape(w.size, len(columns))
            scale = (residual.T * w.ravel()) @ residual / w.sum()
            jitter = np.diag(np.diag(scale) / w.sum() + 1e-12)
            factors.append(np.linalg.cholesky(scale + jitter))
        return cls(effects, location, factors)

    def draw_z(self, count: int, rng: np.random.Generator) -> Floats:
        z = rng.standard_normal((count, *self.location.shape))
        shape = (*z.shape[:2], 1)
        for columns, factor in zip(self.effects.columns, self.cholesky_factors, strict=True):
            t_scale = np.sqrt(_DF / rng.chisquare(_DF, shape))
            student = self.location[:, columns] + t_scale * z[..., columns] @ factor.T
            z[..., columns] = np.where(rng.random(shape) < _PRIOR_WEIGHT, z[..., columns], student)
        return z

    def compute_log_weights(self, z: Floats) -> Floats:
        """Return log(likelihood * prior / proposal) as [proposals, draws, subjects]."""
        log_weights = self.effects.compute_log_likelihood(z)
        for subject, columns in enumerate(self.effects.columns):
            if columns.size:
                factor, subject_z = self.cholesky_factors[subject], z[..., columns]
                scaled = (subject_z - self.location[:, columns]) @ np.linalg.inv(factor).T
                student = _compute_student_log_density(scaled) - np.log(np.diag(factor)).sum()
                prior = -0.5 * (subject_z**2 + np.log(2 * np.pi)).sum(axis=-1)
                ratio = np.log1p(-_PRIOR_WEIGHT) + student - prior
                log_weights[..., subject] -= np.logaddexp(ratio, np.log(_PRIOR_WEIGHT))
        return log_weights

    def iter_weighted_batches(
        self, count: int, rng: np.random.Generator
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield `count` proposals of z in batches, with their log weights."""
        width = self.effects.dimension + len(self.effects.columns)
        step = max(1, MAX_BATCH_VALUES // (self.effects.size * width))
        for start in range(0, count, step):
            z = self.draw_z(min(step, count - start), rng)
            yield z, self.compute_log_weights(z)


def _compute_student_log_density(x: Floats) -> Floats:
    """Of the standard multivariate t on the last axis, without SciPy's overhead for each call."""
    power = (_DF + x.shape[-1]) / 2
    constant = math.lgamma(power) - math.lgamma(_DF / 2) - x.shape[-1] / 2 * math.log(_DF * math.pi)
    return np.asarray(constant - power * np.log1p(np.einsum("...i,...i", x, x) / _DF))
