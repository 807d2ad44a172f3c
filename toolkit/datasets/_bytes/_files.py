"""From what a user wrote (paths, patterns and folders, here or at URLs) to files.

Once a dataset has pinned a file, that must stay as it was.
"""

import collections
import contextlib
import copy
import glob
import io
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitTypeError
from toolkit._split_names import ANY_SPLIT, HELD_OUT
from toolkit.datasets._base._errors import (
    DataError,
    MissingFileError,
    blame,
    is_url,
    is_web_url,
    shown,
)
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Indices
from toolkit.datasets._bytes import _remote as remote
from toolkit.datasets._bytes._cache import CacheEntry, is_full_disk
from toolkit.datasets._bytes._paths import FilePath, absolute, as_paths, no_such_file

_PARALLEL_REQUESTS = 16
_FETCHING_THREADS = 4
_DOWNLOAD_FORMAT = 1
_TOO_LATE = (
    "after its index was read. A dataset's files must not change while it is in use: "
    "restore the file, and build the dataset again."
)
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_MOST_NAMES = 1_000_000
_ONLY_HELD_OUT = re.compile(rf"(^|/){HELD_OUT.pattern}([-_]?\d[^/]*)?[./]")


class Stamp(NamedTuple):
    """What tells one version of a local file from another."""

    inode: int
    size: int
    modified: int


