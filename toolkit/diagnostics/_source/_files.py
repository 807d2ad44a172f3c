"""Finding the source that a frame's code came from, in a file that may have changed since."""

import linecache
import os
import time
import types

from toolkit.diagnostics._source._statements import SourceFile, span_of

# The process is at least as old as the CPU time that it has used.
_STARTED = time.time() - time.thread_time()

_files: dict[str, SourceFile] = {}


class SourceChanged(Exception):
    """The file no longer holds the code that is running."""


def source_of(frame: types.FrameType) -> SourceFile | None:
    """Return the source that a frame's code was compiled from, if there is any."""
    code = frame.f_code
    source = _read(frame)
    if code.co_filename == "<string>":  # Since 3.13, `exec` shares this name with `python -c`.
        return source if source and source.compiles_to(code) else None
    if not _touched_since_start(code.co_filename):
        return source
    if source and source.compiles_to(code):
        return source
    linecache.checkcache(code.co_filename)  # The module may have been reloaded.
    source = _read(frame)
    if source and source.compiles_to(code):
        return source
    raise SourceChanged


def names_in_statement(frame: types.FrameType) -> tuple[range, set[str], set[str]]:
    """Return the lines of a frame's statement, the names that it reads and those it assigns to."""
    code, line = frame.f_code, frame.f_lineno
    source = _read(frame)
    statement = source and source.statement(code, span_of(code, frame.f_lasti, line))
    if not statement:
        return range(line, line + 1), {*code.co_varnames, *code.co_names}, set()
    return range(statement.first, statement.last + 1), *statement.names()


def _read(frame: types.FrameType) -> SourceFile | None:
    name = frame.f_code.co_filename
    try:
        lines = linecache.getlines(name, frame.f_globals)
    except ImportError:  # At shutdown, since 3.13.
        return None
    if not lines:
        return None
    source = _files.get(name)
    if source is None or source.lines is not lines:
        if len(_files) > 32:
            _files.clear()
        source = _files[name] = SourceFile(lines)
    return source


def _touched_since_start(path: str) -> bool:
    """Code that pytest or a compiler rewrote differs from its source too, in an untouched file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    return max(status.st_mtime, status.st_ctime) > _STARTED
