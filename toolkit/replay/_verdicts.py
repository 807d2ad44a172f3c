"""The verdicts, each with the evidence that it needs. The first whose needs are met is given."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from toolkit.replay._evidence import Evidence
from toolkit.replay._experiment import Experiment, Use
from toolkit.replay._nan import NanOrigin
from toolkit.replay._oracles import Spikes
from toolkit.runs._api import format_number

Kind = Literal[
    "sequences",
    "rate",
    "weights",
    "size",
    "code",
    "chance",
    "unseen",
    "reproduced",
    "different",
    "gone",
    "undecided",
]
Fact = Callable[[Evidence], bool]

NOBODY = "No sequence is to blame"
PDB = "--pdb stops at the failure."


class Share(NamedTuple):
    """A sequence's own loss, and its share of its step's, if all the others' are known."""

    use: Use
    loss: float
    share: float | None


@dataclass(frozen=True)
class Verdict:
    """docs/replay.md describes each kind.

    Attributes:
        words: One line. It names no sequence, since the tags follow it.
        remarks: Lines that come before it.
        command: The one that would decide it, or that goes on with the run.
        needs_route: A route that was too costly, and would decide it.
        shares: For a spike, each sequence's part in it.
    """

    kind: Kind
    words: str
    conclusive: bool = True
    guilty: list[Use] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    nan_origin: NanOrigin | None = None
    diverged_at: int | None = None
    command: str | None = None
    needs_route: Experiment | None = None
    shares: list[Share] = field(default_factory=list)

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(use.tag for use in self.guilty))

    def as_json(self) -> dict[str, Any]:
        origin = self.nan_origin
        return {
            "verdict": self.kind,
            "conclusive": self.conclusive,
            "tags": self.tags,
            "layer": origin and origin.module,
            "nan": origin and asdict(origin),
            "diverged_at": self.diverged_at,
            "shares": [{"tag": s.use.tag, "loss": s.loss, "share": s.share} for s in self.shares],
            "message": self.words,
            "remarks": self.remarks,
            "command": self.command,
        }


class Claim(NamedTuple):
    kind: Kind
    needs: tuple[Fact, ...]
    words: Callable[[Evidence], str]


def judge(claims: Iterable[Claim], evidence: Evidence) -> Verdict | None:
    for kind, needs, words in claims:
        if all(fact(evidence) for fact in needs):
            if kind == "sequences":
                return Verdict(kind, words(evidence), True, evidence.swept.uses, _covered(evidence))
            is_conclusive = kind not in ("undecided", "unseen")
            return Verdict(kind, words(evidence), is_conclusive, remarks=_suspected(evidence, kind))
    return None


def no(fact: Fact) -> Fact:
    return lambda evidence: not fact(evidence)


def either(*facts: Fact) -> Fact:
    return lambda evidence: any(fact(evidence) for fact in facts)


# What each verdict says. Every sentence rests on a fact of its row, or asks for one itself.


def _attach(evidence: Evidence) -> str:
    if evidence.case.is_observed:  # Every loader that can be followed is.
        return ""
    return " If batches come from a DataLoader or a Trainer, pass that to run.attach and run again."


def _no_loader(evidence: Evidence) -> str:
    words = "Cannot decide: no loader names this program's sequences, so none can be blamed."
    if not evidence.symptom.step:
        words = "It failed before any step or batch was seen, so no sequence can be blamed."
    return words + _attach(evidence)


def _before_batches(evidence: Evidence) -> str:
    return f"It failed before any batch was asked for.{_attach(evidence)}"


def _guilty(evidence: Evidence) -> str:
    groups = evidence.swept.groups
    is_one = len({use.tag for group in groups for use in group}) == 1
    if evidence.is_in_reading():
        return f"It fails while reading {'this sequence' if is_one else 'each of these sequences'}:"
    if any(len({use.tag for use in group}) > 1 for group in groups):
        if len(groups) > 1:
            return (
                f"These sequences fail in {len(groups)} groups, each of which needs all of its own:"
            )
        is_spread = groups[0][0].number != groups[0][-1].number
        return f"These sequences fail together{', in different batches' * is_spread}:"
    if evidence.is_spike():
        return f"The spike comes with {'this sequence' if is_one else 'each of these sequences'}:"
    who = "This sequence" if is_one else "Each of these sequences"
    if not evidence.suspects_need_no_training():
        return f"{who} fails with the weights of that step, and the others do not:"
    return f"{who} {'alone ' * is_one}fails:"


