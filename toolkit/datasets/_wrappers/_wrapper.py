"""What wrappers share: building and ordering children, finding their tags, mapping their keys."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import numpy as np

from toolkit._errors import (
    ToolkitError,
    ToolkitKeyError,
    ToolkitTypeError,
    ToolkitValueError,
    add_note,
    warn,
)
from toolkit._generators import OwnGenerators
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._progress import progress
from toolkit.datasets._base._run_seed import cached_for_run
from toolkit.datasets._base._spec import Array, Indices, PythonValues, Spec
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._checks import renumber
from toolkit.datasets._core._rows import Fingerprint, Padded, Rows, Stream, fill_padding
from toolkit.datasets._core._tags import MISSING, TagIndex
from toolkit.datasets._core._views import View
from toolkit.datasets._dataset import Dataset, DatasetLike, as_dataset
from toolkit.datasets._order import Inherited, Order

TYPES_ARE_GIVEN = "each key has the type that its dataset gives it"
NO_LABEL = -100  # What the losses of PyTorch and transformers skip.
_ABSENT = {"i": NO_LABEL, "f": np.nan, "c": np.nan, "O": None}
_ROWS_PER_STEP = 256
_MOST_LONE_CLASSES = 20
_DECIDE_AN_EPOCH = ("seq_ordering", "partition_epoch", "repeat_epoch", "unique_seq_tags")


class Wrapper(Dataset):
    """A dataset of other datasets. A subclass defines `_own_types` and `_rows_in_epoch`."""

    _instead_of_getitem = "To change its sequences, wrap it in a PostprocessingDataset."
    _children: Mapping[str, Dataset]

    @cached_for_run
    def _corpus(self) -> Rows:
        return self._rows_in_epoch(1, self._order_options)

    @property
    def _ordering_children(self) -> Iterable[Dataset]:
        """The children whose own epochs are used, not only their stored sequences."""
        return self._children.values()

    @property
    def _num_shards(self) -> int:
        return max([super()._num_shards, *(child._num_shards for child in self._ordering_children)])

    @property
    def _varies_by_epoch(self) -> bool:
        return any(child._varies_by_epoch for child in self._children.values())

    @property
    def _epochs_per_pass(self) -> int:
        # Where children differ, going on to the end of one would repeat another.
        counts = {child._epochs_per_pass for child in self._ordering_children}
        return max(counts) if len(counts) == 1 and counts != {1} else super()._epochs_per_pass

    @property
    def _draws(self) -> bool:
        return False  # Each child says for itself whether the seed matters.

    def _fingerprint(self) -> Fingerprint:
        # A state that version 0.2 saved has these options too, but with another order.
        changed = [] if self._order_options.is_of_old_run else self._options_idle_in_old_runs()
        return super()._fingerprint() | ({"options in effect": str(changed)} if changed else {})

    def _options_idle_in_old_runs(self) -> list[str]:
        return self._order_options.given()

    def _check_reading(self) -> None:
        for child in self._children.values():
            child._check_reading()

    def _data_fingerprint(self) -> Fingerprint:
        return {
            f"{label}.{field}": value
            for label, child in self._children.items()
            for field, value in child._fingerprint().items()
        }

    def _go_on_as(self, saved: Mapping[str, Any]) -> bool:
        has_changed = False
        for label, child in self._children.items():
            own = (field for field in saved if field.startswith(f"{label}."))
            has_changed |= child._go_on_as({field[len(label) + 1 :]: saved[field] for field in own})
        return has_changed

    def _origins_of(self, key: str) -> list[tuple[Dataset, str]]:
        """Return the children that a key's values come from, each with its own name for it."""
        spec = self.spec[key]
        return [
            (child, key)
            for child in self._children.values()
            if key in child.spec and child.spec[key].num_classes == spec.num_classes
        ]

    def _build_child(self, label: str, child: DatasetLike) -> Dataset:
        try:
            return as_dataset(child)
        except Exception as error:
            add_note(error, f"While building {label!r}, a part of dataset {self.name!r}")
            raise

    def _wrap(self, child: DatasetLike) -> Dataset:
        self._children = {"dataset": self._build_child("dataset", child)}
        return self._children["dataset"]

    def _build_named(
        self, datasets: Mapping[str, DatasetLike], used: Collection[str]
    ) -> dict[str, Dataset]:
        if not isinstance(datasets, Mapping):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: datasets must be a dict from name to dataset; "
                f"found a {type(datasets).__name__}."
            )
        for label in used:
            if label not in datasets:
                raise ToolkitKeyError(
                    f"Dataset {self.name!r}: {label!r} is not among its datasets "
                    f"{list(datasets)}.{did_you_mean(label, datasets)}"
                )
        return {label: self._build_child(label, datasets[label]) for label in sorted(set(used))}

    def _stored_in(self, label: str, epoch: int, order: Order) -> Rows:
        return self._children[label]._stored_rows(epoch, order.handed_down(shard=False))

    def _child_spec(self, label: str, key: str, option: str) -> Spec:
        spec = self._children[label].spec
        if key not in spec:
            raise DataError(
                f"{option} expects this key in {label!r}, which has only {list(spec)}."
                f"{did_you_mean(key, spec)}",
                dataset=self.name,
                key=key,
            )
        return spec[key]

    def _ordered(
        self,
        epoch: int,
        order: Order,
        read: Callable[[int, Inherited], Rows | Stream],
        *,
        draws: bool = False,
    ) -> Rows | Stream:
        """Return the children's epoch, which `read` gives, after this dataset's own order options.

        With `draws`, a `fixed_random_seed` is for this dataset's own draws, and not handed on.
        """
        handed = order.handed_down(shard=True, fixed_seed=not draws)
        if order.is_of_old_run or not set(order.given()) - {"fixed_random_seed"}:
            return read(epoch, handed)
        if order.partition_epoch > 1 and any(
            child._epochs_per_pass > 1 for child in self._ordering_children
        ):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected partition_epoch either here or on the datasets "
                "inside, found it on both. Remove one of them."
            )
        # All parts are cut from one order of the children, or they would not cover the data.
        full_epoch = (epoch - 1) // order.partition_epoch + 1
        whole = read(full_epoch, handed._replace(shard=None))
        if isinstance(whole, Stream) and handed.shard:  # It cannot be cut, so it shards itself.
            whole = read(full_epoch, handed)
        return order.arrange(whole, epoch)

    def _refuse_order_of(self, label: str, in_effect: Mapping[str, object], advice: str) -> None:
        """For a child whose sequences are looked up by tag, so that its own epochs are not read."""
        for option, value in stated_order(self._children[label]).items():
            is_overridden = option == "seq_ordering" and option in in_effect
            if not is_overridden and in_effect.get(option) != value:
                raise ToolkitValueError(
                    f"Dataset {self.name!r} looks up the sequences of {label!r} by tag, so "
                    f"{option}={value!r} cannot take effect there. {advice}"
                )


