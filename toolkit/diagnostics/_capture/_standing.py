"""Reports of a thread that stands still, as if it had raised an exception where it stands."""

from __future__ import annotations

import sys

from toolkit.diagnostics._capture._capture import capture_stacks, capture_summaries
from toolkit.diagnostics._model._options import Options
from toolkit.diagnostics._report import Report
from toolkit.diagnostics._source._frames import frames_of_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType


def capture_standing(error: BaseException, thread: int, frame: FrameType | None) -> Report:
    """Describe another thread of this process from `frame` outwards, without reading any device."""
    options = Options({"clear_frames": False})
    frames = frames_of_stack(frame or sys._current_frames().get(thread))
    (record,) = capture_stacks([(thread, frames)], options, fold=options.fold)
    record["type"], record["message"] = type(error).__name__, str(error)
    return Report([record])


def capture_lines(error: BaseException, stack: Sequence[tuple[str, int, str, str]]) -> Report:
    """Describe a stack of which only each file, line, function and source text are known."""
    record = capture_summaries(stack, Options({}))
    record["type"], record["message"] = type(error).__name__, str(error)
    return Report([record])
