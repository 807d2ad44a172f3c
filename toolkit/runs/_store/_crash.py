"""Saving how a process failed, and reading that back: from its report, or from its log."""

import contextlib
import functools
import itertools
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from toolkit._files import write_atomically
from toolkit._libraries import library_of
from toolkit._run_record import RunRecord
from toolkit._secrets import hide_known, known_secrets
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import failure_of, skim_report
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._hang import Hang, StackSample, find_hang, name_ranks, read_sample
from toolkit.runs._store._notices import RankLostError
from toolkit.runs._store._positions import RankPosition, read_position

_TAIL_BYTES = 100_000
_MAX_LINES = 25
# The lines of the stacks that Python's fault handler prints on a signal.
_THREAD = re.compile(r"(Current thread|Thread) 0x|Stack \(most recent call first\)")
_FRAME = re.compile(r'  File "(.*)", line \S+ in ')
_OUR_WATCHDOG = r'^Thread 0x(?s:.*)/toolkit/_supervisor\.py", line \d+ in _watch'
# As C++, Google's libraries, ROCm and Rust begin it. A native stack may follow.
_REASON = re.compile(r"(?:what\(\): +|^F\d{4} |^(?=Memory access fault|memory allocation of))(.*)")
_LINES_AFTER_REASON = 150
_AFTER_MESSAGE = ("Exception raised from", "frame #", "*** ", "terminate called", "Fatal Python")
_MOST_MESSAGE_LINES = 8
# What NCCL, and PyTorch for it or for gloo, log when they do not abort.
_COMPLAINT = re.compile(r"(NCCL WARN .*|\[E[\d :.]*ProcessGroup(?:NCCL|Gloo)\.cpp:\d+\].*)")
# Python 3.14 adds these, which would push the user's frames out.
_C_STACK = ("Current thread's C stack", "  Binary file ", "  <truncated rest", "  <cannot get C")


class LogTail(NamedTuple):
    """What the end of a log says about a process that died without an exception.

    Attributes:
        text: Its last stacks, or else its last lines.
        reason: The first line of what native code said before it aborted.
        message: All of that, or else the last complaint of NCCL or gloo.
    """

    text: str = ""
    cause: Literal["SIGTERM", "fatal signal", "unknown"] = "unknown"
    reason: str = ""
    message: str = ""


def note_log_start(folder: RunFolder, rank: int) -> None:
    """All attempts share a log, and the end of an earlier one says nothing about this one's."""
    with contextlib.suppress(OSError):
        _log_start(folder, rank).write_text(str(folder.output(rank).stat().st_size))


def _log_start(folder: RunFolder, rank: int) -> Path:
    return folder.live / f"log-start{rank}"


def _read_log_tail(folder: RunFolder, rank: int) -> LogTail:
    log, offset = folder.output(rank), 0
    if not log.exists():
        return LogTail()
    with contextlib.suppress(OSError, ValueError):  # Earlier releases did not note it.
        offset = int(_log_start(folder, rank).read_text())
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    if fatal := [at for at, line in enumerate(lines) if "Fatal Python error" in line]:
        before = lines[max([fatal[-1] - _LINES_AFTER_REASON, 0, *fatal[:-1]]) : fatal[-1]]
        said = _abort_message(before)
        message = "\n".join(said) or _last_complaint(before)
        return LogTail(_folded(lines[fatal[-1] :]), "fatal signal", "".join(said[:1]), message)
    message = _last_complaint(lines[-_LINES_AFTER_REASON:])
    start = len(lines)
    while start and _is_in_stacks(lines[start - 1]):
        start -= 1
    # Stacks with no heading are the answer to SIGTERM. A watchdog's have one.
    if any(map(_THREAD.match, lines[start:])) and not lines[start - 1].startswith("Timeout"):
        return LogTail(_folded(lines[start:]), "SIGTERM", message=message)
    return LogTail("\n".join(lines[-_MAX_LINES:]), message=message)


def _abort_message(lines: list[str]) -> list[str]:
    for at in reversed(range(len(lines))):
        if match := _REASON.search(lines[at]):
            return _first_lines([match[1], *lines[at + 1 :]])
    return []


