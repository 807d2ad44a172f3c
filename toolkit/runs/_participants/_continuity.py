"""What a program did just after a checkpoint, so that a resumed one does the same.

A resumed program takes another way back into its loop: it builds a model, and skips whatever stood
between the checkpoint and the next batch. So each rank keeps a note beside each checkpoint, with:

- Its random generators at the checkpoint, and when its loop next asked for a batch. It gets them
  back when it reads `run.last_checkpoint`, and when it first asks for a batch.
- The loaders whose loop was over, though it never ran them dry, as `zip` or `next` leave them.
  They went on with a new iteration, so they must not resume with an empty pass.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from toolkit._files import write_atomically
from toolkit.runs._participants._random import random_state, restore_random
from toolkit.runs._store._checkpoints import Checkpoint
from toolkit.runs._store._folder import RunFolder, read_json


class Continuity:
    def __init__(self, folder: RunFolder, rank: int, resumed_from: Checkpoint | None) -> None:
        self._folder = folder
        self._rank = rank
        self._notes: dict[str, dict[str, Any]] = {}  # Of the checkpoints since the last batch.
        self._awaits_batch = False
        self._undecided: dict[str, tuple[int, int]] = {}  # Loaders' places at those checkpoints.
        self._to_restore: dict[str, Any] = {}
        self.iterated_anew: list[str] = []
        if resumed_from is not None:
            # A rank that is new, or was killed before it wrote its note, has rank 0's generators.
            own = self._read(resumed_from, rank) or {"at_checkpoint": resumed_from.progress.random}
            self._to_restore = {"at_next_batch": own["at_checkpoint"], **own}
            self.iterated_anew = self._read(resumed_from, 0).get("iterated_anew", [])

    def checkpoint_read(self) -> None:
        if "at_checkpoint" in self._to_restore:
            restore_random(self._to_restore["at_checkpoint"])

    def work_done(self) -> None:
        """The run has gone on, so reading `last_checkpoint` must not turn the generators back."""
        self._to_restore.pop("at_checkpoint", None)

    def checkpoint_written(self, title: str, loaders: dict[str, Any]) -> None:
        self._to_restore = {}
        if title.isdigit() or not self._awaits_batch:  # Earlier ones will not be resumed from.
            self._notes = {}
        self._notes[title] = {"loaders": loaders, "at_checkpoint": random_state()}
        self._awaits_batch = True
        self._undecided = {key: (s["epoch"], s["step"]) for key, s in loaders.items() if s["step"]}
        self._write(title)

    def batch_requested(self) -> None:
        if self._to_restore:
            restore_random(self._to_restore["at_next_batch"])
            self._to_restore = {}
        elif self._awaits_batch:
            self._awaits_batch = False
            for title, note in self._notes.items():
                note["at_next_batch"] = random_state()
                self._write(title)

    def loop_left(self, loader: str) -> None:
        """A `break` straight after the checkpoint: the code after that loop has yet to run."""
        if self._awaits_batch:
            self._undecided.pop(loader, None)

    def iteration_started(self, loader: str, epoch: int, step: int) -> None:
        if self._undecided.pop(loader, None) == (epoch, step):
            for title, note in self._notes.items():
                note.setdefault("iterated_anew", []).append(loader)
                self._write(title)

    def _read(self, checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
        path = self._path(checkpoint.path.name, rank)
        note = read_json(path) if path.exists() else {}
        # One that differs is of a checkpoint of that name which was never completed.
        return note if note.get("loaders") == checkpoint.progress.loaders else {}

    def _write(self, title: str) -> None:
        path = self._path(title, self._rank)
        with contextlib.suppress(FileNotFoundError):  # Rank 0 is ahead, and has pruned it.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(self._notes[title]))

    def _path(self, title: str, rank: int) -> Path:
        return self._folder.random / title / f"rank{rank}.json"
