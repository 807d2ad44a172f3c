"""Calling `map_seq` and `map_seq_stream`, and checking their results."""

import collections
import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsIndex, cast

import numpy as np

from toolkit._errors import add_note
from toolkit.datasets._base._errors import (
    DataError,
    blame,
    is_excused,
    note_tag,
    tag_being_read,
    unless_excused,
)
from toolkit.datasets._base._options import accepted_keywords
from toolkit.datasets._base._spec import (
    TEXT_KINDS,
    Array,
    Indices,
    PythonValues,
    Seq,
    Spec,
    as_objects,
    as_python_value,
    for_function,
)
from toolkit.datasets._core._checks import (
    Origin,
    PlainCopier,
    check_seq,
    labels_fit,
    owned,
    shape_rules,
)
from toolkit.datasets._core._rows import (
    Padded,
    Progressing,
    Rows,
    Stream,
    count_of,
    fill_padding,
    iterate,
    measure,
    pad,
    read_by_gathering,
)
from toolkit.datasets._core._views import View
from toolkit.datasets._order import Order

_SHORT_BYTES = 8192
_ROWS_AHEAD, _ROW_BYTES_AHEAD = 768, 2048
# A result may carry these beside its arrays, as RETURNN's items do.
SCALARS = ("seq_tag", "seq_idx", "complete_frac")
KEYWORDS = ("rng", "epoch", "seq_idx")
_END = object()


class _Gathered:
    """Inputs that were read at once. Their tags are made only if one is asked for."""

    def __init__(self, source: Rows, indices: Indices) -> None:
        self._source, self.indices = source, indices
        self.used = 0  # How many have been handed out. None is handed out twice.
        self.columns: dict[str, list[Array]] = {}
        for key, (values, lengths) in source.gather(indices, dict.fromkeys(source.spec, 0)).items():
            if source.spec[key].has_time:
                count, width, *frame = values.shape
                frames, starts = values.reshape(count * width, *frame), itertools.count(0, width)
                spans = zip(starts, lengths.tolist(), strict=False)
                self.columns[key] = [frames[start : start + length] for start, length in spans]
            else:
                self.columns[key] = [values[at, ...] for at in range(len(values))]

    def goes_on_with(self, indices: Indices) -> bool:
        return self.indices[self.used : self.used + len(indices)].tobytes() == indices.tobytes()

    @functools.cached_property
    def tags(self) -> list[str]:
        return self._source.tags(self.indices)


class _GatheredSeq(Seq):
    """One row of a `_Gathered`. It turns into a plain `Seq` when more than an array is asked for.

    Making a dict and a tag for each sequence would take as long as a light function does.
    """

    __slots__ = ()
    __init__: Any = object.__init__
    # Until then, the two slots of a `Seq` hold other things.
    batch: Any = vars(Seq)["_arrays"]
    at: Any = vars(Seq)["tag"]
    tag: Any = property(lambda self: self.settle().tag)
    _arrays: Any = property(lambda self: self.settle()._arrays)

    def __getitem__(self, key: str) -> Array:
        try:
            return self.batch.columns[key][self.at]  # type: ignore[no-any-return]
        except KeyError:
            pass
        return self.settle()[key]

    def keys(self) -> Any:
        return self.batch.columns.keys()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.settle().__reduce_ex__(protocol)

    def settle(self) -> Seq:
        tag, arrays = self.batch.tags[self.at], {**self}
        self.__class__ = Seq  # type: ignore[assignment]
        self.tag, self._arrays = tag, arrays
        return self


_GatheredSeq.__name__ = "Seq"  # As a crash report should call it.


def _arrays_of(pieces: list[bytes], spec: Spec) -> list[Array]:
    shape = [size or -1 for size in spec.shape]
    return [np.frombuffer(piece, spec.dtype).reshape(shape) for piece in pieces]


