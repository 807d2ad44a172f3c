"""Stands in for a rank's lookout while native code holds the GIL, so that no Python runs there.

This is a process of its own. It is run as a script and imports only the standard library. The
lookout sends a line of JSON a few times a second, which says what will be due if it falls silent.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

REPEAT_SECONDS = 0.5  # A launcher passes on a signal that the rank has just got from the scheduler.

_TICK_SECONDS = 0.25
_SILENT_SECONDS = 1.5
_CHUNK = 1 << 16


class _Sentinel:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order, self._parent = order, order["process"]
        self._state: dict[str, Any] = {}
        self._unread = b""
        self._silence = 0.0
        self._signals: list[tuple[int, float]] = []
        self._answered: set[str] = set()

    def run(self) -> None:
        while True:
            self._listen()
            if self._state and self._silence > _SILENT_SECONDS and (due := self._due()):
                self._stand_in(due)

    def _listen(self) -> None:
        started, wakeups = time.monotonic(), self._order["wakeups"]
        ready = select.select([0, wakeups], [], [], _TICK_SECONDS)[0]
        # Time in which the job was suspended is not the program's.
        if not _is_suspended(self._parent):
            self._silence += min(time.monotonic() - started, 2 * _TICK_SECONDS)
        if 0 in ready:
            if not (data := os.read(0, _CHUNK)):
                sys.exit()
            *lines, self._unread = (self._unread + data).split(b"\n")
            if lines:
                self._state, self._silence = json.loads(lines[-1]), 0.0
        if wakeups in ready and (numbers := os.read(wakeups, _CHUNK)):
            heard = [number for number in numbers if number in self._state.get("signals", ())]
            self._signals += [(number, time.monotonic()) for number in heard]
            with contextlib.suppress(OSError):
                os.write(1, numbers)
        if os.getppid() != self._parent:
            sys.exit()

    def _due(self) -> str | None:
        state, posted = self._state, set()
        with contextlib.suppress(OSError):
            posted = set(os.listdir(self._order["notices"]))
        if state["ending"]:
            return state["ending"] if self._silence > state["patience"] else None
        if state["limit"] and (
            self._silence + state["quiet"] > state["limit"] or "stall" in posted
        ):
            return "stall"
        if self._signals:
            (number, first), now = self._signals[0], time.monotonic()
            is_repeated = any(
                n == number and at > first + REPEAT_SECONDS for n, at in self._signals
            )
            if is_repeated or now > first + state["patience"] or "rank-lost" in posted:
                return "stop"
            posted.add("signal")
        news = posted - self._answered
        self._answered |= posted
        return "look" if news else None

    def _stand_in(self, occasion: str) -> None:
        self._read_dump()
        os.kill(self._parent, self._order["prod"])
        until = self._silence + _SILENT_SECONDS
        while self._silence < until:
            self._listen()
            if not self._silence:  # The prod has let Python run, and the lookout has taken over.
                return
        facts = {**self._order, **self._state, "occasion": occasion, "dump": self._read_dump()}
        facts |= {"idle": self._state["idle"] + self._silence, "is_asked": bool(self._signals)}
        subprocess.run(self._order["recorder"], input=json.dumps(facts).encode(), check=False)
        if occasion == "stall" and self._order["exits_on_hangup"]:
            os.kill(self._parent, signal.SIGHUP)
            time.sleep(_SILENT_SECONDS)
        if occasion != "look" and os.getppid() == self._parent:
            os.kill(self._parent, signal.SIGKILL)
            sys.exit()

    def _read_dump(self) -> str:
        dump = b""
        while select.select([self._order["dumps"]], [], [], 0)[0]:
            if not (data := os.read(self._order["dumps"], _CHUNK)):
                break
            dump += data
        return dump.decode(errors="replace")


def _is_suspended(process: int) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in b"Tt"
    except OSError:
        return False


if __name__ == "__main__":
    # Schedulers signal every process of a job. This one ends when its rank does.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    with contextlib.suppress(ProcessLookupError):
        _Sentinel(json.loads(sys.argv[1])).run()
