"""One run of RASR, and the messages of `_child/toolkit_sprint.py` in it."""

import contextlib
import json
import math
import os
import selectors
import shlex
import signal
import struct
import subprocess
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.datasets._base._errors import DataError, MissingFileError
from toolkit.datasets._base._spec import Array

_MODULE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_child")
_MODULE = "toolkit_sprint"
_SIZE = struct.Struct("<I")
_LONGEST_HEADER = 1 << 24
_OUTPUT_KEPT = 4000
_POLL_SECONDS = 0.2
_READ_BYTES = 1 << 20
# Leads the process group, and kills it when its input closes: when we end, however that happens.
_KEEPER = ("/bin/sh", "-c", "read _; kill -KILL 0")


class Message(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, Array]


class Rasr:
    """A running RASR. Leaving the `with` block ends it, and all that it started."""

    def __init__(self, command: Sequence[str], *, folder: str, timeout: float | None) -> None:
        self._command, self._folder = list(command), folder
        self._timeout = math.inf if timeout is None else timeout
        self._received, self._output = bytearray(), b""
        self._last_segment: str | None = None
        self._pid = os.getpid()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Rasr":
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # A forked copy must not end the parent's RASR.
            self._cleanup.close()

    def receive(self) -> Message:
        """Return the next message. One of the kind "exit" means that RASR has ended well."""
        (size,) = _SIZE.unpack(self._take(_SIZE.size))
        try:
            header = json.loads(self._take(size if size <= _LONGEST_HEADER else 0))
            arrays = {key: self._array(dtype, shape) for key, dtype, shape in header["arrays"]}
        except (ValueError, KeyError, TypeError):
            raise self._failure("sent something that is no message of the toolkit's") from None
        self._last_segment = header.get("name") or self._last_segment
        if header["kind"] == "exit":
            deadline = time.monotonic() + self._timeout
            while self._process.poll() is None:
                self._wait(deadline)
            if self._process.returncode:
                raise self._failure(self._ending())
        return Message(header, arrays)

    def _start(self) -> None:
        self._pipe, theirs = os.pipe()
        self._cleanup.callback(os.close, self._pipe)
        with open(theirs, "wb"), open(os.devnull, "rb") as unused:
            keeper = subprocess.Popen(_KEEPER, stdin=subprocess.PIPE, process_group=0)
            self._cleanup.enter_context(keeper)
            self._command += _module_arguments(theirs, unused.fileno())
            # RASR finds the module by its pymod-path; programs that stand in for it need this.
            paths = filter(None, [os.environ.get("PYTHONPATH"), _MODULE_FOLDER])
            try:
                self._process = subprocess.Popen(
                    self._command,
                    cwd=self._folder,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=(theirs, unused.fileno()),
                    process_group=keeper.pid,
                )
                self._cleanup.enter_context(self._process)
                self._cleanup.callback(self._process.kill)
            except OSError as error:
                kind = MissingFileError if isinstance(error, FileNotFoundError) else DataError
                problem = f"RASR cannot be started: {error.strerror}. Check sprintTrainerExecPath."
                raise kind(problem, file=self._command[0]) from None
            finally:
                self._cleanup.callback(_kill_group, keeper.pid)
        self._selector = self._cleanup.enter_context(selectors.PollSelector())
        self._selector.register(self._pipe, selectors.EVENT_READ)
        self._selector.register(self._process.stdout or -1, selectors.EVENT_READ)

    def _array(self, dtype: str, shape: list[int]) -> Array:
        content = self._take(np.dtype(dtype).itemsize * math.prod(shape))
        return np.frombuffer(content, dtype).reshape(shape)

    def _take(self, size: int) -> bytearray:
        deadline = time.monotonic() + self._timeout
        while len(self._received) < size:
            # Asked first, so that whatever it wrote before it ended is still read.
            has_ended = self._process.poll() is not None
            if not self._wait(deadline) and has_ended:
                raise self._failure(f"{self._ending()} before the end of its corpus")
        content = self._received[:size]
        del self._received[:size]
        return content

    def _wait(self, deadline: float) -> bool:
        """Read what RASR has written, and say whether any of it was data."""
        before = len(self._received)
        events = self._selector.select(_POLL_SECONDS if self._selector.get_map() else 0.005)
        for key, _ in events:
            if not (content := os.read(key.fd, _READ_BYTES)):
                self._selector.unregister(key.fd)
            elif key.fd == self._pipe:
                self._received += content
            else:
                self._output = (self._output + content)[-_OUTPUT_KEPT:]
        has_data = len(self._received) > before
        if not has_data and time.monotonic() > deadline:
            raise self._failure(
                f"gave no data for {self._timeout:g} s, and was stopped. If it is only slow, raise "
                "the dataset's timeout"
            )
        return has_data

    def _ending(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with the status {status}"

    def _failure(self, what: str) -> DataError:
        output = self._output.decode(errors="replace").strip()
        # No tag: the last segment arrived whole, so it is not the one to blame.
        progress = f" Its last segment was {self._last_segment!r}." if self._last_segment else ""
        said = f"Its last output:\n{output}" if output else "It printed nothing; see its log."
        return DataError(f"RASR {what}.{progress}\nCommand: {shlex.join(self._command)}\n{said}")


def _module_arguments(to_us: int, from_us: int) -> list[str]:
    """Return what RETURNN passes, with our module in the place of its own."""
    settings = {
        "python-segment-order": "true",
        "python-segment-order-pymod-path": _MODULE_FOLDER,
        "python-segment-order-pymod-name": _MODULE,
        "use-data-source": "false",
        "trainer": "python-trainer",
        "pymod-path": _MODULE_FOLDER,
        "pymod-name": _MODULE,
        "pymod-config": f"action:ExternSprintDataset,c2p_fd:{to_us},p2c_fd:{from_us}",
    }
    return [f"--*.{name}={value}" for name, value in settings.items()]


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
