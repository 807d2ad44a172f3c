import numpy as np
import pytest

from toolkit.datasets import DataError, HDFDataset, Seq, SimpleHDFWriter, Spec

TAGS = ["a", b"b"]
PADDED = np.arange(16, dtype=np.float32).reshape(2, 4, 2)


def written(path, *batch, **options):
    with SimpleHDFWriter(path, **options) as writer:
        writer.insert_batch(*batch)
    return HDFDataset(path)


def test_padding_is_cut_off(tmp_path):
    dataset = written(tmp_path / "a", PADDED, [3, 0], TAGS, dim=2)
    assert list(dataset) == [Seq("a", {"data": PADDED[0, :3]}), Seq("b", {"data": PADDED[1, :0]})]


def test_dim_counts_the_classes_of_labels(tmp_path):
    inputs = np.array([[0, 2], [1, 99]], np.int16)
    dataset = written(tmp_path / "a", inputs, [2, 1], TAGS, dim=3, ndim=1, labels=["x", "y", "z"])
    assert dataset.spec == {"data": Spec("int16", (None,), 3, "xyz")}


def test_several_axes_are_flattened_and_their_sizes_kept(tmp_path):
    dataset = written(tmp_path / "a", PADDED, {0: [3, 1], 1: [1, 2]}, TAGS, dim=None, ndim=2)
    assert dataset[0] == Seq("a", {"data": [0, 2, 4], "sizes": [3, 1]})
    assert dataset.spec["sizes"] == Spec("int32", (None,))


@pytest.mark.parametrize(("inputs", "dim"), [([1.5, 2.5], None), ([[1.0, 2.0], [3.0, 4.0]], 2)])
def test_inputs_without_time_get_length_1(tmp_path, inputs, dim):
    dataset = written(tmp_path / "a", inputs, {}, TAGS, dim=dim, ndim=np.ndim(inputs) - 1)
    assert dataset[1]["data"].tolist() == [inputs[1]]


def test_extra_keys_take_their_declared_types(tmp_path):
    extra = {"classes": [[1, 2, 0], [2]], "score": np.array([0.5, 1.5]), "text": ["é", "f"]}
    types = {"classes": (3, 1, "int32"), "score": (None, 0, "float32")}
    options = {"dim": 2, "extra_type": types, "extra_labels": {"classes": ["x", "y", "z"]}}
    dataset = written(tmp_path / "a", PADDED, [1, 1], TAGS, extra, **options)
    assert dataset.spec["classes"] == Spec("int32", (None,), 3, "xyz")
    assert dataset.spec["score"] == Spec("float32", (None,))
    assert [dataset[1][key].tolist() for key in extra] == [[2], [1.5], ["f"]]


def test_a_file_can_be_extended_with_sequences_of_its_types(tmp_path):
    written(tmp_path / "a", PADDED, [1, 2], TAGS, dim=2)
    with pytest.raises(DataError, match="wrong dimension"):
        written(tmp_path / "a", PADDED[..., :1], [3, 4], TAGS, dim=1, extend_existing_file=True)
    dataset = written(tmp_path / "a", PADDED, [3, 4], TAGS, dim=2, extend_existing_file=True)
    assert dataset.lengths("data").tolist() == [1, 2, 3, 4]
    with pytest.raises(FileNotFoundError):
        SimpleHDFWriter(tmp_path / "b", dim=2, extend_existing_file=True)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((PADDED[..., 0], [1, 1], TAGS), "rank 3.*rank 2.*ndim=1"),
        ((PADDED[..., :1], [1, 1], TAGS), "dim=2.*found 1"),
        ((PADDED.astype(np.float64), [1, 1], TAGS, {"x": [1, 1]}), "wrong dtype"),
        ((PADDED, [1, 5], TAGS), r"fit into the padded shape \(4,\)"),
        ((PADDED, [1, -1], TAGS), "fit into"),
        ((PADDED, [1], TAGS), "each of 2 tags, found 1"),
        ((PADDED, {1: [1, 1]}, TAGS), r"axes \[1\]"),
        ((PADDED, [1, 1], TAGS), "'x'.*lacks it"),
        ((PADDED, [1, 1], TAGS, {"x": [1]}), "'x'.*2 rows, found 1"),
        ((PADDED, [1, 1], TAGS, {"x": [1, 5]}), "'b'.*'x'.*0 to 4"),
        ((PADDED, [1, 1], TAGS, {"x": [1, 257]}), "'b'.*'x'.*wrong dtype"),
        ((PADDED, [1, 1], TAGS, {"data": [1, 1]}), "taken by the inputs"),
    ],
)
def test_a_bad_batch_is_refused_whole(tmp_path, batch, message):
    with SimpleHDFWriter(tmp_path / "a", dim=2, extra_type={"x": (5, 1, "int8")}) as writer:
        writer.insert_batch(PADDED, [1, 1], TAGS, {"x": [1, 1]})
        with pytest.raises(DataError, match=message):
            writer.insert_batch(*batch)
    assert HDFDataset(tmp_path / "a").tags == ["a", "b"]


def test_swmr_is_not_silently_ignored(tmp_path):
    with pytest.warns(UserWarning, match="swmr has no effect"):
        SimpleHDFWriter(tmp_path / "a", dim=2, swmr=True).close()
