"""What a run's folder says about the run. Reading it imports and runs nothing of the user's."""

import bisect
import contextlib
import functools
import json
import time
from dataclasses import dataclass
from typing import NamedTuple

from toolkit import ToolkitError, params
from toolkit._libraries import library_of
from toolkit._run_record import RunRecord, Status, read_json
from toolkit.diagnostics._api import failure_of
from toolkit.params._api import Setting, list_settings
from toolkit.runs._store import _metrics
from toolkit.runs._store._crash import Ending, failures
from toolkit.runs._store._folder import RunFolder, is_alive, last_sign_of_life
from toolkit.runs._store._hang import Hang
from toolkit.runs._store._positions import NanNote, first_nan, read_timing
from toolkit.runs._store._spikes import Spike, loss_metric, spikes_in


class DataWait(NamedTuple):
    seconds: float
    share: float
    rank: int


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    record: RunRecord
    status: Status
    seconds: float
    metrics: _metrics.Row
    settings: dict[str, Setting]
    endings: list[Ending]
    nan: NanNote | None
    hang: Hang | None = None

    @functools.cached_property
    def spikes(self) -> list[Spike]:
        """Those of the training loss, the largest first."""
        return spikes_in(self.folder, self.metrics)

    @functools.cached_property
    def steps_per_second(self) -> float | None:
        """Over the last rows, of one attempt. The first row may come before a slow start."""
        name = json.dumps(loss_metric(self.metrics) or "step").encode() + b":"
        tail = _metrics.read_tail(self.folder.metrics)
        lines = [line for line in tail.splitlines() if name in line and line.endswith(b"}")]

        def value(line: bytes, key: str) -> float:
            return (_metrics.parse_row(line) or {}).get(key, 0)

        at = functools.partial(value, key=_metrics.TIME)
        for attempt in reversed(self.record.attempts):
            start = bisect.bisect(lines, attempt.started, key=at)
            lines, own = lines[:start], lines[start:]
            if len(own) > 1:
                first, last = own[1 if len(own) > 2 else 0], own[-1]
                steps, seconds = value(last, "step") - value(first, "step"), at(last) - at(first)
                if steps > 0 and seconds > 0:
                    return steps / seconds
        return None

    @functools.cached_property
    def data_wait(self) -> DataWait | None:
        """That of the rank which waited most in the last attempt, since the others wait for it."""
        ranks = range(self.record.latest.world_size)
        timings = ((rank, read_timing(self.folder, rank)) for rank in ranks)
        waits = [
            DataWait(waited / 1e6, min(waited / whole, 1.0), rank)
            for rank, (whole, waited) in timings
            if whole
        ]
        return max(waits, key=lambda wait: wait.share, default=None)

    @property
    def findings(self) -> list[str]:
        """The silent faults that its first updates have shown."""
        return read_json(self.folder.findings)["findings"] if self.folder.findings.exists() else []

    @property
    def has_ended_on_nan(self) -> bool:
        """A report has the built-in kind of our errors, so the place tells that it is ours."""
        if not (self.nan and self.endings and (report := self.endings[0].report)):
            return False
        raised = failure_of(report)
        return raised.type.endswith("FloatingPointError") and library_of(raised.file) == "toolkit"

    @property
    def last_sign_of_life(self) -> float:
        return last_sign_of_life(self.folder, self.record)


def summarize(folder: RunFolder) -> RunSummary:
    # In this order, a run that ends in between is not taken for dead.
    alive = is_alive(folder)
    record = folder.read()
    failed, hang = failures(folder, record, alive=alive)
    status: Status = record.status
    if status in ("running", "done", "stopped") and any(ending.report for ending in failed):
        status = "crashed"
    elif status in ("running", "stopped") and not alive and (failed or status == "running"):
        # When one rank is killed, its launcher stops the others.
        status = "stopped" if failed and all(ending.was_stopped for ending in failed) else "died"
    now = time.time() if status == "running" else last_sign_of_life(folder, record)
    seconds = sum((a.ended or now) - a.started for a in record.attempts)
    metrics = _metrics.last_values(folder.metrics)
    settings = {}
    # A damaged config file must not hide the crash that the user came to read.
    with contextlib.suppress(ToolkitError):
        settings = {setting.key: setting for setting in list_settings(params.load(folder.path))}
    return RunSummary(
        folder, record, status, seconds, metrics, settings, failed, first_nan(folder), hang
    )


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
