"""What a target takes: its arguments, with their defaults, types and help."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any, NamedTuple

from toolkit.params._values import UNSET, is_instance_of, is_name
from toolkit.registry._api import (
    UNKNOWN_DEFAULT,
    describe_unknown,
    full_signature,
    is_idle_option,
    signature_of,
)

POSITIONAL = "_args_"  # Hydra's key for the first arguments of a call, in their order.
# What dataclasses and pydantic, and attrs, show in a signature for a default that is made anew.
_FACTORY_MARKERS = ("_HAS_DEFAULT_FACTORY_CLASS", "_Nothing")


class Argument(NamedTuple):
    kind: Any  # Of `inspect.Parameter`.
    annotation: Any  # `Any` if there is none, or none that can be resolved.
    default: Any = UNSET
    required: bool = False
    factory: Callable[[], Any] | None = None


class Schema:
    """The arguments of one target. `*args` is a setting of that name, holding a tuple."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.label: str = getattr(target, "__name__", None) or type(target).__name__
        self.arguments: dict[str, Argument] = {}
        self.is_pydantic = isinstance(target, type) and hasattr(target, "model_fields")
        self._fields = _fields_of(target)
        signature = _overloaded(target) or full_signature(target)
        # The type of further keywords, or None if the target takes none.
        self.extra: Any = None if signature else Any
        self.has_signature = signature is not None
        for parameter in signature.parameters.values() if signature else ():
            if parameter.kind is Parameter.VAR_KEYWORD:
                self.extra = _annotation(target, parameter)
            elif parameter.name != "cls":  # That key is the target itself.
                self.arguments[parameter.name] = self._argument(parameter)

    def accepts(self, name: object) -> bool:
        is_extra = self.extra is not None and is_name(name)
        return name in self.arguments or name == POSITIONAL or is_extra

    def annotation(self, name: str) -> Any:
        if name == POSITIONAL:
            return list | tuple
        return self.arguments[name].annotation if name in self.arguments else self.extra or Any

    def filled_by(self, values: Any) -> list[str]:
        """Return the argument that takes each of these positional values, as far as any does."""
        names: list[str] = []
        count = len(values) if isinstance(values, list | tuple) else 0
        for name, argument in self.arguments.items():
            if argument.kind is not Parameter.KEYWORD_ONLY:
                names += [name] * (count if argument.kind is Parameter.VAR_POSITIONAL else 1)
        return names[:count]

    def positional_annotation(self, values: Any) -> Any:
        arguments = [self.arguments[name] for name in self.filled_by(values)]
        items = [
            one.annotation.__args__[0] if one.kind is Parameter.VAR_POSITIONAL else one.annotation
            for one in arguments
        ]
        return types.GenericAlias(tuple, (*items, *[Any] * (len(values) - len(items))))

    def ignores(self, name: str, value: Any) -> bool:
        """Tell whether the target drops an option that it lacks, when it has this value."""
        return not self.accepts(name) and is_idle_option(self.target, name, value)

    def describe_unknown(self, name: str) -> str:
        names = list(self.arguments)
        listed = f" Its arguments: {', '.join(names) or 'none'}."
        return describe_unknown(self.target, name, names, subject=self.label, otherwise=listed)

    def aside(self, name: str) -> str:
        """Return an argument's description in brackets, for a message; "" if it has none."""
        text = self.help.get(name, "").partition(". ")[0].rstrip(".")
        return f" ({text})" if text else ""

    @functools.cached_property
    def help(self) -> dict[str, str]:
        """Each argument's description, from the docstrings and the fields."""
        import docstring_parser

        found: dict[str, str] = {}
        for documented in _definers(self.target):
            text = getattr(documented, "__doc__", None)
            with contextlib.suppress(docstring_parser.ParseError):
                for entry in docstring_parser.parse(text).params if isinstance(text, str) else ():
                    for name in entry.arg_name.split(","):
                        found.setdefault(name.strip(" *"), entry.description or "")
        for name, field in self._fields.items():
            text = field.description if _is_pydantic_field(field) else field.metadata.get("help")
            found[name] = text or found.get(name, "")
        return {name: " ".join(str(text).split()) for name, text in found.items()}

    def _argument(self, parameter: Parameter) -> Argument:
        kind, default = parameter.kind, parameter.default
        annotation = _annotation(self.target, parameter)
        if kind is Parameter.VAR_POSITIONAL:
            return Argument(kind, types.GenericAlias(tuple, (annotation, ...)), ())
        if default is Parameter.empty:
            return Argument(kind, annotation, required=True)
        field = self._fields.get(parameter.name)
        if field is not None and _is_pydantic_field(getattr(field, "default", None)):
            field = field.default  # Of a pydantic dataclass.
        if _is_pydantic_field(default):
            return _from_field(kind, annotation, default)
        is_made = self.is_pydantic and getattr(field, "default_factory", None) is not None
        if is_made or type(default).__name__ in _FACTORY_MARKERS:
            return _from_field(kind, annotation, field)
        return Argument(kind, annotation, UNSET if default is UNKNOWN_DEFAULT else default)


