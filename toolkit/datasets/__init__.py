"""Sequence datasets, their epoch orders, and batches."""

from toolkit.datasets._batch import Batch
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._errors import DataError
from toolkit.datasets._loader import Loader
from toolkit.datasets._map import MapDataset
from toolkit.datasets._spec import Seq, Spec

__all__ = ["Batch", "DataError", "Dataset", "Loader", "MapDataset", "Seq", "Spec"]
