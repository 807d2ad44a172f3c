"""What `toolkit check` and `toolkit show` find out about a config."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from toolkit._errors import ToolkitError
from toolkit.params._calls._binding import bind_if_possible
from toolkit.params._calls._check import as_one_error, find_faults, raise_faults
from toolkit.params._files._load import import_config, load
from toolkit.params._files._sources import Source
from toolkit.params._formats._literal._writer import brief
from toolkit.params._params import Params
from toolkit.params._tree._compare import is_same
from toolkit.params._tree._origins import unchain
from toolkit.params._tree._reading import is_draft
from toolkit.params._tree._tolerance import collecting_faults
from toolkit.params._tree._values import UNSET
from toolkit.params._views._settings import Setting, list_settings


class Row(NamedTuple):
    key: str
    value: str
    is_default: bool | None  # None if only the target, which is not imported, can tell.
    origins: list[str]  # Oldest first; all but the last with the value that they set.
    help: str


def check_file(path: str | os.PathLike[str], overrides: Sequence[str]) -> int:
    """Raise one error for all faults of a config and its overrides; else count its settings."""
    tree, tolerated = _load_past_faults(path)
    with collecting_faults() as refused:
        tree.Override(*overrides)
    faults = find_faults(tree)
    # What is still in the finished tree has been found again, with its whole key.
    gone = [
        old for old in tolerated + refused if not any(str(f).endswith(str(old)) for f in faults)
    ]
    raise_faults(gone + faults)
    import_config(path)
    return len(list_settings(tree))


def _load_past_faults(path: str | os.PathLike[str]) -> tuple[Params, list[Exception]]:
    """Load as usual first, since a config may catch such errors itself."""
    try:
        return load(path), []
    except ToolkitError:
        if Source(path).suffix != ".py":
            raise
    with collecting_faults() as faults:
        try:
            return load(path), faults
        except ToolkitError as error:
            faults.append(error)
        except Exception:  # The config's own code, on a value that should have been refused.
            if not faults:
                raise
    raise as_one_error(faults)


def describe_settings(tree: Params, *, with_help: bool, importing: bool) -> list[Row]:
    for _, node in tree._node.walk() if importing else ():
        bind_if_possible(node, must=True)
    settings = list_settings(tree)
    has_defaults = any(s.is_default or s.node.schema for s in settings)
    return [
        Row(s.key, s.text, _is_default(s, has_defaults), _origins(s), _help(s) if with_help else "")
        for s in settings
    ]


def _is_default(setting: Setting, tree_has_defaults: bool) -> bool | None:
    node, name = setting.node, setting.name
    if setting.is_default or (tree_has_defaults and not is_draft(node)):
        return setting.is_default
    # What a file inherits, or what an override replaces, is the nearest thing to a default.
    (first, _, _), *later = unchain(node.history[name])
    return False if later and not is_same(first, later[-1][0]) else None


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
