"""Finding every fault of a tree of calls, and then building it."""

import contextvars
import functools
import warnings
from collections.abc import Callable, Mapping
from inspect import Parameter
from pathlib import PurePath
from typing import Any, NoReturn

from toolkit._errors import (
    ToolkitAssertionError,
    ToolkitError,
    ToolkitTypeError,
    ToolkitValueError,
    add_note,
)
from toolkit.params._binding import bind, conform, require_known
from toolkit.params._node import CALLS, INSTANTIABLE, OF, PARTIAL, PLAIN, Node, Tree
from toolkit.params._origins import cause_of, prefixed, raise_faults, with_cause
from toolkit.params._placeholder import Placeholder
from toolkit.params._schema import POSITIONAL, Schema
from toolkit.params._settings import BrokenReferenceError, Reader, Spot
from toolkit.params._spelling import brief, is_same, is_untouched
from toolkit.params._types import convert, fits
from toolkit.params._values import (
    ATOMS,
    CONTAINERS,
    SECRET,
    UNSET,
    holds,
    items_of,
    leaves,
    map_leaves,
    replace_item,
    snapshot,
    texts_in,
)
from toolkit.registry._api import check_option, describe_typo, signature_of

_LIKE_A_SECRET = "a1b2c3d4e5f6g7h8"
_MAX_ROOT_SETTINGS_NOTED = 4
_building: contextvars.ContextVar[str | None] = contextvars.ContextVar("building", default=None)


def check(tree: Tree, *, rehearses: bool = True) -> None:
    """Resolve placeholders, and raise one error that lists all faults. Builds nothing."""
    raise_faults(find_faults(tree, {}, rehearses=rehearses))


def find_faults(tree: Tree, given: Mapping[str, Any], *, rehearses: bool) -> list[Exception]:
    """`given` are the arguments that the root will get besides its settings."""
    checker = _Checker(tree._node, given, rehearses)
    # Targets first: a reference may lead to a default, and a type check to a child's class.
    for _, node in tree._node.walk():
        if node.kind in CALLS:
            checker.attempt(bind, node)
    checker.visit(tree._node, will_be_built=True)
    return list(checker.faults.values())


