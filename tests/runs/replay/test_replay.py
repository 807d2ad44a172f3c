import json
import re

import pytest


@pytest.fixture
def crash(cli, experiment):
    def crash(*overrides, **env):
        done = cli("run", experiment, *overrides, "--dir", "run", env=env)
        assert done.returncode not in (0, 2), done.stderr
        return done

    return crash


def failing_on(done):
    return re.findall("failing on .*", done.stdout)


def test_a_replay_gets_the_very_batch_changes_nothing_and_confirms_a_fix(cli, crash, contents):
    bad = {"BAD_TRAIN": "raise:3:seq-7"}
    original = crash("every=9", **bad)
    before = contents("run")
    again = cli("replay", "run", env=bad)
    assert again.returncode == 1
    assert "The same failure came back" in again.stdout
    assert failing_on(again) == failing_on(original) != []
    fixed = cli("replay", "run")
    assert fixed.returncode == 0
    assert "did not come back" in fixed.stdout
    assert contents("run") == before


@pytest.mark.parametrize(
    ("variable", "value", "tags"),
    [
        ("BAD_TRAIN", "raise:2:seq-7", "seq-7"),
        ("BAD_DEV", "raise:1:seq-13+seq-15", "seq-13 seq-15"),
    ],
)
def test_isolate_names_exactly_the_guilty_sequences(cli, crash, variable, value, tags):
    crash(**{variable: value})
    done = cli("replay", "run", "--isolate", env={variable: value})
    assert done.returncode == 1
    assert "The same failure came back" in done.stdout
    assert done.stdout.splitlines()[-1] == tags


def test_reading_that_fails_under_one_epochs_draws_alone_is_not_decided(cli, crash, experiment):
    experiment.write_text(experiment.read_text().replace(", *range(2, epoch)", ""))
    crash(BAD_FETCH="2:seq-11")
    done = cli("replay", "run", "--isolate", env={"BAD_FETCH": "2:seq-11"})
    assert done.stdout.splitlines()[-1].startswith("Cannot decide: that sequence can be read with")


def test_isolate_names_a_sequence_that_fails_before_there_are_batches(cli, crash):
    crash("loader.min_seq_length=2", BAD_FETCH="2:seq-11")
    done = cli("replay", "run", "--isolate", env={"BAD_FETCH": "2:seq-11"})
    assert done.stdout.splitlines()[-1] == "seq-11"


@pytest.mark.parametrize("fatal", ["", "1"])
def test_a_workers_crash_or_death_replays(cli, crash, fatal):
    bad = {"BAD_FETCH": "2:seq-11", "FATAL": fatal}
    crash("loader.num_workers=2", **bad)
    assert "same failure" in cli("replay", "run", env=bad).stdout


def test_last_reaches_back_over_an_epoch_and_another_failure_is_called_that(cli, crash):
    crash(BAD_TRAIN="raise:2:seq-7")
    earlier = {"BAD_FETCH": "1:seq-3"}
    assert cli("replay", "run", env=earlier).returncode == 0
    assert "different way: OSError" in cli("replay", "run", "--last", 12, env=earlier).stdout


def test_pdb_stops_at_the_failure(cli, crash):
    bad = {"BAD_TRAIN": "raise:1:seq-7"}
    crash(**bad)
    done = cli("replay", "run", "--pdb", env=bad, input="p how * 2\nq\n")
    assert "'raiseraise'" in done.stdout


def test_a_crash_after_a_break_had_no_batch_and_is_run_again(cli, experiment):
    source = experiment.read_text()
    experiment.write_text(
        source.replace("    def save():", "    for _ in loader: break\n    1 / 0\n    def save():")
    )
    assert cli("run", experiment, "--dir", "run").returncode == 1
    assert json.loads(cli("report", "run", "--json").stdout)["failures"][0]["batch"] is None
    done = cli("replay", "run")
    assert done.returncode == 1
    assert "simply run again" in done.stdout


def test_an_evaluation_loader_made_in_each_epoch_is_found_again(cli, experiment, crash):
    fresh = """
        os.environ["BAD_DEV"] = f"raise:{int(loader.epoch == 4)}:seq-9"
        dev = Loader(Numbers(), batch_size=4, fixed_epoch=1)
        for batch in dev:"""
    experiment.write_text(experiment.read_text().replace("\n        for batch in dev:", fresh))
    crash()
    assert "same failure" in cli("replay", "run").stdout


def test_a_run_that_did_not_fail_is_not_replayed(cli, experiment):
    cli("run", experiment, "epochs=0", "--dir", "run")
    done = cli("replay", "run")
    assert done.returncode == 2
    assert "nothing to replay" in done.stderr


CLOCKED = """
import os
from toolkit import runs

with runs.start({}, dir="run") as run:
    clock = 0  # No checkpoint holds it.
    run.last_checkpoint
    for step in range(run.step + 1, 13):
        clock += 1
        assert clock != 8 or os.getenv("CALM")
        run.log(loss=1 / step)
        if step % 5 == 0:
            with run.checkpoint():
                pass
"""


