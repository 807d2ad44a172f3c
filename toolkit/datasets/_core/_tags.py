"""Tags in bulk: held in little memory, and matched through 64-bit hashes and then verified."""

import array
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices

MISSING = -1
SEPARATOR = "::"  # Between the name of a part of a dataset, and a tag that other parts have too.

_STEP = 1 << 16  # Tags at a time, so that temporary arrays stay in the cache.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def encode_tags(tags: Iterable[str]) -> Array:
    """Return the tags in the form of `Rows.tag_array`."""
    encoded, parts = map(str.encode, tags), [np.empty(0, "S1")]
    while part := list(itertools.islice(encoded, _STEP)):
        parts.append(np.array(part, np.bytes_))
    return np.concatenate(parts)


def decode_tags(tags: Array) -> list[str]:
    return [tag.decode() for tag in tags.tolist()]


def sample_tags(tags: Sequence[str] | Array) -> str:
    first = decode_tags(tags[:3]) if isinstance(tags, np.ndarray) else tags[:3]
    return ", ".join([*map(repr, first), *["..."] * (len(tags) > 3)]) or "none"


class TagIndex:
    """Finds tags among known ones. Of equal tags it finds the last."""

    def __init__(self, tags: Array) -> None:
        self.tags = tags
        self._hashed = True
        if not self._sort(_hash(tags)):
            self._hashed = False
            self._sort(tags)

    def find(self, wanted: Array) -> Indices:
        """Return where each wanted tag is, or `MISSING`."""
        if not len(self.tags):
            return np.full(len(wanted), MISSING)
        if len(self._keys) == len(self.tags) and np.array_equal(wanted, self.tags):
            return np.arange(len(wanted))
        keys = _hash(wanted) if self._hashed else wanted
        ascending = np.argsort(keys)  # Searching in order is several times faster.
        slots = np.searchsorted(self._keys, keys[ascending]).clip(max=len(self._keys) - 1)
        found = np.empty(len(wanted), np.int64)
        found[ascending] = self._last[slots]
        for at in range(0, len(found), _STEP):
            part = found[at : at + _STEP]
            part[self.tags[part] != wanted[at : at + _STEP]] = MISSING
        return found

    def find_in_any_part(self, wanted: Array) -> Indices:
        """Like `find`, but `PART::TAG` is also found as `TAG`, as a file of tags may have it."""
        found, separator = self.find(wanted), SEPARATOR.encode()
        missing = np.flatnonzero(found == MISSING)
        if len(missing := missing[np.char.find(wanted[missing], separator) >= 0]):
            bare = np.char.partition(wanted[missing], separator)[:, 2]
            found[missing] = self.find_in_any_part(bare)
        return found

    @functools.cached_property
    def repeated(self) -> Array:
        """Whether each tag is the last of several equal ones, which is the one that is found."""
        if len(self._keys) == len(self.tags):
            return np.zeros(len(self.tags), bool)
        return np.bincount(self.find(self.tags), minlength=len(self.tags)) > 1

    def require(
        self, wanted: Array, *, of: str, within: str, found: Indices | None = None, **place: Any
    ) -> Indices:
        """Return where each wanted tag is. An error says whose they are, and where they lack."""
        found = self.find(wanted) if found is None else found
        if len(missing := wanted[found == MISSING]):
            raise DataError(
                f"expected every tag of {of} in {within}, but {len(missing)} of {len(wanted)} are "
                f"missing there: {sample_tags(missing)}. It has the tags {sample_tags(self.tags)}.",
                tag=missing[0].decode(),
                **place,
            )
        return found

    def _sort(self, keys: Array) -> bool:
        """Index the tags by `keys`. Return False if two different tags share a key."""
        order = np.argsort(keys)
        keys = keys[order]
        repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        self._keys, self._last = keys, order
        if len(repeats):
            starts = np.delete(np.arange(len(keys)), repeats)
            self._keys, self._last = keys[starts], np.maximum.reduceat(order, starts)
        return np.array_equal(self.tags[order[repeats]], self.tags[order[repeats - 1]])


def _hash(tags: Array) -> Array:
    """Hash each tag. Zero bytes add nothing, so the array's width does not matter."""
    words = -(-tags.dtype.itemsize // 8)
    hashes = np.zeros(len(tags), np.uint64)
    for at in range(0, len(tags), _STEP):
        table = tags[at : at + _STEP].astype(f"S{8 * words}").view(np.uint64).reshape(-1, words)
        for column in range(words):
            mixed = table[:, column] * np.uint64(2 * column + 1)
            for _ in range(2):
                mixed ^= mixed >> np.uint64(31)
                mixed *= _MIXER
            hashes[at : at + _STEP] += mixed ^ (mixed >> np.uint64(29))
    return hashes


def told_apart(hashes: Array) -> Array:
    """Add to each hash the number of equal ones before it.

    Otherwise the commonest kind of row in a file would be in only one part of a split.
    """
    order = np.argsort(hashes, kind="stable")
    earlier = np.empty(len(hashes), np.uint64)
    earlier[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return np.asarray(hashes + earlier)


class Strings:
    """Strings as UTF-8, end to end, so that one long one widens no other."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._bounds = array.array("q", [0])
        self.extend([string.encode(errors="replace") for string in strings])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._bounds[index] : self._bounds[index + 1]].decode()

    def extend(self, encoded: Sequence[bytes]) -> None:
        ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum() + len(self._text)
        self._bounds.frombytes(ends.tobytes())
        self._text += b"".join(encoded)

    def append_all(self, other: "Strings") -> None:
        ends = np.frombuffer(other._bounds, np.int64)[1:] + len(self._text)
        self._bounds.frombytes(ends.tobytes())
        self._text += other._text

    def take(self, indices: Indices) -> list[str]:
        text, bounds = self._text, self._bounds
        return [text[bounds[index] : bounds[index + 1]].decode() for index in indices.tolist()]

    @property
    def sizes(self) -> Indices:
        """Each string's size in bytes."""
        bounds: Indices = np.frombuffer(self._bounds, np.int64)
        return bounds[1:] - bounds[:-1]

    def to_array(self) -> Array:
        bounds = np.frombuffer(self._bounds, np.int64)
        width = int(self.sizes.max(initial=1))
        table = np.empty((len(self), width), np.uint8)
        for at in range(0, len(self), _STEP):
            part = bounds[at : at + _STEP + 1]
            text = np.frombuffer(self._text[part[0] : part[-1]] + bytes(width), np.uint8)
            rows = sliding_window_view(text, width)[part[:-1] - part[0]]
            table[at : at + len(rows)] = rows * (np.arange(width) < np.diff(part)[:, None])
        return table.view(f"S{width}").ravel()
