"""A tree as a `Hyperparam` message: Lingvo's fields as Lingvo fills them, and ours beside them."""

import enum
import math
import struct
from types import FunctionType
from typing import Any

from google.protobuf.message import DecodeError

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._formats import _hyperparams_pb2
from toolkit.params._formats._lingvo_writer import type_path
from toolkit.params._formats._lossless import (
    FORMAT_VERSION,
    is_loss,
    read_literal,
    require_known_version,
)
from toolkit.params._names import split_name
from toolkit.params._node import CALLS, INSTANTIABLE, KINDS, PLAIN, Node, Tree, new_node
from toolkit.params._origins import LazyOrigin, as_history, describe_origin
from toolkit.params._placeholder import Placeholder
from toolkit.params._ref import Ref
from toolkit.params._settings import peek
from toolkit.params._spelling import Withhold, Writer, brief, is_same
from toolkit.params._values import (
    LINGVO_TYPE,
    MAX_DEPTH,
    NAMES,
    OPAQUE,
    TARGET,
    TF_DTYPE,
    UNSAVED,
    UNSET,
    child_key,
    fields_of,
    holds,
    is_dataclass_instance,
    is_message,
    is_tf_dtype,
    items_of,
    map_leaves,
    snapshot,
    too_deep,
)

messages: Any = _hyperparams_pb2

_MAX_NESTING = 96  # Protobuf refuses messages that are nested 100 deep.
_INT64 = range(-(2**63), 2**63)


class ProtoWriter:
    """The message of one tree, and by key what it could not hold."""

    def __init__(self, root: Node, withhold: Withhold | None = None) -> None:
        self.unsaved: dict[str, str] = {}
        self._withhold = withhold
        self._nodes_above = 0
        self.message = messages.Hyperparam(format_version=FORMAT_VERSION)
        self._fill_node(self.message, root, "", 0)

    def _fill_node(self, message: Any, node: Node, key: str, nesting: int) -> None:
        self._nodes_above += 1
        if self._nodes_above > MAX_DEPTH:
            raise too_deep(f"{key[:60]}...")
        message.node_kind = node.kind
        for name, value in node.values.items():
            setting = message.settings.add(name=name)
            if description := node.help.get(name) or (node.schema and node.schema.help.get(name)):
                setting.description = _encodable(str(description))
            self._fill_origins(setting, node, name, inner := child_key(key, name))
            if value is UNSET:
                setting.unset = True
                continue
            before = len(self.unsaved)
            self._fill(message.items[name], value, peek(node, name), inner, nesting + 2)
            if len(self.unsaved) > before and not holds(value, Tree) and not is_loss(node, name):
                self.unsaved = dict(list(self.unsaved.items())[:before])
        self._nodes_above -= 1

    def _fill_origins(self, setting: Any, node: Node, name: str, key: str) -> None:
        for value, where, is_default in node.assignments(name):
            origin = setting.origins.add(where=_encodable(where), is_default=is_default)
            # A `class` is kept as it was typed, so that a run can be compared with its file.
            is_as_typed = isinstance(value, Placeholder) and value.kind == TARGET
            if is_as_typed or not is_same(value, node.values[name]):
                # A node that was replaced is remembered by its target alone.
                flat = map_leaves(
                    value, lambda x: Placeholder(UNSAVED, brief(x)) if isinstance(x, Tree) else x
                )
                origin.value = Writer(self._withhold).spell(flat, key)

    def _fill(self, message: Any, value: Any, shown: Any, key: str | None, nesting: int) -> None:
        """Write `value`. Lingvo gets `shown`, in which references have been followed.

        Without a `key`, only Lingvo's fields are filled: the exact value is in one further out.
        """
        if nesting > _MAX_NESTING and isinstance(shown, Tree | list | tuple | dict):
            deeper = messages.HyperparamValue()
            self._fill(deeper, value, shown, key, 0)
            message.string_repr_val = "<nested too deeply for Lingvo>"
            message.deeper = deeper.SerializeToString(deterministic=True)
        elif isinstance(value, Tree):
            self._fill_node(message.param_val, value._node, key or "", nesting + 1)
        elif type(value) in (list, tuple) or self._is_plain_dict(value):
            self._fill_container(message, value, shown, key, nesting)
        elif self._is_held_exactly(value, key or ""):
            _fill_scalar(message, value)
        else:
            writer = Writer(self._withhold)
            exact = writer.spell(value, key or "")
            if key is not None:
                message.exact = exact
                self.unsaved |= writer.unsaved
            if isinstance(value, Ref):
                writer.spell(None if holds(shown, Tree) else shown, key or "")
            if (writer.unsaved and self._withhold) or (
                isinstance(value, Ref) and holds(shown, Tree)
            ):
                message.string_repr_val = exact
            else:
                self._fill_as_lingvo(message, shown, nesting)

    def _fill_container(
        self, message: Any, value: Any, shown: Any, key: str | None, nesting: int
    ) -> None:
        kind = next(one.__name__ for one in (dict, tuple, list) if isinstance(value, one))
        container = getattr(message, f"{kind}_val")
        container.SetInParent()
        for step, item in items_of(value):
            if kind == "dict":
                container.settings.add(name=step)
            slot = container.items[step] if kind == "dict" else container.items.add()
            inner = None if key is None else f"{key}[{step!r}]"
            self._fill(slot, item, shown[step], inner, nesting + (3 if kind == "dict" else 2))

    def _fill_as_lingvo(self, message: Any, value: Any, nesting: int) -> None:
        if isinstance(value, range) and len(value[:100_001]) <= 100_000:
            value = list(value)
        has_text_keys = isinstance(value, dict) and all(
            isinstance(key, str) and _encodable(key) == key for key in value
        )
        if isinstance(value, list | tuple) or has_text_keys:
            self._fill_container(message, value, value, None, nesting)
        elif is_dataclass_instance(value):
            message.named_tuple_val.type = _type_path(type(value))
            for item in fields_of(value).values():
                self._fill(message.named_tuple_val.items.add(), item, item, None, nesting + 2)
        elif not (_fill_scalar(message, value) or _fill_named(message, value)):
            message.string_repr_val = _encodable(
                str(value) if isinstance(value, Placeholder) else repr(value)
            )

    def _is_held_exactly(self, value: Any, key: str = "") -> bool:
        if type(value) is str:
            fits = _encodable(value) == value
        else:
            fits = type(value) is int and value in _INT64
        if fits:
            return not (self._withhold and self._withhold(key, value))
        return value is None or type(value) is bool

    def _is_plain_dict(self, value: Any) -> bool:
        return type(value) is dict and all(
            type(k) is str and self._is_held_exactly(k) for k in value
        )


