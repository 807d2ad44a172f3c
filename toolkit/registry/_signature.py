"""A builder's full signature, with `**options` followed up to the base classes, and calls of it."""

import ast
import collections
import functools
import inspect
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple, Never, Unpack, get_args, get_origin

from toolkit._errors import ToolkitTypeError
from toolkit._secrets import HIDDEN, is_secret_name, is_secret_setting, redact
from toolkit._suggest import did_you_mean


class _Marker:
    def __repr__(self) -> str:
        return "..."


# The default of an inherited argument that the subclass may be supplying itself.
UNKNOWN_DEFAULT = _Marker()

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class _Forwarding(NamedTuple):
    """How an `__init__` hands its `**options` to a base class."""

    base: str | None  # As in `Base.__init__(self, ...)`; None for `super()`.
    positional: int  # How many arguments it passes by position.
    starred: bool  # Whether it also passes `*args` or another `**dict`.
    passes_args: bool  # Whether all that it so passes is its own `*args`, untouched.
    fixed: frozenset[str]  # Keywords that it passes itself.
    touched: frozenset[str]  # Keys that it pops, reads or sets on the way.
    replaced: frozenset[str]  # Those of them whose values may not arrive.
    handed_on: frozenset[str]  # Its own arguments, where all that it does is `name=name`.


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> Signature:
    """As `inspect.signature`, also if an annotation has a name that only type checkers import."""
    if sys.version_info >= (3, 14):  # From then on, annotations are evaluated when they are read.
        from annotationlib import Format

        try:
            return inspect.signature(
                function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
            )
        except (AttributeError, TypeError):  # Such as `module.Name`, where only stubs have `Name`.
            return inspect.signature(
                function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING
            )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def full_signature(builder: Callable[..., Any]) -> Signature | None:
    """Return everything that `builder` accepts, or None if Python cannot tell.

    Where the source shows that a class only passes its `**options` up, the base's arguments
    stand in their place. Otherwise `**options` stays, and any keyword is accepted. A base
    that takes `**unknown: Never` or an empty `TypedDict`, just to word its own error, accepts
    no more keywords.
    """
    try:
        signature = signature_of(builder)
    except (TypeError, ValueError):
        return None
    parameters = list(signature.parameters.values())
    if isinstance(builder, type):
        parameters = _with_inherited(parameters, _initializers(builder))
    closed = [p for p in parameters if not _refuses_keywords(p)]
    added = [p for p in _added_by_decorators(builder) if p.name not in {q.name for q in closed}]
    return Signature(sorted(closed + added, key=lambda parameter: parameter.kind))


def _added_by_decorators(builder: Any) -> list[Parameter]:
    """`functools.wraps` shows the inner signature, without the options of the wrapper itself."""
    function = inspect.getattr_static(builder, "__init__") if isinstance(builder, type) else builder
    added = []
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        own = signature_of(function, follow_wrapped=False).parameters.values()
        added += [p for p in own if p.kind is Parameter.KEYWORD_ONLY]
        function = function.__wrapped__
    return list({parameter.name: parameter for parameter in added}.values())


def _refuses_keywords(parameter: Parameter) -> bool:
    annotation = parameter.annotation
    never = annotation is Never or (isinstance(annotation, str) and annotation == "Never")
    if get_origin(annotation) is Unpack:
        never = getattr(get_args(annotation)[0], "__annotations__", None) == {}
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
            initializer = signature_of(vars(bases[0])["__init__"])
        except (TypeError, ValueError):
            return own
        inherited = _with_inherited(list(initializer.parameters.values())[1:], bases)
    return _merged(own, inherited, forwarding)


def _merged(
    own: list[Parameter], inherited: list[Parameter], forwarding: _Forwarding
) -> list[Parameter]:
    by_position = [p for p in inherited if p.kind < Parameter.KEYWORD_ONLY]
    names = {p.name for p in by_position}
    is_supplied = forwarding.positional or names & (forwarding.fixed | forwarding.touched)
    if forwarding.passes_args and own[0].kind is Parameter.VAR_POSITIONAL and not is_supplied:
        # The base's positional arguments take the place of `*args`.
        own = [*by_position, *(p for p in own[1:-1] if p.name not in names), own[-1]]
        forwarding = forwarding._replace(starred=False)
    merged = {parameter.name: parameter for parameter in own[:-1]}
    for position, parameter in enumerate(inherited):
        given = parameter.name in names and position < forwarding.positional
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
        source = inspect.getsource(initializer)
        # Not `dedent`: a comment or a string's later lines may start further left than `def`.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    uses = collections.Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    calls: list[tuple[ast.expr, ast.Call]] = []
    touched: list[str] = []
    replaced: set[str] = set()
    for node in ast.walk(tree):
        match node:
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
                | ast.Compare(
                    left=ast.Constant(value=str(key)),
                    ops=[ast.In() | ast.NotIn()],
                    comparators=[ast.Name(id=name)],
                )
            ) if name == options and key.isidentifier():
                touched.append(key)
                if isinstance(node, ast.Subscript) or ast.unparse(node).startswith(f"{name}.pop"):
                    replaced.add(key)
    if len(calls) != 1 or uses[options] != 1 + len(touched):
        return None
    owner, call = calls[0]
    base = None if isinstance(owner, ast.Call) else ast.unparse(owner).rpartition(".")[2]
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    fixed = frozenset(keyword.arg for keyword in call.keywords if keyword.arg)
    starred = [ast.unparse(one.value) for one in call.args if isinstance(one, ast.Starred)]
    other_dicts = len(call.keywords) > len(fixed) + 1
    parameters = signature_of(initializer).parameters.values()
    own_args = next((p.name for p in parameters if p.kind is Parameter.VAR_POSITIONAL), "")
    return _Forwarding(
        base=base,
        positional=len(plain) - (base is not None),
        starred=bool(starred) or other_dicts,
        passes_args=starred == [own_args] and uses[own_args] == 1 and not other_dicts,
        fixed=fixed,
        touched=frozenset(touched),
        replaced=frozenset(replaced),
        handed_on=frozenset(
            one.arg
            for one in call.keywords
            if one.arg == ast.unparse(one.value) and uses[one.arg] == 1
        ),
    )


