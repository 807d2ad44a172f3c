"""What lets a replay begin where an observed program was: its first draws, and recent snapshots.

A snapshot is a numbered checkpoint of the objects that the observer has found. It lacks the
program's own variables, so a replay begins at it, and a resume does not.
"""

import contextlib
import gc
import importlib
import itertools
import math
import os
import random
import shutil
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit._generators import random_state, restore_random, stop_waiting_for_torch
from toolkit._libraries import Patches
from toolkit._logging import log
from toolkit._run_record import read_json, write_json
from toolkit.runs._participants._observer import (
    kind_of,
    needs_all_ranks,
    unobserved,
    unwrapped,
    weights_of,
)
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    EndEvent,
    Participant,
)
from toolkit.runs._participants._steps import Steps, shielded
from toolkit.runs._participants._watched import _files
from toolkit.runs._participants._watched._folder import SUBFOLDER
from toolkit.runs._participants._watched._settings import OptimizerSettings, base_rates, set_rates
from toolkit.runs._store._before_spikes import keep_for, kept_for_spikes, recent_spikes
from toolkit.runs._store._checkpoints import discard_out_of_sight, numbered_paths
from toolkit.runs._store._folder import discard
from toolkit.runs._store._metrics import read_rows
from toolkit.runs._store._positions import RankPosition, first_nan
from toolkit.runs._store._spikes import Spike, spikes_in

_LONG_SEED = 2**32
_KEPT, _KEPT_FOR_SPIKES = 2, 2
_INTERVAL_VARIABLE = "TOOLKIT_SNAPSHOT_SECONDS"
_INTERVAL_SECONDS = 120
_SHARE_OF_TIME = 0.005
_SHARE_OF_FREE_DISK = 0.25
_BYTES_A_SECOND = 500e6  # Until a snapshot has been timed.


class FirstDraws(Participant):
    """Notes the generators as they are at the start, and puts them back in each later attempt.

    So a program that sets no seed can be repeated, and none is ever seeded by us. Each `part` of a
    program that spawns its ranks has a start of its own.
    """

    def __init__(self, attempt: Attempt, part: str = "") -> None:
        super().__init__(attempt)
        observed = attempt.record.observed
        # In a trial, each rank runs what only the first process did.
        is_before_spawn = observed and observed.part and not part
        self._stem = f"rank{0 if is_before_spawn else attempt.rank}{part and '.'}{part}"

    def start(self) -> None:
        self._patches = Patches()
        self._meet("python-numpy", ("python", "numpy"))
        self._patches.on_import(["torch"], self._meet_torch)
        with shielded:
            self._repeat_entropy()

    def close(self) -> None:
        self._patches.undo()
        stop_waiting_for_torch()

    def _meet_torch(self, torch: Any) -> None:
        self._meet("torch", ("torch",))
        # A GPU's generator would start from another accident. It is not made until it is needed.
        if (accident := torch.initial_seed()) >= _LONG_SEED:
            torch.cuda.manual_seed_all(accident)

    def _repeat_entropy(self) -> None:
        """`np.random.default_rng()` asks the system for its seed. Derive each from one such answer.

        Calls are counted by their function, so that others' calls and most edits move none.
        """
        module = importlib.import_module("numpy.random.bit_generator")
        fresh, calls, path = module.randbits, Counter[str](), self._path("entropy")
        entropy = read_json(path)["entropy"] if path.exists() else os.urandom(16).hex()
        if not path.exists():
            write_json(path, {"entropy": entropy})

        def randbits(bits: int) -> int:
            if os.getpid() != self.attempt.process:  # Forked workers must not draw alike.
                return int(fresh(bits))
            caller = sys._getframe(1)
            owner = str(caller.f_globals.get("__name__")).replace("__mp_main__", "__main__")
            calls[place := f"{owner}.{caller.f_code.co_qualname}"] += 1
            return random.Random(f"{entropy} {place} {calls[place]}").getrandbits(bits)

        self._patches.replace(module, "randbits", randbits)

    def _path(self, name: str) -> Path:
        return self.attempt.folder.state / "seeds" / f"{self._stem}.{name}.json"

    def _meet(self, name: str, kinds: tuple[str, ...]) -> None:
        path = self._path(name)
        with shielded:
            if path.exists():
                restore_random(read_json(path))
            else:
                write_json(path, {k: state for k, state in random_state().items() if k in kinds})


