"""Which of the blocks and loops belong to an exception, or to a thread."""

from __future__ import annotations

import _thread
import ast
import os

from toolkit._errors import attributes_of
from toolkit.diagnostics._context import _layers
from toolkit.diagnostics._context._layers import Layer, Loop
from toolkit.diagnostics._source._files import SourceChanged, source_of
from toolkit.diagnostics._source._frames import LiveFrame, frames_of_stack, frames_of_traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from types import FrameType

    from toolkit.diagnostics._context._bytecode import Mark


def loops_of(error: BaseException) -> list[Mapping[str, object]]:
    """Describe the loops in which this exception or one of its causes arose, outermost first."""
    layers: set[Layer] = set()
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        layers.update(layers_of_error(link, frames_of_traceback(link.__traceback__)))
        link = link.__context__ if link.__cause__ is None else link.__cause__
    ordered = sorted(layers, key=lambda layer: layer.order)
    return [layer.describe() for layer in ordered if isinstance(layer, Loop)]


def layers_of_error(error: BaseException, frames: list[LiveFrame]) -> list[Layer]:
    """Return the blocks that the exception left or is still in, and the loops that it broke."""
    passed = attributes_of(error).get(_layers.ATTRIBUTE, [])
    blocks = [layer for layer in _layers.entered.get() if id(layer) in _layers.open_layers]
    if frames:  # A traceback starts at the frame that caught it; the loop may be further out.
        frames = frames_of_stack(frames[0].frame.f_back) + frames
    return [*passed, *blocks, *_loops(_thread.get_ident(), frames)]


def layers_of_thread(thread: int, frames: list[LiveFrame]) -> list[Layer]:
    layers = list(_layers.open_layers.values())
    blocks = [one for one in layers if one.thread == thread and not isinstance(one, Loop)]
    return [*blocks, *(loop for loop in _loops(thread, frames) if not loop.closed_by)]


def _loops(thread: int, frames: list[LiveFrame]) -> list[Loop]:
    loops = [
        layer
        for layer in [*_layers.closed_loops, *_layers.open_layers.values()]
        if isinstance(layer, Loop) and (layer.thread, layer.process) == (thread, os.getpid())
    ]
    return [
        loop
        for loop in loops
        if (_closed_by_failure(loop, frames) if loop.closed_by else _in_use(loop, frames))
    ]


def _find(mark: Mark, frames: list[LiveFrame]) -> list[LiveFrame]:
    """A frame that raises an exception again is in its traceback more than once."""
    return [live for live in frames if id(live.frame) == mark.frame_id and live.code is mark.code]


def _closed_by_failure(loop: Loop, frames: list[LiveFrame]) -> bool:
    """An exception closes a frame's loops while that is still at the instruction that failed."""
    for mark in loop.closed_by:
        if found := _find(mark, frames):
            if any(live.instruction == mark.instruction for live in found):
                return True
            # If the loop's body has a `finally` or an `except`, the frame has run that since.
            return mark.raises_again() and _in_use(loop, frames)
    return False


def _in_use(loop: Loop, frames: list[LiveFrame]) -> bool:
    """A suspended generator is in use, unless the `for` that started it has been left."""
    if not loop.started_by:
        return True
    mark = loop.started_by[-1]
    if not mark.takes_next_item():
        # Driven by `next`, it counts as in use for as long as it lives. The exception is
        # `sum(... for batch in loader)`, which an old traceback may keep alive long after.
        is_expression = any(one.code.co_name == "<genexpr>" for one in loop.started_by)
        return not is_expression or bool(_find(mark, frames))
    for live in _find(mark, frames):
        started, around = _for_loops(live.frame, mark.line), _for_loops(live.frame, live.line)
        if not started:
            return True
        # A second loop may go on with the iterator that the first one left.
        if any(one is started[-1] or _iterated(one) & _iterated(started[-1]) for one in around):
            return True
    return False


def _for_loops(frame: FrameType, line: int) -> list[ast.For]:
    try:
        source = source_of(frame)
    except SourceChanged:
        return []
    path = source.path_to(frame.f_code, line) if source else []
    return [n for n in path if isinstance(n, ast.For) and line <= (n.body[-1].end_lineno or line)]


def _iterated(loop: ast.For) -> set[str]:
    """Name the variables that a loop takes its items from."""
    node = loop.iter
    while isinstance(node, ast.Call) and node.args:
        node = node.args[0]
    return {ast.unparse(node)} if isinstance(node, ast.Name | ast.Attribute) else set()
