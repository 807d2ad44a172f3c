"""The config tree: an experiment as a function call, written down."""

from toolkit.params._calls import of, partial
from toolkit.params._copying import CopyFieldsSubsetTo, CopyFieldsTo
from toolkit.params._load import load
from toolkit.params._ref import ref
from toolkit.params._save import save
from toolkit.params._tree import InstantiableParams, Params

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
