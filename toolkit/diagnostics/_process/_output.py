"""Writing to a stream that may be closed, replaced, or limited to ASCII."""

from __future__ import annotations

import contextlib
import os
import sys

from toolkit.diagnostics._report import Report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TextIO


def print_report(report: Report, file: TextIO | None = None) -> None:
    """Write a report to `file` or stderr, in colour on a terminal."""
    write(report.text, file)


def write(
    render: Callable[[bool], str], file: TextIO | None = None, color: bool | None = None
) -> None:
    """Write `render(color)`. If `sys.stderr` takes no text, the process's real stderr gets it."""
    if file is not None:
        _write_to(file, render, color)
        return
    with contextlib.suppress(Exception):
        sys.stdout.flush()  # In a log that has both streams, the report comes last.
    for stream in (sys.stderr, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(Exception):
                _write_to(stream, render, color)
                return
    with contextlib.suppress(OSError):
        os.write(2, render(False).encode())


def _write_to(stream: TextIO, render: Callable[[bool], str], color: bool | None) -> None:
    text = render(wants_color(stream) if color is None else color)
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        encoding = getattr(stream, "encoding", None) or error.encoding
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    with contextlib.suppress(AttributeError):
        stream.flush()


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() is True
    except Exception:
        return False


def wants_color(stream: TextIO | None) -> bool:
    refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not refused and is_terminal(stream)
