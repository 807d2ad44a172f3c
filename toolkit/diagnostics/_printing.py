"""Counterparts of the `traceback` module's functions, with variables."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import types

from toolkit._errors import ToolkitTypeError
from toolkit.diagnostics._capture import (
    capture_error,
    capture_stacks,
    capture_summaries,
    traceback_of,
)
from toolkit.diagnostics._inspection import MISSING
from toolkit.diagnostics._report import Options, Report, blank_error
from toolkit.diagnostics._source import frames_of_stack, frames_of_traceback
from toolkit.diagnostics._text import printable, render_chain, render_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from traceback import FrameSummary
    from typing import TextIO

    from toolkit.diagnostics._schema import Chain, Error

    Stack = types.TracebackType | types.FrameType | Sequence[FrameSummary] | None


def format_tb(tb: Stack = None, limit: int | None = None, **options: object) -> list[str]:
    """Return one string per frame of a traceback, a `StackSummary`, or a frame's or this stack."""
    settings = _settings(options, limit)
    record = _stack(sys._getframe(1) if tb is None else tb, settings)
    return render_stack(record, bool(settings.with_color))


def print_tb(
    tb: Stack = None, limit: int | None = None, file: TextIO | None = None, **options: object
) -> None:
    """Write what `format_tb` returns to `file` or stderr."""
    settings = _settings(options, limit)
    record = _stack(sys._getframe(1) if tb is None else tb, settings)
    write(lambda color: "".join(render_stack(record, color)), file, settings.with_color)


def format_exception(
    exc: BaseException | type[BaseException] | None,
    /,
    value: BaseException | None = MISSING,
    tb: types.TracebackType | None = MISSING,
    limit: int | None = None,
    chain: bool = True,
    **options: object,
) -> list[str]:
    """Return the report of an exception, or of `*sys.exc_info()`, as strings to join."""
    settings = _settings(options, limit, chain)
    return render_chain(_chain(exc, value, tb, settings), bool(settings.with_color))


def print_exception(
    exc: BaseException | type[BaseException] | None,
    /,
    value: BaseException | None = MISSING,
    tb: types.TracebackType | None = MISSING,
    limit: int | None = None,
    file: TextIO | None = None,
    chain: bool = True,
    **options: object,
) -> None:
    """Write what `format_exception` returns to `file` or stderr."""
    settings = _settings(options, limit, chain)
    records = _chain(exc, value, tb, settings)
    write(lambda color: "".join(render_chain(records, color)), file, settings.with_color)


def dump_threads(file: TextIO | None = None, **options: object) -> None:
    """Write the stack and context of every thread to `file` or stderr, the main thread last."""
    frames = {**sys._current_frames(), threading.get_ident(): sys._getframe(1)}
    print_threads(frames, "", file, Options(options))


def print_threads(
    frames: dict[int, types.FrameType], heading: str, file: TextIO | None, options: Options
) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    idents: Collection[int] = sorted(frames, key=lambda ident: ident != main)
    if options.limit:
        options.limit *= -1
    records = capture_stacks(
        [(ident, frames_of_stack(frames[ident])) for ident in idents], options, fold=options.fold
    )

    def render(color: bool) -> str:
        parts = [heading]
        for ident, record in reversed(list(zip(idents, records, strict=True))):
            name = printable(names.get(ident, hex(ident)))
            parts += [f"Thread {name} (most recent call last):\n", *render_stack(record, color)]
        return "".join(parts)

    write(render, file, options.with_color)


def _settings(options: dict[str, object], limit: int | None, chain: bool = True) -> Options:
    """Leave the arguments that were not given to the options of `install`."""
    if limit is not None:
        options["limit"] = limit
    if not chain:
        options["chain"] = False
    return Options(options)


def _stack(start: Stack, options: Options) -> Error:
    if isinstance(start, types.FrameType):
        frames = frames_of_stack(start)
        if options.limit:  # As in `traceback.format_stack`, it counts from the innermost frame.
            options.limit *= -1
    elif isinstance(start, types.TracebackType):
        frames = frames_of_traceback(start)
    elif isinstance(start, list | tuple) and all(map(_is_frame_summary, start)):
        return capture_summaries(start, options)
    else:
        raise ToolkitTypeError(
            f"Expected a traceback, a frame, a StackSummary or None, found {type(start).__name__}. "
            "For an exception, use format_exception or print_exception."
        )
    return capture_stacks([(None, frames)], options, fold=False)[0]


def _is_frame_summary(entry: object) -> bool:
    """`traceback` also takes (file, line, function, text) tuples."""
    return len(entry) == 4 if isinstance(entry, tuple) else hasattr(entry, "lineno")


def _chain(
    exc: object, value: BaseException | None, tb: types.TracebackType | None, options: Options
) -> Chain:
    error = exc if value is MISSING else value
    if error is None:
        return [{**blank_error(), "type": "NoneType", "message": "None"}]
    if not isinstance(error, BaseException):
        raise ToolkitTypeError(
            f"Expected an exception or the three values of sys.exc_info(), found {error!r}."
        )
    return capture_error(error, traceback_of(error) if tb is MISSING else tb, options)._chain


# Writing to a stream that may be closed, replaced, or limited to ASCII.


def print_report(report: Report, file: TextIO | None = None) -> None:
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
    if color is None:
        is_refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        color = not is_refused and is_terminal(stream)
    text = render(color)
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
