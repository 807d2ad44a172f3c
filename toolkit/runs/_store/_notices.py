"""What the ranks of an attempt, and `toolkit report`, tell each other: empty files in one folder.

The ranks need no connection for it, and it works while they are stuck in a collective. A folder is
listed because that, unlike a test for one name, is not answered from an NFS client's cache.
"""

import contextlib
import os
from pathlib import Path

from toolkit._errors import ToolkitRuntimeError
from toolkit.runs._store._folder import RunFolder

STOP = "stop"  # A rank was asked to stop.
STALL = "stall"  # No rank has made progress for the run's limit.
RANK_LOST = "rank-lost"  # A rank has ended abruptly, so the others cannot stop in step with it.
SHOW_STACKS = "show-stacks."  # With a random ending, so that each request is new.


class RankLostError(ToolkitRuntimeError):
    """This rank has failed only because another did not take part."""


def post(folder: RunFolder, notice: str) -> None:
    _touch(folder.notices / notice)


def notices(folder: RunFolder) -> set[str]:
    return set(_names(folder.notices))


class Barrier:
    """One short answer from each rank. Reading it lists all ranks, so no step may do that."""

    def __init__(self, folder: RunFolder, subject: str) -> None:
        self._path = folder.live / subject

    def answer(self, rank: int, text: str = "") -> None:
        _touch(self._path / f"{rank}_{text}")

    def answers(self) -> dict[int, str]:
        parts = (name.partition("_") for name in _names(self._path))
        return {int(rank): text for rank, _, text in parts if rank.isdecimal()}


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):  # A full disk must not be what ends the run.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def _names(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []
