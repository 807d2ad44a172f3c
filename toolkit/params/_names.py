"""From a class or function to the name that is saved, and back."""

import importlib
import sys
from types import ModuleType
from typing import Any

from toolkit._errors import ToolkitImportError, ToolkitKeyError, ToolkitValueError
from toolkit._suggest import did_you_mean
from toolkit.params._origins import with_cause

_ABSENT: Any = object()


class NotImported(Exception):
    """A look-up that may import nothing would have to."""


def name_of(thing: Any) -> str | None:
    """Return `module:qualified.name`, else `registry/name`; None if no name leads to `thing`."""
    owner = getattr(thing, "__self__", None)
    if isinstance(owner, type):  # A class method, which may be inherited.
        base = name_of(owner)
        return f"{base}.{thing.__name__}" if base and ":" in base else None
    module = getattr(thing, "__module__", None)
    if module is None:  # NumPy's ufuncs and the methods of built-in types.
        module = getattr(thing, "__objclass__", type(thing)).__module__
    if isinstance(module, str) and (owner is None or isinstance(owner, ModuleType)):
        for attribute in ("__qualname__", "__name__"):
            path = getattr(thing, attribute, None)
            if isinstance(path, str) and (home := _home(thing, module, path)):
                return f"{home}:{path}"
    from toolkit.registry._api import registered_name

    return registered_name(thing)


def split_name(name: str) -> tuple[str, str]:
    """Return the module (or "") and the last part of a name in any spelling."""
    if ":" in name:
        module, _, path = name.partition(":")
        return module, path.rpartition(".")[2]
    module, _, last = name.rpartition("/" if "/" in name else ".")
    return ("" if "/" in name else module), last


def find(name: str, *, importing: bool = True) -> Any:
    if ":" in name:
        module, _, path = name.partition(":")
        return _attribute(import_module(module, name, importing), path, name)
    from toolkit.registry._api import named_registries, registry_with

    if registered := registry_with(name):
        registry, entry = registered
        return registry[entry]
    if "/" in name:
        return find(name.replace("/", ":", 1), importing=importing)
    if "." in name:
        return _find_dotted(name, importing)
    known = [entry for _, registry in named_registries() for entry in registry]
    raise ToolkitKeyError(
        f"{name!r} is in no registry."
        + (did_you_mean(name, known) or " Import the module that registers it, or give its path.")
    )


def _find_dotted(name: str, importing: bool) -> Any:
    first, *rest = name.split(".")
    found = import_module(first, name, importing)
    for part in rest:
        if hasattr(found, "__path__") and not hasattr(found, part):
            try:
                import_module(f"{found.__name__}.{part}", name, importing)
            except ToolkitImportError as error:
                if error.name != f"{found.__name__}.{part}":
                    raise
        found = _attribute(found, part, name)
    return found


def import_module(module: str, name: str, importing: bool = True) -> Any:
    """Return a module. `name` is what the user wrote, for messages."""
    if sys.modules.get(module) is not None:
        return sys.modules[module]
    if not importing:
        raise NotImported(module)
    if not all(module.split(".")):
        raise ToolkitValueError(f"{name!r} is not an import path such as 'torch.optim.SGD'.")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"Cannot import {name!r}: {error}. Install it, or put its folder on PYTHONPATH."
        raise with_cause(ToolkitImportError(message, name=error.name), name) from None


def _attribute(owner: Any, path: str, name: str) -> Any:
    for part in path.split("."):
        found = getattr(owner, part, _ABSENT)
        if found is _ABSENT:
            message = (
                f"Cannot import {name!r}: {getattr(owner, '__name__', owner)} has no {part!r}."
            )
            raise with_cause(ToolkitImportError(message + did_you_mean(part, dir(owner))), name)
        owner = found
    return owner


def _home(thing: Any, module: str, path: str) -> str | None:
    """Return the module from which `path` leads to `thing`: a public one, if there is one."""
    if "<" in path:
        return None
    parts = module.split(".")
    private = next((i for i, part in enumerate(parts) if part.startswith("_")), None)
    candidates = [module]
    if private is not None and module != "__main__":
        candidates[:0] = [".".join(parts[:end]) for end in range(private, 0, -1)]
        candidates.insert(-1, module.lstrip("_"))
    for candidate in candidates:
        found = sys.modules.get(candidate, _ABSENT)
        for part in path.split("."):
            found = getattr(found, part, _ABSENT)
        if found is thing or (candidate == module and _is_redefined(thing, found)):
            return candidate
    return None


def _is_redefined(old: Any, new: Any) -> bool:
    labels = [(type(x), getattr(x, "__qualname__", None)) for x in (old, new)]
    wraps = hasattr(old, "__wrapped__") != hasattr(new, "__wrapped__")
    return labels[0] == labels[1] and labels[0][1] is not None and not wraps
