"""The lossless text format, which `docs/formats.md` describes. It is parsed, never run."""

import ast
import base64
import collections
import datetime
import decimal
import fractions
import math
import pathlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._node import CALLS, KINDS, PLAIN, Node, Tree, new_node
from toolkit.params._origins import DEFAULT, LazyOrigin, Unreadable
from toolkit.params._placeholder import MAKERS, Placeholder
from toolkit.params._ref import Ref, ref
from toolkit.params._spelling import Withhold, Writer, is_untouched
from toolkit.params._values import (
    FROM_LINGVO,
    MAX_DEPTH,
    NAMED,
    NAMES,
    QUOTED,
    TARGET,
    UNSAVED,
    UNSET,
    Steps,
    child_key,
    holds,
    join_key,
    split_key,
    too_deep,
)

FORMAT_VERSION = 1
HEADER = "# toolkit params, format "
DEFAULT_MARK = "# default"

_START = HEADER.replace(" ", r"[^\S\n]*")
_HEADER = re.compile(rf"\s*+(?:(?!{_START})#.*\s*+)*+{_START}(\w+)", re.IGNORECASE)
_STATEMENT = re.compile(rf"((?:[^\s:\[]++|\[(?:{QUOTED}|-?\d+)\])++)\s*:\s*(.*)")

# Given the steps from the setting to a `...`, returns the node that belongs there.
Slots = Callable[[Steps], Any]

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//"}
_WORDS = {"inf": math.inf, "nan": math.nan}
_BY_NAME = (NAMED, TARGET, UNSAVED, *FROM_LINGVO, "enum", "record", "message")


def is_loss(node: Node, name: str) -> bool:
    """A target's own default need not be saved, since the target still has it."""
    return not (node.kind in CALLS and is_untouched(node, name))


