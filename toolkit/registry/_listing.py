"""What is registered, as plain data for `toolkit registry`."""

import inspect
from dataclasses import dataclass

from toolkit._errors import ToolkitError, ToolkitKeyError
from toolkit._suggest import did_you_mean
from toolkit.registry._arguments import list_arguments
from toolkit.registry._registry import Registry, named_registries
from toolkit.registry._signature import full_signature


@dataclass(frozen=True)
class Entry:
    """One registered name. `error` says why it could not be loaded, if so."""

    registry: str
    name: str
    place: str
    summary: str = ""
    arguments: tuple[str, ...] = ()
    doc: str = ""
    error: str | None = None


def list_entries(wanted: str | None = None) -> list[Entry]:
    """Describe all entries, or those that `wanted` names: `registry`, `entry` or both with `/`."""
    registries = named_registries()
    pairs = [(title, name) for title in sorted(registries) for name in sorted(registries[title])]
    if wanted is not None:
        known = {*registries, *(name for _, name in pairs)}
        pairs = [pair for pair in pairs if wanted in (*pair, "/".join(pair))]
        if not pairs and wanted not in registries:
            hint = did_you_mean(wanted, known) or " For your own entries, add --config FILE."
            raise ToolkitKeyError(f"No registry or entry is called {wanted!r}.{hint}")
    return [_describe(registries[title], title, name) for title, name in pairs]


def _describe(registry: Registry, title: str, name: str) -> Entry:
    file, line = registry.query_details([name])[name]
    place = f"{file}:{line}"
    try:
        builder = registry[name]
    except ToolkitError as error:
        return Entry(title, name, place, error=str(error))
    doc = inspect.cleandoc(builder.__doc__ or "")
    signature = full_signature(builder)
    arguments = () if signature is None else tuple(list_arguments(signature))
    return Entry(title, name, place, doc.partition("\n")[0], arguments, doc)
