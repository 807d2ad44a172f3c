"""Telling other data from the same, by a sample of what its rows hold.

A sample has a digest for each key of each row. So a row that was damaged, a key that is drawn at
random and a file's folder can each be left out of the comparison.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import struct
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from toolkit._errors import ResumeRefusedError

ACCEPT_VARIABLE = "TOOLKIT_ACCEPT_CHANGED_DATA"

# By key, nine characters for each row: "x" and a checksum, "f" and a float, or `_UNKNOWN`.
Sample = dict[str, str]
Digests = dict[str, str]

_WIDTH = 9
_UNKNOWN = "-" * _WIDTH
_NOT_FINITE = "n" * _WIDTH
_BLOCKS = (0, 7, 3, 5, 1, 6, 2, 4)
_BLOCK_ROWS = 128
_MOST_DIGESTS = 4096
_MOST_NUMBERS = 1 << 16
_MOST_SECONDS = 2.0
_MOST_CPU_SECONDS = 0.25
# Features that are computed on another processor differ in their last bits.
_TOLERANCE = 1e-5


def digests(item: Any, *, with_nan: bool = False) -> Digests:
    """Return a digest for each array or value in a dataset's item.

    By default one that is not finite has none, since the user will want to repair it.
    """
    found = {key: _digest(value) for key, value in leaves_of(item)}
    return {key: text for key, text in found.items() if text and (with_nan or text != _NOT_FINITE)}


def leaves_of(item: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Take nested dicts and tuples apart. A list of numbers or of texts is one part."""
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    is_nested = isinstance(item, tuple | list) and (
        not all(isinstance(each, int | float) for each in item)
        and not all(isinstance(each, str | bytes) for each in item)
    )
    if isinstance(item, Mapping) or is_nested:
        for name, part in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from leaves_of(part, f"{key}.{name}" if key else str(name))
    else:
        yield key or "item", item


def as_sample(rows: Iterable[Digests]) -> Sample:
    rows = list(rows)
    keys = dict.fromkeys(itertools.chain(*rows))
    return {key: "".join(row.get(key, _UNKNOWN) for row in rows) for key in keys}


def sample_size(sample: Sample) -> int:
    return max(map(len, sample.values()), default=0) // _WIDTH


