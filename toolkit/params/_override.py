"""Applying `key=value` strings."""

import collections.abc as abc
import contextlib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

from toolkit._errors import ToolkitAttributeError, ToolkitError, ToolkitValueError
from toolkit._suggest import close_names, did_you_mean
from toolkit.params._binding import bind_if_possible, conform, new_call, swap_target, warn_dropped
from toolkit.params._calls import refuse_mask
from toolkit.params._names import find
from toolkit.params._node import (
    CALLS,
    INSTANTIABLE,
    OF,
    PARTIAL,
    PLAIN,
    Node,
    Tree,
    is_draft,
    new_node,
    unknown_setting,
)
from toolkit.params._origins import COMMAND_LINE, is_collected, prefixed, raise_faults
from toolkit.params._settings import Reader, Spot, Transaction, locate, peek, set_at, swap_class
from toolkit.params._spelling import brief
from toolkit.params._types import (
    NONE_WORDS,
    class_of,
    describe_type,
    guess,
    options,
    read_value,
    type_of,
    union_of,
)
from toolkit.params._values import (
    CONTAINERS,
    QUOTED,
    SECRET_NUMBER,
    UNSET,
    bool_of,
    child_key,
    holds,
    is_unsaved,
    is_withheld,
    item_at,
    items_of,
    join_key,
    split_key,
    texts_in,
)
from toolkit.registry._api import refusal_of

_MAX_KEYS_SUGGESTED = 4
_POWER_OF_TEN = re.compile(r".*[eE]\+?0*[1-9]\d*")  # As in `steps=1e6`.
# Quotes let a dict's key hold an `=`.
_KEY_WITH_QUOTES = re.compile(rf"(?:\[(?:{QUOTED})\]|[^=])++(?==)")


class UnreadableValueError(ToolkitValueError, TypeError):
    """Text that is no value of the setting's type."""


def override(root: Node, items: Sequence[str]) -> None:
    """Apply all of `items` or none; while faults are being collected, the good ones."""
    found: list[Exception] = []
    dropped: list[tuple[Node, list[str]]] = []
    if not items:
        return
    root.require_thawed(str(items[0]).partition("=")[0])
    with Transaction() as edit:
        root.take_in_appended()
        # Targets first, outermost first: they decide which other keys exist.
        for item in sorted(items, key=_swap_depth):
            try:
                if isinstance(item, str) and item.startswith("~"):
                    _delete(root, item[1:], edit)
                    continue
                key, text = _split(item)
                if may_add := key.startswith("+"):
                    key = _add(root, key, edit)
                spots = _spots(root, key, edit)
                for spot in _meant(spots, key, text) if _is_pattern(key) else spots:
                    if spot.name == "cls" and spot.node.kind in CALLS:
                        spot.node.require_thawed("cls")
                        edit.touch(spot.node)
                        dropped.append((spot.node, swap_target(spot.node, text, COMMAND_LINE)))
                    else:
                        _set(spot, key, text, edit, may_add=may_add)
            except ToolkitError as error:
                hint = isinstance(error, AttributeError) and hint_for_override(root, item)
                found.append(type(error)(hint) if hint else error)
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
        raise ToolkitValueError(f"An override is a string 'key=value'; found {brief(item)}.")
    bracketed = _KEY_WITH_QUOTES.match(item)
    key = bracketed[0] if bracketed else item.partition("=")[0]
    text = item[len(key) + 1 :]
    # `lr = 0.1` means `lr=0.1`; only spaces after a tight `=` belong to a string.
    return key.strip(), text.removeprefix(" ") if key.endswith(" ") else text


def _add(root: Node, key: str, edit: Transaction) -> str:
    """Make room for Hydra's `+key`, which must be new, or `++key`. Return the key itself."""
    bare = key.lstrip("+")
    steps = split_key(bare)
    for end in range(1, len(steps) + 1):
        spot = _spots(root, join_key(steps[:end]), edit)[0]
        if spot.indices:  # A dict needs no room.
            break
        if spot.node.kind in CALLS:
            continue
        if spot.name not in spot.node.values:
            spot.node.require_thawed(spot.name)
            edit.touch(spot.node)
            empty = UNSET if end == len(steps) else new_node(PLAIN).tree
            spot.node.assign(str(spot.name), empty, COMMAND_LINE)
        elif end == len(steps) and not key.startswith("++") and not _is_empty(spot.value):
            raise ToolkitValueError(
                f"{key}: that setting exists. Leave out the +, or write +{key}."
            )
    return bare


