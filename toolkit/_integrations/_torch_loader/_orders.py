"""An epoch's batches of indices: drawn from the user's sampler, and kept in the run's folder.

A sampler may have any state, and in a replay, which is one process, it would not deal out to ranks
as it did. So a replay, and a resume in mid-epoch, read the order that the run had.
"""

import array
import io
import json
import operator
import random
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import torch

from toolkit._errors import ToolkitValueError
from toolkit._files import write_atomically
from toolkit._integrations._torch_loader._source import derive_seed
from toolkit.runs._api import Attempt

_VERSION = 1
_MOST_BYTES = 256 << 20  # Of one loader's orders, for all ranks together.
_LEAST_EPOCHS = 4
_MOST_EPOCHS = 1000
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Order(NamedTuple):
    """Batch `n` is `indices[bounds[n]:bounds[n + 1]]`, of a dataset with `size` items."""

    indices: Any
    bounds: Any
    size: int
    world_size: int

    @classmethod
    def of(cls, batches: Iterable[list[Any]], size: int, world_size: int) -> "Order | None":
        """Return None if the indices are not whole numbers."""
        indices, bounds = array.array("q"), array.array("q", [0])
        for batch in batches:
            try:
                indices.extend(map(operator.index, batch))
            except TypeError:
                return None
            bounds.append(len(indices))
        return cls(_narrow(indices), _narrow(bounds), size, world_size)

    @property
    def length(self) -> int:
        return len(self.bounds) - 1

    def get(self, number: int) -> list[int] | None:
        if not self.has(number):
            return None
        return list(self.indices[self.bounds[number] : self.bounds[number + 1]].tolist())

    def has(self, number: int) -> bool:
        return number < self.length

    def batches_with(self, index: int) -> list[int]:
        places = np.flatnonzero(self.indices == index)
        return sorted(set((np.searchsorted(self.bounds, places, side="right") - 1).tolist()))


class Records:
    """What a run keeps of one loader. A replay only reads it."""

    def __init__(self, attempt: Attempt, name: str) -> None:
        self._attempt = attempt
        self._folder = attempt.folder.state / "attached" / f"loader-{quote(name, safe='')}"

    def seed(self, proposed: int) -> int:
        """Return the seed that this rank's loader had when it was first attached."""
        path = self._folder / f"rank{self._attempt.rank}" / "seed.json"
        # A rank that joins on a resume must shuffle as rank 0 does.
        fallback = [self._folder / "rank0" / path.name] if self._attempt.resumed_from else []
        for kept in (path, *fallback):
            if kept.exists():
                return int(_checked(json.loads(kept.read_bytes()), kept)["seed"])
        self._write(path, json.dumps({"version": _VERSION, "seed": proposed}).encode())
        return proposed

    def load(self, epoch: int, rank: int) -> Order | None:
        path = self._path(epoch, rank)
        try:
            with np.load(path) as file:
                _checked(file, path)
                return Order(
                    file["indices"], file["bounds"], int(file["size"]), int(file["world_size"])
                )
        except (FileNotFoundError, zipfile.BadZipFile, EOFError):
            return None

    def newest(self, rank: int) -> Order | None:
        epochs = [int(path.stem) for path in self._path(0, rank).parent.glob("[0-9]*.npz")]
        return self.load(max(epochs), rank) if epochs else None

    def save(self, epoch: int, order: Order) -> None:
        content = io.BytesIO()
        np.savez(content, version=_VERSION, **order._asdict())
        self._write(self._path(epoch, self._attempt.rank), content.getvalue())
        affordable = _MOST_BYTES // (content.getbuffer().nbytes * order.world_size)
        outdated = epoch - min(max(affordable, _LEAST_EPOCHS), _MOST_EPOCHS)
        if outdated > 0 and not self._attempt.replaying:
            self._path(outdated, self._attempt.rank).unlink(missing_ok=True)

    def _path(self, epoch: int, rank: int) -> Path:
        return self._folder / f"rank{rank}" / f"{epoch}.npz"

    def _write(self, path: Path, content: bytes) -> None:
        if not self._attempt.replaying:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)


def seed_of(sampler: object) -> int:
    """Sum up how the user has seeded a sampler: through its own generators, or else globally."""
    states = [_state_of(generator) for generator in _generators_of(sampler)]
    return derive_seed(states or torch.initial_seed())


def reseed(sampler: object, seed: int) -> None:
    """Make what a sampler's own generators draw independent of the epochs before."""
    for number, generator in enumerate(_generators_of(sampler)):
        own = derive_seed(seed, number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def _generators_of(sampler: object) -> Iterator[Any]:
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, _GENERATORS) and value is not torch.default_generator:
            yield value
        elif name.endswith("sampler") and value is not sampler:
            yield from _generators_of(value)
        elif name == "dataset":  # Lightning deals a sampler out to ranks as a dataset of indices.
            yield from _generators_of(getattr(value, "__dict__", {}).get("_sampler"))


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)["state"]["key"].tolist()
    return generator.getstate()


def _narrow(numbers: "array.array[int]") -> Any:
    wide = np.asarray(numbers, dtype=np.int64)
    return wide.astype(np.int32) if np.abs(wide).max(initial=0) < 2**31 else wide


def _checked(content: Any, path: Path) -> Any:
    if content["version"] > _VERSION:
        raise ToolkitValueError(f"{path} was written by a newer toolkit. Upgrade it to go on.")
    return content
