"""Encoding a batch of lines in a few NumPy calls.

Each encoder returns the lines' ids end to end, and how many each line has. -1 stands for a
token without an id.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._text._reading._blocks import find_words

BulkEncoder: TypeAlias = Callable[[list[str]], tuple[Array, Indices]]

_KEY_BYTES = 15  # With its size in one more byte, such a word is two 64-bit numbers.
_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


def encode_bytes(texts: list[str]) -> tuple[Array, Indices]:
    encoded = list(map(str.encode, texts))
    return np.frombuffer(b"".join(encoded), np.uint8), _sizes(encoded)


class CharacterTable:
    """An id for each code point. The last entry stands for all higher ones."""

    def __init__(self, ids: Mapping[str, int], unknown: int) -> None:
        known = {ord(label): number for label, number in ids.items() if len(label) == 1}
        self._ids = np.full(max(known, default=0) + 2, unknown, np.int32)
        self._ids[list(known)] = list(known.values())

    def __call__(self, texts: list[str]) -> tuple[Array, Indices]:
        points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        return self._ids.take(points, mode="clip"), _sizes(texts)


class WordTable:
    """A hash table of short words, one to a slot. Whatever it misses is looked up in the dict."""

    def __init__(self, ids: Mapping[str, int], unknown: int) -> None:
        self._dict, self._unknown = ids, unknown
        labels = [label.encode(errors="surrogatepass") for label in ids]
        sizes = _sizes(labels)
        self._keys = _keys(b"".join(labels), sizes.cumsum() - sizes, sizes)
        self._ids = np.fromiter(ids.values(), np.int32, len(ids))
        bits = (8 * len(ids)).bit_length()
        self._shift = np.uint64(64 - bits)
        self._entries = np.zeros(1 << bits, np.int32)
        # Backwards, so that a slot goes to the earlier label, which is usually the commoner.
        self._entries[self._slots(*self._keys)[::-1]] = np.arange(len(ids))[::-1]

    def __call__(self, texts: list[str]) -> tuple[Array, Indices]:
        lines = list(map(str.encode, texts))
        block = b" ".join(lines)
        starts, ends = find_words(block)
        head, tail = _keys(block, starts, ends - starts)
        entries = self._entries.take(self._slots(head, tail))
        ids = self._ids.take(entries)
        differ = (self._keys[0].take(entries) != head) | (self._keys[1].take(entries) != tail)
        missed = np.flatnonzero(differ | (ends - starts > _KEY_BYTES))
        spans = zip(starts[missed].tolist(), ends[missed].tolist(), strict=True)
        ids[missed] = [self._dict.get(block[a:b].decode(), self._unknown) for a, b in spans]
        return ids, np.diff(starts.searchsorted((_sizes(lines) + 1).cumsum()), prepend=0)

    def _slots(self, head: Array, tail: Array) -> Indices:
        mixed: Array = (head + tail * _MIXERS[1]) * _MIXERS[0]
        return (mixed >> self._shift).astype(np.int64)


def _keys(block: bytes, starts: Indices, sizes: Indices) -> tuple[Array, Array]:
    """Return each word's first 8 bytes, and its next 7 with its size."""
    # Items that overlap: item `i` is the 8 bytes from offset `i` on.
    items: Array = np.ndarray((len(block) + 9,), "<u8", block + bytes(16), strides=(1,))
    sizes = sizes.clip(max=_KEY_BYTES + 1)
    head = items[starts] & _MASKS.take(sizes, mode="clip")
    tail = items[starts + 8] & _MASKS[:-1].take(sizes - 8, mode="clip")
    return head, tail | sizes.astype(np.uint64) << np.uint64(56)


def _sizes(items: list[str] | list[bytes]) -> Indices:
    return np.fromiter(map(len, items), np.int64, len(items))
