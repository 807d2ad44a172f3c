"""Reading a config, whatever kind of file it is in."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit.params._files._code import Code
from toolkit.params._files._config_file import TYPED_SUFFIXES, YAML_SUFFIXES, ConfigFile
from toolkit.params._files._python import read_python
from toolkit.params._files._saved import read_saved
from toolkit.params._targets._modules import import_file
from toolkit.params._tree._node import Tree
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._values._containers import leaves


def read_config(source: ConfigFile, overrides: Sequence[str] = ()) -> tuple[Any, list[str]]:
    """Return the tree, and the overrides that are still to be applied: Hydra takes some itself."""
    if source.suffix == ".py":
        return read_python(source), list(overrides)
    if source.suffix in TYPED_SUFFIXES:
        return _read_typed(source, overrides)
    tree = read_saved(source)
    code = Code(source.runs)
    for _, node in tree._node.walk() if source.runs else ():
        for _, leaf in leaves(node.values):
            if isinstance(leaf, Placeholder):
                leaf.code = code
    return tree, list(overrides)


def _read_typed(source: ConfigFile, overrides: Sequence[str]) -> tuple[Tree, list[str]]:
    from toolkit.params._files._composed import compose
    from toolkit.params._files._typed import TypedConfig
    from toolkit.params._formats._documents._assembly import assemble

    typed = TypedConfig(source, overrides)
    table, rest = compose(source, overrides) if typed.is_hydras else (typed.table, list(overrides))
    return assemble(table, typed.imports, Code(typed.runs, typed.folders)), rest


def output_overrides(
    path: str | os.PathLike[str], overrides: Sequence[str], folder: Path
) -> list[str]:
    """Return the overrides that make `folder` Hydra's output folder; none for other configs.

    Hydra names that folder by the second, so the jobs of a sweep would share one.
    """
    source = ConfigFile(path)
    if source.suffix not in YAML_SUFFIXES or any("hydra.run.dir=" in item for item in overrides):
        return []
    from toolkit.params._files._typed import TypedConfig

    return [f"hydra.run.dir={str(folder)!r}"] if TypedConfig(source, overrides).is_hydras else []


def import_config(path: str | os.PathLike[str]) -> ModuleType | None:
    """Make what a config defines and registers available, without calling its `config()`."""
    source = ConfigFile(path)
    if source.suffix == ".py":
        return import_file(source.file)
    if source.suffix in TYPED_SUFFIXES:
        from toolkit.params._files._typed import TypedConfig

        typed = TypedConfig(source)
        Code(typed.runs, typed.folders).load(typed.imports)
    else:
        Code(source.runs).load()
    return None
