import numpy as np
import pytest

from toolkit.datasets import Dataset, HDFWriter, Spec


class Ramps(Dataset):
    """Sequence `i` is `lengths[i]` times the number `base + i`. It records what is read."""

    def __init__(self, lengths=(3, 1, 2, 5, 4), tags=None, key="data", base=0, **options):
        super().__init__(**options)
        self.sizes, self.key, self.base = lengths, key, base
        self.tags = tags and list(tags)
        self.spec = {key: Spec("int32", (None,))}
        self.reads = []

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.reads.append(index)
        return {self.key: np.full(self.sizes[index], self.base + index, np.int32)}


@pytest.fixture(scope="session")
def ramps():
    return Ramps


@pytest.fixture(scope="session")
def tags():
    return lambda dataset, epoch=1: [seq.tag for seq in dataset.epoch(epoch)]


@pytest.fixture(scope="session")
def values():
    return lambda dataset, epoch=1, key="data": [seq[key].tolist() for seq in dataset.epoch(epoch)]


@pytest.fixture
def hdf(tmp_path):
    """Write {tag: length} to a file, and return the dict of its dataset."""

    def hdf(name, lengths, dim=2, **options):
        path = tmp_path / f"{name}.hdf"
        with HDFWriter(path) as writer:
            for number, (tag, length) in enumerate(lengths.items(), 1):
                data = np.full((length, dim), number, np.float32)
                writer.write(tag, {"data": data, "classes": np.arange(number, dtype=np.int32)})
        return {"class": "HDFDataset", "files": [str(path)], **options}

    return hdf
