"""`toolkit replay`: a verdict, with all that the user needs to see and to go on."""

import contextlib
import math
import re
import shlex
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from toolkit._errors import ToolkitValueError
from toolkit.datasets import Seq
from toolkit.datasets._api import Section, Viewer, as_page, as_text
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import print_report
from toolkit.replay._evidence import Evidence
from toolkit.replay._experiment import (
    EVERY_LOADER,
    SOON,
    Drop,
    Echo,
    Experiment,
    FindNan,
    FindRows,
    OutOfBudget,
    Resize,
    Trace,
    Use,
)
from toolkit.replay._failures import required_case, stall_limits
from toolkit.replay._inquiry import Inquiry
from toolkit.replay._lab import ProcessLab
from toolkit.replay._nan import NanOrigin
from toolkit.replay._oracles import NotFinite, Spikes
from toolkit.replay._search import keeping
from toolkit.replay._skipping import spelt
from toolkit.replay._trial._questions import Showing, Stretch
from toolkit.replay._verdicts import Share, Verdict
from toolkit.runs._api import (
    RunFolder,
    format_duration,
    format_number,
    summarize,
    tell_of_changed_variables,
    tell_of_replaced_inputs,
)

Say = Callable[[str], None]

_BUDGET_SECONDS, _BUDGET_REPLAYS = 600, 20
_MOST_SHOWN, _MOST_ON_A_PAGE = 5, 64
_MOST_IN_A_COMMAND = 32
_MOST_SHARES, _MOST_COSTLY_SHARES = 64, 8
# How programs word it when they check for NaN themselves. A match only costs one more trial.
_SPEAKS_OF_NAN = r"(?i)\bnans?\b|\binfs?\b|finite|FloatingPointError"


@dataclass(frozen=True)
class ReplayOptions:
    """The command's flags. `overrides` gives the run's secrets again."""

    step: int | None = None
    last: int | None = None
    all: bool = False
    isolate: bool = False
    budget: float | None = None
    pdb: bool = False
    keeps_stdout: bool = True
    overrides: Sequence[str] = ()


def replay(
    folder: RunFolder, options: ReplayOptions, say: Say, write_page: Say | None = None
) -> Verdict:
    """Replay the run's failure. `say` hears what happens, and last of all the verdict.

    `write_page` gets the verdict as a page, with the sequences that it names.
    """
    if options.isolate and options.pdb:
        raise ToolkitValueError("Use --isolate or --pdb, not both.")
    if options.all and options.last:
        raise ToolkitValueError("Use --all or --last, not both.")
    summary = summarize(folder)
    case = replace(required_case(summary, options.step), has_no_limit=options.all)
    tell_of_changed_variables(folder)
    tell_of_replaced_inputs(folder)
    are_many = options.isolate or bool(case.is_edited)
    shown: list[Section] = []
    with ProcessLab(
        folder, options.overrides, are_many=are_many, keeps_stdout=options.keeps_stdout
    ) as lab:

        def on_failure(trace: Trace) -> None:
            if trace.symptom and trace.symptom.report and not options.pdb:
                print_report(Report.from_json(trace.symptom.report))
            if options.isolate:
                lab.allow(options.budget or max(_BUDGET_SECONDS, _BUDGET_REPLAYS * trace.seconds))

        lab.look_for(case, stall_limits(summary, case))
        inquiry = Inquiry(
            case, lab, say, on_failure, options.isolate, Echo(options.pdb), options.last
        )
        inquiry.sweep_seconds = options.budget
        verdict = inquiry.verdict()
        if inquiry.evidence is not None and isinstance(case.oracle, Spikes):
            with contextlib.suppress(OutOfBudget):
                verdict = replace(verdict, shares=_shares(inquiry.evidence, verdict.guilty))
        lab.allow(math.inf)
        verdict = inquiry.confirmed(verdict)
        if inquiry.failed is not None and not options.pdb:
            route, trace = inquiry.failed
            if inquiry.evidence is not None:
                route, trace = inquiry.evidence.route, inquiry.evidence.baseline
            worst = [share.use for share in verdict.shares[:1]]
            uses = verdict.guilty or worst
            if text := as_text(_show(lab, lab.at_hand or route, uses[:_MOST_SHOWN], False)):
                say(f"\n{text}\n")
            if write_page:
                shown = _show(lab, lab.at_hand or route, uses[:_MOST_ON_A_PAGE], True)
            if case.is_observed and not trace.given:
                for words, rows in _rows(lab, route, trace):
                    verdict = replace(verdict, remarks=[words, *verdict.remarks])
                    if write_page:
                        shown.append(Viewer(None, True).in_batch(rows, range(len(rows))))
            if isinstance(case.oracle, NotFinite) or re.search(_SPEAKS_OF_NAN, trace.trouble):
                verdict = replace(
                    verdict, nan_origin=_nan_origin(lab, route, trace, verdict.guilty)
                )
    growth = case.growth if verdict.kind != "gone" else None
    if growth is not None and str(growth) not in verdict.words:
        verdict = replace(verdict, remarks=[*verdict.remarks, f"In the run, {growth}."])
    verdict = _with_command(
        replace(verdict, diverged_at=growth and growth.step), inquiry, folder, options
    )
    if write_page:
        lines = [f"The failure: {inquiry.failed[1].trouble}"] if inquiry.failed else []
        _tell(verdict, lines.append)
        write_page(as_page(f"Replay of {folder}: {verdict.kind}", shown, "\n".join(lines)))
    _tell(verdict, say)
    return verdict


