"""Running a program as a trial: it is put back where the run was, and nothing is recorded."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from toolkit._confinement import require_confined
from toolkit._errors import ToolkitError, contextmanager
from toolkit.datasets._api import BatchAddress, LoaderHandle, SequenceAddress
from toolkit.runs._live._lifecycle import activated
from toolkit.runs._live._metrics_queue import MetricsQueue
from toolkit.runs._live._run import Parts, Run
from toolkit.runs._participants._continuity import Continuity, Seeding
from toolkit.runs._participants._loaders import Loaders
from toolkit.runs._participants._observer import Updates
from toolkit.runs._participants._outputs import hide_outputs
from toolkit.runs._participants._participant import Attempt, Participant
from toolkit.runs._participants._progress import StepTimer
from toolkit.runs._participants._snapshots import FirstDraws, FromSnapshot
from toolkit.runs._participants._steps import Steps
from toolkit.runs._participants._watched._watched import Watched, saved_at_failure
from toolkit.runs._store._checkpoints import checkpoints_after, read_checkpoint
from toolkit.runs._store._folder import RunFolder, discard


class TrialParticipant(Participant):
    """A participant of a trial, which may also steer its loaders. It has `attempt` from `start` on.

    It hears no checkpoint and no end, since a trial has neither.
    """

    def __init__(self) -> None:
        pass

    def prepare(self, loader: str, skipped: Sequence[str]) -> Collection[str]:
        """A loader is made, of which the run leaves out `skipped`. Return more to leave out."""
        return ()

    def restored(self, loader: str, handle: LoaderHandle) -> None:
        """That loader is now where the checkpoint had it."""

    def refused(self, error: ToolkitError) -> None:
        """That loader could not be put back. If this returns, the program gets the error."""

    def iteration_starts(self, loader: str, handle: LoaderHandle) -> None:
        """The program has called `iter`. `handle.go_to` still takes effect."""

    def revise(
        self, loader: str, handle: LoaderHandle, address: BatchAddress
    ) -> list[SequenceAddress] | None:
        """The loop asks for a batch. Return its sequences, or None to leave it as it is."""
        return None

    def excused(self, may_take_long: bool) -> None:
        """A first batch, an evaluation or a checkpoint has begun or ended. It starts as True."""


@contextmanager
def as_trial(
    folder: RunFolder,
    probes: Sequence[TrialParticipant],
    *,
    checkpoint: str | None,
    rank: int = 0,
    world_size: int = 1,
    has_peers: bool = False,
    from_failure: bool = False,
    fast_forwards: bool = False,
) -> Iterator[Run]:
    """Run the block as a trial of the run in `folder`. The process must be confined.

    Args:
        probes: They hear each event after the run's own participants.
        checkpoint: The name of the one to begin at; None for the run's start.
        rank: Whose batches and state it gets, of `world_size` ranks.
        has_peers: The other ranks are running too. Otherwise the program is told that it is alone.
        from_failure: Begin with the watched objects and the generators saved at the failure.
        fast_forwards: It is a snapshot, to be loaded when the loop has come to its step.
    """
    require_confined()
    start = read_checkpoint(folder.checkpoints / checkpoint) if checkpoint else None
    # A program may look for its newest checkpoint by itself. These did not exist yet.
    for later in checkpoints_after(folder, start):
        discard(later)
    record = replace(folder.read(), inexact=True)
    attempt = Attempt(folder, record, start, rank, world_size if has_peers else 1)
    if fast_forwards:
        attempt.step, attempt.is_fast_forwarding = 0, True
    watched, continuity = Watched(attempt), Continuity(attempt)
    loaders = _SteeredLoaders(attempt, continuity, probes, world_size)
    metrics = MetricsQueue(attempt, waits=True)
    if record.observed:
        if start is None or "file" not in start.state:  # That is a Trainer's own checkpoint.
            hide_outputs(folder)
        steps = Steps(attempt, metrics.add)
        timer = StepTimer(attempt, steps.models)
        attempt.join(FirstDraws(attempt), steps, FromSnapshot(attempt, steps))
    else:
        timer = StepTimer(attempt)
        attempt.join(Seeding(attempt, records=False))
    if from_failure and (saved := saved_at_failure(folder, rank)):
        watched.source, state = saved
        attempt.step = state["step"]
        continuity.restore_at_next_batch(state["random"])

    def tell_of_excuse() -> None:
        for probe in probes:
            probe.excused(timer.is_excused)

    timer.on_change = tell_of_excuse
    for probe in probes:
        probe.attempt = attempt
    attempt.join(loaders, continuity, watched, timer, Updates(attempt), *probes)
    run = Run(attempt, Parts(metrics, watched, timer, loaders), replaying=True)
    with activated(run), contextlib.closing(attempt):
        attempt.tell("start")
        yield run


class _SteeredLoaders(Loaders):
    is_steered = True

    def __init__(
        self,
        attempt: Attempt,
        continuity: Continuity,
        probes: Sequence[TrialParticipant],
        world_size: int,
    ) -> None:
        super().__init__(attempt, continuity, None)
        self._probes, self._world_size = probes, world_size
        self._is_peeking = False

    def adopt(self, handle: LoaderHandle) -> None:
        if handle in self.names:
            return
        try:
            super().adopt(handle)
        except ToolkitError as error:
            for probe in self._probes:
                probe.refused(error)
            raise
        for probe in self._probes:
            probe.restored(self.names[handle], handle)

    def prepare(self, name: str, handle: LoaderHandle) -> None:
        handle.replay_as(self.attempt.rank, self._world_size)
        skipped = self.skipped(name, handle, records=False)
        if tags := set(skipped).union(*(probe.prepare(name, skipped) for probe in self._probes)):
            handle.leave_out(tags)

    def iteration_starts(self, handle: LoaderHandle) -> None:
        super().iteration_starts(handle)
        for probe in self._probes:
            probe.iteration_starts(self.names[handle], handle)

    def revise(self, handle: LoaderHandle, address: BatchAddress) -> list[SequenceAddress] | None:
        if self._is_peeking:  # It is not the loop's batch, and is edited when the loop asks for it.
            return None
        answers = [probe.revise(self.names[handle], handle, address) for probe in self._probes]
        return next((answer for answer in answers if answer is not None), None)

    @contextmanager
    def peeking(
        self, handle: LoaderHandle, address: BatchAddress, tags: Callable[[], Sequence[str]]
    ) -> Iterator[None]:
        self._is_peeking = True
        try:
            yield
        finally:
            self._is_peeking = False
