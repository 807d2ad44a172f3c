"""Which sequences an epoch has, and in what order: a pure function of options and epoch."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._options import function_name, whole_number, with_plain_paths
from toolkit.datasets._base._run_seed import RunSeed
from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._bytes._content import read_literal, read_tag_list
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._rows import Fingerprint, Progressing, Rows, Stream, digest
from toolkit.datasets._core._tags import MISSING, TagIndex, encode_tags, sample_tags
from toolkit.datasets._core._views import Selected

_OFFSET_VARIABLE = "RETURNN_RANDOM_SEED_OFFSET"
_SEEDS = 2**32
SHUFFLES = ("random", "laplace", "sort_bin_shuffle")

Value = TypeVar("Value")
SeedOffset = int | Literal["run"] | None


_NUMBER = r"0*[1-9]\d*"
_HOLD = rf"(:(?P<hold>{_NUMBER}))?"
_BINS = rf"(:((?P<bins>{_NUMBER})|\.(?P<size>{_NUMBER})){_HOLD})?"
# Name -> the pattern of its arguments, and how a message shows them.
_ARGUMENTS = {
    "default": ("", ""),
    "reverse": ("", ""),
    "default_every_n": (rf":(?P<size>{_NUMBER})", ":N"),
    "sorted": ("", ""),
    "sorted_reverse": ("", ""),
    "random": (_HOLD, "[:EPOCHS]"),
    "random_sample": (_HOLD, "[:EPOCHS]"),
    "laplace": (_BINS, "[:BINS or :.BIN_SIZE[:EPOCHS]]"),
    "sort_bin_shuffle": (_BINS, "[:BINS or :.BIN_SIZE[:EPOCHS]]"),
    "sort_bin_shuffle_x2": (_BINS, "[:BINS or :.BIN_SIZE[:EPOCHS]]"),
}


@dataclass(frozen=True)
class Ordering:
    """A parsed `seq_ordering`. `hold` is the number of full epochs that share a seed."""

    name: str
    bins: int = 2
    size: int | None = None
    hold: int = 1

    @classmethod
    def parse(cls, text: object, *, dataset: str) -> "Ordering":
        name = str(text).partition(":")[0]
        if not isinstance(text, str) or name not in _ARGUMENTS:
            hint = did_you_mean(name, _ARGUMENTS) or f" Known: {', '.join(_ARGUMENTS)}."
            raise ToolkitValueError(f"Dataset {dataset!r}: unknown seq_ordering {text!r}.{hint}")
        pattern, usage = _ARGUMENTS[name]
        match = re.fullmatch(name + pattern, text)
        if match is None:
            raise ToolkitValueError(
                f"Dataset {dataset!r}: expected a seq_ordering of the form '{name}{usage}'"
                f"{', with whole numbers from 1' if usage else ''}; found {text!r}."
            )
        return cls(name, **{key: int(value) for key, value in match.groupdict().items() if value})

    def indices(self, count: int, seed: int, lengths: Callable[[], Array]) -> Indices:
        """Order `count` sequences. `lengths` is called only if the order depends on them."""
        if not count or self.name == "default":
            return np.arange(count)
        random = np.random.RandomState(seed)
        match self.name:
            case "reverse":
                return np.arange(count - 1, -1, -1)
            case "default_every_n":
                step = self.size or 1
                return np.arange(count - count % step).reshape(step, count // step).T.ravel()
            case "random":
                return random.permutation(count)
            case "random_sample":
                return random.randint(0, count, size=count)
        ranks = _ranks(lengths())
        if self.name.startswith("sorted"):
            return stable_argsort(ranks if self.name == "sorted" else ranks.max() - ranks)
        bins = self.bins if self.size is None else max(count // self.size, 2)
        sizes = np.diff(np.arange(bins + 1) * count // bins)
        shuffled = random.permutation(count)
        ranks = ranks[shuffled]
        if self.name == "laplace":
            return shuffled[_sort_up_and_down(ranks, sizes)]
        ascending = shuffled[stable_argsort(ranks)]
        return _shuffle_bins(ascending, sizes, random, within=self.name.endswith("x2"))


def stable_argsort(keys: Indices) -> Indices:
    """Sort keys from 0 up. With each key's place packed into it, a much faster sort will do."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def _ranks(lengths: Array) -> Indices:
    """Return small whole numbers from 0 that sort as `lengths` do."""
    if lengths.dtype.kind in "iu" and lengths.min() >= 0 and lengths.max() < 2**31:
        return lengths.astype(np.int64, copy=False)
    return np.unique(lengths, return_inverse=True)[1].astype(np.int64)


