"""The syntax of Lingvo's text: `key : value` statements, and the values in them."""

import ast
import enum
import math
import pathlib
import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from toolkit._errors import ToolkitValueError
from toolkit.params._formats._lingvo_writer import value_text
from toolkit.params._formats._lossless import parse
from toolkit.params._node import Tree
from toolkit.params._origins import Unreadable
from toolkit.params._placeholder import Placeholder
from toolkit.params._types import TRUTH, enum_members, read_int
from toolkit.params._values import (
    ATOMS,
    CONTAINERS,
    LINGVO_TYPE,
    OPAQUE,
    TF_DTYPE,
    bool_of,
    fields_of,
    is_array,
    is_message,
    is_namedtuple,
    is_record,
    is_tf_dtype,
    items_of,
    with_items,
)

_STRING = r"""'(?:[^'\\]++|\\[\s\S])*+'|"(?:[^"\\]++|\\[\s\S])*+\""""
_KEY = r"(?:[^\s:=\[#]++|\['.*?'\](?=[.\[\s:=])|\[[^\]\n]*+\])++"
_STATEMENT = re.compile(rf"[^\S\n]*+(?:({_KEY})[^\S\n]*+[:=][^\S\n]*+|(?=#|$))(.*)\n?", re.M)
_COMPLETE = r"'[^'\\\n]*+'|\[[\w., -]*+\]|\([\w., -]*+\)"
_is_complete = re.compile(_COMPLETE).fullmatch
_SIMPLE_LINE = re.compile(rf"^(\w[\w.]*+(?:\[\d++\][\w.]*+)*+) : ([\w./+-]++|{_COMPLETE})$", re.M)
_QUOTED_VALUE = re.compile(rf"({_STRING})[^\S\n]*+(?:#.*)?(?:\n|\Z)")
_IN_BRACKETS = re.compile(rf"{_STRING}|[\[\](){{}}]|#.*|\n(?=[A-Za-z_]\S* : )")
_END_OF_LINE = re.compile(r"[^\S\n]*+(?:#.*)?(?:\n|\Z)")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_NOT_PYTHON = re.compile(rf"({_STRING})|<(\w+\.[\w|]+): (?:{_STRING}|[^<>'\"])*+>")
_CONTROL = re.compile(r"[\x00-\x1f\ud800-\udfff]")

_SAMPLES = {
    type(v).__name__: v for v in (0, 0.0, False, "", None, (), list[Any](), dict[Any, Any]())
}
_NAMED = re.compile(r"type/([^/\s]+)/([^/\s]+)|proto/([^/\s]+)/([^/\s]+)/(.*)")
_NUMBER = r"-?\d++(?:\.\d++)?"
_NUMBERS = re.compile(rf"\[{_NUMBER}(?:, {_NUMBER})*+\]|\({_NUMBER}(?:, {_NUMBER})++\)")
# NumPy pads its columns, and writes `1.` and `1.e-05`.
_ARRAY_LAYOUT = re.compile(r"\n|\[ |  | [,\]]|\d\.(?!\d)|\.\d*e[-+]\d\d")
_LOSSY = "Lingvo's text cannot hold such a value; use ToText(lossless=True)."


class TextLine(NamedTuple):
    key: str
    text: str
    line: int


class EnumName(NamedTuple):
    """An enum inside a list, where Lingvo prints `<Color.RED: 1>`."""

    text: str


def normalize(text: str) -> str:
    """Drop a byte order mark and Windows' line ends. A CR inside a string is not a line end."""
    text = text.removeprefix("\ufeff")
    is_crlf = "\r" in text and text.count("\r\n") == text.count("\n")
    return text.replace("\r\n", "\n") if is_crlf else text


def scan(text: str, source: str) -> list[TextLine]:
    """Split text into statements. `source` is what a message puts before a line's number."""
    simple = _SIMPLE_LINE.findall(text)
    if len(simple) == text.count("\n") + (not text.endswith("\n")):  # As most printed text is.
        return [TextLine(key, value, line) for line, (key, value) in enumerate(simple, 1)]
    statements = []
    position, line = 0, 1
    while position < len(text):
        match = _STATEMENT.match(text, position)
        if match is None:
            found = text[position:].partition("\n")[0].strip()
            raise ToolkitValueError(
                f"{source}{line}: {found[:200]!r} is not in <key>:<value> format."
            )
        key, value = match.groups()
        position, lines = match.end(), 1
        if key is not None:
            if value[:1] in "'\"[({" and value:
                if not _is_complete(value):
                    value, position = _long_value(text, match, f"{source}{line}: {key}")
                    lines += value.count("\n")
            elif "#" in value and not value.startswith("proto/"):
                value = _COMMENT.sub("", value)
            statements.append(TextLine(key, value.rstrip(), line))
        line += lines
    return statements


