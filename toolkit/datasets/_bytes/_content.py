"""Reading users' data files as they save them. Nothing in such a file is ever run.

Any of them may be gzipped. Text is UTF-8, with or without a BOM, and with any kind of line end.
"""

import ast
import contextlib
import gzip
import io
import json
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes._paths import FilePath, has_suffix, is_url
from toolkit.datasets._bytes._pinned import PinnedFile, explaining, require_path

GZIP_MAGIC = b"\x1f\x8b"

# Where a Python literal and JSON commonly differ: strings, and a comma before a closing bracket.
_NOT_JSON = re.compile(r"""'(?:[^'\\\n]+|\\.)*+'|"(?:[^"\\\n]+|\\.)*+"|,(?=\s*[]}])""")

# Python refuses an indented first line.
_INDENTATION = re.compile(r"^[ \t]*(?=\S)", re.MULTILINE)


def open_file(path: FilePath, *, dataset: str | None) -> io.BufferedReader:
    """Open a file's bytes as they are stored, or say why that cannot be done."""
    require_path(path, dataset=dataset)
    if is_url(path):
        pinned = PinnedFile(path, dataset=dataset)
        return open(pinned.path, "rb")
    with explaining(path, dataset=dataset):
        return open(os.path.expanduser(path), "rb")


@contextlib.contextmanager
def open_unzipped(path: FilePath, *, dataset: str | None) -> Iterator[BinaryIO]:
    """Open a file that may be gzipped."""
    with open_file(path, dataset=dataset) as file:
        try:
            zipped = file.peek(2).startswith(GZIP_MAGIC)
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            problem = f"the gzip data is truncated or damaged ({error}). Copy the file again."
            raise DataError(problem, dataset=dataset, file=path) from None


def read_bytes(path: FilePath, *, dataset: str | None) -> bytes:
    """Return a file's content, unzipped."""
    with open_unzipped(path, dataset=dataset) as file:
        return file.read()


def decode(content: bytes, *, dataset: str | None, file: FilePath, first_line: int = 1) -> str:
    """Decode what starts at line `first_line` of `file`, with "\\n" for every line end."""
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        found = error.object[error.start]
        raise DataError(
            f"expected UTF-8 text, found the byte 0x{found:02x}. Save the file as UTF-8.",
            dataset=dataset,
            file=file,
            line=first_line + error.object.count(b"\n", 0, error.start),
        ) from None


def read_text(path: FilePath, *, dataset: str | None) -> str:
    """Return a file's text, with "\\n" for every line end."""
    return decode(read_bytes(path, dataset=dataset), dataset=dataset, file=path)


def read_numbered_lines(path: FilePath, *, dataset: str | None) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, each after its number."""
    lines = map(str.strip, read_text(path, dataset=dataset).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def read_lines(path: FilePath, *, dataset: str | None) -> list[str]:
    """Return the lines that are not blank, stripped."""
    return list(filter(None, map(str.strip, read_text(path, dataset=dataset).split("\n"))))


def read_tag_list(path: FilePath, *, dataset: str | None) -> list[str]:
    """Return the tags in a text file of one per line, or in a pickled list."""
    if not has_suffix(path, ".pkl"):
        return read_lines(path, dataset=dataset)
    tags = read_plain_pickle(path, dataset=dataset)
    if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
        problem = f"expected a list of tags, found {tags!r:.100}."
        raise DataError(problem, dataset=dataset, file=path)
    return list(tags)


def read_literal(path: FilePath, *, dataset: str | None) -> Any:
    """Return the value in a file that holds a Python literal or JSON."""
    return parse_literal(read_text(path, dataset=dataset), dataset=dataset, file=path)


def parse_literal(text: str, *, dataset: str | None, file: FilePath) -> Any:
    """Return the value of a Python literal or of JSON, which was read from `file`."""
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


def read_plain_pickle(path: FilePath, *, dataset: str | None) -> Any:
    """Return the content of a pickle that holds only plain containers, strings and numbers."""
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
