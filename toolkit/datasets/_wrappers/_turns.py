"""Making one epoch of several: how many sequences each gives, which, and whose turn it is.

A "turn" is the number of a part.
"""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Indices, Seq, Spec
from toolkit.datasets._core._rows import Progressing, Rows, Stream, count_of, iterate
from toolkit.datasets._order import stable_argsort

# The scale of Gumbel noise: a number, or "remaining" for one that fades over the epoch.
Scale = float | str

_LEAST_DRAWN_AT_ONCE = 1024


def sizes_by_weight(weights: Sequence[float], total: int) -> list[int]:
    """Share out `total` sequences. Any weight above 0 gets at least one."""
    ends = np.rint(np.cumsum(weights) / sum(weights) * total).astype(np.int64)
    sizes = zip(np.diff(ends, prepend=0).tolist(), weights, strict=True)
    return [max(size, int(weight > 0)) for size, weight in sizes]


def in_shuffled_passes(members: Indices, start: int, size: int, seed: Sequence[int]) -> Indices:
    """Return a stretch of endless passes over `members`: none comes again before all have come."""
    passes = np.tile(members, (max(_LEAST_DRAWN_AT_ONCE // len(members), 1), 1))
    first, offset = divmod(start, passes.size)
    blocks = [
        np.random.default_rng([*seed, block]).permuted(passes, axis=1).ravel()
        for block in range(first, (start + max(size, 1) - 1) // passes.size + 1)
    ]
    return np.concatenate(blocks)[offset : offset + size]


def _turns_in_order(sizes: Sequence[int]) -> Indices:
    return np.repeat(np.arange(len(sizes)), sizes)


def shuffled_turns(sizes: Sequence[int], seed: int) -> Indices:
    turns = _turns_in_order(sizes).tolist()
    random.Random(seed).shuffle(turns)
    return np.array(turns, np.int64)


def even_turns(sizes: Sequence[int]) -> Indices:
    """Always take from the part that will then be least far along."""
    progress = np.concatenate([np.arange(1, size + 1) / max(size, 1) for size in sizes])
    return _turns_in_order(sizes)[np.argsort(progress, kind="stable")]


def noisy_turns(sizes: Sequence[int], scale: Scale, seed: int) -> Indices:
    """Favour the part with the most left, give or take noise."""
    noise = np.random.RandomState(seed)
    left = {turn: size for turn, size in enumerate(sizes) if size}
    turns = np.empty(sum(sizes), np.int64)
    for position in range(len(turns)):
        progress = [(sizes[turn] - count + 1) / sizes[turn] for turn, count in left.items()]
        turn = turns[position] = list(left)[_draw(list(left.values()), progress, scale, noise)]
        left[turn] -= 1
        if not left[turn]:
            del left[turn]
    return turns


def _draw(
    left: Sequence[float], progress: Sequence[float], scale: Scale, noise: np.random.RandomState
) -> int:
    weight = 1 - max(progress) if isinstance(scale, str) else scale
    draws = noise.gumbel(size=len(left)).tolist()
    scores = [math.log(count) + weight * draw for count, draw in zip(left, draws, strict=True)]
    return scores.index(max(scores))


def indices_of_turns(turns: Indices) -> Indices:
    """Return, for the parts laid end to end, the order in which each turn takes its part's next."""
    indices = np.empty_like(turns)
    indices[stable_argsort(turns)] = np.arange(len(turns))
    return indices


@dataclasses.dataclass
class _PartReader:
    """One part, read no further than is needed to choose."""

    seqs: Progressing
    count: int | None
    taken: int = 0
    done: float | None = 0.0

    @functools.cached_property
    def head(self) -> tuple[Seq, float | None] | None:
        return next(self.seqs, None)

    def take(self) -> Iterator[Seq]:
        if self.head is not None:
            seq, self.done = self.head
            self.taken += 1
            del self.head
            yield seq

    def ahead(self) -> float | None:
        """Return the share that will be done after the next sequence."""
        return self.head[1] if self.head else 1.0

    def left(self) -> float | None:
        if self.count is not None:
            return max(self.count - self.taken, 1)
        ahead = self.ahead()
        return max((self.taken + 1) / ahead - self.taken, 1) if ahead else None


# Takes from the parts in its own order: `in_turn`, `by_turns` or `by_progress`.
_Mix = Callable[[Sequence[_PartReader]], Iterator[Seq]]


def mixed_stream(parts: Collection[Rows | Stream], spec: Mapping[str, Spec], mix: _Mix) -> Stream:
    counts = [count for part in parts if (count := count_of(part)) is not None]
    total = sum(counts) if len(counts) == len(parts) else None
    return Stream(spec, functools.partial(_open, list(parts), mix, total), total)


def _open(parts: Sequence[Rows | Stream], mix: _Mix, total: int | None) -> Progressing:
    readers = [_PartReader(iterate(part), count_of(part)) for part in parts]
    for position, seq in enumerate(mix(readers), 1):
        known = [each.done for each in readers if each.done is not None and each.count != 0]
        if total is not None:
            yield seq, position / total
        elif all(reader.done is not None for reader in readers):
            yield seq, sum(known) / len(known)
        else:
            yield seq, None


def in_turn(readers: Sequence[_PartReader]) -> Iterator[Seq]:
    for reader in readers:
        while reader.head is not None:
            yield from reader.take()
        reader.done = 1.0


def by_turns(turns: Indices, readers: Sequence[_PartReader]) -> Iterator[Seq]:
    for turn in turns:
        yield from readers[turn].take()
    yield from in_turn(readers)  # Reaching its end is what makes a stream check its count.


def by_progress(
    labels: Sequence[str], scale: Scale, seed: int, dataset: str, readers: Sequence[_PartReader]
) -> Iterator[Seq]:
    """Interleave parts of unknown length, by how far along each says it is."""
    noise = np.random.RandomState(seed)
    while unfinished := {
        label: reader for label, reader in zip(labels, readers, strict=True) if reader.head
    }:
        choices = list(unfinished.values())
        progress = [reader.ahead() or 0.0 for reader in choices]
        if scale:
            left = [count for reader in choices if (count := reader.left())]
            odds = left if len(left) == len(choices) else [1.0] * len(choices)
            yield from choices[_draw(odds, progress, scale, noise)].take()
        elif blind := [label for label, reader in unfinished.items() if reader.ahead() is None]:
            raise DataError(
                f"seq_ordering='interleave' needs each dataset's complete_frac, but {blind[0]!r} "
                "has none, as its length is unknown. Use seq_ordering='random_dataset'.",
                dataset=dataset,
            )
        else:
            yield from choices[progress.index(min(progress))].take()


def by_weight(
    parts: Mapping[str, Rows | Stream], weights: Sequence[float], seed: int, dataset: str
) -> Progressing:
    """Draw each turn. A part that ends starts again, until all have ended once."""
    draw, weighted = random.Random(seed), dict(zip(parts, weights, strict=True))
    seqs = {label: iterate(part) for label, part in parts.items()}
    unfinished = {label for label, weight in weighted.items() if weight}
    while True:
        (label,) = draw.choices(list(parts), weights)
        if (item := next(seqs[label], None)) is None:
            unfinished.discard(label)
            if not unfinished:
                return
            seqs[label] = iterate(parts[label])
            if (item := next(seqs[label], None)) is None:
                raise DataError(f"expected sequences in {label!r}, found none.", dataset=dataset)
        yield item[0], None
