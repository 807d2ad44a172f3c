"""The base class of all datasets, and what counts as one."""

import functools
import inspect
import itertools
import operator
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np

from toolkit._errors import ToolkitIndexError, ToolkitKeyError, ToolkitTypeError
from toolkit._extras import require
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._options import (
    DATASET_ADAPTERS,
    adapter_for,
    warn_no_effect,
    whole_number,
    with_plain_paths,
)
from toolkit.datasets._base._run_seed import cached_for_run
from toolkit.datasets._base._spec import (
    Array,
    Indices,
    Seq,
    Spec,
    SpecsLike,
    as_labels,
    as_specs,
    ignoring,
    unwrapped,
)
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._file_rows import corpus_folder, short_names
from toolkit.datasets._core._namesakes import KnownNamesakes, Qualified, TagScope
from toolkit.datasets._core._rows import Fingerprint, Rows, Stream, iterate, measure
from toolkit.datasets._core._views import Selected, Window
from toolkit.datasets._items import BatchedItemRows, ItemRows, hide_barred
from toolkit.datasets._order import (
    Inherited,
    LengthTable,
    Order,
    OrderOption,
    SeedOffset,
    Shard,
    TagFilter,
)
from toolkit.registry import DATASETS
from toolkit.registry._api import describe_unknown, full_signature, signature_of

_REFUSED_OPTIONS = {
    "shuffle": 'write seq_ordering="random"',
    "chunking": "chunks are cut in batching, so pass it as Loader(chunking=...)",
    "min_chunk_size": "chunks are cut in batching; see Loader(chunking=...)",
    "chunking_variance": "chunks are cut in batching, all alike; see Loader(chunking=...)",
    "context_window": "let chunks overlap with Loader(chunking=...), or stack frames with window",
    "shuffle_frames_of_nseqs": "it makes a sequence depend on those read before it",
}
# With these values, or with None, RETURNN does nothing either.
_IDLE_VALUES = {
    "chunking": (0, "0", "0:0", "", (0, 0), [0, 0]),
    "min_chunk_size": (0,),
    "chunking_variance": (0,),
    "context_window": (0, 1),
    "shuffle_frames_of_nseqs": (0,),
}


class DatasetOptions(TypedDict, total=False):
    """The options that every dataset takes, as `Dataset` describes them.

    Write `**options: Unpack[DatasetOptions]` in a subclass, and type checkers know them too.
    """

    name: str | None
    seq_ordering: str | Callable[..., str]
    partition_epoch: int | None
    repeat_epoch: int | None
    fixed_random_seed: int | None
    random_seed_offset: SeedOffset
    unique_seq_tags: bool
    seq_list_filter_file: FilePath | None
    seq_order_seq_lens_file: FilePath | None
    window: int
    ignore_labels: int | Sequence[int] | None
    estimated_num_seqs: int | float | None
    cache_byte_size: int | float
    use_cache_manager: bool
    _num_shards: int | None
    _shard_index: int | None


class _NoMore(TypedDict):
    """With `**unknown: Never`, pyright would not let a subclass pass `DatasetOptions` up."""


