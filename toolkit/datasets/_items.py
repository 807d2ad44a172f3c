"""Reading a user's own dataset, which gives one item or a whole batch at a time."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit._errors import add_note
from toolkit.datasets._base._errors import DataError, note_tag
from toolkit.datasets._base._spec import Array, Indices, Spec, describe, ignoring
from toolkit.datasets._core._checks import (
    PlainCopier,
    check_seq,
    empty_lists,
    infer_spec,
    labels_fit,
    owned,
)
from toolkit.datasets._core._rows import (
    Fingerprint,
    Numbering,
    Padded,
    Rows,
    digest,
    fill_padding,
    measure,
    pad_keys,
    sort_key,
    tags_fingerprint,
)

_ITEMS_ASKED_FOR_A_TYPE = 500


def fetch_item(fetch: Callable[[int], object], index: int, tag: str, dataset: str) -> object:
    """Call a user's code. What it raises passes as itself, with a note."""
    try:
        return fetch(index)
    except Exception as error:
        add_note(error, f"While reading sequence {tag!r} (index {index}) of dataset {dataset!r}")
        note_tag(error, tag)
        raise


def check_item(item: object, spec: Mapping[str, Spec], tag: str, dataset: str) -> dict[str, Array]:
    return owned(check_seq(item, spec, dataset=dataset, tag=tag, origin="source"))


