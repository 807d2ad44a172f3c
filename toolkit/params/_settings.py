"""Reading and changing settings by key, following references and resolving placeholders."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeVar

from toolkit._errors import (
    ToolkitAttributeError,
    ToolkitError,
    ToolkitIndexError,
    ToolkitTypeError,
    ToolkitValueError,
)
from toolkit.params._node import (
    CALLS,
    DEEPLY_FROZEN,
    Node,
    NotANodeError,
    Tree,
    is_draft,
    key_spellings,
    step_into,
    unknown_setting,
    untyped_in,
)
from toolkit.params._origins import LazyOrigin, describe_origin, is_collected, prefixed, with_cause
from toolkit.params._placeholder import Placeholder
from toolkit.params._ref import Ref
from toolkit.params._spelling import brief, is_untouched
from toolkit.params._values import (
    ATOMS,
    CONTAINERS,
    FROM_LINGVO,
    MAX_TYPED_BYTES,
    MAX_VALUES,
    UNRESOLVED,
    UNSAVED,
    UNSET,
    frozen_view,
    holds,
    is_flat,
    is_unsaved,
    items_of,
    join_key,
    leaves,
    map_leaves,
    replace_item,
    split_key,
    too_many_values,
)

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
}

Destination = TypeVar("Destination", bound=Tree)


class BrokenReferenceError(ToolkitValueError):
    """A reference that leads nowhere, or back to itself."""


class DanglingReferenceError(BrokenReferenceError, KeyError):
    """A reference to a setting that does not exist."""

    __str__ = Exception.__str__


def require_setting(node: Node, name: Any, *, importing: bool = True) -> None:
    if name not in node.values and importing and node.kind in CALLS and node.schema is None:
        from toolkit.params._binding import bind_if_possible

        bind_if_possible(node, must=is_draft(node))
    if name not in node.values:
        raise unknown_setting(node, name)


def read(node: Node, name: str) -> Any:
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
    return {name: peek(node, name) for name, raw in node.values.items() if raw is not UNSET}


def entries(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else peek_all(value._node)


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
            return self.evaluate(node, name, self._raw(node, name))
        except RecursionError:
            raise BrokenReferenceError(
                f"{node.describe(name)} starts too long a chain of references."
            ) from None

    def at(self, node: Node, steps: Sequence[Any]) -> Any:
        return self._present(*self._walk(node, steps, len(steps))[:3])

    def holder(self, node: Node, steps: Sequence[Any]) -> Node | None:
        """Return the node whose setting a key's last step names; None if it names an item."""
        node, name, raw, position = self._walk(node, steps, len(steps) - 1)
        value = None if position == len(steps) else self._present(node, name, raw)
        return value._node if isinstance(value, Tree) else None

    def _present(self, node: Node, name: str, raw: Any) -> Any:
        if raw is UNSET:
            raise ToolkitAttributeError(f"{node.key(name)} has no value yet.")
        return self.evaluate(node, name, raw)

    def _walk(self, node: Node, steps: Sequence[Any], end: int) -> tuple[Node, str, Any, int]:
        """Follow steps up to `end`. Return the setting there, the raw value, and the position."""
        name, value, position = "", node.tree, 0
        while position < end:
            if isinstance(value, Ref | Placeholder):
                value = self.evaluate(node, name, value)
            if isinstance(value, Tree):
                node, name = value._node, steps[position]
                value, position = self._raw(node, name), position + 1
            else:
                indices, position = step_into(value, steps, position)
                for index in indices:
                    value = value[index]
        return node, name, value, position

    def _raw(self, node: Node, name: str) -> Any:
        if self._given and self._given[0] is node and name in self._given[1]:
            return self._given[1][name]
        require_setting(node, name, importing=self._importing)
        if self._importing and name in untyped_in(node):
            from toolkit.params._binding import settle_words

            settle_words(node, [name], importing=True)
        if self._importing and holds(node.values[name], Placeholder):
            _resolve_placeholders(node, name)
        return node.values[name]

    def evaluate(self, node: Node, name: str, value: Any) -> Any:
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
            message = f"References form a cycle: {' -> '.join([*keys, keys[0]])}."
            raise with_cause(BrokenReferenceError(message), frozenset(keys))
        self._following[identity] = name
        try:
            if ref.operator == "ref":
                value = self._look_up(node, name, ref.operands[0])
            else:
                value = _calculate(node, name, ref, self.evaluate(node, name, ref.operands))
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
    if any(isinstance(x, Placeholder) and x.kind in (UNSAVED, UNRESOLVED) for x in operands):
        raise BrokenReferenceError(f"{node.describe(name)}: a part of {ref!r} has no value.")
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
        from toolkit.params._binding import bind_if_possible

        # A default that could not be saved comes from the target.
        if name == "cls" or is_unsaved(node.values[name]):
            bind_if_possible(node, must=True)
            require_setting(node, name)

    keys = {id(leaf): key for key, leaf in leaves(node.values[name], node.key(name))}

    def resolve(leaf: Any) -> Any:
        try:
            return leaf.resolve(key=keys[id(leaf)]) if isinstance(leaf, Placeholder) else leaf
        except ToolkitError as error:
            if leaf.kind in FROM_LINGVO:
                return leaf
            raise prefixed(error, node.describe(name)) from None

    node.store(name, map_leaves(node.values[name], resolve))


