"""`toolkit run --` as a launcher: what passes through it, and which process becomes the run."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest


def record_of(folder):
    return json.loads((folder / "run.json").read_text())


def test_a_program_without_torch_keeps_its_input_status_and_children_and_gets_a_folder(
    cli, write, tmp_path
):
    write("child.py", "import sys, numpy; print('toolkit.runs' in sys.modules)")
    write(
        "app/__main__.py",
        """
        import argparse, subprocess, sys
        parser = argparse.ArgumentParser()
        parser.add_argument("--rate", type=float, default=0.5)
        parser.add_argument("--api-key")
        print(parser.parse_args().api_key, input(), flush=True)
        subprocess.run([sys.executable, "child.py"])
        sys.exit(3)
        """,
    )
    secret = "made-up-4f9a81c7d2e6"
    done = cli("run", "--", sys.executable, "-m", "app", "--api-key", secret, input="typed\n")
    assert (done.returncode, done.stdout) == (3, f"{secret} typed\nFalse\n")
    (folder,) = (tmp_path / "runs").iterdir()
    assert record_of(folder)["observed"]["words"][1:4] == ["-m", "app", "--api-key"]
    assert "rate : 0.5" in (folder / "params.txt").read_text()
    assert "typed" in (folder / "output.log").read_text()
    assert "parse_args" in (folder / "config/__main__.py").read_text()
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_a_crash_in_a_shell_script_is_reported_and_replays_with_the_scripts_variables(
    cli, write, tmp_path
):
    write("prepare.py", "import numpy")
    write("train.py", "import os\nsizes = [1, 2]\nsizes[int(os.environ['PLACE'])]")
    write("all.sh", f"{sys.executable} prepare.py\nPLACE=7 {sys.executable} train.py")
    assert cli("run", "--dir", "r", "--", "sh", "all.sh").returncode == 1
    assert [path.parent.name for path in tmp_path.glob("*/run.json")] == ["r"]
    assert "sizes = [1, 2]" in (tmp_path / "r/crash.txt").read_text()
    assert json.loads(cli("replay", "r", "--json").stdout)["verdict"] == "reproduced"


@pytest.mark.parametrize(
    ("handler", "number", "status"),
    [
        ("", signal.SIGTERM, -signal.SIGTERM),
        ("", signal.SIGUSR1, -signal.SIGUSR1),
        ("signal.signal(15, lambda *_: (time.sleep(2), sys.exit(7)))", signal.SIGTERM, 7),
    ],
)
def test_a_signal_does_what_it_does_alone(handler, number, status, write, tmp_path):
    write("wait.py", f"import signal, sys, time\n{handler}\nprint('ready')\ntime.sleep(100)")
    command = [sys.executable, "-m", "toolkit", "run", "--", sys.executable, "wait.py"]
    env = {**os.environ, "TOOLKIT_STOP_SECONDS": "0"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait(60) == status


def test_numpy_is_not_imported_before_the_program_has_chosen_its_threads(cli, write, tmp_path):
    write(
        "threads.py",
        """
        import os, sys
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        print("numpy" in sys.modules)
        import numpy
        """,
    )
    assert cli("run", "--dir", "r", "--", sys.executable, "threads.py").stdout == "False\n"
    assert record_of(tmp_path / "r")["status"] == "done"


@pytest.mark.parametrize("script", ["own.py", "through.py"])
def test_a_program_that_starts_its_own_run_makes_one(script, cli, write, tmp_path):
    write("own.py", "from toolkit import runs\nruns.start({'size': 2}).log(loss=0.25)")
    write("through.py", "import own")
    assert cli("run", "--dir", "r", "--stall", "90", "--", sys.executable, script).returncode == 0
    assert list(tmp_path.rglob("run.json")) == [tmp_path / "r/run.json"]
    record = record_of(tmp_path / "r")
    assert (record["stall"], record["status"], "observed" in record) == (90, "done", False)
    assert json.loads((tmp_path / "r/metrics.jsonl").read_text())["loss"] == 0.25


def test_what_cannot_be_followed_says_so(cli, write, tmp_path):
    write("train.py", "import numpy; print('trained')")
    venv.create(tmp_path / "bare", symlinks=True)
    for arguments, words in [
        (["--", "bare/bin/python", "train.py"], "lacks the toolkit"),
        (["--", sys.executable, "-I", "train.py"], "ignores the hook"),
        (["--seed", "1", "--", sys.executable, "train.py"], "would change the program's numbers"),
        (["--", "no-such-program"], "no program 'no-such-program'"),
    ]:
        done = cli("run", *arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert words in done.stderr
    done = cli("run", "--", "sh", "-c", f"PYTHONPATH=. {sys.executable} train.py")
    assert done.stdout == "trained\n"
    assert "PYTHONPATH was replaced" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_data_check_reads_each_item_of_an_endless_sampler_once(cli, write):
    pytest.importorskip("torch")
    program = """
        import torch
        from torch.utils.data import DataLoader, RandomSampler
        rows = torch.arange(30.0)
        sampler = RandomSampler(rows, replacement=True, num_samples=int(1e10))
        next(iter(DataLoader(rows, batch_size=4, sampler=sampler)))
    """
    cli("run", "--dir=run", "--", "python", write("train.py", program))
    assert "Checked 30 sequences" in cli("data", "check", "run").stdout


def test_a_skip_holds_for_a_later_loader_over_the_same_dataset(cli, write):
    pytest.importorskip("torch")
    program = """
        from torch.utils.data import DataLoader
        rows = list(range(8))
        for batch in DataLoader(rows, batch_size=2):
            assert 5 not in batch
        print("scored", sum(map(sum, DataLoader(rows, batch_size=8))).item())
    """
    cli("run", "--dir=run", "--", "python", write("train.py", program))
    assert "scored 23" in cli("resume", "run", "--skip=seq-5").stdout


SEEDED = """
import os, sys, torch
seed = int(sys.argv[1] if sys.argv[1:] else os.environ["SEED"])
torch.manual_seed(seed)
weight = torch.randn(1, requires_grad=True)
for index in torch.utils.data.DataLoader(range(4)):
    assert (seed, index) != (2, 3)
    (weight * 0 + seed).sum().backward()
