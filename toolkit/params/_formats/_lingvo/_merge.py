"""`FromText`: setting the keys of an existing tree from text."""

from collections.abc import Mapping
from typing import Any

from toolkit._errors import ToolkitError, ToolkitTypeError, ToolkitValueError
from toolkit.params._calls._binding import warn_dropped
from toolkit.params._formats._lingvo._gaps import Gap, find_gaps
from toolkit.params._formats._lingvo._syntax import (
    Statement,
    normalize,
    refuse_duplicates,
    scan,
    split_types,
)
from toolkit.params._formats._lingvo._values import read_over
from toolkit.params._formats._literal._writer import brief
from toolkit.params._formats._lossless._reader import is_lossless, read_lossless
from toolkit.params._params import InstantiableParams, Params
from toolkit.params._tree._compare import is_same, is_untouched
from toolkit.params._tree._editing import Edit, Spot, locate, take_over
from toolkit.params._tree._keys import split_key
from toolkit.params._tree._node import CALLS, INSTANTIABLE, PLAIN, Node
from toolkit.params._tree._origins import Place, warn_caller
from toolkit.params._tree._placeholder import LINGVO_TYPE, Placeholder
from toolkit.params._tree._reading import peek, prefixed, require_setting, unknown_setting
from toolkit.params._tree._ref import Ref
from toolkit.params._tree._values import UNSET, Tree, holds, is_simple, map_leaves

_SOURCE = "line "
_FEWEST_LINES_OF_A_DUMP = 5  # An edit of a few keys may cover a small tree by chance.


def merge_text(root: Node, text: str, types: Mapping[str, str] | None, place: Place) -> None:
    """Set what `text` names, all or none. Without `types`, they are at the end of the text."""
    if not isinstance(text, str):
        raise ToolkitTypeError(f"FromText takes a string; found {type(text).__name__}.")
    text = normalize(text)
    if is_lossless(text):
        with Edit() as edit:
            _merge_tree(root, read_lossless(text, "text", place)._node, edit, is_root=True)
        return
    statements = scan(text, _SOURCE)
    is_dump = False
    if types is None:
        statements, types = split_types(statements)
        is_dump = types is not None
    root.require_thawed(statements[0].key if statements else "")
    refuse_duplicates(statements, _SOURCE)
    # Classes first, since they decide which other keys exist.
    if "cls" in text:
        statements.sort(key=lambda s: s.key.count(".") if s.key.endswith("cls") else len(text))
    with Edit() as edit:
        _Merger(root, statements, types or {}, place, edit).run()
        if is_dump or len(statements) >= _FEWEST_LINES_OF_A_DUMP:
            _close_gaps(find_gaps(root, {s.key for s in statements}), place, edit, is_dump)


def _close_gaps(gaps: list[Gap], place: Place, edit: Edit, is_dump: bool) -> None:
    """Only `ToTextWithTypes` is surely whole, and even it may be older than a key."""
    for node, name, length in gaps:
        if is_dump and length:
            edit.set(Spot(node, name), node.values[name][:length], place)
            continue
        key = node.key(name) + (f"[{length}:]" if length else "")
        warn_caller(
            f"The text sets everything but {key}, which stays as it was. Plain text has no line "
            "for what is empty; if that is the cause, use ToText(lossless=True)."
        )