def _padded(pieces: list[bytes], spec: Spec) -> Padded:
    """Stack arrays that are held as bytes, and pad them with zeros."""
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
    if not 0 < (most := sizes.item(sizes.argmax())) <= _SHORT_BYTES:
        return pad(_arrays_of(pieces, spec), spec, 0)
    has_time = spec.has_time
    frame_shape: tuple[Any, ...] = spec.shape[has_time:]
    frame_bytes = math.prod(frame_shape) * spec.dtype.itemsize
    shape = (most // frame_bytes, *frame_shape) if has_time else frame_shape
    values: Any = np.empty((len(pieces), *shape), spec.dtype)
    # As strings of one width, all rows are copied and padded in one call.
    struct.Struct(f"{most}s" * len(pieces)).pack_into(values, 0, *pieces)
    return Padded(values, sizes // frame_bytes)


@dataclass(frozen=True, repr=False)
class MapCall:
    """A user's function in one epoch. `depth` keeps the draws of stacked functions apart."""

    function: Callable[..., Any]
    spec: Mapping[str, Spec]
    drops_other_keys: bool  # As in old runs.
    gets_objects: bool
    order: Order
    epoch: int
    depth: int
    # Those that the function has got as Python's own values.
    python_keys: set[str] = field(default_factory=set)

    @functools.cached_property
    def _takes(self) -> list[str]:
        return accepted_keywords(self.function, KEYWORDS)

    def keywords(self, rng_key: int, shard: int, **more: int) -> dict[str, Any]:
        offered: dict[str, Any] = {"epoch": self.epoch, **more}
        if "rng" in self._takes:
            offered["rng"] = self.order.rng(self.epoch, rng_key, self.depth, shard)
        return {name: value for name, value in offered.items() if name in self._takes}

    def map_seq(
        self, tag: str, given: Mapping[str, Array], index: int, rng_key: int, shard: int = 0
    ) -> dict[str, Array]:
        result = self.run(tag, given, index, rng_key, shard)
        arrays = self._copy_if_plain(result)
        return self._check_mapped(result, tag) if arrays is None else arrays

    def map_each(self, source: Stream, shard: int) -> Progressing:
        for index, (seq, done) in enumerate(source.open()):
            arrays = unless_excused(self.map_seq, seq.tag, seq, index, index, shard)
            if arrays is not None:
                yield Seq(seq.tag, arrays), done

    def map_batch(
        self, source: Rows, indices: Indices, gathered: _Gathered | None
    ) -> dict[str, Padded]:
        """Do `map_seq` for several sequences. An error is that of the first one that fails.

        Results are held as bytes: the quickest copy, and a function may reuse its arrays. Types
        and shapes are checked for each sequence, and labels once for all. The loop may take longer
        than a light function, so it calls nothing that it can do without.
        """
        seq: Any
        at = 0
        if gathered:
            first, gathered.used = gathered.used, gathered.used + len(indices)
        else:
            tags, inputs = source.tags(indices), source.read_many(indices)
            inputs = list(map(self.as_given, inputs)) if self.gets_objects else inputs
        function, ndarray, count = self.function, np.ndarray, len(self._rules)
        if self._takes:
            places = zip(indices.tolist(), source.rng_keys(indices).tolist(), strict=True)
            function = functools.partial(self._call_at_next, places)
        held: dict[str, list[bytes]] = {key: [] for key in self.spec}
        rules = [(key, held[key], *rule) for key, rule in self._rules.items()]
        try:
            for at in range(len(indices)):
                if gathered:
                    seq = _GatheredSeq()
                    seq.batch, seq.at = gathered, first + at
                else:
                    seq = Seq(tags[at], inputs[at])
                try:
                    result = function(seq)
                except Exception as error:
                    self._add_place(error, seq.tag)
                    raise
                if type(result) is dict and len(result) == count:
                    for key, pieces, dtype, rank, sizes in rules:
                        array = result.get(key)
                        if (
                            type(array) is not ndarray
                            or (array.dtype is not dtype and array.dtype != dtype)
                            or array.ndim != rank
                            or (sizes and array.shape[-len(sizes) :] != sizes)
                        ):
                            break
                        pieces.append(array.tobytes())
                    else:
                        continue
                for key, array in self._check_mapped(result, seq.tag).items():
                    held[key][at:] = [array.tobytes()]
        except Exception:
            if self._padded_if_labels_fit(held, at) is not None:
                raise
        else:
            if (padded := self._padded_if_labels_fit(held, len(indices))) is not None:
                return padded
        columns = [_arrays_of(held[key], spec) for key, spec in self.spec.items()]
        for tag, *arrays in zip(source.tags(indices), *columns, strict=False):
            self.check(dict(zip(held, arrays, strict=True)), tag, "map_seq")
        raise AssertionError("One of them has a wrong label.")

    def _padded_if_labels_fit(
        self, held: Mapping[str, list[bytes]], count: int
    ) -> dict[str, Padded] | None:
        padded = {}
        for key, spec in self.spec.items() if count else ():
            padded[key] = _padded(held[key][:count], spec)
            if not labels_fit(padded[key].values, spec):
                return None
        return padded

    def _call_at_next(self, places: Iterator[tuple[int, int]], seq: Seq) -> Any:
        index, rng_key = next(places)
        return self.function(seq, **self.keywords(rng_key, 0, seq_idx=index))

    @functools.cached_property
    def _rules(self) -> dict[str, tuple[np.dtype[Any], int, tuple[Any, ...]]]:
        return {key: (one.dtype, rank, rest) for key, one, rank, _, rest in shape_rules(self.spec)}

    def run(
        self, tag: str, given: Mapping[str, Array], index: int, rng_key: int, shard: int = 0
    ) -> Any:
        """Return what the `map_seq` makes of one sequence, unchecked."""
        try:
            seq = Seq(tag, self.as_given(given) if self.gets_objects else given)
            return self.function(seq, **self.keywords(rng_key, shard, seq_idx=index))
        except Exception as error:
            self._add_place(error, tag)
            raise

    def _add_place(self, error: Exception, tag: str) -> None:
        if isinstance(error, DataError):
            blame(error, dataset=self.order.dataset, tag=tag)
        add_note(error, f"While map_seq of {self.describe()} ran on sequence {tag!r}")
        note_tag(error, tag)

    def _check_mapped(self, result: Any, tag: str) -> dict[str, Array]:
        arrays = self.check(result, tag, "map_seq")
        fail = functools.partial(DataError, dataset=self.order.dataset, tag=tag)
        if (new_tag := tag_of(result, tag)) != tag:
            raise fail(f"map_seq must keep the tag, found {new_tag!r}. Use map_seq_stream.")
        if "complete_frac" in result and "complete_frac" not in self.spec:
            raise fail("map_seq cannot set complete_frac, which follows from the sequence's place.")
        return arrays

    def as_given(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Return what the function gets, and note which keys it gets as Python's own values."""
        self.python_keys.update(key for key in arrays if isinstance(arrays[key], PythonValues))
        return for_function(arrays)

    def _as_returned(self, key: str, value: object) -> object:
        """Whatever a key held as Python values, such as a date or an image, may be handed on."""
        spec = self.spec.get(key)
        if key not in self.python_keys or spec is None or not spec.dtype.hasobject:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in TEXT_KINDS:
            return value.astype(object).view(PythonValues)
        if not spec.shape:
            return as_python_value(str(value) if isinstance(value, str) else value)
        is_flat = isinstance(value, list) and len(spec.shape) == 1
        return as_objects(cast(list[object], value)).view(PythonValues) if is_flat else value

    @functools.cached_property
    def _copy_if_plain(self) -> Callable[[object], dict[str, Array] | None]:
        return PlainCopier(self.spec).copy

    def check(self, result: object, tag: str, origin: Origin) -> dict[str, Array]:
        if isinstance(result, Mapping):
            result = {
                key: self._as_returned(key, value)
                for key, value in result.items()
                if key in self.spec or not (self.drops_other_keys or key in SCALARS)
            }
        name = self.order.dataset
        return owned(check_seq(result, self.spec, dataset=name, tag=tag, origin=origin))

    def describe(self) -> str:
        return f"dataset {self.order.dataset!r}, in epoch {self.epoch},"


class MappedRows(View):
    """`map_seq` on each row as it is read.

    Lengths are the input's wherever it has the key, so that planning an epoch maps nothing.
    """

    def __init__(self, source: Rows, call: MapCall) -> None:
        super().__init__(source, call.spec)
        self.exact_lengths = False
        self._call = call
        self._ahead: list[_Gathered] = []  # One at most. To pop it is safe among threads.
        self._end = len(source)  # Of the last batch.
        specs = call.spec.values()
        self._are_plain_bytes = not any(one.dtype.hasobject or 0 in one.shape for one in specs)

    def read(self, index: int) -> dict[str, Array]:
        indices = np.array([index])
        tag, rng_key = self.source.tags(indices)[0], self.source.rng_keys(indices).item()
        return self._call.map_seq(tag, self.source.read(index), index, rng_key)

    def read_many(self, indices: Indices) -> list[dict[str, Array]]:
        tags, rng_keys = self.source.tags(indices), self.source.rng_keys(indices).tolist()
        inputs = self.source.read_many(indices)
        return list(map(self._call.map_seq, tags, inputs, indices.tolist(), rng_keys))

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        if not self._are_plain_bytes:
            return super().gather(indices, pad_values)
        gathered = self._gathered(indices) if self._can_gather else None
        padded = self._call.map_batch(self.source, indices, gathered)
        if gathered and gathered.used < len(gathered.indices):
            self._ahead.append(gathered)
        for key, value in pad_values.items():
            if value != 0 and self.spec[key].has_time:
                fill_padding(*padded[key], value)
        return {key: padded[key] for key in pad_values}

    def _gathered(self, indices: Indices) -> _Gathered:
        """Read ahead where small batches follow each other, since each read has a fixed cost."""
        start, self._end = self._end, indices.item(-1) + 1 if len(indices) else 0
        with contextlib.suppress(IndexError):
            if (ahead := self._ahead.pop()).goes_on_with(indices):
                return ahead
        more = np.arange(start, min(start + _ROWS_AHEAD, len(self)))
        is_next = 0 < 2 * len(indices) <= len(more) and (more[: len(indices)] == indices).all()
        if is_next and self._is_short[more].all():
            with contextlib.suppress(DataError):  # The fault may lie in a later batch.
                return _Gathered(self.source, more)
        return _Gathered(self.source, indices)

    @functools.cached_property
    def _is_short(self) -> Array:
        is_short = np.ones(len(self), bool)
        for key, spec in self.source.spec.items():
            frame = math.prod(cast(Any, spec.shape[spec.has_time :])) * spec.dtype.itemsize
            frames = self.source.lengths(key) if spec.has_time else 1
            is_short &= frames <= _ROW_BYTES_AHEAD // max(frame, 1)
        return is_short

    def lengths(self, key: str) -> Indices:
        if not self.spec[key].has_time:
            return np.ones(len(self), np.int64)
        if key in self.source.spec and self.source.spec[key].has_time:
            return self.source.lengths(key)
        return self._measured[key]

    @functools.cached_property
    def _can_gather(self) -> bool:
        stored, _ = self.source.unwrapped(np.empty(0, np.int64))
        return type(stored).read_many is read_by_gathering and not self._call.gets_objects

    @functools.cached_property
    def _measured(self) -> dict[str, Indices]:
        return measure(self)


def map_stream(source: Rows | Stream, call: MapCall, shard: int, keeps_count: bool) -> Progressing:
    return StreamPass(source, call, shard, keeps_count).checked_results()


class StreamPass:
    """One pass of a `map_seq_stream` over `source`, and how far the function has read."""

    def __init__(self, source: Rows | Stream, call: MapCall, shard: int, keeps_count: bool) -> None:
        self._source, self._call, self._shard = source, call, shard
        self._keeps_count = keeps_count
        self._withheld: set[str] = set()

    def results(self) -> Iterator[Any]:
        """Call the function, and yield what it yields."""
        self._taken, self._tag = 0, cast(str | None, None)
        # One for one, the nth output has the nth input's progress, however far the function reads
        # ahead. Otherwise it has the latest input's.
        self._progress = collections.deque[float | None](maxlen=None if self._keeps_count else 1)
        self._done: float | None = None
        seqs = (each for each in iterate(self._source) if each[0].tag not in self._withheld)
        self._inputs = itertools.starmap(self._take, seqs)
        call = self._call
        results = self._noting(lambda: call.function(self._inputs, **call.keywords(0, self._shard)))
        if not isinstance(results, Iterable) or isinstance(results, Mapping):
            raise DataError(
                f"expected map_seq_stream to yield sequences, but it returned a "
                f"{type(results).__name__}. A function of one sequence is a map_seq.",
                dataset=call.order.dataset,
            )
        advance = functools.partial(next, iter(results), _END)
        while (result := self._noting(advance)) is not _END:
            yield result

    def checked_results(self) -> Progressing:
        call, count, highest = self._call, 0, 0.0
        expected = count_of(self._source) if self._keeps_count else None
        # A place holds another sequence in each epoch and shard, which a skip must not hit.
        where = f".epoch{call.epoch}" + f".shard{self._shard}" * (self._shard > 0)
        where = "" if call.order.is_of_old_run else where
        for result in self._results_despite_excused():
            if count == expected:
                raise self._miscount(expected, "more")
            tag = tag_of(result, f"seq-{count}{where}")
            arrays, done = call.check(result, tag, "map_seq_stream"), self._next_progress()
            if "complete_frac" in result:
                done = self._stated_progress(result["complete_frac"], highest, tag)
            if done is not None:
                done = highest = max(done, highest)
            count += 1
            yield Seq(tag, arrays), done
        # After a skip, that is less than the source's count.
        if self._keeps_count and count != (given := self._taken + sum(1 for _ in self._inputs)):
            raise self._miscount(given, count)

    def _results_despite_excused(self) -> Iterator[Any]:
        """A function that raised cannot go on, so it starts over without the excused sequence."""
        yielded = 0
        while True:
            taken_at_last_result = 0
            try:
                for number, result in enumerate(self.results()):
                    taken_at_last_result = self._taken
                    if number < yielded:
                        self._next_progress()
                    else:
                        yielded += 1
                        yield result
                return
            except Exception as error:
                # What it yielded since it took that sequence would not come again.
                is_new = taken_at_last_result < self._taken and tag_being_read(error) == self._tag
                if self._tag is None or not is_new or not is_excused(error):
                    raise
                self._withheld.add(self._tag)

    def _take(self, seq: Seq, done: float | None) -> Seq:
        self._taken += 1
        self._tag = seq.tag
        self._progress.append(done)
        return Seq(seq.tag, self._call.as_given(seq))

    def _next_progress(self) -> float | None:
        if self._progress:
            self._done = self._progress.popleft()
        return self._done

    def _noting(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:
            if isinstance(error, DataError):
                blame(error, dataset=self._call.order.dataset)
            last = "no sequence" if self._tag is None else f"up to sequence {self._tag!r}"
            add_note(error, f"While map_seq_stream of {self._call.describe()} had read {last}")
            if self._tag is not None and tag_being_read(error) is None:
                note_tag(error, self._tag)
            raise

    def _stated_progress(self, stated: Any, highest: float, tag: str) -> float:
        value = np.asarray(stated)
        if value.shape or value.dtype.kind not in "iuf" or not 0 <= value <= 1:
            problem = f"expected complete_frac to be a number from 0 to 1, found {stated!r}."
        elif value < highest:
            problem = f"expected complete_frac never to go down, found {value} after {highest}."
        else:
            return float(value)
        raise DataError(problem, dataset=self._call.order.dataset, tag=tag, key="complete_frac")

    def _miscount(self, expected: int, found: object) -> DataError:
        return DataError(
            f"map_seq_stream is declared to preserve the number of sequences: expected {expected} "
            f"in epoch {self._call.epoch}, found {found}. "
            "Set map_seq_stream_preserves_num_seqs=False.",
            dataset=self._call.order.dataset,
        )


def tag_of(result: object, default: str) -> str:
    if isinstance(result, Mapping) and "seq_tag" in result:
        return str(result["seq_tag"])
    return result.tag if isinstance(result, Seq) else default
