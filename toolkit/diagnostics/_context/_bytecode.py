"""The one place that reads bytecode: what a frame was doing to a loop's generator.

When an exception leaves a `for` loop, Python closes the generator just as it does after a `break`,
and offers no way to tell which it was. The source could, but it may be gone or edited hours into a
run. Instructions change between versions, so `check` tries these rules on the running one.
"""

from __future__ import annotations

import functools
import opcode
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, FrameType


class Mark:
    """Where a frame stood. The frame itself is not kept, since it would keep its tensors alive."""

    __slots__ = ("code", "frame_id", "instruction", "line")

    def __init__(self, frame: FrameType) -> None:
        self.frame_id, self.code = id(frame), frame.f_code
        self.instruction, self.line = frame.f_lasti, frame.f_lineno or 0

    def takes_next_item(self) -> bool:
        """Tell whether a `for` is asking for an item, as against a call of `next`."""
        return _operation(self.code, self.instruction) == "FOR_ITER"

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
def check() -> None:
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
        print(
            f"toolkit: on Python {sys.version.split()[0]}, a crash in a loop cannot always be told "
            "from a `break`, so a report may lack its batch. Upgrade the toolkit.",
            file=sys.stderr,
        )
