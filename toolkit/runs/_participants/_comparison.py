"""Checking a resume against the steps that the earlier attempt took past its checkpoint.

Where the user has changed nothing, they must come again with the same batches, learning rates and
losses. That finds any state which the checkpoint lacks, whatever holds it.
"""

import itertools
import math
import sys
from pathlib import Path

from toolkit._errors import ResumeRefusedError, warn
from toolkit.runs._participants._participant import (
    Attempt,
    CheckpointEvent,
    EndEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._participants._provenance import changed_sources, has_sources
from toolkit.runs._store import _undo
from toolkit.runs._store._metrics import (
    Row,
    format_number,
    is_learning_rate,
    losses_among,
    read_rows,
)
from toolkit.runs._store._positions import batches_at, describe_batch

# Training amplifies the last bits in which sums differ, so few rows are compared. One CPU repeats
# its numbers; an accelerator, or another machine, only roughly.
_ROWS = 5
_NOISE_OF_ONE_CPU, _NOISE_ELSEWHERE = 1e-4, 0.02
_NOISE_NEAR_ZERO = 1e-6


class Comparison(Participant):
    """It also lets the resume stand, at its first checkpoint."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_undoable = _undo.is_possible(attempt.folder)
        self._earlier: dict[int, Row] = {}  # The values that are yet to come again, by step.
        self._edited: list[Path] = []
        if attempt.rank == 0 and attempt.resumed_from and self._is_comparable():
            number = len(attempt.record.attempts) - 1
            self._edited = [source.path for source in changed_sources(attempt.folder, number)]
            rows = read_rows(attempt.folder.earlier / str(number) / attempt.folder.metrics.name)
            values = ((int(row["step"]), _telling_values(row)) for row in rows)
            later = ((step, row) for step, row in values if row and step > attempt.step)
            self._earlier = dict(itertools.islice(later, _ROWS))
        self._batches = batches_at(attempt.folder, self._earlier)

    def metrics(self, event: MetricsEvent) -> None:
        if not self._earlier:
            self.attempt.mute(self.metrics)
        earlier = self._earlier.get(event.step)
        if not earlier or not (names := [name for name in earlier if name in event.row]):
            return
        del self._earlier[event.step]
        loader, address = self._batches.get(event.step, (None, None))
        for now in event.loaders:
            if address and now.loader == loader and now.is_open and now.address != address:
                self._part(event, f"has {now}, and had {describe_batch(now.loader, address)}")
                return
        apart = [name for name in names if not self._is_close(name, event.row[name], earlier[name])]
        losses = [name for name in names if not is_learning_rate(name)]
        # One of several losses may be a running mean, which starts anew and harms nothing.
        is_loss_apart = set(losses) <= set(apart)
        if name := next((n for n in apart if is_loss_apart or n not in losses), None):
            found, expected = (format_number(row[name]) for row in (event.row, earlier))
            self._part(event, f"has {name}={found}, and had {expected}")

    def checkpoint(self, event: CheckpointEvent) -> None:
        self._earlier = {}
        if self._is_undoable and _undo.is_due(self.attempt.folder):
            raise ResumeRefusedError("Another rank has refused the resume.")
        self._let_stand()

    def end(self, event: EndEvent) -> None:
        self._let_stand()

    def _is_close(self, name: str, found: float, expected: float) -> bool:
        before, now = self.attempt.record.attempts[-2:]
        is_exact = before.host == now.host and not _uses_accelerator()
        noise = _NOISE_OF_ONE_CPU if is_exact else _NOISE_ELSEWHERE
        floor = 0 if is_learning_rate(name) else _NOISE_NEAR_ZERO
        return math.isclose(found, expected, rel_tol=noise, abs_tol=floor)

    def _let_stand(self) -> None:
        if self._is_undoable and self.attempt.rank == 0 and not _undo.is_due(self.attempt.folder):
            _undo.commit(self.attempt.folder)
        self._is_undoable = False

    def _part(self, event: MetricsEvent, difference: str) -> None:
        self._earlier = {}
        if self._edited:
            warn(
                f"Step {event.step} {difference} before {self._edited[0].name} was edited. "
                f"If the edit does not explain that, {self.attempt.resumed_from} lacks some of the "
                "program's state, which run.watch can save."
            )
            return
        folder = self.attempt.folder
        raise ResumeRefusedError(
            f"The resume of {folder} parts from the earlier attempt, though nothing was changed: "
            f"step {event.step} {difference}. So {self.attempt.resumed_from} lacks some of the "
            "program's state, such as a counter, a random generator of its own or a batch that "
            "it fetched ahead without a loader. run.watch saves any object with state_dict and "
            f"load_state_dict. To go on all the same: {folder.command('resume', '--inexact')}"
        )

    def _is_comparable(self) -> bool:
        record = self.attempt.record
        if not self._is_undoable or record.inexact:
            return False
        before, now = record.attempts[-2:]
        is_alike = (before.versions, before.world_size) == (now.versions, now.world_size)
        # Without a list of its files, as of a notebook, an edit could not be seen.
        is_listed = has_sources(self.attempt.folder, len(record.attempts) - 1)
        return is_alike and is_listed and not (now.changes or now.skipped)


def _telling_values(row: Row) -> Row:
    names = [*filter(is_learning_rate, row), *losses_among(row)]
    return {name: row[name] for name in names if math.isfinite(row[name])}


def _uses_accelerator() -> bool:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and (torch.cuda.is_initialized() or sys.platform == "darwin"):
        return True
    others = {"torch_xla", "tensorflow", "cupy", "mlx", "torch_npu"} & sys.modules.keys()
    is_on_xpu = torch and hasattr(torch, "xpu") and torch.xpu.is_initialized()
    return bool(others or is_on_xpu or (jax and jax.default_backend() != "cpu"))
