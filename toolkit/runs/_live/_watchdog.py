"""Acting for a rank whose loop cannot: it is stuck, or does not know of a request to stop."""

import contextlib
import faulthandler
import itertools
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

from toolkit import _supervisor
from toolkit._errors import ToolkitValueError
from toolkit._logging import log
from toolkit._supervisor import (
    ANY_NEW_EVENT,
    REPEAT_SECONDS,
    SECOND_SIGNAL,
    SIGNAL,
    Alarm,
    Watchdog,
    die_of,
    is_main_thread,
)
from toolkit.diagnostics._api import capture_standing, print_report, progress_time
from toolkit.runs._participants._participant import Attempt, EndEvent
from toolkit.runs._participants._progress import StallError, StepTimer
from toolkit.runs._participants._stopping import Stopping, seconds_from_environment
from toolkit.runs._store import _notices
from toolkit.runs._store._crash import note_log_start, save_crash
from toolkit.runs._store._folder import RunFolder, record_status
from toolkit.runs._store._hang import (
    Occasion,
    StackSample,
    forget_sample,
    is_waiting,
    read_sample,
    recent_collectives,
    save_sample,
    stack_in_dump,
    stack_of,
)

PATIENCE_VARIABLE = "TOOLKIT_STOP_SECONDS"
_EXCUSED_PATIENCE = 10  # Times as long, for a checkpoint or an evaluation that is under way.
_TICK_SECONDS = 0.5
_FROZEN_SECONDS = 1.5  # Without a tick, after which the supervisor may act.
_LONG_IDLE_SECONDS = 20
_REPORT_SECONDS = 20
_GOODBYE_SECONDS = 5
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_RECORD_FROZEN_RANK = f"from {__name__} import record_frozen_rank; record_frozen_rank()"


