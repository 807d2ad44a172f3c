"""Installing reports for every way that a process can die."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import sys
import threading

from toolkit._libraries import Patches
from toolkit._secrets import hide_secrets
from toolkit.diagnostics._capture import capture_error
from toolkit.diagnostics._inspection import Guard
from toolkit.diagnostics._printing import is_terminal, write
from toolkit.diagnostics._report import Options, Report, installed_options
from toolkit.diagnostics._text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from types import ModuleType, TracebackType

else:
    import _signal as signal  # The same without the enums, which take a millisecond to build.


# The libraries that catch an exception before any hook sees it, and the functions that adapt them.
_ADAPTERS_MODULE = "toolkit._integrations._caught_errors"
_ADAPTERS = {
    "asyncio.log": "adapt_asyncio",
    "concurrent.futures._base": "adapt_futures",
    "concurrent.futures.process": "adapt_executor",
    "multiprocessing.pool": "adapt_pool",
    "multiprocessing.process": "adapt_process",
    "multiprocessing.spawn": "adapt_spawn",
    "torch._utils": "adapt_torch_workers",
    "torch.multiprocessing.spawn": "adapt_torch_spawn",
}
_RESERVE_BYTES = 4 << 20
_STDERR = 2

_patches: Patches | None = None
_reserve: list[bytes] = []
_registered: set[int] = set()
_enabled_faults = False
_forking = threading.local()


def install(**options: object) -> None:
    """Report every uncaught exception, fatal signal and failing worker from now on.

    The options also become the defaults of `capture` and the printing functions. A second call
    only updates them.
    """
    _install(options, is_worker=False)


def _install(options: dict[str, object], *, is_worker: bool) -> None:
    global _patches
    installed_options.update(vars(Options(options)))
    if _patches is not None:
        return
    _patches = Patches()
    _patches.replace(sys, "excepthook", _on_uncaught)
    _patches.replace(sys, "unraisablehook", _on_unraisable)
    _patches.replace(threading, "excepthook", _on_thread_error)
    _patches.on_import(_ADAPTERS, _adapt)
    _take_signals(is_worker=is_worker)
    # Room for the report of a MemoryError. The pages are never touched, so they cost no RAM.
    _reserve.append(bytes(_RESERVE_BYTES))


def uninstall() -> None:
    """Put back everything that `install` changed."""
    global _patches
    if _patches is not None:
        _patches.undo()
        _patches = None
        _release_signals()
        installed_options.clear()
        _reserve.clear()


def is_installed() -> bool:
    return _patches is not None


def report_error(
    error: BaseException, traceback: TracebackType | None, heading: str = "", *, fatal: bool = False
) -> None:
    """Print a report to stderr or, if that fails, Python's own."""
    if issubclass(type(error), MemoryError):
        _reserve.clear()
    try:
        captured = capture_fatal(error, traceback, exits=fatal)
        write(lambda color: printable(heading) + captured.text(color), None, Options({}).with_color)
    except BaseException:
        sys.__excepthook__(type(error), error, traceback)


def capture_fatal(
    error: BaseException,
    traceback: TracebackType | None,
    keep_draft: Callable[[Report], None] = lambda draft: None,
    *,
    exits: bool = True,
) -> Report:
    """Capture an error that ends the program, even if one of its `__repr__`s never returns.

    A draft is made first, without calling the program. If the full report then blocks, the draft
    is printed, and with `exits` the process ends.
    """
    options = Options({"clear_frames": False})
    guard = Guard(calls_program=False)
    captured = capture_error(error, traceback, options, guard)
    if not guard.has_skipped:
        return captured
    keep_draft(captured)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Exception):  # At shutdown, or out of memory or processes.
            from toolkit.diagnostics._watchdog import with_fallback

            stack.enter_context(with_fallback(captured.text(), exits=exits))
        return capture_error(error, traceback, options)


def _adapt(module: ModuleType) -> None:
    if _patches is None:
        return
    import importlib

    adapt = getattr(importlib.import_module(_ADAPTERS_MODULE), _ADAPTERS[module.__name__])
    try:
        adapt(module, _patches)
    except AttributeError as error:
        from toolkit._logging import log

        log.warning(
            "The errors that %s catches will have no variables, since this version of it is not "
            "as expected (%s). Upgrade the toolkit.",
            module.__name__,
            error,
        )


class InstallOnArrival:
    """Unpickling this installs reports, so a spawned worker has them before the user's code."""

    def __reduce__(self) -> tuple[object, ...]:
        options = {**installed_options, "post_mortem": False}
        # The child has the parent's `sys.path` only after it has unpickled this.
        code = (
            "import sys\n"
            "path, sys.path[:] = sys.path[:], parent_path\n"
            "try:\n"
            f"    from {__name__} import _install\n"
            "    _install(options, is_worker=True)\n"
            "except ImportError:\n"
            "    pass\n"
            "sys.path[:] = path\n"
        )
        return exec, (code, {"parent_path": list(sys.path), "options": options})


def _on_uncaught(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    # Python sets `last_value` before it calls the hook; a program that calls it itself goes on.
    is_fatal = getattr(sys, "last_value", None) is error and not hasattr(sys, "ps1")
    report_error(error, traceback, fatal=is_fatal)
    if not is_fatal:
        return
    if kind is KeyboardInterrupt:
        # Python must die by SIGINT, but forgets that after any `exec` of a string, as in imports.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
    elif traceback and Options({}).post_mortem and all(map(is_terminal, (sys.stdin, sys.stdout))):
        import pdb

        pdb.post_mortem(traceback)


def _on_thread_error(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_value is not None and failure.exc_type is not SystemExit:
        name = failure.thread.name if failure.thread else threading.get_ident()
        report_error(failure.exc_value, failure.exc_traceback, f"Exception in thread {name}:\n")


def _on_unraisable(failure: sys.UnraisableHookArgs) -> None:
    """Report an exception in a `__del__`, an `atexit` function or a callback."""
    if failure.exc_value is None or failure.exc_traceback is None:
        sys.__unraisablehook__(failure)
        return
    heading = hide_secrets(failure.err_msg or "Exception ignored in")
    if failure.object is not None:
        heading += f": {failure.exc_traceback.tb_frame.f_code.co_qualname}"
    report_error(failure.exc_value, failure.exc_traceback, heading + "\n")


# Stacks on fatal signals, SIGTERM and SIGUSR1.
#
# `faulthandler` writes them from C. A Python handler would wait for the main thread, which in a
# hung collective or a long kernel never comes back, and the process would outlive its SIGTERM.


def _take_signals(*, is_worker: bool) -> None:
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


def _release_signals() -> None:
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
