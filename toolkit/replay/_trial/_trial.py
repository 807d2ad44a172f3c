"""Running the program as one trial: steering its loaders, and noting how it ends."""

import functools
import gc
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from toolkit import diagnostics
from toolkit._confinement import bring_back, hide_own_frames
from toolkit._errors import ToolkitError, contextmanager
from toolkit._generators import with_torch
from toolkit._libraries import Patches
from toolkit.datasets._api import BatchAddress, LoaderHandle, SequenceAddress, tag_being_read
from toolkit.diagnostics._api import print_report
from toolkit.replay._experiment import (
    EVERY_LOADER,
    CapRate,
    Echo,
    FindNan,
    FindRows,
    Given,
    Probe,
    ReadAlone,
    Reseed,
    Skip,
)
from toolkit.replay._nan import NanFinder
from toolkit.replay._oracles import Symptom, signature_of
from toolkit.replay._protocol import WORKSPACE_VARIABLE, Notes, TrialRequest
from toolkit.replay._routes import as_rank
from toolkit.replay._trial import _looking
from toolkit.replay._trial._editing import Editor, awaits_data, batches_before
from toolkit.replay._trial._fast_forward import FastForward
from toolkit.replay._trial._horizon import HorizonCheck
from toolkit.replay._trial._offline import CHANGING, refuse_requests, silence_trackers
from toolkit.replay._trial._questions import Answers
from toolkit.replay._trial._reading import read_alone
from toolkit.replay._trial._rows import RowFinder
from toolkit.replay._trial._server import can_fork, close_streams, exit_at_once, serve, uncollected
from toolkit.runs import Run
from toolkit.runs._api import (
    BatchEvent,
    Handover,
    MetricsEvent,
    RunFolder,
    TrialParticipant,
    as_trial,
    behind_exit,
    format_duration,
    headline,
    is_as_in_run,
    is_clean_exit,
    is_learning_rate,
    receive,
    run_target,
    saved_tree,
)

# A rank's peers may still be reading its part of the last collective.
_LINGER_SECONDS = 1


def find_run_again(handover: Handover) -> None:
    """A program may begin by clearing its output folder, and the run may lie in that."""
    if not RunFolder(handover.folder).holds_run():
        bring_back(handover.folder)


def serve_config() -> None:
    """Be the server of a run that was made from a config file."""
    handover = receive()
    if handover is None or handover.pipes is None:
        raise SystemExit("This process is started by `toolkit replay`.")
    try:
        with uncollected():
            tree = saved_tree(RunFolder(handover.folder), handover.overrides)
    except ToolkitError as error:
        if not handover.pipes:
            raise
        os.write(handover.pipes[1], json.dumps(str(error)).encode() + b"\n")
        raise SystemExit(2) from None
    with serving_trials(handover):
        run_target(tree)


@contextmanager
def serving_trials(handover: Handover) -> Iterator[Run]:
    """Run the block once for each trial that the lab asks for, and then end the process."""
    pipes = handover.pipes or []
    trial = _Trial(serve(pipes) if pipes else Path(os.environ[WORKSPACE_VARIABLE]), pipes)
    request = trial.request
    start = request.experiment.start
    fast_forward = [FastForward(trial.fast_forwards)] if start.fast_forward else []
    try:
        with as_trial(
            RunFolder(handover.folder),
            [*fast_forward, trial],
            checkpoint=start.checkpoint,
            rank=trial.rank,
            world_size=request.world_size,
            has_peers=not pipes,
            from_failure=start.from_failure,
            fast_forwards=bool(fast_forward),
        ) as run:
            yield run
    except BaseException as error:
        if os.getpid() != trial.process:  # A forked child on its way out.
            raise
        if not is_clean_exit(error):
            trial.crashed(behind_exit(error))
    trial.notes.set("has_ended", True)
    trial.leave()