# Changing settings by key, all or none.


class Spot(NamedTuple):
    """A setting, or an item inside it."""

    node: Node
    name: str
    indices: tuple[Any, ...] = ()

    @property
    def key(self) -> str:
        return self.node.key(self.name) + "".join(f"[{index!r}]" for index in self.indices)

    @property
    def value(self) -> Any:
        value = self.node.values.get(self.name, UNSET)
        for index in self.indices:
            value = value.get(index, UNSET) if isinstance(value, dict) else value[index]
        return value

    @property
    def declared_type(self) -> Any:
        from toolkit.params._schema import schema_of
        from toolkit.params._types import type_inside

        schema = schema_of(self.node.made_from) if self.node.made_from else self.node.schema
        return type_inside(schema.annotation(self.name) if schema else Any, self.indices)


def locate(node: Node, steps: Sequence[Any], *, may_add: bool = False) -> Spot:
    """Find where a key is stored. Its last name may be new; with `may_add`, a dict's too."""
    spot = Spot(node, steps[0])
    position = 1
    while position < len(steps):
        require_setting(spot.node, spot.name)
        if isinstance(spot.value, Placeholder):
            read(spot.node, spot.name)
        value = spot.value
        if isinstance(value, Tree):
            spot, position = Spot(value._node, steps[position]), position + 1
            continue
        if isinstance(value, Ref):
            raise ToolkitValueError(
                f"{join_key(steps)}: {spot.key} is {value!r}, and a reference goes one way. "
                "Use the key of what it refers to."
            )
        try:
            indices, position = step_into(value, steps, position)
        except ToolkitError as error:
            if not (may_add and isinstance(value, dict)):
                raise
            indices, position = [_new_key(spot, steps[position:], error)], len(steps)
        spot = Spot(spot.node, spot.name, (*spot.indices, *indices))
    return spot


def _new_key(spot: Spot, steps: Sequence[Any], unknown: Exception) -> Any:
    """Return the key that `steps` add to the dict at `spot`, in the type that its keys have."""
    from toolkit.params._types import class_of, fits, item_type, key_type, options

    present, declared = spot.value, options(spot.declared_type)
    typed = steps[0] if len(steps) == 1 else ".".join(map(str, steps))
    item_classes = {class_of(o) for one in declared for o in options(item_type(one, typed))}
    is_flat_dict = is_flat(present) and (
        item_classes <= ATOMS or any(type(k) is float or "." in str(k) for k in present)
    )
    if len(steps) > 1 and not is_flat_dict:  # It may as well be a misspelt way to a deeper key.
        raise type(unknown)(f"{unknown} To add that key, write +{spot.key}[{typed!r}]=VALUE.")
    allowed = [key_type(one) for one in declared if class_of(one) is not NoneType]
    spellings = key_spellings(typed)
    fitting = [key for key in spellings if any(fits(key, one) for one in allowed)] or spellings
    present_types = set(map(type, present))
    return next((key for key in fitting if type(key) in present_types), fitting[0])


def set_setting(node: Node, name: str, value: Any, origin: LazyOrigin) -> None:
    node.require_thawed(name)
    if node.kind in CALLS:
        from toolkit.params._binding import set_argument

        set_argument(node, name, value, origin)
    elif name in node.values:
        node.assign(name, value, origin)
    else:
        error = unknown_setting(node, name)
        if not is_collected(prefixed(error, describe_origin(origin))):
            raise error


