"""Stopping on request: at a point from which a resume is exact, and in one step on all ranks.

Until a request comes, a step only counts itself. Then each rank votes with its count, and they stop
once they are past the highest vote. A rank that is past its own waits for the other votes; those of
ranks that stand in a collective are cast by their watchdogs. So none runs past the agreed step.
"""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit._libraries import library_of
from toolkit.runs._participants._loops._variables import turns_of
from toolkit.runs._participants._observer import Updates, holds_gradients
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    Participant,
)
from toolkit.runs._store import _notices
from toolkit.runs._store._checkpoints import own_files

STOPPED = 128 + signal.SIGTERM

_VOTE_SECONDS = 20
_TURNS_AWAITED = 100  # Of an inner loop, for its end.
_FINISHED = "finished"


def seconds_from_environment(name: str) -> float:
    text = os.getenv(name) or "60"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ToolkitValueError(f"{name} must be a number of seconds; found {text!r}.")


class Stopped(SystemExit):
    """Leaves the program after the stop's checkpoint. `except Exception` does not catch it."""

    def __init__(self) -> None:
        super().__init__(STOPPED)


class Stopping(Participant):
    """`save` writes a checkpoint on all ranks. `prepare` is called when the loop can first stop.

    Attributes:
        is_asked: Whether this rank knows of a request.
        is_told: Whether the program has been told of it, or been stopped.
        is_hopeless: Whether the ranks have failed to agree.
        has_own_handler: Whether the program handles SIGTERM, as of its end.
        saves_watched: False for a trainer, which chooses the moment to save by itself.
        is_passive: The program knows nothing of the run, so a signal must do what it does alone.
    """

    save: Callable[[], None]
    prepare: Callable[[], None]
    is_saving: Callable[[], bool]  # Whether a checkpoint is being written behind the loop.

    def __init__(self, attempt: Attempt, updates: Updates) -> None:
        super().__init__(attempt)
        self.is_asked = self.is_told = self.is_hopeless = self.is_passive = False
        self.saves_watched, self.has_own_handler = True, False
        self._updates, self._points = updates, _SafePoints(updates)
        self._thread = threading.get_ident()
        # Batches that are dealt out to all ranks, other batches, and reads of `run.stopping`.
        self._dealt_batches = self._batches = self._readings = 0
        self._is_saved = self._had_its_turn = self._awaits_turn = False
        self._has_own_files: bool | None = None
        self._votes = _notices.Barrier(attempt.folder, "votes")
        self._voting = threading.Lock()
        self._vote: tuple[int, ...] | None = None
        self._agreed: tuple[float, ...] | None = None
        if attempt.resumed_from is not None:
            self._has_own_files = bool(own_files(attempt.resumed_from.path))

    @property
    def moment(self) -> str:
        """What is the same on all ranks at one place in the program. Steps need not be."""
        updates = self.attempt.step if self.is_passive else self._updates.count
        return f"update{updates}" if updates else f"batch{self._dealt_batches}"

    @property
    def can_stop(self) -> bool:
        """Whether waiting for the loop could save any of its work."""
        return not self.is_hopeless and (self._readings > 0 or self._can_save)

    @property
    def lacks_own_files(self) -> bool:
        """Whether a checkpoint of only the watched objects could break the program's resume."""
        may_load = self.attempt.reads_checkpoints and self._has_own_files is not False
        return bool(self.attempt.watched) and may_load

    def watch(self) -> None:
        if self.attempt.watched:
            self.prepare()

    def read(self) -> bool:
        """Answer `run.stopping`."""
        self._readings += 1
        if self._readings == 1:
            self.prepare()
        self.is_told = self.is_told or (self.is_asked and self._is_due())
        return self.is_told

    def vote(self) -> tuple[int, ...]:
        """Any thread may call it, once `is_asked` is set."""
        with self._voting:
            if self._vote is None:
                self._vote = self._count()
                _notices.post(self.attempt.folder, _notices.STOP)
                words = "_".join(map(str, [*self._vote, int(self._can_save)]))
                self._votes.answer(self.attempt.rank, words)
            return self._vote

    def leave(self) -> None:
        """Let no rank wait for this one's vote. If it was stopped, wait for the others.

        A launcher kills all ranks when one exits with a failure, even one that is still saving.
        """
        if self.attempt.world_size == 1:
            return
        if self._vote is None:
            self._votes.answer(self.attempt.rank, _FINISHED)
        leaving = _notices.Barrier(self.attempt.folder, "left")
        leaving.answer(self.attempt.rank)
        if self.is_told:
            self._wait_for(leaving, float("inf"))  # The watchdog bounds it.

    def batch(self, event: BatchEvent) -> None:
        if self.attempt.watched:
            self._points.moved(event)
        if not event.resumes or threading.get_ident() != self._thread:
            return
        if event.stage == "in use":
            self._is_saved = False
            # One rank may have a loader to itself, so those that all ranks share come first.
            self._dealt_batches += event.address.world_size > 1
            self._batches += not self._dealt_batches
        elif self.is_asked and self._can_save and event.stage == "fetching":
            self._stop_if_safe(event.loader)
        elif self.is_told and event.stage == "abandoned":  # `if run.stopping: break`
            is_unsaved = self._can_save and not self._is_saved
            if is_unsaved and self._points.is_safe(event.loader):
                self.save()

    def logged(self) -> None:
        self._points.has_logged = True
        if self.attempt.watched and not self._points.sees_batches:
            self._is_saved = False
            if not (self.is_asked and self._can_save):
                self._points.start_step()
            elif not self._awaits_turn:
                self._awaits_turn = True
                _when_loop_turns(self._at_top_of_loop, may_act=self._is_at_outer_loop)

    def checkpoint(self, event: CheckpointEvent) -> None:
        if event.title.isdigit():
            self._is_saved = True
            self._has_own_files = bool(event.files and own_files(event.files))

    @property
    def _can_save(self) -> bool:
        return bool(self.attempt.watched) and self.saves_watched and not self.lacks_own_files

    def _is_at_outer_loop(self) -> bool:
        """An inner loop that starts from 0 each time can be left only at its end."""
        turns = turns_of(self.attempt.program.stack())
        if len(turns) < 2 or turns[0].restarts or not turns[-1].restarts:
            return True
        # The wait may be cut off. With nothing to fall back on, wait only if the end is near.
        left = turns[-1].left
        is_near = left is not None and left < _TURNS_AWAITED
        return not (is_near or any(self.attempt.folder.checkpoints.glob("[0-9]*")))

    def _at_top_of_loop(self) -> None:
        self._awaits_turn = False
        self._stop_if_safe(None)
        self._points.start_step()

    def _stop_if_safe(self, loader: str | None) -> None:
        if not (self._is_due() and self._can_save and self._points.is_safe(loader)):
            return
        if self._readings and not self._had_its_turn:  # A loop that asks may have more to do.
            self._had_its_turn = True
            return
        self.is_told = True
        self.save()
        raise Stopped

    def _count(self) -> tuple[int, ...]:
        """Return what is the same on all ranks in one step, by the best measure that there is."""
        if self._dealt_batches or self._batches:
            return self._dealt_batches, 0 if self._dealt_batches else self._batches, 0, 0
        return 0, 0, self.attempt.step, 0 if self.attempt.step else self._readings

    def _is_due(self) -> bool:
        if self.attempt.world_size == 1:
            return True
        if self._count() <= self.vote() or self.is_hopeless:
            return False
        if self._agreed is None:
            votes = self._wait_for(self._votes, _VOTE_SECONDS)
            if votes is None:
                self.is_hopeless = True
                return False
            # Once a rank has finished, the others are about to.
            counts = [
                (math.inf, 0) if v == _FINISHED else (*map(int, v.split("_")),) for v in votes
            ]
            self._agreed = max(count[:-1] for count in counts)
            self.saves_watched &= all(count[-1] for count in counts) or math.inf in self._agreed
        return self._count() > self._agreed

    def _wait_for(self, barrier: _notices.Barrier, seconds: float) -> list[str] | None:
        """Return all ranks' answers, or None if one will not come."""
        deadline, world_size = time.monotonic() + seconds, self.attempt.world_size
        while len(answers := barrier.answers()) < world_size:
            is_lost = _notices.RANK_LOST in _notices.notices(self.attempt.folder)
            if is_lost or self.is_hopeless or time.monotonic() > deadline:
                return None
            time.sleep(0.02 + world_size / 2000)
        return list(answers.values())


