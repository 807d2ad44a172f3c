import json
import os
import signal
import subprocess
import sys

import pytest


@pytest.mark.parametrize("every", [0, 4, 6])
def test_a_killed_and_resumed_run_ends_like_an_undisturbed_one(
    cli, experiment, metrics, tmp_path, every
):
    assert cli("run", experiment, f"every={every}", "--dir", "calm").returncode == 0
    kill = {"BAD_TRAIN": "SIGKILL:2:seq-8"}
    assert cli("run", experiment, f"every={every}", "--dir", "hit", env=kill).returncode == -9
    before = metrics("hit")
    experiment.write_text(
        experiment.read_text().replace("scale: float = 1.0", "scale: float = 9.0")
    )
    resumed = cli("resume", tmp_path / "hit", cwd="/")
    assert resumed.returncode == 0, resumed.stderr
    assert "from checkpoint" in resumed.stdout
    assert metrics("hit") == metrics("calm")
    if not every:
        assert metrics("hit/earlier/1") == before[7:] != []


def test_overrides_are_recorded_and_a_bad_one_changes_nothing(cli, experiment, metrics, contents):
    cli("run", experiment, "epochs=1", "--dir", "run")
    before = contents("run")
    assert cli("resume", "run", "epoch=2").returncode == 2
    assert contents("run") == before
    assert cli("resume", "run", "epochs=2").returncode == 0
    assert sum("dev" in row for row in metrics("run")) == 2
    assert "with epochs=2" in cli("report", "run").stdout


def test_a_requeued_command_starts_once_and_then_goes_on(cli, experiment, metrics):
    command = ["run", experiment, "--dir", "run", "--resume"]
    assert cli(*command, env={"BAD_TRAIN": "raise:3:seq-0"}).returncode == 1
    assert cli(*command).returncode == 0
    assert [row["step"] for row in metrics("run")] == list(range(1, 22))
    assert json.loads(cli("report", "run", "--json").stdout)["failures"] == []


def test_a_project_that_moved_with_its_runs_goes_on(cli, experiment, tmp_path):
    (old := tmp_path / "old").mkdir()
    experiment.rename(old / experiment.name)
    cli("run", experiment.name, "epochs=1", "--dir", "runs/a", cwd=old)
    old.rename(tmp_path / "new")
    done = cli("resume", "new/runs/a", "epochs=2")
    assert (done.returncode, done.stderr) == (0, "")
    (tmp_path / "new" / experiment.name).unlink()
    assert "there is a copy in" in cli("resume", "new/runs/a").stderr


def test_only_a_lambda_comes_from_the_config_file_again(cli, experiment, metrics):
    source = experiment.read_text()
    experiment.write_text(source.replace("        train,", "train, epochs=2, hook=lambda x: 1,"))
    assert (
        cli("run", experiment, "--dir", "run", env={"BAD_TRAIN": "raise:2:seq-0"}).returncode == 1
    )
    experiment.write_text(source.replace("        train,", "train, epochs=5, hook=lambda x: 22,"))
    assert cli("resume", "run").returncode == 0
    assert [row["total"] for row in metrics("run") if "total" in row] == [1] * 6 + [22] * 6


def test_a_live_run_cannot_be_resumed_and_ctrl_c_ends_it(cli, experiment, tmp_path):
    def status():
        return json.loads(cli("runs", ".", "--json").stdout)[0]["status"]

    with subprocess.Popen(
        [sys.executable, "-m", "toolkit", "run", experiment, "--dir", tmp_path / "run"],
        env={**os.environ, "BAD_TRAIN": "hang:2:seq-0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("failing on" in line for line in process.stdout)
        second = cli("resume", "run")
        assert status() == "running"
        process.send_signal(signal.SIGINT)
        assert "toolkit resume" in process.stderr.read()
    assert (second.returncode, process.returncode) == (2, 130)
    assert "still running" in second.stderr
    assert status() == "interrupted"


def test_a_users_own_script_resumes_and_replays(cli, python, experiment, write, metrics):
    script = write(
        "own.py",
        """
        import experiment
        from toolkit import runs

        tree = experiment.config()
        with runs.start(tree, dir="run"):
            tree.Instantiate()
        """,
    )
    bad = {"BAD_TRAIN": "raise:2:seq-5"}
    crashed = python(script, env=bad)
    assert crashed.returncode == 1
    assert "tags = [" in crashed.stderr
    assert crashed.stderr.endswith("toolkit replay run --isolate\n")
    assert cli("replay", "run", "--isolate", env=bad).stdout.splitlines()[-1] == "seq-5"
    assert cli("resume", "run", "epochs=4").returncode == 0
    assert [row["step"] for row in metrics("run")] == list(range(1, 29))


def test_a_config_named_with_a_tilde_and_a_function_is_found_again(cli, experiment, tmp_path):
    home = {"HOME": str(tmp_path)}
    assert (
        cli("run", "~/experiment.py:config", "epochs=1", "--dir", "run", env=home).returncode == 0
    )
    resumed = cli("resume", "run", "epochs=2")
    assert resumed.returncode == 0, resumed.stderr


def test_one_job_of_a_hydra_multirun_resumes_by_itself(cli, python, write, tmp_path, metrics):
    pytest.importorskip("hydra")
    write("conf/job.yaml", "lr: 0\nsteps: 1\n")
    script = """
    import hydra
    from toolkit import runs

    @hydra.main(config_path="conf", version_base="1.3")
    def main(cfg):
        with runs.start(cfg, dir=f"runs/{cfg.lr}") as run:
            for _ in range(cfg.steps):
                run.log(lr=cfg.lr)

    main()
    """
    assert python(write("train.py", script), "-cn", "job", "-m", "lr=1,2,3").returncode == 0
    resumed = cli("resume", "runs/2", "steps=2")
    assert resumed.returncode == 0, resumed.stderr
    assert [len(metrics(f"runs/{lr}")) for lr in (1, 2, 3)] == [1, 2, 1]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_script_that_changes_its_folder_is_started_again_in_the_first(
    cli, python, write, metrics, is_absolute
):
    source = """
    import os
    from toolkit import runs

    os.chdir("outputs")
    with runs.start({}, dir="run") as run:
        run.log(loss=1)
    """
    script = write("train.py", source)
    write("outputs/log", "")
    assert python(script if is_absolute else script.name).returncode == 0
    resumed = cli("resume", "outputs/run")
    assert resumed.returncode == 0, resumed.stderr
    assert metrics("outputs/run/earlier/1") == metrics("outputs/run")
