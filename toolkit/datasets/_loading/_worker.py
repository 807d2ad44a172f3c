"""What runs inside a worker process."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from toolkit.datasets._loading import _wire
from toolkit.datasets._loading._epoch import Epoch, Losses, Step
from toolkit.datasets._loading._supervision import Place
from toolkit.diagnostics._api import pack_error

_PARENT_POLL_SECONDS = 0.25


class Task(NamedTuple):
    """Every `stride`-th batch of `epoch`, from `place` on."""

    epoch: Epoch
    place: Place
    stride: int


class Finished(NamedTuple):
    losses: Losses


class Failed(NamedTuple):
    packed_error: bytes


Message = Step | Finished | Failed


def work(task: Task | None, results: socket.socket, permits: Connection) -> None:
    """Send one message for each permit. A task that was not inherited comes through `results`."""
    _leave_the_parents_affairs()
    results.setblocking(True)
    with contextlib.suppress(EOFError, ConnectionError):  # The loader is gone.
        pickled = b"" if task else _wire.receive(results)
        messages = _messages(task, pickled)
        while True:
            permits.recv_bytes()
            message = next(messages)
            _flush_output()
            _wire.send(results, message)
            if not isinstance(message, Step):
                return


def _messages(task: Task | None, pickled: bytes) -> Iterator[Message]:
    try:
        epoch, place, stride = task or pickle.loads(pickled)
        if torch := sys.modules.get("torch"):
            # Workers are the parallelism, and a forked OpenMP pool would hang.
            torch.set_num_threads(1)
        steps = epoch.steps(place, stride)
        _seed_global_generators(epoch, place)
        while True:
            yield next(steps)
            place = place._replace(batch=place.batch + stride)
            if not epoch.is_stream:
                _seed_global_generators(epoch, place)
    except StopIteration as end:
        yield Finished(end.value)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield Failed(pack_error(error))


def _seed_global_generators(epoch: Epoch, place: Place) -> None:
    """Keep code that draws from them from repeating itself in every worker and every epoch."""
    # All ranks read a stream from its start, and must see the same.
    batch = () if epoch.is_stream else (place.batch, place.rank)
    seed = int(np.random.SeedSequence([place.epoch, *batch]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _leave_the_parents_affairs() -> None:
    # Objects inherited by a fork are the parent's to finalize.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            # A scheduler's warning, such as SIGUSR1, is for the parent to act on.
            signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        faulthandler.enable(2, all_threads=False)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(first_parent: int) -> None:
    parent = multiprocessing.parent_process()
    # The parent's other forks keep it looking alive, hence the look at the process id.
    while parent and parent.is_alive() and os.getppid() == first_parent:
        parent.join(_PARENT_POLL_SECONDS)
    os._exit(1)


def _flush_output() -> None:
    """Let out what the user's code printed, since a worker may be killed at any time."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
