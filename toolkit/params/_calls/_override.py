"""Applying `key=value` strings."""

import collections.abc as abc
import fnmatch
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from toolkit._errors import ToolkitAttributeError, ToolkitError, ToolkitValueError
from toolkit._suggest import did_you_mean
from toolkit.params._calls._binding import bind_if_possible, conform, swap_target, warn_dropped
from toolkit.params._calls._calls import of, partial
from toolkit.params._calls._check import raise_faults
from toolkit.params._calls._types import class_of, describe_type, item_type, options, type_of
from toolkit.params._calls._value_text import NONE_WORDS, read_value
from toolkit.params._formats._lingvo._merge import swap_class
from toolkit.params._formats._literal._writer import brief
from toolkit.params._tree._editing import Edit, Spot, locate
from toolkit.params._tree._keys import split_key
from toolkit.params._tree._names import find
from toolkit.params._tree._node import CALLS, INSTANTIABLE, Node
from toolkit.params._tree._origins import COMMAND_LINE, unchain
from toolkit.params._tree._reading import Reader, is_draft, prefixed, unknown_setting
from toolkit.params._tree._tolerance import is_collected
from toolkit.params._tree._values import CONTAINERS, UNSET, Tree, items_of


class UnreadableValueError(ToolkitValueError, TypeError):
    """Text that is no value of the setting's type."""


def override(root: Node, items: Sequence[str]) -> None:
    """Apply all of `items` or none; while faults are being collected, the good ones."""
    found: list[Exception] = []
    dropped: list[tuple[Node, list[str]]] = []
    root.require_thawed(str(items[0]).partition("=")[0])
    with Edit() as edit:
        root.take_in_appended()
        # Targets first, outermost first: they decide which other keys exist.
        for item in sorted(items, key=_swap_depth):
            try:
                key, text = _split(item)
                for spot in _spots(root, key, edit):
                    if spot.name == "cls" and spot.node.kind in CALLS:
                        spot.node.require_thawed("cls")
                        edit.touch(spot.node)
                        dropped.append((spot.node, swap_target(spot.node, text, COMMAND_LINE)))
                    else:
                        _set(spot, key, text, edit)
            except ToolkitError as error:
                found.append(error)
        raise_faults([fault for fault in found if not is_collected(fault)])
        for node, _ in dropped:
            _check_kept(node)
    for node, names in dropped:
        warn_dropped(node, names)


def _swap_depth(item: object) -> float:
    key = str(item).partition("=")[0].strip()
    return key.count(".") if key == "cls" or key.endswith(".cls") else float("inf")


def _split(item: str) -> tuple[str, str]:
    if not isinstance(item, str) or "=" not in item:
        raise ToolkitValueError(f"An override is a string 'key=value'; found {item!r}.")
    key, _, text = item.partition("=")
    # `lr = 0.1` means `lr=0.1`; only spaces after a tight `=` belong to a string.
    return key.strip(), text.removeprefix(" ") if key.endswith(" ") else text


def _check_kept(node: Node) -> None:
    for name, value in list(node.values.items())[1:]:
        if not node.was_never_set(name):
            try:
                node.store(name, conform(node, name, value, node.history[name][1]))
            except ToolkitError as error:
                if not is_collected(error):
                    raise


def _spots(root: Node, key: str, edit: Edit) -> list[Spot]:
    steps = split_key(key)
    if not any(isinstance(step, str) and "*" in step for step in steps):
        if len(steps) > 1 and steps[-1] == "cls":
            holder = locate(root, steps[:-1])
            _prepare(holder.node, edit)
            if holder.name in holder.node.values and (
                holder.value is None or holder.value is UNSET
            ):
                return [holder]
        spot = locate(root, steps, may_add=True)
        if spot.name != "cls":
            _prepare(spot.node, edit, must=spot.name not in spot.node.values)
        return [spot]
    for _, node in root.walk():
        _prepare(node, edit, must=True)
    spots = list(dict.fromkeys(_matches(root.tree, None, steps)))
    if not spots:
        names = {name for _, node in root.walk() for name in node.values}
        hint = "" if steps[-1] in names else did_you_mean(steps[-1], names)
        raise ToolkitAttributeError(f"{key} matches no setting.{hint}")
    return spots


def _prepare(node: Node, edit: Edit, *, must: bool = False) -> None:
    if node.schema is None:
        edit.touch(node)
        bind_if_possible(node, must=must and is_draft(node))


