"""Starting all ranks of a trial: on this machine, or on those of a Slurm allocation.

Each machine confines its own ranks. The lab talks to the others through srun's input and output,
so that needs no port of its own and no shared folder.
"""

import base64
import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from string import ascii_letters
from typing import Any, NamedTuple

from toolkit import _startup
from toolkit._confinement import Confinement
from toolkit._errors import ToolkitError, ToolkitRuntimeError
from toolkit.replay._protocol import WORKSPACE_VARIABLE, TrialRequest
from toolkit.runs._api import free_port

_RANKS_PER_CORE = 4
# srun keeps a task's line whole only up to 1,024 bytes.
_LINE_BYTES = 800
_SERVE_NODE = "from toolkit.replay._nodes import serve_node; serve_node()"
_POLL_SECONDS = 0.005
# In place of torchrun, which takes seconds to start and does not tell which signal ended a rank.
_LAUNCH = """
import json, os, sys
folder, ranks, command = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:]
children = {os.spawnvpe(os.P_NOWAIT, command[0], command, os.environ | own): own for own in ranks}
while children:
    child, status = os.wait()
    with open(f"{folder}/exit{children.pop(child)['RANK']}", "w") as file:
        file.write(str(os.waitstatus_to_exitcode(status)))
"""


class Invocation(NamedTuple):
    """What to start. `variables` are added to the machine's own; `streams` are `Popen`'s."""

    command: list[str]
    variables: dict[str, str]
    cwd: Path | None
    streams: dict[str, Any]

    def start(self, confinement: Confinement, **options: Any) -> "subprocess.Popen[bytes]":
        env = _unhooked_environment() | self.variables
        return confinement.start(self.command, env=env, cwd=self.cwd, **self.streams, **options)


