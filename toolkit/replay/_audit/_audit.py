"""Running an audit's trials from the outside, and putting together what they have found."""

import contextlib
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit import _startup
from toolkit._confinement import Confinement
from toolkit._errors import ToolkitRuntimeError, ToolkitValueError
from toolkit._secrets import MaskedArguments, hide_known, remember
from toolkit.replay._audit._events import Orders, Outcome
from toolkit.replay._audit._program import RankNotes, read_notes
from toolkit.replay._audit._rules import FOLLOWS_FROM, RULES
from toolkit.replay._audit._rules._resume import RESUMED
from toolkit.replay._nodes import send

_POLL_SECONDS = 0.02
_LINES_OF_A_FAILURE = 12
# Their processes are not our children, so they would not be confined.
_REMOTE_LAUNCHERS = ("srun", "sbatch", "salloc", "ssh", "qsub", "bsub", "docker", "kubectl")


class LawEntry(NamedTuple):
    """`detail` is a finding's file and line, or why a law was not tested."""

    rule: str
    message: str
    detail: str | None = None


@dataclass
class Audit:
    """`extent` says how much of the program was seen."""

    extent: str
    findings: list[LawEntry] = field(default_factory=list)
    held: list[LawEntry] = field(default_factory=list)
    untested: list[LawEntry] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {
            "findings": [{"rule": r, "message": m, "where": d} for r, m, d in self.findings],
            "held": [{"rule": rule, "message": message} for rule, message, _ in self.held],
            "untested": [{"rule": r, "message": m, "reason": d} for r, m, d in self.untested],
            "extent": self.extent,
        }

    def lines(self) -> list[str]:
        """The findings go last, where the eye lands."""
        lines = ["Held:"] * bool(self.held) + [f"  {r:10} {law}" for r, law, _ in self.held]
        lines += ["Not tested:"] * bool(self.untested)
        lines += [f"  {rule:10} {law}: {reason}" for rule, law, reason in self.untested]
        for rule, message, where in self.findings:
            lines += ["", f"{where or 'The program'}: [{rule}]", f"  {message}"]
        count = len(self.findings)
        return [*lines, "", f"{count or 'No'} finding{'s' * (count != 1)} {self.extent}."]


class _TrialResult(NamedTuple):
    """`notes` are by rank, and `failure` is the end of the output if the program has failed."""

    notes: list[RankNotes]
    later_notes: list[RankNotes]
    failure: str | None
    folder: Path


def audit(command: Sequence[str], ignored: Collection[str], seconds: float) -> Audit:
    """Run the command in confined trials, for so many `seconds` at most."""
    if unknown := sorted({*ignored} - {*RULES}):
        raise ToolkitValueError(f"There is no rule {unknown[0]!r}. There are: {', '.join(RULES)}.")
    if shutil.which(command[0]) is None:
        raise ToolkitValueError(f"There is no program {command[0]!r} to run.")
    if (name := os.path.basename(command[0])) in _REMOTE_LAUNCHERS:
        raise ToolkitValueError(
            f"What {name} starts cannot be kept from your files. Put it first: "
            f"{name} ... toolkit audit -- COMMAND"
        )
    remember(MaskedArguments(command).secrets)
    names, deadline = [name for name in RULES if name not in ignored], time.monotonic() + seconds
    with Confinement(Path.cwd()) as confinement:

        def run(errands: dict[str, Any], **options: bool) -> _TrialResult:
            while True:
                trial = _run(confinement, command, errands, options, deadline)
                if not confinement.must_repeat(trial.failure or ""):
                    return trial

        first = run(dict.fromkeys(names))
        if first.failure is not None:  # It may need every batch of a loader that does not train.
            again = run(dict.fromkeys(names), cuts_evaluation=False)
            first = again if again.failure is None or not first.notes else first
        if not first.notes:
            raise ToolkitRuntimeError(_nothing_seen(command, first.failure))
        plans = {name: RULES[name].plan(_facts(first.notes, name)) for name in names}
        errands = {name: errand for name, errand in plans.items() if errand is not None}
        second = run(errands, is_first=False) if errands else None
        outcomes = {name: _merged(name, first, second) for name in names}
    found = _summary(outcomes, ignored, first)
    if first.failure is not None and not found.findings:
        raise ToolkitRuntimeError(
            f"The program failed {found.extent}, with its epochs shortened, and the audit had no "
            f"finding until then. Its output ended:\n{first.failure}"
        )
    return found


