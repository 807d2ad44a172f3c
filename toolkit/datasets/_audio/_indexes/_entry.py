"""What every kind of index says of an utterance."""

import math
from typing import NamedTuple

from toolkit.datasets._audio._decoding import Span
from toolkit.datasets._base._errors import DataError

_MOST_SECONDS = 1e7


class Entry(NamedTuple):
    """An utterance, and the line that lists it. What the index leaves out is None or 0.

    Attributes:
        source: A path or URL, `PATH:OFFSET` in a Kaldi archive, or a command that ends in "|".
        partial_text: The text is of more audio than the span.
    """

    tag: str
    line: int
    source: str
    span: Span
    text: str | None
    speaker: str | None
    rate: int = 0
    partial_text: bool = False


class Index(NamedTuple):
    """The entries of one file.

    Attributes:
        folders: Where relative sources start, by the format's custom and otherwise.
    """

    file: str
    entries: list[Entry]
    folders: tuple[str, str]


def seconds(value: object, name: str) -> float:
    """Return a time that an index gives as a number, or as the text of one."""
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < _MOST_SECONDS:
        raise DataError(f"expected {name} in seconds, such as 1.25; found {value!r:.100}.")
    return number
