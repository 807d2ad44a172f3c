"""Datasets that need no files: a list, another library's dataset, or generated sequences."""

import dataclasses
import functools
import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError, is_excused
from toolkit.datasets._base._options import (
    SOURCE_ADAPTERS,
    accepted_keywords,
    adapter_for,
    whole_number,
)
from toolkit.datasets._base._spec import Array, Indices, Seq, Spec, SpecsLike, as_specs
from toolkit.datasets._core._rows import Fingerprint, Rows, Stream
from toolkit.datasets._dataset import Dataset, DatasetOptions
from toolkit.datasets._items import ItemRows, check_item, fetch_item, infer_from_items
from toolkit.datasets._order import Order

OutputDim = int | Mapping[str, int | Sequence[int]]


class Dims(NamedTuple):
    """RETURNN's way to declare a key. With `ndim` 1, `size` counts classes; else the last axis."""

    size: int
    ndim: int

    def spec(self, *, dense: str, sparse: str) -> Spec:
        if self.ndim == 1:  # RETURNN writes 0 or 1 where it does not know the classes.
            return Spec(sparse, (None,), self.size if self.size > 1 else None)
        return Spec(dense, (None, self.size))


def declared_dims(
    input_dim: int | None,
    output_dim: OutputDim | None,
    *,
    dataset: str,
    max_ndim: int | None = None,
) -> dict[str, Dims]:
    dims = {}
    if input_dim is not None:
        dims["data"] = Dims(whole_number(input_dim, "input_dim", dataset=dataset, minimum=1), 2)
    if output_dim is None:
        return dims
    by_key = output_dim if isinstance(output_dim, Mapping) else {"classes": output_dim}
    for key, given in by_key.items():
        option = f"output_dim[{key!r}]"
        pair = given if isinstance(given, list | tuple) else (given, 2 if key == "data" else 1)
        numbers = [whole_number(number, option, dataset=dataset) for number in pair]
        if len(numbers) != 2 or (max_ndim and not (numbers[0] and 1 <= numbers[1] <= max_ndim)):
            raise ToolkitValueError(
                f"Dataset {dataset!r}: {option} must be [number of classes, 1] or "
                f"[feature dimension, 2]; found {given!r}."
            )
        dims[key] = Dims(*numbers)
    return dims


class StaticDataset(Dataset):
    """Sequences that are already in memory.

    Args:
        data: A list with a dict of arrays per sequence.
        target_list: RETURNN's; has no effect, as all keys are alike.
        input_dim: The feature dimension of the key "data".
        output_dim: Key -> [number of classes, 1] or [feature dimension, number of axes].
        spec: The type of each key. By default the first item gives it, with axis 0 as time.
    """

    data: Sequence[Mapping[str, Any]]

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        target_list: Sequence[str] | None = None,
        input_dim: int | None = None,
        output_dim: OutputDim | None = None,
        *,
        spec: SpecsLike | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        if isinstance(data, Mapping | str):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: data must be a list with a dict of arrays per sequence; "
                f"found a {type(data).__name__}."
            )
        if target_list is not None:
            self._warn_no_effect("target_list", "every key is yielded alike")
        self.data = list(data)
        if spec is not None:
            specs = as_specs(spec, who=f"The spec of dataset {self.name!r}")
        elif self.data:
            count = len(self.data)
            specs, _ = infer_from_items(self.data.__getitem__, count, "seq-0", self.name, count)
        else:
            raise DataError("expected sequences in data, or a spec; found none.", dataset=self.name)
        for key, dims in declared_dims(input_dim, output_dim, dataset=self.name).items():
            specs[key] = self._with_dims(key, specs, dims)
        self._corpus = ItemRows(
            self.data.__getitem__,
            len(self.data),
            dataset=self.name,
            spec=specs,
            known_lengths=self._lengths_at_hand,
            ignore_labels=self._ignore_labels,
        )

    def _with_dims(self, key: str, specs: Mapping[str, Spec], dims: Dims) -> Spec:
        spec = specs.get(key)
        shape = spec.shape if spec else ()
        if not spec or len(shape) != dims.ndim or (dims.ndim > 1 and shape[-1] != dims.size):
            found = f"the shape {shape}" if spec else f"only the keys {list(specs)}"
            raise DataError(
                f"input_dim or output_dim declares dimension {dims.size} and rank {dims.ndim}, "
                f"but the data has {found}.",
                dataset=self.name,
                tag="seq-0",
                key=key,
            )
        if dims.ndim > 1 or dims.size < 2 or spec.dtype.kind not in "iu":
            return spec
        return dataclasses.replace(spec, num_classes=dims.size)

    def _lengths_at_hand(self, key: str) -> Indices | None:
        try:
            return np.array([len(item[key]) for item in self.data], np.int64)
        except (KeyError, TypeError, IndexError):  # Reading the item will say what is wrong.
            return None


