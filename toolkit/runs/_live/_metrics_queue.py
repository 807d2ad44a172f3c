"""Rows on their way from `run.log` to the participants. Training never waits for a GPU's values."""

import contextlib
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from toolkit.runs._participants._participant import Attempt, MetricsEvent
from toolkit.runs._store._metrics import Row, as_number
from toolkit.runs._store._positions import LoaderPosition

_SECONDS_AFTER_A_FAILURE = 5


class _Pinned:
    """Host memory for copies from a GPU. It is used again, and never freed.

    After a device-side assert, freeing a pinned tensor aborts the process before its crash report.
    """

    def __init__(self) -> None:
        self._kinds: dict[int, tuple[Any, Any]] = {}  # By id: each tensor, and what it can hold.
        self._free: defaultdict[Any, list[Any]] = defaultdict(list)

    def copy_of(self, source: Any) -> Any:
        """Return a zero that turns into `source` when the device has come that far."""
        torch = sys.modules["torch"]
        shape, dtype = kind = tuple(source.shape), getattr(source, "dtype", None)
        # A tensor that is made in inference mode cannot be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            if self._free[kind]:
                target = self._free[kind].pop()
                target.copy_(torch.zeros(shape, dtype=dtype, device="cpu"))
            else:
                target = torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)
                self._kinds[id(target)] = target, kind
            return target.copy_(source, non_blocking=True)

    def release(self, value: object) -> None:
        if id(value) in self._kinds:
            self._free[self._kinds[id(value)][1]].append(value)


_pinned = _Pinned()


class _InTransit(NamedTuple):
    """A row whose tensors are being copied from devices. Each of `arrived` turns 1 after them.

    Unlike a CUDA event, such a flag in host memory can still be read after a device-side assert.
    """

    event: MetricsEvent
    arrived: dict[Any, Any]
    wanted: Callable[[Row], bool] | None

    def is_here(self) -> bool:
        return all(flag.item() for flag in self.arrived.values())


class MetricsQueue:
    """With `waits`, a value on a GPU is read at once, so a NaN is seen in the step that made it."""

    def __init__(self, attempt: Attempt, *, waits: bool = False) -> None:
        self._attempt, self._waits = attempt, waits
        self._waiting: deque[_InTransit] = deque()

    def add(
        self,
        step: int,
        values: Mapping[str, Any],
        *,
        loaders: Sequence[LoaderPosition] | None = None,
        wanted: Callable[[Row], bool] | None = None,
    ) -> None:
        """Pass a row on as soon as its numbers are here.

        Args:
            loaders: The batches that it belongs to; by default those in hand.
            wanted: Sees the numbers first, and can drop the row, which then moves no step.
        """
        row, devices = dict(values), set()
        for name, value in values.items():
            if type(value) is float:
                continue
            if not self._waits and _on_gpu(value):
                row[name] = _pinned.copy_of(value.detach())
                devices.add(value.device)
            else:
                row[name] = as_number(name, value)
        if wanted is None:
            self._attempt.step = step
        if loaders is None:
            loaders = list(self._attempt.positions.values())
        event = MetricsEvent(step, row, loaders, time.time())
        if not (devices or self._waiting):
            self._tell(event, wanted)
            return
        flags = {device: _flag_from(device) for device in devices}
        self._waiting.append(_InTransit(event, flags, wanted))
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
            event, flags, wanted = self._waiting.popleft()
            row = {name: as_number(name, value) for name, value in event.row.items()}
            for copy in (*event.row.values(), *flags.values()):
                _pinned.release(copy)
            self._tell(event._replace(row=row), wanted)

    def _tell(self, event: MetricsEvent, wanted: Callable[[Row], bool] | None) -> None:
        if wanted is not None:
            if not wanted(event.row):
                return
            self._attempt.step = max(self._attempt.step, event.step)
        for hear in self._attempt.listeners["metrics"]:
            hear(event)


def _on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False) is True and math.prod(value.shape) == 1


def _flag_from(device: Any) -> Any:
    torch = sys.modules["torch"]
    return _pinned.copy_of(torch.ones((), dtype=torch.uint8, device=device))
