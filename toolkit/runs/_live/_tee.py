"""Copies a run's output to where it was going, and to the run's log.

This is a process of its own, so that the last words of a segfault or a kill still arrive. It is
run as a script, and imports nothing of the toolkit but `_secrets.py`. Its standard input has lines
of JSON: its orders first, then lists of more credentials to hide, and `null` to ask it to catch up.
It answers the orders and the `null` with a byte on its standard output.
"""

import contextlib
import json
import os
import re
import select
import signal
import sys
import termios

TYPE_CHECKING = False  # Each run starts this process, and `typing` is slow to import.
if TYPE_CHECKING or __package__:
    from toolkit import _secrets
else:
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    import _secrets

_ESCAPES = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_CHUNK = 1 << 16
_MAX_LINE = 1 << 20
_HELD_BACK = 1 << 13  # Of a line that is too long: it may end in the start of a credential.
_MAX_CATCH_UP_READS = 64  # A child process that is still printing must not hold the run's end up.
_OPEN_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w+/=\s]{0,16000}+\Z")


class LogWriter:
    """Writes lines as a terminal would leave them: no colours, no overwritten progress bars.

    Only whole lines are searched for credentials, so one that comes in two writes is found.
    """

    def __init__(self, path: str, secrets: list[str]) -> None:
        self._log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._secrets: list[str] = []
        self._lines = b""  # Those of a private key whose end is still to come.
        self._pending = b""
        self.hide(secrets)

    def hide(self, secrets: list[str]) -> None:
        lines = {line for secret in secrets for line in secret.splitlines() if len(line) > 3}
        self._secrets = sorted({*self._secrets, *lines}, key=len, reverse=True)

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._pending + data).split(b"\n")
        self._pending = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        if len(self._pending) > _MAX_LINE:
            line = os.fsencode(_secrets.hide_known(os.fsdecode(self._pending), self._secrets))
            cut = line.rfind(b" ", -2 * _HELD_BACK, -_HELD_BACK) + 1 or -_HELD_BACK
            lines, self._pending = [*lines, line[:cut]], line[cut:]
        text = self._lines + _as_left_on_screen(lines)
        key = _OPEN_PRIVATE_KEY.search(text)
        cut = text.rfind(b"\n", 0, key.start()) + 1 if key else len(text)
        self._lines = text[cut:]
        self._write(text[:cut])

    def flush(self) -> None:
        rest = [self._pending] if _ESCAPES.sub(b"", self._pending).strip() else []
        self._write(self._lines + _as_left_on_screen(rest))
        self._lines = self._pending = b""

    def close(self) -> None:
        self.flush()
        os.close(self._log)

    def _write(self, text: bytes) -> None:
        if text:
            shown = _secrets.redact(os.fsdecode(text), known=self._secrets)
            _write_all(self._log, os.fsencode(shown))


def _as_left_on_screen(lines: list[bytes]) -> bytes:
    text = b"".join(line.rstrip(b"\r").rpartition(b"\r")[2] + b"\n" for line in lines)
    return _ESCAPES.sub(b"", text)


def _write_all(descriptor: int, data: bytes) -> None:
    # A full disk or a closed pipe on one side must not stop the other, or the run.
    with contextlib.suppress(OSError):
        while data:
            select.select([], [descriptor], [])
            data = data[os.write(descriptor, data) :]


class _Tee:
    def __init__(self) -> None:
        self._control = [0]
        self._unread = b""
        self._is_asked_to_catch_up = False
        orders = json.loads(sys.stdin.buffer.readline())
        self._routes = {
            source: (target, LogWriter(orders["log"], orders["secrets"]))
            for source, target in orders["routes"]
        }

    def run(self) -> None:
        os.write(1, b".")
        while self._routes:
            self._copy(select.select([*self._routes, *self._control], [], [])[0])
            self._listen()
            if self._is_asked_to_catch_up:
                self._is_asked_to_catch_up = False
                for _ in range(_MAX_CATCH_UP_READS):
                    self._copy(select.select(list(self._routes), [], [], 0)[0])
                for _, log in self._routes.values():
                    log.flush()
                _write_all(1, b".")

    def _listen(self) -> None:
        while select.select(self._control, [], [], 0)[0]:
            data = os.read(0, _CHUNK)
            *lines, self._unread = (self._unread + data).split(b"\n")
            if not data:  # The run has ended or was killed.
                self._control, self._is_asked_to_catch_up = [], True
            for secrets in map(json.loads, lines):
                self._is_asked_to_catch_up |= secrets is None
                for _, log in self._routes.values():
                    log.hide(secrets or [])

    def _copy(self, sources: list[int]) -> None:
        for source in self._routes.keys() & sources:
            target, log = self._routes[source]
            try:
                data = os.read(source, _CHUNK)
            except OSError:  # This is how a pseudo-terminal ends.
                data = b""
            self._listen()  # A credential is announced before it can be printed.
            log.feed(data)
            _write_all(target, data)
            if not data:
                log.flush()
                del self._routes[source]
            elif os.isatty(target):
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(source, termios.tcgetwinsize(target))


def main() -> None:
    # Schedulers signal every process of a job. This one ends when its input does.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    _Tee().run()


if __name__ == "__main__":
    main()