def _sort_up_and_down(ranks: Indices, sizes: Indices) -> Indices:
    """Sort all bins at once. Overwrites `ranks`, to save memory."""
    top = int(ranks.max())
    numbers = np.arange(len(sizes))
    np.subtract(top, ranks, out=ranks, where=np.repeat(numbers % 2 == 1, sizes))
    ranks += np.repeat(numbers * (top + 1), sizes)
    return stable_argsort(ranks)


def _shuffle_bins(
    order: Indices, sizes: Indices, random: np.random.RandomState, *, within: bool
) -> Indices:
    turn = random.permutation(len(sizes))
    old_ends, sizes = np.cumsum(sizes)[turn], sizes[turn]
    ends = np.cumsum(sizes)
    order = order[np.repeat(old_ends - ends, sizes) + np.arange(len(order))]
    if within:
        for end, size in zip(ends.tolist(), sizes.tolist(), strict=True):
            random.shuffle(order[end - size : end])
    return order


class TagFilter:
    """The tags of a `seq_list_filter_file`."""

    def __init__(self, path: FilePath, dataset: str) -> None:
        self.path = with_plain_paths(path)
        self.tags = encode_tags(read_tag_list(self.path, dataset=dataset))
        self._index = TagIndex(self.tags)

    def has(self, tags: Array) -> Array:
        return np.asarray(self._index.find_in_any_part(tags) != MISSING)

    def nothing_left(self, what: str, its_tags: list[str], dataset: str) -> DataError:
        problem = (
            f"seq_list_filter_file leaves nothing of {what}. The dataset has the tags "
            f"{sample_tags(its_tags)}; the file lists {sample_tags(self.tags)}."
        )
        return DataError(problem, dataset=dataset, file=self.path)


class LengthTable:
    """A file that holds a dict from tag to length, or with `key`, from tag to key to length."""

    def __init__(self, path: FilePath, dataset: str, key: str | None = None) -> None:
        path = with_plain_paths(path)
        table = read_literal(path, dataset=dataset)
        self._place = {"dataset": dataset, "file": path}
        if not isinstance(table, dict):
            problem = f"expected a dict from tag to length, found a {type(table).__name__}."
            raise DataError(problem, dataset=dataset, file=path)
        if key is not None:
            table = {
                tag: by.get(key, by) if isinstance(by, dict) else by for tag, by in table.items()
            }
        for tag, length in table.items():
            if not isinstance(tag, str) or not isinstance(length, int | float | Real):
                problem = f"expected a tag and a number, found {tag!r}: {length!r}."
                raise DataError(problem, dataset=dataset, file=path)
        self._index = TagIndex(encode_tags(table))
        self.lengths = np.array(list(table.values()))

    def of(self, tags: Array) -> Array:
        found = self._index.find_in_any_part(tags)
        within = "this file of lengths"
        self._index.require(tags, of="the dataset", within=within, found=found, **self._place)
        return self.lengths[found]


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def from_options(cls, index: int | None, count: int | None, dataset: str) -> "Shard | None":
        if index is None and count is None:
            return None
        count = 1 if count is None else count
        count = whole_number(count, "_num_shards", dataset=dataset, minimum=1)
        index = whole_number(index or 0, "_shard_index", dataset=dataset)
        if index >= count:
            raise ToolkitValueError(
                f"Dataset {dataset!r}: _shard_index counts from 0 and must be less than "
                f"_num_shards={count}; found {index}."
            )
        return cls(index, count)


class Inherited(NamedTuple):
    """What a wrapper hands to children that do not set it themselves."""

    seed_offset: SeedOffset = None
    shard: Shard | None = None
    # Sets apart the random draws of datasets that are alike but for their files.
    salt: int = 0
    fixed_seed: int | None = None


def offset_from_environment() -> int:
    text = os.environ.get(_OFFSET_VARIABLE) or "0"
    try:
        return int(text)
    except ValueError:
        raise ToolkitValueError(
            f"${_OFFSET_VARIABLE} must be a whole number; found {text!r}."
        ) from None


