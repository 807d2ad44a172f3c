"""Batches of an epoch."""

from toolkit.datasets._loading._batch import Batch
from toolkit.datasets._loading._loader import Loader

__all__ = ["Batch", "Loader"]
