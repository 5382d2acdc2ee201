"""Runs tasks that block on child processes, and kills those processes on an interrupt."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from stangen.errors import StangenError
from stangen.runtime.cores import iterate_completed

type Command = Sequence[str | Path]


def run_tasks[Result](
    tasks: Sequence[Callable[[], Result]], directory: Path, concurrency: int = 1
) -> list[Result]:
    """Return the tasks' results. Any exception kills the processes that work in `directory`.

    cmdstanpy exposes no process handle and waits for its processes even after an interrupt, so
    they are identified by the unique name of `directory` in their command lines.
    """
    submission: Future[None] = Future()

    def run_task(task: Callable[[], Result]) -> Result:
        submission.result()  # an interrupt within `submit` must not leave an unlisted task running
        return task()

    with ThreadPoolExecutor(max(1, concurrency)) as pool:
        futures = []
        try:
            for task in tasks:
                futures.append(pool.submit(run_task, task))
            submission.set_result(None)
            for future in iterate_completed(futures):
                future.result()
        except BaseException:
            submission.cancel()
            running = [future for future in futures if not future.cancel()]
            while running:  # repeated, because a task may not have started its process yet
                _kill_child_processes(directory.name)
                running = list(wait(running, timeout=0.05).not_done)
            raise
    return [future.result() for future in futures]


def run_commands(
    commands: Sequence[Command],
    directory: Path,
    concurrency: int = 1,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> list[subprocess.CompletedProcess[str]]:
    """Run commands that each have a path in `directory` among their arguments."""
    tasks = [partial(run_command, command, cwd=cwd, env=env) for command in commands]
    return run_tasks(tasks, directory, concurrency)


def run_command(
    command: Command, *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Return the finished process, whose `stdout` includes its standard error."""
    try:
        return subprocess.run(
            command,
            cwd=cwd,
            env={**(env or os.environ), "STAN_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise StangenError(f"Could not run {command[0]}: {error.strerror}.") from error


def _kill_child_processes(argument_text: str) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(argument_text in argument for argument in process.cmdline()):
                process.kill()
