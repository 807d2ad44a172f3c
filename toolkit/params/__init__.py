"""The config tree: an experiment as a function call, written down."""

from toolkit.params._load import load, save
from toolkit.params._tree import Params, of

__all__ = ["Params", "load", "of", "save"]
