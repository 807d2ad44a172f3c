"""Other ways to the same padded batches. Each is a function that starts an epoch."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from loader_benchmark.corpora import PLACES, Array, Corpus
from loader_benchmark.measuring import Batches

Plan = Sequence[Array]  # The sequence numbers of each batch.


def pad(arrays: Sequence[Array]) -> Array:
    first = arrays[0]
    padded = np.zeros((len(arrays), max(map(len, arrays)), *first.shape[1:]), first.dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded


def slices(arrays: Mapping[str, Any], corpus: Corpus, plan: Plan) -> Iterator[dict[str, Array]]:
    """Slice out each sequence, from arrays of NumPy or h5py."""
    for numbers in plan:
        batch = {}
        for key, frames in arrays.items():
            starts, lengths = corpus.starts[key][numbers], corpus.lengths[key][numbers]
            spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            batch[key] = pad([frames[start:end] for start, end in spans])
        yield batch


def gathers(arrays: Mapping[str, Array], corpus: Corpus, plan: Plan) -> Iterator[dict[str, Array]]:
    """Gather each key of a batch in one NumPy call."""
    for numbers in plan:
        batch = {}
        for key, frames in arrays.items():
            starts, lengths = corpus.starts[key][numbers], corpus.lengths[key][numbers]
            steps = np.arange(lengths.max())
            batch[key] = frames.take(starts[:, None] + steps, axis=0, mode="clip")
            batch[key][steps >= lengths[:, None]] = 0
        yield batch


def h5py_loop(path: Path, corpus: Corpus, plan: Plan) -> Iterator[dict[str, Array]]:
    with h5py.File(path) as h5:
        yield from slices({key: h5[place] for key, place in PLACES.items()}, corpus, plan)


def hugging_face(
    arrays: Mapping[str, Array], corpus: Corpus, plan: Plan, folder: Path
) -> Callable[[], Batches]:
    """Save the corpus as Arrow files. Features are flat lists, which it reads fastest."""
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    columns = {
        key: pyarrow.LargeListArray.from_arrays(
            np.append(corpus.starts[key], len(frames)) * frames[0].size, frames.ravel()
        )
        for key, frames in arrays.items()
    }
    datasets.Dataset(pyarrow.table(columns), fingerprint="benchmark").save_to_disk(folder)
    table = datasets.load_from_disk(folder).with_format("arrow")

    def batches() -> Iterator[dict[str, Array]]:
        for numbers in plan:
            rows = table[numbers.tolist()]
            yield {
                key: pad([row.reshape(-1, *frames.shape[1:]) for row in rows[key].to_numpy()])
                for key, frames in arrays.items()
            }

    return batches


def returnn(options: dict[str, Any], max_frames: int) -> Callable[[], Batches]:
    """RETURNN's dataset, batching and collating for PyTorch, without worker processes."""
    from returnn.datasets import init_dataset
    from returnn.log import log
    from returnn.torch.data import pipeline, returnn_dataset_wrapper

    log.initialize(verbosity=[0])
    dataset = init_dataset(options)
    reset = functools.partial(dataset.init_seq_order, epoch=1)
    seqs = returnn_dataset_wrapper.ReturnnDatasetIterDataPipe(dataset, reset_callback=reset)
    batches = pipeline.BatchingIterDataPipe(seqs, batch_size=max_frames)
    return lambda: map(pipeline.collate_batch, batches)
