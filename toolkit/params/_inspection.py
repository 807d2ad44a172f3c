"""What `toolkit check` and `toolkit show` find out about a config."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from toolkit.params._check import find_faults, raise_faults
from toolkit.params._literal_writer import brief
from toolkit.params._load import import_config, load
from toolkit.params._origins import unchain
from toolkit.params._override import override
from toolkit.params._settings import Setting, list_settings
from toolkit.params._tree import Params
from toolkit.params._values import UNSET


class Row(NamedTuple):
    key: str
    value: str
    is_default: bool
    origins: list[str]  # Oldest first; all but the last with the value that they set.
    help: str


def check_file(path: str | os.PathLike[str], overrides: Sequence[str]) -> int:
    """Raise one error for all faults of a config and its overrides; else count its settings."""
    tree = load(path)
    faults: list[Exception] = []
    if overrides:
        tree._node.require_thawed(overrides[0].partition("=")[0])
        override(tree._node, overrides, faults=faults)
    found = {str(fault): fault for fault in [*faults, *find_faults(tree)]}
    raise_faults(list(found.values()))
    import_config(path)
    return len(list_settings(tree))


def describe_settings(tree: Params, *, with_help: bool) -> list[Row]:
    return [
        Row(s.key, s.text, s.is_default, _origins(s), _help(s) if with_help else "")
        for s in list_settings(tree)
    ]


def _origins(setting: Setting) -> list[str]:
    *earlier, _ = unchain(setting.node.history[setting.name])
    return [
        *(
            f"{_short(where)} ({brief(value, setting.name, 40)})"
            for value, where, _ in earlier
            if value is not UNSET
        ),
        _short(setting.where),
    ]


def _short(where: str) -> str:
    return where.removeprefix(os.getcwd() + os.sep)


def _help(setting: Setting) -> str:
    node = setting.node
    return node.help.get(setting.name) or (node.schema.help if node.schema else {}).get(
        setting.name, ""
    )
