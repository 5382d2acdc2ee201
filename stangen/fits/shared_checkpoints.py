"""Checkpoints on a Dask cluster, where a worker shares no files with the client.

The scheduler holds the runs, so that a job continues on another worker if its own is lost. The
client copies them to its checkpoints, so that the study can be resumed if the cluster is lost.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event, Lock, Thread
from typing import Any

from stangen.fits.checkpoints import Checkpoint
from stangen.fits.executors import connect_to_cluster

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class SchedulerStore:
    """A worker's view of one checkpoint."""

    key: str

    def read_run(self, name: str) -> bytes | None:
        content: bytes | None = _get_client().get_dataset(f"{self.key}/{name}", default=None)
        return content

    def write_run(self, name: str, content: bytes) -> None:
        _get_client().publish_dataset(content, name=f"{self.key}/{name}", override=True)


@contextmanager
def share_checkpoints(
    scheduler: str, checkpoints: Sequence[Checkpoint]
) -> Iterator[Callable[[Checkpoint], None]]:
    """Yield a function that copies a checkpoint's last runs, and frees them on the scheduler."""
    shared, lock, stopped = {item.key: item for item in checkpoints}, Lock(), Event()
    copied: set[str] = set()

    def download_runs() -> None:
        with lock, suppress(OSError):  # run_jobs reports a lost scheduler
            for dataset in set(map(str, client.list_datasets())) - copied:
                key, _, name = dataset.partition("/")
                if key in shared:
                    shared[key].write_run(name, client.get_dataset(dataset))
                    copied.add(dataset)

    def poll_scheduler() -> None:
        while not stopped.wait(_POLL_SECONDS):
            download_runs()

    def release_checkpoint(checkpoint: Checkpoint) -> None:
        download_runs()
        with lock, suppress(OSError):
            del shared[checkpoint.key]
            for name in checkpoint.list_runs():
                client.unpublish_dataset(f"{checkpoint.key}/{name}")

    with connect_to_cluster(scheduler) as client:
        for checkpoint in checkpoints:
            for name in checkpoint.list_runs():
                dataset = f"{checkpoint.key}/{name}"
                client.publish_dataset(checkpoint.read_run(name), name=dataset, override=True)
                copied.add(dataset)
        (polling := Thread(target=poll_scheduler)).start()
        try:
            yield release_checkpoint
        finally:
            stopped.set()
            polling.join()
            for checkpoint in list(shared.values()):
                release_checkpoint(checkpoint)


def _get_client() -> Any:
    import distributed

    return distributed.get_client()
