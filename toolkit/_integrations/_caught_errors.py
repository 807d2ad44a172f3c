"""Reports from the libraries that catch an exception themselves, to log it or send it elsewhere.

`asyncio` and `concurrent.futures` log theirs, and get a logging filter. `multiprocessing` and
PyTorch offer no hook for a worker's exception, so private functions of theirs are wrapped. If a
version lacks one, the adapter raises AttributeError, and `install` tells the user.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys

from toolkit._libraries import Patches
from toolkit._secrets import hide_secrets
from toolkit.diagnostics._api import InstallOnArrival, attach_worker_text, report_error, worker_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _wrap(patches: Patches, owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        patches.replace(owner, name, replacement)

    return replace


def adapt_asyncio(module: Any, patches: Patches) -> None:
    """A task that nobody awaits, or a callback, fails into the "asyncio" logger."""
    _log_reports(module.logger, patches)


def adapt_futures(module: Any, patches: Patches) -> None:
    """An executor's initializer and a future's callback fail into a logger too."""
    _log_reports(module.LOGGER, patches)


def _log_reports(logger: Any, patches: Patches) -> None:
    from toolkit.diagnostics import LogFormatter

    def add_report(record: Any) -> bool:
        """Give the record's exception a report, whichever formatter prints it."""
        if record.exc_info and record.exc_info[1] is not None:
            record.exc_text = LogFormatter().formatException(record.exc_info)
            if isinstance(record.msg, str) and not record.args:
                record.msg = hide_secrets(record.msg)
        return True

    logger.addFilter(add_report)
    patches.on_undo(lambda: logger.removeFilter(add_report))


def adapt_pool(module: Any, patches: Patches) -> None:
    _send_report(module.ExceptionWithTraceback, patches)


def adapt_executor(module: Any, patches: Patches) -> None:
    _send_report(module._ExceptionWithTraceback, patches)


def _send_report(carrier: type, patches: Patches) -> None:
    @_wrap(patches, carrier, "__init__")
    def initialise(original: Any, self: Any, error: BaseException, traceback: Any) -> None:
        text = None
        with contextlib.suppress(Exception):
            text = worker_text(error, traceback)
            if not _survives_pickling(error):  # The parent will get another error, or hang.
                heading = f"Process {os.getpid()} cannot send this exception to its parent:\n"
                report_error(error, traceback, heading)
        original(self, error, traceback)
        self.tb = text or self.tb


def _survives_pickling(error: BaseException) -> bool:
    import pickle

    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


def adapt_process(module: Any, patches: Patches) -> None:
    """A `Process` prints its own traceback, and never calls `sys.excepthook`."""

    @_wrap(patches, module.BaseProcess, "_bootstrap")
    def bootstrap(original: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
        run = process.run

        def run_and_report() -> None:
            try:
                run()
            except SystemExit:
                raise
            except BaseException as error:
                _report_from_callee(error, f"Process {process.name}:\n")
                raise SystemExit(1) from None

        process.run = run_and_report
        return original(process, *args, **kwargs)


def _report_from_callee(error: BaseException, heading: str) -> None:
    report_error(error, error.__traceback__ and error.__traceback__.tb_next, heading)


def adapt_spawn(module: Any, patches: Patches) -> None:
    @_wrap(patches, module, "get_preparation_data")
    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        return {**original(*args, **kwargs), "toolkit_diagnostics": InstallOnArrival()}


def adapt_torch_workers(module: Any, patches: Patches) -> None:
    """A `DataLoader` worker sends only text, from which the parent makes a new exception."""

    @_wrap(patches, module.ExceptionWrapper, "__init__")
    def initialise(original: Any, self: Any, exc_info: Any = None, *args: Any, **more: Any) -> None:
        original(self, exc_info, *args, **more)
        with contextlib.suppress(Exception):
            exc_info = exc_info or sys.exc_info()
            self.toolkit_text = worker_text(exc_info[1], exc_info[2], self.where)
            self.toolkit_text.notes_sent = 0

    @_wrap(patches, module.ExceptionWrapper, "reraise")
    def reraise(original: Any, self: Any) -> None:
        try:
            original(self)
        except BaseException as error:
            if text := getattr(self, "toolkit_text", None):
                attach_worker_text(error, text)
            raise


def adapt_torch_spawn(module: Any, patches: Patches) -> None:
    """`torch.multiprocessing.spawn` passes on a plain traceback, so a rank prints its report."""

    @_wrap(patches, module, "_wrap")
    def run_rank(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        def run_and_report(rank: int, *arguments: Any) -> None:
            try:
                function(rank, *arguments)
            except Exception as error:
                _report_from_callee(error, f"Process {rank}:\n")
                raise

        return original(run_and_report, *args, **kwargs)
