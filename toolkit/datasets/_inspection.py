"""Which dataset reads a file, and passes over one: checking, measuring and writing it.

This is what `toolkit data` does. Each function returns plain data, and prints nothing.
"""

import itertools
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from toolkit import _catalog
from toolkit.datasets._base._errors import DataError, is_url
from toolkit.datasets._base._spec import Array, Seq, Uneven
from toolkit.datasets._bytes._content import open_unzipped
from toolkit.datasets._bytes._files import is_file, is_folder
from toolkit.datasets._bytes._paths import FilePath, has_suffix
from toolkit.datasets._core._rows import Rows, Stream, count_of, each_tag, iterate
from toolkit.datasets._core._views import Chained, Selected
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._hdf._normalization import Moments
from toolkit.datasets._hdf._writer import HDFWriter
from toolkit.datasets._tables._rows import TableRows

_CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".toml", ".pb", ".config")
# A config saved as text starts with a comment, or with `key : value` for its target.
_CONFIG_LINE = re.compile(rb"^# *toolkit|^([\w.\[\]]+\.)?cls : ", re.MULTILINE)
_START_SIZE = 1 << 16

Tick = Callable[[], object]  # Called after each sequence, to show progress.


def dataset_options(paths: list[str]) -> dict[str, Any] | None:
    """Return the dict of a dataset that reads `paths`, going by the first; None for a config."""
    first = paths[0]
    if is_run_folder(first):
        return None
    if options := _first_taker([row for row in _catalog.DATASETS if _is_named(first, row)], paths):
        return options
    if is_folder(first):
        rows = (row for row in _catalog.DATASETS if _catalog.FOLDER in row.suffixes)
        return _first_taker(rows, paths)
    # `file.py:function` is no file. A URL is never a config, so its error should come from here.
    if first.lower().endswith(_CONFIG_SUFFIXES) or not (is_url(first) or is_file(first)):
        return None
    with open_unzipped(first, dataset=None) as file:
        start = file.read(_START_SIZE)
    rows = (row for row in _catalog.DATASETS if row.magic and start.startswith(row.magic))
    if options := _first_taker(rows, paths):
        return options
    if has_suffix(first, ".txt") and _CONFIG_LINE.search(start.removeprefix(b"\xef\xbb\xbf")):
        return None
    if b"\0" in start and not has_suffix(first, ".txt"):
        return {"class": "HDFDataset", "files": paths}  # Its error shows what the file is.
    return {"class": "LmDataset", "corpus_file": paths, "orth_vocab": {"class": "Utf8ByteTargets"}}


def is_run_folder(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "run.json"))


def is_hdf_name(path: str) -> bool:
    return any(_is_named(path, row) for row in _catalog.DATASETS if row.name == "HDFDataset")


def _is_named(path: str, row: _catalog.Row) -> bool:
    return any(has_suffix(path, suffix) for suffix in row.suffixes if suffix != _catalog.FOLDER)


def _first_taker(rows: Iterable[_catalog.Row], paths: list[str]) -> dict[str, Any] | None:
    for row in rows:
        kind = pkgutil.resolve_name(f"toolkit.datasets:{row.name}")
        if (options := kind._options_for_files(paths)) is not None:
            return {"class": row.name, **options}
    return None


