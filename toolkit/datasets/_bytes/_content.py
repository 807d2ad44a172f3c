"""Reading users' data files as they save them. Nothing in such a file is ever run.

Any of them may be compressed. Text is UTF-8, with or without a BOM, and with any kind of line end.
"""

import ast
import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import os
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from toolkit._extras import require
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes._files import PinnedFile, open_file
from toolkit.datasets._bytes._paths import FilePath, has_suffix

LONGEST_LINE = 1 << 26
BLOCK_BYTES = 1 << 20
_LARGEST_READ_WHOLE = 1 << 32
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
# Real text and numbers shrink to a twentieth at best. A small file may do as it likes.
_HARMLESS_BYTES = 1 << 27
_HIGHEST_RATIO = 100
_BLOCK = 1 << 18

# Without a BOM, it would pass for UTF-8.
_UTF_16 = re.compile(rb"\0?([^\0]\0){6}")
# Where a Python literal and JSON commonly differ: strings, and a comma before a closing bracket.
_NOT_JSON = re.compile(r"""'(?:[^'\\\n]+|\\.)*+'|"(?:[^"\\\n]+|\\.)*+"|,(?=\s*[]}])""")
# Python refuses an indented first line.
_INDENTATION = re.compile(r"^[ \t]*(?=\S)", re.MULTILINE)


@contextlib.contextmanager
def open_unzipped(
    source: FilePath | PinnedFile, *, dataset: str | None = None
) -> Iterator[BinaryIO]:
    """Open a file that may be compressed. Damage and bombs raise a `DataError`."""
    if isinstance(source, PinnedFile):
        dataset = source.dataset
    path, name = (source.path, source.name) if isinstance(source, PinnedFile) else (source, source)
    with open_file(path, dataset=dataset) as file:
        yield unpacking(file, dataset=dataset, file=name)


def read_start(path: FilePath, size: int) -> bytes:
    """Return the first bytes of a text file, unpacked and without a BOM, to tell its format."""
    with open_unzipped(path) as file:
        return file.read(size).removeprefix(codecs.BOM_UTF8)


def read_bytes(path: FilePath, *, dataset: str | None = None) -> bytes:
    with open_unzipped(path, dataset=dataset) as file:
        if file.seekable() and (size := os.fstat(file.fileno()).st_size) > _LARGEST_READ_WHOLE:
            problem = f"expected at most {_LARGEST_READ_WHOLE:,} bytes, found {size:,}."
            raise DataError(problem, dataset=dataset, file=path)
        return file.read()


def decode(
    content: bytes, *, dataset: str | None = None, file: FilePath, first_line: int = 1
) -> str:
    """Decode what starts at line `first_line` of `file`, with "\\n" for every line end."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        content, at = error.object, error.start
    else:
        if first_line > 1 or not _UTF_16.match(content):
            return text.replace("\r\n", "\n").replace("\r", "\n")
        at = content.index(0)
    raise DataError(
        f"expected UTF-8 text, found the byte 0x{content[at]:02x}. Save the file as UTF-8.",
        dataset=dataset,
        file=file,
        line=first_line + content.count(b"\n", 0, at),
    )


def read_text(path: FilePath, *, dataset: str | None = None) -> str:
    return decode(read_bytes(path, dataset=dataset), dataset=dataset, file=path)


def line_blocks(source: BinaryIO, **place: Any) -> Iterator[tuple[int, bytes]]:
    """Yield all of `source` as blocks of whole lines, each after the number of its first line."""
    line = 1
    while block := source.read(BLOCK_BYTES):
        block += (rest := source.readline(LONGEST_LINE))
        if len(rest) == LONGEST_LINE:
            problem = f"expected lines of less than {LONGEST_LINE:,} bytes."
            raise DataError(problem, line=line + block.count(b"\n"), **place)
        yield line, block
        line += block.count(b"\n")


def each_line(path: FilePath, *, dataset: str | None = None) -> Iterator[str]:
    with open_unzipped(path, dataset=dataset) as source:
        for line, block in line_blocks(source, dataset=dataset, file=path):
            text = decode(block, dataset=dataset, file=path, first_line=line)
            # Files that were joined with `cat` keep their BOMs.
            yield from text.replace("\n\ufeff", "\n").removesuffix("\n").split("\n")


def read_numbered_lines(path: FilePath, *, dataset: str | None = None) -> Iterator[tuple[int, str]]:
    lines = map(str.strip, each_line(path, dataset=dataset))
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def read_lines(path: FilePath, *, dataset: str | None = None) -> list[str]:
    return list(filter(None, map(str.strip, each_line(path, dataset=dataset))))


def read_tag_list(path: FilePath, *, dataset: str | None = None) -> list[str]:
    if not has_suffix(path, ".pkl"):
        return read_lines(path, dataset=dataset)
    tags = read_plain_pickle(path, dataset=dataset)
    if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
        problem = f"expected a list of tags, found {tags!r:.100}."
        raise DataError(problem, dataset=dataset, file=path)
    return list(tags)


def read_literal(path: FilePath, *, dataset: str | None = None) -> Any:
    return parse_literal(read_text(path, dataset=dataset), dataset=dataset, file=path)


def parse_literal(text: str, *, dataset: str | None = None, file: FilePath) -> Any:
    if not text or text.isspace():
        raise DataError(
            "expected a dict or a list, found an empty file.", dataset=dataset, file=file
        )
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    # A syntax tree takes gigabytes for a million entries, so most literals go through JSON.
    with contextlib.suppress(ValueError, SyntaxError, RecursionError):
        return json.loads(_NOT_JSON.sub(_as_json, text), strict=False)
    try:
        return ast.literal_eval(_INDENTATION.sub("", text.rstrip(), count=1))
    except SyntaxError as error:
        line, found = error.lineno or None, f"a syntax error ({error.msg})"
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        place = re.search(r"on line (\d+)", str(error))
        line, found = int(place[1]) if place else None, "an expression. It is never run"
    raise DataError(
        f"expected a Python literal of dicts, lists, strings and numbers, found {found}.",
        dataset=dataset,
        file=file,
        line=line,
    )


def _as_json(match: re.Match[str]) -> str:
    token = match[0]
    if token == ",":
        return ""
    if "\\" in token:
        return json.dumps(ast.literal_eval(token))
    return '"' + token[1:-1].replace('"', '\\"') + '"'


class _PlainUnpickler(pickle.Unpickler):
    """Loads no class: the standard library's kinds of dict come back as plain ones."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict" | "Counter":
                return dict
            case "collections", "defaultdict":
                return lambda factory=None: {}
            case "builtins" | "__builtin__", "int" | "long" | "list":
                return None  # A defaultdict's factory, which is not needed.
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never loaded")


