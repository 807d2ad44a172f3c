"""When a trial has come to the place of the run's failure, and when it has gone far enough."""

import threading

from toolkit.datasets._api import BatchAddress
from toolkit.runs._replay._plan import Trial

# A thread that fetches ahead may be this many batches before the loop.
_FETCHED_AHEAD = 64
# A trainer may ask for the next batch before it uses the one that the run has noted.
_HELD_AHEAD = 2
# How many batches a trial waits for a log call, or gives to loaders that are not the failing one.
_PATIENCE = 32
# A NaN in one step's gradients shows in the next step's loss.
_LOGS_BEYOND = 2


class Horizon:
    def __init__(self, trial: Trial) -> None:
        position, self._jumps = trial.route.position, trial.route.last is not None
        self._wanted = trial.beyond
        self._step = position.step or 0
        self._marks = {loader.loader: loader.address[:2] for loader in position.loaders}
        target = position.batch or next(reversed(position.loaders), None)
        self._target = target and target.loader
        # An evaluation passes its mark each time, so it counts only once training is at its own.
        self._awaited = {self._target} if self._jumps or not target else set(self._marks)
        self._at: dict[str, tuple[int, int]] = {}
        self.reached = False
        self.beyond = 0
        self._others = self._logs = 0
        self._is_threaded = False

    def is_past_with_batch(
        self, loader: str, address: BatchAddress, resumes: bool, step: int
    ) -> bool:
        """Count a batch that is asked for, and tell whether the trial ends before it."""
        self._is_threaded |= threading.current_thread() is not threading.main_thread()
        if loader == self._target and self.reached:
            self.beyond += 1
        elif loader != self._target:
            self._others += 1
        self._at[loader] = address[:2]
        if not resumes and loader != self._target:
            self._awaited.discard(loader)
        if self._target is None:
            return step >= self._step and self._has_gone_far(self._others, step)
        if not self.reached:
            if all(self._is_at_mark(name) for name in self._awaited if name):
                self.reached, self._others = True, 0
            return self._jumps and self._others > _PATIENCE + _FETCHED_AHEAD
        # Another loader's batch may belong to the failing step, as under `zip`.
        return self._has_gone_far(max(self.beyond, self._others - _PATIENCE), step)

    def is_past_with_log(self, step: int) -> bool:
        """Count a log call that did not fail, and tell whether the trial ends with it."""
        if self._target is None:
            self.reached = step >= self._step
            return step > self._step + self._wanted + _LOGS_BEYOND
        self._logs += self.reached
        return self._is_threaded and self.reached and self._has_gone_far(self.beyond, step)

    def _is_at_mark(self, loader: str) -> bool:
        return loader in self._at and self._at[loader] >= self._marks[loader]

    def _has_gone_far(self, batches: int, step: int) -> bool:
        if self._is_threaded and self._step and not self._jumps:
            return step > self._step + self._wanted
        batches -= _FETCHED_AHEAD * self._is_threaded
        if not self._jumps and step <= self._step:
            batches -= _HELD_AHEAD
        owes_logs = self._wanted and self._step and self._logs < _LOGS_BEYOND
        return batches > self._wanted + (_PATIENCE if owes_logs else 0)
