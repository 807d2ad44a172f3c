"""Rows whose keys are lines of text: how lines become ids, and the quickest way to count them."""

import array
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from toolkit.datasets._base._errors import blame, is_excused
from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._core._checks import check_seq
from toolkit.datasets._core._rows import (
    Fingerprint,
    Location,
    Numbering,
    Padded,
    digest,
    measure,
    pad_frames,
    tags_fingerprint,
)
from toolkit.datasets._core._tags import decode_tags, told_apart
from toolkit.datasets._text._drawing import DrawingRows
from toolkit.datasets._text._lines import TextLines, find_words
from toolkit.datasets._text._vocabulary import (
    AdoptedVocabulary,
    CharacterTargets,
    Cleaner,
    Utf8ByteTargets,
    Vocabulary,
    end_to_end,
    label_spec,
)

# Gives some lines' ids end to end, with -1 for a token without one, and how many each line has.
_BulkEncoder = Callable[[list[str]], tuple[Array, Indices]]

_KEY_BYTES = 15  # With its size in one more byte, such a word is two 64-bit numbers.
_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_FEWEST_FOR_BULK = 8


class TextColumn:
    """Lines, encoded by a vocabulary.

    The shortcuts go by a vocabulary's exact class, because a subclass may encode in any way.
    """

    def __init__(
        self,
        lines: TextLines,
        vocabulary: Vocabulary,
        dtype: npt.DTypeLike,
        clean: Cleaner | None = None,
    ) -> None:
        self.lines = lines
        self.vocabulary = vocabulary
        self.spec = label_spec(vocabulary, dtype)
        self.clean = clean
        # Ours give only ids that they have; a user's are checked.
        is_ours = type(vocabulary).__module__.startswith(f"{__package__}.")
        self.is_checked = not is_ours or isinstance(vocabulary, AdoptedVocabulary)

    def encode(self, text: str, rng: np.random.Generator | None = None) -> Sequence[int]:
        """Return one line's ids. A vocabulary that samples draws from `rng`."""
        return self.vocabulary._sample(self.clean(text) if self.clean else text, rng)

    def count(self, text: str) -> int:
        """Return how many ids `encode` gives."""
        vocabulary = self.vocabulary
        text = self.clean(text) if self.clean else text
        if type(vocabulary) is Utf8ByteTargets:
            return len(text.encode()) + len(vocabulary.seq_postfix)
        if type(vocabulary) is CharacterTargets:
            return len(text) + len(vocabulary.seq_postfix)
        return vocabulary._count_ids(text)

    def count_all(self) -> Indices | None:
        """Return `count` of every line, if there is a way without visiting each."""
        if self.clean or not self._has_plain_words:
            return None
        return self.lines.word_counts() + len(self.vocabulary.seq_postfix)

    def encode_all(self, texts: list[str]) -> tuple[Array, Indices] | None:
        """Return the ids of several lines end to end, and their lengths, if NumPy can find them."""
        if self.clean or len(texts) < _FEWEST_FOR_BULK or self._bulk_encoder is None:
            return None
        ids, lengths = self._bulk_encoder(texts)
        if ids.min(initial=0) < 0:
            return None  # `encode` will name the unknown token.
        if postfix := self.vocabulary.seq_postfix:
            ids = np.insert(ids, lengths.cumsum().repeat(len(postfix)), [*postfix] * len(texts))
        return ids, lengths + len(postfix)

    @property
    def _has_plain_words(self) -> bool:
        return type(self.vocabulary) is Vocabulary and not self.vocabulary.single_whitespace_split

    @functools.cached_property
    def _bulk_encoder(self) -> _BulkEncoder | None:
        vocabulary = self.vocabulary
        unknown = -1 if vocabulary.unknown_label_id is None else vocabulary.unknown_label_id
        if self._has_plain_words:
            return _WordTable(vocabulary._ids, unknown)
        if type(vocabulary) is CharacterTargets:
            return _CharacterTable(vocabulary._ids, unknown)
        return _encode_bytes if type(vocabulary) is Utf8ByteTargets else None


class DelayedColumn(TextColumn):
    """Another column one step later: a start label, then all its ids but the last."""

    def __init__(self, original: TextColumn, start: int) -> None:
        super().__init__(original.lines, original.vocabulary, original.spec.dtype, original.clean)
        self._start = start

    def encode(self, text: str, rng: np.random.Generator | None = None) -> Sequence[int]:
        return [self._start, *super().encode(text, rng)][:-1]

    def encode_all(self, texts: list[str]) -> None:
        return None


