"""Values from a file that need code to be imported, until somebody needs them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from toolkit._errors import ToolkitError, ToolkitImportError, ToolkitTypeError, ToolkitValueError
from toolkit.params._tree._names import NotImported, find
from toolkit.params._tree._values import Deferred, map_leaves

if TYPE_CHECKING:
    from toolkit.params._files._code import Code

NAMED = "named"  # A class or function, by its saved name.
TARGET = "target"  # A `class` as typed: the name, modules to import, and inherited keys.
LINGVO_TYPE = "lingvo_type"  # As `NAMED`, from a dump whose code is seldom at hand.
TF_DTYPE = "tf_dtype"
OPAQUE = "opaque"  # Text that Lingvo wrote and nobody can read.
UNSAVED = "unsaved"
NAMES = (NAMED, TARGET, LINGVO_TYPE)
# Reading one of these gives the placeholder if it has no value; only building is an error.
FROM_LINGVO = (LINGVO_TYPE, TF_DTYPE, OPAQUE)


class Placeholder(Deferred):
    """A value by name: `kind(*args)` in a saved file."""

    __slots__ = ("args", "code", "kind", "type_name")

    def __init__(self, kind: str, *args: Any) -> None:
        self.kind = kind
        self.args = args
        self.code: Code | None = None
        self.type_name: str | None = None  # As `ToTextWithTypes` gave it.

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.args))})"

    def __str__(self) -> str:
        return str(self.args[0]) if self.kind in (*NAMES, *FROM_LINGVO) else repr(self)

    def __eq__(self, other: object) -> bool:
        from toolkit.params._tree._compare import stands_for

        return stands_for(self, other)

    def __hash__(self) -> int:
        return hash(self.kind in (*NAMES, *FROM_LINGVO) or self.kind)

    def resolve(self, *, importing: bool = True) -> Any:
        """Return the value. Without `importing`, raise `NotImported` rather than run new code."""
        if self.kind == OPAQUE:
            raise ToolkitValueError(
                f"Lingvo's dump has only the text {self.args[0]!r}, which is not a value. Set it."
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
            raise ToolkitImportError(f"{error} {gone}", name=error.name) from None

    def _make(self, importing: bool) -> Any:
        if self.kind in NAMES:
            return find(self.args[0], importing=importing)
        args = resolve_all(self.args, importing=importing)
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

    def import_modules(self) -> None:
        """Import a run's config, or what a typed file lists, so that its names can be found."""
        modules = self.args[1] if self.kind == TARGET and len(self.args) > 1 else ()
        if self.code or modules:
            from toolkit.params._files._code import Code

            (self.code or Code()).load(modules)


def is_unsaved(value: object) -> bool:
    return isinstance(value, Placeholder) and value.kind == UNSAVED


def resolve_all(value: Any, *, importing: bool = True) -> Any:
    """Return `value` with its placeholders resolved."""

    def resolve(leaf: Any) -> Any:
        return leaf.resolve(importing=importing) if isinstance(leaf, Placeholder) else leaf

    return map_leaves(value, resolve)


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
    import contextlib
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
    return (
        text_format.Parse(content, cls()) if isinstance(content, str) else cls.FromString(content)
    )


def _partial(find: Find, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    import functools

    return functools.partial(function, *args, **keywords)


MAKERS: dict[str, Callable[..., Any]] = {
    "enum": _enum,
    "record": _record,
    "message": _message,
    "functools_partial": _partial,
    "torch_device": lambda find, name: find("torch:device")(name),
    "torch_size": lambda find, sizes: find("torch:Size")(sizes),
    TF_DTYPE: lambda find, name: find("tensorflow:as_dtype")(name),
    # Sets and dicts wait as a whole if an item or a key does, since its hash will change.
    "set_of": lambda find, items: set(items),
    "frozenset_of": lambda find, items: frozenset(items),
    "dict_of": lambda find, pairs: dict(pairs),
    "OrderedDict_of": lambda find, pairs: find("collections:OrderedDict")(pairs),
}
