"""One run's folder: its config, metrics, checkpoints and crash."""

from toolkit.runs._run import Run, current, start

__all__ = ["Run", "current", "start"]
