"""The run in progress."""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import SupportsFloat, TypeVar

from toolkit import diagnostics, params
from toolkit._files import write_atomically

Item = TypeVar("Item")

_active: list["Run"] = []


class Run:
    """What a training loop reports to."""

    def __init__(self, dir: Path, seed: int) -> None:
        self.dir = dir
        self.seed = seed
        self.step = 0

    def log(self, step: int | None = None, **metrics: SupportsFloat) -> None:
        """Add one row to `metrics.jsonl`."""
        self.step = self.step + 1 if step is None else step
        row = {"step": self.step, **{name: float(value) for name, value in metrics.items()}}
        with (self.dir / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def track(self, iterable: Iterable[Item]) -> Iterable[Item]:
        """Iterate, with a progress bar on a terminal."""
        from rich.progress import track

        return track(iterable, transient=True, disable=not sys.stdout.isatty())


def current() -> Run:
    """Return the run in progress; outside one, a throwaway in a temporary folder."""
    if not _active:
        _active.append(Run(Path(tempfile.mkdtemp(prefix="toolkit-run-")), seed=0))
    return _active[-1]


@contextlib.contextmanager
def start(
    tree: params.Params, *, dir: str | os.PathLike[str] | None = None, seed: int = 0
) -> Iterator[Run]:
    """Make a run's folder, and record in it what happens inside the `with` block."""
    run = Run(Path(dir or time.strftime("runs/%Y%m%d-%H%M%S")), seed)
    run.dir.mkdir(parents=True)
    params.save(tree, run.dir / "params.txt")
    _active.append(run)
    try:
        yield run
    except BaseException as error:
        report = diagnostics.capture(error)
        write_atomically(run.dir / "crash.txt", report.text())
        write_atomically(run.dir / "crash.json", report.to_json())
        raise
    finally:
        _active.remove(run)
