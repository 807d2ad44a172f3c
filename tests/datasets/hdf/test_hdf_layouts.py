"""However a file stores its frames, sequences and batches hold the bytes that h5py reads."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.datasets import HDFDataset, Loader

LENGTHS = [4, 0, 7, 1, 3, 5]


def assert_reads_as_h5py(paths, batch_size=4, ordering="random"):
    expected = []
    for path in paths:
        with h5py.File(path) as h5:
            frames = h5["inputs"][:]
            frames = frames.astype(frames.dtype.newbyteorder("="))
            expected += np.split(frames, np.cumsum(h5["seqLengths"][:]))[:-1]
    dataset = HDFDataset(paths, seq_ordering=ordering)
    assert [describe(seq["data"]) for seq in dataset] == list(map(describe, expected))
    in_order = (seq["data"] for seq in dataset.epoch(1))
    for batch in Loader(dataset, batch_size=batch_size):
        assert batch["data"].flags.writeable
        assert batch["data"].shape[1] == batch.lengths["data"].max()
        for row, length in zip(batch["data"], batch.lengths["data"], strict=True):
            assert describe(row[:length]) == describe(next(in_order))
            assert not any(row[length:].tobytes())
    assert next(in_order, None) is None


def describe(array):
    return array.dtype, array.shape, array.tobytes()


@given(
    data=st.data(),
    dtype=st.sampled_from(["u1", "<i2", ">i4", "<f2", "<f4", ">f8", "c8", "bool"]),
    frame=st.lists(st.integers(1, 7), max_size=2),
    scale=st.sampled_from([1, 1, 150]),
    files=st.integers(1, 3),
    batch_size=st.sampled_from([1, 3, 20, 200]),
    ordering=st.sampled_from(["default", "random"]),
)
def test_any_mix_of_layouts(
    tmp_path_factory, by_hand, data, dtype, frame, scale, files, batch_size, ordering
):
    folder, rng = tmp_path_factory.mktemp("layouts"), np.random.default_rng(0)
    paths = []
    for number in range(files):
        lengths = rng.integers(
            0, 12 * scale, size=data.draw(st.sampled_from([1, 5, 25, 70 if scale == 1 else 9]))
        )
        shape = (lengths.sum() + data.draw(st.integers(1, 3)), *frame)
        frames = rng.integers(0, 100, size=shape).astype(dtype)
        rows = data.draw(st.sampled_from([None, None, 1, 5, 23, 20_000]))
        layout = {}
        if rows:
            chunk = [data.draw(st.sampled_from([size, size, 2, 3])) for size in frame]
            layout = {"chunks": (rows * (20 if rows < 9 < scale else 1), *chunk)}
            layout["maxshape"] = (None,) * len(shape)
            layout["compression"] = data.draw(st.sampled_from([None, None, None, "lzf"]))
        options = {"libver": data.draw(st.sampled_from(["earliest", "latest"]))}
        path = folder / f"{number}.hdf"
        paths.append(by_hand(path, lengths, {"inputs": frames}, None, options, **layout))
    assert_reads_as_h5py(paths, batch_size, ordering)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [None, (None, 6), (20, None), (None, None), (40, 12)])
def test_each_kind_of_chunk_index(tmp_path, by_hand, libver, maxshape):
    arrays = {"inputs": np.arange(120.0).reshape(20, 6)}
    path = by_hand(
        tmp_path / "a", LENGTHS, arrays, None, {"libver": libver}, chunks=(7, 2), maxshape=maxshape
    )
    assert_reads_as_h5py([path])


def unwritten(h5, frames, folder):
    h5.create_dataset("inputs", frames.shape, frames.dtype, fillvalue=9)


def missing_chunks(h5, frames, folder):
    h5.create_dataset("inputs", frames.shape, frames.dtype, chunks=(3,), fillvalue=9)[7:12] = 1


def written_backwards(h5, frames, folder):
    stored = h5.create_dataset("inputs", frames.shape, frames.dtype, chunks=(2,))
    for at in reversed(range(len(frames))):
        stored[at] = frames[at]
        h5.flush()


def shrunk(h5, frames, folder):
    h5.create_dataset("inputs", data=np.tile(frames, 2), chunks=(3,)).resize(frames.shape)


def shuffled(h5, frames, folder):
    h5.create_dataset("inputs", data=frames, chunks=(5,), shuffle=True)


def checksummed(h5, frames, folder):
    h5.create_dataset("inputs", data=frames, fletcher32=True)


def compact(h5, frames, folder):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    h5.create_dataset("inputs", data=frames, dcpl=properties)


def narrow_integers(h5, frames, folder):
    kind = h5py.h5t.STD_I32LE.copy()
    kind.set_precision(12)
    kind.set_offset(4)
    h5py.h5d.create(h5.id, b"inputs", kind, h5py.h5s.create_simple(frames.shape))
    h5["inputs"][:] = frames


def external_bytes(h5, frames, folder):
    h5.create_dataset("inputs", data=frames, external=[(str(folder / "raw"), 0, frames.nbytes)])


def linked(h5, frames, folder):
    with h5py.File(folder / "other.hdf", "w") as other:
        other["frames"] = frames
    h5["inputs"] = h5py.ExternalLink("other.hdf", "frames")


def virtual(h5, frames, folder):
    with h5py.File(folder / "other.hdf", "w") as other:
        other["frames"] = frames
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    layout[:] = h5py.VirtualSource(folder / "other.hdf", "frames", frames.shape)
    h5.create_virtual_dataset("inputs", layout)


@pytest.mark.parametrize("userblock_size", [0, 512])
@pytest.mark.parametrize(
    "store",
    [
        *(unwritten, missing_chunks, written_backwards, shrunk, shuffled, checksummed),
        *(compact, narrow_integers, external_bytes, linked, virtual),
    ],
)
def test_unusual_storage(tmp_path, by_hand, store, userblock_size):
    path = by_hand(tmp_path / "a.hdf", LENGTHS, {}, None, {"userblock_size": userblock_size})
    with h5py.File(path, "r+") as h5:
        store(h5, np.arange(1, 21, dtype=np.int32), tmp_path)
    assert_reads_as_h5py([path])


@pytest.mark.parametrize("layout", [{}, {"chunks": (3,)}])
def test_changing_what_was_read_changes_nothing_else(tmp_path, by_hand, layout):
    path = by_hand(tmp_path / "a.hdf", [5] * 4, {"inputs": np.ones(20)}, **layout)
    dataset = HDFDataset(path)
    dataset[0]["data"][:] = 7
    batches = list(Loader(dataset, batch_size=2))
    batches[0]["data"][:] = 7
    assert (batches[1]["data"] == 1).all()
    assert all((seq["data"] == 1).all() for seq in dataset)


@pytest.mark.parametrize("written", [slice(None), slice(10, None)])
def test_thousands_of_chunks_of_which_some_may_be_missing(tmp_path, by_hand, written):
    path = by_hand(tmp_path / "a.hdf", [50] * 100, {})
    with h5py.File(path, "r+") as h5:
        stored = h5.create_dataset("inputs", (5000, 3), "i2", chunks=(2, 2), fillvalue=9)
        stored[written] = np.arange(15_000).reshape(-1, 3)[written]
    assert_reads_as_h5py([path])


@pytest.mark.parametrize("batch_size", [3, 20, 100])
def test_a_batch_takes_few_or_many_rows_from_each_file(tmp_path, by_hand, batch_size):
    paths = []
    for number, layout in enumerate([{}, {"chunks": (3,)}, {"compression": "gzip"}, {}]):
        arrays = {"inputs": np.arange(200, dtype=np.int16) * 256 * (number % 3)}
        paths.append(by_hand(tmp_path / f"{number}.hdf", LENGTHS * 10, arrays, **layout))
    assert_reads_as_h5py(paths, batch_size)


@pytest.mark.parametrize("chunks", [(30, 20), (30, 80), (30, 30)])
@pytest.mark.parametrize("backwards", [False, True])
def test_long_sequences_in_wide_chunks(tmp_path, by_hand, chunks, backwards):
    path = by_hand(tmp_path / "a.hdf", [95, 28, 0, 877], {})
    frames = np.arange(80_000, dtype=np.float32).reshape(-1, 80)
    with h5py.File(path, "r+") as h5:
        stored = h5.create_dataset("inputs", frames.shape, frames.dtype, chunks=chunks)
        for part in list(stored.iter_chunks())[:: -1 if backwards else 1]:
            stored[part] = frames[part]
            h5.flush()
    assert_reads_as_h5py([path])