def read_plain_pickle(path: FilePath, *, dataset: str | None = None) -> Any:
    content = io.BytesIO(read_bytes(path, dataset=dataset))
    try:
        # The encoding is that of Python 2's strings, which old vocabularies hold.
        return _PlainUnpickler(content, encoding="utf-8").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(
            f"expected a pickle of plain containers, strings and numbers ({error}). "
            "Save it again from a plain dict or list.",
            dataset=dataset,
            file=path,
        ) from None


def is_compressed(start: bytes) -> bool:
    """Go by how data starts, not by its name: a server may have unpacked a NAME.gz on the way."""
    return any(re.match(magic, start) for magic in _OPENERS)


def unpacking(file: io.BufferedReader, /, *, limited: bool = True, **place: Any) -> BinaryIO:
    """Return a file's content as a stream, which raises a `DataError` at `place` if it is damaged.

    Args:
        limited: Refuse a bomb. Without it, the caller must know where the content ends.
    """
    start = file.peek(10)
    for magic, opener in _OPENERS.items():
        if re.match(magic, start):
            return io.BufferedReader(_Unpacked(file, opener(file), limited, place), _BLOCK)
    return file


def unpack(content: bytes) -> bytes:
    return unpacking(io.BufferedReader(io.BytesIO(content))).read()


def require_no_bomb(unpacked: int, packed: int, **place: Any) -> None:
    if unpacked > max(_HARMLESS_BYTES, _HIGHEST_RATIO * packed):
        raise DataError(
            f"expected data that unpacks to at most {_HIGHEST_RATIO} times its size, found "
            f"{packed:,} bytes that become {unpacked:,}. If that is right, store it uncompressed.",
            **place,
        )


class _Unpacked(io.RawIOBase):
    def __init__(self, file: BinaryIO, stream: Any, limited: bool, place: dict[str, Any]) -> None:
        self._file, self._stream, self._limited, self._place = file, stream, limited, place
        self._size = 0

    def readable(self) -> bool:
        return True

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(_BLOCK), b""))

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _next(self, size: int) -> bytes:
        try:
            content: bytes = self._stream.read(size)
        except _DAMAGE as error:
            problem = f"the compressed data is truncated or damaged ({error}). Copy the file again."
            raise DataError(problem, **self._place) from None
        self._size += len(content)
        if self._limited and self._size > _HARMLESS_BYTES:
            require_no_bomb(self._size, self._file.tell(), **self._place)
        return content


def _open_zstd(file: Any) -> Any:
    return require("pyarrow", purpose="Reading zstd").input_stream(file, compression="zstd")


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": _open_zstd,  # The second is how pzstd starts.
}