class _Checker:
    def __init__(self, root: Node, given: Mapping[str, Any], rehearses: bool = False) -> None:
        self.faults: dict[object, Exception] = {}
        self._root, self._given, self._rehearses = root, given, rehearses
        self._reader = Reader(given=(root, given))
        self._done: set[Node] = set()
        self._trail: list[tuple[Node, str]] = []

    def attempt(self, action: Callable[..., object], *args: Any) -> bool:
        try:
            action(*args)
        except ToolkitError as error:
            self.faults.setdefault(cause_of(error), error)
            return False
        return True

    def visit(self, node: Node, *, will_be_built: bool) -> None:
        """Check a node. One that a target receives unbuilt may still get arguments from it."""
        waiting = [owner for owner, _ in self._trail]
        if node in waiting:
            keys = [owner.key(name) for owner, name in self._trail[waiting.index(node) :]]
            error = BrokenReferenceError(
                f"References form a cycle: {' -> '.join(keys)} -> {node.key() or 'the root'}, "
                "which would have to be built before itself."
            )
            raise with_cause(error, frozenset(keys))
        if node in self._done:
            return
        self._done.add(node)
        if node.kind in CALLS:
            self.attempt(bind, node)
        given = self._given if node is self._root else {}
        for name in given:
            self.attempt(require_known, node, name)
        is_sound = True
        for name in list(node.values):
            if name not in given:
                self._trail.append((node, name))
                is_sound &= self.attempt(require_known, node, name, node.origin(name))
                is_sound &= self.attempt(self._check_setting, node, name, will_be_built)
                self._trail.pop()
        # An open call may yet get the option that it lacks.
        if self._rehearses and is_sound and will_be_built and node.kind == OF and node.schema:
            self.attempt(self._check_together, node, node.schema)

    def _check_together(self, node: Node, schema: Schema) -> None:
        names = [n for n in list(node.values)[1:] if not _is_left_to_target(node, n, schema)]
        values = {name: self._reader.setting(node, name) for name in names}
        positional = values.pop(POSITIONAL, ())
        values |= zip(schema.filled_by(positional), positional, strict=False)
        values = {n: convert(x, schema.annotation(n), from_file=False) for n, x in values.items()}
        try:
            rehearse(schema, snapshot(values))
        except ToolkitError as error:
            message = f"{node.key() or 'The root'} ({node.where('cls')}): {error}"
            raise ToolkitValueError(message) from None

    def _check_setting(self, node: Node, name: str, will_be_built: bool) -> None:
        if name == "cls" and node.kind in CALLS:
            return
        if name in _filled_by_position(node, self._reader):
            if node.was_never_set(name):
                return
            raise ToolkitTypeError(
                f"{node.describe(name)} is also given by position, in {node.describe(POSITIONAL)}. "
                "Keep one of them."
            )
        if node.values[name] is UNSET:
            if will_be_built and node.kind != PARTIAL:
                _require_optional(node, name)
            return
        passes_on = node.kind in CALLS or all(above.kind == PLAIN for above in node.lineage())
        for _, child in node.children(name):
            self.attempt(lambda c=child: self.visit(c, will_be_built=will_be_built and passes_on))
        value = self._reader.setting(node, name)
        _require_resolved(node, name, value)
        if name == POSITIONAL:
            _check_positional(node, value)
        for steps, text in texts_in(value):  # As in a run's copy of its config file.
            if "<" in text and not node.was_never_set(name):
                refuse_mask(Spot(node, name, steps).key, text, node.where(name))
        if node.kind in CALLS:
            for _, leaf in leaves(value):
                if isinstance(leaf, Tree) and leaf._node.kind != PLAIN:
                    self.visit(leaf._node, will_be_built=will_be_built)
        if node.schema is not None and not node.was_never_set(name):
            value = conform(node, name, value, node.origin(name))
            try:
                if not holds(value, Tree):
                    check_option(node.values["cls"], name, value)
            except ToolkitError as error:
                raise prefixed(error, node.describe(name)) from None


def _filled_by_position(node: Node, reader: Reader) -> list[str]:
    if node.schema is None or POSITIONAL not in node.values:
        return []
    return node.schema.filled_by(reader.setting(node, POSITIONAL))


def _check_positional(node: Node, values: Any) -> None:
    schema = node.schema
    if schema is None or not schema.has_signature or not isinstance(values, list | tuple):
        return
    names = schema.filled_by(values)
    if len(names) < len(values):
        raise ToolkitTypeError(
            f"{node.describe(POSITIONAL)}: {schema.label} takes {len(names)} arguments by "
            f"position; found {len(values)}."
        )
    for name, value in zip(names, values, strict=True):
        is_variadic = schema.arguments[name].kind is Parameter.VAR_POSITIONAL
        conform(node, name, (value,) if is_variadic else value, node.origin(POSITIONAL))


def refuse_mask(key: str, text: str, where: str) -> None:
    """What stands for a secret in our output must not reach a program as its value."""
    from toolkit._secrets import HIDDEN, secrets_in

    is_masked = HIDDEN in text and secrets_in(key, text.replace(HIDDEN, _LIKE_A_SECRET))
    if is_masked or text == f"<{SECRET}>":
        raise ToolkitValueError(
            f"{key} ({where}): {HIDDEN if is_masked else text} is only how a secret is shown. "
            f"Give the value itself, as {key}=VALUE."
        )


