"""YAML, JSON and TOML: from text to a table that knows the line of each key."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._modules import Spelling, is_same_target
from toolkit.params._values import (
    MAX_DEPTH,
    MAX_VALUES,
    bool_of,
    items_of,
    too_deep,
    too_many_values,
)

TARGET_KEY, PARTIAL_KEY = "_target_", "_partial_"
HYDRA_OPTIONS = ("_convert_", "_recursive_")  # A loaded file does not keep these.

# The parsers would take seconds to find this out: a run of brackets, or a key with endless dots.
_HOPELESSLY_DEEP = re.compile(
    rf"^(?:[\w-]++:|-)? *+[\[{{]{{{MAX_DEPTH + 1}}}|^\[{{0,2}}(?:[\w-]++\.){{{MAX_DEPTH + 1}}}",
    re.M,
)

_ALL_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_MISTAKES = (
    (_ALL_SUFFIXES, r"\A\s*+```", "a Markdown fence; remove it, and the one at the end"),
    (_ALL_SUFFIXES, "\N{NO-BREAK SPACE}", "a no-break space; type an ordinary one"),
    ((".yaml", ".yml"), r"(?m)^ *+\t", "a tab; YAML is indented with spaces"),
    ((".json", ".toml"), r"[:=\[{,]\s*+[\u201c\u2018]", "curly quotes; type straight ones"),
    ((".json",), r",\s*+[\]}]", "a comma after the last item, which JSON does not allow"),
)

_YAML_TAG = "tag:yaml.org,2002:"
_has_tag = re.compile(r"(?:&\S+\s+)?!").match
# Block scalars, quoted strings and comments, in which a comma or a dash is no structure.
_TEXT = r"""(?mx)
    ^(\ *+)[^\n\#]*?(?<![^\ \n])[|>][-+\d]*+\ *+(?:\#.*)?(?:\n(?:\1\ .*|\ *$))++
  | (?<![^\s\[{,:])(?:"(?:[^"\\]++|\\[\s\S])*+"|'(?:[^']++|'')*+')
  | (?<!\S)\#.*
"""
_BEFORE_A_VALUE = r"(?m)(?:^|: |- ) *+(?:[&!]\S*+ ++)?\Z"

_JSON_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_JSON_COMMENT = re.compile(rf"({_JSON_STRING})|//.*|#.*|/\*[\s\S]*?(?:\*/|\Z)")
_JSON_KEY = re.compile(rf"{_JSON_STRING}(\s*+:)?")

_TOML_NAME = r"""[\w-]+|"[^"\n]*"|'[^'\n]*'"""
_TOML_KEY = rf"(?:{_TOML_NAME})(?:[ \t]*\.[ \t]*(?:{_TOML_NAME}))*"
_TOML_LINE = re.compile(rf"\s*(?:(\[\[?)\s*({_TOML_KEY})\s*\]\]?\s*(?:#|$)|({_TOML_KEY})\s*=)")


class KeyTable(dict[Any, Any]):
    """A mapping that knows where each key was set, and what it held in inherited files."""

    def __init__(self) -> None:
        self.origins: dict[Any, str] = {}
        self.earlier: dict[Any, list[tuple[Any, str]]] = {}
        self.for_other_class: list[str] = []  # Keys inherited from a table with another `class`.

    def add(self, key: Any, value: Any, where: str) -> None:
        if key in self:
            raise ToolkitValueError(
                f"{where}: the key {key!r} is a duplicate; it was set at {self.origins[key]}."
            )
        self[key], self.origins[key] = value, where


class Final(NamedTuple):
    """A value that is taken as it is: `${...}` in it is text, and a mapping is no call."""

    value: Any
    is_default: bool = False


class BareWord(NamedTuple):
    """A word such as `no` without quotes, which its setting's type makes a bool or text.

    `value` is what its reader made of it: text in YAML 1.2, and a bool in Hydra's YAML 1.1.
    """

    text: str
    value: str | bool


class TaggedText(str):
    """Text with YAML's tag `!!str`, which stays text whatever a variable in it holds."""


def merge(base: KeyTable, own: KeyTable) -> KeyTable:
    """Mappings merge key by key; lists and all else are replaced. Neither table is changed."""
    if not base:
        return own
    merged = KeyTable()
    for key in {**base, **own}:
        source = own if key in own else base
        value, earlier = source[key], source.earlier.get(key, [])
        if key in own and key in base:
            if isinstance(value, KeyTable) and isinstance(base[key], KeyTable):
                value = merge(base[key], value)
            if base.origins[key] != own.origins[key]:
                earlier = [*base.earlier.get(key, []), (base[key], base.origins[key]), *earlier]
        merged.add(key, value, source.origins[key])
        merged.earlier[key] = earlier
    classes = [table[TARGET_KEY] for table in (base, own) if isinstance(table.get(TARGET_KEY), str)]
    is_swap = len(classes) == 2 and not is_same_target(*map(Spelling, classes))
    inherited = [key for key in (base if is_swap else base.for_other_class) if key not in own]
    merged.for_other_class = [*own.for_other_class, *inherited]
    return merged


def plain(value: Any) -> Any:
    if isinstance(value, Final | BareWord):
        return value.value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, TaggedText) else value


