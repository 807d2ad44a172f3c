"""Reading the user's program: which loops a call is in, and what their variables hold.

A resume starts the program from its first line, so the run must know how its loops count. Nothing
here runs or changes any of the program's code.
"""

import ast
import ctypes
import functools
import gc
import inspect
import linecache
import re
import sys
import traceback
import warnings
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from toolkit._libraries import library_of
from toolkit.datasets._api import outer_frames

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_KEEPING_CALLS = ("append", "appendleft", "extend", "insert", "put", "heappush")
_REPORTING_CALLS = (
    r"p?print\w*|\w*_print|log\w*|info|debug|warning|write|append|set_postfix\w*|set_description"
    r"|add_scalars?"
)
# Their iterators pass each item on at once.
_UNBUFFERED_LIBRARIES = ("toolkit", "tqdm", "rich")


class Loop:
    """A `for` or `while` statement in `scope`, which is a function, a class or the module.

    Attributes:
        iterable: What a `for` is over; None for a `while`.
        targets: The names that a `for` binds.
    """

    def __init__(self, node: ast.For | ast.While, scope: ast.AST) -> None:
        self.node, self.scope = node, scope
        self.iterable = node.iter if isinstance(node, ast.For) else None
        self.targets = names_in(node.target) if isinstance(node, ast.For) else []
        self._tests = [node.test] if isinstance(node, ast.While) else []
        self._body = [inner for statement in node.body for inner in ast.walk(statement)]

    def __str__(self) -> str:
        return ast.unparse(self.node).partition("\n")[0].removesuffix(":")

    def nodes(self, *kinds: type) -> list[Any]:
        """Return the nodes of these kinds in the body, at any depth."""
        return [each for each in self._body if isinstance(each, kinds)]

    def uses(self, name: str, how: type[ast.expr_context], before: float = float("inf")) -> bool:
        """Tell whether the body loads or stores a name, above the line `before`."""
        names = self.nodes(ast.Name)
        return any(n.id == name and isinstance(n.ctx, how) and n.lineno < before for n in names)

    def assigned_at(self, line: int) -> list[str]:
        found = (each for each in self.nodes(ast.Assign) if _spans(each, line))
        return [name for each in found for name in names_in(*each.targets)]

    def yields_from(self, line: int) -> bool:
        return any(_spans(each, line) for each in self.nodes(ast.YieldFrom))

    @functools.cached_property
    def has_break(self) -> bool:
        return bool(self.nodes(ast.Break, ast.Return))

    # How it counts.

    @functools.cached_property
    def range(self) -> ast.Call | None:
        return next(calls(self.iterable, "range", "trange"), None)

    @functools.cached_property
    def counts_what_is_left(self) -> bool:
        """As `range(steps - run.step)` does, which is right to start at 0."""
        return self.range is not None and subtracts(self.range, self.scope)

    @functools.cached_property
    def starts_over(self) -> bool:
        """Whether the source alone shows that it counts from the same number each time."""
        if self.range is None or self.counts_what_is_left:
            return False
        start = self.range.args[0] if len(self.range.args) > 1 else ast.Constant(0)
        skips_turns = any(
            isinstance(each, ast.If) and isinstance(each.body[-1], ast.Continue)
            for each in self.node.body
        )
        return isinstance(start, ast.Constant) and not skips_turns

    @functools.cached_property
    def bounds(self) -> list[str]:
        """The names that the body counts up or down, and that decide when the loop ends."""
        exits = [each.test for each in self.nodes(ast.If) if self._is_exit(each)]
        counted = names_in(*(each.target for each in self.nodes(ast.AugAssign)))
        return [name for name in names_in(*self._tests, *exits) if name in counted]

    @functools.cached_property
    def addends(self) -> list[str]:
        """The names that the body adds to a target, as `done` in `done + number`."""
        sums = (each for each in self.nodes(ast.BinOp) if isinstance(each.op, ast.Add))
        return [
            one.id
            for each in sums
            for one, other in ((each.left, each.right), (each.right, each.left))
            if isinstance(one, ast.Name) and set(names_in(other)) & set(self.targets)
        ]

    def _is_exit(self, node: ast.If) -> bool:
        """Tell whether it is like `if step >= steps: break`, and leaves this very loop."""
        is_nested = any(_spans(inner, node.lineno) for inner in self.nodes(ast.For, ast.While))
        leaves = isinstance(node.body[-1], ast.Return if is_nested else (ast.Break, ast.Return))
        test = node.test
        return leaves and isinstance(test, ast.Compare) and isinstance(test.ops[0], _ORDERINGS)

    # What one turn leaves for the next.

    @functools.cached_property
    def carried(self) -> set[str]:
        """The names that one turn sets, and that the next may read before it sets them."""
        read = _read_before_set(self.node.body, set(self.targets)).union(names_in(*self._tests))
        return read.intersection(names_in(*self.node.body, how=ast.Store)) - set(self.targets)

    @functools.cached_property
    def steering(self) -> list[str]:
        """Those of `carried` that steer the training, as an annealed rate or a best loss does.

        A running sum that is only printed or logged does not.
        """
        return sorted(self.carried and self.carried & _steering(self.scope, is_called=False))

    @functools.cached_property
    def keeps_items(self) -> bool:
        """Whether a turn may leave more than a count for a later one."""
        counts = {each.target for each in self.nodes(ast.AugAssign)}
        names = self.nodes(ast.Name)
        assigned = {n.id for n in names if type(n.ctx) is ast.Store and n not in counts}
        return any(calls(self.node, *_KEEPING_CALLS)) or bool(self.carried & assigned)

    @functools.cached_property
    def refills(self) -> list[tuple[str, int]]:
        """Each name and line like `batch = next(batches)`, below where that name is used."""
        return [
            (name, each.lineno)
            for each in self.nodes(ast.Assign)
            if isinstance(each.value, ast.Call)
            for name in names_in(each.targets[0])
            if self.uses(name, ast.Load, each.lineno)
            and not self.uses(name, ast.Store, each.lineno)
        ]

    def first_values(self, name: str) -> list[ast.expr]:
        """Return what the program assigns to a variable above the loop."""
        found = []
        for node in _statements(self.scope):
            if not isinstance(node, ast.Assign | ast.AnnAssign) or node.lineno >= self.node.lineno:
                continue
            for target in _targets(node):
                pairs: Iterable[tuple[ast.AST, ast.expr | None]] = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = zip(target.elts, node.value.elts, strict=False)
                found += [v for one, v in pairs if v and name in names_in(one, how=ast.Store)]
        return found


