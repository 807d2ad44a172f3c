"""Saving how a process failed, and reading back which rank was to blame."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from toolkit._files import write_atomically
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import failure_of
from toolkit.runs._live import _ranks
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._last_words import LastWords, last_words
from toolkit.runs._store._positions import Position, read_position
from toolkit.runs._store._provenance import environment_secrets, without_secrets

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
    position: Position
    last_words: LastWords

    @property
    def is_consequence(self) -> bool:
        """Whether the rank only lost a peer, or was stopped from outside."""
        if self.report is None:
            return self.last_words.cause == "SIGTERM"
        return _lost_a_peer(self.report)

    @property
    def headline(self) -> str:
        if self.report is not None:
            return headline(self.report)
        return "stopped by SIGTERM" if self.is_consequence else "died without a word"


def _lost_a_peer(report: Report) -> bool:
    return _PEER_LOST.search(failure_of(report).message) is not None


def headline(report: Report) -> str:
    failure = failure_of(report)
    return ": ".join(filter(None, [failure.type, failure.message.partition("\n")[0]]))


def signature(report: Report) -> list[str]:
    """Return what two failures share if they are the same one.

    The message is left out because it often quotes the batch, and the line number because the
    file may have been edited since.
    """
    failure = failure_of(report)
    return [failure.type, PurePath(failure.file).name, failure.function, failure.statement]


def save_crash(folder: RunFolder, report: Report, rank: int, world_size: int) -> None:
    text = without_secrets(report.text())
    data = report.to_json()
    for secret in environment_secrets():
        data = data.replace(json.dumps(secret)[1:-1], without_secrets(secret))
    folder.crash(rank, world_size, "").parent.mkdir(exist_ok=True)
    write_atomically(folder.crash(rank, world_size, ".json"), data)
    write_atomically(folder.crash(rank, world_size, ".txt"), text)
    _ranks.tell_torchrun(without_secrets(headline(report)), text, second=_lost_a_peer(report))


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
