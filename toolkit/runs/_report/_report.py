"""A run's report as sections, which the terminal and the HTML page both show."""

import json
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from toolkit.diagnostics import Report
from toolkit.runs._report._summary import RunSummary, format_duration
from toolkit.runs._store import _metrics
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._crash import Ending

_STATUS_WORDS = {"died": "died without a word"}
_DEATHS = {
    "SIGTERM": "The process was stopped, most likely by SIGTERM: a time limit or a cancellation.",
    "fatal signal": "The process ended on a fatal signal, such as a segfault in native code.",
    "unknown": "The process left no exception. SIGKILL and the out-of-memory killer do that.",
}


@dataclass(frozen=True)
class Section:
    """A title over aligned rows, a block of text, or a crash report."""

    title: str
    rows: Sequence[tuple[str, ...]] = ()
    text: str = ""
    report: Report | None = None


def status_words(summary: RunSummary) -> str:
    return _STATUS_WORDS.get(summary.status, summary.status)


def title(summary: RunSummary) -> str:
    words = f"{summary.folder}: {status_words(summary)}, {format_duration(summary.seconds)}"
    if summary.endings and summary.record["attempts"][-1]["world_size"] > 1:
        words += f"; rank {summary.endings[0].rank} failed first"
    return words


def background(summary: RunSummary) -> Iterator[Section]:
    """Yield what the run was, and how far it came."""
    yield Section("Run", list(_facts(summary)))
    changed = [(k, s.text, s.where) for k, s in summary.settings.items() if not s.is_default]
    yield Section("Settings that differ from the defaults", changed, "" if changed else "None.")
    if summary.metrics:
        rows = [(name, _metrics.format_number(value)) for name, value in summary.metrics.items()]
        yield Section("Last metrics", rows)


def failure(summary: RunSummary) -> Iterator[Section]:
    """Yield how the run failed, and what to do next. Yields nothing if it did not fail."""
    if not summary.endings:
        return
    first, *others = summary.endings
    of_rank = f" of rank {first.rank}" if summary.record["attempts"][-1]["world_size"] > 1 else ""
    if first.report is not None:
        yield Section(f"Crash{of_rank}", report=first.report)
    else:
        yield Section(f"Death{of_rank}", text=_explain_death(first))
    if others:
        yield Section("Other ranks", list(_other_ranks(others)))
    if batch := first.position.batch:
        stage = "was being fetched" if batch.stage == "fetching" else "was in use"
        tags = (
            " ".join(batch.tags) if batch.tags else "not noted; a replay with --isolate finds them"
        )
        yield Section("Batch", text=f"{batch} {stage}\ntags: {tags}")
    yield Section("Next", _next_steps(summary))


def as_json(summary: RunSummary) -> dict[str, Any]:
    return {
        "run": str(summary.folder),
        "status": summary.status,
        "seconds": summary.seconds,
        "metrics": {k: _metrics.to_json_value(v) for k, v in summary.metrics.items()},
        "settings": {key: asdict(setting) for key, setting in summary.settings.items()},
        "failures": [_ending_as_json(ending) for ending in summary.endings],
    }


def _ending_as_json(ending: Ending) -> dict[str, Any]:
    batch = ending.position.batch
    return {
        "rank": ending.rank,
        "headline": ending.headline,
        "loader": batch.loader if batch else None,
        "epoch": batch.address.epoch if batch else None,
        "batch": batch.address.batch if batch else None,
        "tags": batch.tags if batch else None,
        "report": json.loads(ending.report.to_json()) if ending.report else None,
    }


def _facts(summary: RunSummary) -> Iterator[tuple[str, ...]]:
    first, *later = summary.record["attempts"]
    yield "command", shlex.join(["python", *first["command"][1:]])
    yield "started", f"{_moment(first['started'])} on {first['host']}, in {first['cwd']}"
    for attempt in later:
        origin = f"checkpoint {attempt['checkpoint']}" if attempt["checkpoint"] else "the start"
        changes = f", with {shlex.join(attempt['overrides'])}" if attempt["overrides"] else ""
        yield "resumed", f"{_moment(attempt['started'])} from {origin}{changes}"
    if git := summary.record["attempts"][-1]["git"]:
        changes = ", and the changes in git.diff" if git["dirty"] else ""
        yield "git", f"{git['commit'][:12]} on {git['branch']}{changes}"
    if checkpoint := latest_checkpoint(summary.folder):
        yield "checkpoint", f"{checkpoint.path.name}, at step {checkpoint.step}"


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _explain_death(ending: Ending) -> str:
    cause, words = _DEATHS[ending.last_words.cause], ending.last_words.text
    return f"{cause}\nIts last output:\n\n{words}" if words else cause


def _other_ranks(endings: list[Ending]) -> Iterator[tuple[str, ...]]:
    groups: dict[str, list[str]] = {}
    for ending in endings:
        what = "ended because of it" if ending.is_consequence else ending.headline
        groups.setdefault(what, []).append(str(ending.rank))
    for what, ranks in groups.items():
        yield f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)}", what


def _next_steps(summary: RunSummary) -> list[tuple[str, ...]]:
    folder = shlex.quote(str(summary.folder))
    steps: list[tuple[str, ...]] = []
    if summary.status != "interrupted":
        steps.append(("make it happen again", f"toolkit replay {folder}"))
        if summary.endings[0].position.batch:
            steps.append(("find the guilty sequence", f"toolkit replay {folder} --isolate"))
    return [*steps, ("go on from the last checkpoint", f"toolkit resume {folder}")]
