"""The training, validation and test parts of a dataset.

Each row or group has a place from 0 to 1. The test part begins at 0 and the validation part ends
at 1, so that changing the share of one leaves the other as it is. Users' results rest on these
places: they must never change.
"""

import collections
import contextlib
import copy
import functools
import gc
import hashlib
import os
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, Unpack

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit._generators import OwnGenerators
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._core._file_rows import FileRows
from toolkit.datasets._core._rows import Fingerprint, Rows, Stream, digest, each_tag
from toolkit.datasets._core._tags import SEPARATOR
from toolkit.datasets._core._views import Selected, source_of, sources_of
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._loading._content import Digests, digests, is_stored
from toolkit.datasets._order import Inherited, Order
from toolkit.datasets._wrappers._wrapper import Wrapper, classes_of, descendants, values_of

_PARTS = ("train", "valid", "test")
# Chosen so that the row numbers of a small table get close to their shares too.
_HASH_NAME = b"split 12927"
# A tag that only counts. A file of tokens may be one sequence, whose number then says nothing.
_ROW_NUMBER = re.compile(
    r"(?:seq-|line-|.*\.(?:(?:csv|tsv|txt|jsonl?|ndjson|parquet|pq|arrow|feather)(?:\.\w+)?:"
    r"|(?:bin|idx|npy):(?!0)))(\d+)",
    re.IGNORECASE,
)
_SECONDS_TO_COMPARE = 0.25
_ROWS_AS_EVIDENCE = 3
_ROWS_IN_A_CHECKPOINT, _MOST_KEYS_COMPARED = 64, 16
_NAME_THE_ROWS = "Give both the same `tag`, such as a column of ids, or the same `group`."

# Some rows: what each holds, and the hash that decides its part.
Placed = Sequence[tuple[Digests, int]]


class _Seen:
    """The living parts, the training parts read, and those of the weights loaded last."""

    def __init__(self) -> None:
        self.parts: weakref.WeakSet[SplitDataset] = weakref.WeakSet()
        self.read: list[dict[str, Any]] = []
        self.trained_on: Sequence[Mapping[str, Any]] = ()
        self.trainer = ""
        self.changes = 0


_seen = _Seen()


def training_splits() -> list[dict[str, Any]]:
    """Describe the training parts that have been read, as JSON values for a checkpoint."""
    return list(_seen.read)


def forget_splits() -> None:
    """A run has ended, and a later one in this program has other weights."""
    _seen.read.clear()
    note_trained_on(())


def note_trained_on(splits: Sequence[Mapping[str, Any]], trainer: str = "") -> None:
    """From now on, refuse held-out parts that have what these `training_splits` had."""
    _seen.trained_on, _seen.trainer = splits, trainer
    _seen.changes += 1


