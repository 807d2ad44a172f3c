"""Annotations: whether a value suits one, and reading text or a file's value by one.

What cannot be judged is let through.
"""

import ast
import collections.abc as abc
import contextlib
import decimal
import enum
import functools
import numbers
import operator
import os
import pathlib
import re
import sys
import types
import typing
from collections.abc import Iterable
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from toolkit._errors import ToolkitError
from toolkit._suggest import did_you_mean
from toolkit.params._names import find
from toolkit.params._node import INSTANTIABLE, OF, PARTIAL, Node, Tree
from toolkit.params._origins import Unreadable
from toolkit.params._ref import ref
from toolkit.params._values import (
    ATOMS,
    BOOL_WORDS,
    CONTAINERS,
    MAX_DEPTH,
    QUOTED,
    Deferred,
    bool_of,
    has_other_text,
    is_array,
    is_instance_of,
    items_of,
)

TRUTH = {**BOOL_WORDS, "1": True, "0": False}
_NUMBERS = {int: numbers.Integral, float: numbers.Real, complex: numbers.Complex}

# `none` is a common string, so it is None only where nothing else would take it.
NONE_WORDS = ("None", "null")
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_TOKEN = re.compile(rf"(?<![^\s\[({{,:])(?:{QUOTED})|.", re.DOTALL)
_PADDED_NUMBER = re.compile(r"[-+]?0\d+")
_MAX_EXPONENT = 4000


