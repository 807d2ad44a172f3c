"""Measure tables, token files and shards beside Hugging Face datasets, np.memmap and webdataset.

Rates are in CPU time on one core, the best of three. Ours include opening, ordering and planning;
the peers' include none of that. Needs Linux, about 5 GB of disk, and:
pip install torch datasets webdataset
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.datasets import Loader, MapDataset, TableDataset, TarDataset, TokenDataset

ORDER = "laplace:.1000"
rng = np.random.default_rng(0)


def rate(batches, seconds=1.0):
    """Return sequences a second. `batches()` yields the size of each batch."""
    best = 0
    for _ in range(3):
        done, began = 0, time.process_time()
        for size in batches():
            done += size
            if time.process_time() - began > seconds:
                break
        best = max(best, done / (time.process_time() - began))
    return best


def our_rate(make, key, **batching):
    return rate(lambda: (len(batch[key]) for batch in Loader(make(), **batching)), seconds=60)


def report(title, peers, ours):
    usual, best = next(iter(peers.values())), max(peers.values())
    print(f"\n{title}: sequences a second, and times the first peer and the best peer")
    for label, value in {**peers, **ours}.items():
        print(
            f"  {label:<54}{value:>12,.0f}{value / usual:>8.2f}x{value / best:>8.2f}x", flush=True
        )


def token_lists(count, shortest=5, longest=60):
    offsets = np.r_[0, rng.integers(shortest, longest, count).cumsum()].astype("int32")
    tokens = rng.integers(1, 32_000, offsets[-1], dtype="int32")
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})


def tables(folder, scale):
    import datasets
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    datasets.disable_progress_bars()
    table = token_lists(count := int(200_000 * scale))
    pq.write_table(table, folder / "a.parquet", row_group_size=10_000)
    datasets.Dataset(table).save_to_disk(folder / "saved")
    saved = datasets.load_from_disk(folder / "saved")
    (folder / "many").mkdir()
    for number, rows in enumerate(np.array_split(np.arange(count), 200)):
        pq.write_table(table.take(rows), folder / f"many/{number}.parquet")

    def usual(form):
        def pad(rows):
            return pad_sequence([torch.as_tensor(row["input_ids"]) for row in rows], True)

        loader = DataLoader(saved.with_format(form), 120, shuffle=True, collate_fn=pad)
        return rate(lambda: map(len, loader))

    def pad_arrow(rows):
        lists = rows["input_ids"].combine_chunks()
        lengths = lists.value_lengths().to_numpy()
        filled = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(filled.shape, "int32")
        padded[filled] = lists.flatten().to_numpy()
        return padded

    sampler = BatchSampler(RandomSampler(saved), 120, drop_last=False)
    by_hand = DataLoader(saved.with_format("arrow"), None, sampler=sampler, collate_fn=pad_arrow)
    peers = {
        "datasets + DataLoader, lists": usual(None),
        "datasets + DataLoader, NumPy format": usual("numpy"),
        "datasets + DataLoader, Arrow format, own collation": rate(lambda: map(len, by_hand)),
    }

    def converting():
        (folder / "a.parquet").touch()
        return TableDataset(folder / "a.parquet", seq_ordering=ORDER)

    makers = {
        "TableDataset, Parquet, the first time": converting,
        "TableDataset, Parquet": lambda: TableDataset(folder / "a.parquet", seq_ordering=ORDER),
        "TableDataset, 200 Parquet files": lambda: TableDataset(
            folder / "many", seq_ordering=ORDER
        ),
        "TableDataset, saved folder": lambda: TableDataset(folder / "saved", seq_ordering=ORDER),
        "MapDataset": lambda: MapDataset(saved, seq_ordering=ORDER),
    }
    ours = {name: our_rate(make, "input_ids", max_frames=4000) for name, make in makers.items()}
    report(f"{count:,} rows of 5 to 60 tokens", peers, ours)


def write_tokens(path, count):
    """Documents of about 500 tokens, each ending in 0."""
    block = rng.integers(1, 50_000, 10_000_000, dtype="uint16")
    block[rng.integers(0, len(block), len(block) // 500)] = 0
    with path.open("wb") as file:
        for start in range(0, count, len(block)):
            block[: count - start].tofile(file)


def windows(folder, scale):
    write_tokens(path := folder / "tokens.bin", count := int(100_000_000 * scale))

    def memmap_loop(tokens):
        for starts in (rng.permutation(count // 1024) * 1024)[: count // 32768 * 32].reshape(
            -1, 32
        ):
            yield len(np.stack([tokens[at : at + 1024] for at in starts.tolist()]).astype("int32"))

    def make():
        return TokenDataset(path, dtype="uint16", length=1024, seq_ordering="random")

    mapped = np.memmap(path, "uint16", "r")
    peers = {
        "np.memmap loop": rate(lambda: memmap_loop(mapped), 60),
        "np.memmap loop, viewed as a plain array": rate(
            lambda: memmap_loop(np.asarray(mapped)), 60
        ),
    }
    ours = {"TokenDataset": our_rate(make, "data", batch_size=32)}
    report(f"{count:,} tokens in windows of 1,024", peers, ours)


def shards(folder, scale):
    import webdataset

    with webdataset.TarWriter(str(path := folder / "a.tar")) as writer:
        for number in range(count := int(10_000 * scale)):
            features = rng.random((rng.integers(50, 150), 40), "float32")
            writer.write({"__key__": str(number), "npy": features, "cls": number % 10})
    peer = webdataset.WebDataset(str(path), shardshuffle=False).decode()
    ours = our_rate(lambda: TarDataset(path, seq_ordering="random"), "cls", batch_size=32)
    peers = {"webdataset, in order, without batches": rate(lambda: (1 for _ in peer))}
    report(f"{count:,} samples of npy and cls", peers, {"TarDataset": ours})


def sizes(folder, scale):
    print(
        "\nEach in a new process. Opening is in seconds; memory is what the process holds itself"
        "\nafter 2,000 batches, beyond its imports, without the system's cache of the files."
        "\nThe peak is that of the first opening."
    )
    print(
        f"  {'':<32}{'first open':>12}{'next open':>12}{'sequences/s':>14}{'MB':>8}{'peak MB':>9}"
    )
    for count in int(1e8 * scale), int(1e9 * scale):
        write_tokens(tokens := folder / "tokens.bin", count)
        table = token_lists(2000, 250, 750)
        with pq.ParquetWriter(parquet := folder / "a.parquet", table.schema) as writer:
            for _ in range(count // 10 // 1_000_000):
                writer.write_table(table)
        cases = [("windows", tokens, count), ("documents", tokens, count)]
        for kind, path, total in [*cases, ("Parquet", parquet, count // 10)]:
            command = [sys.executable, __file__, "--open", kind, path]
            first, then = (json.loads(subprocess.check_output(command)) for _ in range(2))
            print(
                f"  {f'{total:,} tokens, {kind}':<32}{first['open']:>12.2f}{then['open']:>12.2f}"
                f"{then['rate']:>14,.0f}{then['memory']:>8.0f}{first['peak']:>9.0f}",
                flush=True,
            )


def open_and_read(kind, path):
    def megabytes(name):
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1000

    pa.array([0]).to_numpy()  # Imports pandas, if it is installed.
    memory, highest, began = megabytes("RssAnon"), megabytes("VmHWM"), time.perf_counter()
    if kind == "Parquet":
        dataset = TableDataset(path, seq_ordering="random")
    else:
        cut = {"length": 1024} if kind == "windows" else {"separator": 0}
        dataset = TokenDataset(path, dtype="uint16", seq_ordering="random", **cut)
    found = {"open": time.perf_counter() - began, "peak": megabytes("VmHWM") - highest}
    batches, began = iter(Loader(dataset, batch_size=8)), time.process_time()
    done = sum(8 for _ in zip(range(2000), batches, strict=False))
    found |= {"rate": done / (time.process_time() - began), "memory": megabytes("RssAnon") - memory}
    print(json.dumps(found))


SECTIONS = {"tables": tables, "windows": windows, "shards": shards, "sizes": sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every corpus's size")
    parser.add_argument("--dir", help="where the files go")
    parser.add_argument("--open", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    pa.set_cpu_count(1)
    if args.open:
        return open_and_read(*args.open)
    for section in args.only:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            os.environ["TOOLKIT_CACHE_DIR"] = os.path.join(folder, "cache")
            SECTIONS[section](Path(folder), args.scale)


if __name__ == "__main__":
    main()
