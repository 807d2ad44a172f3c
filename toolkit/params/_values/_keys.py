"""Keys, such as `model.layers[0].dim` and `weights['a b']`."""

import re
from collections.abc import Sequence
from typing import Any

from toolkit._errors import ToolkitAttributeError

QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_STEP = rf"(?:^|(?<=.)\.)([^.\[\]\s]+)|(?<=.)\[\s*({QUOTED}|[^\]]+?)\s*\]"


def split_key(key: str) -> list[Any]:
    """Return the names, indices and dict keys along `key`."""
    if key.isidentifier():
        return [key]
    steps: list[Any] = []
    position = 0
    pattern = re.compile(_STEP)
    while match := pattern.match(key, position):
        steps.append(match[1] or _subscript(match[2]))
        position = match.end()
    if position < len(key) or not steps:
        raise ToolkitAttributeError(
            f"{key!r} is not a key. Keys look like model.dim, layers[0].dim or weights['a']."
        )
    return steps


def child_key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def join_key(steps: Sequence[Any]) -> str:
    named = (f".{s}" if isinstance(s, str) and s.isidentifier() else f"[{s!r}]" for s in steps)
    return "".join(named).removeprefix(".")


def _subscript(text: str) -> Any:
    import ast

    try:
        step = ast.literal_eval(text)
        hash(step)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return step
