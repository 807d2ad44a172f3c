"""Datasets that need no files."""

from toolkit.datasets._memory._map import MapDataset

__all__ = ["MapDataset"]
