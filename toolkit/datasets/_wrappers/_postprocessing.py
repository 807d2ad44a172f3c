"""A user's function over a dataset's sequences, the types that it returns, and ready-made ones."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._options import (
    accepted_keywords,
    function_name,
    parameters_of,
    whole_number,
)
from toolkit.datasets._base._run_seed import cached_for_run
from toolkit.datasets._base._spec import Seq, Spec, SpecsLike, as_specs, ignoring
from toolkit.datasets._core._checks import Origin, empty_lists, infer_spec
from toolkit.datasets._core._rows import Fingerprint, Rows, Stream, count_of, each_tag
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._order import Order
from toolkit.datasets._wrappers._mapping import (
    KEYWORDS,
    SCALARS,
    MapCall,
    MappedRows,
    StreamPass,
    map_stream,
    tag_of,
)
from toolkit.datasets._wrappers._sample import trying_out
from toolkit.datasets._wrappers._wrapper import Wrapper, descendants

_RESULTS_ASKED_FOR_A_TYPE = 500
_RESULTS_THAT_CHANGE_A_TYPE = 4
_FAILURES_BEFORE_A_RESULT = 8
_ROWS_SEARCHED_FOR_CLASSES, _MOST_CLASSES_TRIED = 256, 16
# The arguments of RETURNN's `Tensor`.
_TYPE_FIELDS = {"dims", "dim_tags", "shape", "dim", "sparse", "sparse_dim", "dtype"}
# These name axes or say how a model uses the key, which changes no array.
_OTHER_FIELDS = {"available_for_inference", "batch_dim_axis", "feature_dim", "feature_dim_axis"}
_OTHER_FIELDS |= {"name", "time_dim_axis", "vocab"}


class PostprocessingDataset(Wrapper):
    """Passes a dataset's sequences through a function, and checks what comes out.

    The function gets those of the keywords that it takes. `rng` is a NumPy `Generator`: one for
    each sequence, from the seed, the epoch and its place in the unsharded order, or for a stream
    one for each epoch and shard. With `fixed_random_seed`, it is the same in every epoch.

    Batches are planned without running `map_seq`, so `max_frames` counts the input's lengths; the
    loader warns of the first batch that goes over. The lengths of a new key take another pass over
    each epoch, which `max_frames={"data": n}` avoids.

    A stream's result has the tag of its `Seq`, else its "seq_tag", else `seq-POSITION.epochN`. It
    may state its progress as "complete_frac", from 0 to 1 and never falling. Without `map_outputs`,
    it has the input's keys and types. A resume reads up to its place.

    Args:
        dataset: Gives the sequences and their order.
        map_seq: `map_seq(seq, *, rng, epoch, seq_idx, **_)` returns a mapping of arrays.
        map_seq_stream: In its place, `map_seq_stream(seqs, *, rng, epoch, **_)` yields any number
            of sequences, in any order. Such an epoch can only be read from its start.
        map_outputs: Key -> `Spec` of the results. Other keys that the function returns are kept,
            with the dataset's type for them if that fits, or else that of the first results. For
            those, the function is called beforehand.
        keep_other_keys: Saved configs hold it, and it counts only in runs of version 0.2.
        map_seq_stream_preserves_num_seqs: The stream yields as many sequences as it takes, so that
            an epoch's length is known. By default, the function's attribute `preserves_num_seqs`.
            It is enforced.
        num_workers: RETURNN's; has no effect. See `Loader`.
        buf_size: RETURNN's; has no effect.
    """

    dataset: Dataset
    map_seq: Callable[..., Mapping[str, Any]] | None
    map_seq_stream: Callable[..., Iterable[Mapping[str, Any]]] | None

    def __init__(
        self,
        dataset: DatasetLike,
        *,
        map_seq: Callable[..., Mapping[str, Any]] | None = None,
        map_seq_stream: Callable[..., Iterable[Mapping[str, Any]]] | None = None,
        map_outputs: SpecsLike | None = None,
        keep_other_keys: bool = False,
        map_seq_stream_preserves_num_seqs: bool | None = None,
        num_workers: int = 0,
        buf_size: int | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self.map_seq, self.map_seq_stream = map_seq, map_seq_stream
        self._function = self._the_function()
        self._warn_if_set("use Loader(num_workers=...)", num_workers=num_workers, buf_size=buf_size)
        preserves = map_seq_stream_preserves_num_seqs
        if map_seq is not None and preserves is not None:
            self._warn_no_effect("map_seq_stream_preserves_num_seqs", "map_seq keeps the count")
        if preserves is None:
            preserves = getattr(map_seq_stream, "preserves_num_seqs", False)
        self._preserves_count = bool(preserves)
        self.dataset = self._wrap(dataset)
        who = f"Dataset {self.name!r}: map_outputs"
        self._declared = {} if map_outputs is None else _output_specs(map_outputs, who=who)
        self._keeps_other_keys_in_old_runs = keep_other_keys
        self._own_types()  # The function is tried now, and not in the middle of an epoch.

    def __setstate__(self, state: dict[str, Any]) -> None:
        lacking_in_old_pickles = {"_declared": {}, "_keeps_other_keys_in_old_runs": False}
        vars(self).update(lacking_in_old_pickles | state)

    def _own_types(self) -> Mapping[str, Spec]:
        return self._output_spec

    @cached_for_run
    def _output_spec(self) -> Mapping[str, Spec]:
        inputs, declared = self.dataset.spec, dict(self._declared)
        # What the dataset lets pass in a key also passes once the function has handed it on.
        for key in declared.keys() & inputs.keys():
            declared |= ignoring(inputs[key].ignore_labels, {key: declared[key]})
        known, order = ignoring(self._ignore_labels, {**inputs, **declared}), self._order_options
        declared = {key: known[key] for key in declared}
        if order.is_of_old_run:
            return known if self._keeps_other_keys_in_old_runs or not declared else declared
        if self.map_seq is None and not declared:
            return known  # It may read far before it yields, and mostly only sorts or drops.
        origin: Origin = "map_seq_stream" if self.map_seq is None else "map_seq"
        call = self._call(1, order, known)
        with trying_out():
            stored = None if self.map_seq is None else self.dataset._stored_rows_if_any()
            source = self.dataset._epoch(1) if stored is None else stored
            with contextlib.closing(_first_results(source, call, origin)) as results:
                specs = _seen_specs(results, call, declared, origin)
            if stored is not None:
                with contextlib.suppress(Exception):  # It comes again in its epoch.
                    specs = {**specs, **_class_names(stored, call, specs), **declared}
        return specs

    def _the_function(self) -> Callable[..., Any]:
        given = [each for each in (self.map_seq, self.map_seq_stream) if each is not None]
        if len(given) != 1 or not callable(given[0]):
            found = ("neither", repr(given and given[0]), "both")[len(given)]
            raise (ToolkitTypeError if len(given) == 1 else ToolkitValueError)(
                f"Dataset {self.name!r}: expected a function as either map_seq or map_seq_stream, "
                f"found {found}."
            )
        return given[0]

    @property
    def _varies_by_epoch(self) -> bool:
        return self.map_seq is None or may_vary(self.map_seq) or super()._varies_by_epoch

    @property
    def _draws(self) -> bool:
        return may_vary(self._function)

    def _options_idle_in_old_runs(self) -> list[str]:
        return [option for option in self._order_options.given() if option != "fixed_random_seed"]

    def _data_fingerprint(self) -> Fingerprint:
        option = "map_seq_stream" if self.map_seq is None else "map_seq"
        return {option: function_name(self._function), **super()._data_fingerprint()}

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        if self.map_seq is None:
            why = "has a map_seq_stream and can only be read in order"
            raise self._no_random_access(why, ", or a map_seq")
        source = self._stored_in("dataset", epoch, order)
        return MappedRows(source, self._call(epoch, order, self._output_spec))

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        source = self._ordered(epoch, order, self.dataset._epoch, draws=True)
        call = self._call(epoch, order, self._output_spec)
        # A stream has no unsharded order, so its shard keeps its draws apart from the others'.
        shards = [each._order_options.shard for each in descendants(self.dataset, ordering=True)]
        shard = max([order.shard, *shards], key=lambda each: each.total).number
        if self.map_seq is None:
            mapped = functools.partial(map_stream, source, call, shard, self._preserves_count)
            return Stream(call.spec, mapped, count_of(source) if self._preserves_count else None)
        if isinstance(source, Stream):
            mapped = functools.partial(call.map_each, source, shard)
            return Stream(call.spec, mapped, source.count)
        return MappedRows(source, call)

    def _call(self, epoch: int, order: Order, spec: Mapping[str, Spec]) -> MapCall:
        return MapCall(
            function=self._function,
            spec=spec,
            drops_other_keys=bool(self._declared) and order.is_of_old_run,
            gets_objects=any(each.dtype.hasobject for each in self.dataset.spec.values()),
            order=order,
            epoch=epoch,
            depth=sum(isinstance(each, PostprocessingDataset) for each in descendants(self)),
        )


def _first_results(
    source: Rows | Stream, call: MapCall, origin: Origin
) -> Generator[tuple[str, Any], None, None]:
    """Yield tags and unchecked results. A failure is passed over: it comes again in its epoch."""
    with contextlib.suppress(Exception):
        if origin == "map_seq_stream":
            for count, result in enumerate(StreamPass(source, call, 0, False).results()):
                yield tag_of(result, f"seq-{count}"), result
            return
        failures = 0
        for index, seq in enumerate(_readable(source)):
            try:
                yield seq.tag, call.run(seq.tag, seq, index, index)
            except Exception:
                if (failures := failures + 1) == _FAILURES_BEFORE_A_RESULT:
                    return


def _readable(source: Rows | Stream) -> Iterator[Seq]:
    if isinstance(source, Stream):
        yield from (seq for seq, _ in source.open())
        return
    for index, tag in enumerate(each_tag(source)):
        try:
            yield Seq(tag, source.read(index))
        except Exception:
            if index >= _FAILURES_BEFORE_A_RESULT:
                return


def _seen_specs(
    results: Iterable[tuple[str, Any]], call: MapCall, declared: Mapping[str, Spec], origin: Origin
) -> Mapping[str, Spec]:
    """Return a type for each key of the first result. `call.spec` has those of the input too."""
    specs: dict[str, Spec] = {}
    untyped: set[str] = set()
    for count, (tag, result) in enumerate(itertools.islice(results, _RESULTS_ASKED_FOR_A_TYPE), 1):
        if not isinstance(result, Mapping) or not result:
            break  # It is reported when it is read.
        first_keys = [key for key in result if key in call.spec or key not in SCALARS]
        for key in untyped & result.keys() if specs else first_keys:
            one = {key: result[key]}
            untyped.discard(key)
            if key in declared or (key in call.spec and _fits(one, call, origin)):
                specs[key] = call.spec[key]
                continue
            if key in call.spec and count < _RESULTS_THAT_CHANGE_A_TYPE:
                untyped.add(key)  # This one sequence may be damaged, and the rest as they were.
                specs[key] = call.spec[key]
            with contextlib.suppress(*[DataError] * (key in untyped)):
                specs |= infer_spec(one, dataset=call.order.dataset, tag=tag, origin=origin)
                untyped |= empty_lists(one)
        if not untyped:
            break
    if not specs:
        return declared or call.spec
    return {**(declared or {key: specs[key] for key in call.spec if key in specs}), **specs}


def _class_names(source: Rows, call: MapCall, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """The names of classes follow a label to a new key, and not to a regrouped one.

    Mixtures match classes by name. So the function is shown one sequence of each class.
    """
    named = {key: one for key, one in source.spec.items() if one.labels and not one.shape}
    keys = [key for key, one in specs.items() if one.dtype.kind in "iu" and not one.shape]
    if not (named and keys):
        return {}
    count = _ROWS_SEARCHED_FOR_CLASSES if source.exact_lengths else _MOST_CLASSES_TRIED
    rows = np.unique(np.linspace(0, len(source) - 1, count).astype(np.int64))
    labels = source.gather(rows, dict.fromkeys(named, 0))
    firsts = {name: np.unique(one.values, return_index=True)[1] for name, one in labels.items()}
    kept = {(key, name) for key in keys for name in named if key == name or len(firsts[name]) > 1}
    for index in rows[np.unique(np.concatenate([*firsts.values()]))][:_MOST_CLASSES_TRIED].tolist():
        given = source.read(index)
        result = call.run(source.tags(np.array([index]))[0], given, index, index)
        kept = {(key, name) for key, name in kept if int(result[key]) == int(given[name])}
    found = {key: dataclasses.replace(specs[key], labels=None) for key in keys if specs[key].labels}
    for key, name in sorted(kept, key=lambda pair: pair[0] == pair[1]):
        found[key] = dataclasses.replace(named[name], dtype=specs[key].dtype)
    return found


def _fits(one: Mapping[str, object], call: MapCall, origin: Origin) -> bool:
    """A label that is out of range is a fault, and no sign of another type."""
    kinds = {key: Spec(call.spec[key].dtype, call.spec[key].shape) for key in one}
    alone = dataclasses.replace(call, spec=kinds)
    with contextlib.suppress(DataError):
        return bool(alone.check(one, "", origin))
    return False


def _output_specs(given: SpecsLike, *, who: str) -> dict[str, Spec]:
    if isinstance(given, Mapping):
        given = {key: _from_tensor(each, who) for key, each in given.items()}
    return as_specs(given, who=who)


def _from_tensor(fields: Any, who: str) -> Any:
    """Make a `Spec` of the arguments of RETURNN's `Tensor`. Anything else stays as it is."""
    names = set(fields) if isinstance(fields, Mapping) else set()
    if not names & _TYPE_FIELDS or not names <= _TYPE_FIELDS | _OTHER_FIELDS:
        return fields
    is_sparse = bool(fields.get("sparse")) or fields.get("sparse_dim") is not None
    size = _size(fields.get("sparse_dim") or fields.get("dim"))
    axes = fields.get("dims", fields.get("dim_tags", fields.get("shape")))
    if axes is None and size is None and not is_sparse:
        raise ToolkitValueError(f"{who} needs a shape, dims or a dim for each key; found {fields}.")
    if axes is None:
        axes = (None,) if is_sparse else (None, size)
    if isinstance(axes, list | tuple):
        axes = [_size(axis) for axis in axes if not getattr(axis, "is_batch_dim", bool)()]
    dtype = fields.get("dtype") or ("int32" if is_sparse else "float32")
    return Spec(dtype, axes, size if is_sparse else None)


