"""A run is a list of participants, which all hear the same few events."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._run_record import RunRecord, Status
from toolkit.datasets._api import BatchAddress, Stage
from toolkit.diagnostics import Report
from toolkit.runs._participants._program import Program
from toolkit.runs._store._checkpoints import Checkpoint
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._metrics import Row
from toolkit.runs._store._positions import LoaderPosition


class BatchEvent(NamedTuple):
    """A loader has moved. `resumes` is False for one that starts afresh in each iteration."""

    loader: str
    address: BatchAddress
    stage: Stage
    tags: Callable[[], Sequence[str]]
    resumes: bool


class MetricsEvent(NamedTuple):
    """One `log` call, and where the loaders were at it, the most recently moved last.

    Values that are on a GPU are heard when they arrive: a few steps later, but in order, and before
    any checkpoint and the end.
    """

    step: int
    row: Row
    loaders: Sequence[LoaderPosition]
    time: float


@dataclass(frozen=True)
class CheckpointEvent:
    """The user's files are written, and the checkpoint is about to be committed.

    Attributes:
        title: The name of its folder.
        files: The draft to add files to; None on a rank whose files are not kept.
        state: JSON values to add to. Rank 0's come back as `Attempt.resumed_from.state`.
        later: Jobs to add to, which are done behind the loop; None if all must be done now.
    """

    title: str
    files: Path | None
    state: dict[str, Any]
    later: list[Callable[[], None]] | None = None


@dataclass
class EndEvent:
    """How an attempt ends. `CrashReport` fills in `report`.

    Attributes:
        is_fatal: The error will end the process.
        is_abrupt: It was ended in the middle of a step, by a stall or a stop. The event may then
            come on another thread, with only seconds left, and a device may be hung.
        is_refused: The resume was refused, and the folder is about to be put back. The status is
            that of the attempt before.
    """

    status: Status
    error: BaseException | None = None
    is_fatal: bool = False
    report: Report | None = None
    is_abrupt: bool = False
    is_refused: bool = False


@dataclass(eq=False)
class Attempt:
    """One process's share of a run, from a start or a resume to its end, or of a trial.

    It holds the facts that the participants share, and tells them of each event.

    Attributes:
        folder: The run's real folder.
        record: Its `run.json`, as it was at the start.
        resumed_from: The checkpoint that this attempt began at.
        part: As in `Command`, if an earlier part of the program has begun the attempt.
        step: The last logged step.
        thread: The one that took it, in an observed program.
        backward_passes: How many such a program has made.
        watched: The objects of `run.watch`, by name.
        positions: Where each loader is, the most recently moved last.
        reads_checkpoints: Whether the program has read `run.last_checkpoint`.
        has_trainer: Whether a Trainer is attached, which saves, loads and counts for itself.
        is_fast_forwarding: Whether a trial's program is on its way to `resumed_from`, a snapshot.
        end: How it has ended, once it has.
        joined, listeners: Those of each event in order, and those of them that are not muted.
    """

    folder: RunFolder
    record: RunRecord
    resumed_from: Checkpoint | None = None
    rank: int = 0
    world_size: int = 1
    process: int = field(default_factory=os.getpid)
    part: str = ""

    def __post_init__(self) -> None:
        self.step = self.resumed_from.step if self.resumed_from else 0
        self.thread: int | None = None
        self.backward_passes = 0
        self.watched: dict[str, Any] = {}
        self.positions: dict[str, LoaderPosition] = {}
        self.reads_checkpoints = self.has_trainer = self.is_fast_forwarding = False
        self.end: EndEvent | None = None
        self.listeners: dict[str, Sequence[Callable[..., None]]] = defaultdict(tuple)
        self.joined: defaultdict[str, list[Callable[..., None]]] = defaultdict(list)
        self._muted: set[Callable[..., None]] = set()

    @functools.cached_property
    def program(self) -> Program:
        """The user's loops. `Loaders` first asks at the start, which tells those around the run."""
        return Program()

    def join(self, *participants: "Participant", first: bool = False) -> None:
        """Add them to the list, also while the run goes on. They hear the events they override."""
        for event, ignoring in vars(Participant).items():
            if not event.startswith("_"):
                methods = [getattr(participant, event) for participant in participants]
                joined = self.joined[event]
                at = 0 if first else len(joined)
                joined[at:at] = [one for one in methods if one.__func__ is not ignoring]
                self._list(event)

    def mute(self, method: Callable[..., None], is_muted: bool = True) -> None:
        """Spare a participant an event that it has no use for just now.

        After a step the processor's caches are cold, and each call costs some microseconds. A muted
        `batch` still hears of a pass's start and end, and when another loader has its turn.
        """
        if is_muted != (method in self._muted):
            self._muted ^= {method}
            self._list(method.__name__)

    def _list(self, event: str) -> None:
        self.listeners[event] = [one for one in self.joined[event] if one not in self._muted]

    def tell(self, event: str, *details: object) -> None:
        for hear in self.listeners[event]:
            hear(*details)

    def overrides_since_checkpoint(self) -> list[str]:
        checkpoint, attempts = self.resumed_from, self.record.attempts
        later = [one for one in attempts if checkpoint and one.started > checkpoint.time]
        return [override for one in later for override in one.overrides]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for close in self.listeners["close"]:
                stack.callback(close)


class Participant:
    """Override the events that matter. Each is heard on every rank, in the order of the list.

    A participant does not know which list it is in. It is given what it needs when it is made.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def start(self) -> None:
        """The folder is open and all participants are made; the user's code is about to run."""

    def batch(self, event: BatchEvent) -> None:
        """Heard twice for each batch, so it must be quick."""

    def update(self, optimizer: Any) -> None:
        """A PyTorch optimizer has taken a step. A compiled one is not heard."""

    def logged(self) -> None:
        """The program has called `run.log`. Unlike `metrics`, this is always heard at once."""

    def metrics(self, event: MetricsEvent) -> None:
        """A logged row's numbers are here."""

    def watch(self) -> None:
        """`run.watch` has added to `Attempt.watched`, and has restored what it added."""

    def checkpoint_read(self) -> None:
        """The program has read `run.last_checkpoint`, to load from it."""

    def checkpoint(self, event: CheckpointEvent) -> None:
        """Save state, and make sure that all that was heard so far is safe."""

    def finishing(self) -> None:
        """The program has come to its end without an error. One that is raised here counts."""

    def end(self, event: EndEvent) -> None:
        """The run is over in this process. An error here is printed, and changes nothing else."""

    def close(self) -> None:
        """Undo hooks and patches. It is heard last, however the run has ended."""
