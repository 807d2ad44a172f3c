"""The `epoch_wise_filter` option: a curriculum that starts with short sequences."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._spec import Array
from toolkit.datasets._core._views import Selected

_EXAMPLE = '{(1, 5): {"max_mean_len": 200}}'


class EpochWiseFilter:
    """In the given ranges of epochs, keeps the shortest sequences up to a mean sort length."""

    def __init__(self, ranges: Mapping[Any, Mapping[str, Any]] | None, *, dataset: str) -> None:
        who = f"Dataset {dataset!r}: epoch_wise_filter"
        if not isinstance(ranges, Mapping | None):
            raise ToolkitTypeError(f"{who} must be a dict, as in {_EXAMPLE}; found {ranges!r}.")
        given = (ranges or {}).items()
        self._rules = sorted((*epoch_range(span, who), _limit(rule, who)) for span, rule in given)

    def apply(self, rows: Selected, epoch: int) -> Selected:
        """Filter an epoch's order, and keep the rest as it is."""
        for first, last, limit in self._rules:
            if limit and first <= epoch <= last and len(rows):
                lengths = rows.sort_lengths()
                by_length = np.lexsort((rows.indices, lengths))
                shortest = by_length[: _how_many(lengths[by_length], limit)]
                kept = np.flatnonzero(np.isin(rows.indices, rows.indices[shortest]))
                rows = rows.keep(kept)
        return rows

    def __repr__(self) -> str:
        return f"EpochWiseFilter({self._rules})"


def _how_many(ascending: Array, limit: float) -> int:
    """Count up to and including the sequence that takes the mean to `limit`.

    Where several counts give exactly that mean, RETURNN's is the first that a bisection meets.
    """
    means = np.cumsum(ascending) / np.arange(1, len(ascending) + 1)
    low, high = 1, len(means) + 1
    while low < high and (mean := means[(middle := (low + high) // 2) - 1]) != limit:
        low, high = (middle + 1, high) if mean < limit else (low, middle)
    return (low + high) // 2


def epoch_range(given: object, who: str) -> tuple[int, float]:
    """Return the first epoch and the last, which may be infinite."""
    match given:
        case (int() | None as first, int() | None as last):
            first, end = 1 if first is None else first, math.inf if last in (None, -1) else last
            if end is not None and 1 <= first <= end:
                return first, end
    raise ToolkitValueError(
        f"{who} needs ranges (first epoch, last epoch or None), as in {_EXAMPLE}; found {given!r}."
    )


def _limit(rule: object, who: str) -> float:
    if isinstance(rule, Mapping) and set(rule) <= {"max_mean_len"}:
        limit = rule.get("max_mean_len") or 0
        if isinstance(limit, Real):
            return float(limit)
    raise ToolkitValueError(
        f"{who} supports only a number as max_mean_len, as in {_EXAMPLE}; found {rule!r}."
    )
