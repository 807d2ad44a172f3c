"""When watched objects are saved and restored."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from toolkit._errors import ResumeRefusedError, ToolkitTypeError, ToolkitValueError, add_note, warn
from toolkit._generators import copy_generators, to_json
from toolkit._logging import log
from toolkit._run_record import read_json, write_json
from toolkit.runs._participants._loops._variables import numbers_to_go_on_with
from toolkit.runs._participants._observer import (
    Updates,
    holds_gradients,
    inner,
    is_sharded_model,
    kind_of,
    needs_all_ranks,
    progress_of,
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
from toolkit.runs._participants._watched import _copies, _files, _folder
from toolkit.runs._participants._watched._dicts import WatchedDict
from toolkit.runs._participants._watched._settings import (
    OptimizerSettings,
    groups_of,
    plain,
    set_groups,
    set_rates,
    with_changes,
)
from toolkit.runs._store._crash import lost_a_peer
from toolkit.runs._store._folder import RunFolder, discard

UNWATCHED = "unwatched_"  # Begins the names of what a checkpoint saves by itself.
_STATE_FILE = "state.json"
_GRADIENTS = f"{UNWATCHED}gradients_of_"
_SHARDED_GRADIENTS = (
    "sharded gradients were waiting for an update, and cannot be saved. Call run.checkpoint() "
    "right after optimizer.step()."
)
_SAMPLED_BATCHES = (2, 50)


class _Gradients(NamedTuple):
    """Gradients that wait for an update, which no `state_dict` has."""

    weights: list[Any]

    def state_dict(self) -> dict[int, Any]:
        return {n: weight.grad for n, weight in enumerate(self.weights) if weight.grad is not None}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for number, gradient in state.items():
            self.weights[number].grad = gradient.to(self.weights[number].device)


class _Others(Protocol):
    """Knows the program's objects that are not watched. See `Unwatched`."""

    def to_save(self, event: CheckpointEvent) -> dict[str, Any]: ...

    def notes_of(self, thing: Any) -> Sequence[Any]: ...


