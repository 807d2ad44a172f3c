"""The lossless text format: writing. `docs/config-files.md` describes it."""

from typing import Any

from toolkit.params._tree._compare import is_untouched
from toolkit.params._tree._node import CALLS, PLAIN, Node, Tree
from toolkit.params._tree._spelling import Withhold, Writer
from toolkit.params._values._deferred import NAMED, UNSET
from toolkit.params._values._keys import child_key
from toolkit.params._values._limits import MAX_DEPTH, too_deep

FORMAT_VERSION = 1
HEADER = "# toolkit params, format "
DEFAULT_MARK = "# default"


def is_loss(node: Node, name: str) -> bool:
    """A target's own default need not be saved, since the target still has it."""
    return not (node.kind in CALLS and is_untouched(node, name))


class LosslessText:
    """The text of one tree, and by key what it could not hold."""

    def __init__(self, root: Node, withhold: Withhold | None = None) -> None:
        self.unsaved: dict[str, str] = {}
        self._withhold = withhold
        self._lines = [f"{HEADER}{FORMAT_VERSION}"]
        self._add_node(root, "", 1)
        self.text = "\n".join(self._lines) + "\n"

    def _add_node(self, node: Node, key: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise too_deep(f"{key[:60]}...")
        if key and (node.kind == PLAIN or "cls" not in node.values):
            self._lines.append(f"{key} : {PLAIN}()")
        for name, value in node.values.items():
            if isinstance(value, Tree) and name != "cls":
                self._add_node(value._node, child_key(key, name), depth + 1)
                continue
            for at, child in self._add_setting(node, name, child_key(key, name), value):
                self._add_node(child, at, depth + 1)

    def _add_setting(self, node: Node, name: str, key: str, value: Any) -> list[tuple[str, Node]]:
        writer = Writer(self._withhold)
        text = "???" if value is UNSET else writer.spell(value, key, inline=name == "cls")
        if name == "cls" and node.kind != PLAIN:
            is_named = text.startswith(f"{NAMED}(")
            text = node.kind + (text.removeprefix(NAMED) if is_named else f"({text})")
            if isinstance(value, str):  # Quotes alone would be read as the name of a class.
                text = f"{node.kind}({value!r}, None)"
        elif is_untouched(node, name):
            text += f"  {DEFAULT_MARK}"
        self._lines.append(f"{key} : {text}")
        if writer.unsaved and is_loss(node, name):
            self.unsaved |= writer.unsaved
        return writer.nodes
