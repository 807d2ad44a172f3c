"""Seeding an attempt, and making a resumed program do what the run did after its checkpoint.

A resumed program takes another way back into its loop: it builds a model, and skips whatever stood
between the checkpoint and the next batch. So each rank keeps a note beside each checkpoint, with:

- Its random generators at the checkpoint, and when its loop next asked for a batch. It gets them
  back when it reads `run.last_checkpoint`, and when it first asks for a batch.
- The loaders whose loop was over, though it never ran them dry, as `zip` or `next` leave them.
  They went on with a new iteration, so they must not resume with an empty pass.
- Those whose loop was `left` by a `break` straight after the checkpoint, and entered again.
- The loops' `counters` at the next batch, and the generators for each batch that a loop `held`.
"""

import contextlib
import os
import random
import sys
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from toolkit._errors import contextmanager
from toolkit._generators import (
    RandomState,
    random_state,
    restore_random,
    seed_all,
    stop_waiting_for_torch,
    with_torch,
)
from toolkit._libraries import library_of
from toolkit._run_record import read_json, write_json
from toolkit.datasets._api import BatchAddress
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._store._checkpoints import TRAINER, Checkpoint
from toolkit.runs._store._positions import RankPosition


class Continuity(Participant):
    """`note` is that of the checkpoint that the run goes on from; `held` is for the next one."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._notes: dict[str, dict[str, Any]] = {}  # Of the checkpoints since the last batch.
        self._awaits_batch = False
        self._undecided: dict[str, tuple[int, int]] = {}  # Where loaders were at those checkpoints.
        self._to_restore: dict[str, Any] = {}
        self._is_repeating = False
        self._first_seed: int | None = None  # PyTorch's, as the program had set it before its loop.
        self._borrowed_seed: int | None = None  # That of the rank whose generators this one gets.
        # In an observed program every loader resumes. A Trainer may evaluate after its checkpoint
        # and not on a resume, or the other way round, so there only the training's batch counts.
        self._training: str | None = None
        self._only: str | None = None
        self.iterated_anew: list[str] = []
        self.note: dict[str, Any] = {}
        self.held: dict[str, list[RandomState | None]] = {}
        if (checkpoint := attempt.resumed_from) is not None:
            # A rank that is new, or was killed before it wrote its note, has rank 0's generators.
            own = self._read(checkpoint, attempt.rank)
            if not own:
                own = {"at_checkpoint": checkpoint.state["random"]}
                self._borrowed_seed = checkpoint.state.get("first_seed") if attempt.rank else None
            self._to_restore = {"at_next_batch": own["at_checkpoint"], **own}
            self.note = self._read(checkpoint, 0) | {"held": {}} | own
            self._only = self.note.get("only")
            self.iterated_anew = self.note.get("iterated_anew", [])

    @contextmanager
    def repeating(self, drawn_with: RandomState | None) -> Iterator[None]:
        """Surround the fetching of a batch that the loop already held at the checkpoint."""
        self._is_repeating = True
        if drawn_with is not None:
            restore_random(drawn_with)
        try:
            yield
        finally:
            self._is_repeating = False
        self._restore(self.note["at_checkpoint"])
        if "at_next_batch" not in self.note:  # The loop may draw before it takes the next one.
            self._to_restore.pop("at_next_batch", None)

    def add(self, key: str, value: Any) -> None:
        """Add to the notes of the latest checkpoints."""
        for title, note in self._notes.items():
            note[key] = value
            self._write(title)

    def add_to_list(self, key: str, loader: str) -> None:
        self.add(key, [*next(iter(self._notes.values()), {}).get(key, ()), loader])

    def watch(self) -> None:
        self.checkpoint_read()

    def checkpoint_read(self) -> None:
        self._note_first_seed()
        if "at_checkpoint" in self._to_restore:
            self._restore(self._to_restore["at_checkpoint"])

    def _note_first_seed(self) -> None:
        if self._first_seed is None and (torch := sys.modules.get("torch")):
            self._first_seed = torch.initial_seed()

    def _restore(self, state: RandomState) -> None:
        if self._borrowed_seed in (None, self._first_seed):
            restore_random(state)
        else:  # The program has seeded its ranks apart, so they must not all draw as rank 0 does.
            seed_all(zlib.crc32(f"{self._first_seed} {self.attempt.step}".encode()))

    def restore_at_next_batch(self, state: RandomState) -> None:
        self._to_restore = {"at_next_batch": state}
        self.attempt.mute(self.batch, False)

    def metrics(self, event: MetricsEvent) -> None:
        # The run has gone on, so reading `last_checkpoint` must not turn the generators back.
        self._to_restore.pop("at_checkpoint", None)
        self._training = batch.loader if (batch := RankPosition(event.loaders).batch) else None
        self.attempt.mute(self.metrics)

    def checkpoint(self, event: CheckpointEvent) -> None:
        title, loaders = event.title, event.state["loaders"]
        event.state["random"], event.state["first_seed"] = random_state(), self._first_seed
        self._to_restore = {}
        self._only = self._training if self.attempt.record.observed and title == TRAINER else None
        if title.isdigit() or not self._awaits_batch:
            # Earlier ones will not be resumed from, but for a Trainer's before a snapshot.
            is_kept = self._awaits_batch and self.attempt.record.observed
            self._notes = {key: n for key, n in self._notes.items() if is_kept and key == TRAINER}
        self._notes[title] = {
            "loaders": _places(loaders),
            "at_checkpoint": event.state["random"],
            "held": self.held,
            "only": self._only,
        }
        self.held = {}
        self._awaits_batch = True
        self.attempt.mute(self.batch, False)
        self._undecided = {
            name: (state["epoch"], state["step"])
            for name, state in loaders.items()
            if state.get("step")
        }
        self._write(title)

    def batch(self, event: BatchEvent) -> None:
        self._note_first_seed()
        if event.stage == "abandoned":
            # A `break` straight after the checkpoint: the code after that loop has yet to run.
            if self._awaits_batch:
                self._undecided.pop(event.loader, None)
        elif not event.resumes or self._is_repeating or self._only not in (None, event.loader):
            return
        elif self._to_restore:
            if state := self._to_restore.get("at_next_batch"):
                self._restore(state)
            self._to_restore = {}
        elif self._awaits_batch:
            self._awaits_batch = False
            self.add("at_next_batch", random_state())
        elif self._first_seed is not None:
            self.attempt.mute(self.batch)

    def iteration_starts(self, loader: str, address: BatchAddress) -> None:
        if self._undecided.pop(loader, None) == address[:2]:
            self.add_to_list("iterated_anew", loader)

    def _read(self, checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
        path = self._path(checkpoint.path.name, rank)
        note = read_json(path) if path.exists() else {}
        # One that differs is of a checkpoint of that name which was never completed.
        places = _places(checkpoint.state["loaders"])
        return note if "loaders" in note and _places(note["loaders"]) == places else {}

    def _write(self, title: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # Rank 0 is ahead, and has pruned it.
            write_json(self._path(title, self.attempt.rank), self._notes[title])

    def _path(self, title: str, rank: int) -> Path:
        return self.attempt.folder.random / title / f"rank{rank}.json"


def _places(loaders: dict[str, Any]) -> dict[str, Any]:
    """Return the part of the loaders' states that all ranks agree on."""
    return {name: {key: state[key] for key in ("epoch", "step")} for name, state in loaders.items()}


