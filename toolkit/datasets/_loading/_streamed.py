"""An epoch that is cut into batches while it is read.

Every rank reads the whole stream and keeps its own batches, so all ranks agree on every step.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from toolkit.datasets._loading._chunks import chunk_of
from toolkit.datasets._loading._cutting import cut_evenly, deal
from toolkit.datasets._loading._epoch import Epoch, Losses, Recipe, Step, Steps, last_change
from toolkit.datasets._loading._planned import cannot_divide
from toolkit.datasets._loading._rules import UNLIMITED, Lengths
from toolkit.datasets._loading._supervision import Place
from toolkit.datasets._rows import Stream, pad
from toolkit.datasets._spec import Seq

# Under `uneven="split"`, this many steps are read ahead, so that the last ones can still be split.
_STEPS_HELD = 3


class _Entry(NamedTuple):
    seq: Seq
    done: int
    complete_frac: float | None


_Group = list[_Entry]


class StreamedEpoch(Epoch):
    is_stream = True

    def __init__(self, recipe: Recipe, number: int, stream: Stream) -> None:
        super().__init__(recipe, number, stream.spec)
        # The dataset is kept in place of its stream, since it can be pickled for a worker.
        self._dataset = recipe.dataset
        self._num_seqs = stream.count

    def count(self, place: Place) -> int | None:
        rules, world_size = self._rules, place.world_size
        if self._num_seqs is None or rules.needs_lengths:
            unsure = self._num_seqs is None or rules.batch_size == 1
            if unsure and self._uneven == "split" and world_size > 1:
                raise self._cannot_split(world_size, "it is a stream of unknown length")
            return None
        steps, start = last_change(place)
        left = self._num_seqs - start
        left -= left % rules.batch_size if rules.drop_last else 0
        edges = cut_evenly(left, rules.batch_size)
        dealt = deal(edges, world_size, self._uneven)
        if dealt is None:
            raise self._cannot_split(world_size, cannot_divide(edges, world_size))
        return steps + len(range(place.rank, len(dealt) - 1, world_size))

    def losses(self, place: Place) -> Losses:
        return {}

    def tags(self, place: Place) -> list[str]:
        return []

    def fetch(self, place: Place, rows: Sequence[int] | None = None) -> Step | None:
        groups = next(self._rounds_from(place, Counter()), [])
        return self._step(groups, place.rank, rows) if place.rank < len(groups) else None

    def steps(self, place: Place, stride: int = 1) -> Steps:
        tally: Counter[str] = Counter()
        for groups in itertools.islice(self._rounds_from(place, tally), 0, None, stride):
            if place.rank < len(groups):
                yield self._step(groups, place.rank)
        return {
            **self._filter_losses(tally["filtered"], tally["read"]),
            **self._uneven_losses(tally["uneven"], place.world_size),
        }

    def _step(self, groups: list[_Group], rank: int, rows: Sequence[int] | None = None) -> Step:
        seqs = [entry.seq for entry in groups[rank]]
        seqs = seqs if rows is None else [seqs[row] for row in rows]
        keys = {
            key: pad([seq[key] for seq in seqs], self.spec[key], value)
            for key, value in self._padding.values.items()
        }
        last, tags = groups[-1][-1], [seq.tag for seq in seqs]
        return Step(self._padding.enlarge(keys), last.done, last.complete_frac, tags)

    def _rounds_from(self, place: Place, tally: Counter[str]) -> Iterator[list[_Group]]:
        """Yield all ranks' batches of each step from `place` on."""
        steps, start = last_change(place)
        groups = self._groups(itertools.islice(self._entries(tally), start, None))
        rounds = self._rounds(groups, place.world_size, tally)
        return itertools.islice(rounds, place.batch - steps, None)

    def _rounds(
        self, groups: Iterator[_Group], world_size: int, tally: Counter[str]
    ) -> Iterator[list[_Group]]:
        splitting = self._uneven == "split" and world_size > 1
        held: list[_Group] = []
        try:
            for group in groups:
                held.append(group)
                if len(held) == world_size * (_STEPS_HELD if splitting else 1):
                    yield held[:world_size]
                    del held[:world_size]
        except Exception:
            # The failure belongs to a later step than those that are complete.
            yield from _in_rounds(held[: len(held) - len(held) % world_size], world_size)
            raise
        edges = np.cumsum([0, *map(len, held)])
        dealt = deal(edges, world_size, self._uneven)
        if dealt is None:
            raise self._cannot_split(world_size, f"the last {cannot_divide(edges, world_size)}")
        tally["uneven"] = int(edges[-1] - dealt[-1])
        entries = [entry for group in held for entry in group]
        yield from _in_rounds([entries[a:b] for a, b in itertools.pairwise(dealt)], world_size)

    def _groups(self, entries: Iterator[_Entry]) -> Iterator[_Group]:
        group: _Group = []
        room = UNLIMITED
        for entry in entries:
            capacity = int(self._rules.capacities(_lengths_of(entry.seq), 1)[0])
            if len(group) >= capacity:
                yield group
                group, room = [], UNLIMITED
            group.append(entry)
            room = min(room, capacity)
            if len(group) == room:
                yield group
                group, room = [], UNLIMITED
        if group and not self._rules.drop_last:
            yield group

    def _entries(self, tally: Counter[str]) -> Iterator[_Entry]:
        done = itertools.count(1)
        for seq, complete_frac in cast(Stream, self._dataset._epoch(self.number)).open():
            parts = self._filter_and_chunk(seq)
            tally["read"] += 1
            tally["filtered"] += not parts
            yield from (_Entry(part, next(done), complete_frac) for part in parts)

    def _filter_and_chunk(self, seq: Seq) -> list[Seq]:
        rules, lengths = self._rules, _lengths_of(seq)
        if not rules.keeps(lengths, 1)[0]:
            return []
        if not rules.chunk_sizes:
            return [seq]
        count = rules.count_chunks(lengths, lambda _: seq.tag, self._name)[0]
        return [Seq(seq.tag, chunk_of(seq, number, rules)) for number in range(count)]


def _lengths_of(seq: Seq) -> Lengths:
    return lambda key: np.array([len(seq[key])])


def _in_rounds(groups: list[_Group], world_size: int) -> Iterator[list[_Group]]:
    return (groups[at : at + world_size] for at in range(0, len(groups), world_size))
