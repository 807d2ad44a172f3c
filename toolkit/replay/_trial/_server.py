"""A process that has done the slow part of starting the program, and forks itself for each trial.

The first server has the program's imports. A trial that it forks may become a second one, when it
has built the model and come to the batches. Where a fork is not safe, the process is the trial.
With all ranks at once, each has only a first server, which stays before the program's first line.
"""

import ast
import builtins
import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.util
import json
import os
import random
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from toolkit import diagnostics
from toolkit._confinement import can_branch, fork_branch, join_branch
from toolkit._generators import OwnGenerators
from toolkit._libraries import Patches, library_of
from toolkit.replay._experiment import Echo
from toolkit.replay._oracles import signature_of
from toolkit.replay._protocol import WORKSPACE_VARIABLE, TrialRequest
from toolkit.runs._api import freeze_heap

_OMP_PAUSE_HARD = 2
# Importing these draws no random number, so a program without a seed keeps its draws.
_IMPORTED_AHEAD = {"numpy", "torch", "transformers", "toolkit"}
_WORDS_OF_A_TWISTER = 624

# How many words of Python's generator and of NumPy's each library has taken in the server.
_draws_of_imports: dict[str, list[int]] = {}


def serve(pipes: list[int], first: Path | None = None, *, branches: bool = True) -> Path:
    """Return the folder of a trial, in the process that is to run it.

    Args:
        pipes: The lab sends each folder through one, and hears the exit status through the other.
        first: The trial that this process has begun. Its forks go on as if they were this process.
        branches: Give each fork a layer of its own.
    """
    requests, replies = pipes
    for descriptor in pipes:
        os.set_inheritable(descriptor, False)
    workspace = first or _next_request(requests)
    if first is None and TrialRequest.load(workspace).are_many:
        with OwnGenerators(0), silenced(), uncollected(), contextlib.suppress(Exception):
            _import_ahead(Path(sys.argv[0]))
    while can_fork():
        are_many = TrialRequest.load(workspace).are_many
        # A collection in the trial would copy every page that the libraries fill.
        freeze_heap() if first else gc.freeze()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        heard, told = os.pipe()
        if not (child := fork_branch(quietly=first is not None) if branches else os.fork()):
            os.close(heard)
            if first is None:
                _draw_as_imports_would()
            if are_many and child == 0:
                sys.meta_path.insert(0, _ImportTeller(told))
            break
        os.close(told)
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # It may be meant for a debugger.
        if are_many:
            with OwnGenerators(0), uncollected():
                _warm_up_reports()
                _import_along(heard)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.signal(signal.SIGINT, handler)
        os.close(heard)
        os.write(replies, b"%d\n" % status)
        workspace = _next_request(requests)
    return workspace


def serve_rank() -> None:
    """Return in each trial of this rank. Ranks share no server, since they differ from the start.

    Libraries read the rank as they load, and each Python orders a set in its own way.
    """
    workspace, server = Path(os.environ[WORKSPACE_VARIABLE]), os.getpid()
    rank, is_first = int(os.environ["RANK"]), os.environ["LOCAL_RANK"] == "0"
    requests = os.open(workspace / f"requests{rank}", os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(requests, True)
    replies = os.open(workspace / f"status{rank}", os.O_WRONLY | os.O_APPEND)
    serve([requests, replies], branches=is_first)
    if os.getpid() != server:
        (workspace / f"group{rank}").write_text(str(os.getpid()))
        os.setpgid(0, 0)
    if is_first:  # The machine's other ranks share its layer, so they had to wait for it.
        for other in range(rank + 1, rank + int(os.environ["LOCAL_WORLD_SIZE"])):
            (workspace / f"requests{other}").write_bytes(os.fsencode(workspace))
    else:
        join_branch()
    if not TrialRequest.load(workspace).experiment.has(Echo):
        close_streams()


def close_streams() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)


def _next_request(descriptor: int) -> Path:
    """An empty line ends this server, and the pipe's end all of them."""
    with contextlib.suppress(KeyboardInterrupt):
        if line := os.read(descriptor, 1 << 16).removesuffix(b"\n"):
            return Path(os.fsdecode(line))
    os._exit(0)


def exit_at_once(linger: float = 0) -> NoReturn:
    """End a trial without unwinding its program, after `linger` seconds."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if processes := sys.modules.get("multiprocessing"):
        for child in processes.active_children():
            child.kill()
    time.sleep(linger)
    os._exit(0)


def can_fork() -> bool:
    """CUDA does not survive a fork, nor do the thread pools of OpenMP, JAX or gloo."""
    threads = Path("/proc/self/task")
    if not threads.is_dir() or _has_children():  # All forks would talk to the same child.
        return False
    if _has_used_cuda(os.getpid(), len(sys.modules)) or not can_branch():
        return False

    def is_alone() -> bool:
        with contextlib.suppress(OSError):
            names = [(thread / "comm").read_text() for thread in threads.iterdir()]
            return sum(not name.startswith("jemalloc") for name in names) == 1
        return False

    if not is_alone():  # Threads that are ready for a fork, as OpenBLAS's, end before one.
        _end_openmp_threads()
        _passes_in_a_fork(lambda: True)
    return is_alone()


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _end_openmp_threads() -> None:
    """OpenMP starts them again when they are next needed, also in a fork."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for library in set(re.findall(r"/.*/lib[gi]?omp[^/\n]*\.so.*", maps)):
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(library, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)


