"""The frames of a traceback or a stack, and whose code they run."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import sys
import types

_TOOLKIT = sys.modules["toolkit"].__path__[0] + os.sep
_STANDARD_LIBRARY = os.path.dirname(collections.__path__[0]) + os.sep
_RUNNER = os.path.join(_TOOLKIT, "diagnostics", "__main__.py")


class LiveFrame:
    """A frame with where it stood, which for a traceback is not where it is now."""

    __slots__ = ("code", "frame", "instruction", "line")

    def __init__(self, frame: types.FrameType, instruction: int, line: int | None) -> None:
        self.frame, self.code = frame, frame.f_code
        self.instruction, self.line = instruction, line or 0


def frames_of_traceback(traceback: types.TracebackType | None) -> list[LiveFrame]:
    frames = []
    while traceback:
        frames.append(LiveFrame(traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _without_runner(frames)


def frames_of_stack(frame: types.FrameType | None) -> list[LiveFrame]:
    frames = []
    while frame:
        frames.append(LiveFrame(frame, frame.f_lasti, frame.f_lineno))
        frame = frame.f_back
    return _without_runner(frames[::-1])


def _without_runner(frames: list[LiveFrame]) -> list[LiveFrame]:
    """Under `python -m toolkit.diagnostics`, the stack starts where the program's does."""
    files = [live.code.co_filename for live in frames[:10]]
    launch = list(itertools.takewhile(lambda file: file in (_RUNNER, "<frozen runpy>"), files))
    return frames[len(launch) :] if _RUNNER in launch else frames


@functools.lru_cache(maxsize=1024)
def library_of(file: str) -> str:
    """Name the package that a file belongs to, or return "" for the user's own code."""
    if file.startswith(_TOOLKIT):
        return "toolkit"
    if match := re.match(r"<frozen (\w+)|.*[/\\](?:site|dist)-packages[/\\](\w+)", file):
        return match[1] or match[2]
    if file.startswith(_STANDARD_LIBRARY):
        return file.removeprefix(_STANDARD_LIBRARY).split(os.sep)[0].removesuffix(".py")
    return ""
