"""Features from the cache archives of RASR (Sprint)."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._audio import _sprint_archive as archive
from toolkit.datasets._bytes import FilePath, PinnedFile, has_suffix, read_lines
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._errors import DataError, blaming
from toolkit.datasets._rows import Rows
from toolkit.datasets._spec import Array, Indices, Spec
from toolkit.datasets._tags import TagIndex, decode_tags, encode_tags


class SprintCacheDataset(Dataset):
    """Feature caches of RASR (Sprint), as float32 `(frames, dim)`. Entries may be compressed.

    The key "data" gives the tags and their order; other keys are joined to it by tag. Orders
    sort by the size of its entries.

    Args:
        data: For each key, `{"filename": PATH}`: an archive, or a `.bundle` that lists archives.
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
        self.files = {key: self._filename(key, entry) for key, entry in data.items()}
        self._corpus = _CacheRows(
            {key: _Cache(path, dataset=self.name, key=key) for key, path in self.files.items()}
        )

    def _filename(self, key: str, entry: Mapping[str, Any]) -> FilePath:
        who = f"Dataset {self.name!r}, key {key!r}"
        known = {"filename", "data_type", "allophone_labeling"}
        if not isinstance(entry, Mapping) or "filename" not in entry or entry.keys() - known:
            raise ToolkitValueError(f"{who}: expected {{'filename': PATH}}, found {entry!r}.")
        kind = entry.get("data_type") or ("align" if key == "classes" else "feat")
        if kind != "feat" or entry.get("allophone_labeling"):
            raise ToolkitValueError(
                f"{who}: data_type={kind!r} and allophone_labeling are not supported; only "
                "features are read. Dump alignments to HDF and join them with a MetaDataset. "
                "If this cache holds features, set data_type='feat'."
            )
        filename: FilePath = entry["filename"]
        return filename


class _Cache:
    """The entries of one key, in one archive or a bundle of them."""

    def __init__(self, path: FilePath, *, dataset: str, key: str) -> None:
        self.place: dict[str, Any] = {"dataset": dataset, "key": key, "file": os.fspath(path)}
        paths = [path]
        if has_suffix(path, ".bundle"):
            names = dict.fromkeys(read_lines(path, dataset=dataset))
            paths = [os.path.join(os.path.dirname(path), name) for name in names]
        self._files = [PinnedFile(path, dataset=dataset) for path in paths]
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
        self.dim = self._find_dim()

    @property
    def sizes(self) -> Indices:
        return self._table[:, 2]

    def keep(self, indices: Indices) -> None:
        self.tags, self._table = self.tags[indices], self._table[indices]

    def read(self, index: int) -> Array:
        with self._blaming(index):
            return archive.parse_features(self._content(index), self.dim)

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
        file = self._files[self._table[index, 0]].name
        return blaming(**{**self.place, "file": file}, tag=self.tags[index].decode())


class _CacheRows(Rows):
    def __init__(self, caches: Mapping[str, _Cache]) -> None:
        self.spec = {key: Spec(np.float32, (None, cache.dim)) for key, cache in caches.items()}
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
        return archive.count_frames(self._caches[key].sizes, self._caches[key].dim)

    def sort_lengths(self) -> Indices:
        return self._main.sizes


def _places(cache: _Cache, *, of: _Cache) -> Indices:
    """Return where `cache` has each tag of the other one."""
    other = repr(of.place["file"])
    return TagIndex(cache.tags).require(of.tags, of=other, within="this cache", **cache.place)
