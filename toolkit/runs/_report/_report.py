"""A run's report as sections, which the terminal and the HTML page both show."""

import json
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from toolkit.diagnostics import Report
from toolkit.diagnostics._api import context_of
from toolkit.runs._report._ranks import (
    LiveRanks,
    by_ranks,
    grouped_stacks,
    native_messages,
    progress_rows,
)
from toolkit.runs._report._summary import RunSummary, format_duration
from toolkit.runs._store import _metrics
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._crash import Ending
from toolkit.runs._store._hang import Hang, StackSample, name_ranks
from toolkit.runs._store._positions import LoaderPosition
from toolkit.runs._store._spikes import Spike

_MOST_OTHER_FAILURES = 10
_MOST_SPIKES = 5
_SHARE_OF_A_BOTTLENECK, _SECONDS_OF_A_BOTTLENECK = 1 / 3, 0.1
_DEATHS = {
    "SIGTERM": "The process was stopped by a signal: a time limit, a preemption or a cancellation.",
    "fatal signal": "The process ended on a fatal signal, such as a segfault in native code.",
    "unknown": "The process left no exception. SIGKILL and the out-of-memory killer do that.",
}


@dataclass(frozen=True)
class ReportPart:
    """A title over aligned rows, a block of text, or a crash report."""

    title: str
    rows: Sequence[tuple[str, ...]] = ()
    text: str = ""
    report: Report | None = None


def status_words(summary: RunSummary) -> str:
    return "died without a word" if summary.status == "died" else summary.status


def title(summary: RunSummary) -> str:
    words = f"{summary.folder}: {status_words(summary)}, {format_duration(summary.seconds)}"
    if summary.hang is not None:
        awaited = summary.hang.awaited
        words += (
            f"; the others waited for {name_ranks(awaited)}"
            if awaited
            else "; its ranks stood still"
        )
    elif summary.endings and _has_ranks(summary) and summary.status != "stopped":
        words += f"; rank {summary.endings[0].rank} failed first"
    if summary.nan is not None:
        words += f"; {summary.nan.metric} was {summary.nan.value} at step {summary.nan.step}"
    return words


def sections(summary: RunSummary, live: LiveRanks | None) -> list[ReportPart]:
    """Return them for a terminal: the failure goes last, where the eye lands."""
    return [
        *background(summary),
        *(_live_sections(live) if live else ()),
        *failure(summary, summary.spikes),
    ]


def background(summary: RunSummary) -> Iterator[ReportPart]:
    """Yield what the run was, and how far it came."""
    yield ReportPart("Run", list(_facts(summary)))
    changed = [(k, s.text, s.where) for k, s in summary.settings.items() if not s.is_default]
    # A program's own config object has no defaults that we know of.
    has_defaults = summary.record.config or len(changed) < len(summary.settings)
    heading = "Settings that differ from the defaults" if has_defaults else "Settings"
    yield ReportPart(heading, changed, "" if changed else "None.")
    if summary.metrics:
        rows = [(name, _metrics.format_number(value)) for name, value in summary.metrics.items()]
        yield ReportPart("Last metrics", rows)
    if speed := "\n".join(_speed(summary)):
        yield ReportPart("Speed", text=speed)


def _speed(summary: RunSummary) -> Iterator[str]:
    if rate := summary.steps_per_second:
        yield f"{rate:,.0f} steps a second" if rate >= 100 else f"{rate:.3g} steps a second"
    if wait := summary.data_wait:
        who = f"Rank {wait.rank}" if _has_ranks(summary) else "The loop"
        yield f"{who} spent {wait.share:.0%} of its time waiting for data."
        if wait.share > _SHARE_OF_A_BOTTLENECK and wait.seconds > _SECONDS_OF_A_BOTTLENECK:
            yield "The loader is the bottleneck. Raise its num_workers, or cache what it computes."


def failure(summary: RunSummary, spikes: Sequence[Spike]) -> Iterator[ReportPart]:
    """Yield how the run failed, and what to do next. Yields nothing if all went well."""
    if findings := summary.findings:
        yield ReportPart("Found in the first updates", text="\n".join(findings))
    if spikes:
        rest = [f"and {len(spikes) - _MOST_SPIKES} smaller"] * (len(spikes) > _MOST_SPIKES)
        yield ReportPart("Spikes", text="\n".join([*map(str, spikes[:_MOST_SPIKES]), *rest]))
    if (nan := summary.nan) is not None:
        batch = nan.position.batch
        yield ReportPart("Not finite", text=f"{nan}\n{_tags(batch)}" if batch else str(nan))
    if summary.endings:
        yield from _ending_sections(summary)
    if steps := _next_steps(summary, spikes):
        yield ReportPart("Next", steps)


