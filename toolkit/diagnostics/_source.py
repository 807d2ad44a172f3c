"""Finding the statement that a frame is running, in source that may have changed since."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import time
import types

from toolkit.diagnostics._expressions import Chain, chains_in, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from toolkit.diagnostics._schema import Line

    # First line, last line, and the UTF-8 offsets into them.
    Span = tuple[int, int, int, int]

_MOST_LINES = 40
_MOST_COLUMNS = 300
_MOST_CHARACTERS_PARSED = 1_000_000
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_END_OF_LINE = 1 << 30

# The process is at least as old as the CPU time that it has used.
_STARTED = time.time() - time.thread_time()


class SourceChanged(Exception):
    """The file no longer holds the code that is running."""


class Statement:
    """A simple statement, or the header of a compound one."""

    def __init__(self, node: Any, class_name: str) -> None:
        self.node = node
        parts = list(_header_parts(node))
        self.chains: list[Chain] = chains_in(node, parts, class_name)
        self.first, self.last = _first_line(node), _last_line(node)
        if _children(node):
            ends = (getattr(one, "end_lineno", 0) for part in parts for one in walk(part))
            self.last = max([getattr(node, "lineno", self.first), *ends])


class SourceFile:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._statements: dict[Span, Statement | None] = {}

    @functools.cached_property
    def _tree(self) -> Any:
        return self._compile(ast.PyCF_ONLY_AST)

    @functools.cached_property
    def _code_objects(self) -> dict[tuple[str, int], list[types.CodeType]]:
        found: dict[tuple[str, int], list[types.CodeType]] = {}
        pending = [self._compile(0)]
        while pending:
            if isinstance(code := pending.pop(), types.CodeType):
                found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
                pending += code.co_consts
        return found

    def _compile(self, flags: int) -> object:
        text = "".join(self.lines)
        if len(text) > _MOST_CHARACTERS_PARSED:
            return None
        try:
            with _without_warnings():
                return compile(text, "<source>", "exec", flags, dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError):
            return None

    def compiles_to(self, code: types.CodeType) -> bool:
        candidates = self._code_objects.get((code.co_name, code.co_firstlineno), [])
        return any(one == code and one.co_linetable == code.co_linetable for one in candidates)

    def statement(self, span: Span) -> Statement | None:
        if span not in self._statements:
            path = self.path_to(span[0], span[2])
            classes = [node.name for node in path[:-1] if isinstance(node, ast.ClassDef)]
            found = Statement(path[-1], classes[-1] if classes else "") if path else None
            self._statements[span] = found
        return self._statements[span]

    def path_to(self, line: int, column: int = 0) -> list[Any]:
        """Return the statements around a position, outermost first."""
        path: list[Any] = []
        node = self._tree
        while children := _children(node):
            around = [one for one in children if _first_line(one) <= line <= _last_line(one)]
            # Several statements can share a line, with each other and with their header.
            begun = [one for one in around if _start(one) <= (line, column)]
            is_header_line = bool(path) and _first_line(node) == line
            if not around or (is_header_line and not begun):
                break
            node = begun[-1] if begun else around[0]
            path.append(node)
        return path

    def excerpt(self, span: Span, statement: Statement | None) -> list[Line]:
        """Return the statement's lines without their common indent, the failing part marked."""
        first, last = (statement.first, statement.last) if statement else (span[0], span[0])
        if last - first >= _MOST_LINES:
            first = max(first, min(span[0] - _MOST_LINES // 4, last - _MOST_LINES + 1))
            last = first + _MOST_LINES - 1
        texts = [text.rstrip() for text in self.lines[first - 1 : last]]
        indent = min((len(text) - len(text.lstrip()) for text in texts if text), default=0)
        return [marked_line(n, text, indent, span) for n, text in enumerate(texts, first)]


def marked_line(number: int, text: str, indent: int, span: Span) -> Line:
    start = end = 0
    if span[0] <= number <= span[1] and span[3] != _END_OF_LINE:
        start = _column(text, span[2]) if number == span[0] else len(text) - len(text.lstrip())
        end = _column(text, span[3]) if number == span[1] else len(text)
    if len(text) > _MOST_COLUMNS + indent:
        # Cut between words, so that no credential is left half recognisable.
        text = text[: max(text.rfind(" ", 0, _MOST_COLUMNS + indent), indent)] + " ..."
    start, end = (len(text[indent:column].expandtabs(4)) for column in (start, end))
    text = text[indent:].expandtabs(4)
    return {"number": number, "text": text, "mark_start": start, "mark_end": end}


def _column(text: str, offset: int) -> int:
    if text.isascii():
        return offset
    return len(text.encode(errors="replace")[:offset].decode(errors="ignore"))


def span_of(code: types.CodeType, instruction: int, line: int) -> Span:
    positions = itertools.islice(code.co_positions(), max(instruction, 0) // 2, None)
    first, last, start, end = next(positions, (None, None, None, None))
    if first != line or last is None or start is None or end is None:
        return line, line, 0, _END_OF_LINE
    return line, last, start, end


_files: dict[str, SourceFile] = {}


def source_of(frame: types.FrameType) -> SourceFile | None:
    """Return the source that a frame's code was compiled from, if there is any."""
    code = frame.f_code
    source = _read(frame)
    if code.co_filename == "<string>":  # Since 3.13, `exec` shares this name with `python -c`.
        return source if source and source.compiles_to(code) else None
    if not _touched_since_start(code.co_filename):
        return source
    if source and source.compiles_to(code):
        return source
    linecache.checkcache(code.co_filename)  # The module may have been reloaded.
    source = _read(frame)
    if source and source.compiles_to(code):
        return source
    raise SourceChanged


def _read(frame: types.FrameType) -> SourceFile | None:
    name = frame.f_code.co_filename
    try:
        lines = linecache.getlines(name, frame.f_globals)
    except ImportError:  # At shutdown, since 3.13.
        return None
    if not lines:
        return None
    source = _files.get(name)
    if source is None or source.lines is not lines:
        if len(_files) > 32:
            _files.clear()
        source = _files[name] = SourceFile(lines)
    return source


def _touched_since_start(path: str) -> bool:
    """Code that pytest or a compiler rewrote differs from its source too, in an untouched file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    return max(status.st_mtime, status.st_ctime) > _STARTED


def _without_warnings() -> contextlib.AbstractContextManager[object]:
    """A file's syntax warnings were given when it was imported."""
    try:
        import warnings
    except ImportError:  # At shutdown.
        return contextlib.nullcontext()
    return warnings.catch_warnings(action="ignore")


def _children(node: Any) -> list[Any]:
    return [child for block in _BLOCKS for child in getattr(node, block, ())]


def _header_parts(node: ast.AST) -> Iterator[ast.AST]:
    for name, value in ast.iter_fields(node):
        if name not in _BLOCKS and name != "annotation":
            values = value if isinstance(value, list) else [value]
            yield from (part for part in values if isinstance(part, ast.AST))


def _start(node: Any) -> tuple[int, int]:
    if isinstance(node, ast.match_case):
        return node.pattern.lineno, 0
    decorators = getattr(node, "decorator_list", None)
    return (decorators[0].lineno, 0) if decorators else (node.lineno, node.col_offset)


def _first_line(node: Any) -> int:
    return _start(node)[0]


def _last_line(node: Any) -> int:
    return (node.body[-1] if isinstance(node, ast.match_case) else node).end_lineno or 0