class _Objects(Participant):
    """Names the program's objects alike in a run and in its trials."""

    def __init__(self, attempt: Attempt, steps: Steps) -> None:
        super().__init__(attempt)
        self._steps, self._observer = steps, steps.observer
        self._has_begun = False
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()
        self._numbers = map(str, itertools.count(1))
        steps.before_first_update.append(self._meet)

    def _begin_once(self) -> None:
        if not self._has_begun and self._observer.living("optimizer"):
            gc.collect()
            for optimizer in self._observer.living("optimizer"):
                self._met.add(optimizer)
                self._note(next(self._numbers), optimizer)
            self._has_begun = True

    def _meet(self, optimizer: Any) -> None:
        self._begin_once()
        if optimizer not in self._met:
            self._met.add(optimizer)
            self._note(next(self._numbers), optimizer)

    def _note(self, number: str, optimizer: Any) -> None:
        """It is about to train, and still as it was built."""

    def _settings_of(self, optimizer: Any) -> OptimizerSettings:
        return OptimizerSettings(optimizer, self._observer.schedules_of(optimizer))

    def _named(self) -> dict[str, Any]:
        """Of the models: those that are trained, and others of their class, such as averages."""
        gc.collect()
        living = self._observer.living
        others = [*living("optimizer"), *living("schedule"), *living("scaler")]
        trained = {id(weight) for one in living("optimizer") for weight in weights_of(one)}
        models = list(map(unwrapped, living("model")))
        kinds = {type(one) for one in models if not trained.isdisjoint(map(id, weights_of(one)))}
        counts: Counter[str] = Counter()
        named = {}
        for thing in [*(model for model in models if type(model) in kinds), *others]:
            counts[stem := f"{kind_of(thing)}_{type(thing).__name__}"] += 1
            named[f"{stem}_{counts[stem]}"] = thing
        return named


class Snapshots(_Objects):
    """Rank 0 takes one between two updates, when that is due. `save` makes a checkpoint."""

    save: Callable[..., object]

    def __init__(self, attempt: Attempt, steps: Steps) -> None:
        super().__init__(attempt, steps)
        self._interval = float(os.getenv(_INTERVAL_VARIABLE) or _INTERVAL_SECONDS)
        self._last, self._thread = time.monotonic(), threading.get_ident()
        self._due = self._last + self._interval
        self._seconds: float | None = None  # What a snapshot takes.
        self._is_possible = attempt.rank == 0
        self._records: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
        self._has_later_optimizer = False
        self._first_loader: str | None = None  # That of the first update.
        self._loader: str | None = None  # That of the last, if a snapshot is due at its next batch.
        self._spikes: dict[int, Spike] = {}  # By their first steps.
        self._room = 0  # For so many snapshots before spikes.
        self._objects: dict[str, Any] = {}
        self._notes: dict[str, Any] = {}

    def _note(self, number: str, optimizer: Any) -> None:
        self._records[optimizer] = number, self._settings_of(optimizer).record
        self._has_later_optimizer = self._has_begun

    def logged(self) -> None:
        if (now := time.monotonic()) < self._due and self._first_loader is not None:
            return
        batch = RankPosition(list(self.attempt.positions.values())).batch
        loader = batch.loader if batch else ""
        self._first_loader = loader if self._first_loader is None else self._first_loader
        # A trial comes to the first loader at once, so wait in case that has its turn again.
        if loader != self._first_loader and now < self._due + self._interval / 2:
            self._loader = None
        elif loader:
            self._loader = loader
            self.attempt.mute(self.batch, False)
        else:
            self._take_if_due(loader)

    def batch(self, event: BatchEvent) -> None:
        if not self._has_begun:
            self._begin_once()
        elif self._loader is None:
            self.attempt.mute(self.batch)
        elif event.stage == "fetching" and event.loader == self._loader:
            self._loader = None
            self._take_if_due(event.loader)

    def checkpoint(self, event: CheckpointEvent) -> None:
        if event.files is None or not self._objects:
            return
        (folder := event.files / SUBFOLDER).mkdir()
        for name, thing in self._objects.items():
            _files.save(folder, name, _files.state_of(thing), name=name)
        event.state["snapshot"] = self._notes

    def end(self, event: EndEvent) -> None:
        folder = self.attempt.folder
        if event.status == "done" and self.attempt.rank == 0 and first_nan(folder) is None:
            if paths := numbered_paths(folder):
                keep_for(folder, spikes_in(folder, ["loss"]), self._room)
            for path in paths:
                discard_out_of_sight(path, folder)
                discard(folder.random / path.name)

    def _take_if_due(self, loader: str) -> None:
        if not self._is_possible:
            self._due = math.inf
        if (began := time.monotonic()) < self._due or not self._has_begun:
            return
        if self._steps.has_gradients or threading.get_ident() != self._thread:
            return
        is_chosen = _INTERVAL_VARIABLE in os.environ
        self._notes = {
            "loader": loader,
            "optimizers": dict(self._records.values()),
            # In a later phase or fold, whose objects a program that has just begun does not have.
            "is_late": self._has_later_optimizer or loader != self._first_loader,
        }
        try:
            with unobserved():
                self._take((began - self._last) * _SHARE_OF_TIME, is_chosen=is_chosen)
        except Exception as error:  # The training goes on, and a replay begins further back.
            self._is_possible = False
            log.warning("The run takes no more snapshots: %s", error)
        finally:
            if self._objects:
                self._seconds, self._last = time.monotonic() - began, time.monotonic()
            self._objects = {}
            earned = 0 if is_chosen else (self._seconds or 0) / _SHARE_OF_TIME
            self._due = self._last + max(self._interval, earned)

    def _take(self, seconds: float, *, is_chosen: bool) -> None:
        objects, folder = self._named(), self.attempt.folder
        if any(map(needs_all_ranks, objects.values())):
            raise ValueError("the weights are spread over the ranks.")
        states = [_files.state_of(thing) for thing in objects.values()]
        size = sum(t.numel() * t.element_size() for t in _files.tensors_in(states))
        if self._seconds is None and not is_chosen and size / _BYTES_A_SECOND > seconds:
            self._seconds = size / _BYTES_A_SECOND
            return
        held = (len(numbered_paths(folder)) + len(kept_for_spikes(folder))) * size
        room = _SHARE_OF_FREE_DISK * (shutil.disk_usage(folder.path).free + held)
        self._room = min(int(room / max(size, 1)) - _KEPT - 1, _KEPT_FOR_SPIKES)
        if self._room < 0:
            raise OSError(f"one has {size / 1e9:,.1f} GB, and the disk has too little room.")
        if (nan := first_nan(folder)) and nan.is_lasting:  # Those from before it must stay.
            self._last = time.monotonic()
            return
        self._objects = objects
        self._spikes |= {spike.first_step: spike for spike in recent_spikes(folder)}
        keep_for(folder, list(self._spikes.values()), self._room)
        self.save(keep=_KEPT)


