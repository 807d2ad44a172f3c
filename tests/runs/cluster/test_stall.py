import pytest


@pytest.mark.parametrize(
    ("how", "line", "variable"),
    [("native", "pthread_mutex_lock", "lock"), ("regex", "re.fullmatch", "subject")],
)
def test_a_stall_is_a_crash_at_the_line_where_the_loop_stood(
    cli, loops, report, tmp_path, how, line, variable
):
    done = cli("run", loops, "--dir=run", "--stall=1", env={"TROUBLE": f"1seq-7:0:{how}"})
    assert done.returncode == 1
    text = (tmp_path / "run/crash.txt").read_text()
    assert line in text
    assert f"{variable} = " in text
    (failure,) = report()["failures"]
    assert failure["headline"].startswith("StallError: no progress")
    assert failure["tags"] == ["seq-6", "seq-7"]


def test_a_stall_that_holds_the_gil_is_reported_and_isolated(cli, loops, report, tmp_path):
    env = {"TROUBLE": "1seq-7:0:frozen"}
    assert cli("run", loops, "--dir=run", "--stall=1", env=env).returncode == 1
    assert "Holds the GIL" in (tmp_path / "run/crash.txt").read_text()
    assert report()["status"] == "crashed"
    assert cli("replay", "run", "--isolate", env=env).stdout.splitlines()[-1] == "seq-7"


def test_a_first_batch_an_evaluation_and_a_checkpoint_may_be_slow(cli, loops):
    env = {"TROUBLE": "1seq-0:0:3 between:0:3 saving:0:3", "SAVE": "1"}
    assert cli("run", loops, "epochs=1", "--stall=2", env=env).returncode == 0


def test_a_rank_that_waits_while_another_saves_is_not_stalled(launch, statuses, loops):
    trouble = "1seq-15:1:6 saving:0:7"
    ranks = launch("run", loops, "epochs=1", "--stall=3", ranks=2, TROUBLE=trouble, SAVE="1")
    assert statuses(ranks) == [0, 0]
