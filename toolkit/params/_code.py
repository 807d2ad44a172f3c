"""Where pickles look for `Code`."""

from toolkit.params._files._code import Code

__all__ = ["Code"]
