"""From Lingvo's text to a tree: over an existing one, as `FromText` does, or alone."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitTypeError, ToolkitValueError, warn
from toolkit.params._formats._lingvo_values import (
    TextLine,
    normalize,
    read_alone,
    read_over,
    refuse_duplicates,
    scan,
    split_types,
)
from toolkit.params._formats._lingvo_writer import children_with_lines
from toolkit.params._formats._lossless import is_lossless, read_lossless
from toolkit.params._node import CALLS, INSTANTIABLE, PLAIN, Node, Tree, new_node, unknown_setting
from toolkit.params._origins import LazyOrigin, Unreadable, prefixed
from toolkit.params._placeholder import Placeholder
from toolkit.params._ref import Ref
from toolkit.params._settings import (
    Spot,
    Transaction,
    locate,
    peek,
    require_setting,
    swap_class,
    take_over,
)
from toolkit.params._spelling import brief, is_same
from toolkit.params._types import guess, is_count_or_share
from toolkit.params._values import (
    ATOMS,
    LINGVO_TYPE,
    MAX_DEPTH,
    UNSET,
    child_key,
    holds,
    is_simple,
    item_at,
    map_leaves,
    split_key,
    too_deep,
)

_SOURCE = "line "
_FEWEST_LINES_OF_A_DUMP = 5  # An edit of a few keys may cover a small tree by chance.

# Lingvo escapes nothing in a dict's key.
_STEP = re.compile(r"(?:^|\.)([^.\[\]]+)|(\['.*?'\](?=[.\[]|$)|\[[^\]]*\])")
_MAX_EMPTY_ITEMS = 1000

Branch = dict[str, Any]  # From a name, or a subscript in its brackets, to a branch or a statement.


def merge_text(root: Node, text: str, types: Mapping[str, str] | None, origin: LazyOrigin) -> None:
    """Set what `text` names, all or none. Without `types`, they are at the end of the text."""
    if not isinstance(text, str):
        raise ToolkitTypeError(f"FromText takes a string; found {type(text).__name__}.")
    text = normalize(text)
    if is_lossless(text):
        with Transaction() as edit:
            _merge_tree(root, read_lossless(text, "text", origin)._node, edit, is_root=True)
        return
    statements = scan(text, _SOURCE)
    is_dump = False
    if types is None:
        statements, types = split_types(statements)
        is_dump = types is not None
    root.require_thawed(statements[0].key if statements else "")
    refuse_duplicates(statements, _SOURCE)
    is_printed = len(statements) >= _FEWEST_LINES_OF_A_DUMP and all(
        first.key < second.key for first, second in itertools.pairwise(statements)
    )
    # Classes first, since they decide which other keys exist.
    if "cls" in text:
        statements.sort(key=lambda s: s.key.count(".") if s.key.endswith("cls") else len(text))
    with Transaction() as edit:
        _merge(root, statements, types or {}, origin, edit)
        gaps: list[Gap] = []
        if (is_dump or is_printed) and _is_whole(root, "", {s.key for s in statements}, gaps):
            _close_gaps(gaps, origin, edit)


def _merge(
    root: Node,
    lines: list[TextLine],
    types: Mapping[str, str],
    origin: LazyOrigin,
    edit: Transaction,
) -> None:
    found: dict[str, Node] = {}  # By key, nodes whose settings need no check.
    for line in lines:
        prefix, _, name = line.key.rpartition(".")
        node = found.get(prefix)
        old = UNSET if node is None else node.values.get(name, UNSET)
        # Most lines replace a simple value in a node that an earlier line has found.
        if node is not None and is_simple(old) and name != "cls":
            node.assign(name, _read(line, old, types), origin)
            continue
        node, name, indices = spot = locate(root, split_key(line.key))
        require_setting(node, name)
        old = item_at(peek(node, name), indices)
        sample = None if old is UNSET else old
        if node.schema and type(old) in (int, float) and is_count_or_share(spot.declared_type):
            sample = 0.0 if isinstance(guess(line.text), float) else 0
        value = _read(line, sample, types)
        is_class = name == "cls" and not indices
        if (is_class or holds(spot.value, Ref)) and is_same(value, old):
            continue
        if is_class and node.kind == INSTANTIABLE and not _sets_all_of(node, prefix, lines):
            swap_class(node, value, origin, edit)
        else:
            edit.set(spot, value, origin)
        if is_class or holds(old, Tree):
            found.clear()
        elif node.kind not in CALLS and not indices:
            found[prefix] = node


def _sets_all_of(node: Node, prefix: str, lines: list[TextLine]) -> bool:
    """Tell whether the text has the very keys that the node has, so that none stays behind."""
    start = f"{prefix}." if prefix else ""
    inside = [line.key[len(start) :] for line in lines if line.key.startswith(start)]
    names = {key.partition(".")[0].partition("[")[0] for key in inside}
    with_lines = {n for n, x in node.values.items() if not isinstance(x, Tree | list | tuple) or x}
    return with_lines <= names <= node.values.keys() and len(names) > 1


def _read(statement: TextLine, old: Any, types: Mapping[str, str]) -> Any:
    key, text, line = statement
    try:
        value = read_over(text, old, types.get(key))
        is_final = is_simple(value) or holds(old, Placeholder)
        return value if is_final else map_leaves(value, _imported)
    except ToolkitError as error:
        raise prefixed(error, f"{_SOURCE}{line}: {key}") from None
    except (ValueError, TypeError) as error:
        advice = f" {error}" if isinstance(error, Unreadable) else ""
        wanted = types.get(key) or type(old).__name__
        raise ToolkitValueError(
            f"{_SOURCE}{line}: {key}: cannot read {brief(text, key)} as {wanted}.{advice}"
        ) from None


def _imported(leaf: Any) -> Any:
    is_named = isinstance(leaf, Placeholder) and leaf.kind in (LINGVO_TYPE, "message")
    return leaf.resolve() if is_named else leaf


def _merge_tree(node: Node, source: Node, edit: Transaction, *, is_root: bool = False) -> None:
    """Make `node` equal to `source`. Nodes of the same shape keep their identity and help."""
    node.require_thawed(next(iter(source.values), ""))
    edit.touch(node)
    is_alike = node.kind == source.kind and node.kind not in CALLS and bool(node.values)
    is_alike = is_alike and is_same(node.values.get("cls"), source.values.get("cls"))
    if is_alike and is_root and (unknown := source.values.keys() - node.values.keys()):
        raise unknown_setting(node, min(unknown))
    if not is_alike or not (is_root or node.values.keys() == source.values.keys()):
        if (node.kind == PLAIN) != (source.kind == PLAIN):
            object.__setattr__(node.tree, "__class__", type(source.tree))
        take_over(node, source)
        return
    for name, value in list(source.values.items()):
        old, origin = node.values[name], source.origin(name)
        if isinstance(old, Tree) and isinstance(value, Tree) and old._node.kind == value._node.kind:
            _merge_tree(old._node, value._node, edit)
        elif not is_same(old, value):
            source.remove(name)
            node.assign(name, value, origin)


# What Lingvo's text leaves out: empty lists and nodes, and where a list of nodes ends.
#
# A text may also set only a few keys. So a gap tells something only in the text of a whole tree.


class Gap(NamedTuple):
    """A list or a node that a text stops short of: it has only the first `length` items."""

    node: Node
    name: str
    length: int


def _close_gaps(gaps: list[Gap], origin: LazyOrigin, edit: Transaction) -> None:
    """A list that a whole text stops short of was shorter. One that it lacks may be newer."""
    for node, name, length in gaps:
        key, value = node.key(name), node.values[name]
        if length:
            edit.set(Spot(node, name), value[:length], origin)
        elif isinstance(value, Tree):
            warn(f"The text sets everything but the node {key}, which stays as it was.")
        else:
            raise ToolkitValueError(
                f"The text sets everything but {key}, and plain text has no line for an empty "
                f"list. Add the line `{key} : {type(value)()}` if it was empty, or else a line "
                "with its value. ToText(lossless=True) has no such gaps."
            )


def _is_whole(node: Node, prefix: str, keys: Collection[str], gaps: list[Gap]) -> bool:
    for name, value in node.values.items():
        key = prefix + name
        if key in keys or value is UNSET:
            continue
        if type(value) in ATOMS:
            return False
        children = children_with_lines(value)
        if children is None:
            if type(value) not in (list, tuple):
                return False
            gaps.append(Gap(node, name, 0))
            continue
        length = len(children)
        while length and not isinstance(value, dict):
            at, last = children[length - 1]
            if not _is_absent(last, key + at, keys):
                break
            length -= 1
        if length < len(children):
            gaps.append(Gap(node, name, length))
        if not all(_is_whole(c._node, f"{key}{at}.", keys, gaps) for at, c in children[:length]):
            return False
    return True


def _is_absent(child: Any, key: str, keys: Collection[str]) -> bool:
    """Tell whether a node would have lines, and the text has none of them."""
    is_missing = (own not in keys for own in _keys_of(child, key))
    return next(is_missing, False) and all(is_missing)


def _keys_of(value: Any, key: str) -> Iterator[str]:
    if (children := children_with_lines(value)) is None:
        yield from [] if value is UNSET else [key]
    for at, child in children or ():
        for name, item in child._node.values.items():
            yield from _keys_of(item, f"{key}{at}.{name}")


# Making a tree from Lingvo's text alone, without the code that wrote it.


def read_dump(text: str, file: str) -> Tree:
    statements, types = split_types(scan(text, f"{file}:"))
    refuse_duplicates(statements, f"{file}:")
    root: Branch = {}
    for statement in statements:
        _insert(root, statement, f"{file}:{statement.line}")
    tree: Tree = _DumpReader(file, types or {}).value(root, "")
    return tree


def _insert(branch: Branch, statement: TextLine, where: str) -> None:
    matches = list(_STEP.finditer(statement.key))
    if "".join(match[0] for match in matches) != statement.key or matches[0][2]:
        raise ToolkitValueError(f"{where}: {statement.key!r} is not a key.")
    steps = [match[1] or match[2] for match in matches]
    if sum(not step.startswith("[") for step in steps) > MAX_DEPTH or len(steps) > 3 * MAX_DEPTH:
        raise too_deep(where)
    for position, step in enumerate(steps, 1):
        is_last = position == len(steps)
        is_mixed = branch and next(iter(branch)).startswith("[") != step.startswith("[")
        if is_mixed or (step in branch and (is_last or isinstance(branch[step], TextLine))):
            raise ToolkitValueError(f"{where}: {statement.key} conflicts with an earlier key.")
        branch = branch.setdefault(step, statement if is_last else {})


class _DumpReader:
    def __init__(self, file: str, types: dict[str, str]) -> None:
        self._file, self._types = file, types

    def value(self, branch: Branch | TextLine, key: str) -> Any:
        if isinstance(branch, TextLine):
            return read_alone(branch.text, self._types.get(branch.key))
        if branch and next(iter(branch)).startswith("["):
            items = {step[1:-1]: self.value(item, key + step) for step, item in branch.items()}
            return self._container(items, key)
        node = new_node(INSTANTIABLE if "cls" in branch else PLAIN)
        for name, item in branch.items():
            origin = (self._file, _first_line(item))
            node.assign(name, self.value(item, child_key(key, name)), origin)
        return node.tree

    def _container(self, items: dict[str, Any], key: str) -> Any:
        if all(step[:1] == step[-1:] == "'" for step in items):
            return {step[1:-1]: item for step, item in items.items()}
        if not all(re.fullmatch(r"0|[1-9][0-9]{0,8}", step) for step in items):
            return list(items.items())
        length = max(map(int, items)) + 1
        if length > len(items) + _MAX_EMPTY_ITEMS:
            raise ToolkitValueError(f"{self._file}: {key}[{length - 1}] has no items before it.")
        # An empty node has no line.
        return [items[str(i)] if str(i) in items else new_node(PLAIN).tree for i in range(length)]


def _first_line(item: Branch | TextLine) -> int:
    while not isinstance(item, TextLine):
        item = next(iter(item.values()))
    return item.line