def options(annotation: Any) -> list[Any]:
    """Return the members of a union, with aliases and wrappers taken off."""
    origin = get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    if origin in (typing.Annotated, typing.Final):
        return options(get_args(annotation)[0])
    if isinstance(annotation, typing.NewType):
        return options(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        try:
            return options(annotation.__value__)
        except NameError:  # It names what only type checkers import.
            return [Any]
    return [types.NoneType if annotation is None else annotation]


def class_of(option: Any) -> Any:
    """Return the class behind one member of a union, or None if it cannot be checked."""
    cls = get_origin(option) or option
    if typing.is_typeddict(cls):
        return dict
    is_protocol = getattr(cls, "_is_protocol", False)
    is_checkable = isinstance(cls, type) and cls not in (Any, object) and not is_protocol
    return cls if is_checkable and cls.__module__ != "typing" else None


def describe_type(annotation: Any) -> str:
    if isinstance(annotation, type):
        return annotation.__name__
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", str(annotation))


def item_type(option: Any, index: Any) -> Any:
    cls, args = class_of(option), get_args(option)
    if cls is not None and index in getattr(cls, "model_fields", ()):  # Pydantic takes a dict.
        return cls.model_fields[index].annotation
    if typing.is_typeddict(option):
        with contextlib.suppress(NameError):  # It names what only type checkers import.
            return typing.get_type_hints(option).get(index, Any)
    if cls is None or not args or not cls.__module__.startswith(("builtins", "collections")):
        return Any
    if issubclass(cls, abc.Mapping):
        return args[1] if len(args) == 2 else Any
    if tuple_length(option) is not None:
        return args[index] if isinstance(index, int) and index < len(args) else Any
    return args[0] if issubclass(cls, abc.Iterable) else Any


def type_inside(annotation: Any, indices: Iterable[Any]) -> Any:
    for index in indices:
        annotation = union_of([item_type(option, index) for option in options(annotation)])
    return annotation


def union_of(annotations: list[Any]) -> Any:
    known = [annotation for annotation in annotations if annotation is not Any]
    return functools.reduce(operator.or_, known) if known else Any


def is_count_or_share(annotation: Any) -> bool:
    """Tell whether `1` and `1.0` are both allowed as they are, and so may mean different things."""
    return {int, float} <= {class_of(option) for option in options(annotation)}


def key_type(option: Any) -> Any:
    args = get_args(option)
    return args[0] if len(args) == 2 else Any


def tuple_length(option: Any) -> int | None:
    # `tuple[int]` is so often written for `tuple[int, ...]` that it is read that way.
    args = get_args(option)
    return len(args) if class_of(option) is tuple and len(args) > 1 and ... not in args else None


def fits(value: Any, annotation: Any) -> bool:
    if annotation is Any or isinstance(value, Deferred):
        return True
    return any(_fits_option(value, option) for option in options(annotation))


def _fits_option(value: Any, option: Any) -> bool:
    if get_origin(option) is Literal:
        return any(type(value) is type(choice) and value == choice for choice in get_args(option))
    cls = class_of(option)
    if cls is None:
        return True
    if isinstance(value, Tree):
        return _builds(value._node, cls)
    if cls is bool:
        return isinstance(value, bool) or type(value).__name__ in ("bool", "bool_")
    if cls in _NUMBERS:
        return isinstance(value, _NUMBERS[cls]) and not isinstance(value, bool)
    if cls is type and get_args(option) and isinstance(value, type):
        bases = [class_of(base) for base in options(get_args(option)[0])]
        return any(base is None or _is_subclass(value, base) for base in bases)
    if cls is type:
        return callable(value)
    if cls is abc.Sequence and is_array(value):
        return True
    stands_in = cls is list and isinstance(value, tuple | range)
    return (stands_in or _is_subclass(type(value), cls)) and _items_fit(value, option)


def _items_fit(value: Any, option: Any) -> bool:
    if not get_args(option):
        return True
    if isinstance(value, dict):
        is_mapping = issubclass(class_of(option), abc.Mapping)
        keys, items = key_type(option), item_type(option, None)
        return not is_mapping or all(fits(k, keys) and fits(v, items) for k, v in value.items())
    if not isinstance(value, list | tuple | set | frozenset):
        return True
    if tuple_length(option) not in (None, len(value)):
        return False
    return all(fits(item, item_type(option, index)) for index, item in enumerate(value))


def _builds(node: Node, cls: type) -> bool:
    """Tell whether what `node` builds can be a `cls`."""
    if node.kind == PARTIAL:
        return cls is type or _is_subclass(functools.partial, cls)
    if node.kind not in (OF, INSTANTIABLE):
        return isinstance(node.tree, cls)
    target = node.values.get("cls")
    if not isinstance(target, type):
        return True
    may_be_factory = isinstance(target.__new__, types.FunctionType)
    return _is_subclass(target, cls) or (may_be_factory and cls not in ATOMS)


def _is_subclass(child: type, base: type) -> bool:
    try:
        if issubclass(child, base):
            return True
    except TypeError:
        return True
    # A config file that was loaded again, or as `__main__`, defines its classes again.
    return base not in ATOMS and any(
        ancestor.__qualname__ == base.__qualname__
        and (
            ancestor.__module__ == base.__module__
            or "__main__" in (ancestor.__module__, base.__module__)
        )
        for ancestor in child.__mro__
    )


def enum_members(cls: type[enum.Enum], text: str) -> list[enum.Enum]:
    """Return the members that `text` may mean, best first: by name, by value, in any case."""
    name = text.removeprefix(f"{cls.__name__}.")
    members = cls.__members__
    return [
        *([members[name]] if name in members else []),
        *(member for member in members.values() if str(member.value) == text),
        *(member for key, member in members.items() if key.lower() == name.lower()),
    ]


def is_read_by_name(cls: type) -> bool:
    """Tell whether values of `cls` are typed as names, such as `torch.nn.ReLU` or `float16`."""
    return cls in (type, abc.Callable) or any(base.__name__ == "dtype" for base in cls.__mro__)


def type_of(value: Any) -> Any:
    if value is None or isinstance(value, Deferred | Tree):
        return Any
    if type(value) in (list, tuple, set, frozenset, dict):
        kinds = {type_of(item) for item in (value.values() if type(value) is dict else value)}
        # `[1, 2]` may just be floats that happen to be whole.
        item = kinds.pop() if len(kinds) == 1 and int not in kinds else Any
        args: dict[type, Any] = {dict: (Any, item), tuple: (item, ...)}
        return types.GenericAlias(type(value), args.get(type(value), (item,)))
    if callable(value) and not isinstance(value, enum.Enum):
        return abc.Callable
    return type(value).__mro__[-2] if is_instance_of(value, "numpy", "dtype") else type(value)


# Reading a value from the command line, by the type of its setting.


def read_value(text: str, annotation: Any, *, nested: bool = False) -> Any:
    """Return what `text` means for a setting of this type, or raise `Unreadable`.

    A string is taken as it stands; only `nested` in a list or dict may it have quotes.
    """
    choices = sorted(options(annotation), key=_rank)
    takes_text = str in choices
    if nested and re.fullmatch(QUOTED, text):
        text = _unquote(text)
        if takes_text or annotation is Any:
            return text
    if takes_text and _PADDED_NUMBER.fullmatch(text):
        return text
    if choices != [str] and (link := re.fullmatch(r"\$\{([^${}:]+)\}", text)):
        return ref(link[1])
    # In a union the type that the text spells wins: to `int | float`, 1.0 is a share and 1 a count.
    spelled = guess(text.replace("_", "")) if len(choices) > 1 else text
    values, advice = [], ""
    for option in choices:
        try:
            values.append(_read_option(text, option))
        except (Unreadable, ToolkitError) as error:
            advice = advice or str(error)
        except (ValueError, ArithmeticError):
            continue
        else:
            if isinstance(spelled, str) or _shape(values[-1]) == _shape(spelled):
                return values[-1]
    if values:
        return values[0]
    if NoneType in choices and text.strip().lower() == "none":
        return None
    raise Unreadable(advice)


def _shape(value: Any) -> Any:
    if isinstance(value, CONTAINERS):
        return type(value), [_shape(item) for _, item in items_of(value)]
    return type(value)


def read_int(text: str) -> int:
    """Read a whole number in any notation, `1e3` included, without rounding."""
    try:  # Not `suppress`, which is slow for the many numbers of a dump.
        return int(text, 0)
    except ValueError:
        pass
    try:
        number = decimal.Decimal(text)
    except decimal.InvalidOperation:
        raise ValueError("not a number") from None
    is_sane = number.is_finite() and abs(number.adjusted()) < _MAX_EXPONENT
    if not is_sane or number != number.to_integral_value():
        raise ValueError("not a whole number")
    return int(number)


def guess(text: str) -> Any:
    """Read text for a setting whose type is unknown. What is nothing else is a string."""
    word = text.strip()
    if word in NONE_WORDS:
        return None
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9]\d*)", word):
        return int(word)
    if re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|inf|nan)", word):
        return float(word)
    if re.fullmatch(QUOTED, word):
        return _unquote(word)
    if word[:1] in _BRACKETS and word.endswith(_BRACKETS[word[0]]):
        with contextlib.suppress(ValueError):
            return _read_option(word, {"[": list, "(": tuple, "{": dict}[word[0]])
    return torch_dtype(word) or text


