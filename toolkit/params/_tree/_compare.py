"""Equality of trees and values."""

from typing import Any

from toolkit.params._tree._node import CALLS, Node, Tree, is_draft
from toolkit.params._tree._spelling import can_be_saved, literal
from toolkit.params._values._containers import ATOMS, fields_of, is_array, is_dataclass_instance
from toolkit.params._values._deferred import Deferred, SpelledCall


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
