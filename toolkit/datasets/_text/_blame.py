"""Telling where an error arose, when the code that raises it cannot know."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from toolkit.datasets._errors import DataError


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
