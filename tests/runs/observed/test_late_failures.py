"""Replays of failures that come so late that the run cannot simply be run again."""

import json
import re
import shlex
import shutil
import sys

import pytest

import toolkit
from toolkit import runs

pytest.importorskip("torch")

PROGRAM = """
import os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

class Counted(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

class Stream(IterableDataset):
    def __iter__(self):
        return zip(features, labels)

def slices():
    for at in range(0, 160, 4):
        yield features[at : at + 4], labels[at : at + 4]

torch.manual_seed(0)
features, labels = torch.randn(160, 3), torch.randint(3, (160,))
model = Counted(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 3))
optimizer, scaler = torch.optim.Adam(model.parameters(), 0.05), torch.amp.GradScaler("cpu")
loader = DataLoader(TensorDataset(features[:40], labels[:40]), 4, shuffle=True)
step = 0
{setup}
for epoch in range(4):
    for x, y in {batches}:
        step += 1
        if step == 26 and os.path.exists("is_live"):
            time.sleep(2)  # A snapshot is due after this step.
        {fault}
        print("step", step, "after", model.calls, "calls")
        loss = nn.functional.cross_entropy(model(x), y)
        loss /= 1 + epoch
        optimizer.zero_grad()
        scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
"""

BY_CHANCE = 'assert step < 33 or not os.path.exists("is_live")'


def pretend_it_took(run, seconds):
    record = json.loads((run / "run.json").read_text())
    record["attempts"][0]["started"] -= seconds
    (run / "run.json").write_text(json.dumps(record))


@pytest.fixture
def fail_at_hour_nine(cli, write, tmp_path):
    def run(batches="", setup="", fault="", program=PROGRAM, **more):
        write("train.py", program.format(batches=batches, setup=setup, fault=fault, **more))
        flag = write("is_live", "")
        command = "run", "--dir", "r", "--", sys.executable, "train.py"
        cli(*command, env={"TOOLKIT_SNAPSHOT_SECONDS": "2"})
        flag.unlink()
        # Only the one after step 26 is wanted, however slow the machine is.
        for path in (tmp_path / "r/checkpoints").glob("[0-9]*"):
            if json.loads((path / ".toolkit.json").read_text())["progress"]["step"] != 26:
                shutil.rmtree(path)
        pretend_it_took(tmp_path / "r", seconds=9 * 3600)

    return run


@pytest.fixture
def replay(cli):
    def replay(*options):
        done = cli("replay", "r", "--json", *options)
        return json.loads(done.stdout), done.stderr

    return replay


@pytest.mark.parametrize("batches", ["slices()", "DataLoader(Stream(), 4, num_workers=1)"])
def test_a_replay_finds_the_place_in_the_data_without_training(batches, fail_at_hour_nine, replay):
    fail_at_hour_nine(batches, setup="labels[130] = 7")
    verdict, said = replay()
    assert verdict["verdict"] == "reproduced"
    assert re.match(
        r"Row 2 of the input of cross_entropy raises.*\n.*\n.*\[7\]", verdict["remarks"][0]
    )
    # One call was real, and one gave the answer for all steps up to the snapshot.
    assert said.partition("without training")[2].count("step ") < 12
    assert "step 33 after 8 calls" in said


def test_a_nan_is_traced_after_the_fast_forward(fail_at_hour_nine, replay):
    fail_at_hour_nine("slices()", setup="features[130:, 1] = torch.nan", fault="if epoch: break")
    verdict, _ = replay()
    assert (verdict["verdict"], verdict["nan"]["kind"]) == ("reproduced", "data")


def test_a_failure_that_needs_the_programs_epoch_comes_back(fail_at_hour_nine, replay):
    fail_at_hour_nine("loader", "features[17] = 5", "assert epoch < 3 or x.max() < 5")
    verdict, said = replay("--isolate")
    assert "The same failure came back" in said.partition("without training")[2]
    assert "it came with 'seq-17'" in verdict["remarks"][0]
    assert "calls" not in said.partition("Swapping")[2]  # Only the first trial prints.


@pytest.mark.parametrize("batches", ["slices()", "loader"])
def test_chance_is_named_once_the_steps_of_the_run_have_passed(batches, fail_at_hour_nine, replay):
    fail_at_hour_nine(batches, fault=BY_CHANCE)
    verdict, said = replay("--all")
    assert (verdict["verdict"], verdict["conclusive"]) == ("gone", False)
    assert "since the start" not in said


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("total += loss.item(); x = x + total", "It did not fail"),
        ("assert step < 3 or optimizer.state[model[0].bias]['step'] > 1", "the snapshot: Assert"),
    ],
    ids=["state from the answers", "fails without training"],
)
def test_what_a_fast_forward_cannot_bring_back_is_not_gone(fault, told, fail_at_hour_nine, replay):
    fail_at_hour_nine(
        "slices()", "total, loss = 0, torch.zeros(())", f"{fault}; assert model.calls < 32"
    )
    verdict, said = replay()
    assert told in said.partition("without training")[2]
    assert (verdict["verdict"], verdict["command"]) == ("undecided", "toolkit replay r --all")
    assert "that took the run 9" in verdict["message"]
    assert replay("--all")[0]["verdict"] == "reproduced"