@functools.cache
def _has_used_cuda(process: int, modules: int) -> bool:
    """Even `torch.cuda.is_available()` starts the driver, and PyTorch only admits it in a fork.

    Between trials a server only imports, so the answer holds while `modules` stays the same.
    """
    cuda = sys.modules.get("torch.cuda")
    if cuda and (
        cuda.is_initialized() or not _passes_in_a_fork(lambda: not cuda._is_in_bad_fork())
    ):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)  # Only after cuInit.


def _passes_in_a_fork(check: Callable[[], bool]) -> bool:
    with warnings.catch_warnings(action="ignore"):  # Of threads, which the check does not need.
        child = os.fork()
    if child == 0:
        status = 1
        try:
            status = int(not check())
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


class _ImportTeller:
    """Finds no module, but tells the server each name, with the environment that it is read in.

    Libraries also look for modules that they never import. So a name is told at the next search,
    if its import has begun by then. The user's own modules are left to each trial, since importing
    them may do anything.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._process = os.getpid()
        self._environment = dict(os.environ)
        self._last: tuple[str, dict[str, str]] = ("", {})
        # Without a reader, the trial must not wait.
        os.set_blocking(descriptor, False)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if os.getpid() != self._process:
            return
        package = sys.modules.get(self._last[0].partition(".")[0])
        file = getattr(package, "__dict__", {}).get("__file__")
        if self._last[0] in sys.modules and file and library_of(file):
            with contextlib.suppress(OSError):
                os.write(self._descriptor, json.dumps([*self._last, file]).encode() + b"\n")
        changes = {} if "." in name else dict(os.environ.items() - self._environment.items())
        self._last = name, changes


def _import_noting_draws(name: str) -> None:
    def positions() -> Any:
        numpy: Any = np.random.get_state(legacy=False)["state"]
        return np.array([random.getstate()[1][-1], numpy.get("pos", 0)])

    before = positions()
    importlib.import_module(name)
    if (words := (positions() - before) % _WORDS_OF_A_TWISTER).any():
        _draws_of_imports[name] = words.tolist()


def _draw_as_imports_would() -> None:
    """Take a library's draws when the program asks for it, or it gets other numbers than the run.

    `rich` and JAX draw from the global generators as they load, and the server has loaded them.
    """
    original, patches = builtins.__import__, Patches()

    def import_(name: str, *args: Any, **kwargs: Any) -> Any:
        for library in [one for one in _draws_of_imports if f"{name}.".startswith(f"{one}.")]:
            python, numpy = _draws_of_imports.pop(library)
            random.getrandbits(32 * python)
            np.random.randint(2**32, size=numpy, dtype=np.uint32)
        if not _draws_of_imports:
            patches.undo()
        return original(name, *args, **kwargs)

    if _draws_of_imports:
        patches.replace(builtins, "__import__", import_)


@functools.cache
def _warm_up_reports() -> None:
    """The first report compiles patterns, which takes longer than a small trial."""
    try:
        json.loads(os.devnull)
    except ValueError as error:
        signature_of(diagnostics.capture(error))


def _import_ahead(script: Path) -> None:
    """Import the libraries that a script begins with once, and not beside its first trial."""
    source = script.read_bytes()
    tree = ast.parse(source)
    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names = [statement.module]
        else:
            break
        if not all(_may_import_ahead(name.partition(".")[0], script) for name in names):
            break
        exec(compile(ast.Module([statement], []), script, "exec"), {})
    if "torch" in sys.modules and b"optim" in source:
        importlib.import_module("torch._dynamo")  # As the first optimizer does.


def _may_import_ahead(name: str, script: Path) -> bool:
    is_users = PathFinder.find_spec(name, [str(script.resolve().parent)]) is not None
    return not is_users and (name in _IMPORTED_AHEAD or name in sys.stdlib_module_names)


def _import_along(heard: int) -> None:
    """Import the libraries that the trial does, as it runs."""
    environment = dict(os.environ)
    with os.fdopen(os.dup(heard), "rb") as lines, silenced():
        for line in lines:
            with contextlib.suppress(Exception):
                name, variables, file = json.loads(line)
                # The program may have changed `sys.path`, and so mean another of that name.
                spec = importlib.util.find_spec(name.partition(".")[0])
                if name not in sys.modules and spec and spec.origin == file:
                    os.environ.update(variables)
                    _import_noting_draws(name)
    os.environ.clear()
    os.environ.update(environment)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Importing PyTorch spends a sixth of its time in searches for garbage, and makes little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    with open(os.devnull, "w") as sink:
        sys.stdout.flush()
        originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        for descriptor in originals:
            os.dup2(sink.fileno(), descriptor)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
