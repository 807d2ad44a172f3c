"""Asking a run's loaders about their data. Only its program can build them, so a trial does."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitKeyError, ToolkitValueError
from toolkit.datasets._api import BatchAddress, Contents, Findings, Problem, Section
from toolkit.replay._experiment import Experiment, Horizon, Probe, Start, Trace
from toolkit.replay._failures import case_of, frozen
from toolkit.replay._lab import ProcessLab
from toolkit.replay._trial._questions import (
    Browsing,
    Checking,
    Locating,
    Showing,
    Stretch,
    Whereabouts,
)
from toolkit.runs._api import (
    RunFolder,
    RunSummary,
    describe_batch,
    latest_checkpoint,
    read_position,
    read_steps,
    summarize,
)

_UNSEEN = "Its batches cannot be seen: pass its DataLoader to run.attach."


def locate(lab: ProcessLab, summary: RunSummary, question: Locating) -> list[list[Whereabouts]]:
    """Find the loaders that have each tag. `LOADER:TAG` names one of several."""
    trace = _ask(lab, summary, question)
    found: dict[str, list[Whereabouts]] = {tag: [] for tag in question.tags}
    for place in itertools.chain(*trace.found_by(Locating).values()):
        found[place.given].append(place)
    for tag, places in found.items():
        if not places:
            raise _unknown(summary, tag, trace)
    return list(found.values())


def show_data(
    path: str | Path, *, tags: Sequence[str], step: int | None, count: int, for_page: bool
) -> list[Section]:
    """Show a run's batches of a logged step, sequences by tag, or each loader's first `count`."""
    summary = summarize(RunFolder.existing(path))
    with ProcessLab(summary.folder) as lab:
        if step is None and not tags:
            trace = _ask(lab, summary, Browsing(count, for_page))
            return list(_by_loader(trace, Browsing, summary).values())
        if step is None:
            question = Locating(tuple(tags), show=True, for_page=for_page)
            found = itertools.chain(*locate(lab, summary, question))
            return [one.shown or Section(f"No recent batch has {one.tag!r}.") for one in found]
        if not (stretches := stretches_of(summary.folder, step, step)):
            source = "each run.log, from a Loader or from what was passed to run.attach"
            if summary.record.observed:
                source = "each update, from a DataLoader whose dataset has indices"
            raise ToolkitKeyError(
                f"The run {summary.folder} has noted no batch for step {step}. It notes them for "
                f"{source}."
            )
        before = (one.skipped for one in summary.record.attempts if (one.step or 0) < step)
        skipped = {(name, tag) for some in before for name in some for tag in some[name]}
        showing = Showing(stretches, tuple(tags), True, frozenset(skipped), for_page)
        trace = _ask(lab, summary, showing)
    shown = trace.found_by(Showing)
    for loader, last, *_ in stretches:
        if loader not in shown or not any(shown.values()):
            reason = trace.trouble or "it holds no such sequence"
            raise ToolkitValueError(f"Cannot show {describe_batch(loader, last)}: {reason}")
    return [section for stretch in stretches for section in shown[stretch.loader]]


def loaders_of(path: str | Path) -> list[str]:
    """Name the loaders that the run's last attempt has used."""
    return [mark.loader for mark in read_position(RunFolder.existing(path), 0).loaders]


def check_data(
    path: str | Path, *, epoch: int | None, limit: int | None
) -> tuple[dict[str, Findings], dict[str, Contents]]:
    """Read all that each loader of the run's program has."""
    summary = summarize(RunFolder.existing(path))
    with ProcessLab(summary.folder) as lab:
        trace = _ask(lab, summary, Checking(epoch, limit))
    why, checked = trace.trouble, _by_loader(trace, Checking, summary)
    findings = {loader: Findings(complete=False) for loader in loaders_of(path)}
    findings |= {loader: found for loader, (found, _) in checked.items()}
    for found in findings.values():
        if not (found.complete or found.problems):
            problem = f"The program ended before this loader was read: {why or 'it was not made'}"
            found.problems.append(Problem(None, None, None, problem))
    return findings, {loader: contents for loader, (_, contents) in checked.items()}


def _by_loader(trace: Trace, question: type[Probe], summary: RunSummary) -> dict[str, Any]:
    if not (answers := trace.found_by(question)):
        why = trace.trouble or _UNSEEN
        raise ToolkitValueError(f"Found no loader in the run {summary.folder}. {why}")
    return answers


def stretches_of(folder: RunFolder, first: int, last: int) -> tuple[Stretch, ...]:
    """Find what each loader gave between its row before step `first` and that of step `last`."""
    found: dict[str, Stretch] = {}
    before: dict[str, BatchAddress] = {}
    last_step: dict[str, int] = {}
    latest = 0
    # A resume repeats steps, so later lines overrule earlier ones.
    for noted, loader, address in read_steps(folder):
        if noted < first:
            before[loader], last_step[loader], latest = address, noted, noted
        elif noted <= last:
            has_paused = last_step.get(loader, 0) < latest
            found[loader] = Stretch(loader, address, before.get(loader), has_paused)
    return tuple(found.values())


def _ask(lab: ProcessLab, summary: RunSummary, question: Probe) -> Trace:
    folder = summary.folder
    if case := case_of(summary):
        route = case.exact.at(case.jump(1).start, case.position)
    else:  # From the start, since a run that is done has no batch left after its last checkpoint.
        is_from_start = summary.status == "done" or summary.record.observed
        checkpoint = None if is_from_start else latest_checkpoint(folder)
        start = Start(checkpoint.path.name if checkpoint else None, last=1)
        route = Experiment(start, Horizon(frozen(read_position(folder, 0))))
    return lab.run(route.probed(question))


def _unknown(summary: RunSummary, tag: str, trace: Trace) -> ToolkitKeyError:
    asked = trace.found_by(Locating)
    unasked = [one for one in loaders_of(summary.folder.path) if one not in asked]
    if trace.trouble and unasked:
        words = f"Cannot look for {tag!r} in the loader {unasked[0]!r} of the run {summary.folder}"
        return ToolkitKeyError(f"{words}: {trace.trouble}")
    if not trace.has_loaders:
        hint = trace.trouble or _UNSEEN
    else:
        marks = read_position(summary.folder, 0).loaders
        example = next((mark.tags[0] for mark in marks if mark.tags), None)
        hint = trace.refusal or (f"Its tags look like {example!r}." if example else "")
    return ToolkitKeyError(f"The run {summary.folder} has no sequence {tag!r}. {hint}".strip())
