"""Rows whose keys are encoded lines of text."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from toolkit.datasets._checks import check_seq
from toolkit.datasets._rows import Fingerprint, Padded, Rows, digest, tags_fingerprint
from toolkit.datasets._spec import Array, Indices, Spec
from toolkit.datasets._tags import decode_tags
from toolkit.datasets._text._blame import blame
from toolkit.datasets._text._columns import Column, end_to_end
from toolkit.datasets._text._lines import TextLines

Result = TypeVar("Result")


class TextRows(Rows):
    """Row `i` is line `i` of each column. `tags` is an array of them, or a prefix to number."""

    def __init__(
        self, columns: Mapping[str, Column], tags: Array | str, *, dataset: str, sort_by_bytes: bool
    ) -> None:
        self.spec = {key: column.spec for key, column in columns.items()}
        self._columns = columns
        self._tags = tags
        self._dataset = dataset
        self._sort_by_bytes = sort_by_bytes
        self._main_lines = columns["data"].lines
        self._lengths: dict[str, Indices] = {}

    def __len__(self) -> int:
        return len(self._main_lines)

    def read(self, index: int) -> dict[str, Array]:
        found = self._encode(np.array([index]), self.spec)
        return {key: ids.astype(self.spec[key].dtype) for key, (ids, _) in found.items()}

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        padded = {}
        for key, (ids, lengths) in self._encode(indices, pad_values).items():
            filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
            values = np.full(filled.shape, pad_values[key], self.spec[key].dtype)
            values[filled] = ids
            padded[key] = Padded(values, lengths)
        return padded

    def tags(self, indices: Indices) -> list[str]:
        if isinstance(self._tags, str):
            return [f"{self._tags}{index}" for index in indices.tolist()]
        return decode_tags(self._tags[indices])

    def tag_array(self) -> Array:
        if not isinstance(self._tags, str):
            return self._tags
        numbers = np.arange(len(self)).astype(f"S{len(str(len(self)))}")
        return np.char.add(self._tags.encode(), numbers)

    def lengths(self, key: str) -> Indices:
        if key not in self._lengths:
            counts = self._columns[key].count_all()
            self._lengths[key] = (
                self.scan(key, self._columns[key].count) if counts is None else counts
            )
        return self._lengths[key]

    def sort_lengths(self) -> Indices:
        return self._main_lines.sizes if self._sort_by_bytes else self.lengths("data")

    def fingerprint(self) -> Fingerprint:
        return {**tags_fingerprint(self), "lengths": digest(self._main_lines.sizes)}

    def scan(self, key: str, function: Callable[[str], int]) -> Indices:
        """Return what `function` makes of each of a key's lines."""
        results, done = np.empty(len(self), np.int64), 0
        for texts in self._columns[key].lines.walk():
            indices = np.arange(done, done + len(texts))
            results[indices] = self._each(function, texts, indices, key)
            done += len(texts)
        return results

    def _encode(self, indices: Indices, keys: Iterable[str]) -> dict[str, tuple[Array, Indices]]:
        texts_of: dict[TextLines, list[str]] = {}
        found = {}
        for key in keys:
            column = self._columns[key]
            if column.lines not in texts_of:
                texts_of[column.lines] = column.lines.read(indices)
            texts = texts_of[column.lines]
            found[key] = column.encode_all(texts) or self._encode_each(texts, indices, key)
        return found

    def _encode_each(self, texts: list[str], indices: Indices, key: str) -> tuple[Array, Indices]:
        column = self._columns[key]
        ids, lengths = end_to_end(self._each(column.encode, texts, indices, key))
        # As unsigned numbers, negative ids are too large as well.
        if ids.view(np.uint64).max(initial=0) >= column.vocabulary.num_labels:
            spec = {key: Spec(ids.dtype, (None,), column.spec.num_classes)}
            for tag, row in zip(self.tags(indices), np.split(ids, lengths.cumsum()), strict=False):
                check_seq({key: row}, spec, dataset=self._dataset, tag=tag, origin="source")
        return ids, lengths

    def _each(
        self, function: Callable[[str], Result], texts: list[str], indices: Indices, key: str
    ) -> list[Result]:
        results: list[Result] = []
        try:
            for text in texts:
                results.append(function(text))
        except Exception as error:
            failed = indices[len(results) :][:1]
            file, line = self._columns[key].lines.locate(int(failed[0]))
            tag = self.tags(failed)[0]
            blame(error, dataset=self._dataset, file=file, line=line, tag=tag, key=key)
            raise
        return results
