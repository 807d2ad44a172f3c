"""Timing, and printing the tables."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loader_benchmark.corpora import ORDERING, Corpus
from toolkit.datasets import Dataset, HDFDataset, Loader

Batches = Iterable[Mapping[str, Any]]
Contender = Callable[[], Batches]  # Starts an epoch.


@dataclass(frozen=True)
class Bench:
    """Where files go, how large they are, and how to time."""

    folder: Path
    scale: float
    clock: Callable[[], float] = time.perf_counter
    rounds: int = 7
    peer_seconds: float = 0.3

    def file(self, corpus: Corpus) -> Path:
        path = self.folder / f"{corpus.count}-{corpus.dim}-{corpus.chunks}.hdf"
        return path if path.exists() else corpus.write(path)

    def rates(
        self, whole: Mapping[str, Contender], in_part: Mapping[str, Contender] | None = None
    ) -> dict[str, float]:
        """Return each one's best sequences a second. They take turns, as a machine's speed varies.

        Those in `whole` are timed over an epoch with all that they do. Those in `in_part` are timed
        from their second batch on and for a limited time, so their set-up is not counted.
        """
        best = dict.fromkeys([*whole, *(in_part or ())], 0.0)
        for _ in range(self.rounds):
            for name, batches in whole.items():
                best[name] = max(best[name], self.rate_once(batches))
            for name, batches in (in_part or {}).items():
                best[name] = max(best[name], self._partial_rate(iter(batches())))
        return best

    def rate_once(self, batches: Contender) -> float:
        start = self.clock()
        count = sum(len(batch["data"]) for batch in batches())
        return count / (self.clock() - start)

    def _partial_rate(self, batches: Iterator[Mapping[str, Any]]) -> float:
        next(batches)
        start, count = self.clock(), 0
        for batch in batches:
            count += len(batch["data"])
            if self.clock() - start > self.peer_seconds:
                break
        return count / (self.clock() - start)


def open_hdf(*paths: Path, **options: Any) -> HDFDataset:
    return HDFDataset(paths, **{"seq_ordering": ORDERING, **options})


def epochs_of(dataset: Dataset, corpus: Corpus, **options: Any) -> Callable[[], Loader]:
    """Each call gives a new loader at a new epoch, so that its order and plan are made anew."""
    numbers = itertools.count(1)
    return lambda: Loader(
        dataset, max_frames=corpus.max_frames, fixed_epoch=next(numbers), **options
    )


def versus(ratio: float, target: float) -> str:
    """Show a ratio beside the least that it should be."""
    shown = f"{ratio:.0f}" if ratio >= 20 else f"{ratio:.2f}"
    return f"{shown} ({target:g})" if ratio >= target else f"**{shown} ({target:g}) missed**"


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in itertools.chain([headers, ["---"] * len(headers)], rows):
        cells = [f"{cell:,.0f}" if isinstance(cell, float | int) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)
