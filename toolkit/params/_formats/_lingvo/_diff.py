"""Lingvo's `TextDiff`."""

from collections.abc import Iterator
from typing import Any

from toolkit.params._settings._reading import entries
from toolkit.params._tree._compare import is_same
from toolkit.params._tree._node import CALLS, Tree
from toolkit.params._tree._spelling import literal
from toolkit.params._values._containers import in_order


def text_diff(a: Tree, b: Tree) -> str:
    return "".join(f"{line}\n" for line in _diff_items(entries(a), entries(b), " "))


def _diff_items(a: dict[Any, Any], b: dict[Any, Any], indent: str, key: str = "") -> Iterator[str]:
    for name in in_order(a.keys() | b.keys()):
        label = f"{key}[{name}]" if key else str(name)
        if name not in b:
            yield f">{indent}{label}: {a[name]!s}"
        elif name not in a:
            yield f"<{indent}{label}: {b[name]!s}"
        else:
            yield from _diff_values(a[name], b[name], indent, label)


def _diff_values(a: Any, b: Any, indent: str, key: str) -> list[str]:
    if isinstance(a, Tree | dict) and isinstance(b, Tree | dict):
        if lines := list(_diff_items(entries(a), entries(b), indent + "  ")):
            return [f"?{indent}{key}:", *lines]
        if isinstance(a, Tree) and isinstance(b, Tree):
            kinds = a._node.kind, b._node.kind
            differ = kinds[0] != kinds[1] and any(kind in CALLS for kind in kinds)
            return [f">{indent}{key}: {a!r}", f"<{indent}{key}: {b!r}"] if differ else []
    elif isinstance(a, list | tuple | range) and isinstance(b, list | tuple | range):
        lines = list(_diff_items(dict(enumerate(a)), dict(enumerate(b)), indent, key))
        if lines or type(a) is type(b):
            return lines
    if is_same(a, b):
        return []
    # Values that print alike, such as 1 and '1', are spelled with their types.
    spell = literal if str(a) == str(b) else str
    return [f">{indent}{key}: {spell(a)}", f"<{indent}{key}: {spell(b)}"]
