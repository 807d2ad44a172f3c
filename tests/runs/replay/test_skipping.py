import json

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
        assert "--skip=dev:seq-5" in cli("replay", run, "--isolate").stdout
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
    assert found["command"] == "toolkit resume run --skip=seq-11"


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
