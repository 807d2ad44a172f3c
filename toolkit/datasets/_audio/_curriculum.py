"""LibriSpeech's `epoch_wise_filter`, which can choose parts and has an older rule for lengths."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Indices
from toolkit.datasets._core._views import Selected
from toolkit.datasets._order._epoch_filter import EpochWiseFilter, epoch_range


class _Rule(NamedTuple):
    first: int
    last: float
    subdirs: list[str] | None
    new_filter: EpochWiseFilter | None
    max_mean_len: float | None


class Curriculum:
    """`parts` holds each sequence's position in `subdirs`."""

    def __init__(
        self,
        ranges: Mapping[Any, Mapping[str, Any]] | None,
        subdirs: Sequence[str],
        parts: Indices,
        *,
        dataset: str,
    ) -> None:
        self._subdirs, self._parts, self._dataset = subdirs, parts, dataset
        self._who = f"Dataset {dataset!r}: epoch_wise_filter"
        ranges = {} if ranges is None else ranges
        if not isinstance(ranges, Mapping) or not all(
            isinstance(x, Mapping) for x in ranges.values()
        ):
            raise self._refusal(f"a dict from a range of epochs to a dict; found {ranges!r}")
        rules = [self._rule(epochs, options) for epochs, options in ranges.items()]
        self._rules = sorted(rules, key=lambda rule: rule[:2])

    def apply(self, rows: Selected, epoch: int) -> Selected:
        """Filter an epoch's order."""
        for rule in self._rules:
            if not rule.first <= epoch <= rule.last or not len(rows):
                continue
            if rule.subdirs is not None:
                rows = self._within(rule.subdirs, rows, epoch)
            if rule.new_filter:
                rows = rule.new_filter.apply(rows, epoch)
            elif rule.max_mean_len:
                rows = _shortest(rows, rule.max_mean_len)
        return rows

    def __repr__(self) -> str:
        return repr([tuple(rule) for rule in self._rules])

    def _rule(self, epochs: Any, options: Mapping[str, Any]) -> _Rule:
        rest = dict(options)
        subdirs, is_new = rest.pop("subdirs", None), rest.pop("use_new_filter", False)
        # This checks the other options, whichever rule is used.
        new_filter = EpochWiseFilter({epochs: rest}, dataset=self._dataset)
        if not isinstance(subdirs, list | tuple | None):
            raise self._refusal(f"a list as subdirs; found {subdirs!r}")
        return _Rule(
            *epoch_range(epochs, self._who),
            subdirs=None if subdirs is None else list(subdirs),
            new_filter=new_filter if is_new else None,
            max_mean_len=rest.get("max_mean_len"),
        )

    def _refusal(self, need: str) -> ToolkitValueError:
        return ToolkitValueError(f"{self._who} needs {need}.")

    def _within(self, names: list[str], rows: Selected, epoch: int) -> Selected:
        wanted = np.array([subdir in names for subdir in self._subdirs])
        kept = np.flatnonzero(wanted[self._parts[rows.indices]])
        if not len(kept):
            raise DataError(
                f"epoch_wise_filter leaves nothing of epoch {epoch}. The dataset has the parts "
                f"{list(self._subdirs)}; subdirs lists {names}.",
                dataset=self._dataset,
            )
        return rows.keep(kept)


def _shortest(rows: Selected, limit: float) -> Selected:
    """The older rule: sort by length, then halve until the mean is within the limit."""
    lengths = rows.sort_lengths()
    ascending = np.lexsort((rows.indices, lengths))
    count = len(rows) // 2 + 1
    while count > 1 and lengths[ascending[:count]].mean() > limit:
        count = (count + 1) // 2
    return rows.keep(ascending[:count])
