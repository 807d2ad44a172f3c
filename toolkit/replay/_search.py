"""Which sequences one failed trial needs, and how often a trial must be repeated to say so.

The search first looks for a control: stand-ins for all sequences of the last batches, with which
the failure stays away. It then puts the real ones back, to find the fewest that bring it back.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from toolkit.replay._experiment import (
    Experiment,
    Intervention,
    Keep,
    Lab,
    Reseed,
    Source,
    Swap,
    Trace,
    Use,
)
from toolkit.replay._oracles import Oracle

# Batches that a trial goes on for, since a failure that is only put off comes soon after.
MARGIN = 4
# More sequences than this that fail only together are no small group that a user could look at.
_MOST_TOGETHER = 8
# The chance that luck alone gives a result that we believe.
_LUCK = 0.001
_MOST_SAMPLES = 24
_MOST_REPEATS = 12

Group = tuple[Use, ...]


class Contrast(NamedTuple):
    """Pairs of trials with and without some sequences, each with other company, draws and time."""

    pairs: int = 0
    failures_with: int = 0
    failures_without: int = 0

    @property
    def is_clean(self) -> bool:
        return self.failures_with == self.pairs > 0 and not self.failures_without

    @property
    def is_significant(self) -> bool:
        """Fisher's exact test, one-sided."""
        failures = self.failures_with + self.failures_without
        ways = sum(
            math.comb(self.pairs, count) * math.comb(self.pairs, failures - count)
            for count in range(self.failures_with, failures + 1)
        )
        return ways <= _LUCK * math.comb(2 * self.pairs, failures)