def as_pair(given: object) -> tuple[str, str] | None:
    """Read one side of a `data_map`: the name of a dataset, and its key."""
    match given:
        case str(label), str(key):
            return label, key
    return None


def descendants(dataset: Dataset, *, ordering: bool = False) -> Iterator[Dataset]:
    """Yield a dataset and all that it wraps, or with `ordering`, all that shape its order."""
    yield dataset
    if isinstance(dataset, Wrapper):
        for child in dataset._ordering_children if ordering else dataset._children.values():
            yield from descendants(child, ordering=ordering)


def own_order(dataset: Dataset) -> dict[str, object]:
    """Return those of a dataset's options that decide which sequences an epoch has, and when."""
    order = dataset._order_options
    stated = {name: getattr(order, name) for name in order.given() if name in _DECIDE_AN_EPOCH}
    return stated | ({"_num_shards": order.shard.total} if order.shard.total > 1 else {})


def stated_order(dataset: Dataset) -> dict[str, object]:
    inside = descendants(dataset, ordering=True)
    return {name: value for each in inside for name, value in own_order(each).items()}


def has_filter(dataset: Dataset) -> bool:
    return any(each._order_options.tag_filter for each in descendants(dataset))


def barred(dataset: Dataset, tags: Array) -> Array:
    found = np.zeros(len(tags), bool)
    for each in descendants(dataset):
        if (listed := each._order_options.tag_filter) and not each._order_options.is_of_old_run:
            found |= ~listed.has(tags)
    return found


def values_of(
    dataset: Dataset, rows: Rows, key: str, option: str
) -> tuple[list[str | None], Indices]:
    """Return the values that a key has in a dataset's `rows`, and which of them each row has.

    They are text, or None where missing, so that 7, 7.0 and a class named "7" are one value.
    """
    try:
        spec = dataset._spec_of(key)
    except ToolkitKeyError as error:
        add_note(error, f"It is the key that `{option}` names")
        raise
    found: dict[str | None, int] = {}
    numbers = np.empty(len(rows), np.int64)
    blank = {key: "" if spec.dtype.hasobject else 0}
    with OwnGenerators(0), progress(f"Reading {key!r} of {dataset.name}", len(rows)) as tick:
        for start in range(0, len(rows), _ROWS_PER_STEP):
            indices = np.arange(start, min(start + _ROWS_PER_STEP, len(rows)))
            values, lengths = rows.gather(indices, blank)[key]
            each = map(getitem, values, map(slice, lengths)) if spec.has_time else values.tolist()
            texts = (_as_text(value, spec) for value in each)
            numbers[indices] = [found.setdefault(text, len(found)) for text in texts]
            tick(len(indices))
    return list(found), numbers


