"""Lingvo's functions for copying settings from one node to another."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from toolkit.params._tree._node import Tree
from toolkit.params._values._deferred import UNSET

Destination = TypeVar("Destination", bound=Tree)


def CopyFieldsTo(
    from_p: Tree,
    to_p: Destination,
    skip: str | Iterable[str] | None = None,
    ignore_unknown_keys: bool = False,
) -> Destination:
    """Copy all settings but `cls` and `skip`, and return `to_p`."""
    skipped = _names(skip)
    return _copy(
        from_p,
        to_p,
        lambda name: name not in skipped and (name in to_p._node.values or not ignore_unknown_keys),
    )


def CopyFieldsSubsetTo(
    from_p: Tree, to_p: Destination, fields_to_set: str | Iterable[str] | None
) -> Destination:
    """Copy the named settings, and return `to_p`."""
    return _copy(from_p, to_p, _names(fields_to_set).__contains__)


def _names(names: str | Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())


def _copy(from_p: Tree, to_p: Destination, is_wanted: Callable[[str], bool]) -> Destination:
    names = [name for name, value in from_p._node.values.items() if value is not UNSET]
    source: Any = from_p  # Through `Get` and `Set`, which a subclass may replace.
    values = {name: source.Get(name) for name in names if name != "cls" and is_wanted(name)}
    copies = {n: _own(v) for n, v in values.items()}
    destination: Any = to_p
    destination.Set(**copies)
    return to_p


def _own(value: Any) -> Any:
    return value.Copy() if isinstance(value, Tree) else value  # type: ignore[attr-defined]