class LosslessText:
    """The text of one tree, and by key what it could not hold."""

    def __init__(self, root: Node, withhold: Withhold | None = None) -> None:
        self.unsaved: dict[str, str] = {}
        self._withhold = withhold
        self._lines = [f"{HEADER}{FORMAT_VERSION}"]
        self._add_node(root, "", 1)
        self.text = "\n".join(self._lines) + "\n"

    def _add_node(self, node: Node, key: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise too_deep(f"{key[:60]}...")
        if key and (node.kind == PLAIN or "cls" not in node.values):
            self._lines.append(f"{key} : {PLAIN}()")
        for name, value in node.values.items():
            if isinstance(value, Tree) and name != "cls":
                self._add_node(value._node, child_key(key, name), depth + 1)
                continue
            for at, child in self._add_setting(node, name, child_key(key, name), value):
                self._add_node(child, at, depth + 1)

    def _add_setting(self, node: Node, name: str, key: str, value: Any) -> list[tuple[str, Node]]:
        writer = Writer(self._withhold)
        text = "???" if value is UNSET else writer.spell(value, key, inline=name == "cls")
        if name == "cls" and node.kind != PLAIN:
            is_named = text.startswith(f"{NAMED}(")
            text = node.kind + (text.removeprefix(NAMED) if is_named else f"({text})")
            if isinstance(value, str):  # Quotes alone would be read as the name of a class.
                text = f"{node.kind}({value!r}, None)"
        elif is_untouched(node, name):
            text += f"  {DEFAULT_MARK}"
        self._lines.append(f"{key} : {text}")
        if writer.unsaved and is_loss(node, name):
            self.unsaved |= writer.unsaved
        return writer.nodes


# The lossless text format: reading.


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
    header = _HEADER.match(text)
    require_known_version(header and header[1], source)
    return _LosslessReader(_read_lines(text, source), source, origin).tree()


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


class _LosslessReader:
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


# Reading what `_spelling.py` spells. The text is parsed, and never run.


def parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Unreadable(f"Bad syntax: {getattr(error, 'msg', 'too deeply nested')}.") from None


def read_literal(text: str, origin: LazyOrigin = DEFAULT) -> Any:
    """Return the value, with placeholders for what needs an import. Raises `ValueError`."""
    return evaluate(parse(text), origin)


def evaluate(expression: ast.expr, origin: LazyOrigin, slots: Slots | None = None) -> Any:
    try:
        return _Evaluator(origin, slots).value(expression, ())
    except ValueError:
        raise
    except (TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
        raise ValueError(f"Cannot make that value: {error}.") from None


class _Evaluator:
    def __init__(self, origin: LazyOrigin, slots: Slots | None) -> None:
        self._origin, self._slots = origin, slots

    def value(self, expression: ast.expr | None, steps: Steps) -> Any:
        match expression:
            case ast.Constant(value=value) if value is not ...:
                return value
            case ast.Constant() if self._slots is not None:
                return self._slots(steps)
            case ast.Name(id=word) if word in _WORDS:
                return _WORDS[word]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.value(operand, steps)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                values = [self.value(item, (*steps, i)) for i, item in enumerate(items)]
                return values if isinstance(expression, ast.List) else tuple(values)
            case ast.Dict(keys=keys, values=items):
                names = [self.value(key, steps) for key in keys]
                pairs = [(n, self.value(x, (*steps, n))) for n, x in zip(names, items, strict=True)]
                return _collection(dict, pairs, names)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                operands = self.value(left, steps), self.value(right, steps)
                if any(isinstance(operand, Ref) for operand in operands):
                    return Ref(_SYMBOLS[type(op)], *operands)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return self._call(name, [self.value(arg, steps) for arg in args])
            case ast.Name(id=word):
                raise ValueError(f"{word} is not a value. A string needs quotes.")
        raise ValueError("That is not a value that a saved config can hold.")

    def _call(self, name: str, args: list[Any]) -> Any:
        if name == "node":
            return self._node(*args)
        if name in _BY_NAME and not (args and isinstance(args[0], str)):
            raise ValueError(f"{name}() takes a name in quotes.")
        if name in (*NAMES, *_BY_NAME, *MAKERS):
            return Placeholder(name, *args)
        if name not in _CONSTRUCTORS:
            raise ValueError(f"{name}() is not a value that a saved config can hold.")
        return _CONSTRUCTORS[name](*args)

    def _node(self, kind: str, values: dict[str, Any], defaults: list[str]) -> Any:
        node = new_node(KINDS[KINDS.index(kind)])
        for name, value in values.items():
            is_default = name in defaults
            node.assign(name, value, DEFAULT if is_default else self._origin, default=is_default)
        return node.tree


def _collection(kind: type, items: list[Any], hashed: list[Any]) -> Any:
    if holds(hashed, Placeholder):
        return Placeholder(f"{kind.__name__}_of", items)
    collection = kind(items)
    if len(collection) < len(items) and issubclass(kind, dict):
        raise ValueError("A key stands twice in the dict.")
    return collection


def _dtype(described: Any) -> Any:
    import numpy

    return numpy.dtype(described)


def _array(described: Any, shape: tuple[int, ...], content: list[Any] | str) -> Any:
    import numpy

    dtype = _dtype(described)
    if isinstance(content, list):
        return numpy.fromiter(content, dtype, len(content)).reshape(shape)
    data = base64.b64decode(content, validate=True)
    flat = numpy.frombuffer(data, dtype).copy() if data else numpy.zeros(0, dtype)
    return flat.reshape(shape)


def _scalar(described: Any, content: list[Any] | str) -> Any:
    dtype = _dtype(described)
    return _array(dtype, (), content)[()] if dtype.itemsize else dtype.type()


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "ref": ref,
    "text": lambda *parts: Ref("text", *parts),
    "unset": lambda: UNSET,
    "ellipsis": lambda: ...,
    "set": lambda items: _collection(set, items.copy(), items),
    "frozenset": lambda items: _collection(frozenset, items.copy(), items),
    "OrderedDict": lambda pairs: _collection(collections.OrderedDict, pairs, [p[0] for p in pairs]),
    "deque": lambda items, limit: collections.deque(items.copy(), limit),
    "bytearray": lambda data: bytearray(memoryview(data)),
    "complex": complex,
    "range": range,
    "slice": slice,
    "Path": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "Decimal": decimal.Decimal,
    "Fraction": lambda numerator, denominator: fractions.Fraction(numerator, denominator),
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "dtype": _dtype,
    "array": _array,
    "scalar": _scalar,
}