class Dataset:
    """Sequences, and their order in each epoch. A dataset never changes.

    A sequence is one example: a mapping from key to array, with a tag that names it. `len`, `[i]`,
    `tags` and `lengths` show those that no filter bars, in storage order. A stream has none.

    To write one, define `__len__` and `__getitem__`, and pass `**options` up. An item is a dict of
    arrays, CPU tensors, lists, numbers, text, or structures such as chat messages; None is a
    missing value. It must be the same each time. Its keys, ranks, dtypes, fixed sizes and labels
    are checked as it is read, and an array is never converted. These are optional:

    - `spec`. By default the first item gives it, with axis 0 as time, or a later one where that has
      `[]` or None.
    - `tags`, which are needed before any data, so the tag of a returned `Seq` is not used. By
      default `seq-0`, `seq-1` and so on.
    - `lengths(key)`. Without it, all items are read once when an order or `max_frames` needs
      lengths.
    - `__getitems__(indices)`, for a whole batch: a list of items, or a dict of arrays, padded with
      anything beyond `lengths`. The first batch is compared with `__getitem__`.

    An epoch is ordered, and then goes through `unique_seq_tags`, `partition_epoch` and shards,
    `repeat_epoch`, and the filter. Lengths are those of "data", or else of the first key by name
    that has a time axis. The values of `seq_ordering` are:

    - "default", "reverse": as stored, and backwards.
    - "random[:K]", "random_sample[:K]": shuffled, and drawn with replacement. K full epochs share a
      seed.
    - "sorted", "sorted_reverse": by length, with ties as stored.
    - "laplace[:B[:K]]": shuffled, and cut into bins that are sorted up and down in turn. B is their
      number, 2 by default, or ".M" for bins of about M sequences.
    - "sort_bin_shuffle[:B[:K]]": sorted, and cut into bins that are shuffled. "sort_bin_shuffle_x2"
      also shuffles each bin.
    - "default_every_n:M": from M equal blocks in turn, without the last `count % M` sequences.

    A wrapper takes each dataset as an object, a dict with "class", or a function that returns one.
    Its order options act on their epochs. It hands them `random_seed_offset` and its shard, unless
    they set their own, and `fixed_random_seed` if it draws nothing itself. An option that cannot
    take effect where it stands is an error.

    Args:
        name: Names the dataset in errors and reports.
        seq_ordering: Such as "random" or "sorted", or a function of `epoch` that returns one.
        partition_epoch: Spreads one pass over the data over this many epochs.
        repeat_epoch: Repeats the order this many times in each epoch. Not with `partition_epoch`.
        fixed_random_seed: Shuffles every epoch with this seed, whatever the run's is.
        random_seed_offset: Is added to each epoch's seed: the number of the full epoch, and a hash
            of the run's seed, which is 0 for seed 0. By default `$RETURNN_RANDOM_SEED_OFFSET`, or
            0.
        unique_seq_tags: Keeps only the first sequence with each tag.
        seq_list_filter_file: Keeps only the tags in this file, which has one on each line or is a
            `.pkl` of a list. `TAG` also means each `PART::TAG`. An epoch that is left empty is an
            error.
        seq_order_seq_lens_file: A dict from tag to length, as JSON or a Python literal, to sort by.
        window: Stacks this many neighbouring frames of "data", with zeros at the ends. An even
            number grows by one.
        ignore_labels: Values such as -100 that pass the check of labels against `num_classes`. Set
            it on the dataset that makes the labels.
        estimated_num_seqs: RETURNN's; has no effect.
        cache_byte_size: RETURNN's; has no effect. See `CachedDataset`.
        use_cache_manager: RETURNN's; has no effect.
        _num_shards: Cuts each epoch into this many shards, which may differ in size by one. To
            train on several ranks, let the `Loader` shard.
        _shard_index: The shard to keep, from 0.
    """

    # Private names are long, so that a user's subclass does not take them by accident.

    # RETURNN options that this class does not take, each with the reason or the way out.
    _refused_options: ClassVar[Mapping[str, str]] = _REFUSED_OPTIONS
    # Values of `seq_ordering` that only this class knows.
    _own_orderings: ClassVar[tuple[str, ...]] = ()
    # Set where epochs do not go through `__getitem__`, so that overriding it would do nothing.
    _instead_of_getitem: ClassVar[str | None] = None
    # All sequences in storage order. The toolkit's sources assign theirs in `__init__`.
    _corpus: Rows
    _declared_spec: Mapping[str, Spec] | None = None
    _declared_tags: Sequence[str] | None = None
    _has_sliding_windows = False
    _frame_window = Window(1, "")
    _corpus_folder: str | None = None
    # A source that makes its own spec passes it through `ignoring` with these.
    _ignore_labels: tuple[int, ...] = ()

    seq_ordering = OrderOption[str | Callable[..., str]]()
    partition_epoch = OrderOption[int]()
    repeat_epoch = OrderOption[int]()
    fixed_random_seed = OrderOption[int | None]()
    random_seed_offset = OrderOption[SeedOffset]()
    unique_seq_tags = OrderOption[bool]()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherited = [vars(base).get("_refused_options", {}) for base in reversed(cls.__mro__)]
        cls._refused_options = {key: why for table in inherited for key, why in table.items()}

    def __init__(
        self,
        *,
        name: str | None = None,
        seq_ordering: str | Callable[..., str] = "default",
        partition_epoch: int | None = None,
        repeat_epoch: int | None = None,
        fixed_random_seed: int | None = None,
        random_seed_offset: SeedOffset = None,
        unique_seq_tags: bool = False,
        seq_list_filter_file: FilePath | None = None,
        seq_order_seq_lens_file: FilePath | None = None,
        window: int = 1,
        ignore_labels: int | Sequence[int] | None = None,
        estimated_num_seqs: int | float | None = None,
        cache_byte_size: int | float = 0,
        use_cache_manager: bool = False,
        _num_shards: int | None = None,
        _shard_index: int | None = None,
        **unknown: Unpack[_NoMore],
    ) -> None:
        if name is not None:
            self.name = name
        name = self.name
        if refused := [key for key, one in unknown.items() if not self._is_idle_option(key, one)]:
            signature = full_signature(type(self))
            known = list(signature.parameters) if signature else []
            faults = " ".join(describe_unknown(type(self), key, known) for key in refused)
            raise ToolkitTypeError(f"Cannot build {type(self).__name__!r}. {faults}")
        if self._instead_of_getitem and self._overrides("__getitem__"):
            raise ToolkitTypeError(
                f"Dataset {name!r} defines __getitem__, which its epochs would not call. "
                f"{self._instead_of_getitem}"
            )
        self._order_options = Order(
            name,
            seq_ordering,
            1 if partition_epoch is None else partition_epoch,
            1 if repeat_epoch is None else repeat_epoch,
            fixed_random_seed,
            random_seed_offset,
            unique_seq_tags,
            TagFilter(seq_list_filter_file, name) if seq_list_filter_file else None,
            LengthTable(seq_order_seq_lens_file, name) if seq_order_seq_lens_file else None,
            Shard.from_options(_shard_index, _num_shards, name),
        )
        self._frame_window = Window(whole_number(window, "window", dataset=name, minimum=1), name)
        self._ignore_labels = as_labels(ignore_labels, f"Dataset {name!r}: ignore_labels")
        self._corpus_folder = corpus_folder()
        self._order_options.check(self._own_orderings)
        if seq_list_filter_file and self._reads_itself:
            hide_barred(self)
        if estimated_num_seqs is not None:
            self._warn_no_effect("estimated_num_seqs", "counts are exact, or unknown")
        self._warn_if_set(
            "to keep data in memory, use CachedDataset", cache_byte_size=cache_byte_size
        )
        self._warn_if_set("files are read where they are", use_cache_manager=use_cache_manager)

    @classmethod
    def _check_option(cls, key: str, value: Any) -> None:
        """Refuse a value that `__init__` would, for a config's check, which builds nothing."""
        if key == "seq_ordering":
            Order(cls.__name__, value).check(cls._own_orderings)
        elif value is not None and key in ("partition_epoch", "repeat_epoch", "window"):
            whole_number(value, key, dataset=cls.__name__, minimum=1)

    @classmethod
    def _is_idle_option(cls, key: str, value: object) -> bool:
        """Whether it is one of the refused options, with a value that asks for nothing."""
        is_plain = isinstance(value, int | float | str | tuple | list)
        is_idle = is_plain and value in _IDLE_VALUES.get(key, ())
        return key in cls._refused_options and (value is None or is_idle)

    @functools.cached_property
    def name(self) -> str:
        """Names the dataset in errors and reports."""
        return type(self).__name__

    @property
    def spec(self) -> Mapping[str, Spec]:
        """The type of each key."""
        return self._frame_window.spec(self._unwindowed_spec())

    @spec.setter
    def spec(self, spec: SpecsLike | None) -> None:
        who = f"The spec of dataset {self.name!r}"
        self._declared_spec = None if spec is None else as_specs(spec, who=who)

    @property
    def tags(self) -> Sequence[str]:
        """Every sequence's tag, in storage order."""
        if self._declared_tags is not None:
            return self._declared_tags
        own = self._reads_itself
        rows = self._with_unique_tags(self._corpus_with_overrides) if own else self._indexed_rows
        return rows.tags(np.arange(len(self)))

    @tags.setter
    def tags(self, tags: Sequence[str] | None) -> None:
        self._declared_tags = tags

    def lengths(self, key: str) -> Indices:
        """Return every sequence's length in `key`, in storage order."""
        rows = self._corpus_with_overrides if self._reads_itself else self._indexed_rows
        self._spec_of(key)
        if isinstance(rows, ItemRows) and self._overrides("__getitem__"):
            return rows.measured_lengths(key).copy()  # A subclass's `lengths` may fall back on it.
        return rows.lengths(key).copy() if rows.exact_lengths else measure(rows)[key]

    def epoch(self, n: int) -> Iterator[Seq]:
        """Yield the sequences of epoch `n`, counted from 1."""
        return (unwrapped(seq) for seq, _ in iterate(self._epoch(n)))

    def __len__(self) -> int:
        return len(self._require_corpus() if self._reads_itself else self._indexed_rows)

    def __bool__(self) -> bool:
        try:
            return len(self) > 0
        except ToolkitTypeError:  # A stream has no length, which must not break `if dataset:`.
            return True

    def __getitem__(self, index: int) -> Mapping[str, Array]:
        self._check_reading()
        # A subclass that calls this from its own `__getitem__` gets the corpus as it is stored.
        rows = self._require_corpus() if self._reads_itself else self._indexed_rows
        if not self._overrides("__getitem__"):
            rows = self._frame_window.rows(rows)
        if not -len(rows) <= operator.index(index) < len(rows):
            raise ToolkitIndexError(
                f"Dataset {self.name!r} has {len(rows)} sequences, so none at index {index}."
            )
        index = operator.index(index) % len(rows)
        return unwrapped(Seq(rows.tags(np.array([index]))[0], rows.read(index)))

    def __iter__(self) -> Iterator[Mapping[str, Array]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind}>" if self.name == kind else f"<{kind} {self.name!r}>"

    # What the loader and wrappers call.

    def _check_reading(self) -> None:
        """Raise if what the program has done since it built this dataset forbids its use."""

    def _epoch(self, n: int, parent: Inherited | None = None) -> Rows | Stream:
        """Return epoch `n`: a pure function of the options and `n`."""
        n = whole_number(n, "the epoch, which is counted from 1,", dataset=self.name, minimum=1)
        order = self._order_options.under(parent or Inherited())
        return self._frame_window.epoch(self._arrange_epoch(n, order))

    def _stored_rows(self, epoch: int = 1, parent: Inherited | None = None) -> Rows:
        """Return the sequences that no filter bars, in storage order, with `epoch`'s draws."""
        order = self._order_options.under(parent or Inherited())
        return self._frame_window.rows(self._as_listed(self._rows_in_epoch(epoch, order)))

    def _stored_rows_if_any(self) -> Rows | None:
        """Like `_stored_rows`, but None for a dataset that can only be read in order."""
        try:
            return self._stored_rows()
        except ToolkitTypeError:
            return None

    @property
    def _num_shards(self) -> int:
        """Into how many shards this dataset, or one that it wraps, cuts each epoch."""
        return self._order_options.shard.total

    @property
    def _varies_by_epoch(self) -> bool:
        """Whether a sequence's arrays may differ from one epoch to the next."""
        order = self._order_options
        return self._rows_in_epoch(1, order) is not self._rows_in_epoch(2, order)

    @property
    def _draws(self) -> bool:
        """Whether the seed decides more than a `seq_ordering`, as for an augmentation."""
        return self._varies_by_epoch

    @property
    def _epochs_per_pass(self) -> int:
        """Over how many epochs `partition_epoch`, here or in what this wraps, spreads the data."""
        return self._order_options.partition_epoch

    def _spec_of(self, key: str) -> Spec:
        if key not in (spec := self.spec):
            raise ToolkitKeyError(
                f"Dataset {self.name!r} has no key {key!r}; it has {list(spec)}."
                f"{did_you_mean(key, spec)}"
            )
        return spec[key]

    def _fingerprint(self) -> Fingerprint:
        """Return a flat JSON dict that changes with the data or its order. Reads no data."""
        keys = ", ".join(f"{key}: {spec}" for key, spec in sorted(self.spec.items()))
        options = self._order_options.fingerprint(draws=self._draws)
        return {"class": type(self).__name__, "keys": keys, **options, **self._data_fingerprint()}

    # What the toolkit's own classes override.

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        """Return the arguments with which `toolkit data` opens `paths`; None to decline them."""
        return {next(iter(signature_of(cls).parameters)): paths}

    def _unwindowed_spec(self) -> Mapping[str, Spec]:
        return ignoring(self._ignore_labels, self._declared_spec or self._own_types())

    def _own_types(self) -> Mapping[str, Spec]:
        """Return each key's type, unless the user declares them."""
        return self._corpus_with_overrides.spec

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        """Return the corpus as `epoch` sees it. Only its arrays may depend on the epoch."""
        return self._corpus_with_overrides

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        rows = self._with_unique_tags(self._rows_in_epoch(epoch, order))
        return self._filter_epoch(order.select(rows, epoch, self._order_memo), epoch)

    def _tag_scopes(self) -> Sequence[tuple[str, int]]:
        """Return each file with its number of sequences, if two files may have the same tag."""
        return ()

    def _go_on_as(self, saved: Mapping[str, Any]) -> bool:
        """Take on the earlier order of a fingerprint from a loader's state. Say if it differs."""
        return False

    def _tag_prefixes(self) -> list[str]:
        """Return the names of the files or datasets in it that may stand before a tag."""
        return [scope.name for scope in self._file_parts[0]] if self._file_parts else []

    def _filter_epoch(self, rows: Selected, epoch: int) -> Selected:
        return rows

    def _data_fingerprint(self) -> Fingerprint:
        return self._corpus_with_overrides.fingerprint()

    def _require_corpus(self) -> Rows:
        corpus = getattr(self, "_corpus", None)
        if not isinstance(corpus, Rows):
            raise ToolkitTypeError(
                f"Dataset {self.name!r} must define both __len__ and __getitem__. "
                "For an unknown or infinite number of sequences, subclass GeneratingDataset."
            )
        return corpus

    def _warn_no_effect(self, option: str, reason: str) -> None:
        warn_no_effect(option, reason, dataset=self.name)

    def _warn_if_set(self, reason: str, **options: object) -> None:
        for option in filter(options.get, options):
            self._warn_no_effect(option, reason)

    def _no_random_access(self, why: str, advice: str = "") -> ToolkitTypeError:
        return ToolkitTypeError(
            f"Dataset {self.name!r} {why}, so it has no length and no access by index or tag. "
            f"Use .epoch(n){advice}."
        )

    def _with_unique_tags(self, rows: Rows) -> Rows:
        return Qualified(rows, *self._file_parts) if self._file_parts else rows

    def _as_listed(self, rows: Rows) -> Rows:
        rows = self._with_unique_tags(rows)
        return rows if self._listed is None else Selected(rows, self._listed, self._listed)

    @cached_for_run
    def _file_parts(self) -> tuple[list[TagScope], list[int], Indices | None] | None:
        # With `unique_seq_tags`, equal tags are said to be one sequence.
        if self._order_options.is_of_old_run or self.unique_seq_tags:
            return None
        if len(scopes := self._tag_scopes()) < 2:
            return None
        files, counts = zip(*scopes, strict=True)
        names = short_names(files, self._corpus_folder)
        starts = [0, *itertools.accumulate(counts[:-1])]
        if len(set(names)) < len(names):  # A file is listed twice.
            names = [str(number) for number in range(len(names))]
        corpus, subset = self._require_corpus(), None
        if len(corpus) != len(self._corpus_with_overrides):  # A subclass has other sequences.
            return None
        if isinstance(corpus, Selected):  # The scopes are those of what it is a subset of.
            subset, corpus = corpus.indices, corpus.source
        namesakes = KnownNamesakes(names, corpus, starts)
        return [TagScope(name, namesakes) for name in names], starts, subset

    @cached_for_run
    def _listed(self) -> Indices | None:
        """The sequences that `seq_list_filter_file` keeps; None without one."""
        order = self._order_options
        if order.tag_filter is None or order.is_of_old_run:  # There it held only for epochs.
            return None
        rows = self._with_unique_tags(self._corpus_with_overrides)
        return np.flatnonzero(order.listed(rows, np.arange(len(rows)), {}, "the dataset"))

    @cached_for_run
    def _indexed_rows(self) -> Rows:
        """What `len`, `[i]`, `tags` and `lengths` show."""
        return self._as_listed(self._require_corpus())

    @cached_for_run
    def _order_memo(self) -> dict[str, Array]:
        return {}

    # A user's subclass is first read when it is first used, so after all of its `__init__`.

    @functools.cached_property
    def _order_options(self) -> Order:
        return Order(self.name)

    @functools.cached_property
    def _memos(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What `cached_for_run` keeps: for any other run, and for an old one."""
        return {}, {}

    @functools.cached_property
    def _reads_itself(self) -> bool:
        return any(map(self._overrides, ("__len__", "__getitem__")))

    @cached_for_run
    def _corpus_with_overrides(self) -> Rows:
        """`_corpus` or, if a subclass defines `__getitem__`, the sequences that it gives."""
        if not self._overrides("__getitem__"):
            return self._require_corpus()
        tags = self.tags if self._overrides("tags") else self._declared_tags
        if tags is None and isinstance(corpus := vars(self).get("_corpus"), Rows):
            tags = corpus.tags(np.arange(len(corpus))) if len(corpus) == len(self) else None
        fetch_batch = self._batch_method()
        make = functools.partial(BatchedItemRows, fetch_batch) if fetch_batch else ItemRows
        return make(
            self.__getitem__,
            len(self),
            dataset=self.name,
            spec=self._own_spec(),
            tags=tags,
            known_lengths=self.lengths if self._overrides("lengths") else None,
        )

    def _batch_method(self) -> Callable[[Indices], object] | None:
        """Return `__getitems__`, unless it knows nothing of a subclass's newer `__getitem__`."""
        nearest = next(
            vars(kind)
            for kind in type(self).__mro__
            if {"__getitem__", "__getitems__"} & set(vars(kind))
        )
        return getattr(self, "__getitems__") if "__getitems__" in nearest else None  # noqa: B009

    def _own_spec(self) -> Mapping[str, Spec] | None:
        spec = self.spec if self._overrides("spec") else self._declared_spec
        who = f"The spec of dataset {self.name!r}"
        return spec and ignoring(self._ignore_labels, as_specs(spec, who=who))

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Dataset, name)


