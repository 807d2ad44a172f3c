"""Where each value was set."""

import bisect
import sys
import warnings
from types import CodeType, FrameType
from typing import Any, NamedTuple

DEFAULT = "default"
COMMAND_LINE = "command line"

# A label, or a file and a line, or code and an instruction. Finding an instruction's line takes
# time in proportion to the length of the function, so it waits until somebody asks.
Place = str | tuple[str | CodeType, int]
# Value, place, whether it is the default, and the assignment before. Copies share these chains.
Assignment = tuple[Any, Place, bool, Any]

_MAX_LINE_TABLES = 256
_line_tables: dict[int, tuple[CodeType, list[int], list[int | None]]] = {}


class Origin(NamedTuple):
    """One assignment: its value, and `file:line`, `command line` or `default`."""

    value: Any
    where: str


def calling_place() -> Place:
    """Return the nearest statement outside this package."""
    frame, _ = _caller()
    return frame.f_code, frame.f_lasti


def warn_caller(message: str) -> None:
    warnings.warn(message, stacklevel=_caller()[1])


def _caller() -> tuple[FrameType, int]:
    frame, level = sys._getframe(1), 1
    while frame.f_back and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def _is_ours(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__package__')}.".startswith("toolkit.params.")


def describe_place(place: Place) -> str:
    if isinstance(place, str):
        return place
    source, position = place
    if isinstance(source, str):
        return f"{source}:{position}"
    return f"{source.co_filename}:{_line_of(source, position)}"


def unchain(latest: Assignment | None) -> list[tuple[Any, str, bool]]:
    """Return each assignment's value, place and whether it is the default, oldest first."""
    assignments = []
    while latest is not None:
        value, place, is_default, latest = latest
        assignments.append((value, describe_place(place), is_default))
    return assignments[::-1]


def chain(assignments: list[tuple[Any, str, bool]], before: Assignment | None = None) -> Any:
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
