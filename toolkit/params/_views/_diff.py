"""Comparing two configs by key and typed value."""

import os
from typing import Any, NamedTuple

from toolkit.params._calls._types import TRUTH
from toolkit.params._files._modules import isolated
from toolkit.params._files._sources import Source
from toolkit.params._formats._literal._reader import read_literal
from toolkit.params._formats._literal._writer import brief, literal
from toolkit.params._tree._compare import is_equal, is_same
from toolkit.params._tree._node import CALLS
from toolkit.params._tree._placeholder import NAMES, Placeholder
from toolkit.params._tree._reading import is_draft
from toolkit.params._tree._ref import Ref
from toolkit.params._tree._values import UNSET, items_of, map_leaves
from toolkit.params._views._settings import Setting, list_settings

_CONTEXT = 30


class Difference(NamedTuple):
    """A key, and its value on each side; None where a side does not have it."""

    key: str
    a: str | None
    b: str | None


class _Side:
    """One config, reduced to data: a `.py` file's classes are gone once it is unloaded."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        source = Source(path)
        with isolated():
            module = source.import_code() if source.suffix == ".py" else None
            settings = list_settings(source.read())
            self.values = {s.key: read_literal(literal(s.value)) for s in settings}
        self.module = module.__name__ if module else None
        self.settings = {setting.key: setting for setting in settings}

    def has_only_what_was_typed(self, key: str) -> bool:
        """Tell whether the node that would hold `key` is a typed one, without its defaults."""
        target = self.settings.get(key.rpartition(".")[0] + ".cls" if "." in key else "cls")
        return target is not None and is_draft(target.node)


def diff(path_a: str | os.PathLike[str], path_b: str | os.PathLike[str]) -> list[Difference]:
    """Return the settings that differ between two config files or runs."""
    a, b = _Side(path_a), _Side(path_b)
    differences = []
    for key in {**a.settings, **b.settings}:
        if key in a.settings and key in b.settings:
            if not _agree(a, b, key):
                differences.append(Difference(key, *_texts(a.settings[key], b.settings[key])))
            continue
        has, lacks = (a, b) if key in a.settings else (b, a)
        setting = has.settings[key]
        if setting.value is UNSET or (setting.is_default and lacks.has_only_what_was_typed(key)):
            continue
        differences.append(Difference(key, *(setting.text if s is has else None for s in (a, b))))
    return differences


def _is_unfollowed(setting: Setting) -> bool:
    """A reference to a default has no value in a typed file, which knows no defaults."""
    return isinstance(setting.value, Ref)


def _agree(a: _Side, b: _Side, key: str) -> bool:
    nodes = a.settings[key].node, b.settings[key].node
    are_calls = all(node.kind in CALLS for node in nodes)
    if a.settings[key].name == "cls" and are_calls and nodes[0].kind != nodes[1].kind:
        return False
    first, second = a.values[key], b.values[key]
    if _is_unfollowed(a.settings[key]) or _is_unfollowed(b.settings[key]):
        return is_same(*(node.values[a.settings[key].name] for node in nodes))
    if is_same(first, second) or is_same(_moved(first, a.module, b.module), second):
        return True
    # A typed file's values get their types from the target, which is not imported.
    if is_draft(nodes[0]) != is_draft(nodes[1]):
        return _is_written_as(*((first, second) if is_draft(nodes[0]) else (second, first)))
    return False


def _moved(value: Any, old: str | None, new: str | None) -> Any:
    """Rename what one config file defines itself, since a copy of it has another module name."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Placeholder):
            return leaf
        first, *rest = _moved(leaf.args, old, new)
        if isinstance(first, str) and first.startswith(f"{old}:"):
            first = f"{new}:{first.partition(':')[2]}"
        return Placeholder(leaf.kind, first, *rest)

    return map_leaves(value, move)


def _is_written_as(typed: Any, value: Any) -> bool:
    if isinstance(typed, list | dict) and isinstance(value, list | tuple | dict):
        ours, theirs = dict(items_of(typed)), dict(items_of(value))
        return ours.keys() == theirs.keys() and all(
            _is_written_as(ours[k], theirs[k]) for k in ours
        )
    if isinstance(typed, str) and not isinstance(value, str):
        if isinstance(value, Placeholder) and value.kind in NAMES:
            return value == Placeholder(value.kind, typed)
        if isinstance(value, Placeholder) and value.kind == "enum":
            return typed.rpartition(".")[2].lower() == str(value.args[1]).lower()
        if isinstance(value, bool):
            return TRUTH.get(typed.lower()) is value
        return isinstance(value, os.PathLike) and os.path.normpath(typed) == os.fspath(value)
    return isinstance(typed, bool) == isinstance(value, bool) and is_equal(typed, value)


def _texts(a: Setting, b: Setting) -> tuple[str, str]:
    """Return both values; where they are long and start alike, from where they part."""
    if a.text != b.text:
        return a.text, b.text
    first, second = brief(a.value, a.name, None), brief(b.value, b.name, None)
    pairs = enumerate(zip(first, second, strict=False))
    shared = next((i for i, (x, y) in pairs if x != y), min(len(first), len(second)))
    start = max(0, shared - _CONTEXT)
    if first == second or not start:
        return a.text, b.text
    end = start + 3 * _CONTEXT
    return f"...{first[start:end]}...", f"...{second[start:end]}..."
