"""A builder's full signature, with `**options` followed up to the base classes."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, NamedTuple, Never


class _Marker:
    def __repr__(self) -> str:
        return "..."


# The default of an inherited argument that the subclass may be supplying itself.
UNKNOWN_DEFAULT = _Marker()

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class _Forwarding(NamedTuple):
    """How an `__init__` hands its `**options` to a base class."""

    base: str | None  # As in `Base.__init__(self, ...)`; None for `super()`.
    positional: int  # How many arguments it passes by position.
    starred: bool  # Whether it also passes `*args` or another `**dict`.
    fixed: frozenset[str]  # Keywords that it passes itself.
    touched: frozenset[str]  # Keys that it pops, reads or sets on the way.


def full_signature(builder: Callable[..., Any]) -> Signature | None:
    """Return everything that `builder` accepts, or None if Python cannot tell.

    Where the source shows that a class only passes its `**options` up, the base's arguments
    stand in their place. Otherwise `**options` stays, and any keyword is accepted. A base
    that takes `**unknown: Never`, just to word its own error, accepts no more keywords.
    """
    try:
        signature = inspect.signature(builder)
    except (TypeError, ValueError):
        return None
    parameters = list(signature.parameters.values())
    if isinstance(builder, type):
        parameters = _with_inherited(parameters, _initializers(builder))
    closed = [p for p in parameters if not _refuses_keywords(p)]
    return Signature(closed)


def _refuses_keywords(parameter: Parameter) -> bool:
    annotation = parameter.annotation
    never = annotation is Never or (isinstance(annotation, str) and annotation == "Never")
    return parameter.kind is Parameter.VAR_KEYWORD and never


def _initializers(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if "__init__" in vars(base)]


def _with_inherited(own: list[Parameter], classes: list[type]) -> list[Parameter]:
    if not own or own[-1].kind is not Parameter.VAR_KEYWORD:
        return own
    forwarding = _forwarding(vars(classes[0])["__init__"], own[-1].name)
    if forwarding is None:
        return own
    bases = classes[1:]
    if forwarding.base is not None:
        named = [base for base in classes[0].__mro__[1:] if base.__name__ == forwarding.base]
        bases = _initializers(named[0]) if named else []
    if not bases:
        return own
    inherited: list[Parameter] = []
    if bases[0] is not object:
        try:
            initializer = inspect.signature(vars(bases[0])["__init__"])
        except (TypeError, ValueError):
            return own
        inherited = _with_inherited(list(initializer.parameters.values())[1:], bases)

    merged = {parameter.name: parameter for parameter in own[:-1]}
    for position, parameter in enumerate(inherited):
        by_position = parameter.kind is not Parameter.KEYWORD_ONLY
        given = by_position and position < forwarding.positional
        if parameter.kind not in _BY_NAME or given or parameter.name in forwarding.fixed:
            continue
        maybe_given = forwarding.starred and parameter.default is Parameter.empty
        if maybe_given or parameter.name in forwarding.touched:
            parameter = parameter.replace(default=UNKNOWN_DEFAULT)
        merged.setdefault(parameter.name, parameter.replace(kind=Parameter.KEYWORD_ONLY))
    for name in sorted(forwarding.touched):
        merged.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=UNKNOWN_DEFAULT))
    rest = [p.replace(name=own[-1].name) for p in inherited if p.kind is Parameter.VAR_KEYWORD]
    return [*merged.values(), *rest]


@functools.lru_cache(maxsize=1024)
def _forwarding(initializer: Callable[..., Any], options: str) -> _Forwarding | None:
    """Read an `__init__`. Return None unless every use of `options` in it is understood."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(initializer)))
    except (OSError, TypeError, SyntaxError):
        return None
    uses = 0
    calls: list[tuple[ast.expr, ast.Call]] = []
    touched: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) if name == options:
                uses += 1
            case ast.Call(func=ast.Attribute(value=owner, attr="__init__")) if any(
                keyword.arg is None and ast.unparse(keyword.value) == options
                for keyword in node.keywords
            ):
                calls.append((owner, node))
            case (
                ast.Call(
                    func=ast.Attribute(value=ast.Name(id=name), attr="get" | "pop" | "setdefault"),
                    args=[ast.Constant(value=str(key)), *_],
                )
                | ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(key)))
            ) if name == options and key.isidentifier():
                touched.append(key)
    if len(calls) != 1 or uses != 1 + len(touched):
        return None
    owner, call = calls[0]
    base = None if isinstance(owner, ast.Call) else ast.unparse(owner).rpartition(".")[2]
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    fixed = frozenset(keyword.arg for keyword in call.keywords if keyword.arg)
    return _Forwarding(
        base=base,
        positional=len(plain) - (base is not None),
        starred=len(plain) < len(call.args) or len(call.keywords) > len(fixed) + 1,
        fixed=fixed,
        touched=frozenset(touched),
    )