def _live_sections(live: LiveRanks) -> Iterator[ReportPart]:
    """Yield where the ranks of a running run are."""
    yield ReportPart("Progress", list(progress_rows(live)))
    if live.hang is not None:
        yield ReportPart("Waiting", text=_explain_hang(live.hang, "are"))
    samples = {rank: one.sample for rank, one in live.ranks.items()}
    yield ReportPart("Stacks", text=grouped_stacks(samples, live.laggards))
    shown = live.laggards[0] if live.laggards else 0
    if batch := live.ranks[shown].position.batch:
        yield ReportPart("Batch", text=f"{batch}\n{_tags(batch)}")


def as_json(
    summary: RunSummary, live: LiveRanks | None = None, *, with_spikes: bool = True
) -> dict[str, Any]:
    spikes = summary.spikes if with_spikes else []
    nan, hang = summary.nan, live.hang if live else summary.hang
    facts = {
        "run": str(summary.folder),
        "status": summary.status,
        "seconds": summary.seconds,
        "steps_per_second": summary.steps_per_second,
        "data_wait": summary.data_wait.share if summary.data_wait else None,
        "metrics": {k: _metrics.to_json_value(v) for k, v in summary.metrics.items()},
        "settings": {
            key: {"text": one.text, "where": one.where, "is_default": one.is_default}
            for key, one in summary.settings.items()
        },
        "failures": [_ending_as_json(ending) for ending in summary.endings],
        "hang": hang and hang._asdict(),
        "nan": nan
        and {"rank": nan.rank, "step": nan.step, "metric": nan.metric, "value": nan.value}
        | _batch_as_json(nan.position.batch),
        "findings": summary.findings,
        "skipped": summary.record.skipped,
        "next": [command for _, command in _next_steps(summary, spikes)],
    }
    if with_spikes:
        facts["spikes"] = [asdict(spike) | {"size": spike.size} for spike in spikes]
    if live is not None:
        facts["laggards"] = live.laggards
        facts["ranks"] = [
            {"rank": rank, "step": one.step, "seconds_since_progress": one.idle}
            | _batch_as_json(one.position.batch)
            | {"stack": _stack_as_json(one.sample)}
            for rank, one in live.ranks.items()
        ]
    return facts


def _ending_sections(summary: RunSummary) -> Iterator[ReportPart]:
    first, *others = summary.endings
    hang = summary.hang
    if hang is not None:
        yield ReportPart("Hang", text=_explain_hang(hang, "were"))
        samples = {ending.rank: ending.sample for ending in summary.endings}
        yield ReportPart("Stacks", text=grouped_stacks(samples, hang.awaited))
    of_rank = f" of rank {first.rank}" if _has_ranks(summary) else ""
    if first.report is not None:
        yield ReportPart(f"Crash{of_rank}", report=first.report)
    elif hang is None:
        yield ReportPart(
            f"{'Stop' if first.was_stopped else 'Death'}{of_rank}", text=_explain(first)
        )
    # Beside a crash in the program, it would only be news of a lost connection.
    unshown = [first, *others] if first.report is None else others if hang else []
    if messages := native_messages(unshown):
        yield ReportPart("Last message from native code", text=messages)
    if others and hang is None:
        yield ReportPart("Other ranks", list(_other_ranks(others, summary)))
    # Where no rank stands out, or a NaN began earlier, the last batch would look guilty.
    is_telling = (hang is None or first.is_awaited) and not summary.has_ended_on_nan
    if (batch := first.position.batch) and is_telling:
        stage = "was being fetched" if batch.stage == "fetching" else "was in use"
        text = f"{batch} {stage}\n{_tags(batch)}"
        # A trainer that fetches several batches at once notes which one it was at.
        if in_use := first.report and context_of(first.report).get("tags_in_use"):
            text = f"The trainer had fetched up to {batch}\ntags in use: {in_use}"
        yield ReportPart("Batch", text=text)


def _has_ranks(summary: RunSummary) -> bool:
    return summary.record.latest.world_size > 1


def _tags(batch: LoaderPosition) -> str:
    return f"tags: {' '.join(batch.tags or ()) or 'not noted; a replay with --isolate finds them'}"


def _ending_as_json(ending: Ending) -> dict[str, Any]:
    return {
        "rank": ending.rank,
        "headline": ending.headline,
        "native_message": ending.native_message,
        **_batch_as_json(ending.position.batch),
        "stack": _stack_as_json(ending.sample),
        "report": json.loads(ending.report.to_json()) if ending.report else None,
    }