def torch_dtype(text: str) -> Any:
    """Return the dtype that `torch.float16` names, or None. Torch leaves `dtype=` unannotated."""
    torch = sys.modules.get("torch") if text.startswith("torch.") else None
    found = torch and vars(torch).get(text.removeprefix("torch."))
    return found if torch and isinstance(found, torch.dtype) else None


def _rank(option: Any) -> int:
    """Order a union's members so that those which take any text come last."""
    cls = class_of(option)
    if get_origin(option) is Literal or cls is NoneType:
        return 0
    if cls is None:
        return 7
    if issubclass(cls, os.PathLike):
        return 6
    return {int: 1, float: 2, str: 5, bytes: 6}.get(cls, 7 if is_read_by_name(cls) else 3)


def _read_option(text: str, option: Any) -> Any:
    word = text.strip()
    if get_origin(option) is Literal:
        return _read_choice(text, get_args(option))
    cls = class_of(option)
    if cls is None:
        return guess(text) if bool_of(word) is None else bool_of(word)
    if cls is NoneType and word in NONE_WORDS:
        return None
    if cls is bool and word.lower() in TRUTH:
        return TRUTH[word.lower()]
    if cls in _SCALARS:
        return _SCALARS[cls](text)
    if issubclass(cls, enum.Enum):
        if members := enum_members(cls, word):
            return members[0]
        raise Unreadable(f"Choose from {', '.join(cls.__members__)}.")
    if issubclass(cls, os.PathLike) and text:
        return cls(text) if issubclass(cls, pathlib.PurePath) else pathlib.Path(text)
    if is_read_by_name(cls):
        return _read_name(word, cls)
    if issubclass(cls, abc.Mapping):
        return _read_mapping(word, option)
    if issubclass(cls, abc.Iterable) and cls.__module__.startswith(("builtins", "collections")):
        return _read_sequence(word, option, cls)
    return _read_library_value(word, cls)


