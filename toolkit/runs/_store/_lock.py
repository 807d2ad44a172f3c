"""A lock that lasts as long as its process: it keeps others out, and tells alive from dead."""

import fcntl
import os
import time
import warnings
from collections.abc import Iterator

from toolkit._errors import ToolkitRuntimeError, contextmanager
from toolkit.runs._store._folder import RunFolder

# `is_alive` takes the lock for an instant, which must not turn a resume away.
_PATIENCE_SECONDS = 0.5
# After an elastic restart, the old rank 0 may still be ending on another machine.
_RESTART_SECONDS = 60

_held: set[int] = set()


@contextmanager
def locked(folder: RunFolder, *, is_restart: bool = False) -> Iterator[None]:
    """Be the only process that runs in this folder."""
    folder.state.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        _acquire(descriptor, folder, _RESTART_SECONDS if is_restart else _PATIENCE_SECONDS)
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def is_alive(folder: RunFolder) -> bool:
    """Tell whether a process is running in this folder."""
    try:
        with folder.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # No lock file, or a file system without locks.
        return False
    return False


def _acquire(descriptor: int, folder: RunFolder, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise ToolkitRuntimeError(
                    f"The run {folder} is still running in another process. Stop that one first."
                ) from None
            time.sleep(0.02)
        except OSError as error:
            return warnings.warn(
                f"Cannot lock {folder} ({error}): it will be listed as died while it runs, "
                "and nothing stops a second process from resuming it.",
                stacklevel=1,
            )


def _let_go_in_child() -> None:
    # A forked worker shares the lock, and would make a killed run look alive.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
