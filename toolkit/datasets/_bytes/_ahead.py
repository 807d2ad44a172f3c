"""Fetching files in the background, before they are needed."""

import contextlib
import queue
import threading
from collections.abc import Iterable

from toolkit.datasets._bytes._paths import is_url
from toolkit.datasets._bytes._pinned import PinnedFile

_THREADS = 4


def fetch_ahead(files: Iterable[PinnedFile]) -> None:
    """Start to fetch those that are URLs, in order, and return at once.

    Whoever needs one meanwhile, in any process, waits for that download. A failure is dropped
    here: the reader tries again, and gets the error.
    """
    waiting: queue.SimpleQueue[PinnedFile] = queue.SimpleQueue()
    for file in files:
        if is_url(file.location):
            waiting.put(file)
    # Daemons, so that a program can end while the server is away.
    for _ in range(min(_THREADS, waiting.qsize())):
        threading.Thread(target=_fetch, args=[waiting], name="toolkit-fetch", daemon=True).start()


def _fetch(waiting: "queue.SimpleQueue[PinnedFile]") -> None:
    with contextlib.suppress(Exception):  # Also ends the loop, when the queue is empty.
        while True:
            waiting.get_nowait().check()
