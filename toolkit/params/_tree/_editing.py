"""Changing settings by key, all or none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._tree._keys import join_key
from toolkit.params._tree._node import CALLS, Node
from toolkit.params._tree._origins import Place, describe_place
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._tree._reading import (
    indices_in,
    prefixed,
    read,
    require_setting,
    unknown_setting,
)
from toolkit.params._tree._ref import Ref
from toolkit.params._tree._tolerance import is_collected
from toolkit.params._tree._values import UNSET, Tree, items_of, with_items


class Spot(NamedTuple):
    """A setting, or an item inside it."""

    node: Node
    name: str
    indices: tuple[Any, ...] = ()

    @property
    def key(self) -> str:
        return self.node.key(self.name) + "".join(f"[{index!r}]" for index in self.indices)

    @property
    def value(self) -> Any:
        value = self.node.values.get(self.name, UNSET)
        for index in self.indices:
            value = value.get(index, UNSET) if isinstance(value, dict) else value[index]
        return value


def locate(node: Node, steps: Sequence[Any], *, may_add: bool = False) -> Spot:
    """Find where a key is stored. Its last name may be new; with `may_add`, a dict's too."""
    spot = Spot(node, steps[0])
    for position, step in enumerate(steps[1:], 1):
        require_setting(spot.node, spot.name)
        if isinstance(spot.value, Placeholder):
            read(spot.node, spot.name)
        value = spot.value
        if isinstance(value, Tree):
            spot = Spot(value._node, step)
            continue
        if isinstance(value, Ref):
            raise ToolkitValueError(
                f"{join_key(steps)}: {spot.key} is {value!r}, and a reference goes one way. "
                "Use the key of what it refers to."
            )
        try:
            indices = indices_in(value, step, join_key(steps[:position]))
        except ToolkitError:
            if not (may_add and isinstance(value, dict) and position == len(steps) - 1):
                raise
            indices = [step]
        spot = Spot(spot.node, spot.name, (*spot.indices, *indices))
    return spot


def set_setting(node: Node, name: str, value: Any, place: Place) -> None:
    """Set one setting, checking it against the target if the node is a call."""
    node.require_thawed(name)
    if node.kind in CALLS:
        from toolkit.params._calls._binding import set_argument

        set_argument(node, name, value, place)
    elif name in node.values:
        node.assign(name, value, place)
    else:
        error = unknown_setting(node, name)
        if not is_collected(prefixed(error, describe_place(place))):
            raise error


def set_at(spot: Spot, value: Any, place: Place) -> None:
    if spot.indices:
        value = replace_item(spot.node.values[spot.name], spot.indices, value)
    set_setting(spot.node, spot.name, value, place)


class Edit:
    """A context manager whose changes are undone if it ends with an error."""

    def __init__(self) -> None:
        self._before: dict[Node, Node] = {}

    def __enter__(self) -> "Edit":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            for node, before in self._before.items():
                take_over(node, before)

    def touch(self, node: Node) -> None:
        """Call this before changing `node`."""
        if node not in self._before:
            self._before[node] = node.copy(deep=False)._node

    def set(self, spot: Spot, value: Any, place: Place) -> None:
        self.touch(spot.node)
        set_at(spot, value, place)


def take_over(node: Node, source: Node) -> None:
    """Give `node` the settings of `source`, which is not used again."""
    for name in list(node.values):
        node.remove(name)
    node.kind, node.schema = source.kind, source.schema
    node.history, node.help = source.history.copy(), source.help.copy()
    for name, value in list(source.values.items()):
        source.remove(name)
        node.store(name, value)


def replace_item(container: Any, indices: Sequence[Any], value: Any) -> Any:
    """Return a new container, so that the old one stays right in the history."""
    if not indices:
        return value
    index, *rest = indices
    if rest:
        value = replace_item(container[index], rest, value)
    rebuilt = with_items(container, [value if i == index else x for i, x in items_of(container)])
    if isinstance(rebuilt, dict):
        rebuilt[index] = value
    return rebuilt
