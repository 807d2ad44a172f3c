"""Opening a config of any kind, and finding the code that it names."""

import ast
import contextlib
import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit._errors import (
    ToolkitAttributeError,
    ToolkitError,
    ToolkitTypeError,
    ToolkitValueError,
    add_note,
)
from toolkit._run_record import locate_recorded, read_record
from toolkit._suggest import did_you_mean
from toolkit.params._formats._assembly import assemble
from toolkit.params._formats._config_files import (
    TYPED_SUFFIXES,
    YAML_SUFFIXES,
    ConfigFile,
    TypedConfig,
    compose,
    read_saved,
)
from toolkit.params._modules import add_working_folder, give_way_to, import_beside, import_file
from toolkit.params._node import Tree
from toolkit.params._override import hint_for_override
from toolkit.params._placeholder import Placeholder
from toolkit.params._values import leaves
from toolkit.registry._api import signature_of

_FINDS_WORKING_FOLDER_SINCE = 3  # The version of run folders.


def read_config(source: ConfigFile, overrides: Sequence[str] = ()) -> tuple[Any, list[str]]:
    """Return the tree, and the overrides that are still to be applied: Hydra takes some itself."""
    rest = list(overrides)
    if source.suffix == ".py":
        return _read_python(source), rest
    if source.suffix in TYPED_SUFFIXES:
        typed = TypedConfig(source, overrides)
        table, rest = _composed(source, overrides) if typed.is_hydras else (typed.table, rest)
        return assemble(table, typed.imports, Code(typed.runs, typed.folders)), rest
    tree, code = read_saved(source), Code(source.runs)
    for _, node in tree._node.walk() if source.runs else ():
        for _, leaf in leaves(node.values):
            if isinstance(leaf, Placeholder):
                leaf.code = code
    return tree, rest


def _composed(source: ConfigFile, overrides: Sequence[str]) -> tuple[Any, list[str]]:
    """Hydra advises to add a key that it does not know, also where that is only misplaced."""
    try:
        return compose(source, overrides)
    except ToolkitError as error:
        if overrides:
            with contextlib.suppress(ToolkitError):
                root = read_config(source)[0]._node
                for hint in filter(None, (hint_for_override(root, item) for item in overrides)):
                    add_note(error, hint)
        raise


def _read_python(source: ConfigFile) -> Tree:
    try:
        return _call(source, import_file(source.file))
    except ToolkitError as error:
        # Our errors are printed without a traceback, so they have to say where the config stopped.
        path, frames = str(source.file.resolve()), traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == path]
        if lines and path not in str(error) and len(error.args) == 1:
            error.args = (f"{path}:{lines[-1]}: {error.args[0]}",)
        raise


def _call(source: ConfigFile, module: ModuleType) -> Tree:
    names = [name.strip() for name in source.function.split("+")]
    if names[0] != "config" and _is_variant(_function(source, module, names[0])):
        names.insert(0, "config")
    first, *variants = (_function(source, module, name) for name in names)
    for name, variant in zip(names[1:], variants, strict=True):
        if not _is_variant(variant):
            raise ToolkitTypeError(
                f"{name}() in {source.file} is no variant, so it cannot follow a +. A variant has "
                f"one parameter without a default, the config to change: def {name}(p)."
            )
    # The module is loaded once, and may hand out the same nodes again.
    tree = _require_tree(first(), names[0], source).Copy()
    for name, variant in zip(names[1:], variants, strict=True):
        if (result := variant(tree)) is not None:
            node = _require_tree(result, name, source)._node
            if node.slot is not None and tree._node in node.lineage()[1:]:
                raise ToolkitValueError(
                    f"{name}() in {source.file} returns only {node.key()}, a part of the config. "
                    "Return the whole, or nothing. To run that part alone, return its Copy()."
                )
            tree = result.Copy()
    return tree


def _is_variant(function: Callable[..., Any]) -> bool:
    needed = [
        parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in signature_of(function).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return needed == [True]


def _functions_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    }


