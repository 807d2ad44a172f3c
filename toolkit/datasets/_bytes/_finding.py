"""From what a user wrote (paths, patterns and folders, here or at URLs) to files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, overload

from toolkit.datasets._base._errors import MissingFileError
from toolkit.datasets._bytes import _remote as remote
from toolkit.datasets._bytes._paths import FilePath, as_paths, is_url, is_web_url, shown
from toolkit.datasets._bytes._pinned import PinnedFile

_File = TypeVar("_File", bound=PinnedFile)

_PARALLEL_REQUESTS = 16
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MAX_RANGE = 1_000_000


def is_folder(path: FilePath, *, dataset: str | None = None) -> bool:
    if not is_url(path):
        return os.path.isdir(os.path.expanduser(path))
    found = _describe(os.fspath(path), dataset)
    return found is not None and found.is_folder


def is_file(path: FilePath, *, dataset: str | None = None) -> bool:
    if not is_url(path):
        return os.path.isfile(os.path.expanduser(path))
    found = _describe(os.fspath(path), dataset)
    return found is not None and not found.is_folder


def files_under(folder: FilePath, *, dataset: str | None) -> list[str]:
    """Return the files at any depth of a folder, sorted, but for hidden ones."""
    if not is_url(folder):
        pattern = os.path.join(glob.escape(os.path.expanduser(folder)), "**")
        return sorted(
            name for name in glob.glob(pattern, recursive=True) if not os.path.isdir(name)
        )
    start = len(os.fspath(folder).rstrip("/"))
    names = remote.files_under(os.fspath(folder), dataset=dataset)
    return sorted(name for name in names if "/." not in name[start:])


def find_files(
    given: FilePath | Iterable[FilePath],
    option: str,
    *,
    dataset: str,
    suffixes: Sequence[str] = (),
) -> list[FilePath]:
    """Return the files that an option means, in the order given and sorted within each item.

    An item is a file, a pattern with `*`, `**`, `?`, `[...]` or a range `{000..127}`, or, if there
    are `suffixes`, a folder: that stands for the files in it whose names end so. A file that is
    missing is returned as it is, for `PinnedFile` to refuse.
    """
    files: list[FilePath] = []
    for item in as_paths(given, option, dataset=dataset):
        for path in _count_out(item, dataset):
            if _is_pattern(path, dataset):
                files += _matching(os.fspath(path), dataset)
            elif suffixes and _may_be_folder(path, suffixes) and is_folder(path, dataset=dataset):
                files += _in_folder(path, suffixes, dataset)
            else:
                files.append(path)
    return files


@overload
def pin_files(paths: Sequence[FilePath], *, dataset: str | None) -> list[PinnedFile]: ...
@overload
def pin_files(
    paths: Sequence[FilePath], *, dataset: str | None, kind: type[_File]
) -> list[_File]: ...
def pin_files(
    paths: Sequence[FilePath], *, dataset: str | None, kind: type[PinnedFile] = PinnedFile
) -> Sequence[PinnedFile]:
    """Pin many files. A server is asked about several at a time."""
    if sum(map(is_url, paths)) < 3:
        return [kind(path, dataset=dataset) for path in paths]
    first = kind(paths[0], dataset=dataset)  # Alone, so that bad credentials are tried once.
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        return [first, *pool.map(lambda path: kind(path, dataset=dataset), paths[1:])]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _describe(url: str, dataset: str | None) -> remote.Object | None:
    try:
        return remote.describe(url, dataset=dataset)
    except MissingFileError:
        return None


def _count_out(path: FilePath, dataset: str) -> list[FilePath]:
    """Spell out ranges such as {000..127}, as WebDataset writes its shards."""
    name = os.fspath(path)
    if not (match := _RANGE.search(name)) or os.path.exists(name):
        return [path]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= _MAX_RANGE or _RANGE.search(name, match.end()):
        problem = f"expected one rising range of at most {_MAX_RANGE:,} numbers in the name."
        raise MissingFileError(problem, dataset=dataset, file=shown(path))
    before, after = name[: match.start()], name[match.end() :]
    return [f"{before}{number:0{len(match[1])}}{after}" for number in numbers]


def _is_pattern(path: FilePath, dataset: str) -> bool:
    """A file that really has such a name wins."""
    name = os.fspath(path)
    if is_web_url(name) or not glob.has_magic(name):
        return False
    if is_url(name):
        return "*" in name or _describe(name, dataset) is None
    return not os.path.exists(os.path.expanduser(name))


def _may_be_folder(path: FilePath, suffixes: Sequence[str]) -> bool:
    """Saves a request for each URL of a long list."""
    if is_web_url(path):
        return False
    return not is_url(path) or not shown(path).lower().endswith(tuple(suffixes))


def _matching(pattern: str, dataset: str) -> list[str]:
    if is_url(pattern):
        names = remote.matching(pattern, dataset=dataset)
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
    return wanted
