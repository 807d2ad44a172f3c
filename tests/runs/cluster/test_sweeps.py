import json
import os
import signal

import pytest

pytest.importorskip("submitit")

TALKATIVE = """
from toolkit import params, runs

def train(rate: float = 1.0, api_key: str = ""):
    print("logging in with", api_key)
    runs.current().log(length=len(api_key))

def config():
    return params.of(train)
"""


def test_a_sweeps_secrets_reach_its_runs_and_no_file(cli, write, tmp_path):
    secrets = ["made-up-3141", "made-up-27182"]
    arguments = [write("talk.py", TALKATIVE), f"api_key={','.join(secrets)}", "--jobs=2", "--json"]
    done = cli("sweep", *arguments, "--dir=10%train", env={"XDG_CACHE_HOME": f"{tmp_path}/cache"})
    assert [run["metrics"]["length"] for run in json.loads(done.stdout)] == [12, 13]
    files = list((tmp_path / "10%train").rglob("*"))
    assert any(path.suffix == ".pkl" for path in files)
    stored = [os.fsencode(path) + (path.read_bytes() if path.is_file() else b"") for path in files]
    assert not [secret for secret in secrets for data in stored if secret.encode() in data]
    assert {path.name for path in tmp_path.iterdir()} <= {
        "10%train",
        "cache",
        "talk.py",
        "__pycache__",
    }


def test_a_sweep_gains_seeds_and_values_and_keeps_its_finished_runs(cli, write, contents, tmp_path):
    source = """
        from toolkit import params, runs
        def train(rate: float = 1.0, size: int = 1, seed: int = 42):
            runs.current().log(draw=seed)
        def config(): return params.of(train)
    """
    config = write("own.py", source)
    assert cli("sweep", config, "rate=2", "--seed=1", "--dir=s").returncode == 0
    before = contents("s/1")
    assert "draw=2±1.4" in cli("sweep", config, "rate=2", "--seed=3,1", "--dir=s").stdout
    assert cli("sweep", config, "rate=5", "--seed=1", "--dir=s").returncode == 0
    assert sorted(os.listdir(tmp_path / "s"))[1:] == ["1", "2-seed=3", "3-rate=5-seed=1"]
    assert contents("s/1") == before
    write("own.py", source.replace("size: int = 1", "size: int = 22"))
    assert "size is 22, and was 1" in cli("sweep", config, "rate=2", "--seed=1,4", "--dir=s").stderr
    assert "is a run of own.py" in cli("sweep", write("b.py", source), "rate=2", "--dir=s").stderr
    assert "is no sweep" in cli("sweep", config, "rate=2", "--dir=s/1").stderr


def test_a_url_is_no_folder_for_a_sweep(cli, write, tmp_path):
    done = cli("sweep", write("talk.py", TALKATIVE), "rate=1,2", "--dir=s3://bucket/sweep")
    assert (done.returncode, "is a URL" in done.stderr) == (2, True)
    assert not (tmp_path / "s3:").exists()


SLURM = {
    "sbatch": """cp "$1" script; echo Submitted batch job 7""",
    "srun": "",
    "squeue": """case "$*" in *%T*) echo "$STATE";; esac""",
    "scontrol": """echo "$@" >> requeued""",
}


@pytest.mark.parametrize(("state", "requeued"), [("RUNNING", True), ("COMPLETING", False)])
def test_a_preempted_job_saves_and_is_requeued_and_a_cancelled_one_is_not(
    cli, write, python, loops, report, tmp_path, state, requeued
):
    for name, script in SLURM.items():
        write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "STATE": state}
    cli("sweep", loops, "epochs=3", "--slurm", "--sbatch=job-name=mine", "--dir=s", env=env)
    names = [line for line in (tmp_path / "script").read_text().splitlines() if "job-name" in line]
    assert names == ["#SBATCH --job-name=mine"]
    env |= {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}
    env["TROUBLE"] = f"2seq-5:0:{signal.SIGTERM.name}"
    python("-m", "submitit.core._submit", tmp_path / "s/.submitit", env=env)
    assert report("s/1")["status"] == "stopped"
    assert (tmp_path / "requeued").exists() == requeued
