"""Going on with a pass over an observed loader, with the order and the draws that it had.

On a resume Lightning would begin the pass anew. Hugging Face finds its place, but not the draws of
its workers, nor those of the batch that it had fetched ahead.
"""

import contextlib
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from toolkit._errors import ResumeRefusedError
from toolkit._generators import (
    copy_generators,
    random_state,
    restore_random,
    state_as_text,
    state_from_text,
    to_json,
)
from toolkit._integrations._torch_loader._indexed import index_sampler, innermost_sampler
from toolkit._integrations._torch_loader._recorded import read_here
from toolkit._logging import log
from toolkit._run_record import read_json, write_json
from toolkit.datasets._api import digests
from toolkit.runs._api import TRAINER, Attempt, BatchEvent, Participant, in_a_child

_VERSION = 1
_READINGS = 4  # Of one batch, to tell whether it is drawn at random.
Draws = dict[str, Any]


class Passes(Participant):
    """Keeps a loader's generators as they were at `iter`, and when its order was drawn.

    Attributes:
        is_resuming: The checkpoint has such a note, and the loader has yet to give a batch.
        goes_on: That note is of a pass that was under way, and not of the next one.
        holds_draws: Each batch is drawn in this process, one batch before the Trainer uses it.
    """

    def __init__(self, attempt: Attempt, label: str) -> None:
        super().__init__(attempt)
        self._label, self.holds_draws = label, False
        self._draws: dict[str, Draws] = {}
        self._last_fetch: dict[str, Any] | None = None
        self._after_held: Draws | None = None
        self._is_awaited = False  # The last checkpoint lacks the next pass's draws.
        places = [attempt.resumed_from.path] if attempt.resumed_from else []
        files = (self._path(place, rank) for place in places for rank in (attempt.rank, 0))
        note = next((read_json(file) for file in files if file.exists()), {})
        if note.get("version", 0) > _VERSION:
            raise ResumeRefusedError(f"{attempt.resumed_from} is from a newer toolkit. Upgrade it.")
        self._saved: dict[str, Draws] = note.get("draws", {})
        self.is_resuming, self.goes_on = bool(note), bool(note.get("goes_on"))

    def begin(self, loader: DataLoader[Any], moment: Literal["iter", "order"]) -> None:
        """Call it just before that moment. Lightning may evaluate between the two, on a resume."""
        if self.is_resuming and moment in self._saved:
            _restore(loader, self._saved[moment])
        self._draws[moment] = _copy(loader)
        if moment == "order" and self._is_awaited:
            self._is_awaited = False
            with contextlib.suppress(OSError):
                self._write(self.attempt.folder.checkpoints / TRAINER, self._draws, goes_on=False)

    def must_read_again(self, loader: DataLoader[Any], done: int) -> bool:
        """Workers that draw can only come to their state by reading the batches that are done."""

        def draws() -> bool:
            keys = next(iter(index_sampler(loader)))
            first, *others = (digests(read_here(loader, keys, seed)) for seed in range(_READINGS))
            return not first or any(other != first for other in others)

        if not loader.num_workers or self.attempt.record.inexact or in_a_child(draws) is False:
            return False
        words = "so that its workers draw as they did. --inexact spares that"
        log.info("The loader %r reads %d batches again, %s.", self._label, done, words)
        return True

    def batch(self, event: BatchEvent) -> None:
        if event.loader != self._label:
            return
        self.is_resuming = False
        if event.stage == "fetching":
            if held := self._saved.pop("held", None):
                self._after_held = random_state()
                restore_random(held)
            self._last_fetch = copy_generators() if self.holds_draws else None
        elif self._after_held is not None:
            restore_random(self._after_held)
            self._after_held = None

    def save(self, loader: DataLoader[Any], files: Path, *, trains: bool, goes_on: bool) -> None:
        draws = {"iter": {"own": _copy(loader)["own"]}}
        if goes_on:
            draws = self._draws | ({"held": to_json(self._last_fetch)} if self._last_fetch else {})
        self._write(files, draws, goes_on=goes_on)
        self._is_awaited = trains and not goes_on

    def _write(self, checkpoint: Path, draws: dict[str, Draws], *, goes_on: bool) -> None:
        note = {"version": _VERSION, "goes_on": goes_on, "draws": draws}
        write_json(self._path(checkpoint, self.attempt.rank), note)

    def _path(self, checkpoint: Path, rank: int) -> Path:
        return checkpoint / f"{self._label}.rank{rank}.json"


def _generators_of(loader: DataLoader[Any]) -> list[Any]:
    sampler = innermost_sampler(loader)
    owners = (loader, sampler, getattr(sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return [one for one in found if isinstance(one, torch.Generator)]


def _copy(loader: DataLoader[Any]) -> Draws:
    own = [state_as_text(one.get_state()) for one in _generators_of(loader)]
    return {"global": random_state(), "own": own}


def _restore(loader: DataLoader[Any], draws: Draws) -> None:
    restore_random(draws.get("global", {}))
    for generator, state in zip(_generators_of(loader), draws["own"], strict=False):
        generator.set_state(state_from_text(state))
