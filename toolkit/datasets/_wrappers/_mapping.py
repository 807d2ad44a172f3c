"""Calling `map_seq` and `map_seq_stream`, and checking their results."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit._errors import add_note
from toolkit.datasets._checks import Origin, check_seq
from toolkit.datasets._errors import DataError, blame, note_tag, tag_being_read
from toolkit.datasets._options import accepted_keywords
from toolkit.datasets._order import Order
from toolkit.datasets._rows import Rows, Stream, count_of, iterate, measure
from toolkit.datasets._spec import Array, Indices, Seq, Spec
from toolkit.datasets._views import View
from toolkit.datasets._wrappers._stages import KEYWORDS

# A result may carry these beside its arrays, as RETURNN's items do.
_SCALARS = ("seq_tag", "seq_idx", "complete_frac")
_END = object()


@dataclass(frozen=True, repr=False)
class Stage:
    """A user's function in one epoch. `depth` keeps the draws of stacked stages apart."""

    function: Callable[..., Any]
    spec: Mapping[str, Spec]
    drops_other_keys: bool
    order: Order
    epoch: int
    depth: int

    @functools.cached_property
    def _takes(self) -> list[str]:
        return accepted_keywords(self.function, KEYWORDS)

    def keywords(self, rng_key: int, shard: int, **more: int) -> dict[str, Any]:
        offered: dict[str, Any] = {"epoch": self.epoch, **more}
        if "rng" in self._takes:
            offered["rng"] = self.order.rng(self.epoch, rng_key, self.depth, shard)
        return {name: value for name, value in offered.items() if name in self._takes}

    def map_seq(self, seq: Seq, index: int, rng_key: int, shard: int = 0) -> dict[str, Array]:
        tag = seq.tag
        try:
            result = self.function(seq, **self.keywords(rng_key, shard, seq_idx=index))
        except Exception as error:
            if isinstance(error, DataError):
                blame(error, dataset=self.order.dataset, tag=tag)
            add_note(error, f"While map_seq of {self.describe()} ran on sequence {tag!r}")
            note_tag(error, tag)
            raise
        arrays = self.check(result, tag, "map_seq")
        fail = functools.partial(DataError, dataset=self.order.dataset, tag=tag)
        if (new_tag := _tag_of(result, tag)) != tag:
            raise fail(f"map_seq must keep the tag, found {new_tag!r}. Use map_seq_stream.")
        if "complete_frac" in result and "complete_frac" not in self.spec:
            raise fail("map_seq cannot set complete_frac, which follows from the sequence's place.")
        return arrays

    def check(self, result: object, tag: str, origin: Origin) -> dict[str, Array]:
        if isinstance(result, Mapping):
            result = {
                key: value
                for key, value in result.items()
                if key in self.spec or not (self.drops_other_keys or key in _SCALARS)
            }
        arrays = check_seq(result, self.spec, dataset=self.order.dataset, tag=tag, origin=origin)
        # The function may keep what it returns, or return one array twice.
        return {key: array.copy() for key, array in arrays.items()}

    def describe(self) -> str:
        return f"dataset {self.order.dataset!r}, in epoch {self.epoch},"


class MappedRows(View):
    """`map_seq` on each row as it is read.

    Lengths are the input's wherever it has the key, so that planning an epoch maps nothing.
    """

    def __init__(self, source: Rows, stage: Stage) -> None:
        super().__init__(source, stage.spec)
        self.exact_lengths = False
        self._stage = stage

    def read(self, index: int) -> dict[str, Array]:
        indices = np.array([index])
        seq = Seq(self.source.tags(indices)[0], self.source.read(index))
        return self._stage.map_seq(seq, index, int(self.source.rng_keys(indices)[0]))

    def lengths(self, key: str) -> Indices:
        if not self.spec[key].has_time:
            return np.ones(len(self), np.int64)
        if key in self.source.spec and self.source.spec[key].has_time:
            return self.source.lengths(key)
        return self._measured[key]

    @functools.cached_property
    def _measured(self) -> dict[str, Indices]:
        return measure(self)


