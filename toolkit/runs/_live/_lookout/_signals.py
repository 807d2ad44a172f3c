"""Hearing the scheduler's signals while the main thread is stuck, or has its own handlers.

Python runs a handler only when the main thread comes back from native code. But it writes the
signal's number to its wake-up descriptor at once, whoever's handler it is.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

Handler = Callable[[int, FrameType | None], None]

PROD = signal.SIGURG  # Ignored by default, so a late one does no harm.

_in_use: list["Signals"] = []


class Signals:
    """Takes only signals that nothing handles, and only on the main thread, as Python demands."""

    def __init__(self) -> None:
        self._taken: dict[int, tuple[Handler, bool]] = {}
        self._wakes = self._dumps = self.exits_on_hangup = False
        _in_use.append(self)

    def take(self, number: int, handler: Handler) -> None:
        if _is_main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            had_dump: bool = faulthandler.unregister(number)  # type: ignore[func-returns-value, assignment]
            self._taken[number] = handler, had_dump
            signal.signal(number, handler)

    def is_ours(self, number: int) -> bool:
        return number in self._taken and signal.getsignal(number) is self._taken[number][0]

    def wake(self, descriptor: int) -> None:
        if _is_main_thread():
            others = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
            self._wakes = others == -1
            if not self._wakes:  # An event loop needs it more.
                signal.set_wakeup_fd(others)

    def answer_prods(self, descriptor: int, handler: Handler) -> None:
        """Dump the stacks from C, and then run `handler` if the native code checks for signals."""
        self.take(PROD, handler)
        faulthandler.register(PROD, descriptor, chain=self.is_ours(PROD))
        self._dumps = True

    def exit_on_hangup(self) -> None:
        """Give the sentinel a way to end this process with status 1 without any help from Python.

        C's `_exit` as a handler is passed the signal's number, and that of SIGHUP is 1.
        """
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            _set_in_c(signal.SIGHUP, ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p))
            self.exits_on_hangup = True

    def give_back(self, *, in_child: bool = False) -> None:
        if self not in _in_use:
            return
        _in_use.remove(self)
        if self._dumps:
            faulthandler.unregister(PROD)
        if self.exits_on_hangup and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            _set_in_c(signal.SIGHUP, None)
        if not (in_child or _is_main_thread()):
            return
        if self._wakes:
            signal.set_wakeup_fd(-1)
        for number in filter(self.is_ours, self._taken):
            # A scheduler warns every process of a job, but pools end their workers with SIGTERM.
            survives = in_child and number != signal.SIGTERM
            signal.signal(number, (lambda *_: None) if survives else signal.SIG_DFL)
            if self._taken[number][1] and not in_child:
                faulthandler.register(number, 2, chain=number == signal.SIGTERM)


def die_of(number: int) -> NoReturn:
    """End as if the signal had no handler. Unlike `signal.signal`, it works on any thread."""
    with contextlib.suppress(OSError):
        _set_in_c(number, None)
        signal.pthread_kill(threading.get_ident(), number)
    os._exit(128 + number)


def _set_in_c(number: int, handler: ctypes.c_void_p | None) -> None:
    ctypes.CDLL(None).signal(int(number), handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _give_back_in_child() -> None:
    for signals in _in_use[::-1]:
        signals.give_back(in_child=True)


os.register_at_fork(after_in_child=_give_back_in_child)
