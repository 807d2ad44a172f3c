"""Spelling a value exactly, on one line, in the syntax of Python's literals and calls."""

import sys
from collections.abc import Callable
from typing import Any

from toolkit.params._targets._names import name_of
from toolkit.params._tree._node import CALLS, Node, Tree
from toolkit.params._values._containers import (
    fields_of,
    is_dataclass_instance,
    is_instance_of,
    is_message,
    is_namedtuple,
    is_tf_dtype,
)
from toolkit.params._values._deferred import (
    NAMED,
    NAMES,
    SECRET,
    SECRET_NUMBER,
    TF_DTYPE,
    UNRESOLVED,
    UNSAVED,
    UNSET,
    SpelledCall,
)
from toolkit.params._values._ref import Ref

Withhold = Callable[[str, str | bytes | int], bool]  # Given a key and its value.
Call = tuple[Any, ...]  # A name and its arguments.

_MAX_DECIMAL_BITS = 2000  # Python may refuse to read a longer number in base ten.
_MAX_ITEMS_SPELLED = 64


class Writer:
    """Spells one setting's value.

    Attributes:
        nodes: The nodes that were written as `...`, by key, for lines of their own.
        unsaved: What had to be written as `unsaved(...)`, by key.
    """

    def __init__(self, withhold: Withhold | None = None) -> None:
        self.nodes: list[tuple[str, Node]] = []
        self.unsaved: dict[str, str] = {}
        self._withhold = withhold

    def spell(self, value: Any, key: str = "", *, inline: bool = True) -> str:
        kind = type(value)
        if self._withhold is not None and may_be_secret(value) and self._withhold(key, value):
            return self._give_up(SECRET_NUMBER if kind is int else SECRET, key)
        if value is None or kind in (str, bool, float, bytes):
            return repr(value)
        if kind is int:
            return repr(value) if value.bit_length() < _MAX_DECIMAL_BITS else hex(value)
        if kind in (list, tuple):
            items = [self.spell(x, f"{key}[{i}]", inline=inline) for i, x in enumerate(value)]
            text = ", ".join(items)
            return f"[{text}]" if kind is list else f"({text}{',' * (len(items) == 1)})"
        if isinstance(value, Tree) and not inline:
            self.nodes.append((key, value._node))
            return "..."
        if kind is dict:
            return self._spell_dict(value, key, inline)
        return self._as_a_whole(value, key)

    def _spell_dict(self, value: dict[Any, Any], key: str, inline: bool) -> str:
        items = []
        for name, item in value.items():
            spelled = (keys := self._fresh()).spell(name)
            if keys.unsaved:
                return self._give_up("a dict with such keys", key)
            has_no_key = inline or type(name) not in (str, int)
            items.append(f"{spelled}: {self.spell(item, f'{key}[{name!r}]', inline=has_no_key)}")
        return f"{{{', '.join(items)}}}"

    def _as_a_whole(self, value: Any, key: str) -> str:
        """Spell a value that no key reaches into, so that none of it is saved unless all is."""
        parts = self._fresh()
        if value is UNSET:
            return "unset()"
        if isinstance(value, Ref):
            text = value.spell(parts.spell)
        elif (call := as_call(value)) is None:
            return self._give_up(_describe(value), key)
        elif call[0] == UNSAVED:
            return self._give_up(call[1], key)
        else:
            text = parts.spell_call(call)
        if parts.unsaved:
            reason = next(iter(parts.unsaved.values()))
            return self._give_up(f"{_describe(value)} that holds {reason}", key)
        return text

    def spell_call(self, call: Call) -> str:
        name, *args = call
        if name in ("set", "frozenset"):  # Sorted as text, since the items need have no order.
            return f"{name}([{', '.join(sorted(map(self.spell, args[0])))}])"
        # A class or function is a name, and no user's secret.
        first = [repr(args.pop(0))] if name in (*NAMES, "enum", "record", "message") else []
        return f"{name}({', '.join([*first, *map(self.spell, args)])})"

    def _fresh(self) -> "Writer":
        return type(self)(self._withhold)

    def _give_up(self, description: str, key: str) -> str:
        self.unsaved[key] = description
        return f"{UNSAVED}({description!r})"


def may_be_secret(value: Any) -> bool:
    return type(value) in (str, bytes) or (type(value) is int and value.bit_length() < 128)


def literal(value: Any) -> str:
    return Writer().spell(value)


def can_be_saved(value: Any) -> bool:
    writer = Writer()
    writer.spell(value)
    return not writer.unsaved