class LoopLine(NamedTuple):
    """A loop that a call is in, and the line in it. It holds no frame, so it can be kept."""

    loop: Loop
    line: int

    @property
    def is_header(self) -> bool:
        """Whether the `for` itself is asking for its next item."""
        iterable = self.loop.iterable
        return iterable is not None and self.line <= (iterable.end_lineno or self.line)


# The loops around a call, outermost first, each with the frame that runs it.
Stack = dict[LoopLine, FrameType]


class Program:
    """Made when the run starts. The loops and generators around that call are no part of it."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[list[str], list[Loop]]] = {}
        self._places: dict[tuple[CodeType, int], list[LoopLine]] = {}
        self._outer_loops: set[Loop] = set()
        self._outer_loops.update(place.loop for place in self.stack())
        self._outer_generators = {id(frame) for frame in outer_frames() if is_generator(frame)}
        self._places.clear()

    def stack(self, frames: Iterable[FrameType] | None = None) -> Stack:
        """Return the loops of `frames`, which are innermost first; by default, the caller's."""
        ordered = reversed(list(outer_frames() if frames is None else frames))
        return {place: frame for frame in ordered for place in self._places_of(frame)}

    def lines(self) -> list[str]:
        """Return the user's lines that are being run, innermost first, to know them in a resume.

        Those of generators are left out, since many a loop may share one.
        """
        found = []
        for frame in outer_frames():
            lines, at = self._read(frame.f_code.co_filename)[0], (frame.f_lineno or 0) - 1
            if 0 <= at < len(lines) and not is_generator(frame):
                found.append(f"{frame.f_code.co_name}: {lines[at].strip()}")
        return found

    def objects(self, kinds: Container[type]) -> list[Any]:
        """Return the living objects of these types, at least those made since the run began."""
        # `gc.freeze()` hides all that there is, also a running loop's iterator, which only the
        # collector can find. If it hides this object, the program has called it during the run.
        found = [each for each in gc.get_objects() if type(each) in kinds or each is self]
        if not any(each is self for each in found):
            gc.collect()  # Or the garbage would be frozen too.
            gc.unfreeze()
            found = [each for each in gc.get_objects() if type(each) in kinds]
            gc.freeze()
        return [each for each in found if each is not self]

    def is_iterator(self, frame: FrameType) -> bool:
        """Tell whether a frame is that of a generator, or of a class's own iteration."""
        if is_generator(frame):
            return id(frame) not in self._outer_generators
        return frame.f_code.co_name in ("__next__", "__iter__")

    def may_buffer(self, frame: FrameType) -> bool:
        """Tell whether an iterator, of which this is the running frame, could hold batches back."""
        code = frame.f_code
        if code.co_name == "<genexpr>" or library_of(code.co_filename) in _UNBUFFERED_LIBRARIES:
            return False
        is_readable = self._read(code.co_filename)[0] and is_generator(frame)
        return not is_readable or any(loop.keeps_items for loop in self._loops_of(code))

    def _places_of(self, frame: FrameType) -> list[LoopLine]:
        code, line = key = frame.f_code, frame.f_lineno or 0
        if key not in self._places:
            self._places[key] = [
                LoopLine(loop, line)
                for loop in self._loops_of(code)
                if loop.node.lineno <= line <= (loop.node.body[-1].end_lineno or line)
                and loop not in self._outer_loops
            ]
        return self._places[key]

    def _loops_of(self, code: CodeType) -> list[Loop]:
        loops = self._read(code.co_filename)[1]
        return [loop for loop in loops if getattr(loop.scope, "name", "<module>") == code.co_name]

    def _read(self, file: str) -> tuple[list[str], list[Loop]]:
        """Read it once, since it may be edited while the program runs."""
        if file not in self._files:
            linecache.checkcache(file)
            lines = [] if library_of(file) else linecache.getlines(file)
            self._files[file] = lines, _loops_in("".join(lines))
        return self._files[file]


