"""What Lingvo's text leaves out: empty lists and nodes, and where a list of nodes ends.

A text may also set only a few keys. So a gap tells something only in the text of a whole tree.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from toolkit.params._formats._lingvo._writer import children_with_lines
from toolkit.params._tree._node import Node
from toolkit.params._values._containers import ATOMS
from toolkit.params._values._deferred import UNSET


class Gap(NamedTuple):
    """A list or a node that a text stops short of: it has only the first `length` items."""

    node: Node
    name: str
    length: int


def find_gaps(root: Node, keys: Collection[str]) -> list[Gap]:
    """Return the gaps, if a text of these keys is whole but for them."""
    gaps: list[Gap] = []
    return gaps if _is_whole(root, "", keys, gaps) else []


def _is_whole(node: Node, prefix: str, keys: Collection[str], gaps: list[Gap]) -> bool:
    for name, value in node.values.items():
        key = prefix + name
        if key in keys or value is UNSET:
            continue
        if type(value) in ATOMS:
            return False
        children = children_with_lines(value)
        if children is None:
            if type(value) not in (list, tuple):
                return False
            gaps.append(Gap(node, name, 0))
            continue
        length = len(children)
        while length and not isinstance(value, dict):
            at, last = children[length - 1]
            if not _is_absent(last, key + at, keys):
                break
            length -= 1
        if length < len(children):
            gaps.append(Gap(node, name, length))
        if not all(_is_whole(c._node, f"{key}{at}.", keys, gaps) for at, c in children[:length]):
            return False
    return True


def _is_absent(child: Any, key: str, keys: Collection[str]) -> bool:
    """Tell whether a node would have lines, and the text has none of them."""
    has_lines = False
    for own in _keys_of(child, key):
        if own in keys:
            return False
        has_lines = True
    return has_lines


def _keys_of(value: Any, key: str) -> Iterator[str]:
    if (children := children_with_lines(value)) is None:
        yield from [] if value is UNSET else [key]
    for at, child in children or ():
        for name, item in child._node.values.items():
            yield from _keys_of(item, f"{key}{at}.{name}")
