"""Rows on their way from `run.log` to the participants. Training never waits for a GPU's values."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from toolkit.runs._participants._participant import Attempt, MetricsEvent
from toolkit.runs._participants._positions import Positions
from toolkit.runs._store._metrics import as_number

_SECONDS_AFTER_A_FAILURE = 5


class _InTransit(NamedTuple):
    """A row whose tensors are being copied from devices. Each of `arrived` turns 1 after them."""

    event: MetricsEvent
    arrived: dict[Any, Any]

    def is_here(self) -> bool:
        return all(flag.item() for flag in self.arrived.values())


class Logbook:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._listeners = attempt.hearing("metrics")
        self._positions = attempt.find(Positions)
        self._waiting: deque[_InTransit] = deque()

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        # A replay waits, so that it sees a NaN in the step that made it.
        on_gpu = [] if self._attempt.replaying else [n for n, v in values.items() if _on_gpu(v)]
        row = {
            name: value.detach().to("cpu", non_blocking=True)
            if name in on_gpu
            else as_number(name, value)
            for name, value in values.items()
        }
        self._attempt.step = step
        event = MetricsEvent(step, row, self._positions.loaders if self._positions else ())
        if not (on_gpu or self._waiting):
            self._tell(event)
            return
        devices = {values[name].device for name in on_gpu}
        self._waiting.append(_InTransit(event, {device: _flag_from(device) for device in devices}))
        self._pass_on()

    def flush(self) -> None:
        """Wait for all rows."""
        for device in {device for row in self._waiting for device in row.arrived}:
            sys.modules["torch"].cuda.synchronize(device)
        self._pass_on()

    def salvage(self) -> None:
        """After a failure, pass on the rows that still come. The device may be hung or dead."""
        deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        while self._waiting and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                self._pass_on()
            time.sleep(0.005)

    def _pass_on(self) -> None:
        while self._waiting and self._waiting[0].is_here():
            event = self._waiting.popleft().event
            self._tell(event._replace(row={n: as_number(n, v) for n, v in event.row.items()}))

    def _tell(self, event: MetricsEvent) -> None:
        for hear in self._listeners:
            hear(event)


def _on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False) is True and math.prod(value.shape) == 1


def _flag_from(device: Any) -> Any:
    """Unlike a CUDA event, a flag in host memory can still be read after a device-side assert."""
    torch = sys.modules["torch"]
    flag = torch.zeros((), dtype=torch.uint8, device="cpu", pin_memory=True)
    return flag.copy_(torch.ones((), dtype=torch.uint8, device=device), non_blocking=True)
