"""Exposure of every subject at every posterior draw, in blocks of subjects that bound memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import qmc

from stangen.analysis.draws import JointDraws
from stangen.analysis.prediction.exposure import Predictor, create_predictor, sample_curves
from stangen.analysis.prediction.metrics import METRICS, MetricCalculator, Thresholds
from stangen.analysis.regimens.exponentials import Phase, compute_phase_metrics, evaluate_phases
from stangen.analysis.regimens.schedules import Schedule
from stangen.analysis.regimens.superposition import SuperpositionSolver
from stangen.arrays import AnyArray, Floats, Ints
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.inference.inits import draw_effects
from stangen.model.model import Model
from stangen.model.tree import Ref
from stangen.runtime.draws import (
    Draws,
    count_draws,
    get_thinned_indices,
    index_draws,
)

_BLOCK_CURVE_COUNT = 12_000
_CHUNK_VALUES = 250_000
_BAND_CURVE_COUNT, _BAND_TIME_COUNT = 4000, 100
_CHECKED_COUNT, _CHECKED_FRACTIONS = 8, np.geomspace(0.001, 0.997, 12)
_SOBOL_BITS = 30


class _StratifiedGenerator(np.random.Generator):
    """Draws normal effects from a Sobol sequence over the subjects, shifted at random by draw.

    Each subject's effects are still independent standard normals. Any run of adjacent subjects
    covers the distribution evenly, so the credible intervals hold little simulation noise.
    """

    def __init__(self, rng: np.random.Generator, subject_count: int, dimension: int) -> None:
        super().__init__(rng.bit_generator)
        sobol = qmc.Sobol(max(dimension, 1), bits=_SOBOL_BITS, seed=rng)
        points = sobol.random_base2(subject_count.bit_length())[:subject_count]
        self.unused_points = (points * 2**_SOBOL_BITS).astype(np.int64)

    def standard_normal(self, size: Any = None, *arguments: Any, **options: Any) -> Any:
        subject_count, dimension = self.unused_points.shape
        if np.size(size) != 3 or size[1] != subject_count or size[2] > dimension:
            return super().standard_normal(size, *arguments, **options)
        points, self.unused_points = np.split(self.unused_points, [size[2]], axis=1)
        shifts = self.integers(2**_SOBOL_BITS, size=(size[0], 1, size[2]))
        return ndtri(((points ^ shifts) + 0.5) / 2**_SOBOL_BITS)


def draw_population_effects(
    model: Model, records: Records, population: Draws, rng: np.random.Generator
) -> JointDraws:
    """Return new subjects' effects, in single precision to halve their memory."""
    subject_count, draw_count = len(records.subject_ids), count_draws(population)
    effects: dict[str, AnyArray] = {}
    dimension = sum(len(block.effects) for block in model.blocks)
    step = max(1, _CHUNK_VALUES // subject_count)
    for start in range(0, draw_count, step):
        generator = _StratifiedGenerator(rng, subject_count, dimension)
        values = index_draws(population, slice(start, start + step))
        for name, eta in draw_effects(model, records, values, generator).items():
            if name not in effects:
                effects[name] = np.empty((draw_count, eta.shape[1]), np.float32)
            effects[name][start : start + step] = eta
    return JointDraws(model, population, effects)


@dataclass(frozen=True, eq=False)
class SimulatedExposure:
    metrics: dict[str, AnyArray]  # each [draws, subjects]
    band_times: Floats  # after the last dose
    band_curves: AnyArray  # [a few draws, subjects, band_times]; NaN after a subject's interval


def simulate_exposure(
    draws: JointDraws, records: Records, schedule: Schedule, thresholds: Thresholds
) -> SimulatedExposure:
    """Return the metrics of each subject's last interval; `draws.model` has one endpoint."""
    intervals, solver = schedule.last_intervals, SuperpositionSolver(draws.model, schedule)
    subjects, subject_count = _VirtualSubjects(draws, records), len(records.subject_ids)
    is_solvable = solver.is_applicable and _agrees_with_program(solver, draws, records)
    band_times = np.linspace(0, 1, _BAND_TIME_COUNT) ** 2 * intervals.length.max()
    band_times = np.union1d(band_times, np.median(intervals.infusion))
    band_draw_count = min(draws.size, -(-_BAND_CURVE_COUNT // subject_count))
    names = (*METRICS, *thresholds)
    # One large allocation returns to the system when it is freed, and smaller ones may not.
    storage = np.empty((len(names), draws.size, subject_count), np.float32)
    result = SimulatedExposure(
        dict(zip(names, storage, strict=True)),
        band_times,
        np.empty((band_draw_count, subject_count, len(band_times)), np.float32),
    )
    block_size = max(1, _BLOCK_CURVE_COUNT // draws.size)
    pending = np.array_split(np.arange(subject_count), -(-subject_count // block_size))
    while pending:
        block = pending.pop()
        phases = subjects.build_phases(solver, block) if is_solvable else None
        if is_solvable and not phases and len(block) > 1:
            # The program needs far more time and memory, so only the subjects that need it get it.
            pending += np.array_split(block, 2)
            continue
        levels = index_draws(thresholds, block)
        # Each subject contributes other draws, so that a band includes the uncertainty.
        band_draws = (block * band_draw_count + np.arange(band_draw_count)[:, None]) % draws.size
        if phases:
            length = np.tile(intervals.length[block], draws.size)
            tiled = {name: np.tile(level, draws.size) for name, level in levels.items()}
            metrics = compute_phase_metrics(phases, length, tiled)
            shown = (band_draws * len(block) + np.arange(len(block))).ravel()
            curves = evaluate_phases(
                [x.select_curves(shown) for x in phases], band_times[:, None]
            ).T
        else:
            own = replace(intervals.select_items(block), period=np.arange(len(block)))
            predictor = subjects.create_predictor(block)
            ((grid, values),) = sample_curves(predictor, [own], has_thresholds=bool(thresholds))
            calculator = MetricCalculator(grid, own)
            metrics = calculator.compute_metrics(values, levels)
            curves = np.array(
                [
                    np.interp(band_times, calculator.elapsed[subject], values[draw, subject])
                    for (_, subject), draw in np.ndenumerate(band_draws)
                ]
            )
        for name, metric in metrics.items():
            result.metrics[name][:, block[0] : block[-1] + 1] = metric.reshape(draws.size, -1)
        is_inside = band_times <= intervals.length[block, None]
        result.band_curves[:, block] = np.where(
            is_inside, curves.reshape(*band_draws.shape, -1), np.nan
        )
    return result


@dataclass(frozen=True, eq=False)
class _VirtualSubjects:
    """Joint draws and records, from which either solver takes a block of subjects."""

    draws: JointDraws
    records: Records

    @cached_property
    def first_rows(self) -> Ints:
        return np.unique(self.records.subject, return_index=True)[1]

    @cached_property
    def effect_levels(self) -> dict[str, Ints]:
        """Each subject's level of each effect. Subjects of one group share theirs."""
        return {
            effect.name: build_effect_levels(self.records, block.per).index_of_row[self.first_rows]
            for block in self.draws.model.blocks
            for effect in block.effects
        }

    def create_predictor(self, subjects: Ints) -> Predictor:
        effects = {
            name: self.draws.effects[name][:, pd.unique(levels[subjects])].astype(float)
            for name, levels in self.effect_levels.items()
        }
        records, _ = self.records.select_subjects(subjects)
        return create_predictor(replace(self.draws, effects=effects), records, 0)

    def build_phases(self, solver: SuperpositionSolver, subjects: Ints) -> list[Phase] | None:
        draws, columns, rows = self.draws, self.records.columns, self.first_rows[subjects]
        values = {Ref("column", name): columns[name][rows] for name in solver.constant_columns}
        values |= {Ref("population", name): x[:, None] for name, x in draws.population.items()}
        for name, levels in self.effect_levels.items():
            values[Ref("effect", name)] = draws.effects[name][:, levels[subjects]].astype(float)
        return solver.build_phases(values, np.tile(subjects, (draws.size, 1)))


def _agrees_with_program(solver: SuperpositionSolver, draws: JointDraws, records: Records) -> bool:
    """Compare the curves of a few subjects and draws, so that the program defines the model."""
    subjects = get_thinned_indices(len(records.subject_ids), _CHECKED_COUNT)
    checked = _VirtualSubjects(draws.thin_to(_CHECKED_COUNT), records)
    if not (phases := checked.build_phases(solver, subjects)):
        return False
    intervals = solver.schedule.last_intervals.select_items(subjects)
    elapsed = np.outer(intervals.length, _CHECKED_FRACTIONS)
    predictor = checked.create_predictor(subjects)
    periods = np.arange(len(subjects)).repeat(len(_CHECKED_FRACTIONS))
    expected = predictor(periods, (intervals.start[:, None] + elapsed).ravel())
    actual = evaluate_phases(phases, np.tile(elapsed.T, checked.draws.size)).T.reshape(
        expected.shape
    )
    return np.allclose(actual, expected, rtol=1e-5, atol=1e-9 * np.abs(actual).max())
