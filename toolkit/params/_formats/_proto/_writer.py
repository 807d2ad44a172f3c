"""A tree as a `Hyperparam` message: Lingvo's fields as Lingvo fills them, and ours beside them."""

import enum
from types import FunctionType
from typing import Any

from toolkit.params._formats._lingvo._writer import type_path
from toolkit.params._formats._lossless._writer import FORMAT_VERSION, is_loss
from toolkit.params._formats._proto import _hyperparams_pb2
from toolkit.params._settings._reading import peek
from toolkit.params._targets._names import split_name
from toolkit.params._tree._brief import brief
from toolkit.params._tree._compare import is_same
from toolkit.params._tree._node import Node, Tree
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._tree._spelling import Withhold, Writer
from toolkit.params._values._containers import (
    fields_of,
    holds,
    is_dataclass_instance,
    is_message,
    is_tf_dtype,
    items_of,
    map_leaves,
)
from toolkit.params._values._deferred import NAMES, TARGET, TF_DTYPE, UNSAVED, UNSET
from toolkit.params._values._keys import child_key
from toolkit.params._values._limits import MAX_DEPTH, too_deep
from toolkit.params._values._origins import assignments_in
from toolkit.params._values._ref import Ref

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
            self._fill_origins(setting, node, name, child_key(key, name))
            if value is UNSET:
                setting.unset = True
                continue
            before = len(self.unsaved)
            self._fill(
                message.items[name], value, peek(node, name), child_key(key, name), nesting + 2
            )
            if len(self.unsaved) > before and not holds(value, Tree) and not is_loss(node, name):
                self.unsaved = dict(list(self.unsaved.items())[:before])
        self._nodes_above -= 1

    def _fill_origins(self, setting: Any, node: Node, name: str, key: str) -> None:
        for value, where, is_default in assignments_in(node.history[name]):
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
        kind = (
            "dict" if isinstance(value, dict) else "tuple" if isinstance(value, tuple) else "list"
        )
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
        if isinstance(value, list | tuple) or (isinstance(value, dict) and _has_text_keys(value)):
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


def _has_text_keys(value: dict[Any, Any]) -> bool:
    return all(isinstance(key, str) and _encodable(key) == key for key in value)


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