# What is accepted wherever a dataset is expected.
DatasetLike = Dataset | Mapping[str, Any] | Callable[[], Dataset | Mapping[str, Any]]


def as_dataset(dataset: DatasetLike) -> Dataset:
    """Accept a dataset, a `{"class": ...}` dict for one, or a function that returns either."""
    found: object = dataset
    if isinstance(dataset, Mapping):
        found = DATASETS.build(with_plain_paths(dataset))
    if isinstance(found, Dataset):
        return found
    if isinstance(found, Mapping):
        return as_dataset(found)
    if inspect.isroutine(found) or isinstance(found, functools.partial):
        return as_dataset(found())
    if adopt := adapter_for(found, DATASET_ADAPTERS):
        return as_dataset(adopt(found))
    advice = ""
    if isinstance(found, str):
        advice = " A string is never evaluated: write the dict itself."
    elif hasattr(type(found), "__getitem__"):
        advice = " Wrap it: MapDataset(source)."
    kind = type(found).__name__
    if kind == "Dataset":
        kind = f"{type(found).__module__}.{kind}"
    raise ToolkitTypeError(f"Expected a Dataset or a dict with a 'class'; found a {kind}.{advice}")


def to_returnn(dataset: DatasetLike) -> dict[str, Any]:
    """Describe a dataset for RETURNN's training, as in `train = to_returnn(AudioDataset(...))`.

    Set order options on the dataset: the config's `batching` and the sorting of `dev` do not reach
    it. Where RETURNN shards over ranks or workers, each takes every nth sequence. Where it gives
    each rank another `random_seed_offset`, leave that unset.
    """
    require("returnn", purpose="to_returnn")
    kind = pkgutil.resolve_name("toolkit._integrations._returnn_training:ToolkitDataset")
    return {"class": kind, "dataset": dataset}
