"""Reading all sequences once, on several processes."""

import collections
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import numpy as np

from toolkit._errors import ToolkitRuntimeError
from toolkit.datasets._base._progress import progress
from toolkit.datasets._core._rows import Rows, read_noting_tag
from toolkit.datasets._loading._generators import seed_generators
from toolkit.datasets._wrappers._caching._format import Encoded, encode
from toolkit.datasets._wrappers._caching._inputs import Stamps, noting_reads

_MAX_PIECE = 256
_PIECES_PER_WORKER = 8
_WORTH_PROCESSES = 256
_MAX_DEFAULT_WORKERS = 16

_inherited: Rows  # In a worker.


class _Piece(NamedTuple):
    keys: list[Encoded]
    files_read: Stamps


def default_workers(count: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return min(cores, _MAX_DEFAULT_WORKERS) if cores > 1 and count >= _WORTH_PROCESSES else 0


def read_all(rows: Rows, workers: int, doing: str, files_read: Stamps) -> Iterator[list[Encoded]]:
    """Yield all sequences in order, a piece at a time, and note the files that they came from."""
    size = min(max(len(rows) // (max(workers, 1) * _PIECES_PER_WORKER), 1), _MAX_PIECE)
    spans = [range(at, min(at + size, len(rows))) for at in range(0, len(rows), size)]
    if workers and not multiprocessing.current_process().daemon:  # A daemon may have no children.
        pieces = _in_processes(rows, spans, workers)
    else:
        pieces = (_read(rows, span) for span in spans)
    with progress(doing, len(rows)) as tick:
        for piece, span in zip(pieces, spans, strict=True):
            for path, stamp in piece.files_read.items():
                files_read.setdefault(path, stamp)
            yield piece.keys
            tick(len(span))


def _read(rows: Rows, span: range) -> _Piece:
    with noting_reads() as files_read:
        seqs = [read_noting_tag(rows, index) for index in span]
    tags = rows.tags(np.array(span))
    keys = [encode([seq[key] for seq in seqs], spec, key, tags) for key, spec in rows.spec.items()]
    return _Piece(keys, files_read)


def _in_processes(rows: Rows, spans: list[range], workers: int) -> Iterator[_Piece]:
    # Forked, so that the user's function need not be picklable.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (rows, os.getpid()))
    try:
        coming: collections.deque[Future[_Piece | None]] = collections.deque()
        for number, span in enumerate(spans):
            for ahead in spans[number + len(coming) : number + 2 * workers]:
                coming.append(pool.submit(_read_in_worker, ahead))
            # What failed there is read again here, so that the error is the user's own.
            yield coming.popleft().result() or _read(rows, span)
    except BrokenProcessPool:
        raise ToolkitRuntimeError(
            "A process that was filling a CachedDataset died, perhaps for lack of memory. Try "
            "fewer num_workers; with 0, this process does the work."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(rows: Rows, parent: int) -> None:
    global _inherited
    _inherited = rows
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A forked OpenMP pool would hang.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _read_in_worker(span: range) -> _Piece | None:
    seed_generators(span.start)  # Or every fork would repeat the others' draws.
    try:
        return _read(_inherited, span)
    except Exception:
        return None
