"""The `toolkit` command: arguments in, a library call, output."""

from toolkit.cli._app import main

__all__ = ["main"]
