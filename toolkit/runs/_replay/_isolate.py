"""Narrowing a failing batch down to the rows that it takes."""

import bisect
import functools
from collections.abc import Callable


def smallest_failing(count: int, fails: Callable[[tuple[int, ...]], bool]) -> tuple[int, ...]:
    """Return rows that fail together and of which none can be spared, given that all `count` fail.

    Each round bisects for the shortest prefix that fails along with the rows found so far; that
    prefix's last row is needed. One guilty row among n costs about log2(n) + 1 trials.
    """
    everything = tuple(range(count))
    failing = functools.cache(lambda rows: rows == everything or (bool(rows) and fails(rows)))
    needed: tuple[int, ...] = ()
    while not failing(needed):
        candidates = everything[: needed[0] if needed else count]
        needed = (_last_needed(candidates, needed, failing), *needed)
    # Bisection assumes that more rows never heal a failure. Where they do, it may keep too many.
    while spare := [row for row in needed if failing(_without(needed, row))]:
        needed = _without(needed, spare[0])
    return needed


def _last_needed(
    candidates: tuple[int, ...], needed: tuple[int, ...], failing: Callable[[tuple[int, ...]], bool]
) -> int:
    # A failure of sheer size, such as out of memory, needs row after row: one trial for each.
    if len(needed) > 1 and not failing(candidates[:-1] + needed):
        return candidates[-1]
    return bisect.bisect_left(
        candidates[:-1], True, key=lambda row: failing(candidates[: row + 1] + needed)
    )


def _without(rows: tuple[int, ...], row: int) -> tuple[int, ...]:
    return tuple(other for other in rows if other != row)
