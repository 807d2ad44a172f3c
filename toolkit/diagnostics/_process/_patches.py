"""Changes to other modules that can be undone, made as soon as those modules are imported."""

from __future__ import annotations

import contextlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Patches:
    """Everything that one `install` has changed."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: object, name: str, replacement: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, replacement)

        def restore() -> None:
            if getattr(owner, name) is replacement:  # Else someone has replaced ours since.
                setattr(owner, name, original)

        self.on_undo(restore)

    def on_import(self, names: Collection[str], action: Callable[[ModuleType], None]) -> None:
        """Call `action` with each module, now or once the program has imported it."""
        watcher: Any = _ImportWatcher(names, action)
        sys.meta_path.insert(0, watcher)
        self.on_undo(lambda: sys.meta_path.remove(watcher))
        for name in names:
            if module := sys.modules.get(name):
                action(module)

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo.append(step)

    def undo(self) -> None:
        while self._undo:
            with contextlib.suppress(ValueError):  # Already taken out of a list.
                self._undo.pop()()


class _ImportWatcher:
    def __init__(self, names: Collection[str], action: Callable[[ModuleType], None]) -> None:
        self._names, self._action = names, action
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)  # Another watcher may ask all the finders in turn, as we do.
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    loader: Any = _NotifyingLoader(spec, self._action)
                    spec.loader = spec.loader and loader
                    return spec
            return None
        finally:
            self._finding.discard(name)


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, action: Callable[[ModuleType], None]) -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)