def _covered(evidence: Evidence) -> list[str]:
    swept, remarks = evidence.swept, []
    epoch = min((address[0] for address in swept.batches), default=0)
    sizes = [size for address, size in swept.batches.items() if address[0] == epoch]
    sequences, batches, later = sum(sizes), len(sizes), len(swept.batches) - len(sizes)
    tried = f"{sequences:,} sequence{'s' * (sequences != 1)}"
    tried += f" in {batches:,} batch{'es' * (batches != 1)}"
    tried += f", and {later:,} batch{'es' * (later != 1)} after it" * bool(later)
    if swept.is_complete:
        remarks.append(f"The rest of the epoch was tried for the same failure: {tried}.")
    else:
        remarks.append(f"Only a part of the epoch's rest was tried for the same failure: {tried}.")
    if evidence.unreadable and (others := evidence.unreadable.others):
        remarks.append(
            f"Reading fails in another way for {others[0]!r}{' and more' * bool(others[1:])}. "
            "`toolkit data check` lists all that cannot be read."
        )
    if swept.relapse is not None:
        where = f" in {swept.relapse.batches[-1]}" if swept.relapse.given else ""
        remarks.append(f"It comes again{where}, but not as it does with these sequences.")
    elif swept.other_failure:
        remarks.append(f"Without them, another failure follows: {swept.other_failure}")
    elif not swept.is_complete:
        remarks.append("--budget SECONDS tries more.")
    return remarks


def _suspected(evidence: Evidence, kind: Kind) -> list[str]:
    found = vars(evidence).get("suspects")  # Only if some row has asked for them.
    if kind != "undecided" or found is None:
        return []
    tags = ", ".join(repr(use.tag) for use in found.group)
    return [f"In the run it came with {tags}, which is not shown to be the cause."]


def _rate(evidence: Evidence) -> str:
    if evidence.rate_jump is None:
        raise ValueError("The row needs a jump.")
    batch, usual, high = evidence.rate_jump
    usually = format_number(usual)
    return (
        f"{NOBODY}: the learning rate jumped from {usually} to {format_number(high)} after step "
        f"{batch.step}. It comes with other sequences too, and not with the rate held at {usually}."
    )


def _too_many_rows(evidence: Evidence) -> str:
    rows = len(evidence.baseline.batches[-1].tags)
    fewer = max(1, round(rows * (evidence.passing_share or 1)))
    words = f"{rows} other sequences of that length fail too, and {fewer} do not"
    return f"{NOBODY}: it is the batch's size. {words}."


def _too_long(evidence: Evidence) -> str:
    words = "Its sequences are of a usual length, and others fail when they take as much room"
    return f"{NOBODY}: it is the batch's size. {words}."


def _lacking(evidence: Evidence) -> str:
    words = "either half of that batch fails too, and so does a small batch of other sequences"
    return f"{NOBODY}: {words}. The code needs something that a batch may lack."


def _draws(evidence: Evidence) -> str:
    traces = evidence.reseeded
    count = sum(map(evidence.search.is_on_time, traces))
    words = (
        f"with the same sequences and other draws, it came there in {count} of {len(traces)} trials"
    )
    return f"{NOBODY}: it takes a certain random draw; {words}. Look at the code that draws."


def _race(evidence: Evidence) -> str:
    traces = evidence.search.reruns
    count = sum(map(evidence.search.is_on_time, traces))
    words = f"the very same trial failed there in {count} of {len(traces)} tries"
    return (
        f"{NOBODY}: {words}, and it fails with other sequences too. It is chance, such as a race."
    )


def _code(evidence: Evidence) -> str:
    count = len(evidence.with_others)
    words = f"{NOBODY}: it fails at that step whichever sequences it is given ({count} other sets)"
    if rows := evidence.usual_rows:
        own = len(evidence.baseline.batches[-1].tags)
        return f"{words}. That batch has only {own}, and passes with {rows}: try drop_last."
    hint = "" if evidence.route.horizon.position.batch else _attach(evidence)
    return f"{words}, so the cause is in the code or its state.{hint}"


def _leak(evidence: Evidence) -> str:
    megabytes = evidence.baseline.bytes_per_batch / 1e6
    growth = f" The process grows by {megabytes:,.1f} MB a batch." if megabytes >= 0.1 else ""
    words = "memory runs out late with any sequences, and that batch passes in a new process"
    return f"{NOBODY}: {words}. That is a leak.{growth}"


def _diverged(evidence: Evidence) -> str:
    words = (
        f"{NOBODY}: the weights have diverged, with other sequences too; {evidence.case.growth}."
    )
    return words + _lower_rate(evidence)


