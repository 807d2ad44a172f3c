"""A hash of all that each row of a file holds, whichever columns a dataset takes, and as what.

It outlasts what sorting a table and saving it again may change: the order of columns, pandas'
index, `1` against `1.0`, a float's last digits, the spelling of a missing value, and the format.
Users' splits rest on these hashes: they must never change.
"""

import hashlib
import re
from typing import Any

import numpy as np

from toolkit.datasets._tables._arrow import JSON_FIELD, LINE_COLUMN, from_json
from toolkit.datasets._tables._csv import is_missing

_INDEX = re.compile(r"Unnamed: [\d.]+|index|level_0|__index_level_\d+__")


def hash_rows(batch: Any) -> bytes:
    """Return eight bytes for each row of a record batch."""
    hashes = [hashlib.blake2b(digest_size=8) for _ in range(len(batch))]
    columns = zip(batch.schema.names, batch.columns, strict=True)
    for name, column in sorted(columns, key=lambda pair: pair[0]):
        if name == LINE_COLUMN or _INDEX.fullmatch(name):
            continue
        values = column.to_pylist()
        values = map(from_json, values) if JSON_FIELD in str(column.type) else values
        for row, text in zip(hashes, map(_as_text, values), strict=True):
            if text:  # A column that only new rows fill moves no other row.
                row.update(f"{name}\0{text}\0".encode(errors="replace"))
    return b"".join(row.digest() for row in hashes)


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
        return "" if value != value else f"{value:.12g}" if value % 1 else str(int(value))
    if isinstance(value, dict):
        return str(sorted((key, text) for key in value if (text := _as_text(value[key]))))
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float}:
            return _as_text(np.array(value, np.float32).tobytes())
        return str(list(map(_as_text, value)))
    if isinstance(value, bytes):
        return hashlib.blake2b(value, digest_size=8).hexdigest()
    return "" if value is None else str(value).casefold()
