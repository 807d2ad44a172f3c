"""What the program is in the middle of: the blocks and loops that it is in, or has just left."""

from __future__ import annotations

import _thread
import ast
import contextvars
import functools
import itertools
import opcode
import os
import sys
import time

from toolkit._errors import attributes_of, warn
from toolkit._libraries import library_of
from toolkit.diagnostics._source import (
    LiveFrame,
    SourceChanged,
    frames_of_stack,
    frames_of_traceback,
    source_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from types import CodeType, FrameType

    Describe = Callable[[], Mapping[str, object]]

ATTRIBUTE = "_toolkit_context"
_IS_LATE = "_toolkit_is_late"
_CO_GENERATOR = 0x20
_MOST_CLOSED_LOOPS = 16

_counter = itertools.count()
entered: contextvars.ContextVar[tuple[Layer, ...]] = contextvars.ContextVar("facts", default=())
open_layers: dict[int, Layer] = {}
closed_loops: list[LoopLayer] = []
last_progress = 0.0


def mark_progress() -> None:
    """Tell the watchdog that the program is getting somewhere."""
    global last_progress
    last_progress = time.monotonic()


def progress_time() -> float:
    return last_progress


class _Passed(list["Layer"]):
    """The layers that an exception has left. They stay behind if it is pickled or copied."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return list, ()


class Layer:
    """One set of facts. `order` grows inwards."""

    def __init__(self, describe: Describe) -> None:
        self.describe = describe
        self.order = self.thread = -1

    def _open(self) -> None:
        self.order, self.thread = next(_counter), _thread.get_ident()
        open_layers[id(self)] = self
        mark_progress()

    def _attach(self, error: BaseException) -> None:
        attributes = attributes_of(error)
        attributes[ATTRIBUTE] = _Passed([*attributes.get(ATTRIBUTE, ())[:100], self])


class Block(Layer):
    def __enter__(self) -> None:
        self._open()
        entered.set((*entered.get(), self))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        open_layers.pop(id(self), None)
        # `ContextVar.reset` will not do: a generator may leave blocks out of order.
        entered.set(tuple(layer for layer in entered.get() if id(layer) in open_layers))
        if error is not None:
            self._attach(error)


class LoopLayer(Layer):
    """A generator's facts, with where it was started from and where it was closed from."""

    def __enter__(self) -> None:
        _check_rules()
        self.process = os.getpid()
        self.started_by = _consumers(sys._getframe(1), through_toolkit=True)
        self._callers = {mark.frame_id: mark for mark in _callers(sys._getframe(1))}
        self.closed_by: list[Mark] = []
        self._already_handling = id(sys.exception())
        # When a loop runs again, what became of its last run no longer matters.
        closed_loops[:] = [old for old in closed_loops if old._site() != self._site()]
        self._open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if sys is None or sys.is_finalizing():
            return
        open_layers.pop(id(self), None)
        if not isinstance(error, GeneratorExit):
            if error is not None:
                self._attach(error)
            return
        handled = error.__context__
        while isinstance(handled, GeneratorExit):
            handled = handled.__context__
        if handled is not None and id(handled) != self._already_handling:
            self._attach(handled)  # Closed by a `finally` or a `with` on the exception's way.
            return
        self.closed_by = _consumers(sys._getframe(1))
        if self.closed_by and self._may_have_failed_at(self.closed_by[-1]):
            closed_loops[:] = [*closed_loops[1 - _MOST_CLOSED_LOOPS :], self]

    def _may_have_failed_at(self, closer: Mark) -> bool:
        """Rule out a `break`, the garbage collector, and the return of a function that held it."""
        at_start = self._callers.get(closer.frame_id)
        if at_start is None or at_start.code is not closer.code or closer.leaves_loop():
            return False
        drove_it = any(mark.frame_id == closer.frame_id for mark in self.started_by)
        return drove_it or at_start.instruction != closer.instruction

    def _site(self) -> list[tuple[int, CodeType, int]]:
        return [(mark.frame_id, mark.code, mark.line) for mark in self.started_by[-1:]]


def context(**facts: object) -> Block:
    """Return a context manager that shows `facts` in any report from inside it."""
    return Block(lambda: facts)


def loop_context(describe: Describe) -> LoopLayer:
    """For a generator: show `describe()` in a report from it, or from the loop that consumes it.

    An exception in the consumer's loop never passes through the generator, which is only closed
    or left suspended. `describe` is called when a report is made, and may be kept after the loop.
    """
    return LoopLayer(describe)


def _callers(generator: FrameType) -> Iterator[Mark]:
    frame = generator.f_back
    while frame:
        yield Mark(frame)
        frame = frame.f_back


def _consumers(generator: FrameType, *, through_toolkit: bool = False) -> list[Mark]:
    """Mark the frames that drive a generator: those that wrap it, up to the first that does not.

    Args:
        through_toolkit: A function of ours that calls `next` only hands the item on.
    """
    marks = []
    for mark in _callers(generator):
        code = mark.code
        marks.append(mark)
        wraps = code.co_flags & _CO_GENERATOR or code.co_name in ("__next__", "__del__")
        is_ours = through_toolkit and library_of(code.co_filename) == "toolkit"
        if not wraps and (not is_ours or mark.takes_next_item()):
            break
    return marks


# Which of the blocks and loops belong to an exception, or to a thread.


def mark_as_late(error: BaseException) -> None:
    """The error is about an earlier step, so its report must not show the batches now in hand."""
    attributes_of(error)[_IS_LATE] = True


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
    return [layer.describe() for layer in ordered if isinstance(layer, LoopLayer)]


def layers_of_error(error: BaseException, frames: list[LiveFrame]) -> list[Layer]:
    """Return the blocks that the exception left or is still in, and the loops that it broke."""
    passed = attributes_of(error).get(ATTRIBUTE, [])
    blocks = [layer for layer in entered.get() if id(layer) in open_layers]
    if _IS_LATE in attributes_of(error):
        return [layer for layer in (*passed, *blocks) if not isinstance(layer, LoopLayer)]
    if frames:  # A traceback starts at the frame that caught it; the loop may be further out.
        frames = frames_of_stack(frames[0].frame.f_back) + frames
    return [*passed, *blocks, *_loops(_thread.get_ident(), frames)]


def layers_of_thread(thread: int, frames: list[LiveFrame]) -> list[Layer]:
    layers = list(open_layers.values())
    blocks = [one for one in layers if one.thread == thread and not isinstance(one, LoopLayer)]
    return [*blocks, *(loop for loop in _loops(thread, frames) if not loop.closed_by)]


def _loops(thread: int, frames: list[LiveFrame]) -> list[LoopLayer]:
    def belongs(loop: LoopLayer) -> bool:
        if loop.closed_by:  # Perhaps in another thread, whose exception a future raises again.
            return _closed_by_failure(loop, frames)
        return loop.thread == thread and _in_use(loop, frames)

    layers = [*closed_loops, *open_layers.values()]
    loops = (one for one in layers if isinstance(one, LoopLayer) and one.process == os.getpid())
    return list(filter(belongs, loops))


def _find(mark: Mark, frames: list[LiveFrame]) -> list[LiveFrame]:
    """A frame that raises an exception again is in its traceback more than once."""
    return [live for live in frames if id(live.frame) == mark.frame_id and live.code is mark.code]


def _closed_by_failure(loop: LoopLayer, frames: list[LiveFrame]) -> bool:
    """An exception closes a frame's loops while that is still at the instruction that failed."""
    for mark in loop.closed_by:
        if found := _find(mark, frames):
            if any(live.instruction == mark.instruction for live in found):
                return True
            # If the loop's body has a `finally` or an `except`, the frame has run that since.
            return mark.raises_again() and _in_use(loop, frames)
    return False


def _in_use(loop: LoopLayer, frames: list[LiveFrame]) -> bool:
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


# The one place that reads bytecode: what a frame was doing to a loop's generator.
#
# When an exception leaves a `for` loop, Python closes the generator just as it does after a
# `break`, and offers no way to tell which it was. The source could, but it may be gone or edited
# hours into a run. Instructions change between versions, so `_check_rules` tries these rules on the
# running one.


class Mark:
    """Where a frame stood. The frame itself is not kept, since it would keep its tensors alive."""

    __slots__ = ("code", "frame_id", "instruction", "line")

    def __init__(self, frame: FrameType) -> None:
        self.frame_id, self.code = id(frame), frame.f_code
        self.instruction, self.line = frame.f_lasti, frame.f_lineno or 0

    def takes_next_item(self) -> bool:
        """Tell whether a `for` is asking for an item, as against a call of `next`."""
        return _operation(self.code, self.instruction) == "FOR_ITER"

    def is_call(self) -> bool:
        return _operation(self.code, self.instruction).startswith(("CALL", "PRECALL"))

    def leaves_loop(self) -> bool:
        """Tell whether this is a `break` or a `return`."""
        return _operation(self.code, self.instruction).startswith(("POP_TOP", "POP_ITER", "RETURN"))

    def raises_again(self) -> bool:
        """Tell whether an exception is going on from the end of a `finally` or an `except`."""
        return _operation(self.code, self.instruction) in ("RERAISE", "RAISE_VARARGS")


def _operation(code: CodeType, instruction: int) -> str:
    """Once an instruction is specialised, a frame may point at the cache entries after it."""
    names = (opcode.opname[byte] for byte in code.co_code[instruction::-2])
    return next((name for name in names if name != "CACHE"), "")


@functools.cache
def _check_rules() -> None:
    """Say so, once, if this Python runs loops in a way that the rules above misread."""
    marks = []

    def items() -> Iterator[None]:
        marks.append(Mark(sys._getframe(1)))
        try:
            yield
        finally:
            marks.append(Mark(sys._getframe(1)))

    for _ in items():
        break
    try:
        for _ in items():
            try:
                raise KeyError
            finally:
                _ = None
    except KeyError:
        pass
    rules = (Mark.takes_next_item, Mark.leaves_loop, Mark.takes_next_item, Mark.raises_again)
    if len(marks) != len(rules) or not all(map(lambda rule, mark: rule(mark), rules, marks)):
        warn(
            f"On Python {sys.version.split()[0]}, a crash in a loop cannot always be told from a "
            "`break`, so a report may lack its batch. Upgrade the toolkit."
        )
