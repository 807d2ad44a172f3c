"""Editing a trial's batches: which sequences take the place of those under suspicion."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from toolkit.datasets._api import BatchAddress, LoaderHandle, SequenceAddress
from toolkit.runs._replay._plan import Edit, OutcomeFile
from toolkit.runs._replay._trial._addresses import batches_after, batches_before

_POOL_BATCHES = 64
_POOL_SEQUENCES = 1024
_LEAST_BATCHES_WORTH = 2


class _Member(NamedTuple):
    address: SequenceAddress
    tag: str
    lengths: tuple[int, ...]


class Editor:
    def __init__(self, edit: Edit, notes: OutcomeFile) -> None:
        self._edit = edit
        self._notes = notes
        self._pools: dict[str, list[_Member]] = {}

    def revise(
        self,
        number: int,
        loader: str,
        handle: LoaderHandle,
        address: BatchAddress,
        skipped: Collection[str],
    ) -> list[SequenceAddress] | None:
        edit = self._edit
        replaced = edit.replaced.get(number)
        replaces_all = replaced is None and edit.all_from is not None and number >= edit.all_from
        is_thin = edit.thin_from is not None and number >= edit.thin_from
        if not (replaced or replaces_all or is_thin):
            return None
        members = _members(handle, address, skipped)
        staying = [] if replaces_all else [m for m in members if m.tag not in (replaced or ())]
        if is_thin:
            return [member.address for member in staying[:1]]
        if loader not in self._pools:
            self._pools[loader] = self._pool(handle, address, staying, len(members), skipped)
        taken = {member.tag for member in members} if edit.stand_ins == "others" else set()
        free = [member for member in self._pools[loader] if member.tag not in taken]
        batch = []
        for member in members:
            if member in staying:
                batch.append(member)
            elif candidates := free or staying or self._pools[loader]:
                batch.append(stand_in := _most_like(member, candidates))
                if edit.stand_ins == "others":  # Two of a kind in one batch can be a failure too.
                    free = [other for other in free if other.tag != stand_in.tag]
        if len(batch) < len(members):
            self._notes.note(lacked_stand_ins=True)
        if replaced and _longest(batch) != _longest(members):
            self._notes.note(reshaped=True)
        return [member.address for member in batch]

    def _pool(
        self,
        handle: LoaderHandle,
        address: BatchAddress,
        staying: list[_Member],
        size: int,
        skipped: Collection[str],
    ) -> list[_Member]:
        """Prefer the batches just before the first edit, which the run has come through."""
        if self._edit.stand_ins == "copies":
            return staying
        barred = {*skipped, *self._edit.avoid}
        pool: list[_Member] = []
        for earlier in itertools.islice(batches_before(handle, address), _POOL_BATCHES):
            pool += _members(handle, earlier, barred)
            if len(pool) >= max(_POOL_SEQUENCES, _LEAST_BATCHES_WORTH * size):
                break
        for later in batches_after(handle, address, _POOL_BATCHES) if len(pool) < size else ():
            pool += _members(handle, later, barred)
            if len(pool) >= _LEAST_BATCHES_WORTH * size:
                break
        return pool or staying


def _members(handle: LoaderHandle, address: BatchAddress, without: Collection[str]) -> list[_Member]:
    tags = handle.tags(address)
    lengths = handle.lengths(address) or [()] * len(tags)
    return [
        _Member(SequenceAddress(address, number), tag, tuple(lengths[number]))
        for number, tag in enumerate(tags)
        if tag not in without
    ]


def _most_like(member: _Member, candidates: Sequence[_Member]) -> _Member:
    """With the same lengths, the batch keeps its memory and its dropout masks."""

    def distance(other: _Member) -> int:
        return sum(abs(a - b) for a, b in zip(member.lengths, other.lengths, strict=False))

    same = next((other for other in candidates if other.lengths == member.lengths), None)
    return same or min(candidates, key=distance)


def _longest(members: Sequence[_Member]) -> list[int]:
    return [max(lengths) for lengths in zip(*(member.lengths for member in members), strict=False)]
