"""Wrappers, many files, a class of the user's, a cold cache and text."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from loader_benchmark import peers
from loader_benchmark.corpora import ORDERING, SPEECH, TOKENS, Array, Corpus, read_all
from loader_benchmark.headline import plan_of
from loader_benchmark.measuring import Batches, Bench, epochs_of, open_hdf, print_table, versus
from toolkit.datasets import Dataset, Spec
from toolkit.registry import DATASETS

KINDS = {"Tokens": TOKENS, "Speech": SPEECH}


def wrappers(bench: Bench) -> None:
    headers = ["Workload", "Dataset", "Sequences a second", "Share of one file (target)"]
    print_table("Through wrappers, and from many files", headers, _wrapper_rows(bench))


def _wrapper_rows(bench: Bench) -> Iterator[list[object]]:
    for kind, full_size in KINDS.items():
        corpus = full_size.scaled(bench.scale)
        datasets = {"One file": open_hdf(bench.file(corpus))}
        datasets |= {name: DATASETS.build(one) for name, one in _wrapped(bench, corpus).items()}
        if kind == "Tokens":
            datasets |= {
                f"{n:,} files": open_hdf(*_shards(bench, corpus, n)) for n in (2, 10, 1000)
            }
            datasets["A class with __getitems__"] = _OwnClass(corpus, read_all(bench.file(corpus)))
        rates = bench.rates({name: epochs_of(one, corpus) for name, one in datasets.items()})
        for name, rate in rates.items():
            target = 0.8 if name == "CombinedDataset" else 0.4 if name.endswith("files") else 0.5
            yield [kind, name, rate, versus(rate / rates["One file"], target)]


class _OwnClass(Dataset):
    def __init__(self, corpus: Corpus, arrays: dict[str, Array]) -> None:
        super().__init__(seq_ordering=ORDERING)
        self.corpus, self.arrays = corpus, arrays
        self.spec = dict.fromkeys(arrays, Spec("int32", (None,)))

    def __len__(self) -> int:
        return self.corpus.count

    def lengths(self, key: str) -> Array:
        return self.corpus.lengths[key]

    def __getitem__(self, index: int) -> dict[str, Array]:
        return {key: rows[0] for key, rows in self.__getitems__(np.array([index])).items()}

    def __getitems__(self, indices: Array) -> dict[str, Array]:
        def padded(key: str) -> Array:
            steps = np.arange(self.corpus.lengths[key][indices].max())
            return self.arrays[key].take(
                self.corpus.starts[key][indices, None] + steps, mode="clip"
            )

        return {key: padded(key) for key in self.arrays}


def _shards(bench: Bench, corpus: Corpus, count: int) -> list[Path]:
    shard = replace(corpus, count=max(corpus.count // count, 1))
    paths = [bench.folder / f"{corpus.dim}-{at}-of-{count}.hdf" for at in range(count)]
    return [
        path if path.exists() else shard.write(path, first_tag=at * shard.count)
        for at, path in enumerate(paths)
    ]


def _wrapped(bench: Bench, corpus: Corpus) -> dict[str, dict[str, Any]]:
    whole = {"class": "HDFDataset", "files": [bench.file(corpus)]}
    a, b = ({"class": "HDFDataset", "files": [path]} for path in _shards(bench, corpus, 2))
    ordered = {"seq_ordering": ORDERING}
    return {
        "MetaDataset": {
            "class": "MetaDataset",
            "datasets": {"a": whole, "b": whole},
            "data_map": {"data": ("a", "data"), "classes": ("b", "classes")},
            **ordered,
        },
        "CachedDataset on disk": {
            "class": "CachedDataset",
            "dataset": whole | ordered,
            "dir": bench.folder / "cache",
        },
        "ConcatDataset": {"class": "ConcatDataset", "datasets": [a | ordered, b | ordered]},
        "CombinedDataset": {
            "class": "CombinedDataset",
            "datasets": {"a": a, "b": b},
            "data_map": {(child, key): key for child in "ab" for key in ("data", "classes")},
            **ordered,
        },
    }


def cold(bench: Bench) -> None:
    headers = ["Workload", "Ours", "h5py loop", "Ratio"]
    title = "Sequences a second over one epoch from a cold cache, with opening"
    print_table(title, headers, _cold_rows(replace(bench, clock=time.perf_counter)))


def _cold_rows(bench: Bench) -> Iterator[list[object]]:
    for name, full_size in KINDS.items():
        corpus = full_size.scaled(bench.scale)
        path = bench.file(corpus)
        loop = partial(peers.h5py_loop, path, corpus, plan_of(path, corpus))
        ours = _cold_rate(bench, path, partial(_opened, path, corpus))
        theirs = _cold_rate(bench, path, loop)
        yield [name, ours, theirs, f"{ours / theirs:.1f}"]


def _opened(path: Path, corpus: Corpus) -> Batches:
    return epochs_of(open_hdf(path), corpus)()


def _cold_rate(bench: Bench, path: Path, batches: Callable[[], Batches]) -> float:
    # The kernel keeps pages that are mapped or not yet written, so make a copy that is neither.
    content = path.read_bytes()
    path.unlink()
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return bench.rate_once(batches)


def text(bench: Bench) -> None:
    corpus = TOKENS.scaled(bench.scale / 2)
    rng = np.random.default_rng(0)
    words = np.array([f"w{number}" for number in range(10_000)], object)
    lines = (" ".join(words[rng.integers(len(words), size=n)]) for n in corpus.lengths["data"])
    (bench.folder / "corpus.txt").write_text("".join(f"{line}\n" for line in lines))
    vocabulary = {word: number for number, word in enumerate(["UNK", *words])}
    (bench.folder / "words.vocab").write_text(repr(vocabulary))
    options = {
        "class": "LmDataset",
        "corpus_file": str(bench.folder / "corpus.txt"),
        "orth_vocab": {"vocab_file": str(bench.folder / "words.vocab")},
        "seq_ordering": ORDERING,
    }
    ours = {
        "first": lambda: epochs_of(DATASETS.build(options), corpus)(),
        "later": epochs_of(DATASETS.build(options), corpus),
    }
    peer = {"RETURNN": peers.returnn(options, corpus.max_frames)}
    first, later, theirs = replace(bench, rounds=3).rates(ours, peer).values()
    print_table(
        f"LmDataset: {corpus.count:,} lines of 5 to 60 words, sequences a second",
        ["Epoch", "Ours", "RETURNN", "Ratio"],
        [
            [epoch, rate, theirs, f"{rate / theirs:.1f}"]
            for epoch, rate in (("First, with our opening", first), ("Later", later))
        ],
    )
