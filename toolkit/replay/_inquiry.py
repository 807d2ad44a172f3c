"""Making a failure happen again, by ever more faithful routes, until there is a verdict."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from toolkit.replay._evidence import Evidence
from toolkit.replay._experiment import (
    Anew,
    Echo,
    Experiment,
    Lab,
    OutOfBudget,
    OwnCode,
    Start,
    Trace,
)
from toolkit.replay._routes import AFFORDABLE_SECONDS, Case
from toolkit.replay._verdicts import ON_ANY_ROUTE, ON_THE_WIDEST_ROUTE, Verdict, judge

_QUICK_SECONDS = 10
_LEAST_SWEEP_SECONDS = 3
_MOVING_DATA = (
    "Cannot decide: other sequences fail each time that the program starts, so a tag does not name "
    "what it did in the run. If the data is shuffled or split by the clock, or loaded in no fixed "
    "order, mend that and start a new run."
)
_OTHER_STEPS = (
    "Cannot decide: the failure did not come back, but nor did the run's first losses. Either its "
    "data or its first weights have changed, or it takes a seed from outside, such as the clock."
)
_PLACE = re.compile(r"(^|/)seq-")


@dataclass
class Inquiry:
    """One `toolkit replay`.

    Attributes:
        say: Hears what happens.
        on_failure: Hears of the first trial that fails.
        sweep_seconds: How long to look for more guilty sequences; by default half a replay's time.
        failed: That trial and its route.
        evidence: About the widest route that has failed.
    """

    case: Case
    lab: Lab
    say: Callable[[str], None]
    on_failure: Callable[[Trace], None]
    isolate: bool = False
    echo: Echo = field(default_factory=Echo)
    last: int | None = None
    sweep_seconds: float | None = None
    failed: tuple[Experiment, Trace] | None = None
    evidence: Evidence | None = None
    _passed: dict[Experiment, Trace] = field(default_factory=dict)

    def verdict(self) -> Verdict:
        case = self.case
        self.say(f"The run's failure: {case.headline}")
        if case.position.batch is None and case.is_affordable(case.exact):
            self.say("It was not in a batch, so the run is simply run again.")
        for route, attempt in self._tries():
            self.say(f"Replaying {case.describe(route)}.")
            trace = self.lab.run(route.probed(self.echo), attempt)
            if case.oracle.is_met_by(trace.symptom):
                return self._explain(route, trace, is_same=True)
            if changed := self._changed_data(route, trace):
                return changed
            self._passed[route] = trace
            self.say(f"  {_instead(trace)}")
        return self._not_reproduced()

    def confirmed(self, verdict: Verdict) -> Verdict:
        """Withdraw it if the program puts its data elsewhere each time, and tags name places.

        Most trials are forks of one start, so they agree with each other in any case.
        """
        evidence = self.evidence
        if not (verdict.conclusive and self.failed and evidence):
            return verdict
        is_contrasted = "suspects" in vars(evidence) and evidence.comes_with_suspects()
        found = evidence.suspects if is_contrasted else None
        uses = verdict.guilty or (found.group if found else ())
        loaders = {use.loader for use in uses if _PLACE.search(use.tag)}
        if all(map(self.failed[1].has_runs_data.get, loaders)):
            return verdict
        self.say("Starting the program again, to see that the same sequences fail.")
        if evidence.holds_in_a_new_program(verdict.guilty):
            return verdict
        return Verdict("undecided", _MOVING_DATA, conclusive=False)

    def _tries(self) -> Iterator[tuple[Experiment, int]]:
        case = self.case
        for route in case.routes(self.last):
            is_costly = case.starts[route.start.checkpoint] > AFFORDABLE_SECONDS
            # A fast-forward has shown all that those hours would.
            if not (is_costly and route.start != case.exact.start and self._faithful(route.ranks)):
                yield route, 0
        is_quick = case.is_affordable(case.exact, _QUICK_SECONDS) and case.world_size == 1
        if self.isolate and is_quick and not case.is_edited:  # Then it may take luck.
            yield from ((case.exact, attempt) for attempt in (1, 2))

    def _faithful(self, ranks: tuple[int, ...]) -> Experiment | None:
        tried = ((route, trace) for route, trace in self._passed.items() if route.ranks == ranks)
        return next((one[0] for one in tried if self.case.is_faithful(*one)), None)

    def _explain(self, route: Experiment, trace: Trace, *, is_same: bool) -> Verdict:
        self.failed = route, trace
        self.on_failure(trace)
        came = "The same failure came back" if is_same else "It failed in a different way"
        words = f"{came}: {trace.trouble}"
        if not self.isolate:
            return Verdict("reproduced" if is_same else "different", words, is_same)
        self.say(
            words + "\nSwapping sequences for others, to see which matter." * bool(trace.given)
        )
        try:
            verdict = self._cause(route, trace)
        except OutOfBudget:
            verdict = self._so_far()
        return replace(verdict, conclusive=verdict.conclusive and is_same)

    def _cause(self, route: Experiment, trace: Trace) -> Verdict:
        if self._moves_with_each_start(route, trace):
            return Verdict("undecided", _MOVING_DATA, conclusive=False)
        seconds = self.sweep_seconds or max(_LEAST_SWEEP_SECONDS, trace.seconds / 2)
        self.evidence = evidence = Evidence(self.case, self.lab, route, trace, seconds)
        if verdict := judge(ON_ANY_ROUTE, evidence):
            return verdict
        passed: list[Experiment] = []
        for wider in self._wider(route, passed):
            self.say(f"Replaying {self.case.describe(wider)}.")
            trace = self.lab.run(wider)
            if evidence.search.oracle.is_met_by(trace.symptom):
                self.evidence = evidence = Evidence(self.case, self.lab, wider, trace, seconds)
                if verdict := judge(ON_ANY_ROUTE, evidence):
                    return verdict
                break
            self.say(f"  {_instead(trace)}")
            is_faithful = wider.start.last or self.case.is_faithful(wider, trace)
            if trace.symptom is None and trace.progress.reached and is_faithful:
                passed.append(wider)
        evidence.passed = [one for one in passed if one.ranks == evidence.route.ranks]
        verdict = judge(ON_THE_WIDEST_ROUTE, evidence)
        if verdict is None:
            raise ValueError("The last row needs nothing.")
        start, whole_run = evidence.route.start, self.case.exact.at(Start())
        if verdict.kind != "undecided" or passed or self.case.has_no_limit:
            return verdict
        if start.last is not None:
            short = self._too_short("The last batches show no cause")
            return replace(short, remarks=verdict.remarks)
        is_untried = whole_run not in self.case.wider_than(route)
        if start.checkpoint and is_untried and not evidence.passes_with_others():
            words = f"{verdict.words} Replaying {self.case.describe(whole_run)} may tell"
            return replace(verdict, words=words, needs_route=whole_run)
        return verdict

    def _moves_with_each_start(self, route: Experiment, trace: Trace) -> bool:
        """It comes in a batch that the run passed: in each fork there, and in new programs not."""

        def stays(experiment: Experiment) -> bool:
            trials = (self.lab.run(experiment, attempt) for attempt in (1, 2))
            return all(other.symptom and other.end == trace.end for other in trials)

        is_early = bool(trace.given) and not (trace.progress.reached or trace.progress.is_threaded)
        return is_early and stays(route) and not stays(route.plus(Anew()))

    def _wider(self, route: Experiment, passed: list[Experiment]) -> Iterator[Experiment]:
        """If the rank passes from an earlier state, the harm may have come from another rank."""
        case = self.case
        for wider in case.wider_than(route):
            yield wider
            if passed == [wider] and case.world_size > len(route.ranks):
                yield from case.of_other_ranks(wider)
                yield from [case.with_all_ranks(wider)] * case.can_start_all

    def _so_far(self) -> Verdict:
        remarks = []
        if self.evidence is not None and (uses := self.evidence.search.candidates):
            first, last = (self.evidence.baseline.given[use[:2]] for use in (uses[0], uses[-1]))
            where = f"in {first}" if first == last else f"from {first} to {last}"
            some = ", ".join(repr(use.tag) for use in uses) if len(uses) <= 8 else ""
            remarks.append(f"It stayed away without {some or f'{len(uses)} sequences'} {where}.")
        words = "Cannot decide: the time for trials is used up. --budget SECONDS allows more."
        return Verdict("undecided", words, conclusive=False, remarks=remarks)

    def _changed_data(self, route: Experiment, trace: Trace) -> Verdict | None:
        reason, marks = trace.refusal, route.horizon.position.batches
        for mark, batch in ((mark, batch) for mark in marks for batch in trace.batches):
            is_there = (batch.loader, batch.address) == (mark.loader, mark.address)
            if is_there and mark.tags and batch.tags and tuple(mark.tags) != batch.tags:
                reason = f"{batch} now holds other sequences."
        is_jump = route.start.last and self.case.is_affordable(self.case.exact)
        # The program may change its dataset as it goes, which a snapshot leaves out.
        is_bare = route.start.checkpoint in self.case.snapshots and not route.start.fast_forward
        if reason is None or (trace.symptom is None and is_jump) or is_bare:
            return None
        words = f"Cannot decide: the data is no longer what the run had. {reason}"
        return Verdict("undecided", f"{words} Put the data back, or start a new run.", False)

    def _not_reproduced(self) -> Verdict:
        case = self.case
        route = case.exact
        if case.with_all_ranks(route) in self._passed:
            route = case.with_all_ranks(route)
        route = self._faithful(route.ranks) or route
        if not self._passed:
            return self._too_costly(
                f"Cannot decide without replaying {case.describe(route)}", route
            )
        if (exact := self._passed.get(route)) is None:
            return self._too_short("The failure did not come back with the last batches")
        if exact.symptom is not None:
            return self._explain(route, exact, is_same=False)
        is_faithful = case.is_faithful(route, exact)
        if not exact.progress.reached and case.position.loaders and is_faithful:
            words = "Cannot decide: the program ended before the place of the failure"
            return Verdict("undecided", f"{words}. It must run as far as the run did.", False)
        words = "The failure did not come back"
        if case.is_edited and self._is_mended():
            return Verdict("gone", f"{words}. With the code that the run had, it does.")
        if case.world_size > len(route.ranks):
            words += f" on any one rank, and this machine has no room for all {case.world_size}"
            return Verdict(
                "undecided", f"{words}. Replay it on one that has, or in a Slurm allocation.", False
            )
        if not is_faithful:
            words += " from the snapshots. Unless you mended the data or the setup, it was chance, "
            words += "or it needs what they lack, such as a variable or a worker's draws. "
            return self._too_costly(
                f"{words}Replaying {case.describe(case.whole)} would tell", case.whole
            )
        is_repeated = case.is_observed and case.is_edited is False and route.start == Start()
        if is_repeated and case.has_runs_losses(exact) is False:
            return Verdict("undecided", _OTHER_STEPS, conclusive=False)
        if case.is_edited:
            words += ", but nor does it with the run's own code, so no trial shows a fix."
        elif case.is_edited is None:
            words += ". The run has not kept its code, so no trial can show a fix."
        else:
            words += ". The code is unchanged, so unless you mended the data or the setup, it was "
            words += "chance, the hardware, or something outside such as a time limit."
        remarks = _growing_memory(exact, case)
        # Asked for a cause, there is none to give; asked whether it is gone, it is for now.
        return Verdict("undecided" if self.isolate else "gone", words, False, remarks=remarks)

    def _is_mended(self) -> bool:
        """Some route fails with the run's code, and passes with today's, time after time."""
        self.say("Replaying with the code that the run had.")
        oracle, lab = self.case.oracle, self.lab
        with contextlib.suppress(OutOfBudget):
            for route, passed in self._passed.items():
                old = route.plus(OwnCode())
                is_short = self.case.position.loaders and not passed.progress.reached
                if passed.symptom or passed.shortfall or passed.refusal or is_short:
                    continue
                if not oracle.is_met_by(lab.run(old).symptom):
                    continue
                # A failure by chance would otherwise pass for mended one time in four.
                # A seed from the clock is the same in all forks of one start.
                anew = () if any(passed.has_runs_data.values()) else (Anew(),)
                again = [(anew * (n < 3), n) for n in range(1, 5 if lab.is_quick else 3)]
                then = (lab.run(old.plus(*how), n).symptom for how, n in again)
                now = (lab.run(route.plus(*how), n).symptom for how, n in again)
                return all(map(oracle.is_met_by, then)) and not any(now)
        return False

    def _too_short(self, so_far: str) -> Verdict:
        exact = self.case.exact
        words = f"{so_far}, which decides nothing. Replaying {self.case.describe(exact)} would"
        return self._too_costly(words, exact)

    def _too_costly(self, words: str, route: Experiment) -> Verdict:
        traces = list(self._passed.values())[-1:]
        remarks = [line for trace in traces for line in _growing_memory(trace, self.case)]
        return Verdict("undecided", words, False, [], remarks, needs_route=route)


def _growing_memory(trace: Trace, case: Case) -> list[str]:
    if not case.oracle.may_be_memory or (megabytes := trace.bytes_per_batch / 1e6) < 0.1:
        return []
    return [f"The process grows by {megabytes:,.1f} MB a batch, as it does with a leak."]


def _instead(trace: Trace) -> str:
    if reason := trace.shortfall or trace.refusal:
        return reason
    if trace.symptom is not None:
        return f"It failed in a different way: {trace.symptom.headline}"
    return (
        "It did not fail."
        if trace.progress.reached
        else "That did not lead to the failure's place."
    )