class MapDataset(Dataset):
    """Anything with `__len__` and `__getitem__`, such as a PyTorch or Hugging Face dataset.

    A Hugging Face dataset is read straight from its Arrow table, through `select`, `filter`,
    `shuffle` and the NumPy and PyTorch formats, with the dtypes that indexing gives. Set its format
    first, and seed its shuffle, since a resume in another order is refused. With a transform or a
    column to decode, it is asked for each row, which is much slower. Its missing values come as
    from a `TableDataset`, and its pictures as from a `TarDataset`.

    Args:
        source: Its items are dicts, tuples or single arrays (which get the key "data").
        keys: Names a tuple's items, or picks some of a dict's.
        spec: The type of each key. By default the first item gives it, with axis 0 as time.
        tag: The key of the items that holds each one's tag. By default, tags are `seq-I`.
    """

    def __init__(
        self,
        source: Any,
        *,
        keys: Sequence[str] | None = None,
        spec: SpecsLike | None = None,
        tag: str | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise ToolkitTypeError(
                f"Dataset {self.name!r} needs a source with __len__ and __getitem__; found a "
                f"{type(source).__name__}. For a stream, subclass GeneratingDataset."
            )
        self.source = source
        self.spec = spec
        names = [keys] if isinstance(keys, str) else keys or spec
        self._keys = None if names is None else list(names)
        if self._keys and len(set(self._keys)) < len(self._keys):
            raise ToolkitValueError(f"Dataset {self.name!r}: keys must differ; found {keys}.")
        self._tag_key = tag
        given: dict[str, Any] = {"dataset": self.name, "spec": self._own_spec()}
        adapt = adapter_for(source, SOURCE_ADAPTERS)
        if adapt is None or (corpus := adapt(source, keys=self._keys, tag=tag, **given)) is None:
            corpus = ItemRows(self._item, len(source), tags=self._tags(), **given)
        self._corpus = corpus

    def _tags(self) -> list[str] | None:
        if self._tag_key is None:
            return None
        tags = []
        for index in range(len(self.source)):
            item = fetch_item(self.source.__getitem__, index, f"seq-{index}", self.name)
            tag = item.get(self._tag_key) if isinstance(item, Mapping) else None
            if not isinstance(tag, str | Integral):
                raise DataError(
                    f"expected item {index} to be a dict with text or a whole number under this "
                    f"key, which `tag` names; found {reprlib.repr(item)}.",
                    dataset=self.name,
                    key=self._tag_key,
                )
            tags.append(str(tag))
        return tags

    def _item(self, index: int) -> Mapping[str, Any]:
        item, keys = self.source[index], self._keys
        if keys is None and hasattr(item, "_asdict"):
            item = item._asdict()
        if isinstance(item, Mapping):
            return pick_keys(item, keys, self._tag_key, index, self.name)
        keys = keys or ["data"]
        is_record = isinstance(item, tuple) or (isinstance(item, list) and len(keys) > 1)
        values = item if is_record else [item]
        if len(values) != len(keys):
            raise DataError(
                f"expected one value for each of the keys {keys}, found a {type(item).__name__} "
                f"that holds {len(values)}. Name each with keys=[...].",
                dataset=self.name,
                tag=f"seq-{index}",
            )
        return dict(zip(keys, values, strict=True))


def pick_keys(
    item: Mapping[str, Any], keys: Sequence[str] | None, tag: str | None, index: int, dataset: str
) -> dict[str, Any]:
    """Return what a `MapDataset` keeps of a dict: its `keys`, or else all but its `tag`."""
    if missing := [key for key in keys or () if key not in item]:
        problem = f"expected an item with the keys {keys}, found {list(item)}."
        raise DataError(problem, dataset=dataset, tag=f"seq-{index}", key=missing[0])
    return {key: item[key] for key in keys or [key for key in item if key != tag]}


class GeneratingDataset(Dataset):
    """A base for generated data: a subclass defines `generate_seq`. Tags are `seq-I`.

    Args:
        input_dim: Declares the key "data": float32 features of this dimension.
        output_dim: Declares int32 "classes" by their number, or more keys as key ->
            [number of classes, 1] or [feature dimension, 2].
        num_seqs: Sequences per epoch. If it is infinite or None, an epoch is a stream, which goes
            on until `generate_seq` returns None.
        spec: The type of each key, in place of the dims. With neither, the first sequence gives it.
    """

    _instead_of_getitem = "Define generate_seq instead."

    num_seqs: int | None

    def __init__(
        self,
        input_dim: int | None = None,
        output_dim: OutputDim | None = None,
        num_seqs: int | float | None = math.inf,
        *,
        spec: SpecsLike | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        is_endless = num_seqs is None or num_seqs == math.inf
        self.num_seqs = (
            None if is_endless else whole_number(num_seqs, "num_seqs", dataset=self.name)
        )
        dims = declared_dims(input_dim, output_dim, dataset=self.name, max_ndim=2)
        declared = {key: each.spec(dense="float32", sparse="int32") for key, each in dims.items()}
        if declared or spec:
            self.spec = {**declared, **(spec or {})}
        for option in self._order_options.given():
            if is_endless and option != "fixed_random_seed":
                raise ToolkitValueError(
                    f"Dataset {self.name!r}: {option} needs to know how many sequences there are, "
                    f"but num_seqs is {num_seqs}. Set num_seqs, or leave the option out."
                )

    def generate_seq(self, seq_idx: int, rng: np.random.Generator) -> Mapping[str, Any] | None:
        """Return sequence `seq_idx` as a dict of arrays.

        Draw only from `rng`, which the seed, the epoch and `seq_idx` decide; a subclass that
        draws nothing may leave the argument out.
        """
        raise ToolkitTypeError(f"Dataset {self.name!r} must define generate_seq(seq_idx, rng).")

    def _generate(self, epoch: int, order: Order, index: int) -> Mapping[str, Any] | None:
        keywords = {"rng": order.rng(epoch, index)} if self._varies_by_epoch else {}
        return self.generate_seq(index, **keywords)

    @functools.cached_property
    def _varies_by_epoch(self) -> bool:
        return bool(accepted_keywords(self.generate_seq, ["rng"]))

    @functools.cached_property
    def _generated_spec(self) -> Mapping[str, Spec]:
        first = functools.partial(self._generate, 1, self._order_options)
        return self._own_spec() or infer_from_items(first, self.num_seqs, "seq-0", self.name)[0]

    def _unwindowed_spec(self) -> Mapping[str, Spec]:
        return self._generated_spec

    @functools.cached_property
    def _corpus(self) -> Rows:  # type: ignore[override]
        return self._new_rows(1, self._order_options)

    def _data_fingerprint(self) -> Fingerprint:
        return {"count": self.num_seqs}

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        return self._new_rows(epoch, order) if self._varies_by_epoch else self._corpus

    def _new_rows(self, epoch: int, order: Order) -> Rows:
        if self.num_seqs is None:
            why = "has an unknown or infinite number of sequences"
            raise self._no_random_access(why, ", or set num_seqs")
        generate, spec = functools.partial(self._generate, epoch, order), self._generated_spec
        return ItemRows(
            generate, self.num_seqs, dataset=self.name, spec=spec, known_lengths=self._known_lengths
        )

    def _known_lengths(self, key: str) -> Array | None:
        """Return the lengths if they are known without generating anything."""
        return None

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        if self.num_seqs is None:
            return Stream(self._generated_spec, functools.partial(self._stream, epoch, order))
        return super()._arrange_epoch(epoch, _as_run_has_it(order))

    def _fingerprint(self) -> Fingerprint:
        order = _as_run_has_it(self._order_options)
        return super()._fingerprint() | order.fingerprint(draws=self._draws)

    def _stream(self, epoch: int, order: Order) -> Iterator[tuple[Seq, None]]:
        generate = functools.partial(self._generate, epoch, order)
        for index in itertools.count(order.shard.number, order.shard.total):
            tag = f"seq-{index}"
            try:
                if (item := fetch_item(generate, index, tag, self.name)) is None:
                    return
                arrays = check_item(item, self._generated_spec, tag, self.name)
            except Exception as error:
                if not is_excused(error):
                    raise
            else:
                yield Seq(tag, arrays), None


def _as_run_has_it(order: Order) -> Order:
    """An old run did not sort generated data."""
    is_idle = order.is_of_old_run and order.seq_ordering in ("sorted", "sorted_reverse")
    return dataclasses.replace(order, seq_ordering="default") if is_idle else order


class _GeneratingOptions(DatasetOptions, total=False):
    spec: SpecsLike | None


class _DummyOptions(_GeneratingOptions, total=False):
    input_max_value: float
    input_shift: float | None
    input_scale: float | None


class DummyDataset(GeneratingDataset):
    """A counter that starts at the sequence's index and runs through "data", then "classes".

    Args:
        input_dim: The feature dimension of "data".
        output_dim: The number of classes.
        num_seqs: Sequences per epoch; may be infinite.
        seq_len: Frames per sequence.
        input_max_value: Features are the counter modulo this, shifted and then scaled.
        input_shift: By default, minus half of `input_max_value`.
        input_scale: By default, one over `input_max_value`.
    """

    input_max_value: float
    input_shift: float
    input_scale: float

    def __init__(
        self,
        input_dim: int | None,
        output_dim: OutputDim,
        num_seqs: int | float | None,
        seq_len: int | Mapping[str, int] = 2,
        input_max_value: float = 10.0,
        input_shift: float | None = None,
        input_scale: float | None = None,
        **options: Unpack[_GeneratingOptions],
    ) -> None:
        super().__init__(input_dim, output_dim, num_seqs, **options)
        if not input_max_value > 0:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: input_max_value must be above 0; found {input_max_value}."
            )
        self.input_max_value = input_max_value
        self.input_shift = -input_max_value / 2 if input_shift is None else input_shift
        self.input_scale = 1 / input_max_value if input_scale is None else input_scale
        dims = declared_dims(input_dim, output_dim, dataset=self.name)
        self._dims = {key: dims[key] for key in sorted(dims, key=lambda key: key != "data")}
        lengths = seq_len if isinstance(seq_len, Mapping) else dict.fromkeys(dims, seq_len)
        self._require_keys("seq_len", list(lengths))
        self._lengths = {
            key: whole_number(length, "seq_len", dataset=self.name)
            for key, length in lengths.items()
        }

    def generate_seq(self, seq_idx: int) -> dict[str, Array]:  # type: ignore[override]
        arrays, start = {}, seq_idx
        for key, (size, ndim) in self._dims.items():
            shape = (self._lengths[key], size)[:ndim]
            counter = np.arange(start, start + np.prod(shape)).reshape(shape)
            start += counter.size
            values = counter % size if ndim == 1 else self._features(counter)
            arrays[key] = values.astype(self._generated_spec[key].dtype)
        return arrays

    def _features(self, counter: Array) -> Array:
        return (counter % self.input_max_value + self.input_shift) * self.input_scale

    def _known_lengths(self, key: str) -> Array:
        return np.full(self.num_seqs or 0, self._lengths[key])

    def _data_fingerprint(self) -> Fingerprint:
        return {**super()._data_fingerprint(), "seq_len": str(self._lengths)}

    def _require_keys(self, option: str, keys: Sequence[str]) -> None:
        if sorted(keys) != sorted(self._dims):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected {option} to have the keys {list(self._dims)} of "
                f"output_dim, found {list(keys)}."
            )


