"""What a training loop talks to."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

from toolkit._errors import ToolkitRuntimeError, ToolkitTypeError
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import mark_progress
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._participants._loaders import LoaderKeeper
from toolkit.runs._participants._progress import ProgressBar
from toolkit.runs._participants._random import random_state
from toolkit.runs._store import _metrics
from toolkit.runs._store._checkpoints import (
    Checkpoint,
    CheckpointWriter,
    Progress,
    check_request,
    dropped_checkpoint,
    latest_checkpoint,
)
from toolkit.runs._store._folder import RunFolder

Item = TypeVar("Item")


class Run:
    """A run in progress. Get it from `runs.current()` or `runs.start()`.

    Attributes:
        dir: The run's folder. In a replay it is a scratch copy.
        rank: This process's rank; 0 when it is alone.
        seed: The seed of the global random generators.
        step: The step of the last `log` call; 0 before the first.
        replaying: Whether this is a replay, in which metrics and checkpoints are dropped.
    """

    def __init__(
        self,
        folder: RunFolder,
        loaders: LoaderKeeper,
        continuity: Continuity,
        *,
        resumed_from: Checkpoint | None = None,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        replaying: bool = False,
    ) -> None:
        self.dir: Path = folder.path
        self.rank = rank
        self.seed = seed
        self.step = resumed_from.progress.step if resumed_from else 0
        self.replaying = replaying
        self._folder = folder
        self._loaders = loaders
        self._continuity = continuity
        self._process = os.getpid()
        self._metrics = _metrics.MetricsFile(folder.metrics)
        self._tensorboard: Any = None
        self._report: Report | None = None  # Of the exception that ended the run.
        self._last_checkpoint = resumed_from.path if resumed_from else None
        number = int(name) if resumed_from and (name := resumed_from.path.name).isdigit() else 0
        self._checkpoints = CheckpointWriter(folder, rank, world_size, last_number=number)
        self._last_row: _metrics.Row = {}
        self._bar = ProgressBar(lambda: _metrics.format_row(self._last_row))

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r}, step={self.step})"

    @property
    def last_checkpoint(self) -> Path | None:
        """The folder of the checkpoint to go on from, or None to start afresh."""
        self._continuity.checkpoint_read()
        return self._last_checkpoint

    def log(self, step: int | None = None, **metrics: SupportsFloat) -> None:
        """Add a row to `metrics.jsonl`. Only rank 0's rows are written.

        Args:
            step: The row's step; by default one more than the last.
            **metrics: Numbers, or 0-d arrays or tensors. NaN and infinity are fine.
        """
        self._check_process("log")
        row = {name: _metrics.as_number(name, value) for name, value in metrics.items()}
        number = self.step + 1 if step is None else _metrics.as_number("step", step)
        if not float(number).is_integer():
            raise ToolkitTypeError(f"The step must be a whole number; found {step!r}.")
        self.step = int(number)
        self._last_row = row
        self._continuity.work_done()
        mark_progress()
        if self.rank == 0 and not self.replaying:
            self._metrics.append({"step": self.step, **row})
            if self._tensorboard is not None:
                for name, value in row.items():
                    self._tensorboard.add_scalar(name, value, self.step)

    def track(self, iterable: Iterable[Item]) -> Iterator[Item]:
        """Iterate, with a progress bar if this is rank 0 and on a terminal."""
        shown = self.rank == 0 and not self.replaying and sys.stderr.isatty()
        return self._bar.track(iterable) if shown else iter(iterable)

    @contextlib.contextmanager
    def checkpoint(
        self, name: str | None = None, *, keep: int = 3, all_ranks: bool = False
    ) -> Iterator[Path]:
        """Give a folder to save into. It becomes a checkpoint when the block ends without error.

        The checkpoint also records where every loader is, and the global random generators.

        Args:
            name: A name such as "best". A named checkpoint replaces the last of that name, and
                is never pruned.
            keep: How many unnamed checkpoints to keep.
            all_ranks: Keep every rank's files, and wait for them all. Otherwise rank 0 commits
                alone, and what other ranks write is dropped.
        """
        self._check_process("checkpoint")
        check_request(name, keep)
        if self.replaying:
            with dropped_checkpoint() as scratch:
                yield scratch
            return
        title = self._checkpoints.folder_name(name)
        with self._checkpoints.write(name, self._progress, keep=keep, all_ranks=all_ranks) as files:
            yield files
            self._continuity.checkpoint_written(title, self._loaders.states())
        with contextlib.suppress(FileNotFoundError):  # On other ranks: rank 0 is pruning.
            latest = latest_checkpoint(self._folder)
            self._last_checkpoint = latest.path if latest else None

    def _check_process(self, method: str) -> None:
        if os.getpid() != self._process:
            raise ToolkitRuntimeError(
                f"run.{method}() was called in a child process of the run {self._folder}, such as "
                "a loader's worker, where the run can only be read. Return the values to the "
                "training loop and call it there. To start several ranks, use torchrun."
            )

    def _progress(self) -> Progress:
        size = _metrics.size_of(self._folder.metrics)
        return Progress(self.step, size, self._loaders.states(), random_state())
