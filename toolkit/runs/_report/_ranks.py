"""The ranks of a run as a few rows: those that stand at the same place share one."""

import os
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from toolkit.runs._report._summary import RunSummary
from toolkit.runs._store import _notices
from toolkit.runs._store._crash import Ending
from toolkit.runs._store._folder import discard
from toolkit.runs._store._hang import (
    Hang,
    StackLine,
    StackSample,
    find_hang,
    laggards,
    name_ranks,
    read_sample,
    sample_versions,
)
from toolkit.runs._store._positions import RankPosition, last_moved, read_position

_Key = TypeVar("_Key")

_MOST_GROUPS = 12
_MOST_LINES = 8
_MOST_MESSAGES = 3
# A rank in which no Python runs answers after some seconds. Among many, one is too often silent.
_FEW_RANKS = 64
_SECONDS_FOR_FEW, _SECONDS_FOR_MANY = 10.0, 1.0


class LiveRank(NamedTuple):
    """`sample` is None for a rank that has not answered."""

    position: RankPosition
    step: int | None
    idle: float | None
    sample: StackSample | None


class LiveRanks(NamedTuple):
    ranks: dict[int, LiveRank]
    hang: Hang | None
    laggards: list[int]


def look_at(summary: RunSummary) -> LiveRanks:
    """Ask each rank of a running run where it stands. That does not hold its loop up."""
    folder, world_size = summary.folder, summary.record.latest.world_size
    before, answered = sample_versions(folder), set[str]()
    if os.access(folder.notices, os.W_OK):
        notice = _notices.SHOW_STACKS + os.urandom(4).hex()
        _notices.post(folder, notice)
        seconds = _SECONDS_FOR_FEW if world_size <= _FEW_RANKS else _SECONDS_FOR_MANY
        deadline = time.monotonic() + seconds
        try:
            while len(answered) < world_size and time.monotonic() < deadline:
                time.sleep(0.05)
                answered |= {n for n, v in sample_versions(folder).items() if v != before.get(n)}
        finally:
            discard(folder.notices / notice)
    ranks, now = {}, time.time()
    for rank in range(world_size):
        position, seen = read_position(folder, rank), read_sample(folder, rank)
        # One that stood still is removed at the next progress, so it is still true.
        if seen is not None and (f"rank{rank}.json" in answered or seen.stood_still):
            ranks[rank] = LiveRank(position, seen.step, seen.idle + max(now - seen.time, 0), seen)
        else:
            moved = last_moved(folder, rank)
            ranks[rank] = LiveRank(position, position.step, moved and max(now - moved, 0), None)
    positions = {rank: live.position for rank, live in ranks.items()}
    hang = find_hang({r: live.sample for r, live in ranks.items() if live.sample}, positions)
    return LiveRanks(ranks, hang, hang.awaited if hang else laggards(positions))


def by_ranks(
    pairs: Iterable[tuple[int, _Key]], most: int
) -> tuple[dict[_Key, list[int]], list[int]]:
    """Return the ranks that share each of the first few keys, and all other ranks."""
    groups: dict[_Key, list[int]] = {}
    rest: list[int] = []
    for rank, key in pairs:
        (groups.setdefault(key, []) if key in groups or len(groups) < most else rest).append(rank)
    return groups, rest


def progress_rows(live: LiveRanks) -> Iterator[tuple[str, ...]]:
    places, behind = [], set(live.laggards)
    for rank, one in sorted(live.ranks.items(), key=lambda item: item[0] not in behind):
        batch = one.position.batch
        place = f"epoch {batch.address.epoch}, batch {batch.address.batch}" if batch else ""
        remark = "has ended" if one.position.ended else "the laggard" if rank in behind else ""
        places.append((rank, (f"step {one.step or 0}", place, remark)))
    groups, rest = by_ranks(places, _MOST_GROUPS)
    for (step, place, remark), ranks in groups.items():
        idle = max(live.ranks[rank].idle or 0 for rank in ranks)
        yield name_ranks(ranks), step, place, f"{idle:.0f} s since progress", remark
    if rest:
        yield name_ranks(rest), "elsewhere", "", "", ""


def grouped_stacks(samples: Mapping[int, StackSample | None], first: list[int]) -> str:
    """Write each stack once, innermost line last. The ranks in `first` lead, then the fewest."""
    stacks = {rank: _shown(seen.stack) if seen else () for rank, seen in samples.items()}
    leading, counts = {stacks.get(rank) for rank in first}, Counter(stacks.values())
    ordered = sorted(stacks.items(), key=lambda s: (s[1] not in leading, not s[1], counts[s[1]]))
    (groups, rest), lines = by_ranks(ordered, _MOST_GROUPS), []
    for stack, ranks in groups.items():
        lines.append(name_ranks(ranks) + (":" if stack else ": gave no stack"))
        lines += [f"  {line}" for line in stack]
    if rest:
        lines.append(f"{name_ranks(rest)}: elsewhere; --json has each stack")
    return "\n".join(lines)


def native_messages(endings: Sequence[Ending]) -> str:
    said = ((one.rank, text) for one in endings if (text := one.native_message))
    groups, rest = by_ranks(said, _MOST_MESSAGES)
    lines = [f"{name_ranks(r)}:\n{textwrap.indent(text, '  ')}" for text, r in groups.items()]
    if rest:
        lines.append(f"{name_ranks(rest)}: other words; --json has each message")
    return "\n".join(lines)


def _shown(stack: list[StackLine]) -> tuple[StackLine, ...]:
    """Keep the user's own lines, which have their source, and the innermost."""
    own = [line for line in stack[:-1] if line.source]
    return (*own[1 - _MOST_LINES :], *stack[-1:])