_SCALARS: dict[type, abc.Callable[[str], Any]] = {
    str: str,
    bytes: os.fsencode,
    int: read_int,
    float: float,
    complex: complex,
}


def _read_choice(text: str, choices: tuple[Any, ...]) -> Any:
    for choice in sorted(choices, key=lambda choice: type(choice) is not type(guess(text))):
        with contextlib.suppress(ValueError):
            if _read_option(text, type(choice)) == choice:
                return choice
    raise Unreadable(did_you_mean(text, map(str, choices)).strip())


def _read_name(name: str, cls: type) -> Any:
    if cls.__module__.startswith("numpy"):
        try:
            return sys.modules["numpy"].dtype(name.rpartition(".")[2])
        except TypeError:
            raise ValueError("not a dtype") from None
    found = find(f"torch:{name.removeprefix('torch.')}" if cls.__module__ == "torch" else name)
    if not isinstance(found, cls) and not (cls is type and callable(found)):
        raise ValueError("another kind of object")
    return found


def _read_library_value(word: str, cls: type) -> Any:
    name = f"{cls.__module__}.{cls.__name__}"
    try:
        if name == "numpy.ndarray":
            return sys.modules["numpy"].array(_read_sequence(word, list, list))
        if name in ("decimal.Decimal", "fractions.Fraction", "torch.device"):
            return cls(word)
        if cls.__module__ == "numpy":
            return cls(read_value(word, type(cls(0).item())))
        if cls.__module__ == "datetime":
            return cls.fromisoformat(word)  # type: ignore[attr-defined]
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return cls(*_read_sequence(word, tuple, tuple))
    except (TypeError, RuntimeError, AttributeError) as error:
        raise ValueError("not of this type") from error
    raise ValueError("cannot be typed")


def _read_sequence(word: str, option: Any, cls: type) -> Any:
    is_bracketed = word[:1] in _BRACKETS and word.endswith(_BRACKETS[word[0]])
    parts = _split(word[1:-1] if is_bracketed else word, ",")
    if not is_bracketed and (len(parts) < 2 or cls is not tuple):
        raise Unreadable(f"Write the items in brackets: [{word}].")
    if not parts[-1]:
        parts.pop()
    if tuple_length(option) not in (None, len(parts)):
        raise Unreadable(f"It takes {tuple_length(option)} items.")
    if "" in parts:
        raise Unreadable("An item is empty.")
    types = [item_type(option, i) for i in range(len(parts))]
    items = [read_value(part, kind, nested=True) for part, kind in zip(parts, types, strict=True)]
    if set(types) == {Any} and has_other_text(items):  # As in `[de, no, sv]`.
        items = [
            guess(part) if type(x) is bool else x for part, x in zip(parts, items, strict=True)
        ]
    if cls in (tuple, set, frozenset):
        return cls(items)
    return set(items) if issubclass(cls, abc.Set) else items