def _fill_scalar(message: Any, value: Any) -> bool:
    if isinstance(value, str):
        message.string_val = _encodable(value)
    elif isinstance(value, bool):
        message.bool_val = value
    elif isinstance(value, int):
        if int(value) in _INT64:
            message.int_val = value
        else:
            message.string_repr_val = Writer().spell(int(value))
    elif isinstance(value, float):
        message.float_val = value
    else:
        return value is None
    return True


def _fill_named(message: Any, value: Any) -> bool:
    if isinstance(value, Placeholder):
        return _fill_placeholder(message, value)
    if isinstance(value, type | FunctionType):
        message.type_val = _type_path(value)
    elif is_tf_dtype(value):
        message.dtype_val = value.name
    elif isinstance(value, enum.Enum):
        message.enum_val.type, message.enum_val.name = _type_path(type(value)), str(value.name)
    elif is_message(value):
        message.proto_val.type = _type_path(type(value))
        message.proto_val.val = value.SerializePartialToString()
    else:
        return False
    return True


def _fill_placeholder(message: Any, value: Placeholder) -> bool:
    path = "/".join(split_name(str(value.args[0])))
    if value.kind in NAMES:
        message.type_val = path
    elif value.kind == TF_DTYPE:
        message.dtype_val = value.args[0]
    elif value.kind == "enum":
        message.enum_val.type, message.enum_val.name = path, str(value.args[1])
    elif value.kind == "message" and isinstance(value.args[1], bytes):
        message.proto_val.type, message.proto_val.val = path, value.args[1]
    else:
        return False
    return True


def _type_path(thing: Any) -> str:
    return type_path(thing) or f"{thing.__module__}/{thing.__name__}"


def _encodable(text: str) -> str:
    return str.encode(text, "utf-8", "backslashreplace").decode()


# A tree from a `Hyperparam` message, ours or Lingvo's. Imports nothing that it names.


def from_bytes(data: bytes, origin: LazyOrigin) -> Any:
    """Return the tree. `origin` is the origin of values that have none of their own."""
    source = describe_origin(origin)
    try:
        message = messages.Hyperparam.FromString(data)
        if message.HasField("format_version"):
            require_known_version(message.format_version, source)
        elif data and not message.items and not message.HasField("node_kind"):
            raise DecodeError
        return _MessageReader(origin).node(message, "", 1)
    except ToolkitError:
        raise
    except RecursionError:
        raise too_deep(source) from None
    except (DecodeError, ValueError, TypeError) as error:
        raise ToolkitValueError(
            f"{source} is not a Hyperparam message, or is damaged or cut short. {error}".strip()
        ) from None


class _MessageReader:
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
