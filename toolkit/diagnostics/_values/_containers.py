"""Summaries of lists, dicts and their kin, read through the built-in base class."""

from __future__ import annotations

import itertools
import time

from toolkit.diagnostics._values import _static as static
from toolkit.diagnostics._values._summary import LEAST_ROOM, Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_MOST_ITEMS_SEARCHED = 2000
_SECONDS_TO_SEARCH = 0.3


def sequence(base: Any, brackets: str, out: Summarizer, value: Any, room: int) -> str:
    count = base.__len__(value)
    if base is set and not count:
        return f"{static.class_name(value)}()"
    items = list(itertools.islice(base.__iter__(value), room // 3 + 1))
    # In ("password", x) and ["--password", x], one item names the next.
    is_pair = count == 2 and base is tuple
    names = [one if type(one) is str and (is_pair or one[:2] == "--") else None for one in items]
    pairs = (("", name, one) for name, one in zip([None, *names], items, strict=False))
    inside = out.listing(pairs, count, room) + ("," if count == 1 and base is tuple else "")
    text = _named(value, base, f"{brackets[0]}{inside}{brackets[1]}")
    return text + _remainder(out, inside, enumerate(base.__iter__(value)), count)


def view(out: Summarizer, value: Any, room: int) -> str:
    builtin = static.type_field(type(value), "__mro__")[-2]
    return sequence(builtin, "[]", out, value, room)


def dictionary(out: Summarizer, value: Any, room: int) -> str:
    count = dict.__len__(value)
    inside = _entries(out, dict.items(value), count, room)
    return _named(value, dict, f"{{{inside}}}") + _remainder(out, inside, dict.items(value), count)


def environment(out: Summarizer, value: Any, room: int) -> str:
    return f"environ({out.text(dict(value), room)})"


def wrapper(out: Summarizer, value: Any, room: int) -> str:
    return f"{static.class_name(value)}({out.text(static.attribute(value, 'data'), room)})"


def arrays_by_key(out: Summarizer, value: Any, room: int) -> str:
    tag = static.attribute(value, "tag")
    label = f"{out.text(tag)}, " if type(tag) is str else ""
    inside = _entries(out, value.items(), len(value), room * 2)
    return f"{static.class_name(value)}({label}{{{inside}}})"


def _entries(out: Summarizer, items: Iterable[tuple[Any, Any]], count: int, room: int) -> str:
    first = list(itertools.islice(items, room // 6 + 1))
    pairs = ((f"{out.text(key, room // 4)}: ", key, one) for key, one in first)
    return out.listing(pairs, count, room)


def _named(value: object, base: type, text: str) -> str:
    is_literal = type(value) is base and base in (list, tuple, dict, set)
    return text if is_literal else f"{static.class_name(value)}({text})"


def _remainder(out: Summarizer, shown: str, items: Iterable[tuple[Any, Any]], count: int) -> str:
    """Of a container that was cut short, give the size, and the first items that hold a NaN."""
    if not shown.endswith("..."):
        return ""
    keys: list[str] = []
    if out.depth == 1 and not out.reading.in_outer_frame:
        deadline = time.monotonic() + min(_SECONDS_TO_SEARCH, out.guard.seconds_left() / 4)
        for key, one in list(itertools.islice(items, _MOST_ITEMS_SEARCHED)):
            if len(keys) > 3 or time.monotonic() > deadline:
                break
            if out.holds_nan(one):
                keys.append(f"[{out.text(key, LEAST_ROOM)}]" if len(keys) < 3 else "...")
    nans = f"; NaN in {', '.join(keys)}" if keys else ""
    return f" ({count:,} item{'s' if count != 1 else ''}{nans})"
