"""Finding the statement that a frame is running, and cutting it out of its file."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import types

from toolkit.diagnostics._source._references import Reference, references_in, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from toolkit.diagnostics._model._schema import Line

    # First line, last line, and the UTF-8 offsets into them.
    Span = tuple[int, int, int, int]

CO_OPTIMIZED = 1  # The flag of a function's code, as against a module's or a class's.
_MOST_LINES = 40
_MOST_COLUMNS = 300
_MOST_CHARACTERS_PARSED = 1_000_000
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_END_OF_LINE = 1 << 30


class Statement:
    """A simple statement, or the header of a compound one."""

    def __init__(self, path: list[Any], class_name: str) -> None:
        self._path, self._class_name = path, class_name
        node = path[-1]
        parts = list(_header_parts(node))
        self.references: list[Reference] = references_in(node, parts, class_name)
        self.first, self.last = _first_line(node), _last_line(node)
        if _children(node):
            ends = (getattr(one, "end_lineno", 0) for part in parts for one in walk(part))
            self.last = max([getattr(node, "lineno", self.first), *ends])

    def names(self) -> tuple[set[str], set[str]]:
        """Return the variables and attributes that it reads, and those that it assigns to."""
        node, read, assigned = self._path[-1], set[str](), set[str]()
        for one in (one for part in _header_parts(node) for one in walk(part)):
            if isinstance(one, ast.Name | ast.Attribute):
                is_read = isinstance(one.ctx, ast.Load) or isinstance(node, ast.AugAssign)
                (read if is_read else assigned).add(getattr(one, "id", None) or one.attr)  # type: ignore[union-attr]
        return read, assigned

    def is_raising(self, span: Span) -> bool:
        """Tell whether this is a `raise` that failed as a whole, not in one of its parts."""
        return type(self._path[-1]) is ast.Raise and (span[0], span[2]) == _start(self._path[-1])

    def condition(self, span: Span) -> Statement | None:
        """Return the `if` directly around this statement, if it `is_raising`."""
        if not (self.is_raising(span) and ast.If in map(type, self._path[-2:])):
            return None
        return Statement(self._path[:-1], self._class_name)

    def else_lines(self) -> range:
        """Of a statement in an `else`, return the lines among which that word stands."""
        owner, node = self._path[-2:]
        is_in_else = node in owner.orelse
        return (
            range(owner.body[-1].end_lineno + 1, owner.orelse[0].lineno) if is_in_else else range(0)
        )


class SourceFile:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._trees: dict[tuple[int, int], object] = {}
        self._statements: dict[tuple[str, Span], Statement | None] = {}

    def _tree(self, code: types.CodeType) -> object:
        """Parse only the function if that can be done: a library's file has thousands of lines."""
        if not code.co_name.startswith("<"):
            ends = (last or 0 for _, last, _, _ in code.co_positions())
            if tree := self._parsed(code.co_firstlineno, max(ends, default=0)):
                return tree
        return self._parsed(1, len(self.lines))

    def _parsed(self, first: int, last: int) -> object:
        if (first, last) not in self._trees:
            text = "".join(self.lines[first - 1 : last])
            is_indented = first > 1 and text.startswith((" ", "\t"))
            lead = "if True:" * is_indented + "\n" * (first - 1)  # Keeps the line numbers.
            self._trees[first, last] = _compile(lead + text, ast.PyCF_ONLY_AST) if text else None
        return self._trees[first, last]

    @functools.cached_property
    def _code_objects(self) -> dict[tuple[str, int], list[types.CodeType]]:
        found: dict[tuple[str, int], list[types.CodeType]] = {}
        pending = [_compile("".join(self.lines), 0)]
        while pending:
            if isinstance(code := pending.pop(), types.CodeType):
                found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
                pending += code.co_consts
        return found

    def compiles_to(self, code: types.CodeType) -> bool:
        candidates = self._code_objects.get((code.co_name, code.co_firstlineno), [])
        return any(one == code and one.co_linetable == code.co_linetable for one in candidates)

    def statement(self, code: types.CodeType, span: Span) -> Statement | None:
        key = code.co_qualname, span
        if key not in self._statements:
            path = self.path_to(code, span[0], span[2])
            self._statements[key] = Statement(path, _class_around(code)) if path else None
        return self._statements[key]

    def path_to(self, code: types.CodeType, line: int, column: int = 0) -> list[Any]:
        """Return the statements around a line and column of `code`, outermost first."""
        path: list[Any] = []
        node = self._tree(code)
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
        return _dedented(self._numbered(first, last), span)

    def guarded_excerpt(self, condition: Statement, statement: Statement) -> list[Line]:
        """Return a `raise` under its `if`, with `...` for the lines between them."""
        lines = self._numbered(condition.first, condition.last)
        lines |= self._numbered(statement.first, statement.last)
        for number in statement.else_lines():
            if self.lines[number - 1].lstrip().startswith("else"):
                lines |= self._numbered(number, number)
        raising = lines[statement.first]
        gap = raising[: len(raising) - len(raising.lstrip())] + "..."
        lines |= {n + 1: gap for n in lines if n < statement.first and n + 1 not in lines}
        return _dedented(dict(sorted(lines.items())), (0, 0, 0, 0))

    def _numbered(self, first: int, last: int) -> dict[int, str]:
        texts = self.lines[first - 1 : last][:_MOST_LINES]
        return {number: text.rstrip() for number, text in enumerate(texts, first)}


def _dedented(lines: dict[int, str], span: Span) -> list[Line]:
    indent = min((len(text) - len(text.lstrip()) for text in lines.values() if text), default=0)
    return [marked_line(number, text, indent, span) for number, text in lines.items()]


def _compile(text: str, flags: int) -> object:
    if len(text) > _MOST_CHARACTERS_PARSED:
        return None
    try:
        with _without_warnings():
            return compile(text, "<source>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _class_around(code: types.CodeType) -> str:
    """Name the class by which the compiler has renamed the code's `__private` names."""
    names = code.co_qualname.split(".")
    names.append("<locals>" if code.co_flags & CO_OPTIMIZED else "")
    classes = [a for a, b in itertools.pairwise(names) if a[:1] != "<" and b != "<locals>"]
    return classes[-1] if classes else ""


def marked_line(number: int, text: str, indent: int, span: Span) -> Line:
    start = end = 0
    if span[0] <= number <= span[1] and span[3] != _END_OF_LINE:
        start = _column(text, span[2]) if number == span[0] else len(text) - len(text.lstrip())
        end = _column(text, span[3]) if number == span[1] else len(text)
    if len(text) > _MOST_COLUMNS + indent:
        # Cut between words, so that no credential is left half recognisable.
        cut = max(text.rfind(one, 0, _MOST_COLUMNS + indent) for one in " ,")
        text = text[: max(cut, indent)] + " ..."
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
