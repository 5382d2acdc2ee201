"""Chooses the number of threads per chain. Cores are allocated to chains first."""

from collections.abc import Mapping

import numpy as np

from stangen.codegen.backends.registry import BACKENDS
from stangen.codegen.program import Program
from stangen.dataset.records import Records
from stangen.errors import UnsupportedProgramError
from stangen.inference.settings import Settings
from stangen.model.model import Model
from stangen.model.structure.analysis import analyze_structure
from stangen.runtime.cores import count_available_cores
from stangen.runtime.stanli.executable import translate_executable

# For CmdStan: observed rows per thread at which the computation outweighs the scheduling overhead.
MIN_ROWS_PER_THREAD_SCALAR = 100
MIN_ROWS_PER_THREAD_VECTORIZED = 2000
# reduce_sum tracks vectors element by element; this many threads offset that overhead.
MIN_THREADS_VECTORIZED = 8


def choose_threads(model: Model, records: Records, settings: Settings) -> int:
    if settings.prior_only:
        return 1
    if settings.threads is not None:
        return min(settings.threads, len(records.subject_ids))
    # stanli runs most reduce_sum calls serially, and the default must not cause a compile.
    if not _requires_cmdstan(model):
        return 1
    rows_by_subject = np.bincount(records.subject[records.observed], minlength=1)
    row_count = int(rows_by_subject.sum())
    # No shard is smaller than the largest subject.
    max_shards = row_count // max(int(rows_by_subject.max()), 1)
    max_threads = min((settings.cores or count_available_cores()) // settings.chains, max_shards)
    if not BACKENDS[model.target].is_vectorized(analyze_structure(model)):
        return max(1, min(max_threads, row_count // MIN_ROWS_PER_THREAD_SCALAR))
    threads = min(max_threads, row_count // MIN_ROWS_PER_THREAD_VECTORIZED)
    return threads if threads >= (2 if model.threading else MIN_THREADS_VECTORIZED) else 1


def is_serial_in_stanli(
    program: Program, records: Records, threads: int, reference_values: Mapping[str, float] | None
) -> bool:
    """Return whether stanli would be selected for `program`, but could not use `threads`."""
    if threads == 1 or _requires_cmdstan(program.model):
        return False
    data = program.build_stan_data(records, reference_values=reference_values, shards=threads)
    try:
        return not translate_executable(program.code).load_data(data, threads=threads).is_parallel()
    except UnsupportedProgramError:
        return True


def _requires_cmdstan(model: Model) -> bool:
    return model.runtime_choice == "cmdstan" or BACKENDS[model.target].cmdstan_fork is not None
