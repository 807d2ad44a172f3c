"""A spike is a failure like any other: sequences, the weights or the learning rate did it."""

import json
import shlex

import pytest

LOG = "run.log(loss=update(batch))"

TORCH = """
    import torch
    from toolkit import params, runs
    from toolkit.datasets import Loader, MapDataset

    def train(jump: int):
        run, model = runs.current(), torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 150 if n == jump else 1)
        data = [{"x": x.numpy(), "y": float(x.sum() + x[0].sin())} for x in torch.randn(640, 4)]
        for batch in Loader(MapDataset(data), batch_size=8):
            batch = batch.to_torch()
            loss = (model(batch["x"])[:, 0] - batch["y"]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            run.log(loss=loss)

    config = lambda: params.of(train, jump=60)
"""


@pytest.fixture
def spiking(world, cli):
    """Sequence 333 has a wrong target, which does no lasting harm."""

    def spiking(extra="500 * batch['mark'].mean()"):
        plant = "data = [dict(item) for item in data * 3]\ndata[333]['mark'] = 1"
        world(f"run.log(loss=update(batch) + {extra})", plant, every=10)
        assert cli("run", "world.py", "--dir", "run").returncode == 0

    return spiking


def test_the_largest_spike_is_traced_to_its_sequence_and_skipped_from_before(spiking, cli, metrics):
    spiking()
    done = cli("replay", "run", "--isolate", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found["tags"]) == (1, "sequences", ["seq-333"])
    first, *others = found["shares"]
    assert (first["tag"], len(others)) == ("seq-333", 7)
    assert first["share"] == pytest.approx(0.99, abs=0.01)
    assert first["loss"] == pytest.approx(500, abs=2)
    assert shlex.split(found["command"])[3:] == ["--skip=seq-333", "--before=42"]
    assert cli("resume", "run", "--skip=seq-333").returncode == 0
    assert len(metrics("run")) == 60
    assert max(row["loss"] for row in metrics("run")[20:]) < 2


def test_a_step_is_replayed_if_it_stands_out_and_refused_if_not(spiking, cli):
    spiking()
    assert "The same failure came back: loss is 63" in cli("replay", "run", "--step=42").stdout
    usual = cli("replay", "run", "--step=30")
    assert (usual.returncode, "as usual" in usual.stderr) == (2, True)
    assert "no finite loss at step 99" in cli("replay", "run", "--step=99").stderr


def test_a_spike_that_any_sequences_have_is_in_the_weights(world, verdict):
    kick = "if run.step == 40:\n    weights.value = weights.value + 9\n"
    world(kick + LOG, "data = data * 3")
    found = verdict()
    assert (found["verdict"], found["conclusive"], found["tags"]) == ("weights", True, [])
    assert "learning rate" not in found["message"]
    assert max(one["share"] for one in found["shares"]) < 0.5


def test_a_jump_of_the_learning_rate_is_shown_by_holding_it(write, verdict):
    pytest.importorskip("torch")
    write("world.py", TORCH)
    found = verdict()
    assert (found["verdict"], found["conclusive"], found["tags"]) == ("rate", True, [])
    assert "from 0.1 to 15 after step 60" in found["message"]


def test_too_high_a_learning_rate_blames_no_example_and_a_lower_one_is_tried(write, verdict):
    pytest.importorskip("torch")
    write("world.py", TORCH.replace("0.1)", "30)").replace("640", "240"))
    found = verdict("jump=-1")
    assert (found["verdict"], found["tags"]) == ("weights", [])
    assert "With a learning rate of at most" in found["message"]
