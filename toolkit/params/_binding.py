"""Tying a call to its target: defaults, checks on each assignment, and swapping the target."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable
from inspect import Parameter
from typing import Any, Literal, get_args, get_origin

from toolkit._errors import ToolkitAttributeError, ToolkitError, ToolkitTypeError, warn
from toolkit._suggest import did_you_mean
from toolkit.params._names import NotImported, find
from toolkit.params._node import CALLS, Node, is_draft, new_node, unknown_setting, untyped_in
from toolkit.params._origins import (
    DEFAULT,
    LazyOrigin,
    Unreadable,
    about,
    as_history,
    describe_origin,
    is_collected,
    prefixed,
)
from toolkit.params._placeholder import Placeholder
from toolkit.params._schema import POSITIONAL, Schema, schema_of
from toolkit.params._spelling import brief, can_be_saved, is_same, is_untouched
from toolkit.params._types import (
    class_of,
    convert,
    describe_type,
    fits,
    guess,
    options,
    read_value,
    torch_dtype,
    type_inside,
    type_of,
)
from toolkit.params._values import (
    TARGET,
    UNSET,
    UntypedText,
    bool_of,
    is_unsaved,
    item_at,
    leaves,
    replace_item,
    snapshot,
)


class UnknownArgumentError(ToolkitAttributeError, TypeError):
    """To Lingvo, an unknown name is an `AttributeError`; to a call, a `TypeError`."""


def new_call(kind: str, target: Any, origin: LazyOrigin) -> Node:
    node = new_node(kind)
    try:
        target = _callable(target)
    except ToolkitError as error:
        fault = about(prefixed(error, f"cls ({describe_origin(origin)})"), "cls", origin)
        if isinstance(target, str) and is_collected(fault):
            node.assign("cls", Placeholder(TARGET, target), origin)
            return node
        raise prefixed(error, describe_origin(origin)) from error.__cause__
    node.assign("cls", target, origin)
    node.schema = schema_of(target)
    add_defaults(node, node.schema)
    return node


def by_name(node: Node, args: tuple[Any, ...], values: dict[str, Any]) -> dict[str, Any]:
    schema = bind(node)
    names = schema.filled_by(args) if schema.has_signature else ["args"] * len(args)
    if len(names) < len(args):
        raise ToolkitTypeError(
            f"{node.where('cls')}: {schema.label} takes {len(names)} arguments by position; "
            f"found {len(args)}."
        )
    if twice := [name for name in names if name in values]:
        raise ToolkitTypeError(
            f"{node.where('cls')}: {schema.label} got {twice[0]!r} by position and by name."
        )
    named = dict(zip(names, args, strict=True))
    last = schema.arguments.get(names[-1])
    if last is None or last.kind is Parameter.VAR_POSITIONAL:
        named[names[-1]] = args[names.index(names[-1]) :]
    return named | values


def bind(node: Node, *, importing: bool = True) -> Schema:
    """Import the target of a call that came from a file. The file's values win over defaults."""
    if node.schema is not None:
        return node.schema
    named, from_file, untyped = node.values["cls"], is_draft(node), dict(untyped_in(node))
    try:
        is_named = isinstance(named, Placeholder)
        target = _callable(named.resolve(importing=importing) if is_named else named)
    except ToolkitError as error:
        fault = prefixed(error, node.describe("cls"))
        raise about(fault, "cls", node.origin("cls")) from error.__cause__
    schema = node.schema = schema_of(target)
    node.store("cls", target)
    if from_file:
        others = [n for n in named.inherited_keys if n in node.values and not schema.accepts(n)]
        warn_dropped(node, [f"{name}={brief(node.values[name], name)}" for name in others])
        for name in others:
            node.remove(name)
        if POSITIONAL in node.values and (variadic := _variadic_for_all(node, schema)):
            node.history[variadic], value = node.history[POSITIONAL], node.values[POSITIONAL]
            node.remove(POSITIONAL)
            node.store(variadic, value)
            untyped[variadic] = untyped.get(POSITIONAL, ())
    for name, value in list(node.values.items())[1:]:
        was_unsaved = any(is_unsaved(leaf) for _, leaf in leaves(value))
        if (
            node.was_never_set(name) and (was_unsaved or value is UNSET or not schema.accepts(name))
        ) or schema.ignores(name, value):
            node.remove(name)
        elif from_file:
            node.store(name, _from_file(node, schema, name, untyped.get(name, ())))
            if name in schema.arguments:
                default = (schema.arguments[name].default, DEFAULT, True, None)
                node.history[name] = as_history(node.assignments(name), before=default)
    add_defaults(node, schema)
    return schema


