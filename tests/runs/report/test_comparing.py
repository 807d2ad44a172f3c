import json
import os
import shutil
from pathlib import Path

import pytest

from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

SAMPLES = Path(__file__).parents[1] / "samples"


def fit(name, *, seed=0, rows=range(8), file=None, fails=False, **settings):
    with runs.start(settings, dir=f"runs/{name}", seed=seed) as run:
        offset = len(Path(file).read_text()) if file else 0
        data = MapDataset([{"x": x} for x in rows], seq_ordering="random" if seed else "default")
        for batch in Loader(data, batch_size=2):
            run.log(x=batch["x"].sum(), accuracy=seed + offset, time=id(batch))
        if fails:
            raise KeyError


@pytest.fixture
def differences(command):
    def differences(a, b):
        found = json.loads(command("diff", f"runs/{a}", f"runs/{b}", "--json").out)
        return {one.get("kind"): one for one in found}

    return differences


def test_a_diff_names_the_seed_the_data_and_where_two_runs_part(command, write, differences):
    file = write("words.txt", "one")
    fit("a", file=file)
    fit("same", file=file)
    fit("seed", file=file, seed=5)
    fit("row", file=file, rows=[0, 1, 2, 3, 4, 50, 6, 7])
    fit("file", file=write("words.txt", "two"))
    assert differences("a", "same") == {}
    seed, row = differences("a", "seed"), differences("a", "row")
    assert (seed.keys(), seed["batches"]["step"]) == ({"seed", "batches", "metrics"}, 1)
    assert (row.keys(), row["metrics"]["step"]) == ({"data", "metrics"}, 3)
    assert differences("a", "file")["data"]["key"] == "words.txt"


def test_a_file_that_was_read_before_the_run_is_known_through_its_setting(write, differences):
    for name in "ab":
        fit(name, data_file=write("rows.csv", name), log_file=write("log.txt", name))
    assert differences("a", "b")["data"]["key"] == "rows.csv"


def test_a_file_with_a_credential_gets_no_digest(command, write):
    for name in "ab":
        fit(name, file=write("login.txt", f"password = hunter-{name}-2718"))
    assert "Not compared: login.txt" in command("diff", "runs/a", "runs/b").err


PROGRAM = """
import argparse, torch, model
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--out-dir")
torch.manual_seed(parser.parse_args().seed)
weight = torch.ones(1, requires_grad=True)
for x in torch.utils.data.DataLoader(torch.arange(8.0), 2, shuffle=True):
    (model.SCALE * weight * x).sum().backward()
"""


def test_unchanged_programs_are_compared_and_pooled_by_their_own_seed(cli, command, write):
    pytest.importorskip("torch")
    write("train.py", PROGRAM)
    for seed, scale in [(1, 1), (2, 1), (3, 10)]:
        write("model.py", f"SCALE = {scale}")
        words = ["python", "train.py", f"--seed={seed}", f"--out-dir=out{seed}"]
        cli("run", f"--dir=runs/{seed}", "--", *words)
    shown = " ".join(command("diff", "runs/1", "runs/3").out.split())
    assert "code model.py line 1: SCALE = 1 line 1: SCALE = 10" in shown
    assert "batches part at step 1" in shown
    first, _, third = json.loads(command("runs", "--json").out)
    assert (first["seed"], first["over_seeds"]["runs"]) == (1, ["runs/1", "runs/2"])
    assert (third["over_seeds"], 0 < third["data_wait"] < 1) == (None, True)
    chosen = json.loads(command("runs", "runs/3", "runs/1", "runs/3", "--json").out)
    assert sorted(run["seed"] for run in chosen) == [1, 3]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_what_an_old_run_has_not_recorded_is_not_called_the_same(command, version):
    for name in "ab":
        shutil.copytree(SAMPLES / version / "run", name)
    shown = command("diff", "a", "b")
    assert shown.out == "No differences in what can be compared.\n"
    assert all(word in shown.err for word in ("modules", "data files", "batches"))


def test_a_mean_is_of_finished_runs_that_differ_in_their_seed_alone(command):
    fit("again", seed=1, rate=1)
    for seed in (1, 2, 3):
        fit(f"seed{seed}", seed=seed, rate=1)
    fit("rate", seed=4, rate=2)
    fit("data", seed=5, rate=1, rows=range(1, 9))
    with pytest.raises(KeyError):
        fit("failed", seed=6, rate=1, fails=True)
    table, means, notes = command("runs", "--sort", "accuracy").out.split("\n\n")
    assert [line.split()[0] for line in table.splitlines()[1:4]] == ["failed", "data", "rate"]
    (mean,) = means.splitlines()[1:]
    assert mean.startswith("1,2,3  rate=1")
    assert "accuracy=2±1 " in mean
    assert all(word in notes for word in ("failed (crashed)", "data (data: ", "again (seed1"))
    assert "Did you mean 'accuracy'?" in command("runs", "--sort", "acuracy").err


