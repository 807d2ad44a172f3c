"""Importing the libraries behind optional features."""

import importlib
from typing import Any

from toolkit._errors import ToolkitImportError

_PACKAGE_NAMES = {"PIL": "pillow"}


def require(module: str, *, purpose: str) -> Any:
    """Import an optional library, or say what needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:
            raise
        package = _PACKAGE_NAMES.get(package, package)
        raise ToolkitImportError(
            f"{purpose} needs the {package!r} package. Run: pip install {package}"
        ) from None