def _tell(verdict: Verdict, say: Say) -> None:
    if verdict.shares:
        say("Each sequence's share of that loss, and its loss as a batch of its own:")
        for use, loss, share in verdict.shares:
            part = "" if share is None else f"{share:.1%}"
            say(f"  {part:>6}  {format_number(loss):>10}  {spelt(use.tag)}")
    if verdict.nan_origin is not None:
        say(verdict.nan_origin.describe())
    for remark in verdict.remarks:
        say(remark)
    if verdict.tags:
        say(f"To go on: {verdict.command}\n{verdict.words}\n{shlex.join(map(spelt, verdict.tags))}")
    else:
        say(" ".join(filter(None, [verdict.words, verdict.command])))


def _with_command(
    verdict: Verdict, inquiry: Inquiry, folder: RunFolder, options: ReplayOptions
) -> Verdict:
    case, name = inquiry.case, shlex.quote(str(folder))
    if (route := verdict.needs_route) is not None:
        cost = format_duration(case.starts[route.start.checkpoint])
        step = f" --step {options.step}" * (options.step is not None)
        command = f"toolkit replay {name}{step} --all{' --isolate' * options.isolate}"
        return replace(
            verdict, words=f"{verdict.words}; that took the run {cost}:", command=command
        )
    if (evidence := inquiry.evidence) is None:
        return verdict
    if (step_before := vars(evidence).get("parting")) is not None:
        step_before = min([step_before, *(batch.step for batch in evidence.baseline.batches[:1])])
        command = f"toolkit resume {name} --inexact --before {step_before}"
        return replace(
            verdict, words=f"{verdict.words} To go on from before that:", command=command
        )
    if not verdict.guilty:
        return verdict
    # Two loaders may well both have a `seq-7`.
    is_ambiguous = len(case.position.loaders) > 1
    tags: dict[str, None] = {}
    for _, _, loader, _, tag in verdict.guilty:
        needs_loader = (is_ambiguous and loader != EVERY_LOADER) or tag.startswith(f"{loader}:")
        tags[spelt(f"{loader}:{tag}" if needs_loader else tag)] = None
    words = [f"--skip={tag}" for tag in tags]
    if len(words) > _MOST_IN_A_COMMAND:
        with tempfile.NamedTemporaryFile(
            "w", -1, "utf-8", prefix="skip-", suffix=".txt", delete=False
        ) as file:
            file.writelines(f"{tag}\n" for tag in tags)
        words = [f"--skip-from={file.name}"]
    if isinstance(case.oracle, Spikes):
        words.append(f"--before={evidence.baseline.given[verdict.guilty[0][:2]].step + 1}")
    return replace(verdict, command=f"toolkit resume {name} {shlex.join(words)}")


