"""What is known of a failure before any trial, and the routes to it, from cheap to faithful."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from toolkit._run_record import RunRecord
from toolkit.replay._experiment import SOON, Experiment, Horizon, Start, Trace
from toolkit.replay._oracles import COLLECTIVE, STALL, Oracle, Spikes
from toolkit.runs._api import RankPosition, format_number

# A replay widens by itself to what took the run this long. Finding a cause takes dozens of trials,
# so for that it widens less.
AFFORDABLE_SECONDS = 300
_AFFORDABLE_FOR_A_CAUSE = 60
_FAST_FORWARD_SECONDS = 600
_MOST_OTHER_RANKS = 64
# A loss has diverged if its last values are this many times beyond all that it had in calm times.
_GROWN = 4
_LEAST_ROWS = 3
_COMPARED_STEPS, _SHARE_OF_NOISE = 8, 0.1


class Growth(NamedTuple):
    """From `step` on the loss rose from `before` to `after`. Above `limit` it has diverged."""

    metric: str
    step: int
    before: float
    after: float
    limit: float

    def __str__(self) -> str:
        values = f"from {format_number(self.before)} to {format_number(self.after)}"
        return f"{self.metric} grew from step {self.step} on, {values}"


@dataclass(frozen=True)
class Case:
    """How one rank of a run failed, and where.

    Attributes:
        starts: The checkpoints before the failure, the newest first, and then None for the run's
            start. Each has the seconds that the run took from there.
        batches_ahead: How far past the position the cause may lie.
        loss: The name of the training loss, and `losses` its values up to the failure, by step.
        has_saved_state: The watched objects were saved at the failure.
        is_edited: The user's source files are no longer those that the run had. None if the run
            has not kept them all, and those that it has are the same.
        can_start_all: This machine, or the allocation that it is in, has room for all the ranks.
        has_no_limit: The user has asked for every batch, whatever that costs.
        snapshots: Those of `starts` that lack the program's own variables, each with whether it is
            of a later phase, to which only a fast-forward leads.
        is_observed: The run is of an unchanged program, by `toolkit run --`.
    """

    oracle: Oracle
    headline: str
    position: RankPosition
    starts: Mapping[str | None, float]
    rank: int = 0
    world_size: int = 1
    batches_ahead: int = 0
    loss: str | None = None
    losses: Mapping[int, float] = field(default_factory=dict)
    has_saved_state: bool = False
    is_edited: bool | None = False
    can_start_all: bool = True
    has_no_limit: bool = False
    snapshots: Mapping[str | None, bool] = field(default_factory=dict)
    is_observed: bool = False

    @property
    def exact(self) -> Experiment:
        """Every batch since the last checkpoint before the failure."""
        horizon = Horizon(self.position, self.batches_ahead)
        return Experiment(self.start_at(next(iter(self.starts))), horizon, (self.rank,))

    def start_at(self, name: str | None, *, fast_forwards: bool = False) -> Start:
        if name not in self.snapshots or not (fast_forwards or self.snapshots[name]):
            return Start(name)
        return Start(name, fast_forward=math.inf if self.has_no_limit else _FAST_FORWARD_SECONDS)

    def jump(self, last: int) -> Experiment:
        """The last batches, from the newest state that a program can take up at once."""
        name = next(name for name in self.starts if not self.snapshots.get(name))
        return self.exact.at(Start(name, last))

    @property
    def whole(self) -> Experiment:
        """Every batch since the last state that holds all of the program's."""
        return self.exact.at(Start(next(one for one in self.starts if one not in self.snapshots)))

    def is_faithful(self, route: Experiment, trace: Trace) -> bool:
        """Tell whether a trial has taken the run's own steps, with all of its state."""
        start = route.start
        if start.last is not None or start.checkpoint not in self.snapshots:
            return start.last is None
        return bool(start.fast_forward and self.has_runs_losses(trace))

    def has_runs_losses(self, trace: Trace) -> bool | None:
        """Compare a trial's first steps with the run's; None if they have none in common."""
        run = {step: value for step, value in self.losses.items() if math.isfinite(value)}
        steps = [step for step in trace.losses if step in run and step - 1 in run][:_COMPARED_STEPS]
        if not steps:
            return None
        # Medians, since a batch that was fetched ahead of a snapshot may be another.
        apart = statistics.median(abs(trace.losses[step] - run[step]) for step in steps)
        # With another batch, a loss would be about as far from the run's as the one before is.
        noise = statistics.median(abs(run[step] - run[step - 1]) for step in steps)
        return apart <= _SHARE_OF_NOISE * noise

    @property
    def is_in_untagged_item(self) -> bool:
        """Whether it failed in reading what had no tag yet, so that no trial could swap that."""
        batch = self.position.batch
        if batch is not None and batch.stage == "fetching":
            return not batch.tags
        return self.batches_ahead > 0

    @cached_property
    def growth(self) -> Growth | None:
        curve = {step: value for step, value in self.losses.items() if math.isfinite(value)}
        if self.loss is None or len(curve) <= _LEAST_ROWS or isinstance(self.oracle, Spikes):
            return None
        steps, values = list(curve), np.array(list(curve.values()))
        # Medians of blocks, so that one lucky batch does not pass for the level that the loss had.
        size = max(1, min(25, len(values) // 10))
        level = np.median(values[: len(values) // size * size].reshape(-1, size), axis=1).min()
        # A loss near zero is measured by its early swings, not by its level.
        early = np.abs(values[: max(1, len(values) // 8)])
        limit = max(level + _GROWN * abs(level), _GROWN * float(np.quantile(early, 0.9)))
        if values[-_LEAST_ROWS:].min() <= limit or limit <= 0:
            return None
        calm = int(np.flatnonzero(values <= max(level + abs(level), values.min()))[-1])
        return Growth(self.loss, steps[calm + 1], values[calm], values[-1], limit)

    def is_affordable(self, route: Experiment, seconds: float = AFFORDABLE_SECONDS) -> bool:
        start = route.start
        exact = self.exact.start.checkpoint, self.whole.start.checkpoint
        is_asked_for = self.has_no_limit and start.checkpoint in exact
        return start.last is not None or is_asked_for or self.starts[start.checkpoint] <= seconds

    def routes(self, last: int | None = None) -> Iterator[Experiment]:
        """Yield all that can be afforded, in the order in which they are tried."""
        alone = [*self._jumps(last), self.exact, *self.of_other_ranks(), *self._earlier()]
        forward = self.exact.at(self.start_at(self.exact.start.checkpoint, fast_forwards=True))
        if forward not in alone and self.starts[self.whole.start.checkpoint] > AFFORDABLE_SECONDS:
            alone.insert(alone.index(self.whole), forward)
        together = [self.with_all_ranks(route) for route in alone if route.ranks == (self.rank,)]
        together = [route for route in together if not route.start.from_failure]
        if self.world_size == 1 or not self.can_start_all:
            together = []
        is_collective = self.oracle.signature == COLLECTIVE
        ordered = [*together, *alone] if is_collective else [*alone, *together]
        return filter(self.is_affordable, ordered)

    def wider_than(self, route: Experiment) -> list[Experiment]:
        """List the routes that see more of the run's history, the widest first."""
        names = [*self.starts]
        own = names.index(route.start.checkpoint) + (route.start.last is None)
        chosen = [one.start.checkpoint for one in [self.exact, *self._earlier()]]
        starts = (self.start_at(n, fast_forwards=route.start.fast_forward > 0) for n in chosen)
        wider = [route.at(start) for start in starts if names.index(start.checkpoint) >= own]
        most = math.inf if self.has_no_limit else _AFFORDABLE_FOR_A_CAUSE
        wider = [one for one in wider if self.is_affordable(one, most)]
        if not wider and (route.start.last or SOON) < SOON:
            return [route.at(Start(route.start.checkpoint, SOON))]
        return wider[::-1]

    def of_other_ranks(self, route: Experiment | None = None) -> list[Experiment]:
        """One rank's batch reaches all ranks through the gradients."""
        route = route or self.exact
        ranks = [rank for rank in range(self.world_size) if rank not in route.ranks]
        start = route.start._replace(from_failure=False)
        if start.last is None and not self.is_affordable(
            route, AFFORDABLE_SECONDS / self.world_size
        ):
            start = self.jump(SOON).start if start.fast_forward else start._replace(last=SOON)
        return [
            replace(route.at(start, as_rank(route.horizon.position, rank)), ranks=(rank,))
            for rank in ranks[:_MOST_OTHER_RANKS]
            if start.last is None or not isinstance(self.oracle, Spikes)
        ]

    def with_all_ranks(self, route: Experiment) -> Experiment:
        return replace(route, ranks=tuple(range(self.world_size)))

    def describe(self, route: Experiment) -> str:
        start, position = route.start, route.horizon.position
        origin = f"checkpoint {start.checkpoint}" if start.checkpoint else "the start"
        together = f", with all {self.world_size} ranks" if len(route.ranks) > 1 else ""
        if start.last is None:
            rank = f" of rank {route.ranks[0]}" if self.world_size > len(route.ranks) else ""
            if start.fast_forward:
                together += ", after running the loop up to there without training"
            return f"every batch{rank} since {origin}{together}"
        earlier = f" and up to {start.last - 1} before it" if start.last > 1 else ""
        state = "saved at the failure" if start.from_failure else f"at {origin}"
        return (
            f"{position.batch or position.loaders[-1]}{earlier}, with the state {state}{together}"
        )

    def _jumps(self, last: int | None) -> Iterator[Experiment]:
        exact, marks = self.exact, self.position.loaders
        is_affordable, name = self.is_affordable(exact), exact.start.checkpoint
        # With other weights, the loss has another level.
        if self.has_no_limit or not marks or isinstance(self.oracle, Spikes):
            return
        is_first = name is None and all(mark.address[:2] < (1, 2) for mark in marks)
        if not last and (is_first or (self.position.batch is None and is_affordable)):
            return
        # The batch before a hang takes the time that any first batch does.
        count = last or (2 if self.oracle.signature == STALL else 1)
        # The state at the failure holds what the old code did, and no resume begins there.
        if count == 1 and self.has_saved_state and not self.is_edited:
            yield exact.at(Start(name, 1, from_failure=True))
        yield self.jump(count)
        if not is_affordable and count < SOON:
            yield self.jump(SOON)

    def _earlier(self) -> list[Experiment]:
        """The harm may be in the checkpoint: try the one before, the oldest, and the start."""
        names = [*self.starts][1:]
        chosen = {*names[:1], *names[-2:], self.whole.start.checkpoint}
        return [self.exact.at(self.start_at(name)) for name in names if name in chosen]


def as_rank(position: RankPosition, rank: int) -> RankPosition:
    marks = (
        mark._replace(address=mark.address._replace(rank=rank), tags=None)
        if mark.address.world_size > 1
        else mark
        for mark in position.loaders
    )
    return position._replace(loaders=tuple(marks))


def ranks_at(position: RankPosition, record: RunRecord) -> int:
    """A NaN may be from before a resume on another number of ranks."""
    size = max((mark.address.world_size for mark in position.loaders), default=1)
    return size if size > 1 else record.latest.world_size