def _fields_of(target: Any) -> dict[str, Any]:
    while isinstance(target, functools.partial):
        target = target.func
    if not isinstance(target, type):
        return {}
    if hasattr(target, "model_fields"):
        fields = target.model_fields
        aliases = [(a, f) for f in fields.values() for a in (f.alias, f.validation_alias)]
        return {**fields, **{alias: field for alias, field in aliases if isinstance(alias, str)}}
    if hasattr(target, "__attrs_attrs__"):
        return {getattr(f, "alias", f.name.lstrip("_")): f for f in target.__attrs_attrs__}
    if dataclasses.is_dataclass(target):
        return {field.name: field for field in dataclasses.fields(target)}
    return {}


def _is_pydantic_field(value: object) -> bool:
    return is_instance_of(value, "pydantic", "FieldInfo")


def _from_field(kind: Any, annotation: Any, field: Any) -> Argument:
    """Describe an argument whose default in the signature is only a marker for its field."""
    if _is_pydantic_field(field) and field.default_factory is None:
        if field.is_required():
            return Argument(kind, annotation, required=True)
        return Argument(kind, annotation, field.default)
    default = getattr(field, "default", None)
    factory = getattr(field, "default_factory", None) or getattr(default, "factory", None)
    # Such a factory needs the other arguments, so only the target can call it.
    needs_others = getattr(default, "takes_self", False) or getattr(
        field, "default_factory_takes_validated_data", False
    )
    return Argument(
        kind, annotation, factory=factory if callable(factory) and not needs_others else None
    )


_cached_schema = functools.lru_cache(maxsize=1024)(Schema)


def schema_of(target: Any) -> Schema:
    is_definition = isinstance(target, type | types.FunctionType)
    return _cached_schema(target) if is_definition else Schema(target)


def _overloaded(target: Any) -> inspect.Signature | None:
    """Return the one overload that names what `__init__(*args, **kwargs)` takes, as in `nn.GRU`."""
    initializer = getattr(target, "__init__", None) if isinstance(target, type) else None
    if not inspect.isfunction(initializer) or not _takes_anything(initializer):
        return None
    named = [f for f in typing.get_overloads(initializer) if not _takes_anything(f)]
    return signature_of(types.MethodType(named[0], target)) if len(named) == 1 else None


def _takes_anything(method: Callable[..., Any]) -> bool:
    parameters = list(signature_of(method).parameters.values())[1:]
    return [p.kind for p in parameters] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]


def _definers(target: Any) -> Iterator[Any]:
    """Yield the classes and functions that may declare the target's arguments, nearest first."""
    while isinstance(target, functools.partial):
        target = target.func
    if not isinstance(target, type):
        yield inspect.unwrap(target if inspect.isroutine(target) else type(target).__call__)
        return
    for base in target.__mro__[:-1]:
        # A dataclass's `__init__` repeats inherited fields, away from the module they belong to.
        if "__init__" in vars(base) and "__dataclass_fields__" not in vars(base):
            yield inspect.unwrap(vars(base)["__init__"])
        yield base


def _annotation(target: Any, parameter: Parameter) -> Any:
    if parameter.annotation is Parameter.empty:
        return Any
    namespace: dict[str, Any] = {}
    for definer in _definers(target):
        module = sys.modules.get(getattr(definer, "__module__", ""))
        namespace = getattr(definer, "__globals__", None) or getattr(module, "__dict__", {})
        if parameter.name in _annotated_names(definer):
            break
    # One at a time, so that a name imported only for type checkers costs only its own check.
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, namespace)["value"]
    except Exception:
        return Any
    return hint.type if isinstance(hint, dataclasses.InitVar) else hint


def _annotated_names(definition: Any) -> list[str]:
    """Return the names that a class or function annotates, without evaluating anything."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        return list(get_annotations(definition, format=Format.STRING))
    return list(getattr(definition, "__annotations__", ()))
