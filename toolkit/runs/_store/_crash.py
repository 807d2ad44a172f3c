"""Saving how a process failed, and reading back which rank was to blame."""

import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit._files import write_atomically
from toolkit._secrets import hide_known
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import failure_of
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._last_words import LastWords, last_words
from toolkit.runs._store._positions import RankPosition, read_position

# What gloo, NCCL, torch's store and a joint checkpoint say when it is another rank that is gone.
_PEER_LOST = re.compile(
    r"connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|gloo.*(broken pipe|timed out|read error|connection)|failed to recv|another rank failed",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Ending:
    """How one rank failed. Without a `report`, it died without a word."""

    rank: int
    report: Report | None
    position: RankPosition
    last_words: LastWords

    @property
    def is_consequence(self) -> bool:
        """Whether the rank only lost a peer, or was stopped from outside."""
        if self.report is None:
            return self.last_words.cause == "SIGTERM"
        return lost_a_peer(self.report)

    @property
    def headline(self) -> str:
        if self.report is not None:
            return headline(self.report)
        return "stopped by SIGTERM" if self.is_consequence else "died without a word"


def lost_a_peer(report: Report) -> bool:
    return _PEER_LOST.search(failure_of(report).message) is not None


def headline(report: Report) -> str:
    failure = failure_of(report)
    return ": ".join(filter(None, [failure.type, failure.message.partition("\n")[0]]))


def save_crash(folder: RunFolder, report: Report, rank: int, world_size: int) -> None:
    text, data = hide_known(report.text()), hide_known(report.to_json())
    folder.crash(rank, world_size, "").parent.mkdir(exist_ok=True)
    write_atomically(folder.crash(rank, world_size, ".json"), data)
    write_atomically(folder.crash(rank, world_size, ".txt"), text)
    _tell_torchrun(hide_known(headline(report)), text, follows_another=lost_a_peer(report))


def _tell_torchrun(headline: str, report: str, *, follows_another: bool) -> None:
    """Write the file from which torchrun's closing summary takes a worker's traceback."""
    if path := os.getenv("TORCHELASTIC_ERROR_FILE"):
        # torchrun blames the earliest timestamp, so a follow-on failure gets a later one.
        details = {"py_callstack": report, "timestamp": str(int(time.time()) + follows_another)}
        message = {"message": {"message": headline, "extraInfo": details}}
        write_atomically(Path(path), json.dumps(message))


def endings(folder: RunFolder, record: dict[str, Any], *, alive: bool) -> list[Ending]:
    """Return the ranks that failed in the last attempt, the one to blame first."""

    def blame(ending: Ending) -> tuple[bool, float]:
        # Time alone misleads: a rank's clean-up can fail its peers before it has made its report.
        return ending.is_consequence, ending.position.ended or float("inf")

    return sorted(_failed_ranks(folder, record, alive), key=blame)


def _failed_ranks(folder: RunFolder, record: dict[str, Any], alive: bool) -> Iterator[Ending]:
    world_size = record["attempts"][-1]["world_size"]
    for rank in range(world_size):
        file = folder.crash(rank, world_size, ".json")
        position = read_position(folder, rank)
        if file.exists():
            yield Ending(
                rank, Report.from_json(file.read_text(encoding="utf-8")), position, LastWords()
            )
        elif not alive and position.ended is None and record["status"] != "done":
            yield Ending(rank, None, position, last_words(folder.output(rank)))
