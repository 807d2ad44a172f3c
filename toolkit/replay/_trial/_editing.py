"""Editing a trial's batches: which sequences take the place of those under suspicion."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from toolkit.datasets._api import BatchAddress, LoaderHandle, SequenceAddress
from toolkit.replay._experiment import (
    SOON,
    Drop,
    Experiment,
    Given,
    Keep,
    Reseed,
    Resize,
    Swap,
    Use,
)
from toolkit.replay._protocol import Lengths

_POOL_BATCHES = 64
_POOL_SEQUENCES = 1024
_POOL_TO_READ = 128  # Where only reading a sequence tells its length.
_LEAST_BATCHES_WORTH = 2
_REMEMBERED_BATCHES = 8


class Member(NamedTuple):
    address: SequenceAddress
    tag: str
    lengths: tuple[int, ...] | None


class Edited(NamedTuple):
    """`sequences` is None for a batch that stays as it is."""

    sequences: list[SequenceAddress] | None
    swapped: int = 0
    stretch: float = 1.0


class Editor:
    """`lengths` holds what earlier trials have measured, and gets what this one does."""

    def __init__(self, experiment: Experiment, lengths: Lengths) -> None:
        self._swap, self._resize = experiment.get(Swap), experiment.get(Resize)
        self._reseed = experiment.get(Reseed)
        keep, drop = experiment.get(Keep), experiment.get(Drop)
        self._kept, self._dropped = _by_batch(keep), _by_batch(drop)
        self._lengths, self._may_read = lengths, may_read(experiment)
        self._pools: dict[tuple[str, int], _Pool] = {}  # For each dataset of each loader.

    def revise(self, batch: Given, handle: LoaderHandle, skipped: Collection[str]) -> Edited:
        swap = self._swap if self._swap and batch.number >= self._swap.since else None
        dropped = {use.tag for use in self._dropped.get(batch[:2], ())}
        if swap is None and not dropped:
            return Edited(None)
        # With several ranks, a skipped sequence's place is filled.
        is_filled = swap is not None and batch.address.world_size > 1
        members = members_of(handle, batch.address, () if is_filled else skipped)
        members = [member for member in members if member.tag not in dropped]
        if swap is None or not members:
            return Edited([member.address for member in members])

        def measure(member: Member) -> tuple[int, ...]:
            return self._measure(batch.loader, handle, member)

        rows = len(members)
        rows = max(1, round(rows * self._resize.factor)) if self._resize else rows
        slots = list(itertools.islice(itertools.cycle(members), rows))
        if swap.source == "copies":
            usable = [member for member in members if member.tag not in skipped] or members
            stand_ins = [usable[swap.variant % len(usable)]] * rows
        else:
            data = batch.loader, handle.data_since(batch.address)
            if data not in self._pools:
                pool = _gather(handle, batch.address, swap, members, {*skipped, *swap.avoid})
                self._pools[data] = _Pool(pool, measure, swap.variant, rows)
            if not (stand_ins := self._pools[data].like(slots)):
                return Edited([m.address for m in members if m.tag not in skipped])
        sequences = [member.address for member in stand_ins]
        kept = self._place(batch, handle, sequences)
        stretch = _stretch(map(measure, members), map(measure, stand_ins))
        return Edited(sequences, len(sequences) - kept, stretch)

    def _place(self, batch: Given, handle: LoaderHandle, sequences: list[SequenceAddress]) -> int:
        """Put each kept sequence in, at its own row if that is free. Return their number."""
        uses = [use for use in self._kept.get(batch[:2], ()) if use.loader == batch.loader]
        tags: dict[BatchAddress, set[str]] = {}
        for use in uses:
            tags.setdefault(use.address, set()).add(use.tag)
        members = [
            m for at in sorted(tags) for m in members_of(handle, at, ()) if m.tag in tags[at]
        ]
        free, homeless = set(range(len(sequences))), []
        for member in members:
            address = member.address
            if self._reseed and batch.number >= self._reseed.since:
                address = in_later_epoch(handle, member, self._reseed.seed)
            if member.address.number in free:
                free.remove(member.address.number)
                sequences[member.address.number] = address
            else:
                homeless.append(address)
        for row, address in zip(sorted(free), homeless, strict=False):
            sequences[row] = address
        sequences += homeless[len(free) :]
        return len(members)

    def _measure(self, loader: str, handle: LoaderHandle, member: Member) -> tuple[int, ...]:
        if member.lengths is not None or not self._may_read:
            return member.lengths or ()
        if (key := (loader, member.address, member.tag)) not in self._lengths:
            self._lengths[key] = ()
            with contextlib.suppress(Exception):
                values = handle.read(member.address).values()
                self._lengths[key] = tuple(len(one) for one in values if getattr(one, "ndim", 0))
        return self._lengths[key]


class _Pool:
    """Stand-ins of equal length keep a batch's memory and its dropout masks.

    Each is used once while others last, since two of a kind can be a failure too.
    """

    def __init__(
        self,
        members: list[Member],
        measure: Callable[[Member], tuple[int, ...]],
        variant: int,
        rows: int,
    ) -> None:
        if variant:
            members = [members[n] for n in np.random.default_rng(variant).permutation(len(members))]
        self._members, self._measure = members, measure
        self._lengths = _matrix(map(measure, members))
        self._orders: dict[tuple[int, ...], list[int]] = {}
        # Otherwise the nearest in length would be the same in every variant.
        resting = len(members) // 2 if variant and len(members) >= 4 * rows else 0
        self._used = dict.fromkeys(range(resting))  # The oldest first.

    def like(self, slots: Sequence[Member]) -> list[Member]:
        found = []
        most_used = max(len(slots), len(self._members) - _LEAST_BATCHES_WORTH * len(slots))
        for slot in slots if self._members else ():
            if len(self._used) >= min(most_used, len(self._members)):
                del self._used[next(iter(self._used))]
            nearest = next(n for n in self._nearest(slot) if n not in self._used)
            self._used[nearest] = None
            found.append(self._members[nearest])
        return found

    def _nearest(self, slot: Member) -> list[int]:
        if (wanted := self._measure(slot)) not in self._orders:
            distances = np.abs(self._lengths - _matrix([wanted], self._lengths.shape[1])).sum(1)
            self._orders[wanted] = np.argsort(distances, kind="stable").tolist()
        return self._orders[wanted]


def may_read(experiment: Experiment) -> bool:
    """If the run failed in reading, reading a suspect only to look at it could fail as well."""
    return all(mark.stage != "fetching" for mark in experiment.horizon.position.loaders)


def batches_before(handle: LoaderHandle, address: BatchAddress) -> Iterator[BatchAddress]:
    """Yield the rank's earlier batches, the latest first, back to the last change of ranks."""
    while True:
        first = address.history[-1][0] if address.history else 0
        yield from (address._replace(batch=n) for n in reversed(range(first, address.batch)))
        if address.history or not handle.resumes or address.epoch <= handle.data_since(address):
            return
        address = address._replace(epoch=address.epoch - 1, batch=0)
        count = handle.count(address)
        if count is None:  # A stream would have to be read to its end.
            return
        address = address._replace(batch=count)


