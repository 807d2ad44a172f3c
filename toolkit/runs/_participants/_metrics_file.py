"""Writing rank 0's rows to `metrics.jsonl`, and each row's batch to `steps.jsonl`."""

from toolkit.runs._participants._participant import (
    Attempt,
    CheckpointEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._store._metrics import LineFile, size_of, to_json_value
from toolkit.runs._store._steps import note_step


class MetricsFile(Participant):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._rows = LineFile(attempt.folder.metrics)
        self._steps = LineFile(attempt.folder.steps)

    def metrics(self, event: MetricsEvent) -> None:
        if self.attempt.rank > 0:
            return
        values = {name: to_json_value(value) for name, value in event.row.items()}
        self._rows.append({"step": event.step, **values})
        if event.loaders:
            in_hand = [position for position in event.loaders if position.is_open]
            note_step(self._steps, event.step, (in_hand or event.loaders)[-1])

    def checkpoint(self, event: CheckpointEvent) -> None:
        event.state["metrics_bytes"] = size_of(self.attempt.folder.metrics)
