"""Where reading a sequence has failed: reading it and the rest of its epoch, without the loop."""

import itertools
import time
from collections.abc import Callable, Collection

from toolkit import diagnostics
from toolkit.datasets._api import LoaderHandle, SequenceAddress, tag_being_read
from toolkit.replay._experiment import COMMON_SHARE, ReadAlone, ReadFailures, Use
from toolkit.replay._oracles import Signature, signature_of
from toolkit.replay._trial._editing import Member, in_later_epoch, members_of

_OTHER_DRAWS = 5
_ENOUGH_FOR_A_SHARE = 32


def read_alone(
    handle: LoaderHandle,
    question: ReadAlone,
    skipped: Collection[str],
    on_batch: Callable[[], None],
) -> ReadFailures | None:
    """None if that settles nothing: a failure depends on draws or on state, or too many fail."""
    first, began = question.use, time.monotonic()
    start, count = first.address, handle.count(first.address)
    own = members_of(handle, start, skipped)
    suspect = next((member for member in own if member.tag == first.tag), None)
    if count is None or suspect is None:
        return None
    if (signature := _failure(handle, suspect.address, first.tag)) is None:
        return None
    if signature[0] != question.kind:
        return None
    found, good = ReadFailures([], [], {}), 0
    ranks = sorted(range(start.world_size), key=lambda rank: rank != start.rank)
    for number, rank in itertools.product(range(start.batch, count), ranks):
        limit = question.most_seconds if found.uses[1:] else question.seconds
        if found.batches and time.monotonic() - began > limit:
            break
        address = start._replace(batch=number, rank=rank)
        members = members_of(handle, address, {*skipped, *(use.tag for use in found.uses)})
        for member in members:
            if (failure := _failure(handle, member.address, member.tag)) is None:
                good += 1
            elif failure != signature:
                found.others.append(member.tag)
            elif _always_fails(handle, member, signature):
                place = first.number + number - start.batch, rank, first.loader, address
                found.uses.append(Use(*place, member.tag))
            else:
                return None
        found.batches[address[:3]] = len(members)
        on_batch()
        if len(found.uses) >= max(_ENOUGH_FOR_A_SHARE, COMMON_SHARE * sum(found.batches.values())):
            return None
    tried = start.batch * len(own) + sum(found.batches.values())
    is_rare = good and len(found.uses) <= COMMON_SHARE * tried
    is_complete = len(found.batches) == (count - start.batch) * len(ranks)
    has_first = any(use.tag == first.tag for use in found.uses)
    return found._replace(is_complete=is_complete) if is_rare and has_first else None


def _always_fails(handle: LoaderHandle, member: Member, signature: Signature) -> bool:
    places = (in_later_epoch(handle, member, later) for later in range(1, _OTHER_DRAWS + 1))
    return all(
        place != member.address and _failure(handle, place, member.tag) == signature
        for place in places
    )


def _failure(handle: LoaderHandle, address: SequenceAddress, tag: str) -> Signature | None:
    try:
        handle.read(address)
    except Exception as error:
        if tag_being_read(error) != tag:
            return ("another's",)
        return signature_of(diagnostics.capture(error, with_vars=False))
    return None
