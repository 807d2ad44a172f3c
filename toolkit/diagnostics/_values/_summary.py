"""One line of text for any value, in bounded time and space."""

from __future__ import annotations

import itertools
import math
import re

from toolkit._secrets import HIDDEN
from toolkit.diagnostics._values import _static as static
from toolkit.diagnostics._values._arrays import Reading
from toolkit.diagnostics._values._guard import Guard, Unavailable
from toolkit.diagnostics._values._hazards import holds_lost_array
from toolkit.diagnostics._values._redaction import Redactor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    # Takes the value and the number of characters to aim for.
    Handler = Callable[["Summarizer", Any, int], str]

WIDTH = 400
LEAST_ROOM = 30  # With less than this, a container shows only its size.
SCALARS = (bool, float, complex, range, type(None), type(Ellipsis))
_NARROW, _ROOM_FOR_LONG_VALUES = 60, 6000


class Summarizer:
    """Summarises the values of one report."""

    def __init__(
        self, guard: Guard, redactor: Redactor, handler_for: Callable[[type], Handler]
    ) -> None:
        self.guard, self.redactor, self._handler_for = guard, redactor, handler_for
        self.reading = Reading(guard)
        self._handlers: dict[int, Handler] = {}
        self._done: dict[tuple[int, int, bool], tuple[object, str]] = {}
        self._with_nan: set[int] = set()
        self._open: set[int] = set()
        self._long: dict[int, int] = {}  # The length of each long variable so far, by identity.

    @property
    def depth(self) -> int:
        return len(self._open)

    def named(self, name: object, value: object, room: int = WIDTH) -> str:
        return HIDDEN if self.redactor.hides(name, value) else self.text(value, room)

    def variable(self, value: object, *, fold: bool) -> str:
        """Describe a variable; briefly, once the report has many long ones."""
        is_full = id(value) not in self._long and sum(self._long.values()) > _ROOM_FOR_LONG_VALUES
        if fold and is_full:
            return self.text(value, _NARROW)
        text = self.text(value)
        if len(text) > 2 * _NARROW:
            self._long[id(value)] = len(text)
        return text

    def text(self, value: object, room: int = WIDTH) -> str:
        """Describe a value in about `room` characters."""
        if static.is_exactly(value, SCALARS):
            return repr(value)
        if id(value) in self._open:
            return "..."
        key = id(value), room, False
        if key not in self._done:  # What was read in full also serves an outer frame.
            key = id(value), room, self.reading.in_outer_frame
        if key not in self._done:
            self._open.add(id(value))
            nans_before = self.reading.nans_seen
            try:
                text = self.handler(type(value))(self, value, room)
            except Exception:
                text = f"<{static.class_name(value)}>"
            self._open.discard(id(value))
            if self.reading.nans_seen > nans_before:
                self._with_nan.add(id(value))
            self._done[key] = value, text
        return self._done[key][1]

    def holds_nan(self, value: Any) -> bool:
        if static.is_a(value, float):
            return math.isnan(value)
        if not static.derives_from(value, "numpy.ndarray", "torch.Tensor", "jaxlib.ArrayImpl"):
            return False
        self.text(value)
        return id(value) in self._with_nan

    def foreign(self, function: Callable[[Any], object], value: object, room: int) -> str:
        """Ask the program's own code; if it fails, show what the object stores."""
        self.redactor.search(static.fields(value))
        try:
            # PyTorch's own modules print no weights, and under FSDP all of theirs may be freed.
            if not static.module_of(type(value)).startswith("torch.nn.") and holds_lost_array(
                value
            ):
                raise Unavailable("skipped")
            text = self.guard.ask(function, value)
        except Unavailable as reason:
            return f"{self.attributes(value, room)} (repr {reason})"
        text = self.redactor.by_form(text[: room + 1000])
        text = re.sub(r" at 0x[0-9a-fA-F]{8,}", "", re.sub(r"\s*\n\s*", " ", text))
        return _cut(static.without_private(text), max(room, 80))

    def listing(self, pairs: Iterable[tuple[str, object, object]], count: int, room: int) -> str:
        """Join (label, name, value) items until the room is used up."""
        parts: list[str] = []
        left = room
        # Each level gets less room than the last, which bounds the depth.
        share = room * 2 // 3 if count > 1 else room - LEAST_ROOM
        for label, name, value in pairs if room >= LEAST_ROOM else ():
            parts.append(label + self.named(name, value, share))
            left -= len(parts[-1]) + 2
            if left <= 0 or (count > 50 and len(parts) == 10 and room <= WIDTH):
                break
        return ", ".join([*parts, "..."] if len(parts) < count else parts)

    def keywords(self, named: Iterable[tuple[Any, Any]], count: int, room: int) -> str:
        pairs = list(itertools.islice(named, 100))
        return self.listing(((f"{k}=", k, v) for k, v in pairs if type(k) is str), count, room)

    def attributes(self, value: Any, room: int) -> str:
        """Describe an object by what it stores under public names."""
        stored = itertools.islice(static.fields(value).items(), 100)
        public = [(name, one) for name, one in stored if type(name) is str and name[:1] != "_"]
        inside, name = self.keywords(public, len(public), room // 3), static.class_name(value)
        return f"<{name} {inside}>" if inside.strip(".") else f"<{name}>"

    def handler(self, cls: type) -> Handler:
        if id(cls) not in self._handlers:
            self._handlers[id(cls)] = self._handler_for(cls)
        return self._handlers[id(cls)]


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[:room] + "..."
