"""Crash reports with the values of the failing statement."""

from toolkit.diagnostics._capture import capture
from toolkit.diagnostics._context import context
from toolkit.diagnostics._report import Report

__all__ = ["Report", "capture", "context"]