# Checking a call before it is made, and describing it.


def check_arguments(
    builder: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, label: str
) -> None:
    if not callable(builder):
        raise ToolkitTypeError(f"Cannot build {label!r}: its entry {builder!r} is not callable.")
    signature = full_signature(builder)
    if signature is None:
        return
    # A decorator may supply or swallow arguments while showing the signature of what it wraps.
    initializer = vars(builder).get("__init__") if isinstance(builder, type) else builder
    wrapped = hasattr(initializer, "__wrapped__")
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind not in _VARIADIC]
    kwargs = {k: v for k, v in kwargs.items() if k in names or not is_idle_option(builder, k, v)}
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
    unknown = [] if takes_any else [key for key in kwargs if key not in names]
    faults = [describe_unknown(builder, key, names) for key in unknown]
    try:
        known = {key: value for key, value in kwargs.items() if key not in unknown}
        given = signature.bind_partial(*args, **known).arguments
    except TypeError as error:
        faults.append(f"{str(error).capitalize()}.")
    else:
        required = [n for n in names if signature.parameters[n].default is Parameter.empty]
        missing = [name for name in required if name not in given]
        if missing and not wrapped:
            spare = [key for key in kwargs if key not in names] if takes_any else []
            faults += [f"The argument {n!r} is missing.{describe_typo(n, spare)}" for n in missing]
    if faults:
        raise ToolkitTypeError(
            f"Cannot build {label!r}. {' '.join(faults)}\n"
            f"Signature: {label}({', '.join(list_arguments(signature))})"
        )


def check_option(builder: Any, key: str, value: object) -> None:
    """Raise what a class would for this value, if it can tell without being built.

    Its `_check_option(key, value)` tells. A subclass may give a key a meaning of its own, so that
    is asked only about a value that reaches the `__init__` beside it as it is.
    """
    if not (isinstance(builder, type) and hasattr(builder, "_check_option")):
        return
    for base in _initializers(builder):
        if "_check_option" in vars(base):
            builder._check_option(key, value)
            return
        initializer = vars(base)["__init__"]
        parameters = signature_of(initializer).parameters
        *_, last = parameters.values()
        forwarding = last.kind is last.VAR_KEYWORD and _forwarding(initializer, last.name)
        if not forwarding or key in forwarding.replaced | (
            parameters.keys() - forwarding.handed_on
        ):
            return


def is_idle_option(builder: object, key: str, value: object) -> bool:
    """Tell whether a builder drops an option that it lacks, since this value would do nothing."""
    is_idle = getattr(builder, "_is_idle_option", None)
    return is_idle is not None and bool(is_idle(key, value))


def refusal_of(builder: object, key: str) -> str | None:
    """Return why a class lacks an option that people expect of it, and what to write instead."""
    reason: str | None = getattr(builder, "_refused_options", {}).get(key)
    return reason


def describe_unknown(
    builder: object, key: str, names: Sequence[str], *, subject: str = "It", otherwise: str = ""
) -> str:
    """`otherwise` ends the message if no argument has a name like `key`."""
    if reason := refusal_of(builder, key):
        return f"The option {key!r} is not supported: {reason}."
    return f"{subject} has no argument {key!r}.{did_you_mean(key, names) or otherwise}"


def describe_arguments(
    builder: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str:
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 80

    def spell(name: str, value: object) -> str:
        if is_secret_name(name) or is_secret_setting(name, value):
            return HIDDEN
        if isinstance(value, str):  # Before it is cut short, which could leave half a credential.
            value = redact(value)
        return " ".join(brief.repr(value).split())

    signature = full_signature(builder)
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    described = list(map(spell, names + [""] * len(args), args))
    described += [f"{key}={spell(str(key), value)}" for key, value in kwargs.items()]
    return redact(", ".join(described)) or "no arguments"


def list_arguments(signature: Signature) -> list[str]:
    return [str(p.replace(annotation=Parameter.empty)) for p in signature.parameters.values()]


def describe_typo(missing: str, spare: Sequence[str]) -> str:
    """`spare` are the keys that `**options` has taken."""
    typo = next((key for key in spare if did_you_mean(key, [missing])), None)
    return f" Is {typo!r} a typo for it?" if typo else ""