def _long_value(text: str, statement: re.Match[str], where: str) -> tuple[str, int]:
    """Return a value that may span lines, and the position after it."""
    start, first_line = statement.start(2), statement[2].rstrip()
    if first_line[0] in "'\"":
        if quoted := _QUOTED_VALUE.match(text, start):
            return quoted[1], quoted.end()
        if first_line.endswith(first_line[0]) and first_line.count(first_line[0]) > 2:
            return first_line, statement.end()  # 'it's', typed without an escape.
        raise ToolkitValueError(f"{where}: the string is not closed, or other text follows it.")
    depth = 0
    for token in _IN_BRACKETS.finditer(text, start):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if depth == 0 and (end := _END_OF_LINE.match(text, token.end())):
            return text[start : token.end()], end.end()
        if depth == 0 or token[0] == "\n":
            break
    return _COMMENT.sub("", first_line), statement.end()


def split_types(statements: list[TextLine]) -> tuple[list[TextLine], dict[str, str] | None]:
    """Take off the second half, if it is what `ToTextWithTypes` adds."""
    first_line: dict[str, int] = {}
    for position, (key, _, line) in enumerate(statements):
        if key in first_line:
            rest, before = statements[position:], statements[position - 1]
            has_gap = line > before.line + before.text.count("\n") + 1
            if has_gap and all(s.key in first_line and s.text.isidentifier() for s in rest):
                return statements[:position], {s.key: s.text for s in rest}
            break
        first_line[key] = line
    return statements, None


def refuse_duplicates(statements: list[TextLine], source: str) -> None:
    if len({statement[0] for statement in statements}) == len(statements):
        return
    first_line: dict[str, int] = {}
    for key, _, line in statements:
        if first_line.setdefault(key, line) != line:
            raise ToolkitValueError(
                f"{source}{line}: {key} is set twice, first on line {first_line[key]}. Remove one."
            )


def is_quoted(text: str) -> bool:
    return text.startswith(("'", '"'))


def unquote(text: str) -> str:
    return re.sub(r"""\\([\\'"])""", r"\1", text[1:-1]) if "\\" in text else text[1:-1]


def parse_value(text: str) -> Any:
    try:
        return _value(parse(_NOT_PYTHON.sub(_as_python, text)))
    except (TypeError, RecursionError):
        raise Unreadable("That is not a plain value.") from None


def _as_python(match: re.Match[str]) -> str:
    if match[2]:
        return f"enum({match[2]!r})"
    # A string in a dict keeps its line breaks.
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], match[1])


def _value(expression: ast.expr | None) -> Any:
    match expression:
        case ast.Constant(value=value) if value is not ...:
            return value
        case ast.Name(id="inf" | "nan" as word):
            return getattr(math, word)
        case ast.Name(id="true" | "false" as word):
            return word == "true"
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -_value(operand) if isinstance(sign, ast.USub) else +_value(operand)
        case ast.List(elts=items):
            return [_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item) for item in items)
        case ast.Dict(keys=keys, values=items):
            return {_value(key): _value(item) for key, item in zip(keys, items, strict=True)}
        case ast.Call(func=ast.Name(id="enum"), args=[ast.Constant(value=str(name))]):
            return EnumName(name)
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np"), attr="float64"), args=[number]):
            import numpy

            return numpy.float64(_value(number))
    raise Unreadable("That is not a plain value.")


# Reading one value of Lingvo's text, which has too little in it to be read alone.


def read_over(text: str, old: Any, type_name: str | None) -> Any:
    """Read `text` by the value that it replaces, or by a type's name. Raises `ValueError`."""
    if type_name == "DType":
        return _dtype(text, old)
    if type_name and type_name != ("str" if isinstance(old, str) else type(old).__name__):
        is_known = type_name in _SAMPLES or _NAMED.fullmatch(text)
        if not is_known and not isinstance(old, Placeholder):
            raise Unreadable(_LOSSY)
        old = _SAMPLES.get(type_name, None if is_known else old)
    kind = type(old)
    if text == "NoneType" or (text == "None" and kind is not str):
        return None
    if kind is int:
        return read_int(text)
    if kind is float:
        return float(text)
    if kind is str:
        return _string(text)
    if kind in (list, tuple) and _NUMBERS.fullmatch(text):  # These are common, and parsing slow.
        numbers = [float(part) if "." in part else int(part) for part in text[1:-1].split(",")]
        return numbers if text[0] == "[" else tuple(numbers)
    if kind is bool:
        if text.lower() not in TRUTH:
            raise Unreadable("Write True or False.")
        return TRUTH[text.lower()]
    if isinstance(old, enum.Enum):
        return _member(kind, unquote(text) if is_quoted(text) else text)
    if isinstance(old, float):
        return kind(float(text))
    if isinstance(old, str):
        return _string(text)
    if old is None:
        return _over_none(text)
    return _over_object(text, old)


def read_alone(text: str, type_name: str | None) -> Any:
    """Read `text` as far as it is certain. The result prints as Lingvo printed the value."""
    if is_quoted(text):
        return unquote(text)
    if type_name == "DType":
        return Placeholder(TF_DTYPE, text)
    try:
        value = _named(text) or (None if text == "NoneType" else _restore(parse_value(text), None))
    except ValueError:
        value = Placeholder(OPAQUE, text) if bool_of(text) is None else bool_of(text)
    is_understood = type_name in (None, type(value).__name__) or isinstance(value, Placeholder)
    if not is_understood or (_ARRAY_LAYOUT.search(text) and value_text(value) != text):
        value = Placeholder(OPAQUE, text)
    if isinstance(value, Placeholder):
        value.type_name = type_name
    return value


