"""A resume is exact, or it is refused and the folder stays as it was."""

import errno
import fcntl
import json
import os
import shutil
import time

import pytest

from toolkit import ToolkitError, runs
from toolkit.datasets import Loader, MapDataset

DRIFTS = """
import os
import numpy as np
from toolkit import runs
from toolkit.datasets import Loader, MapDataset

class Weights(dict):
    state_dict, load_state_dict = dict.copy, dict.update

with runs.start({"lr": 1}, dir="run") as run:
    noise = np.random.default_rng(0)  # No checkpoint has it.
    run.watch(weights=Weights())
    for batch in Loader(MapDataset([{"x": n} for n in range(16)]), batch_size=1):
        run.log(loss=noise.random() if os.getenv("NOISY") else 1 / (1 + batch.index))
        if batch.index == 2:
            with run.checkpoint():
                pass
        assert batch.index < 5 or not os.getenv("CRASH")
"""


@pytest.fixture
def lasting(contents):
    """The lock, drafts and the room for a crash belong to whoever holds the folder."""
    passing = {"lock", "drafts", "reserve"}
    return lambda: {p: x for p, x in contents("run").items() if passing.isdisjoint(p.parts)}


def test_steps_that_come_again_otherwise_are_refused_until_the_user_accepts_that(
    python, cli, write, lasting, metrics
):
    noisy = {"NOISY": "1"}
    python(write("train.py", DRIFTS), env={**noisy, "CRASH": "1"})
    before = lasting()
    refused = cli("resume", "run", env=noisy)
    assert (refused.returncode, lasting()) == (2, before)
    assert "step 4 has loss=0.63696, and had 0.016528" in refused.stderr
    assert cli("resume", "run", "--inexact", env=noisy).returncode == 0
    assert len(metrics("run")) == 16


@pytest.mark.parametrize("change", ["none", "code", "setting"])
def test_the_same_steps_or_a_change_by_the_user_go_on(python, cli, write, change, tmp_path):
    noisy = {"NOISY": "" if change == "none" else "1"}
    python(write("train.py", DRIFTS), env={**noisy, "CRASH": "1"})
    write("train.py", DRIFTS.replace("rng(0)", "rng(1)") if change == "code" else DRIFTS)
    done = cli("resume", "run", *["lr=2"] * (change == "setting"), env=noisy)
    assert done.returncode == 0, done.stderr
    assert ("before train.py was edited" in done.stderr) == (change == "code")
    assert not (tmp_path / "run/.state/undo").exists()


def test_all_ranks_leave_the_folder_as_it_was(torchrun, write, lasting):
    script = write("train.py", DRIFTS.replace('dir="run"', 'dir="run", resume=True'))
    assert torchrun(script).returncode == 0
    before = lasting()
    write("train.py", script.read_text().replace("range(16)", "range(20)"))
    assert "cannot resume" in torchrun(script).stderr
    assert lasting() == before


def test_an_override_that_cannot_be_honoured_is_not_recorded(cli, experiment, lasting):
    cli("run", experiment, "every=4", "--dir", "run", env={"BAD_TRAIN": "raise:2:seq-5"})
    before = lasting()
    assert cli("resume", "run", "loader.batch_size=3", "--skip=seq-5").returncode == 2
    assert lasting() == before
    assert cli("resume", "run").returncode == 0


@pytest.mark.parametrize(("config", "seed"), [({"seed": 2}, None), ({"seed": 1}, 5)])
def test_another_seed_is_refused(tmp_path, lasting, config, seed):
    with runs.start({"seed": 1}, dir=tmp_path / "run") as run, run.checkpoint():
        pass
    before = lasting()
    with pytest.raises(ToolkitError, match="another seed"):
        runs.start(config, dir=tmp_path / "run", seed=seed, resume=True)
    assert lasting() == before


def test_a_setting_that_the_script_changes_is_reported(tmp_path, cli):
    for rate in (0.5, 0.25):
        with runs.start({"lr": rate}, dir=tmp_path / "run", resume=True):
            pass
    assert "lr is 0.25, and was 0.5" in cli("report", "run").stdout


