"""The state behind one `Params`: its values, their history, and its place in the tree."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from toolkit._errors import ToolkitAssertionError, ToolkitAttributeError, ToolkitIndexError
from toolkit._suggest import close_names
from toolkit.params._origins import Assignment, History, LazyOrigin, assignments_in, describe_origin
from toolkit.params._values import (
    ATOMS,
    CONTAINERS,
    TARGET,
    Deferred,
    SpelledCall,
    child_key,
    immutable,
    is_array,
    is_dataclass_instance,
    is_flat,
    is_instance_of,
    is_namedtuple,
    items_of,
    join_key,
    leaves,
    map_leaves,
    snapshot,
    thawed,
    with_items,
)

if TYPE_CHECKING:
    from toolkit.params._schema import Schema


# The kinds of node, named as a saved file spells them.
PLAIN, INSTANTIABLE, OF, PARTIAL = KINDS = ("Params", "InstantiableParams", "of", "partial")
CALLS = (OF, PARTIAL)

# A setting of such a name is read with `Get`: as an attribute, it would hide the method.
RESERVED = frozenset(
    """Copy Define Delete Freeze FromProto FromText FromTextWithTypes Get GetKeys Instantiate
    IsImmutable IterParams MergeCommonKeysFrom Origins Override ParamIsSet Set TextDiff ToDict
    ToProto ToText ToTextWithTypes Visit _node""".split()  # noqa: SIM905
)
THAWED, FROZEN, DEEPLY_FROZEN = range(3)
_CHANGEABLE = (*CONTAINERS, set)
_TREE_CLASSES: dict[str, type] = {}
_MAX_KEYS_LISTED = 40


class Tree:
    """The base of `Params`, which is on top of the package since its methods use all of it.

    A subclass names the `kinds` of node that it stands for, so that the layers below can make it.
    """

    __slots__ = ("__dict__", "__weakref__", "_node")
    _node: "Node"

    def __init_subclass__(cls, kinds: tuple[str, ...] = (), **options: Any) -> None:
        super().__init_subclass__(**options)
        _TREE_CLASSES.update(dict.fromkeys(kinds, cls))

    def Copy(self) -> Self:
        """Return a deep copy, with the origins. The copy of a frozen tree is frozen."""
        twin: Self = self._node.copy()
        return twin


class Node:
    """The settings of one `Params`.

    `values` holds them as they were set. Those that need no work to be read are also in `ready`,
    the `__dict__` of the `Params`, where Python finds them without calling any code of ours.
    """

    __slots__ = (
        "frozen",
        "help",
        "history",
        "kind",
        "made_from",
        "parent",
        "ready",
        "schema",
        "slot",
        "tree",
        "values",
    )

    def __init__(self, tree: Any, kind: str) -> None:
        self.tree = tree
        self.kind = kind
        self.ready: dict[str, Any] = tree.__dict__
        self.values: dict[str, Any] = {}
        self.history: dict[str, History] = {}
        self.help: dict[str, str] = {}
        self.frozen = THAWED
        self.schema: Schema | None = None  # Of a call, once its target is imported.
        self.made_from: type | None = None  # A program's config class, whose fields have types.
        # References start from `parent`. A copy keeps it, but is in no `slot` of it.
        self.parent: Node | None = None
        self.slot: str | None = None
        object.__setattr__(tree, "_node", self)

    def assign(self, name: str, value: Any, origin: LazyOrigin, *, default: bool = False) -> None:
        if type(value) in ATOMS and name in self.ready and type(self.ready[name]) in ATOMS:
            self.values[name] = self.ready[name] = value
        else:
            self.store(name, value)
            value = snapshot(self.values[name])
        self.history[name] = (value, origin, default, self.history.get(name))

    def store(self, name: str, value: Any) -> None:
        if type(self.values.get(name)) not in ATOMS:
            self._release(name)
        is_ready = name not in RESERVED and not (self.kind in CALLS and name in untyped_in(self))
        if type(value) not in ATOMS:
            value, is_plain = self._adopt(name, thawed(value))
            is_ready = is_ready and is_plain
        self.values[name] = value
        if is_ready:
            self.ready[name] = value
        else:
            self.ready.pop(name, None)

    def remove(self, name: str) -> None:
        self._release(name)
        for table in (self.values, self.ready, self.history, self.help):
            table.pop(name, None)

    def require_thawed(self, name: str) -> None:
        if self.frozen:
            raise immutable(self.key(name))

    def was_never_set(self, name: str) -> bool:
        _, _, is_default, _ = self.history[name]
        return is_default

    def assignments(self, name: str) -> list[Assignment]:
        return assignments_in(self.history.get(name))

    def last_assigned(self, name: str) -> Any:
        """Return a setting as it was assigned, before any change in place."""
        value, _, _, _ = self.history[name]
        return value

    def origin(self, name: str) -> LazyOrigin:
        _, origin, _, _ = self.history[name]
        return origin

    def where(self, name: str) -> str:
        return describe_origin(self.origin(name))

    def describe(self, name: str) -> str:
        return f"{self.key(name)} ({self.where(name)})" if name in self.history else self.key(name)

    def key(self, name: str = "") -> str:
        """Return the key from the root to this node, or to one of its settings."""
        parts = [name] if name else []
        node = self
        while node.parent is not None and node.slot is not None:
            siblings = leaves(node.parent.values.get(node.slot), node.slot)
            parts.append(next((key for key, leaf in siblings if leaf is node.tree), node.slot))
            node = node.parent
        return ".".join(reversed(parts))

    def lineage(self) -> list["Node"]:
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes

    def children(self, name: str, key: str = "") -> list[tuple[str, "Node"]]:
        """Return the nodes in one setting, and take in any that were appended to its list."""
        value = self.values[name]
        if type(value) in ATOMS:
            return []
        self.store(name, value)
        found = leaves(self.values[name], key)
        return [(at, leaf._node) for at, leaf in found if isinstance(leaf, Tree)]

    def walk(self, key: str = "") -> Iterator[tuple[str, "Node"]]:
        yield key, self
        for name in list(self.values):
            for at, child in self.children(name, child_key(key, name)):
                yield from child.walk(at)

    def take_in_appended(self) -> None:
        list(self.walk())

    def copy(self, *, deep: bool = True) -> Any:
        twin = Node(object.__new__(type(self.tree)), self.kind)
        twin.values = self.values.copy()
        twin.history = self.history.copy()
        twin.help = self.help.copy()
        twin.ready.update(self.ready)
        twin.frozen, twin.schema, twin.parent = self.frozen, self.schema, self.parent
        twin.made_from = self.made_from
        if deep:
            copies: dict[int, Any] = {}
            for name, value in self.values.items():
                if type(value) not in ATOMS:
                    twin.values[name] = None
                    twin.store(name, self._copy_value(value, copies))
        return twin.tree

    def _copy_value(self, value: Any, copies: dict[int, Any]) -> Any:
        kind = type(value)
        if kind in ATOMS or isinstance(value, Deferred):
            return value
        if isinstance(value, Tree):
            if id(value) not in copies:  # As in Lingvo, one node in two places stays one.
                copies[id(value)] = value.Copy()
            return copies[id(value)]
        if kind in CONTAINERS:
            if is_flat(value):
                return kind(value)
            return with_items(value, [self._copy_value(x, copies) for _, x in items_of(value)])
        # An argument may be a live object, such as a loaded corpus; only data is duplicated.
        is_data = isinstance(value, (*CONTAINERS, set, bytearray)) or is_array(value)
        if self.kind in CALLS and not (is_data or is_dataclass_instance(value)):
            return value
        # As in Lingvo: these stand for something outside the tree, and are known by identity.
        if is_instance_of(value, "tensorflow", "Tensor") or is_instance_of(value, "sympy", "Basic"):
            return value
        import copy

        return copy.deepcopy(value)

    def _release(self, name: str) -> None:
        for _, leaf in leaves(self.values.get(name)):
            if isinstance(leaf, Tree) and leaf._node.parent is self and leaf._node.slot == name:
                leaf._node.slot = None

    def _adopt(self, name: str, value: Any) -> tuple[Any, bool]:
        """Become the parent of the nodes in `value`. Also tell if it can be read as it is."""
        if isinstance(value, Tree):
            return self._adopt_node(name, value._node), True
        is_container = isinstance(value, _CHANGEABLE)
        is_plain = not (is_container and self.frozen == DEEPLY_FROZEN)
        # A call's list of nodes may be appended to, which the next read has to notice.
        watched = is_container and self.kind in CALLS
        if watched and not value:
            return value, False
        if type(value) in CONTAINERS and is_flat(value):
            return value, is_plain

        def take(leaf: Any) -> Any:
            nonlocal is_plain
            if isinstance(leaf, Deferred):
                is_plain = False
            elif isinstance(leaf, Tree):
                is_plain = is_plain and not watched
                return self._adopt_node(name, leaf._node)
            return leaf

        return map_leaves(value, take), is_plain

    def _adopt_node(self, name: str, child: "Node") -> Any:
        is_above = child in self.lineage()
        if (self.kind in CALLS or child.kind in CALLS) and (child.slot is not None or is_above):
            # Each place has a call of its own, so that `layers[0].dim=8` changes one layer.
            child = child.copy()._node
        elif is_above:
            return child.tree
        child.parent, child.slot = self, name
        return child.tree


def new_node(kind: str) -> Node:
    return Node(object.__new__(_TREE_CLASSES[kind]), kind)


def is_draft(node: Node) -> bool:
    """Tell whether a call has only what a file spells out, and none of its target's defaults."""
    target = node.values.get("cls")
    return isinstance(target, SpelledCall) and target.kind == TARGET


