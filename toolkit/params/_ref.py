"""Where pickles look for `Ref`."""

from toolkit.params._values._ref import Ref

__all__ = ["Ref"]
