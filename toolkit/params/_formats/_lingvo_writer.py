"""A tree as Lingvo prints and walks it: `ToText`, `str`, `Visit` and `TextDiff`."""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from toolkit._errors import warn
from toolkit.params._names import name_of, split_name
from toolkit.params._node import CALLS, Node, Tree, is_named_node
from toolkit.params._placeholder import Placeholder
from toolkit.params._ref import Ref
from toolkit.params._settings import entries, peek, peek_all
from toolkit.params._spelling import brief, is_same, literal
from toolkit.params._values import (
    FROM_LINGVO,
    NAMES,
    OPAQUE,
    TF_DTYPE,
    UNSET,
    child_key,
    fields_of,
    in_order,
    is_array,
    is_dataclass_instance,
    is_message,
    is_namedtuple,
    is_tf_dtype,
    with_items,
)

Visitor = Callable[[str, Any], Any]
_NUMBERS = frozenset({int, float, bool})
_MAX_NAMES_IN_SUMMARY = 6


class _Verbatim:
    """Text that gets no quotes inside a list or dict."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def quote(text: str) -> str:
    """Quote with the rarer kind of quote. Line breaks stay as they are."""
    mark = "'" if "'" not in text or text.count("'") <= text.count('"') else '"'
    return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark


def to_text(node: Node, include_types: bool, separator: str) -> Any:
    types: dict[str, str] | None = {} if include_types else None
    text = _joined(_lines(node, "", f" {separator} ", types))
    return (text, types) if include_types else text


def value_text(value: Any) -> str:
    """Return what `ToText` prints for a value that takes one line."""
    return quote(value) if isinstance(value, str) else str(_printed(value))


def _joined(lines: dict[str, str]) -> str:
    return "".join([lines[key] for key in sorted(lines)])


def _lines(
    node: Node, prefix: str, middle: str, types: dict[str, str] | None, *, flat: bool = False
) -> dict[str, str]:
    """Return a node's lines by key. Each child's are sorted and joined at once, unless `flat`.

    That gives the order of one sort of all keys, without its cost on a large tree.
    """
    lines = {}
    for name, value in node.values.items():
        key, kind = prefix + name, type(value)
        if kind in _NUMBERS:
            text = repr(value)
        elif kind is str:
            text = quote(value)
        elif value is None:
            text = "NoneType"
        elif value is UNSET:
            continue
        else:
            value = _available(value if isinstance(value, Tree) else peek(node, name))
            if (children := children_with_lines(value)) is not None:
                is_flat = _warn_of_shared_names(key, children) or flat
                for suffix, child in children:
                    start = f"{key}{suffix}."
                    inner = _lines(child._node, start, middle, types, flat=is_flat)
                    lines.update(inner if is_flat else {start: _joined(inner)})
                continue
            is_target = name == "cls" and node.kind in CALLS and callable(value)
            public = type_path(value) if is_target else None
            text = f"type/{public}" if public else value_text(value)
        lines[key] = f"{key}{middle}{text}\n"
        if types is not None:
            types[key] = _type_name(value)
    return lines


def _warn_of_shared_names(key: str, children: list[tuple[str, Any]]) -> bool:
    if len(dict(children)) == len(children):
        return False
    warn(
        f"{key} has several nodes of one name, and plain text holds only the last."
        " Use ToText(lossless=True)."
    )
    return True


def type_path(thing: Any) -> str | None:
    """Return `module/name`, with a public module in place of a private one."""
    name = name_of(thing)
    return "/".join(split_name(name)) if name and ":" in name else None


def _available(value: Any) -> Any:
    is_ours = isinstance(value, Placeholder) and value.kind not in FROM_LINGVO
    return value.without_importing() if is_ours else value


def children_with_lines(value: Any) -> list[tuple[str, Any]] | None:
    """Return the nodes that get lines of their own, by subscript; None if `value` takes one."""
    if isinstance(value, Tree):
        return [("", value)]
    if isinstance(value, list | tuple):
        if all(isinstance(item, Tree) for item in value):
            return [(f"[{step}]", item) for step, item in _parts(value) or ()]
        if all(map(is_named_node, value)):
            return [(f"[{name}]", item) for name, item in value]
    elif isinstance(value, dict) and value:
        is_of_nodes = all(isinstance(k, str) and isinstance(v, Tree) for k, v in value.items())
        return [(f"['{k}']", v) for k, v in value.items()] if is_of_nodes else None
    return None


def _type_name(value: Any) -> str:
    if isinstance(value, Placeholder):
        known = {TF_DTYPE: "DType", OPAQUE: str(value)} | dict.fromkeys(NAMES, "type")
        return value.type_name or known.get(value.kind) or split_name(str(value.args[0]))[1]
    return "str" if isinstance(value, str) else type(value).__name__


def _sorted_dict(items: dict[Any, Any], convert: Callable[[Any], Any]) -> _Verbatim:
    values = [(key, convert(items[key])) for key in in_order(items)]
    texts = [f"{key!r}: {quote(v) if isinstance(v, str) else repr(v)}" for key, v in values]
    return _Verbatim(f"{{{', '.join(texts)}}}")


def _record_fields(value: Any) -> dict[str, Any] | None:
    if is_dataclass_instance(value):
        return getattr(value, "__dict__", None) or fields_of(value)
    return fields_of(value) if is_namedtuple(value) else None


def _printed(value: Any) -> Any:
    """Return an object whose `str`, or `repr` inside a list, is Lingvo's text for `value`."""
    if type(value) in _NUMBERS or type(value) is str:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_printed, value))
    value = _available(value)
    if isinstance(value, Placeholder):
        return _printed_placeholder(value)
    if isinstance(value, Tree | dict):
        return _sorted_dict(entries(value), _printed)
    if isinstance(value, type | FunctionType):
        return f"type/{value.__module__}/{value.__name__}"
    if (fields := _record_fields(value)) is not None:
        return _sorted_dict(fields, _printed)
    if isinstance(value, list | tuple):
        return with_items(value, [_printed(item) for item in value])
    if isinstance(value, int | float | str | enum.Enum | Ref):
        return value
    return _printed_library_value(value)