def _run(
    confinement: Confinement,
    command: Sequence[str],
    errands: dict[str, Any],
    options: dict[str, bool],
    deadline: float,
) -> _TrialResult:
    folder = confinement.shared / f"audit{len([*confinement.shared.glob('audit*')])}"
    folder.mkdir()
    (folder / "orders").write_bytes(pickle.dumps(Orders(folder, errands, **options)))
    orders = {"audit": str(folder / "orders"), "process": os.getpid()}
    # A compiled model would hide its layers and operations.
    env = _startup.environment_with_hook(os.environ, orders) | {"TORCH_COMPILE_DISABLE": "1"}
    if resumes := "resume" in errands and not options.get("is_first", True):
        # In one shell, so that the second sees the files of the first.
        again = shlex.join([sys.executable, "-m", "toolkit", "resume", "--inexact"])
        note = shlex.quote(str(folder / RESUMED))
        command = ["sh", "-c", f'"$@"; [ -f {note} ] && {again} "$(cat {note})"', "sh", *command]
    with (folder / "output").open("wb") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = confinement.start(command, env=env, start_new_session=True, **streams)
    try:
        while process.poll() is None and (resumes or not _are_all_cut(read_notes(folder))):
            if time.monotonic() > deadline:
                raise ToolkitRuntimeError(
                    "The program has not come through its first steps in time. --budget SECONDS "
                    f"allows more. Its output ended:\n{_end_of_output(folder)}"
                )
            time.sleep(_POLL_SECONDS)
    finally:
        _end(process, are_ranks_over=_are_all_cut(read_notes(folder)))
    notes = read_notes(folder)
    by_rank = {one.rank: one for one in reversed(notes)}
    has_failed = process.returncode != 0 and not _are_all_cut(notes)
    later = [one for one in notes if by_rank[one.rank] is not one]
    failure = _end_of_output(folder) if has_failed else None
    return _TrialResult([by_rank[rank] for rank in sorted(by_rank)], later, failure, folder)


def _are_all_cut(notes: list[RankNotes]) -> bool:
    return bool(notes) and len({one.rank for one in notes if one.is_cut}) >= notes[0].world_size


def _end(process: "subprocess.Popen[bytes]", *, are_ranks_over: bool) -> None:
    """A shell script must not go on to its next command. torchrun ends its ranks if it is asked."""
    if process.poll() is None and not are_ranks_over:
        send(-process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(35)
    send(-process.pid, signal.SIGKILL)
    process.wait()


def _end_of_output(folder: Path) -> str:
    lines = (folder / "output").read_text(errors="replace").splitlines()
    return hide_known("\n".join(f"  {line[:300]}" for line in lines[-_LINES_OF_A_FAILURE:]))


def _nothing_seen(command: Sequence[str], failure: str | None) -> str:
    if failure is not None:
        return f"The program failed before its first step. Its output ended:\n{failure}"
    return (
        f"{command[0]} has ended, and the audit has seen no step of a training: no backward pass "
        "of PyTorch's in a main thread, and no run.log. Its Python needs the toolkit, and a script "
        "must add to PYTHONPATH, not replace it."
    )


def _facts(notes: list[RankNotes], rule: str) -> list[Any]:
    facts = (one.outcomes[rule].facts for one in notes if rule in one.outcomes)
    return [one for one in facts if one is not None]


def _merged(rule: str, first: _TrialResult, second: _TrialResult | None) -> Outcome:
    merged = Outcome()
    for outcome in (notes.outcomes[rule] for notes in first.notes):
        for check, message, where in outcome.findings:
            merged.fail(check, where, message)
        merged.held |= outcome.held
        merged.untested |= outcome.untested
    later = _facts([*second.notes, *second.later_notes], rule) if second else []
    RULES[rule].compare(merged, _facts(first.notes, rule), later, first.folder.parent)
    return merged


def _summary(outcomes: dict[str, Outcome], ignored: Collection[str], first: _TrialResult) -> Audit:
    steps, epochs = first.notes[0].steps, first.notes[0].epochs
    extent = f"in {steps} step{'s' * (steps != 1)}"
    extent += f" of {epochs} epoch{'s' * (epochs != 1)}" * (epochs > 0)
    found = Audit(extent + f" on {len(first.notes)} ranks" * (len(first.notes) > 1))
    failed = {finding.check for outcome in outcomes.values() for finding in outcome.findings}
    for rule, kind in RULES.items():
        outcome = outcomes.get(rule, Outcome())
        for check, (law, needs) in kind.checks.items():
            own = [finding for finding in outcome.findings if finding.check == check]
            if rule in ignored:
                found.untested.append(LawEntry(rule, law, "you have turned the rule off"))
            elif own and failed & {*FOLLOWS_FROM.get(check, ())}:
                found.untested.append(LawEntry(rule, law, "a finding below must be mended first"))
            elif own:
                found.findings += [LawEntry(rule, f.message, f.where and str(f.where)) for f in own]
            elif check in outcome.held and check not in outcome.untested:
                found.held.append(LawEntry(rule, law))
            else:
                found.untested.append(LawEntry(rule, law, outcome.untested.get(check, needs)))
    return found