class SplitDataset(Wrapper):
    """The training, validation or test part of a dataset.

    A hash of each tag decides, so the parts do not depend on the run's seed or the data's order,
    and a sequence stays in its part as the data grows. Equal tags share a part.

    Where a tag only counts the rows of a table or the lines of a text, as `rows.csv:7` does, the
    file's content decides, whichever columns are read. That is the row's ids, if columns such as
    `id` or `image_id` tell over 90% of a file's rows apart, and otherwise all of the row. Equal
    rows are shared out like any others. What a program has computed, such as a list or a file of
    tokens, changes with each experiment, so there the number decides.

    Give all parts the same settings, `test` too, from the first run on. Two parts of the same data
    that would overlap are refused when they are read. So is a held-out part that does not fit the
    training part of weights from `runs.load(...).restore`, and a part that is empty.

    Args:
        dataset: Any that can be read at random. Its order options hold for the part.
        part: "train", "valid" or "test".
        valid: The share of the validation part.
        test: The share of the test part. Changing one share leaves the other's part as it is.
        stratify: A key of classes. Each class is then split by exactly these shares, to the nearest
            sequence, and keeps at least one for training. In exchange, new data moves a few
            sequences to another part. With `group`, shares are to the nearest group, and a group
            counts for the rarest class in it.
        group: A key such as "patient". Sequences with the same value share a part, whatever its
            letter case, and the shares are those of the groups.
    """

    dataset: Dataset
    part: str
    valid: float
    test: float
    stratify: str | None
    group: str | None
    _checked_at: int | None = None

    def __init__(
        self,
        dataset: DatasetLike,
        part: Literal["train", "valid", "test"],
        *,
        valid: float = 0.1,
        test: float = 0.0,
        stratify: str | None = None,
        group: str | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self.part, self.valid, self.test = part, valid, test
        self.stratify, self.group = stratify, group
        self._check_shares()
        self.dataset = self._wrap(dataset)
        if (rows := self.dataset._stored_rows_if_any()) is None:
            raise ToolkitValueError(
                f"Dataset {self.name!r} needs to know all sequences, but {self.dataset.name!r} can "
                "only be read in order. Split the dataset that it is made from."
            )
        if sliding := [each for each in descendants(self.dataset) if each._has_sliding_windows]:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: the windows of {sliding[0].name!r} overlap, so all parts "
                "would have the same tokens. Hold out a file of its own, or leave out `stride`."
            )
        self._by_row = self._row_hashes(rows)
        self._data_key = len(rows), int(self._by_row.sum())  # The same in any order.
        self._deciding = self._deciding_hashes(rows)
        self._indices = np.flatnonzero(self._assign(rows) == _PARTS.index(part))
        if not len(self._indices):
            kinds = (("groups", group), ("classes", stratify))
            within = "".join(f" in {kind} by {key!r}" for kind, key in kinds if key)
            raise DataError(
                f"expected sequences in the part {part!r}, but valid={valid} and test={test} leave "
                f"it none of the {len(rows)}{within}. Give all parts a larger share for it, "
                "and train with those.",
                dataset=self.name,
            )
        self._identities = rows.identities(self._indices)
        _seen.parts.add(self)
        _seen.changes += 1

    @classmethod
    def _check_option(cls, key: str, value: Any) -> None:
        super()._check_option(key, value)
        if key == "part" and value not in _PARTS:
            raise ToolkitValueError(
                f"SplitDataset: expected the part 'train', 'valid' or 'test'; found {value!r}."
                + did_you_mean(value, _PARTS)
            )
        if key in _PARTS[1:] and not (isinstance(value, Real) and 0 <= float(value) < 1):
            raise ToolkitValueError(
                f"SplitDataset: expected {key} to be a share below 1, as in 0.1; found {value!r}."
            )

    def _check_shares(self) -> None:
        for key in ("part", "valid", "test"):
            self._check_option(key, getattr(self, key))
        if self.valid + self.test >= 1:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: valid={self.valid} and test={self.test} leave nothing to "
                "train on. They must add up to less than 1."
            )

    def _own_types(self) -> Mapping[str, Spec]:
        return self.dataset.spec

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        return _some_of(self._stored_in("dataset", epoch, order), self._indices)

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        self._check_reading()
        return self._ordered(epoch, order, self._part_of_epoch)

    def _part_of_epoch(self, epoch: int, handed: Inherited) -> Rows:
        rows = self.dataset._epoch(epoch, handed)
        if isinstance(rows, Stream):
            raise self._no_random_access(f"wraps the stream {self.dataset.name!r}")
        is_own = np.isin(rows.identities(np.arange(len(rows))), self._identities)
        return _some_of(rows, np.flatnonzero(is_own))

    def _data_fingerprint(self) -> Fingerprint:
        own = {"part": self.part, "split": self._settings, "members": digest(self._indices)}
        return {**own, **super()._data_fingerprint()}

    @property
    def _options(self) -> dict[str, Any]:
        shares = {"valid": float(self.valid), "test": float(self.test)}
        return {**shares, "stratify": self.stratify, "group": self.group}

    @property
    def _settings(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self._options.items())

    # Which part each sequence is in.

    def _assign(self, rows: Rows) -> Indices:
        """Return each row's number in `_PARTS`."""
        hashes = units = self._deciding
        if self.stratify is None:
            return self._parts_at(hashes / 2.0**64)
        if self.group is None:  # Row 7 of two files is no repeat.
            is_counted = np.array([bool(_row_number(tag)) for tag in self._plain_tags(rows)])
            units = np.where(is_counted, self._hashes(each_tag(rows)), hashes)
        _, firsts, unit_of, sizes = np.unique(units, True, True, True)
        classes = classes_of(self.dataset, rows, self.stratify, "stratify")
        rarest_first = np.argsort(np.argsort(np.bincount(classes), kind="stable"))[classes]
        strata = np.full(len(sizes), len(rows))
        np.minimum.at(strata, unit_of, rarest_first)
        order = np.lexsort((hashes[firsts], strata))
        parts = np.empty(len(sizes), np.int64)
        for own in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            parts[own] = self._cut_exactly(sizes[own])
        return parts[unit_of]

    def _cut_exactly(self, sizes: Indices) -> Indices:
        """Lay units end to end. Each goes where its middle is, and one stays for training."""
        if not len(sizes):
            return sizes
        ends = np.cumsum(sizes)
        parts = self._parts_at((ends - sizes / 2) / ends[-1])
        parts[ends.searchsorted((self.test + 1 - self.valid) / 2 * ends[-1])] = 0
        return parts

    def _parts_at(self, places: Array) -> Indices:
        return np.where(places < self.test, 2, places > 1 - self.valid)

    def _row_hashes(self, rows: Rows) -> Array:
        contents = np.zeros(len(rows), np.uint64)
        for source, where, stored in sources_of(rows, np.arange(len(rows))):
            if (hashes := source.content_hashes()) is not None:
                contents[where] = hashes[stored]
        tags = zip(contents.tolist(), self._plain_tags(rows), strict=True)
        return self._hashes(f"{own:x}" if own else _row_number(tag) or tag for own, tag in tags)

    def _deciding_hashes(self, rows: Rows) -> Array:
        if (key := self.group) is None:
            return self._by_row
        values, numbers = values_of(self.dataset, rows, key, "group")
        if None in values:
            unknown = np.flatnonzero(numbers == values.index(None))
            raise DataError(
                f"expected a group, found none (in {len(unknown)} of {len(rows)} sequences), so "
                "it is not known whom they must stay with. Fill in the values, or drop those rows.",
                dataset=self.name,
                tag=rows.tags(unknown[:1])[0],
                key=key,
            )
        return self._hashes(str(value).casefold() for value in values)[numbers]

    def _hashes(self, names: Iterable[str]) -> Array:
        # A part that is split again needs other places, as it has only some of these.
        salt = str(_depth(self.dataset) or "").encode()
        hasher = functools.partial(hashlib.blake2b, digest_size=8, person=_HASH_NAME, salt=salt)
        hashed = (hasher(name.encode(errors="replace")).digest() for name in names)
        return np.fromiter(map(int.from_bytes, hashed), np.uint64)

    def _plain_tags(self, rows: Rows) -> Iterator[str]:
        """Leave out the `FILE::` or `DATASET::` that a tag gets once another has it too."""
        prefixes = {name for each in descendants(self.dataset) for name in each._tag_prefixes()}
        for tag in each_tag(rows):
            while SEPARATOR in tag and (parts := tag.partition(SEPARATOR))[0] in prefixes:
                tag = parts[2]
            yield tag

    # Each part is built on its own, so only together do they show that they do not fit.

    def _check_reading(self) -> None:
        if self._checked_at == _seen.changes:
            return
        if overlap := self._find_overlap():
            gc.collect()  # It may be left over from an earlier experiment.
            overlap = self._find_overlap()
        if why := overlap or self._why_trained_on():
            raise ToolkitValueError(f"Dataset {self.name!r}: {why}")
        self._checked_at = _seen.changes
        if self.part == "train" and self._record not in _seen.read:
            _seen.read.append(self._record)

    @functools.cached_property
    def _record(self) -> dict[str, Any]:
        rows = self._placed(_content, _ROWS_IN_A_CHECKPOINT) if self._is_stored else ()
        return {"data": [*self._data_key], "settings": self._options, "rows": [*map(list, rows)]}

    @functools.cached_property
    def _is_stored(self) -> bool:
        """Whether its sources can be read without running the user's code."""
        sources = (each for each in descendants(self.dataset) if not isinstance(each, Wrapper))
        return all(
            type(each).__module__.startswith("toolkit.") and is_stored(getattr(each, "source", ()))
            for each in sources
        )

    def _why_trained_on(self) -> str | None:
        if self.part == "train":
            return None
        known, moved = [], []
        for one in _seen.trained_on:
            moved.append(self._has_moved(one["rows"], _content) if one["rows"] else None)
            if one["data"] == [*self._data_key] or moved[-1] is False:
                known.append(one["settings"])
        if known and self._options not in known and (why := self._why_other_settings(known)):
            return why
        if True in moved and False not in moved:
            return (
                f"the weights from {_seen.trainer} were trained on a split that had these rows in "
                f"other parts, so this {self.part!r} part is not held out. Their order, columns or "
                "tags have changed since. Put those back, or train anew with a `tag` of ids."
            )
        return None

    def _why_other_settings(self, known: Sequence[Mapping[str, Any]]) -> str | None:
        rows, other = self.dataset._stored_rows(), copy.copy(self)
        for settings in known:
            vars(other).update(settings)
            if not {other.group, other.stratify} <= {None, *self.spec}:
                return None
            other._deciding = other._deciding_hashes(rows)
            if not (count := np.count_nonzero(other._assign(rows)[self._indices] == 0)):
                return None
        return (
            f"the weights from {_seen.trainer} were trained on {count} of the "
            f"{len(self._indices)} sequences of this {self.part!r} part, since their split had "
            f"{other._settings}. Use those settings, or train anew with these."
        )

    def _find_overlap(self) -> str | None:
        """A program may hold several splits. Two parts belong together if neither has a match."""
        parts = [each for each in _seen.parts if _depth(each) == _depth(self)]

        def has_match(one: SplitDataset, part: str) -> bool:
            alike = (each for each in parts if (each.part, each._data_key) == (part, one._data_key))
            return any(not one._why_overlapping(each) for each in alike)

        for other in sorted(parts, key=lambda each: each._data_key != self._data_key):
            if other.part == self.part or has_match(self, other.part):
                continue
            if not has_match(other, self.part) and (why := self._why_overlapping(other)):
                return f"the parts {self.part!r} and {other.part!r} overlap. {why}"
        return None

    def _why_overlapping(self, other: "SplitDataset") -> str | None:
        is_alike = self._data_key == other._data_key
        if is_alike and (why := self._why_sharing(other)):
            return why
        rows, other_rows = self.dataset._stored_rows(), other.dataset._stored_rows()
        is_counted = not self.group and _row_number(next(self._plain_tags(rows)))
        if is_alike and (
            other.group or not is_counted or source_of(rows, 0) == source_of(other_rows, 0)
        ):
            return None
        if len(rows) != len(other_rows) and not (self._is_stored and other._is_stored):
            return None
        for describe in (_content, _location):
            first = other._placed(describe, _ROWS_AS_EVIDENCE)
            if is_alike and first == self._placed(describe, _ROWS_AS_EVIDENCE):
                return None
            if moved := self._has_moved(other._placed(describe, len(other_rows)), describe):
                how = "in different orders" if is_alike else "under different tags or groups"
                return f"Their datasets have the same rows {how}. {_NAME_THE_ROWS}"
            if moved is not None:
                return self._why_sharing(other)
        return None

    def _why_sharing(self, other: "SplitDataset") -> str | None:
        is_shared = np.isin(self._by_row[self._indices], other._by_row[other._indices])
        if self._settings == other._settings or not is_shared.any():
            return None
        return (
            f"They share {is_shared.sum()} sequences, since one has {self._settings} and the other "
            f"{other._settings}. Give all parts the same settings."
        )

    def _placed(self, describe: Callable[[Rows, int], Digests], most: int) -> Placed:
        """Describe as many of the source's rows as can be read in a moment."""
        placed, deadline = [], time.thread_time() + _SECONDS_TO_COMPARE
        rows = self.dataset._stored_rows()
        # A bad row fails again in its turn.
        with OwnGenerators(0), contextlib.suppress(Exception):
            for index in range(min(most, len(rows))):
                if not (row := describe(*source_of(rows, index))):
                    break
                placed.append((row, self._deciding.item(index)))
                if time.thread_time() > deadline:
                    break
        return placed

    def _has_moved(self, others: Placed, describe: Callable[[Rows, int], Digests]) -> bool | None:
        """Whether rows of another split have other places here. None if too few are here."""
        own = self._placed(describe, len(self._deciding))
        keys = own[0][0].keys() & others[0][0].keys() if own and others else set()
        ours, theirs = _unique(own, sorted(keys)), _unique(others, sorted(keys))
        moved = [ours[row] != theirs[row] for row in ours.keys() & theirs.keys()]
        if len(moved) < _ROWS_AS_EVIDENCE:
            return None
        # Small rows are in both by chance, about as often as they repeat within each.
        repeats = len(own) + len(others) - len(ours) - len(theirs)
        by_chance = (repeats + 2) * len(own) * len(others) / (len(own) ** 2 + len(others) ** 2)
        if len(moved) < min(_ROWS_AS_EVIDENCE + 5 * by_chance, 0.8 * min(len(ours), len(theirs))):
            return None
        return sum(moved) >= _ROWS_AS_EVIDENCE


