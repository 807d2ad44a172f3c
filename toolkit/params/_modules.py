"""Config files and the modules beside them: importing them, or only reading their source."""

import ast
import atexit
import importlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from toolkit._errors import ToolkitError, ToolkitImportError, ToolkitValueError, contextmanager
from toolkit.params._names import import_module, split_name
from toolkit.params._origins import with_cause
from toolkit.registry._api import registered_path, temporary_registrations

_SOURCE = "__config_source__"
_folders: list[str] = []  # Those that configs have put on `sys.path`, latest last.
_working_folders: set[Path] = set()  # Those that `add_working_folder` has put there.

_MAX_REEXPORTS = 8


def import_file(file: Path) -> ModuleType:
    """Import a `.py` file under a name by which other processes can import it too.

    It runs again only if it has changed, so loading it twice gives the same classes.
    """
    file = file.resolve()
    if file.parent in _working_folders:
        give_way_to(file)
    name = _module_name(file)
    _add_folder(file.parent, last=name != file.stem)
    source = file.read_bytes()
    loaded = sys.modules.get(name)
    if loaded and _file_of(loaded) == file and vars(loaded).setdefault(_SOURCE, source) == source:
        return loaded
    try:
        code = compile(source, str(file), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ToolkitValueError(f"{file}:{error.lineno or 1}: {error.msg}.") from None
    if name != file.stem:
        _make_importable(file, name)
    spec = importlib.util.spec_from_loader(name, None, origin=str(file))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # type: ignore[arg-type]
    vars(module).update({"__file__": str(file), _SOURCE: source})
    try:
        exec(code, vars(module))
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def add_working_folder(folder: Path) -> None:
    """Let imports find what is in a folder, as `python -m` does, but never hide Python's own."""
    if str(folder) not in sys.path:
        _working_folders.add(folder)
        names = {file.stem for file in folder.glob("*.py")}
        hides = names & sys.stdlib_module_names or any(
            os.path.isfile(folder / name / "__init__.py") for name in sys.stdlib_module_names
        )
        sys.path.insert(len(sys.path) if hides else 0, str(folder))


def give_way_to(config: Path) -> None:
    """Take back a working folder that would decide what the config's module is called.

    A config `datasets.py` must not take that name from the library that it imports. And a run that
    began without the working folder has saved its targets under the name that it had then.
    """
    for folder in list(_working_folders):
        if (folder / config.name).exists() or (folder / config.stem / "__init__.py").exists():
            _working_folders.remove(folder)
            if str(folder) in sys.path:
                sys.path.remove(str(folder))


def import_beside(folders: Sequence[str], modules: Sequence[str]) -> None:
    for folder in folders:
        _add_folder(Path(folder))
    for module in modules:
        if not module.endswith(".py"):
            import_module(module, module)
            continue
        files = [Path(folder, module) for folder in reversed(folders)]
        file = next((file for file in files if file.is_file()), None)
        if file is None:
            message = f"Cannot import {module!r}: it is not beside the config."
            raise with_cause(ToolkitImportError(message), module)
        import_file(file)


@contextmanager
def isolated() -> Iterator[None]:
    """Forget, on leaving, the config files imported inside and what they registered."""
    modules, path, folders = dict(sys.modules), list(sys.path), list(_folders)
    try:
        with temporary_registrations():
            yield
    finally:
        for name, module in list(sys.modules.items()):
            if modules.get(name) is not module and _is_from_config_folder(name, module):
                del sys.modules[name]
        sys.modules.update(modules)
        sys.path[:], _folders[:] = path, folders


def _file_of(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def _is_from_config_folder(name: str, module: object) -> bool:
    if _SOURCE in getattr(module, "__dict__", {}):
        return True
    file, top = _file_of(module), name.partition(".")[0]
    homes = [Path(folder, top) for folder in _folders if top != "toolkit"]
    return file is not None and any(file.with_suffix("") == h or h in file.parents for h in homes)


def _module_name(file: Path) -> str:
    """Return the file's own name, unless that is another module's or cannot be imported."""
    stem = file.stem
    if "." not in stem and stem not in sys.stdlib_module_names and file.suffix == ".py":
        if stem in sys.modules:
            other = sys.modules[stem]
            if _file_of(other) == file or _is_from_config_folder(stem, other):
                return stem
        else:
            spec = importlib.util.find_spec(stem)
            origin = Path(spec.origin).resolve() if spec and spec.origin else file
            if origin == file or str(origin.parent) in _folders:
                return stem
    return "config_" + re.sub(r"\W", "_", stem)


def _add_folder(folder: Path, *, last: bool = False) -> None:
    if _folders[-1:] == [str(folder)] and str(folder) in sys.path:
        return
    importlib.invalidate_caches()
    names = {file.stem for file in folder.glob("*.py")}
    # Another config's `common.py` must not stand in for this one's.
    for name in names & sys.modules.keys():
        file = _file_of(sys.modules[name])
        if file and file.parent != folder and _is_from_config_folder(name, sys.modules[name]):
            del sys.modules[name]
    if str(folder) in _folders and str(folder) in sys.path:
        sys.path.remove(str(folder))
    _folders[:] = [*(other for other in _folders if other != str(folder)), str(folder)]
    would_shadow = last or names & sys.stdlib_module_names
    sys.path.insert(len(sys.path) if would_shadow else 0, str(folder))


def _make_importable(file: Path, name: str) -> None:
    """Link the file under its other name, for spawned workers: they inherit only `sys.path`."""
    folder = tempfile.mkdtemp(prefix="toolkit-config-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, f"{name}.py").symlink_to(file)
    sys.path.insert(0, folder)


# Whether two names lead to one class or function, found out without importing either.
#
# `torch.optim.SGD` is `torch.optim.sgd:SGD`, but `models.Encoder` need not be `models.v2:Encoder`.
# Only the modules can tell, so those that are not imported are read as source.


class Spelling(NamedTuple):
    """A target's name, with the modules that its file imports and the folders that they are in."""

    name: str
    modules: Sequence[str] = ()
    folders: Sequence[str] = ()


def is_same_target(a: Spelling, b: Spelling) -> bool:
    """Tell whether two names are known to be spellings of one. In doubt, they are not."""
    is_alike = a.name.replace(":", ".") == b.name.replace(":", ".")
    (home, last), (other_home, other_last) = split_name(a.name), split_name(b.name)
    if is_alike and (home or list(a.modules) == list(b.modules)):
        return True
    if home and other_home and last != other_last:
        return False
    folders = [*a.folders, *b.folders, *sys.path]
    first, second = _definition(a, folders), _definition(b, folders)
    return first == second if first and second else is_alike


def _definition(spelling: Spelling, folders: list[str]) -> str | None:
    name = spelling.name
    if not split_name(name)[0]:
        modules = [Path(m).stem if m.endswith(".py") else m for m in spelling.modules]
        try:
            registered = registered_path(name)
        except ToolkitError:
            return None
        if registered is None:  # It will be registered by one of the modules that its file lists.
            found = (_follow(module, split_name(name)[1], folders) for module in modules)
            return next(filter(None, found), None)
        if not isinstance(registered, str):
            return _path_of(registered)
        name = registered
    module, _, path = name.partition(":") if ":" in name else name.rpartition(".")
    return _follow(module, path, folders) or f"{module}.{path}"


def _path_of(thing: object) -> str | None:
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "<none>")
    # What one factory makes, or one class method of two classes, shares a qualified name.
    is_unique = "<" not in name and not isinstance(getattr(thing, "__self__", None), type)
    return f"{module}.{name}" if module and is_unique else None


def _follow(module: str, path: str, folders: list[str], depth: int = 0) -> str | None:
    loaded = getattr(sys.modules.get(module), "__dict__", {})
    if path in loaded:
        return _path_of(loaded[path]) or f"{module}.{path}"
    file = _source_of(module, folders)
    if file is None or depth > _MAX_REEXPORTS:
        return None
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    try:
        statements = ast.parse(file.read_bytes()).body
        for statement in reversed(statements):  # The last definition is the one that stays.
            if _defines(statement, path):
                return f"{module}.{path}"
            for origin, name in _imports(statement, path, package):
                if found := _follow(origin, name, folders, depth + 1):
                    return found
    except (OSError, SyntaxError, ValueError, ImportError):
        return None
    return None


def _defines(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Assign):
        return any(isinstance(one, ast.Name) and one.id == name for one in statement.targets)
    return isinstance(statement, ast.ClassDef | ast.FunctionDef) and statement.name == name


def _imports(statement: ast.stmt, name: str, package: str) -> Iterator[tuple[str, str]]:
    if isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test):
        for inner in statement.body:  # How a package that imports lazily lists its names.
            yield from _imports(inner, name, package)
    if isinstance(statement, ast.ImportFrom):
        relative = "." * statement.level + (statement.module or "")
        for alias in statement.names:
            if (alias.asname or alias.name) in (name, "*"):
                module = importlib.util.resolve_name(relative, package)
                yield module, name if alias.name == "*" else alias.name


def _source_of(module: str, folders: list[str]) -> Path | None:
    if not all(part.isidentifier() for part in module.split(".")):
        return None
    homes = [Path(folder, *module.split(".")) for folder in folders]
    files = (file for home in homes for file in (home / "__init__.py", home.with_suffix(".py")))
    return next((file for file in files if file.is_file()), None)
