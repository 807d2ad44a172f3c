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


def as_arrow_files(arrays: Mapping[str, Array], corpus: Corpus, folder: Path) -> Any:
    """Return the corpus as a Hugging Face dataset, in its fastest form: flat, 32-bit lists."""
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    columns = {
        key: pyarrow.ListArray.from_arrays(
            (np.append(corpus.starts[key], len(frames)) * frames[0].size).astype(np.int32),
            frames.ravel(),
        )
        for key, frames in arrays.items()
    }
    datasets.Dataset(pyarrow.table(columns), fingerprint="benchmark").save_to_disk(folder)
    return datasets.load_from_disk(folder)


def hugging_face(dataset: Any, form: str, corpus: Corpus, plan: Plan) -> Iterator[dict[str, Array]]:
    """Fetch each batch in one call, in the format "numpy" or "arrow"."""
    dataset = dataset.with_format(form)
    for numbers in plan:
        rows = dataset[numbers.tolist()]
        batch = {key: pad(rows[key].to_numpy() if form == "arrow" else rows[key]) for key in PLACES}
        if corpus.dim:
            batch["data"] = batch["data"].reshape(len(numbers), -1, corpus.dim)
        yield batch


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