_WORDS = 624  # A Mersenne Twister makes this many numbers at once.
_BLOCKS_FOLLOWED = 100
_LONG_SEED = 2**32


class Seeding(Participant):
    """Seeds the generators for an attempt, but for those that the program has seeded itself.

    Where those stood is recorded, so a replay or a resume repeats even a seed from the clock.
    With `records` False, only such a record counts.
    """

    def __init__(self, attempt: Attempt, *, records: bool = True) -> None:
        super().__init__(attempt)
        record = attempt.record
        self._records = records and not record.seed_given and record.first_version >= 3

    def start(self) -> None:
        path = self.attempt.folder.state / "seeds" / f"rank{self.attempt.rank}.json"
        own: RandomState = {}
        if path.exists():
            own = read_json(path)
        elif self._records:
            own = _history.own_seeds()
            write_json(path, own)
        seed_all(self.attempt.record.seed)
        if "torch seed" in own:
            with_torch(lambda torch: torch.manual_seed(own["torch seed"]))
        restore_random(own)

    def close(self) -> None:
        stop_waiting_for_torch()
        _history.note()


class _SeedHistory:
    """Tells the generators that were seeded from those that were only drawn from.

    A program's seed holds for each of its runs, until it seeds again.
    """

    def __init__(self) -> None:
        self._own: RandomState = {}
        self._program: object = None
        self._numpy: tuple[int, ...] | None
        self._torch: int | None
        self.note()
        # A seed from before our import shows too: NumPy drops its seed sequence for it, and the
        # seed that PyTorch starts with is a long one.
        if np.random.get_bit_generator().seed_seq is None:  # type: ignore[attr-defined]
            self._numpy = None
        if self._torch is not None and self._torch < _LONG_SEED:
            self._torch = None
        os.register_at_fork(after_in_child=self._note_python)  # `random` seeds itself anew there.

    def note(self) -> None:
        self._note_python()
        self._numpy = _numpy_words()
        torch = sys.modules.get("torch")
        self._torch = torch.initial_seed() if torch else None

    def own_seeds(self) -> RandomState:
        if (program := _outermost_function()) != self._program:
            self._program, self._own = program, {}
        seeded = [] if _follows(self._python, random.getstate()[1]) else ["python"]
        if self._numpy is None or not _follows(self._numpy, _numpy_words()):
            seeded.append("numpy")
        if torch := sys.modules.get("torch"):
            seed = torch.initial_seed()
            if seed < _LONG_SEED if self._torch is None else seed != self._torch:
                seeded.append("torch")
                self._own["torch seed"] = seed
        if seeded:
            state = random_state()
            self._own |= {name: state[name] for name in seeded}
        return self._own

    def _note_python(self) -> None:
        self._python = random.getstate()[1]


def _outermost_function() -> object:
    """A test runner or a task queue runs many programs in one process."""
    frames = [f for f, _ in traceback.walk_stack(None) if not library_of(f.f_code.co_filename)]
    return (id(frames[-1].f_globals), frames[-1].f_code.co_name) if frames else None


def _numpy_words() -> tuple[int, ...]:
    state: Any = np.random.get_state(legacy=False)["state"]
    return (*state["key"].tolist(), state["pos"])


def _follows(earlier: tuple[int, ...], now: tuple[int, ...]) -> bool:
    """Tell whether some draws lead from one state of a Mersenne Twister to the other."""
    twister = random.Random(0)
    twister.setstate((3, earlier, None))
    for _ in range(_BLOCKS_FOLLOWED):
        if twister.getstate()[1][:_WORDS] == now[:_WORDS]:
            return True
        twister.getrandbits(32 * _WORDS)
    return False


_history = _SeedHistory()