def map_each(source: Stream, stage: Stage, shard: int) -> Iterator[tuple[Seq, float | None]]:
    for index, (seq, done) in enumerate(source.open()):
        yield Seq(seq.tag, stage.map_seq(seq, index, index, shard)), done


class _Feed:
    """The input of a `map_seq_stream`, and how far it has been read."""

    def __init__(self, source: Rows | Stream, one_for_one: bool) -> None:
        self._seqs = iterate(source)
        self.taken = 0
        self.tag: str | None = None
        # One for one, the nth output has the nth input's progress, however far the function reads
        # ahead. Otherwise it has the latest input's.
        self._progress = collections.deque[float | None](maxlen=None if one_for_one else 1)
        self._done: float | None = None

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> Seq:
        seq, done = next(self._seqs)
        self.taken += 1
        self.tag = seq.tag
        self._progress.append(done)
        return seq

    def next_progress(self) -> float | None:
        if self._progress:
            self._done = self._progress.popleft()
        return self._done


def map_stream(
    source: Rows | Stream, stage: Stage, shard: int, preserves_count: bool
) -> Iterator[tuple[Seq, float | None]]:
    feed = _Feed(source, preserves_count)
    expected = count_of(source) if preserves_count else None
    count, highest = 0, 0.0
    for result in _results(stage, feed, shard):
        if count == expected:
            raise _miscount(stage, expected, "more")
        tag = _tag_of(result, f"seq-{count}")
        arrays = stage.check(result, tag, "map_seq_stream")
        done = feed.next_progress()
        if "complete_frac" in result:
            done = _stated_progress(result["complete_frac"], highest, stage, tag)
        if done is not None:
            done = highest = max(done, highest)
        count += 1
        yield Seq(tag, arrays), done
    if preserves_count:
        expected = feed.taken + sum(1 for _ in feed) if expected is None else expected
        if count != expected:
            raise _miscount(stage, expected, str(count))


def _results(stage: Stage, feed: _Feed, shard: int) -> Iterator[Any]:
    results = _noting(stage, feed, lambda: stage.function(feed, **stage.keywords(0, shard)))
    if not isinstance(results, Iterable) or isinstance(results, Mapping):
        raise DataError(
            f"expected map_seq_stream to yield sequences, but it returned a "
            f"{type(results).__name__}. A function of one sequence is a map_seq.",
            dataset=stage.order.dataset,
        )
    advance = functools.partial(next, iter(results), _END)
    while (result := _noting(stage, feed, advance)) is not _END:
        yield result


def _noting(stage: Stage, feed: _Feed, step: Callable[[], Any]) -> Any:
    try:
        return step()
    except Exception as error:
        if isinstance(error, DataError):
            blame(error, dataset=stage.order.dataset)
        last = "no sequence" if feed.tag is None else f"up to sequence {feed.tag!r}"
        add_note(error, f"While map_seq_stream of {stage.describe()} had read {last}")
        if feed.tag is not None and tag_being_read(error) is None:
            note_tag(error, feed.tag)
        raise


def _tag_of(result: object, default: str) -> str:
    if isinstance(result, Mapping) and "seq_tag" in result:
        return str(result["seq_tag"])
    return result.tag if isinstance(result, Seq) else default


def _stated_progress(stated: Any, highest: float, stage: Stage, tag: str) -> float:
    value = np.asarray(stated)
    if value.shape or value.dtype.kind not in "iuf" or not 0 <= value <= 1:
        problem = f"expected complete_frac to be a number from 0 to 1, found {stated!r}."
    elif value < highest:
        problem = f"expected complete_frac never to go down, found {value} after {highest}."
    else:
        return float(value)
    raise DataError(problem, dataset=stage.order.dataset, tag=tag, key="complete_frac")


def _miscount(stage: Stage, expected: int, found: str) -> DataError:
    return DataError(
        f"map_seq_stream is declared to preserve the number of sequences: expected {expected} in "
        f"epoch {stage.epoch}, found {found}. Set map_seq_stream_preserves_num_seqs=False.",
        dataset=stage.order.dataset,
    )