print("trained", seed)
"""


@pytest.fixture
def seeds_by_folder(write, metrics, tmp_path):
    pytest.importorskip("torch")
    write("train.py", SEEDED)
    return lambda: {
        path.parent.name: {row["loss"] for row in metrics(path.parent.name)}
        for path in tmp_path.glob("*/run.json")
    }


@pytest.mark.parametrize("call", ["python train.py $seed", "SEED=$seed python train.py"])
def test_one_of_a_scripts_trainings_resumes_by_itself(call, cli, write, seeds_by_folder):
    write("all.sh", f"for seed in 1 2; do {call}; done")
    cli("run", "--dir", "r", "--", "sh", "all.sh")
    assert cli("resume", "r-2", "--skip=seq-3").stdout == "trained 2\n"
    assert seeds_by_folder() == {"r": {1}, "r-2": {2}}


def test_a_resumed_script_gives_each_training_its_own_folder(cli, write, seeds_by_folder):
    write("all.sh", "set -e; for seed in $SEEDS; do python train.py $seed; done")
    cli("run", "--dir", "r", "--", "sh", "all.sh", env={"SEEDS": "2 1"})
    assert cli("resume", "r", "--skip=seq-3", env={"SEEDS": "2 1"}).returncode == 0
    assert seeds_by_folder() == {"r": {2}, "r-2": {1}}
    cli("run", "--dir", "r", "--resume", "--", "sh", "all.sh", env={"SEEDS": "1"})
    assert seeds_by_folder() == {"r": {2}, "r-2": {1}}


def test_programs_that_start_at_once_get_a_folder_each(cli, write, tmp_path):
    write("fail.py", "import numpy, sys\nprint(sys.argv[1])\nraise ValueError")
    write("idle.py", "import numpy")
    write("all.sh", "python idle.py; for n in 1 2 3 4; do python fail.py $n & done; wait")
    done = cli("run", "--dir", "r", "--", "sh", "all.sh")
    assert sorted(done.stdout.replace("\n", "")) == list("1234"), done.stderr
    folders = sorted(path for path in tmp_path.iterdir() if path.is_dir())
    assert [folder.name for folder in folders] == ["r", "r-2", "r-3", "r-4"]
    assert sorted(record_of(folder)["command"][-1] for folder in folders) == list("1234")


def test_a_training_that_a_python_driver_starts_is_a_run(cli, write, seeds_by_folder):
    write("all.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py', '2'])")
    assert "toolkit replay r-2" in cli("run", "--dir", "r", "--", "python", "all.py").stderr
    assert json.loads(cli("replay", "r-2", "--json").stdout)["verdict"] == "reproduced"
    assert seeds_by_folder() == {"r": set(), "r-2": {2}}
