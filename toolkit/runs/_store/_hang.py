"""Which ranks the others were waiting for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from toolkit.runs._store._positions import RankPosition
from toolkit.runs._store._sightings import Collective, Sighting, is_waiting

_MOST_RANGES = 8


class Hang(NamedTuple):
    """`awaited` is empty where nothing sets a rank apart. `evidence` says how it is known."""

    awaited: list[int]
    evidence: str


def find_hang(
    sightings: Mapping[int, Sighting], positions: Mapping[int, RankPosition]
) -> Hang | None:
    """Judge the ranks in `positions`. Returns None if none of several was seen to stand still."""
    if len(positions) < 2 or not any(seen.stood_still for seen in sightings.values()):
        return None
    waiting = {rank for rank, seen in sightings.items() if is_waiting(seen.stack)}
    elsewhere = sorted(set(sightings) - waiting)
    if recorded := _by_flight_recorder(sightings, elsewhere if waiting else []):
        return recorded
    silent = sorted(set(positions) - set(sightings))
    if waiting and elsewhere:
        return Hang(elsewhere, f"{name_ranks(waiting)} stood in a call that needs all ranks.")
    if waiting and silent:
        return Hang(silent, "All others stood in a call that needs all ranks.")
    if behind := laggards(positions):
        return Hang(behind, "The others had come further.")
    return Hang([], "Cannot tell which rank was waited for: all had come equally far.")


def laggards(positions: Mapping[int, RankPosition]) -> list[int]:
    """Return the ranks that are furthest behind, unless all have come equally far."""
    # Steps will not do where there are batches: many loops log on rank 0 only.
    marks = {rank: {m.loader: m for m in at.loaders} for rank, at in positions.items()}
    loaders = sorted(set.intersection(*map(set, marks.values())))
    reached: dict[int, list[tuple[int, ...]]] = {
        rank: [(*own[name].address[:2], own[name].stage != "fetching") for name in loaders]
        for rank, own in marks.items()
    }
    if not loaders and all(at.step for at in positions.values()):
        reached = {rank: [(at.step or 0,)] for rank, at in positions.items()}
    least = min(reached.values())
    behind = sorted(rank for rank in reached if reached[rank] == least)
    return behind if len(behind) < len(reached) else []


def name_ranks(ranks: Iterable[int]) -> str:
    """Write `rank 3`, or `ranks 0-2, 4-511`."""
    ordered, spans = sorted(ranks), list[list[int]]()
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    words = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:_MOST_RANGES])
    more = f", ... ({len(ordered)} in all)" if len(spans) > _MOST_RANGES else ""
    return f"rank{'s' * (len(ordered) > 1)} {words}{more}"


def _by_flight_recorder(sightings: Mapping[int, Sighting], elsewhere: list[int]) -> Hang | None:
    calls: dict[tuple[str, int], dict[int, Collective]] = defaultdict(dict)
    latest: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, seen in sightings.items():
        for call in seen.collectives:
            calls[call.group, call.number][rank] = call
            latest[call.group][rank] = call.number
    for _, made in sorted(calls.items()):
        if mismatch := _mismatch(made):
            return mismatch
    behind: dict[int, Collective] = {}
    ahead: set[int] = set()
    for group, numbers in latest.items():
        least = min(numbers.values())
        ahead |= {rank for rank in numbers if numbers[rank] > least}
        if missed := next(iter(calls[group, least + 1].values()), None):
            behind |= {rank: missed for rank in numbers if numbers[rank] == least}
    # A rank that is behind in one group may itself be waiting in another.
    awaited = sorted(rank for rank in behind if rank not in ahead)
    awaited = [rank for rank in awaited if rank in elsewhere] if elsewhere else awaited
    if not awaited:
        return None
    call = behind[awaited[0]]
    return Hang(awaited, f"{name_ranks(awaited)} never called {_place(call)}, {_spelt(call)}.")


def _mismatch(made: Mapping[int, Collective]) -> Hang | None:
    kinds = Counter(map(_spelt, made.values())).most_common()
    if len(kinds) < 2:
        return None
    callers = {kind: [r for r in made if _spelt(made[r]) == kind] for kind, _ in kinds}
    told = "; ".join(f"{name_ranks(callers[kind])} called {kind}" for kind, _ in kinds[:4])
    words = f"The ranks did not match in {_place(next(iter(made.values())))}: {told}."
    if kinds[0][1] == kinds[1][1]:
        return Hang([], f"{words} Cannot tell which is right.")
    return Hang(sorted(set(made) - set(callers[kinds[0][0]])), words)


def _place(call: Collective) -> str:
    return f"collective {call.number} of the process group {call.group}"


def _spelt(call: Collective) -> str:
    return f"{call.name} of {call.inputs}" if call.inputs else call.name
