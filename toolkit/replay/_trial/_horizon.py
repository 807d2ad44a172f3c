"""When a trial has come to the place of the run's failure, and when it has gone far enough."""

import threading
import time

from toolkit.datasets._api import BatchAddress
from toolkit.replay._experiment import SOON, Experiment, Progress
from toolkit.replay._oracles import Oracle

# A thread that fetches ahead may be this many batches before the loop.
_FETCHED_AHEAD = 64
# A trainer may ask for the next batch before it uses the one that the run has noted.
_HELD_AHEAD = 2
# A NaN in one step's gradients shows in the next step's loss.
_LOGS_BEYOND = 2


class HorizonCheck:
    """`beyond` counts the failing loader's batches since the place was `reached`."""

    def __init__(self, experiment: Experiment, oracle: Oracle | None) -> None:
        position = experiment.horizon.position
        # After a jump the trial's steps are not the run's. Ranks must all end at one batch, also
        # if one has passed over a step.
        self._ignores_steps = experiment.start.last is not None or len(experiment.ranks) > 1
        self._jumps = experiment.start.last is not None
        # After a jump, a loop that accumulates or seldom logs has not yet logged at that batch.
        self._least_logs = int(self._jumps and oracle is not None and oracle.metric is not None)
        self._step = position.step or 0
        self._marks = {loader.loader: loader.address[:2] for loader in position.loaders}
        self._unmet = set(self._marks)
        target = position.batch or next(reversed(position.loaders), None)
        self._target = target.loader if target else None
        self._is_at_mark: dict[str, bool] = {self._target: False} if self._target else {}
        self._others = self._logs = 0
        self._is_threaded = False
        self._is_alone = len(experiment.ranks) == 1
        self.reached = False
        self.beyond = 0
        self.aim_at(experiment)

    def aim_at(self, experiment: Experiment) -> None:
        """Go as far as another experiment of the same route does."""
        _, self._wanted, self._seconds = experiment.horizon
        self._since = time.monotonic()

    @property
    def progress(self) -> Progress:
        return Progress(self.reached, self.beyond, self._is_threaded)

    def is_past_with_batch(
        self, loader: str, address: BatchAddress, resumes: bool, step: int
    ) -> bool:
        """Count a batch that is asked for, and tell whether the trial ends before it."""
        self._is_threaded |= threading.current_thread() is not threading.main_thread()
        # It is on its way, as through the folds or the shards.
        if (loader in self._unmet or loader == self._target) and not self.reached:
            self._unmet.discard(loader)
            self._others = 0
        if loader == self._target:
            self.beyond += self.reached
        else:
            self._others += 1
        # An evaluation passes its mark each time, so the training must be at its own too.
        if loader == self._target or (resumes and loader in self._marks and not self._jumps):
            self._is_at_mark[loader] = address[:2] >= self._marks[loader]
        if not self.reached:
            self._look_around(step)
            return self._jumps and self._others > SOON + _FETCHED_AHEAD
        # Another loader's batch may belong to the failing step, as under `zip`.
        others = self._others - SOON if self._target else self._others
        return self._has_gone_far(max(self.beyond, others), step)

    def is_past_with_log(self, step: int) -> bool:
        """Count a log call, and tell whether the trial ends with it."""
        self._look_around(step)
        self._logs += self.reached
        if self._target is None:
            return step > self._step + self._wanted + _LOGS_BEYOND
        return self._is_threaded and self.reached and self._has_gone_far(self.beyond, step)

    def _look_around(self, step: int) -> None:
        is_due = self._ignores_steps or step >= self._step
        if not self.reached and is_due and all(self._is_at_mark.values()):
            self.reached, self._others, self._since = True, 0, time.monotonic()

    def _has_gone_far(self, batches: int, step: int) -> bool:
        if self._seconds is not None and time.monotonic() - self._since > self._seconds:
            # Ranks have no common clock.
            self._wanted = min(self._wanted, SOON) if self._is_alone else self._wanted
        if self._is_threaded and self._step and not self._ignores_steps:
            return step > self._step + self._wanted
        batches -= _FETCHED_AHEAD * self._is_threaded
        if not self._ignores_steps and step <= self._step:
            batches -= _HELD_AHEAD
        logs = _LOGS_BEYOND if self._wanted else self._least_logs
        awaits_logs = self._step and self._logs < logs
        return batches > self._wanted + (SOON if awaits_logs else 0)