class Watched(Participant):
    """The objects of `run.watch`. Without `updates`, as in a trial, it does not follow training.

    Attributes:
        source: The folder that objects are restored from; by default the checkpoint.
        restored: The names that were found there.
        afresh: Those that were not.
    """

    def __init__(self, attempt: Attempt, updates: Updates | None = None) -> None:
        super().__init__(attempt)
        self.objects, self._updates = attempt.watched, updates
        self.source = attempt.resumed_from.path if attempt.resumed_from else None
        self.restored: set[str] = set()
        self.afresh: set[str] = set()
        self.unwatched: _Others | None = None
        self._config = _config_digest(attempt.folder)
        self._steps: dict[str, int] = {}  # At which each name was restored.
        # As the program has built them: optimizers by their id, and other objects by name.
        self._settings: dict[int, OptimizerSettings] = {}
        self._built: dict[str, dict[str, Any]] = {}
        # An optimizer's loaded groups, by its id, until its schedules are made.
        self._held_back: dict[int, list[dict[str, Any]]] = {}
        self._late_gradients: list[tuple[_Gradients, Any]] = []  # To load at the next batch.
        self._before_batch: dict[str, Any] | None = None  # The generators, for a crash.
        self._samples, self._batches = _folder.Samples(attempt.folder, attempt.rank), 0
        self._is_in_batch = self._has_updated = False
        self._loads: set[str] = set()  # The program's calls of `restore`. See `is_past`.
        self._loads_again: set[str] = set()

    @property
    def is_sharded(self) -> bool:
        """Whether all ranks must save together."""
        return any(map(is_sharded_model, self.objects.values()))

    def saved(self) -> _folder.SavedObjects | None:
        rank, world_size = self.attempt.rank, self.attempt.world_size
        return _folder.SavedObjects(self.source, rank, world_size) if self.source else None

    def unclaimed(self) -> list[str]:
        """Return the names that were watched at the checkpoint, and are not yet."""
        names = saved.names() - self.objects.keys() if (saved := self.saved()) else ()
        return sorted(name for name in names if not name.startswith(UNWATCHED))

    def add(self, objects: dict[str, Any]) -> None:
        objects = {name: self._with_state(name, thing) for name, thing in objects.items()}
        # The same object again, as from a call in each epoch, must not be turned back.
        known = {name: unwrapped(thing) for name, thing in self.objects.items()}
        new = {n: t for n, t in objects.items() if known.get(n) is not unwrapped(t)}
        self.objects |= objects
        if new and self._updates:
            self._updates.follow(self.objects)
        with unobserved():
            optimizers = self._note_built(new)
            self._sample("built", self._built)
            if (saved := self.saved()) is None:
                return
            # Once training has gone on, a new object of an old name is the next fold's or phase's.
            step = self.attempt.step
            new = {name: new[name] for name in new if self._steps.setdefault(name, step) == step}
            stems = {name: self._restore(saved, name, thing) for name, thing in new.items()}
            for optimizer in optimizers:
                self._settle(saved, optimizer, stems)
            for name, thing in new.items():
                self._restore_gradients(saved, name, thing)

    def is_past(self, call: str, thing: Any) -> bool:
        """Note a call of `restore`. Tell whether it would undo what `add` has just put back.

        A resumed program comes to that call again, and the checkpoint has been trained on from it.
        """
        self._loads.add(call)
        if call in self._loads_again or not (saved := self.saved()):
            return False
        self._loads_again.add(call)
        if call not in saved.index.get("loads", ()) or self._has_updated:
            return False
        for name in self.restored:
            other = unwrapped(self.objects[name])
            if kind_of(thing) == kind_of(other) == "model":  # It may be a part, as an encoder is.
                if any(part is unwrapped(thing) for part in other.modules()):
                    return True
            elif getattr(other, "fields", other) is getattr(thing, "fields", thing):
                return kind_of(thing) is not None or self._steps[name] == self.attempt.step
        return False

    def update(self, optimizer: Any) -> None:
        self._has_updated = True

    def go_on(self) -> None:
        """Training begins, so no optimizer waits for its schedule any longer."""
        for optimizer in map(inner, self.objects.values()):
            set_groups(optimizer, self._held_back.pop(id(optimizer), []))

    def batch(self, event: BatchEvent) -> None:
        if event.resumes:
            self._is_in_batch = event.stage == "in use"
            while self._late_gradients:
                gradients, state = self._late_gradients.pop()
                gradients.load_state_dict(state)
        if self.objects and event.stage == "fetching" and self._updates:
            self._before_batch = copy_generators()
        if event.stage == "in use" and event.resumes and event.address.world_size > 1:
            self._batches += 1
            if self._batches in _SAMPLED_BATCHES:
                self._sample(f"batch {self._batches}")

    def finishing(self) -> None:
        self._sample("end")

    def checkpoint(self, event: CheckpointEvent) -> None:
        self._loads.update(saved.index.get("loads", ()) if (saved := self.saved()) else ())
        self.source = None  # An object that is watched from now on is newer than the source.
        if event.files is None:
            return
        rank, world_size = self.attempt.rank, self.attempt.world_size
        claims = event.files.parent if world_size > 1 else None
        target = _folder.Target(event.files, rank, world_size, claims, event.later)
        entries = self._save(target, self.objects)
        for name, is_pending in self._updates.pending.items() if self._updates else ():
            entries |= self._save_gradients(target, name) if is_pending else {}
        for name, thing in self.unwatched.to_save(event).items() if self.unwatched else ():
            try:
                entries |= self._save(target._replace(later=None), {name: thing})
            except (ToolkitTypeError, RuntimeError, NotImplementedError):
                continue  # Nobody asked for it, so it must not end the run.
        _copies.drop_spare_memory()  # It is of sizes that the states no longer have.
        index = self._index(entries)

        def write_index() -> None:
            _folder.write_index(target, index)
            if copies := _folder.copies_of(entries):
                event.state["copies"] = copies

        event.later.append(write_index) if event.later else write_index()

    def end(self, event: EndEvent) -> None:
        """Save what a replay needs to begin at the failing batch. Shards would need all ranks."""
        if event.is_abrupt or event.status != "crashed" or self._before_batch is None:
            return
        if self.is_sharded or (event.report is not None and lost_a_peer(event.report)):
            return
        folder = _at_failure(self.attempt.folder, self.attempt.rank)
        try:
            target = _folder.Target(folder, self.attempt.rank)
            _folder.write_index(target, self._index(self._save(target, self.objects)))
            state = {"step": self.attempt.step, "random": to_json(self._before_batch)}
            write_json(folder / _STATE_FILE, state)
        except Exception as error:  # After a device-side assert, no tensor can be read.
            discard(folder)
            reason = str(error).partition("\n")[0]
            log.warning("The watched objects were not saved: %s", reason)

    def close(self) -> None:
        _copies.drop_spare_memory()

    def _with_state(self, name: str, thing: Any) -> Any:
        thing, known = with_state(name, thing), self.objects.get(name)
        are_plain = isinstance(thing, WatchedDict) and isinstance(known, WatchedDict)
        return known if are_plain and getattr(known, "fields", None) is thing.fields else thing

    def _sample(self, place: str, values: dict[str, Any] | None = None) -> None:
        """Only in the first attempt, so that all ranks' samples are of the same one."""
        attempts = self.attempt.record.attempts
        if self._updates and self._built and self.attempt.world_size > 1 and len(attempts) == 1:
            with unobserved():
                values = values or {name: _plain_state(self.objects[name]) for name in self._built}
            self._samples.add(place, values or {})

    def _note_built(self, new: dict[str, Any]) -> list[Any]:
        """Note the settings that the program has given these objects, and return the optimizers."""
        optimizers = {}
        for name, thing in new.items():
            if (optimizer := _optimizer_of(thing)) is not None:
                optimizers[id(optimizer)] = optimizer
            elif kind_of(thing) != "model":
                self._built[name] = _plain_state(thing)
        for key, optimizer in optimizers.items():
            # A schedule that is made in the course of training finds a rate that has moved.
            has_trained = progress_of(optimizer) > 0 or holds_gradients(optimizer)
            is_as_built = key in self._held_back or not has_trained
            if is_as_built or key not in self._settings:
                self._settings[key] = OptimizerSettings(
                    optimizer, self._schedules_of(optimizer).values()
                )
        return list(optimizers.values())

    def _schedules_of(self, optimizer: Any) -> dict[str, Any]:
        return {
            name: thing
            for name, thing in self.objects.items()
            if _optimizer_of(thing) is optimizer and inner(thing) is not optimizer
        }

    def _restore(self, saved: _folder.SavedObjects, name: str, thing: Any) -> str | None:
        """Return the name that it was saved under."""
        stem = name if name in saved.names() else None
        notes: Sequence[Any] = ()
        if stem is None and self.unwatched:  # The checkpoint may have saved it by itself.
            notes = self.unwatched.notes_of(inner(unwrapped(thing)))
            stems = [note.stem for note in notes if saved.entry(note.stem)]
            stem = stems[0] if len(stems) == 1 else None
        takes_over = isinstance(thing, WatchedDict) and self._take_over_variables(thing)
        if stem is None:
            was_unmoved = any(note.kind == "schedule" and not note.progress for note in notes)
            if not (takes_over or was_unmoved):
                self.afresh.add(name)
                warn(f"{self.source} holds nothing for the watched {name!r}, which starts afresh.")
            return None
        try:
            if not _folder.load_sharded(saved.folder, stem, thing, self.objects):
                unwrapped(thing).load_state_dict(self._state(saved, stem, name, thing))
        except Exception as error:
            add_note(error, f"While restoring {name!r} from {self.source}")
            raise
        self.restored.add(name)
        return stem

    def _take_over_variables(self, namespace: WatchedDict) -> bool:
        """Give it the values of the loops' plain variables that its fields have replaced."""
        checkpoint = self.attempt.resumed_from
        numbers = numbers_to_go_on_with(checkpoint.state) if checkpoint else {}
        taken = {key: numbers[key] for key in namespace.fields.keys() & numbers.keys()}
        namespace.load_state_dict(taken)
        return bool(taken)

    def _state(self, saved: _folder.SavedObjects, stem: str, name: str, thing: Any) -> Any:
        built = self._built.get(name)
        is_same_config = saved.index.get("config") == self._config
        if not self.attempt.record.inexact:
            saved.check_ranks(stem, was_seen_apart=self._samples.differ(stem))
        state = saved.state(stem, thing)
        # Any object may be built with a placeholder, so only another config shows a new setting.
        if built is not None and (kind_of(thing) == "scaler" or not is_same_config):
            return with_changes(state, saved.entry(stem).get("built", {}), built)
        return state

    def _settle(
        self, saved: _folder.SavedObjects, optimizer: Any, stems: dict[str, str | None]
    ) -> None:
        """Give an optimizer its rates, once it and all its schedules are restored."""
        key, schedules = id(optimizer), self._schedules_of(optimizer)
        own = [name for name, thing in self.objects.items() if inner(thing) is optimizer]
        if not (key in self._held_back or any(stems.get(name) for name in (*own, *schedules))):
            return
        held_back = self._held_back.pop(key, [])
        set_groups(optimizer, held_back)
        entries = (saved.entry(stems.get(name) or name) for name in (*own, *schedules))
        entry = next(filter(None, entries), {})
        settings = self._settings[key]
        # Most schedules go on from the rate that is set, and this call has not loaded it.
        if not (held_back or any(map(stems.get, own))):
            if groups := entry.get("groups"):
                set_groups(optimizer, groups)
            else:
                set_rates(optimizer, getattr(inner(next(iter(schedules.values()))), "_last_lr", ()))
        if own and self._awaits_schedule(saved, entry):
            # A schedule sets the rate when it is made, and must find what it found the first time.
            self._held_back[key] = settings.swap_for_built()
            return
        settings.apply(entry.get("settings"), overrides=self.attempt.overrides_since_checkpoint())

    def _awaits_schedule(self, saved: _folder.SavedObjects, entry: dict[str, Any]) -> bool:
        unclaimed = saved.names() - self.objects.keys()
        if saved.index:
            return bool(unclaimed.intersection(entry.get("schedules", ())))
        files = (saved.folder / f"{name}.npz" for name in unclaimed)
        return any("/_last_lr/0" in plain(_files.load(file)) for file in files if file.exists())

    def _save(self, target: _folder.Target, objects: dict[str, Any]) -> dict[str, Any]:
        """Return their entries in the index."""
        folder, entries = target.parent / _folder.SUBFOLDER, {}
        if objects:
            folder.mkdir(parents=True, exist_ok=True)
        with unobserved():
            together = _folder.save_sharded(folder, objects)
        for name, thing in objects.items():
            _check_whole(name, thing)
            entries[name] = entry = self._describe(name, thing)
            if name not in together:
                _folder.save(target, name, thing, entry)
        return entries

    def _save_gradients(self, target: _folder.Target, name: str) -> dict[str, Any]:
        stem, gradients = _GRADIENTS + name, _Gradients(weights_of(inner(self.objects[name])))
        if not gradients.state_dict():
            return {}
        if needs_all_ranks(inner(self.objects[name])):
            warn(f"A resume from this checkpoint would be refused: {_SHARDED_GRADIENTS}")
            return {stem: {"is_lost": True}}
        entries = self._save(target, {stem: gradients})
        entries[stem]["is_in_batch"] = self._is_in_batch
        return entries

    def _restore_gradients(self, saved: _folder.SavedObjects, name: str, thing: Any) -> None:
        if not (entry := saved.entry(stem := _GRADIENTS + name)):
            return
        if entry.get("is_lost"):
            if self.attempt.record.inexact:
                return
            raise ResumeRefusedError(
                f"Cannot go on from {self.source}: {_SHARDED_GRADIENTS} To go on without them, "
                "resume with --inexact."
            )
        gradients = _Gradients(weights_of(inner(thing)))
        state = self._state(saved, stem, stem, gradients)
        if self._updates:
            self._updates.pending[name] = True
        if entry["is_in_batch"]:  # They must come after a `zero_grad` that stands before the loop.
            self._late_gradients.append((gradients, state))
        else:
            gradients.load_state_dict(state)

    def _describe(self, name: str, thing: Any) -> dict[str, Any]:
        optimizer = _optimizer_of(thing)
        if (settings := self._settings.get(id(optimizer))) is None:
            return {"built": self._built[name]} if name in self._built else {}
        groups = [
            {key: value for key, value in group.items() if isinstance(value, float)}
            for group in groups_of(optimizer)
        ]
        schedules = list(self._schedules_of(optimizer))
        return {"settings": settings.record, "schedules": schedules, "groups": groups}

    def _index(self, entries: dict[str, Any]) -> dict[str, Any]:
        index = {"ranks": self.attempt.world_size, "config": self._config, "objects": entries}
        return index | ({"loads": sorted(self._loads)} if self._loads else {})


