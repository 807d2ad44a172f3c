"""Configs, registries, datasets and crash reports for machine-learning experiments."""

from toolkit._errors import ToolkitError

__all__ = ["ToolkitError"]