def _first_lines(lines: list[str]) -> list[str]:
    """Cut a message off where its native stack begins."""
    said = itertools.takewhile(lambda line: line and not line.startswith(_AFTER_MESSAGE), lines)
    return list(said)[:_MOST_MESSAGE_LINES]


def _last_complaint(lines: list[str]) -> str:
    return next((match[1] for match in map(_COMPLAINT.search, reversed(lines)) if match), "")


def _is_in_stacks(line: str) -> bool:
    return bool(_THREAD.match(line) or _FRAME.match(line)) or line.strip()[:1] in ("", ".", "<")


def _folded(lines: list[str]) -> str:
    """Keep each thread's innermost frame, and the user's own. The main thread comes last."""
    kept = []
    threads = "\n".join(lines).split("\n\n")
    text = "\n\n".join(one for one in threads if not re.search(_OUR_WATCHDOG, one))
    lines = [line for line in text.splitlines() if not line.startswith(_C_STACK)]
    for previous, line in zip(["", *lines], lines, strict=False):
        frame = _FRAME.match(line)
        is_noise = frame and library_of(frame[1]) and not _THREAD.match(previous)
        if not is_noise and not line.startswith("Extension modules"):
            kept.append(line)
    if len(kept) > _MAX_LINES:
        kept[1:-_MAX_LINES] = ["..."]
    return "\n".join(kept).strip()


# What gloo, NCCL and torch's store say when another rank is gone, and a version 1 run's checkpoint.
_PEER_LOST = re.compile(
    r"ncclRemoteError|nccl.*(remote process exited|connection (closed|reset))"
    r"|gloo.*(broken pipe|timed out|read error|connection)|failed to recv, got|another rank failed"
    r"|collective operation timeout|failed to pass monitoredBarrier",
    re.IGNORECASE | re.DOTALL,
)
# Any socket says this, so it counts only if torch.distributed has raised it.
_CONNECTION_LOST = re.compile(
    r"connection (closed|reset)|broken pipe|failed to recv", re.IGNORECASE
)


@dataclass
class Ending:
    """How one rank failed. Without a `report`, it was stopped, or died without a word.

    Attributes:
        sample: Where it stood, if it was seen at its end or while it stood still.
        is_awaited: Whether the other ranks were waiting for it; None unless that is known.
    """

    rank: int
    report: Report | None
    position: RankPosition
    log_tail: LogTail
    sample: StackSample | None = None
    is_awaited: bool | None = None

    @property
    def was_stopped(self) -> bool:
        is_seen = self.sample is not None and self.sample.occasion == "stop"
        return self.report is None and (is_seen or self.log_tail.cause == "SIGTERM")

    @functools.cached_property
    def _has_lost_a_peer(self) -> bool:
        return self.report is not None and lost_a_peer(self.report)

    @property
    def is_consequence(self) -> bool:
        """Whether the rank only waited for a peer or lost it, or was stopped from outside."""
        if self.is_awaited is not None:
            return not self.is_awaited
        if self.report is not None:
            return self._has_lost_a_peer
        return self.was_stopped or speaks_of_lost_peer(self.log_tail.reason)

    @functools.cached_property
    def may_have_hung(self) -> bool:
        """Whether it has no failure of its own, other than standing still."""
        seen = self.sample
        if self.report is not None:
            return self._has_lost_a_peer or failure_of(self.report).type == "StallError"
        return self.was_stopped or (seen is not None and seen.stood_still)

    @property
    def native_message(self) -> str:
        """The last that gloo, NCCL or other native code said, as an exception or in the log."""
        if self.report is None:
            return self.log_tail.message
        failure = failure_of(self.report)
        is_ours = failure.type.endswith(RankLostError.__name__)
        is_native = self._has_lost_a_peer or re.search("(?i)gloo|nccl", failure.message)
        return (
            "\n".join(_first_lines(failure.message.splitlines()))
            if is_native and not is_ours
            else ""
        )

    @property
    def headline(self) -> str:
        if self.report is not None:
            return headline(self.report)
        if self.sample is not None and self.sample.stood_still:
            return f"no progress for {self.sample.idle:.0f} s, at {self.sample.own_line}"
        if self.log_tail.cause == "fatal signal":
            signal = self.log_tail.text.partition("\n")[0].rpartition("Fatal Python error: ")[2]
            return ": ".join(filter(None, [signal, self.log_tail.reason]))
        return "stopped by a signal" if self.was_stopped else "died without a word"