def _as_text(value: Any, spec: Spec) -> str | None:
    if isinstance(value, np.ndarray | list):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if len(items) == 1:
            return _as_text(items[0], spec)
        return hashlib.sha256(ascii(items).encode()).hexdigest()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if spec.labels and isinstance(value, int) and 0 <= value < len(spec.labels):
        return spec.labels[value]  # Its number changes when a class is added.
    is_missing = value is None or value != value or value in spec.ignore_labels
    return None if is_missing else str(value).strip() or None


def classes_of(dataset: Dataset, rows: Rows, key: str, option: str) -> Indices:
    """Number the rows' classes in the order of their names. Those without one count as a class."""
    values, numbers = values_of(dataset, rows, key, option)
    if len(values) > max(0.9 * len(rows), _MOST_LONE_CLASSES):
        raise DataError(
            f"`{option}` needs classes, but this key has {len(values)} values in {len(rows)} "
            "sequences. Cut a measurement into bins first.",
            dataset=dataset.name,
            key=key,
        )
    spellings: dict[str, str] = {}
    for value in filter(None, () if dataset.spec[key].labels else values):
        if (other := spellings.setdefault(value.casefold(), value)) != value:
            raise DataError(
                f"`{option}` has found the classes {other!r} and {value!r}. Spell them alike or, "
                "if they are two, name all classes in the `labels` of this key's Spec.",
                dataset=dataset.name,
                key=key,
            )
    ranks: Indices = np.argsort(np.argsort(np.array([value or "" for value in values], object)))
    return ranks[numbers]


@dataclass(eq=False, repr=False)
class Lookup:
    """Tags that a wrapper needs to find, and the error for those that are not there.

    Attributes:
        source: A child, whose tags are read at first use, or a list of tags.
        called: Names them in an error, which is about `dataset` and `file`.
        takes_last: Of equal tags the last is found, which is otherwise an error.
    """

    source: Dataset | Array
    called: str
    dataset: str
    file: FilePath | None = None
    takes_last: bool = False

    @functools.cached_property
    def tags(self) -> Array:
        if not isinstance(self.source, Dataset):
            return self.source
        try:
            return self.source._stored_rows().tag_array()
        except ToolkitError as error:
            add_note(error, f"Dataset {self.dataset!r} needs to look up tags in {self.called}")
            raise

    @functools.cached_property
    def index(self) -> TagIndex:
        return TagIndex(self.tags)

    def find(self, wanted: Array, asker: str) -> Indices:
        """Return where each tag is. `asker` names where the tags come from."""
        place: dict[str, Any] = {"dataset": self.dataset, "file": self.file}
        found = self.index.require(wanted, of=asker, within=self.called, **place)
        if not self.takes_last and len(twice := wanted[self.index.repeated[found]]):
            problem = (
                f"{self.called} has several sequences with this tag, so it is not clear which one "
                f"{asker} means. Give each a tag of its own. For files that each count from 0, "
                "join them pair by pair, and put the joins into a ConcatDataset."
            )
            raise DataError(problem, tag=twice[0].decode(), **place)
        return found

    def is_barred(self, wanted: Array) -> Array:
        """Say which tags are not there because a filter of the child leaves them out."""
        if not isinstance(self.source, Dataset) or not has_filter(self.source):
            return np.zeros(len(wanted), bool)
        return np.asarray((self.index.find(wanted) == MISSING) & barred(self.source, wanted))


def MultiProcDataset(
    dataset: DatasetLike,
    num_workers: int = 1,
    buffer_size: int | None = None,
    sharding_method: str = "seq_order",
    **options: Any,
) -> Dataset:
    """Gives `dataset` itself, so that RETURNN's configs open. See `Loader(num_workers=...)`.

    Args:
        dataset: If it is a dict, it gets those of the other options that it does not set.
        num_workers: Has no effect.
        buffer_size: Has no effect.
        sharding_method: Has no effect.
    """
    if isinstance(dataset, Mapping):
        dataset = {**options, **dataset}
    elif unused := sorted(options.keys() - {"name"}):
        raise ToolkitTypeError(
            f"MultiProcDataset cannot hand {unused} to a dataset that is built already. Set the "
            "options on that dataset."
        )
    warn(
        "MultiProcDataset gives the data of the dataset inside it, and starts no processes. "
        f"Loader(num_workers={num_workers}) does that job."
    )
    return as_dataset(dataset)