def freeze_heap() -> None:
    """`gc.freeze()`, but for the iterators that `Program.objects` looks for.

    Otherwise each fork would list every object, and so copy every page of its parent's.
    """
    objects = gc.get_objects()
    kinds = {Program, *(kind for kind in set(map(type, objects)) if "__next__" in vars(kind))}
    kept = [ctypes.py_object(each) for each in objects if type(each) in kinds]
    gc.freeze()
    for each in kept:  # It joins the youngest generation again.
        ctypes.pythonapi.PyObject_GC_UnTrack(each)
        ctypes.pythonapi.PyObject_GC_Track(each)


# Frames.


def values(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the variables that are set."""
    if not (names := list(names)):
        return {}
    own = frame.f_locals
    found = {
        name: scope[name] for scope in (frame.f_globals, own) for name in names if name in scope
    }
    # Before Python 3.13 the frame keeps this copy, and with it each tensor that it has just now.
    # It is left alone if the program has it from `locals()`, or a tracer would write it back.
    is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) <= 3 and not _is_in_a_tracer():
        own.clear()
    return found


def user_variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the user's running code, the outermost first."""
    for frame in reversed(list(outer_frames())):
        if not library_of((code := frame.f_code).co_filename):
            yield from values(frame, (*code.co_varnames, *code.co_cellvars, *code.co_names)).items()


def whole_numbers(frame: FrameType, names: Iterable[str]) -> dict[str, int]:
    return {name: value for name, value in values(frame, names).items() if type(value) is int}


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_in_a_tracer() -> bool:
    names = (frame.f_code.co_varnames[:2] for frame, _ in traceback.walk_stack(sys._getframe()))
    return bool(sys.gettrace() or sys.getprofile() or ("frame", "event") in names)


# Syntax trees.


def names_in(*nodes: ast.AST | None, how: type[ast.expr_context] = ast.expr_context) -> list[str]:
    parts = (part for node in nodes if node for part in ast.walk(node))
    return [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, how)]