class _Trial(TrialParticipant):
    """None of its ways to end returns to the program, or unwinds it."""

    def __init__(self, workspace: Path, pipes: list[int]) -> None:
        self.notes, self._pipes = Notes(), pipes
        self._handles: dict[str, LoaderHandle] = {}
        self._skipped: dict[str, set[str]] = {}
        self._latest: dict[str, Given] = {}
        self._compared: set[str] = set()
        self._awaited: set[str] = set()  # The loaders that have yet to get their marks' data.
        self._count = 0
        self._around_loop: set[_looking.Call] = set()
        self._real_rates: list[tuple[dict[str, Any], Any]] = []
        self._has_optimizer = False
        self._take_up(workspace)
        self._fork_at = self.request.fork_at

    def _take_up(self, workspace: Path) -> None:
        """Become the trial in `workspace`: at the start, or as a fork that has come some way."""
        self.request, self._workspace = TrialRequest.load(workspace), workspace
        self._experiment = experiment = self.request.experiment
        self.process = os.getpid()
        self.rank = experiment.ranks[0] if self._pipes else int(os.environ["RANK"])
        self.notes.open(workspace, self.rank)
        self._echo, self._reseed = experiment.get(Echo), experiment.get(Reseed)
        if self._echo is None:
            close_streams()
            if self._pipes:
                os.setpgid(0, 0)  # So that its own children can be ended with it.
            if experiment.has(Probe):  # It may look for the model or the tokenizer.
                gc.unfreeze()
        self._lengths = dict(self.request.lengths)
        self._editor = Editor(experiment, self._lengths)
        self._answers = Answers(experiment, self.notes)
        self._nan_finder = NanFinder() if experiment.get(FindNan) else None
        if self._count:
            self._horizon.aim_at(experiment)
            return
        self._horizon: HorizonCheck = HorizonCheck(experiment, self.request.oracle)
        position = experiment.horizon.position
        marks = position.loaders if self._pipes else as_rank(position, self.rank).loaders
        self._marks = {mark.loader: mark for mark in marks}
        self._pending: dict[str, list[BatchAddress]] = {}  # What a jump has yet to give.

    def _become_server(self) -> None:
        """Stay here, so that later trials need not build the model and run these batches again."""
        handles, self._handles, self._fork_at = self._handles, {}, None
        if not can_fork():
            return
        self.notes.set("server", os.getpid())
        self._take_up(serve(self._pipes, self._workspace))
        self.attempt.process = self.process
        self.notes.set("process", self.process)
        self.notes.set("forked", time.monotonic())
        for loader, handle in handles.items():
            if not self._count and (tags := self.prepare(loader, [*self._skipped[loader]])):
                handle.leave_out(tags)
            if self._answers.are_complete_with(loader, handle):
                self.leave()

    # Events.

    def start(self) -> None:
        self.notes.set("process", self.process)
        if self.attempt.record.observed:  # It cannot test `run.replaying`.
            silence_trackers()
            refuse_requests(CHANGING)
        if self._fork_at is not None:  # Their threads would forbid a fork.
            Patches().on_import(["tqdm"], lambda tqdm: setattr(tqdm.tqdm, "monitor_interval", 0))
            if not os.path.exists("/dev/nvidiactl"):  # With a GPU there is no fork to gain.
                os.environ["TOKENIZERS_PARALLELISM"] = "false"
        with_torch(self._hook_optimizers)
        if rows := self._experiment.get(FindRows):
            tell = functools.partial(self.notes.put, "answers", (FindRows, None))
            with_torch(lambda torch: RowFinder(torch, lambda: self.attempt.step >= rows.step, tell))
        if self.attempt.is_fast_forwarding:
            self.notes.set("shortfall", "Without training, the loop ended before the snapshot")
        elif self._nan_finder is not None and not self._marks:
            self._nan_finder.start()

    def fast_forwards(self, seconds: float) -> None:
        """Only a route's first trial may be cut off, so that all others come as far."""
        self.notes.set("may_take_long", True)
        if self._echo and seconds > self._experiment.start.fast_forward:
            words = f"Even without training, the loop would take {format_duration(seconds)}"
            self.notes.set("shortfall", words)
            self.leave()

    def watch(self) -> None:
        if self._experiment.start.fast_forward:  # The snapshot is loaded.
            self.notes.set("shortfall", None)
            if self._echo is None:  # A fork has just got its server's streams back.
                close_streams()
            if self._nan_finder is not None and not self._marks:
                self._nan_finder.start()

    def prepare(self, loader: str, skipped: Sequence[str]) -> set[str]:
        self.notes.set("has_loaders", True)
        skip = self._experiment.get(Skip)
        more = (tag for own, tag in (skip.tags if skip else ()) if own in (loader, EVERY_LOADER))
        self._skipped[loader] = {*skipped, *more}
        return self._skipped[loader]

    def refused(self, error: ToolkitError) -> None:
        self.notes.set("refusal", str(error))
        self.leave()

    def restored(self, loader: str, handle: LoaderHandle) -> None:
        if self._fork_at is not None:
            self._handles[loader] = handle
        if self._answers.are_complete_with(loader, handle):
            self.leave()
        if handle.resumes:
            self._jump(loader, handle)

    def iteration_starts(self, loader: str, handle: LoaderHandle) -> None:
        if self._echo and self.request.are_many and loader not in self._compared:
            self._compared.add(loader)
            self.notes.put(
                "has_runs_data", loader, is_as_in_run(self.attempt.folder, loader, handle)
            )
        if self._fork_at == 0:
            self._become_server()
        here = handle.next_address()
        has_new_data = 1 < here.epoch == handle.data_since(here)
        if has_new_data and self._answers.are_complete_with(loader, handle):
            self.leave()
        if not handle.resumes:
            self._pending.pop(loader, None)
        self._jump(loader, handle)

    def excused(self, may_take_long: bool) -> None:
        self.notes.set("may_take_long", may_take_long)

    def revise(
        self, loader: str, handle: LoaderHandle, address: BatchAddress
    ) -> list[SequenceAddress] | None:
        if self._fork_at == self._count:
            self._become_server()
        step, oracle = self.attempt.step, self.request.oracle
        if self._answers.are_complete:
            self.leave()
        if self._horizon.is_past_with_batch(loader, address, handle.resumes, step):
            self.leave()
        if address in self._pending.get(loader, ()):
            self._pending[loader].remove(address)
        memory = _looking.memory_in_use() if oracle and oracle.may_be_memory else ()
        batch = Given(
            self._count, self.rank, loader, address, (), step, handle.resumes, None, memory
        )
        self._count += 1
        self._note(batch)
        self.notes.set("progress", self._horizon.progress)
        if (question := self._experiment.get(ReadAlone)) and question.use[:2] == batch[:2]:
            sign_of_life = functools.partial(self.notes.set, "may_take_long", True)
            found = read_alone(handle, question, self._skipped[loader], sign_of_life)
            self.notes.put("answers", (ReadAlone, None), found)
            self.leave()
        find = self._experiment.get(FindNan)
        if self._nan_finder is not None and self._marks and find and batch.number == find.since:
            self._nan_finder.start()
        known = len(self._lengths)
        sequences, swapped, stretch = self._editor.revise(batch, handle, self._skipped[loader])
        for key in itertools.islice(self._lengths, known, None):
            self.notes.put("lengths", key, self._lengths[key])
        length = handle.count(address)
        self._note(batch._replace(length=length, swapped=swapped, stretch=stretch))
        return sequences

    def batch(self, event: BatchEvent) -> None:
        batch = self._latest.get(event.loader)
        if batch is None or batch.address != event.address:
            return
        if not batch.tags and (tags := tuple(event.tags())):
            self._note(batch._replace(tags=tags))
        if event.stage == "fetching":
            self._around_loop = _looking.own_calls()
            if self._reseed is not None and batch.number >= self._reseed.since:
                _looking.reseed(self._reseed.seed)
                self._reseed = None

    def update(self, optimizer: Any) -> None:
        if self.attempt.is_fast_forwarding:
            return
        self._has_optimizer = True
        rates = (float(group.get("lr") or 0) for group in optimizer.param_groups)
        self.notes.put("rates", self._count - 1, max(rates, default=0.0))
        while self._real_rates:  # A schedule works from the rate that it has set.
            group, group["lr"] = self._real_rates.pop()

    def metrics(self, event: MetricsEvent) -> None:
        oracle, loss, row = self.request.oracle, self.request.loss, event.row
        is_past = self._horizon.is_past_with_log(event.step)
        self.notes.set("progress", self._horizon.progress)
        if loss in row:
            self.notes.put("losses", event.step, row[loss])
        if not self._has_optimizer and (rate := next(filter(is_learning_rate, row), None)):
            self.notes.put("rates", self._count - 1, row[rate])
        if symptom := oracle and oracle.check(event.step, row):
            if self._echo and self._echo.pdb:
                raise _Met(symptom)
            self.leave(symptom)
        if is_past:
            self.leave()

    # Ends.

    def crashed(self, error: BaseException) -> NoReturn:
        self._note_nan_origin()
        hide_own_frames(error)
        report = diagnostics.capture(error, clear_frames=False, with_vars=self._echo is not None)
        symptom = Symptom(
            error.symptom.signature if isinstance(error, _Met) else signature_of(report),
            headline(report),
            self.attempt.step if hasattr(self, "attempt") else 0,
            tag_being_read(error),
            _looking.operands_of(error, self._around_loop),
            report.to_json() if self._echo else None,
        )
        is_real = not (hasattr(self, "attempt") and self.attempt.is_fast_forwarding)
        if self._echo and self._echo.pdb and is_real and self._takes_the_terminal():
            import pdb

            self.notes.set("symptom", symptom)
            print_report(report)
            pdb.post_mortem(error.__traceback__)
        self.leave(symptom)

    def _takes_the_terminal(self) -> bool:
        """Of ranks that fail together, only one can have the debugger."""
        try:
            (self._workspace / "debugger").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def leave(self, symptom: Symptom | None = None) -> NoReturn:
        """An exception could be caught, or be raised in a thread that only fetches batches."""
        self.notes.set("progress", self._horizon.progress)
        if symptom is not None:
            self._note_nan_origin()
            self.notes.set("symptom", symptom)
        self.notes.set("is_over", True)
        exit_at_once(0 if self._pipes else _LINGER_SECONDS)

    def _note(self, batch: Given) -> None:
        self._latest[batch.loader] = batch
        self.notes.put("given", batch[:2], batch)

    def _note_nan_origin(self) -> None:
        if (finder := self._nan_finder) is not None:
            finder.stop()
            self.notes.put("answers", (FindNan, None), finder.origin)

    def _hook_optimizers(self, torch: Any) -> None:
        def hold_rate(optimizer: Any, *_: object) -> None:
            if torch.compiler.is_compiling() or (cap := self._experiment.get(CapRate)) is None:
                return
            for group in optimizer.param_groups if self._count > cap.since else ():
                if float(group.get("lr") or 0) > cap.most:
                    self._real_rates.append((group, group["lr"]))
                    group["lr"] = cap.most

        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(hold_rate)

    def _jump(self, loader: str, handle: LoaderHandle) -> None:
        """Go to the next batch that the route wants. A loader with none in hand gives its last."""
        last, mark = self._experiment.start.last, self._marks.get(loader)
        if last is None or mark is None:
            return
        (self._awaited.add if awaits_data(handle, mark.address) else self._awaited.discard)(loader)
        if self._awaited:  # Hurry through this pass.
            here = handle.next_address()
            handle.go_to(here._replace(batch=max((handle.count(here) or 0) - 1, here.batch)))
            return
        if loader not in self._pending:
            count = last - 1 if mark.is_open or loader == next(reversed(self._marks)) else 0
            earlier = itertools.islice(batches_before(handle, mark.address), count)
            self._pending[loader] = [*reversed(list(earlier)), mark.address]
        if self._pending[loader]:
            handle.go_to(self._pending[loader][0])


class _Met(FloatingPointError):
    """A logged value is the failure, and the debugger needs an exception to stop at."""

    def __init__(self, symptom: Symptom) -> None:
        super().__init__(symptom.headline)
        self.symptom = symptom
