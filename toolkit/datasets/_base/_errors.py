"""`DataError`: where it arose, which ones a skip excuses, and URLs without their credentials."""

import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from toolkit._errors import ToolkitError, add_note, attributes_of, contextmanager

Value = TypeVar("Value")

_TAG_BEING_READ = "toolkit_tag_being_read"
_excused: ContextVar[frozenset[str]] = ContextVar("excused", default=frozenset())

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
# pathlib drops one of the two slashes.
_START = re.compile(r"(?<![\w+])(?:[a-z][a-z0-9+]{1,20}://|(?:s3|gs|hf|https?):/)", re.IGNORECASE)
# A password may hold a slash, as AWS's secret keys do. Digits after the colon are a port.
_LOGIN = re.compile(r"[^/:@]*:(?!\d*(?:/|$))[^@]*@(?:[^/]*@)?|[^/]*@")
# Outside the web, a "?" may also be part of a pattern.
_WEB_QUERY, _QUERY = re.compile(r"[?#].*", re.DOTALL), re.compile(r"\?[\w-]+=.*", re.DOTALL)
_URL_IN_TEXT = re.compile(rf"{_START.pattern}[^\s'\"]+", re.IGNORECASE)


class DataError(ToolkitError, AssertionError):
    """Data is not what it was declared to be.

    The message starts with whichever of `dataset`, `file`, `line`, `row`, `tag` and `key` are
    given; they are also attributes. It is raised explicitly, so `python -O` keeps it.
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
        row: int | None = None,
    ) -> None:
        problem = hide_logins(problem)
        super().__init__(problem)
        self.problem = problem
        self.dataset = dataset
        self.file = None if file is None else shown(file)
        self.line = line
        self.row = row
        self.tag = tag
        self.key = key

    def __str__(self) -> str:
        known = {
            "dataset": self.dataset,
            "file": self.file,
            "line": self.line,
            "row": self.row,
            "sequence": self.tag,
            "key": self.key,
        }
        where = ", ".join(f"{word} {value!r}" for word, value in known.items() if value is not None)
        return f"{where[0].upper()}{where[1:]}: {self.problem}" if where else self.problem


class MissingFileError(DataError, FileNotFoundError):
    """A data file that does not exist."""


def note_tag(error: BaseException, tag: str) -> None:
    """Record which sequence was being read. The last caller wins: the loop knows its tags."""
    attributes_of(error)[_TAG_BEING_READ] = tag


def tag_being_read(error: BaseException) -> str | None:
    """Return the tag of the sequence that a dataset was reading when `error` was raised."""
    tag: str | None = attributes_of(error).get(_TAG_BEING_READ)
    return error.tag if tag is None and isinstance(error, DataError) else tag


@contextmanager
def excusing(tags: frozenset[str]) -> Iterator[None]:
    """Inside, a pass over all sequences goes on without those of `tags` that cannot be read."""
    token = _excused.set(tags)
    try:
        yield
    finally:
        _excused.reset(token)


def excused() -> frozenset[str]:
    return _excused.get()


def is_excused(error: BaseException) -> bool:
    return tag_being_read(error) in _excused.get()


def unless_excused(read: Callable[..., Value], *arguments: Any) -> Value | None:
    """Read a sequence; None if it cannot be read and is being skipped anyway."""
    try:
        return read(*arguments)
    except Exception as error:
        if is_excused(error):
            return None
        raise


def blame(error: Exception, **place: Any) -> None:
    """Complete a `DataError` with its dataset, file, line, tag or key. Others get a note."""
    known = {
        name: shown(value) if name == "file" else value
        for name, value in place.items()
        if value is not None
    }
    if not isinstance(error, DataError):
        where = ", ".join(f"{name} {value!r}" for name, value in known.items())
        add_note(error, f"While reading {where}")
        if "tag" in known:
            note_tag(error, known["tag"])
        return
    for name, value in known.items():
        if getattr(error, name) is None:
            setattr(error, name, value)


@contextmanager
def blaming(**place: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        blame(error, **place)
        raise


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def is_web_url(path: object) -> bool:
    """Whether it is http or https, where "?" starts a query and nothing can be listed."""
    return isinstance(path, str) and _WEB_URL.match(path) is not None


def login_of(url: str) -> str:
    """Return what stands before a URL's host, with its "@"."""
    start = _START.match(url)
    login = start and _LOGIN.match(url, start.end())
    return login[0] if login else ""


def shown(path: str | os.PathLike[str]) -> str:
    """Return a path for messages and tags: a URL loses its login and query, which may be secret."""
    name = os.fspath(path)
    if not _START.match(name):
        return name
    query = _WEB_QUERY if name[:4].lower() == "http" else _QUERY
    return query.sub("", name.replace(login_of(name), "", 1))


def hide_logins(text: str) -> str:
    return _URL_IN_TEXT.sub(lambda url: shown(url[0]), text)
