"""Hydra's `${a.b}`, `${oc.env:NAME}` and `???`, in the strings of a typed file."""

import os
import re
from collections.abc import Iterator
from typing import Any

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._values._deferred import UNRESOLVED, UNSET
from toolkit.params._values._keys import QUOTED, join_key
from toolkit.params._values._ref import Ref, ref

# The way from the root to a value: each step, and whether it is a node's setting.
Trail = list[tuple[Any, bool]]

_LINK_START = re.compile(r"\\\$\{[^}]*\}|\$\{")
_PER_START = re.compile(r"\$\{\s*(?:now|hydra):")
_VARIABLE = re.compile(r"oc\.env:\s*([^,\s${}]+)\s*(?:,(.*))?", re.DOTALL)


def interpolate(text: str, trail: Trail, where: str) -> Any:
    """Return a reference if `text` is one link, or has links in it; else the text."""
    if text == "???" and trail[-1][1]:
        return UNSET
    parts = [
        _link(part.strip(), trail, where) if is_link else part
        for part, is_link in split_links(text)
        if is_link or part
    ]
    if len(parts) == 1:
        return parts[0]
    if unresolved := [part for part in parts if isinstance(part, Placeholder)]:
        return unresolved[0]
    if any(isinstance(part, Ref) for part in parts):
        return Ref("text", *parts)
    return "".join(map(str, parts))


def is_from_environment(text: str) -> bool:
    return any(is_link and _VARIABLE.match(part.strip()) for part, is_link in split_links(text))


def is_per_start(value: object) -> bool:
    """Tell whether a value has a resolver of Hydra's that gives another answer at each start."""
    return isinstance(value, str) and _PER_START.search(value) is not None


def split_links(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the pieces of `text`, and whether each stood inside `${...}`."""
    position = 0
    while start := _LINK_START.search(text, position):
        is_escaped = start[0].startswith("\\")
        end = start.end() if is_escaped else _end_of_link(text, start.end())
        if end is None:
            break
        yield text[position : start.start()], False
        yield (start[0][1:], False) if is_escaped else (text[start.end() : end - 1], True)
        position = end
    yield text[position:], False


def _end_of_link(text: str, position: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\$\{|\}").finditer(text, position):
        depth += -1 if brace[0] == "}" else 1
        if not depth:
            return brace.end()
    return None


def _link(inside: str, trail: Trail, where: str) -> Any:
    variable = _VARIABLE.fullmatch(inside)
    if variable is None:
        return _reference(inside, trail, where)
    name, default = variable.groups()
    if name in os.environ:
        return os.environ[name]
    if default is None:
        reason = f"the environment variable {name} is not set."
        return Placeholder(UNRESOLVED, f"${{{inside}}}", reason)
    default = default.strip()
    if default.lower() == "null":
        return None
    return interpolate(default[1:-1] if re.fullmatch(QUOTED, default) else default, trail, where)


def _reference(path: str, trail: Trail, where: str) -> Any:
    if re.search(r"[:$]", path):
        raise ToolkitValueError(
            f"{where}: ${{{path}}} is not a key, and resolvers other than oc.env need Hydra. Add "
            "`defaults: [_self_]` to have Hydra read the file; for the text itself write \\${."
        )
    key = path.lstrip(".")
    dots = len(path) - len(key)
    if 0 < dots <= len(trail):
        # Hydra's dots count lists and dicts too, and ours count only nodes.
        start = len(trail) - dots
        node = max(i for i in range(start + 1) if trail[i][1])
        inside = join_key([step for step, _ in trail[node:start]])
        path = "." * sum(is_node for _, is_node in trail[node:]) + f"{inside}.{key}".lstrip(".")
    try:
        return ref(path)
    except ToolkitError as error:
        raise ToolkitValueError(f"{where}: {error}") from None