def untyped_in(node: Node) -> Mapping[str, Sequence[tuple[Any, ...]]]:
    """Return, by argument, each `UntypedText` that waits for the import of a call's target."""
    extras = node.values["cls"].args[3:] if is_draft(node) else ()
    return extras[0] if extras and isinstance(extras[0], dict) else {}


# One step along a key: into a node, a list or a dict.


class NotANodeError(ToolkitAssertionError, AttributeError):
    """A key that goes on past a plain value. Lingvo raises an `AssertionError` for it."""


def unknown_setting(node: Node, name: object) -> ToolkitAttributeError:
    key = node.key(str(name))
    if node.schema is not None and not node.schema.accepts(name):
        return ToolkitAttributeError(f"{key}: {node.schema.describe_unknown(str(name))}")
    if name == "Instantiate":
        return ToolkitAttributeError(
            "Instantiate: this node has no target. Make it with params.of(), or give it a `class`."
        )
    # Both messages are worded as Lingvo's.
    if close := close_names(name, node.values):
        return ToolkitAttributeError(f"{key} (did you mean: [{','.join(close)}])")
    return ToolkitAttributeError(f"{key} (keys are {sorted(node.values)[:_MAX_KEYS_LISTED]})")


def step_into(container: Any, steps: Sequence[Any], start: int) -> tuple[list[Any], int]:
    """Return the indices that `steps` lead to from position `start`, and the position after them.

    A dict's key may have dots, and so take several steps. The name of one of Lingvo's
    `(name, Params)` pairs gives two indices: the pair's, and its node's.
    """
    key, step = join_key(steps[:start]), steps[start]
    if not isinstance(container, dict):
        index = _index_in(container, step, key)
        is_by_name = is_named_node(container[index]) and container[index][0] == step
        return [index, 1] if is_by_name else [index], start + 1
    for end in range(start + 1, len(steps) + 1):
        typed = step if end == start + 1 else ".".join(map(str, steps[start:end]))
        for candidate in key_spellings(typed):
            leads_on = isinstance(container.get(candidate), (Tree, Deferred, *CONTAINERS))
            if candidate in container and (end == len(steps) or leads_on):
                return [candidate], end
    if step in container:  # The next step then says that it leads nowhere.
        return [step], start + 1
    typed = ".".join(map(str, steps[start:]))
    close = close_names(typed, map(str, container)) or close_names(step, map(str, container))
    meant = " or ".join(f"{key}[{name!r}]" for name in container if str(name) in close)
    hint = f"Did you mean {meant}?" if close else f"It has {list(container)[:20]}."
    raise ToolkitAttributeError(f"{key} has no key {step!r}. {hint}")


def key_spellings(typed: Any) -> list[Any]:
    """Return the dict keys that a step may mean. A shell takes the quotes out of `weights['1']`."""
    if not isinstance(typed, str):
        return [typed, str(typed)]
    if re.fullmatch(r"-?\d{1,18}", typed):
        return [typed, int(typed)]
    is_float = re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", typed)
    return [typed, float(typed)] if is_float else [typed]


def _index_in(container: Any, step: Any, key: str) -> Any:
    if not isinstance(container, CONTAINERS):
        raise NotANodeError(
            f"Cannot introspect {type(container)} for {key}, to find {step!r}: "
            "a key reaches only into nodes, lists, tuples and dicts."
        )
    number = int(step) if isinstance(step, str) and step.removeprefix("-").isdecimal() else step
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
