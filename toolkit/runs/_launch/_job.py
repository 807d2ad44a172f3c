"""What submitit runs for each run of a sweep. It is pickled to disk, so it holds no secret."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from toolkit._errors import ToolkitRuntimeError
from toolkit._extras import require
from toolkit._secrets import MaskedArguments, known_secrets, redact, remember
from toolkit.runs._report._summary import summarize
from toolkit.runs._store import _notices
from toolkit.runs._store._folder import RunFolder

_VARIABLE = "TOOLKIT_SWEEP_SECRETS"
_POLL_SECONDS = 1
_SECONDS_TO_STOP = 70  # submitit's warning comes 90 s before the time limit.


def without_secrets(commands: Sequence[Sequence[str]]) -> list[list[str | int]]:
    """Put a number in place of each argument that holds one, and it into the jobs' environment."""
    numbers: dict[str, int] = {}
    numbered: list[list[str | int]] = []
    for command in commands:
        pairs = zip(command, MaskedArguments(command).shown, strict=True)
        numbered.append(
            [w if w == shown else numbers.setdefault(w, len(numbers)) for w, shown in pairs]
        )
    os.environ[_VARIABLE] = json.dumps([list(numbers), known_secrets()])
    return numbered


class Job:
    """A command in a process of its own, so that a segfault is just a result."""

    def __init__(self, command: list[str | int], folder: Path) -> None:
        self.command, self.folder = command, folder

    def __call__(self) -> int:
        submitit = require("submitit", purpose="toolkit sweep")
        environment = submitit.JobEnvironment()
        warning = signal.Signals[f"SIG{environment.USR_SIG}"]
        # submitit would requeue at once, and so have the run killed while it saves.
        heard: dict[int, float] = {}
        before: dict[int, Any] = {
            number: signal.signal(number, lambda n, _: heard.setdefault(n, time.monotonic()))
            for number in (signal.SIGTERM, warning)
        }
        status = self._run(heard)
        is_slurm = environment.cluster == "slurm"
        may_go_on = not _is_cancelled(environment.job_id) if is_slurm else warning in heard
        if status != 0 and may_go_on and self._was_stopped(is_signalled=bool(heard)):
            before[warning](warning, None)
        return 1 if status is None else status

    def checkpoint(self) -> Any:
        """submitit calls this to requeue, and submits what it returns."""
        return require("submitit", purpose="toolkit sweep").helpers.DelayedSubmission(self)

    def _run(self, heard: dict[int, float]) -> int | None:
        """Return the exit status, or None if it is still stopping when the time is up."""
        arguments, known = json.loads(os.environ.pop(_VARIABLE, "[[], []]"))
        if not arguments and any(isinstance(word, int) for word in self.command):
            raise ToolkitRuntimeError(
                f"The job lacks the sweep's secrets, which come in the variable {_VARIABLE}. "
                "Let sbatch export the environment."
            )
        remember(known)
        command = [arguments[word] if isinstance(word, int) else word for word in self.command]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        copying = threading.Thread(target=_copy_masked, args=[process.stdout], daemon=True)
        copying.start()
        is_passed_on = False
        while process.poll() is None:
            waited = time.monotonic() - min(heard.values(), default=time.monotonic())
            if waited > _SECONDS_TO_STOP:
                break
            # Slurm may have signalled the run too, and a second signal would end it unsaved.
            if waited > _POLL_SECONDS and not is_passed_on:
                is_passed_on = True
                if _notices.STOP not in _notices.notices(RunFolder(self.folder)):
                    process.terminate()
            time.sleep(0.1)
        copying.join(_POLL_SECONDS)
        return process.returncode

    def _was_stopped(self, *, is_signalled: bool) -> bool:
        folder = RunFolder(self.folder)
        status = summarize(folder).status if folder.holds_run() else None
        return status == "stopped" or (is_signalled and status not in ("crashed", "done"))


def _copy_masked(output: IO[bytes]) -> None:
    known = known_secrets()
    for line in output:
        sys.stdout.buffer.write(os.fsencode(redact(os.fsdecode(line), known=known)))
        sys.stdout.buffer.flush()


def _is_cancelled(job: str) -> bool:
    """`scancel` sends the same SIGTERM as a preemption, but the job no longer counts as running."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%T"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=False, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return answer.stdout.strip() in ("CANCELLED", "COMPLETING")
