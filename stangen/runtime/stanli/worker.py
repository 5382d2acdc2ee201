"""A worker process: reads pickled requests on stdin, and writes pickled messages to stdout.

A request is (function, arguments, reports_progress). A message is ("progress", count),
("result", value) or ("error", StangenError). Any other exception ends the process.
"""

import os
import pickle
import threading
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from stangen.errors import StangenError


def serve_requests() -> None:
    # Before stdin is read: on Windows, a pending read on it can block the loading of a DLL.
    import_module("stanli")
    import_module("stangen.runtime.stanli.tasks")
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code may print
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()

    def send_message(kind: str, value: Any) -> None:
        pickle.dump((kind, value), channel, pickle.HIGHEST_PROTOCOL)
        channel.flush()

    while True:
        function, arguments, reports_progress = pickle.loads(requests.get())
        callbacks = [lambda count: send_message("progress", count)] if reports_progress else []
        try:
            send_message("result", function(*arguments, *callbacks))
        except StangenError as error:
            send_message("error", error)


def _read_requests(requests: SimpleQueue[bytes]) -> None:
    """Exit when the parent process closes stdin or dies, even during a native call."""
    try:
        with os.fdopen(0, "rb", closefd=False) as stream:
            while True:
                requests.put(pickle.load(stream))
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve_requests()
