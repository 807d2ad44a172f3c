"""Whether two names lead to one class or function, found out without importing either.

`torch.optim.SGD` is `torch.optim.sgd:SGD`, but `models.Encoder` need not be `models.v2:Encoder`.
Only the modules can tell, so those that are not imported are read as source.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from toolkit._errors import ToolkitError
from toolkit.params._targets._names import split_name
from toolkit.registry._api import registered_path

_MAX_REEXPORTS = 8


class Spelling(NamedTuple):
    """A target's name, with the modules that its file imports and the folders that they are in."""

    name: str
    modules: Sequence[str] = ()
    folders: Sequence[str] = ()


def is_same_target(a: Spelling, b: Spelling) -> bool:
    """Tell whether two names are known to be spellings of one. In doubt, they are not."""
    is_alike = a.name.replace(":", ".") == b.name.replace(":", ".")
    if is_alike and (split_name(a.name)[0] or list(a.modules) == list(b.modules)):
        return True
    if split_name(a.name)[0] and split_name(b.name)[0] and _last(a.name) != _last(b.name):
        return False
    folders = [*a.folders, *b.folders, *sys.path]
    first, second = _definition(a, folders), _definition(b, folders)
    return first == second if first and second else is_alike


def _last(name: str) -> str:
    return split_name(name)[1]


def _definition(spelling: Spelling, folders: list[str]) -> str | None:
    """Return the dotted path at which a name is defined, if that can be found."""
    name = spelling.name
    if not split_name(name)[0]:
        modules = [Path(m).stem if m.endswith(".py") else m for m in spelling.modules]
        try:
            registered = registered_path(name)
        except ToolkitError:
            return None
        if registered is None:  # It will be registered by one of the modules that its file lists.
            found = (_follow(module, _last(name), folders) for module in modules)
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
    """Yield the module and the name there from which a statement may take `name`."""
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
