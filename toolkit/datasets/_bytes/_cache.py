"""The cache on disk: folders that are built once, and appear whole or not at all.

An entry's name is a hash of all that its content depends on. So a changed source has another
entry, and a stale one is never found.
"""

import collections
import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import json
import math
import os
import re
import shutil
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitValueError, add_note, contextmanager, warn
from toolkit._files import sync
from toolkit._logging import log
from toolkit.datasets._base._errors import is_url, shown
from toolkit.datasets._bytes._paths import FilePath, absolute

_MANIFEST = "entry.json"
_MANIFEST_VERSION = 1
# Nothing else in a cache's folder is ever listed or removed: it may be the user's own.
_NAME = re.compile(r"(?P<entry>[a-z]+-[0-9a-f]{32})(?:\.(?P<host>.*)\.[0-9a-f]{8}\.tmp)?")
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_QUIET_WAIT_SECONDS = 5
_WORTH_A_WORD_BYTES = 200_000_000
_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600
_RECOUNT_SECONDS = 5

_rooms: dict[tuple[Path, str], "_Room"] = {}


def cache_root(given: FilePath | None = None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = given or os.environ.get("TOOLKIT_CACHE_DIR") or os.path.join(home, "toolkit")
    if is_url(root):
        raise ToolkitValueError(f"A cache must be a local folder; found {shown(root)!r}.")
    return Path(os.path.realpath(absolute(root)))


class CacheEntry:
    """One folder of a cache. It is not removed while this object lives. Can be pickled.

    Args:
        kind: One word in lower case, for `toolkit cache list`.
        version: Of the format of its files.
        key: All else that the content depends on, as JSON. Only its hash is stored.
        about: What it was made from, for `toolkit cache list`.
        root: The user's choice of a folder, if any.
        keep: It is costly to make, so it is never removed to make room and does not count.
    """

    def __init__(
        self,
        kind: str,
        version: int,
        key: object,
        *,
        about: str,
        root: FilePath | None = None,
        keep: bool = False,
    ) -> None:
        text = json.dumps([_MANIFEST_VERSION, version, key], sort_keys=True)
        self.folder = cache_root(root) / f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        self._facts = {"kind": kind, "format": version, "about": about, "keep": keep}
        self._used_by: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_used_by": None}

    def exists(self) -> bool:
        """Whether it is built, and each of its files still has the size that it had then."""
        try:
            sizes = _read_manifest(self.folder)["files"]
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def get(self, build: Callable[[Path], object], *, size: int = 0) -> Path:
        """Return the folder. If it is missing, one process calls `build` while the others wait.

        Args:
            build: Fills the empty folder that it is given, which is renamed afterwards.
            size: About how many bytes that takes, to make room beforehand.
        """
        self._start_using()
        quiet_until = time.monotonic() + _QUIET_WAIT_SECONDS
        while not self.exists():
            with _try_changing(self.folder) as mine:
                if mine:
                    if not self.exists():
                        self._build(build, size)
                    break
            if time.monotonic() > quiet_until:
                quiet_until = math.inf
                log.info("waiting for another process to cache %r", self._facts["about"])
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(self.folder / _MANIFEST)
        return self.folder

    def build_unless_busy(self, build: Callable[[Path], object], *, size: int = 0) -> None:
        """Never waits, so ranks that first call this on all their entries share the work."""
        self._start_using()
        with _try_changing(self.folder) as mine:
            if mine and not self.folder.exists():
                self._build(build, size)

    def _start_using(self) -> None:
        if self._used_by != os.getpid() or not self.folder.parent.exists():
            with self._explaining():
                self.folder.parent.mkdir(parents=True, exist_ok=True)
            _use(self.folder, self)
            self._used_by = os.getpid()

    def _build(self, build: Callable[[Path], object], size: int) -> None:
        root = self.folder.parent
        if size >= _WORTH_A_WORD_BYTES:
            about = f"{self._facts['about']!r} ({size / 1e9:.1f} GB)"
            log.info("caching %s in %s", about, root)
        room = None if self._facts["keep"] else _room_in(root, size, building=self.folder)
        if room:
            room.make(size)
        else:
            _remove_leftovers(root, locked=self.folder)
        draft = _draft_of(self.folder)
        with self._explaining():
            draft.mkdir()
        try:
            with self._explaining(only_full_disk=True):
                build(draft)
                written = _seal(draft, self._facts)
            if room and written > size:
                # A new count knows nothing of the room that was made for this draft.
                latest = _room_in(root, written - size)
                latest.make(written - size if latest is room else written)
            if not self.exists():  # Without locks, another process may have been faster.
                shutil.rmtree(_set_aside(self.folder), ignore_errors=True)
                try:
                    draft.rename(self.folder)
                except OSError:
                    if not self.exists():
                        raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def _explaining(self, *, only_full_disk: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_full_disk(error) or not only_full_disk:
                add_note(
                    error,
                    f"While caching {self._facts['about']!r} in {self.folder.parent}. Make room "
                    "with `toolkit cache clear`, or set TOOLKIT_CACHE_DIR to another folder.",
                )
            raise


@dataclasses.dataclass(frozen=True)
class EntryFacts:
    """What `toolkit cache list` shows of an entry."""

    folder: Path
    kind: str
    about: str
    size: int
    last_used: float
    keep: bool

    @property
    def short_name(self) -> str:
        return self.folder.name[: len(self.kind) + 9]


def list_entries(root: Path) -> list[EntryFacts]:
    """Return a cache's entries, the least recently used first."""
    entries = []
    for folder in _our_folders(root, drafts=False):
        try:
            manifest = _read_manifest(folder)
            facts = manifest["about"], sum(manifest["files"].values())
            used, keep = (folder / _MANIFEST).stat().st_mtime, manifest["keep"]
        except (OSError, ValueError):
            facts, used, keep = ("(damaged, or of a later release)", 0), 0.0, True
        if folder.exists():
            entries.append(EntryFacts(folder, folder.name.partition("-")[0], *facts, used, keep))
    return sorted(entries, key=lambda entry: entry.last_used)


def clear_cache(root: Path, names: Sequence[str]) -> tuple[list[EntryFacts], list[EntryFacts]]:
    """Remove the entries whose names start so, or all. Return those removed and those kept."""
    entries = list_entries(root)
    for name in names:
        if not name or not any(entry.folder.name.startswith(name) for entry in entries):
            raise ToolkitValueError(
                f"There is no entry {name!r} in {root}. `toolkit cache list` shows their names."
            )
    _remove_leftovers(root)
    chosen = [entry for entry in entries if entry.folder.name.startswith(tuple(names) or "")]
    removed = [entry for entry in chosen if _remove_entry(entry.folder)]
    return removed, [entry for entry in chosen if entry.folder.exists()]


def _remove_entry(folder: Path) -> bool:
    """Remove an entry unless a running program uses it, and return whether it is gone."""
    with _try_unused(folder) as unused:
        if not unused:
            return False
        aside = _set_aside(folder)
    shutil.rmtree(aside, ignore_errors=True)
    return not folder.exists()


def _remove_leftovers(root: Path, locked: Path | None = None) -> None:
    """Remove the drafts of builders that were killed. The caller has the lock of `locked`."""
    for draft in _our_folders(root, drafts=True):
        entry = root / draft.name.partition(".")[0]
        with _try_changing(entry) as nobody_builds, contextlib.suppress(OSError):
            # On some file systems, the lock says nothing of other machines.
            is_local = draft.name.rsplit(".", 2)[0] == f"{entry.name}.{socket.gethostname()}"
            is_old = time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS
            if (nobody_builds or entry == locked) and (is_local or is_old):
                shutil.rmtree(_set_aside(draft), ignore_errors=True)


def _size_limit(root: Path, used: int, text: str) -> int:
    """Return how many bytes the entries may take that can be made again."""
    if not text:
        return (shutil.disk_usage(root).free + used) // 2
    if not (match := _SIZE.fullmatch(text)):
        raise ToolkitValueError(
            f"TOOLKIT_CACHE_LIMIT must be a size, such as 500MB or 2TB; found {text!r}."
        )
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class _Room:
    """One count of a cache. It serves many new entries, or opening files would be quadratic.

    Attributes:
        allowance: The bytes to add before counting again, since other processes add entries too.
    """

    def __init__(self, root: Path, limit: str) -> None:
        began = time.monotonic()
        self._root = root
        self._oldest = collections.deque(entry for entry in list_entries(root) if not entry.keep)
        used = sum(entry.size for entry in self._oldest)
        self._spare = _size_limit(root, used, limit) - used
        self._has_warned = False
        self.allowance = max(self._spare // 64, used // 8)
        self.expires = began + max(_RECOUNT_SECONDS, 20 * (time.monotonic() - began))

    def make(self, needed: int) -> None:
        """Remove the least recently used entries until `needed` more bytes are within the limit."""
        self.allowance -= needed
        self._spare -= needed
        with contextlib.suppress(IndexError):  # None is left.
            while self._spare < 0:
                entry = self._oldest.popleft()
                if entry.folder.exists() and _remove_entry(entry.folder):
                    self._spare += entry.size
        if self._spare < 0 and not self._has_warned:
            self._has_warned = True
            warn(
                f"The files in use need more room than the cache in {self._root} may take, so it "
                "grows past its limit. Raise TOOLKIT_CACHE_LIMIT, or open fewer files at a time "
                "with DistributeFilesDataset."
            )


def _room_in(root: Path, needed: int, building: Path | None = None) -> _Room:
    key = root, os.environ.get("TOOLKIT_CACHE_LIMIT", "").strip()
    room = _rooms.get(key)
    if room is None or needed >= room.allowance or time.monotonic() > room.expires:
        _remove_leftovers(root, locked=building)
        room = _rooms[key] = _Room(*key)
    return room


def _our_folders(root: Path, *, drafts: bool) -> list[Path]:
    names = map(_NAME.fullmatch, os.listdir(root) if root.is_dir() else ())
    return [root / name[0] for name in names if name and (name["host"] is not None) == drafts]


def _read_manifest(folder: Path) -> dict[str, Any]:
    match manifest := json.loads((folder / _MANIFEST).read_bytes()):
        case {"version": 1, "about": str(), "keep": bool(), "files": dict(sizes)}:
            if all(isinstance(size, int) for size in sizes.values()):
                return dict(manifest)
    raise ValueError(f"{folder / _MANIFEST} is damaged")


def _seal(draft: Path, facts: dict[str, Any]) -> int:
    """See that the files are on the disk before the name says so, and return their size."""
    files = [path for path in draft.rglob("*") if path.is_file()]
    sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
    manifest = {"version": _MANIFEST_VERSION, **facts, "files": sizes}
    (draft / _MANIFEST).write_text(json.dumps(manifest))
    for path in files:
        with path.open("rb") as file:
            sync(file)
    return sum(sizes.values())


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.{socket.gethostname()}.{os.urandom(4).hex()}.tmp")


def _set_aside(folder: Path) -> Path:
    """Rename a folder that is to be removed, so that nobody sees half of it."""
    aside = _draft_of(folder.with_name(folder.name.partition(".")[0]))
    with contextlib.suppress(OSError):
        folder.rename(aside)
    return aside


# Locks. Each is one byte of one file, so thousands cost nothing, and the system frees them however
# a process ends. They only save work and protect what is in use: where a file system has no locks,
# or the cache is read-only, everything still works.

_POLL_SECONDS = 0.05
_CHANGING, _USING = 0, 1

# The system's locks belong to a whole process, so its threads keep count among themselves.
_guard = threading.RLock()
_changing: set[Path] = set()
_users: collections.Counter[Path] = collections.Counter()
# Never closed, because closing any descriptor of a file frees all of the process's locks on it.
_descriptors: dict[Path, int] = {}


@contextmanager
def _try_changing(entry: Path) -> Iterator[bool]:
    """Yield whether the caller is now the only one who builds or removes `entry`."""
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


def _use(entry: Path, user: object) -> None:
    """Keep `entry` from being removed for as long as `user` lives."""
    while True:
        with _guard:
            if _lock(entry, _USING, fcntl.LOCK_SH):
                _users[entry] += 1
                break
        time.sleep(_POLL_SECONDS)
    weakref.finalize(user, _release, entry).atexit = False


@contextmanager
def _try_unused(entry: Path) -> Iterator[bool]:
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
    root = entry.parent
    place = 2 * int.from_bytes(hashlib.sha256(os.fsencode(entry.name)).digest()[:7]) + purpose
    try:
        if root not in _descriptors or not os.fstat(_descriptors[root]).st_nlink:
            _descriptors[root] = os.open(root / ".locks", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return True
    if operation != fcntl.LOCK_UN:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.lockf(_descriptors[root], operation, 1, place)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _after_fork() -> None:
    global _guard
    _guard = threading.RLock()
    _changing.clear()


os.register_at_fork(after_in_child=_after_fork)
