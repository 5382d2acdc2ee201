"""Divides the solver steps whose local errors change the log density most.

A second program takes each step whole and in halves, and adds the difference to the result, times
a parameter. At 0, the gradient in that parameter is the effect of the step's error on the log
density, so one gradient rates every step of every subject.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from stangen.arrays import AnyArray, Floats, Ints
from stangen.codegen.backends.native.backend import NativeBackend
from stangen.codegen.backends.native.solvers.fixed_step import STEP_ERROR_WEIGHT
from stangen.codegen.program import Program
from stangen.codegen.render import render_program
from stangen.errors import UnsupportedProgramError
from stangen.inference.posterior import CompiledPosterior
from stangen.runtime.draws import Draws, count_draws
from stangen.runtime.selection import SelectedExecutable
from stangen.schedule.grid import subdivide_intervals
from stangen.schedule.time_scales import AdaptedGrid, TimeScaleEstimator

# The limits of one adaptation, as the estimates do not extrapolate further.
MAX_DIVISIONS = 4
MIN_ERROR_RATIO = 0.1
_ERROR_ORDER = 3  # the lower of the two methods' orders


def can_adapt(posterior: CompiledPosterior) -> bool:
    """A run-in moves with the refinement level, so its knots cannot be kept."""
    plan = posterior.program.plan
    return posterior.has_fixed_steps and plan.solves_steady_states == plan.features.steady_states


def adapt_grid(
    posterior: CompiledPosterior, population: Draws, effects: Draws, error_ratio: float
) -> CompiledPosterior | None:
    """Add the fewest steps that should multiply the error by `error_ratio`; None if unknown."""
    arrays = _build_step_arrays(posterior)
    step_ends = arrays["step_end_key"]
    program = _generate_error_program(posterior.program)
    executable = SelectedExecutable(program.code, "stanli")  # a compile would cost far more
    probe = replace(posterior, program=program, executable=executable, threads=1)
    weights = np.zeros((count_draws({**population, **effects}), len(step_ends)))
    parameters = {**probe.to_stan_parameters(population, effects), STEP_ERROR_WEIGHT: weights}
    try:
        gradients = probe.load_program().compute_log_density(parameters).gradients
    except UnsupportedProgramError:
        return None
    step_errors = gradients[np.isfinite(gradients).all(axis=1), -len(step_ends) :]
    if not step_errors.any():
        return None
    # The steps that end at an interval's knots have the key of that interval.
    step_starts = np.sort(step_ends.real + 1j * arrays["step_time"])
    knots = np.union1d(step_ends, step_starts[np.diff(step_starts.real, prepend=-1) != 0])
    rms_errors = np.sqrt(np.mean(step_errors**2, axis=0))
    errors = np.bincount(np.searchsorted(knots, step_ends), rms_errors)[1:]
    counts = _count_divisions(errors, max(error_ratio, MIN_ERROR_RATIO))
    added = np.setdiff1d(subdivide_intervals(knots, counts), knots)
    points = (*posterior.adapted_grid.points, *added.tolist())
    return replace(posterior, adapted_grid=AdaptedGrid(points, posterior.refinement_level))


def list_step_ends(posterior: CompiledPosterior) -> np.ndarray:
    """Return the end of each step as a key of `get_sort_keys`, in the program's order."""
    return _build_step_arrays(posterior)["step_end_key"]


def _build_step_arrays(posterior: CompiledPosterior) -> Mapping[str, AnyArray]:
    records, backend = posterior.records, posterior.program.backend
    settings = posterior.reference_values, posterior.delay_limits, posterior.adapted_grid
    time_scales = TimeScaleEstimator(backend.plan, records, *settings)
    rows = np.flatnonzero(records.observed)
    layout = backend.build_event_arrays(records, rows, time_scales, posterior.refinement_level)
    return layout.arrays


@lru_cache(maxsize=2)
def _generate_error_program(program: Program) -> Program:
    model = replace(program.model, threading=False)
    backend = NativeBackend(replace(program.plan, model=model, estimates_step_errors=True))
    return Program(backend, render_program(backend))


def _count_divisions(errors: Floats, error_ratio: float) -> Ints:
    """Return the divisions of each step that give equal errors, with the required sum."""
    for threshold in errors.max() * 0.8 ** np.arange(1, 100):
        counts = np.ceil((errors / threshold) ** (1 / (_ERROR_ORDER + 1))).clip(1, MAX_DIVISIONS)
        if np.sum(errors / counts**_ERROR_ORDER) <= error_ratio * errors.sum():
            break
    return np.asarray(counts, np.int64)