def test_a_program_that_begins_otherwise_each_time_is_not_said_to_be_mended(cli, write, replay):
    setup = "torch.manual_seed(time.time_ns())"
    write("train.py", PROGRAM.format(batches="slices()", setup=setup, fault=BY_CHANCE))
    flag = write("is_live", "")
    cli("run", "--dir", "r", "--", sys.executable, "train.py")
    flag.unlink()
    verdict, _ = replay()
    assert verdict["verdict"] == "undecided"
    assert "nor did the run's first losses" in verdict["message"]


def test_a_run_that_ends_well_keeps_the_snapshot_before_its_spike(cli, write, replay, tmp_path):
    setup = "labels[:] = 0; loader.dataset.tensors = features, labels; labels[130] = 1"
    fault = "x = x * 0 + 1 + 30 * y[:, None]"
    batches = "DataLoader(loader.dataset, 4) if not epoch else ()"
    write("train.py", PROGRAM.format(batches=batches, setup=setup, fault=fault))
    command = "run", "--dir", "r", "--", sys.executable, "train.py"
    assert cli(*command, env={"TOOLKIT_SNAPSHOT_SECONDS": "0"}).returncode == 0
    assert [path.name for path in (tmp_path / "r/checkpoints").iterdir()] == ["before-spikes"]
    with pytest.raises(toolkit.ToolkitError, match="no checkpoint"):
        runs.load(tmp_path / "r").restore()
    pretend_it_took(tmp_path / "r", seconds=3600)
    verdict, said = replay("--isolate")
    assert (verdict["tags"], verdict["conclusive"]) == (["seq-130"], True)
    assert "since checkpoint before-spikes/" in said
    cli("resume", "r", "--skip", "seq-130")
    assert not (tmp_path / "r/checkpoints/before-spikes").exists()


def test_harm_in_the_snapshot_is_told_with_the_command_that_goes_back(fail_at_hour_nine, replay):
    is_late = "optimizer.state[model[2].bias].get('step', 0) > 27"
    fault = (
        f"model[2].bias.data += 99 * (step == 9); assert not {is_late} or model[2].bias.max() < 50"
    )
    fail_at_hour_nine("loader", fault=fault)
    verdict, _ = replay("--isolate")
    assert verdict["verdict"] == "undecided"
    assert verdict["command"] == "toolkit replay r --all --isolate"


def test_a_resume_does_not_go_on_from_a_snapshot(fail_at_hour_nine, cli, metrics, tmp_path):
    fail_at_hour_nine("loader", fault=BY_CHANCE)
    before = metrics("r")
    assert cli("resume", "r").returncode == 0
    assert metrics("r")[:32] == before
    assert len(metrics("r")) == 40
    assert not list(tmp_path.glob("r/**/watched"))


FOLDS = """
import os, time, torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

torch.manual_seed(0)
data, step = TensorDataset(torch.randn(120, 3), torch.randint(3, (120,))), 0
{setup}
for fold in range(3):
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    for x, y in DataLoader(Subset(data, range(40 * fold, 40 * fold + 40)), 4, shuffle={shuffle}):
        step += 1
        if step == 26 and os.path.exists("is_live"):
            time.sleep(3)
        {fault}
        optimizer.zero_grad(), nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step(), schedule.step()
"""


def test_a_later_fold_has_snapshots_from_which_it_takes_the_runs_steps(fail_at_hour_nine, replay):
    fail_at_hour_nine(program=FOLDS, shuffle=True, fault=BY_CHANCE.replace("33", "30"))
    verdict, said = replay()
    assert "without training" in said
    assert verdict["verdict"] == "gone"


def test_a_bad_item_in_a_later_fold_is_found(fail_at_hour_nine, replay, cli):
    fail_at_hour_nine(program=FOLDS, shuffle=False, setup="data.tensors[1][115] = 7")
    for options in ([], ["--all"]):
        verdict, said = replay("--isolate", *options)
        assert (verdict["tags"], verdict["conclusive"]) == (["seq-35"], True)
        assert "item 115 of the whole TensorDataset" in said
    assert cli(*shlex.split(verdict["command"])[1:]).returncode == 0


def test_a_dataset_that_grows_is_not_taken_for_changed_data(fail_at_hour_nine, replay):
    setup = "labels[45] = 7; rows = torch.utils.data.Subset(TensorDataset(features, labels), [])"
    grown = "setattr(rows, 'indices', range(12 * epoch + 12)) or loader"
    fail_at_hour_nine(grown, setup + "; loader = DataLoader(rows, 3)")
    verdict, _ = replay("--isolate")
    assert [tag.rpartition("/")[2] for tag in verdict["tags"]] == ["seq-45"]


def test_an_edit_that_only_spoils_the_fast_forward_is_no_fix(fail_at_hour_nine, replay, tmp_path):
    fail_at_hour_nine("slices()", setup="labels[130] = 7")
    edit = "step += 1; assert step < 3 or optimizer.state[model[0].bias]['step'] > 1"
    (program := tmp_path / "train.py").write_text(program.read_text().replace("step += 1", edit))
    assert replay()[0]["verdict"] == "undecided"
