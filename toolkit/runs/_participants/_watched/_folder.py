"""A checkpoint's `watched/` folder: each rank's own state, and one copy of what ranks share.

Rank 0 writes `NAME.pt` or `NAME.npz`. Under several ranks each state also has a digest, and another
rank writes `NAME.DIGEST.pt` only if no rank has claimed that digest yet. `rankN.json` lists them.
A module's buffers have a digest of their own: batch statistics differ where the weights do not.

A module whose weights are spread over the ranks is `NAME.sharded/`, and so is its optimizer.
`torch.distributed.checkpoint` saves each rank's part, and loads them on any number of ranks.
"""

import contextlib
import functools
import io
import json
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._errors import ResumeRefusedError, ToolkitValueError
from toolkit._extras import lazily
from toolkit._run_record import read_json, write_json
from toolkit.runs._participants._observer import is_sharded_model, kind_of, unwrapped, weights_of
from toolkit.runs._participants._watched import _files
from toolkit.runs._participants._watched._copies import copy_of
from toolkit.runs._store._folder import RunFolder

SUBFOLDER = "watched"
_VERSION = 1
_BUFFERS = "-buffers"
_SHARDED = ".sharded"
_MADE_UP = "toolkit.made_up"
_RECORDS = {"Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"}
_RECORDS |= {f"{kind}StorageMetadata" for kind in ("Bytes", "Chunk", "Tensor")}
_OTHERS_IN_METADATA = {"torch.Size", "torch.serialization._get_layout", "pathlib.PosixPath"}
_OTHERS_IN_METADATA |= {
    "pathlib._local.PosixPath",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
}

_checkpoint = lazily("torch.distributed.checkpoint", purpose="A sharded model")
_state_dict = lazily("torch.distributed.checkpoint.state_dict", purpose="A sharded model")


class Target(NamedTuple):
    """Where one rank saves.

    Attributes:
        parent: The folder around `watched/`.
        claims: That which all ranks share; None for a rank alone.
        later: Takes the jobs that can be done behind the loop, if any may be.
    """

    parent: Path
    rank: int
    world_size: int = 1
    claims: Path | None = None
    later: list[Callable[[], None]] | None = None


def save(target: Target, name: str, thing: Any, entry: dict[str, Any]) -> None:
    """Save one object as it is now. Its `entry` in the index is complete once it is written."""
    folder, claims, state = target.parent / SUBFOLDER, target.claims, _files.state_of(thing)
    copy = None
    if target.later is not None:
        keeps_devices = kind_of(thing) not in ("model", "optimizer")
        copy = copy_of(state, name=name, world_size=target.world_size, keeps_devices=keeps_devices)
    state = state if copy is None else copy
    pieces = {} if claims is None else _pieces(name, thing, state)

    def write() -> None:
        stems = {f"{key}.{_files.digest(part, name=name)}": part for key, part in pieces.items()}
        for stem, part in stems.items():
            if claims is not None and _claim(claims / f"{stem}.claim") and target.rank > 0:
                _files.save(folder, stem, part, name=name)
        if target.rank == 0 or claims is None:
            _files.save(folder, name, state, name=name)
        entry["pieces"] = list(stems)

    write() if copy is None or target.later is None else target.later.append(write)


def copies_of(objects: Mapping[str, Any]) -> list[str]:
    """Return the files that a quicker rank may have written, of what rank 0 holds."""
    stems = [stem for entry in objects.values() for stem in entry.get("pieces", ())]
    return [f"{SUBFOLDER}/{stem}{suffix}" for stem in stems for suffix in _files.SUFFIXES]


def write_index(target: Target, index: dict[str, Any]) -> None:
    if _objects(index):
        path = target.parent / SUBFOLDER / f"rank{target.rank}.json"
        path.write_text(json.dumps({"version": _VERSION, **index}))


class Samples:
    """The plain values in each rank's watched objects, at a few places that all ranks come to.

    They show that ranks differ also where rank 0 makes its checkpoints alone.
    """

    def __init__(self, folder: RunFolder, rank: int) -> None:
        self._folder, self._rank = folder.state / SUBFOLDER, rank

    def add(self, place: str, values: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):
            samples = {**_read_index(self._folder, self._rank), place: values}
            write_json(self._folder / f"rank{self._rank}.json", samples)

    def differ(self, name: str) -> bool:
        own, first = _read_index(self._folder, self._rank), _read_index(self._folder, 0)
        shared = ((own[place], first[place]) for place in own.keys() & first.keys())
        pairs = [(mine[name], other[name]) for mine, other in shared if name in mine.keys() & other]
        built = own.get("built", {}).get(name)
        # What only rank 0 keeps up, such as the best loss, is of no concern to the others.
        is_idle = all(mine == built for mine, _ in pairs)
        if is_idle:
            return bool(pairs) and built != first.get("built", {}).get(name)
        return any(mine != other for mine, other in pairs)


