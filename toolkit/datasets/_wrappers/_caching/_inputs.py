"""The files that a user's code reads while a cache is filled, so that a change is noticed later."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from toolkit._errors import contextmanager
from toolkit.datasets._bytes._cache import cache_root

# Path -> its size and time of modification.
Stamps = dict[str, list[int]]

_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_CODE = (".py", ".pyc", ".so")  # The recipe covers the code that counts.

_watchers: list["_Watcher"] = []
_is_hooked = False


class _Watcher:
    def __init__(self) -> None:
        self.read: Stamps = {}
        self.written: set[str] = set()


def stamps_of(paths: Iterable[str]) -> Stamps:
    """Leave out what is not an ordinary file."""
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                stamps[path] = [status.st_size, status.st_mtime_ns]
    return stamps


def are_unchanged(stamps: Mapping[str, list[int]]) -> bool:
    return stamps_of(stamps) == stamps


@contextmanager
def noting_reads() -> Iterator[Stamps]:
    """Yield a dict that afterwards holds the files which Python opened only to read."""
    global _is_hooked
    if not _is_hooked:
        sys.addaudithook(_note_open)
        _is_hooked = True
    watcher, stamps = _Watcher(), Stamps()
    _watchers.append(watcher)
    try:
        yield stamps
    finally:
        _watchers.remove(watcher)
    # What is in the toolkit's own cache is named after its content, and comes and goes.
    ignored = (*_NOT_DATA, f"{cache_root()}{os.sep}")
    for path, stamp in watcher.read.items():
        if path not in watcher.written and not path.startswith(ignored) and os.path.exists(path):
            stamps[path] = stamp


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watchers or event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    path, watcher = os.path.abspath(os.fsdecode(arguments[0])), _watchers[-1]
    if arguments[2] & (os.O_WRONLY | os.O_CREAT):
        watcher.written.add(path)
    elif path not in watcher.read and not path.endswith(_CODE):
        watcher.read |= stamps_of([path])
