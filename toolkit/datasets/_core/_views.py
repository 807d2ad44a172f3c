"""Rows made of other rows."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._core._rows import Location, Numbering, Padded, Rows, Stream


class View(Rows):
    """The same rows as `source`. A subclass overrides what it changes."""

    def __init__(self, source: Rows, spec: Mapping[str, Spec] | None = None) -> None:
        self.source = source
        self.spec = source.spec if spec is None else spec
        self.exact_lengths = source.exact_lengths

    def __len__(self) -> int:
        return len(self.source)

    def read(self, index: int) -> dict[str, Array]:
        return self.source.read(index)

    def tags(self, indices: Indices) -> list[str]:
        return self.source.tags(indices)

    def tag_array(self) -> Array:
        return self.source.tag_array()

    def numbering(self) -> Numbering | None:
        return self.source.numbering()

    def lengths(self, key: str) -> Indices:
        return self.source.lengths(key)

    def sort_lengths(self) -> Indices:
        return self.source.sort_lengths()

    def locate(self, index: int) -> list[Location]:
        return self.source.locate(index)

    def rng_keys(self, indices: Indices) -> Indices:
        return self.source.rng_keys(indices)

    def identities(self, indices: Indices) -> Indices:
        return self.source.identities(indices)


class Selected(Rows):
    """Some of `source`'s rows, in any order; they may repeat."""

    def __init__(self, source: Rows, indices: Indices, rng_keys: Indices | None = None) -> None:
        self.spec = source.spec
        self.exact_lengths = source.exact_lengths
        self.source = source
        self.indices = indices
        self._rng_keys = rng_keys

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int) -> dict[str, Array]:
        return self.source.read(int(self.indices[index]))

    def read_many(self, indices: Indices) -> list[dict[str, Array]]:
        return self.source.read_many(self.indices[indices])

    def tags(self, indices: Indices) -> list[str]:
        return self.source.tags(self.indices[indices])

    def tag_array(self) -> Array:
        if len(self) * 16 < len(self.source):  # Too few to be worth making all of the source's.
            return super().tag_array()
        return self.source.tag_array()[self.indices]

    def lengths(self, key: str) -> Indices:
        return self.source.lengths(key)[self.indices]

    def sort_lengths(self) -> Indices:
        return self.source.sort_lengths()[self.indices]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return self.source.gather(self.indices[indices], pad_values)

    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]:
        return self.source.concatenated(self.indices[indices], keys)

    def unwrapped(self, indices: Indices) -> tuple[Rows, Indices]:
        return self.source.unwrapped(self.indices[indices])

    def locate(self, index: int) -> list[Location]:
        return self.source.locate(int(self.indices[index]))

    def rng_keys(self, indices: Indices) -> Indices:
        return indices if self._rng_keys is None else self._rng_keys[indices]

    def identities(self, indices: Indices) -> Indices:
        return self.source.identities(self.indices[indices])

    def keep(self, indices: Indices) -> "Selected":
        """Return some of these rows, each with the `rng` that it has now."""
        return Selected(self.source, self.indices[indices], self.rng_keys(indices))


class Chained(Rows):
    """One or more parts, end to end. Each has the keys of `spec`, by default the first part's."""

    def __init__(self, parts: Sequence[Rows], spec: Mapping[str, Spec] | None = None) -> None:
        self.spec = parts[0].spec if spec is None else spec
        self.exact_lengths = all(part.exact_lengths for part in parts)
        self.parts = list(parts)
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, index: int) -> dict[str, Array]:
        number = self._part_of(index)
        arrays = self.parts[number].read(index - self.starts[number])
        return {key: arrays[key] for key in self.spec}

    def tags(self, indices: Indices) -> list[str]:
        tags = np.empty(len(indices), object)
        for number, where, own in self._split(indices):
            tags[where] = self.parts[number].tags(own)
        return list(tags)

    def tag_array(self) -> Array:
        return np.concatenate([part.tag_array() for part in self.parts])

    def numbering(self) -> Numbering | None:
        numberings = [own for part in self.parts if (own := part.numbering()) is not None]
        return list(itertools.chain(*numberings)) if len(numberings) == len(self.parts) else None

    def lengths(self, key: str) -> Indices:
        return np.concatenate([part.lengths(key) for part in self.parts])

    def sort_lengths(self) -> Indices:
        return np.concatenate([part.sort_lengths() for part in self.parts])

    def locate(self, index: int) -> list[Location]:
        number = self._part_of(index)
        return self.parts[number].locate(index - self.starts[number])

    def rng_keys(self, indices: Indices) -> Indices:
        return self._interleave(indices, lambda part, own: part.rng_keys(own))

    def identities(self, indices: Indices) -> Indices:
        return self._interleave(indices, lambda part, own: part.identities(own))

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        asked = self._split(indices)
        if len(asked) == 1:
            number = asked[0][0]
            return self.parts[number].gather(indices - self.starts[number], pad_values)
        pieces = [(at, self.parts[number].gather(own, pad_values)) for number, at, own in asked]
        return {key: _merge(pieces, key, len(indices), pad_values[key]) for key in pad_values}

    def _interleave(self, indices: Indices, ask: Callable[[Rows, Indices], Indices]) -> Indices:
        """Keep the parts' numbers apart without using their sizes, which vary by epoch."""
        numbers = np.empty_like(indices)
        for number, where, own in self._split(indices):
            numbers[where] = ask(self.parts[number], own) * len(self.parts) + number
        return numbers

    def _split(self, indices: Indices) -> list[tuple[int, Indices, Indices]]:
        """Return each part that is asked for, where in `indices`, and by which of its own."""
        places = indices.argsort()
        ascending = indices[places]
        asked, start = [], 0
        while start < len(indices):
            number = self._part_of(int(ascending[start]))
            stop = int(ascending.searchsorted(self.starts[number + 1]))
            asked.append((number, places[start:stop], ascending[start:stop] - self.starts[number]))
            start = stop
        return asked

    def _part_of(self, index: int) -> int:
        return bisect.bisect_right(self.starts, index) - 1