class _Merger:
    def __init__(
        self, root: Node, lines: list[Statement], types: Mapping[str, str], place: Place, edit: Edit
    ) -> None:
        self._root, self._statements, self._types = root, lines, types
        self._place, self._edit = place, edit
        self._plain_nodes: dict[str, Node] = {}

    def run(self) -> None:
        for statement in self._statements:
            prefix, _, name = statement.key.rpartition(".")
            node = self._plain_nodes.get(prefix)
            old = UNSET if node is None else node.values.get(name, UNSET)
            # Most lines replace a simple value in a node that an earlier line has found.
            if node is not None and is_simple(old) and name != "cls":
                node.assign(name, self._read(statement, old), self._place)
            else:
                self._set(statement, prefix)

    def _set(self, statement: Statement, prefix: str) -> None:
        spot = locate(self._root, split_key(statement.key))
        node = spot.node
        require_setting(node, spot.name)
        old = peek(node, spot.name)
        for index in spot.indices:
            old = old[index]
        value = self._read(statement, None if old is UNSET else old)
        is_class = spot.name == "cls" and not spot.indices
        if (is_class or holds(spot.value, Ref)) and is_same(value, old):
            return
        if is_class and node.kind == INSTANTIABLE and not self._sets_all_of(spot, prefix):
            swap_class(node, value, self._place, self._edit)
        else:
            self._edit.set(spot, value, self._place)
        if is_class or holds(old, Tree):
            self._plain_nodes.clear()
        elif node.kind not in CALLS and not spot.indices:
            self._plain_nodes[prefix] = node

    def _sets_all_of(self, spot: Spot, prefix: str) -> bool:
        """Tell whether the text has the very keys that the node has, so that none stays behind."""
        start = f"{prefix}." if prefix else ""
        inside = [s.key[len(start) :] for s in self._statements if s.key.startswith(start)]
        names = {key.partition(".")[0].partition("[")[0] for key in inside}
        with_lines = {name for name, value in spot.node.values.items() if not _is_empty(value)}
        return with_lines <= names <= spot.node.values.keys() and len(names) > 1

    def _read(self, statement: Statement, old: Any) -> Any:
        key, text, line = statement
        try:
            value = read_over(text, old, self._types.get(key))
            is_final = is_simple(value) or holds(old, Placeholder)
            return value if is_final else map_leaves(value, _imported)
        except ToolkitError as error:
            raise prefixed(error, f"{_SOURCE}{line}: {key}") from None
        except (ValueError, TypeError) as error:
            advice = f" {error}" if str(error).endswith(".") else ""
            wanted = self._types.get(key) or type(old).__name__
            raise ToolkitValueError(
                f"{_SOURCE}{line}: {key}: cannot read {brief(text, key)} as {wanted}.{advice}"
            ) from None


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple | Params) and len(value) == 0


def _imported(leaf: Any) -> Any:
    is_named = isinstance(leaf, Placeholder) and leaf.kind in (LINGVO_TYPE, "message")
    return leaf.resolve() if is_named else leaf


def swap_class(node: Node, cls: Any, place: Place, edit: Edit) -> None:
    """Give a node of Lingvo's kind another class, with that class's settings."""
    node.require_thawed("cls")
    edit.touch(node)
    names = [name for name in node.values if name != "cls"]
    if (
        not names
        or cls is None
        or node.values["cls"] in (None, cls)
        or isinstance(cls, Placeholder)
    ):
        node.assign("cls", cls, place)
        return
    fresh = cls.Params() if callable(getattr(cls, "Params", None)) else None
    if not isinstance(fresh, Params):
        raise ToolkitValueError(
            f"{node.key('cls')}: {brief(cls)} has no Params() to tell its settings, and the old "
            f"class's would stay behind. Replace the node, or assign its cls in code."
        )
    new = fresh.Copy()._node
    explicit = [name for name in names if _was_changed(node, name)]
    dropped = [f"{n}={brief(node.values[n], n)}" for n in explicit if n not in new.values]
    for name in explicit:
        if name in new.values:
            new.store(name, node.values[name])
            new.history[name] = node.history[name]
    new.history["cls"] = node.history["cls"]
    take_over(node, new)
    node.assign("cls", cls, place)
    warn_dropped(node, dropped)


def _was_changed(node: Node, name: str) -> bool:
    below = [inner for _, child in node.children(name) for _, inner in child.walk()]
    return not is_untouched(node, name) or any(
        not is_untouched(inner, key) for inner in below for key in inner.values
    )


def _merge_tree(node: Node, source: Node, edit: Edit, *, is_root: bool = False) -> None:
    """Make `node` equal to `source`. Nodes of the same shape keep their identity and help."""
    node.require_thawed(next(iter(source.values), ""))
    edit.touch(node)
    is_alike = node.kind == source.kind and node.kind not in CALLS and bool(node.values)
    is_alike = is_alike and is_same(node.values.get("cls"), source.values.get("cls"))
    if is_alike and is_root and (unknown := source.values.keys() - node.values.keys()):
        raise unknown_setting(node, min(unknown))
    if not is_alike or not (is_root or node.values.keys() == source.values.keys()):
        if (node.kind == PLAIN) != (source.kind == PLAIN):
            cls = Params if source.kind == PLAIN else InstantiableParams
            object.__setattr__(node.tree, "__class__", cls)
        take_over(node, source)
        return
    for name, value in list(source.values.items()):
        old, (_, place, _, _) = node.values[name], source.history[name]
        if isinstance(old, Tree) and isinstance(value, Tree) and old._node.kind == value._node.kind:
            _merge_tree(old._node, value._node, edit)
        elif not is_same(old, value):
            source.remove(name)
            node.assign(name, value, place)
