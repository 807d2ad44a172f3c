"""One epoch from HDF on a warm cache and one core, beside the peers and the limit."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from loader_benchmark import peers
from loader_benchmark.corpora import ORDERING, SPEECH, TOKENS, Array, Corpus, read_all
from loader_benchmark.measuring import Bench, epochs_of, open_hdf, print_table, versus

# The least ratios to RETURNN, to the best peer and to the limit.
WORKLOADS = {
    "Tokens, contiguous": (TOKENS, (130, 15, 0.65)),
    "Speech, contiguous": (SPEECH, (13, 2.2, 0.8)),
    "Tokens, chunks of 23": (replace(TOKENS, chunks=(23,)), (70, 8, 0.35)),
    "Speech, chunks of 117 x 20": (replace(SPEECH, chunks=(117, 20)), (13, 8, 0.45)),
}
_METHOD = """
Ours includes ordering and planning; the others' set-up and ordering are not timed.
The limit takes the same batches from arrays in RAM with plain NumPy, and checks nothing.
Hugging Face is `datasets` in its NumPy format, over flat lists. Raw Arrow converts its tables in a
loop of our own, and is not counted as a peer. Both read files of their own, not chunked HDF."""


def run(bench: Bench) -> None:
    rates = {name: _measure(bench, one.scaled(bench.scale)) for name, (one, _) in WORKLOADS.items()}
    columns = list(next(iter(rates.values())))
    print_table(
        "Sequences a second, warm cache, one core",
        ["Workload", *columns],
        [[name, *(row.get(column, "-") for column in columns)] for name, row in rates.items()],
    )
    print(_METHOD)
    print_table(
        "Our ratios, with the target in brackets",
        ["Workload", "vs RETURNN", "vs best peer", "Share of limit", "vs raw Arrow"],
        [[name, *_ratios(rates[name], targets)] for name, (_, targets) in WORKLOADS.items()],
    )


def plan_of(path: Path, corpus: Corpus) -> list[Array]:
    """Return the sequence numbers in each of our batches."""
    batches = epochs_of(open_hdf(path), corpus)()
    return [np.array([int(tag.removeprefix("seq-")) for tag in batch.tags]) for batch in batches]


def _ratios(rates: dict[str, float], targets: tuple[float, ...]) -> list[str]:
    ours = rates["Ours"]
    best_peer = max(rates.get(peer, 0) for peer in ("RETURNN", "h5py loop", "Hugging Face"))
    ratios = (ours / rates["RETURNN"], ours / best_peer, ours / rates["Limit"])
    arrow = f"{ours / rates['Raw Arrow']:.2f}" if "Raw Arrow" in rates else "-"
    return [*map(versus, ratios, targets), arrow]


def _measure(bench: Bench, corpus: Corpus) -> dict[str, float]:
    path = bench.file(corpus)
    arrays, plan = read_all(path), plan_of(path, corpus)
    _require_same_batches(path, corpus, arrays, plan)
    options = {"class": "HDFDataset", "files": [str(path)], "seq_ordering": ORDERING}
    ours = {
        "Ours": epochs_of(open_hdf(path), corpus),
        "Ours, with opening": lambda: epochs_of(open_hdf(path), corpus)(),
    }
    others = {
        "Limit": partial(peers.slices, arrays, corpus, plan),
        "Gathers": partial(peers.gathers, arrays, corpus, plan),
        "RETURNN": peers.returnn(options, corpus.max_frames),
        "h5py loop": partial(peers.h5py_loop, path, corpus, plan),
    }
    if not corpus.chunks:
        dataset = peers.as_arrow_files(arrays, corpus, path.with_suffix(".arrow"))
        for name, form in (("Hugging Face", "numpy"), ("Raw Arrow", "arrow")):
            others[name] = partial(peers.hugging_face, dataset, form, corpus, plan)
    rates = bench.rates(ours, others)
    # Long sequences are copied fastest one by one, and short ones all at once.
    rates["Limit"] = max(rates["Limit"], rates.pop("Gathers"))
    return rates


def _require_same_batches(
    path: Path, corpus: Corpus, arrays: dict[str, Array], plan: list[Array]
) -> None:
    ours = epochs_of(open_hdf(path), corpus)()
    for batch, expected in zip(ours, peers.gathers(arrays, corpus, plan), strict=True):
        if not all(np.array_equal(batch[key], values) for key, values in expected.items()):
            raise SystemExit(f"Batch {batch.index} of {path.name} differs from the reference.")
