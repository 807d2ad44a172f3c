"""Making a resumed run draw the random numbers that an undisturbed run would have drawn.

A resumed program takes another way back into its loop: it builds a model, and skips whatever stood
between the checkpoint and the next batch. So each rank notes its generators twice, at the
checkpoint and when its loop next asks for a batch, and gets them back at the matching moments:
when it reads `run.last_checkpoint`, and when it first asks for a batch.
"""

import json
from pathlib import Path
from typing import Any

from toolkit._files import write_atomically
from toolkit.runs._checkpoints import Checkpoint
from toolkit.runs._folder import RunFolder, read_json
from toolkit.runs._random import random_state, restore_random


class RandomContinuity:
    def __init__(self, folder: RunFolder, rank: int, resumed_from: Checkpoint | None) -> None:
        self._folder = folder
        self._rank = rank
        self._unfinished: tuple[Path, dict[str, Any]] | None = None
        self._to_restore = self._read(resumed_from) if resumed_from else {}

    def checkpoint_read(self) -> None:
        if "at_checkpoint" in self._to_restore:
            restore_random(self._to_restore["at_checkpoint"])

    def work_done(self) -> None:
        """The run has gone on, so reading `last_checkpoint` must not turn the generators back."""
        self._to_restore.pop("at_checkpoint", None)

    def checkpoint_written(self, title: str, loaders: dict[str, Any]) -> None:
        self._to_restore = {}
        note = {"loaders": loaders, "at_checkpoint": random_state()}
        self._unfinished = self._write(self._path(title), note)

    def batch_requested(self) -> None:
        if self._to_restore:
            restore_random(self._to_restore["at_next_batch"])
            self._to_restore = {}
        elif self._unfinished:
            path, note = self._unfinished
            self._write(path, {**note, "at_next_batch": random_state()})
            self._unfinished = None

    def _read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        path = self._path(checkpoint.path.name)
        note = read_json(path) if path.exists() else {}
        # A rank that is new, or was killed before it wrote its note, starts from rank 0's state.
        if note.get("loaders") != checkpoint.progress.loaders:
            note = {"at_checkpoint": checkpoint.progress.random}
        return {"at_next_batch": note["at_checkpoint"], **note}

    def _path(self, title: str) -> Path:
        return self._folder.random / title / f"rank{self._rank}.json"

    def _write(self, path: Path, note: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(note))
        except FileNotFoundError:  # Rank 0 is ahead, and has pruned that checkpoint.
            return None
        return path, note
