"""Facts about what the program is doing, and which of them belong to an exception or a thread."""

from __future__ import annotations

import _thread
import ast
import os

from toolkit.diagnostics._capture._stack import Place, places_of_stack, places_of_traceback
from toolkit.diagnostics._capture._versions import SourceChanged, source_of
from toolkit.diagnostics._context import _layers
from toolkit.diagnostics._context._layers import Block, Layer, Loop
from toolkit.diagnostics._values._static import instance_dict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from types import FrameType

    from toolkit.diagnostics._context._layers import Describe, Mark


def context(**facts: object) -> Block:
    """Return a context manager that shows `facts` in any report from inside it."""
    return Block(lambda: facts)


def loop_context(describe: Describe) -> Loop:
    """For a generator: show `describe()` in a report from it, or from the loop that consumes it.

    An exception in the consumer's loop never passes through the generator, which is only closed
    or left suspended. `describe` is called when a report is made, and may be kept after the loop.
    """
    return Loop(describe)


def loops_of(error: BaseException) -> list[Mapping[str, object]]:
    """Describe the loops in which this exception or one of its causes arose, outermost first."""
    layers: set[Layer] = set()
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        layers.update(layers_of_error(link, places_of_traceback(link.__traceback__)))
        link = link.__context__ if link.__cause__ is None else link.__cause__
    ordered = sorted(layers, key=lambda layer: layer.order)
    return [layer.describe() for layer in ordered if isinstance(layer, Loop)]


def layers_of_error(error: BaseException, places: list[Place]) -> list[Layer]:
    """Return the blocks that the exception left or is still in, and the loops that it broke."""
    passed = instance_dict(error).get(_layers.ATTRIBUTE, [])
    blocks = [layer for layer in _layers.entered.get() if id(layer) in _layers.open_layers]
    if places:  # A traceback starts at the frame that caught it; the loop may be further out.
        places = places_of_stack(places[0][0].f_back) + places
    return [*passed, *blocks, *_loops(_thread.get_ident(), places)]


def layers_of_thread(thread: int, places: list[Place]) -> list[Layer]:
    layers = list(_layers.open_layers.values())
    blocks = [one for one in layers if one.thread == thread and not isinstance(one, Loop)]
    return [*blocks, *(loop for loop in _loops(thread, places) if not loop.closed_by)]


def _loops(thread: int, places: list[Place]) -> list[Loop]:
    loops = [
        layer
        for layer in [*_layers.closed_loops, *_layers.open_layers.values()]
        if isinstance(layer, Loop) and (layer.thread, layer.process) == (thread, os.getpid())
    ]
    return [
        loop
        for loop in loops
        if (_closed_by_failure(loop, places) if loop.closed_by else _in_use(loop, places))
    ]


def _find(mark: Mark, places: list[Place]) -> list[Place]:
    """A frame that raises an exception again is in its traceback more than once."""
    return [place for place in places if id(place[0]) == mark[0] and place[0].f_code is mark[1]]


def _closed_by_failure(loop: Loop, places: list[Place]) -> bool:
    """A frame drops its iterators while it is still at the instruction that failed."""
    for mark in loop.closed_by:
        if found := _find(mark, places):
            if any(instruction == mark[2] for _, instruction, _ in found):
                return True
            # After a `finally` or an `except` in the loop's body, it is at the end of that.
            raised_again = _layers.operation_at(mark) in ("RERAISE", "RAISE_VARARGS")
            return raised_again and _in_use(loop, places)
    return False


def _in_use(loop: Loop, places: list[Place]) -> bool:
    """A suspended generator is in use, unless the `for` that started it has been left."""
    if not loop.started_by:
        return True
    mark = loop.started_by[-1]
    if _layers.operation_at(mark) != "FOR_ITER":
        # Driven by `next`, there is no telling when the program is done with it. But the
        # generator of `sum(... for batch in loader)` is left only in an old traceback.
        is_expression = any(code.co_name == "<genexpr>" for _, code, _, _ in loop.started_by)
        return not is_expression or bool(_find(mark, places))
    for frame, _, line in _find(mark, places):
        started, around = _for_loops(frame, mark[3]), _for_loops(frame, line)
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
