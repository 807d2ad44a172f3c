"""The descriptive assertion, and telling where one arose when its raiser cannot know."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from toolkit._errors import ToolkitError


class DataError(ToolkitError, AssertionError):
    """Data is not what it was declared to be.

    The message starts with whichever of `dataset`, `file`, `line`, `tag` and `key` are given;
    they are also attributes. It is raised explicitly, so `python -O` keeps it.
    """

    __module__ = "toolkit.datasets"

    def __init__(
        self,
        problem: str,
        *,
        dataset: str | None = None,
        file: str | os.PathLike[str] | None = None,
        line: int | None = None,
        tag: str | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.dataset = dataset
        self.file = None if file is None else os.fspath(file)
        self.line = line
        self.tag = tag
        self.key = key

    def __str__(self) -> str:
        known = {
            "dataset": self.dataset,
            "file": self.file,
            "line": self.line,
            "sequence": self.tag,
            "key": self.key,
        }
        where = ", ".join(f"{word} {value!r}" for word, value in known.items() if value is not None)
        return f"{where[0].upper()}{where[1:]}: {self.problem}" if where else self.problem


class MissingFileError(DataError, FileNotFoundError):
    """A data file that does not exist."""


def blame(error: Exception, **place: Any) -> None:
    """Complete a `DataError` with its dataset, file, line, tag or key. Others get a note."""
    known = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in place.items()
        if value is not None
    }
    if not isinstance(error, DataError):
        where = ", ".join(f"{name} {value!r}" for name, value in known.items())
        error.add_note(f"While reading {where}")
        return
    for name, value in known.items():
        if getattr(error, name) is None:
            setattr(error, name, value)


@contextlib.contextmanager
def blaming(**place: Any) -> Iterator[None]:
    """Apply `blame` to whatever is raised inside."""
    try:
        yield
    except Exception as error:
        blame(error, **place)
        raise