@dataclass(frozen=True)
class Selection:
    """The first `limit` sequences of some epochs, or of the stored corpus."""

    dataset: Dataset
    parts: list[Rows | Stream]
    limit: int | None = None

    @classmethod
    def one_pass(cls, dataset: Dataset, limit: int | None = None) -> "Selection":
        """The first epoch or, where `partition_epoch` spreads the data over several, all those."""
        epochs = range(1, dataset._epochs_per_pass + 1)
        return cls(dataset, [dataset._epoch(number) for number in epochs], limit)

    @classmethod
    def one_epoch(cls, dataset: Dataset, number: int, limit: int | None = None) -> "Selection":
        return cls(dataset, [dataset._epoch(number)], limit)

    @classmethod
    def stored(cls, dataset: Dataset, limit: int | None = None) -> "Selection":
        """All that any epoch can hold, in storage order; without a fixed corpus, one pass."""
        if (rows := dataset._stored_rows_if_any()) is None:
            return cls.one_pass(dataset, limit)
        order, every = dataset._order_options, np.arange(len(rows))
        if order.is_of_old_run:  # There a filter holds only for epochs.
            rows = Selected(rows, every[order.listed(rows, every, {}, "the dataset")])
        return cls(dataset, [rows], limit)

    @property
    def count(self) -> int | None:
        """None where a stream makes it unknown."""
        counts = [count_of(part) for part in self.parts]
        if None in counts:
            return None
        total = sum(filter(None, counts))
        return total if self.limit is None else min(total, self.limit)

    def read(self, tick: Tick) -> Iterator[Seq]:
        seqs = (seq for part in self.parts for seq, _ in iterate(part))
        for seq in itertools.islice(seqs, self.limit):
            yield seq
            tick()


@dataclass
class KeyStats:
    """Each feature's statistics, over all frames of one key."""

    moments: Moments = field(default_factory=Moments)
    minimum: Array = field(default_factory=lambda: np.array(np.inf))
    maximum: Array = field(default_factory=lambda: np.array(-np.inf))

    def add(self, frames: Array) -> None:
        if len(frames):
            self.moments.add(frames)
            self.minimum = np.minimum(self.minimum, frames.min(axis=0))
            self.maximum = np.maximum(self.maximum, frames.max(axis=0))

    def columns(self) -> dict[str, Array]:
        mean, variance = self.moments.mean, self.moments.variance
        return {"mean": mean, "variance": variance, "min": self.minimum, "max": self.maximum}

    def as_dict(self) -> dict[str, object]:
        lists = {name: column.tolist() for name, column in self.columns().items()}
        return {"frames": self.moments.count, **lists}


def measure_features(selection: Selection, tick: Tick) -> tuple[int, dict[str, KeyStats]]:
    """Return the number of sequences, and the statistics of the keys that have frames."""
    spec = selection.dataset.spec
    stats = {key: KeyStats() for key in spec if spec[key].dtype.kind in "biuf"}
    count = 0
    for seq in selection.read(tick):
        count += 1
        for key in (key for key in seq if isinstance(seq[key], Uneven)):
            frames = seq[key].item()  # Such as a picture, whose features are its colours.
            stats.setdefault(key, KeyStats()).add(frames.reshape(-1, *frames.shape[1:][-1:]))
        for key in (key for key in stats if not spec[key].dtype.hasobject):
            if spec[key].dtype.kind == "f" and not np.isfinite(seq[key]).all():
                raise DataError(
                    "expected finite numbers, found NaN or infinity. `toolkit data check` lists "
                    "all such sequences.",
                    dataset=selection.dataset.name,
                    tag=seq.tag,
                    key=key,
                )
            stats[key].add(seq[key] if spec[key].has_time else seq[key][None])
    return count, {key: one for key, one in stats.items() if one.moments.count}


def write_hdf(selection: Selection, path: FilePath, tick: Tick, *, overwrite: bool) -> int:
    count = 0
    with HDFWriter(path, selection.dataset.spec or None, overwrite=overwrite) as writer:
        for seq in selection.read(tick):
            writer.write(seq.tag, seq)
            count += 1
    return count


@dataclass(frozen=True)
class Problem:
    """What is wrong with one sequence or, without a `tag`, with the dataset."""

    tag: str | None
    key: str | None
    file: str | None
    problem: str

    @classmethod
    def of(cls, error: Exception, tag: str | None = None) -> "Problem":
        if not isinstance(error, DataError):
            return cls(tag, None, None, f"{type(error).__name__}: {error}")
        place = "" if error.line is None else f"line {error.line}: "
        place += "" if error.row is None else f"row {error.row}: "
        if tag is not None and error.tag not in (None, tag):  # A part of a joined sequence.
            place += f"in {error.tag!r}: "
        return cls(error.tag if tag is None else tag, error.key, error.file, place + error.problem)