def _named(text: str) -> Placeholder | None:
    match = _NAMED.fullmatch(text)
    if match is None:
        return None
    if match[1]:
        return Placeholder(LINGVO_TYPE, f"{match[1]}:{match[2]}")
    return Placeholder("message", f"{match[3]}:{match[4]}", match[5])


def _string(text: str) -> Any:
    if is_quoted(text):
        return unquote(text)
    try:  # Lingvo lets a list without quotes replace a string.
        return _restore(parse_value(text), None) if text.startswith("[") else text
    except ValueError:
        return text


def _over_none(text: str) -> Any:
    value = read_alone(text, None)
    if not isinstance(value, Placeholder) or value.kind != OPAQUE:
        return value
    if re.fullmatch(r"[\w.]*|[\[({].*", text, re.DOTALL):
        raise Unreadable(f"If it is a string, put it in quotes. If not, {_LOSSY}")
    return text


def _over_object(text: str, old: Any) -> Any:
    if is_tf_dtype(old) or (isinstance(old, Placeholder) and old.kind == TF_DTYPE):
        return _dtype(text, old)
    if isinstance(old, Placeholder):
        return old if text == value_text(old) else read_alone(text, None)
    if isinstance(old, pathlib.PurePath) and is_quoted(text):
        return type(old)(unquote(text))
    if _NAMED.fullmatch(text):
        return _restore(text, old)
    if isinstance(old, dict) and text == "dict":
        return {}
    if is_record(old) or isinstance(old, dict):
        wanted: Any = dict
    elif isinstance(old, list | tuple):
        wanted = list | tuple
    else:
        raise Unreadable("Set its keys instead." if isinstance(old, Tree) else _LOSSY)
    raw = parse_value(text)
    if not isinstance(raw, wanted):
        raise Unreadable("Write it in brackets.")
    return _restore(raw, old)


def _restore(raw: Any, old: Any) -> Any:
    if isinstance(raw, EnumName):
        if not isinstance(old, enum.Enum):
            raise Unreadable(f"The class of {raw.text} is not known. {_LOSSY}")
        return _member(type(old), raw.text)
    if isinstance(raw, str):
        return _restore_text(raw, old)
    if isinstance(raw, dict):
        return _restore_dict(raw, old)
    if not isinstance(raw, list | tuple):
        return raw
    guides = list(old) if isinstance(old, list | tuple) else []
    spare = _structured(guides)
    guides = [spare if g is None else g for g in guides] + [spare] * len(raw)
    return with_items(raw, [_restore(item, guides[i]) for i, item in items_of(raw)])


def _structured(items: Iterable[Any]) -> Any:
    return next((item for item in items if type(item) not in ATOMS), None)


def _restore_text(text: str, old: Any) -> Any:
    if isinstance(old, str) and text == old:
        return old
    if text == "NoneType":
        return None
    if named := _named(text):
        if text.endswith("<lambda>"):
            raise Unreadable(_LOSSY)
        is_code = isinstance(old, type | FunctionType) or is_message(old)
        return old if is_code and text == value_text(old) else named
    if is_tf_dtype(old):
        return _dtype(text, old)
    if is_array(old) or (not isinstance(old, CONTAINERS) and text == type(old).__name__ != "str"):
        raise Unreadable(_LOSSY)
    return text


def _restore_dict(raw: dict[Any, Any], old: Any) -> Any:
    if isinstance(old, Tree):
        guides = old._node.values
    else:
        guides = fields_of(old) if is_record(old) else old if isinstance(old, dict) else {}
    spare = _structured(guides.values()) if isinstance(old, dict) else None
    items = {key: _restore(item, guides.get(key, spare)) for key, item in raw.items()}
    if isinstance(old, Tree) or is_record(old):
        if unknown := [key for key in items if key not in guides]:
            raise Unreadable(f"{type(old).__name__} has no field {unknown[0]!r}.")
        if is_record(old):
            return _record(old, {**guides, **items})
        return old.Copy().Set(**items)
    if isinstance(old, dict) and type(old) is not dict:
        # The text is sorted; an OrderedDict keeps the order that it had.
        return type(old)({**{key: items[key] for key in old if key in items}, **items})
    return items


def _record(old: Any, fields: dict[str, Any]) -> Any:
    if is_namedtuple(old):
        return type(old)(**fields)
    declared = type(old).__dataclass_fields__
    return type(old)(**{name: value for name, value in fields.items() if declared[name].init})


def _member(cls: Any, text: str) -> enum.Enum:
    if members := enum_members(cls, text):
        return members[0]
    raise Unreadable(f"Choose from {', '.join(f'{cls.__name__}.{n}' for n in cls.__members__)}.")


def _dtype(text: str, old: Any) -> Any:
    return old if is_tf_dtype(old) and old.name == text else Placeholder(TF_DTYPE, text)
