"""Where a rank stood when it was last looked at."""

import contextlib
import json
import os
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from toolkit._files import write_atomically
from toolkit.diagnostics._api import library_of
from toolkit.runs._store._folder import RunFolder

Occasion = Literal["look", "stall", "stop", "crash"]

_LEAST_STILL_SECONDS = 1.0
_LEAST_STILL_STEPS = 5
# The calls in which a rank waits for others, by the end of the file's path.
_WAITING_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/_functional_collectives.py",
    "torch/nn/parallel/distributed.py",
    "torch/autograd/graph.py",  # Gradients are exchanged inside the backward pass.
    "torch/autograd/__init__.py",
    "jax/experimental/multihost_utils.py",
)
_WAITING_FUNCTIONS = {("_checkpoints.py", "_meet"), ("_stopping.py", "_wait_for")}


class StackLine(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        place = f"{PurePath(self.file).name}:{self.line} in {self.function}"
        return f"{place}: {self.source}" if self.source else place


class Collective(NamedTuple):
    """One entry of PyTorch's flight recorder. `number` counts the calls in its process group."""

    group: str
    number: int
    name: str
    inputs: str


class Sighting(NamedTuple):
    """`stack` is that of the thread which runs the loop, outermost first.

    Attributes:
        idle: The seconds since the rank's last progress.
        usual: The mean seconds between two signs of progress until then.
        collectives: The last few of each process group, where PyTorch has recorded them.
    """

    occasion: Occasion
    time: float
    idle: float
    usual: float
    step: int
    stack: list[StackLine]
    collectives: list[Collective]

    @property
    def stood_still(self) -> bool:
        least = max(_LEAST_STILL_SECONDS, _LEAST_STILL_STEPS * self.usual)
        return self.occasion == "stall" or self.idle > least

    @property
    def own_line(self) -> StackLine | None:
        """The innermost line of the user's own code, or else the innermost."""
        own = [line for line in self.stack if not library_of(line.file)]
        return next(reversed(own or self.stack), None)


def is_waiting(stack: list[StackLine]) -> bool:
    """Tell whether the stack ends in a call that returns only when other ranks make it too."""
    return any(
        line.file.endswith(_WAITING_FILES)
        or (PurePath(line.file).name, line.function) in _WAITING_FUNCTIONS
        for line in stack[-1:]
    )


def save_sighting(folder: RunFolder, rank: int, sighting: Sighting) -> None:
    with contextlib.suppress(OSError):
        _path(folder, rank).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_path(folder, rank), json.dumps(sighting))


def forget_sighting(folder: RunFolder, rank: int) -> None:
    with contextlib.suppress(OSError):
        _path(folder, rank).unlink()


def read_sighting(folder: RunFolder, rank: int) -> Sighting | None:
    try:
        found = Sighting(*json.loads(_path(folder, rank).read_bytes()))
    except (OSError, ValueError):
        return None
    return found._replace(
        stack=[StackLine(*line) for line in found.stack],
        collectives=[Collective(*entry) for entry in found.collectives],
    )


def sighting_versions(folder: RunFolder) -> dict[str, int]:
    """Return something that changes for each sighting that is written anew."""
    with contextlib.suppress(OSError), os.scandir(_path(folder, 0).parent) as files:
        return {file.name: file.inode() for file in files if file.name.endswith(".json")}
    return {}


def _path(folder: RunFolder, rank: int) -> Path:
    return folder.live / "stacks" / f"rank{rank}.json"
