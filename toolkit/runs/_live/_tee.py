"""Copies a run's output to where it was going, and to the run's log.

This is a process of its own, so that the last words of a segfault or a kill still arrive. It is
run as a script and imports only the standard library. Its standard input has one line of JSON;
after that, a byte there asks it to catch up, and it answers with a byte on its standard output.
"""

import contextlib
import json
import os
import re
import select
import signal
import sys
import termios

_ESCAPES = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_CHUNK = 1 << 16
_MAX_LINE = 1 << 20
_MAX_CATCH_UP_READS = 64  # A child process that is still printing must not hold the run's end up.


class LogWriter:
    """Writes lines as a terminal would leave them: no colours, no overwritten progress bars."""

    def __init__(self, path: str, secrets: list[str], hidden: str) -> None:
        self._log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._secrets = [os.fsencode(line) for secret in secrets for line in secret.splitlines()]
        self._hidden = hidden.encode()
        self._pending = b""

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._pending + data).split(b"\n")
        self._pending = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        self._write(lines)
        if len(self._pending) > _MAX_LINE:
            self.flush()

    def flush(self) -> None:
        if _ESCAPES.sub(b"", self._pending).strip():
            self._write([self._pending])
        self._pending = b""

    def close(self) -> None:
        self.flush()
        os.close(self._log)

    def _write(self, lines: list[bytes]) -> None:
        text = b"".join(line.rstrip(b"\r").rpartition(b"\r")[2] + b"\n" for line in lines)
        text = _ESCAPES.sub(b"", text)
        for secret in filter(None, self._secrets):
            text = text.replace(secret, self._hidden)
        _write_all(self._log, text)


def _write_all(descriptor: int, data: bytes) -> None:
    # A full disk or a closed pipe on one side must not stop the other, or the run.
    with contextlib.suppress(OSError):
        while data:
            select.select([], [descriptor], [])
            data = data[os.write(descriptor, data) :]


def _copy(source: int, target: int, log: LogWriter) -> bool:
    """Copy what is waiting; return False at the end."""
    try:
        data = os.read(source, _CHUNK)
    except OSError:  # This is how a pseudo-terminal ends.
        data = b""
    log.feed(data)
    _write_all(target, data)
    if not data:
        log.flush()
    elif os.isatty(target):
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(source, termios.tcgetwinsize(target))
    return bool(data)


def main() -> None:
    # Schedulers signal every process of a job. This one ends when its input does.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    order = json.loads(sys.stdin.buffer.readline())
    routes = {
        source: (target, LogWriter(order["log"], order["secrets"], order["hidden"]))
        for source, target in order["routes"]
    }

    def copy(sources: list[int]) -> None:
        for source in sources:
            if source in routes and not _copy(source, *routes[source]):
                del routes[source]

    os.write(1, b".")
    control = [0]
    while routes:
        ready = select.select([*routes, *control], [], [])[0]
        copy(ready)
        if 0 in ready:
            for _ in range(_MAX_CATCH_UP_READS):
                copy(select.select(list(routes), [], [], 0)[0])
            for _, log in routes.values():
                log.flush()
            _write_all(1, b".")
            control = []


if __name__ == "__main__":
    main()
