"""Many files, mixes, a user's own class, `map_seq` and the disk cache, each beside its yardstick.

Usage: python scripts/benchmark_sources.py [CASE ...] [--scale X]

Contenders take turns in one process on a warm page cache. A rate is the best of several epochs, in
sequences per CPU second, with ordering and planning included. With workers it is per second of
wall-clock time, so run it on an idle machine.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt

from toolkit.datasets import (
    CachedDataset,
    CombinedDataset,
    Dataset,
    HDFDataset,
    Loader,
    PostprocessingDataset,
    Spec,
)

ORDER = "laplace:.1000"
VOCABULARY = 32_000
TURNS = 5

Array = npt.NDArray[Any]
Contender = Callable[[], Iterable[int]]


class Corpus:
    """Sequences of random tokens or features, in memory."""

    def __init__(self, folder: Path, count: int, lengths: tuple[int, int], dim: int = 0) -> None:
        rng = np.random.default_rng(0)
        self.folder, self.count = folder, count
        self.lengths = rng.integers(*lengths, count)
        self.offsets = np.r_[0, self.lengths.cumsum()]
        total = self.offsets[-1]
        self.frames: Array = (
            rng.random((total, dim), np.float32)
            if dim
            else rng.integers(1, VOCABULARY, total, np.int32)
        )

    def write(self, parts: int, chunks: tuple[int, ...] | None = None) -> list[Path]:
        folder, paths = Path(tempfile.mkdtemp(dir=self.folder)), []
        for part, rows in enumerate(np.array_split(np.arange(self.count), parts)):
            paths.append(folder / f"{part}.hdf")
            with h5py.File(paths[-1], "w") as h5:
                frames = self.frames[self.offsets[rows[0]] : self.offsets[rows[-1] + 1]]
                h5.create_dataset("inputs", data=frames, chunks=chunks)
                h5["seqLengths"] = self.lengths[rows]
                h5["seqTags"] = np.array([f"seq-{row}" for row in rows], "S")
        return paths

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Array:
        return self.frames[self.offsets[index] : self.offsets[index + 1]]


class OwnClass(Dataset):
    def __init__(self, corpus: Corpus, **options: Any) -> None:
        super().__init__(**options)
        self.corpus = corpus
        self.spec = {"data": Spec("int32", (None,))}

    def __len__(self) -> int:
        return self.corpus.count

    def lengths(self, key: str) -> Array:
        return self.corpus.lengths

    def __getitem__(self, index: int) -> dict[str, Array]:
        return {"data": self.corpus[index]}

    def __getitems__(self, indices: Array) -> dict[str, Array]:
        steps = np.arange(self.corpus.lengths[indices].max())
        return {
            "data": self.corpus.frames.take(self.corpus.offsets[indices, None] + steps, mode="clip")
        }


def epoch(dataset: Dataset, **options: Any) -> Contender:
    options = options or {"max_frames": 4000}
    return lambda: (len(batch["data"]) for batch in Loader(dataset, **options))


def compare(title: str, ours: Contender, yardstick: Contender, *, wall: bool = False) -> None:
    clock, rates = time.perf_counter if wall else time.process_time, [0.0, 0.0]
    for _ in range(TURNS):
        for number, contender in enumerate((ours, yardstick)):
            began = clock()
            count = sum(contender())
            rates[number] = max(rates[number], count / (clock() - began))
    print(f"{title}: {rates[0] / rates[1]:.2f} ({rates[0]:,.0f} and {rates[1]:,.0f})", flush=True)


def tokens(folder: Path, scale: float) -> None:
    corpus = Corpus(folder, int(200_000 * scale), (5, 60))
    one = HDFDataset(corpus.write(1), seq_ordering=ORDER)
    halves = {name: HDFDataset(path) for name, path in zip("ab", corpus.write(2), strict=True)}
    keys = {name: {"data": "data"} for name in halves}
    others = {
        "1,000 files": HDFDataset(corpus.write(1000), seq_ordering=ORDER),
        "CombinedDataset of two files": CombinedDataset(halves, keys, seq_ordering=ORDER),
        "A class with __getitems__": OwnClass(corpus, seq_ordering=ORDER),
        "A cache on disk": CachedDataset(one, dir=folder / "cache"),
    }
    for title, dataset in others.items():
        compare(f"{title}, of one HDF file", epoch(dataset), epoch(one))


def speech(folder: Path, scale: float) -> None:
    corpus = Corpus(folder, int(1000 * scale), (100, 1200), 80)
    for title, chunks in (("Speech", None), ("Speech in chunks", (117, 20))):
        dataset = HDFDataset(corpus.write(1, chunks), seq_ordering=ORDER)
        plan = [
            [int(tag[4:]) for tag in batch.tags] for batch in Loader(dataset, max_frames=20_000)
        ]
        limit = functools.partial(_from_memory, corpus, plan)
        compare(f"{title}, of slices in memory", epoch(dataset, max_frames=20_000), limit)


def _from_memory(corpus: Corpus, plan: list[list[int]]) -> Iterable[int]:
    for indices in plan:
        batch = np.zeros((len(indices), corpus.lengths[indices].max(), 80), np.float32)
        for row, frames in zip(batch, map(corpus.__getitem__, indices), strict=True):
            row[: len(frames)] = frames
        yield len(batch)


def mapping(folder: Path, scale: float) -> None:
    """The DataLoader gets its best case: its data is in memory, and it checks nothing."""
    import torch

    torch.set_num_threads(1)
    corpus = Corpus(folder, int(50_000 * scale), (5, 60))

    class Mapped:
        def __len__(self) -> int:
            return corpus.count

        def __getitem__(self, index: int) -> torch.Tensor:
            return torch.from_numpy(_reverse({"data": corpus[index]})["data"])

    items: Any = Mapped()
    source = HDFDataset(corpus.write(1), seq_ordering="random")
    mapped = PostprocessingDataset(source, map_seq=_reverse)
    collate = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    for workers in (0, 2):
        theirs = torch.utils.data.DataLoader(
            items, 120, shuffle=True, collate_fn=collate, num_workers=workers
        )
        compare(
            f"map_seq with {workers} workers, of a DataLoader",
            epoch(mapped, batch_size=120, num_workers=workers),
            functools.partial(map, len, theirs),
            wall=workers > 0,
        )


def _reverse(seq: Any) -> dict[str, Array]:
    return {"data": seq["data"][::-1] % 1000}


def main() -> None:
    cases = {case.__name__: case for case in (tokens, speech, mapping)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Any of {', '.join(cases)}; by default all.")
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies each corpus' size.")
    arguments = parser.parse_args()
    for name in arguments.cases or cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), arguments.scale)


if __name__ == "__main__":
    main()
