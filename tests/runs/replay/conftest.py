import json
import textwrap

import pytest

# A linear model on 160 sequences in 20 batches. `plant` spoils the data, and `step` is one update.
WORLD = """
import os, queue, random, threading, time
import numpy as np
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

class Weights:
    value = np.zeros(3)

    def state_dict(self):
        return {{"value": self.value}}

    def load_state_dict(self, state):
        self.value = state["value"]

def corpus():
    rng = np.random.default_rng(0)
    data = [dict(x=rng.normal(size=(rng.integers(4, 9), 3)), mark=0) for _ in range(160)]
{plant}
    return data

def ahead(batches):
    held = []
    for batch in batches:
        held.append(batch)
        if len(held) > 2:
            yield held.pop(0)
    yield from held

def in_thread(batches):
    line = queue.Queue(4)
    feed = lambda: [*map(line.put, batches), line.put(None)]
    threading.Thread(target=feed, daemon=True).start()
    while (batch := line.get()) is not None:
        yield batch

def train(loader, rate: float = 0.1, every: int = {every}, epochs: int = {epochs}):
    run, weights, memory = runs.current(), Weights(), []
    run.watch(weights=weights)

    def update(batch):
        x = batch["x"][batch.mask("x")]
        error = x @ weights.value - x.sum(1) - np.sin(9 * x[:, 0])
        weights.value = weights.value - rate * x.T @ error / len(x)
        return np.float32((error**2).mean())

    while loader.epoch <= epochs:
        for batch in {batches}:
{step}
            if every and batch.index % every == every - 1:
                with run.checkpoint():
                    pass

def config():
    data = params.of(MapDataset, source=params.of(corpus), seq_ordering={order!r})
    return params.of(train, loader=params.of(Loader, dataset=data, **{batching!r}))
"""


@pytest.fixture
def world(write):
    def world(step, plant="pass", *, batches="loader", every=0, epochs=1, order="default", **more):
        text = WORLD.format(
            plant=textwrap.indent(textwrap.dedent(plant), " " * 4),
            step=textwrap.indent(textwrap.dedent(step), " " * 12),
            batching=more or {"batch_size": 8},
            batches=batches,
            every=every,
            epochs=epochs,
            order=order,
        )
        return write("world.py", text)

    return world


@pytest.fixture
def verdict(cli):
    """Run the world, and return the JSON verdict of `--isolate`."""

    def verdict(*arguments, env=None):
        ran = cli("run", "world.py", "--dir", "run", *arguments, env=env)
        assert ran.returncode != 2, ran.stderr
        done = cli("replay", "run", "--isolate", "--json", env=env)
        assert done.returncode == 1, done.stderr
        return json.loads(done.stdout)

    return verdict