def saved_at_failure(folder: RunFolder, rank: int) -> tuple[Path, dict[str, Any]] | None:
    """Return the folder of the objects, and the `step` and `random` state before the last batch."""
    path = _at_failure(folder, rank)
    return (path, read_json(path / _STATE_FILE)) if (path / _STATE_FILE).exists() else None


def _at_failure(folder: RunFolder, rank: int) -> Path:
    return folder.at_failure / f"rank{rank}"


def _config_digest(folder: RunFolder) -> str:
    text = folder.params[0]
    return hashlib.sha256(text.read_bytes()).hexdigest()[:16] if text.exists() else ""


def _plain_state(thing: Any) -> dict[str, Any]:
    try:
        return plain(thing.state_dict())
    except Exception:  # It may have no state until it is used or loaded.
        return {}


def _optimizer_of(thing: Any) -> Any:
    """Return an optimizer itself, or the one that a schedule drives; otherwise None."""
    thing = inner(thing)
    if kind_of(thing) == "optimizer":
        return thing
    optimizer = inner(getattr(thing, "__dict__", {}).get("optimizer"))
    # Some libraries' schedules have a base class of their own. What holds a model is no schedule.
    is_schedule = kind_of(thing) == "schedule" or "sched" in type(thing).__name__.lower()
    return optimizer if is_schedule and kind_of(optimizer) == "optimizer" else None


