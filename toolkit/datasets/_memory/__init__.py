"""Datasets that need no files."""

from toolkit.datasets._memory._dummy import DummyDataset, DummyDatasetMultipleDataKeys
from toolkit.datasets._memory._generating import GeneratingDataset
from toolkit.datasets._memory._map import MapDataset
from toolkit.datasets._memory._static import StaticDataset
from toolkit.datasets._memory._task12ax import Task12AXDataset

__all__ = [
    "DummyDataset",
    "DummyDatasetMultipleDataKeys",
    "GeneratingDataset",
    "MapDataset",
    "StaticDataset",
    "Task12AXDataset",
]
