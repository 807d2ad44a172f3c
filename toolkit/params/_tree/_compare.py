"""Equality of trees and values, and Lingvo's `TextDiff`."""

from collections.abc import Iterator
from typing import Any

from toolkit.params._formats._literal._writer import as_call, can_be_saved, literal
from toolkit.params._tree._names import is_same_name
from toolkit.params._tree._node import CALLS, Node
from toolkit.params._tree._placeholder import NAMES, OPAQUE, TF_DTYPE, UNSAVED, Placeholder
from toolkit.params._tree._reading import is_draft, peek_all
from toolkit.params._tree._values import (
    ATOMS,
    Deferred,
    Tree,
    fields_of,
    is_array,
    is_dataclass_instance,
)


def is_equal(a: Any, b: Any, *, typed: bool = False) -> bool:
    """As `==`, but arrays compare as wholes, NaN equals NaN, and placeholders go by name.

    With `typed`, `1`, `1.0` and `True` differ.
    """
    if a is b:
        return True
    if type(a) in ATOMS and type(b) in ATOMS:
        return (not typed or type(a) is type(b)) and (a == b or (a != a and b != b))
    if isinstance(a, Placeholder) or isinstance(b, Placeholder):
        return stands_for(a, b) if isinstance(a, Placeholder) else stands_for(b, a)
    if isinstance(a, Tree) and isinstance(b, Tree):
        return _are_equal_nodes(a._node, b._node, typed)
    if isinstance(a, Deferred) or isinstance(b, Deferred):
        return type(a) is type(b) and literal(a) == literal(b)
    if typed and type(a) is not type(b):
        return False
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_equal(a[k], b[k], typed=typed) for k in a)
    if any(isinstance(a, kind) and isinstance(b, kind) for kind in (list, tuple)):
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) and all(is_equal(x, y, typed=typed) for x, y in pairs)
    if type(a) is type(b) and is_dataclass_instance(a):
        return is_equal(fields_of(a), fields_of(b), typed=typed)
    return _are_equal_objects(a, b, typed)


def is_same(a: Any, b: Any) -> bool:
    return is_equal(a, b, typed=True)


def is_untouched(node: Node, name: str) -> bool:
    """Tell whether a setting was never set, nor changed in place."""
    return node.was_never_set(name) and is_same(node.values[name], node.history[name][0])


def stands_for(placeholder: Placeholder, value: Any) -> bool:
    needs_code = placeholder.kind == "record" or placeholder.kind.endswith("_of")
    if needs_code and not isinstance(value, Placeholder):
        resolved = placeholder.without_importing()
        if resolved is not placeholder:
            return is_same(resolved, value)
    call = as_call(value) if type(value) not in (int, float, str, bool) else None
    if call is None or call[0] == UNSAVED:
        return placeholder.kind == UNSAVED and literal(placeholder) == literal(value)
    if {placeholder.kind, call[0]} == {OPAQUE, TF_DTYPE}:  # Text without types cannot tell.
        return call[1:] == placeholder.args
    if placeholder.kind in NAMES:
        return call[0] in NAMES and is_same_name(placeholder.args[0], call[1])
    return call[0] == placeholder.kind and is_same(call[1:], placeholder.args)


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


def text_diff(a: Tree, b: Tree) -> str:
    return "".join(f"{line}\n" for line in _diff_items(entries(a), entries(b), " "))


def entries(value: Any) -> dict[Any, Any]:
    """Return a dict as it is, or the settings of a node."""
    return value if isinstance(value, dict) else peek_all(value._node)


def in_order(keys: Any) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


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