def _size(axis: Any) -> Any:
    """A `Dim` has a `dimension`, which is None where the size varies."""
    return getattr(axis, "dimension", axis)


Item = TypeVar("Item", bound=Mapping[str, Any])


# Both are dataclasses so that a config that holds one can be saved.
@dataclass(init=False, unsafe_hash=True)
class Sequential:
    """Applies several `map_seq` functions, or several `map_seq_stream` functions, in order."""

    __module__ = "toolkit.datasets"

    functions: tuple[Callable[..., Any], ...]

    def __init__(self, *functions: Callable[..., Any]) -> None:
        for function in functions:
            if not callable(function):
                raise ToolkitTypeError(f"Sequential takes functions; found {function!r}.")
        self.functions = functions

    @functools.cached_property
    def _keywords(self) -> list[list[str]]:
        return [accepted_keywords(function, KEYWORDS) for function in self.functions]

    @property
    def preserves_num_seqs(self) -> bool:
        """Whether every function says that it yields as many sequences as it takes."""
        return all(getattr(function, "preserves_num_seqs", False) for function in self.functions)

    def __call__(self, value: Any, **keywords: Any) -> Any:
        tag = getattr(value, "tag", None)
        for function, names in zip(self.functions, self._keywords, strict=True):
            value = function(value, **{name: keywords[name] for name in names if name in keywords})
            if tag is not None and isinstance(value, Mapping) and not isinstance(value, Seq):
                value = Seq(tag, value)
        return value


