"""What is registered, as plain data for `toolkit registry`."""

import inspect
import linecache
import re
import sys
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitKeyError
from toolkit._suggest import did_you_mean
from toolkit.registry._registry import Registry, named_registries
from toolkit.registry._signature import full_signature, list_arguments


class Description(NamedTuple):
    """One registered name. `error` says why it could not be loaded, if so."""

    registry: str
    name: str
    place: str
    summary: str = ""
    arguments: tuple[str, ...] = ()
    doc: str = ""
    error: str | None = None


class Entry(NamedTuple):
    title: str
    name: str
    registry: Registry

    @property
    def is_built_in(self) -> bool:
        return self.registry._sites[self.name].module == "toolkit.registry._builtin"

    def describe(self) -> Description:
        site = self.registry._sites[self.name]
        try:
            builder = self.registry[self.name]
        except ToolkitError as error:
            return Description(self.title, self.name, str(site), error=str(error))
        place = _definition(builder) if self.is_built_in or site.code is None else None
        doc = inspect.cleandoc(builder.__doc__ or "")
        summary = " ".join(doc.partition("\n\n")[0].split())
        signature = full_signature(builder)
        arguments = () if signature is None else tuple(list_arguments(signature))
        return Description(self.title, self.name, place or str(site), summary, arguments, doc)


def list_entries(wanted: str | None = None) -> list[Entry]:
    """Return all entries, the user's first, or those of `registry`, `entry` or both with a `/`."""
    registries = named_registries()
    entries = [Entry(title, name, one) for title, one in registries for name in one]
    entries.sort(key=lambda entry: (entry.is_built_in, entry.title, entry.name))
    if wanted is None:
        return entries
    titles = [title for title, _ in registries]
    found = [one for one in entries if wanted in (one.title, one.name, f"{one.title}/{one.name}")]
    if not found and wanted not in titles:
        known = {*titles, *(entry.name for entry in entries)}
        hint = did_you_mean(wanted, known) or " For your own entries, add --config FILE."
        raise ToolkitKeyError(f"No registry or entry is called {wanted!r}.{hint}")
    return found


def _definition(builder: Any) -> str | None:
    """A class that was made without a `class` statement has the place of its base."""
    if not isinstance(builder, type):
        code = getattr(inspect.unwrap(builder), "__code__", None)
        return code and f"{code.co_filename}:{code.co_firstlineno}"
    for cls in builder.__mro__:
        # Not `inspect.getsource`: a class's `__module__` may be the package that exports it.
        files = [one.__code__.co_filename for one in vars(cls).values() if inspect.isfunction(one)]
        for file in [getattr(sys.modules.get(cls.__module__), "__file__", None) or "", *files]:
            for number, line in enumerate(linecache.getlines(file), 1):
                if re.match(rf"\s*class {re.escape(cls.__name__)}\b", line):
                    return f"{file}:{number}"
    return None
