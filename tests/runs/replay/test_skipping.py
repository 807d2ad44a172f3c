import json
import re
import shlex

import pytest

STEP = """
with open("batches.txt", "a") as file:
    run.replaying or print(batch.epoch, *batch.tags, file=file)
assert not batch["mark"].any()
run.log(loss=update(batch))
"""


def test_skipping_changes_only_that_batch_in_every_epoch_and_is_remembered(world, cli, tmp_path):
    def batches():
        lines = (tmp_path / "batches.txt").read_text().splitlines()
        (tmp_path / "batches.txt").unlink()
        return lines

    world(STEP, order="random", epochs=3)
    cli("run", "world.py", "--dir", "calm")
    calm = [line.split() for line in batches()]
    world(STEP, "data[83]['mark'] = 1", order="random", epochs=2)
    assert cli("run", "world.py", "--dir", "run").returncode == 1
    batches()
    assert cli("resume", "run", "every=20", "--skip", "seq-83").returncode == 0
    assert cli("resume", "run", "epochs=3").returncode == 0
    assert [line.split() for line in batches()] == [[w for w in b if w != "seq-83"] for b in calm]
    assert json.loads((tmp_path / "run/run.json").read_text())["skipped"] == {"loader": ["seq-83"]}


def test_an_unknown_tag_is_refused_and_changes_nothing(world, cli, contents):
    world(STEP, "data[83]['mark'] = 1")
    cli("run", "world.py", "--dir", "run")
    before = contents("run")
    done = cli("resume", "run", "--skip", "seq-83", "--skip", "seq-999")
    assert done.returncode == 2
    assert "no sequence 'seq-999'" in done.stderr
    assert contents("run") == before


def test_a_tag_that_two_loaders_have_is_skipped_only_where_it_failed(cli, experiment, tmp_path):
    bad = {"BAD_DEV": "raise:1:seq-9"}
    cli("run", experiment, "--dir", "run", env=bad)
    assert cli("resume", "run", "--skip=seq-9", env=bad).returncode == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["skipped"] == {"dev": ["seq-9"]}


def test_a_tag_is_skipped_in_the_loader_that_did_the_harm(cli, write, tmp_path):
    job = """
    from toolkit import params, runs
    from toolkit.datasets import Loader, MapDataset

    def loader(name, bad, **options):
        data = MapDataset([{"x": float("nan" if n == bad else 1)} for n in range(16)])
        return Loader(data, batch_size=4, name=name, **options)

    def train():
        for batch in loader("train", None):
            runs.current().log(loss=batch["x"].sum())
        runs.current().log(dev=sum(b["x"].sum() for b in loader("dev", 5, fixed_epoch=1)))

    config = lambda: params.of(train)
    """
    for run, given in (("bare", "seq-5"), ("named", "dev:seq-5")):
        cli("run", write("job.py", job), "--dir", run)
        assert run == "bare" or f"--skip={given}" in cli("replay", run, "--isolate").stdout
        assert "NaN" not in cli("resume", run, "--skip", given).stderr
        assert json.loads((tmp_path / run / "run.json").read_text())["skipped"] == {
            "dev": ["seq-5"]
        }


def test_a_sequence_that_spoilt_the_statistics_is_skipped_there_and_in_the_training(
    cli, write, metrics
):
    job = """
    from toolkit import params, runs
    from toolkit.datasets import Loader, MapDataset

    def train():
        data = MapDataset([{"x": float("nan" if n == 61 else 1)} for n in range(64)])
        total = sum(b["x"].sum() for b in Loader(data, batch_size=8, name="sums", fixed_epoch=1))
        for batch in Loader(data, batch_size=4, name="train"):
            runs.current().log(loss=batch["x"].mean() / total)
        with runs.current().checkpoint():
            pass

    config = lambda: params.of(train)
    """
    for run, given, nans in (("bare", "seq-61", 0), ("named", "sums:seq-61", 1)):
        cli("run", write("job.py", job), "--dir", run)
        cli("resume", run, "--skip", given)
        assert [row["loss"] for row in metrics(run)] == [1 / 63] * (16 - nans) + ["NaN"] * nans


def test_the_way_on_from_an_unreadable_sequence_skips_it_among_several_loaders(cli, experiment):
    bad = {"BAD_FETCH": "2:seq-11"}
    cli("run", experiment, "--dir", "run", env=bad)
    found = json.loads(cli("replay", "run", "--isolate", "--json", env=bad).stdout)
    assert found["command"] == "toolkit resume run --skip=loader:seq-11"
    assert cli(*found["command"].split()[1:], env=bad).returncode == 0


def test_a_sequence_that_cannot_be_read_is_skipped(cli, experiment):
    bad = {"BAD_FETCH": "2:seq-11"}
    cli("run", experiment, "loader.num_workers=1", "--dir", "run", env=bad)
    assert cli("resume", "run", "--skip=seq-11", env=bad).returncode == 0


