"""Where a number lies on a chart, and which numbers get a label."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_TICKS = 5


class Axis(NamedTuple):
    """Puts the numbers from `low` to `high` at the coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def place(self, numbers: ArrayLike) -> NDArray[np.float64]:
        # Halves, because the difference of two large numbers may be too large for a float.
        scaled = np.log10 if self.is_log else lambda number: np.divide(number, 2)
        low, high = scaled(self.low), scaled(self.high)
        offsets = scaled(np.asarray(numbers, np.float64)) - low
        shares = offsets / (high - low) if high > low else offsets + 0.5
        return np.asarray(self.start + (self.end - self.start) * shares)

    def ticks(self, *, whole: bool = False) -> list[float]:
        """Return a few round numbers."""
        low, high = self.low, self.high
        if self.is_log and high > 10 * low:
            powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
            if len(powers) > 2:
                return [10.0**power for power in powers[:: math.ceil(len(powers) / _TICKS)]]
            near = (f"{k}e{p}" for p in (powers.start - 1, *powers) for k in (1, 2, 5))
            return [number for number in map(float, near) if low <= number <= high]
        least = max(high / _TICKS - low / _TICKS, float(whole))
        if low == high or least < 1e-300:
            return [low]
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)] or [low]


def tick_labels(ticks: list[float]) -> list[str]:
    """Use as few digits as tell the ticks apart and state them truly."""
    gap = min(np.diff(ticks), default=abs(ticks[0]))
    for digits in range(4, 17):
        labels = [f"{tick:.{digits}g}" for tick in ticks]
        if all(abs(float(a) - b) <= gap / 100 for a, b in zip(labels, ticks, strict=True)):
            break
    return labels