def with_state(name: str, thing: Any, method: str = "run.watch") -> Any:
    """Return it with `state_dict` and `load_state_dict`, or refuse it."""
    if not name.isidentifier():
        raise ToolkitValueError(f"{method} needs plain names, such as model=...; found {name!r}.")
    if type(thing) is SimpleNamespace:
        return WatchedDict(vars(thing))
    if all(callable(getattr(thing, way, None)) for way in ("state_dict", "load_state_dict")):
        _check_whole(name, thing)
        return thing
    if not isinstance(thing, dict):
        raise ToolkitTypeError(
            f"{method}({name}=...) needs a dict, or an object with state_dict() and "
            f"load_state_dict(); found {type(thing).__name__}. Put it in a dict, or save it in "
            "run.checkpoint()."
        )
    # New values in these would never reach the model or the optimizer.
    has_weights = any(getattr(v, "is_leaf", False) and v.requires_grad for v in thing.values())
    if has_weights or hasattr(thing, "_metadata") or "param_groups" in thing:
        raise ToolkitTypeError(
            f"{method}({name}=...) was given a dict of weights, or the result of state_dict(). "
            "Give the model or the optimizer itself, or a torch.nn.ParameterDict."
        )
    return WatchedDict(thing)


def _check_whole(name: str, thing: Any) -> None:
    """ZeRO-3 empties each parameter, also of a model that is watched already, and marks it."""
    weights = thing.parameters() if kind_of(thing) == "model" else ()
    if any(mark.startswith("ds_") for weight in weights for mark in vars(weight)):
        raise ToolkitTypeError(
            f"The weights of {name!r} are spread over the ranks by DeepSpeed's ZeRO-3, so its "
            "state_dict() is empty. Leave it and its optimizer out of run.watch, and write:\n"
            "    if run.last_checkpoint:\n"
            "        engine.load_checkpoint(run.last_checkpoint)\n"
            "    ...\n"
            "    with run.checkpoint(all_ranks=True) as folder:\n"
            "        engine.save_checkpoint(folder)"
        )