class PinnedFile:
    """Holds no descriptor between reads, so it can be pickled and forked, and there can be many.

    Building it reads nothing. A URL's object is fetched into the cache when it is first read, and
    stays there while this object lives. From then on it is read without the server.

    Attributes:
        name: The path as the user gave it, for messages.
        location: The absolute path, since the working folder may change, or the URL.
        identity: Changes whenever the content does: the key of what is cached about the file.
    """

    def __init__(self, path: FilePath, *, dataset: str | None = None) -> None:
        _require_path(path, dataset)
        self.name = shown(path)
        self.location = absolute(path)
        self.dataset = dataset
        self._path = self.location
        self._stamp: Stamp | None = None
        self._copy: CacheEntry | None = None
        if is_url(path):
            self._object = remote.describe(self.location, dataset=dataset)
            if self._object.is_folder:
                raise self.error("expected a readable file. Is a directory.")
            self.identity: list[Any] = [self.location, self._object.size, self._object.version]
            self._copy = CacheEntry("download", _DOWNLOAD_FORMAT, self.identity, about=self.name)
            self._path = str(self._copy.folder / "content")
            return
        with open_file(path, dataset=dataset) as file:
            status = os.fstat(file.fileno())
        self._stamp = _stamp(status)
        # The time of the last change also moves where a copy keeps the time of modification.
        times = status.st_mtime_ns, status.st_ctime_ns
        self.identity = [self.location, status.st_size, *times]

    def __getstate__(self) -> dict[str, Any]:
        # A copy does not keep the download in the cache until it reads it too.
        fresh = {"_stamp": None, "_copy": copy.copy(self._copy)} if self._copy else {}
        return {**vars(self), **fresh}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._copy:
            remote.note_answer(self.location)

    @property
    def path(self) -> str:
        """A local file with the content, for libraries that want to open it themselves."""
        if self._copy:
            self.check()
        return self._path

    @property
    def stamp(self) -> Stamp:
        """Of the local file."""
        return self._stamp or self._fetch()

    @property
    def size(self) -> int:
        """In bytes. This fetches nothing, unless the server does not tell."""
        if self._copy and self._object.size is not None:
            return self._object.size
        return self.stamp.size

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Yield a descriptor for `read`, or raise a `DataError` if the file has changed."""
        descriptor = self._open()
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def check(self) -> None:
        expected = self.stamp
        try:
            status = os.stat(self._path)
        except OSError as error:
            if not self._copy:
                raise self._gone(error) from None
        else:
            if (status.st_ino, status.st_size, status.st_mtime_ns) == expected:
                return
            if not self._copy:
                raise self._changed(status)
        self._fetch()  # Somebody emptied the cache.

    def head(self, size: int) -> bytes:
        return self.read_ranges([0], [min(size, self.size)])[0]

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """Return ranges that are known to lie inside the file."""
        descriptor = self._open()
        try:
            contents = list(map(os.pread, itertools.repeat(descriptor), sizes, starts))
            if sum(map(len, contents)) < sum(sizes):
                raise self._changed(os.fstat(descriptor))
        finally:
            os.close(descriptor)
        return contents

    def read(self, descriptor: int, start: int, size: int) -> bytes:
        # The bounds come first: a damaged index could ask for more than memory holds.
        inside = start >= 0 and size >= 0 and start + size <= self.size
        content = os.pread(descriptor, size, start) if inside else b""
        if not inside or len(content) < size:
            raise self.error(
                f"its index promises {size} bytes at offset {start}, but the file has "
                f"{self.size} bytes. It is truncated or damaged."
            )
        return content

    def error(self, problem: str) -> DataError:
        return DataError(problem, dataset=self.dataset, file=self.name)

    @contextlib.contextmanager
    def expecting(self, form: str, *damage: type[Exception], advice: str = "") -> Iterator[None]:
        """Turn what a library raises while it reads this file as `form` into a `DataError`."""
        damage += (OSError, EOFError, ValueError, MemoryError)
        try:
            yield
        except DataError as error:
            blame(error, dataset=self.dataset, file=self.name)
            raise
        except damage as error:
            if isinstance(error, ToolkitError) or is_full_disk(error):
                raise
            problem = f"expected a whole {form} file, found a truncated, damaged or foreign one"
            code = getattr(error, "errno", None)
            if code or isinstance(error, NotImplementedError | MemoryError):
                problem = "it cannot be read here, although it may be whole"
            raise self.error(f"{problem} ({str(error).strip():.300}).{advice}") from None

    def cache_entry(self, kind: str, version: int, *options: object) -> CacheEntry:
        """Return the entry for what is made of this version of the file with these options."""
        return CacheEntry(kind, version, [self.identity, *options], about=shown(self.location))

    def _fetch(self) -> Stamp:
        def download(folder: Path) -> None:
            remote.download(self.location, self._object, folder / "content", dataset=self.dataset)

        if self._copy:
            self._copy.get(download, size=self._object.size or 0)
        self._stamp = _stamp(os.stat(self._path))
        return self._stamp

    def _open(self) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except MissingFileError:
            raise
        except FileNotFoundError as error:
            raise self._gone(error) from None
        status = os.fstat(descriptor)
        if (status.st_ino, status.st_size, status.st_mtime_ns) != self._stamp:
            os.close(descriptor)
            raise self._changed(status)
        return descriptor

    def _gone(self, error: OSError) -> DataError:
        problem = f"the file has gone ({error.strerror}) {_TOO_LATE}"
        return MissingFileError(problem, dataset=self.dataset, file=self.name)

    def _changed(self, status: os.stat_result) -> DataError:
        if status.st_size >= self.size:
            return self.error(f"the file was replaced or modified {_TOO_LATE}")
        sizes = f"{status.st_size} of {self.size} bytes are left"
        return self.error(f"the file was truncated or replaced ({sizes}) {_TOO_LATE}")


def open_file(path: FilePath, *, dataset: str | None = None) -> io.BufferedReader:
    """Open a file's bytes as they are stored, or say why that cannot be done."""
    if is_url(path):
        pinned = PinnedFile(path, dataset=dataset)  # Keeps the download until it is open.
        return open(pinned.path, "rb")
    _require_path(path, dataset)
    try:
        return open(os.path.expanduser(path), "rb")
    except (FileNotFoundError, NotADirectoryError):
        raise no_such_file(path, dataset=dataset) from None
    except OSError as error:
        problem = f"expected a readable file. {error.strerror}."
        raise DataError(problem, dataset=dataset, file=path) from None


def _require_path(path: object, dataset: str | None) -> None:
    if not isinstance(path, str | os.PathLike):
        who = f"Dataset {dataset!r}: expected" if dataset else "Expected"
        raise ToolkitTypeError(f"{who} the path of a file, found {path!r:.200}.")


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def pin_files(paths: Sequence[FilePath], *, dataset: str | None) -> list[PinnedFile]:
    """Pin many files. A server is asked about several at a time."""
    remote.forget_listings()
    if sum(map(is_url, paths)) < 3:
        return [PinnedFile(path, dataset=dataset) for path in paths]
    first = PinnedFile(paths[0], dataset=dataset)  # Alone, to try bad credentials only once.
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        return [first, *pool.map(lambda path: PinnedFile(path, dataset=dataset), paths[1:])]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def fetch_ahead(files: Iterable[PinnedFile]) -> None:
    """Start to fetch those that are URLs, in order, and return at once.

    Whoever needs one meanwhile, in any process, waits for that download. A failure is dropped
    here: the reader tries again, and gets the error.
    """
    waiting = collections.deque(file for file in files if is_url(file.location))

    def fetch() -> None:
        with contextlib.suppress(Exception):  # Also ends the loop, when none is left.
            while True:
                waiting.popleft().check()

    # Daemons, so that a program can end while the server is away.
    for _ in range(min(_FETCHING_THREADS, len(waiting))):
        threading.Thread(target=fetch, name="toolkit-fetch", daemon=True).start()