def _is_empty(value: Any) -> bool:
    return value is None or value is UNSET or is_unsaved(value)


def _delete(root: Node, key: str, edit: Transaction) -> None:
    if "=" in key:
        raise ToolkitValueError(f"To delete a setting, write ~{key.partition('=')[0]} alone.")
    spot = locate(root, split_key(key))
    if not spot.indices:
        edit.delete(spot)
        return
    holder = spot._replace(indices=spot.indices[:-1])
    kept = {step: item for step, item in items_of(holder.value) if step != spot.indices[-1]}
    is_dict = isinstance(holder.value, dict)
    edit.set(holder, kept if is_dict else type(holder.value)(kept.values()), COMMAND_LINE)


def _check_kept(node: Node) -> None:
    for name, value in list(node.values.items())[1:]:
        if not node.was_never_set(name):
            try:
                node.store(name, conform(node, name, value, node.origin(name)))
            except ToolkitError as error:
                if not is_collected(error):
                    raise


def _is_pattern(key: str) -> bool:
    return any(isinstance(step, str) and "*" in step for step in split_key(key))


def _spots(root: Node, key: str, edit: Transaction) -> list[Spot]:
    steps = split_key(key)
    if not _is_pattern(key):
        if len(steps) > 1 and steps[-1] == "cls":
            holder = locate(root, steps[:-1])
            _prepare(holder.node, edit)
            if holder.name in holder.node.values and _is_empty(holder.value):
                return [holder]
        spot = locate(root, steps, may_add=True)
        if spot.name != "cls":
            _prepare(spot.node, edit, must=spot.name not in spot.node.values)
        # The target's annotation may have changed the type of a dict's keys.
        return [locate(root, steps, may_add=True) if spot.indices else spot]
    for _, node in root.walk():
        _prepare(node, edit, must=True)
    spots = list(dict.fromkeys(_matches(root.tree, None, steps)))
    if not spots:
        names = {name for _, node in root.walk() for name in node.values}
        hint = "" if steps[-1] in names else did_you_mean(steps[-1], names)
        raise ToolkitAttributeError(f"{key} matches no setting.{hint}")
    return spots


def _prepare(node: Node, edit: Transaction, *, must: bool = False) -> None:
    if node.schema is None:
        edit.touch(node)
        bind_if_possible(node, must=must and is_draft(node))


def _matches(value: Any, spot: Spot | None, steps: Sequence[Any]) -> Iterator[Spot]:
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


def _meant(spots: list[Spot], key: str, text: str) -> list[Spot]:
    """Keep a pattern from putting a number or a word in place of a whole part of the config.

    `**.valid=0.1` also matches the loader `valid` around the split whose share it means. Of a part
    with no match inside, such as a layer `dropout`, nobody can tell what should become.
    """
    keys = [spot.key for spot in spots]
    meant, unclear = [], []
    for spot in spots:
        part = _part_at(spot, keys)
        if part is None or _gives_a_part(spot, text):
            meant += [] if _is_room_for_a_part(spot, text) else [spot]
        elif not _has_match_inside(part, keys):
            unclear.append(spot.key)
    if unclear:
        each = " ".join(f"{spot.key}=VALUE" for spot in meant[:_MAX_KEYS_SUGGESTED])
        raise UnreadableValueError(
            f"{key} also matches {', '.join(unclear)}, a whole part of the config, which "
            f"{brief(text, key)} would replace. Narrow the pattern, or name each key"
            + (f", as in {each}." if each else ".")
        )
    return meant or spots


def _has_match_inside(key: str, keys: list[str]) -> bool:
    return any(other.startswith((f"{key}.", f"{key}[")) for other in keys)


def _part_at(spot: Spot, keys: list[str]) -> str | None:
    """Return the key of the part that a setting holds or refers to; None for a plain value."""
    value = item_at(peek(spot.node, spot.name), spot.indices)
    if isinstance(value, Tree):
        return value._node.key()
    is_call = isinstance(value, dict) and not {"class", "_target_"}.isdisjoint(value)
    return spot.key if is_call or holds(value, Tree) or _has_match_inside(spot.key, keys) else None


