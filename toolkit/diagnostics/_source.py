"""A program's frames and source: whose code they run, their statements, and the names in those."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import operator
import os
import time
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from toolkit.diagnostics._schema import SourceLine

    # First line, last line, and the UTF-8 offsets into them.
    Span = tuple[int, int, int, int]

_RUNNER = os.path.join(os.path.dirname(__file__), "__main__.py")

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ARITHMETIC: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}

CO_OPTIMIZED = 1  # The flag of a function's code, as against a module's or a class's.
_MOST_LINES = 40
_MOST_COLUMNS = 300
_MOST_CHARACTERS_PARSED = 1_000_000
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_END_OF_LINE = 1 << 30

# The process is at least as old as the CPU time that it has used.
_STARTED = time.time() - time.thread_time()


class LiveFrame:
    """A frame with where it stood, which for a traceback is not where it is now."""

    __slots__ = ("code", "frame", "instruction", "line")

    def __init__(self, frame: types.FrameType, instruction: int, line: int | None) -> None:
        self.frame, self.code = frame, frame.f_code
        self.instruction, self.line = instruction, line or 0


def frames_of_traceback(traceback: types.TracebackType | None) -> list[LiveFrame]:
    frames = []
    while traceback:
        frames.append(LiveFrame(traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _without_runner(frames)


def frames_of_stack(frame: types.FrameType | None) -> list[LiveFrame]:
    frames = []
    while frame:
        frames.append(LiveFrame(frame, frame.f_lasti, frame.f_lineno))
        frame = frame.f_back
    return _without_runner(frames[::-1])


def _without_runner(frames: list[LiveFrame]) -> list[LiveFrame]:
    """Under `python -m toolkit.diagnostics`, the stack starts where the program's does."""
    files = [live.code.co_filename for live in frames[:10]]
    launch = list(itertools.takewhile(lambda file: file in (_RUNNER, "<frozen runpy>"), files))
    return frames[len(launch) :] if _RUNNER in launch else frames


# What a statement reads: names, with the attributes and subscripts that follow them.


class Formula:
    """A key that is worked out, as in `[i + 1]`, `[:, :n]` and `[f"layer_{i}"]`."""

    def __init__(self, function: Callable[..., object], takes: tuple[type, ...] | None) -> None:
        self.function = function
        self.takes = takes  # The types for which it runs none of the program's code; None for all.
        self.operands: list[object] = []  # Constants, references and formulas.


class Access:
    """One link: `.attribute`, or `[key]` with a constant, reference or formula as the key."""

    def __init__(self, text: str, key: object, *, is_attribute: bool) -> None:
        self.text, self.key, self.is_attribute = text, key, is_attribute


class Reference:
    """An expression such as `self.cfg.layers[index]`."""

    def __init__(self, node: ast.Name, name: str, is_inner: bool) -> None:
        self.root = node.id
        self.name = name  # As the compiler spells it: `__x` in a class is `_Class__x`.
        self.start = node.lineno, node.col_offset
        self.is_inner = is_inner  # Bound by a lambda or comprehension inside the statement.
        self.steps: list[Access] = []

    def text(self, length: int | None = None) -> str:
        return self.root + "".join(step.text for step in self.steps[:length])


def references_in(statement: ast.AST, parts: list[ast.AST], class_name: str) -> list[Reference]:
    finder = _Finder(class_name, statement.target if isinstance(statement, ast.AugAssign) else None)
    pending = [(part, frozenset[str]()) for part in parts]
    while pending:  # No recursion: a long sum is a deep tree.
        pending += finder.visit(*pending.pop())
    return sorted(finder.references, key=lambda reference: reference.start)


def walk(node: ast.AST) -> list[ast.AST]:
    """Like `ast.walk`, which imports a module and so fails at shutdown."""
    nodes = [node]
    for one in nodes:
        nodes += ast.iter_child_nodes(one)
    return nodes


