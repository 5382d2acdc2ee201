"""Reusable worker processes, so that a crash or an interrupt of stanli ends only a worker."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stangen.errors import StangenError
from stangen.runtime.cores import iterate_completed


class Worker:
    """Started with `python -m`, because multiprocessing would import the user's script again."""

    def __init__(self) -> None:
        self.parent_id = os.getpid()
        self.recent_keys: deque[Hashable] = deque(maxlen=4)
        self.log_file = tempfile.TemporaryFile()  # noqa: SIM115
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stangen.runtime.stanli.worker"],
            env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log_file,
            # Ctrl-C reaches only the parent. Each platform ignores the other's option.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def call_function(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        on_progress: Callable[[int], None] | None,
    ) -> Any:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        request = pickle.dumps((function, arguments, on_progress is not None))
        try:
            pickle.dump(request, stdin)
            stdin.flush()
            while (message := pickle.load(stdout))[0] == "progress" and on_progress:
                on_progress(message[1])
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._make_crash_error() from None
        if message[0] == "error":
            raise message[1]
        return message[1]

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.log_file, self.process:
            pass

    def _make_crash_error(self) -> StangenError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)
        self.log_file.seek(0)
        last_lines = self.log_file.read().decode(errors="replace").strip().splitlines()[-4:]
        summary = (
            f"The stanli runtime crashed with exit status {self.process.returncode}. If the system "
            "ran out of memory, try fewer --cores; otherwise try --runtime cmdstan."
        )
        return StangenError("\n  ".join([summary, *last_lines]))


_idle_workers: list[Worker] = []
_pool_lock = threading.Lock()


def start_workers(count: int) -> None:
    """Make `count` workers available. They start up while the caller continues."""
    _release_workers(_acquire_workers(max(count, 0), None))


def map_in_workers[Result](
    function: Callable[..., Result],
    argument_lists: Sequence[Sequence[Any]],
    *,
    concurrency: int = 1,
    cache_key: Hashable = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> list[Result]:
    """Call `function` with each argument list. Any exception kills the workers in use.

    Workers that have served `cache_key` are preferred. With `on_progress`, `function` gets a
    callback as its last argument, and `on_progress` gets the call's index and the reported count.
    """
    workers = _acquire_workers(max(1, min(concurrency, len(argument_lists))), cache_key)
    pending = deque(range(len(argument_lists)))
    results: dict[int, Result] = {}

    def run_pending_calls(worker: Worker) -> None:
        while True:
            try:
                index = pending.popleft()
            except IndexError:
                return
            callback = partial(on_progress, index) if on_progress else None
            results[index] = worker.call_function(function, argument_lists[index], callback)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for future in iterate_completed([threads.submit(run_pending_calls, w) for w in workers]):
            future.result()
    except BaseException:
        for worker in workers:
            worker.process.kill()
        threads.shutdown()
        for worker in workers:
            worker.close()
        raise
    threads.shutdown()
    _release_workers(workers)
    return [results[index] for index in range(len(argument_lists))]


def _acquire_workers(count: int, cache_key: Hashable) -> list[Worker]:
    with _pool_lock:
        # A forked process inherits the list, but must not use its parent's workers.
        owned = [worker for worker in _idle_workers if worker.parent_id == os.getpid()]
        for worker in owned:
            if worker.process.poll() is not None:
                worker.close()
        alive = [worker for worker in owned if worker.process.returncode is None]
        alive.sort(key=lambda worker: cache_key not in worker.recent_keys)
        workers, _idle_workers[:] = alive[:count], alive[count:]
    workers += [Worker() for _ in range(count - len(workers))]
    for worker in workers:
        if cache_key not in worker.recent_keys:
            worker.recent_keys.append(cache_key)
    return workers


def _release_workers(workers: Sequence[Worker]) -> None:
    with _pool_lock:
        _idle_workers[:0] = workers


@atexit.register
def close_idle_workers() -> None:
    for worker in _idle_workers:
        if worker.parent_id == os.getpid():
            worker.close()
    _idle_workers.clear()
