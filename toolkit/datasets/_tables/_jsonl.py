"""One JSON object on each line."""

import bisect
import itertools
import json
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from toolkit.datasets._bytes import PinnedFile
from toolkit.datasets._tables._arrow import JSON_FIELD, Kind, arrow, common_kind, kind_of
from toolkit.datasets._tables._lines import Lines, Request
from toolkit.datasets._tables._rows import LINE_COLUMN, no_such_column

_NEVER_SILENTLY = "Fill or drop that row, or leave the column out with `columns`."


def read_jsonl(file: PinnedFile, request: Request) -> Iterator[Any]:
    """Yield record batches. A column's type may widen from one to the next."""
    lines, first_row = Lines(file), 0
    kinds: dict[str, Kind] = {}
    for block in lines.blocks(_records(lines, request.columns)):
        numbers, records = zip(*block, strict=True)
        arrays = {}
        for key in request.columns or list(kinds) or records[0]:
            values, kind = [record[key] for record in records], kinds.get(key, Kind(0, None))
            if (converted := _convert(values, kind)) is None:
                at, problem = _first_misfit(values, kind)
                raise lines.error(problem, numbers[at], row=first_row + at, key=key)
            arrays[key], kinds[key] = converted
        first_row += len(block)
        yield arrow().RecordBatch.from_pydict({**arrays, LINE_COLUMN: list(numbers)})


def _records(lines: Lines, wanted: Sequence[str] | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the objects, each after its line's number. All have the same columns."""
    expected = None if wanted is None else set(wanted)
    for row, line in enumerate(line for line in lines if not line.isspace() and line):
        record = _parse(line, lines, row)
        expected = set(record) if expected is None else expected
        if not expected <= record.keys():
            key = min(expected - record.keys())
            problem = f"expected a value, but this row lacks the column. {_NEVER_SILENTLY}"
            problem = problem if row else no_such_column(key, list(record))
            raise lines.error(problem, row=row, key=key)
        if wanted is None and len(record) > len(expected):
            problem = "the rows before this one lack the column. Choose some with `columns`."
            raise lines.error(problem, row=row, key=min(record.keys() - expected))
        yield lines.number, record


def _parse(line: str, lines: Lines, row: int) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        found = f"a broken line ({error})"
        if isinstance(error, json.JSONDecodeError):
            found = f"a broken line ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    else:
        if isinstance(record, dict):
            return record
        found = reprlib.repr(record)
    advice = ""
    if not row and (line.lstrip().startswith("[") or line.strip() == "{"):
        advice = " If the file is one JSON list, convert it: jq -c '.[]' FILE > FILE.jsonl"
    raise lines.error(f"expected one JSON object on each line, found {found}.{advice}", row=row)


def _convert(values: list[Any], before: Kind) -> tuple[Any, Kind] | None:
    """Return an array and the column's kind so far, or None if the values have no common one."""
    pa, types = arrow(), set(map(type, values)) - {type(None)}
    if len(types) > 1 and types != {int, float}:
        return None
    try:
        if _holds_objects(next(filter(None, values), None)) or types == {dict}:
            if any(any(value or ()) and not _holds_objects(value) for value in values):
                return None
            values = list(map(_as_json, values))
        array = pa.array(values)
    except (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError):
        return None
    found = kind_of(array.type)
    if found.leaf == "float64" and _holds_bools(values, found.depth):  # Arrow made them 1.0.
        return None
    kind = common_kind(before, found, untyped=True)
    return None if kind is None else (array, kind)


def _first_misfit(values: list[Any], before: Kind) -> tuple[int, str]:
    def fails(last: int) -> bool:
        return _convert(values[: last + 1], before) is None

    at = bisect.bisect_left(range(len(values) - 1), True, key=fails)
    found, alone = reprlib.repr(values[at]), _convert([values[at]], Kind(0, None))
    earlier = _convert(values[:at], before)
    if alone is None or earlier is None:
        return at, (
            "expected valid Unicode, numbers of at most 64 bits, and one type in a list; "
            f"found {found}."
        )
    return at, f"the column changes its type: expected {earlier[1]} as before, found {found}."


def _holds_objects(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_holds_objects, value))
    return isinstance(value, dict)


def _holds_bools(values: Iterable[Any], depth: int) -> bool:
    for _ in range(depth):
        values = itertools.chain.from_iterable(filter(None, values))
    return bool in set(map(type, values))


def _as_json(value: object) -> object:
    """The outermost list stays a list, so that its length is known."""
    if isinstance(value, list):
        return [None if item is None else {JSON_FIELD: json.dumps(item)} for item in value]
    return None if value is None else {JSON_FIELD: json.dumps(value)}
