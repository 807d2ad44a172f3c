"""Values that need code to be imported, until somebody needs them: in files and in pickles."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from toolkit._errors import ToolkitError, ToolkitImportError, ToolkitTypeError, ToolkitValueError
from toolkit.params._names import NotImported, find
from toolkit.params._node import CALLS, Node
from toolkit.params._origins import as_history, cause_of, with_cause
from toolkit.params._spelling import Writer, as_call, is_same, literal
from toolkit.params._values import (
    FROM_LINGVO,
    NAMES,
    OPAQUE,
    TARGET,
    TF_DTYPE,
    UNRESOLVED,
    UNSAVED,
    SpelledCall,
    is_withheld,
    map_leaves,
)


class CodeFinder(Protocol):
    """Where a loaded config finds the code that it names."""

    folders: list[str]
    gone: list[Any]

    def load(self, modules: Sequence[str] = ()) -> None: ...


class Placeholder(SpelledCall):
    """A value by name, equal to the value that it stands for."""

    code: CodeFinder | None = None
    type_name: str | None = None  # As `ToTextWithTypes` gave it.

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.args))})"

    def __str__(self) -> str:
        return str(self.args[0]) if self.kind in (*NAMES, *FROM_LINGVO) else repr(self)

    def __eq__(self, other: object) -> bool:
        return _stands_for(self, other)

    def __hash__(self) -> int:
        return hash(self.kind in (*NAMES, *FROM_LINGVO) or self.kind)

    def resolve(self, *, importing: bool = True, key: str = "KEY") -> Any:
        """Return the value. Without `importing`, raise `NotImported` rather than run new code.

        `key` is the setting that holds this placeholder, for advice in an error.
        """
        if self.kind == OPAQUE:
            raise ToolkitValueError(
                f"Lingvo's dump has only the text {self.args[0]!r}, which is not a value. Set it."
            )
        if self.kind == UNRESOLVED:
            text, reason = self.args
            raise with_cause(ToolkitValueError(f"{text} has no value: {reason}"), reason)
        if is_withheld(self):
            raise ToolkitValueError(
                f"Its value, a secret, could not be saved. Give it again, as {key}=VALUE."
            )
        if self.kind == UNSAVED:
            raise ToolkitValueError(f"Its value, {self.args[0]}, could not be saved. Set it again.")
        if importing:
            self.import_modules()
        try:
            return self._make(importing)
        except ToolkitImportError as error:
            if self.code is None or not self.code.gone:
                raise
            gone = f"The run took its code from {self.code.gone[0]}, which is gone."
            longer = ToolkitImportError(f"{error} {gone}", name=error.name)
            raise with_cause(longer, cause_of(error)) from None

    def _make(self, importing: bool) -> Any:
        if self.kind in NAMES:
            return find(self.args[0], importing=importing)
        args = map_leaves(
            self.args, lambda x: x.resolve(importing=importing) if isinstance(x, Placeholder) else x
        )
        try:
            return MAKERS[self.kind](lambda name: find(name, importing=importing), *args)
        except (ToolkitError, NotImported):
            raise
        except Exception as error:
            raise ToolkitValueError(f"Cannot restore {self!r}: {error!r}.") from error

    def without_importing(self) -> Any:
        """Return the value if its code is already imported, else this placeholder."""
        if self.kind == TARGET or (self.kind in NAMES and ":" not in self.args[0]):
            return self  # A registry's entry may be lazy.
        try:
            return self.resolve(importing=False)
        except (NotImported, ToolkitError):
            return self

    @property
    def modules(self) -> Sequence[str]:
        """The modules that the file of a typed `class` lists under `import`."""
        return self.args[1] if self.kind == TARGET and len(self.args) > 1 else ()

    @property
    def inherited_keys(self) -> Sequence[str]:
        """The keys beside a typed `class` that a file has inherited from another `class`."""
        return self.args[2] if self.kind == TARGET and len(self.args) > 2 else ()

    def import_modules(self) -> None:
        if self.code is not None:
            self.code.load(self.modules)
        elif self.modules:
            from toolkit.params._modules import import_beside

            import_beside([], self.modules)


def _stands_for(placeholder: Placeholder, value: Any) -> bool:
    needs_code = placeholder.kind == "record" or placeholder.kind.endswith("_of")
    if needs_code and not isinstance(value, Placeholder):
        resolved = placeholder.without_importing()
        if resolved is not placeholder:
            return is_same(resolved, value)
    call = as_call(value) if type(value) not in (int, float, str, bool) else None
    if call is None or call[0] == UNSAVED:
        return placeholder.kind in (UNSAVED, UNRESOLVED) and literal(placeholder) == literal(value)
    if {placeholder.kind, call[0]} == {OPAQUE, TF_DTYPE}:  # Text without types cannot tell.
        return call[1:] == placeholder.args
    if placeholder.kind in NAMES:
        return call[0] in NAMES and _is_same_target(placeholder, value, call[1])
    return call[0] == placeholder.kind and is_same(call[1:], placeholder.args)


def _is_same_target(placeholder: Placeholder, value: Any, name: str) -> bool:
    from toolkit.params._modules import Spelling, is_same_target

    def spelling(one: Placeholder) -> Spelling:
        return Spelling(one.args[0], one.modules, one.code.folders if one.code else ())

    other = spelling(value) if isinstance(value, Placeholder) else Spelling(name)
    return is_same_target(spelling(placeholder), other)


Find = Callable[[str], Any]


def _class(find: Find, name: str, marks: tuple[str, ...], expected: str) -> Any:
    """Find a class, and make sure that a file cannot have just any function called."""
    found = find(name)
    if not isinstance(found, type) or not any(hasattr(found, mark) for mark in marks):
        raise ToolkitTypeError(f"{name!r} should be {expected}; found {found!r}.")
    return found


def _enum(find: Find, name: str, member: str | int) -> Any:
    cls = _class(find, name, ("_member_map_",), "an enum")
    return cls[member] if isinstance(member, str) else cls(member)


def _record(find: Find, name: str, fields: dict[str, Any] | list[Any]) -> Any:
    marks = ("__dataclass_fields__", "_fields", "model_construct")
    cls = _class(find, name, marks, "a dataclass, a namedtuple or a pydantic model")
    if isinstance(fields, list):  # Lingvo saves no field names.
        return cls(*fields)
    if issubclass(cls, tuple):
        return cls(**fields)
    if hasattr(cls, "model_construct"):
        return cls.model_construct(**fields)
    return _dataclass(cls, fields)


def _dataclass(cls: Any, fields: dict[str, Any]) -> Any:
    import dataclasses

    declared = {field.name: field for field in dataclasses.fields(cls)}
    if unknown := [name for name in fields if name not in declared]:
        raise ToolkitTypeError(f"{cls.__name__} has no field {unknown[0]!r} any more.")
    record = object.__new__(cls)
    # `__post_init__` may derive attributes, so it runs if it can. It may also alter or refuse
    # values that it has altered before, so the saved ones are put back after it.
    with contextlib.suppress(Exception):
        record.__init__(**{k: v for k, v in fields.items() if declared[k].init})
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    if any(field.init and not hasattr(record, name) for name, field in declared.items()):
        raise ToolkitTypeError(f"{cls.__name__} has required fields that were not saved.")
    return record


def _message(find: Find, name: str, content: bytes | str) -> Any:
    from google.protobuf import text_format

    cls = _class(find, name, ("SerializeToString",), "a protobuf message")
    is_text = isinstance(content, str)
    return text_format.Parse(content, cls()) if is_text else cls.FromString(content)


MAKERS: dict[str, Callable[..., Any]] = {
    "enum": _enum,
    "record": _record,
    "message": _message,
    "functools_partial": lambda find, call, args, named: functools.partial(call, *args, **named),
    "torch_device": lambda find, name: find("torch:device")(name),
    "torch_size": lambda find, sizes: find("torch:Size")(sizes),
    TF_DTYPE: lambda find, name: find("tensorflow:as_dtype")(name),
    # Sets and dicts wait as a whole if an item or a key does, since its hash will change.
    "set_of": lambda find, items: set(items),
    "frozenset_of": lambda find, items: frozenset(items),
    "dict_of": lambda find, pairs: dict(pairs),
    "OrderedDict_of": lambda find, pairs: find("collections:OrderedDict")(pairs),
}


# A node's state for `pickle`.


def state_of(node: Node) -> tuple[Any, ...]:
    values = dict(node.values)
    history = {name: [tuple(one) for one in node.assignments(name)] for name in node.history}
    for name, assignments in history.items() if node.kind in CALLS else ():
        # A target's default may be a lambda, or a sentinel whose copy would mean something else.
        default, where, is_default = assignments[0]
        writer = Writer()
        if is_default and writer.spell(default) and "" in writer.unsaved:
            assignments[0] = (Placeholder(UNSAVED, writer.unsaved[""]), where, True)
            if len(assignments) == 1:
                values[name] = assignments[0][0]
    return node.kind, node.frozen, values, history, node.help


def restore(tree: Any, state: tuple[Any, ...]) -> None:
    node = Node(tree, state[0])
    _, node.frozen, values, history, node.help = state
    node.history = {name: as_history(assignments) for name, assignments in history.items()}
    for name, value in values.items():
        node.store(name, value)
