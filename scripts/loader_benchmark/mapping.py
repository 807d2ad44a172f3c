"""Behind a `map_seq`, beside a PyTorch DataLoader that does the same work on the same batches."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from loader_benchmark import peers
from loader_benchmark.corpora import PLACES, SPEECH, TOKENS, Array, Corpus, read_all
from loader_benchmark.headline import plan_of
from loader_benchmark.measuring import Batches, Bench, epochs_of, open_hdf, print_table, versus
from toolkit.datasets import PostprocessingDataset

Map = Callable[..., dict[str, Array]]
_METHOD = """
The DataLoader is given our batches as its sampler, slices the same file through h5py, and pads with
NumPy. The last column is for one that reads no file. Ours also plans the epoch and checks each
result. Starting workers is timed."""


def halve(seq: Mapping[str, Array]) -> dict[str, Array]:
    """Next to no work, so that the loader's own cost for each sequence shows."""
    return {"data": seq["data"] // 2, "classes": seq["classes"]}


def smooth(seq: Mapping[str, Array]) -> dict[str, Array]:
    """A few milliseconds of work: a filter in the frequency domain."""
    frames = seq["data"]
    spectrum = np.fft.rfft(frames, axis=0) * np.hanning(len(frames) // 2 + 1)[:, None]
    data = np.fft.irfft(spectrum, len(frames), axis=0).astype(np.float32)
    return {"data": data, "classes": seq["classes"]}


def run(bench: Bench) -> None:
    # Workers' time is not in this process's CPU time.
    bench = replace(bench, clock=time.perf_counter, rounds=5)
    headers = ["Workload", "Workers", "Ours", "DataLoader", "Ratio (target)", "vs one over RAM"]
    rows = [
        *_rows(bench, "Tokens, a light function", TOKENS.scaled(bench.scale / 8), halve),
        *_rows(bench, "Speech, a heavy function", SPEECH.scaled(bench.scale / 3), smooth),
    ]
    print_table("Sequences a second behind a map_seq", headers, rows)
    print(_METHOD)


def _rows(bench: Bench, name: str, corpus: Corpus, function: Map) -> Iterator[list[object]]:
    path = bench.file(corpus)
    mapped = PostprocessingDataset(open_hdf(path), map_seq=function)
    plan = plan_of(path, corpus)
    with h5py.File(path) as h5:
        stored = {key: h5[place] for key, place in PLACES.items()}
        others = [_Sliced(arrays, corpus, function) for arrays in (stored, read_all(path))]
        for workers in (0, 2):
            loaders = [epochs_of(mapped, corpus, num_workers=workers, start_method="fork")]
            loaders += [_data_loader(each, plan, workers) for each in others]
            contenders = dict(zip(("ours", "h5py", "RAM"), loaders, strict=True))
            ours, theirs, in_ram = bench.rates(contenders).values()
            yield [name, workers, ours, theirs, versus(ours / theirs, 1), f"{ours / in_ram:.2f}"]


class _Sliced:
    def __init__(self, arrays: Mapping[str, Any], corpus: Corpus, function: Map) -> None:
        self._function = function
        self._keys = [
            (key, frames, [*corpus.starts[key].tolist(), len(frames)])
            for key, frames in arrays.items()
        ]

    def __getitem__(self, index: int) -> dict[str, Array]:
        seq = {key: frames[edges[index] : edges[index + 1]] for key, frames, edges in self._keys}
        return self._function(seq)


def _data_loader(dataset: Any, plan: peers.Plan, workers: int) -> Callable[[], Batches]:
    from torch.utils.data import DataLoader

    sampler = [numbers.tolist() for numbers in plan]
    start = "fork" if workers else None  # An open h5py file cannot be pickled.
    options: dict[str, Any] = {"num_workers": workers, "multiprocessing_context": start}
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=_collate, **options)
    return lambda: loader


def _collate(seqs: Sequence[Mapping[str, Array]]) -> dict[str, Any]:
    """Return tensors, which reach the main process through shared memory."""
    import torch

    return {key: torch.from_numpy(peers.pad([seq[key] for seq in seqs])) for key in seqs[0]}
