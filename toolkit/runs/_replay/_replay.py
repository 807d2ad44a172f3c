"""Making a run's failure happen again, and finding the sequences that cause it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolkit._errors import ToolkitRuntimeError, ToolkitValueError
from toolkit.runs._launch._handover import Handover, Trial
from toolkit.runs._launch._launch import script_command
from toolkit.runs._live import _ranks
from toolkit.runs._replay._isolate import smallest_failing
from toolkit.runs._report._summary import RunSummary, describe_batch, summarize
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._crash import Ending, signature
from toolkit.runs._store._folder import RunFolder, read_json

Say = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    """How a trial ended. `signature` is None if it did not fail."""

    signature: list[str] | None
    headline: str = ""
    was_exception: bool = False
    reached: bool = False
    tags: dict[str, list[str]] = field(default_factory=dict)  # Of each loader's batch.
    being_read: str | None = None


def replay(folder: RunFolder, say: Say, *, last: int, isolate: bool, pdb: bool) -> bool:
    """Replay the run's failure, tell `say` what happens, and return whether it crashed again."""
    if isolate and pdb:
        raise ToolkitValueError("Use --isolate or --pdb, not both.")
    summary = summarize(folder)
    ending = _failure(summary)
    batch = ending.position.batch
    checkpoint = latest_checkpoint(folder)
    origin = f"checkpoint {checkpoint.path.name}" if checkpoint else "the start"
    if batch is None:
        say(f"The failure was not in a batch, so the run is simply run again from {origin}.")
    else:
        earlier = f" and up to {last - 1} before it" if last > 1 else ""
        say(f"Replaying {describe_batch(batch)}{earlier}, with the state at {origin}.")

    trial = Trial(ending.rank, last, pdb)
    outcome = _try(summary, trial)
    if batch is not None and outcome.signature is None and not outcome.reached:
        say(f"One batch of each other loader did not lead there. Giving them all since {origin}.")
        trial = replace(trial, catch_up=True)
        outcome = _try(summary, trial)
    say(_verdict(ending, outcome, str(folder)))
    if isolate and outcome.signature is not None:
        _isolate(summary, trial, outcome, say)
    return outcome.signature is not None


def _failure(summary: RunSummary) -> Ending:
    if summary.status == "running" and not summary.endings:
        raise ToolkitValueError(f"The run {summary.folder} is still running.")
    if not summary.endings:
        raise ToolkitValueError(
            f"The run {summary.folder} did not fail: there is nothing to replay."
        )
    return summary.endings[0]


def _try(summary: RunSummary, trial: Trial) -> Outcome:
    """Run one trial. It has a process of its own, so that a segfault or a kill is a result."""
    record = summary.record
    command = [sys.executable, "-P", "-m", "toolkit.runs._replay._trial"]
    if record["config"] is None:
        command = script_command(summary.folder)
    quiet = subprocess.DEVNULL if trial.rows else None
    with tempfile.TemporaryDirectory(prefix="toolkit-replay-") as scratch:
        result_file = Path(scratch, "result.json")
        trial = replace(trial, result_file=str(result_file))
        environment = os.environ | Handover(str(summary.folder.path), trial=trial).environment()
        if record["attempts"][-1]["distributed"]:
            environment |= _ranks.one_rank_environment()
        cwd = summary.folder.locate(record["cwd"])
        child = subprocess.Popen(command, env=environment, cwd=cwd, stdout=quiet, stderr=quiet)
        status = _wait(child, in_debugger=trial.pdb)
        notes = read_json(result_file) if result_file.exists() else {}
    if not notes.get("started"):
        cause = notes.get("refusal", "its code failed to load, as shown above.")
        raise ToolkitRuntimeError(f"Cannot rebuild the run {summary.folder}: {cause}")
    reached, tags = notes.get("reached", False), notes.get("tags", {})
    if "signature" in notes:
        return Outcome(notes["signature"], notes["headline"], True, reached, tags, notes["read"])
    if notes.get("survived"):
        return Outcome(None, reached=reached)
    death = (
        f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with code {status}"
    )
    return Outcome([death], death, False, reached, tags)


def _wait(child: "subprocess.Popen[bytes]", *, in_debugger: bool) -> int:
    while True:
        try:
            return child.wait()
        except KeyboardInterrupt:
            if not in_debugger:  # There, Ctrl-C is meant for the debugger.
                child.kill()
                child.wait()
                raise


def _verdict(ending: Ending, outcome: Outcome, folder: str) -> str:
    if outcome.signature is not None:
        if ending.report is None:
            same = not outcome.was_exception
        elif outcome.was_exception:
            same = outcome.signature == signature(ending.report)
        else:  # A replay fetches in its own process, which then dies as the loader's worker did.
            same = re.search(rf"a worker (was )?{outcome.headline}\b", ending.headline) is not None
        if same:
            return f"The same failure came back: {outcome.headline}"
        return f"It failed in a different way: {outcome.headline}\nThe run had: {ending.headline}"
    if ending.position.batch is not None and not outcome.reached:
        return (
            "The failure did not come back, but this proves nothing: the program ended without "
            f"asking the loader {ending.position.batch.loader!r} for a batch."
        )
    outside = ", or came from outside, as a time limit does" if ending.report is None else ""
    command = f"toolkit replay {shlex.quote(folder)} --last 20"
    more = f"\nTo replay the batches before it too: {command}" if outcome.reached else ""
    return (
        "The failure did not come back. If you changed the code or the data, that fixed it. "
        f"If not, it depends on state built up since the checkpoint{outside}.{more}"
    )


def _isolate(summary: RunSummary, trial: Trial, whole: Outcome, say: Say) -> None:
    """Say which sequences are guilty. With batches of several loaders in hand, any may be."""
    suspects = [c.loader for c in summary.endings[0].position.batches if c.loader in whole.tags]
    if not suspects and whole.being_read is None:
        say("No sequence is to blame: it failed before the batch was asked for.")
        return
    if not suspects:  # While lengths were measured, or in a stream.
        say(f"It failed while reading this sequence:\n{whole.being_read}")
        return
    findings = []
    for loader in suspects:
        tags, are_all = _narrow(summary, trial, whole, loader, say)
        findings.append(tags)
        if are_all:
            break
    else:
        say("The rest of the batch fails too: there are more such sequences, or the code is wrong.")
        tags = findings[0]
    say("This sequence alone fails:" if len(tags) == 1 else "These sequences fail together:")
    say(" ".join(tags))


def _narrow(
    summary: RunSummary, trial: Trial, whole: Outcome, loader: str, say: Say
) -> tuple[list[str], bool]:
    """Return a smallest failing set of one loader's batch, and whether the rest is innocent."""
    tags = whole.tags[loader]

    def fails(rows: Sequence[int]) -> bool:
        same = _try(summary, replace(trial, rows={loader: list(rows)})).signature == whole.signature
        result = "the same failure" if same else "not that failure"
        say(f"  {len(rows)} of {len(tags)} sequences of {loader!r}: {result}")
        return same

    guilty = smallest_failing(len(tags), fails)
    rest = [row for row in range(len(tags)) if row not in guilty]
    return list(dict.fromkeys(tags[row] for row in guilty)), not (rest and fails(rest))
