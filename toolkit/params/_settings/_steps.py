"""One step along a key: into a node, a list or a dict."""

import re
from collections.abc import Sequence
from typing import Any

from toolkit._errors import ToolkitAssertionError, ToolkitAttributeError, ToolkitIndexError
from toolkit._suggest import close_names
from toolkit.params._tree._node import Node, Tree
from toolkit.params._values._containers import CONTAINERS, is_namedtuple
from toolkit.params._values._deferred import Deferred
from toolkit.params._values._keys import join_key

_MAX_KEYS_LISTED = 40


class NotANodeError(ToolkitAssertionError, AttributeError):
    """A key that goes on past a plain value. Lingvo raises an `AssertionError` for it."""


def unknown_setting(node: Node, name: object) -> ToolkitAttributeError:
    key = node.key(str(name))
    if node.schema is not None and not node.schema.accepts(name):
        return ToolkitAttributeError(f"{key}: {node.schema.describe_unknown(str(name))}")
    if name == "Instantiate":
        return ToolkitAttributeError(
            "Instantiate: this node has no target. Make it with params.of(), or give it a `class`."
        )
    # Both messages are worded as Lingvo's.
    if close := close_names(name, node.values):
        return ToolkitAttributeError(f"{key} (did you mean: [{','.join(close)}])")
    return ToolkitAttributeError(f"{key} (keys are {sorted(node.values)[:_MAX_KEYS_LISTED]})")


def step_into(container: Any, steps: Sequence[Any], start: int) -> tuple[list[Any], int]:
    """Return the indices that `steps` lead to from position `start`, and the position after them.

    A dict's key may have dots, and so take several steps. The name of one of Lingvo's
    `(name, Params)` pairs gives two indices: the pair's, and its node's.
    """
    key, step = join_key(steps[:start]), steps[start]
    if not isinstance(container, dict):
        index = _index_in(container, step, key)
        is_by_name = is_named_node(container[index]) and container[index][0] == step
        return [index, 1] if is_by_name else [index], start + 1
    for end in range(start + 1, len(steps) + 1):
        typed = step if end == start + 1 else ".".join(map(str, steps[start:end]))
        for candidate in key_spellings(typed):
            leads_on = isinstance(container.get(candidate), (Tree, Deferred, *CONTAINERS))
            if candidate in container and (end == len(steps) or leads_on):
                return [candidate], end
    if step in container:  # The next step then says that it leads nowhere.
        return [step], start + 1
    typed = ".".join(map(str, steps[start:]))
    close = close_names(typed, map(str, container)) or close_names(step, map(str, container))
    meant = " or ".join(f"{key}[{name!r}]" for name in container if str(name) in close)
    hint = f"Did you mean {meant}?" if close else f"It has {list(container)[:20]}."
    raise ToolkitAttributeError(f"{key} has no key {step!r}. {hint}")


def key_spellings(typed: Any) -> list[Any]:
    """Return the dict keys that a step may mean. A shell takes the quotes out of `weights['1']`."""
    if not isinstance(typed, str):
        return [typed, str(typed)]
    if re.fullmatch(r"-?\d{1,18}", typed):
        return [typed, int(typed)]
    is_float = re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", typed)
    return [typed, float(typed)] if is_float else [typed]


def _index_in(container: Any, step: Any, key: str) -> Any:
    """Return the index that a step of `key` means."""
    if not isinstance(container, CONTAINERS):
        raise NotANodeError(
            f"Cannot introspect {type(container)} for {key}, to find {step!r}: "
            "a key reaches only into nodes, lists, tuples and dicts."
        )
    number = int(step) if isinstance(step, str) and step.removeprefix("-").isdecimal() else step
    if isinstance(number, int):
        if -len(container) <= number < len(container):
            return number % len(container)
        raise ToolkitIndexError(
            f"{key}[{number}] is out of range: {key} has {len(container)} items."
        )
    if is_namedtuple(container) and step in container._fields:  # type: ignore[union-attr]
        return container._fields.index(step)  # type: ignore[union-attr]
    named = [i for i, item in enumerate(container) if is_named_node(item) and item[0] == step]
    if len(named) != 1:
        raise ToolkitAttributeError(f"{key} has {len(named)} items named {step!r}; use an index.")
    return named[0]


def is_named_node(item: Any) -> bool:
    """Tell whether `item` is one of Lingvo's `(name, Params)` pairs."""
    is_pair = isinstance(item, tuple) and len(item) == 2
    return is_pair and isinstance(item[0], str) and isinstance(item[1], Tree)
