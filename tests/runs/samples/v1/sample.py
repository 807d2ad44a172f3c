import numpy as np

from toolkit import params, runs
from toolkit.datasets import Loader


def train(loader: Loader, broken: bool = True) -> None:
    run = runs.current()
    while loader.epoch <= 2:
        for batch in loader:
            if broken and (batch.epoch, batch.index) == (2, 1):
                raise ValueError("a sample crash")
            run.log(noise=np.random.rand())
        with run.checkpoint() as folder:
            (folder / "state.txt").write_text("weights")


def config() -> params.Params:
    data = params.of("DummyDataset", input_dim=2, output_dim=3, num_seqs=4)
    return params.of(train, loader=params.of(Loader, dataset=data, batch_size=2))
