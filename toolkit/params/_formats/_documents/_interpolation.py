"""Hydra's `${a.b}` and `???`, in the strings of a typed file."""

import re
from typing import Any

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._tree._keys import join_key
from toolkit.params._tree._ref import Ref, ref
from toolkit.params._tree._values import UNSET

# The way from the root to a value: each step, and whether it is a node's setting.
Trail = list[tuple[Any, bool]]

_LINK = re.compile(r"(\\?)\$\{([^}]*)\}")


def interpolate(text: str, trail: Trail, where: str) -> Any:
    """Return a reference if `text` is one link, or has links in it; else the text."""
    if text == "???" and trail[-1][1]:
        return UNSET
    parts: list[Any] = []
    position = 0
    for match in _LINK.finditer(text):
        link = match[0][1:] if match[1] else _reference(match[2].strip(), trail, where)
        parts += [text[position : match.start()], link]
        position = match.end()
    parts = [part for part in [*parts, text[position:]] if isinstance(part, Ref) or part]
    if not any(isinstance(part, Ref) for part in parts):
        return "".join(parts)
    return parts[0] if len(parts) == 1 else Ref("text", *parts)


def _reference(path: str, trail: Trail, where: str) -> Any:
    if re.search(r"[:$]", path):
        raise ToolkitValueError(
            f"{where}: ${{{path}}} is not a key, and resolvers are not supported. Compute the "
            "value in a .py config or pass it as an override; for the text itself write \\${."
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