@dataclass(frozen=True)
class KeyMap:
    """How one child's keys become those of `spec`.

    Attributes:
        names: The child's own name for each key that it has. The others are absent.
        tables: For a key whose classes get other numbers, the table for `renumber`.
        fills_zeros: For old runs, in which an absent value was zero or "".
    """

    spec: Mapping[str, Spec]
    names: Mapping[str, str]
    tables: Mapping[str, Array | None] = field(default_factory=dict)
    fills_zeros: bool = False

    def rows(self, source: Rows) -> Rows:
        return source if self._is_idle(source.spec) else _Rekeyed(source, self)

    def epoch(self, source: Rows | Stream) -> Rows | Stream:
        if isinstance(source, Rows):
            return self.rows(source)
        return source if self._is_idle(source.spec) else source.map(self.apply, self.spec)

    def apply(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        result, taken = {}, set()
        for key in self.spec:
            if (own := self.names.get(key)) is None:
                result[key] = self.absent(key)
            else:
                result[key] = self.convert(key, arrays[own].copy() if own in taken else arrays[own])
                taken.add(own)
        return result

    def convert(self, key: str, values: Array) -> Array:
        values, table = values.astype(self.spec[key].dtype, copy=False), self.tables.get(key)
        return values if table is None else renumber(values, table)

    def absent(self, key: str, *leading: int) -> Array:
        """No frames. A key without a time axis cannot be empty, so it gets no real value."""
        spec = self.spec[key]
        shape, kind = (*leading, *(size or 0 for size in spec.shape)), spec.dtype.kind
        if self.fills_zeros or spec.has_time:
            return np.full(shape, "" if kind == "O" else 0, spec.dtype)
        values = np.full(shape, _ABSENT.get(kind), spec.dtype)
        return values.view(PythonValues) if kind == "O" and not leading else values

    def converted_keys(self, source: Mapping[str, Spec]) -> set[str]:
        return {
            key
            for key, own in self.names.items()
            if self.tables.get(key) is not None or self.spec[key].dtype != source[own].dtype
        }

    def only_picks(self, source: Mapping[str, Spec]) -> bool:
        keeps_names = all(self.names.get(key) == key for key in self.spec)
        return keeps_names and not self.converted_keys(source)

    def _is_idle(self, source: Mapping[str, Spec]) -> bool:
        return len(source) == len(self.spec) and self.only_picks(source)


class _Rekeyed(View):
    def __init__(self, source: Rows, keys: KeyMap) -> None:
        super().__init__(source, keys.spec)
        self._keys = keys
        self._converted = keys.converted_keys(source.spec)
        self._only_picks = keys.only_picks(source.spec)

    def read(self, index: int) -> dict[str, Array]:
        return self._keys.apply(self.source.read(index))

    def lengths(self, key: str) -> Indices:
        if key in self._keys.names:
            return self.source.lengths(self._keys.names[key])
        return np.full(len(self), 0 if self.spec[key].has_time else 1)

    def unwrapped(self, indices: Indices) -> tuple[Rows, Indices]:
        return self.source.unwrapped(indices) if self._only_picks else (self, indices)

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        if self._only_picks:
            return self.source.gather(indices, pad_values)
        names, padded = self._keys.names, dict[str, Padded]()
        # The pad value may not fit the source's dtype, and must not be renumbered.
        pads = {key: 0 if key in self._converted else pad_values[key] for key in pad_values}
        # A key that is taken twice is fetched twice, as its padding may differ.
        while now := {names[key]: key for key in pads if key in names and key not in padded}:
            got = self.source.gather(indices, {own: pads[key] for own, key in now.items()})
            padded |= {key: got[own] for own, key in now.items()}
        for key in self._converted.intersection(padded):
            padded[key] = Padded(self._keys.convert(key, padded[key].values), padded[key].lengths)
            if self.spec[key].has_time:
                fill_padding(*padded[key], pad_values[key])
        for key in pads.keys() - padded.keys():
            lengths = np.full(len(indices), 0 if self.spec[key].has_time else 1)
            padded[key] = Padded(self._keys.absent(key, len(indices)), lengths)
        return {key: padded[key] for key in pad_values}
