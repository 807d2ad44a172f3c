"""Importing config files, and the modules that lie beside them."""

import atexit
import importlib
import importlib.util
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from toolkit._errors import ToolkitImportError, ToolkitValueError, contextmanager
from toolkit.params._targets._names import import_module
from toolkit.params._values._faults import with_cause
from toolkit.registry._api import temporary_registrations

_SOURCE = "__config_source__"
_folders: list[str] = []  # Those that configs have put on `sys.path`, latest last.


def import_file(file: Path) -> ModuleType:
    """Import a `.py` file under a name by which other processes can import it too.

    It runs again only if it has changed, so loading it twice gives the same classes.
    """
    file = file.resolve()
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


def import_beside(folders: Sequence[str], modules: Sequence[str]) -> None:
    """Import the modules that a typed file lists, looking in its folder first."""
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
