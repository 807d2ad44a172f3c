"""Packing documents into batches, beside trl's `pack_dataset`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loader_benchmark.measuring import Bench, print_table, versus
from toolkit.datasets import Loader, TableDataset

DOCUMENTS, WIDTH, ROWS = 100_000, 2048, 8
_METHOD = """
trl packs a table in RAM by best fit, and its rows are then read in NumPy's format. Ours also opens
the Parquet file and shuffles, and gives padded arrays with their positions and tags."""


def run(bench: Bench) -> None:
    import datasets
    import pyarrow
    import pyarrow.parquet
    from trl.data_utils import pack_dataset

    pyarrow.set_cpu_count(1)
    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    count = max(round(DOCUMENTS * bench.scale), 100)
    lengths = np.clip(rng.lognormal(5, 0.9, count), 8, WIDTH).astype(np.int32)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    tokens = rng.integers(1, 32_000, offsets[-1], np.int32)
    table = pyarrow.table({"input_ids": pyarrow.ListArray.from_arrays(offsets, tokens)})
    path = bench.folder / "documents.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=10_000)

    def loader() -> Loader:
        return Loader(TableDataset([path], seq_ordering="random"), batch_size=ROWS, pack=WIDTH)

    def ours() -> int:
        return sum(len(batch.positions("input_ids")) for batch in loader() if batch.tags)

    def theirs() -> int:
        packed: Any = pack_dataset(datasets.Dataset(table), WIDTH, strategy="bfd")
        return sum(len(batch["input_ids"]) for batch in packed.with_format("numpy").iter(ROWS))

    if sum(int(batch["input_ids"].sum()) for batch in loader()) != tokens.sum():
        raise SystemExit("The packed batches do not hold the documents' tokens.")
    turns = [(_timed(bench, ours), _timed(bench, theirs)) for _ in range(bench.rounds)]
    (own, own_rows), (peer, peer_rows) = map(min, zip(*turns, strict=True))
    print_table(
        f"Packing {count:,} documents into rows of {WIDTH:,} tokens",
        ["Packer", "Documents a second", "Rows are full to", "Ratio (target)"],
        [
            ["Ours", count / own, f"{len(tokens) / WIDTH / own_rows:.2%}", versus(peer / own, 5)],
            ["trl", count / peer, f"{len(tokens) / WIDTH / peer_rows:.2%}", ""],
        ],
    )
    print(_METHOD)


def _timed(bench: Bench, work: Callable[[], int]) -> tuple[float, int]:
    """Return the seconds, and the number of rows."""
    start = bench.clock()
    rows = work()
    return bench.clock() - start, rows
