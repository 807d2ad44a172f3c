"""Finding the setting that somebody meant, anywhere in a tree."""

import re

from toolkit._suggest import close_names
from toolkit.params._binding import bind_if_possible
from toolkit.params._node import Node, Tree
from toolkit.params._values import child_key
from toolkit.registry._api import refusal_of

_MAX_SUGGESTED = 4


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
    words = [repr(one) if value is None else f"{one}={value}" for one in keys[:_MAX_SUGGESTED]]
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
