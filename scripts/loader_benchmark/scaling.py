"""Time and memory at larger sizes. Each size is measured in a process of its own."""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from loader_benchmark.corpora import TOKENS, Corpus
from loader_benchmark.measuring import Bench, epochs_of, open_hdf, print_table
from loader_benchmark.pipelines import KINDS


def ten_times(bench: Bench) -> None:
    headers = ["Workload", "Sequences", "File (MB)", "Opening (s)", "Epoch (s)"]
    headers += ["Sequences a second", "Memory (MB)"]
    print_table("At ten times the size", headers, _ten_times_rows(bench))
    print("\nMemory is the most that was added at any batch, without the kernel's file cache.")


def _ten_times_rows(bench: Bench) -> Iterator[list[object]]:
    for kind, full_size in KINDS.items():
        for factor in (1, 10):
            corpus = full_size.scaled(bench.scale * factor)
            path = bench.file(corpus)
            opening, epoch, memory = _alone(_run_epoch, path, replace(corpus), bench.clock)
            size, rate = path.stat().st_size / 1e6, corpus.count / epoch
            yield [kind, corpus.count, size, f"{opening:.2f}", f"{epoch:.2f}", rate, memory / 1e6]
            path.unlink()


def ten_million(bench: Bench) -> None:
    corpus = replace(TOKENS, count=10_000_000).scaled(bench.scale)
    path = bench.file(corpus)
    opening, ordering, peak = _alone(_open_and_order, path, bench.clock)
    path.unlink()
    print_table(
        "Opening and ordering many sequences",
        ["Sequences", "Opening (s)", "Ordering (s)", "Peak bytes a sequence (target)"],
        [[corpus.count, f"{opening:.1f}", f"{ordering:.1f}", f"{peak / corpus.count:.0f} (100)"]],
    )


def _alone(function: Callable[..., tuple[float, ...]], *args: Any) -> tuple[float, ...]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _memory(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[0])


def _run_epoch(path: Path, corpus: Corpus, clock: Callable[[], float]) -> tuple[float, ...]:
    before = most = _memory("RssAnon")
    start = clock()
    dataset = open_hdf(path)
    opened = clock()
    for batch in epochs_of(dataset, corpus)():
        if batch.index % 20 == 0:
            most = max(most, _memory("RssAnon"))
    return opened - start, clock() - opened, most - before


def _open_and_order(path: Path, clock: Callable[[], float]) -> tuple[float, ...]:
    before, start = _memory("VmRSS"), clock()
    dataset = open_hdf(path)
    opened = clock()
    next(dataset.epoch(1))
    return opened - start, clock() - opened, _memory("VmHWM") - before