def _gives_a_part(spot: Spot, text: str) -> bool:
    """None, a class, a list or a reference to a node may well be meant for a part."""
    try:
        value = _read(spot, text)
        value = Reader().evaluate(spot.node, spot.name, value)
    except ToolkitError:
        return False
    return not isinstance(value, str | int | float)


def _is_room_for_a_part(spot: Spot, text: str) -> bool:
    """As `valid: Loader | None = None` is, which no number can be meant for."""
    if not (_is_empty(spot.value) and type(guess(text)) in (int, float)):
        return False
    classes = [class_of(option) for option in options(spot.declared_type)]
    if any(cls is None or cls in (int, float, bool, str, list, tuple) for cls in classes):
        return False
    with contextlib.suppress(ValueError):
        read_value(text, spot.declared_type)
        return False
    return True


def _set(spot: Spot, key: str, text: str, edit: Transaction, *, may_add: bool) -> None:
    node = spot.node
    if spot.name not in node.values and not (node.schema and node.schema.accepts(spot.name)):
        raise unknown_setting(node, spot.name)
    if not may_add:
        _require_present(spot, key)
    try:
        if spot.name == "cls" and node.kind == INSTANTIABLE:
            swap_class(node, find(text), COMMAND_LINE, edit)
            return
        if key.endswith(".cls") and spot.name != "cls" and spot.indices[-1:] != ("cls",):
            # The setting had no node yet.
            is_factory = abc.Callable in map(class_of, options(spot.declared_type))
            call = new_call(PARTIAL if is_factory else OF, text, COMMAND_LINE)
            edit.set(spot, call.tree, COMMAND_LINE)
            return
    except ToolkitError as error:
        raise prefixed(error, key) from None
    edit.set(spot, _read(spot, text), COMMAND_LINE)


def _require_present(spot: Spot, key: str) -> None:
    """A dict, or a target with `**kwargs`, would take a misspelt key as a new one."""
    *above, last = spot.name, *spot.indices
    holder = item_at(spot.node.values, above)
    if isinstance(holder, dict) and last not in holder:
        hint = did_you_mean(str(last), map(str, holder))
        raise ToolkitAttributeError(
            f"{key}: there is no key {last!r} yet.{hint} To add it, write +{key}=VALUE."
        )


def _read(spot: Spot, text: str) -> Any:
    refuse_mask(spot.key, text, COMMAND_LINE)
    annotation = spot.declared_type
    if annotation is Any and is_withheld(spot.value):
        annotation = int if spot.value.args[0] == SECRET_NUMBER else str
    is_none = text.strip() in NONE_WORDS
    has_target = isinstance(spot.value, Tree) and spot.value._node.kind != PLAIN
    if annotation is Any:
        if isinstance(spot.value, Tree) and not is_none and not text.startswith("${"):
            other = f", or its target with {spot.key}.cls={text}" if has_target else ""
            raise UnreadableValueError(
                f"{spot.key} is a node, not a value. Set one of its keys{other}."
            )
        if re.fullmatch(QUOTED, text) and bool_of(text[1:-1]) is not None:
            return text[1:-1]
        annotation = _inferred_type(spot, text)
        if is_none and (annotation is not str or _default(spot) is None):
            return None
    elif is_none and _default(spot) is None:
        return None
    try:
        if str not in options(annotation) and re.search(r"\bref\(['\"]", text):
            from toolkit.params._formats._lossless import read_literal

            return read_literal(text)
        return read_value(text, annotation)
    except ValueError as error:
        advice = f" For another target, write {spot.key}.cls={text}."
        raise UnreadableValueError(
            f"{spot.key} ({COMMAND_LINE}): expected {describe_type(annotation)}; "
            f"found {brief(text, spot.name)}." + (advice if has_target else f" {error}".rstrip())
        ) from None


def _default(spot: Spot) -> Any:
    if spot.indices or spot.name not in spot.node.history:
        return UNSET
    if spot.node.schema is not None and spot.name in spot.node.schema.arguments:
        default = spot.node.schema.arguments[spot.name].default
        if default is not UNSET:
            return default
    value, _, is_default = spot.node.assignments(spot.name)[0]
    return value if is_default else UNSET