def _read_mapping(word: str, option: Any) -> dict[Any, Any]:
    if not (word.startswith("{") and word.endswith("}")):
        raise ValueError("not in braces")
    result = {}
    for part in filter(None, _split(word[1:-1], ",")):
        key, *rest = _split(part, ":", limit=1)
        name = read_value(key, key_type(option), nested=True)
        if type(name) is bool and key_type(option) is Any:
            name = guess(key)  # As in a file, the key `no` is a name.
        if not rest or not isinstance(name, abc.Hashable) or name in result:
            raise Unreadable(
                "Write a dict as {a:1,b:2} (in a shell, inside quotes), each key once."
            )
        result[name] = read_value(rest[0], item_type(option, name), nested=True)
    return result


def _split(text: str, separator: str, limit: int = -1) -> list[str]:
    parts: list[str] = []
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in _BRACKETS) - (token[0] in _BRACKETS.values())
        if not 0 <= depth <= MAX_DEPTH:
            break
        if token[0] == separator and depth == 0 and len(parts) != limit:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    if depth:
        raise Unreadable("Its brackets do not match.")
    return [*parts, text[start:].strip()]


def _unquote(text: str) -> str:
    try:
        return str(ast.literal_eval(text))
    except SyntaxError:
        return text[1:-1]


# Turning a value into the annotated type, where it is another way to write one.


def convert(value: Any, annotation: Any, *, from_file: bool) -> Any:
    """Return `value` as the annotated type if it is another way to write one, else unchanged.

    A list is a fine tuple and a string a fine path. A file has few types, so from one also: a
    whole number for a float and the reverse, `no` for a bool, `None`, and names for enums and
    classes.
    """
    choices = options(annotation)
    classes = [class_of(option) for option in choices]
    if from_file and type(value) is int and float in classes and int not in classes:
        return float(value) if abs(value) < 2**53 else value
    is_container = type(value) in (list, tuple, dict)
    if fits(value, annotation) and not (from_file and is_container and None not in classes):
        return value
    if from_file and type(value) is str and value == "None" and types.NoneType in choices:
        return None
    # A list stays a list where both a list and a tuple would do.
    ranked = sorted(zip(choices, classes, strict=True), key=lambda c: not fits(value, c[0]))
    for option, cls in ranked:
        if cls is not None:
            converted = _convert_to(value, option, cls, from_file)
            if fits(converted, option):
                return converted
    return value


def _convert_to(value: Any, option: Any, cls: type, from_file: bool) -> Any:
    if type(value) in (list, tuple) and issubclass(cls, abc.Iterable):
        items = [convert(x, item_type(option, i), from_file=from_file) for i, x in enumerate(value)]
        if cls in (set, frozenset) and all(isinstance(item, abc.Hashable) for item in items):
            return cls(items)
        return tuple(items) if cls is tuple else type(value)(items)
    if type(value) is dict and issubclass(cls, abc.Mapping):
        wanted = item_type(option, None)
        keys = [_convert_key(key, key_type(option)) if from_file else key for key in value]
        items = [convert(item, wanted, from_file=from_file) for item in value.values()]
        return dict(zip(keys, items, strict=True)) if len(set(keys)) == len(keys) else value
    if isinstance(value, str) and issubclass(cls, pathlib.PurePath):
        return cls(value)
    if not from_file:
        return value
    if cls is int and type(value) is float and value.is_integer():
        return int(value)
    if issubclass(cls, enum.Enum) and type(value) in (str, int):
        return next(iter(enum_members(cls, str(value))), value)
    if cls is bool and type(value) in (str, int):
        return TRUTH.get(str(value).lower(), value)
    if isinstance(value, str) and is_read_by_name(cls):
        with contextlib.suppress(ValueError):
            return read_value(value, option)
    return value


def _convert_key(key: Any, annotation: Any) -> Any:
    """JSON and TOML have only strings for keys."""
    is_number = isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,18}", key)
    if is_number and not fits(key, annotation):
        key = int(key)
    return convert(key, annotation, from_file=True)
