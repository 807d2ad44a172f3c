import numpy as np
import pytest

from toolkit.datasets import Loader, MapDataset

jax = pytest.importorskip("jax")


def test_a_jitted_step_compiles_for_few_shapes_and_counts_no_padding():
    sizes = np.random.default_rng(0).integers(1, 60, 300)
    data = MapDataset(
        [{"data": np.ones(size, np.float32), "text": "words"} for size in sizes],
        seq_ordering="laplace:.50",
    )
    compiled = []

    @jax.jit
    def step(batch):
        compiled.append(batch["data"].shape)
        mask = jax.numpy.arange(batch["data"].shape[1]) < batch["lengths"]["data"][:, None]
        return (batch["data"] * mask).sum()

    multiples = {"rows": 8, "time": 32}
    loader = Loader(data, batch_size=16, max_frames=600, pad_to_multiple=multiples, pad_values=7)
    totals = [sum(float(step(batch.as_dict())) for batch in loader) for _ in range(3)]
    assert totals == [sizes.sum()] * 3
    assert set(compiled) <= {(8, 32), (8, 64), (16, 32), (16, 64)}
    assert len(compiled) <= 4