# From the text of a typed file to a table, within the limits.


def parse_document(text: str, file: str, suffix: str) -> KeyTable:
    parser = {".json": _parse_json, ".toml": _parse_toml}.get(suffix, _parse_yaml)
    if _HOPELESSLY_DEEP.search(text):
        raise too_deep(file)
    try:
        document = parser(text, file)
        require_within_limits(document, file)
    except RecursionError:
        raise too_deep(file) from None
    except ToolkitError as error:
        raise ToolkitValueError(f"{error}{_likely_cause(text, suffix)}") from None
    except ValueError as error:  # Such as a number with thousands of digits.
        raise ToolkitValueError(f"{file}: {error}") from None
    if document is None:
        return KeyTable()
    if not isinstance(document, KeyTable):
        found = f"a {type(plain(document)).__name__}"
        raise ToolkitValueError(f"{file}:1: expected keys with their values; found {found}.")
    return document


def _likely_cause(text: str, suffix: str) -> str:
    """Name what people type or paste by mistake, of which a parser's own message says nothing."""
    for suffixes, pattern, cause in _MISTAKES:
        if suffix in suffixes and (found := re.search(pattern, text)):
            line = text.count("\n", 0, found.start()) + 1
            return f" Line {line} has {cause}."
    return ""


def require_within_limits(document: Any, file: str) -> None:
    """Measure what a document expands to, without expanding it."""
    measured: dict[int, tuple[int, int]] = {}

    def measure(value: Any) -> tuple[int, int]:
        if not isinstance(value, list | dict):
            return 1, 0
        if id(value) not in measured:
            parts = [measure(item) for _, item in items_of(value)]
            size = 1 + sum(size for size, _ in parts)
            depth = 1 + max((depth for _, depth in parts), default=0)
            if size > MAX_VALUES or depth > MAX_DEPTH:
                raise too_many_values(file) if size > MAX_VALUES else too_deep(file)
            measured[id(value)] = size, depth
        return measured[id(value)]

    measure(document)


# YAML 1.2 with the line of each key.


