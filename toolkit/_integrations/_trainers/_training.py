"""One call of a trainer's `train` or `fit`, as a part of a run."""

import contextlib
import functools
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit._errors import contextmanager
from toolkit._files import write_atomically
from toolkit._integrations._trainers._links import check_links
from toolkit.runs import Run
from toolkit.runs._api import Attempt, CheckpointEvent, Pace, Participant, Stopping, attempt_of

_VERSION = 1
_SUBFOLDER = "trainer"
_MOST_KEPT = 3


class _Trainings(Participant):
    """Notes in each checkpoint which trainings had begun, and whose files it has."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        state = attempt.resumed_from.state.get("trainings", {}) if attempt.resumed_from else {}
        self.begun: list[str] = list(state.get("begun", ()))
        self.resumable: str | None = state.get("saved")
        self.saving: str | None = None
        self.calls: Counter[str] = Counter()

    def checkpoint(self, event: CheckpointEvent) -> None:
        event.state["trainings"] = {"version": _VERSION, "begun": self.begun, "saved": self.saving}


class Training:
    """A program may train several times, and a checkpoint has the state of only one of them.

    Attributes:
        files: The trainer's files in the run's checkpoint, if it goes on from there.
        is_repeated: It lies before that checkpoint, and runs again for what it leaves behind.
    """

    def __init__(self, run: Run, trainer: object, model: object) -> None:
        self.run, self.attempt = run, attempt_of(run)
        if (trainings := self.attempt.find(_Trainings)) is None:
            self.attempt.participants.append(trainings := _Trainings(self.attempt))
        kind = f"{type(trainer).__name__} of {type(model).__name__}"
        trainings.calls[kind] += 1
        self._trainings, self._key = trainings, f"{kind}, {trainings.calls[kind]}"
        self.files: Path | None = None
        checkpoint = self.attempt.resumed_from
        if checkpoint is not None and trainings.resumable == self._key:
            self.files = checkpoint.path / _SUBFOLDER
            check_links(self.files)
        self.is_repeated = self.files is None and self._key in trainings.begun
        if self.is_repeated:
            warnings.warn(
                f"The run's {checkpoint} has no state of this training ({kind}), which began "
                "before it. It is trained again, and the run records none of that.",
                stacklevel=4,
            )
        elif self.files is None:
            trainings.begun.append(self._key)
        self._number = trainings.begun.index(self._key) + 1
        self._last_loss: Any = None
        self.has_told_of_nan = False
        # Saving at the next fetch, as for a loop of the user's, would miss the trainer's state.
        if stopping := self.attempt.find(Stopping):
            stopping.saves_watched = False
        _ = run.stopping  # Asking tells the run that the program saves for itself.

    def loader_name(self, stem: str) -> str:
        return stem if self._number == 1 else f"{stem}#{self._number}"

    def first_start(self, path: str | None) -> str | None:
        """Return the user's own checkpoint that this training began at, when the run was new.

        A script that looks for the newest in its output folder would find a later one by now.
        """
        note = self.attempt.folder.state / "attached" / f"training{self._number}.json"
        if note.exists():
            recorded: str | None = json.loads(note.read_bytes())["start"]
            return recorded
        if self.attempt.rank == 0 and not self.attempt.replaying:
            note.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(note, json.dumps({"version": _VERSION, "start": path}))
        return path

    def late_nan(self, loss: Any = None) -> float | None:
        """Hear a batch's loss, and return a value that is not finite, which logs would show late.

        A GPU's loss is read one batch later, so that the device never runs out of work.
        """
        is_due = loss is not None and loss.device.type == "cpu"
        due, self._last_loss = (loss, None) if is_due else (self._last_loss, loss)
        if due is None or self.has_told_of_nan or self.is_repeated:
            return None
        value = float(due.detach().sum())
        return None if math.isfinite(value) else value

    def tell_of_nan(self, step: int, loss: float | None) -> None:
        if loss is not None and not self.has_told_of_nan:
            self.has_told_of_nan = True
            self.run.log(step, loss=loss)

    @contextmanager
    def checkpoint(
        self, step: int, limit: int | None, *, all_ranks: bool = False
    ) -> Iterator[Path]:
        """Give the path for the trainer's files. At most the trainer's own `limit` are kept."""
        self.run.step = step
        keep = min(limit, _MOST_KEPT) if limit and limit > 0 else _MOST_KEPT
        self._trainings.saving = self._key
        try:
            with self.run.checkpoint(keep=keep, all_ranks=all_ranks) as folder:
                yield folder / _SUBFOLDER
        finally:
            self._trainings.saving = None


def log_numbers(run: Run, step: int, values: Mapping[str, Any]) -> None:
    """A trainer's logs may hold text and tables too."""
    row = {name: value for name, value in values.items() if name != "step" and _is_number(value)}
    if row:
        run.log(step, **row)


def long_wait(run: Run) -> contextlib.AbstractContextManager[None]:
    """Saving a large model is no stall."""
    pace = attempt_of(run).find(Pace)
    return pace.excused() if pace else contextlib.nullcontext()


def override(owner: object, name: str, method: Callable[..., Any]) -> None:
    """Override a method of this one object, as a subclass would. It is given the old one first."""
    inherited = getattr(owner, name)

    @functools.wraps(inherited)
    def overriding(*args: Any, **kwargs: Any) -> Any:
        return method(inherited, *args, **kwargs)

    setattr(owner, name, overriding)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