class FromSnapshot(_Objects):
    """Loads a trial's snapshot at the same place in the loop at which it was taken.

    That is in the loop's first turn, or after a fast-forward in the turn that the run had reached.
    """

    def __init__(self, attempt: Attempt, steps: Steps) -> None:
        super().__init__(attempt, steps)
        self._notes = attempt.resumed_from and attempt.resumed_from.state.get("snapshot")
        self._step = attempt.resumed_from.step if attempt.resumed_from else 0
        self._built: list[tuple[Any, OptimizerSettings, dict[str, Any]]] = []  # And as in the run.
        self._rates: dict[int, float] = {}  # By step, where the program sets them by hand.
        self._shares: dict[int, list[float]] = {}  # Each group's part of that, by optimizer.
        self._has_begun = not self._notes
        steps.before_update.append(self._before_update)
        steps.before_row.append(self._drops_row)

    def _note(self, number: str, optimizer: Any) -> None:
        if self._notes and (then := self._notes["optimizers"].get(number)):
            self._built.append((optimizer, self._settings_of(optimizer), then))

    def batch(self, event: BatchEvent) -> None:
        if self._notes:
            self._begin_once()
            is_due = self.attempt.step >= self._step and event.loader == self._notes["loader"]
            if self._has_begun and is_due:
                self._load()

    def _before_update(self, optimizer: Any) -> None:
        shares, rate = self._shares.get(id(optimizer)), self._rates.get(self.attempt.step + 1)
        if shares and rate is not None:
            set_rates(optimizer, [share * rate for share in shares])

    def _drops_row(self, step: int, is_first: bool) -> bool:
        if not self._notes:
            return False
        if self.attempt.is_fast_forwarding:
            self.attempt.step = step
        # One that was taken in a loader's pass waits for the next batch, if that comes.
        if is_first and step >= self._step + bool(self._notes["loader"]):
            self._load()
        return True

    def _load(self) -> None:
        notes, self._notes = self._notes, None
        if not notes or (checkpoint := self.attempt.resumed_from) is None:
            return
        with unobserved():
            for name, thing in self._named().items():
                if file := _files.find(Path(checkpoint.path, SUBFOLDER), name):
                    thing.load_state_dict(_files.load(file))
            for optimizer, settings, then in self._built:
                if not self.attempt.is_fast_forwarding:
                    self._follow_rates(optimizer, then, settings.record)
                settings.apply(then)
        self._built = []
        self.attempt.step, self.attempt.is_fast_forwarding = self._step, False
        self.attempt.tell("watch")

    def _follow_rates(self, optimizer: Any, then: dict[str, Any], now: dict[str, Any]) -> None:
        """A rate that the program works out from its own count would begin again from the top."""
        if self._observer.schedules_of(optimizer) or self._rates:
            return
        rows = read_rows(self.attempt.folder.metrics)
        rates = {int(row["step"]): row["lr"] for row in rows if "lr" in row}
        if len(set(rates.values())) > 1:
            loaded = [float(group["lr"]) for group in optimizer.param_groups]
            edit = 1.0  # A rate that the user has since lowered stays lower.
            with contextlib.suppress(ZeroDivisionError):
                edit = base_rates(now)[0] / base_rates(then)[0]
            shares = [edit * (rate / loaded[0] if loaded[0] else 1.0) for rate in loaded]
            self._rates, self._shares[id(optimizer)] = rates, shares