def _put_off(evidence: Evidence) -> str:
    words = "it comes with other sequences too, a little earlier or later"
    if evidence.passes_with_others():
        words = "without those that met it, others fail in their place"
    advice = _lower_rate(evidence) if isinstance(evidence.search.oracle, Spikes) else ""
    return f"{NOBODY}: {words}. It is the weights or other state that the run has reached.{advice}"


def _too_fast(evidence: Evidence) -> str:
    words = "it comes with other sequences too, from the weights that training leads to"
    return f"{NOBODY}: {words}.{_lower_rate(evidence)}"


def _spike_of_weights(evidence: Evidence) -> str:
    words = "the spike comes with other sequences in that step too, so it is in the weights"
    return f"{NOBODY}: {words}.{_lower_rate(evidence)}"


def _lower_rate(evidence: Evidence) -> str:
    if (rate := evidence.curing_rate) is None:
        if (jump := evidence.rate_jump) is None:
            return ""
        rates = f"from {format_number(jump[1])} to {format_number(jump[2])}"
        return f" Just before, the learning rate jumped {rates}."
    return f" With a learning rate of at most {format_number(rate)}, it did not come."


def _hardware(evidence: Evidence) -> str:
    start, before = evidence.route.start, evidence.passed[-1].start.checkpoint
    state = "at the failure" if start.from_failure else f"of checkpoint {start.checkpoint}"
    origin = f"checkpoint {before}" if before else "the start"
    return (
        f"The state {state} fails, but the code and the data do not lead to it: from {origin} the "
        f"same batches pass, with the run's losses up to step {evidence.parting}. Unless the data "
        "or the setup has changed, suspect the hardware or a race."
    )


def _unseen(evidence: Evidence) -> str:
    if evidence.unseen is None:
        return (
            f"Cannot decide: it fails while a stream is read, at an item that has no tag yet. {PDB}"
        )
    words = f"the loaders' sequences make no difference, but {evidence.unseen} is from no loader"
    return f"Cannot decide: {words}, and may hold the cause.{_attach(evidence)}"


def _common(evidence: Evidence) -> str:
    swept = evidence.swept
    words = (
        f"{len(swept.uses)} of the last {len(swept.uses) + sum(swept.batches.values())} sequences"
    )
    return (
        f"Cannot decide: {words} fail, too many for bad examples. Mend the code or the data. {PDB}"
    )


def _in_checkpoint(evidence: Evidence) -> str:
    name = evidence.route.start.checkpoint
    return (
        f"Cannot decide: from checkpoint {name} it fails with any sequences, so the harm may be in "
        "that state."
    )


def _saying(words: str) -> Callable[[Evidence], str]:
    return lambda evidence: words


def _has_seen_loaders(evidence: Evidence) -> bool:
    position = evidence.route.horizon.position
    return evidence.baseline.has_loaders and not (position.step or position.loaders)


def _is_rare_in_the_loop(evidence: Evidence) -> bool:
    """In reading, each sequence has its own draws, so no other has been tried with the same."""
    return not evidence.is_in_reading() and evidence.is_rare_with_suspects()


def _has_curing_rate(evidence: Evidence) -> bool:
    return evidence.always_fails_with_others() and evidence.curing_rate is not None


def _is_from_checkpoint(evidence: Evidence) -> bool:
    return evidence.route.start.checkpoint is not None and bool(evidence.case.position.loaders)


_ANY_SEQUENCES = (Evidence.has_batches, no(Evidence.passes_with_others))
_SUSPECTS = (Evidence.comes_with_suspects, Evidence.needs_each_suspect)

# These hold on whichever route the failure has come back.
ON_ANY_ROUTE = (
    Claim("sequences", (Evidence.cannot_read_some,), _guilty),
    Claim("rate", (Evidence.is_cured_by_the_usual_rate,), _rate),
    Claim("size", (no(Evidence.is_erratic), Evidence.passes_with_fewer_rows), _too_many_rows),
    Claim("size", (no(Evidence.is_erratic), Evidence.is_just_too_long), _too_long),
    Claim(
        "sequences",
        (*_SUSPECTS, Evidence.suspects_need_no_training, Evidence.is_cured_by_skipping),
        _guilty,
    ),
    Claim("code", (no(Evidence.is_erratic), Evidence.lacks_something), _lacking),
    Claim(
        "weights",
        (
            no(Evidence.comes_with_suspects),
            Evidence.takes_certain_draws,
            Evidence.has_become_likely,
        ),
        _saying(
            f"{NOBODY}: from the state of that step, it soon comes with any draws and sequences. "
            "It is the weights or other state that the run has reached."
        ),
    ),
    Claim(
        "chance",
        (
            no(Evidence.comes_with_suspects),
            Evidence.takes_certain_draws,
            either(_is_rare_in_the_loop, Evidence.has_followers),
        ),
        _draws,
    ),
    Claim(
        "code",
        (
            *_ANY_SEQUENCES,
            no(Evidence.is_erratic),
            Evidence.is_on_time_with_others,
            no(Evidence.is_spike),
            Evidence.others_fail_untrained,
            no(Evidence.may_read_unseen_data),
        ),
        _code,
    ),
)