class Search:
    """`baseline` is how `experiment` failed."""

    def __init__(
        self,
        lab: Lab,
        oracle: Oracle,
        experiment: Experiment,
        baseline: Trace,
        margin: int = MARGIN,
    ) -> None:
        self.lab, self.oracle, self.baseline = lab, oracle, baseline
        self.experiment = experiment.probed().until(baseline.progress.beyond + margin)
        self.candidates: Sequence[Use] = ()  # Those that the minimiser has not ruled out.
        self.most_together = _MOST_TOGETHER
        self._repeats = 1

    # How often to repeat.

    @cached_property
    def samples(self) -> int:
        """Pairs that must agree. Whatever the rate of a failure by chance, a pair has 1 in 4."""
        return 5 if self.lab.is_quick else 3

    @cached_property
    def reruns(self) -> list[Trace]:
        """The same trial again. If it does not always fail, each later pass is repeated too."""
        traces = [self.trial(attempt=attempt) for attempt in range(self.samples // 2)]
        if not all(map(self.is_on_time, traces)):
            traces = [self.trial(attempt=attempt) for attempt in range(2 * self.samples)]
        if missed := sum(not self.result(trace) for trace in traces):
            miss_rate = missed / (len(traces) + 1)
            self._repeats = min(_MOST_REPEATS, math.ceil(math.log(10 * _LUCK, miss_rate)))
        return traces

    def trial(self, *changes: Intervention, further: int = 0, attempt: int = 0) -> Trace:
        experiment = self.experiment.plus(*changes)
        return self.lab.run(experiment.until(experiment.horizon.beyond + further), attempt)

    def result(self, trace: Trace) -> bool | None:
        """Tell whether it failed. None if something else came first, which may hide the failure."""
        if self.oracle.is_met_by(trace.symptom):
            return not self._is_from_untried_stand_ins(trace)
        is_past = trace.symptom is None or trace.end > self.baseline.end
        return False if is_past and not trace.refusal else None

    def _is_from_untried_stand_ins(self, trace: Trace) -> bool:
        """A trial may go on into the next fold, where the same bad item has another tag."""
        if not (batches := trace.batches) or not (last := batches[-1]).swapped:
            return False
        return all(batch.loader != last.loader for batch in self.baseline.batches)

    def is_on_time(self, trace: Trace) -> bool:
        own, other = self.baseline, trace
        if not (own.symptom and other.symptom and self.result(trace)):
            return False
        is_counted = not own.progress.is_threaded
        return own.symptom.step == other.symptom.step and (own.end == other.end or not is_counted)

    def fails(self, *changes: Intervention, further: int = 0, tries: int = 1) -> bool | None:
        """Tell whether it fails in any of the attempts that its rate of failure calls for."""
        for attempt in range(max(tries, self._repeats)):
            result = self.result(self.trial(*changes, further=further, attempt=attempt))
            if result is not False:
                return result
        return False

    # The control.

    def swap(self, since: int, source: Source = "earlier", variant: int = 0) -> Swap:
        suspects = self.baseline.uses if source in ("earlier", "later") else ()
        return Swap(since, source, variant, frozenset(u.tag for u in suspects if u.number >= since))

    def has_stand_ins(self, swap: Swap) -> bool:
        """An epoch's first batches have no earlier ones, and its last no later ones."""
        first = next(batch for batch in self.baseline.batches if batch.number >= swap.since)
        if swap.source == "earlier" and first.address[:2] == (1, 0):
            return False
        return any(batch.swapped for batch in self.trial(swap).batches)

    def windows(self, source: Source, before: int | None = None) -> Iterator[Swap]:
        """Go back in growing steps: most causes are near."""
        end = self.baseline.end if before is None else before
        since, size = end, 1
        while since > 0:
            since, size = max(0, end - size), 4 * size
            yield self.swap(since, source)

    def swaps(self) -> Iterator[Swap]:
        """Yield each way to do without the real sequences, the most faithful first."""
        yield from self.windows("earlier")
        yield from self.windows("later")
        # Where few sequences have come through, the stand-ins may be as bad as the suspects.
        if self.baseline.end > 1:
            yield from (self.swap(0, "half", half) for half in (0, 1))
        yield from (self.swap(0, "copies", row) for row in range(self.samples))

    @cached_property
    def control(self) -> Swap | None:
        usable = filter(self.has_stand_ins, self.swaps())
        return next((swap for swap in usable if self.fails(swap) is False), None)

    # The fewest sequences.

    @cached_property
    def group(self) -> Group | None:
        """With stand-ins for the others of the control's batches, these still fail."""
        return self._fewest(self.control, ()) if self.control else None

    def with_partners(self, group: Group) -> tuple[Swap, Group | None]:
        """Add the sequences of earlier batches that `group` needs. None if it needs very many."""
        if self.control is None:
            raise ValueError("A group comes from a control.")
        last = self.control
        for source in ("earlier", "later"):
            for swap in filter(self.has_stand_ins, self.windows(source, self.control.since)):
                if self.fails(swap) is False and self.fails(swap, keeping(group)) is False:
                    return swap, self._fewest(swap, group)
        return last, group

    def _fewest(self, swap: Swap, given: Group) -> Group | None:
        uses = [use for use in self.baseline.uses if use.number >= swap.since and use not in given]
        self.candidates = uses
        found = minimise(
            uses,
            lambda some: bool(self.fails(swap, keeping([*some, *given]))),
            self.most_together - len(given),
        )
        self.candidates = found or ()
        return None if found is None else tuple(sorted([*found, *given], key=self._order))

    def _order(self, use: Use) -> tuple[int, int, int]:
        return use.number, use.rank, self.baseline.given[use[:2]].tags.index(use.tag)

    def contrast(self, swap: Swap, group: Group, samples: int) -> Contrast:
        """Sample until the difference is certain, or it is plain that there is none."""
        found = Contrast()
        while found.pairs < _MOST_SAMPLES:
            number = found.pairs + 1
            # The other half holds the group itself.
            variant = swap.variant + number * (2 if swap.source == "half" else 1)
            comes, others = self._pair(replace(swap, variant=variant), group, number)
            found = Contrast(number, found.failures_with + comes, found.failures_without + others)
            is_clean = found.is_clean and number >= samples
            is_hopeless = number >= 2 * samples and (
                found.failures_with - found.failures_without <= number // 8
            )
            if is_clean or is_hopeless or (found.is_significant and number >= 2 * samples):
                break
        return found

    def _pair(self, swap: Swap, group: Group, seed: int) -> tuple[bool, bool]:
        """Moving the group also changes the draws of generators that no `Reseed` can reach."""
        steps = seed % MARGIN + 1
        for shift in (steps, -steps, 0):
            moved = [use._replace(number=use.number + shift) for use in group]
            if (first := moved[0].number) < 0:
                continue
            others = (
                replace(swap, since=min(swap.since, first)),
                Reseed(min(swap.since, first), seed),
            )
            trace = self.trial(*others, keeping(moved), further=MARGIN)
            if not shift or holds(trace, moved):
                comes = self.fails(*others, keeping(moved), further=MARGIN)
                return bool(comes), self.fails(*others, further=MARGIN) is not False
        raise ValueError("The last shift is none.")


def minimise(
    uses: Sequence[Use], fails: Callable[[Sequence[Use]], bool], most: int
) -> list[Use] | None:
    """Return the fewest that fail, given that all do and none do not. None if they are many.

    The shortest stretch from the beginning that still fails ends on one that is needed. Its
    partners, if it has any, lie before it.
    """
    group: list[Use] = []

    def fails_up_to(length: int) -> bool:
        return fails([*uses[:length], *group])

    while not (group and fails(group)):
        if not uses or len(group) >= most:
            return None
        at = bisect.bisect_left(range(1, len(uses)), True, key=fails_up_to)
        group.insert(0, uses[at])
        uses = uses[:at]
    return group


def keeping(uses: Iterable[Use]) -> Keep:
    return Keep(frozenset(uses))


def holds(trace: Trace, uses: Iterable[Use]) -> bool:
    """A batch of that number may be another loader's, or lie past the program's end."""
    batches = ((use, trace.given.get(use[:2])) for use in uses)
    return all(b and b.loader == use.loader and use.tag in b.tags for use, b in batches)