class _Finder:
    def __init__(self, class_name: str, updated: ast.AST | None) -> None:
        self._class_name = class_name.lstrip("_")
        self._updated = updated
        self.references: list[Reference] = []

    def visit(self, node: ast.AST, inner: frozenset[str]) -> list[tuple[ast.AST, frozenset[str]]]:
        """Note the reference that `node` is, or return the nodes to look into."""
        is_read = isinstance(getattr(node, "ctx", None), ast.Load | ast.Del)
        if (is_read or node is self._updated) and (reference := self._reference(node, inner)):
            self._add(reference)
            return []
        if isinstance(node, ast.Lambda):
            bound = {one.arg for one in walk(node.args) if isinstance(one, ast.arg)}
            return [(node.args, inner), (node.body, inner | bound)]
        if isinstance(node, _COMPREHENSIONS):
            targets = (one for loop in node.generators for one in walk(loop.target))
            within = inner | {one.id for one in targets if isinstance(one, ast.Name)}
            first = node.generators[0]
            rest = [*first.ifs, *(one for one in ast.iter_child_nodes(node) if one is not first)]
            return [(first.iter, inner), *((one, within) for one in rest)]
        return [(child, inner) for child in ast.iter_child_nodes(node)]

    def _add(self, reference: Reference) -> None:
        self.references.append(reference)
        for step in reference.steps:
            keys = [step.key]
            for key in keys:
                if isinstance(key, Formula):
                    keys += key.operands
                elif isinstance(key, Reference):
                    self._add(key)

    def _reference(self, node: ast.AST, inner: frozenset[str]) -> Reference | None:
        if isinstance(node, ast.Name):
            return Reference(node, self._mangled(node.id), node.id in inner)
        if isinstance(node, ast.Attribute):
            step = Access(f".{node.attr}", self._mangled(node.attr), is_attribute=True)
        elif isinstance(node, ast.Subscript):
            try:
                key = self._key(node.slice, inner)
                text = ast.unparse(ast.Subscript(ast.Name(""), node.slice))
            except (ValueError, RecursionError, ImportError):  # Since 3.14, `unparse` imports.
                return None
            step = Access(text, key, is_attribute=False)
        else:
            return None
        if reference := self._reference(node.value, inner):
            reference.steps.append(step)
        return reference

    def _key(self, node: ast.AST | None, inner: frozenset[str]) -> object:
        """Return a constant, reference or formula, or raise ValueError if it takes more to know."""
        operands: list[Any]
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return self._key(node.value, inner)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                formula = Formula(_ARITHMETIC[type(node.op)], (int,))
                operands = [node.left, node.right]
            case ast.UnaryOp(op=ast.USub()):
                formula, operands = Formula(operator.neg, (int,)), [node.operand]
            case ast.Slice():
                formula = Formula(slice, (int, type(None)))
                operands = [node.lower, node.upper, node.step]
            case ast.Tuple():
                formula, operands = Formula(lambda *parts: parts, None), node.elts
            case ast.JoinedStr():
                formula = Formula(lambda *parts: "".join(map(str, parts)), (int, str))
                operands = node.values
            case _ if reference := self._reference(node, inner):
                return reference
            case _:
                raise ValueError
        formula.operands = [self._key(one, inner) for one in operands]
        return formula

    def _mangled(self, name: str) -> str:
        is_private = self._class_name and name.startswith("__") and not name.endswith("__")
        return f"_{self._class_name}{name}" if is_private else name


# Finding the statement that a frame is running, and cutting it out of its file.


class Statement:
    """A simple statement, or the header of a compound one."""

    def __init__(self, path: list[Any], class_name: str) -> None:
        self._path, self._class_name = path, class_name
        node = path[-1]
        parts = list(_header_parts(node))
        self.references: list[Reference] = references_in(node, parts, class_name)
        self.first, self.last = _start(node)[0], _last_line(node)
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
            around = [one for one in children if _start(one)[0] <= line <= _last_line(one)]
            # Several statements can share a line, with each other and with their header.
            begun = [one for one in around if _start(one) <= (line, column)]
            is_header_line = bool(path) and _start(node)[0] == line
            if not around or (is_header_line and not begun):
                break
            node = begun[-1] if begun else around[0]
            path.append(node)
        return path

    def excerpt(self, span: Span, statement: Statement | None) -> list[SourceLine]:
        """Return the statement's lines without their common indent, the failing part marked."""
        first, last = (statement.first, statement.last) if statement else (span[0], span[0])
        if last - first >= _MOST_LINES:
            first = max(first, min(span[0] - _MOST_LINES // 4, last - _MOST_LINES + 1))
            last = first + _MOST_LINES - 1
        return _dedented(self._numbered(first, last), span)

    def guarded_excerpt(self, condition: Statement, statement: Statement) -> list[SourceLine]:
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


def _dedented(lines: dict[int, str], span: Span) -> list[SourceLine]:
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


def marked_line(number: int, text: str, indent: int, span: Span) -> SourceLine:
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


def _last_line(node: Any) -> int:
    return (node.body[-1] if isinstance(node, ast.match_case) else node).end_lineno or 0


# Finding the source that a frame's code came from, in a file that may have changed since.


_files: dict[str, SourceFile] = {}


class SourceChanged(Exception):
    """The file no longer holds the code that is running."""


def source_of(frame: types.FrameType) -> SourceFile | None:
    code = frame.f_code
    source = _read(frame)
    if code.co_filename == "<string>":  # Since 3.13, `exec` shares this name with `python -c`.
        return source if source and source.compiles_to(code) else None
    if not _touched_since_start(code.co_filename) or (source and source.compiles_to(code)):
        return source
    linecache.checkcache(code.co_filename)  # The module may have been reloaded.
    source = _read(frame)
    if source and source.compiles_to(code):
        return source
    raise SourceChanged


def names_in_statement(frame: types.FrameType) -> tuple[range, set[str], set[str]]:
    """Return the lines of a frame's statement, the names that it reads and those it assigns to."""
    code, line = frame.f_code, frame.f_lineno
    source = _read(frame)
    statement = source and source.statement(code, span_of(code, frame.f_lasti, line))
    if not statement:
        return range(line, line + 1), {*code.co_varnames, *code.co_names}, set()
    return range(statement.first, statement.last + 1), *statement.names()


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
