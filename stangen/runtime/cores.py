"""The cores that a job may use, and the cancellation of a job that runs in a thread."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait that has no timeout


@dataclass(frozen=True)
class CoreQuota:
    """The cores that one of several concurrent jobs may use."""

    cores: int
    cancellation: Future[Any]  # forwards Ctrl-C, which only the main thread receives


_core_quota: ContextVar[CoreQuota | None] = ContextVar("core_quota", default=None)


@contextmanager
def apply_core_quota(quota: CoreQuota) -> Iterator[None]:
    token = _core_quota.set(quota)
    try:
        yield
    finally:
        _core_quota.reset(token)


@contextmanager
def limit_cores(cores: int) -> Iterator[None]:
    """Set the count of available cores, and keep the current job's cancellation."""
    quota = _core_quota.get()
    with apply_core_quota(CoreQuota(cores, quota.cancellation if quota else Future())):
        yield


def count_available_cores() -> int:
    if quota := _core_quota.get():
        return quota.cores
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def iterate_completed[Result](futures: Sequence[Future[Result]]) -> Iterator[Future[Result]]:
    """Yield each future when it is done. Raise CancelledError if the current job is cancelled."""
    cancellations = {quota.cancellation} if (quota := _core_quota.get()) else set()
    pending = set(futures)
    while pending:
        done, _ = wait(pending | cancellations, _POLL_SECONDS, FIRST_COMPLETED)
        if done & cancellations:
            raise CancelledError
        pending -= done
        yield from done
