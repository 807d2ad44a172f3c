"""Going on without the suspects, to see whether the failure stays away and who else has it."""

from dataclasses import dataclass, field, replace

from toolkit.datasets._api import BatchAddress
from toolkit.replay._experiment import (
    COMMON_SHARE,
    EVERY_LOADER,
    SOON,
    Experiment,
    Given,
    OutOfBudget,
    Skip,
    Trace,
    Use,
)
from toolkit.replay._oracles import Spikes
from toolkit.replay._search import Group, Search, holds, keeping
from toolkit.runs._api import LoaderPosition, RankPosition

_BATCHES_OF_A_STREAM = 10_000
_BATCHES_OF_ALL_RANKS = 256
# So many that fail only with later weights show that ever more do.
_ENOUGH_AGED = 3
_ENOUGH_FOR_A_SHARE = 32
_FOLLOWER_SAMPLES = 2


@dataclass
class Swept:
    """What came after the suspects.

    Attributes:
        groups: The suspects, and then each later group that fails as they do.
        aged: Groups that fail later, but not at the suspects' place.
        relapse: A trial in which the failure came again, and no few sequences were needed.
        other_failure: What ended the sweep instead, if anything.
        batches: Those of the suspects' loader that were tried after the failure, by their address.
        clear: The age of the last of them.
        is_complete: They include the rest of the epoch, on every rank.
        is_common: It was given up, since a large share of all sequences fails.
    """

    groups: list[Group]
    aged: list[Group] = field(default_factory=list)
    relapse: Trace | None = None
    other_failure: str = ""
    batches: dict[tuple[int, ...], int] = field(default_factory=dict)
    clear: int = 0
    is_complete: bool = False
    is_common: bool = False

    @property
    def uses(self) -> list[Use]:
        return [use for group in self.groups for use in group]

    @property
    def has_followers(self) -> bool:
        return bool(self.groups[1:] or self.aged or self.relapse)

    @property
    def keeps_aging(self) -> bool:
        return len(self.aged) >= _ENOUGH_AGED


def age_of(batch: Given) -> int:
    """Count its loader's batches up to this one, as if all epochs were of one length."""
    epoch, number = batch.address[:2]
    return (epoch - 1) * (batch.length or number + 1) + number + 1