def test_only_a_change_of_code_that_cures_every_route_is_a_fix(cli, python, write, tmp_path):
    def verdict(source, **env):
        write("train.py", source)
        found = json.loads(cli("replay", "run", "--json", env=env).stdout)
        return found["verdict"], found["conclusive"]

    python(write("train.py", CLOCKED))
    assert verdict(CLOCKED + "unrelated = 1") == ("reproduced", True)
    assert verdict(CLOCKED + "# A comment.", CALM="1") == ("gone", False)
    assert verdict(CLOCKED + "unrelated = 1", CALM="1") == ("gone", False)
    assert verdict(CLOCKED.replace("!= 8", "> 0")) == ("gone", True)
    assert "clock > 0" in (tmp_path / "train.py").read_text()


def aborting(words):
    return f"print('terminate called\\n  what():  {words}', file=sys.stderr); os.abort()"


@pytest.mark.parametrize(
    ("in_run", "in_replay", "verdict"),
    [
        (aborting("CUDA error: misaligned"), "raise RuntimeError('CUDNN_STATUS_X')", "reproduced"),
        ("raise RuntimeError('Triton Error [CUDA]')", aborting("CUDA error"), "reproduced"),
        (aborting("std::bad_alloc"), "raise MemoryError", "reproduced"),
        ("raise RuntimeError('CUDA error: out of memory')", "raise MemoryError", "reproduced"),
        ("raise RuntimeError('CUDA error: misaligned')", "raise MemoryError", "different"),
        ("raise KeyError('my GPU is out of memory')", "raise MemoryError", "different"),
    ],
)
def test_gpu_errors_count_as_one_and_so_do_lacks_of_memory(
    cli, python, write, in_run, in_replay, verdict
):
    script = f"""
    import os, sys
    from toolkit import runs

    with runs.start({{}}, dir="run") as run:
        if run.replaying:
            {in_replay}
        {in_run}
    """
    python(write("train.py", script))
    assert json.loads(cli("replay", "run", "--json").stdout)["verdict"] == verdict


def test_a_run_that_ended_on_a_lasting_nan_replays_from_the_first(world, verdict, cli):
    world("run.log(loss=update(batch))", "data[50]['x'][0, 0] = np.nan", every=5, epochs=3)
    assert verdict()["tags"] == ["seq-50"]
    assert json.loads(cli("report", "run", "--json").stdout)["status"] == "crashed"
    done = cli("resume", "run", "--skip=seq-50")
    assert (done.returncode, "at step 5" in done.stdout) == (0, True)


def test_a_failure_that_takes_one_draw_from_unseen_data_is_not_blamed_on_size(cli, python, write):
    script = """
    import numpy as np
    from toolkit import runs
    from toolkit.datasets import Loader, MapDataset

    with runs.start({}, dir="run") as run:
        for batch in Loader(MapDataset([{"x": 1}] * 4000), batch_size=4):
            run.log(loss=np.random.rand(len(batch.tags)).mean())
            if run.step % 10 == 0:
                with run.checkpoint():
                    pass
            if run.step % 10 == 2:
                assert np.random.randint(30) != 5
    """
    python(write("train.py", script))
    found = json.loads(cli("replay", "run", "--isolate", "--json").stdout)
    assert (found["verdict"], found["conclusive"]) == ("chance", True)


def test_a_program_that_has_asked_for_cuda_is_not_forked(cli, python, write):
    """Once the driver has started, PyTorch marks each fork as bad, and refuses CUDA there."""
    pytest.importorskip("torch")
    script = """
    import os, torch
    from toolkit import runs

    asked_in = os.getpid()
    torch.cuda._is_in_bad_fork = lambda: os.getpid() != asked_in
    with runs.start({}, dir="run"):
        if torch.cuda._is_in_bad_fork():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        raise ValueError("the run's own")
    """
    python(write("train.py", script))
    assert json.loads(cli("replay", "run", "--json").stdout)["verdict"] == "reproduced"


UNREADABLE = """
from toolkit import runs
from toolkit.datasets import Dataset, Loader

class Files(Dataset):
    __len__ = lambda self: 400

    def __getitem__(self, index):
        if index in (21, 22, 390):
            raise OSError("truncated")
        return {"x": 1 / (index - 300)}

with runs.start({}, dir="run") as run:
    for batch in Loader(Files(), batch_size=4):
        assert batch.index < 6, "A trial has trained on."
        run.log(loss=1.0)
"""


def test_unreadable_sequences_are_all_found_by_reading_alone(cli, python, write):
    python(write("train.py", UNREADABLE))
    found = json.loads(cli("replay", "run", "--isolate", "--json", "--budget=600").stdout)
    assert (found["tags"], found["conclusive"]) == (["seq-21", "seq-22", "seq-390"], True)
    assert found["remarks"][0].startswith("The rest of the epoch was tried")
    assert found["remarks"][1].startswith("Reading fails in another way for 'seq-300'")


def test_reading_that_fails_from_some_time_on_blames_no_sequence(cli, python, write):
    closed = UNREADABLE.replace("index in (21, 22, 390)", "run.step >= 5")
    python(write("train.py", closed.replace("400", "64")))
    assert json.loads(cli("replay", "run", "--isolate", "--json").stdout)["tags"] == []


def test_a_run_without_a_loader_is_replayed_up_to_where_a_signal_killed_it(cli, python, write):
    script = """
        import os, signal
        from toolkit import runs

        with runs.start({}, dir="run") as run:
            for step in range(90):
                run.log(loss=1 / (step + 1))
                if step == 50:
                    os.kill(os.getpid(), signal.SIGSEGV)
    """
    assert python(write("train.py", script)).returncode < 0
    assert "The same failure came back" in cli("replay", "run").stdout