def sources_of(rows: Rows, indices: Indices) -> Iterator[tuple[Rows, Indices, Indices]]:
    """Yield each source that some rows are made from, where in `indices`, and its own numbers."""
    if isinstance(rows, Chained):
        for number, where, own in rows._split(indices):
            for source, within, stored in sources_of(rows.parts[number], own):
                yield source, where[within], stored
    elif isinstance(rows, Selected):
        yield from sources_of(rows.source, rows.indices[indices])
    elif isinstance(rows, View):
        yield from sources_of(rows.source, indices)
    else:
        yield rows, np.arange(len(indices)), indices


def source_of(rows: Rows, index: int) -> tuple[Rows, int]:
    """Return the source's own row that a sequence is made from, before any wrapper changes it."""
    source, _, stored = next(sources_of(rows, np.array([index])))
    return source, stored.item()


def _merge(
    pieces: Sequence[tuple[Indices, dict[str, Padded]]], key: str, count: int, value: Any
) -> Padded:
    """Put one key of padded pieces into the given rows of one array."""
    shapes = [keys[key].values.shape[1:] for _, keys in pieces]
    least, most = min(shapes), max(shapes)
    values = np.empty((count, *most), pieces[0][1][key].values.dtype)
    lengths = np.empty(count, np.int64)
    if least != most:
        values[:, least[0] :] = value
    for (rows, keys), shape in zip(pieces, shapes, strict=True):
        piece, lengths[rows] = keys[key]
        if shape == most:
            values[rows] = piece
        elif shape[0]:
            values[rows, : shape[0]] = piece
    return Padded(values, lengths)


class Window:
    """The `window` option: stacks `size` frames of "data", zero-padded at both ends.

    An even size grows by one, as RETURNN's.
    """

    def __init__(self, size: int, dataset: str) -> None:
        self.size = size | 1
        self._dataset = dataset

    def spec(self, source: Mapping[str, Spec]) -> Mapping[str, Spec]:
        if self.size == 1:
            return source
        match source.get("data"):
            case Spec(dtype=dtype, shape=(None, int(dim)), num_classes=None) if dtype.kind != "O":
                return {**source, "data": Spec(dtype, (None, dim * self.size))}
            case found:
                raise DataError(
                    f"window={self.size} needs features of shape (None, dim), but found "
                    f"{found or f'only the keys {list(source)}'}. Leave the option out.",
                    dataset=self._dataset,
                    key="data",
                )

    def rows(self, source: Rows) -> Rows:
        return source if self.size == 1 else _WindowedRows(source, self)

    def epoch(self, source: Rows | Stream) -> Rows | Stream:
        if isinstance(source, Rows):
            return self.rows(source)
        return source if self.size == 1 else source.map(self.apply, self.spec(source.spec))

    def apply(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        frames = arrays["data"]
        padded = np.pad(frames, [(self.size // 2, self.size // 2), (0, 0)])
        shifted = [padded[at : at + len(frames)] for at in range(self.size)]
        return {**arrays, "data": np.concatenate(shifted, axis=1)}


class _WindowedRows(View):
    def __init__(self, source: Rows, window: Window) -> None:
        super().__init__(source, window.spec(source.spec))
        self._window = window

    def read(self, index: int) -> dict[str, Array]:
        return self._window.apply(self.source.read(index))