class Sweep:
    """Tries the rest of the epoch, and goes on to the age `goal` if that is later.

    Args:
        is_timeless: The suspects fail whatever the weights, so a trial may jump to their likes.
        seconds: How long to look for a second group. One that is found lifts that limit.
    """

    def __init__(
        self, search: Search, group: Group, *, is_timeless: bool, goal: int, seconds: float
    ) -> None:
        self._search, self._lab = search, search.lab
        self._is_timeless, self._seconds = is_timeless, seconds
        batches = search.baseline.batches
        own = [batch for batch in batches if batch.loader == group[0].loader] or batches
        self._first = own[-1] if own else None
        self._span = max(1, search.baseline.end - group[0].number)
        self._goal, self._is_spike = goal, isinstance(search.oracle, Spikes)
        self.found = Swept([group], clear=age_of(self._first) if self._first else 0)

    def run(self, other_ranks: list[Experiment]) -> Swept:
        try:
            origins = [self._search.experiment, *other_ranks]
            self.found.is_complete = all(self._from(origin) for origin in origins)
        except OutOfBudget:
            if not self.found.batches:
                raise
        return self.found

    def trial_from(self, origin: Experiment) -> tuple[Experiment, Skip]:
        """Leave out all that were found so far."""
        uses = (use for group in (*self.found.groups, *self.found.aged) for use in group)
        skip = Skip(frozenset((use.loader, use.tag) for use in uses))
        seconds = self._lab.seconds_left / 2  # The rest is for those that it meets.
        if not self.found.has_followers:
            seconds = min(seconds, self._seconds)
        return origin.plus(skip).until(self._distance(origin), seconds), skip

    def glance(self) -> Swept:
        """Only see whether the failure comes again."""
        trace = self._lab.run(self.trial_from(self._search.experiment)[0])
        self._cover(trace)
        self.found.relapse = trace if self._search.result(trace) else None
        return self.found

    def _from(self, origin: Experiment) -> bool:
        """Return whether it came to the epoch's end."""
        found = self.found
        while not (found.keeps_aging or found.is_common):
            experiment, skip = self.trial_from(origin)
            trace = self._lab.run(experiment)
            has_epoch = self._cover(trace)
            if not self._search.result(trace):
                # After a jump, a Trainer may fail at the epoch's end for lack of batches.
                is_ours = has_epoch and experiment.start.last is not None
                found.other_failure = "" if is_ours else trace.trouble
                return has_epoch
            if (jump := self._jump_to_end_of(origin, trace)) is not None:
                nearer = self._lab.run(jump.plus(skip))
                if self._search.result(nearer):
                    origin, experiment, trace = jump, jump.plus(skip), nearer
            if not self._explain(experiment, trace, skip):
                found.relapse = trace
                return False
        return False

    def _distance(self, origin: Experiment) -> int:
        if self._first is None:
            return _BATCHES_OF_A_STREAM
        marks = (m for m in origin.horizon.position.loaders if m.loader == self._first.loader)
        here = self._first._replace(address=next(marks, self._first).address)
        rest = _BATCHES_OF_A_STREAM
        if here.length is not None:
            rest = self._first.address.epoch * here.length - age_of(here)
        wanted = max(rest, self._goal - age_of(here), origin.horizon.beyond)
        # Ranks cannot be told to end after some seconds, so they are given a count.
        return SOON + (wanted if len(origin.ranks) == 1 else min(wanted, _BATCHES_OF_ALL_RANKS))

    def _cover(self, trace: Trace) -> bool:
        """Note the batches that were tried, and tell whether the epoch's last is among them."""
        first, has_epoch = self._first, trace.has_ended
        for batch in trace.batches:
            if first is None or (batch.loader == first.loader and age_of(batch) >= age_of(first)):
                self.found.batches[batch.address[:3]] = len(batch.tags)
                self.found.clear = max(self.found.clear, age_of(batch))
                is_later = first is not None and batch.address.epoch > first.address.epoch
                has_epoch |= is_later or batch.address.batch + 1 == batch.length
        before = (age_of(first) - 1) * len(first.tags) if first else 0
        count, tried = len(self.found.uses), before + sum(self.found.batches.values())
        self.found.is_common = count >= _ENOUGH_FOR_A_SHARE and count > COMMON_SHARE * tried
        return has_epoch

    def _jump_to_end_of(self, origin: Experiment, trace: Trace) -> Experiment | None:
        """Otherwise each further group would cost all the batches before it again."""
        if not (self._is_timeless and trace.batches) or self._is_spike:
            return None
        last = trace.batches[-1]
        stages = {mark.loader: mark.stage for mark in origin.horizon.position.batches}
        if last.loader not in stages:
            return None
        marks = [mark for mark in origin.horizon.position.loaders if mark.loader != last.loader]
        mark = LoaderPosition(last.loader, last.address, stages[last.loader], None)
        start = origin.start._replace(last=self._span)
        return origin.at(start, RankPosition((*marks, mark), step=origin.horizon.position.step))

    def _explain(self, experiment: Experiment, trace: Trace, skip: Skip) -> bool:
        """Find the group that failed this time. It needs less proof, being one more of a kind."""
        if trace.symptom and (tag := trace.symptom.being_read):
            is_new = all(tag != skipped for _, skipped in skip.tags)
            self.found.groups += [(being_read(trace, tag),)] * is_new
            return is_new
        first = self.found.groups[0]
        search = Search(self._lab, self._search.oracle, experiment, trace)
        search.most_together = len(first)
        if not (trace.batches and (swap := search.control) and (group := search.group)):
            return False
        if first[0].number != first[-1].number:
            swap, partners = search.with_partners(group)
            group = partners or group
        contrast = search.contrast(swap, group, _FOLLOWER_SAMPLES)
        is_always = contrast.failures_with == contrast.pairs
        is_sure = contrast.is_clean or (is_always and contrast.is_significant)
        if not is_sure or len(group) > len(first):
            return False
        has_jumped = experiment.start.last is not None and trace.progress.beyond == 0
        is_alike = has_jumped or self._is_spike
        if is_alike or self._fails_in_first_place(group):
            self.found.groups.append(group)
        elif self._is_timeless:
            return False
        else:
            self.found.aged.append(group)
        return True

    def _fails_in_first_place(self, group: Group) -> bool:
        search, first = self._search, self.found.groups[0]
        shift = first[-1].number - group[-1].number
        moved = [use._replace(number=use.number + shift, rank=first[-1].rank) for use in group]
        if search.control is None or moved[0].number < 0:
            return False
        swap = replace(search.control, since=min(search.control.since, moved[0].number))
        trial = search.trial(swap, keeping(moved))
        return holds(trial, moved) and bool(search.result(trial))


def being_read(trace: Trace, tag: str) -> Use:
    """A stream's item, or one that the planning of an epoch reads, is in no batch yet."""
    known = (use for use in reversed(trace.uses) if use.tag == tag)
    nowhere = Use(-1, 0, EVERY_LOADER, BatchAddress(0, 0, 0, 1), tag)
    return next(known, nowhere)
