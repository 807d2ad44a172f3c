"""TOML with the line of each key."""

import re
import tomllib
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.params._formats._documents._table import Table
from toolkit.params._values._limits import MAX_DEPTH

_TOML_NAME = r"""[\w-]+|"[^"\n]*"|'[^'\n]*'"""
_TOML_KEY = rf"(?:{_TOML_NAME})(?:[ \t]*\.[ \t]*(?:{_TOML_NAME}))*"
_TOML_LINE = re.compile(rf"\s*(?:(\[\[?)\s*({_TOML_KEY})\s*\]\]?\s*(?:#|$)|({_TOML_KEY})\s*=)")


def parse_toml(text: str, file: str) -> Any:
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
        table = Table()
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
