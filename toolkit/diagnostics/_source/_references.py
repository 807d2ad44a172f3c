"""What a statement reads: names, with the attributes and subscripts that follow them."""

from __future__ import annotations

import ast
import operator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ARITHMETIC: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


class Formula:
    """A key that is worked out, as in `[i + 1]`, `[:, :n]` and `[f"layer_{i}"]`."""

    def __init__(self, function: Callable[..., object], takes: tuple[type, ...] | None) -> None:
        self.function = function
        self.takes = takes  # The types for which it runs none of the program's code; None for all.
        self.operands: list[object] = []  # Constants, references and formulas.


class Step:
    """One link: `.attribute`, or `[key]` with a constant, reference or formula as the key."""

    def __init__(self, text: str, key: object, *, is_attribute: bool) -> None:
        self.text, self.key, self.is_attribute = text, key, is_attribute


class Reference:
    """An expression such as `self.cfg.layers[index]`."""

    def __init__(self, node: ast.Name, name: str, is_inner: bool) -> None:
        self.root = node.id
        self.name = name  # As the compiler spells it: `__x` in a class is `_Class__x`.
        self.start = node.lineno, node.col_offset
        self.is_inner = is_inner  # Bound by a lambda or comprehension inside the statement.
        self.steps: list[Step] = []

    def text(self, length: int | None = None) -> str:
        return self.root + "".join(step.text for step in self.steps[:length])


def references_in(statement: ast.AST, parts: list[ast.AST], class_name: str) -> list[Reference]:
    """Return the references in the given parts of a statement, in reading order."""
    finder = _Finder(class_name, statement.target if isinstance(statement, ast.AugAssign) else None)
    pending = [(part, frozenset[str]()) for part in parts]
    while pending:  # No recursion: a long sum is a deep tree.
        pending += finder.visit(*pending.pop())
    return sorted(finder.references, key=lambda reference: reference.start)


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
        self.references: list[Reference] = []

    def visit(self, node: ast.AST, inner: frozenset[str]) -> list[tuple[ast.AST, frozenset[str]]]:
        """Note the reference that `node` is, or return the nodes to look into."""
        is_read = isinstance(getattr(node, "ctx", None), ast.Load | ast.Del)
        if (is_read or node is self._updated) and (reference := self._reference(node, inner)):
            self._add(reference)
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

    def _add(self, reference: Reference) -> None:
        self.references.append(reference)
        for step in reference.steps:
            keys = [step.key]
            for key in keys:
                if isinstance(key, Formula):
                    keys += key.operands
                elif isinstance(key, Reference):
                    self._add(key)

    def _reference(self, node: ast.AST, inner: frozenset[str]) -> Reference | None:
        if isinstance(node, ast.Name):
            return Reference(node, self._mangled(node.id), node.id in inner)
        if isinstance(node, ast.Attribute):
            step = Step(f".{node.attr}", self._mangled(node.attr), is_attribute=True)
        elif isinstance(node, ast.Subscript):
            try:
                key = self._key(node.slice, inner)
                text = ast.unparse(ast.Subscript(ast.Name(""), node.slice))
            except (ValueError, RecursionError, ImportError):  # Since 3.14, `unparse` imports.
                return None
            step = Step(text, key, is_attribute=False)
        else:
            return None
        if reference := self._reference(node.value, inner):
            reference.steps.append(step)
        return reference

    def _key(self, node: ast.AST | None, inner: frozenset[str]) -> object:
        """Return a constant, reference or formula, or raise ValueError if it takes more to know."""
        operands: list[Any]
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return self._key(node.value, inner)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                formula = Formula(_ARITHMETIC[type(node.op)], (int,))
                operands = [node.left, node.right]
            case ast.UnaryOp(op=ast.USub()):
                formula, operands = Formula(operator.neg, (int,)), [node.operand]
            case ast.Slice():
                formula = Formula(slice, (int, type(None)))
                operands = [node.lower, node.upper, node.step]
            case ast.Tuple():
                formula, operands = Formula(lambda *parts: parts, None), node.elts
            case ast.JoinedStr():
                formula = Formula(lambda *parts: "".join(map(str, parts)), (int, str))
                operands = node.values
            case _ if reference := self._reference(node, inner):
                return reference
            case _:
                raise ValueError
        formula.operands = [self._key(one, inner) for one in operands]
        return formula

    def _mangled(self, name: str) -> str:
        is_private = self._class_name and name.startswith("__") and not name.endswith("__")
        return f"_{self._class_name}{name}" if is_private else name