def bind_if_possible(node: Node, *, must: bool = False, importing: bool = True) -> None:
    """A saved call has all its settings, so it can be changed without its code."""
    if node.kind in CALLS:
        try:
            bind(node, importing=importing)
        except (ToolkitError, NotImported):
            if must:
                raise


def set_argument(node: Node, name: str, value: Any, origin: LazyOrigin) -> None:
    if node.schema is not None and name != "cls" and node.schema.ignores(name, value):
        return
    try:
        if name == "cls":
            warn_dropped(node, swap_target(node, value, origin))
        else:
            value = _checked(node, name, value, origin)
    except ToolkitError as error:
        if not is_collected(error):
            raise
    if name != "cls":
        node.assign(name, value, origin)


def _checked(node: Node, name: str, value: Any, origin: LazyOrigin) -> Any:
    bind_if_possible(node, must=is_draft(node) and name not in node.values)
    require_known(node, name, origin)
    if node.schema is None and name not in node.values:
        raise UnknownArgumentError(f"{describe_origin(origin)}: {unknown_setting(node, name)}")
    return value if node.schema is None else conform(node, name, value, origin)


def require_known(node: Node, name: str, origin: LazyOrigin | None = None) -> None:
    if node.schema is not None and name != "cls" and not node.schema.accepts(name):
        where = f" ({describe_origin(origin)})" if origin else ""
        error = UnknownArgumentError(
            f"{node.key(name)}{where}: {node.schema.describe_unknown(name)}"
        )
        raise about(error, name, origin) if origin else error


def conform(node: Node, name: str, value: Any, origin: LazyOrigin) -> Any:
    schema = bind(node)
    annotation = schema.annotation(name)
    if fits(value, annotation):
        return value
    converted = convert(value, annotation, from_file=False)
    if fits(converted, annotation):
        return converted
    if _is_like_default(schema, name, value) or _pydantic_accepts(schema, annotation, value):
        return value
    error = ToolkitTypeError(
        f"{node.key(name)} ({describe_origin(origin)}): {schema.label} expects "
        f"{describe_type(annotation)} for {name!r}{schema.aside(name)}; "
        f"found {type(value).__name__} {brief(value, name)}.{_advice(value, annotation)}"
    )
    raise about(error, name, origin)


def swap_target(node: Node, target: Any, origin: LazyOrigin) -> list[str]:
    """Change the target, keeping the explicit settings that it shares. Return the others."""
    try:
        if isinstance(node.values["cls"], Placeholder):
            node.values["cls"].import_modules()
        target = _callable(target)
    except ToolkitError as error:
        raise prefixed(error, f"{node.key('cls')} ({describe_origin(origin)})") from None
    old, new, from_file = node.schema, schema_of(target), is_draft(node)
    dropped = []
    for name, value in list(node.values.items())[1:]:
        is_explicit = value is not UNSET and not is_untouched(node, name)
        was_extra = old is None or name not in old.arguments
        if not is_explicit or not (name in new.arguments or (was_extra and new.accepts(name))):
            dropped += [f"{name}={brief(value, name)}"] if is_explicit else []
            node.remove(name)
        elif from_file:
            node.store(name, _from_file(node, new, name, untyped_in(node).get(name, ())))
    node.assign("cls", target, origin)
    node.schema = new
    add_defaults(node, new)
    return dropped


def warn_dropped(node: Node, dropped: list[str]) -> None:
    if dropped:
        label = getattr(node.values["cls"], "__name__", "the new target")
        warn(f"{node.key('cls')}: {label} does not take {', '.join(dropped)}; dropped.")


def _callable(target: Any) -> Any:
    found = find(target) if isinstance(target, str) else target
    if not callable(found):
        raise ToolkitTypeError(
            "A target is a class, a function, a registered name or an import path; "
            f"found {brief(found)}."
        )
    return found


def add_defaults(node: Node, schema: Schema) -> None:
    filled = schema.filled_by(node.values.get(POSITIONAL))
    for name, argument in schema.arguments.items():
        if name not in node.values and name not in filled:
            value = snapshot(argument.default) if argument.factory is None else argument.factory()
            # What cannot be written down is left for the target to make, once for each object.
            is_left = argument.factory is not None and not can_be_saved(value)
            node.assign(name, UNSET if is_left else value, DEFAULT, default=True)
    order = ["cls", POSITIONAL, *schema.arguments, *node.values]
    node.values = {name: node.values[name] for name in order if name in node.values}