def read_scattered(
    read: Callable[..., list[bytes]], numbers: Indices, starts: list[int], sizes: list[int]
) -> list[bytes]:
    """Return ranges of numbered files, with one `read(number, starts, sizes)` for each file."""
    places: dict[int, list[int]] = {}
    for place, number in enumerate(numbers.tolist()):
        places.setdefault(number, []).append(place)
    pieces = [b""] * len(starts)
    for number, own in places.items():
        found = read(number, [starts[at] for at in own], [sizes[at] for at in own])
        for place, piece in zip(own, found, strict=True):
            pieces[place] = piece
    return pieces


def is_folder(path: FilePath, *, dataset: str | None = None) -> bool:
    if not is_url(path):
        return os.path.isdir(os.path.expanduser(path))
    return _kind_at(os.fspath(path), dataset) == "folder"


def is_file(path: FilePath, *, dataset: str | None = None) -> bool:
    if not is_url(path):
        return os.path.isfile(os.path.expanduser(path))
    return _kind_at(os.fspath(path), dataset) == "file"


def files_under(folder: FilePath, *, dataset: str | None) -> list[str]:
    """Return the files at any depth of a folder, sorted, but for hidden ones."""
    if not is_url(folder):
        return sorted(_walk(os.path.expanduser(folder), (), dataset))
    start = len(os.fspath(folder).rstrip("/"))
    names = remote.listed("find", os.fspath(folder), dataset=dataset)
    return sorted(name for name in names if "/." not in name[start:])


