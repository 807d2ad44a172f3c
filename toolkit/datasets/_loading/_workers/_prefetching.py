"""Fetching batches ahead in worker processes.

Worker `i` of `n` takes every `n`-th batch, and the loader asks them in turn, so the order never
depends on timing. A worker starts on a batch only with a permit, which bounds the memory. It hands
each batch over before it starts on the next, so its death loses no batch but the one that it hit.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from toolkit._errors import ToolkitRuntimeError, ToolkitTypeError
from toolkit.datasets._loading._epochs._epoch import Epoch, Step, Steps
from toolkit.datasets._loading._handle import BatchAddress
from toolkit.datasets._loading._workers import _wire
from toolkit.datasets._loading._workers._starting import default_method, is_running, starting_worker
from toolkit.datasets._loading._workers._worker import Failed, Message, Task, work
from toolkit.diagnostics._api import unpack_error

_POLL_SECONDS = 0.5


class Prefetching(NamedTuple):
    num_workers: int
    batches_per_worker: int
    start_method: str | None


def prefetch(
    epoch: Epoch, address: BatchAddress, count: int | None, how: Prefetching, who: str
) -> Steps:
    """Yield what `epoch.steps(address)` would. The workers live until this ends or is closed."""
    stride = 1 if epoch.is_stream or count is None else min(how.num_workers, count - address.batch)
    method = how.start_method or default_method()
    tasks = [Task(epoch, address._replace(batch=address.batch + i), stride) for i in range(stride)]
    with contextlib.ExitStack() as stack:
        workers = []
        for task in tasks:
            with starting_worker(method):
                workers.append(_Worker(method, task))
                stack.callback(workers[-1].stop)
        # Only now, so that all start at once and no fork copies a thread's state.
        for worker, task in zip(workers, tasks, strict=True):
            worker.begin(None if method == "fork" else _pickle(task, method, who), how)
        turns = itertools.cycle(workers)
        while isinstance(message := (worker := next(turns)).take(), Step):
            yield message
            address = address._replace(batch=address.batch + 1)
            if address.batch == count and not epoch.is_stream:
                return {}
        if message is None:
            raise _died(worker.exit_code(), epoch, address, who)
        if isinstance(message, Failed):
            raise unpack_error(message.packed_error)
        return message.warnings


class _Worker:
    """One process, and a thread that receives its batches while the user's loop is busy."""

    def __init__(self, method: str, task: Task) -> None:
        context: Any = multiprocessing.get_context(method)
        self._owner = os.getpid()
        self._results, their_results = socket.socketpair()
        their_permits, self._permits = context.Pipe(duplex=False)
        self._arrived: queue.SimpleQueue[Message | Exception | None] = queue.SimpleQueue()
        self._receiver = threading.Thread(target=self._receive, name="Loader", daemon=True)
        with their_results, their_permits:
            self._results.setblocking(True)  # In spite of any `socket.setdefaulttimeout`.
            is_main_threads_child = (
                method != "forkserver" and threading.current_thread() is threading.main_thread()
            )
            inherited = task if method == "fork" else None
            arguments = (inherited, their_results, their_permits, is_main_threads_child)
            self._process = context.Process(
                target=work, args=arguments, name="LoaderWorker", daemon=True
            )
            self._process.start()
        # At exit, multiprocessing sends SIGTERM, which a worker ignores, and waits for its end.
        self._kill = Finalize(self, _kill, (self._process,), exitpriority=0)

    def begin(self, pickled_task: bytes | None, how: Prefetching) -> None:
        # Sent here and not at the start, which would hang if the process died before reading it.
        if pickled_task is not None:
            with contextlib.suppress(ConnectionError):
                _wire.send(self._results, pickled_task)
        self._receiver.start()
        for _ in range(how.batches_per_worker):
            self._permit()

    def take(self) -> Message | None:
        """Wait for the next message; None if the process died first."""
        while True:
            try:
                message = self._arrived.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                # A process that the worker forked would keep the socket open.
                if not is_running(self._process):
                    self._hang_up()
                continue
            if isinstance(message, Exception):
                raise message
            self._permit()
            return message

    def exit_code(self) -> int | None:
        self._process.join(10 * _POLL_SECONDS)
        code: int | None = self._process.exitcode
        return code

    def stop(self) -> None:
        # At exit, multiprocessing has ended the workers; in a fork, they are not ours to end.
        if sys.is_finalizing() or os.getpid() != self._owner:
            return
        self._kill()
        self._process.join()
        self._hang_up()
        # The garbage collector can close an iteration from any thread.
        if self._receiver.is_alive() and self._receiver is not threading.current_thread():
            self._receiver.join()
        self._results.close()
        self._permits.close()

    def _permit(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # A death shows when its batch is due.
            self._permits.send_bytes(b"")

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._results.shutdown(socket.SHUT_RD)

    def _receive(self) -> None:
        try:
            while True:
                self._arrived.put(_wire.receive(self._results))
        except (EOFError, OSError):
            self._arrived.put(None)
        except Exception as error:
            self._arrived.put(error)


def _kill(process: Any) -> None:
    if is_running(process):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def _pickle(task: Task, method: str, who: str) -> bytes:
    try:
        return pickle.dumps(task, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ToolkitTypeError(
            f"{who}: workers started by {method!r} need a dataset that can be pickled: {error}. "
            "Define its classes and functions at the top of a module, or pass "
            'start_method="fork" or num_workers=0.'
        ) from error


def _died(code: int | None, epoch: Epoch, address: BatchAddress, who: str) -> ToolkitRuntimeError:
    fate = f"exited with code {code}"
    if code is not None and code < 0:
        names = {number.value: number.name for number in signal.Signals}
        fate = f"was killed by {names.get(-code, f'signal {-code}')}"
        fate += " (often for lack of memory)" if names.get(-code) == "SIGKILL" else ""
    tags = epoch.tags_without_reading(address)
    sequences = f"of the sequences {', '.join(map(repr, tags))}" if tags else "of a stream"
    return ToolkitRuntimeError(
        f"{who}: a worker {fate} before it delivered batch {address.batch} of epoch "
        f"{address.epoch}, {sequences}. With num_workers=0 they are read in this process."
    )