def infer_from_items(
    fetch: Callable[[int], object],
    count: int | None,
    first_tag: str,
    dataset: str,
    asked: int = _ITEMS_ASKED_FOR_A_TYPE,
) -> tuple[dict[str, Spec], set[str]]:
    """Return the first item's types, or where it has `[]`, a later one's; and keys still open."""
    first = fetch_item(fetch, 0, first_tag, dataset)
    spec = infer_spec(first, dataset=dataset, tag=first_tag, origin="source")
    untyped, count = empty_lists(first), asked if count is None else count
    for index in itertools.chain(
        range(1, min(count, asked)), range(asked, count, count // asked + 1)
    ):
        if not untyped:
            break
        with contextlib.suppress(Exception):  # A bad item is reported when its turn comes.
            item: Any = fetch(index)
            for key in untyped - empty_lists(item):
                spec |= infer_spec({key: item[key]}, dataset=dataset, tag="", origin="source")
                untyped.remove(key)
    return spec, untyped


class ItemRows(Rows):
    """Checks every item against `spec`, which the first item gives unless it is declared.

    Tags are `seq-I` unless they are declared. Lengths come from `known_lengths` where that gives
    them, and otherwise from reading everything, once, when they are first asked for.
    """

    def __init__(
        self,
        fetch: Callable[[int], object],
        count: int,
        *,
        dataset: str,
        spec: Mapping[str, Spec] | None = None,
        tags: Sequence[str] | None = None,
        known_lengths: Callable[[str], Any] | None = None,
        ignore_labels: Sequence[int] = (),
    ) -> None:
        self._fetch = fetch
        self._count = count
        self._dataset = dataset
        self._tags = None if tags is None else self._checked_tags(tags)
        self._known_lengths = known_lengths
        self._untyped: set[str] = set()
        if spec is None:
            spec, self._untyped = self._infer_spec()
        self.spec = ignoring(ignore_labels, spec)
        self._copier = PlainCopier(self.spec)

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> dict[str, Array]:
        tag = self._tag(index)
        return self.checked(fetch_item(self._fetch, index, tag, self._dataset), index, tag)

    def checked(self, item: Any, index: int, tag: str) -> dict[str, Array]:
        """Return a copy of what the user gave as sequence `index`, or raise a `DataError`."""
        arrays = self._copier.copy(item) or check_item(item, self.spec, tag, self._dataset)
        for key in self._untyped:
            is_filled = arrays[key].ndim and len(arrays[key])
            if is_filled and np.asarray(item[key]).dtype != self.spec[key].dtype:
                problem = (
                    "the sequences that gave the types all had an empty list here, so this one's "
                    "numbers would turn into floats. Declare a spec."
                )
                raise DataError(problem, dataset=self._dataset, tag=tag, key=key)
        for key, lengths in self._declared_lengths.items():
            if (found := len(arrays[key])) != lengths[index]:
                problem = f"expected the length {lengths[index]} that `lengths` declares, found"
                raise DataError(f"{problem} {found}.", dataset=self._dataset, tag=tag, key=key)
        return arrays

    def tags(self, indices: Indices) -> list[str]:
        return [self._tag(index) for index in indices.tolist()]

    def numbering(self) -> Numbering | None:
        return [("seq-", self._count)] if self._tags is None else None

    def lengths(self, key: str) -> Indices:
        return self.measured_lengths(key) if (declared := self._declared(key)) is None else declared

    def measured_lengths(self, key: str) -> Indices:
        if not self.spec[key].has_time:
            return np.ones(self._count, np.int64)
        return self._measured_lengths[key]

    def sort_lengths(self) -> Indices:
        return self.lengths(sort_key(self.spec))

    def fingerprint(self) -> Fingerprint:
        declared = self._declared(sort_key(self.spec))
        return tags_fingerprint(self) | ({} if declared is None else {"lengths": digest(declared)})

    @functools.cached_property
    def _measured_lengths(self) -> dict[str, Indices]:
        return measure(self)

    @functools.cached_property
    def _declared_lengths(self) -> dict[str, Indices]:
        return {}

    def _declared(self, key: str) -> Indices | None:
        if key not in self._declared_lengths:
            may_know = self._known_lengths if self.spec[key].has_time else None
            if may_know is None or (known := may_know(key)) is None:
                return None
            lengths = np.asarray(known)
            if lengths.shape != (self._count,) or (lengths.size and lengths.dtype.kind not in "iu"):
                problem = f"expected `lengths` to return {self._count} whole numbers, found"
                found = f"{lengths.dtype} of shape {lengths.shape}"
                raise DataError(f"{problem} {found}.", dataset=self._dataset, key=key)
            self._declared_lengths[key] = lengths.astype(np.int64)
        return self._declared_lengths[key]

    def _tag(self, index: int) -> str:
        return f"seq-{index}" if self._tags is None else str(self._tags[index])

    def _infer_spec(self) -> tuple[dict[str, Spec], set[str]]:
        if not self._count:
            raise DataError(
                "expected a first sequence to take the spec from, but the dataset is empty. "
                "Check where its data comes from, or declare a spec.",
                dataset=self._dataset,
            )
        return infer_from_items(self._fetch, self._count, self._tag(0), self._dataset)

    def _checked_tags(self, tags: Sequence[str]) -> list[str]:
        tags = tags if isinstance(tags, list) else list(tags)
        odd = [tag for tag in tags if not isinstance(tag, str)]
        if odd or len(tags) != self._count:
            found = f"a {type(odd[0]).__name__} among them" if odd else f"{len(tags)} tags"
            raise DataError(
                f"expected `tags` to name each of the {self._count} sequences with a string, "
                f"found {found}. If the attribute means something else, rename it.",
                dataset=self._dataset,
            )
        return tags


class BatchedItemRows(ItemRows):
    """`fetch_batch` returns a list of items, as PyTorch has it, or a dict of padded arrays."""

    _was_compared = False

    def __init__(
        self, fetch_batch: Callable[[Indices], object], *args: Any, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self._fetch_batch = fetch_batch

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        try:
            padded = self._gather(indices, pad_values)
        except Exception as error:
            failure = error
        else:
            if not self._was_compared:
                self._compare(padded, indices)
            return padded
        self.read_many(indices)  # Reading one by one finds the sequence to blame, if any.
        add_note(failure, f"While __getitems__ of dataset {self._dataset!r} read a batch")
        raise failure

    def _gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        batch = self._fetch_batch(indices.copy())
        if isinstance(batch, Mapping) and batch.keys() == self.spec.keys():
            return {
                key: self._trim(key, batch[key], indices, pad_values[key]) for key in pad_values
            }
        if not isinstance(batch, Sequence) or len(batch) != len(indices):
            found = list(batch) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise DataError(
                f"expected __getitems__ to return a list of {len(indices)} items, or a dict with "
                f"the keys {list(self.spec)}; found {found}.",
                dataset=self._dataset,
            )
        seqs = list(map(self.checked, batch, indices.tolist(), self.tags(indices)))
        return pad_keys(seqs, self.spec, pad_values)

    def _trim(self, key: str, given: object, indices: Indices, pad_value: Any) -> Padded:
        """Cut a padded array to its longest row, and replace whatever it was padded with."""
        spec = self.spec[key]
        try:
            values = np.asarray(given, object if spec.dtype.hasobject else None)
        except ValueError:
            problem = "expected __getitems__ to return a padded array, found rows that differ."
            advice = "Pad them, or return a list of items."
            raise DataError(f"{problem} {advice}", dataset=self._dataset, key=key) from None
        lengths = self.lengths(key)[indices] if spec.has_time else np.ones(len(indices), np.int64)
        shape = (len(indices), *(int(lengths.max()) if n is None else n for n in spec.shape))
        if spec.has_time and values.ndim > 1:
            values = values[:, : shape[1]]
        if values.shape != shape or values.dtype != spec.dtype:
            raise DataError(
                f"expected __getitems__ to return {spec.dtype}{list(shape)}, with a row for each "
                f"index; found {describe(np.asarray(given))}.",
                dataset=self._dataset,
                key=key,
            )
        values = values.copy()
        if spec.has_time and spec.num_classes:
            fill_padding(values, lengths, 0)
        if not labels_fit(values, spec):
            problem = f"__getitems__ returned a label outside the {spec.num_classes} classes."
            raise DataError(problem, dataset=self._dataset, key=key)
        if spec.has_time and (pad_value != 0 or not spec.num_classes):
            fill_padding(values, lengths, pad_value)
        return Padded(values, lengths)

    def _compare(self, padded: Mapping[str, Padded], indices: Indices) -> None:
        """Replay and `toolkit data` read single items, so both methods must give the same."""
        for row, seq in enumerate(self.read_many(indices)):
            for key, (values, lengths) in padded.items():
                own = values[row, : lengths[row]] if self.spec[key].has_time else values[row, ...]
                if not _same(own, seq[key]):
                    raise DataError(
                        "expected __getitems__ to give what __getitem__ gives, padded at the end "
                        "and in the order of the indices; found other values.",
                        dataset=self._dataset,
                        tag=self._tag(indices.item(row)),
                        key=key,
                    )
        self._was_compared = True


def _same(first: Array, second: Array) -> bool:
    if first.shape == second.shape and first.dtype.kind in "fc":
        # Arithmetic on a whole batch may round differently.
        return bool(np.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True))
    return bool(np.array_equal(first, second))


def hide_barred(dataset: Any) -> None:
    """Make `seq_list_filter_file` hold for a class that has its own `__len__` or `__getitem__`.

    The dataset is moved to a subclass that shows only the listed sequences. The class's own methods
    run on a twin with the same attributes, so that they go on counting all of them.
    """
    twin = object.__new__(type(dataset))
    twin.__dict__ = vars(dataset)
    dataset._unfiltered = twin
    dataset.__class__ = _filtering_class(type(dataset))  # type: ignore[arg-type]


@functools.cache
def _filtering_class(kind: type) -> type:
    members = {
        name: member
        for name, member in vars(_Filtering).items()
        if isinstance(member, types.FunctionType | property) and hasattr(kind, name)
    }
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind,), members | names)