class SavedObjects:
    """What a checkpoint holds for one rank.

    Attributes:
        index: This rank's, or else rank 0's. It is empty in a checkpoint of version 2.
    """

    def __init__(self, parent: Path, rank: int, world_size: int) -> None:
        self.parent, self.folder = parent, parent / SUBFOLDER
        self._rank, self._world_size = rank, world_size
        self._first, self._own = _read_index(self.folder, 0), _read_index(self.folder, rank)
        self.index = self._own or self._first

    def names(self) -> set[str]:
        suffixes = (*_files.SUFFIXES, _SHARDED)
        stems = (path.stem for path in self.folder.glob("*") if path.suffix in suffixes)
        return {stem for stem in stems if stem.isidentifier()} | set(_objects(self._own))

    def entry(self, name: str) -> dict[str, Any]:
        return _objects(self._own).get(name) or _objects(self._first).get(name, {})

    def check_ranks(self, name: str, *, was_seen_apart: bool) -> None:
        """Refuse a state that is known to differ between ranks, unless each gets its own back."""
        ranks = self._first.get("ranks", self._world_size)
        if ranks != self._world_size and _differs(self.folder, name, range(1, ranks)):
            raise ResumeRefusedError(
                f"Each of the {ranks} ranks has saved its own state of the watched {name!r} in "
                f"{self.parent}, and {self._world_size} cannot go on from those. Resume with "
                f"{ranks} ranks, or with --inexact to give new ranks the state of rank 0."
            )
        if self._own or not self._first or self._rank >= ranks:
            return
        others = self.parent.parent.glob(f"*/{SUBFOLDER}")
        if was_seen_apart or any(_differs(other, name, [self._rank]) for other in others):
            raise ResumeRefusedError(
                f"Rank {self._rank} has its own state of the watched {name!r}, and {self.parent} "
                "has only that of rank 0. Call run.checkpoint() on every rank, and not under "
                "`if run.rank == 0`. To go on with the state of rank 0, resume with --inexact."
            )

    def state(self, name: str, thing: Any) -> Any:
        shared = _objects(self._first).get(name, {}).get("pieces", ())
        pieces = _objects(self._own).get(name, {}).get("pieces", ())
        own = [stem for stem in pieces if stem not in shared]
        is_all_own = any(stem.startswith(f"{name}.") for stem in own)
        stems = own if is_all_own and len(own) == len(pieces) else [name, *own]
        state = None
        for stem in stems:
            if (file := _files.find(self.folder, stem)) is None:
                raise ResumeRefusedError(
                    f"{self.parent} lacks rank {self._rank}'s state of {name!r}: the rank that "
                    "was writing it did not finish. Move the checkpoint away to go on from the "
                    "one before."
                )
            piece = _files.load(file, self._placing(thing, is_own=stem in own or not self._rank))
            if state is None:
                state = piece
            else:
                state.update(piece)
        return state

    def _placing(self, thing: Any, *, is_own: bool) -> Any:
        """Return the `map_location` that puts each tensor back on its own device."""
        # These two copy to their own device, so loading there first would take twice the memory.
        if kind_of(thing) in ("model", "optimizer"):
            return "cpu"

        @functools.cache
        def devices() -> set[str]:
            with contextlib.suppress(Exception):  # It may have no state until it is loaded.
                return {str(tensor.device) for tensor in _files.tensors_in(_files.state_of(thing))}
            return set()

        def place(storage: Any, location: str) -> Any:
            torch, (kind, _, number) = sys.modules["torch"], location.partition(":")
            if kind == "cpu":
                return storage
            live = {device for device in devices() if device.startswith(kind)}
            count = getattr(getattr(torch, kind, None), "device_count", lambda: 1)()
            if len(live) == 1 and location not in live:  # This rank or job has another device.
                location = live.pop()
            elif not count:
                return storage
            elif location not in live and (not is_own or int(number or 0) >= count):
                location = kind  # The current one.
            return torch.serialization.default_restore_location(storage, location)

        return place


def _pieces(name: str, thing: Any, state: Any) -> dict[str, Any]:
    if kind_of(thing) != "model":
        return {name: state}
    names = {key for key, _ in unwrapped(thing).named_buffers(remove_duplicate=False)}
    weights, buffers = state.copy(), {key: state[key] for key in state if key in names}
    for key in buffers:
        del weights[key]
    if hasattr(state, "_metadata"):
        weights._metadata = state._metadata
    return {name: weights, name + _BUFFERS: buffers} if buffers else {name: state}


