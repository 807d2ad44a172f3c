import os

import numpy as np
import pytest

from toolkit.datasets import Dataset


class Ramps(Dataset):
    """Sequence `i` counts up from `1000 * i + 1`, so that every frame says where it is from."""

    def __init__(self, sizes, **options):
        super().__init__(**options)
        self.sizes = list(sizes)
        self.reads = []

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.reads.append(index)
        data = 1000 * index + 1 + np.arange(self.sizes[index], dtype=np.int32)
        return {"data": data, "id": np.int32(index)}

    def lengths(self, key):
        return np.array(self.sizes, np.int64)


@pytest.fixture(scope="session")
def ramps():
    return Ramps


@pytest.fixture(scope="session")
def ids():
    """List the sequence numbers of each batch."""
    return lambda batches: [batch["id"].tolist() for batch in batches]


@pytest.fixture(scope="session")
def contents():
    """List all that there is to each batch."""
    return lambda batches: [
        (b.epoch, b.index, b.tags, b.complete_frac, {key: b[key].tolist() for key in b})
        for b in batches
    ]


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_")) or name.endswith(("RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)
