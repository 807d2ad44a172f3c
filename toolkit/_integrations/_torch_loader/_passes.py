"""Going on with a pass over an observed loader, which Lightning would begin anew on a resume.

The pass is begun again with the draws that it had, and the batches that are done are read and
dropped. So its order, and the state of its workers, are those of the run.
"""

import contextlib
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from toolkit._generators import random_state, restore_random
from toolkit._integrations._torch_loader._indexed import index_sampler
from toolkit._run_record import read_json, write_json
from toolkit.runs._api import TRAINER, Attempt

_VERSION = 1
Draws = dict[str, Any]


class Passes:
    """Keeps one loader's generators as they were at `iter`, and when the order was drawn.

    Attributes:
        is_resuming: The checkpoint has such a note, and the loader has yet to give a batch.
        goes_on: That note is of a pass that was under way, and not of the next one.
    """

    def __init__(self, attempt: Attempt, label: str) -> None:
        self._attempt, self._label = attempt, label
        self._draws: dict[str, Draws] = {}
        self._is_awaited = False  # The last checkpoint lacks the next pass's draws.
        places = [attempt.resumed_from.path] if attempt.resumed_from else []
        files = (self._path(place, rank) for place in places for rank in (attempt.rank, 0))
        note = next((read_json(file) for file in files if file.exists()), {})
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
                self._write(self._attempt.folder.checkpoints / TRAINER, self._draws, goes_on=False)

    def save(self, loader: DataLoader[Any], files: Path, *, trains: bool, goes_on: bool) -> None:
        own = {"iter": {"own": _copy(loader)["own"]}}
        self._write(files, self._draws if goes_on else own, goes_on=goes_on)
        self._is_awaited = trains and not goes_on

    def _write(self, checkpoint: Path, draws: dict[str, Draws], *, goes_on: bool) -> None:
        note = {"version": _VERSION, "goes_on": goes_on, "draws": draws}
        write_json(self._path(checkpoint, self._attempt.rank), note)

    def _path(self, checkpoint: Path, rank: int) -> Path:
        return checkpoint / f"{self._label}.rank{rank}.json"


def _generators_of(loader: DataLoader[Any]) -> list[Any]:
    sampler = index_sampler(loader)
    owners = (loader, sampler, getattr(sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return [one for one in found if isinstance(one, torch.Generator)]


def _copy(loader: DataLoader[Any]) -> Draws:
    own = [bytes(one.get_state().tolist()).hex() for one in _generators_of(loader)]
    return {"global": random_state(), "own": own}


def _restore(loader: DataLoader[Any], draws: Draws) -> None:
    restore_random(draws.get("global", {}))
    for generator, state in zip(_generators_of(loader), draws["own"], strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