@dataclass(frozen=True, repr=False)
class Order:
    """A dataset's order options. `dataset` is its name."""

    dataset: str = "Dataset"
    seq_ordering: str | Callable[..., str] = "default"
    partition_epoch: int = 1
    repeat_epoch: int = 1
    fixed_random_seed: int | None = None
    random_seed_offset: SeedOffset = None
    unique_seq_tags: bool = False
    tag_filter: TagFilter | None = None
    length_table: LengthTable | None = None
    own_shard: Shard | None = None
    salt: int = 0
    seed_for_children: int | None = None
    default_offset: int = field(default_factory=offset_from_environment)
    run_seed: RunSeed = field(default_factory=RunSeed, compare=False)

    def __post_init__(self) -> None:
        if isinstance(offset := self.random_seed_offset, str) and offset != "run":
            raise ToolkitTypeError(
                f"Dataset {self.dataset!r}: random_seed_offset must be a whole number or 'run'; "
                f"found {offset!r}."
            )
        numbers: dict[str, int | None] = {"partition_epoch": 1, "repeat_epoch": 1}  # And the least.
        numbers |= {} if self.fixed_random_seed is None else {"fixed_random_seed": None}
        numbers |= {} if offset in (None, "run") else {"random_seed_offset": None}
        for option, least in numbers.items():
            number = whole_number(
                getattr(self, option), option, dataset=self.dataset, minimum=least
            )
            object.__setattr__(self, option, number)
        if self.partition_epoch > 1 and self.repeat_epoch > 1:
            raise DataError(
                f"expected partition_epoch or repeat_epoch, found both ({self.partition_epoch} "
                f"and {self.repeat_epoch}). One shortens an epoch and the other lengthens it.",
                dataset=self.dataset,
            )

    def check(self, own_orderings: Collection[str]) -> None:
        if not callable(self.seq_ordering) and self.seq_ordering not in own_orderings:
            Ordering.parse(self.seq_ordering, dataset=self.dataset)

    @property
    def is_of_old_run(self) -> bool:
        """Whether the run in progress must go on with the orders and tags of an earlier version."""
        return self.run_seed.is_of_old_run

    @property
    def shard(self) -> Shard:
        return self.own_shard or Shard()

    @property
    def offset(self) -> int:
        """What is added to the number of a full epoch to give its seed."""
        return self._own_offset + self.run_seed.shift

    @property
    def _own_offset(self) -> int:
        if isinstance(self.random_seed_offset, int):
            return self.random_seed_offset
        # Saved configs hold "run". It is how an old run's seed reached the order, and else idle.
        adds_seed = self.random_seed_offset == "run" and self.is_of_old_run
        return self.default_offset + (self.run_seed.get() if adds_seed else 0)

    def under(self, parent: Inherited) -> "Order":
        offset = parent.seed_offset if self.random_seed_offset is None else self.random_seed_offset
        fixed = parent.fixed_seed if self.fixed_random_seed is None else self.fixed_random_seed
        return dataclasses.replace(
            self,
            random_seed_offset=offset,
            own_shard=self.own_shard or parent.shard,
            salt=parent.salt,
            fixed_random_seed=fixed,
            seed_for_children=parent.fixed_seed,
        )

    def handed_down(self, *, shard: bool, fixed_seed: bool = False) -> Inherited:
        """Return what children get. A wrapper that cuts shards itself does not hand them on.

        One that draws nothing itself hands on its `fixed_random_seed`.
        """
        hands_own = fixed_seed and not self.is_of_old_run
        return Inherited(
            self.random_seed_offset,
            self.own_shard if shard else None,
            self.salt,
            self.fixed_random_seed if hands_own else self.seed_for_children,
        )

    def given(self) -> list[str]:
        """Name the options that were set to change the order, except those handed down."""
        changed = {
            "seq_ordering": self.seq_ordering != "default",
            "partition_epoch": self.partition_epoch > 1,
            "repeat_epoch": self.repeat_epoch > 1,
            "fixed_random_seed": self.fixed_random_seed is not None,
            "unique_seq_tags": self.unique_seq_tags,
            "seq_list_filter_file": self.tag_filter is not None,
            "seq_order_seq_lens_file": self.length_table is not None,
        }
        return [option for option, is_set in changed.items() if is_set]

    def ordering_text(self, epoch: int) -> str:
        return self.seq_ordering(epoch=epoch) if callable(self.seq_ordering) else self.seq_ordering

    def seed(self, epoch: int, hold: int = 1) -> int:
        """Return RETURNN's seed for the full epoch that `epoch` is a part of."""
        if self.fixed_random_seed is not None:
            return self.fixed_random_seed % _SEEDS
        return ((epoch - 1) // self.partition_epoch // hold + 1 + self.offset) % _SEEDS

    def rng(self, epoch: int, rng_key: int, *more: int) -> np.random.Generator:
        """Return one sequence's own generator. A `fixed_random_seed` makes all epochs alike."""
        varying = epoch if self.fixed_random_seed is None else 0
        return np.random.default_rng([self.seed(epoch), varying, rng_key, self.salt, *more])

    def select(self, rows: Rows, epoch: int, memo: dict[str, Array] | None = None) -> Selected:
        """Order `rows` for an epoch. `memo` keeps what was looked up, if they are always alike."""
        memo = {} if memo is None else memo
        ordering = Ordering.parse(self.ordering_text(epoch), dataset=self.dataset)
        seed = self.seed(epoch, ordering.hold)
        indices = ordering.indices(len(rows), seed, lambda: self._sort_lengths(rows, memo))
        return self.cut(rows, indices, epoch, memo)

    def arrange(self, source: Rows | Stream, epoch: int) -> Rows | Stream:
        """Apply these options to what other datasets have made an epoch of."""
        return self.select(source, epoch) if isinstance(source, Rows) else self.thin(source)

    def cut(self, rows: Rows, indices: Indices, epoch: int, memo: dict[str, Array]) -> Selected:
        """Take a full order through `unique_seq_tags`, parts and shards, repeats and the filter."""
        if self.unique_seq_tags:
            indices = _first_of_each_tag(rows, indices, memo)
        count = len(indices)
        size, larger = divmod(count, self.partition_epoch * self.shard.total)
        part = (epoch - 1) % self.partition_epoch * self.shard.total + self.shard.number
        start = part * size + min(part, larger)
        stop = start + size + (part < larger)
        if stop - start == count and self.repeat_epoch == 1 and self.tag_filter is None:
            return Selected(rows, indices)
        rng_keys = (np.arange(self.repeat_epoch)[:, None] * count + np.arange(start, stop)).ravel()
        indices = np.tile(indices[start:stop], self.repeat_epoch)
        if self.tag_filter is not None:
            kept = self.listed(rows, indices, memo, f"epoch {epoch}")
            indices, rng_keys = indices[kept], rng_keys[kept]
        return Selected(rows, indices, rng_keys)

    def fingerprint(self, *, draws: bool) -> Fingerprint:
        """The shard's number is left out, since all ranks resume from one rank's state.

        The run's seed counts only where it changes something: in a shuffle, or with `draws`.
        """
        ordering, listed, table = self.seq_ordering, self.tag_filter, self.length_table
        draws = draws or callable(ordering) or ordering.startswith(SHUFFLES)
        is_seeded = draws and self.fixed_random_seed is None and self.run_seed.shift
        return {
            **({"the run's seed": self.run_seed.get()} if is_seeded else {}),
            "seq_ordering": function_name(ordering) if callable(ordering) else ordering,
            "partition_epoch": self.partition_epoch,
            "repeat_epoch": self.repeat_epoch,
            "fixed_random_seed": None if self.fixed_random_seed is None else self.seed(1),
            "random_seed_offset": self._own_offset,
            "unique_seq_tags": bool(self.unique_seq_tags),
            "seq_list_filter_file": digest(listed.tags) if listed else None,
            "seq_order_seq_lens_file": digest(table.lengths) if table else None,
            "_num_shards": self.shard.total,
        }

    def _sort_lengths(self, rows: Rows, memo: dict[str, Array]) -> Array:
        if self.length_table is None:
            return rows.sort_lengths()
        if "lengths" not in memo:
            memo["lengths"] = self.length_table.of(rows.tag_array())
        return memo["lengths"]

    def listed(self, rows: Rows, indices: Indices, memo: dict[str, Array], within: str) -> Array:
        """Say which of some rows `seq_list_filter_file` keeps. An error calls them `within`."""
        if self.tag_filter is None or not len(indices):
            return np.ones(len(indices), bool)
        if "listed" not in memo:
            memo["listed"] = self.tag_filter.has(rows.tag_array())
        kept = memo["listed"][indices]
        if not kept.any():
            what = f"the {len(indices)} sequences of {within}"
            raise self.tag_filter.nothing_left(what, rows.tags(indices[:4]), self.dataset)
        return kept

    def thin(self, source: Stream) -> Stream:
        """Take a stream through the options that need no other order; refuse the others."""
        for option in self.given():
            if option in ("seq_ordering", "partition_epoch", "repeat_epoch"):
                raise DataError(
                    f"{option} needs a dataset that can be read in any order, found a stream. Set "
                    "it on the dataset that the stream is made from.",
                    dataset=self.dataset,
                )
        if self.tag_filter is None and not self.unique_seq_tags:
            return source
        return Stream(source.spec, functools.partial(self._thinned, source))

    def _thinned(self, source: Stream) -> Progressing:
        seen: set[str] = set()
        barred, is_empty = None, True
        for seq, done in source.open():
            if self.tag_filter and not self.tag_filter.has(encode_tags([seq.tag]))[0]:
                barred = barred or seq.tag
            elif seq.tag not in seen:
                seen.update([seq.tag] if self.unique_seq_tags else [])
                is_empty = False
                yield seq, done
        if is_empty and barred and self.tag_filter:
            raise self.tag_filter.nothing_left("an epoch", [barred], self.dataset)


class OrderOption(Generic[Value]):
    """Shows a field of a dataset's `Order` as an attribute of the dataset."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: Any, owner: type) -> Value:
        value: Value = getattr(Order if dataset is None else dataset._order_options, self._name)
        return value

    def __set__(self, dataset: Any, value: Value) -> None:
        change: dict[str, Any] = {self._name: value}
        dataset._order_options = dataclasses.replace(dataset._order_options, **change)


def _first_of_each_tag(rows: Rows, indices: Indices, memo: dict[str, Array]) -> Indices:
    if "same_tag" not in memo:
        tags = rows.tag_array()
        memo["same_tag"] = TagIndex(tags).find(tags)
    ids, places = memo["same_tag"][indices], np.arange(len(indices))
    first = np.full(len(rows), len(indices))
    np.minimum.at(first, ids, places)
    return indices[np.flatnonzero(first[ids] == places)]


_EXAMPLE = '{(1, 5): {"max_mean_len": 200}}'


class EpochWiseFilter:
    """A curriculum: in some epochs, keeps the shortest sequences up to a mean sort length."""

    def __init__(self, ranges: Mapping[Any, Mapping[str, Any]] | None, *, dataset: str) -> None:
        who = f"Dataset {dataset!r}: epoch_wise_filter"
        if not isinstance(ranges, Mapping | None):
            raise ToolkitTypeError(f"{who} must be a dict, as in {_EXAMPLE}; found {ranges!r}.")
        given = (ranges or {}).items()
        self._rules = sorted((*epoch_range(span, who), _limit(rule, who)) for span, rule in given)

    def apply(self, rows: Selected, epoch: int) -> Selected:
        for first, last, limit in self._rules:
            if limit and first <= epoch <= last and len(rows):
                lengths = rows.sort_lengths()
                by_length = np.lexsort((rows.indices, lengths))
                shortest = by_length[: _how_many(lengths[by_length], limit)]
                kept = np.flatnonzero(np.isin(rows.indices, rows.indices[shortest]))
                rows = rows.keep(kept)
        return rows

    def __repr__(self) -> str:
        return f"EpochWiseFilter({self._rules})"


def _how_many(ascending: Array, limit: float) -> int:
    """Count up to and including the sequence that takes the mean to `limit`.

    Where several counts give exactly that mean, RETURNN's is the first that a bisection meets.
    """
    means = np.cumsum(ascending) / np.arange(1, len(ascending) + 1)
    low, high = 1, len(means) + 1
    while low < high and (mean := means[(middle := (low + high) // 2) - 1]) != limit:
        low, high = (middle + 1, high) if mean < limit else (low, middle)
    return (low + high) // 2


def epoch_range(given: object, who: str) -> tuple[int, float]:
    """Return the first epoch and the last, which may be infinite."""
    match given:
        case (int() | None as first, int() | None as last):
            first, end = 1 if first is None else first, math.inf if last in (None, -1) else last
            if end is not None and 1 <= first <= end:
                return first, end
    raise ToolkitValueError(
        f"{who} needs ranges (first epoch, last epoch or None), as in {_EXAMPLE}; found {given!r}."
    )


def _limit(rule: object, who: str) -> float:
    if isinstance(rule, Mapping) and set(rule) <= {"max_mean_len"}:
        limit = rule.get("max_mean_len") or 0
        if isinstance(limit, Real):
            return float(limit)
    raise ToolkitValueError(
        f"{who} supports only a number as max_mean_len, as in {_EXAMPLE}; found {rule!r}."
    )
