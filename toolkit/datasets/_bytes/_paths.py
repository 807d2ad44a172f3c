"""Paths and URLs as text. Nothing here touches a file or a server."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, cast

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import MissingFileError, is_url, shown
from toolkit.datasets._base._options import with_plain_paths

FilePath: TypeAlias = str | os.PathLike[str]

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_URL_AFTER_PATHLIB = re.compile(r"(s3|gs|hf|https?):/[^/]")


def as_paths(given: FilePath | Iterable[FilePath], option: str, *, dataset: str) -> list[FilePath]:
    given = with_plain_paths(given)
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    paths: list[Any] = list(cast(Iterable[Any], given)) if several else [given]
    if not paths:
        raise ToolkitValueError(
            f"Dataset {dataset!r}: expected at least one path in `{option}`, found none. "
            "If they come from a pattern, check that it matches."
        )
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ToolkitTypeError(
            f"Dataset {dataset!r}: expected a path or a list of paths as `{option}`, "
            f"found {given!r:.200}."
        )
    return paths


def absolute(path: FilePath) -> str:
    """Resolve `~`, which no shell has done in a config, and the working folder. A URL stays."""
    if is_url(path):
        return os.fspath(path)
    # `abspath` would also fold `link/..`, which the system takes to be another folder.
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def beside(path: FilePath, name: str) -> str:
    """Return where `name` is, when the file at `path` mentions it."""
    return name if is_url(name) else os.path.join(os.path.dirname(path), name)


def inside(folder: FilePath, *names: str) -> FilePath:
    """Join names to a folder. The result is a `Path`, unless that would break a URL."""
    folder = with_plain_paths(folder)
    return os.path.join(folder, *names) if is_url(folder) else Path(folder, *names).expanduser()


def has_suffix(path: FilePath, suffix: str) -> bool:
    """Whether a file's name ends in `suffix`, in any letter case, or in that and such as ".gz"."""
    name = shown(path) if isinstance(path, str | os.PathLike) else str(path)
    return name.lower().endswith((suffix, *(suffix + packed for packed in COMPRESSIONS)))


def no_such_file(path: FilePath, *, dataset: str | None) -> MissingFileError:
    hint = ""
    if _URL_AFTER_PATHLIB.match(os.fspath(path)):
        hint = " Give a URL as a string: pathlib drops one of its two slashes."
    elif not os.path.isabs(path) and not is_url(path):
        hint = f" It was looked for at {absolute(path)!r}."
    return MissingFileError(f"there is no such file.{hint}", dataset=dataset, file=shown(path))