def as_call(value: Any) -> Call | None:
    """Return the call that makes `value` again, or None if there is none."""
    if isinstance(value, SpelledCall):
        return (UNSAVED, value.args[0]) if value.kind == UNRESOLVED else (value.kind, *value.args)
    if isinstance(value, Tree):
        node = value._node
        defaults = [n for n in node.values if node.kind in CALLS and node.was_never_set(n)]
        left_out = [n for n in defaults if not can_be_saved(node.values[n])]
        values = {n: UNSET if n in left_out else v for n, v in node.values.items()}
        return "node", node.kind, values, defaults
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if (package, kind.__name__) in _BY_TYPE:
        return _BY_TYPE[package, kind.__name__](value)
    if package == "numpy" and (call := _numpy_call(value)):
        return call
    if is_tf_dtype(value):
        return TF_DTYPE, value.name
    if call := _instance_call(value):
        return (call[0], name, *call[1:]) if (name := name_of(kind)) else None
    name = name_of(value) if callable(value) else None
    return (NAMED, name) if name else None


def _instance_call(value: Any) -> Call | None:
    if is_instance_of(value, "enum", "Enum"):
        return "enum", value.name if value.name in type(value).__members__ else value.value
    if is_namedtuple(value) or is_dataclass_instance(value):
        return "record", fields_of(value)
    if is_instance_of(value, "pydantic", "BaseModel"):
        return "record", dict(value)
    if is_message(value):
        return "message", value.SerializePartialToString(deterministic=True)
    return None


def _numpy_call(value: Any) -> Call | None:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.dtype):
        return ("dtype", dtype) if (dtype := _dtype(value)) else None
    is_scalar = isinstance(value, numpy.generic)
    if not (is_scalar or type(value) is numpy.ndarray) or not (dtype := _dtype(value.dtype)):
        return None
    is_simple = value.dtype.kind in "biuU" or value.dtype.name in ("float16", "float32", "float64")
    if value.dtype.kind == "O" or (is_simple and value.size <= _MAX_ITEMS_SPELLED):
        content = value.ravel().tolist()
    elif value.dtype.hasobject:
        return None
    else:
        import base64

        content = base64.b64encode(value.tobytes()).decode()
    return ("scalar", dtype, content) if is_scalar else ("array", dtype, value.shape, content)


def _dtype(dtype: Any) -> Any:
    import numpy

    described = dtype.descr if dtype.names else dtype.str
    if dtype.isnative and dtype.kind in "biufc":
        described = dtype.name
    try:
        return described if numpy.dtype(described) == dtype else None
    except TypeError:
        return None


def _describe(value: Any) -> str:
    """Name a value without its address, so that the text is the same in every process."""
    name = getattr(value, "__qualname__", None)
    if not isinstance(name, str):
        return f"an object of type {type(value).__name__}"
    if name.endswith("<lambda>"):
        return "a lambda"
    return f"the {'local ' * ('<locals>' in name)}{type(value).__name__} {value.__name__}"


def _moment(value: Any) -> Call | None:
    zone = getattr(value, "tzinfo", None)
    is_plain = zone is None or type(zone).__name__ == "timezone"
    return (type(value).__name__, value.isoformat()) if is_plain else None


_BY_TYPE: dict[tuple[str, str], Callable[[Any], Call | None]] = {
    ("builtins", "set"): lambda v: ("set", v),
    ("builtins", "frozenset"): lambda v: ("frozenset", v),
    ("builtins", "complex"): lambda v: ("complex", v.real, v.imag),
    ("builtins", "bytearray"): lambda v: ("bytearray", bytes(v)),
    ("builtins", "range"): lambda v: ("range", v.start, v.stop, v.step),
    ("builtins", "slice"): lambda v: ("slice", v.start, v.stop, v.step),
    ("builtins", "ellipsis"): lambda v: ("ellipsis",),
    ("collections", "OrderedDict"): lambda v: ("OrderedDict", list(v.items())),
    ("collections", "deque"): lambda v: ("deque", list(v), v.maxlen),
    ("pathlib", "PosixPath"): lambda v: ("Path", str(v)),
    ("pathlib", "WindowsPath"): lambda v: ("Path", str(v)),
    ("pathlib", "PurePosixPath"): lambda v: ("PurePosixPath", str(v)),
    ("pathlib", "PureWindowsPath"): lambda v: ("PureWindowsPath", str(v)),
    ("decimal", "Decimal"): lambda v: ("Decimal", str(v)),
    ("fractions", "Fraction"): lambda v: ("Fraction", v.numerator, v.denominator),
    ("datetime", "datetime"): _moment,
    ("datetime", "date"): _moment,
    ("datetime", "time"): _moment,
    ("datetime", "timedelta"): lambda v: ("timedelta", v.days, v.seconds, v.microseconds),
    ("functools", "partial"): lambda v: ("functools_partial", v.func, v.args, v.keywords),
    ("torch", "dtype"): lambda v: (NAMED, str(v).replace(".", ":")),
    ("torch", "device"): lambda v: ("torch_device", str(v)),
    ("torch", "Size"): lambda v: ("torch_size", list(v)),
}
