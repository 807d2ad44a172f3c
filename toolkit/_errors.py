"""Errors for a user's mistake: each is a `ToolkitError` and the built-in kind a caller expects."""


class ToolkitError(Exception):
    """Base of every error that the toolkit raises on a user's mistake."""

    __module__ = "toolkit"


class ToolkitValueError(ToolkitError, ValueError):
    """A value of the right type that cannot be used."""


class ToolkitTypeError(ToolkitError, TypeError):
    """A wrong type, or a wrong or missing argument."""


class ToolkitKeyError(ToolkitError, KeyError):
    """An unknown name."""

    # KeyError prints the repr of its message, which would escape quotes and line breaks.
    __str__ = Exception.__str__


class ToolkitIndexError(ToolkitError, IndexError):
    """An index out of range."""


class ToolkitAttributeError(ToolkitError, AttributeError):
    """An unknown attribute."""


class ToolkitAssertionError(ToolkitError, AssertionError):
    """A broken rule. Raised explicitly, so that `python -O` keeps it."""


class ToolkitImportError(ToolkitError, ImportError):
    """A module that is needed and cannot be imported."""


class ToolkitRuntimeError(ToolkitError, RuntimeError):
    """A request that cannot be met in the present state."""


class ToolkitFileNotFoundError(ToolkitError, FileNotFoundError):
    """A file or folder that is missing."""


class ToolkitFileExistsError(ToolkitError, FileExistsError):
    """A file or folder that would be overwritten."""
