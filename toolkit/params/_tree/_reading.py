"""Reading settings: following keys and references, and resolving placeholders."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from toolkit._errors import (
    ToolkitAssertionError,
    ToolkitAttributeError,
    ToolkitError,
    ToolkitIndexError,
    ToolkitTypeError,
    ToolkitValueError,
)
from toolkit._suggest import did_you_mean
from toolkit.params._tree._frozen import frozen_view
from toolkit.params._tree._keys import join_key, split_key
from toolkit.params._tree._limits import MAX_TYPED_BYTES, MAX_VALUES, too_many_values
from toolkit.params._tree._node import CALLS, DEEPLY_FROZEN, Node
from toolkit.params._tree._placeholder import FROM_LINGVO, TARGET, Placeholder, is_unsaved
from toolkit.params._tree._ref import Ref
from toolkit.params._tree._values import (
    ATOMS,
    CONTAINERS,
    UNSET,
    Tree,
    holds,
    is_namedtuple,
    items_of,
    map_leaves,
)

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
}
_MAX_KEYS_LISTED = 40


class NotANodeError(ToolkitAssertionError, AttributeError):
    """A key that goes on past a plain value. Lingvo raises an `AssertionError` for it."""


class BrokenReferenceError(ToolkitValueError):
    """A reference that leads nowhere, or back to itself."""


class DanglingReferenceError(BrokenReferenceError, KeyError):
    """A reference to a setting that does not exist."""

    __str__ = Exception.__str__


def prefixed(error: Exception, prefix: str) -> Exception:
    """Return an error of the same kind that also says whose it is."""
    return type(error)(f"{prefix}: {error}")


def is_draft(node: Node) -> bool:
    """Tell whether a call has only what a file spells out, and none of its target's defaults."""
    target = node.values.get("cls")
    return isinstance(target, Placeholder) and target.kind == TARGET


def unknown_setting(node: Node, name: object) -> ToolkitAttributeError:
    key = node.key(str(name))
    if node.schema is not None and not node.schema.accepts(name):
        return ToolkitAttributeError(f"{key}: {node.schema.describe_unknown(str(name))}")
    if name == "Instantiate":
        return ToolkitAttributeError(
            "Instantiate: this node has no target. Make it with params.of(), or give it a `class`."
        )
    # The layouts are Lingvo's.
    if hint := did_you_mean(name, node.values):
        return ToolkitAttributeError(
            f"{key} (did you mean: [{','.join(hint.split(chr(39))[1::2])}])"
        )
    return ToolkitAttributeError(f"{key} (keys are {sorted(node.values)[:_MAX_KEYS_LISTED]})")


def require_setting(node: Node, name: Any, *, importing: bool = True) -> None:
    if name not in node.values and importing and node.kind in CALLS and node.schema is None:
        from toolkit.params._calls._binding import bind_if_possible

        bind_if_possible(node, must=is_draft(node))
    if name not in node.values:
        raise unknown_setting(node, name)


def index_in(container: Any, step: Any, key: str) -> Any:
    """Return the index or dict key that a step of `key` means."""
    if not isinstance(container, CONTAINERS):
        raise NotANodeError(
            f"Cannot introspect {type(container)} for {key}, to find {step!r}: "
            "a key reaches only into nodes, lists, tuples and dicts."
        )
    number = int(step) if isinstance(step, str) and step.removeprefix("-").isdecimal() else step
    if isinstance(container, dict):
        for candidate in (step, number):
            if candidate in container:
                return candidate
        hint = did_you_mean(step, map(str, container)) or f" It has {list(container)[:20]}."
        raise ToolkitAttributeError(f"{key} has no key {step!r}.{hint}")
    if isinstance(number, int):
        if -len(container) <= number < len(container):
            return number % len(container)
        raise ToolkitIndexError(
            f"{key}[{number}] is out of range: {key} has {len(container)} items."
        )
    if is_namedtuple(container) and step in container._fields:  # type: ignore[union-attr]
        return container._fields.index(step)  # type: ignore[union-attr]
    named = [i for i, item in enumerate(container) if is_named_node(item) and item[0] == step]
    if len(named) != 1:
        raise ToolkitAttributeError(f"{key} has {len(named)} items named {step!r}; use an index.")
    return named[0]


def is_named_node(item: Any) -> bool:
    """Tell whether `item` is one of Lingvo's `(name, Params)` pairs."""
    is_pair = isinstance(item, tuple) and len(item) == 2
    return is_pair and isinstance(item[0], str) and isinstance(item[1], Tree)


def indices_in(container: Any, step: Any, key: str) -> list[Any]:
    """As `index_in`; the name of a `(name, Params)` pair leads on to its node."""
    index = index_in(container, step, key)
    by_name = isinstance(step, str) and not isinstance(container, dict)
    return (
        [index, 1]
        if by_name and is_named_node(container[index]) and (container[index][0] == step)
        else [index]
    )


def read(node: Node, name: str) -> Any:
    """Return a setting as its user sees it."""
    if name in node.ready:
        return node.ready[name]
    require_setting(node, name)
    if node.values[name] is UNSET:
        raise ToolkitAttributeError(f"{node.key(name)} has no value yet.")
    node.children(name)
    value = Reader().setting(node, name)
    return frozen_view(value, node.key(name)) if node.frozen == DEEPLY_FROZEN else value


