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
from toolkit._run_record import read_json
from toolkit.datasets._api import BatchAddress
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._store._checkpoints import Checkpoint
from toolkit.runs._store._generators import RandomState, random_state, restore_random, seed_all


class Continuity(Participant):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._notes: dict[str, dict[str, Any]] = {}  # Of the checkpoints since the last batch.
        self._awaits_batch = False
        self._undecided: dict[str, tuple[int, int]] = {}  # Where loaders were at those checkpoints.
        self._to_restore: dict[str, Any] = {}
        self.iterated_anew: list[str] = []
        if (checkpoint := attempt.resumed_from) is not None:
            # A rank that is new, or was killed before it wrote its note, has rank 0's generators.
            own = self._read(checkpoint, attempt.rank) or {
                "at_checkpoint": checkpoint.state["random"]
            }
            self._to_restore = {"at_next_batch": own["at_checkpoint"], **own}
            self.iterated_anew = self._read(checkpoint, 0).get("iterated_anew", [])

    def start(self) -> None:
        seed_all(self.attempt.record["seed"])

    def checkpoint_read(self) -> None:
        if "at_checkpoint" in self._to_restore:
            restore_random(self._to_restore["at_checkpoint"])

    def restore_at_next_batch(self, state: RandomState) -> None:
        self._to_restore = {"at_next_batch": state}

    def metrics(self, event: MetricsEvent) -> None:
        # The run has gone on, so reading `last_checkpoint` must not turn the generators back.
        self._to_restore.pop("at_checkpoint", None)

    def checkpoint(self, event: CheckpointEvent) -> None:
        title, loaders = event.title, event.state["loaders"]
        event.state["random"] = random_state()
        self._to_restore = {}
        if title.isdigit() or not self._awaits_batch:  # Earlier ones will not be resumed from.
            self._notes = {}
        self._notes[title] = {"loaders": loaders, "at_checkpoint": event.state["random"]}
        self._awaits_batch = True
        self._undecided = {
            name: (state["epoch"], state["step"])
            for name, state in loaders.items()
            if state.get("step")
        }
        self._write(title)

    def batch(self, event: BatchEvent) -> None:
        if event.stage == "abandoned":
            # A `break` straight after the checkpoint: the code after that loop has yet to run.
            if self._awaits_batch:
                self._undecided.pop(event.loader, None)
        elif not event.resumes:
            return
        elif self._to_restore:
            restore_random(self._to_restore["at_next_batch"])
            self._to_restore = {}
        elif self._awaits_batch:
            self._awaits_batch = False
            for title, note in self._notes.items():
                note["at_next_batch"] = random_state()
                self._write(title)

    def iteration_starts(self, loader: str, address: BatchAddress) -> None:
        if self._undecided.pop(loader, None) == address[:2]:
            for title, note in self._notes.items():
                note.setdefault("iterated_anew", []).append(loader)
                self._write(title)

    def _read(self, checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
        path = self._path(checkpoint.path.name, rank)
        note = read_json(path) if path.exists() else {}
        # One that differs is of a checkpoint of that name which was never completed.
        return note if note.get("loaders") == checkpoint.state["loaders"] else {}

    def _write(self, title: str) -> None:
        path = self._path(title, self.attempt.rank)
        with contextlib.suppress(FileNotFoundError):  # Rank 0 is ahead, and has pruned it.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(self._notes[title]))

    def _path(self, title: str, rank: int) -> Path:
        return self.attempt.folder.random / title / f"rank{rank}.json"
