"""Runs independent jobs on local cores or on a Dask cluster."""

import logging
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from stangen.errors import InputError, StangenError
from stangen.resources import VERSION
from stangen.runtime.cores import CoreQuota, apply_core_quota, count_available_cores

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class JobOutcome[Job, Result]:
    job: Job
    result: Result | None = None
    error: BaseException | None = None


def run_jobs[Job, Result](
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    *,
    cores: int | None = None,
    scheduler: str | None = None,
    cores_per_job: int = 1,
) -> Generator[JobOutcome[Job, Result], None, None]:
    """Yield each job's result or failure as it finishes. One failure does not stop the rest.

    Inside a job, `count_available_cores()` returns its quota. Locally that is at least
    `cores_per_job`, if `cores` allows; on a cluster it is the worker's cores per thread, up to
    `cores`. On a cluster `function` must be importable, and jobs and results must be picklable
    and refer to no local file.
    """
    if not (job_list := list(jobs)):
        return
    if scheduler is not None:
        yield from _run_on_cluster(function, job_list, cores, scheduler)
    else:
        yield from _run_locally(function, job_list, cores or count_available_cores(), cores_per_job)


def _run_locally[Job, Result](
    function: Callable[[Job], Result], jobs: list[Job], cores: int, cores_per_job: int
) -> Generator[JobOutcome[Job, Result], None, None]:
    """Threads suffice, because child processes do the computation."""
    concurrency = min(len(jobs), max(1, cores // cores_per_job))
    quota = CoreQuota(cores // concurrency, cancellation=Future())

    def run_job(job: Job) -> Result:
        with apply_core_quota(quota):
            return function(job)

    with ThreadPoolExecutor(concurrency) as pool:
        try:
            futures = {pool.submit(run_job, job): job for job in jobs}
            for future in as_completed(futures):
                job, error = futures.pop(future), future.exception()
                yield JobOutcome(job, error=error) if error else JobOutcome(job, future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            quota.cancellation.set_result(None)


def connect_to_cluster(scheduler: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask. Run: pip install distributed") from None
    try:
        return distributed.Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from error


def _run_on_cluster[Job, Result](
    function: Callable[[Job], Result], jobs: list[Job], cores: int | None, scheduler: str
) -> Generator[JobOutcome[Job, Result], None, None]:
    with connect_to_cluster(scheduler) as client:
        import distributed

        if not client.nthreads():
            log.info("Waiting for the scheduler's first worker.")
        futures = {
            client.submit(_run_on_worker, function, job, cores, VERSION, pure=False): job
            for job in jobs
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            job = futures.pop(future)
            try:
                outcome = JobOutcome(job, future.result())
            except distributed.KilledWorker:
                cause = "Every worker that ran it died. Check their memory and time limits."
                outcome = JobOutcome(job, error=StangenError(cause))
            except Exception as error:
                outcome = JobOutcome(job, error=error)
            future.release()
            yield outcome


def _run_on_worker[Job, Result](
    function: Callable[[Job], Result], job: Job, cores: int | None, version: str
) -> Result:
    import distributed

    if version != VERSION:
        raise StangenError(f"A worker has stangen {VERSION}. Install {version} on every worker.")
    core_count = max(1, count_available_cores() // distributed.get_worker().state.nthreads)
    with apply_core_quota(CoreQuota(min(core_count, cores or core_count), cancellation=Future())):
        return function(job)
