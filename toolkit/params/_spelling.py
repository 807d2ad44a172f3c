"""Values as text, exactly or briefly, and their equality, which may rest on that text."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from toolkit.params._names import name_of, split_name
from toolkit.params._node import CALLS, Node, Tree, is_draft
from toolkit.params._ref import Ref
from toolkit.params._values import (
    ATOMS,
    NAMED,
    NAMES,
    SECRET,
    SECRET_NUMBER,
    TF_DTYPE,
    UNRESOLVED,
    UNSAVED,
    UNSET,
    Deferred,
    SpelledCall,
    are_alike,
    fields_of,
    is_array,
    is_dataclass_instance,
    is_instance_of,
    is_message,
    is_record,
    is_tf_dtype,
)

Withhold = Callable[[str, str | bytes | int], bool]  # Given a key and its value.
Call = tuple[Any, ...]  # A name and its arguments.

_MAX_DECIMAL_BITS = 2000  # Python may refuse to read a longer number in base ten.
_MAX_ITEMS_SPELLED = 64

_LENGTH = 100
_CONTEXT = 30  # Characters before the first difference.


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
    if is_record(value):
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
    described = dtype.descr if dtype.names else dtype.str
    if dtype.isnative and dtype.kind in "biufc":
        described = dtype.name
    try:
        return described if sys.modules["numpy"].dtype(described) == dtype else None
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


# Equality of trees and values.


def is_equal(a: Any, b: Any, *, typed: bool = False) -> bool:
    """As `==`, but arrays compare as wholes, NaN equals NaN, and placeholders go by name.

    With `typed`, `1`, `1.0` and `True` differ.
    """
    if a is b:
        return True
    if type(a) in ATOMS and type(b) in ATOMS:
        return (not typed or type(a) is type(b)) and (a == b or (a != a and b != b))
    if isinstance(a, SpelledCall) or isinstance(b, SpelledCall):
        return bool(a == b if isinstance(a, SpelledCall) else b == a)
    if isinstance(a, Tree) and isinstance(b, Tree):
        return _are_equal_nodes(a._node, b._node, typed)
    if isinstance(a, Deferred) or isinstance(b, Deferred):
        return type(a) is type(b) and literal(a) == literal(b)
    if typed and type(a) is not type(b):
        return False
    if any(isinstance(a, kind) and isinstance(b, kind) for kind in (list, tuple, dict)):
        return are_alike(a, b, is_same if typed else is_equal)
    if type(a) is type(b) and is_dataclass_instance(a):
        return is_equal(fields_of(a), fields_of(b), typed=typed)
    return _are_equal_objects(a, b, typed)


def is_same(a: Any, b: Any) -> bool:
    return is_equal(a, b, typed=True)


def is_untouched(node: Node, name: str) -> bool:
    """Tell whether a setting was never set, nor changed in place."""
    return node.was_never_set(name) and is_same(node.values[name], node.last_assigned(name))


def _are_equal_nodes(a: Node, b: Node, typed: bool) -> bool:
    if a.kind != b.kind and (a.kind in CALLS or b.kind in CALLS):
        return False
    for name in a.values.keys() | b.values.keys():
        if name not in a.values or name not in b.values:
            has, lacks = (a, b) if name in a.values else (b, a)
            if not (is_draft(lacks) and has.was_never_set(name)):
                return False
        elif not is_equal(a.values[name], b.values[name], typed=typed):
            return False
    return True


def _are_equal_objects(a: Any, b: Any, typed: bool) -> bool:
    if is_array(a) or is_array(b):
        if not (is_array(a) and is_array(b)) or a.shape != b.shape:
            return False
        return (not typed or a.dtype == b.dtype) and is_equal(a.tolist(), b.tolist())
    try:
        equal = a == b
        if bool(equal.all() if hasattr(equal, "all") else equal):
            return True
    except Exception:
        return False
    # A `functools.partial` has no equality of its own, and NaN may hide in a set or a scalar.
    return type(a) is type(b) and can_be_saved(a) and literal(a) == literal(b)


# A value as people read it, in a message or a listing.


class _ReadableWriter(Writer):
    """Spells for people: names as they are typed, and no contents of nodes or large arrays."""

    def spell_call(self, call: Call) -> str:
        name, *args = call
        if name in NAMES:
            return str(args[0]).replace(":", ".")
        if name == "enum":
            return f"{split_name(args[0])[1]}.{args[1]}"
        if name == "record" and isinstance(args[1], dict):
            fields = ", ".join(f"{k}={brief(v, k, known=())}" for k, v in args[1].items())
            return f"{split_name(args[0])[1]}({fields})"
        if name == "node":
            target = self.spell(args[1]["cls"]) if "cls" in args[1] else "..."
            return f"{args[0]}({target})"
        if name == "array" and isinstance(args[2], str):
            return f"array({args[0]!r}, {args[1]}, ...)"
        return str(args[0]) if name in ("opaque", TF_DTYPE) else super().spell_call(call)

    def _spell_dict(self, value: dict[Any, Any], key: str, inline: bool) -> str:
        items = (f"{self.spell(k)}: {brief(v, k, None, known=())}" for k, v in value.items())
        return f"{{{', '.join(items)}}}"

    def _give_up(self, description: str, key: str) -> str:
        return f"<{description}>"


def brief(
    value: Any, key: object = "", limit: int | None = _LENGTH, *, known: Sequence[str] | None = None
) -> str:
    """Return a value on one line, with its type evident and credentials hidden.

    `known` is `known_secrets()`, from a caller that has many values to show.
    """
    from toolkit._secrets import HIDDEN, is_secret_setting, redact

    if value is UNSET:
        return "???"
    items = value if type(value) in (list, tuple) else [value]
    if any(may_be_secret(item) and is_secret_setting(str(key), item) for item in items):
        return HIDDEN
    text = _ReadableWriter().spell(value)
    if "'" in text or '"' in text:
        text = redact(text, known=known)
    return cut_short(text.replace("\n", " "), limit)


def cut_short(text: str, limit: int | None = _LENGTH) -> str:
    return text if limit is None or len(text) <= limit else f"{text[: limit - 3]}..."


def told_apart(texts: Sequence[str]) -> list[str]:
    """Cut texts short; if some would then look the same, show them from where they part."""
    short = [cut_short(text) for text in texts]
    alike: dict[str, set[str]] = {}
    for shown, text in zip(short, texts, strict=True):
        alike.setdefault(shown, set()).add(text)
    for at, text in enumerate(texts):
        if len(group := alike[short[at]]) > 1:
            pairs = enumerate(zip(min(group), max(group), strict=False))
            start = next((i for i, (x, y) in pairs if x != y), len(min(group))) - _CONTEXT
            short[at] = f"...{text[start : start + 3 * _CONTEXT]}..."
    return short
