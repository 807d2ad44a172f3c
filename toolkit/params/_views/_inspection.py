"""What `toolkit check` and `toolkit show` find out about a config."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from toolkit._errors import ToolkitError
from toolkit.params._calls._check import find_faults
from toolkit.params._calls._override import override
from toolkit.params._files._config_file import ConfigFile
from toolkit.params._files._opening import import_config, read_config
from toolkit.params._files._withholding import secrets_to_hide
from toolkit.params._settings._binding import bind_if_possible
from toolkit.params._tree._brief import brief
from toolkit.params._tree._compare import is_same
from toolkit.params._tree._node import Tree, is_draft
from toolkit.params._values._deferred import UNSET
from toolkit.params._values._faults import (
    as_one_error,
    assignment_of,
    collecting_faults,
    raise_faults,
)
from toolkit.params._values._origins import assignments_in
from toolkit.params._views._listing import Setting, list_settings


class Row(NamedTuple):
    key: str
    value: str
    is_default: bool | None  # None if only the target, which is not imported, can tell.
    origins: list[str]  # Oldest first; all but the last with the value that they set.
    help: str


def check_file(path: str | os.PathLike[str], overrides: Sequence[str]) -> int:
    """Raise one error for all faults of a config and its overrides; else count its settings."""
    tree, rest, tolerated = _load_past_faults(ConfigFile(path), overrides)
    with collecting_faults() as refused:
        override(tree._node, rest)
    faults = find_faults(tree)
    # What is still in the finished tree has been found again, with its whole key.
    again = {assignment_of(fault) for fault in faults} - {None}
    raise_faults([old for old in tolerated + refused if assignment_of(old) not in again] + faults)
    import_config(path)
    return len(list_settings(tree))


def _load_past_faults(
    source: ConfigFile, overrides: Sequence[str]
) -> tuple[Tree, list[str], list[Exception]]:
    """Load as usual first, since a config may catch such errors itself."""
    try:
        return *read_config(source, overrides), []
    except ToolkitError:
        if source.suffix != ".py":
            raise
    with collecting_faults() as faults:
        try:
            return *read_config(source, overrides), faults
        except ToolkitError as error:
            faults.append(error)
        except Exception:  # The config's own code, on a value that should have been refused.
            if not faults:
                raise
    raise as_one_error(faults)


def describe_settings(tree: Tree, *, with_help: bool, importing: bool) -> list[Row]:
    for _, node in tree._node.walk() if importing else ():
        bind_if_possible(node, must=True)
    settings = list_settings(tree)
    known = secrets_to_hide(tree)
    has_defaults = any(s.is_default or s.node.schema for s in settings)
    return [
        Row(
            s.key,
            s.text,
            _is_default(s, has_defaults),
            _origins(s, known),
            _help(s) if with_help else "",
        )
        for s in settings
    ]


def _is_default(setting: Setting, tree_has_defaults: bool) -> bool | None:
    node, name = setting.node, setting.name
    if setting.is_default or (tree_has_defaults and not is_draft(node)):
        return setting.is_default
    # What a file inherits, or what an override replaces, is the nearest thing to a default.
    (first, _, _), *later = assignments_in(node.history[name])
    return False if later and not is_same(first, later[-1].value) else None


def _origins(setting: Setting, known: list[str]) -> list[str]:
    *earlier, _ = assignments_in(setting.node.history[setting.name])
    return [
        *(
            f"{_short(where)} ({brief(value, setting.key, 40, known=known)})"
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