def peek(node: Node, name: str) -> Any:
    """Return a setting with its references followed where they can be. Imports nothing."""
    value = node.values[name]
    if type(value) in ATOMS or not holds(value, Ref):
        return value
    try:
        return Reader(importing=False).setting(node, name)
    except ToolkitError:
        return value


def peek_all(node: Node) -> dict[str, Any]:
    """Return the settings that have a value, as `peek` does."""
    return {name: peek(node, name) for name, raw in node.values.items() if raw is not UNSET}


class Reader:
    """Works out values, each reference once.

    Args:
        importing: Resolve placeholders, rather than return them.
        given: Values that count instead of the settings of one node.
    """

    def __init__(
        self, *, importing: bool = True, given: tuple[Node, Mapping[str, Any]] | None = None
    ) -> None:
        self._importing = importing
        self._given = given
        self._following: dict[tuple[Node, int], str] = {}
        self._followed: dict[tuple[Node, int], tuple[Ref, Any]] = {}
        self._sizes: dict[int, tuple[Any, int]] = {}

    def setting(self, node: Node, name: str) -> Any:
        try:
            return self._evaluate(node, name, self._raw(node, name))
        except RecursionError:
            raise BrokenReferenceError(
                f"{node.describe(name)} starts too long a chain of references."
            ) from None

    def at(self, node: Node, steps: Sequence[Any]) -> Any:
        """Return the value at the end of a key."""
        name = ""
        value = node.tree
        for position, step in enumerate(steps):
            if isinstance(value, Ref | Placeholder):
                value = self._evaluate(node, name, value)
            if isinstance(value, Tree):
                node, name = value._node, step
                value = self._raw(node, name)
            else:
                for index in indices_in(value, step, join_key(steps[:position])):
                    value = value[index]
        if value is UNSET:
            raise ToolkitAttributeError(f"{node.key(name)} has no value yet.")
        return self._evaluate(node, name, value)

    def _raw(self, node: Node, name: str) -> Any:
        if self._given and self._given[0] is node and name in self._given[1]:
            return self._given[1][name]
        require_setting(node, name, importing=self._importing)
        if self._importing and holds(node.values[name], Placeholder):
            _resolve_placeholders(node, name)
        return node.values[name]

    def _evaluate(self, node: Node, name: str, value: Any) -> Any:
        return map_leaves(
            value, lambda leaf: self._follow(node, name, leaf) if isinstance(leaf, Ref) else leaf
        )

    def _follow(self, node: Node, name: str, ref: Ref) -> Any:
        identity = (node, id(ref))
        if identity in self._followed:
            return self._followed[identity][1]
        if identity in self._following:
            trail = list(self._following.items())[list(self._following).index(identity) :]
            keys = list(dict.fromkeys(owner.key(setting) for (owner, _), setting in trail))
            raise BrokenReferenceError(f"References form a cycle: {' -> '.join([*keys, keys[0]])}.")
        self._following[identity] = name
        try:
            if ref.operator == "ref":
                value = self._look_up(node, name, ref.operands[0])
            else:
                value = _calculate(node, name, ref, self._evaluate(node, name, ref.operands))
        finally:
            del self._following[identity]
        if self._size(value) > MAX_VALUES:
            raise too_many_values(node.describe(name))
        self._followed[identity] = (ref, value)
        return value

    def _look_up(self, node: Node, name: str, path: str) -> Any:
        key = path.lstrip(".")
        dots = len(path) - len(key)
        lineage = node.lineage()
        try:
            if dots > len(lineage):
                raise ToolkitAttributeError("it points above the root.")
            return self.at(lineage[dots - 1], split_key(key))
        except (ToolkitAttributeError, ToolkitIndexError, NotANodeError) as error:
            raise DanglingReferenceError(
                f"{node.describe(name)} refers to {path!r}, which leads nowhere: {error}"
            ) from None

    def _size(self, value: Any) -> int:
        """Count the containers in `value`, which references can multiply as YAML's aliases do."""
        if not isinstance(value, CONTAINERS):
            return 0
        if id(value) not in self._sizes:
            size = 1 + sum(self._size(item) for _, item in items_of(value))
            self._sizes[id(value)] = (value, size)
        return self._sizes[id(value)][1]


def _calculate(node: Node, name: str, ref: Ref, operands: Sequence[Any]) -> Any:
    try:
        if ref.operator == "text":
            result = "".join(map(str, operands))
        else:
            result = _OPERATORS[ref.operator](*operands)
    except (TypeError, ValueError, ArithmeticError, MemoryError) as error:
        kind = ToolkitTypeError if isinstance(error, TypeError) else BrokenReferenceError
        raise kind(f"{node.describe(name)}: cannot work out {ref!r}: {error}.") from None
    if isinstance(result, str) and len(result) > MAX_TYPED_BYTES:
        raise too_many_values(node.describe(name))
    return result


def _resolve_placeholders(node: Node, name: str) -> None:
    if node.kind in CALLS and (name == "cls" or node.was_never_set(name)):
        from toolkit.params._calls._binding import bind_if_possible

        # A default that could not be saved comes from the target.
        if name == "cls" or is_unsaved(node.values[name]):
            bind_if_possible(node, must=True)
            require_setting(node, name)

    def resolve(leaf: Any) -> Any:
        try:
            return leaf.resolve() if isinstance(leaf, Placeholder) else leaf
        except ToolkitError as error:
            if leaf.kind in FROM_LINGVO:
                return leaf
            raise prefixed(error, node.describe(name)) from None

    node.store(name, map_leaves(node.values[name], resolve))