def spread_over(count: int) -> list[int]:
    """Return all rows of a small dataset, or blocks from all over a large one."""
    if count <= len(_BLOCKS) * _BLOCK_ROWS:
        return list(range(count))
    starts = (block * (count - _BLOCK_ROWS) // (len(_BLOCKS) - 1) for block in _BLOCKS)
    return [start + row for start in starts for row in range(_BLOCK_ROWS)]


def take_sample(
    read: Callable[[int], Any], places: Iterable[int], size: int | None = None
) -> Sample:
    """Sample `size` of the rows at `places`, or else as many as can be read in a moment."""
    rows: list[Digests] = []
    started, cpu, held = time.monotonic(), time.thread_time(), 0
    for place in itertools.islice(places, size):
        try:
            rows.append(digests(read(place)))
        except Exception:  # It fails again in its turn, and may be repaired before a resume.
            rows.append({})
        held += len(rows[-1])
        is_slow = time.monotonic() - started > _MOST_SECONDS
        is_costly = time.thread_time() - cpu > _MOST_CPU_SECONDS or held > _MOST_DIGESTS
        if size is None and (is_slow or is_costly):
            break
    return as_sample(rows)


def is_stored(data: Any) -> bool:
    """Tell whether indexing a container runs none of the user's code, so any row can be read."""
    kind = f"{type(data).__module__}.{type(data).__name__}"
    match kind.replace("torch.utils.data.dataset.", "torch."):
        case "torch.Subset":
            return is_stored(data.dataset)
        case "torch.ConcatDataset":
            return all(map(is_stored, data.datasets))
        case "datasets.arrow_dataset.Dataset":
            return bool(data.format["type"] != "custom")
        case "torch.Tensor" | "torch.TensorDataset":
            return True
    return type(data) in (list, tuple, range, np.ndarray, np.memmap)


def stored_columns(dataset: Any) -> dict[str, Any]:
    """Find the arrays and lists in which a user's dataset keeps a value for each of its items."""
    columns = {}
    for name, column in getattr(dataset, "__dict__", {}).items():
        is_tensor = (torch := sys.modules.get("torch")) and isinstance(column, torch.Tensor)
        with contextlib.suppress(TypeError):  # One of the two has no length.
            if (is_tensor or isinstance(column, list | np.ndarray)) and len(column) == len(dataset):
                columns[name] = column
    return columns


def differing_rows(one: Sample, other: Sample) -> dict[str, list[int]]:
    """Return, by key, the rows that are known in both samples and are not the same."""
    found = {}
    for key in one.keys() & other.keys():
        pairs = enumerate(zip(_cells(one[key]), _cells(other[key]), strict=False))
        if one[key] != other[key] and (rows := [n for n, pair in pairs if not _agree(*pair)]):
            found[key] = rows
    return found


def is_reordered(one: Sample, other: Sample) -> bool:
    """Tell whether two readings differ in all that could tell one row from another."""
    changed = differing_rows(one, other)
    return bool(changed) and not has_unlike_rows(
        one, ignored={*changed, *one.keys() - other.keys()}
    )


def is_in_same_order(one: Sample, other: Sample) -> bool:
    """Tell whether they agree, and in something that tells one row from another."""
    shared = {key: one[key][: len(other[key])] for key in one.keys() & other.keys()}
    return has_unlike_rows(shared, ignored=()) and not differing_rows(one, other)


def has_unlike_rows(sample: Sample, *, ignored: Collection[str]) -> bool:
    return any(len({*_cells(sample[key])} - {_UNKNOWN}) > 1 for key in sample.keys() - {*ignored})


def require_same(
    saved: Sample, read: Callable[[int], Sample], who: str, *, is_stream: bool, lenient: bool
) -> None:
    """Refuse data that has changed. Random augmentation is no change.

    Args:
        read: Takes the sample again. Its argument seeds the global generators.
        lenient: Settings have changed, so keys may too, while others show the rows to be the same.
    """
    found = read(0)
    if not (changed := differing_rows(saved, found)):
        return
    again = read(1)
    if is_stream and is_reordered(found, again):
        raise ResumeRefusedError(f"{who} cannot resume. {UNREPEATABLE} {_way_on()}")
    random = differing_rows(found, again)
    lasting = {key: rows for key, rows in changed.items() if key not in random}
    if lasting and (not lenient or is_reordered(saved, found)):
        raise ResumeRefusedError(
            f"{who} cannot resume, because its data has changed since the checkpoint: "
            f"{len(set(itertools.chain(*lasting.values())))} of {sample_size(saved)} samples "
            f"differ in {', '.join(map(repr, sorted(lasting)))}. Put the data back, and seed any "
            f"shuffle or split that makes it. {_way_on()}"
        )


UNREPEATABLE = (
    "Its stream gives other items each time that it is read, so a resume would repeat some and "
    "miss others. Give its shuffle a seed, as in `.shuffle(1000, seed=0)`, or draw from `rng`."
)


def _way_on() -> str:
    return f"To go on from the same place with the data as it is now, set {ACCEPT_VARIABLE}=1."


def accepts_changes() -> bool:
    return os.environ.get(ACCEPT_VARIABLE) == "1"


def _cells(text: str) -> list[str]:
    return [text[at : at + _WIDTH] for at in range(0, len(text), _WIDTH)]


def _agree(one: str, other: str) -> bool:
    if one == other or _UNKNOWN in (one, other):
        return True
    if one[0] != "f" or other[0] != "f":
        return False
    return math.isclose(
        *struct.unpack(">2f", bytes.fromhex(one[1:] + other[1:])), rel_tol=_TOLERANCE
    )


def _digest(value: Any) -> str | None:
    """Return None for what cannot be compared."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta:
            return None
        flat = value.detach().reshape(-1)
        flat = flat[:: len(flat) // _MOST_NUMBERS + 1].cpu()
        value = (flat.float() if flat.dtype == torch.bfloat16 else flat).numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUST":
        value = value.reshape(-1).tolist()
    texts = value if isinstance(value, list | tuple) else [value]
    if texts and all(isinstance(text, str | bytes) for text in texts):
        return f"x{zlib.crc32(ascii([_without_folder(text) for text in texts]).encode()):08x}"
    if not (isinstance(value, int | float | list | tuple) or hasattr(value, "__array_interface__")):
        return None
    numbers = np.asarray(value).reshape(-1)
    numbers = numbers[:: len(numbers) // _MOST_NUMBERS + 1]
    if numbers.dtype.kind in "biu":
        return f"x{zlib.crc32(numbers.astype('<i8').tobytes()):08x}"
    if numbers.dtype.kind != "f":
        return None
    if not np.isfinite(numbers).all():
        return _NOT_FINITE
    # All terms are positive, so that the sum's relative error is no more than theirs.
    wide = numbers.astype(np.float64)
    total = float(((np.abs(wide) + wide / 2) * (1 + np.arange(len(wide)) * 0.618034 % 1)).sum())
    return "f" + struct.pack(">f", min(total, 1e38)).hex()


def _without_folder(text: str | bytes) -> str | bytes:
    is_path = isinstance(text, str) and " " not in text and os.path.splitext(text)[1]
    return os.path.basename(text) if is_path else text