def _inferred_type(spot: Spot, text: str) -> Any:
    try:
        present = Reader().at(spot.node, [spot.name, *spot.indices])
    except ToolkitError:
        present = None
    kinds = [type_of(_default(spot)), type_of(present)]
    if kinds == [float, int]:
        return float
    # Without a default, a whole number may as well be a float.
    spelled = type(guess(text))
    if kinds == [Any, int] and spelled is float and not _POWER_OF_TEN.fullmatch(text):
        return float
    if str in kinds and spelled is bool:  # As in `resume=false` over `latest`, which is true.
        return bool
    return union_of(kinds)


# Finding the setting that somebody meant, anywhere in a tree.


def hint_for_override(root: Node, override: str) -> str:
    key = override.partition("=")[0].strip()
    hint = "" if re.search(r"^[+~]|\*", key) else hint_for(root.tree, key)
    return hint and f"{key}: there is no such setting. {hint}"


def hint_for(tree: Tree, key: str, value: str | None = None) -> str:
    """Say what to write in place of `key`, or "" if nothing in another place is like it.

    With a `value`, the suggestions are whole overrides, and may be in the key's own place.
    """
    *above, name = _steps(key.replace("-", "_")) or [""]
    nodes = dict(tree._node.walk())
    for node in nodes.values():
        bind_if_possible(node, importing=False)  # For the defaults of targets that are at hand.
    below = {at: node for at, node in nodes.items() if _leads_through(at, above)}
    here = next((node for at, node in below.items() if _steps(at) == above), None)
    exact = _keys(below, name)
    if not exact and here and here.schema and not here.schema.accepts(name):
        exact = _keys(nodes, name)  # As for `model.lr`, where the optimizer has it.
    if not exact and key == "seed":
        return "For the run's seed, give --seed N."
    for at in () if exact else sorted(below, key=lambda at: -len(_steps(at))):  # Datasets first.
        if reason := refusal_of(below[at].values.get("cls"), name):
            return f"In {at or 'the root'}, {reason}."
    if not exact:
        name = next(iter(close_names(name, {n for one in below.values() for n in one.values})), "")
    if here and name in here.values:
        return "" if value is None else f"Did you mean {here.key(name)}={value}?"
    keys = exact or _keys(below, name)
    if not keys:
        return ""
    words = [repr(one) if value is None else f"{one}={value}" for one in keys[:_MAX_KEYS_SUGGESTED]]
    every = f" To set them all, write '**.{name}=VALUE'." if keys[1:] and not above else ""
    return f"Did you mean {' or '.join(words)}?{every}"


def _keys(nodes: dict[str, Node], name: str) -> list[str]:
    return [child_key(at, name) for at, node in nodes.items() if name in node.values]


def _steps(key: str) -> list[str]:
    return re.findall(r"[^.\[\]'\"]+", key)


def _leads_through(key: str, steps: list[str]) -> bool:
    """Tell whether a key has all these steps in their order, perhaps with others between."""
    remaining = iter(_steps(key))
    return all(step in remaining for step in steps)


# Repeating the overrides of a run that a release recorded, which read some of them otherwise.


def with_pluses(saved: Tree, words: Sequence[str]) -> list[str]:
    """Return the words of a run's command, with `++` before each override that added its key."""
    return [f"++{word}" if _has_added(saved, word) else word for word in words]


def _has_added(saved: Tree, word: str) -> bool:
    key, equals, _ = word.partition("=")
    if not equals or not key[:1].isidentifier():
        return False
    try:
        node, name, indices = locate(saved._node, split_key(key.strip()), may_add=True)
    except ToolkitError:
        return False
    history = node.assignments(name)
    before = [one.value for one in history if one.where != COMMAND_LINE]
    if len(before) == len(history):
        return False
    if not indices:
        return node.kind in CALLS and not before
    holder = item_at(before[-1], indices[:-1]) if before else None
    return not isinstance(holder, CONTAINERS) or indices[-1] not in dict(items_of(holder))


def restore_words(saved: Tree, tree: Tree) -> None:
    """Put back each word such as `no` that the run had as text, where `tree` has it as a bool."""
    for prefix, old in saved._node.walk():
        for name, value in old.values.items():
            with contextlib.suppress(ToolkitError):  # The script has changed, which others tell.
                spot = locate(tree._node, split_key(child_key(prefix, name)))
                for steps, word in texts_in(value):
                    if bool_of(word) is not None and item_at(spot.value, steps) is bool_of(word):
                        set_at(spot._replace(indices=steps), word, old.origin(name))
