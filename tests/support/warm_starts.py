"""Starts `python -m toolkit` and torchrun as forks of a Python that has imported their libraries.

The fork is this process's own child, with the arguments, folder, environment and streams that
`Popen` was given, and it imports `toolkit` itself. Scripts, `python -c`, and whatever a fork starts
begin from nothing, so those are the ways to test start-up and the order of imports.
`pytest --cold` starts everything from nothing.
"""

import contextlib
import ctypes
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

LIBRARIES = (
    "concurrent.futures.thread",
    "docstring_parser",
    "google.protobuf.descriptor_pb2",
    "google.protobuf.text_format",
    "html",
    "importlib.metadata",
    "multiprocessing.connection",
    "numpy.random",
    "numpy.typing",
    "pydantic.fields",
    "pydantic.type_adapter",
    "ssl",
    "typer",
)
TORCH = ("torch", "torch._dynamo")  # The first optimizer imports the second.
IMPORTS_TORCH = re.compile(rb"^(from torch\b|import [\w., ]*\btorch\b)", re.MULTILINE)

# Python or a library reads these as it loads, which is too early for a fork.
READ_AT_START = re.compile("PYTHON|LANG|LC_|LD_|TZ|TMPDIR|OMP_|OPENBLAS_|CUDA_|TORCH_|FORCE_COLOR")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
COLD_OPTIONS = ("executable", "preexec_fn", "pass_fds", "shell", "uid", "gid", "gids")
PR_SET_CHILD_SUBREAPER = 36


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process from nothing")


@pytest.fixture(scope="session", autouse=True)
def _warm_starts(pytestconfig):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name, value in ONE_THREAD.items():
            patch.setenv(name, value)
        if sys.platform == "linux" and not pytestconfig.getoption("cold"):
            patch.setenv("PYTHONPATH", str(Path(__file__).with_name("quick_start")), os.pathsep)
            patch.setattr(subprocess.Popen, "_execute_child", forking(ForkServers(stack)))
        yield


def forking(servers):
    """Replace only the step that makes the process. Pipes, waits and signals stay `Popen`'s."""
    execute = subprocess.Popen._execute_child
    signature = inspect.signature(execute)

    def execute_child(process, *arguments):
        call = signature.bind(process, *arguments).arguments
        streams = [call[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [own if given == -1 else given for own, given in enumerate(streams)]
        is_plain = not any(call[name] for name in COLD_OPTIONS) and call["process_group"] == -1
        if not is_plain or not isinstance(call["args"], list) or any(map(os.isatty, streams)):
            return execute(process, *arguments)
        env = os.environ if call["env"] is None else call["env"]
        request = {
            "command": [*map(os.fsdecode, call["args"])],
            "cwd": os.path.abspath(call["cwd"] or "."),
            "env": {name: os.fsdecode(value) for name, value in env.items()},
            "new_session": call["start_new_session"],
        }
        if (pid := servers.fork(request, streams)) is None:
            return execute(process, *arguments)
        process.pid, process._child_created = pid, True
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        process._close_pipe_fds(*(call[name] for name in ends))

    return execute_child


def libraries_for(command, cwd):
    """The toolkit does more when torch is loaded, so only a program that imports it gets it."""
    if command[:3] == [sys.executable, "-m", "torch.distributed.run"]:
        return ("torch.distributed.launcher",)
    if command[:3] != [sys.executable, "-m", "toolkit"]:
        return ()
    words, programs = command[3:], []
    if words[:1] == ["run"]:
        programs = [Path(cwd, word) for word in words if word.endswith(".py")]
    elif words[:1] == ["resume"]:
        programs = list(Path(cwd).glob("*.py"))
    uses_torch = [os.path.isfile(p) and IMPORTS_TORCH.search(p.read_bytes()) for p in programs]
    return LIBRARIES + TORCH if programs and all(uses_torch) else LIBRARIES


class ForkServers:
    """One for each module and set of libraries, started when it is first needed."""

    def __init__(self, stack):
        self._stack, self._env, self._owner = stack, dict(os.environ), os.getpid()
        self._connections, self._lock = {}, threading.Lock()
        self._prctl = ctypes.CDLL(None).prctl

    def fork(self, request, streams):
        """Return the child's process id, or None if it must start from nothing."""
        libraries = libraries_for(request["command"], request["cwd"])
        changed = {name for name, _ in request["env"].items() ^ self._env.items()}
        if not libraries or any(map(READ_AT_START.match, changed)) or os.getpid() != self._owner:
            return None
        with self._lock:
            key = request["command"][2], libraries
            if key not in self._connections:
                self._connections[key] = self._start(*key)
            # The server makes an orphan, which the kernel then hands to us.
            self._prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._connections[key], [json.dumps(request).encode()], streams)
                return int(self._connections[key].recv(100))
            finally:
                self._prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def _start(self, module, libraries):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        paths = [str(Path(__file__).with_name("fork_server")), self._env.get("PYTHONPATH")]
        server = subprocess.Popen(
            [sys.executable, "-m", module, str(theirs.fileno()), *libraries],
            env={**self._env, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
            cwd="/",
            pass_fds=[theirs.fileno()],
            # Python sets up its streams for what they are at its start, and a fork's are pipes.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        theirs.close()
        self._stack.enter_context(server)
        self._stack.callback(server.kill)
        self._stack.enter_context(ours)
        assert ours.recv(100) == b"ready", server.stderr.read()
        return ours
