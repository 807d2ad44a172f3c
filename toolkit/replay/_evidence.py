"""The facts that a verdict may rest on. Each is found by trials, when it is first asked for."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from toolkit.replay._experiment import (
    SOON,
    CapRate,
    Drop,
    FindNan,
    Given,
    Reseed,
    Resize,
    Swap,
    Trace,
)
from toolkit.replay._nan import NanOrigin
from toolkit.replay._oracles import NotFinite
from toolkit.replay._search import MARGIN, keeping
from toolkit.replay._suspects import SequenceEvidence

# A sequence up to this much longer than the others is no outlier: the batch is near its limit.
_USUAL_STRETCH = 1.5
# A rate that rises this much within one update has jumped. No warm-up does, after a few updates.
_RATE_JUMP = 3
_UPDATES_BEFORE_A_JUMP = 4


class Evidence(SequenceEvidence):
    """Adds the facts about causes other than the sequences."""

    # The batch's shape.

    def _last_swap(self) -> Swap | None:
        since = max(0, self.baseline.end - MARGIN)
        swaps = (self.search.swap(since, source) for source in ("earlier", "later", "half"))
        return next(filter(self.search.has_stand_ins, swaps), None)

    def _variants(self, swap: Swap) -> Iterable[tuple[Swap, Reseed]]:
        seeds = range(self.search.samples)
        return ((replace(swap, variant=seed), Reseed(swap.since, seed)) for seed in seeds)

    @cached_property
    def passing_share(self) -> float | None:
        """If a whole batch of other sequences fails, the share of its rows that passes."""
        search = self.search
        if not self.has_batches() or len(self.route.ranks) > 1 or not (swap := self._last_swap()):
            return None
        # Stand-ins that the run has not come through may be bad themselves.
        if not search.fails(swap) or (swap.source != "earlier" and self.passes_with_others()):
            return None
        for share in (0.5, 0.25):
            if all(
                search.fails(*both, Resize(share), further=SOON) is False
                and search.fails(*both)
                and search.trial(*both).end == search.trial(swap).end  # Not by who meets whom.
                for both in self._variants(swap)
            ):
                # What adds up is only put off, but the program may have ended before it came.
                went_on = search.trial(swap, Resize(share), further=SOON).progress.beyond >= SOON
                return share if went_on or self.others_fail_untrained() else None
        return None

    def passes_with_fewer_rows(self) -> bool:
        return self.passing_share is not None

    def is_just_too_long(self) -> bool:
        """The suspects are of a usual length, and others fail if they take as much room."""
        search, found = self.search, self.suspects
        if not self.passes_with_others() or (control := search.control) is None:
            return False
        if self._stretch(control) == 1 or len(self.route.ranks) > 1 or self.is_spike():
            return False
        if found and search.fails(control, keeping(found.group), Resize(0.5)) is not False:
            return False
        if found and not (self.comes_with_suspects() and self.suspects_need_no_training()):
            return False
        # Each variant has another quarter or half of the others, so one more outlier is not enough.
        avoid = frozenset(use.tag for use in self.swept.uses)
        nearby = (Swap(control.since, "half", variant, avoid) for variant in range(4))
        if any(self._stretch(swap) > _USUAL_STRETCH for swap in nearby) and not self.is_common():
            return False
        rows = len(self.baseline.batches[-1].tags) or 1
        larger = Resize(math.ceil(rows * self._stretch(control)) / rows)
        draws = (Reseed(control.since, seed) for seed in range(search.samples))
        if not all(search.fails(control, larger, other) for other in draws):
            return False
        return found is not None or self.others_fail_untrained(larger)

    def _stretch(self, swap: Swap) -> float:
        batches = self.search.trial(swap).batches
        return max([1.0, *(batch.stretch for batch in batches if batch.number < self.baseline.end)])

    @cached_property
    def usual_rows(self) -> int | None:
        """The rows of the batch before, if the last has fewer and passes with that many."""
        last, swap = self.baseline.batches[-1], self._last_swap()
        if swap is None or not last.tags or last.address.batch + 1 != last.length:
            return None
        earlier = self._untrained(self.baseline.end - 2)
        rows = len(earlier.baseline.batches[0].tags) if earlier else 0
        swap = self.search.swap(self.baseline.end - 1, swap.source)
        is_cured = rows > len(last.tags) and (
            self.search.fails(swap, Resize(rows / len(last.tags))) is False
        )
        return rows if is_cured else None

    def lacks_something(self) -> bool:
        """Either half of the batch fails too, and so does a small batch of other sequences."""
        search = self.search
        if not self.has_batches() or len(self.route.ranks) > 1:
            return False
        found, control = self.suspects, search.control
        number = found.group[-1].number if found else self.baseline.end - 1
        tries = (trace for attempt in range(3) for trace in self._halved(number, attempt))
        if not all(map(search.is_on_time, tries)):
            return False
        # Any batch of stand-ins may lack it, but the run's earlier ones passed.
        if control is None:
            before = range(max(0, number - MARGIN), number)
            ends = [(n, trace) for n in before for trace in self._halved(n) if search.result(trace)]
            return len({n for n, trace in ends if trace.end == n + 1}) >= MARGIN - 1
        if (untrained := self._untrained(number)) is None:
            return False
        swaps = (replace(control, since=0, variant=n) for n in range(2 * search.samples))
        fails = [untrained.fails(swap, Resize(0), Reseed(0, swap.variant)) for swap in swaps]
        return 2 * fails.count(True) > len(fails)

    def _halved(self, number: int, attempt: int = 0) -> Iterable[Trace]:
        """Try a batch without one half of its sequences, and then without the other."""
        uses = [use for use in self.baseline.uses if use.number == number]
        halves = uses[: len(uses) // 2], uses[len(uses) // 2 :]
        trials = (self.search.trial(Drop(frozenset(half)), attempt=attempt) for half in halves)
        return trials if len(uses) > 1 else [Trace()]

    # With any sequences.

    @cached_property
    def with_others(self) -> list[Trace]:
        """The whole route with other sequences, other draws, and time for a late failure."""
        search = self.search
        swaps = (search.swap(0, source) for source in ("earlier", "half", "copies"))
        if not self.has_batches() or not (swap := next(filter(search.has_stand_ins, swaps), None)):
            return []
        seeds = range(2 * search.samples if self.lab.is_quick else 4)
        further = SOON + self.baseline.end // 2
        return [
            search.trial(replace(swap, variant=seed), Reseed(0, seed), further=further)
            for seed in seeds
        ]

    def always_fails_with_others(self) -> bool:
        return bool(self.with_others) and all(map(self.search.result, self.with_others))

    def is_on_time_with_others(self) -> bool:
        return bool(self.with_others) and all(map(self.search.is_on_time, self.with_others))

    def is_late_with_others(self) -> bool:
        is_long = self.baseline.end >= 2 * MARGIN
        return is_long and not any(map(self._is_early, self.with_others))

    def others_fail_untrained(self, *changes: Resize) -> bool:
        search = self._untrained(self.baseline.end - 1 - bool(changes or self.is_out_of_memory()))
        if search is None or (swap := self._last_swap()) is None:
            return False
        return bool(search.result(search.trial(replace(swap, since=0), *changes)))

    def passes_in_a_new_process(self) -> bool:
        if not self.route.horizon.position.loaders or self.route.start.last is not None:
            return False
        trace = self.lab.run(self.case.jump(2))
        return trace.symptom is None and trace.progress.reached

    def has_diverged(self) -> bool:
        """The run's loss grew, and from before that it grows with other sequences too."""
        growth, losses = self.case.growth, self.baseline.losses
        if growth is None or not losses or self.route.start.last is not None:
            return False
        if not (self.sees_whole_run() or min(losses) < growth.step):
            return False
        if self.passes_with_others():
            return self.others_trip_later()
        grew = (
            any(not value <= growth.limit for value in t.losses.values()) for t in self.with_others
        )
        # A failure that takes no notice of the numbers has another cause, diverged or not.
        others = (trace.symptom.operands for trace in self.with_others if trace.symptom)
        is_felt = not self.is_on_time_with_others() or any(
            o != self.symptom.operands for o in others
        )
        return any(grew) and (is_felt or isinstance(self.search.oracle, NotFinite))

    def reads_no_data(self) -> bool:
        """The failing statement has only numbers, which are the same with other sequences."""
        own = self.symptom.operands
        others = [t.symptom.operands for t in self.with_others if t.symptom]
        is_same = self.is_on_time_with_others() and all(own == other for other in others)
        return is_same and bool(own) and not any(operand.is_array for operand in own)

    @cached_property
    def unseen(self) -> str | None:
        """Name what the failure may take from outside the loaders."""
        if isinstance(oracle := self.search.oracle, NotFinite):
            probe = FindNan(max(0, self.baseline.end - SOON))  # Looking is slow.
            origin: NanOrigin | None = self.lab.run(self.route.probed(probe)).answer(FindNan)
            if origin is not None and origin.kind in ("data", "weights"):
                return origin.holder or "its data"
            is_seldom = 2 * len(self.baseline.losses) <= self.baseline.end
            has_evaluation = any(not batch.resumes for batch in self.baseline.batches)
            is_evaluation = oracle.metric != self.case.loss and is_seldom
            return f"the data of {oracle.metric}" if is_evaluation and not has_evaluation else None
        others = [{*t.symptom.operands} for t in self.with_others if t.symptom]
        arrays = [operand for operand in self.symptom.operands if operand.is_array]
        same = [operand for operand in arrays if all(operand in other for other in others)]
        # Before the first update the weights are the same too, and what differs is the batch.
        is_from_batch = len(same) < len(arrays) and self.baseline.end == 1
        return same[0].name if same and not is_from_batch else None

    def may_read_unseen_data(self) -> bool:
        is_hidden = self.case.is_in_untagged_item and not self.is_in_reading()
        return is_hidden or (self.unseen is not None and self.usual_rows is None)

    # The learning rate, and the machine.

    @cached_property
    def rate_jump(self) -> tuple[Given, float, float] | None:
        """A batch whose update had a far higher rate than those before, and both rates.

        Holding the rate from an earlier jump on cures a later one too, so the latest is preferred.
        """
        numbers, rates = [*self.baseline.rates], [*self.baseline.rates.values()]
        jumps, last = [], -math.inf
        for at in range(max(_UPDATES_BEFORE_A_JUMP, len(rates) - SOON), len(rates)):
            usual = max(rates[at - _UPDATES_BEFORE_A_JUMP : at])
            batch = next((b for b in self.baseline.batches if b.number == numbers[at]), None)
            if batch is not None and rates[at] >= _RATE_JUMP * usual > 0:
                if at - last > _UPDATES_BEFORE_A_JUMP:  # Or else it is still the same rise.
                    jumps.append((batch, usual, rates[at]))
                last = at
        curing = (jump for jump in reversed(jumps[1:]) if self._is_cured_by_holding(*jump[:2]))
        return next(curing, jumps[0] if jumps else None)

    def _is_cured_by_holding(self, batch: Given, rate: float) -> bool:
        return self.search.fails(CapRate(batch.number, rate), further=MARGIN) is False

    def is_cured_by_the_usual_rate(self) -> bool:
        if self.rate_jump is None or not self._is_cured_by_holding(*self.rate_jump[:2]):
            return False
        swap = self.search.swap(self.rate_jump[0].number)
        return any(self.search.fails(*both, further=MARGIN) for both in self._variants(swap))

    @cached_property
    def curing_rate(self) -> float | None:
        """A tenth of the highest rate or far less, if it then stays away for as long again."""
        if not (rates := self.baseline.rates) or self.route.start.last is not None:
            return None
        caps = (CapRate(0, max(rates.values()) / factor) for factor in (10, 10_000))
        further = self.baseline.end + SOON
        return next((c.most for c in caps if self.search.fails(c, further=further) is False), None)

    @cached_property
    def parting(self) -> int | None:
        """The last step up to which a passing route has the run's losses, within their noise."""
        if not self.passed or self.case.is_edited is not False:
            return None
        once, again = (self.lab.run(self.passed[-1], attempt) for attempt in (0, 1))
        agreed, noise = None, 0.0
        for step, value in once.losses.items() if again.symptom is None else ():
            noise = max(noise, abs(value - again.losses.get(step, value)))
            own = self.case.losses.get(step, value)
            if not abs(own - value) <= 10 * noise + 1e-4 * abs(value):
                break
            agreed = step if step in self.case.losses else agreed
        return agreed

    def start_is_not_reproduced(self) -> bool:
        return self.parting is not None
