"""One epoch from HDF on a warm cache and one core, beside the peers and the limit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from loader_benchmark import peers
from loader_benchmark.corpora import ORDERING, SPEECH, TOKENS, Array, Corpus, read_all
from loader_benchmark.measuring import Bench, epochs_of, open_hdf, print_table, versus

# The least ratios to RETURNN, to the best peer and to the limit.
WORKLOADS = {
    "Tokens, contiguous": (TOKENS, (100, 10, 0.4)),
    "Speech, contiguous": (SPEECH, (8, 1.3, 0.5)),
    "Tokens, chunks of 23": (replace(TOKENS, chunks=(23,)), (50, 5, 0.2)),
    "Speech, chunks of 117 x 20": (replace(SPEECH, chunks=(117, 20)), (6, 3, 0.2)),
}


def run(bench: Bench) -> None:
    headers = ["Workload", "Ours", "Ours, with opening", "RETURNN", "h5py loop", "Hugging Face"]
    headers += ["Limit", "vs RETURNN (target)", "vs best peer (target)", "Share of limit (target)"]
    print_table("Sequences a second, warm cache, one core", headers, _rows(bench))
    print(
        "\nOurs includes ordering and planning; the others are handed their batches' sequences."
        "\nThe limit gathers the same batches from arrays in RAM. Hugging Face reads Arrow files of"
        "\nits own, so it is no peer for chunked HDF files."
    )


def plan_of(path: Path, corpus: Corpus) -> list[Array]:
    """Return the sequence numbers in each of our batches."""
    batches = epochs_of(open_hdf(path), corpus)()
    return [np.array([int(tag.removeprefix("seq-")) for tag in batch.tags]) for batch in batches]


def _rows(bench: Bench) -> Iterator[list[object]]:
    for name, (full_size, targets) in WORKLOADS.items():
        corpus = full_size.scaled(bench.scale)
        rates = _measure(bench, corpus)
        ours, _, returnn, h5py_loop, hugging_face, limit = rates
        ratios = (ours / returnn, ours / max(returnn, h5py_loop, hugging_face), ours / limit)
        yield [name, *(rate or "-" for rate in rates), *map(versus, ratios, targets)]


def _measure(bench: Bench, corpus: Corpus) -> list[float]:
    path = bench.file(corpus)
    arrays, plan = read_all(path), plan_of(path, corpus)
    _require_same_batches(path, corpus, arrays, plan)
    options = {"class": "HDFDataset", "files": [str(path)], "seq_ordering": ORDERING}
    hugging_face = 0.0
    if not corpus.chunks:
        arrow = peers.hugging_face(arrays, corpus, plan, path.with_suffix(".arrow"))
        hugging_face = bench.peer_rate(arrow)
    return [
        bench.rate(epochs_of(open_hdf(path), corpus)),
        bench.rate(lambda: epochs_of(open_hdf(path), corpus)()),
        bench.peer_rate(peers.returnn(options, corpus.max_frames)),
        bench.peer_rate(partial(peers.h5py_loop, path, corpus, plan)),
        hugging_face,
        max(
            bench.rate(partial(way, arrays, corpus, plan)) for way in (peers.gathers, peers.slices)
        ),
    ]


def _require_same_batches(
    path: Path, corpus: Corpus, arrays: dict[str, Array], plan: list[Array]
) -> None:
    ours = epochs_of(open_hdf(path), corpus)()
    for batch, expected in zip(ours, peers.gathers(arrays, corpus, plan), strict=True):
        if not all(np.array_equal(batch[key], values) for key, values in expected.items()):
            raise SystemExit(f"Batch {batch.index} of {path.name} differs from the reference.")
