"""From the text of a typed file to a table, within the limits."""

import re
from typing import Any

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._formats._documents._json import parse_json
from toolkit.params._formats._documents._table import Table, plain
from toolkit.params._formats._documents._toml import parse_toml
from toolkit.params._formats._documents._yaml import parse_yaml
from toolkit.params._values._containers import items_of
from toolkit.params._values._limits import MAX_DEPTH, MAX_VALUES, too_deep, too_many_values

# The parsers would take seconds to find this out: a run of brackets, or a key with endless dots.
_HOPELESSLY_DEEP = re.compile(
    rf"^(?:[\w-]++:|-)? *+[\[{{]{{{MAX_DEPTH + 1}}}|^\[{{0,2}}(?:[\w-]++\.){{{MAX_DEPTH + 1}}}",
    re.M,
)


def parse_document(text: str, file: str, suffix: str) -> Table:
    parser = {".json": parse_json, ".toml": parse_toml}.get(suffix, parse_yaml)
    if _HOPELESSLY_DEEP.search(text):
        raise too_deep(file)
    try:
        document = parser(text, file)
        require_within_limits(document, file)
    except RecursionError:
        raise too_deep(file) from None
    except ToolkitError as error:
        raise ToolkitValueError(f"{error}{_invisible_cause(text)}") from None
    except ValueError as error:  # Such as a number with thousands of digits.
        raise ToolkitValueError(f"{file}: {error}") from None
    if document is None:
        return Table()
    if not isinstance(document, Table):
        found = f"a {type(plain(document)).__name__}"
        raise ToolkitValueError(f"{file}:1: expected keys with their values; found {found}.")
    return document


def _invisible_cause(text: str) -> str:
    """Text that was pasted from a web page may have spaces that no parser takes for spaces."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    line = before.count("\n") + 1
    return f" Line {line} has a no-break space; type an ordinary one." if found else ""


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