def _require_optional(node: Node, name: str) -> None:
    schema = node.schema
    argument = schema.arguments.get(name) if schema else None
    was_asked_for = not node.was_never_set(name)  # With `???` in a file.
    if not was_asked_for and not (node.kind == OF and argument and argument.required):
        return
    message = f"{node.key(name)} is required and has no value."
    if schema is not None:
        message += f" {schema.label} ({node.where('cls')}) needs it{schema.aside(name)}."
        spare = [key for key in node.values if key not in schema.arguments and key != "cls"]
        message += describe_typo(name, spare)
    advice = " Or use params.partial, to pass it later." if node.kind == OF and node.parent else ""
    raise ToolkitTypeError(f"{message} Set it in the config, or as {node.key(name)}=VALUE.{advice}")


def _require_resolved(node: Node, name: str, value: Any) -> None:
    for key, leaf in leaves(value, node.key(name)):
        if isinstance(leaf, Placeholder):
            try:
                leaf.resolve(key=key)
            except ToolkitError as error:
                raise prefixed(error, node.describe(name)) from None


# Finding options of our own classes that cannot hold together, without reading any data.
#
# A constructor checks its options before it turns to its data. So it is called with a stand-in for
# each argument that leads to data or to the user's code, and stopped when it first uses one. No
# rule is written twice, and a new one is found with no further step.


class _NeedsData(BaseException):
    """No `except Exception` on the way takes it for a fault."""


class _StandIn:
    """It tells only that it was given. Even `isinstance` stops at it, by asking for its class."""

    def _stop(*_: object, **__: object) -> NoReturn:
        raise _NeedsData

    __getattribute__ = __call__ = __hash__ = __repr__ = __fspath__ = _stop
    __iter__ = __len__ = __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = _stop

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return other is not None and self._stop()


def rehearse(schema: Schema, values: dict[str, Any]) -> None:
    """Raise what the target would for these arguments, if it is ours and needs no data to tell."""
    target = schema.target
    if not (isinstance(target, type) and target.__module__.startswith("toolkit.datasets")):
        return
    own, arguments = signature_of(target).parameters, {}
    for name, value in values.items():
        if _is_only_an_option(value, schema.annotation(name)):
            arguments[name] = value
        elif isinstance(value, str) and not value:
            return  # A stand-in would count as given.
        elif name in own or not isinstance(value, str | PurePath):
            # A base class would read its file, such as a list of tags, before the class's checks.
            arguments[name] = _StandIn()
    try:
        with warnings.catch_warnings(action="ignore"):  # The real call gives them.
            target(**arguments)
    except (_NeedsData, Exception) as error:
        if isinstance(error, ToolkitError) and not isinstance(error, ImportError | OSError):
            raise


def _is_only_an_option(value: Any, annotation: Any) -> bool:
    """Text may name a file wherever a path would do in its place."""
    if not (_is_plain(value) and fits(value, annotation)):
        return False
    steps = next((steps for steps, _ in texts_in(value)), None)
    return steps is None or not fits(replace_item(value, steps, PurePath()), annotation)


def _is_plain(value: Any) -> bool:
    if type(value) in CONTAINERS:
        return all(_is_plain(item) for _, item in items_of(value))
    return isinstance(value, str | int | float | None)


# Building objects from a tree.


def building_path() -> str | None:
    """Return the key of the node whose target is running: "" for the root, None outside."""
    return _building.get()


def instantiate(tree: Any, more: Mapping[str, Any]) -> Any:
    root = tree._node
    if root.kind in CALLS:
        return _Builder(tree, more).build(root)
    # Lingvo's kind of node: its class decides what it needs, so only placeholders are checked.
    checker = _Checker(root, {})
    for _, node in root.walk():
        for name, value in list(node.values.items()):
            if type(value) not in ATOMS:
                checker.attempt(_require_resolved, node, name, value)
    raise_faults(list(checker.faults.values()))
    if tree.cls is None:
        raise ToolkitAssertionError(f"{root.key('cls')} is None: set a class to build.")
    return tree.cls(tree, **more)