def _walk(folder: str, above: tuple[str, ...], dataset: str | None) -> Iterator[str]:
    """Follow links, but not in a circle. A folder that cannot be listed would be data lost."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        problem = f"expected a folder that can be listed. {error.strerror}."
        raise DataError(problem, dataset=dataset, file=folder) from None
    for entry in entries:
        if not entry.name.startswith(".") and entry.name != "lost+found":
            yield from (
                _walk(entry.path, (*above, real), dataset) if entry.is_dir() else [entry.path]
            )


def find_files(
    given: FilePath | Iterable[FilePath], option: str, *, dataset: str, suffixes: Sequence[str] = ()
) -> list[FilePath]:
    """Return the files that an option means, in the order given and sorted within each item.

    An item is a file, a pattern with `*`, `**`, `?`, `[...]`, `{a,b}` or `{000..127}`, or, if there
    are `suffixes`, a folder of one split: that stands for the files in it whose names end so. A
    file that is missing is returned as it is, for `PinnedFile` to refuse.
    """
    files: list[FilePath] = []
    for item in as_paths(given, option, dataset=dataset):
        for path in _spelled_out(item, dataset):
            if _is_pattern(path, dataset):
                files += _matching(os.fspath(path), dataset)
            elif suffixes and _may_be_folder(path, suffixes) and is_folder(path, dataset=dataset):
                files += _in_folder(path, suffixes, dataset)
            else:
                files.append(path)
    return files


def lacks_files(folder: str, suffixes: Sequence[str], *, dataset: str) -> bool:
    """Whether it is a folder without such files, and so not for this kind of dataset."""
    try:
        find_files(folder, "files", dataset=dataset, suffixes=suffixes)
    except MissingFileError:
        return is_folder(folder)
    return False


def require_one_split(folder: FilePath, files: Iterable[FilePath], *, dataset: str | None) -> None:
    """Refuse files that are named for several splits, since test data would be trained on."""
    skipped = len(os.path.expanduser(folder).rstrip("/"))
    names = [os.fspath(file)[skipped:].lstrip("/") for file in files]
    if run_version() < 3 or not (two := mixed_splits(names)):
        return
    first, second = two
    root, ending = shown(folder).rstrip("/"), os.path.splitext(first)[1]
    split = ANY_SPLIT.search(first)
    start = first[: split.end()] if split else os.path.splitext(first)[0]
    one = f"{start}*/**/*{ending}" if "/" in first[len(start) :] else f"{start}*{ending}"
    raise DataError(
        f"this folder holds several splits, such as {first!r} and {second!r}. Choose one with a "
        f"pattern, as in {f'{root}/{one}'!r}. To read all, write {f'{root}/**/*{ending}'!r}.",
        dataset=dataset,
        file=root,
    )


def mixed_splits(names: Iterable[str]) -> tuple[str, str] | None:
    """Return two relative paths that belong to different splits, the one to train on first."""
    named: dict[frozenset[str], str] = {}
    for name in names:
        stems = (word[:3].lower() for word in ANY_SPLIT.findall(name))  # "val" is "validation".
        named.setdefault(frozenset(stems), name)
    unnamed = named.pop(frozenset(), None)
    found = sorted(named.values(), key=lambda name: "train" not in name.lower())
    if len(found) > 1:
        return found[0], found[1]
    # Beside files without such a word, "test.csv" is a split, and "blood-test.csv" is none.
    return (unnamed, found[0]) if unnamed and found and _ONLY_HELD_OUT.search(found[0]) else None


def _kind_at(url: str, dataset: str | None) -> str | None:
    try:
        return "folder" if remote.describe(url, dataset=dataset).is_folder else "file"
    except MissingFileError:
        return None


def _spelled_out(path: FilePath, dataset: str) -> Sequence[FilePath]:
    """Expand braces as a shell does, unless some file has them in its name."""
    names = [os.fspath(path)]
    local = os.path.expanduser(path)
    if not _BRACES.search(names[0]) or os.path.exists(local) or glob.glob(local, recursive=True):
        return [path]
    while any(matches := [_BRACES.search(name) for name in names]):
        choices = [_choices(match) for match in matches]
        if not all(choices) or sum(map(len, choices)) > _MOST_NAMES:
            problem = f"expected rising ranges, and braces that give at most {_MOST_NAMES:,} names."
            raise MissingFileError(problem, dataset=dataset, file=shown(path))
        spelled = (
            f"{name[: match.start()]}{str(one).zfill(len(match[1] or ''))}{name[match.end() :]}"
            if match
            else name
            for name, match, several in zip(names, matches, choices, strict=True)
            for one in several
        )
        names = list(dict.fromkeys(spelled))  # Inner braces repeat their neighbours.
    return names


def _choices(match: re.Match[str] | None) -> Sequence[object]:
    if match is None:
        return [""]
    if match[3] is None:
        return range(int(match[1]), int(match[2]) + 1)
    return [word.strip() for word in match[3].split(",")]


def _is_pattern(path: FilePath, dataset: str) -> bool:
    """A file that really has such a name wins."""
    name = os.fspath(path)
    if is_web_url(name) or not glob.has_magic(name):
        return False
    if is_url(name):
        return "*" in name or _kind_at(name, dataset) is None
    return not os.path.exists(os.path.expanduser(name))


def _may_be_folder(path: FilePath, suffixes: Sequence[str]) -> bool:
    """Saves a request for each URL of a long list."""
    if is_web_url(path):
        return False
    return not is_url(path) or not shown(path).lower().endswith(tuple(suffixes))


def _matching(pattern: str, dataset: str) -> list[str]:
    if is_url(pattern):
        names = remote.listed("glob", pattern, dataset=dataset)
    else:
        names = glob.glob(os.path.expanduser(pattern), recursive=True)
        names = [name for name in names if not os.path.isdir(name)]
    if not names:
        where = "" if is_url(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()!r}"
        problem = f"there is no such file, and none matches it as a pattern{where}."
        raise MissingFileError(problem, dataset=dataset, file=shown(pattern))
    return sorted(set(names))


def _in_folder(folder: FilePath, suffixes: Sequence[str], dataset: str) -> list[str]:
    names = files_under(folder, dataset=dataset)
    if not (wanted := [name for name in names if name.lower().endswith(tuple(suffixes))]):
        problem = f"expected files in this folder that end in {', '.join(suffixes)}; found none."
        raise MissingFileError(problem, dataset=dataset, file=shown(folder))
    require_one_split(folder, wanted, dataset=dataset)
    return wanted