# The cause may lie before a route's start, so these are for the widest that fails.
ON_THE_WIDEST_ROUTE = (
    Claim("undecided", (Evidence.start_is_not_reproduced,), _hardware),
    Claim(
        "sequences",
        (*_SUSPECTS, Evidence.is_cured_by_skipping, Evidence.suspects_stand_out),
        _guilty,
    ),
    Claim(
        "code",
        (
            Evidence.is_out_of_memory,
            Evidence.passes_in_a_new_process,
            Evidence.always_fails_with_others,
            Evidence.is_late_with_others,
        ),
        _leak,
    ),
    Claim("weights", (Evidence.has_diverged,), _diverged),
    Claim(
        "chance",
        (
            Evidence.has_batches,
            Evidence.is_erratic,
            no(Evidence.follows_one_sequence),
            either(no(Evidence.passes_with_others), Evidence.has_followers),
        ),
        _race,
    ),
    Claim(
        "weights",
        (no(Evidence.is_erratic), no(Evidence.takes_certain_draws), Evidence.others_trip_later),
        _put_off,
    ),
    Claim(
        "weights",
        (Evidence.is_spike, *_ANY_SEQUENCES, Evidence.sees_calm_before),
        _spike_of_weights,
    ),
    Claim("weights", (*_ANY_SEQUENCES, Evidence.sees_whole_run, _has_curing_rate), _too_fast),
    Claim(
        "unseen",
        (
            *_ANY_SEQUENCES,
            Evidence.is_on_time_with_others,
            Evidence.sees_whole_run,
            Evidence.may_read_unseen_data,
        ),
        _unseen,
    ),
    Claim(
        "code",
        (
            *_ANY_SEQUENCES,
            Evidence.is_on_time_with_others,
            either(Evidence.sees_whole_run, Evidence.reads_no_data),
            no(Evidence.may_read_unseen_data),
        ),
        _code,
    ),
    Claim(
        "weights",
        (
            *_ANY_SEQUENCES,
            Evidence.sees_whole_run,
            Evidence.always_fails_with_others,
            Evidence.is_late_with_others,
        ),
        _put_off,
    ),
    # Without enough evidence: what would decide it.
    Claim("undecided", (Evidence.comes_with_suspects, Evidence.is_common), _common),
    Claim(
        "undecided",
        (Evidence.is_in_reading, no(Evidence.comes_with_suspects), Evidence.takes_certain_draws),
        _saying(
            "Cannot decide: that sequence can be read with another epoch's draws. A rare draw may "
            f"break it alone, or any sequence. {PDB}"
        ),
    ),
    Claim(
        "undecided",
        (Evidence.is_in_reading,),
        _saying(
            "Cannot decide: reading fails, and skipping the sequence that it was at does not end "
            f"that. The cause may be in the code or in a whole file. {PDB}"
        ),
    ),
    Claim("undecided", (no(Evidence.passes_with_others), _is_from_checkpoint), _in_checkpoint),
    Claim(
        "code",
        (no(Evidence.has_batches), _has_seen_loaders, no(Evidence.is_erratic)),
        _before_batches,
    ),
    Claim("unseen", (no(Evidence.has_batches),), _no_loader),
    Claim(
        "undecided",
        (Evidence.is_erratic,),
        _saying(
            "Cannot decide: the same trial fails only now and then, too seldom to compare "
            "sequences. Suspect a race or the hardware."
        ),
    ),
    Claim(
        "undecided",
        (Evidence.comes_with_suspects,),
        _saying(
            "Cannot decide: those sequences fail only with the weights of that step, and may just "
            "be the first to trip. If the run goes on well without them, they were the cause."
        ),
    ),
    Claim(
        "undecided",
        (),
        _saying(f"Cannot decide: no few sequences bring the failure with them each time. {PDB}"),
    ),
)
