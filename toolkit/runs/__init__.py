"""One run's folder: its config, metrics, checkpoints and crash."""

from toolkit.runs._lifecycle import current, start
from toolkit.runs._run import Run

__all__ = ["Run", "current", "start"]
