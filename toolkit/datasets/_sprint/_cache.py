"""Features and alignments from the cache archives of RASR (Sprint)."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._adapters import with_plain_paths
from toolkit.datasets._base._errors import DataError, blaming
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._bytes import (
    FilePath,
    beside,
    fetch_ahead,
    has_suffix,
    pin_files,
    read_lines,
    shown,
)
from toolkit.datasets._core._rows import Location, Rows
from toolkit.datasets._core._tags import TagIndex, decode_tags, encode_tags
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._sprint import _archive as archive
from toolkit.datasets._sprint._alignments import Labeling
from toolkit.datasets._text._counting import count_each
from toolkit.registry._api import check_arguments


class SprintCacheDataset(Dataset):
    """Caches of RASR (Sprint): features as float32 `(frames, dim)`, alignments as labels.

    The key "data" gives the tags and their order; other keys are joined to it by tag. Orders
    sort by the size of its entries.

    Args:
        data: For each key, `{"filename": PATH}`: an archive, or a `.bundle` that lists archives.
            An alignment also needs `allophone_labeling`, a dict of `silence_phone`,
            `allophone_file`, and `state_tying_file` or `phoneme_file`.
    """

    files: Mapping[str, FilePath]

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        return {"data": {"data": {"filename": paths[0]}}} if len(paths) == 1 else None

    def __init__(self, data: Mapping[str, Mapping[str, Any]], **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(data, Mapping) or "data" not in data:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: data needs the key 'data', as in "
                f"{{'data': {{'filename': 'features.cache'}}}}; found {data!r}."
            )
        data = with_plain_paths(data)
        caches = {key: self._open(key, entry) for key, entry in data.items()}
        self.files = {key: entry["filename"] for key, entry in data.items()}
        self._corpus = _CacheRows(caches)

    def _open(self, key: str, entry: Mapping[str, Any]) -> "_Cache":
        who = f"Dataset {self.name!r}, key {key!r}"
        known = {"filename", "data_type", "allophone_labeling"}
        if not isinstance(entry, Mapping) or "filename" not in entry or entry.keys() - known:
            raise ToolkitValueError(f"{who}: expected {{'filename': PATH}}, found {entry!r}.")
        options = entry.get("allophone_labeling")
        is_alignment = key == "classes" or (options and key != "data")
        kind = entry.get("data_type") or ("align" if is_alignment else "feat")
        if (kind, bool(options)) not in (("feat", False), ("align", True)):
            raise ToolkitValueError(
                f"{who}: expected data_type='align' with allophone_labeling, or data_type='feat' "
                f"without it; found {kind!r} {'with' if options else 'without'} it."
            )
        labeling = None
        if options:
            check_arguments(Labeling, (), options, label="allophone_labeling")
            with blaming(dataset=self.name, key=key):
                labeling = Labeling(**options)
        return _Cache(entry["filename"], labeling, dataset=self.name, key=key)


class _Cache:
    """The entries of one key, in one archive or a bundle of them."""

    def __init__(
        self, path: FilePath, labeling: Labeling | None, *, dataset: str, key: str
    ) -> None:
        self.place: dict[str, Any] = {"dataset": dataset, "key": key, "file": shown(path)}
        paths = [path]
        if has_suffix(path, ".bundle"):
            names = dict.fromkeys(read_lines(path, dataset=dataset))
            paths = [beside(path, name) for name in names]
        self._files = pin_files(paths, dataset=dataset)
        fetch_ahead(self._files)
        tags, table = [encode_tags([])], [np.empty((0, 3), np.int64)]
        for number, file in enumerate(self._files):
            entries = archive.read_entries(file)
            tags.append(encode_tags(entry.tag for entry in entries))
            rows = [(number, entry.offset, entry.size) for entry in entries]
            table.append(np.array(rows, np.int64).reshape(-1, 3))
        self.tags: Array = np.concatenate(tags)
        self._table = np.concatenate(table)
        # A repeated tag keeps its first place and gets its last entry.
        last = TagIndex(self.tags).find(self.tags)
        self.keep(last[np.sort(np.unique(last, return_index=True)[1])])
        self._labeling = labeling
        self._dim = 0 if labeling else self._find_dim()
        self.spec = labeling.spec if labeling else Spec(np.float32, (None, self._dim))

    @property
    def sizes(self) -> Indices:
        return self._table[:, 2]

    def keep(self, indices: Indices) -> None:
        self.tags, self._table = self.tags[indices], self._table[indices]

    def read(self, index: int) -> Array:
        with self._blaming(index):
            if self._labeling:
                return self._labeling.parse(self._content(index))
            return archive.parse_features(self._content(index), self._dim)

    @functools.cached_property
    def lengths(self) -> Indices:
        if not self._labeling:
            return archive.count_frames(self.sizes, self._dim)
        return count_each(len(self.tags), lambda index: len(self.read(index)))

    def file_of(self, index: int) -> str:
        return self._files[int(self._table[index, 0])].name

    def _find_dim(self) -> int:
        for index in range(len(self.tags)):
            with self._blaming(index):
                if (dim := archive.feature_dim(self._content(index))) is not None:
                    return dim
        raise DataError("expected features, found no entry with any frames.", **self.place)

    def _content(self, index: int) -> bytes:
        number, offset, size = self._table[index].tolist()
        return archive.read_content(self._files[number], offset, size)

    def _blaming(self, index: int) -> AbstractContextManager[None]:
        return blaming(**{**self.place, "file": self.file_of(index)}, tag=self.tags[index].decode())


class _CacheRows(Rows):
    def __init__(self, caches: Mapping[str, _Cache]) -> None:
        self.spec = {key: cache.spec for key, cache in caches.items()}
        self._caches = caches
        self._main = caches["data"]
        for cache in caches.values():
            if cache is not self._main:
                _places(self._main, of=cache)
                cache.keep(_places(cache, of=self._main))

    def __len__(self) -> int:
        return len(self._main.tags)

    def read(self, index: int) -> dict[str, Array]:
        return {key: cache.read(index) for key, cache in self._caches.items()}

    def tags(self, indices: Indices) -> list[str]:
        return decode_tags(self._main.tags[indices])

    def tag_array(self) -> Array:
        return self._main.tags

    def lengths(self, key: str) -> Indices:
        return self._caches[key].lengths

    def locate(self, index: int) -> list[Location]:
        return [Location(cache.file_of(index)) for cache in self._caches.values()]

    def sort_lengths(self) -> Indices:
        return self._main.sizes


def _places(cache: _Cache, *, of: _Cache) -> Indices:
    """Return where `cache` has each tag of the other one."""
    other = repr(of.place["file"])
    return TagIndex(cache.tags).require(of.tags, of=other, within="this cache", **cache.place)
