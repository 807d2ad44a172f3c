"""Saving a tree, and what becomes of values that cannot be saved."""

import os
from collections.abc import Iterator
from typing import Any

from toolkit._errors import ToolkitFileNotFoundError, ToolkitTypeError, ToolkitValueError
from toolkit.params._files._withholding import Withholder
from toolkit.params._formats._literal._writer import Withhold
from toolkit.params._formats._lossless._writer import LosslessText, is_loss
from toolkit.params._tree._compare import is_same
from toolkit.params._tree._editing import locate, replace_item
from toolkit.params._tree._keys import child_key, split_key
from toolkit.params._tree._limits import MAX_SAVED_BYTES
from toolkit.params._tree._node import Node
from toolkit.params._tree._origins import warn_caller
from toolkit.params._tree._placeholder import is_unsaved
from toolkit.params._tree._reading import is_draft, peek
from toolkit.params._tree._ref import Ref
from toolkit.params._tree._values import UNSET, Tree, holds, leaves

Path = str | os.PathLike[str]


class UnsavableError(ToolkitValueError, TypeError):
    """Values that no file can hold."""


def save(tree: Tree, path: Path) -> None:
    """Write every setting, exactly: to a `.txt`, or to a `.pb`, which also holds the origins.

    If a value cannot be saved, such as a lambda, the error names its key and nothing is written.
    """
    content, unsaved = _content(tree, path, None)
    _refuse(unsaved)
    _write(path, content)


def save_what_can_be(tree: Tree, path: Path, *, withhold: object = None) -> list[str]:
    """As `save`, but leave placeholders for what cannot be saved, and return their keys.

    A credential counts as such a value, in the origins too.
    """
    content, unsaved = _content(tree, path, Withholder(_settled(tree).tree))
    _write(path, content)
    return list(unsaved)


def lossless_text(tree: Tree) -> str:
    written = LosslessText(_settled(tree))
    _refuse(written.unsaved)
    return written.text


def lenient_proto(tree: Tree) -> Any:
    """Lingvo's `ToProto` takes any value, and code relies on that, so this only warns."""
    from toolkit.params._formats._proto._writer import ProtoWriter

    written = ProtoWriter(_settled(tree))
    if written.unsaved:
        warn_caller(_describe(written.unsaved))
    return written.message


def unsaved_keys(tree: Tree) -> list[str]:
    """Return the keys at which a loaded tree has placeholders for values that were not saved."""
    return list(_unsaved_keys(tree))


def fill_unsaved(saved_tree: Tree, fresh_tree: Tree) -> None:
    """Take from `fresh_tree` exactly the values that could not be saved, where it has them."""
    for key in unsaved_keys(saved_tree):
        spot = locate(saved_tree._node, split_key(key))
        value = _value_at(fresh_tree, key)
        if value is not UNSET:
            whole = spot.node.values[spot.name]
            spot.node.store(spot.name, replace_item(whole, spot.indices, value))


def _unsaved_keys(tree: Tree) -> Iterator[str]:
    for prefix, node in tree._node.walk():
        for name, value in node.values.items():
            for key, leaf in leaves(value, child_key(prefix, name)):
                if is_unsaved(leaf) and is_loss(node, name):
                    yield key


def _value_at(tree: Tree, key: str) -> Any:
    try:
        return locate(tree._node, split_key(key)).value
    except (AttributeError, LookupError, ValueError):
        return UNSET


def _settled(tree: Tree) -> Node:
    """Return the root, with the defaults of all targets whose code is at hand."""
    if not isinstance(tree, Tree):
        raise ToolkitTypeError(f"Expected a Params tree, then the path; found {tree!r}.")
    try:
        drafts = [node for _, node in tree._node.walk() if is_draft(node)]
    except RecursionError:
        raise ToolkitValueError("The tree holds itself, or is nested too deeply to save.") from None
    for node in drafts:
        from toolkit.params._calls._binding import bind_if_possible

        bind_if_possible(node, importing=False)
    return tree._node if tree._node.parent is None else _standing_alone(tree._node)


def _standing_alone(part: Node) -> Node:
    """Return a copy of a part of a tree, with values for the references that need the rest."""
    attached, alone = part.copy()._node, part.copy()._node
    alone.parent = None
    for (_, before), (_, after) in zip(attached.walk(), alone.walk(), strict=False):
        for name in [name for name, value in before.values.items() if holds(value, Ref)]:
            value = peek(before, name)
            if not holds(value, Tree) and not is_same(value, peek(after, name)):
                after.store(name, value)
    root: Node = alone
    return root


def _content(tree: Tree, path: Path, withhold: Withhold | None) -> tuple[bytes, dict[str, str]]:
    root = _settled(tree)
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".txt":
        text = LosslessText(root, withhold)
        return text.text.encode(), text.unsaved
    if suffix == ".pb":
        from toolkit.params._formats._proto._writer import ProtoWriter

        proto = ProtoWriter(root, withhold)
        return proto.message.SerializeToString(deterministic=True), proto.unsaved
    raise ToolkitValueError(
        f"Cannot save to {os.fspath(path)!r}: the lossless formats are .txt and .pb. "
        "For JSON, use ToDict()."
    )


def _write(path: Path, content: bytes) -> None:
    import pathlib

    from toolkit._files import write_atomically

    file = pathlib.Path(path)
    if len(content) > MAX_SAVED_BYTES:
        raise ToolkitValueError(f"{file} would pass the limit of {MAX_SAVED_BYTES >> 20} MiB.")
    if not file.parent.is_dir():
        raise ToolkitFileNotFoundError(f"Cannot save {file}: there is no folder {file.parent}.")
    write_atomically(file, content)


def _describe(unsaved: dict[str, str]) -> str:
    listed = ", ".join(f"{key} ({what})" for key, what in unsaved.items())
    return (
        f"Cannot save {listed}. Define classes and functions at the top level of a module, "
        "and describe other objects with params.of()."
    )


def _refuse(unsaved: dict[str, str]) -> None:
    if unsaved:
        raise UnsavableError(_describe(unsaved))
