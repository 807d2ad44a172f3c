"""A tree as a flat list of settings, for showing and comparing. Imports nothing that it names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from toolkit.params._formats._literal._writer import brief
from toolkit.params._tree._compare import is_same
from toolkit.params._tree._keys import child_key
from toolkit.params._tree._node import PARTIAL, PLAIN, Node
from toolkit.params._tree._origins import unchain
from toolkit.params._tree._reading import peek
from toolkit.params._tree._ref import Ref
from toolkit.params._tree._values import Tree, holds, items_of


class Setting(NamedTuple):
    """One value. A list or dict that holds nodes gives one for each of its items."""

    key: str
    text: str  # Short, on one line, with secrets hidden; `1` and `'1'` differ.
    is_default: bool
    where: str  # The latest origin.
    value: Any  # With references followed, and placeholders left as they are.
    node: Node
    name: str


def list_settings(tree: Tree) -> list[Setting]:
    """Return every setting, in the tree's order. A node's target comes first, as `cls`."""
    tree._node.take_in_appended()
    return list(_node_settings(tree._node, ""))


def _node_settings(node: Node, prefix: str) -> Iterator[Setting]:
    for name, raw in node.values.items():
        yield from _settings(node, name, child_key(prefix, name), raw, peek(node, name))


def _settings(node: Node, name: str, key: str, raw: Any, value: Any) -> Iterator[Setting]:
    if isinstance(raw, Tree) and raw._node.values:
        yield from _node_settings(raw._node, key)
    elif holds(raw, Tree) and not isinstance(raw, Tree):
        for step, item in items_of(raw):
            yield from _settings(node, name, f"{key}[{step!r}]", item, value[step])
    else:
        text = brief(raw, name)
        if holds(raw, Ref):
            value = raw if holds(value, Tree) else value
            text = text if value is raw else f"{brief(value, name)} = {text}"
        if name == "cls" and node.kind == PARTIAL:
            text = f"partial({text})"
        yield Setting(key, text, _is_default(node, name), node.where(name), value, node, name)


def _is_default(node: Node, name: str) -> bool:
    if name == "cls" and node.kind != PLAIN:
        return node.was_never_set(name)
    default, _, is_default = unchain(node.history[name])[0]
    if node.schema is not None and name in node.schema.arguments and not node.was_never_set(name):
        default, is_default = node.schema.arguments[name].default, True
    return is_default and is_same(default, node.values[name])
