"""A rank's end of its sentinel."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
from typing import Any

from toolkit.runs._live._lookout import _sentinel
from toolkit.runs._live._lookout._signals import PROD, Handler, Signals
from toolkit.runs._participants._participant import Attempt


class SentinelLink:
    def __init__(self, attempt: Attempt, signals: Signals, on_prod: Handler) -> None:
        wakeups, self._wakeup_sink = os.pipe()
        dumps, self._dump_sink = os.pipe()
        self._nudges, self._nudge_sink = os.pipe()
        order = {
            "process": os.getpid(),
            "thread": threading.get_ident(),
            "folder": str(attempt.folder.path),
            "notices": str(attempt.folder.notices),
            "rank": attempt.rank,
            "recorder": [sys.executable, "-m", f"{__package__}._frozen"],
            "exits_on_hangup": signals.exits_on_hangup,
            "prod": PROD,
            "wakeups": wakeups,
            "dumps": dumps,
        }
        states, self._state_sink = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", _sentinel.__file__, json.dumps(order)],
            stdin=states,
            stdout=self._nudge_sink,
            pass_fds=[wakeups, dumps],
            start_new_session=True,
        )
        # The reading ends stay open here too, so that no write can fail if the sentinel is killed.
        self._sinks = [self._wakeup_sink, self._dump_sink, self._nudge_sink, self._state_sink]
        self._descriptors = [*self._sinks, wakeups, dumps, states, self._nudges]
        for sink in self._sinks:
            os.set_blocking(sink, False)
        signals.wake(self._wakeup_sink)
        signals.answer_prods(self._dump_sink, on_prod)

    def tell(self, state: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            os.write(self._state_sink, json.dumps(state).encode() + b"\n")

    def nudge(self, number: int = 0) -> None:
        """End a `wait`, with the number of a signal or with none."""
        with contextlib.suppress(OSError):
            os.write(self._nudge_sink, bytes([number]))

    def wait(self, seconds: float) -> bytes:
        """Sleep, and return the numbers of the signals that cut it short."""
        poll = select.poll()
        poll.register(self._nudges, select.POLLIN)
        return os.read(self._nudges, 256) if poll.poll(seconds * 1000) else b""

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for descriptor in self._descriptors:
            os.close(descriptor)
