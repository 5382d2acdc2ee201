"""The runtime interface, implemented by stanli in worker processes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
from stanio.json import dump_stan_json

from stangen.arrays import Floats
from stangen.runtime.cores import count_available_cores
from stangen.runtime.draws import Draws, StanData, concatenate_draws, count_draws, index_draws
from stangen.runtime.interface import ChainResult, LogDensity, NutsRun, NutsTuning, RuntimeName
from stangen.runtime.stanli import tasks
from stangen.runtime.stanli.pool import map_in_workers

_MIN_CHUNK_DRAWS = 100
_MAX_CHUNK_COUNT = 8
_MAX_DENSITY_WORKERS = 4


@lru_cache(maxsize=32)
def translate_executable(code: str) -> "StanliExecutable":
    return StanliExecutable(*map_in_workers(tasks.translate_program, [[code]]))


@dataclass(frozen=True)
class StanliExecutable:
    mir: str
    runtime: ClassVar[RuntimeName] = "stanli"

    def load_data(self, data: StanData, *, threads: int = 1) -> "StanliProgram":
        return StanliProgram(tasks.ModelSource(self.mir, dump_stan_json(data), threads))


@dataclass(frozen=True)
class StanliProgram:
    """A worker loads `source` at its first use, and keeps it for later calls."""

    source: tasks.ModelSource

    def is_parallel(self) -> bool:
        """Return whether stanli splits a reduce_sum over threads. It does not depend on timings."""
        return (
            map_in_workers(tasks.count_parallel_sums, [[self.source]], cache_key=hash(self))[0] > 0
        )

    def compute_log_density(self, parameters: Draws) -> LogDensity:
        count = count_draws(parameters)
        worker_count = min(count_available_cores() // self.source.threads, _MAX_DENSITY_WORKERS)
        # A small batch does not repay a load in a second worker.
        chunk_count = max(worker_count, 1) if count >= _MIN_CHUNK_DRAWS else 1
        argument_lists = [
            (self.source, index_draws(parameters, chunk))
            for chunk in np.array_split(np.arange(count), chunk_count)
        ]
        results = map_in_workers(
            tasks.compute_log_density, argument_lists, concurrency=chunk_count, cache_key=hash(self)
        )
        values, gradients, rejections = zip(*results, strict=True)
        return LogDensity(
            np.concatenate(values), np.concatenate(gradients), sum(rejections, Counter())
        )

    def sample_chains(
        self,
        inits: Draws,
        tunings: Sequence[NutsTuning],
        run: NutsRun,
        *,
        cores: int = 1,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[ChainResult]:
        # stanli takes one step size per call and no chain id, so each chain is a call with a seed.
        seeds = _derive_seeds(run.seed, len(tunings))
        completed = [0] * len(tunings)

        def update_progress(index: int, count: int) -> None:
            completed[index] = count
            if on_progress:
                on_progress(sum(completed))

        argument_lists = [
            (self.source, index_draws(inits, index), tuning, run, seeds[index])
            for index, tuning in enumerate(tunings)
        ]
        return map_in_workers(
            tasks.sample_chain,
            argument_lists,
            concurrency=cores // self.source.threads,
            cache_key=hash(self),
            on_progress=update_progress,
        )

    def generate_quantities(
        self, parameters: Draws, *, seed: int = 0, cores: int = 1
    ) -> tuple[dict[str, Floats], Counter[str]]:
        count = count_draws(parameters)
        # The chunks do not depend on `cores`, so neither do the random numbers.
        chunk_count = min(-(-count // _MIN_CHUNK_DRAWS), _MAX_CHUNK_COUNT)
        chunks = np.array_split(np.arange(count), chunk_count)
        argument_lists = [
            (self.source, index_draws(parameters, chunk), chunk_seed)
            for chunk, chunk_seed in zip(chunks, _derive_seeds(seed, chunk_count), strict=True)
        ]
        results = map_in_workers(
            tasks.generate_quantities, argument_lists, concurrency=cores, cache_key=hash(self)
        )
        quantities = concatenate_draws([values for values, _ in results])
        return dict(parameters) | quantities, sum((reasons for _, reasons in results), Counter())


def _derive_seeds(seed: int, count: int) -> list[int]:
    return [int(value) for value in np.random.default_rng(seed).integers(2**31, size=count)]
