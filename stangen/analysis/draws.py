"""Posterior draws for fitted or new subjects, and the program's outputs at those draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stangen.arrays import Floats, Ints
from stangen.dataset.errors import make_data_error
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.errors import InputError
from stangen.fits.storage import Fit
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import draw_effects
from stangen.model.model import EffectBlock, Endpoint, Model
from stangen.model.tree import ZERO
from stangen.runtime.draws import Draws, count_draws, get_thinned_indices, index_draws

MAX_BATCH_VALUES = 3_000_000  # draws times rows in one run of the program, which bounds memory
DEFAULT_INTERVAL = 0.9


@dataclass(frozen=True, eq=False)
class JointDraws:
    """Joint draws of the population parameters and of some subjects' random effects."""

    model: Model
    population: Draws
    effects: Draws
    # [draws, subjects]: draw indices from importance resampling, which differ by subject
    resampled: Ints | None = None

    @property
    def size(self) -> int:
        return count_draws(self.population)

    def thin_to(self, max_count: int) -> Self:
        indices = get_thinned_indices(self.size, max_count)
        population, effects = (index_draws(x, indices) for x in (self.population, self.effects))
        return replace(self, population=population, effects=effects, resampled=None)

    def remove_effects(self) -> Self:
        """Return the draws of typical subjects."""
        effects = {name: np.zeros_like(eta) for name, eta in self.effects.items()}
        return replace(self, effects=effects, resampled=None)

    def isolate_prediction(self, records: Records, endpoint: int) -> tuple[Self, Records]:
        """Return draws and records whose only endpoint, 0, is the prediction of `endpoint`."""
        isolated = replace(
            records,
            endpoint=np.where(records.endpoint == endpoint, 0, -1),
            observed=np.zeros_like(records.observed),
            censored=np.zeros_like(records.censored),
        )
        return replace(self, model=isolate_prediction(self.model, endpoint)), isolated

    def evaluate_rows(
        self, records: Records, rows: Ints, rng: np.random.Generator
    ) -> dict[str, Floats]:
        """Return ipred, log_lik and replicate, each [draws, rows]; NaN at a rejected draw."""
        seed = int(rng.integers(2**31))
        outputs = evaluate_model(
            self.model, records, self.population, self.effects, rows=rows, seed=seed
        )
        if self.resampled is None:
            return outputs
        indices = self.resampled[:, records.subject[rows]]
        return {name: np.take_along_axis(x, indices, axis=0) for name, x in outputs.items()}

    def iter_batches(self, item_count: int, rows_per_item: int = 1) -> Iterator[slice]:
        """Yield slices of the items, each small enough for one run of the program."""
        step = max(1, MAX_BATCH_VALUES // (self.size * rows_per_item))
        return (slice(start, start + step) for start in range(0, item_count, step))


def isolate_prediction(model: Model, endpoint: int) -> Model:
    """Return a model whose program solves only what that prediction reads, and simulates no DV."""
    source = model.endpoints[endpoint]
    isolated = Endpoint(source.name, source.prediction, None, None, ZERO, None, (), source.location)
    return replace(model, endpoints=(isolated,), parameterization="non_centered")


def load_fitted_draws(fit: Fit, max_count: int) -> JointDraws:
    draws = JointDraws(fit.model, fit.get_population_draws(), fit.get_effect_draws())
    return draws.thin_to(max_count)


def load_population_draws(fit: Fit, count: int) -> Draws:
    """Return `count` evenly thinned draws, repeated if the fit has fewer."""
    return _resample_draws(fit.get_population_draws(), count)


def _resample_draws(draws: Draws, count: int) -> Draws:
    return index_draws(draws, np.resize(get_thinned_indices(count_draws(draws), count), count))


def draw_new_subjects(
    fit: Fit, records: Records, count: int, rng: np.random.Generator
) -> JointDraws:
    """A new subject in a group of the fit has that group's effects."""
    population = load_population_draws(fit, count)
    effects = draw_effects(fit.model, records, population, rng)
    if groups := [block for block in fit.model.blocks if block.is_group]:
        names = [effect.name for block in groups for effect in block.effects]
        fitted = {name: x for name, x in fit.get_effect_draws().items() if name in names}
        _copy_fitted_levels(fit, records, groups, _resample_draws(fitted, count), effects)
    return JointDraws(fit.model, population, effects)


def match_known_subjects(
    fit: Fit, records: Records, max_count: int, rng: np.random.Generator
) -> JointDraws:
    """Return the fitted effects for `records` by ID; those of new occasions are simulated."""
    if (unknown := ~np.isin(records.subject_ids, fit.records.subject_ids)).any():
        first_rows = np.unique(records.subject, return_index=True)[1]
        cause = "The fit has no subject with this ID. Leave out --known to predict new subjects."
        raise make_data_error(records, first_rows[unknown], cause)
    fitted = load_fitted_draws(fit, max_count)
    effects = draw_effects(fit.model, records, fitted.population, rng)
    _copy_fitted_levels(fit, records, fit.model.blocks, fitted.effects, effects)
    return replace(fitted, effects=effects)


def _copy_fitted_levels(
    fit: Fit, records: Records, blocks: Sequence[EffectBlock], fitted: Draws, effects: Draws
) -> None:
    """Overwrite `effects` at the levels of `records` that the fit has too."""
    for block in blocks:
        old, new = (build_effect_levels(x, block.per).labels for x in (fit.records, records))
        fitted_index = {label: k for k, label in enumerate(old)}
        source = np.array([fitted_index.get(label, -1) for label in new])
        for name in (effect.name for effect in block.effects):
            effects[name][:, source >= 0] = fitted[name][:, source[source >= 0]]


def get_quantile_levels(interval: float = DEFAULT_INTERVAL) -> dict[str, float]:
    """Return the lower bound, median and upper bound of a central interval, by column suffix."""
    if not 0 < interval < 1:
        raise InputError(f"--interval must be between 0 and 1, such as 0.95, not {interval:g}.")
    levels = [round((1 + side * interval) / 2, 12) for side in (-1, 0, 1)]
    return {f"q{np.format_float_positional(100 * x, 10, trim='-')}": x for x in levels}


def compute_quantiles(values: Floats, interval: float = DEFAULT_INTERVAL) -> Floats:
    """Return order statistics over axis 0, ignoring NaN; integer outcomes stay integers."""
    ordered = np.sort(values, axis=0)
    count = (~np.isnan(values)).sum(axis=0)
    levels = list(get_quantile_levels(interval).values())
    indices = np.multiply.outer(levels, count + 1).round() - 1
    indices = np.clip(indices, 0, np.maximum(count - 1, 0)).astype(np.int64)
    return np.take_along_axis(ordered, indices, axis=0)


def build_quantile_columns(name: str, values: Floats, interval: float) -> dict[str, Floats]:
    headers = [f"{name}_{suffix}" for suffix in get_quantile_levels(interval)]
    return dict(zip(headers, compute_quantiles(values, interval), strict=True))
