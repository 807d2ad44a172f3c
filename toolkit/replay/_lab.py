"""Running trials from the outside, where a segfault, a kill or a hang is just a result."""

import contextlib
import itertools
import json
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from toolkit import _startup
from toolkit._confinement import Confinement
from toolkit._errors import ToolkitRuntimeError
from toolkit._logging import log
from toolkit.replay._experiment import (
    SOON,
    Anew,
    CapRate,
    Drop,
    Echo,
    Experiment,
    FindNan,
    OutOfBudget,
    OwnCode,
    Probe,
    Progress,
    Reseed,
    Skip,
    Swap,
    Trace,
)
from toolkit.replay._nodes import Invocation, Nodes, send
from toolkit.replay._oracles import COLLECTIVE, STALL, Oracle, Symptom
from toolkit.replay._protocol import Heard, Lengths, TrialRequest
from toolkit.replay._routes import Case, ranks_at
from toolkit.runs._api import (
    Handover,
    RunFolder,
    changed_sources,
    one_rank_environment,
    script_command,
)

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_NEWS = 10
_QUICK_SECONDS = 1
# What an edited trial may take between two signs of life, beside the longest wait in a good one.
_LEAST_PATIENCE_SECONDS = 10
_PATIENCE_FACTOR = 10

_SERVE_CONFIG = "from toolkit.replay._trial._trial import serve_config; serve_config()"
# The copies are written in the confinement, so the user's files stay as they are.
_WITH_OWN_CODE = """
import json, os, pathlib, sys
for path, copy in json.loads(sys.argv[1]):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).write_bytes(pathlib.Path(copy).read_bytes())
os.execv(sys.argv[2], sys.argv[2:])
"""


class _Snapshot(NamedTuple):
    """A trial of `experiment` that has stayed before batch `number`, as a server."""

    experiment: Experiment
    number: int

    def serves(self, other: Experiment) -> bool:
        own, first_edit = self.experiment, _first_edit(other)
        if other.has(Echo) or other.has(Anew):
            return False
        if (own.start, own.ranks) != (other.start, other.ranks):
            return False
        tags = [skip.tags if (skip := one.get(Skip)) else frozenset() for one in (own, other)]
        places = [one.horizon.position for one in (own, other)]
        if self.number:
            return tags[0] == tags[1] and places[0] == places[1] and self.number <= first_edit
        # The program may have read its loader's epoch by now.
        epochs = [[mark.address.epoch for mark in place.loaders] for place in places]
        return tags[0] <= tags[1] and (own.start.last is None or epochs[0] == epochs[1])


