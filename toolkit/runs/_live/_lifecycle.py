"""Starting and ending an attempt."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator

from toolkit import diagnostics
from toolkit._errors import ResumeRefusedError, add_note, contextmanager
from toolkit._logging import log
from toolkit.datasets._api import (
    forget_splits,
    rank_from_environment,
    set_run_seed,
    supervised_by,
)
from toolkit.diagnostics._api import capture_fatal, is_installed, mark_progress, print_report
from toolkit.params import Params
from toolkit.runs._live._current import as_current
from toolkit.runs._live._metrics_queue import MetricsQueue
from toolkit.runs._live._opening import RunRequest, opened, ranks_that_joined
from toolkit.runs._live._output import recorded_output
from toolkit.runs._live._run import Parts, Run, finish_checkpoints
from toolkit.runs._live._siblings import has_living_sibling
from toolkit.runs._live._watchdog import PATIENCE_VARIABLE, RunWatchdog
from toolkit.runs._participants._comparison import Comparison
from toolkit.runs._participants._continuity import Continuity, Seeding
from toolkit.runs._participants._early_checks import EarlyChecks
from toolkit.runs._participants._environment import Environment
from toolkit.runs._participants._loaders import Loaders
from toolkit.runs._participants._loops._variables import LoopVariables
from toolkit.runs._participants._metrics import MetricsFile, NanWatch, NotFiniteError
from toolkit.runs._participants._observer import Updates
from toolkit.runs._participants._outputs import Outputs
from toolkit.runs._participants._participant import Attempt, EndEvent, Participant
from toolkit.runs._participants._progress import Positions, ProgressBar, StepTimer
from toolkit.runs._participants._provenance import DataKeeper, SourceKeeper
from toolkit.runs._participants._snapshots import FirstDraws, Snapshots
from toolkit.runs._participants._steps import Steps
from toolkit.runs._participants._stopping import (
    STOPPED,
    Stopped,
    Stopping,
    seconds_from_environment,
)
from toolkit.runs._participants._trackers import Trackers, check_trackers
from toolkit.runs._participants._watched._unwatched import Unwatched
from toolkit.runs._participants._watched._watched import Watched
from toolkit.runs._store import _undo
from toolkit.runs._store._checkpoints import latest_checkpoint, read_checkpoint
from toolkit.runs._store._crash import save_crash, speaks_of_lost_peer
from toolkit.runs._store._folder import RunFolder, discard, heartbeat, record_status
from toolkit.runs._store._metrics import last_values, size_of
from toolkit.runs._store._notices import RankLostError
from toolkit.runs._store._positions import read_position
from toolkit.runs._store._spikes import BYTES_WORTH_A_NOTE, spikes_in

Session = Callable[[RunFolder, int, int], contextlib.AbstractContextManager[Run, bool]]


class CrashReport(Participant):
    """Makes the report, which the participants after it can use."""

    def end(self, event: EndEvent) -> None:
        if (error := event.error) is None or event.status == "stopped":
            return

        def keep(report: diagnostics.Report) -> None:
            event.report = report
            save_crash(self.attempt.folder, report, self.attempt.rank, self.attempt.world_size)

        if event.is_fatal:
            keep(capture_fatal(error, error.__traceback__, keep))
        else:
            keep(diagnostics.capture(error))


class FinalStatus(Participant):
    """Any rank may say that the run failed, but only rank 0 that it is done."""

    def end(self, event: EndEvent) -> None:
        if event.status != "done" or self.attempt.rank == 0:
            record_status(self.attempt.folder, event.status)


class SpikeSearch(Participant):
    """A long run searches its loss when it ends, so that nobody waits for its first report."""

    def end(self, event: EndEvent) -> None:
        folder, is_over = self.attempt.folder, event.status in ("done", "crashed")
        is_due = is_over and self.attempt.rank == 0 and not (event.is_abrupt or event.is_refused)
        if is_due and size_of(folder.metrics) > BYTES_WORTH_A_NOTE:
            spikes_in(folder, last_values(folder.metrics))


def _live_run(attempt: Attempt) -> tuple[Run, Stopping]:
    """Make the list of a live or resumed run. Each may rely on what those before it have done."""
    updates, continuity, positions = Updates(attempt), Continuity(attempt), Positions(attempt)
    watched, variables = Watched(attempt, updates), LoopVariables(attempt, continuity)
    loaders = Loaders(attempt, continuity, positions, variables, data=(data := DataKeeper(attempt)))
    stopping, timer, bar = Stopping(attempt, updates), StepTimer(attempt), ProgressBar(attempt)
    attempt.join(
        Seeding(attempt),
        loaders,
        stopping,  # Before a batch is noted, since it may end the run in place of fetching it.
        timer,
        positions,
        continuity,
        MetricsFile(attempt),
        bar,
        CrashReport(attempt),
        FinalStatus(attempt),
        unwatched := Unwatched(attempt, watched),
        EarlyChecks(attempt, unwatched.observer),
        watched,
        updates,
        variables,
        Comparison(attempt),  # After all that may refuse a resume at its first checkpoint.
        data,
        environment := Environment(attempt),
        SourceKeeper(attempt, environment.search),
        Trackers(attempt),
        SpikeSearch(attempt),
        NanWatch(attempt),  # Last, since it may end the run, and the row must be written first.
    )
    run = Run(attempt, Parts(MetricsQueue(attempt), watched, timer, loaders, stopping, bar))
    stopping.save = run._save_watched
    return run, stopping


def _observed_run(attempt: Attempt) -> tuple[Run, Stopping]:
    """Make the list for a program that logs, watches and saves nothing, and is never seeded."""
    metrics, continuity, positions = MetricsQueue(attempt), Continuity(attempt), Positions(attempt)
    steps, data = Steps(attempt, metrics.add), DataKeeper(attempt)
    loaders = Loaders(attempt, continuity, positions, data=data)
    stopping, snapshots = Stopping(attempt, Updates(attempt)), Snapshots(attempt, steps)
    timer = StepTimer(attempt, steps.models)
    attempt.join(
        FirstDraws(attempt, attempt.part),
        steps,
        EarlyChecks(attempt, steps.observer),
        loaders,
        snapshots,  # Before a batch is noted, so that a replay begins with that batch.
        timer,
        positions,
        continuity,
        MetricsFile(attempt),
        CrashReport(attempt),
        FinalStatus(attempt),
        Comparison(attempt),
        data,
        Outputs(attempt),
        environment := Environment(attempt),
        SourceKeeper(attempt, environment.search),
        Trackers(attempt),
        SpikeSearch(attempt),
        NanWatch(attempt, is_passive=True),
    )
    run = Run(attempt, Parts(metrics, Watched(attempt), timer, loaders, stopping))
    snapshots.save, stopping.is_passive = run.checkpoint, True
    return run, stopping


class UnseenExit(SystemExit):
    """Stands for a `SystemExit` that has ended the program, with a status that nobody saw."""

    def __init__(self) -> None:
        super().__init__(1)


@contextmanager
def recording(tree: Params, request: RunRequest, session: Session | None = None) -> Iterator[Run]:
    """Open the folder, and run the block in it: in `session`, or else by `taking_part`."""
    check_trackers(request.trackers)
    seconds_from_environment(PATIENCE_VARIABLE)
    rank, world_size = rank_from_environment()
    with (
        opened(tree, request, rank, world_size) as folder,
        (session or taking_part)(folder, rank, world_size) as run,
    ):
        yield run


@contextmanager
def taking_part(
    folder: RunFolder, rank: int, world_size: int, *, fatal: bool = False, part: str = ""
) -> Iterator[Run]:
    """Run the block in a folder that is open, and record how the block ended.

    `fatal` says that an exception in the block will end the process.
    """
    with _undone_if_refused(folder, rank, world_size), recorded_output(folder.output(rank)):
        record = folder.read()
        # Rank 0 chose it, and may be writing the next one by now.
        title = record.latest.checkpoint
        checkpoint = read_checkpoint(folder.checkpoints / title) if title else None
        attempt = Attempt(folder, record, checkpoint, rank, world_size, part=part)
        run, stopping = (_observed_run if record.observed else _live_run)(attempt)

        def come_to_end() -> None:
            run._parts.metrics.flush()
            finish_checkpoints(run)
            if not stopping.is_asked:
                attempt.tell("finishing")

        with activated(run), _ended_on_exit(run, stopping, fatal=fatal):
            try:
                yield run
            except SystemExit as leaving:
                if os.getpid() == attempt.process and is_clean_exit(leaving):
                    come_to_end()
                elif os.getpid() == attempt.process and (
                    stopping.is_asked or leaving.code == STOPPED
                ):
                    finish_checkpoints(run)  # A stop whose checkpoint is lost has failed.
                raise
            come_to_end()


@contextmanager
def _undone_if_refused(folder: RunFolder, rank: int, world_size: int) -> Iterator[None]:
    process = os.getpid()
    try:
        yield
    except ResumeRefusedError:  # Also one from before the participants were made.
        _undo.refuse(folder, rank)
        raise
    finally:
        if os.getpid() == process and _undo.is_due(folder):
            _undo.settle(folder, rank, world_size)


@contextmanager
def _ended_on_exit(run: Run, stopping: Stopping, *, fatal: bool) -> Iterator[None]:
    attempt, pace = run._attempt, run._parts.timer

    def on_tick() -> None:
        heartbeat()
        _count_ranks(run)
        may_be_driver = attempt.record.observed and pace.limit and not attempt.step
        if may_be_driver and has_living_sibling(attempt.folder):  # That has its own limit.
            mark_progress()

    watchdog = RunWatchdog(attempt, pace, stopping, functools.partial(finish, run), on_tick)

    def end(error: BaseException | None) -> None:
        watchdog.claim_end()
        _count_ranks(run)
        is_refused = isinstance(error, ResumeRefusedError)
        if is_refused and (status := _undo.refuse(attempt.folder, attempt.rank)):
            finish(run, EndEvent(status, is_refused=True))
            return
        resumed_from = attempt.resumed_from
        if isinstance(error, NameError) and resumed_from and attempt.step == resumed_from.step:
            add_note(
                error,
                "The run has resumed, and taken no step yet. If the checkpoint was at an epoch's "
                "last batch, the loop has had no turn: give this variable a value before the loop.",
            )
        event = _end_by(error, stopping, fatal=fatal)
        if event.error is not None:
            watchdog.note_failure(event.error, "stop" if event.status == "stopped" else "crash")
        finish(run, event)
        stopping.leave()
        if event.status == "stopped":
            _announce_stop(run)
            # Code after the block must not take the work for done. A handler's program may know.
            if (error is None or is_clean_exit(error)) and (stopping.is_told or fatal):
                raise Stopped

    stopping.is_saving = lambda: run._behind.is_busy
    with contextlib.closing(watchdog), contextlib.closing(attempt), contextlib.closing(run._behind):
        try:
            attempt.tell("start")
            yield
        except BaseException as error:
            if os.getpid() == attempt.process:  # Not a forked child on its way out.
                end(error)
            raise
        end(None)


@contextmanager
def activated(run: Run) -> Iterator[None]:
    """Make `run` the current one, which supervises all loaders and has reports for any death."""
    with contextlib.ExitStack() as stack:
        if not is_installed():
            diagnostics.install()
            stack.callback(diagnostics.uninstall)
        if loaders := run._parts.loaders:
            stack.enter_context(supervised_by(loaders))
        stack.enter_context(as_current(run))
        if not (record := run._attempt.record).observed:
            set_run_seed(run.seed, record.first_version)
            stack.callback(set_run_seed, None)
        stack.callback(forget_splits)
        yield


def finish(run: Run, event: EndEvent) -> None:
    """Tell every participant of the end. None can replace the user's own exception."""
    attempt = run._attempt
    attempt.end = event
    if event.error is not None:
        discard(attempt.folder.reserve)
    run._parts.metrics.salvage()
    tasks = [functools.partial(hear, event) for hear in attempt.listeners["end"]]
    # The checkpoint last, since a launcher may not wait for it, and the report matters more.
    for task in [*tasks, functools.partial(finish_checkpoints, run)]:
        try:
            task()
        except Exception as trouble:
            log.error("Cannot record the end of %s: %s", attempt.folder, trouble)
    event.error = None  # Its frames hold the model, and a loader that lives on holds the attempt.


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (0, None)