def lost_a_peer(report: Report) -> bool:
    failure = failure_of(report)
    is_torchs = failure.type.startswith("torch.distributed.") or (
        failure.type == "RuntimeError" and "/torch/distributed/" in failure.file
    )
    if is_torchs and _CONNECTION_LOST.search(failure.message):
        return True
    return failure.type.endswith(RankLostError.__name__) or speaks_of_lost_peer(failure.message)


def speaks_of_lost_peer(message: str) -> bool:
    """torch raises a plain `RuntimeError` for it, so only the wording tells."""
    return _PEER_LOST.search(message) is not None


def headline(report: Report) -> str:
    failure = failure_of(report)
    return ": ".join(filter(None, [failure.type, failure.message.partition("\n")[0]]))


def save_crash(folder: RunFolder, report: Report, rank: int, world_size: int) -> None:
    known = known_secrets(or_withheld=True)
    text, data = hide_known(report.text(), known), hide_known(report.to_json(), known)
    folder.crash(rank, world_size, "").parent.mkdir(exist_ok=True)
    write_atomically(folder.crash(rank, world_size, ".json"), data)
    write_atomically(folder.crash(rank, world_size, ".txt"), text)
    _tell_torchrun(hide_known(headline(report), known), text, follows_another=lost_a_peer(report))


def _tell_torchrun(headline: str, report: str, *, follows_another: bool) -> None:
    """Write the file from which torchrun's closing summary takes a worker's traceback."""
    if path := os.getenv("TORCHELASTIC_ERROR_FILE"):
        # torchrun blames the earliest timestamp, so a follow-on failure gets a later one.
        details = {"py_callstack": report, "timestamp": str(int(time.time()) + follows_another)}
        message = {"message": {"message": headline, "extraInfo": details}}
        write_atomically(Path(path), json.dumps(message))


def failures(
    folder: RunFolder, record: RunRecord, *, alive: bool
) -> tuple[list[Ending], Hang | None]:
    """Return the last attempt's ranks that failed, the one to blame first, and any hang."""
    if record.status == "done" and not folder.crash_files():
        return [], None
    world_size = record.latest.world_size
    positions = {rank: read_position(folder, rank) for rank in range(world_size)}
    found = []
    for rank, position in positions.items():
        file = folder.crash(rank, world_size, ".json")
        if file.exists():
            report = skim_report(file.read_text(encoding="utf-8"))
            found.append(Ending(rank, report, position, LogTail(), _at_end(folder, rank)))
        elif not alive and position.ended is None and record.status != "done":
            tail = _read_log_tail(folder, rank)
            found.append(Ending(rank, None, position, tail, _at_end(folder, rank)))
    hang = None
    if all(ending.may_have_hung for ending in found):
        hang = find_hang({e.rank: e.sample for e in found if e.sample}, positions)
        finished = sorted(set(positions) - {ending.rank for ending in found})
        is_unexplained = not alive and not (hang and hang.awaited)
        have_lost_one = found and all(e._has_lost_a_peer for e in found)
        if is_unexplained and finished and have_lost_one:
            hang = Hang(finished, f"{name_ranks(finished)} had already left the run.")
    if hang is not None and (awaited := set(hang.awaited)):
        for ending in found:
            ending.is_awaited = ending.rank in awaited

    def blame(ending: Ending) -> tuple[bool, bool, float]:
        # Time alone misleads: a rank's clean-up can fail its peers before it has made its report.
        return ending.is_consequence, ending.may_have_hung, ending.position.ended or float("inf")

    found.sort(key=blame)
    if found and found[0].report is not None:  # Only this one is shown, so it is checked in full.
        Report.from_json(found[0].report.to_json())
    return found, hang


def _at_end(folder: RunFolder, rank: int) -> StackSample | None:
    seen = read_sample(folder, rank)
    return seen if seen and (seen.occasion != "look" or seen.stood_still) else None