def can_start(world_size: int) -> bool:
    """NCCL needs a GPU for each rank. Counting them must not start the driver."""
    devices = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (visible := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        devices = min(devices, len(list(filter(None, visible.split(",")))))
    room = devices or _RANKS_PER_CORE * (os.cpu_count() or 1)
    return _allocated(world_size) > 1 or world_size <= room


def _allocated(world_size: int) -> int:
    """Return how many machines of the user's allocation can share the ranks evenly."""
    count = int(os.getenv("SLURM_JOB_NUM_NODES") or 1) if shutil.which("srun") else 1
    return next(nodes for nodes in range(count, 0, -1) if world_size % nodes == 0)


class Nodes:
    """The machines that run a trial's ranks."""

    def __init__(self, confinement: Confinement, home: Path, world_size: int) -> None:
        self.world_size, self._count = world_size, _allocated(world_size)
        self._here, self._srun = _Node(confinement, 0), None
        self._meeting: tuple[str, str] | None = None
        if self._count > 1:
            sizes = [f"--nodes={self._count}", f"--ntasks={self._count}", "--ntasks-per-node=1"]
            srun = ["srun", "--overlap", "--kill-on-bad-exit", "--cpu-bind=none", *sizes]
            self._srun = subprocess.Popen(
                [*srun, sys.executable, "-P", "-c", _SERVE_NODE, str(home)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_unhooked_environment(),
            )

    def start(self, program: Invocation, request: TrialRequest, before: list[str]) -> None:
        """`before` is a command that runs first on each machine, and then becomes its arguments."""
        if self._meeting is None:
            self._meeting = self._ask("address")[0] if self._srun else ("127.0.0.1", free_port())
        shared = {
            "MASTER_ADDR": self._meeting[0],
            "MASTER_PORT": self._meeting[1],
            "WORLD_SIZE": str(self.world_size),
            "ROLE_WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.world_size // self._count),
            "GROUP_WORLD_SIZE": str(self._count),
            "TORCHELASTIC_RUN_ID": "trial",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        self._ask("start", program._replace(variables=program.variables | shared), request, before)

    def collect(self, workspace: Path) -> bool:
        """Copy what the ranks have noted to `workspace`, and tell whether all have ended."""
        answers = self._ask("news")
        for name, added in (item for news, _ in answers for item in news.items()):
            with (workspace / name).open("ab") as file:
                file.write(added)
        return all(has_ended for _, has_ended in answers)

    def send(self, rank: int, process: int, number: int) -> None:
        self._ask("send", rank, process, number)

    def end_trial(self) -> None:
        self._ask("end_trial")

    def stop_servers(self) -> None:
        if self._meeting is not None:
            self._meeting = None
            self._ask("stop_servers")

    def must_repeat(self, failure: str) -> bool:
        return any(self._ask("must_repeat", failure))

    def close(self) -> None:
        self._here.stop_servers()
        if self._srun is not None:
            self._srun.communicate()

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of each `_Node`, and return their results in their order."""
        if (srun := self._srun) is None or srun.stdin is None or srun.stdout is None:
            return [getattr(self._here, method)(*arguments)]
        with contextlib.suppress(BrokenPipeError):
            srun.stdin.write(base64.b64encode(pickle.dumps((method, arguments))) + b"\n")
            srun.stdin.flush()
        texts, due = [b""] * self._count, self._count
        while due:
            if not (line := srun.stdout.readline()):
                raise ToolkitRuntimeError(
                    f"srun could not run the trial on {self._count} machines: it has exited with "
                    f"{srun.wait()}. Each needs {sys.executable} and the run's folder."
                )
            mark, node, text = [*line.split(), b"", b"", b""][:3]
            if mark == b"toolkit:":  # A site's prolog may print too.
                texts[int(node)] += text
                due -= not text
        answers = [pickle.loads(base64.b64decode(text)) for text in texts]
        if error := next((one for one in answers if isinstance(one, ToolkitError)), None):
            raise error
        return answers


class _Node:
    """One machine's part in a trial. Its ranks are servers, which outlast the trial if they can.

    In their folder each has a pipe for `requests`, the `group` of processes and the `status` of its
    trial, the trial's `notes`, and its own `exit` status.
    """

    def __init__(self, confinement: Confinement, number: int) -> None:
        self._confinement, self._number = confinement, number
        self._launcher: subprocess.Popen[bytes] | None = None
        self._started: tuple[Invocation, list[str]] | None = None

    def address(self) -> tuple[str, str]:
        return os.environ["SLURMD_NODENAME"], free_port()

    def start(self, program: Invocation, request: TrialRequest, before: list[str]) -> None:
        if self._started != (program, before) or self._files("exit"):
            self.stop_servers()
            self._start_servers(program, request, before)
        else:
            for path in self._files("notes", "debugger"):
                path.unlink()
            for path in self._files("status"):
                os.truncate(path, 0)
            request.save(self._workspace)
        self._told: dict[str, int] = {}
        os.write(self._pipes[0], os.fsencode(self._workspace))

    def _start_servers(self, program: Invocation, request: TrialRequest, before: list[str]) -> None:
        self._workspace = workspace = Path(tempfile.mkdtemp(dir=self._confinement.shared))
        request.save(workspace)
        ranks = self._variables_of_ranks(program.variables)
        self._pipes = []
        for own in ranks:
            (workspace / f"status{own['RANK']}").touch()
            os.mkfifo(pipe := workspace / f"requests{own['RANK']}")
            self._pipes.append(os.open(pipe, os.O_RDWR))
        launcher = [sys.executable, "-IS", "-c", _LAUNCH, str(workspace), json.dumps(ranks)]
        paths = [_startup.SITE, (os.environ | program.variables).get("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            WORKSPACE_VARIABLE: str(workspace),
        }
        launch = program._replace(
            command=[*before, *launcher, *program.command], variables=program.variables | variables
        )
        self._launcher = launch.start(self._confinement, start_new_session=True)
        self._started = program, before

    def _variables_of_ranks(self, shared: dict[str, str]) -> list[dict[str, str]]:
        """Those that torchrun sets, and Slurm's, from which a program may take its rank."""
        count, ranks = int(shared["LOCAL_WORLD_SIZE"]), []
        defaults = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", *["OMP_NUM_THREADS"] * (count > 1)]
        unset = [name for name in defaults if name not in os.environ | shared]
        for local in range(count):
            rank = self._number * count + local
            own: dict[str, object] = dict.fromkeys(unset, 1)
            own |= {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local}
            own |= {"GROUP_RANK": self._number, _startup.RANK_VARIABLE: 1}
            if "SLURM_PROCID" in os.environ:
                own |= {"SLURM_PROCID": rank, "SLURM_NTASKS": shared["WORLD_SIZE"]}
                own |= {"SLURM_LOCALID": local, "SLURM_NTASKS_PER_NODE": count}
            ranks.append({name: str(value) for name, value in own.items()})
        return ranks

    def _files(self, *stems: str) -> list[Path]:
        return [path for stem in stems for path in self._workspace.glob(f"{stem}*")]

    def news(self) -> tuple[dict[str, bytes], bool]:
        ended = {path.name.lstrip(ascii_letters) for path in self._ended("status", "exit")}
        has_ended = self._launcher is None or self._launcher.poll() is not None
        added = {}
        for path in self._files("status", "exit", "notes"):
            with path.open("rb") as file:
                file.seek(self._told.get(path.name, 0))
                added[path.name] = file.read()
                self._told[path.name] = file.tell()
        return added, has_ended or len(ended) == len(self._pipes)

    def _ended(self, *stems: str) -> list[Path]:
        return [path for path in self._files(*stems) if path.stat().st_size]

    def send(self, rank: int, process: int, number: int) -> None:
        """Another machine's process number means some other process here."""
        if (self._workspace / f"notes{rank}").exists():
            send(process, number)

    def end_trial(self) -> None:
        if self._launcher is None or self._kill_trial() < len(self._pipes):
            self.stop_servers()  # One is still loading, or could not fork.
            return
        while len(self._ended("status")) < len(self._pipes) and not self._files("exit"):
            time.sleep(_POLL_SECONDS)
        self._confinement.tidy()

    def _kill_trial(self) -> int:
        groups = [int(path.read_text()) for path in self._ended("group")]
        for group in groups:
            send(group, signal.SIGKILL)
            send(-group, signal.SIGKILL)
        for path in self._files("group"):  # Those numbers may soon be other processes'.
            path.unlink()
        return len(groups)

    def stop_servers(self) -> None:
        launcher, self._launcher, self._started = self._launcher, None, None
        if launcher is not None:
            send(-launcher.pid, signal.SIGKILL)
            launcher.wait()
            self._kill_trial()
            for pipe in self._pipes:
                os.close(pipe)
            shutil.rmtree(self._workspace, ignore_errors=True)

    def must_repeat(self, failure: str) -> bool:
        return self._confinement.must_repeat(failure)


def serve_node() -> None:
    """Be one machine's `_Node`, under srun, until the input ends."""
    number = int(os.environ["SLURM_NODEID"])
    calls, answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with Confinement(Path(sys.argv[1])) as confinement, contextlib.suppress(KeyboardInterrupt):
        node = _Node(confinement, number)
        try:
            for line in calls:
                method, arguments = pickle.loads(base64.b64decode(line))
                try:
                    result = getattr(node, method)(*arguments)
                except ToolkitError as error:
                    result = error
                text = base64.b64encode(pickle.dumps(result))
                parts = [text[at : at + _LINE_BYTES] for at in range(0, len(text), _LINE_BYTES)]
                for part in [*parts, b""]:
                    os.write(answers, b"toolkit: %d %s\n" % (number, part))
        finally:
            node.stop_servers()


def send(process: int, number: int) -> None:
    if process:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


def _unhooked_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != _startup.VARIABLE}