def wide(**settings): ...
def deep(**settings): ...


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_runs_of_different_structure_fit_a_terminal(command, monkeypatch, columns):
    for number in range(9):
        own = {f"an_option_of_kind_{number % 3}_{n}": "value" * number for n in range(30)}
        model = params.of(deep if number % 2 else wide, **own)
        with runs.start(params.of(wide, model=model), dir=f"runs/20260101-00000{number}") as run:
            run.log(**{f"metric_{n}": 0.12345 for n in range(20)}, loss=number)
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = command("runs").out.splitlines()
    assert len(lines) <= 20
    assert max(map(len, lines)) <= columns
    assert sum("deep" in line for line in lines) == 4
    assert sum("loss=" in line for line in lines) == 9


def test_a_setting_named_output_that_is_no_place_parts_the_means(command):
    for seed, output in enumerate(["sigmoid", "sigmoid", "linear", "linear"]):
        fit(str(seed), seed=seed, output=output)
    means = [run["over_seeds"]["runs"] for run in json.loads(command("runs", "--json").out)]
    assert means[::2] == [["runs/0", "runs/1"], ["runs/2", "runs/3"]]


@pytest.mark.parametrize(
    ("metric", "best"), [("mIoU", "2"), ("top1", "2"), ("top1_error", "1"), ("best_merit", "2")]
)
def test_sorting_puts_the_best_first(command, metric, best):
    for value in (1, 2):
        with runs.start({}, dir=f"runs/{value}") as run:
            run.keep_best(merit="max")
            run.log(merit=value, mIoU=value, top1=value, top1_error=value)
            run.checkpoint()
            run.log(merit=-value)
    assert command("runs", "--sort", metric).out.splitlines()[1].startswith(best)


@pytest.mark.parametrize(
    ("launch", "reading"),
    [
        (["-m", "toolkit", "run", "--", "python"], "os.getenv('lr'.upper())"),
        ([], "os.environ['LR']"),
    ],
    ids=["a computed name", "before the run"],
)
def test_a_variable_that_the_program_reads_is_a_setting(python, command, write, launch, reading):
    program = f"""
        import argparse, os, subprocess
        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=int)
        rate, key, out = {reading}, os.getenv("JOB_API_KEY"), os.getenv("OUT_DIR")
        password = os.getenv("DB")
        everything = dict(os.environ), os.environ.copy(), [*os.environ.items()]
        arguments = parser.parse_args()
    """
    if not launch:
        program += "    from toolkit.runs import start\n        start(arguments, dir=out)"
    script = write("train.py", program)
    for seed, rate in enumerate(["0.1", "0.1", "0.5"]):
        env = {"LR": rate, "JOB_API_KEY": f"made-up-{seed}", "UNREAD": str(seed)}
        env |= {"OUT_DIR": f"runs/{seed}", "DB": f"made-up-too-{seed}"}
        words = [*launch[:3], *[f"--dir=runs/{seed}"] * bool(launch), *launch[3:]]
        assert python(*words, script, f"--seed={seed}", env=env).returncode == 0
    means = [run["over_seeds"] for run in json.loads(command("runs", "--json").out)]
    assert (means[0]["runs"], means[2]) == (["runs/0", "runs/1"], None)
    assert "$LR=0.5" in command("runs").out
    shown = " ".join(command("diff", "runs/0", "runs/2").out.split())
    assert "$LR 0.1 0.5" in shown
    assert not [word for word in ("made-up", "UNREAD") if word in shown]


def test_a_resume_with_another_variable_is_recorded(command, monkeypatch):
    for name, rates in {"a": ["1"], "b": ["1", "1", "2"]}.items():
        for rate in rates:
            monkeypatch.setenv("RATE", rate)
            with runs.start({}, dir=name, resume=True) as run:
                run.log(rate=float(os.environ["RATE"]))
                run.checkpoint()
    assert "$RATE 1 1 then 2" in " ".join(command("diff", "a", "b").out.split())


def test_a_replay_and_a_resume_name_the_variable_that_they_lack(python, write):
    program = """
        import os
        from toolkit import runs
        with runs.start({}, dir="run") as run:
            scale, key = float(os.getenv("SCALE", "1")), os.getenv("JOB_API_KEY")
            run.checkpoint()
            run.log(loss=1 / scale)
    """
    env = {"SCALE": "0", "JOB_API_KEY": "made-up-1"}
    assert python(write("train.py", program), env=env).returncode == 1
    assert "different now" not in python("-m", "toolkit", "replay", "run", env=env).stderr
    for command in ("replay", "resume"):
        said = python("-m", "toolkit", command, "run", env={"JOB_API_KEY": "made-up-2"}).stderr
        assert "different now: SCALE=0 (not set)\n" in said