class ProcessLab:
    """Runs one trial at a time, confined, and remembers its trace.

    Args:
        overrides: What the user gave again: the run's secrets.
        are_many: Whether it pays to keep what the first trial imports and builds.
        keeps_stdout: False sends what the program prints to stderr.

    Attributes:
        at_hand: An experiment whose start the lab has ready, if there is one.
    """

    def __init__(
        self,
        folder: RunFolder,
        overrides: Sequence[str] = (),
        *,
        are_many: bool = False,
        keeps_stdout: bool = True,
    ) -> None:
        self._folder, self._record = folder, folder.read()
        self._command = [sys.executable, "-P", "-c", _SERVE_CONFIG]
        self._overrides = list(overrides)
        if self._record.config is None:
            self._command, self._overrides = script_command(folder, overrides)
        self._are_many, self._stdout = are_many, None if keeps_stdout else 2
        self._oracle: Oracle | None = None
        self._loss: str | None = None
        self._stall_limits: tuple[float, float] | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._nodes: Nodes | None = None
        self._has_own_code = False
        self._snapshot: _Snapshot | None = None
        self._traces: dict[tuple[Experiment, int], Trace] = {}
        self._lengths: Lengths = {}
        self._longest_good_wait: float | None = None
        self._costs: list[float] = []
        self._last_told = time.monotonic()
        self._deadline = math.inf

    def __enter__(self) -> Self:
        self._confinement = Confinement(self._folder.path).__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_server()
        if self._nodes is not None:
            self._nodes.close()
        self._confinement.__exit__()

    def look_for(self, case: Case, stall_limits: tuple[float, float] | None) -> None:
        """`stall_limits` are the idle seconds that are a stall: in a step, and where excused."""
        self._oracle, self._loss = case.oracle, case.oracle.metric or case.loss
        self._stall_limits = stall_limits
        self._traces.clear()

    def allow(self, seconds: float) -> None:
        """Begin no trial once so many seconds have passed."""
        self._deadline = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def is_quick(self) -> bool:
        return min(self._costs[-3:], default=math.inf) < _QUICK_SECONDS

    @property
    def at_hand(self) -> Experiment | None:
        return self._snapshot.experiment if self._snapshot else None

    def run(self, experiment: Experiment, attempt: int = 0) -> Trace:
        if (key := (experiment, attempt)) in self._traces:
            return self._traces[key]
        if self.seconds_left <= 0:
            raise OutOfBudget
        if time.monotonic() - self._last_told > _SECONDS_BETWEEN_NEWS and not experiment.has(Echo):
            self._last_told = time.monotonic()
            left = f", and {self.seconds_left:.0f} s left" * math.isfinite(self._deadline)
            log.info("  %d trials so far%s", len(self._costs), left)
        trace, has_started = self._run_once(experiment)
        confiner = self._nodes if self._nodes and len(experiment.ranks) > 1 else self._confinement
        while confiner.must_repeat(self._novel_failure(experiment, trace)):
            self._stop_server()
            self._stop_ranks()
            trace, has_started = self._run_once(experiment)
        if not (has_started or experiment.has(OwnCode)):
            cause = trace.refusal or "its code failed to load, or never called runs.start."
            raise ToolkitRuntimeError(f"Cannot rebuild the run {self._folder}: {cause}")
        self._traces[key] = trace
        return trace

    def _novel_failure(self, experiment: Experiment, trace: Trace) -> str:
        is_question = not isinstance(experiment.get(Probe), Echo | FindNan | None)
        is_known = self._oracle is not None and self._oracle.is_met_by(trace.symptom)
        return "" if is_question or is_known or not trace.symptom else trace.symptom.headline

    def _run_once(self, experiment: Experiment) -> tuple[Trace, bool]:
        workspace = self._confinement.shared / str(len(self._costs))
        workspace.mkdir()
        ranks = [Heard(workspace / f"notes{rank}") for rank in experiment.ranks]
        size = ranks_at(experiment.horizon.position, self._record)
        request = TrialRequest(
            experiment, self._oracle, self._loss, size, self._lengths, self._are_many
        )
        began = time.monotonic()
        try:
            (self._run_alone if len(ranks) == 1 else self._run_together)(request, workspace, ranks)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
        for heard in ranks:
            self._lengths |= heard.lengths
        self._costs.append(time.monotonic() - (ranks[0].forked or began))
        trace = replace(_merged(ranks), seconds=time.monotonic() - began)
        return trace, any(heard.process for heard in ranks)

    # One rank, as a fork of a server.

    def _run_alone(self, request: TrialRequest, workspace: Path, ranks: list[Heard]) -> None:
        experiment, (heard,) = request.experiment, ranks
        echo, first_edit = experiment.get(Echo), _first_edit(experiment)
        if self._has_own_code != experiment.has(OwnCode):
            self._stop_server()
        if (snapshot := self._snapshot) is not None:
            is_far_back = snapshot.number + 2 * SOON < first_edit < math.inf and not self.is_quick
            if is_far_back or not snapshot.serves(experiment):
                self._ask_server(b"")
                self._reply(heard)
                self._snapshot = None
        if self._are_many and self._snapshot is None and not (echo and echo.pdb):
            number = int(first_edit) - SOON // 2 if 2 * SOON < first_edit < math.inf else 0
            request = request._replace(fork_at=number)
        request.save(workspace)
        server = self._server or self._start_server(experiment)
        self._ask_server(os.fsencode(workspace))

        def has_ended() -> bool:
            is_ready = select.select([self._replies], [], [], _POLL_SECONDS)[0]
            return bool(is_ready) or server.poll() is not None

        try:
            self._follow(experiment, ranks, has_ended, lambda one, n: send(one.process, n))
            _note_death(heard, self._reply(heard))
        except SystemExit:
            send(heard.process, signal.SIGKILL)
            raise
        finally:
            if heard.process and not echo:
                send(-heard.process, signal.SIGKILL)
        self._confinement.tidy()
        if heard.server in (0, heard.process) or self._server is None:
            self._snapshot = None
        elif request.fork_at is not None:
            self._snapshot = _Snapshot(experiment, request.fork_at)

    def _start_server(self, experiment: Experiment) -> "subprocess.Popen[bytes]":
        self._stop_ranks()
        (hears, self._requests), (self._replies, answers) = os.pipe(), os.pipe()
        is_distributed = self._record.latest.distributed or "RANK" in os.environ
        variables = one_rank_environment() if is_distributed else {}
        self._has_own_code = experiment.has(OwnCode)
        pipes = [hears, answers]
        program = self._program(variables, pipes)
        program = program._replace(command=[*self._prelude(experiment), *program.command])
        # Only the first shows what the program prints as it loads, which may be an error.
        if not experiment.has(Echo):
            stream = subprocess.DEVNULL if self._costs else 2
            program = program._replace(streams={"stdout": stream, "stderr": stream})
        self._server = program.start(self._confinement, pass_fds=pipes)
        os.close(hears)
        os.close(answers)
        return self._server

    def _ask_server(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._requests, line + b"\n")

    def _reply(self, heard: Heard) -> int:
        """Wait for the exit status of a trial, or of a second server."""
        if (server := self._server) is None:
            return 0
        while not (is_ready := select.select([self._replies], [], [], _POLL_SECONDS)[0]):
            if server.poll() is not None:
                break
        reply = json.loads((is_ready and os.read(self._replies, 1 << 20)) or "null")
        if isinstance(reply, int):
            return reply
        heard.trace.refusal = heard.trace.refusal or reply
        status = server.wait()  # It has refused, or it could not fork and was the trial itself.
        self._stop_server()
        return status

    def _stop_server(self) -> None:
        if self._server is not None:
            os.close(self._requests)
            os.close(self._replies)
            self._server.kill()
            self._server.wait()
            self._server = self._snapshot = None

    # All ranks, each as a fork of its own server.

    def _run_together(self, request: TrialRequest, workspace: Path, ranks: list[Heard]) -> None:
        self._stop_server()
        if self._nodes is not None and self._nodes.world_size != len(ranks):
            self._nodes.close()
            self._nodes = None
        nodes = self._nodes = self._nodes or Nodes(self._confinement, self._folder.path, len(ranks))
        nodes.start(self._program({}, []), request, self._prelude(request.experiment))

        def signal_to(heard: Heard, number: int) -> None:
            nodes.send(ranks.index(heard), heard.process, number)

        def has_ended() -> bool:
            time.sleep(_POLL_SECONDS)
            have_exited = nodes.collect(workspace)
            for (rank, heard), stem in itertools.product(enumerate(ranks), ("status", "exit")):
                with contextlib.suppress(FileNotFoundError, ValueError):
                    status = int((workspace / f"{stem}{rank}").read_text())
                    heard.catch_up()
                    _note_death(heard, status)
            # A rank that has only lost a peer may be the first to say so.
            symptoms = [heard.trace.symptom for heard in ranks]
            has_cause = any(one and one.signature != COLLECTIVE for one in symptoms)
            are_over = all(heard.is_over or heard.trace.symptom for heard in ranks)
            is_debugged = any(
                heard.trace.symptom and heard.trace.symptom.report and not heard.is_over
                for heard in ranks
            )
            return have_exited or ((has_cause or are_over) and not is_debugged)

        try:
            self._follow(request.experiment, ranks, has_ended, signal_to)
        finally:
            nodes.end_trial()

    def _stop_ranks(self) -> None:
        if self._nodes is not None:
            self._nodes.stop_servers()

    # Either.

    def _prelude(self, experiment: Experiment) -> list[str]:
        if not experiment.has(OwnCode):
            return []
        sources = [source for source in changed_sources(self._folder) if source.is_whole]
        copies = [[str(source.path), str(source.copy)] for source in sources]
        return [sys.executable, "-P", "-c", _WITH_OWN_CODE, json.dumps(copies)]

    def _program(self, variables: dict[str, str], pipes: list[int]) -> Invocation:
        handover = Handover(str(self._folder.path), self._overrides, pipes=pipes)
        # Without it, a GPU reports an error at some later line.
        variables = {**variables, **handover.environment(), "CUDA_LAUNCH_BLOCKING": "1"}
        if observed := self._record.observed:
            script = self._record.script and self._folder.locate(self._record.script)
            orders = {"process": 0, "script": script and os.path.realpath(script)}
            own = {"PYTHONPATH": os.getenv("PYTHONPATH", "")} | observed.variables
            variables = _startup.environment_with_hook(own, orders) | variables
        cwd = self._folder.locate(self._record.cwd)
        return Invocation(self._command, variables, cwd, {"stdout": self._stdout})

    def _follow(
        self,
        experiment: Experiment,
        ranks: list[Heard],
        has_ended: Callable[[], bool],
        signal_to: Callable[[Heard, int], None],
    ) -> None:
        """Read the notes until the trial ends, and end one that hangs."""
        echo, last_sign, longest_wait = experiment.get(Echo), time.monotonic(), 0.0
        while True:
            try:
                is_last = has_ended()
            except KeyboardInterrupt:
                if echo and echo.pdb:  # There, Ctrl-C is meant for the debugger.
                    continue
                for heard in ranks:
                    signal_to(heard, signal.SIGKILL)
                raise
            now = time.monotonic()
            if all(heard.process for heard in ranks):
                longest_wait = max(longest_wait, now - last_sign)
            if sum(heard.catch_up() for heard in ranks):
                last_sign = now
            if is_last:
                break
            running = [heard for heard in ranks if not (heard.is_over or heard.trace.symptom)]
            limit = max((self._patience(experiment, heard) for heard in running), default=math.inf)
            for heard in running if now - last_sign > limit else ():
                heard.trace.symptom = Symptom(STALL, f"no progress for {limit:g} s", _step(heard))
                if echo is not None:  # It shows its stack.
                    signal_to(heard, signal.SIGUSR1)
                    time.sleep(0.2)
                signal_to(heard, signal.SIGKILL)
        if not any(
            heard.trace.symptom and heard.trace.symptom.signature == STALL for heard in ranks
        ):
            self._longest_good_wait = max(self._longest_good_wait or 0, longest_wait)

    def _patience(self, experiment: Experiment, heard: Heard) -> float:
        echo = experiment.get(Echo)
        has_hung = self._oracle is not None and self._oracle.signature in (STALL, COLLECTIVE)
        if not heard.process or (echo and echo.pdb and not has_hung):
            return math.inf
        limit = math.inf
        if self._stall_limits and (heard.trace.given or not experiment.horizon.position.loaders):
            limit = self._stall_limits[heard.may_take_long]
        if not (echo or experiment.has(FindNan)) and self._longest_good_wait is not None:
            # Where nothing hung in the run, a long wait is more likely an evaluation than a hang.
            least = _LEAST_PATIENCE_SECONDS * (1 if has_hung else 60)
            limit = min(limit, round(max(least, _PATIENCE_FACTOR * self._longest_good_wait)))
        return limit


