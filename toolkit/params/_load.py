"""Config files."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from toolkit._errors import ToolkitFileNotFoundError
from toolkit._files import write_atomically
from toolkit.params._tree import Params


def load(path: str | os.PathLike[str], *overrides: str) -> Params:
    """Read a config file and apply `"key=value"` overrides."""
    tree: Params = import_config(path).config()
    return tree.Override(*overrides)


def import_config(path: str | os.PathLike[str]) -> ModuleType:
    """Import a config file, so that what it registers is known."""
    file = Path(path).resolve()
    if not file.is_file():
        raise ToolkitFileNotFoundError(f"There is no config file {str(path)!r}.")
    sys.path.insert(0, str(file.parent))
    return importlib.import_module(file.stem)


def save(tree: Params, path: str | os.PathLike[str]) -> None:
    """Write every setting to a file."""
    write_atomically(Path(path), tree.ToText())
