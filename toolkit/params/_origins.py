"""Where each value was set, and the faults that are traced to it."""

import bisect
import contextvars
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from toolkit._errors import contextmanager

DEFAULT = "default"
COMMAND_LINE = "command line"

# A label, or a file and a line, or code and an instruction. Finding an instruction's line takes
# time in proportion to the length of the function, so it waits until somebody asks.
LazyOrigin = str | tuple[str | CodeType, int]
# The latest value, its origin, whether it is the default, and the history before it, which copies
# share. A plain tuple, because every assignment makes one.
History = tuple[Any, LazyOrigin, bool, Any]

_MAX_LINE_TABLES = 256
_line_tables: dict[int, tuple[CodeType, list[int], list[int | None]]] = {}
Error = TypeVar("Error", bound=Exception)
_faults: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("faults")


class Origin(NamedTuple):
    """One assignment: its value, and `file:line`, `command line` or `default`."""

    value: Any
    where: str


class Assignment(NamedTuple):
    value: Any
    where: str
    is_default: bool


def calling_origin() -> LazyOrigin:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("toolkit.params."):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def describe_origin(origin: LazyOrigin) -> str:
    if isinstance(origin, str):
        return origin
    source, position = origin
    if isinstance(source, str):
        return f"{source}:{position}"
    return f"{source.co_filename}:{_line_of(source, position)}"


def assignments_in(latest: History | None) -> list[Assignment]:
    assignments = []
    while latest is not None:
        value, origin, is_default, latest = latest
        assignments.append(Assignment(value, describe_origin(origin), is_default))
    return assignments[::-1]


def as_history(assignments: Iterable[tuple[Any, str, bool]], before: History | None = None) -> Any:
    for value, where, is_default in assignments:
        before = (value, where, is_default, before)
    return before


def _line_of(code: CodeType, instruction: int) -> int:
    # By id, because hashing code reads all of it. The table keeps the code, and so its id, alive.
    table = _line_tables.get(id(code))
    if table is None:
        if len(_line_tables) >= _MAX_LINE_TABLES:
            _line_tables.clear()
        spans = list(code.co_lines())
        table = _line_tables[id(code)] = (code, [s[0] for s in spans], [s[2] for s in spans])
    _, starts, lines = table
    return lines[bisect.bisect_right(starts, instruction) - 1] or code.co_firstlineno


# A config's faults: saying whose they are, and collecting them to list them all at once.


@contextmanager
def collecting_faults() -> Iterator[list[Exception]]:
    """Let a config run on past its faults, for `toolkit check`."""
    faults: list[Exception] = []
    token = _faults.set(faults)
    try:
        yield faults
    finally:
        _faults.reset(token)


def is_collected(fault: Exception) -> bool:
    """Note `fault`, if faults are being collected. If not, the caller has to raise it."""
    faults = _faults.get(None)
    if faults is not None:
        faults.append(fault)
    return faults is not None


def raise_faults(faults: list[Exception]) -> None:
    if faults:
        raise one_error(faults)


def one_error(faults: list[Exception]) -> Exception:
    """Return an error that lists the faults, of the built-in kind of the first."""
    if len(messages := dict.fromkeys(map(str, faults))) == 1:
        return faults[0]
    listed = "".join(f"\n  - {message}" for message in messages)
    return type(faults[0])(f"The config has {len(messages)} faults:{listed}")


def assignment_of(error: Exception) -> tuple[str, str] | None:
    return getattr(error, "config_assignment", None)


def prefixed(error: Exception, prefix: str) -> Exception:
    longer = type(error)(f"{prefix}: {error}")
    vars(longer).update(vars(error))
    return longer


def with_cause(error: Error, cause: Hashable) -> Error:
    """Mark an error that several settings run into, such as a missing module, to list it once."""
    vars(error)["config_cause"] = cause
    return error


def cause_of(error: Exception) -> Hashable:
    return getattr(error, "config_cause", None) or str(error)


def about(error: Error, name: str, origin: LazyOrigin) -> Error:
    """Mark an error with the assignment that it refuses, to know it when it is found again."""
    vars(error)["config_assignment"] = (name, describe_origin(origin))
    return error


class Unreadable(ValueError):
    """Text that is no value of the type asked for. Its message, if any, is advice for the user."""
