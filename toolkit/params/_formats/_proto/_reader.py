"""A tree from a `Hyperparam` message, ours or Lingvo's. Imports nothing that it names."""

import math
import struct
from typing import Any

from google.protobuf.message import DecodeError

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._formats._literals import read_literal
from toolkit.params._formats._lossless._reader import require_known_version
from toolkit.params._formats._proto._writer import messages
from toolkit.params._tree._node import CALLS, INSTANTIABLE, KINDS, PLAIN, new_node
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._values._containers import snapshot
from toolkit.params._values._deferred import LINGVO_TYPE, OPAQUE, TF_DTYPE, UNSET
from toolkit.params._values._keys import child_key
from toolkit.params._values._limits import MAX_DEPTH, too_deep
from toolkit.params._values._origins import LazyOrigin, as_history, describe_origin


def from_bytes(data: bytes, origin: LazyOrigin) -> Any:
    """Return the tree. `origin` is the origin of values that have none of their own."""
    source = describe_origin(origin)
    try:
        message = messages.Hyperparam.FromString(data)
        if message.HasField("format_version"):
            require_known_version(message.format_version, source)
        elif data and not message.items and not message.HasField("node_kind"):
            raise DecodeError
        tree = _Reader(origin).node(message, "", 1)
    except ToolkitError:
        raise
    except RecursionError:
        raise too_deep(source) from None
    except (DecodeError, ValueError, TypeError) as error:
        raise ToolkitValueError(
            f"{source} is not a Hyperparam message, or is damaged or cut short. {error}".strip()
        ) from None
    return tree


class _Reader:
    def __init__(self, origin: LazyOrigin) -> None:
        self._origin = origin

    def node(self, message: Any, key: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep(describe_origin(self._origin))
        has_class = "cls" in message.items
        kind = message.node_kind or (INSTANTIABLE if has_class else PLAIN)
        if kind not in KINDS or (kind in CALLS and not has_class):
            raise ValueError(f"The node {key!r} is of no known kind.")
        node = new_node(kind)
        settings = {setting.name: setting for setting in message.settings}
        for name in _names(message):
            value = UNSET
            if name in message.items:
                value = self._value(message.items[name], child_key(key, name), depth)
            node.assign(name, value, self._origin)
            if name in settings:
                node.help[name] = settings[name].description
                history = self._history(settings[name], node.values[name])
                node.history[name] = history or node.history[name]
        return node.tree

    def _history(self, setting: Any, present: Any) -> Any:
        values = [
            read_literal(origin.value) if origin.HasField("value") else snapshot(present)
            for origin in setting.origins
        ]
        pairs = zip(values, setting.origins, strict=True)
        return as_history([(value, origin.where, origin.is_default) for value, origin in pairs])

    def _value(self, message: Any, key: str, depth: int) -> Any:
        if message.HasField("deeper"):
            return self._value(messages.HyperparamValue.FromString(message.deeper), key, depth)
        kind = message.WhichOneof("kind")
        content: Any = getattr(message, kind) if kind else None
        if message.HasField("exact"):
            exact = read_literal(message.exact, self._origin)
            # Unless a program that knows only Lingvo's fields has changed the number since.
            if kind != "float_val" or type(exact) is not float or _rounds_to(exact, content):
                return exact
        if kind == "param_val":
            return self.node(content, key, depth + 1)
        if kind == "dict_val":
            return {
                n: self._value(content.items[n], f"{key}[{n!r}]", depth) for n in _names(content)
            }
        if kind in ("list_val", "tuple_val", "named_tuple_val"):
            items = [self._value(x, f"{key}[{i}]", depth) for i, x in enumerate(content.items)]
            if kind == "named_tuple_val":
                return Placeholder("record", _name(content.type), items)
            return items if kind == "list_val" else tuple(items)
        return _LEAVES[kind](content) if kind in _LEAVES else content


def _names(message: Any) -> list[str]:
    known = [s.name for s in message.settings if s.unset or s.name in message.items]
    rest = sorted(message.items, key=lambda name: (name != "cls", name))
    return list(dict.fromkeys([*known, *rest]))


def _name(path: str) -> str:
    return path.replace("/", ":", 1)


def _rounds_to(number: float, single: Any) -> bool:
    try:
        return math.isnan(number) or bool(struct.unpack("f", struct.pack("f", number))[0] == single)
    except OverflowError:
        return math.isinf(single)


def _shortest(single: float) -> float:
    """Return the shortest decimal that gives this 32-bit float: most likely what was typed."""
    candidates = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    return next((number for number in candidates if _rounds_to(number, single)), single)


_LEAVES: dict[str, Any] = {
    "float_val": _shortest,
    "type_val": lambda path: Placeholder(LINGVO_TYPE, _name(path)),
    "dtype_val": lambda name: Placeholder(TF_DTYPE, name),
    "enum_val": lambda member: Placeholder("enum", _name(member.type), member.name),
    "proto_val": lambda inner: Placeholder("message", _name(inner.type), inner.val),
    "string_repr_val": lambda text: Placeholder(OPAQUE, text),
    "symbolic_val": lambda pickled: Placeholder(OPAQUE, "<a pickled symbolic expression>"),
}
