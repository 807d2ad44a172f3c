from pathlib import Path

import h5py
import numpy as np
import pytest

from toolkit import ToolkitError
from toolkit.datasets import (
    DataError,
    HDFDataset,
    MapDataset,
    NormalizationData,
    PostprocessingDataset,
)


def dataset_of(*arrays):
    return MapDataset([{"data": np.asarray(array)} for array in arrays])


def test_statistics_cover_all_frames_of_all_partitions(corpus):
    path, seqs = corpus()
    dataset = {"class": "HDFDataset", "files": [path], "partition_epoch": 3}
    found = NormalizationData.compute(dataset, output_key="classes")
    frames = np.concatenate([seq["data"] for seq in seqs.values()], dtype=np.float64)
    np.testing.assert_allclose(found.input_mean, frames.mean(axis=0))
    np.testing.assert_allclose(found.input_variance, frames.var(axis=0))
    assert found.output_mean == np.concatenate([seq["classes"] for seq in seqs.values()]).mean()


def test_a_small_variance_survives_a_huge_mean():
    frames = np.random.default_rng(0).normal(size=(200_000, 2)) + np.arange(200_000)[:, None] / 1e5
    found = NormalizationData.compute(dataset_of(*np.split(frames + 1e9, 50)))
    np.testing.assert_allclose(found.input_variance, frames.var(axis=0), rtol=1e-5)


def test_applying_standardizes_and_only_shifts_a_constant_feature():
    frames = np.array([[1, 5], [5, 5]], np.float32)
    normalization = NormalizationData.compute(dataset_of(frames))
    assert normalization.apply(frames).tolist() == [[-1, 0], [1, 0]]
    mapped = normalization({"data": frames, "other": 7}, epoch=1)
    assert (mapped["data"].dtype, mapped["other"]) == (np.float32, 7)
    with pytest.raises(DataError, match=r"\(2,\).*\(2, 1\)"):
        normalization.apply(frames[:, :1])
    with pytest.raises(ToolkitError, match="no statistics for 'outputs'"):
        normalization.apply(frames, "outputs")


def test_what_is_saved_has_returnns_names_and_is_not_overwritten(tmp_path):
    normalization = NormalizationData.compute(dataset_of([[1.0], [5.0]]))
    normalization.save(tmp_path / "norm.hdf")
    with h5py.File(tmp_path / "norm.hdf") as h5:
        stored = {name: array[()].tolist() for name, array in h5["inputs"].items()}
    assert stored == {"mean": [3], "variance": [4], "meanOfSquares": [13], "totalNumberOfFrames": 2}
    with pytest.raises(FileExistsError):
        normalization.save(tmp_path / "norm.hdf")


def test_a_file_of_version_1_opens_whole():
    loaded = NormalizationData(Path(__file__).parent / "samples" / "normalization-1.hdf")
    assert (loaded.input_mean.tolist(), loaded.input_variance.tolist()) == ([3, 5], [4, 0])
    assert (loaded.output_mean.tolist(), loaded.output_variance.tolist()) == ([1], [1])


def test_what_a_file_lacks_is_none(tmp_path):
    with h5py.File(tmp_path / "norm.hdf", "w") as h5:
        h5["outputs/mean"] = [2.0]
    loaded = NormalizationData(tmp_path / "norm.hdf")
    assert (loaded.input_mean, loaded.input_variance, loaded.output_variance) == (None,) * 3
    assert loaded.apply([[5]], "outputs").tolist() == [[3]]


def test_a_bundle_is_measured_as_people_save_it(tmp_path):
    for name, value in (("a.hdf", 1.0), ("b.hdf", 5.0)):
        with h5py.File(tmp_path / name, "w") as h5:
            h5["inputs/0"], h5["outputs/0"] = [[value, 0]], [[-value]]
    (tmp_path / "bundle").write_bytes(f"\ufeff{tmp_path / 'a.hdf'}\r\n\r\nb.hdf".encode())
    NormalizationData.create_normalization_file(tmp_path / "bundle", tmp_path / "norm", "float32")
    loaded = NormalizationData(tmp_path / "norm")
    assert (loaded.input_variance.tolist(), loaded.output_mean.tolist()) == ([4, 0], [-3])
    assert loaded.input_mean.dtype == np.float32


def test_what_cannot_be_measured_or_loaded_is_named(corpus, write):
    path, _ = corpus()
    with pytest.raises(DataError, match=r"'seq-1', key 'data'.*NaN"):
        NormalizationData.compute(dataset_of([[1.0]], [[np.nan]]))
    with pytest.raises(DataError, match="found none"):
        NormalizationData.compute(dataset_of(np.zeros((0, 2))))
    with pytest.raises(KeyError, match="Did you mean 'data'"):
        NormalizationData.compute(HDFDataset(path), "date")
    with pytest.raises(DataError, match=r"a\.hdf.*expected a 'mean'"):
        NormalizationData(path)
    with pytest.raises(DataError, match=r"a\.hdf.*use NormalizationData\.compute"):
        NormalizationData.create_normalization_file(write("bundle", str(path)), f"{path}.norm")


def test_one_pass_covers_the_partitions_of_a_wrapped_dataset(corpus):
    path, seqs = corpus()
    wrapped = PostprocessingDataset(HDFDataset(path, partition_epoch=4), map_seq=dict)
    frames = np.concatenate([seq["data"] for seq in seqs.values()], dtype=np.float64)
    np.testing.assert_allclose(NormalizationData.compute(wrapped).input_mean, frames.mean(0))


def test_statistics_of_another_width_name_the_dataset_and_the_sequence(corpus):
    narrow = NormalizationData.compute(HDFDataset(corpus("b.hdf", dim=2)[0]))
    dataset = PostprocessingDataset(HDFDataset(corpus()[0]), map_seq=narrow, name="train")
    with pytest.raises(DataError, match=r"'train', sequence 'a\.hdf/0', key 'data': wrong dim"):
        next(dataset.epoch(1))
