"""Where pickles look for `Placeholder`."""

from toolkit.params._tree._placeholder import Placeholder

__all__ = ["Placeholder"]