class TextRows(DrawingRows):
    """Row `i` is line `i` of each column. `tags` is an array of them, or a prefix to number."""

    def __init__(
        self,
        columns: Mapping[str, TextColumn],
        tags: Array | str,
        *,
        dataset: str,
        sort_by_bytes: bool,
    ) -> None:
        self.spec = {key: column.spec for key, column in columns.items()}
        self.draws = {key: 1 for key, column in columns.items() if column.vocabulary._draws}
        self._columns = columns
        self._tags = tags
        self._dataset = dataset
        self._sort_by_bytes = sort_by_bytes
        self._main_lines = columns["data"].lines
        self._lengths: dict[str, Indices] = {}

    def __len__(self) -> int:
        return len(self._main_lines)

    def read(self, index: int) -> dict[str, Array]:
        rngs = {key: self.fixed_rng(index, key) for key in self.draws}
        return {key: self.draw(index, key, rngs.get(key)) for key in self._columns}

    def draw(self, index: int, key: str, rng: np.random.Generator | None) -> Array:
        column = self._columns[key]
        (ids,) = self._encode([column.lines.read_one(index)], [index], key, rng)
        return np.array(ids, column.spec.dtype)

    def locate(self, index: int) -> list[Location]:
        sides = dict.fromkeys(column.lines for column in self._columns.values())
        return [Location(*lines.locate(index), "line") for lines in sides]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        if self.draws:
            return super().gather(indices, pad_values)
        padded, texts_of = {}, {}
        for key in pad_values:
            if (column := self._columns[key]).lines not in texts_of:
                texts_of[column.lines] = column.lines.read(indices)
            texts = texts_of[column.lines]
            found = column.encode_all(texts)
            ids, lengths = found or end_to_end(self._encode(texts, indices.tolist(), key))
            padded[key] = pad_frames(ids.astype(self.spec[key].dtype), lengths, pad_values[key])
        return padded

    def tags(self, indices: Indices) -> list[str]:
        if isinstance(self._tags, str):
            return [f"{self._tags}{index}" for index in indices.tolist()]
        return decode_tags(self._tags[indices])

    def numbering(self) -> Numbering | None:
        return [(self._tags, len(self))] if isinstance(self._tags, str) else None

    def content_hashes(self) -> Array | None:
        if not isinstance(self._tags, str):
            return None
        lines = self._main_lines
        hashes = (hashlib.blake2b(line.encode(), digest_size=8).digest() for line in lines)
        numbers = np.fromiter(map(int.from_bytes, hashes), np.uint64)
        files = np.split(numbers, np.cumsum(lines.counts[:-1], dtype=np.int64))
        return np.concatenate(list(map(told_apart, files)))

    def tag_array(self) -> Array:
        if not isinstance(self._tags, str):
            return self._tags
        numbers = np.arange(len(self)).astype(f"S{len(str(len(self)))}")
        return np.char.add(self._tags.encode(), numbers)

    def lengths(self, key: str) -> Indices:
        if key not in self._lengths and self.draws:
            self._lengths |= measure(self)
        elif key not in self._lengths:
            column = self._columns[key]
            counts = column.count_all()
            self._lengths[key] = self.scan(key, column.count) if counts is None else counts
        return self._lengths[key]

    def sort_lengths(self) -> Indices:
        return self._main_lines.sizes if self._sort_by_bytes else self.lengths("data")

    def fingerprint(self) -> Fingerprint:
        return {**tags_fingerprint(self), "lengths": digest(self._main_lines.sizes)}

    def scan(self, key: str, function: Callable[[str], int]) -> Indices:
        """Return what `function` makes of each line, or 0 if it fails on one that the run skips."""
        results = array.array("q")
        for index, text in enumerate(self._columns[key].lines):
            try:
                results.append(function(text))
            except Exception as error:
                self._blame(error, index, key)
                if not is_excused(error):
                    raise
                results.append(0)
        return np.array(results, np.int64)

    def _encode(
        self, texts: list[str], indices: list[int], key: str, rng: np.random.Generator | None = None
    ) -> list[Sequence[int]]:
        column, sequences = self._columns[key], []
        for index, text in zip(indices, texts, strict=True):
            try:
                sequences.append(column.encode(text, rng))
            except Exception as error:
                self._blame(error, index, key)
                raise
            if column.is_checked:
                spec = {key: dataclasses.replace(self.spec[key], dtype=np.dtype(np.int64))}
                arrays, tag = {key: np.asarray(sequences[-1]).tolist()}, self._tag(index)
                check_seq(arrays, spec, dataset=self._dataset, tag=tag, origin="source")
        return sequences

    def _tag(self, index: int) -> str:
        return self.tags(np.array([index]))[0]

    def _blame(self, error: Exception, index: int, key: str) -> None:
        file, line = self._columns[key].lines.locate(index)
        blame(error, dataset=self._dataset, file=file, line=line, tag=self._tag(index), key=key)


def _encode_bytes(texts: list[str]) -> tuple[Array, Indices]:
    encoded = list(map(str.encode, texts))
    return np.frombuffer(b"".join(encoded), np.uint8), _sizes(encoded)


class _CharacterTable:
    """An id for each code point. The last entry stands for all higher ones."""

    def __init__(self, ids: Mapping[str, int], unknown: int) -> None:
        known = {ord(label): number for label, number in ids.items() if len(label) == 1}
        self._ids = np.full(max(known, default=0) + 2, unknown, np.int32)
        self._ids[list(known)] = list(known.values())

    def __call__(self, texts: list[str]) -> tuple[Array, Indices]:
        points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        return self._ids.take(points, mode="clip"), _sizes(texts)


class _WordTable:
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