def _nan_origin(
    lab: ProcessLab, route: Experiment, trace: Trace, guilty: Sequence[Use]
) -> NanOrigin | None:
    # Looking is slow, and a NaN in the gradients shows one batch later.
    since = guilty[0].number if guilty else trace.end - SOON
    origin: NanOrigin | None = lab.run(route.probed(FindNan(max(0, since)))).answer(FindNan)
    if guilty and origin and origin.kind == "weights":
        # In NumPy, a corpus in memory looks like weights. Otherwise we have lost its track: with
        # other sequences in that batch, the weights stay sound.
        return None if origin.operation else replace(origin, kind="data")
    return origin


def _rows(lab: ProcessLab, route: Experiment, trace: Trace) -> list[tuple[str, list[Seq]]]:
    """A NaN in one step's gradients shows in the next step's loss."""
    if trace.symptom is None or len(route.ranks) > 1:
        return []
    found = lab.run(route.probed(FindRows(trace.symptom.step - 2))).found_by(FindRows)
    return list(found.values())


def _show(lab: ProcessLab, route: Experiment, uses: Sequence[Use], for_page: bool) -> list[Section]:
    by_loader: dict[str, list[Use]] = {}
    for use in uses:
        if use.loader != EVERY_LOADER:
            by_loader.setdefault(use.loader, []).append(use)
    alone, shown = replace(route, ranks=route.ranks[:1]), []
    for loader, own in by_loader.items():
        batches = dict.fromkeys(Stretch(loader, use.address, use.address) for use in own)
        question = Showing((*batches,), tuple(use.tag for use in own), for_page=for_page)
        shown += lab.run(alone.probed(question)).found_by(Showing).get(loader, [])
    return shown


def _shares(evidence: Evidence, guilty: Sequence[Use]) -> list[Share]:
    """Try each sequence of the spike's step as a batch of its own. The largest share comes first.

    A loss may be a mean over sequences or over tokens. So an outlier's weight is measured too, by
    leaving it out, and the others have equal parts of the rest.
    """
    search, step = evidence.search, evidence.symptom.step
    batches = [batch for batch in evidence.baseline.batches if batch.step == step - 1]
    if not batches or len(evidence.route.ranks) > 1:
        return []
    uses = sorted((use for batch in batches for use in batch.uses), key=lambda u: u not in guilty)
    tried = uses[: _MOST_SHARES if evidence.lab.is_quick else _MOST_COSTLY_SHARES]
    swap, losses = search.swap(batches[0].number, "copies"), {}
    for use in tried:
        everywhere = keeping(use._replace(number=batch.number) for batch in batches)
        loss = search.trial(swap, everywhere, Resize(0)).losses.get(step, math.nan)
        if math.isfinite(loss):
            losses[use] = loss
    if len(losses) < len(uses) or min(losses.values()) < 0 or not any(losses.values()):
        return sorted((Share(*item, None) for item in losses.items()), key=lambda one: -one.loss)
    weights, whole = {}, evidence.baseline.losses[step]
    for use, loss in losses.items():
        if loss > 2 * statistics.median(losses.values()):
            rest = search.trial(Drop(frozenset([use]))).losses.get(step, whole)
            if loss > whole > rest:
                weights[use] = (whole - rest) / (loss - rest)
    others = max(0.0, 1 - sum(weights.values())) / max(1, len(losses) - len(weights))
    parts = {use: weights.get(use, others) * loss for use, loss in losses.items()}
    shares = (Share(use, losses[use], part / sum(parts.values())) for use, part in parts.items())
    return sorted(shares, key=lambda one: -parts[one.use])
