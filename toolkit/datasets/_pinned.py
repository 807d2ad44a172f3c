"""Moved to `_bytes`."""

from toolkit.datasets._bytes import *  # noqa: F403