def _function(source: ConfigFile, module: ModuleType, name: str) -> Callable[..., Any]:
    if not name:
        raise ToolkitValueError(
            f"{source.file}:{source.function} lacks a name. Write FILE.py:NAME, or NAME+NAME."
        )
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = _functions_of(module)
        hint = did_you_mean(name, defined) or f" Its functions: {', '.join(defined) or 'none'}."
        hint = " Join names with +." if "," in name else hint
        raise ToolkitAttributeError(
            f"{source.file} has no function {name}() that returns the config.{hint}"
        )
    return function


def _require_tree(result: object, name: str, source: ConfigFile) -> Tree:
    if not isinstance(result, Tree):
        raise ToolkitTypeError(
            f"{name}() in {source.file} should return a tree, such as "
            f"params.of(train, ...); found {type(result).__name__}."
        )
    return result


def is_config(path: str) -> bool:
    """Tell, without running it, whether a file is a config. Importing a script would start it."""
    try:
        source = ConfigFile(path)
        statements = ast.parse(source.data()).body if source.suffix == ".py" else None
    except (ToolkitError, SyntaxError, ValueError, OSError):
        return False
    if statements is None:
        return True
    defined = [one.name for one in statements if isinstance(one, ast.FunctionDef)]
    imported = [name for one in statements if isinstance(one, ast.ImportFrom) for name in one.names]
    defined += [alias.asname or alias.name for alias in imported]
    return source.function.partition("+")[0] in defined


def variants_in(path: str, tree: Tree) -> dict[str, str]:
    source = ConfigFile(path)
    functions = _functions_of(import_file(source.file)) if source.suffix == ".py" else {}
    used = {id(value) for _, node in tree._node.walk() for value in node.values.values()}
    found = {}
    for name, function in functions.items():
        if _is_variant(function) and id(function) not in used and not name.startswith("_"):
            first, *_ = signature_of(function).parameters.values()
            if first.annotation is first.empty or re.search("Params|Any", str(first.annotation)):
                found[name] = inspect.getdoc(function) or ""
    return found


def output_overrides(
    path: str | os.PathLike[str], overrides: Sequence[str], folder: Path
) -> list[str]:
    """Return the overrides that make `folder` Hydra's output folder; none for other configs.

    Hydra names that folder by the second, so the jobs of a sweep would share one.
    """
    source = ConfigFile(path)
    if source.suffix not in YAML_SUFFIXES or any("hydra.run.dir=" in item for item in overrides):
        return []
    return [f"hydra.run.dir={str(folder)!r}"] if TypedConfig(source, overrides).is_hydras else []


def import_config(path: str | os.PathLike[str], followed: Iterable[Path] = ()) -> ModuleType | None:
    """Make what a config defines and registers available, without calling its `config()`.

    `followed` are the runs whose configs are being imported already.
    """
    source = ConfigFile(path)
    if source.suffix == ".py":
        return import_file(source.file)
    typed = TypedConfig(source) if source.suffix in TYPED_SUFFIXES else None
    code = Code(typed.runs, typed.folders) if typed else Code(source.runs)
    code._followed.update(followed)
    code.load(typed.imports if typed else ())
    return None


class Code:
    """Imports nothing until `load` is called.

    Attributes:
        runs: Folders of runs, each of which takes its code from the config that it ran.
        folders: Those of the typed files, in which their modules are looked for.
        gone: The configs of those runs that no longer exist.
    """

    def __init__(self, runs: Sequence[Path] = (), folders: Sequence[str] = ()) -> None:
        self.runs = list(runs)
        self.folders = list(folders)
        self.gone: list[Path] = []
        self._followed: set[Path] = set()

    def load(self, modules: Sequence[str] = ()) -> None:
        for run in [run for run in self.runs if run not in self._followed]:
            try:
                record = read_record(run)
            except OSError as error:
                raise ToolkitValueError(f"Cannot read the record of {run}: {error}") from None
            if (recorded := record.config) and (config := locate_recorded(run, recorded)):
                if record.first_version < _FINDS_WORKING_FOLDER_SINCE:
                    give_way_to(config)
                elif record.cwd and (cwd := locate_recorded(run, record.cwd)):
                    add_working_folder(cwd)
                # The file may by now inherit from the very run that it made.
                import_config(config, [*self._followed, *self.runs])
            elif recorded:  # Its targets may all be importable without it.
                self.gone.append(Path(recorded))
        self._followed.update(self.runs)
        import_beside(self.folders, modules)
