"""Rows with other keys: renamed, filled in, or put together from several sources."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._base._errors import note_tag, tag_being_read
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._core._rows import Location, Padded, Rows
from toolkit.datasets._core._views import View


class Renamed(View):
    """`names` maps keys of `spec` to the source's. Other keys of `spec` are empty."""

    def __init__(self, source: Rows, names: Mapping[str, str], spec: Mapping[str, Spec]) -> None:
        super().__init__(source, spec)
        self._names = names
        self._keeps_names = all(names.get(key) == key for key in spec)

    def read(self, index: int) -> dict[str, Array]:
        return rename(self.source.read(index), self._names, self.spec)

    def lengths(self, key: str) -> Indices:
        if key in self._names:
            return self.source.lengths(self._names[key])
        return np.full(len(self), 0 if self.spec[key].has_time else 1)

    def unwrapped(self, indices: Indices) -> tuple[Rows, Indices]:
        return self.source.unwrapped(indices) if self._keeps_names else (self, indices)

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        if self._keeps_names:
            return self.source.gather(indices, pad_values)
        wanted = [key for key in pad_values if key in self._names]
        padded = {}
        while wanted:  # A key that is taken twice is fetched twice, as its padding may differ.
            now = {self._names[key]: key for key in wanted}
            got = self.source.gather(indices, {own: pad_values[key] for own, key in now.items()})
            padded.update({key: got[own] for own, key in now.items()})
            wanted = [key for key in wanted if key not in padded]
        return {
            key: padded[key] if key in padded else _absent_batch(self.spec[key], len(indices))
            for key in pad_values
        }


def rename(
    arrays: Mapping[str, Array], names: Mapping[str, str], spec: Mapping[str, Spec]
) -> dict[str, Array]:
    """Do to one sequence what `Renamed` does."""
    renamed, taken = {}, set()
    for key in spec:
        if (own := names.get(key)) is None:
            renamed[key] = _absent(spec[key])
        else:
            renamed[key] = arrays[own].copy() if own in taken else arrays[own]
            taken.add(own)
    return renamed


def _absent(spec: Spec, *leading: int) -> Array:
    """No frames; a key without a time axis cannot be empty, so it is zero, or "" for text."""
    shape = (*leading, *(size or 0 for size in spec.shape))
    return np.full(shape, "" if spec.dtype == object else 0, spec.dtype)


def _absent_batch(spec: Spec, count: int) -> Padded:
    return Padded(_absent(spec, count), np.full(count, 0 if spec.has_time else 1))


class Joined(View):
    """The keys of equally long `parts`, side by side, with the tags and order of `lead`."""

    def __init__(
        self,
        lead: Rows,
        parts: Sequence[Rows],
        spec: Mapping[str, Spec],
        identities: Indices | None = None,
    ) -> None:
        super().__init__(lead, spec)
        self.exact_lengths = all(part.exact_lengths for part in parts)
        self._parts = parts
        self._identities = identities

    def read(self, index: int) -> dict[str, Array]:
        arrays = {key: array for part in self._parts for key, array in part.read(index).items()}
        return {key: arrays[key] for key in self.spec}

    def lengths(self, key: str) -> Indices:
        return next(part for part in self._parts if key in part.spec).lengths(key)

    def locate(self, index: int) -> list[Location]:
        return list(dict.fromkeys(found for part in self._parts for found in part.locate(index)))

    def identities(self, indices: Indices) -> Indices:
        if self._identities is None:
            return super().identities(indices)
        return self._identities[indices]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        padded = {}
        for part in self._parts:
            if wanted := {key: value for key, value in pad_values.items() if key in part.spec}:
                try:
                    padded.update(part.gather(indices, wanted))
                except Exception as error:  # The part's tags may differ from the join's.
                    tags = dict(zip(part.tags(indices), self.tags(indices), strict=True))
                    if (tag := tag_being_read(error)) in tags:
                        note_tag(error, tags[tag])
                    raise
        return {key: padded[key] for key in pad_values}
