import h5py
import numpy as np
import pytest

from toolkit.datasets import HDFWriter, Spec


@pytest.fixture
def corpus(tmp_path):
    """Write sequences of features and labels with HDFWriter; return the path and what it holds."""

    def corpus(name="a.hdf", count=12, dim=3, classes=7, dtype="float32", **options):
        rng = np.random.default_rng(list(name.encode()))
        spec = {"data": Spec(dtype, (None, dim)), "classes": Spec("int32", (None,), classes)}
        seqs = {
            f"{name}/{number}": {
                "data": rng.normal(size=(rng.integers(1, 9), dim)).astype(dtype),
                "classes": rng.integers(classes, size=rng.integers(1, 5), dtype=np.int32),
            }
            for number in range(count)
        }
        with HDFWriter(tmp_path / name, spec, **options) as writer:
            for tag, arrays in seqs.items():
                writer.write(tag, arrays)
        return tmp_path / name, seqs

    return corpus


@pytest.fixture(scope="session")
def by_hand():
    """Write a file with h5py alone. `layout` says how `inputs` is stored."""

    def by_hand(path, lengths, arrays, attrs=None, file_options=None, **layout):
        with h5py.File(path, "w", **(file_options or {})) as h5:
            h5.attrs.update(attrs or {})
            tags = np.array([f"s{number}" for number in range(len(lengths))], "S")
            for name, values in {"seqLengths": lengths, "seqTags": tags, **arrays}.items():
                h5.create_dataset(name, data=values, **(layout if name == "inputs" else {}))
        return path

    return by_hand
