"""Turning live frames into a report: the only place that touches a user's objects."""

import linecache
import re
import reprlib
import traceback
from types import FrameType

from toolkit.diagnostics._context import facts_of
from toolkit.diagnostics._report import Frame, Report


def capture(error: BaseException) -> Report:
    """Describe an exception, with the values that each frame's statement uses."""
    frames = [_frame(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    facts = {name: repr(value) for name, value in facts_of(error).items()}
    return Report(type(error).__name__, str(error), getattr(error, "__notes__", []), frames, facts)


def _frame(frame: FrameType, line: int) -> Frame:
    code = frame.f_code
    source = linecache.getline(code.co_filename, line).strip()
    names = [name for name in re.findall(r"\w+", source) if name in frame.f_locals]
    variables = {name: reprlib.repr(frame.f_locals[name]) for name in names}
    return Frame(code.co_filename, line, code.co_qualname, source, variables)