def _matches(value: Any, spot: Spot | None, steps: Sequence[Any]) -> Iterator[Spot]:
    """Yield the spots under `value` that a key with wildcards leads to."""
    if not steps:
        yield from [spot] if spot else []
        return
    if isinstance(value, Tree):
        children = [(n, v, Spot(value._node, n)) for n, v in value._node.values.items()]
    elif isinstance(value, CONTAINERS) and spot is not None:
        children = [(i, v, spot._replace(indices=(*spot.indices, i))) for i, v in items_of(value)]
    else:
        return
    pattern = str(steps[0])
    if pattern == "**" and len(steps) > 1:
        yield from _matches(value, spot, steps[1:])
    for name, child, child_spot in children:
        if pattern == "**" and len(steps) > 1:
            yield from _matches(child, child_spot, steps)
        elif fnmatch.fnmatchcase(str(name), pattern) and (name != "cls" or pattern == "cls"):
            yield from _matches(child, child_spot, steps[1:])


def _set(spot: Spot, key: str, text: str, edit: Edit) -> None:
    node = spot.node
    if spot.name not in node.values and not (node.schema and node.schema.accepts(spot.name)):
        raise unknown_setting(node, spot.name)
    try:
        if spot.name == "cls" and node.kind == INSTANTIABLE:
            swap_class(node, find(text), COMMAND_LINE, edit)
            return
        if key.endswith(".cls") and spot.name != "cls" and spot.indices[-1:] != ("cls",):
            # The setting had no node yet.
            is_factory = abc.Callable in map(class_of, options(_declared_type(spot)))
            edit.set(spot, (partial if is_factory else of)(text), COMMAND_LINE)
            history = spot.value._node.history
            history["cls"] = (history["cls"][0], COMMAND_LINE, False, None)
            return
    except ToolkitError as error:
        raise prefixed(error, key) from None
    edit.set(spot, _read(spot, text), COMMAND_LINE)


def _read(spot: Spot, text: str) -> Any:
    annotation = _declared_type(spot)
    is_none = text.strip() in NONE_WORDS
    if annotation is Any:
        if isinstance(spot.value, Tree) and not is_none and not text.startswith("${"):
            raise UnreadableValueError(
                f"{spot.key} is a node, not a value. Set one of its keys, "
                f"or its target with {spot.key}.cls={text}."
            )
        annotation = _inferred_type(spot)
        if is_none and (annotation is not str or _default(spot) is None):
            return None
    elif is_none and _default(spot) is None:
        return None
    try:
        if str not in options(annotation) and re.search(r"\bref\(['\"]", text):
            from toolkit.params._formats._literal._reader import read_literal

            return read_literal(text)
        return read_value(text, annotation)
    except ValueError as error:
        advice = f" For another target, write {spot.key}.cls={text}."
        raise UnreadableValueError(
            f"{spot.key} ({COMMAND_LINE}): expected {describe_type(annotation)}; "
            f"found {brief(text, spot.name)}."
            + (advice if isinstance(spot.value, Tree) else f" {error}".rstrip())
        ) from None


def _declared_type(spot: Spot) -> Any:
    annotation = spot.node.schema.annotation(spot.name) if spot.node.schema else Any
    for index in spot.indices:
        kinds = [item_type(option, index) for option in options(annotation)]
        annotation = _union([kind for kind in kinds if kind is not Any])
    return annotation


def _default(spot: Spot) -> Any:
    if spot.indices or spot.name not in spot.node.history:
        return UNSET
    if spot.node.schema is not None and spot.name in spot.node.schema.arguments:
        default = spot.node.schema.arguments[spot.name].default
        if default is not UNSET:
            return default
    value, _, is_default = unchain(spot.node.history[spot.name])[0]
    return value if is_default else UNSET


def _inferred_type(spot: Spot) -> Any:
    """Return the type of the default, or else of the present value."""
    try:
        present = Reader().at(spot.node, [spot.name, *spot.indices])
    except ToolkitError:
        present = None
    kinds = [type_of(_default(spot)), type_of(present)]
    if kinds == [float, int]:
        return float
    return _union([kind for kind in kinds if kind is not Any])


def _union(kinds: list[Any]) -> Any:
    return functools.reduce(operator.or_, kinds) if kinds else Any