class DummyDatasetMultipleDataKeys(DummyDataset):
    """A counter like `DummyDataset`'s through any keys, in float64 and int64.

    Args:
        output_dim: Key -> [number of classes, 1] or [feature dimension, 2].
        num_seqs: Sequences per epoch; may be infinite.
        seq_len: Frames per sequence: one number (by default 20), or one per key.
        data_keys: The order in which the counter runs through the keys. By default "data", then
            the others as in `output_dim`.
    """

    def __init__(
        self,
        output_dim: Mapping[str, int | Sequence[int]],
        num_seqs: int | float | None,
        seq_len: int | Mapping[str, int] | None = None,
        *,
        data_keys: Sequence[str] | None = None,
        **options: Unpack[_DummyOptions],
    ) -> None:
        super().__init__(None, output_dim, num_seqs, 20 if seq_len is None else seq_len, **options)
        if data_keys is not None:
            self._require_keys("data_keys", data_keys)
            self._dims = {key: self._dims[key] for key in data_keys}
        self.spec = {
            key: dims.spec(dense="float64", sparse="int64") for key, dims in self._dims.items()
        }


_SYMBOLS = "123ABCXYZ"
_TARGETS = ("1AX", "2BY")


class Task12AXDataset(GeneratingDataset):
    """A memory task: answer R to an X after A while the last digit was 1, or to a Y after B
    while it was 2, and L to everything else.

    "data" holds 10 to 99 symbols of "123ABCXYZ", one-hot; "classes" holds the answers.

    Args:
        num_seqs: Sequences per epoch; infinite by default. Each epoch has new ones.
    """

    _varies_by_epoch = True

    def __init__(
        self, num_seqs: int | float | None = math.inf, **options: Unpack[DatasetOptions]
    ) -> None:
        answers = {"classes": Spec("int32", (None,), labels=("L", "R"))}
        super().__init__(len(_SYMBOLS), None, num_seqs, spec=answers, **options)

    def _generate(self, epoch: int, order: Order, index: int) -> dict[str, Array]:
        # RETURNN's generator and order of draws, so that the sequences are the same.
        text = _symbols(np.random.RandomState((order.seed(epoch), index)))
        one_hot = np.eye(len(_SYMBOLS), dtype=np.float32)[list(map(_SYMBOLS.index, text))]
        return {"data": one_hot, "classes": _answers(text)}


def _symbols(random: np.random.RandomState) -> str:
    length = random.randint(10, 100)
    text = ("", "1", "2")[random.randint(3)]
    while len(text) < length:
        for chance, pieces in ((0.5, "12"), (0.9, ("AX", "BY"))):
            if random.random() < chance:
                text += pieces[random.randint(len(pieces))]
        while random.random() < 0.5:
            text += _SYMBOLS[random.randint(len(_SYMBOLS))]
    return text[:length]


def _answers(text: str) -> Array:
    answers = np.zeros(len(text), np.int32)
    digit = cue = ""
    for position, symbol in enumerate(text):
        answers[position] = digit + cue + symbol in _TARGETS
        digit = symbol if symbol in "12" else digit
        cue = {"A": "A", "B": "B", "X": "", "Y": ""}.get(symbol, cue)
    return answers
