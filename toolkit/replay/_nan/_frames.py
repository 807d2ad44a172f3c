"""The user's own part of the call stack, and the arrays that its variables hold."""

import itertools
import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from toolkit._libraries import library_of
from toolkit.datasets._api import outer_frames
from toolkit.diagnostics._api import instance_dict

_MOST_ITEMS = 500
_MOST_OBJECTS = 20_000
_NO_MODELS = {"", "toolkit", "torch", "jax", "jaxlib", "numpy", *sys.stdlib_module_names}


def is_users(file: str) -> bool:
    """Generated code, such as a dataclass's `__init__`, has a name in angle brackets."""
    return not (library_of(file) or (file.startswith("<") and file != "<string>"))


def users_frames() -> list[FrameType]:
    """Innermost first."""
    return [frame for frame in outer_frames() if is_users(frame.f_code.co_filename)]


class Line(NamedTuple):
    """The innermost line of the user's on a stack. Without one, `file` is empty."""

    file: str = ""
    number: int = 0
    inside: str = ""  # If it called a package of models, such as transformers: the line there.

    def remarks(self) -> list[str]:
        return [f"The operation itself is at {self.inside}."] if self.inside else []


def users_line(stack: Iterable[tuple[str, int]]) -> Line:
    """Search a stack's files and line numbers, which are given innermost first."""
    inside = ""
    for file, number in stack:
        if is_users(file):
            return Line(file, number, inside)
        if not inside and library_of(file) not in _NO_MODELS:
            inside = f"{file}:{number}"
    return Line(inside=inside)


def current_line() -> Line:
    return users_line((frame.f_code.co_filename, frame.f_lineno) for frame in outer_frames())


def users_variables(kinds: tuple[type, ...]) -> dict[str, Any]:
    """Return the values of these types that the user's frames on this stack can reach."""
    frames = users_frames()
    variables = {name: value for frame in frames[::-1] for name, value in frame.f_locals.items()}
    return values_inside(variables, kinds, depth=6)


def values_inside(
    variables: dict[str, object], kinds: tuple[type, ...], *, depth: int
) -> dict[str, Any]:
    """Find the values of these types, by the shortest spelling, such as `params['w']`."""
    found, seen = {}, set[int]()
    pending = [(name, value, depth) for name, value in variables.items()]
    for name, value, levels in pending:
        if id(value) not in seen and len(seen) < _MOST_OBJECTS:
            seen.add(id(value))
            if issubclass(type(value), kinds):
                found[name] = value
            elif levels:
                parts = itertools.islice(_parts(value), _MOST_ITEMS)
                pending += [(name + suffix, part, levels - 1) for suffix, part in parts]
    return found


def _parts(value: Any) -> Iterable[tuple[str, object]]:
    """Look into an object without running its code."""
    kind = type(value)
    if issubclass(kind, dict):
        items = dict.items(value)
        return ((f"[{key!r}]", part) for key, part in items if type(key) in (str, int))
    for base in (list, tuple):
        if issubclass(kind, base):
            return ((f"[{i}]", part) for i, part in enumerate(base.__iter__(value)))
    if issubclass(kind, type | ModuleType) or not kind.__dictoffset__:
        return ()
    return ((f".{key}", part) for key, part in instance_dict(value).items())
