"""Reading what `_tree/_spelling.py` spells. The text is parsed, and never run."""

import ast
import base64
import collections
import datetime
import decimal
import fractions
import math
import pathlib
from collections.abc import Callable
from typing import Any

from toolkit.params._tree._node import KINDS, new_node
from toolkit.params._tree._placeholder import MAKERS, Placeholder
from toolkit.params._values._containers import holds
from toolkit.params._values._deferred import FROM_LINGVO, NAMED, NAMES, TARGET, UNSAVED, UNSET
from toolkit.params._values._faults import Unreadable
from toolkit.params._values._origins import DEFAULT, LazyOrigin
from toolkit.params._values._ref import Ref, ref

# Given the steps from the setting to a `...`, returns the node that belongs there.
Slots = Callable[[tuple[Any, ...]], Any]

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//"}
_WORDS = {"inf": math.inf, "nan": math.nan}
_BY_NAME = (NAMED, TARGET, UNSAVED, *FROM_LINGVO, "enum", "record", "message")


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

    def value(self, expression: ast.expr | None, steps: tuple[Any, ...]) -> Any:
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
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                operands = self.value(left, steps), self.value(right, steps)
                if any(isinstance(operand, Ref) for operand in operands):
                    return Ref(_OPERATORS[type(op)], *operands)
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