def behind_exit(error: BaseException) -> BaseException:
    """Hydra, and many a script, prints an exception and exits. That exception is the failure."""
    cause = error.__context__ if isinstance(error, SystemExit) else None
    return error if cause is None or is_clean_exit(cause) else behind_exit(cause)


def print_crash(attempt: Attempt, error: BaseException) -> bool:
    """Print the report of the attempt's end and the command to try next, if there is a report."""
    if attempt.end is None or attempt.end.report is None:
        return False
    folder, error = attempt.folder, behind_exit(error)
    if isinstance(error, KeyboardInterrupt):
        advice = f"Interrupted. To go on from the last checkpoint: {folder.command('resume')}"
    elif isinstance(error, NotFiniteError):
        advice = f"To find the cause: {folder.command('replay', '--isolate')}"
    elif attempt.record.observed and attempt.step and not attempt.positions:
        advice = f"To find the row of the input that fails: {folder.command('replay')}"
    elif read_position(folder, attempt.rank).batch:
        advice = f"To find the guilty sequence: {folder.command('replay', '--isolate')}"
    else:
        advice = f"The full report: {folder.command('report')}"
    print_report(attempt.end.report)
    log.info("%s", advice)
    return True


def _end_by(error: BaseException | None, stopping: Stopping, *, fatal: bool) -> EndEvent:
    if isinstance(error, SystemExit):
        is_lightnings = any(kind.__name__ == "SIGTERMException" for kind in type(error).__mro__)
        stopping.is_told |= is_lightnings
        if error.code == STOPPED or is_lightnings or stopping.is_asked:
            return EndEvent("stopped")
        if isinstance(error, UnseenExit):
            return EndEvent("stopped" if stopping.is_told else "interrupted")
    if error is None or is_clean_exit(error):
        # A loop that came to its own end before it learnt of the request is done.
        may_know = stopping.has_own_handler or not stopping.can_stop
        is_cut_short = stopping.is_told or (stopping.is_asked and may_know)
        return EndEvent("stopped" if is_cut_short else "done")
    error = behind_exit(error)
    if stopping.is_asked and isinstance(error, RuntimeError) and _follows_from_stop(error):
        return EndEvent("stopped", error, fatal, is_abrupt=True)
    is_interrupt = isinstance(error, KeyboardInterrupt)
    return EndEvent("interrupted" if is_interrupt else "crashed", error, fatal)


def _follows_from_stop(error: RuntimeError) -> bool:
    """The same signal has ended a peer, or a DataLoader's worker. Only torch's wording tells."""
    message = str(next(iter(error.args), ""))
    is_worker = re.match(r"DataLoader worker .*(Terminated|User defined|unexpectedly)", message)
    return isinstance(error, RankLostError) or bool(is_worker) or speaks_of_lost_peer(message)


def _announce_stop(run: Run) -> None:
    if run.rank == 0:
        folder = run._attempt.folder
        saved = latest_checkpoint(folder)
        origin = f"{saved}, at step {saved.step}" if saved else "the start"
        command = folder.command("resume")
        log.info("Stopped at step %d. To go on from %s: %s", run.step, origin, command)


def _count_ranks(run: Run) -> None:
    """Lightning's launcher starts the other ranks from inside the run of the first."""
    attempt = run._attempt
    if attempt.world_size == 1 and (world_size := ranks_that_joined(attempt.folder)):
        attempt.world_size = run._checkpoints.world_size = world_size
        record = attempt.folder.read()
        record.latest.world_size = world_size
        attempt.folder.write(record)