@dataclass(unsafe_hash=True)
class LaplaceOrdering:
    """A `map_seq_stream` that sorts consecutive bins by length, up and down in turn.

    Args:
        num_seqs_per_bin: How many sequences are held in memory and sorted together.
        length_key: The key whose length counts.
    """

    __module__ = "toolkit.datasets"
    preserves_num_seqs = True

    num_seqs_per_bin: int
    length_key: str = "data"

    def __post_init__(self) -> None:
        option = "LaplaceOrdering: num_seqs_per_bin"
        self.num_seqs_per_bin = whole_number(self.num_seqs_per_bin, option, minimum=1)

    def __call__(self, seqs: Iterable[Item], **_: Any) -> Iterator[Item]:
        seqs = iter(seqs)
        for descending in itertools.cycle((False, True)):
            held = list(itertools.islice(seqs, self.num_seqs_per_bin))
            if not held:
                return
            yield from sorted(held, key=self._length, reverse=descending)

    def _length(self, seq: Mapping[str, Any]) -> int:
        if self.length_key not in seq or getattr(seq[self.length_key], "ndim", 1) == 0:
            raise DataError(
                f"LaplaceOrdering needs this key, with a time axis; found the keys {list(seq)}. "
                "Set length_key.",
                tag=getattr(seq, "tag", None),
                key=self.length_key,
            )
        return len(seq[self.length_key])


def may_vary(function: Callable[..., Any]) -> bool:
    """Whether a `map_seq` takes anything that changes with the epoch. `**_` ignores it all."""
    if isinstance(function, Sequential):
        return any(map(may_vary, function.functions))
    return any(
        each.name != "_" if each.kind is each.VAR_KEYWORD else each.name in KEYWORDS
        for each in parameters_of(function)
    )
