"""Saving a tree, and what becomes of values that cannot or must not be saved."""

import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Any, cast

from toolkit._errors import ToolkitFileNotFoundError, ToolkitTypeError, ToolkitValueError, warn
from toolkit._files import write_atomically
from toolkit._secrets import environment_secrets, hide_known, known_secrets, secrets_in, spellings
from toolkit.params._binding import bind_if_possible
from toolkit.params._formats._lossless import LosslessText, is_loss
from toolkit.params._node import CALLS, Node, Tree, is_draft
from toolkit.params._origins import COMMAND_LINE
from toolkit.params._ref import Ref
from toolkit.params._settings import Spot, locate, peek
from toolkit.params._spelling import Withhold, is_same, may_be_secret
from toolkit.params._values import (
    ATOMS,
    CONTAINERS,
    MAX_SAVED_BYTES,
    UNSET,
    child_key,
    fields_of,
    holds,
    is_namedtuple,
    is_unsaved,
    is_withheld,
    item_at,
    items_of,
    leaves,
    replace_item,
    settings_in,
    split_key,
)

FileName = str | os.PathLike[str]


class UnsavableError(ToolkitValueError, TypeError):
    """Values that no file can hold."""


def save_exactly(tree: Tree, path: FileName) -> None:
    content, unsaved = _content(tree, path, None)
    _refuse(unsaved)
    _write(path, content)


def save_what_can_be(tree: Tree, path: FileName) -> list[str]:
    """As `save_exactly`, but leave placeholders for what cannot be saved, and return their keys.

    A credential counts as such a value, in the origins too.
    """
    settled = _settled(tree).tree
    whole, parts = {*secrets_of(settled), *environment_secrets()}, secrets_to_hide(settled)

    def withhold(key: str, value: str | bytes | int) -> bool:
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        return bool(secrets_in(key, value)) or text in whole or any(part in text for part in parts)

    content, unsaved = _content(tree, path, withhold)
    _write(path, content)
    return list(unsaved)


def lossless_text(tree: Tree) -> str:
    written = LosslessText(_settled(tree))
    _refuse(written.unsaved)
    return written.text


def lenient_proto(tree: Tree) -> Any:
    """Lingvo's `ToProto` takes any value, and code relies on that, so this only warns."""
    from toolkit.params._formats._messages import ProtoWriter

    written = ProtoWriter(_settled(tree))
    if written.unsaved:
        warn(_describe(written.unsaved))
    return written.message


def unsaved_keys(tree: Tree) -> list[str]:
    """Return the keys at which a loaded tree has placeholders for values that were not saved."""
    return [
        key
        for prefix, node in tree._node.walk()
        for name, value in node.values.items()
        for key, leaf in leaves(value, child_key(prefix, name))
        if is_unsaved(leaf) and is_loss(node, name)
    ]


def fill_unsaved(saved_tree: Tree, fresh_tree: Tree) -> None:
    """Take from `fresh_tree` exactly the values that could not be saved, where it has them.

    A credential stays missing if the config does not have it, so that `check` asks for it.
    """
    for key in unsaved_keys(saved_tree):
        spot = locate(saved_tree._node, split_key(key))
        try:
            fresh = locate(fresh_tree._node, split_key(key))
        except (AttributeError, LookupError, ValueError):
            continue
        if fresh.value is not UNSET and (not is_withheld(spot.value) or _has_secret(fresh, spot)):
            whole = spot.node.values[spot.name]
            spot.node.store(spot.name, replace_item(whole, spot.indices, fresh.value))


def _has_secret(fresh: Spot, saved: Spot) -> bool:
    """Tell whether a fresh config has the credential, and not just what an override replaced."""
    if isinstance(fresh.value, NoneType | str) and not fresh.value:
        return False
    if saved.node.where(saved.name) != COMMAND_LINE:
        return True
    if not saved.indices:
        return fresh.node.where(fresh.name) == COMMAND_LINE
    # A list or dict has one origin for all its items, so the override may have been another's.
    history = saved.node.assignments(saved.name)
    before = [one.value for one in history if one.where != COMMAND_LINE][-1:]
    return any(is_withheld(item_at(old, saved.indices)) for old in before)


def _settled(tree: Tree) -> Node:
    """Return the root, with the defaults of all targets whose code is at hand."""
    if not isinstance(tree, Tree):
        raise ToolkitTypeError(f"Expected a Params tree, then the path; found {tree!r}.")
    try:
        drafts = [node for _, node in tree._node.walk() if is_draft(node)]
    except RecursionError:
        raise ToolkitValueError("The tree holds itself, or is nested too deeply to save.") from None
    for node in drafts:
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
    return cast(Node, alone)


def _content(tree: Tree, path: FileName, withhold: Withhold | None) -> tuple[bytes, dict[str, str]]:
    root = _settled(tree)
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".txt":
        text = LosslessText(root, withhold)
        return text.text.encode(), text.unsaved
    if suffix == ".pb":
        from toolkit.params._formats._messages import ProtoWriter

        proto = ProtoWriter(root, withhold)
        return proto.message.SerializeToString(deterministic=True), proto.unsaved
    raise ToolkitValueError(
        f"Cannot save to {os.fspath(path)!r}: the lossless formats are .txt and .pb. "
        "For JSON, use ToDict()."
    )


def _write(path: FileName, content: bytes) -> None:
    file = Path(path)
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


# Which values of a tree are credentials, so that no file of a run holds them.


def secrets_of(tree: Tree) -> list[str]:
    """Return the credentials that a tree's settings hold or held, but for a signature's own."""
    found = [
        secret
        for prefix, node in tree._node.walk()
        for name in node.values
        for value in _own_values(node, name)
        for secret in _secrets(value, child_key(prefix, name))
    ]
    return list(dict.fromkeys(found))


def _own_values(node: Node, name: str) -> list[Any]:
    history = node.assignments(name)
    present = peek(node, name)
    values = [present, *(value for value, _, _ in history if value is not present)]
    default, _, is_default = history[0]
    if node.kind in CALLS and is_default:
        return [value for value in values if not is_same(value, default)]
    return values


def _secrets(value: Any, key: str, above: tuple[int, ...] = ()) -> Iterator[str]:
    if id(value) in above:
        return
    # A mapping that is no dict may be a file or a corpus, which must not be read for this.
    if type(value) not in ATOMS and not isinstance(value, Mapping):
        above = (*above, id(value))
        value = fields_of(value) if is_namedtuple(value) else settings_in(value) or value
    if not isinstance(value, CONTAINERS):
        yield from secrets_in(key, value) if may_be_secret(value) else ()
        return
    for before, word in pairwise(value) if type(value) in (list, tuple) else ():
        if type(before) is type(word) is str and before.startswith("--"):  # A command's words.
            yield from secrets_in(before, word) if not word.startswith("--") else ()
    for step, item in items_of(value):
        # A list's items go by the list's name, as in `api_keys: [a, b]`.
        yield from _secrets(item, f"{key}[{step!r}]" if isinstance(step, str) else key, above)


def secrets_to_hide(tree: Tree) -> list[str]:
    """Return the tree's credentials and the process's, as they may stand inside a text."""
    return [*spellings(secrets_of(tree)), *known_secrets()]


def shown(text: str, *trees: Tree) -> str:
    return hide_known(text, [secret for tree in trees for secret in secrets_to_hide(tree)])
