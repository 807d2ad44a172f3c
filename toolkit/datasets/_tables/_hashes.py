"""A hash of all that each row of a file holds, whichever columns a dataset takes, and as what.

It outlasts what sorting a table and saving it again may change: the order of columns, pandas'
index, `1` against `1.0`, a float's last digits, the spelling of a missing value, and the format.
Where columns of ids tell the rows apart, only those count, so that the others may change.
Users' splits rest on these hashes: they must never change.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Array
from toolkit.datasets._core._tags import told_apart
from toolkit.datasets._tables._arrow import JSON_FIELD, LINE_COLUMN, from_json, pa
from toolkit.datasets._tables._csv import is_missing

_INDEX = re.compile(r"Unnamed: [\d.]+|index|level_0|__index_level_\d+__")
_ID = re.compile(r"(?i:(?<![a-z])(?:[gu]?u)?id$)|[a-z]I[dD]$")
_LEAST_DISTINCT = 0.9  # With fewer, they are the ids of something else, such as a class.


def hash_rows(batch: Any) -> bytes:
    """Return two hashes for each row of a record batch: of all cells, and of its ids."""
    wholes, ids = ([hashlib.blake2b(digest_size=8) for _ in range(len(batch))] for _ in range(2))
    columns = zip(batch.schema.names, batch.columns, strict=True)
    for name, column in sorted(columns, key=lambda pair: pair[0]):
        if name == LINE_COLUMN or _INDEX.fullmatch(name):
            continue
        texts = list(map(_as_text, _values(column)))
        for hashes in (wholes, ids) if _ID.search(name) else (wholes,):
            for row, text in zip(hashes, texts, strict=True):
                if text:  # A column that only new rows fill moves no other row.
                    row.update(f"{name}\0{text}\0".encode(errors="replace"))
    return b"".join(whole.digest() + own.digest() for whole, own in zip(wholes, ids, strict=True))


def choose_hashes(content: bytes) -> Array:
    """Return one hash for each row, given what `hash_rows` made of a whole file."""
    wholes, ids = np.frombuffer(content, "<u8").reshape(-1, 2).T
    return ids if len(np.unique(ids)) > max(_LEAST_DISTINCT * len(ids), 1) else told_apart(wholes)


def _values(column: Any) -> Iterable[Any]:
    if pa.types.is_timestamp(column.type):  # Python's times have no nanoseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    values: list[Any] = column.to_pylist()
    return map(from_json, values) if JSON_FIELD in str(column.type) else values


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            text = value.strip().casefold()
            return "" if is_missing(text) else text
    if isinstance(value, int | float) and not isinstance(value, bool):
        if abs(value) >= 2**53:
            return repr(float(str(value)))
        if value != value or not value % 1:
            return "" if value != value else str(int(value))
        return f"{value:.8g}" if abs(value) < 1e5 else f"{value:.3f}"  # A time keeps its fraction.
    if isinstance(value, dict):
        return str(sorted((key, text) for key in value if (text := _as_text(value[key]))))
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float}:
            return _as_text(np.array(value, np.float32).tobytes())
        return str(list(map(_as_text, value)))
    if isinstance(value, bytes):
        return hashlib.blake2b(value, digest_size=8).hexdigest()
    return "" if value is None else str(value).casefold()
