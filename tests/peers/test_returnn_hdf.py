"""RETURNN reads what we write, and we read what it writes."""

import h5py
import numpy as np
import pytest
from returnn.datasets import hdf, init_dataset
from returnn.datasets.normalization_data import NormalizationData as ReturnnNormalization

from toolkit.datasets import HDFDataset, HDFWriter, NormalizationData, SimpleHDFWriter, Spec

RNG = np.random.default_rng(0)
TAGS = ["größe", "b"]
FEATURES = RNG.normal(size=(2, 3, 4, 2)).astype(np.float32)
LABELS = RNG.integers(5, size=(2, 3), dtype=np.int32)


def plain(array):
    if array.dtype.hasobject:
        return [text.decode() if isinstance(text, bytes) else text for text in array.tolist()]
    return array.dtype, array.tolist()


def read_by_returnn(path):
    dataset = init_dataset({"class": "HDFDataset", "files": [str(path)]})
    dataset.init_seq_order(epoch=1)
    dataset.load_seqs(0, dataset.num_seqs)
    keys = dataset.get_data_keys()
    seqs = [
        (dataset.get_tag(at), {key: plain(dataset.get_data(at, key)) for key in keys})
        for at in range(dataset.num_seqs)
    ]
    return seqs, {key: list(dims) for key, dims in dataset.num_outputs.items()}, dataset.labels


def read_by_us(path):
    seqs = HDFDataset(path).epoch(1)
    return [(seq.tag, {key: plain(np.atleast_1d(seq[key])) for key in seq}) for seq in seqs]


@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({"dim": 2, "labels": ["x", "y"]}, (FEATURES[:, :, 0], [3, 1], TAGS)),
        ({"dim": 5, "ndim": 1, "labels": list("abcdé")}, (LABELS, [2, 3], TAGS)),
        ({"dim": None}, (LABELS, [3, 0], TAGS)),
        ({"dim": None, "ndim": 0}, (LABELS[:, 0], {}, TAGS)),
        ({"dim": 2, "ndim": 1}, (FEATURES[:, 0, 0], {}, TAGS)),
        ({"dim": 2, "ndim": 3}, (FEATURES, {0: [3, 2], 1: [1, 4]}, TAGS)),
        (
            {"dim": None},
            (LABELS, [3, 3], TAGS, {"a": LABELS, "b": np.ones(2), "c": FEATURES[:, 0]}),
        ),
        (
            {
                "dim": None,
                "extra_type": {"a": (5, 1, "int16"), "s": (None, 1, "string")},
                "extra_labels": {"a": list("abcde")},
            },
            (LABELS, [3, 3], TAGS, {"a": LABELS, "s": np.array([["é"], ["yy"]])}),
        ),
    ],
)
def test_both_simple_writers_make_files_that_both_readers_find_alike(tmp_path, options, batch):
    for name, kind in (("ours", SimpleHDFWriter), ("theirs", hdf.SimpleHDFWriter)):
        with kind(str(tmp_path / name), **options) as writer:
            writer.insert_batch(*batch)
            writer.insert_batch(*batch)
    expected = read_by_returnn(tmp_path / "theirs")
    assert read_by_returnn(tmp_path / "ours") == expected
    assert read_by_us(tmp_path / "ours") == read_by_us(tmp_path / "theirs") == expected[0]
    assert HDFDataset(tmp_path / "ours").spec == HDFDataset(tmp_path / "theirs").spec


@pytest.mark.parametrize("keys", [["data"], ["raw", "Z"], ["data", "Z", "raw", "score"]])
@pytest.mark.parametrize("tag", ["é", "long" * 99])
def test_returnn_reads_what_hdf_writer_writes(tmp_path, keys, tag):
    spec = {
        "data": Spec("float32", (None, 2)),
        "Z": Spec("int32", (None,), labels=["\0", "é", "c", "d", "e"]),
        "raw": Spec("string", ()),
        "score": Spec("float64", ()),
    }
    arrays = {"data": FEATURES[0, 0], "Z": LABELS[0], "raw": "naïve", "score": 0.5}
    with HDFWriter(tmp_path / "a", {key: spec[key] for key in keys}) as writer:
        for name in ("a", tag):
            writer.write(name, {key: arrays[key] for key in keys})
    seqs, dims, _ = read_by_returnn(tmp_path / "a")
    assert seqs == read_by_us(tmp_path / "a")
    assert dims.get("Z") == ([5, 1] if "Z" in keys else None)


def test_we_read_a_dump_by_returnn(tmp_path):
    writer = hdf.HDFDatasetWriter(str(tmp_path / "a"))
    options = {"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 5}
    writer.dump_from_dataset(init_dataset(options), use_progress_bar=False)
    writer.close()
    assert read_by_us(tmp_path / "a") == read_by_returnn(tmp_path / "a")[0]
    assert HDFDataset(tmp_path / "a").spec["classes"] == Spec("int32", (None,), 3)


def test_normalization_files_are_alike_and_load_on_both_sides(tmp_path, write):
    with h5py.File(tmp_path / "part.hdf", "w") as h5:
        h5["inputs/0"], h5["inputs/1"], h5["outputs/0"] = FEATURES[0].astype(np.float64)
    bundle = str(write("bundle", str(tmp_path / "part.hdf")))
    for name, kind in (("ours", NormalizationData), ("theirs", ReturnnNormalization)):
        kind.create_normalization_file(bundle, str(tmp_path / name))
    we = NormalizationData(tmp_path / "theirs")
    they = ReturnnNormalization(str(tmp_path / "ours"))
    np.testing.assert_allclose(
        [we.input_mean, we.input_variance, we.output_mean, we.output_variance],
        [they.inputMean, they.inputVariance, they.outputMean, they.outputVariance],
    )
