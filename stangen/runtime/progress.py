"""Progress reporting: a bar on a terminal, otherwise log lines."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that takes the completed count."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (is_main_thread and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        log.info("%s.", label)
        start_time = last_time = perf_counter()

        def log_progress(completed: int) -> None:
            nonlocal last_time
            now = perf_counter()
            if 0 < completed < total and now - last_time >= LOG_INTERVAL_SECONDS:
                remaining, last_time = (now - start_time) * (total / completed - 1), now
                percent = 100 * completed // total
                log.info("  %d%% of this step; about %s left.", percent, format_duration(remaining))

        yield log_progress
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), refresh_per_second=4) as bars:
        task = bars.add_task(label, total=total)
        yield lambda completed: bars.update(task, completed=completed)
        bars.update(task, completed=total)