def _printed_library_value(value: Any) -> str:
    kind = type(value)
    if is_array(value):
        return str(sys.modules["numpy"].array2string(value, separator=", "))
    if is_message(value):
        from google.protobuf import text_format

        content = text_format.MessageToString(value, as_one_line=True)
        return f"proto/{kind.__module__}/{kind.__name__}/{content}"
    return str(value.name) if is_tf_dtype(value) else kind.__name__


def _printed_placeholder(value: Placeholder) -> Any:
    if value.kind in (OPAQUE, TF_DTYPE):
        return value.args[0]
    if value.kind in NAMES:
        return "type/" + "/".join(filter(None, split_name(value.args[0])))
    if value.kind == "record" and isinstance(value.args[1], dict):
        return _sorted_dict(value.args[1], _printed)
    if value.kind == "message" and isinstance(value.args[1], str):
        return f"proto/{'/'.join(split_name(value.args[0]))}/{value.args[1]}"
    return _Verbatim(brief(value, limit=None))


def to_block(node: Node, depth: int) -> str:
    """Return what `str` gives: nested braces, with one setting on each line."""
    indent = "  " * (depth + 1)
    lines = []
    for name, value in sorted(peek_all(node).items()):
        value = _available(value)
        if isinstance(value, Tree):
            text = to_block(value._node, depth + 1)
        else:
            text = '"' + value + '"' if isinstance(value, str) else str(_in_block(value))
        lines.append(f"{indent}{name}: {text}")
    return "{\n" + "\n".join(lines) + f"\n{indent[2:]}}}"


def _in_block(value: Any) -> Any:
    if isinstance(value, Tree | dict):
        return _sorted_dict(entries(value), _in_block)
    if isinstance(value, list | tuple) and not is_namedtuple(value):
        return with_items(value, [_in_block(item) for item in value])
    return value.Repr() if hasattr(value, "Repr") else value


def summary(node: Node) -> str:
    """Return what `repr` gives: the target and the first few names."""
    names = [name for name in node.values if name != "cls"]
    shown = [brief(node.values["cls"])] if "cls" in node.values else []
    shown += names[:_MAX_NAMES_IN_SUMMARY] + ["..."] * (len(names) > _MAX_NAMES_IN_SUMMARY)
    return f"<{node.kind}({', '.join(shown)})>"


def visit(
    key: str, value: Any, leaf: Visitor, enter: Visitor | None, leave: Visitor | None
) -> None:
    if isinstance(value, Tree):
        settings = value.IterParams()  # type: ignore[attr-defined]
        parts: Any = ((child_key(key, name), item) for name, item in settings)
    elif (inside := _parts(value)) is not None:
        parts = ((f"{key}[{step}]", item) for step, item in inside)
    else:
        parts = None
    if parts is None or (enter is not None and not enter(key, value)):
        leaf(key, value)
        return
    for child, item in parts:
        visit(child, item, leaf, enter, leave)
    if leave is not None:
        leave(key, value)


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return [(f"'{name}'", item) for name, item in value.items()]
    if (fields := _record_fields(value)) is not None:
        return fields.items()
    if isinstance(value, list | tuple) and all(map(is_named_node, value)):
        return value
    return enumerate(value) if isinstance(value, list | tuple | range) else None


# Lingvo's `TextDiff`.


def text_diff(a: Tree, b: Tree) -> str:
    return "".join(f"{line}\n" for line in _diff_items(entries(a), entries(b), " "))


def _diff_items(a: dict[Any, Any], b: dict[Any, Any], indent: str, key: str = "") -> Iterator[str]:
    for name in in_order(a.keys() | b.keys()):
        label = f"{key}[{name}]" if key else str(name)
        if name not in b:
            yield f">{indent}{label}: {a[name]!s}"
        elif name not in a:
            yield f"<{indent}{label}: {b[name]!s}"
        else:
            yield from _diff_values(a[name], b[name], indent, label)


def _diff_values(a: Any, b: Any, indent: str, key: str) -> list[str]:
    if isinstance(a, Tree | dict) and isinstance(b, Tree | dict):
        if lines := list(_diff_items(entries(a), entries(b), indent + "  ")):
            return [f"?{indent}{key}:", *lines]
        if isinstance(a, Tree) and isinstance(b, Tree):
            kinds = a._node.kind, b._node.kind
            differ = kinds[0] != kinds[1] and any(kind in CALLS for kind in kinds)
            return [f">{indent}{key}: {a!r}", f"<{indent}{key}: {b!r}"] if differ else []
    elif isinstance(a, list | tuple | range) and isinstance(b, list | tuple | range):
        lines = list(_diff_items(dict(enumerate(a)), dict(enumerate(b)), indent, key))
        if lines or type(a) is type(b):
            return lines
    if is_same(a, b):
        return []
    # Values that print alike, such as 1 and '1', are spelled with their types.
    spell = literal if str(a) == str(b) else str
    return [f">{indent}{key}: {spell(a)}", f"<{indent}{key}: {spell(b)}"]