def _variadic_for_all(node: Node, schema: Schema) -> str | None:
    """Return the name of the target's `*args`, if all of `_args_` goes there."""
    if not schema.has_signature:
        return None if "args" in node.values else "args"
    positions = schema.filled_by(list(schema.arguments))
    first = next((name for name in positions if name not in node.values), None)
    return first if first and schema.arguments[first].kind is Parameter.VAR_POSITIONAL else None


def _from_file(node: Node, schema: Schema, name: str, texts: Iterable[Any]) -> Any:
    value, annotation = node.values[name], schema.annotation(name)
    default = schema.arguments[name].default if name in schema.arguments else None
    if name == POSITIONAL and isinstance(value, list):
        annotation = schema.positional_annotation(value)
    if annotation is Any:
        annotation = type_of(default)
    for untyped in map(UntypedText._make, texts):
        inner = type_inside(annotation, untyped.steps)
        inner = type_of(item_at(default, untyped.steps)) if inner is Any else inner
        value = with_meaning(value, untyped, inner)
    if annotation is Any and isinstance(value, str):
        value = torch_dtype(value) or value
    value = convert(value, annotation, from_file=True)
    return list(value) if name == POSITIONAL and isinstance(value, tuple) else value


def with_meaning(value: Any, untyped: UntypedText, annotation: Any) -> Any:
    """Return a setting with one of its untyped texts read by the type that it has there."""
    word, as_bool = untyped.word, bool_of(untyped.word)
    meant = item = item_at(value, untyped.steps)
    if word is None:
        if isinstance(item, str) and not fits(item, annotation):
            with contextlib.suppress(Unreadable):  # The check then says what was expected.
                meant = read_value(item, annotation)
    elif item is as_bool or is_same(item, word):  # Else it was replaced since.
        is_left = annotation is Any and untyped.is_among_texts
        meant = item if is_left else word if _wants_text(annotation, word) else as_bool
    return value if meant is item else replace_item(value, untyped.steps, meant)


def settle_words(node: Node, names: Iterable[str], *, importing: bool) -> None:
    """Decide whether a `no` in these settings is text. Without the target, nothing says so."""
    texts = [(name, UntypedText(*one)) for name in names for one in untyped_in(node)[name]]
    if words := [(name, one) for name, one in texts if one.word and name in node.values]:
        bind_if_possible(node, importing=importing)
    for name, word in words if node.schema is None else ():
        node.store(name, with_meaning(node.values[name], word, Any))


def _wants_text(annotation: Any, word: str) -> bool:
    """Where both are allowed the word is a bool, unless it is one of the named choices."""
    choices = options(annotation)
    named = [arg for one in choices if get_origin(one) is Literal for arg in get_args(one)]
    if word in named or bool in choices or bool in map(type, named):
        return word in named
    return any(map(class_of, choices))


def _is_like_default(schema: Schema, name: str, value: Any) -> bool:
    """Allow for annotations that leave their own default out, such as `size: int = None`."""
    argument = schema.arguments.get(name)
    if argument is None or type(value) is not type(argument.default):
        return False
    return not fits(argument.default, argument.annotation)


def _pydantic_accepts(schema: Schema, annotation: Any, value: Any) -> bool:
    """A pydantic model makes nested models from dicts, and enums or URLs from strings."""
    if not schema.is_pydantic or any(o in (int, float, bool, str) for o in options(annotation)):
        return False
    try:
        sys.modules["pydantic"].TypeAdapter(annotation).validate_python(value)
    except Exception:
        return False
    return True


def _advice(value: Any, annotation: Any) -> str:
    choices = options(annotation)
    if isinstance(value, str):
        if not isinstance(guess(value), str) and fits(guess(value), annotation):
            return " Write it without quotes."
        names = [name for c in choices for name in getattr(c, "__members__", ())]
        names += [arg for c in choices for arg in getattr(c, "__args__", ()) if type(arg) is str]
        return did_you_mean(value, names)
    if isinstance(value, float) and int in choices and value.is_integer():
        return f" Write {int(value)}, or divide with //."
    if type(value) is bool and str in choices:
        return " If it is a word such as YAML's no, put it in quotes where it is set."
    if type(value) in (int, float) and str in choices:
        return " Put it in quotes."
    if type(value) is dict and any(map(dataclasses.is_dataclass, choices)):
        return " To have it built, use params.of(), or give the mapping a `class`."
    return ""
