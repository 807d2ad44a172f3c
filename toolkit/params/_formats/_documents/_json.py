"""JSON, which may have comments, with the line of each key."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.params._formats._documents._table import Table

_JSON_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_JSON_COMMENT = re.compile(rf"({_JSON_STRING})|//.*|#.*|/\*[\s\S]*?(?:\*/|\Z)")
_JSON_KEY = re.compile(rf"{_JSON_STRING}(\s*+:)?")


def parse_json(text: str, file: str) -> Any:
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
        table = Table()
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