class RunWatchdog(Watchdog):
    """`finish` tells the participants of an end. `on_tick` is called a few times a second."""

    def __init__(
        self,
        attempt: Attempt,
        timer: StepTimer,
        stopping: Stopping,
        finish: Callable[[EndEvent], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._patience = seconds_from_environment(PATIENCE_VARIABLE)
        attempt.folder.notices.mkdir(parents=True, exist_ok=True)
        note_log_start(attempt.folder, attempt.rank)
        super().__init__(
            min(_TICK_SECONDS, (attempt.record.stall or math.inf) / 8),
            [sys.executable, "-c", _RECORD_FROZEN_RANK],
            str(attempt.folder.notices),
            may_exit=bool(timer.limit),
        )
        self._attempt, self._timer, self._stopping = attempt, timer, stopping
        self._finish, self._on_tick = finish, on_tick
        self._loop_thread = threading.get_ident()
        self._checking = threading.RLock()
        # Whoever takes it, the watchdog's thread or the loop's, ends the run.
        self._ending = threading.Lock()
        self._ended_by: Occasion | None = None
        self._has_loop_ended = False
        self._signal: tuple[int, float] | None = None  # The first, and when it came.
        self._is_repeated = False
        self._answered: set[str] = set()
        self._last_tick, self._waited = time.monotonic(), 0.0
        self._idleness = _Idleness(attempt, timer, lambda: is_waiting(stack_of(self._frame())))
        self._sample: StackSample | None = None
        self._signals = _StopSignals(self._on_signal)
        self._signals.take(self._supervisor.wakeups.fileno(), only_term=stopping.is_passive)
        stopping.prepare = timer.on_change = self._send_heartbeat
        self._send_heartbeat()
        self._thread.start()

    def claim_end(self) -> None:
        """For the loop's thread. It never returns if this one is already ending the process."""
        self._has_loop_ended = True
        self._ending.acquire()
        self._stopping.has_own_handler = self._has_own_handler()
        self._stopping.is_asked |= _notices.STOP in _notices.notices(self._attempt.folder)
        self._send_heartbeat()

    def note_failure(self, error: BaseException, occasion: Occasion) -> None:
        """Record where the error arose, and have the other ranks record where they stand."""
        if self._attempt.world_size > 1 or occasion == "stop":
            traceback = error.__traceback__
            while traceback and traceback.tb_next:
                traceback = traceback.tb_next
            # A loader that the error has closed counts as progress, so the wait lies before that.
            idle = max(self._idleness.own, self._idleness.earlier)
            self._take_sample(occasion, traceback.tb_frame if traceback else None, idle)
            _notices.post(self._attempt.folder, _notices.RANK_LOST)

    def close(self) -> None:
        self._signals.give_back()
        self.stop()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._is_running:
            return
        self._hear(number)
        self._supervisor.wake()
        # The loop stays at its batch. Recording the end here could re-enter what it was doing.
        while not (self._can_wait() or self._has_loop_ended) and self._thread.is_alive():
            time.sleep(_TICK_SECONDS)

    def _check_in_handler(self) -> None:
        """A regular expression, for one, checks for signals while it holds the GIL."""
        if self._has_loop_ended or not self._thread.is_alive():
            return
        self._tick(longest=math.inf)
        if self._ending.locked():  # Going back would freeze the thread that is ending the run.
            self._thread.join()

    def _hear(self, number: int) -> None:
        self._signal = first, at = self._signal or (number, time.monotonic())
        self._is_repeated |= number == first and time.monotonic() > at + REPEAT_SECONDS
        self._stopping.is_asked = True

    def _can_wait(self) -> bool:
        return self._stopping.can_stop or self._has_own_handler()

    def _has_own_handler(self) -> bool:
        has_handler = callable(signal.getsignal(signal.SIGTERM))
        return has_handler and not self._signals.is_ours(signal.SIGTERM)

    def _is_left_to_program(self) -> bool:
        is_ignored = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        return self._stopping.is_passive and (is_ignored or self._has_own_handler())

    def _check(self, signals: bytes) -> None:
        for number in signals:
            if number in self._signals.requests():
                self._hear(number)
        # A longer gap means that the job was suspended, or that the supervisor has been counting.
        self._tick(longest=4 * _TICK_SECONDS)

    def _tick(self, longest: float) -> None:
        with self._checking:
            with contextlib.suppress(OSError, ToolkitValueError):
                self._on_tick()
            now = time.monotonic()
            passed, self._last_tick = min(now - self._last_tick, longest), now
            if self._idleness.count(passed):
                self._forget_standstill()
            self._send_heartbeat()
            posted = _notices.notices(self._attempt.folder)
            self._stopping.is_asked |= _notices.STOP in posted
            limit = self._timer.limit
            is_stalled = limit and self._idleness.shared > limit and not self._idleness.has_moved
            if is_stalled or _notices.STALL in posted:
                self._stall()
            if self._stopping.is_asked:
                self._follow_stop(passed, is_alone=_notices.RANK_LOST in posted)
            # A death that gives no warning, such as NCCL's abort, should find the stack on disk.
            is_long = self._idleness.own > max(_LONG_IDLE_SECONDS, 20 * self._timer.usual)
            is_noted = self._sample is not None and self._sample.stood_still
            is_overdue = is_long and not is_noted and self._attempt.world_size > 1
            if (posted - self._answered or is_overdue) and not self._ending.locked():
                self._take_sample("stop" if self._stopping.is_asked else "look")
            self._answered = posted

    def _forget_standstill(self) -> None:
        seen, self._sample = self._sample, None
        if seen and seen.stood_still and seen.occasion == "look":
            forget_sample(self._attempt.folder, self._attempt.rank)

    def _follow_stop(self, passed: float, *, is_alone: bool) -> None:
        if self._is_left_to_program():
            return
        self._stopping.vote()
        self._waited += passed
        is_late = self._waited > self._seconds_to_stop()
        is_deserted = is_alone and not (self._stopping.is_told or self._has_own_handler())
        if self._ending.locked():  # The loop has ended, and only waits for the other ranks.
            self._stopping.is_hopeless |= is_late
        elif is_late or is_deserted or self._is_repeated or not self._can_wait():
            self._stop_now()

    def _seconds_to_stop(self) -> float:
        is_busy = self._timer.is_excused or self._ending.locked()
        return self._patience * (_EXCUSED_PATIENCE if is_busy and self._stopping.can_stop else 1)

    def _send_heartbeat(self) -> None:
        if not self._is_running:
            return
        attempt = self._attempt
        facts = {
            "folder": str(attempt.folder.path),
            "rank": attempt.rank,
            "world_size": attempt.world_size,
            "thread": self._loop_thread,
            "step": attempt.step,
            "idle": 0 if self._idleness.has_moved else self._idleness.own,
            "usual": self._timer.usual,
            "is_ending": self._ended_by is not None,
        }
        self._supervisor.heartbeat(self._alarms(), facts=facts, signals=self._signals.requests())

    def _alarms(self) -> list[Alarm]:
        """Say what `_tick` would do if it could run. An alarm's name is an `Occasion`."""
        if ending := self._ended_by:
            return [Alarm(ending, _REPORT_SECONDS, ends="exit" if ending == "stall" else "kill")]
        alarms, has_ended = [], self._ending.locked()
        if (limit := self._timer.limit) and not has_ended:
            left = limit - (0 if self._idleness.has_moved else self._idleness.shared)
            alarms.append(Alarm("stall", max(left, _FROZEN_SECONDS), ends="exit"))
            alarms.append(Alarm("stall", _FROZEN_SECONDS, {_notices.STALL: 0}, "exit"))
        patience = self._seconds_to_stop() if self._can_wait() or has_ended else 0
        reasons = ({SIGNAL: patience}, {SECOND_SIGNAL: 0.0}, {SIGNAL: 0.0, _notices.RANK_LOST: 0.0})
        if not self._is_left_to_program():
            alarms += [Alarm("stop", _FROZEN_SECONDS, events, "kill") for events in reasons]
        return [*alarms, Alarm("look", _FROZEN_SECONDS, {ANY_NEW_EVENT: 0})]

    def _frame(self) -> FrameType | None:
        """Return where the loop stands, without our own signal handlers."""
        found = frame = sys._current_frames().get(self._loop_thread)
        while frame is not None:
            if frame.f_code.co_filename in (__file__, _supervisor.__file__):
                found = frame.f_back
            frame = frame.f_back
        return found

    def _take_sample(
        self, occasion: Occasion, frame: FrameType | None = None, idle: float = 0
    ) -> None:
        idle = max(time.monotonic() - progress_time(), idle)
        stack = stack_of(frame or self._frame())
        calls = recent_collectives() if self._attempt.world_size > 1 else []
        usual, step = self._timer.usual, self._attempt.step
        self._sample = StackSample(occasion, time.time(), idle, usual, step, stack, calls)
        save_sample(self._attempt.folder, self._attempt.rank, self._sample)

    def _stall(self) -> None:
        if not self._ending.acquire(blocking=False):
            return
        attempt = self._attempt
        self._ended_by = "stall"
        self._send_heartbeat()
        _notices.post(attempt.folder, _notices.STALL)
        self._take_sample("stall")
        error = StallError(time.monotonic() - progress_time())
        report = capture_standing(error, self._loop_thread, self._frame())
        with contextlib.suppress(OSError):
            save_crash(attempt.folder, report, attempt.rank, attempt.world_size)
        advice = f"The batch, and what to try next: {attempt.folder.command('report')}"
        self._leave(EndEvent("crashed", report=report, is_abrupt=True), advice)
        os._exit(1)

    def _stop_now(self) -> None:
        if not self._ending.acquire(blocking=False):
            return
        self._ended_by = "stop"
        self._send_heartbeat()
        self._take_sample("stop")
        _notices.post(self._attempt.folder, _notices.RANK_LOST)
        faulthandler.dump_traceback(2)
        self._leave(EndEvent("stopped", is_abrupt=True), self._why_unsaved())
        die_of(self._signal[0] if self._signal else signal.SIGTERM)

    def _why_unsaved(self) -> str:
        words = "Stopped without saving"
        if self._stopping.lacks_own_files and not self._stopping.can_stop:
            words += ", since the program loads files of its own: save them when run.stopping"
        elif self._waited > self._patience:
            words += f", since the loop came to no safe point in {self._waited:.0f} s"
        return (
            f"{words}. To go on from the last checkpoint: {self._attempt.folder.command('resume')}"
        )

    def _leave(self, event: EndEvent, advice: str) -> None:
        """Record the end. The loop's thread may hold any lock, so most of it has a time limit."""
        attempt = self._attempt
        with contextlib.suppress(OSError, ToolkitValueError):
            record_status(attempt.folder, event.status)
        recorded = _notices.Barrier(attempt.folder, "recorded")
        recorded.answer(attempt.rank)

        def say_goodbye() -> None:
            with contextlib.suppress(Exception):
                if event.report is not None:
                    print_report(event.report)
                log.info("%s", advice)
                sys.stdout.flush()
            self._finish(event)
            # A launcher kills the other ranks when this one exits, and they have yet to report.
            while event.report and len(recorded.answers()) < attempt.world_size:
                time.sleep(0.05 + attempt.world_size / 2000)

        goodbye = threading.Thread(target=say_goodbye, daemon=True)
        goodbye.start()
        goodbye.join(_GOODBYE_SECONDS)
        deadline = time.monotonic() + self._patience * _EXCUSED_PATIENCE
        while self._stopping.is_saving() and not self._is_repeated and time.monotonic() < deadline:
            self._send_heartbeat()
            time.sleep(_TICK_SECONDS / 5)
        if processes := sys.modules.get("multiprocessing"):
            for worker in processes.active_children():
                worker.kill()


class _Idleness:
    """Counts the time without progress: of this rank, and of all ranks together.

    `is_waiting` tells whether the loop stands in a call that needs other ranks.

    Attributes:
        own: The seconds since this rank's last progress, as of the last `count`.
        shared: The same for any rank's. It is only kept up under `--stall`.
        earlier: What `own` had come to before the last progress.
    """

    def __init__(self, attempt: Attempt, timer: StepTimer, is_waiting: Callable[[], bool]) -> None:
        self.own = self.shared = self.earlier = 0.0
        self._attempt, self._timer, self._is_waiting = attempt, timer, is_waiting
        self._progress = progress_time()
        self._pulse, self._pulsed_at = b"", time.monotonic()

    @property
    def has_moved(self) -> bool:
        """Whether there has been progress since the last `count`."""
        return self._progress != progress_time()

    def count(self, passed: float) -> bool:
        """Add some seconds, and tell whether there was progress in them."""
        if has_moved := self.has_moved:
            self._progress, self.earlier = progress_time(), self.own
            self.own = self.shared = min(time.monotonic() - self._progress, passed)
        else:
            self.own += passed
            self.shared += passed
        if self._attempt.world_size > 1 and self._attempt.record.stall:
            with contextlib.suppress(OSError):
                self._share_pulse(has_moved=has_moved)
        return has_moved

    def _share_pulse(self, *, has_moved: bool) -> None:
        """A rank that waits for another's evaluation or checkpoint is not stalled.

        Busy ranks write a random word into one file, and an idle rank sees that it changes.
        """
        period, file = (self._attempt.record.stall or 0) / 4, self._attempt.folder.live / "pulse"
        is_excused = self._timer.is_excused and self.own < (self._timer.limit or 0)
        if has_moved or (is_excused and not self._is_waiting()):
            if time.monotonic() > self._pulsed_at + period:
                self._pulse, self._pulsed_at = os.urandom(8), time.monotonic()
                file.write_bytes(self._pulse)
        elif self.shared > period and (pulse := file.read_bytes()) != self._pulse:
            self._pulse, self.shared = pulse, 0.0


class _StopSignals:
    """Hears the scheduler's signals while the main thread is stuck, or has its own handlers.

    Python runs a handler only when the main thread comes back from native code. But it writes the
    signal's number to its wake-up descriptor at once, whoever's handler it is. Only signals that
    nothing handles are taken, and only on the main thread, as Python demands.
    """

    in_use: ClassVar[list["_StopSignals"]] = []

    def __init__(self, handler: Callable[[int, FrameType | None], None]) -> None:
        self._handler, self._has_wakeups = handler, False
        self._dumped_stacks: list[int] = []  # As `diagnostics.install` has them do.

    def take(self, wakeups: int, *, only_term: bool) -> None:
        if not is_main_thread():
            return
        self.in_use.append(self)
        others = signal.set_wakeup_fd(wakeups, warn_on_full_buffer=False)
        self._has_wakeups = others == -1
        if not self._has_wakeups:  # An event loop needs it more.
            signal.set_wakeup_fd(others)
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                if faulthandler.unregister(number):  # type: ignore[func-returns-value]
                    self._dumped_stacks.append(number)
                if number == signal.SIGTERM or not only_term:
                    signal.signal(number, self._handler)

    def is_ours(self, number: int) -> bool:
        return signal.getsignal(number) is self._handler

    def requests(self) -> list[int]:
        """Return the signals that mean a stop. The program may have its own use for the others."""
        return [n for n in _STOP_SIGNALS if n == signal.SIGTERM or self.is_ours(n)]

    def give_back(self, *, in_child: bool = False) -> None:
        if self not in self.in_use or not (in_child or is_main_thread()):
            return
        self.in_use.remove(self)
        if self._has_wakeups:
            signal.set_wakeup_fd(-1)
        for number in filter(self.is_ours, _STOP_SIGNALS):
            # A scheduler warns every process of a job, but pools end their workers with SIGTERM.
            survives = in_child and number != signal.SIGTERM
            signal.signal(number, (lambda *_: None) if survives else signal.SIG_DFL)
            if number in self._dumped_stacks and not in_child:
                faulthandler.register(number, 2, chain=number == signal.SIGTERM)


def _give_back_in_child() -> None:
    for signals in _StopSignals.in_use[::-1]:
        signals.give_back(in_child=True)


os.register_at_fork(after_in_child=_give_back_in_child)


def record_frozen_rank() -> None:
    """The supervisor's command: record what a rank in which no Python runs cannot record itself."""
    facts = json.load(sys.stdin)
    folder, rank, occasion = RunFolder(facts["folder"]), facts["rank"], facts["alarm"]
    idle, is_asked = facts["idle"] + facts["silence"], SIGNAL in facts["events"]
    stack = stack_in_dump(facts["stacks"], facts["thread"])
    if facts["is_ending"] and (earlier := read_sample(folder, rank)):
        stack = earlier.stack
    else:
        seen_at: Occasion = "stop" if is_asked and occasion == "look" else occasion
        sample = StackSample(seen_at, time.time(), idle, facts["usual"], facts["step"], stack, [])
        save_sample(folder, rank, sample)
    if is_asked:
        _notices.post(folder, _notices.STOP)
    if occasion == "stall":
        _notices.post(folder, _notices.STALL)
        if not folder.crash(rank, facts["world_size"], ".json").exists():
            from_own = [*itertools.dropwhile(lambda line: not line.source, stack)] or stack
            remark = ". Native code kept Python from running, so there are no variables."
            report = capture_standing(StallError(idle, remark), facts["thread"], from_own)
            save_crash(folder, report, rank, facts["world_size"])
            print_report(report)
    if occasion != "look":
        _notices.post(folder, _notices.RANK_LOST)
        record_status(folder, "crashed" if occasion == "stall" else "stopped")
