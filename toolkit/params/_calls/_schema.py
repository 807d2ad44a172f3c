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

from toolkit.params._tree._values import UNSET, snapshot
from toolkit.registry._api import UNKNOWN_DEFAULT, describe_unknown, full_signature


class Argument(NamedTuple):
    kind: Any  # Of `inspect.Parameter`.
    annotation: Any  # `Any` if there is none, or none that can be resolved.
    default: Any = UNSET
    required: bool = False
    factory: Callable[[], Any] | None = None

    def initial_value(self) -> Any:
        if self.factory is None:
            return snapshot(self.default)
        from toolkit.params._formats._literal._writer import can_be_saved

        # What cannot be written down is left for the target to make, once for each object.
        value = self.factory()
        return value if can_be_saved(value) else UNSET


class Schema:
    """The arguments of one target. `*args` is a setting of that name, holding a tuple."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.label: str = getattr(target, "__name__", None) or type(target).__name__
        self.arguments: dict[str, Argument] = {}
        self.is_pydantic = isinstance(target, type) and hasattr(target, "model_fields")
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
        is_name = isinstance(name, str) and name.isidentifier()
        return name in self.arguments or (self.extra is not None and is_name)

    def annotation(self, name: str) -> Any:
        return self.arguments[name].annotation if name in self.arguments else self.extra or Any

    def describe_unknown(self, name: str) -> str:
        text = describe_unknown(self.target, name, list(self.arguments))
        if text.endswith(f"{name!r}."):
            text += f" Its arguments: {', '.join(self.arguments) or 'none'}."
        return text.replace("It has", f"{self.label} has", 1)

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
            given = field.description if self.is_pydantic else field.metadata.get("help")
            found[name] = given or found.get(name, "")
        return {name: " ".join(str(text).split()) for name, text in found.items()}

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        if self.is_pydantic:
            return {field.alias or name: field for name, field in self.target.model_fields.items()}
        if isinstance(self.target, type) and dataclasses.is_dataclass(self.target):
            return {field.name: field for field in dataclasses.fields(self.target)}
        return {}

    def _argument(self, parameter: Parameter) -> Argument:
        kind, default = parameter.kind, parameter.default
        annotation = _annotation(self.target, parameter)
        if kind is Parameter.VAR_POSITIONAL:
            return Argument(kind, types.GenericAlias(tuple, (annotation, ...)), ())
        if default is Parameter.empty:
            return Argument(kind, annotation, required=True)
        field = self._fields.get(parameter.name)
        factory = getattr(field, "default_factory", None)
        if callable(factory) and not getattr(field, "default_factory_takes_validated_data", False):
            return Argument(kind, annotation, factory=factory)
        if default is UNKNOWN_DEFAULT or callable(factory):
            return Argument(kind, annotation)
        return Argument(kind, annotation, default)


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
    return inspect.signature(types.MethodType(named[0], target)) if len(named) == 1 else None


def _takes_anything(method: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(method).parameters.values())[1:]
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
        if parameter.name in getattr(definer, "__annotations__", ()):
            break
    # One at a time, so that a name imported only for type checkers costs only its own check.
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, namespace)["value"]
    except Exception:
        return Any
    return hint.type if isinstance(hint, dataclasses.InitVar) else hint
