"""The config tree: an experiment as a function call, written down."""

from toolkit.params._io import load, save
from toolkit.params._of import of, partial
from toolkit.params._params import InstantiableParams, Params
from toolkit.params._settings._copying import CopyFieldsSubsetTo, CopyFieldsTo
from toolkit.params._values._ref import ref

__all__ = [
    "CopyFieldsSubsetTo",
    "CopyFieldsTo",
    "InstantiableParams",
    "Params",
    "load",
    "of",
    "partial",
    "ref",
    "save",
]