def _batch_as_json(batch: LoaderPosition | None) -> dict[str, Any]:
    return {
        "loader": batch.loader if batch else None,
        "epoch": batch.address.epoch if batch else None,
        "batch": batch.address.batch if batch else None,
        "tags": batch.tags if batch else None,
    }


def _stack_as_json(sample: StackSample | None) -> list[dict[str, Any]] | None:
    return [line._asdict() for line in sample.stack] if sample else None


def _facts(summary: RunSummary) -> Iterator[tuple[str, ...]]:
    first, *later = summary.record.attempts
    observed = summary.record.observed
    yield "command", shlex.join(observed.words if observed else ["python", *first.command[1:]])
    yield "started", f"{_moment(first.started)} on {first.host}, in {summary.record.cwd}"
    for attempt in later:
        origin = f"checkpoint {attempt.checkpoint}" if attempt.checkpoint else "the start"
        changes = "".join(f"; {change}" for change in attempt.changes)
        changes = f", with {shlex.join(attempt.overrides)}" if attempt.overrides else changes
        skips = [tag for tags in attempt.skipped.values() for tag in tags]
        changes += f", skipping {shlex.join(dict.fromkeys(skips))}" if skips else ""
        yield "resumed", f"{_moment(attempt.started)} from {origin}{changes}"
    for loader, tags in summary.record.skipped.items():
        yield "skipped", f"{shlex.join(tags)}, in the loader {loader!r}"
    if git := summary.record.latest.git:
        changes = ", and the changes in git.diff" if git.dirty else ""
        yield "git", f"{git.commit[:12]} on {git.branch}{changes}"
    if checkpoint := latest_checkpoint(summary.folder):
        yield "checkpoint", f"{checkpoint.path.name}, at step {checkpoint.step}"


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _explain_hang(hang: Hang, were: str) -> str:
    if not hang.awaited:
        return hang.evidence
    return f"The others {were} waiting for {name_ranks(hang.awaited)}.\n{hang.evidence}"


def _explain(ending: Ending) -> str:
    """Describe an end that left no exception."""
    cause = _DEATHS["SIGTERM" if ending.was_stopped else ending.log_tail.cause]
    if (seen := ending.sample) is not None and ending.log_tail.cause != "fatal signal":
        idle = f", with no progress for {seen.idle:.0f} s" if seen.stood_still else ""
        stack = grouped_stacks({ending.rank: seen}, []).partition("\n")[2]
        return f"{cause}\nIt stood here{idle}:\n{stack}"
    words = ending.log_tail.text
    return f"{cause}\nIts last output:\n\n{words}" if words else cause


def _other_ranks(endings: list[Ending], summary: RunSummary) -> Iterator[tuple[str, ...]]:
    follows = "stopped too" if summary.status == "stopped" else "ended because of it"
    said = ((one.rank, follows if one.is_consequence else one.headline) for one in endings)
    groups, rest = by_ranks(said, _MOST_OTHER_FAILURES)
    yield from ((name_ranks(ranks), what) for what, ranks in groups.items())
    if rest:
        yield name_ranks(rest), "failed in other words; see crashes/"


def _next_steps(summary: RunSummary, spikes: Sequence[Spike]) -> list[tuple[str, ...]]:
    command = summary.folder.command
    first, nan = next(iter(summary.endings), None), summary.nan
    stood_still = any(e.sample and e.sample.stood_still for e in summary.endings)
    has_failed = summary.status != "interrupted" and (summary.status != "stopped" or stood_still)
    culprit = first if first and has_failed and not summary.has_ended_on_nan else nan
    steps: list[tuple[str, ...]] = []
    if culprit is not None:
        steps.append(("make it happen again", command("replay")))
        if culprit.position.batch:
            steps.append(("find the guilty sequence", command("replay", "--isolate")))
    elif first is not None and summary.status == "stopped":
        steps.append(("see whether it was hanging", command("replay")))
    if spikes:
        at_spike = command("replay", f"--isolate --step {spikes[0].step}")
        steps.append(("find the cause of the spike", at_spike))
    if nan is not None and nan.position.loaders and nan.rank == 0:
        steps.append(("see that step's batch", command("data show", f"--step {nan.step}")))
    if (first is not None or summary.status == "stopped") and not summary.has_ended_on_nan:
        steps.append(("go on from the last checkpoint", command("resume")))
    return steps
