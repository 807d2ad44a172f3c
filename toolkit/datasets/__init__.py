"""Sequence datasets, their epoch orders, and batches."""

# ruff: noqa: F403
from toolkit.datasets._audio import *
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._errors import DataError
from toolkit.datasets._hdf import *
from toolkit.datasets._loading import *
from toolkit.datasets._memory import *
from toolkit.datasets._spec import Seq, Spec
from toolkit.datasets._text import *
from toolkit.datasets._wrappers import *

__all__ = ["DataError", "Dataset", "Seq", "Spec"]
