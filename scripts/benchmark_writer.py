"""Measure the HDF writers beside RETURNN's SimpleHDFWriter, from opening to the finished file.

Needs: pip install returnn
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from loader_benchmark.corpora import CLASSES, Array
from loader_benchmark.measuring import print_table, versus
from loader_benchmark.peers import pad
from returnn.datasets.hdf import SimpleHDFWriter as ReturnnWriter

from toolkit.datasets import HDFDataset, HDFWriter, SimpleHDFWriter, Spec

TARGET = 50
BATCH_SIZE = 32
Seqs = Sequence[tuple[str, dict[str, Array]]]


def one_by_one(path: Path, seqs: Seqs) -> None:
    with HDFWriter(path, dict.fromkeys(seqs[0][1], Spec("int32", (None,), CLASSES))) as writer:
        for tag, arrays in seqs:
            writer.write(tag, arrays)


def in_batches(kind: Any, path: Path, seqs: Seqs) -> None:
    extra_type = {"classes": (CLASSES, 1, "int32")}
    with kind(str(path), dim=CLASSES, ndim=1, extra_type=extra_type) as writer:
        for at in range(0, len(seqs), BATCH_SIZE):
            tags, batch = zip(*seqs[at : at + BATCH_SIZE], strict=True)
            data = [arrays["data"] for arrays in batch]
            extra = {"classes": pad([arrays["classes"] for arrays in batch])}
            writer.insert_batch(pad(data), list(map(len, data)), list(tags), extra)


def rate(write: Callable[[Path, Seqs], None], seqs: Seqs, clock: Callable[[], float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "out.hdf"
        start = clock()
        write(path, seqs)
        seconds = clock() - start
        if not np.array_equal(HDFDataset(path)[len(seqs) - 1]["data"], seqs[-1][1]["data"]):
            raise SystemExit("The file does not hold what was written.")
    return len(seqs) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="RETURNN writes a fiftieth")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    labels = partial(np.random.default_rng(0).integers, CLASSES, dtype=np.int32)
    seqs = [
        (f"seq-{number}", {"data": labels(size=sizes[0]), "classes": labels(size=sizes[1])})
        for number, sizes in enumerate(np.random.default_rng(1).integers(5, 61, (args.count, 2)))
    ]
    theirs = rate(partial(in_batches, ReturnnWriter), seqs[: max(args.count // 50, 1)], clock)
    single = rate(one_by_one, seqs, clock)
    batched = rate(partial(in_batches, SimpleHDFWriter), seqs, clock)
    print_table(
        "Writing sequences of two keys with 5 to 60 labels each",
        ["Writer", "Sequences a second", "vs RETURNN (target)"],
        [
            ["RETURNN's SimpleHDFWriter", theirs, ""],
            ["HDFWriter", single, versus(single / theirs, TARGET)],
            ["SimpleHDFWriter", batched, f"{batched / theirs:.0f}"],
        ],
    )


if __name__ == "__main__":
    main()