def _parse_yaml(text: str, file: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    # The parser would need minutes to find this out.
    if len(text) > 2 * MAX_VALUES and _has_too_many_values(text):
        raise too_many_values(file)
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(text)
        return root and _YamlConverter(yaml.constructor, text, file).value(root)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if start := getattr(error, "context_mark", None):
            problem = f"{getattr(error, 'context', '')} from line {start.line + 1}, {problem}"
        raise ToolkitValueError(f"{file}:{line}: bad YAML: {problem}.") from None


def _has_too_many_values(text: str) -> bool:
    """Count the entries of blocks, and the commas inside brackets, without parsing."""
    if any(mark in text for mark in "|>'\"#"):
        text = re.sub(_TEXT, "x", text)
    text = re.sub(r"\[\s*+\]|\{\s*+\}|,(?=\s*+[\]}])", " ", text)
    is_value_start = re.compile(_BEFORE_A_VALUE).search
    count = depth = start = 0
    for bracket in re.finditer(r"[\[\]{}]", text):
        opens, at = bracket[0] in "[{", bracket.start()
        if depth:
            count += text.count(",", start, at)
        elif opens and (
            text.endswith((": ", "- "), 0, at) or is_value_start(text, max(start, at - 80), at)
        ):
            count += _block_entries(text[start:at])
        else:  # It is part of a text, as in `note: see [1]`.
            continue
        count += opens  # A list or dict has one item more than it has commas.
        depth, start = depth + (1 if opens else -1), at
        if count > MAX_VALUES:
            return True
    return count + _block_entries(text[start:]) > MAX_VALUES


def _block_entries(text: str) -> int:
    return sum(map(text.count, ("- ", "-\n", ": ", ":\n", ":\r")))


class _YamlConverter:
    """From YAML's nodes to data. An alias gives the same object, so nothing is expanded."""

    def __init__(self, constructor: Any, text: str, file: str) -> None:
        self._constructor, self._text, self._file = constructor, text, file
        self._converted: dict[int, Any] = {}
        self._open: set[int] = set()

    def value(self, node: Any) -> Any:
        if id(node) in self._open:
            raise ToolkitValueError(f"{self._where(node)}: an alias stands inside its own anchor.")
        if id(node) not in self._converted:
            self._open.add(id(node))
            self._converted[id(node)] = self._convert(node)
            self._open.remove(id(node))
        return self._converted[id(node)]

    def _where(self, node: Any) -> str:
        return f"{self._file}:{node.start_mark.line + 1}"

    def _convert(self, node: Any) -> Any:
        match node.id, str(node.tag).removeprefix(_YAML_TAG):
            case "mapping", "map":
                return self._table(node)
            case "sequence", "seq":
                return [self.value(item) for item in node.value]
            case "scalar", "str" if _has_tag(self._text, node.start_mark.index):
                return TaggedText(node.value)
            case "scalar", "str" if node.style is None and bool_of(node.value) is not None:
                return BareWord(node.value, node.value)
            case "scalar", "str" | "timestamp" | "value" | "merge":
                return str(node.value)
            case "scalar", "int" | "float" | "bool" | "null" | "binary" as kind:
                try:
                    return self._constructor.construct_object(node)
                except (ValueError, LookupError):
                    problem = f"{node.value[:40]!r} is no {kind}"
            case _, tag:
                problem = f"the tag {tag!r} is not supported; name a class or function with `class`"
        raise ToolkitValueError(f"{self._where(node)}: {problem}.")

    def _table(self, node: Any) -> KeyTable:
        table, merged = KeyTable(), []
        for key_node, value_node in node.value:
            key, value = plain(self.value(key_node)), self.value(value_node)
            if str(key_node.tag) == f"{_YAML_TAG}merge":
                merged += value if isinstance(value, list) else [value]
                continue
            if isinstance(key, list) and not any(isinstance(part, list | dict) for part in key):
                key = tuple(key)
            if isinstance(key, list | dict):
                raise ToolkitValueError(f"{self._where(key_node)}: a key is a name or a number.")
            table.add(key, value, self._where(key_node))
        for other in merged:
            if not isinstance(other, KeyTable):
                raise ToolkitValueError(f"{self._where(node)}: `<<` merges mappings only.")
            for key in [key for key in other if key not in table]:
                table.add(key, other[key], other.origins[key])
        return table


# JSON, which may have comments, with the line of each key.


def _parse_json(text: str, file: str) -> Any:
    import json

    text = _JSON_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    if not text.strip():
        return None
    try:
        document = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ToolkitValueError(f"{file}:{error.lineno}: bad JSON: {error.msg}.") from None
    lines = _json_key_lines(text)

    def convert(value: Any) -> Any:
        if not isinstance(value, tuple):
            return [convert(item) for item in value] if isinstance(value, list) else value
        table = KeyTable()
        for key, item in value:
            where = f"{file}:{next(lines)}"
            table.add(key, convert(item), where)
        return table

    return convert(document)


def _json_key_lines(text: str) -> Iterator[int]:
    line, position = 1, 0
    for match in _JSON_KEY.finditer(text):
        if match[1]:
            line += text.count("\n", position, match.start())
            position = match.start()
            yield line


# TOML with the line of each key.


def _parse_toml(text: str, file: str) -> Any:
    import tomllib

    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        rows = text.rstrip().split("\n")
        found = re.search(r"at line (\d+)", str(error))
        line = min(int(found[1]), len(rows)) if found else len(rows)
        statement = _TOML_LINE.match(rows[line - 1])
        key = f" (the key {statement[2] or statement[3]!r})" if statement else ""
        raise ToolkitValueError(f"{file}:{line}: bad TOML{key}: {error}.") from None
    lines = _toml_key_lines(text)

    def convert(value: Any, path: tuple[Any, ...], line: int) -> Any:
        if isinstance(value, list):
            return [convert(item, (*path, i), line) for i, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        table = KeyTable()
        for key, item in value.items():
            own = lines.get((*path, key), line)  # Keys of an inline table have that table's line.
            table.add(key, convert(item, (*path, key), own), f"{file}:{own}")
        return table

    return convert(document, (), 1)


def _toml_key_lines(text: str) -> dict[tuple[Any, ...], int]:
    """Find the line of each key, which `tomllib` does not tell."""
    lines: dict[tuple[Any, ...], int] = {}
    latest_item: dict[tuple[Any, ...], int] = {}
    table: tuple[Any, ...] = ()
    for number, row in enumerate(text.split("\n"), 1):
        if not (match := _TOML_LINE.match(row)):
            continue
        path = () if match[1] else table
        names = re.findall(_TOML_NAME, match[2] or match[3])[:MAX_DEPTH]
        for position, name in enumerate(names, 1):
            path += (name.strip("'\""),)
            lines.setdefault(path, number)
            if match[1] == "[[" and position == len(names):
                latest_item[path] = latest_item.get(path, -1) + 1
            if path in latest_item:
                path += (latest_item[path],)
        table = path if match[1] else table
    return lines