def test_the_batch_of_a_logged_step_and_any_tag_can_be_read(world, cli):
    world("run.log(loss=update(batch))", "data[21]['x'][0, 0] = 4711", every=5)
    cli("run", "world.py", "--dir", "run")
    at_step = cli("data", "show", "run", "--step", 3).stdout
    assert "epoch 1, batch 2" in at_step
    assert all(f"seq-{n}" in at_step for n in range(16, 24))
    assert "4711" in cli("data", "show", "run", "--tag", "seq-21").stdout
    assert cli("data", "show", "run", "--step", 99).returncode == 2


TWO_LOADERS = """
import os
from toolkit import runs
from toolkit.datasets import Loader, MapDataset

def loader(name, values, **options):
    return Loader(MapDataset([{"x": x} for x in values]), batch_size=2, name=name, **options)

with runs.start({}, dir="run") as run:
    run.last_checkpoint
    train = loader("train", map(float, range(8)))
    dev = loader("dev", [9.0, float(os.getenv("DEV", 9)), 9.0], fixed_epoch=1)
    while train.epoch <= 3:
        for batch in train:
            run.log(loss=batch["x"].sum())
        run.log(score=sum(batch["x"].sum() for batch in dev))
        with run.checkpoint():
            pass
"""


def test_a_tag_of_two_sequences_is_refused_where_nothing_tells_which(cli, python, write, contents):
    python(write("train.py", TWO_LOADERS))
    before = contents("run")
    done = cli("resume", "run", "--skip=seq-1")
    assert done.returncode == 2
    assert "--skip=train:seq-1 or --skip=dev:seq-1" in done.stderr
    assert contents("run") == before


def test_a_sequence_that_spoilt_only_an_evaluation_costs_no_training(cli, python, write, tmp_path):
    python(write("train.py", TWO_LOADERS), env={"DEV": "nan"})
    assert cli("resume", "run", "--skip=seq-1", env={"DEV": "nan"}).returncode == 0
    last = json.loads((tmp_path / "run/run.json").read_text())["attempts"][-1]
    assert (last["skipped"], last["checkpoint"]) == ({"dev": ["seq-1"]}, "000003")


def test_no_checkpoint_that_holds_the_nan_is_resumed_however_rarely_it_is_logged(
    cli, python, write, metrics
):
    script = """
    from toolkit import runs
    from toolkit.datasets import Loader, MapDataset

    class Box(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    with runs.start({}, dir="run") as run:
        sample = MapDataset([{"x": 1.0}, {"x": float("nan")}])
        sums = Loader(sample, batch_size=2, name="sums", fixed_epoch=1)
        model = Box(weight=float(sum(batch["x"].sum() for batch in sums)))
        run.watch(model=model)
        for batch in Loader(MapDataset([{"y": 1}] * 12), batch_size=1, name="train"):
            run.log(rate=0.1, **{"loss": model["weight"]} if batch.index % 2 else {})
            if batch.index % 4 == 0:
                with run.checkpoint():
                    pass
    """
    python(write("train.py", script))
    assert cli("resume", "run", "--skip=sums:seq-1").returncode == 0
    assert [row["loss"] for row in metrics("run") if "loss" in row] == [1.0] * 6


@pytest.mark.parametrize("tag", ["clip\r", "two\nlines\\new", "-x 'y' $z", "loader:fine"])
def test_the_printed_command_skips_the_sequence_whatever_its_tag(cli, write, tmp_path, tag):
    job = f"""
    from toolkit import params
    from toolkit.datasets import Dataset, Loader

    class Rows(Dataset):
        tags = ["fine", "good", {tag!r}, "well", "sound"]
        __len__ = lambda self: 5
        __getitem__ = lambda self, index: dict(x=1 / (index - 2))

    def train(loader):
        list(loader)

    def config():
        return params.of(train, loader=params.of(Loader, dataset=params.of(Rows), batch_size=2))
    """
    cli("run", write("job.py", job), "--dir", "run")
    command = re.search("To go on: toolkit (.*)", cli("replay", "run", "--isolate").stdout)[1]
    assert cli(*shlex.split(command)).returncode == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["skipped"] == {"loader": [tag]}


def test_a_sequence_that_breaks_the_planning_of_an_epoch_is_skipped(cli, python, write, metrics):
    script = """
    from toolkit import runs
    from toolkit.datasets import Dataset, Loader

    class Rows(Dataset):
        __len__ = lambda self: 4
        __getitem__ = lambda self, index: {"data": [6 // (index - 2)]}

    with runs.start({}, dir="run") as run:
        for batch in Loader(Rows(seq_ordering="sorted"), max_frames=1):
            run.log(x=batch["data"][0, 0])
    """
    python(write("train.py", script))
    done = cli("resume", "run", "--skip=seq-2")
    assert done.returncode == 0, done.stderr
    assert sorted(row["x"] for row in metrics("run")) == [-6, -3, 6]
