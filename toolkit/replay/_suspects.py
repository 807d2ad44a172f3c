"""The facts about sequences: which a failure comes with, and whether chance brought them there."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from toolkit.replay._experiment import (
    SOON,
    Anew,
    Drop,
    Experiment,
    Lab,
    ReadAlone,
    ReadFailures,
    Reseed,
    Skip,
    Start,
    Swap,
    Trace,
    Use,
)
from toolkit.replay._oracles import OUT_OF_MEMORY, Spikes
from toolkit.replay._routes import Case
from toolkit.replay._search import MARGIN, Contrast, Group, Search, holds, keeping
from toolkit.replay._sweep import Sweep, Swept, age_of, being_read
from toolkit.runs._api import LoaderPosition, RankPosition

# A sequence that needs trained weights stands out if the others last this many times as long. One
# that has passed before must stand out more.
_LASTING, _LASTING_IF_PASSED = 2, 4
_SECONDS_FOR_LATER_WEIGHTS = 60
# Under noise, one that fails by itself passes now and then, and its neighbour would seem needed.
_TRIES_WITHOUT_ONE = 10
_UNTRIED = -1  # An attempt that the lab cannot answer from memory.


class Suspects(NamedTuple):
    """`group` fails among the stand-ins of `control`.

    With `needs_history`, it also needs more of the sequences before it than can be named.
    """

    control: Swap | None
    group: Group
    contrast: Contrast | None = None
    needs_history: bool = False


class SequenceEvidence:
    """About `baseline`, a failed trial of `route`.

    Args:
        sweep_seconds: How long to look for more sequences like those that were found.

    Attributes:
        passed: Routes from before this one's start, on which the failure did not come.
    """

    def __init__(
        self, case: Case, lab: Lab, route: Experiment, baseline: Trace, sweep_seconds: float
    ) -> None:
        if baseline.symptom is None:
            raise ValueError("The baseline must have failed.")
        self.case, self.lab, self.baseline, self.symptom = case, lab, baseline, baseline.symptom
        self.search = Search(lab, case.oracle.narrowed(baseline.symptom), route, baseline)
        self.route = route.probed()
        self.passed: list[Experiment] = []
        self._sweep_seconds = sweep_seconds

    # The trial itself.

    def has_batches(self) -> bool:
        return bool(self.baseline.given)

    def is_in_reading(self) -> bool:
        return self.symptom.being_read is not None

    def sees_whole_run(self) -> bool:
        return self.route.start == Start()

    def is_out_of_memory(self) -> bool:
        return self.search.oracle.signature == OUT_OF_MEMORY

    def is_spike(self) -> bool:
        return isinstance(self.search.oracle, Spikes)

    def sees_calm_before(self) -> bool:
        """The route begins well before the spike, so what led to it is among its batches."""
        return self.sees_whole_run() or self.baseline.end > SOON // 2

    def is_erratic(self) -> bool:
        """The very same trial passes, or fails at quite another time."""
        traces = self.search.reruns
        return not all(map(self.search.result, traces)) or any(map(self._is_early, traces))

    def follows_one_sequence(self) -> bool:
        """The same trial fails in different batches, which all have some one sequence."""
        failed = [
            trace for trace in [self.baseline, *self.search.reruns] if self.search.result(trace)
        ]
        tags = {trace.end: frozenset(trace.batches[-1].tags) for trace in failed if trace.given}
        return len(tags) > 1 and bool(frozenset.intersection(*tags.values()))

    def _is_early(self, trace: Trace) -> bool:
        is_counted = not self.baseline.progress.is_threaded
        return bool(self.search.result(trace)) and is_counted and 2 * trace.end <= self.baseline.end

    # The sequences.

    @cached_property
    def unreadable(self) -> ReadFailures | None:
        """Sequences that cannot be read at all, while others can, and the loop passes without."""
        tag, route = self.symptom.being_read, self.route
        if tag is None or (use := being_read(self.baseline, tag)).number < 0 or route.ranks[1:]:
            return None
        most = self.lab.seconds_left / 2
        question = ReadAlone(use, self.symptom.signature[0], min(self._sweep_seconds, most), most)
        found: ReadFailures | None = self.lab.run(route.probed(question)).answer(ReadAlone)
        if found is None:
            return None
        skip = Skip(frozenset((use.loader, use.tag) for use in found.uses))
        without = self.lab.run(route.plus(skip).until(self.baseline.progress.beyond))
        is_past = without.end >= self.baseline.end and self.search.result(without) is False
        return found if is_past else None

    def cannot_read_some(self) -> bool:
        return self.unreadable is not None

    def passes_with_others(self) -> bool:
        return self.has_batches() and self.search.control is not None

    @cached_property
    def suspects(self) -> Suspects | None:
        search, tag = self.search, self.symptom.being_read
        if not any(map(search.result, search.reruns)):
            return None
        if tag is not None and (use := being_read(self.baseline, tag)).number < 0:
            return Suspects(None, (use,))
        if not self.passes_with_others() or (control := search.control) is None:
            return None
        if (group := (being_read(self.baseline, tag),) if tag else search.group) is None:
            return None
        found = self._contrasted(control, group)
        if tag is not None or self.is_spike():
            return found
        if _is_contrasted(found):
            # Before the next fact, since the lab then has to build the program's model anew.
            self.lab.run(self._sweep(group, is_timeless=True).trial_from(search.experiment)[0])
            if self._fails_untrained(found):
                return found
        control, fuller = search.with_partners(group)
        if fuller == group:
            return found
        if fuller is None:
            return found._replace(needs_history=True)
        together = self._contrasted(control, fuller)
        return together if _is_contrasted(together) else found._replace(needs_history=True)

    def _contrasted(self, control: Swap, group: Group) -> Suspects:
        """If the stand-ins fail by themselves now and then, those of another source may not."""
        search = self.search
        contrast = search.contrast(control, group, search.samples)
        other = search.swap(control.since, "later")
        if (
            contrast.failures_without
            and control.source == "earlier"
            and search.has_stand_ins(other)
        ):
            again = search.fails(other) is False and search.contrast(other, group, search.samples)
            if again and again.is_clean:
                return Suspects(other, group, again)
        return Suspects(control, group, contrast)

    def comes_with_suspects(self) -> bool:
        """It comes with them and not without, in other company, draws and batches too."""
        found = self.suspects
        return found is not None and _is_contrasted(found) and not found.needs_history

    def needs_each_suspect(self) -> bool:
        """A batch that lacks something fails with fewer too. Trained weights need more."""
        if (found := self.suspects) is None:
            return False
        control, group = found[:2]
        if control is None or len(group) == 1:
            return True
        for use in group:
            # Ranks need batches of one size.
            gap = [Drop(frozenset([use]))] * (len(self.route.ranks) == 1)
            others = keeping({*group} - {use})
            if self.search.fails(control, others, *gap, tries=_TRIES_WITHOUT_ONE):
                return False
        numbers = {use.number for use in group}
        unused = {*range(control.since, max(numbers))} - numbers
        between = Drop(frozenset(use for use in self.baseline.uses if use.number in unused))
        return len(numbers) == 1 or bool(self.search.fails(control, keeping(group), between))

    def holds_in_a_new_program(self, guilty: Sequence[Use]) -> bool:
        """The suspects fail there too. Where many do, that may be luck, but the cure would not."""
        search, tag = self.search, self.symptom.being_read
        if tag is not None:
            symptoms = (search.trial(Anew(), attempt=number).symptom for number in (0, 1))
            comes = any(one and one.being_read == tag for one in symptoms)
        elif (found := self.suspects) is not None and found.control is not None:
            comes = bool(search.fails(found.control, keeping(found.group), Anew()))
        else:
            return False
        if not (comes and guilty):
            return comes
        skip = Skip(frozenset((use.loader, use.tag) for use in guilty))
        without = search.trial(skip, attempt=_UNTRIED)
        return not search.result(without) or without.end > self.baseline.end

    def suspects_need_no_training(self) -> bool:
        """A spike speaks for itself: the others' losses, with the same weights, are as usual."""
        if (found := self.suspects) is None or found.needs_history:
            return False
        return self.is_in_reading() or self.is_spike() or self._fails_untrained(found)

    def _fails_untrained(self, found: Suspects) -> bool:
        if (search := self._untrained(found.group[0].number)) is None or found.control is None:
            return False
        numbers = {(b.loader, b.address): b.number for b in search.baseline.batches}
        if any((use.loader, use.address) not in numbers for use in found.group):
            return False
        keep = keeping(use._replace(number=numbers[use.loader, use.address]) for use in found.group)
        swap = replace(found.control, since=0)
        # Another state has other draws, and some sequences fail only under a part of them.
        tries = 1 if found.contrast and found.contrast.is_clean else 2 * search.samples
        trials = ((swap, Reseed(0, seed)) for seed in range(tries))
        return any(search.fails(*both, keep) and search.fails(*both) is False for both in trials)

    def _untrained(self, since: int) -> Search | None:
        """Give the batches from number `since` on to a program that has just begun."""
        if not self.route.horizon.position.loaders:
            return None
        beyond = self.baseline.progress.beyond
        last = max(1, self.baseline.end - beyond - since)
        route = (
            self.route if self.sees_whole_run() and not since else self.route.at(Start(None, last))
        )
        trace = self.lab.run(route.until(beyond))
        margin = beyond - trace.progress.beyond  # No later, when what adds up would fail too.
        return Search(self.lab, self.search.oracle, route, trace, margin) if trace.given else None

    @cached_property
    def swept(self) -> Swept:
        if (read := self.unreadable) is not None:
            groups: list[Group] = [(use,) for use in read.uses]
            return Swept(groups, batches=read.batches, is_complete=read.is_complete)
        if (found := self.suspects) is None:
            return Swept([])
        if not self.comes_with_suspects():
            return self._sweep(found.group, is_timeless=False).glance()
        is_timeless = self.suspects_need_no_training()
        others = self.case.of_other_ranks(self.search.experiment) if is_timeless else []
        return self._sweep(found.group, is_timeless=is_timeless).run(others)

    def _sweep(self, group: Group, *, is_timeless: bool) -> Sweep:
        seconds, goal = self._sweep_seconds, 0
        if not is_timeless:
            goal = _LASTING_IF_PASSED * age_of(self.baseline.given[group[-1][:2]])
            seconds = math.inf if self.has_passed_before() else _SECONDS_FOR_LATER_WEIGHTS
        return Sweep(self.search, group, is_timeless=is_timeless, goal=goal, seconds=seconds)

    def has_passed_before(self) -> bool:
        return any(mark.address.epoch > 1 for mark in self.route.horizon.position.loaders)

    def is_common(self) -> bool:
        return self.swept.is_common

    def has_followers(self) -> bool:
        contrast = self.suspects and self.suspects.contrast
        return bool(contrast and contrast.failures_without) or self.swept.has_followers

    def is_cured_by_skipping(self) -> bool:
        """Without all that were found, it stays away; or for draws, without the first alone."""
        swept, contrast = self.swept, self.suspects and self.suspects.contrast
        if contrast and contrast.failures_with < contrast.pairs:
            return not self.has_followers()
        if self.suspects_need_no_training():
            own = {(use.loader, use.address) for use in swept.groups[0]}
            ends = swept.relapse.batches[-1:] if swept.relapse else []
            is_there = any((batch.loader, batch.address) in own for batch in ends)
            is_stuck = is_there or (self.is_in_reading() and swept.relapse is not None)
            return not (swept.is_common or is_stuck)
        # State that was saved in the middle of a step may hold a copy of that batch.
        is_echo = self.route.start.from_failure and len(swept.groups) > 1
        return not (swept.aged or swept.relapse or swept.is_common or is_echo)

    def suspects_stand_out(self) -> bool:
        """They fail long before any other would. The first of many to trip does not."""
        # Several that need one state together are more likely the last straws of a load.
        if (found := self.suspects) is None or len({use.tag for use in found.group}) > 1:
            return False
        batch, has_passed = self.baseline.given[found.group[-1][:2]], self.has_passed_before()
        if not batch.resumes:
            return not has_passed
        age = age_of(batch)
        early = self.swept.clear // (_LASTING_IF_PASSED if has_passed else _LASTING)
        if early >= age:
            return True
        if self.case.starts[None] * early / age <= _SECONDS_FOR_LATER_WEIGHTS:
            return self._fails_at(found.group, early)
        return not has_passed and self.swept.clear - age >= SOON

    def _fails_at(self, group: Group, number: int) -> bool:
        first = group[0]
        address = first.address._replace(epoch=1, batch=0, history=())
        position = RankPosition((LoaderPosition(first.loader, address, "in use", None),))
        route = self.route.at(Start(), position).until(number + self.baseline.end - first.number)
        route = route.until(route.horizon.beyond + MARGIN)
        swap = Swap(number, avoid=frozenset(use.tag for use in group))
        moved = [use._replace(number=use.number - first.number + number) for use in group]
        trace = self.lab.run(route.plus(swap, keeping(moved)))
        is_shown = holds(trace, moved) and self.search.result(trace)
        return bool(is_shown) and not self.lab.run(route.plus(swap)).symptom

    def others_trip_later(self) -> bool:
        """Skipping only puts it off."""
        if self.suspects is not None:
            swept = self.swept
            is_timeless = self.comes_with_suspects() and self.suspects_need_no_training()
            if is_timeless or not swept.has_followers:
                return False
            if not self.comes_with_suspects():  # Then the others may only have met the next draw.
                return self.has_become_likely() or self.case.growth is not None
            is_endless = swept.keeps_aging or swept.relapse is not None or swept.is_common
            return is_endless or (self.has_passed_before() and not self.suspects_stand_out())
        if not self.passes_with_others():
            return False
        last = [use for use in self.baseline.uses if use.number >= self.baseline.end - MARGIN]
        skip = Skip(frozenset((use.loader, use.tag) for use in last))
        trace = self.search.trial(skip, further=SOON)
        return bool(self.search.result(trace)) and trace.end > self.baseline.end

    # Chance.

    @cached_property
    def reseeded(self) -> list[Trace]:
        """The same sequences, with other draws."""
        search, found = self.search, self.suspects
        seeds = range(1, 2 * search.samples + 1)
        if found is not None and found.control is not None:
            since, same = found.group[0].number, (found.control, keeping(found.group))
            return [search.trial(*same, Reseed(since, seed)) for seed in seeds]
        since = search.control.since if search.control else max(0, self.baseline.end - SOON)
        first = search.trial(Reseed(since, 0))
        if search.is_on_time(first):
            return [first]
        return [search.trial(Reseed(since, seed)) for seed in seeds]

    def takes_certain_draws(self) -> bool:
        if not self.has_batches() or self.case.growth or self.is_erratic():
            return False
        traces = self.reseeded
        if self.passes_with_others():
            # The stand-ins may move it by themselves, with the run's own draws.
            found, search = self.suspects, self.search
            same = (found.control, keeping(found.group)) if found and found.control else ()
            is_rare = 2 * sum(map(search.is_on_time, traces)) <= len(traces)
            return is_rare and search.is_on_time(search.trial(*same))
        passes = sum(self.search.result(trace) is False for trace in traces)
        if 4 * passes >= 3 * len(traces) or any(map(self._is_early, traces)):
            return True
        return 4 * passes >= len(traces) and self._is_ageless()

    def _is_ageless(self) -> bool:
        """A draw that is common also fails long before. Weights that go bad take their time."""
        search, seeds = self.search, range(1, 2 * self.search.samples + 1)
        anew = (search.trial(Reseed(0, seed)) for seed in seeds if self.sees_whole_run())
        return any(search.result(one) and 4 * one.end <= self.baseline.end for one in anew)

    def is_rare_with_suspects(self) -> bool:
        contrast = self.suspects and self.suspects.contrast
        return not (contrast and contrast.failures_with) and not any(
            map(self.search.is_on_time, self.reseeded)
        )

    def has_become_likely(self) -> bool:
        """With any draws it now comes in a small part of the time that the run had lasted."""
        if (further := age_of(self.baseline.batches[-1]) // 6) < MARGIN:
            return False
        found, seeds = self.suspects, range(1, 2 * self.search.samples + 1)
        skip = Skip(frozenset((use.loader, use.tag) for use in (found.group if found else ())))
        since = self.baseline.end - 1
        is_likely = all(self.search.fails(skip, Reseed(since, n), further=further) for n in seeds)
        if not is_likely or self._is_ageless():
            return False
        # The run may just have been lucky for so long.
        new = self._untrained(since)
        return new is None or not any(new.fails(Reseed(0, n), further=further) for n in seeds)


def _is_contrasted(found: Suspects) -> bool:
    contrast = found.contrast
    return contrast is None or contrast.is_clean or contrast.is_significant
