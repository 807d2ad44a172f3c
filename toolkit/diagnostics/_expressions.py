"""The names, with their attribute and subscript chains, that a statement reads."""

from __future__ import annotations

import ast

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Step:
    """One link of a chain: `.attribute`, or `[key]` with a constant or another chain as key."""

    def __init__(self, text: str, key: object, *, is_attribute: bool) -> None:
        self.text, self.key, self.is_attribute = text, key, is_attribute


class Chain:
    """An expression such as `self.cfg.layers[index]`."""

    def __init__(self, node: ast.Name, name: str, is_inner: bool) -> None:
        self.root = node.id
        self.name = name  # As the compiler spells it: `__x` in a class is `_Class__x`.
        self.position = node.lineno, node.col_offset
        self.is_inner = is_inner  # Bound by a lambda or comprehension inside the statement.
        self.steps: list[Step] = []

    def text(self, length: int | None = None) -> str:
        return self.root + "".join(step.text for step in self.steps[:length])


def chains_in(statement: ast.AST, parts: list[ast.AST], class_name: str) -> list[Chain]:
    """Return the chains in the given parts of a statement, in reading order."""
    finder = _Finder(class_name, statement.target if isinstance(statement, ast.AugAssign) else None)
    pending = [(part, frozenset[str]()) for part in parts]
    while pending:  # No recursion: a long sum is a deep tree.
        pending += finder.visit(*pending.pop())
    return sorted(finder.chains, key=lambda chain: chain.position)


def walk(node: ast.AST) -> list[ast.AST]:
    """Like `ast.walk`, which imports a module and so fails at shutdown."""
    nodes = [node]
    for one in nodes:
        nodes += ast.iter_child_nodes(one)
    return nodes


class _Finder:
    def __init__(self, class_name: str, updated: ast.AST | None) -> None:
        self._class_name = class_name.lstrip("_")
        self._updated = updated
        self.chains: list[Chain] = []

    def visit(self, node: ast.AST, inner: frozenset[str]) -> list[tuple[ast.AST, frozenset[str]]]:
        """Note the chain that `node` is, or return the nodes to look into."""
        is_read = isinstance(getattr(node, "ctx", None), ast.Load | ast.Del)
        if (is_read or node is self._updated) and (chain := self._chain(node, inner)):
            self._add(chain)
            return []
        if isinstance(node, ast.Lambda):
            bound = {one.arg for one in walk(node.args) if isinstance(one, ast.arg)}
            return [(node.args, inner), (node.body, inner | bound)]
        if isinstance(node, _COMPREHENSIONS):
            targets = (one for loop in node.generators for one in walk(loop.target))
            within = inner | {one.id for one in targets if isinstance(one, ast.Name)}
            first = node.generators[0]
            rest = [*first.ifs, *(one for one in ast.iter_child_nodes(node) if one is not first)]
            return [(first.iter, inner), *((one, within) for one in rest)]
        return [(child, inner) for child in ast.iter_child_nodes(node)]

    def _add(self, chain: Chain) -> None:
        self.chains.append(chain)
        for step in chain.steps:
            if isinstance(step.key, Chain):
                self._add(step.key)

    def _chain(self, node: ast.AST, inner: frozenset[str]) -> Chain | None:
        if isinstance(node, ast.Name):
            return Chain(node, self._mangled(node.id), node.id in inner)
        if isinstance(node, ast.Attribute):
            step = Step(f".{node.attr}", self._mangled(node.attr), is_attribute=True)
        elif isinstance(node, ast.Subscript) and (key := self._key(node.slice, inner)):
            step = key
        else:
            return None
        if chain := self._chain(node.value, inner):
            chain.steps.append(step)
        return chain

    def _key(self, node: ast.expr, inner: frozenset[str]) -> Step | None:
        if chain := self._chain(node, inner):
            return Step(f"[{chain.text()}]", chain, is_attribute=False)
        try:
            key = ast.literal_eval(node)
        except (ValueError, TypeError):
            return None
        return Step(f"[{key!r}]", key, is_attribute=False)

    def _mangled(self, name: str) -> str:
        is_private = self._class_name and name.startswith("__") and not name.endswith("__")
        return f"_{self._class_name}{name}" if is_private else name