@dataclass
class _LoopProgress:
    """What a loop has done with a loader's batches.

    Attributes:
        is_applied: It has made an update since the last one.
        unworked: How many it has taken since it last did any work.
        lead, cycle: The most of those at an iteration's start, and the most later on.
    """

    is_open: bool = False
    is_applied: bool = False
    is_starting: bool = True
    unworked: int = 0
    lead: int = 0
    cycle: int = 0

    @property
    def may_fetch_ahead(self) -> bool:
        """Then a batch that counts as used still waits in the program, and a resume could skip it.

        A loop that gathers a whole update's batches first takes no more at its start than later.
        """
        return self.lead > max(self.cycle, 1)


class _SafePoints:
    """Knows when the watched objects and the loaders' positions are all that a resume needs.

    That is when the loop comes back for a batch, and has made an update with the last one. An
    update is a step of a PyTorch optimizer or, in a program without one, a `run.log`. It judges by
    what the program does, so it needs none of its source.
    """

    def __init__(self, updates: Updates) -> None:
        self._updates, self._thread = updates, threading.get_ident()
        self._loops: dict[str, _LoopProgress] = {}  # By loader.
        self._just_stepped: set[int] = set()  # The ids of the optimizers in the latest update.
        self.has_logged = self._logs_steps = self._has_stepped = self._is_threaded = False

    @property
    def sees_batches(self) -> bool:
        return bool(self._loops) or self._is_threaded

    @property
    def _uses_optimizer(self) -> bool:
        return self._has_stepped or bool(self._updates.optimizers)

    def moved(self, event: BatchEvent) -> None:
        if threading.get_ident() != self._thread:
            self._is_threaded |= event.resumes
            return
        self._take_stock()
        if not event.resumes:
            return
        if (loop := self._loops.get(event.loader)) is None:
            loop = self._loops[event.loader] = _LoopProgress()
        if event.stage == "in use":
            if not loop.is_open:
                loop.is_starting, loop.unworked = True, 0
            loop.is_open, loop.is_applied, loop.unworked = True, False, loop.unworked + 1
        elif event.stage != "fetching":
            # A loop that logs no step at all is taken to be complete after each pass.
            loop.is_applied |= not (self._uses_optimizer or self._logs_steps)
            loop.is_open = False

    def is_safe(self, loader: str | None) -> bool:
        """Judge the moment at which the loop comes back to `loader`, or to its own top."""
        self._take_stock()
        if self._is_threaded or (loader is not None and loader not in self._loops):
            return False
        loops = (loop for name, loop in self._loops.items() if loop.is_open or name == loader)
        if any(loop.may_fetch_ahead or not loop.is_applied for loop in loops):
            return False
        # No optimizer may be in the middle of gathering gradients: sharded ones cannot be saved.
        done = () if self._updates.has_new_gradients else self._just_stepped
        optimizers = self._updates.optimizers.values()
        return all(id(each) in done or not holds_gradients(each) for each in optimizers)

    def start_step(self) -> None:
        """For a loop without a loader, whose steps no batch divides."""
        self._take_stock()
        self._just_stepped = set()

    def _take_stock(self) -> None:
        """Book the work since the last call. A scaler skips steps, so gradients count as work."""
        updates = self._updates
        if not (updates.stepped or updates.has_gradients or self.has_logged):
            return
        self._has_stepped |= bool(updates.stepped)
        is_update = bool(updates.stepped) if self._uses_optimizer else self.has_logged
        if updates.stepped or (updates.has_gradients and self._loops):
            self._just_stepped = set(updates.stepped)
        for loop in self._loops.values():
            if loop.is_open:
                self._logs_steps |= self.has_logged
                if loop.is_starting:
                    loop.lead = max(loop.lead, loop.unworked)
                else:
                    loop.cycle = max(loop.cycle, loop.unworked)
                loop.is_starting, loop.unworked = False, 0
                loop.is_applied |= is_update
        updates.stepped.clear()
        updates.has_gradients = self.has_logged = False


def _when_loop_turns(action: Callable[[], None], *, may_act: Callable[[], bool]) -> None:
    """Call `action` once, when the user's loop around this call has run the rest of its body.

    If `may_act` says no then, it waits for the loop around that one.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and library_of(frame.f_code.co_filename) == "toolkit":
        frame = frame.f_back
    called_at: dict[FrameType, int] = {}
    tracer = sys.gettrace()

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        # A line that lies before the call is reached only by the loop's jump back.
        if event == "line" and frame.f_lasti <= called_at.get(frame, -1):
            if not may_act():
                called_at[frame] = frame.f_lasti - 1
                return trace
            for traced in called_at:
                traced.f_trace = None
            called_at.clear()
            sys.settrace(tracer)
            action()
        return trace if called_at else None

    while frame is not None:
        called_at[frame], frame.f_trace = frame.f_lasti, trace
        frame = frame.f_back
    sys.settrace(lambda *_: None)
