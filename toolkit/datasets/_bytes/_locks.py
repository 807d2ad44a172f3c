"""Locks on the entries of a cache, all through one descriptor.

Each is one byte of one file, so thousands cost nothing, and the system frees them however a
process ends. They only save work and protect what is in use: where a file system has no locks,
or the cache is read-only, everything still works.
"""

import collections
import errno
import fcntl
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from toolkit._errors import contextmanager

_POLL_SECONDS = 0.05
_CHANGING, _USING = 0, 1

# The system's locks belong to a whole process, so its threads keep count among themselves.
_guard = threading.RLock()
_changing: set[Path] = set()
_users: collections.Counter[Path] = collections.Counter()
# Never closed, because closing any descriptor of a file frees all of the process's locks on it.
_descriptors: dict[Path, int] = {}


@contextmanager
def changing(entry: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Be the only one who builds or removes `entry`. Calls `waiting` now and then until so."""
    while True:
        with try_changing(entry) as mine:
            if mine:
                yield
                return
        waiting()
        time.sleep(_POLL_SECONDS)


@contextmanager
def try_changing(entry: Path) -> Iterator[bool]:
    """As `changing`, but yield False at once if another has the lock."""
    with _guard:
        mine = entry not in _changing and _lock(entry, _CHANGING, fcntl.LOCK_EX)
        if mine:
            _changing.add(entry)
    try:
        yield mine
    finally:
        if mine:
            with _guard:
                _lock(entry, _CHANGING, fcntl.LOCK_UN)
                _changing.discard(entry)


def use(entry: Path, user: object) -> None:
    """Keep `entry` from being removed for as long as `user` lives."""
    while True:
        with _guard:
            if _lock(entry, _USING, fcntl.LOCK_SH):
                _users[entry] += 1
                break
        time.sleep(_POLL_SECONDS)
    weakref.finalize(user, _release, entry).atexit = False


@contextmanager
def try_unused(entry: Path) -> Iterator[bool]:
    """Yield whether no process uses `entry`. If so, none can start to meanwhile."""
    with _guard:
        unused = not _users[entry] and _lock(entry, _USING, fcntl.LOCK_EX)
        try:
            yield unused
        finally:
            if unused:
                _lock(entry, _USING, fcntl.LOCK_UN)


def _release(entry: Path) -> None:
    with _guard:
        _users[entry] -= 1
        if not _users[entry]:
            del _users[entry]
            if entry.parent.is_dir():
                _lock(entry, _USING, fcntl.LOCK_UN)


def _lock(entry: Path, purpose: int, operation: int) -> bool:
    """Return False only if another process is in the way."""
    try:
        descriptor = _descriptor(entry.parent)
    except OSError:
        return True
    if operation != fcntl.LOCK_UN:
        operation |= fcntl.LOCK_NB
    place = 2 * int.from_bytes(hashlib.sha256(os.fsencode(entry.name)).digest()[:7]) + purpose
    try:
        fcntl.lockf(descriptor, operation, 1, place)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _descriptor(root: Path) -> int:
    if root not in _descriptors or not os.fstat(_descriptors[root]).st_nlink:
        _descriptors[root] = os.open(root / ".locks", os.O_RDWR | os.O_CREAT, 0o666)
    return _descriptors[root]


def _after_fork() -> None:
    global _guard
    _guard = threading.RLock()
    _changing.clear()


os.register_at_fork(after_in_child=_after_fork)