def calls(node: ast.AST | None, *names: str) -> Iterator[ast.Call]:
    parts = ast.walk(node) if node else ()
    return (part for part in parts if isinstance(part, ast.Call) and _callee(part) in names)


def subtracts(call: ast.Call, scope: ast.AST) -> bool:
    """Tell whether a call's last argument is something less a variable, there or by a name."""
    parts: list[ast.AST] = [*call.args[-1:]]
    names = set(names_in(*parts))
    for each in ast.walk(scope):
        if isinstance(each, ast.Assign) and names.intersection(names_in(each.targets[0])):
            parts.append(each.value)
    return any(
        isinstance(each, ast.BinOp) and isinstance(each.op, ast.Sub) and names_in(each.right)
        for part in parts
        for each in ast.walk(part)
    )


@functools.lru_cache(maxsize=32)
def _loops_in(text: str) -> list[Loop]:
    def below(node: ast.AST, scope: ast.AST) -> Iterator[Loop]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.For | ast.While):
                yield Loop(child, scope)
            if not isinstance(child, ast.expr):
                is_scope = isinstance(child, (*_FUNCTIONS, ast.ClassDef))
                yield from below(child, child if is_scope else scope)

    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once.
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return list(below(tree, tree))


def _read_before_set(statements: list[ast.stmt], known: set[str]) -> set[str]:
    """Return the names that are read where these statements may not have set them yet."""
    found: set[str] = set()
    for node in statements:
        own = _expressions(node)
        updated = names_in(node.target) if isinstance(node, ast.AugAssign) else []
        found |= {*names_in(*own, how=ast.Load), *updated} - known
        known.update(names_in(*own, how=ast.Store))
        # What a branch or a loop sets is known afterwards only if its `else` sets it too.
        blocks = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
        inside = [known if isinstance(node, ast.With | ast.Try) else set(known) for _ in blocks]
        for block, set_there in zip(blocks, inside, strict=True):
            found |= _read_before_set(block, set_there)
        known |= inside[0] & inside[1]
    return found


def _steering(scope: ast.AST, *, is_called: bool) -> set[str]:
    """Return the names whose values reach more than a report."""
    found: set[str] = set()
    statements = list(_statements(scope))
    for function in (node for node in statements if isinstance(node, _FUNCTIONS)):
        parts = list(ast.walk(function))
        shared = {n for p in parts if isinstance(p, ast.Global | ast.Nonlocal) for n in p.names}
        arguments = (part.arg for part in parts if isinstance(part, ast.arg))
        own = {*names_in(function, how=ast.Store), *arguments}
        found |= _steering(function, is_called=True) - (own - shared)

    def acts(node: ast.stmt) -> bool:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            targets = _targets(node)
            # `group["lr"] = rate` changes what others see, and `row["loss"] = total` does not.
            is_shared = re.search(r"\.|\['lr'\]", " ".join(map(ast.unparse, targets)))
            is_in_place = isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Name)
            return bool(is_shared or is_in_place or found.intersection(names_in(targets[0])))
        if isinstance(node, ast.If):
            inside = [*node.body, *node.orelse]
            return any(acts(one) or isinstance(one, ast.Return) for one in inside)
        if isinstance(node, ast.Expr):
            call = node.value
            return isinstance(call, ast.Call) and not re.fullmatch(_REPORTING_CALLS, _callee(call))
        return is_called if isinstance(node, ast.Return) else not isinstance(node, ast.Pass)

    count = -1
    while count < len(found):  # A name that steers makes those steer that it is computed from.
        count = len(found)
        for node in filter(acts, statements):
            found.update(names_in(*_expressions(node), how=ast.Load))
    return found


def _statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """Those of the functions in it are left out."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (*_FUNCTIONS, ast.expr)):
            yield from _statements(node)


def _expressions(statement: ast.stmt) -> list[ast.AST]:
    """Return its parts without the blocks below it."""
    return [part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt)]


def _targets(node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
