"""Stacks on fatal signals, SIGTERM and SIGUSR1.

`faulthandler` writes them from C. A Python handler would wait for the main thread, which in a
hung collective or a long kernel never comes back, and the process would outlive its SIGTERM.
"""

import contextlib
import faulthandler
import functools
import os
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # The same without the enums, which take a millisecond to build.

_STDERR = 2

_registered: set[int] = set()
_enabled_faults = False
_forking = threading.local()


def install(*, is_worker: bool) -> None:
    """Take the signals that nothing else handles."""
    global _enabled_faults
    with contextlib.suppress(OSError, RuntimeError):  # The process may have no stderr.
        if not faulthandler.is_enabled():
            faulthandler.enable(_STDERR)
            _enabled_faults = True
        if hasattr(faulthandler, "register"):
            _register(signal.SIGUSR1, then_default=False)
            # SIGTERM is how a pool dismisses its healthy workers.
            if not is_worker:
                _register(signal.SIGTERM, then_default=True)
                _keep_sigterm_from_children()


def uninstall() -> None:
    global _enabled_faults
    if _enabled_faults:
        faulthandler.disable()
        _enabled_faults = False
    for number in list(_registered):
        _unregister(number)


def _register(number: int, *, then_default: bool) -> None:
    if signal.getsignal(number) == signal.SIG_DFL:
        faulthandler.register(number, _STDERR, chain=then_default)
        _registered.add(number)


def _unregister(number: int) -> None:
    handler = signal.getsignal(number)
    if handler == signal.SIG_DFL:
        faulthandler.unregister(number)
    elif threading.current_thread() is threading.main_thread():
        # Unregistering puts the default back, over the handler that the program has set since.
        faulthandler.unregister(number)
        signal.signal(number, handler)
    _registered.discard(number)


@functools.cache
def _keep_sigterm_from_children() -> None:
    """Hold SIGTERM back across a fork: a pool may end a worker before it has run a line."""

    def hold() -> None:
        _forking.held = signal.SIGTERM in _registered and signal.SIGTERM not in (
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        )

    def release() -> None:
        if getattr(_forking, "held", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def start_child() -> None:
        if signal.SIGTERM in _registered:
            _unregister(signal.SIGTERM)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=start_child)
