"""Reading JSONL and CSV, a block at a time, into Arrow's record batches.

Python's own parsers do the reading. Arrow's guess dates in text, fill up objects with each other's
keys, let a stray quote swallow rows, and cannot tell the line of a mistake.
"""

import dataclasses
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes import PinnedFile
from toolkit.datasets._bytes._compression import UNPACKING_ERRORS, unpacker_of

Row = TypeVar("Row")

_LONGEST_LINE = 1 << 26
_BLOCK_CHARACTERS = 1 << 22
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclasses.dataclass(frozen=True)
class Request:
    """All that the conversion of a file depends on, beside its content.

    Attributes:
        columns: Those to keep, or None for all.
        texts: Columns of a CSV file that are text, whatever they look like.
    """

    columns: Sequence[str] | None
    texts: Sequence[str] = ()
    delimiter: str | None = None
    quote: str | None = '"'


class Lines:
    """The lines of a file that may be compressed, each ending in "\\n" but perhaps the last.

    Attributes:
        number: Of the latest line, from 1.
    """

    def __init__(self, file: PinnedFile) -> None:
        self.file = file
        self.number = 0
        self._characters = 0

    def __iter__(self) -> Iterator[str]:
        (start,) = self.file.read_ranges([0], [min(self.file.size, 10)])
        opener = unpacker_of(start) or io.FileIO
        with io.TextIOWrapper(opener(self.file.path), "utf-8-sig", "surrogateescape") as text:
            while line := self._read(text):
                yield line

    def blocks(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Group what is made from these lines into blocks of a few megabytes."""
        block, end = [], _BLOCK_CHARACTERS
        for row in rows:
            block.append(row)
            if self._characters > end:
                yield block
                block, end = [], self._characters + _BLOCK_CHARACTERS
        if block:
            yield block

    def error(self, problem: str, line: int | None = None, **place: Any) -> DataError:
        place |= {"dataset": self.file.dataset, "file": self.file.name}
        return DataError(problem, line=line or self.number, **place)

    def _read(self, text: io.TextIOWrapper) -> str:
        try:
            line = text.readline(_LONGEST_LINE)
        except UNPACKING_ERRORS as error:
            problem = f"the data is truncated or damaged ({error}). Copy the file again."
            raise self.error(problem, self.number + 1) from None
        self.number += bool(line)
        self._characters += len(line)
        if len(line) == _LONGEST_LINE:
            raise self.error(f"expected lines of less than {_LONGEST_LINE:,} characters.")
        if not line.isascii() and (odd := _UNDECODED.search(line)):
            byte = ord(odd[0]) - 0xDC00
            problem = f"expected UTF-8 text, found the byte 0x{byte:02x}. Save the file as UTF-8."
            raise self.error(problem)
        if "\0" in line and self.number == 1:
            raise self.error("expected UTF-8 text, found a zero byte. Save the file as UTF-8.")
        return line.removeprefix("\ufeff")  # Where files were joined with `cat`.