def _row_number(tag: str) -> str | None:
    return found[1] if (found := _ROW_NUMBER.fullmatch(tag)) else None


def _some_of(rows: Rows, indices: Indices) -> Rows:
    return Selected(rows, indices, rows.rng_keys(indices))


def _depth(dataset: Dataset) -> int:
    """Count the splits that lie one inside the other."""
    children = dataset._children.values() if isinstance(dataset, Wrapper) else ()
    return isinstance(dataset, SplitDataset) + max(map(_depth, children), default=0)


def _content(source: Rows, index: int) -> Digests:
    row = source.read(index)
    return digests({key: row[key] for key in sorted(row)[:_MOST_KEYS_COMPARED]})


def _location(source: Rows, index: int) -> Digests:
    """For two datasets that take other columns of one file."""
    if not isinstance(source, FileRows):
        return {}
    number, row = source.file_and_row(index)
    path = os.path.expanduser(source.names[number])
    return {"row": f"{os.path.realpath(path)}:{row}"} if os.path.isfile(path) else {}


def _unique(placed: Placed, keys: Sequence[str]) -> dict[tuple[str | None, ...], int]:
    """Return the place of each row that no other equals in `keys`."""
    rows = [tuple(map(row.get, keys)) for row, _ in placed]
    counts = collections.Counter(rows)
    return {row: place for row, (_, place) in zip(rows, placed, strict=True) if counts[row] == 1}
