"""The transcriptions in a Bliss XML corpus."""

import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO
from xml.etree import ElementTree

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes import FilePath

HEAD_BYTES = 4096

_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<corpus[\s>/]")
_SEGMENTS_PER_BLOCK = 10_000


def is_bliss(head: bytes) -> bool:
    """Whether a file that starts with `head` is XML with the root `corpus`."""
    return _START.match(head) is not None


def read_bliss_blocks(source: BinaryIO, *, dataset: str | None, file: FilePath) -> Iterator[bytes]:
    """Yield blocks of UTF-8 with one line per segment."""
    lines = _transcriptions(source, dataset, file)
    while block := "".join(itertools.islice(lines, _SEGMENTS_PER_BLOCK)):
        yield block.encode()


def _transcriptions(source: BinaryIO, dataset: str | None, file: FilePath) -> Iterator[str]:
    try:
        for _, element in ElementTree.iterparse(source):
            if element.tag == "segment":
                text = element.findtext("orth")
                if text is None:
                    problem = f"expected <orth> in the segment {element.attrib}, found none."
                    raise DataError(problem, dataset=dataset, file=file)
                yield " ".join(text.split()) + "\n"
            if element.tag == "include":
                problem = "<include> is not followed. List the included files in corpus_file."
                raise DataError(problem, dataset=dataset, file=file)
            if element.tag in ("segment", "recording"):
                element.clear()
    except ElementTree.ParseError as error:
        problem = f"expected a Bliss corpus, found XML that is damaged or truncated ({error})."
        raise DataError(problem, dataset=dataset, file=file, line=error.position[0]) from None