def _first_edit(experiment: Experiment) -> float:
    """Up to this batch, a trial is the same without its edits."""
    parts = (*experiment.interventions, *experiment.probes)
    sinces = [part.since for part in parts if isinstance(part, Swap | Reseed | CapRate | FindNan)]
    drop = experiment.get(Drop)
    return min([*sinces, *(use.number for use in (drop.uses if drop else ())), math.inf])


def _note_death(heard: Heard, status: int) -> None:
    if status and heard.trace.symptom is None and not heard.is_over:
        name = signal.Signals(-status).name if status < 0 else f"code {status}"
        words = f"killed by {name}" if status < 0 else f"exited with {name}"
        heard.trace.symptom = Symptom(("killed", name), words, _step(heard))


def _step(heard: Heard) -> int:
    return max((batch.step for batch in heard.trace.given.values()), default=0)


def _merged(ranks: list[Heard]) -> Trace:
    """The failure is that of a rank which has one of its own, if any has."""
    traces = [heard.trace for heard in ranks]
    failed = [trace for trace in traces if trace.symptom]
    failed.sort(key=lambda one: bool(one.symptom and one.symptom.signature in (STALL, COLLECTIVE)))
    leading = next(iter(failed), traces[0])
    if shortfall := next((trace.shortfall for trace in traces if trace.shortfall), None):
        # What goes wrong with made-up answers says nothing about the run.
        return Trace(
            shortfall=f"{shortfall}{f': {leading.trouble}' if failed else '.'}",
            answers=leading.answers,
        )
    progress = Progress(*map(max, zip(*(trace.progress for trace in traces), strict=True)))
    return replace(
        leading,
        given={key: batch for trace in traces for key, batch in trace.given.items()},
        progress=progress,
        refusal=next((trace.refusal for trace in traces if trace.refusal), None),
    )