class _Filtering:
    """The members of that subclass."""

    _unfiltered: Any

    def __len__(self) -> int:
        return len(self._unfiltered if (kept := _kept(self)) is None else kept)

    def __getitem__(self, index: int) -> Any:
        return self._unfiltered[index if (kept := _kept(self)) is None else int(kept[index])]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        kept = _kept(self)
        return self._unfiltered.__getitems__(indices if kept is None else kept[np.array(indices)])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _filtered, (self._unfiltered,)

    @property
    def tags(self) -> Any:
        tags, kept = self._unfiltered.tags, _kept(self)
        return tags if kept is None else list(np.array(list(tags), object)[kept])

    @tags.setter
    def tags(self, tags: Any) -> None:
        self._unfiltered.tags = tags

    def lengths(self, key: str) -> Any:
        lengths, kept = self._unfiltered.lengths(key), _kept(self)
        return lengths if kept is None else np.asarray(lengths)[kept]

    @property
    def _corpus_with_overrides(self) -> Any:
        return self._unfiltered._corpus_with_overrides


def _filtered(twin: Any) -> Any:
    dataset: Any = object.__new__(_filtering_class(type(twin)))  # type: ignore[arg-type]
    dataset.__dict__ = vars(twin)
    return dataset


def _kept(dataset: Any) -> Indices | None:
    """Return the listed sequences; None inside `__init__`, which may yet have to set the tags."""
    if "_is_built" not in vars(dataset):
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            is_init = code.co_name in ("__init__", "__post_init__") and code.co_argcount
            if is_init and frame.f_locals.get(code.co_varnames[0]) is dataset:
                return None
            frame = frame.f_back
        dataset._is_built = True
    kept: Indices | None = dataset._unfiltered._listed
    return kept
