"""Sending rank 0's metrics to TensorBoard."""

from typing import Any

from toolkit._extras import require
from toolkit.runs._participants._participant import EndEvent, MetricsEvent, Participant


def check_trackers(names: tuple[str, ...]) -> None:
    """Refuse, before a folder is made, a tracker that is unknown or not installed."""
    if "tensorboard" in names:
        require("tensorboardX", purpose="TensorBoard output")


class Trackers(Participant):
    _writer: Any = None

    def start(self) -> None:
        attempt = self.attempt
        if attempt.rank == 0 and "tensorboard" in attempt.record["trackers"]:
            writer = require("tensorboardX", purpose="TensorBoard output").SummaryWriter
            folder = str(attempt.folder.tensorboard)
            self._writer = writer(folder, purge_step=attempt.step + 1, flush_secs=10)

    def metrics(self, event: MetricsEvent) -> None:
        for name, value in event.row.items() if self._writer else ():
            self._writer.add_scalar(name, value, event.step)

    def end(self, event: EndEvent) -> None:
        if self._writer:
            self._writer.close()
