"""Runs one phase of NUTS for all chains, on either runtime."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stangen.inference.checkpoint import RunStore, SavedRun, load_run, save_run
from stangen.inference.step_size import estimate_step_sizes, split_iterations
from stangen.runtime.draws import Draws, concatenate_draws, index_draws
from stangen.runtime.interface import (
    ChainResult,
    LoadedProgram,
    NutsRun,
    NutsTuning,
    UnconstrainedDraws,
)
from stangen.runtime.progress import format_duration, show_progress

_FIRST_RUN_ITERATIONS = 3


@dataclass(frozen=True)
class SamplingPhase:
    label: str
    iterations: int
    max_depth: int
    adapt_delta: float | None = None  # if set, a warm-up phase that adapts the step size
    adapts_metric: bool = False  # Stan's own warm-up
    saves_gradients: bool = False
    is_burn_in: bool = False  # the step size may be wrong by orders of magnitude
    remaining_seconds: float | None = None  # an estimate, for the whole fit


@dataclass
class ChainRunner:
    """Seeds and saves each run, and counts gradient evaluations."""

    rng: np.random.Generator
    cores: int
    store: RunStore | None = None
    gradient_count: int = 0
    resumed_seconds: float = 0  # that the runs from `store` took
    start_time: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start_time + self.resumed_seconds

    def run_phase(
        self,
        program: LoadedProgram,
        inits: Draws,
        tunings: Sequence[NutsTuning],
        phase: SamplingPhase,
    ) -> list[ChainResult]:
        cost = f"{format_duration(self.seconds)} and {self.gradient_count:,} gradients so far"
        if phase.remaining_seconds is not None:
            cost += f", about {format_duration(phase.remaining_seconds)} left"
        with show_progress(
            f"{phase.label} ({cost})", phase.iterations * len(tunings)
        ) as update_progress:
            if phase.adapt_delta is None or phase.adapts_metric:
                return self._run_chains(program, inits, tunings, phase, update_progress)
            runs: list[list[ChainResult]] = []
            completed = 0
            first_length = 1 if phase.is_burn_in else _FIRST_RUN_ITERATIONS
            for length in split_iterations(phase.iterations, first_length):
                fixed_phase = replace(phase, iterations=length, adapt_delta=None)
                chains = self._run_chains(program, inits, tunings, fixed_phase)
                runs.append(chains)
                completed += length
                update_progress(completed * len(tunings))
                # After burn-in the posterior is stationary, so all runs' estimates are averaged.
                weight = 1 if phase.is_burn_in else length / completed
                inits = get_last_draws(chains)
                tunings = _update_tunings(chains, phase.adapt_delta, weight)
        by_chain = zip(zip(*runs, strict=True), tunings, strict=True)
        return [_concatenate_runs(results, tuning) for results, tuning in by_chain]

    def _run_chains(
        self,
        program: LoadedProgram,
        inits: Draws,
        tunings: Sequence[NutsTuning],
        phase: SamplingPhase,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[ChainResult]:
        seed = int(self.rng.integers(2**31))
        run = NutsRun(
            phase.iterations, phase.max_depth, seed, phase.adapt_delta, phase.saves_gradients
        )
        if self.store and (saved := load_run(self.store, inits, tunings, run)):
            chains = saved.chains
            self.resumed_seconds += saved.seconds
        else:
            start_time = time.perf_counter()
            chains = program.sample_chains(
                inits, tunings, run, cores=self.cores, on_progress=on_progress
            )
            if self.store:
                result = SavedRun(chains, time.perf_counter() - start_time)
                save_run(self.store, inits, tunings, run, result)
        self.gradient_count += sum(chain.gradient_count for chain in chains)
        return chains


def get_last_draws(chains: Sequence[ChainResult]) -> Draws:
    return concatenate_draws([index_draws(chain.draws, [-1]) for chain in chains])


def _update_tunings(chains: list[ChainResult], target: float, weight: float) -> list[NutsTuning]:
    """Move each log step size towards its estimate, by the fraction `weight`."""
    step_sizes = np.array([chain.tuning.step_size for chain in chains])
    rates = np.array([chain.draws["accept_stat__"].mean() for chain in chains])
    step_sizes *= (estimate_step_sizes(step_sizes, rates, target) / step_sizes) ** weight
    return [
        replace(chain.tuning, step_size=float(step_size))
        for chain, step_size in zip(chains, step_sizes, strict=True)
    ]


def _concatenate_runs(runs: Sequence[ChainResult], tuning: NutsTuning) -> ChainResult:
    unconstrained = None
    if parts := [run.unconstrained for run in runs if run.unconstrained]:
        unconstrained = UnconstrainedDraws(
            np.concatenate([part.positions for part in parts]),
            np.concatenate([part.gradients for part in parts]),
        )
    return ChainResult(
        concatenate_draws([run.draws for run in runs]),
        tuning,
        sum(run.gradient_count for run in runs),
        sum((run.rejections for run in runs), Counter()),
        unconstrained,
    )