def awaits_data(handle: LoaderHandle, address: BatchAddress) -> bool:
    """Tell whether the program has yet to give the loader the dataset of that batch."""
    return handle.data_since(address) > handle.next_address().epoch


def _batches_after(handle: LoaderHandle, address: BatchAddress, most: int) -> list[BatchAddress]:
    later = (address._replace(batch=address.batch + 1 + n) for n in range(most))
    if (count := handle.count(address)) is None:
        return list(itertools.takewhile(handle.tags, later))
    return [one for one in later if one.batch < count]


def _gather(
    handle: LoaderHandle,
    address: BatchAddress,
    swap: Swap,
    members: list[Member],
    barred: Collection[str],
) -> list[Member]:
    """A loop may remember its last batches, so those that lie farthest off are preferred."""
    if swap.source == "later":
        skip = max(0, (handle.count(address) or 0) - address.batch - 1 - _POOL_BATCHES)
        last = _batches_after(handle, address._replace(batch=address.batch + skip), _POOL_BATCHES)
        batches = last[::-1]
    else:
        most = _POOL_BATCHES if swap.source == "earlier" else SOON
        batches = list(itertools.islice(batches_before(handle, address), most))
    if swap.source == "earlier" and len(batches) >= 2 * _REMEMBERED_BATCHES:
        del batches[:_REMEMBERED_BATCHES]
    if swap.source == "half":
        both = itertools.zip_longest(batches, _batches_after(handle, address, SOON))
        batches = [address, *filter(None, itertools.chain(*both))]
    most = _POOL_SEQUENCES if members[0].lengths is not None else _POOL_TO_READ
    pool: dict[str, Member] = {}
    for batch in batches:
        for member in members_of(handle, batch, barred):
            if swap.source != "half" or _half_of(member.tag) == swap.variant % 2:
                pool.setdefault(member.tag, member)
        if len(pool) >= max(most, _LEAST_BATCHES_WORTH * len(members)):
            break
    return list(pool.values())[:: -1 if swap.source == "earlier" else 1]


def _half_of(tag: str) -> int:
    return zlib.crc32(ascii(tag).encode()) >> 16 & 1


def members_of(
    handle: LoaderHandle, address: BatchAddress, without: Collection[str]
) -> list[Member]:
    tags, lengths = handle.tags(address), handle.lengths(address)
    return [
        Member(SequenceAddress(address, n), tag, tuple(lengths[n]) if lengths else None)
        for n, tag in enumerate(tags)
        if tag not in without
    ]


def in_later_epoch(handle: LoaderHandle, member: Member, epochs: int) -> SequenceAddress:
    """Another epoch augments it otherwise. A loader that cannot find it there keeps it as it is."""
    batch = member.address.batch
    with contextlib.suppress(Exception):
        found = handle.find(member.tag, batch._replace(epoch=batch.epoch + epochs, history=()))
        if len(found) == 1 and (tags := handle.tags(found[0])).count(member.tag) == 1:  # No chunks.
            return SequenceAddress(found[0], tags.index(member.tag))
    return member.address


def _by_batch(some: Keep | Drop | None) -> dict[tuple[int, int], list[Use]]:
    found: dict[tuple[int, int], list[Use]] = {}
    for use in some.uses if some else ():
        found.setdefault(use[:2], []).append(use)
    return found


def _matrix(lengths: Iterable[tuple[int, ...]], width: int | None = None) -> np.ndarray:
    rows = list(lengths)
    width = max(map(len, rows), default=0) if width is None else width
    return np.array([(*row, *[0] * width)[:width] for row in rows], float).reshape(len(rows), width)


def _stretch(own: Iterable[tuple[int, ...]], others: Iterable[tuple[int, ...]]) -> float:
    """Padded batches take room by their longest sequence, and packed ones by the mean."""
    stretch = 1.0
    keys = zip(zip(*own, strict=False), zip(*others, strict=False), strict=False)
    for real, fake in keys:
        means = sum(real) * len(fake) / (max(1, sum(fake)) * len(real))
        stretch = max(stretch, max(real) / max(1, *fake), means)
    return stretch
