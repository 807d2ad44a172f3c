"""Sequences and batches from Arrow tables."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError, blame
from toolkit.datasets._base._spec import Array, Indices, Spec, ignoring
from toolkit.datasets._bytes._files import PinnedFile
from toolkit.datasets._core._checks import check_labels
from toolkit.datasets._core._file_rows import EndToEndRows
from toolkit.datasets._core._rows import Fingerprint, Location, Padded, digest, tags_fingerprint
from toolkit.datasets._tables._arrow import LINE_COLUMN, Kind, no_such_column, notes_of, pa
from toolkit.datasets._tables._columns import (
    ArrowData,
    TableColumn,
    TokenIds,
    Values,
    misfit,
    open_column,
)
from toolkit.datasets._text._drawing import DrawingRows
from toolkit.datasets._text._vocabulary import Vocabulary

_PANDAS_INDEX = "__index_level_"
_MAIN_KEYS = ("data", "input_ids", "text")


class TablePart(Protocol):
    """One file's table. Can be pickled.

    Attributes:
        mapped: The user's own file, if `tables` mapped that.
    """

    name: str
    mapped: PinnedFile | None

    def tables(self) -> list[Any]:
        """Return the rows as `pyarrow.Table`s: none if there are none, several if types differ."""

    def content_hashes(self) -> Array | None:
        """Return a hash of each row, with all its columns; None unless it is a user's file."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which columns to read, and as what."""

    dataset: str
    columns: Sequence[str] | None = None
    tag: str | None = None
    spec: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    vocabularies: Mapping[str, Vocabulary] = dataclasses.field(default_factory=dict)
    ignore_labels: Sequence[int] = ()