@pytest.mark.parametrize("loop", ["after", "before", "inside", "own step"])
def test_an_evaluation_beside_the_checkpoint_is_logged_once(tmp_path, metrics, loop):
    def train(name, crash_in):
        loader, dev = (Loader(MapDataset([{"x": 0}] * 3), batch_size=1, name=n) for n in "td")

        def evaluate(where):
            if loop == where:
                run.log(dev=float(sum(1 for _ in dev)))

        with runs.start({}, dir=tmp_path / name, resume=True) as run:
            while (epoch := loader.epoch) <= 3:
                evaluate("before")
                for batch in loader:
                    if epoch == crash_in and batch.index == 0:
                        raise KeyError
                    run.log(loss=float(epoch))
                    if loop == "inside" and batch.index == 1:
                        run.checkpoint()
                        evaluate("inside")
                if loop != "inside":
                    run.checkpoint()
                if loop == "own step":
                    run.log(run.step, dev=1.0)
                evaluate("after")
            if crash_in:
                raise KeyError

    train("calm", None)
    for name, crashes in {"early": [2, 2, 3], "at the end": [4]}.items():
        for epoch in crashes:
            with pytest.raises(KeyError):
                train(name, epoch)
        train(name, None)
        assert metrics(name) == metrics("calm")


def test_without_flock_a_live_run_is_running_and_a_dead_one_is_not(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with runs.start({}, dir=tmp_path / "run"), pytest.raises(ToolkitError, match="still running"):
        runs.start({}, dir=tmp_path / "run", resume=True)
    with runs.start({}, dir=tmp_path / "run", resume=True) as run:
        assert run.step == 0


@pytest.mark.parametrize(("age", "status"), [(0, "running"), (100, "died")])
def test_a_run_on_another_machine_is_alive_while_its_heart_beats(
    cli, experiment, tmp_path, age, status
):
    cli("run", experiment, "--dir", "run", env={"BAD_TRAIN": "SIGKILL:1:seq-0"})
    (tmp_path / "run/.state/lock").write_text(json.dumps(["elsewhere", 1, time.time() - age]))
    assert json.loads(cli("runs", ".", "--json").stdout)[0]["status"] == status


def test_a_script_that_clears_its_output_first_does_not_delete_its_run(python, cli, write, lasting):
    script = """
    import shutil
    from toolkit import runs

    shutil.rmtree("run", ignore_errors=True)
    runs.start({}, dir="run/first").log(loss=1.0)
    """
    assert python(write("train.py", script)).returncode == 0
    before = lasting()
    assert "the script deletes run" in cli("resume", "run/first").stderr
    assert lasting() == before


def test_a_learning_rate_that_starts_again_is_refused_though_the_loss_is_alike(python, cli, write):
    script = DRIFTS.replace("run.log(loss=", "run.log(lr=1e-6 * noise.random(), loss=")
    python(write("train.py", script), env={"CRASH": "1"})
    assert "step 4 has lr=6.3696e-07, and had 1.6528e-08" in cli("resume", "run").stderr


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_run_that_was_copied_with_its_project_runs_the_copy(
    python, cli, write, tmp_path, is_absolute
):
    source = (
        "from toolkit import runs\nruns.start({}, dir='run')\nopen('model', 'w').write('first')"
    )
    script = write("first/train.py", source)
    python(script if is_absolute else script.name, cwd=script.parent)
    shutil.copytree(script.parent, tmp_path / "second")
    write("second/train.py", source.replace("first", "second"))
    (tmp_path / "first/model").write_text("untouched")
    assert cli("resume", "second/run").returncode == 0
    assert [(tmp_path / f"{n}/model").read_text() for n in ("first", "second")] == [
        "untouched",
        "second",
    ]


@pytest.mark.parametrize(
    ("copy", "holder"),
    [
        ("lr = config['lr']", "the variable lr"),
        ("import torch; sgd = torch.optim.SGD([torch.ones(1)], config['lr'])", "the optimizer sgd"),
    ],
)
def test_an_override_of_what_the_script_has_copied_is_refused(
    python, cli, write, lasting, copy, holder
):
    script = (
        f"from toolkit import runs\nconfig = {{'lr': 0.5}}\n{copy}\nruns.start(config, dir='run')"
    )
    assert python(write("train.py", script)).returncode == 0
    before = lasting()
    refused = cli("resume", "run", "lr=0.25")
    assert (refused.returncode, holder in refused.stderr, lasting()) == (2, True, before)


def test_ranks_that_were_seeded_apart_stay_so_under_rank_0s_checkpoint(torchrun, write, tmp_path):
    script = """
    import torch
    from toolkit import runs

    for is_resumed in (False, True):
        for name, stride in {"alike": 0, "apart": 1}.items():
            with runs.start({}, dir=name, resume=True, seed=0) as run:
                torch.manual_seed(7 + stride * run.rank)
                if is_resumed:
                    assert run.last_checkpoint
                    open(f"{name}{run.rank}", "w").write(str(torch.rand(()).item()))
                elif run.rank == 0 and not run.last_checkpoint:
                    run.checkpoint()
    """
    done = torchrun(write("train.py", script))
    assert done.returncode == 0, done.stderr
    draws = [{path.read_text() for path in tmp_path.glob(f"{n}[01]")} for n in ("alike", "apart")]
    assert [*map(len, draws)] == [1, 2]
