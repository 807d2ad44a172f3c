"""`runs.start` needs no `with`: the run then lasts as long as the program."""

import json

import pytest

from toolkit import runs

START = """
import sys
from toolkit import runs
run = runs.start({}, dir="run")
run.log(loss=1.0)
"""


@pytest.fixture
def status(tmp_path):
    return lambda run="run": json.loads((tmp_path / run / "run.json").read_text())["status"]


@pytest.mark.parametrize(
    ("last_lines", "code", "ending"),
    [
        ("", 0, "done"),
        ("sys.exit()", 0, "done"),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0, "done"),
        ("sys.exit(3)", 3, "crashed"),
        ("exit(4)", 4, "crashed"),
        ("raise SystemExit(5)", 5, "crashed"),
        ("raise SystemExit(print())", 0, "done"),
        ("1 / 0", 1, "crashed"),
        ("sys.excepthook = print\n1 / 0", 1, "crashed"),
        ("run.log(loss=float('nan'))", 1, "crashed"),
    ],
)
def test_the_run_ends_as_the_program_does(
    python, write, status, tmp_path, last_lines, code, ending
):
    unclosed = "notes = open('notes', 'w')\nnotes.write('kept')\n"
    done = python(write("train.py", START + unclosed + last_lines))
    assert (done.returncode, status()) == (code, ending), done.stderr
    assert (tmp_path / "run/crash.txt").exists() == (ending == "crashed")
    assert "Exception ignored" not in done.stderr
    assert (tmp_path / "notes").read_text() == "kept"


def test_a_crash_is_reported_once_then_isolated_and_skipped(python, cli, write, status, metrics):
    loop = """
from toolkit.datasets import Loader, MapDataset
for batch in Loader(MapDataset([{"x": n} for n in range(8)]), batch_size=2):
    assert 5 not in batch["x"], "five"
    run.log(size=len(batch.tags))
"""
    crashed = python(write("train.py", START + loop))
    assert crashed.stderr.count("AssertionError: five") == 1
    assert crashed.stderr.endswith("toolkit replay run --isolate\n")
    assert cli("replay", "run", "--isolate").stdout.splitlines()[-1] == "seq-5"
    assert cli("resume", "run", "--skip", "seq-5").returncode == 0
    assert (status(), [row.get("size") for row in metrics("run")]) == ("done", [None, 2, 2, 1, 2])


def test_the_next_run_ends_it_but_not_one_that_has_a_block(python, write, status, metrics):
    more = """
with runs.start({}, dir="outer") as outer:
    for name in "ab":
        runs.start({}, dir=name).log(loss=2.0)
    with runs.start({}, dir="inner"):
        pass
    assert runs.current() is outer
"""
    done = python(write("train.py", START + more))
    assert done.returncode == 0, done.stderr
    assert {status(name) for name in ("run", "outer", "a", "b", "inner")} == {"done"}
    assert metrics("a") == metrics("b") == [{"step": 1, "loss": 2.0}]


def test_in_a_process_of_multiprocessing_it_lasts_as_long_as_that(python, write, status):
    script = """
    import multiprocessing
    from toolkit import runs

    def train(name):
        runs.start({}, dir=name).log(loss=1 / (name == "good"))

    for name in ("good", "bad"):
        (process := multiprocessing.get_context("fork").Process(target=train, args=[name])).start()
        process.join()
    """
    python(write("train.py", script))
    assert (status("good"), status("bad")) == ("done", "crashed")


def test_a_block_gives_the_run_that_start_returned(tmp_path):
    started = runs.start({}, dir=tmp_path / "run")
    with started as run:
        assert run is started is runs.current()