@dataclass
class Findings:
    """What a check found.

    Attributes:
        complete: False if an error kept it from reaching every sequence.
        missing: For each key that has any, the number of sequences with a missing value. Of those
            only a NaN is bad, since a loss would take it up unnoticed.
    """

    checked: int = 0
    bad: int = 0
    complete: bool = True
    problems: list[Problem] = field(default_factory=list)
    missing: dict[str, int] = field(default_factory=dict)


def find_problems(
    selection: Selection, tick: Tick, note: Callable[[Seq, Rows | Stream, int], None] | None = None
) -> Findings:
    """`note` hears of each sequence that can be read, with its part and its place in that."""
    findings = Findings()
    attempts = (
        (attempt, part, index)
        for part in selection.parts
        for index, attempt in enumerate(_attempts(part, findings))
    )
    for attempt, part, index in itertools.islice(attempts, selection.limit):
        if note and not isinstance(attempt, Problem):
            note(attempt, part, index)
        problems = [attempt] if isinstance(attempt, Problem) else list(_non_finite(attempt))
        findings.checked += 1
        findings.bad += bool(problems)
        findings.problems += problems
        for key, array in () if isinstance(attempt, Problem) else attempt.items():
            if is_missing(array):
                findings.missing[key] = findings.missing.get(key, 0) + 1
        tick()
    if selection.limit is None:
        known = Counter[str]()
        for part in selection.parts:
            known.update(missing_in_tables(part) if isinstance(part, Rows) else {})
        findings.missing = dict(Counter(findings.missing) | known)
    return findings


def is_missing(array: Array) -> bool:
    if not array.dtype.hasobject:
        return array.dtype.kind in "fc" and array.ndim < 2 and bool(np.isnan(array).any())
    items = (one if isinstance(one, list) else [one] for one in array.flat)
    return any(item is None for item in itertools.chain.from_iterable(items))


def missing_in_tables(rows: Rows) -> dict[str, int]:
    """Tables know their missing values without a pass, and which empty texts are such."""
    if isinstance(rows, Chained):
        counts = [missing_in_tables(part) for part in rows.parts]
        known = (key for key in rows.spec if all(key in count for count in counts))
        return {key: sum(count[key] for count in counts) for key in known}
    table, indices = rows.unwrapped(np.arange(len(rows)))
    if not isinstance(table, TableRows):
        return {}
    return {key: int(np.isin(indices, table.missing(key)).sum()) for key in table.spec}


def _attempts(part: Rows | Stream, findings: Findings) -> Iterator[Seq | Problem]:
    """Yield each sequence, or why it cannot be read. A user's code may raise anything."""
    if isinstance(part, Stream):
        try:
            yield from (seq for seq, _ in part.open())
        except Exception as error:  # A generator cannot go on after it has raised.
            findings.complete = False
            yield Problem.of(error)
        return
    for index, tag in enumerate(each_tag(part)):
        try:
            yield Seq(tag, part.read(index))
        except Exception as error:
            yield Problem.of(error, tag)


def _non_finite(seq: Seq) -> Iterator[Problem]:
    for key, array in seq.items():
        if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
            nans = np.count_nonzero(np.isnan(array))
            counts = {"NaN": nans, "infinite": np.count_nonzero(~finite) - nans}
            found = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
            first = [int(at) for at in np.unravel_index(finite.argmin(), array.shape)]
            where = f" among {array.size}, the first at {first}" if first else ""
            yield Problem(seq.tag, key, None, f"expected finite numbers, found {found}{where}.")
