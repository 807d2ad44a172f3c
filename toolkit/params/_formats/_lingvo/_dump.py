"""Making a tree from Lingvo's text alone, without the code that wrote it."""

import re
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.params._formats._lingvo._syntax import Statement, refuse_duplicates, scan, split_types
from toolkit.params._formats._lingvo._values import read_alone
from toolkit.params._tree._node import INSTANTIABLE, PLAIN, Tree, new_node
from toolkit.params._values._keys import child_key
from toolkit.params._values._limits import MAX_DEPTH, too_deep

# Lingvo escapes nothing in a dict's key.
_STEP = re.compile(r"(?:^|\.)([^.\[\]]+)|(\['.*?'\](?=[.\[]|$)|\[[^\]]*\])")
_MAX_EMPTY_ITEMS = 1000

Branch = dict[str, Any]  # From a name, or a subscript in its brackets, to a branch or a statement.


def read_dump(text: str, file: str) -> Tree:
    statements, types = split_types(scan(text, f"{file}:"))
    refuse_duplicates(statements, f"{file}:")
    root: Branch = {}
    for statement in statements:
        _insert(root, statement, f"{file}:{statement.line}")
    tree: Tree = _Assembler(file, types or {}).value(root, "")
    return tree


def _insert(branch: Branch, statement: Statement, where: str) -> None:
    matches = list(_STEP.finditer(statement.key))
    if "".join(match[0] for match in matches) != statement.key or matches[0][2]:
        raise ToolkitValueError(f"{where}: {statement.key!r} is not a key.")
    steps = [match[1] or match[2] for match in matches]
    if sum(not step.startswith("[") for step in steps) > MAX_DEPTH or len(steps) > 3 * MAX_DEPTH:
        raise too_deep(where)
    for position, step in enumerate(steps, 1):
        is_last = position == len(steps)
        is_mixed = branch and next(iter(branch)).startswith("[") != step.startswith("[")
        if is_mixed or (step in branch and (is_last or isinstance(branch[step], Statement))):
            raise ToolkitValueError(f"{where}: {statement.key} conflicts with an earlier key.")
        branch = branch.setdefault(step, statement if is_last else {})


class _Assembler:
    def __init__(self, file: str, types: dict[str, str]) -> None:
        self._file, self._types = file, types

    def value(self, branch: Branch | Statement, key: str) -> Any:
        if isinstance(branch, Statement):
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


def _first_line(item: Branch | Statement) -> int:
    while not isinstance(item, Statement):
        item = next(iter(item.values()))
    return item.line
