"""Comparing a config file with the run of a program that was given Hydra's version of it."""

from collections.abc import Iterator, Sequence

from toolkit.params._formats._documents._table import PARTIAL_KEY, TARGET_KEY
from toolkit.params._formats._objects import tree_of
from toolkit.params._tree._node import PARTIAL, PLAIN
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._views._listing import Setting, list_settings

_NOT_IN_FILES = ("_convert_", "_recursive_")  # A loaded file does not keep these.


def has_plain_targets(settings: Sequence[Setting]) -> bool:
    return any(one.name == TARGET_KEY and one.node.kind == PLAIN for one in settings)


def as_a_program_has_them(settings: Sequence[Setting]) -> Iterator[Setting]:
    """Spell targets as `_target_`, and list a dict's items one by one."""
    for one in settings:
        if one.name == "cls" and isinstance(one.value, Placeholder):
            target: dict[str, object] = {TARGET_KEY: str(one.value)}
            target |= {PARTIAL_KEY: True} if one.node.kind == PARTIAL else {}
            yield from _below(one.key.removesuffix("cls").removesuffix("."), target)
        elif isinstance(one.value, dict) and one.value and all(map(_is_name, one.value)):
            yield from _below(one.key, one.value)
        elif one.name not in _NOT_IN_FILES:
            yield one


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def _below(prefix: str, values: dict[str, object]) -> Iterator[Setting]:
    for one in list_settings(tree_of(values)):
        yield one._replace(key=f"{prefix}.{one.key}" if prefix else one.key)