def _claim(path: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False


def _read_index(folder: Path, rank: int) -> dict[str, Any]:
    path = folder / f"rank{rank}.json"
    return read_json(path) if path.exists() else {}


def _objects(index: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    objects: dict[str, dict[str, Any]] = index.get("objects", {})
    return objects


def _differs(folder: Path, name: str, ranks: Any) -> bool:
    """Buffers do not count: DDP gives every rank those of rank 0."""
    first, *others = (
        _objects(_read_index(folder, rank)).get(name, {}).get("pieces", [])[:1]
        for rank in (0, *ranks)
    )
    return any(pieces and pieces != first for pieces in others)


# Sharded objects. Each of these two is called by all ranks together.


def save_sharded(folder: Path, objects: Mapping[str, Any]) -> list[str]:
    """Save those of the objects that are sharded, and return their names."""
    models = {name: _model_of(thing, objects) for name, thing in objects.items()}
    models = {name: model for name, model in models.items() if is_sharded_model(model)}
    for name, model in models.items():
        thing = objects[name]
        is_new = thing is not model and not thing.state
        state = _sharded_state(thing, model)
        if is_new:  # The library has made up a step, which would change the first real one.
            state["state"] = {}
            thing.state.clear()
        _checkpoint.save(state, checkpoint_id=folder / f"{name}{_SHARDED}")
    return list(models)


def find_sharded(folder: Path, name: str) -> Path | None:
    return path if (path := folder / f"{name}{_SHARDED}").is_dir() else None


def load_sharded(folder: Path, name: str, thing: Any, objects: Mapping[str, Any]) -> bool:
    """Restore a module or an optimizer if it was saved sharded, and tell whether it was."""
    if (path := find_sharded(folder, name)) is None:
        return False
    if (model := _model_of(thing, objects)) is None:
        raise ResumeRefusedError(
            f"{path} is sharded, and is restored through its model. Watch that first, or in the "
            "same call: run.watch(model=model, optimizer=optimizer)."
        )
    state = _sharded_state(thing, model)
    if thing is model:
        _checkpoint.load(state, checkpoint_id=path)
        _state_dict.set_model_state_dict(model, state)
        return True
    # The library makes up state for each parameter, but one that had no gradient has saved none.
    saved = _checkpoint.FileSystemReader(path).read_metadata().state_dict_metadata
    updated = {key.rpartition(".")[0] for key in saved}
    made_up = {
        key: state["state"].pop(key)
        for key, entry in list(state["state"].items())
        if f"state.{key}" not in updated
        and not any(isinstance(value, dict | list) for value in entry.values())
    }
    _checkpoint.load(state, checkpoint_id=path)
    state["state"] |= {key: {**entry, _MADE_UP: True} for key, entry in made_up.items()}
    _state_dict.set_optimizer_state_dict(model, thing, optim_state_dict=state)
    for weight in [weight for weight, entry in thing.state.items() if _MADE_UP in entry]:
        del thing.state[weight]
    return True


def check_sharded(path: Path) -> None:
    """Refuse a folder whose loading would run code: the library unpickles parts of it freely."""
    torch = sys.modules["torch"]
    try:
        with (path / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        for index, place in metadata.storage_data.items():
            if type(metadata.state_dict_metadata[index.fqn]).__name__ != "TensorStorageMetadata":
                with (path / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
    except pickle.UnpicklingError as error:
        raise ToolkitValueError(f"{path} holds more than tensors and plain values.") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and type(vars(sys.modules[module]).get(name)).__name__ == "dtype":
            return super().find_class(module, name)
        is_record = module == "torch.distributed.checkpoint.metadata" and name in _RECORDS
        if is_record or f"{module}.{name}" in _OTHERS_IN_METADATA:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"It names {module}.{name}.")


def _sharded_state(thing: Any, model: Any) -> Any:
    if thing is model:
        return _state_dict.get_model_state_dict(model)
    return _state_dict.get_optimizer_state_dict(model, thing)


def _model_of(thing: Any, objects: Mapping[str, Any]) -> Any:
    """Return a model itself, or the watched one that an optimizer trains; otherwise None."""
    if kind_of(thing) != "optimizer":
        return thing if kind_of(thing) == "model" else None
    trained = set(map(id, weights_of(thing)))
    models = (model for model in objects.values() if kind_of(model) == "model")
    return next((model for model in models if trained <= set(map(id, model.parameters()))), None)
