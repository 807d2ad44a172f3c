"""The `seq_ordering` strings, and the permutation that each stands for."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._spec import Array, Indices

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

    @property
    def uses_lengths(self) -> bool:
        return self.name.startswith(("sort", "laplace"))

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