def set_at(spot: Spot, value: Any, origin: LazyOrigin) -> None:
    if spot.indices:
        value = replace_item(spot.node.values[spot.name], spot.indices, value)
    set_setting(spot.node, spot.name, value, origin)


class Transaction:
    """A context manager whose changes are undone if it ends with an error."""

    def __init__(self) -> None:
        self._before: dict[Node, Node] = {}

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            for node, before in self._before.items():
                take_over(node, before)

    def touch(self, node: Node) -> None:
        """Call this before changing `node`."""
        if node not in self._before:
            self._before[node] = node.copy(deep=False)._node

    def set(self, spot: Spot, value: Any, origin: LazyOrigin) -> None:
        self.touch(spot.node)
        set_at(spot, value, origin)

    def delete(self, spot: Spot) -> None:
        """Remove a setting. An argument of a target goes back to its default."""
        node, name, _ = spot
        node.require_thawed(name)
        require_setting(node, name)
        if name == "cls" and node.kind in CALLS:
            raise ToolkitAttributeError(f"{spot.key} is not a setting that can be deleted.")
        self.touch(node)
        node.remove(name)
        if node.schema is not None:
            from toolkit.params._binding import add_defaults

            add_defaults(node, node.schema)


def take_over(node: Node, source: Node) -> None:
    """Give `node` the settings of `source`, which is not used again."""
    for name in list(node.values):
        node.remove(name)
    node.kind, node.schema = source.kind, source.schema
    node.history, node.help = source.history.copy(), source.help.copy()
    for name, value in list(source.values.items()):
        source.remove(name)
        node.store(name, value)


# Giving a node of Lingvo's kind another class.


def swap_class(node: Node, cls: Any, origin: LazyOrigin, edit: Transaction) -> None:
    from toolkit.params._binding import warn_dropped

    node.require_thawed("cls")
    edit.touch(node)
    names = [name for name in node.values if name != "cls"]
    if not names or isinstance(cls, NoneType | Placeholder) or node.values["cls"] in (None, cls):
        node.assign("cls", cls, origin)
        return
    fresh = cls.Params() if callable(getattr(cls, "Params", None)) else None
    if not isinstance(fresh, Tree):
        raise ToolkitValueError(
            f"{node.key('cls')}: {brief(cls)} has no Params() to tell its settings, and the old "
            f"class's would stay behind. Replace the node, or assign its cls in code."
        )
    new = fresh._node.copy()._node
    explicit = [name for name in names if _was_changed(node, name)]
    dropped = [f"{n}={brief(node.values[n], n)}" for n in explicit if n not in new.values]
    for name in explicit:
        if name in new.values:
            new.store(name, node.values[name])
            new.history[name] = node.history[name]
    new.history["cls"] = node.history["cls"]
    take_over(node, new)
    node.assign("cls", cls, origin)
    warn_dropped(node, dropped)


def _was_changed(node: Node, name: str) -> bool:
    below = [inner for _, child in node.children(name) for _, inner in child.walk()]
    return not is_untouched(node, name) or any(
        not is_untouched(inner, key) for inner in below for key in inner.values
    )


# Lingvo's functions for copying settings from one node to another.


def CopyFieldsTo(
    from_p: Tree,
    to_p: Destination,
    skip: str | Iterable[str] | None = None,
    ignore_unknown_keys: bool = False,
) -> Destination:
    """Copy all settings but `cls` and `skip`, and return `to_p`."""
    wanted = to_p._node.values if ignore_unknown_keys else from_p._node.values
    return CopyFieldsSubsetTo(from_p, to_p, wanted.keys() - _names(skip))


def CopyFieldsSubsetTo(
    from_p: Tree, to_p: Destination, fields_to_set: str | Iterable[str] | None
) -> Destination:
    """Copy the named settings, and return `to_p`."""
    wanted = _names(fields_to_set) - {"cls"}
    source: Any = from_p  # Through `Get` and `Set`, which a subclass may replace.
    destination: Any = to_p
    names = [n for n, value in from_p._node.values.items() if n in wanted and value is not UNSET]
    values = {name: source.Get(name) for name in names}
    destination.Set(**{n: v.Copy() if isinstance(v, Tree) else v for n, v in values.items()})
    return to_p


def _names(names: str | Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())
