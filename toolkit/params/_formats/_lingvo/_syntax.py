"""The syntax of Lingvo's text: `key : value` statements, and the values in them."""

import ast
import math
import re
from typing import Any, NamedTuple

from toolkit._errors import ToolkitValueError
from toolkit.params._formats._literals import parse
from toolkit.params._values._faults import Unreadable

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


class Statement(NamedTuple):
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


def scan(text: str, source: str) -> list[Statement]:
    """Split text into statements. `source` is what a message puts before a line's number."""
    simple = _SIMPLE_LINE.findall(text)
    if len(simple) == text.count("\n") + (not text.endswith("\n")):  # As most printed text is.
        return [Statement(key, value, line) for line, (key, value) in enumerate(simple, 1)]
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
            statements.append(Statement(key, value.rstrip(), line))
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


def split_types(statements: list[Statement]) -> tuple[list[Statement], dict[str, str] | None]:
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


def refuse_duplicates(statements: list[Statement], source: str) -> None:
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
    """Read a number, list, tuple or dict as Lingvo prints it. Raises `ValueError`."""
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
