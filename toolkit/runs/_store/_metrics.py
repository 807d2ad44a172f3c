"""`metrics.jsonl`: one flat JSON object per `log` call."""

import functools
import json
import math
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitTypeError
from toolkit._files import write_atomically
from toolkit._split_names import HELD_OUT

Row = dict[str, float]

# When a row was logged, in seconds since 1970. `time` is a name that programs log themselves.
TIME = "_time"

# Enough for the last 20,000 rows or so, and quick for a table of many long runs.
_TAIL_BYTES = 2_000_000
_REST_OF_A_NAME = rb'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+":'
# JSON has no such numbers. `float()` reads these strings, as JavaScript's `Number()` does.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

# Metrics are told apart by the words in their names.
_LOSS = re.compile(r"loss|\b(nll|cost|mse|xent|objective)\b")
_NO_LOSS = re.compile(r"\b(scale|best|min|lowest|weight|coef|time|seconds)\b")
_RATE = re.compile(r"\b(lr|learning rate)\b")
_OF_GRADIENTS = re.compile(r"\b(grad|grads|gradient|gradients|gnorm|gradnorm)\b")


def losses_among(names: Iterable[str]) -> list[str]:
    """Return the metrics that stand best for the training's loss.

    Beside `loss` itself, a part of it or a held-out one may be NaN for lack of labels.
    """
    words = {name: _words(name) for name in names}
    losses = [n for n, text in words.items() if _LOSS.search(text) and not _NO_LOSS.search(text)]
    whole = [name for name in losses if words[name] in ("loss", "train loss", "loss train")]
    return whole or [name for name in losses if not HELD_OUT.search(name)] or losses


def is_learning_rate(name: str) -> bool:
    return _RATE.search(_words(name)) is not None


def is_of_gradients(name: str) -> bool:
    """Such a value is not finite in each step that a loss scaler skips, and that is harmless."""
    return _OF_GRADIENTS.search(_words(name)) is not None and not losses_among([name])


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.lower()).strip()


def as_number(name: str, value: Any) -> float:
    """Return the Python number in a number, or in an array or tensor of one element."""
    if type(value) is float:
        return value
    shape = tuple(getattr(value, "shape", ()))
    masked = sys.modules.get("numpy.ma")  # NumPy takes 10 ms to import it on first use.
    if masked and math.prod(shape) == 1 and masked.is_masked(value):
        return math.nan  # `item()` would give whatever lies under the mask.
    number = value.item() if hasattr(value, "item") and math.prod(shape) == 1 else value
    if isinstance(number, int | float):
        return number
    if not shape and hasattr(number, "__float__"):
        return float(number)
    found = type(value).__name__ + (f" of shape {shape}; take its mean or sum" if shape else "")
    raise ToolkitTypeError(
        f"The metric {name!r} must be a number, or a 0-d array or tensor; found {found}."
    )


def to_json_value(number: float) -> float | str:
    finite = isinstance(number, int) or math.isfinite(number)
    return number if finite else _NOT_FINITE[str(number)]


def row_line(step: int, row: Row, time: float) -> str:
    """Several times as quick as `json.dumps`, and it is needed in each step."""
    line = f'{{"step": {step}'
    for name, number in row.items():
        if (type(number) is float and -math.inf < number < math.inf) or type(number) is int:
            line += f", {_quoted(name)}: {number!r}"
        else:
            line += f", {_quoted(name)}: {json.dumps(to_json_value(number))}"
    ticks = str(int(time * 1e4))
    return f"{line}}}" if TIME in row else f'{line}, "{TIME}": {ticks[:-4]}.{ticks[-4:]}}}'


class LineFile:
    """Adds each line with one write, so that a kill leaves all of it or none."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def append(self, value: object) -> None:
        self.write(json.dumps(value))

    def write(self, text: str) -> None:
        line, written = f"{text}\n".encode(), 0
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except BaseException:  # A full disk may have taken half a line.
            if 0 < written < len(line):
                os.truncate(self._path, size_of(self._path) - written)
            raise


def parse_row(line: bytes) -> Row | None:
    """Return None for a line that was cut, as by a power failure."""
    try:
        return {k: v if isinstance(v, int) else float(v) for k, v in json.loads(line).items()}
    except (ValueError, TypeError, AttributeError):
        return None


def read_rows(path: Path) -> Iterator[Row]:
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_row, file))


def read_tail(path: Path) -> bytes:
    if not (size := size_of(path)):
        return b""
    with path.open("rb") as file:
        file.seek(max(0, size - _TAIL_BYTES))
        return file.read(_TAIL_BYTES)


def last_values(path: Path) -> Row:
    """Return the latest value of each metric near the end of the file.

    To find the names is far quicker than to parse the rows, so only each name's last row is parsed.
    """
    tail = read_tail(path)
    rows: dict[int, Row | None] = {}  # By where their lines start.
    for name in _names(tail):
        start = len(tail)
        while (found := tail.rfind(name, 0, start)) >= 0:
            start = tail.rfind(b"\n", 0, found) + 1
            if start not in rows:
                end = tail.find(b"\n", found)
                rows[start] = parse_row(tail[start : end if end >= 0 else None])
            if rows[start]:
                break
    latest = {name: value for start in sorted(rows) for name, value in (rows[start] or {}).items()}
    latest.pop(TIME, None)
    # In the order of first mention, which stays the same while a run goes on.
    return dict(sorted(latest.items(), key=lambda item: tail.find(json.dumps(item[0]).encode())))


def _names(text: bytes) -> set[bytes]:
    """Return the keys in JSON text, each with its quotes and colon."""
    usual = set(re.findall(b'"' + _REST_OF_A_NAME, text[-1000:].partition(b"\n")[2]))
    # To pass over the usual ones takes a third of the time that collecting them does.
    unusual = b"(?!%b)" % b"|".join(re.escape(name[1:]) for name in usual) if usual else b""
    return usual | set(re.findall(rb'"(?<=[{, ]")' + unusual + _REST_OF_A_NAME, text))


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def set_aside(path: Path, size: int, destination: Path) -> None:
    """Move whatever follows the first `size` bytes to another file."""
    if size_of(path) > size:
        with path.open("rb") as file:
            file.seek(size)
            write_atomically(destination, file.read())
        os.truncate(path, size)


def format_number(number: float) -> str:
    return f"{number:.5g}" if isinstance(number, float) else str(number)


def format_row(row: Row) -> str:
    return " ".join(f"{name}={format_number(value)}" for name, value in row.items())
