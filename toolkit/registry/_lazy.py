"""Entries that name a builder without importing it."""

import sys
from collections.abc import Iterator
from typing import Any

from toolkit._errors import ToolkitImportError, ToolkitValueError


class Lazy:
    """A `"pkg.mod:attr"` entry; `provider` is the installed package that declared it, if any."""

    def __init__(self, path: str, provider: str | None = None) -> None:
        self.path = path
        self.provider = provider
        self.module, _, self.attribute = path.partition(":")

    def __repr__(self) -> str:
        return repr(self.path)

    @classmethod
    def parse(cls, path: str) -> "Lazy":
        lazy = cls(path)
        parts = [*lazy.module.split("."), *lazy.attribute.split(".")]
        if not all(part.isidentifier() for part in parts):
            raise ToolkitValueError(f"A lazy entry is written 'pkg.mod:attr'; found {path!r}.")
        return lazy

    def load(self, entry: str) -> Any:
        import pkgutil

        try:
            return pkgutil.resolve_name(self.path)
        except (Exception, SystemExit) as error:
            source = f" from the plug-in {self.provider}" if self.provider else ""
            raise ToolkitImportError(
                f"Cannot load {entry}{source}: importing {self.path!r} raised "
                f"{type(error).__name__}: {error}"
            ) from error

    def leads_to(self, builder: object) -> bool:
        """Tell, without importing, whether this path names `builder`."""
        if isinstance(builder, Lazy):
            return builder.path == self.path
        module = str(getattr(builder, "__module__", ""))
        # A package often re-exports a class that registers itself in a submodule.
        inside = f"{module}.".startswith(f"{self.module}.")
        if inside and getattr(builder, "__qualname__", None) == self.attribute:
            return True
        return getattr(sys.modules.get(self.module), self.attribute, None) is builder


class Contested(Lazy):
    """A name that two plug-ins declare. Neither wins, and other entries are not affected."""

    def __init__(self, path: str, conflict: Exception) -> None:
        super().__init__(path)
        self.conflict = conflict

    def load(self, entry: str) -> Any:
        raise self.conflict


def entry_points(group: str) -> Iterator[tuple[str, Lazy, str, int]]:
    """Yield each installed entry point's name, target, and the file and line that declare it."""
    from importlib import metadata

    for point in metadata.entry_points(group=group):
        package = point.dist
        if package is None:
            continue
        declarations = (file for file in package.files or () if file.name == "entry_points.txt")
        file = str(package.locate_file(next(declarations, "entry_points.txt")))
        text = package.read_text("entry_points.txt") or ""
        heads = [line.partition("=")[0].strip() for line in text.splitlines()]
        line = heads.index(point.name, heads.index(f"[{group}]")) + 1
        path = point.value.partition("[")[0].replace(" ", "")
        yield point.name, Lazy(path, f"{package.name} {package.version}"), file, line