class _Builder:
    """Builds one tree: each node once, however many references lead to it."""

    def __init__(self, tree: Tree, more: Mapping[str, Any]) -> None:
        raise_faults(find_faults(tree, more, rehearses=False))
        self._root, self._more = tree._node, more
        self._reader = Reader(given=(self._root, more))
        self._built: dict[Node, Any] = {}

    def build(self, node: Node) -> Any:
        from toolkit import diagnostics  # A tree of Lingvo's kind is checked without it.

        if node.kind == INSTANTIABLE:
            call = node.tree.Instantiate
        else:
            args, kwargs = self._arguments(node, bind(node))
            call = functools.partial(node.values["cls"], *args, **kwargs)
        if node.kind == PARTIAL:
            return call
        key = node.key()
        token = _building.set(key)
        try:
            with diagnostics.context(**({"building": key} if key else {})):
                return call()
        except Exception as error:
            add_note(error, _note(node, key))
            raise
        finally:
            _building.reset(token)

    def _child(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tree):
            return snapshot(leaf)
        node = leaf._node
        if node not in self._built:
            self._built[node] = node.copy() if node.kind == PLAIN else self.build(node)
        return self._built[node]

    def _arguments(self, node: Node, schema: Schema) -> tuple[list[Any], dict[str, Any]]:
        more = self._more if node is self._root else {}
        values = {}
        filled = _filled_by_position(node, self._reader)
        for name in list(node.values)[1:]:
            if name in more or name in filled or _is_left_to_target(node, name, schema):
                continue
            value = self._reader.setting(node, name)
            if not node.was_never_set(name):
                value = conform(node, name, value, node.origin(name))
            # Fresh lists and dicts, so that a target that changes its own leaves the config be.
            values[name] = map_leaves(value, self._child, fresh=True)
        values.update(more)
        return _take_positional(values, schema), values


def _is_left_to_target(node: Node, name: str, schema: Schema) -> bool:
    """Today's default is not passed: it may be a sentinel, or the target may note what is given."""
    value, argument = node.values[name], schema.arguments.get(name)
    if value is UNSET:
        return True
    if argument is None or not node.was_never_set(name) or holds(value, Tree):
        return False
    return is_same(value, argument.default)


def _take_positional(values: dict[str, Any], schema: Schema) -> list[Any]:
    """Move what cannot be passed by name, and all before it, out of `values`."""
    args = list(values.pop(POSITIONAL, ()))
    if not schema.has_signature and isinstance(values.get("args"), list | tuple):
        return [*args, *values.pop("args")]
    by_position = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    arguments = list(schema.arguments.items())[len(set(schema.filled_by(args))) :]
    needed = [
        i for i, (name, a) in enumerate(arguments) if a.kind in by_position and name in values
    ]
    for name, argument in arguments[: max(needed, default=-1) + 1]:
        value = values.pop(name, argument.default)
        if value is UNSET:
            raise ToolkitTypeError(
                f"{schema.label} takes later arguments by position, so {name!r} must be set too."
            )
        args += value if argument.kind is Parameter.VAR_POSITIONAL else [value]
    return args


def _note(node: Node, key: str) -> str:
    label = getattr(node.values["cls"], "__name__", "the target")
    names = [n for n in node.values if n != "cls" and not is_untouched(node, n)]
    if key:
        rows = [f"\n  {n} = {brief(node.values[n], n)}  ({node.where(n)})" for n in names]
        return f"While building {key}, a call of {label} ({node.where('cls')}){''.join(rows)}"
    # The root is usually the whole training, and its errors seldom the config's: one line.
    names = [n for n in names if not holds(node.values[n], Tree)]
    names.sort(key=lambda name: node.where(name) == node.where("cls"))
    shown = [
        f", {name}={brief(node.values[name], name)}"
        + (f" ({node.where(name)})" if node.where(name) != node.where("cls") else "")
        for name in names[:_MAX_ROOT_SETTINGS_NOTED]
    ]
    rest = ", ..." if len(names) > len(shown) else ""
    return f"In the config's root, a call of {label} ({node.where('cls')}){''.join(shown)}{rest}"