class TableRows(EndToEndRows, DrawingRows):
    """The rows of some tables, end to end.

    Args:
        used: If only these rows are ever read, nulls in others do not count.
    """

    def __init__(
        self, parts: Sequence[TablePart], choice: Choice, used: Indices | None = None
    ) -> None:
        self._parts, self._choice, self._used = parts, choice, used
        self._tables = [part.tables() for part in parts]
        self._mapped = {at: part.mapped for at, part in enumerate(parts) if part.mapped}
        counts = [sum(map(len, tables)) for tables in self._tables]
        super().__init__([part.name for part in parts], counts)
        if not len(self):
            problem = "expected rows, found none."
            raise DataError(problem, dataset=choice.dataset, file=self.names[0])
        keys = self._choose_keys()
        self._tag_column = None if choice.tag is None else self._open_tags(choice.tag)
        self._columns = {key: self._open(key) for key in keys}
        specs = {key: column.spec for key, column in self._columns.items()}
        self.spec = ignoring(choice.ignore_labels, specs)
        drawn = sorted(key for key, vocabulary in choice.vocabularies.items() if vocabulary._draws)
        self.draws = {key: number for number, key in enumerate(drawn, 1)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy maps the files again, and keeps the tags."""
        return type(self), (self._parts, self._choice, self._used), {"_prefixes": self._prefixes}

    def tags(self, indices: Indices) -> list[str]:
        if self._tag_column is None:
            return super().tags(indices)
        self._check_files(indices)
        try:
            return list(map(str, self._tag_column.frames(indices)[0].tolist()))
        except DataError as error:
            blame(error, dataset=self._choice.dataset, key=self._choice.tag)
            raise

    def tag_scopes(self) -> list[tuple[str, int]]:
        """Return each file with its number of rows, if two of them may have the same tag."""
        counts = np.diff(self.firsts).tolist()
        return [] if self._tag_column is None else list(zip(self.names, counts, strict=True))

    def numbering(self) -> list[tuple[str, int]] | None:
        return self.file_numbering() if self._tag_column is None else None

    def content_hashes(self) -> Array | None:
        found = [] if self._tag_column else [part.content_hashes() for part in self._parts]
        known = [hashes for hashes in found if hashes is not None]
        return np.concatenate(known) if known else None

    def lengths(self, key: str) -> Indices:
        if not self.spec[key].has_time:
            return np.ones(len(self), np.int64)
        return self._columns[key].lengths()

    def null_rows(self, key: str) -> Indices:
        return np.concatenate(self._chunks(key).null_rows)

    def missing(self, key: str) -> Indices:
        """Return the `null_rows`, and those whose value is NaN or an empty cell of CSV."""
        column = self._columns[key]
        found = [self.null_rows(key)]
        if not column.spec.shape and column.spec.dtype.kind == "f":
            found.append(np.flatnonzero(np.isnan(column.frames(np.arange(len(self)))[0])))
        elif not column.spec.shape and (sizes := column.sizes()) is not None:
            is_csv = [bool(tables) and "counts" in notes_of(tables[0]) for tables in self._tables]
            empty = np.flatnonzero(sizes == 0)
            found.append(empty[np.array(is_csv)[self.file_numbers(empty)]])
        return np.unique(np.concatenate(found))

    def sort_lengths(self) -> Indices:
        """Prefer lists of numbers to text, which goes by its size in bytes."""
        for key in self._keys_by_weight:
            column = self._columns[key]
            if (sizes := column.lengths() if column.spec.has_time else column.sizes()) is not None:
                return sizes
        return np.ones(len(self), np.int64)

    def fingerprint(self) -> Fingerprint:
        sizes = (self._columns[key].sizes() for key in self._keys_by_weight)
        first = next((found for found in sizes if found is not None), None)
        return tags_fingerprint(self) | ({} if first is None else {"lengths": digest(first)})

    def locate(self, index: int) -> list[Location]:
        place = self._place(index)
        if "line" in place:
            return [Location(place["file"], place["line"], "line")]
        return super().locate(index)

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        self._check_files(indices)
        found = {key: self._columns[key].padded(indices, pad_values[key]) for key in pad_values}
        rest = {key: pad_values[key] for key, padded in found.items() if padded is None}
        slow = super().gather(indices, rest) if rest else {}
        return {key: padded or slow[key] for key, padded in found.items()}

    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]:
        self._check_files(indices)
        return {key: self._frames_or_fault(key, indices) for key in keys}

    def draw(self, index: int, key: str, rng: np.random.Generator) -> Array:
        column, indices = self._columns[key], np.array([index])
        if isinstance(column, TokenIds) and key in self.draws:
            self._check_files(indices)
            return column.draw(index, rng)
        return self.read_keys(indices, [key])[0][key]

    def _frames(self, key: str, indices: Indices) -> Padded:
        frames, lengths = self._columns[key].frames(indices)
        spec = self.spec[key]
        if frames.dtype != spec.dtype:
            frames = _converted(frames, spec.dtype)
        check_labels(frames, spec, key)
        if spec.shape and not spec.has_time:  # Lists whose length the user declared.
            return Padded(frames.reshape(len(indices), *spec.shape), np.ones_like(lengths))
        return Padded(frames, lengths)

    def _frames_or_fault(self, key: str, indices: Indices) -> Padded:
        """After a failure, read one by one, to raise the error of the first sequence that fails."""
        try:
            return self._frames(key, indices)
        except Exception as error:
            failure = error
        for index in indices.tolist():
            try:
                self._frames(key, np.array([index]))
            except Exception as error:
                self._blame(key, error, index)
                raise
        raise failure

    def _check_files(self, indices: Indices) -> None:
        """Touching a mapped page that was cut off would kill the process."""
        if self._mapped:
            numbers = set(self.file_numbers(indices).tolist()) if len(self._parts) > 1 else {0}
            for number in numbers & self._mapped.keys():
                self._mapped[number].check()

    @functools.cached_property
    def _keys_by_weight(self) -> list[str]:
        def rank(key: str) -> tuple[object, ...]:
            spec = self.spec[key]
            return spec.dtype.hasobject, not spec.has_time, key not in _MAIN_KEYS, key

        return sorted(self.spec, key=rank)

    def _choose_keys(self) -> list[str]:
        choice = self._choice
        filled = [(self.names[at], tables) for at, tables in enumerate(self._tables) if tables]
        fail = functools.partial(DataError, dataset=choice.dataset)
        known: dict[str, None] = {}
        for name, tables in filled:
            own = [key for table in tables for key in _plain_columns(table)]
            if not choice.columns and not _is_alike(set(own), set(known), tables[0]):
                raise fail(
                    f"expected columns as in the files before, {list(known)!s:.200}; found "
                    f"{list(dict.fromkeys(own))!s:.200}. Give only the files of one table, or "
                    "choose some `columns`.",
                    file=name,
                )
            known |= dict.fromkeys(own)
        keys = list(choice.columns or (key for key in known if key != choice.tag))
        wanted = {*keys, *([] if choice.tag is None else [choice.tag])}
        for name, tables in filled:
            counts = collections.Counter(tables[0].schema.names)
            known |= dict.fromkeys(counts)  # Also pandas' index may be asked for.
            for key in wanted:
                if counts[key] > 1:
                    problem = "expected one column of this name, found several."
                    raise fail(problem, file=name, key=key)
                if not counts[key] and choice.columns and LINE_COLUMN not in counts:
                    raise fail(no_such_column(key, list(counts)), file=name, key=key)
        name, tables = filled[0]
        for key in sorted(wanted - known.keys()):
            names = notes_of(tables[0]).get("names", list(known))
            raise fail(no_such_column(key, names), file=name, key=key)
        if not keys:
            raise fail("expected a column to read, found none.", file=name)
        for option in "spec", "vocabularies":
            for key in getattr(choice, option).keys() - set(keys):
                problem = f"expected `{option}` to name only the keys {keys}."
                raise fail(problem + did_you_mean(key, keys), key=key)
        return keys

    def _chunks(self, key: str) -> ArrowData:
        arrays: list[Any] = []
        for table in itertools.chain.from_iterable(self._tables):
            has_key = table.schema.get_field_index(key) >= 0
            arrays += table[key].chunks if has_key else [pa.nulls(len(table))]
        return ArrowData(arrays, functools.partial(self._error, key), self._used)

    def _open(self, key: str) -> TableColumn:
        chunks, vocabulary = self._chunks(key), self._choice.vocabularies.get(key)
        if vocabulary is None:
            return open_column(chunks, self._choice.spec.get(key))
        chunks.refuse_nulls(slice(1), "for the vocabulary")
        if chunks.kind != (0, "text"):
            raise misfit(chunks, "text for the vocabulary", Kind(0, "text").__eq__)
        texts = Values(chunks, Spec(object, ()))
        return TokenIds(texts, len(self), vocabulary, functools.partial(self._blame, key))

    def _open_tags(self, key: str) -> TableColumn:
        chunks = self._chunks(key)
        chunks.refuse_nulls(slice(1), "as a tag")
        column = open_column(chunks, None)
        used = np.arange(len(self)) if self._used is None else self._used
        if not _can_be_tag(chunks.kind) and (
            column.spec.dtype.kind not in "iuO"
            or column.spec.shape
            or not {str, int} >= set(map(type, column.frames(used)[0].tolist()))
        ):
            raise misfit(chunks, "text or whole numbers as tags", _can_be_tag)
        return column

    def _place(self, index: int) -> dict[str, Any]:
        number, row = self.file_and_row(index)
        place = {"dataset": self._choice.dataset, "file": self.names[number], "row": row}
        if LINE_COLUMN in (tables := self._tables[number])[0].schema.names:
            lines = [chunk for table in tables for chunk in table[LINE_COLUMN].chunks]
            place["line"] = pa.chunked_array(lines)[row].as_py()
        return place

    def _error(self, key: str, index: int, problem: str) -> DataError:
        return DataError(problem, key=key, **self._place(index))

    def _blame(self, key: str, error: Exception, index: int) -> None:
        blame(error, key=key, tag=self.tags(np.array([index]))[0], **self._place(index))


def _plain_columns(table: Any) -> list[str]:
    names = (name for name in table.schema.names if not name.startswith(_PANDAS_INDEX))
    return [name for name in names if name != LINE_COLUMN]


def _is_alike(own: set[str], known: set[str], table: Any) -> bool:
    """Whether a file belongs with those before: columns may be optional, but not others."""
    is_json = notes_of(table).get("is_json")
    return own <= known or own >= known or bool(is_json and own & known)


def _can_be_tag(kind: Kind) -> bool:
    return str(kind).startswith(("text", "int", "uint"))


def _converted(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert numbers, unless that changes one by more than rounding a float does."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
        harmed = (
            np.isfinite(narrow) != np.isfinite(values) if dtype.kind == "f" else narrow != values
        )
    if harmed.any():
        raise DataError(f"expected numbers that fit {dtype}, found {values[harmed][0]}.")
    return narrow
