"""The lossless text format: reading."""

import ast
import re
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._formats._literals import evaluate, parse
from toolkit.params._formats._lossless._writer import DEFAULT_MARK, FORMAT_VERSION, HEADER
from toolkit.params._tree._node import KINDS, PLAIN, Node, Tree, new_node
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._values._deferred import NAMED, UNSET
from toolkit.params._values._keys import QUOTED, join_key, split_key
from toolkit.params._values._limits import MAX_DEPTH, too_deep
from toolkit.params._values._origins import DEFAULT, LazyOrigin

_START = HEADER.replace(" ", r"[^\S\n]*")
_HEADER = re.compile(rf"\s*+(?:(?!{_START})#.*\s*+)*+{_START}(\w+)", re.IGNORECASE)
_STATEMENT = re.compile(rf"((?:[^\s:\[]++|\[(?:{QUOTED}|-?\d+)\])++)\s*:\s*(.*)")

Steps = tuple[Any, ...]


class _Line(NamedTuple):
    number: int
    expression: ast.expr
    is_default: bool


def is_lossless(text: str) -> bool:
    return _HEADER.match(text) is not None


def require_known_version(version: object, source: str) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise ToolkitValueError(
            f"{source} has format {version}, and this release reads format {FORMAT_VERSION}. "
            "Upgrade the toolkit."
        )


def read_lossless(text: str, source: str, origin: LazyOrigin | None = None) -> Tree:
    """Return the tree. Origins are the lines of `source`, unless a `origin` is given."""
    header = _HEADER.match(text)
    require_known_version(header and header[1], source)
    return _Assembler(_read_lines(text, source), source, origin).tree()


def _read_lines(text: str, source: str) -> dict[Steps, _Line]:
    lines: dict[Steps, _Line] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        match = _STATEMENT.fullmatch(line)
        if match is None:
            raise ToolkitValueError(
                f"{source}:{number}: expected 'key : value'; found {line[:80]!r}."
            )
        key, value = match.groups()
        try:
            steps = tuple(split_key(key))
            expression = parse("unset()" + value[3:] if value.startswith("???") else value)
        except (ValueError, ToolkitError) as error:
            raise ToolkitValueError(f"{source}:{number}: {key}: {error}") from None
        if steps in lines:
            raise ToolkitValueError(
                f"{source}:{number}: {key} is set twice, first on line {lines[steps].number}."
            )
        lines[steps] = _Line(number, expression, value.endswith(DEFAULT_MARK))
    return lines


def _kind_declared_by(expression: ast.expr) -> str | None:
    match expression:
        case ast.Call(func=ast.Name(id=kind)) if kind in KINDS:
            return kind
    return None


class _Assembler:
    def __init__(self, lines: dict[Steps, _Line], source: str, origin: LazyOrigin | None) -> None:
        self._lines, self._source, self._origin = lines, source, origin
        self._nodes: dict[Steps, Node] = {(): new_node(PLAIN)}
        for steps, line in lines.items():
            if kind := _kind_declared_by(line.expression):
                self._nodes[steps if kind == PLAIN else steps[:-1]] = new_node(kind)
        self._placed: set[Steps] = {()}

    def tree(self) -> Tree:
        # A call's target is its first setting, wherever its line stands.
        targets = {steps: line for steps, line in self._lines.items() if steps[-1] == "cls"}
        for steps, line in targets.items():
            if _kind_declared_by(line.expression):
                self._nodes[steps[:-1]].values["cls"] = UNSET
        for steps, line in self._lines.items():
            try:
                self._add(steps, line)
            except ValueError as error:
                where = f"{self._source}:{line.number}"
                raise ToolkitValueError(f"{where}: {join_key(steps)}: {error}") from None
        for steps, node in self._nodes.items():
            if steps not in self._placed:
                raise ToolkitValueError(f"{self._source}: no list or dict has {join_key(steps)}.")
            if len(steps) > MAX_DEPTH and len(node.lineage()) > MAX_DEPTH:
                raise too_deep(self._source)
        root: Tree = self._nodes[()].tree
        return root

    def _add(self, steps: Steps, line: _Line) -> None:
        origin = self._origin or (self._source, line.number)
        kind = _kind_declared_by(line.expression)
        if kind is None:
            value = evaluate(line.expression, origin, lambda inner: self._take(steps + inner))
            self._assign(steps, value, DEFAULT if line.is_default else origin, line.is_default)
            return
        if kind != PLAIN:
            self._assign(steps, self._target(steps, line, origin), origin)
            steps = steps[:-1]
        if steps and steps[:-1] in self._nodes:
            self._assign(steps, self._take(steps), origin)

    def _target(self, steps: Steps, line: _Line, origin: LazyOrigin) -> Any:
        match line.expression:
            case ast.Call(args=[ast.Constant(value=str(name))]) if steps[-1] == "cls":
                return Placeholder(NAMED, name)
            case ast.Call(args=[target, *_]) if steps[-1] == "cls":
                return evaluate(target, origin)
        raise ValueError("A target is written as key.cls : of('module:name').")

    def _take(self, steps: Steps) -> Any:
        if steps not in self._nodes:
            raise ValueError(f"The lines of the node {join_key(steps)} are missing.")
        self._placed.add(steps)
        return self._nodes[steps].tree

    def _assign(
        self, steps: Steps, value: Any, origin: LazyOrigin, is_default: bool = False
    ) -> None:
        if steps[:-1] not in self._nodes or not isinstance(steps[-1], str):
            raise ValueError(f"No line makes {join_key(steps[:-1])} a node.")
        self._nodes[steps[:-1]].assign(steps[-1], value, origin, default=is_default)
