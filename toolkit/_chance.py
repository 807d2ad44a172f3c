"""Telling a pattern from luck."""

import math


def is_beyond_luck(share: float, count: int, chance: float, luck: float = 1e-6) -> bool:
    """Tell whether that `share` of `count` events, each of that `chance`, is rarer than `luck`.

    It uses Chernoff's bound on the binomial tail, so it errs towards False.
    """
    if share <= chance:
        return False
    parts = (share, chance), (1 - share, 1 - chance)
    return count * sum(p * math.log(p / q) for p, q in parts if p) > -math.log(luck)
