"""Where a name was registered, and whether a second registration repeats the first."""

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
    """Return the nearest statement outside the registry."""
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
        # Not compiled anew: one statement run again is a repeat, unless it is a loop or a
        # factory that hands each builder other values.
        return old_site.instruction == new_site.instruction and _captured(old) == _captured(new)
    # A script is `__main__` in one process and has its own name when imported.
    same_file = old_site.file == new_site.file
    same_module = old_site.module == new_site.module and _module(old) == _module(new)
    same_scope = old_site.code.co_qualname == new_site.code.co_qualname
    return same_scope and (same_module or (same_file and _is_local(new, new_site)))


def _name(builder: object) -> str:
    if isinstance(builder, functools.partial):
        return _name(builder.func)
    return str(getattr(builder, "__qualname__", type(builder).__qualname__))


def _module(builder: object) -> object:
    return getattr(builder, "__module__", None)


def _is_local(builder: object, site: Site) -> bool:
    return _module(builder) in (site.module, "functools")


def _captured(builder: object) -> list[object]:
    """Return the plain values that a function or a partial was made with."""
    values: list[object] = []
    if isinstance(builder, functools.partial):
        values = [*builder.args, *builder.keywords.values()]
    elif isinstance(builder, FunctionType):
        values = list(builder.__defaults__ or ())
        for cell in builder.__closure__ or ():
            try:
                values.append(cell.cell_contents)
            except ValueError:  # A variable that is not assigned yet.
                continue
    return [value for value in values if isinstance(value, str | int | float)]
