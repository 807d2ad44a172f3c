"""Giving a node of Lingvo's kind another class."""

from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.params._settings._binding import warn_dropped
from toolkit.params._settings._editing import Edit, take_over
from toolkit.params._tree._brief import brief
from toolkit.params._tree._compare import is_untouched
from toolkit.params._tree._node import Node, Tree
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._values._origins import LazyOrigin


def swap_class(node: Node, cls: Any, origin: LazyOrigin, edit: Edit) -> None:
    """Give a node of Lingvo's kind another class, with that class's settings."""
    node.require_thawed("cls")
    edit.touch(node)
    names = [name for name in node.values if name != "cls"]
    if (
        not names
        or cls is None
        or node.values["cls"] in (None, cls)
        or isinstance(cls, Placeholder)
    ):
        node.assign("cls", cls, origin)
        return
    fresh = cls.Params() if callable(getattr(cls, "Params", None)) else None
    if not isinstance(fresh, Tree):
        raise ToolkitValueError(
            f"{node.key('cls')}: {brief(cls)} has no Params() to tell its settings, and the old "
            f"class's would stay behind. Replace the node, or assign its cls in code."
        )
    new = fresh._node.copy()._node
    explicit = [name for name in names if _was_changed(node, name)]
    dropped = [f"{n}={brief(node.values[n], n)}" for n in explicit if n not in new.values]
    for name in explicit:
        if name in new.values:
            new.store(name, node.values[name])
            new.history[name] = node.history[name]
    new.history["cls"] = node.history["cls"]
    take_over(node, new)
    node.assign("cls", cls, origin)
    warn_dropped(node, dropped)


def _was_changed(node: Node, name: str) -> bool:
    below = [inner for _, child in node.children(name) for _, inner in child.walk()]
    return not is_untouched(node, name) or any(
        not is_untouched(inner, key) for inner in below for key in inner.values
    )
