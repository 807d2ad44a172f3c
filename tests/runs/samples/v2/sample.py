import numpy as np

from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset


class Sum:
    total = np.zeros(())

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def train() -> None:
    run, state = runs.current(), Sum()
    run.watch(state=state)
    data = [{"x": np.nan if n in (5, 11) else 1.0} for n in range(16)]
    for batch in Loader(MapDataset(data), batch_size=2):
        state.total = state.total + batch["x"].sum()
        run.log(total=state.total)
        if run.step in (2, 4):
            with run.checkpoint():
                pass


def config() -> params.Params:
    return params.of(train)
