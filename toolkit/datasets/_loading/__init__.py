"""Batches of an epoch."""

from toolkit.datasets._loading import _stopgap  # noqa: F401
