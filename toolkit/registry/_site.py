"""Where a name was registered, and whether a second registration repeats the first."""

import contextlib
import functools
import sys
from types import CodeType, FunctionType
from typing import NamedTuple

from toolkit.registry._lazy import Lazy

# Frames that only pass a registration on, such as `MutableMapping.update`.
_GO_BETWEENS = frozenset({__name__, "toolkit.registry._registry", "collections.abc"})


class Site(NamedTuple):
    """The statement that registered a name. It keeps no frame, so no variable stays alive."""

    file: str
    line: int
    code: CodeType | None = None
    instruction: int = 0
    module: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def calling_site() -> Site:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    code = frame.f_code
    module = frame.f_globals.get("__name__")
    return Site(code.co_filename, frame.f_lineno, code, frame.f_lasti, module)


def is_redefinition(old: object, old_site: Site, new: object, new_site: Site) -> bool:
    """Tell a re-run cell or a reloaded module from a second object that wants the name."""
    if old is new:
        return True
    if isinstance(old, Lazy):
        return old.leads_to(new)
    if isinstance(new, Lazy):
        return new.leads_to(old)
    if old_site.code is None or new_site.code is None or _name(old) != _name(new):
        return False
    if old_site.code is new_site.code:
        return old_site.instruction == new_site.instruction and _is_made_alike(old, new)
    # A script is `__main__` in one process and has its own name when imported.
    same_file = old_site.file == new_site.file
    same_module = old_site.module == new_site.module and _module(old) == _module(new)
    same_scope = old_site.code.co_qualname == new_site.code.co_qualname
    is_local = _module(new) in (new_site.module, "functools")
    return same_scope and (same_module or (same_file and is_local))


def _name(builder: object) -> str:
    if isinstance(builder, functools.partial):
        return _name(builder.func)
    return str(getattr(builder, "__qualname__", type(builder).__qualname__))


def _module(builder: object) -> object:
    return getattr(builder, "__module__", None)


def _is_made_alike(old: object, new: object) -> bool:
    """One statement ran again: is that a repeat, or a loop or helper with another builder?"""
    if _module(old) != _module(new):
        return False
    if isinstance(old, FunctionType) and isinstance(new, FunctionType):
        if old.__code__ is not new.__code__:  # Edited and run again, unless it has no name.
            return old.__name__ != "<lambda>"
    elif isinstance(old, type) and "<locals>" not in old.__qualname__:
        return True
    return _ingredients(old) == _ingredients(new)


def _ingredients(builder: object) -> list[object]:
    """Return what a factory may have made a builder from, in a form that is safe to compare."""
    values: list[object] = []
    if isinstance(builder, functools.partial):
        values = [builder.func, builder.args, builder.keywords]
    elif isinstance(builder, FunctionType):
        values = [builder.__defaults__, builder.__kwdefaults__]
        for cell in builder.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that is not assigned yet.
                values.append(cell.cell_contents)
    elif isinstance(builder, type):
        members = vars(builder).values()
        values = [builder.__bases__, *members]
        values += [_ingredients(one) for one in members if isinstance(one, FunctionType)]
    else:
        values = [getattr(builder, "__dict__", None), getattr(builder, "__self__", None)]
    return [_comparable(value) for value in values]


def _comparable(value: object, depth: int = 3) -> object:
    """Plain data counts by its value, and anything else, such as an array, by its name."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, list | tuple | dict) and depth:
        items = value.items() if isinstance(value, dict) else value
        return [_comparable(item, depth - 1) for item in items]
    return _name(value)
