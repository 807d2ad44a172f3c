"""Failures on a GPU. These tests run only where there is one."""

import json

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

JOB = """
import os
import numpy as np, torch
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

class Scale(torch.nn.Module):
    def forward(self, x, gain):
        return x * gain.to(x.dtype)[:, None, None]

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 16)
        self.scale, self.drop, self.norm = Scale(), torch.nn.Dropout(), torch.nn.LayerNorm(16)

    def forward(self, ids, gain):
        vectors = self.embed(ids)
        return self.norm(self.drop(self.scale(self.mix(vectors), gain)))[..., 0].square().mean()

def train(fault: str = "", waits: bool = False, compiles: bool = False):
    run, rng = runs.current(), np.random.default_rng(0)
    data = [{"ids": rng.integers(50, size=8), "gain": np.float32(1)} for _ in range(80)]
    if fault == "id":
        data[45]["ids"][3] = 50
    if fault == "long":
        data[45]["ids"] = np.zeros(400_000, int)
    if fault == "loud":
        data[45]["gain"] = np.float32(1e6)
    model = Model().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    run.watch(model=model, optimizer=optimizer)
    forward = torch.compile(model) if compiles else model
    for batch in Loader(MapDataset(data), batch_size=4, device="cuda"):
        if batch.index == int(os.getenv("KILL_AT", -1)):
            os.kill(os.getpid(), 9)
        torch.empty(4, batch["ids"].shape[1], batch["ids"].shape[1], device="cuda")
        with torch.autocast("cuda", torch.float16):
            loss = forward(batch["ids"], batch["gain"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss.item() if waits else loss)
        if batch.index % 8 == 7:
            with run.checkpoint():
                pass

def config():
    return params.of(train)
"""


@pytest.fixture
def isolate(cli, write):
    def isolate(*overrides):
        cli("run", write("job.py", JOB), *overrides, "--dir", "run")
        done = cli("replay", "run", "--isolate", "--json")
        return json.loads(done.stdout), done.stderr

    return isolate


@pytest.mark.parametrize("waits", [True, False])
def test_a_bad_token_id_is_traced_to_its_sequence_and_line(isolate, metrics, waits):
    verdict, said = isolate("fault=id", f"waits={waits}")
    assert verdict["tags"] == ["seq-45"]
    assert "vectors = self.embed(ids)" in said
    assert [row["step"] for row in metrics("run")][:11] == list(range(1, 12))


def test_running_out_of_memory_is_traced_to_the_long_sequence(isolate):
    assert isolate("fault=long")[0]["tags"] == ["seq-45"]


@pytest.mark.parametrize("compiles", [False, True])
def test_an_overflow_under_autocast_is_traced_to_its_sequence_and_layer(isolate, compiles):
    verdict, _ = isolate("fault=loud", f"compiles={compiles}")
    assert (verdict["tags"], verdict["layer"]) == (["seq-45"], "scale")


def test_a_resume_with_dropout_is_exact(cli, write, metrics):
    job = write("job.py", JOB)
    assert cli("run", job, "--dir", "calm").returncode == 0
    assert cli("run", job, "--dir", "hit", env={"KILL_AT": "13"}).returncode == -9
    assert cli("resume", "hit").returncode == 0
    hit, calm = ([row["loss"] for row in metrics(name)] for name in ("hit", "calm"))
    assert hit == pytest.approx(calm, rel=1e-3)  # An embedding's gradient adds in any order.
