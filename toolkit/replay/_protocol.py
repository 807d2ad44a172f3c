"""What passes between the lab and a trial's process: a request, and notes of all that happens."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.datasets._api import SequenceAddress
from toolkit.replay._experiment import Experiment, Trace
from toolkit.replay._oracles import Oracle

# Names the trial's folder to ranks, which have no pipes to the lab.
WORKSPACE_VARIABLE = "TOOLKIT_TRIAL"

# By loader, address and tag, the lengths of sequences that had to be read to learn them.
Lengths = dict[tuple[str, SequenceAddress, str], tuple[int, ...]]


class TrialRequest(NamedTuple):
    """One trial.

    Attributes:
        loss: The metric that the trace records.
        lengths: What earlier trials have measured.
        fork_at: The batch before which the trial stays, as the server for later ones.
        are_many: More trials follow, so it pays for a server to import what this one does.
    """

    experiment: Experiment
    oracle: Oracle | None
    loss: str | None
    world_size: int
    lengths: Lengths
    are_many: bool
    fork_at: int | None = None

    def save(self, workspace: Path) -> None:
        (workspace / "request").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(workspace: Path) -> "TrialRequest":
        request: TrialRequest = pickle.loads((workspace / "request").read_bytes())
        return request


class Notes:
    """Fields of a `Heard` or of its trace, written at once, since a trial may be killed."""

    def __init__(self) -> None:
        self._written: list[bytes] = []
        self._descriptor = -1

    def open(self, workspace: Path, rank: int) -> None:
        """A fork goes on from what its server had noted."""
        if not (path := workspace / f"notes{rank}").exists():
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.write(self._descriptor, b"".join(self._written))

    def set(self, name: str, value: Any) -> None:
        self._write((name, value))

    def put(self, name: str, key: Any, value: Any) -> None:
        self._write((name, key, value))

    def _write(self, note: tuple[Any, ...]) -> None:
        self._written.append(pickle.dumps(note))
        os.write(self._descriptor, self._written[-1])


@dataclass
class Heard:
    """What one rank of a trial has noted so far.

    Attributes:
        process: Its process; 0 until the program has been rebuilt.
        server: The process that has stayed at `fork_at`, and `forked` when the trial left it.
        is_over: It has ended by itself, and not by a signal.
        may_take_long: It is in a first batch, an evaluation or a checkpoint just now.
    """

    path: Path
    trace: Trace = field(default_factory=Trace)
    process: int = 0
    server: int = 0
    forked: float | None = None
    is_over: bool = False
    may_take_long: bool = True
    lengths: Lengths = field(default_factory=dict)
    _offset: int = 0

    def catch_up(self) -> bool:
        """Read the new notes, and tell whether there were any."""
        before = self._offset
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            file.seek(before)
            while True:
                try:
                    name, *key, value = pickle.load(file)
                except (EOFError, pickle.UnpicklingError):
                    return self._offset > before
                self._offset = file.tell()
                owner = self if hasattr(self, name) else self.trace
                if key:
                    getattr(owner, name)[key[0]] = value
                else:
                    setattr(owner, name, value)
