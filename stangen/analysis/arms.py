"""Simulates the published means of aggregate data, from whole arms of new subjects."""

from dataclasses import replace

import numpy as np

from stangen.analysis.draws import JointDraws
from stangen.arrays import Floats
from stangen.dataset.arms import repeat_arms
from stangen.dataset.records import ARM_SIZE, Records
from stangen.inference.inits import draw_effects
from stangen.model.aggregate import apply_shift
from stangen.model.lowering.parameters import SCALE_RANGES
from stangen.model.model import Distribution, Model
from stangen.model.population import evaluate_population
from stangen.model.tree import Ref
from stangen.runtime.draws import Draws, count_draws


def simulate_arm_means(
    model: Model, arms: Records, population: Draws, rng: np.random.Generator
) -> Floats:
    """Return a mean for each draw and each observed row of `arms`."""
    assert model.aggregate is not None
    shifted, parameters = dict(population), []
    for parameter in model.parameters:
        if shift := model.aggregate.shifts.get(name := parameter.name):
            expr = apply_shift(Ref("population", name), parameter.scale, shift)
            shifted[name] = evaluate_population(model, expr, population)
        # A shift may cross a bound or the prior's support, and predictions need neither.
        low, high = (x if np.isfinite(x) else None for x in SCALE_RANGES[parameter.scale])
        bounds = (low, high) if shift else (parameter.lower, parameter.upper)
        free = replace(parameter, lower=bounds[0], upper=bounds[1], faster_than=None)
        parameters.append(
            replace(free, prior=Distribution("std_normal", ()), truncation=(None, None))
        )
    model = replace(model, parameters=tuple(parameters), joint_prior=None)
    sizes = np.where(arms.observed, arms.columns[ARM_SIZE], 0).astype(np.int64)
    counts = np.maximum.reduceat(sizes, np.unique(arms.subject, return_index=True)[1])
    subjects, source = repeat_arms(arms, counts)
    member = subjects.subject - (np.cumsum(counts) - counts)[arms.subject[source]]
    rows = np.flatnonzero(member < sizes[source])
    draws = JointDraws(model, shifted, draw_effects(model, subjects, shifted, rng))
    totals = np.zeros((len(sizes), count_draws(population)))
    for batch in draws.iter_batches(len(rows)):
        replicates = draws.evaluate_rows(subjects, rows[batch], rng)["replicate"]
        np.add.at(totals, source[rows[batch]], replicates.T)
    return totals[arms.observed].T / sizes[arms.observed]
