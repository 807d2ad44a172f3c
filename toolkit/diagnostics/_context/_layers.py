"""The blocks and loops that the program is in, or that an exception has just left."""

from __future__ import annotations

import _thread
import contextvars
import itertools
import os
import sys
import time

from toolkit._errors import attributes_of
from toolkit.diagnostics._context import _bytecode
from toolkit.diagnostics._context._bytecode import Mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import CodeType, FrameType

    Describe = Callable[[], Mapping[str, object]]

ATTRIBUTE = "_toolkit_context"
_CO_GENERATOR = 0x20
_MOST_CLOSED_LOOPS = 16

_counter = itertools.count()
entered: contextvars.ContextVar[tuple[Layer, ...]] = contextvars.ContextVar("facts", default=())
open_layers: dict[int, Layer] = {}
closed_loops: list[Loop] = []
last_progress = 0.0


def mark_progress() -> None:
    """Tell the watchdog that the program is getting somewhere."""
    global last_progress
    last_progress = time.monotonic()


def progress_time() -> float:
    """Return when progress was last marked, on the monotonic clock."""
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


class Loop(Layer):
    """A generator's facts, with where it was started from and where it was closed from."""

    def __enter__(self) -> None:
        _bytecode.check()
        self.process = os.getpid()
        self.started_by = _consumers(sys._getframe(1))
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
        if self.closed_by and not self.closed_by[-1].leaves_loop():
            closed_loops[:] = [*closed_loops[1 - _MOST_CLOSED_LOOPS :], self]

    def _site(self) -> list[tuple[int, CodeType, int]]:
        return [(mark.frame_id, mark.code, mark.line) for mark in self.started_by[-1:]]


def context(**facts: object) -> Block:
    """Return a context manager that shows `facts` in any report from inside it."""
    return Block(lambda: facts)


def loop_context(describe: Describe) -> Loop:
    """For a generator: show `describe()` in a report from it, or from the loop that consumes it.

    An exception in the consumer's loop never passes through the generator, which is only closed
    or left suspended. `describe` is called when a report is made, and may be kept after the loop.
    """
    return Loop(describe)


def _consumers(generator: FrameType) -> list[Mark]:
    """Mark the frames that drive a generator: those that wrap it, up to the first that does not."""
    marks = []
    frame = generator.f_back
    while frame:
        code = frame.f_code
        marks.append(Mark(frame))
        if not (code.co_flags & _CO_GENERATOR or code.co_name in ("__next__", "__del__")):
            break
        frame = frame.f_back
    return marks
