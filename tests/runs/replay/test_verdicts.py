"""Planted faults, in loops of several shapes: the guilty are named, and nobody else."""

import json
import math
import random
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

LOG = "run.log(loss=update(batch))"
RAISE_ON_MARK = f"""
if batch["mark"].any():
    raise ValueError("marked")
{LOG}
"""


class Fault(NamedTuple):
    """`{a}` and `{b}` are two sequences of one batch."""

    step: str
    plant: str = "pass"
    guilty: str = ""
    verdict: str = "sequences"
    overrides: tuple = ()


FAULTS = {
    "bad value": Fault(RAISE_ON_MARK, "data[{a}]['mark'] = 1", "a"),
    "two that each suffice": Fault(
        RAISE_ON_MARK, "data[{a}]['mark'] = data[{b}]['mark'] = 1", "ab"
    ),
    "two that fail together": Fault(
        f"1 / int(batch['mark'].sum() - 3)\n{LOG}",
        "data[{a}]['mark'], data[{b}]['mark'] = 1, 2",
        "ab",
    ),
    "segfault": Fault(
        f"batch['mark'].any() and os.kill(os.getpid(), 11)\n{LOG}", "data[{a}]['mark'] = 1", "a"
    ),
    "silent NaN": Fault(LOG, "data[{a}]['x'][0, 0] = np.nan", "a"),
    "NaN that is logged late": Fault(
        "loss = update(batch)\nif batch.index % 5 == 4:\n    run.log(loss=loss)",
        "data[{a}]['x'][0, 0] = np.nan",
        "a",
    ),
    "error that surfaces late": Fault(
        "weights.value = weights.value + 1000 * batch['mark'].any()\n"
        f"assert batch.index % 5 < 4 or weights.value.max() < 100\n{LOG}",
        "data[{a}]['mark'] = 1",
        "a",
    ),
    "long sequence": Fault(
        f"if batch['x'].size > 1000:\n    raise MemoryError\n{LOG}",
        "data[{a}]['x'] = np.ones((90, 3))",
        "a",
    ),
    "schedule": Fault(f"1 / (13 - run.step)\n{LOG}", verdict="code"),
    "fast divergence": Fault(LOG, verdict="weights", overrides=("rate=90",)),
    "slow divergence": Fault(
        "loss = update(batch)\nassert loss < 3000\nrun.log(loss=loss)",
        verdict="weights",
        overrides=("rate=2.2", "epochs=9"),
    ),
}
SHAPES = {
    "plain": {},
    "checkpoints": {"every": 3},
    "fetches ahead": {"batches": "ahead(loader)"},
    "fetches in a thread": {"batches": "in_thread(loader)"},
    "workers": {"batch_size": 8, "num_workers": 1, "every": 7},
}


def cases():
    rng = random.Random(0)
    for number, fault in enumerate(FAULTS):
        first, shape = 8 * rng.randrange(19), list(SHAPES)[(number + 1) % len(SHAPES)]
        yield fault, shape, *sorted(rng.sample(range(first, first + 8), 2))


@pytest.mark.parametrize(("name", "shape", "a", "b"), list(cases()))
def test_no_verdict_is_wrong(world, verdict, name, shape, a, b):
    fault, planted = FAULTS[name], {"a": a, "b": b}
    world(fault.step, fault.plant.format(**planted), **SHAPES[shape])
    found = verdict(*fault.overrides)
    assert sorted(found["tags"]) == sorted(f"seq-{planted[which]}" for which in fault.guilty)
    assert (found["verdict"], found["conclusive"]) == (fault.verdict, True)
    assert (found["diverged_at"] is not None) == (fault.verdict == "weights")


@pytest.mark.parametrize("marked", [(0, 2, 9, 151, 152), (159,)])
def test_all_bad_sequences_of_the_epoch_are_found_at_once(world, verdict, marked):
    world(RAISE_ON_MARK, f"for n in {marked}: data[n]['mark'] = 1")
    found = verdict()
    assert found["tags"] == [f"seq-{n}" for n in marked]
    assert found["remarks"][0].startswith("The rest of the epoch was tried")


def test_a_long_list_is_skipped_from_a_file(verdict, cli, write, metrics):
    job = """
    from toolkit import params, runs
    from toolkit.datasets import Dataset, Loader

    class Rows(Dataset):
        __len__ = lambda self: 320
        __getitem__ = lambda self, index: dict(x=1 / (index % 9 - 5))

    def train():
        for batch in Loader(Rows(), batch_size=2):
            runs.current().log(loss=1.0)

    config = lambda: params.of(train)
    """
    write("world.py", job)
    found = verdict(env={"TMPDIR": str(write("tmp/.keep", "").parent)})
    assert found["tags"] == [f"seq-{n}" for n in range(5, 320, 9)]
    *_, option = shlex.split(found["command"])
    listed = Path(option.removeprefix("--skip-from="))
    listed.write_text(listed.read_text().replace("\n", " \r\n\r\n"), "utf-8-sig")
    assert cli("resume", "run", option).returncode == 0
    assert len(metrics("run")) == 160


def test_a_cause_that_spans_batches_is_named_whole(world, verdict):
    step = f"""
    weights.value = weights.value + 1000 * (batch["mark"] == 1).any()
    assert not ((batch["mark"] == 2).any() and weights.value.max() > 100)
    {LOG}
    """
    world(step, "data[70]['mark'], data[99]['mark'] = 1, 2", every=5)
    found = verdict()
    assert (found["tags"], found["conclusive"]) == (["seq-70", "seq-99"], True)


def test_the_first_sequence_to_trip_as_the_weights_grow_is_not_blamed(world, verdict):
    step = f"assert np.abs(batch['x']).max() * (run.step + 1) ** 0.5 < 30\n{LOG}"
    world(step, epochs=12, order="random", every=20)
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("weights", [])
    assert "learning rate" not in found["message"]


def test_a_draw_of_the_programs_own_generator_is_not_blamed_on_the_sequences(world, verdict):
    step = f"""
    memory.append(np.random.default_rng(1))
    assert (memory[0].random(len(batch.tags)) * batch.lengths["x"] > 0.02).all()
    {LOG}
    """
    world(step, epochs=9, order="random")
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("chance", [])


def test_a_leak_is_called_one(world, verdict):
    step = "memory.append(np.empty(1 << 22))\nif len(memory) > 15:\n    raise MemoryError\n"
    world(step + LOG, every=5)
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("code", [])
    assert "That is a leak. The process grows by 33." in found["message"]


def test_a_state_that_no_replay_leads_to_points_at_the_hardware(world, verdict, cli, metrics):
    flip = "if run.step == 10 and os.getenv('RAY'):\n    weights.value = weights.value * np.inf"
    world(f"{LOG}\n{flip}", every=5)
    cli("run", "world.py", "--dir", "run", env={"RAY": "1"})
    found = json.loads(cli("replay", "run", "--isolate", "--json").stdout)
    assert (found["verdict"], "hardware" in found["message"]) == ("undecided", True)
    assert cli(*shlex.split(found["command"])[1:]).returncode == 0
    assert [math.isfinite(row["loss"]) for row in metrics("run")] == [True] * 20


def test_a_bad_value_in_data_outside_any_loader_is_not_called_the_code(world, verdict):
    world(f"{LOG}\nids = np.array([1, 2, 7])\nif run.step == 9:\n    weights.value[ids]")
    found = verdict()
    assert (found["verdict"], found["conclusive"]) == ("unseen", False)
    assert "ids is from no loader" in found["message"]


def test_a_last_batch_of_one_is_shown_to_pass_with_more(world, verdict):
    world(f"1 / (len(batch.tags) - 1)\n{LOG}", "del data[153:]")
    found = verdict()
    assert (found["verdict"], found["conclusive"]) == ("code", True)
    assert "only 1, and passes with 8: try drop_last" in found["message"]


def test_the_model_is_built_once_for_a_bug_in_the_first_batch(world, cli, web):
    """No file of a trial outlasts it, so a server counts."""
    url = web.put("weights", b"")
    world("batch['x'] @ np.ones(5)", f"import urllib.request as u\nu.urlopen({url!r}).close()")
    cli("run", "world.py", "--dir", "run")
    assert "so the cause is in the code" in cli("replay", "run", "--isolate").stdout
    assert len(web.log) == 2


def test_at_its_budget_a_search_stops_with_what_it_knows(world, cli):
    world(RAISE_ON_MARK, "data[83]['mark'] = 1")
    cli("run", "world.py", "--dir", "run")
    done = cli("replay", "run", "--isolate", "--budget=0.001", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found["tags"]) == (1, "undecided", [])
    assert "--budget" in found["message"]


def test_a_sequence_that_fails_only_under_one_rare_draw_is_not_blamed(world, verdict):
    step = f"draw = np.random.rand()\nassert not (batch['mark'].any() and draw < 0.03)\n{LOG}"
    world(step, "data[130]['mark'] = 1")  # With seed 0, the 17th draw is 0.02.
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("undecided", [])
    assert "'seq-130', which is not shown to be the cause" in found["remarks"][0]


def test_one_sequence_is_found_in_a_batch_larger_than_the_pool_of_stand_ins(world, verdict):
    plant = "data = [dict(item) for item in data * 2]\ndata[303]['mark'] = 1"
    world(RAISE_ON_MARK, plant, batch_size=160)
    assert verdict()["tags"] == ["seq-303"]


def test_a_sequence_that_needs_the_weights_of_its_step_is_found_from_what_watch_saved(
    world, cli, write
):
    """It takes several routes, whose trials must get the modules that the program means."""
    write("src/tabnanny.py", "is_own = True")
    plant = """
    import importlib.util, sys
    importlib.util.find_spec("hypothesis")
    sys.path.insert(0, "src")
    import tabnanny, sched
    assert tabnanny.is_own and "hypothesis" not in sys.modules
    data[130]["mark"] = 1
    """
    world(f"assert not (batch['mark'].any() and weights.value.min() > 0.5)\n{LOG}", plant)
    cli("run", "world.py", "--dir", "run")
    lines = cli("replay", "run", "--isolate").stdout.splitlines()
    assert lines[1:3] == [
        "Replaying epoch 1, batch 16 of the loader 'loader', with the state saved at the failure.",
        "The same failure came back: AssertionError",
    ]
    assert lines[-2:] == [
        "This sequence fails with the weights of that step, and the others do not:",
        "seq-130",
    ]


def test_a_batch_that_lacks_some_kind_of_sequence_blames_the_code(world, verdict):
    plant = "for n, item in enumerate(data): item['mark'] = int(n % 8 == 0 and n not in (80, 104))"
    world(f"1 / int(batch['mark'].sum())\n{LOG}", plant)
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("code", [])


def test_too_many_rows_blame_the_size(world, verdict):
    step = f"if len(batch.tags) > 11:\n    raise MemoryError\n{LOG}"
    world(step, order="sorted_reverse", max_frames=60)
    assert (verdict()["verdict"]) == "size"


def test_lengths_that_grow_past_the_memory_blame_the_size(world, verdict):
    plant = "for n, item in enumerate(data): item['x'] = np.ones((4 + n, 3)) / 9"
    world(f"if batch['x'].size > 200:\n    raise MemoryError\n{LOG}", plant, batch_size=2)
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("size", [])


def test_a_failure_by_chance_blames_nobody(world, cli, web):
    """A server answers otherwise each time, which no replay can set back."""
    step = f"""
    import urllib.request
    if batch.index == 9:
        urllib.request.urlopen({web.put("lock", b"")!r}).close()
    {LOG}
    """
    world(step)
    web.faults = [503, 503, None] * 999
    cli("run", "world.py", "--dir", "run")
    found = json.loads(cli("replay", "run", "--isolate", "--json").stdout)
    assert (found["verdict"], found["tags"]) == ("chance", [])


def test_a_random_draw_that_any_other_length_would_shift_blames_nobody(world, verdict):
    plant = "data[75]['x'] = np.ones((30, 3)) / 9"
    step = f"""
    np.random.rand(batch["x"].shape[1])
    draw = np.random.rand()
    if batch.index == 9 and not os.path.exists("unlucky"):
        open("unlucky", "w").write(repr(draw))
    assert not (batch.index == 9 and repr(draw) == open("unlucky").read())
    {LOG}
    """
    world(step, plant)
    found = verdict()
    assert (found["verdict"], found["tags"]) == ("chance", [])


def test_batches_that_cannot_be_seen_are_said_to_be(cli, write, verdict):
    source = "from toolkit import params, runs\ndef train():\n    for n in range(9):\n"
    write(
        "world.py",
        source + "        runs.current().log(x=1 / (5 - n))\nconfig = lambda: params.of(train)",
    )
    found = verdict()
    assert (found["verdict"], found["conclusive"]) == ("unseen", False)
    assert "run.attach" in found["message"]


def test_nan_in_a_checkpoint_is_found_and_skipping_goes_on_from_before_it(world, cli, metrics):
    step = "loss = update(batch)\nif batch.index % 5 == 4:\n    run.log(loss=loss)"
    world(step, "data[83]['x'][0, 0] = np.nan", every=2)
    ran = cli("run", "world.py", "--dir", "run")
    assert ran.returncode == 1
    assert "loss is NaN at step 3, in epoch 1, batch 14" in ran.stderr
    out = cli("replay", "run", "--isolate").stdout
    assert "came in with the data" in out
    (command,) = [line for line in out.splitlines() if line.startswith("To go on:")]
    resumed = cli(*shlex.split(command)[4:])
    assert "from checkpoint 000005" in resumed.stdout
    assert [math.isfinite(row["loss"]) for row in metrics("run")] == [True] * 4
    assert cli("replay", "run").returncode == 2


def test_a_nan_in_the_last_batch_of_an_update_needs_no_trained_weights(world, verdict):
    step = (
        "memory.append(batch['x'].sum())\nif len(memory) % 2 == 0:\n    run.log(loss=sum(memory))"
    )
    world(step, "data[75]['x'][0, 0] = np.nan")
    found = verdict()
    assert (found["tags"], found["message"]) == (["seq-75"], "This sequence alone fails:")


def test_stop_on_nan_ends_the_run_and_replays(world, cli, metrics):
    world(LOG, "data[83]['x'][0, 0] = np.nan")
    ran = cli("run", "world.py", "--dir", "run", "--stop-on-nan")
    assert ran.returncode == 1
    assert metrics("run")[-1] == {"step": 11, "loss": "NaN"}
    assert cli("resume", "run").returncode == 1
    assert "The same failure came back: loss is NaN" in cli("replay", "run").stdout


def test_a_replay_that_would_take_long_gives_its_cost_and_command(world, cli, tmp_path):
    world(f"memory.append(1)\nassert len(memory) < 50\n{LOG}", epochs=3)
    cli("run", "world.py", "--dir", "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["attempts"][0]["started"] -= 3600
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    done = cli("replay", "run")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].endswith(": toolkit replay run --all")
    assert "took the run 1:00:0" in done.stdout
    everything = cli("replay", "run", "--all").stdout
    assert "The same failure came back" in everything
    assert "toolkit replay" not in everything


def test_only_a_change_counts_as_a_fix_when_a_cause_is_asked_for(world, cli):
    file = world(f"assert batch.index < 9 or not os.getenv('FLAKY')\n{LOG}")
    cli("run", "world.py", "--dir", "run", env={"FLAKY": "1"})
    undecided = cli("replay", "run", "--isolate", "--json")
    assert (undecided.returncode, json.loads(undecided.stdout)["conclusive"]) == (1, False)
    file.write_text(file.read_text().replace("batch.index < 9", "batch.index < 99"))
    gone = cli("replay", "run", "--isolate", "--json", env={"FLAKY": "1"})
    assert (gone.returncode, json.loads(gone.stdout)["verdict"]) == (0, "gone")


def test_other_data_at_the_place_of_the_failure_confirms_nothing(world, cli):
    plant = "data[83]['mark'] = 1\ndata = data[: int(os.getenv('KEEP', 160))]"
    world(RAISE_ON_MARK, plant, order="random")
    cli("run", "world.py", "--dir", "run")
    done = cli("replay", "run", env={"KEEP": "83"})
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("Cannot decide")


def test_no_trial_writes_into_the_run_or_sees_anothers_files(world, cli, contents):
    step = """
    big = run.last_checkpoint and run.last_checkpoint / "big"
    if run.replaying and not memory:
        memory.append(1)
        (run.dir / "checkpoints" / "mine").touch(exist_ok=False)
        assert not big or big.stat().st_size == 17_000_000
        big and big.write_text("spoilt")
    if batch.index == 2:
        with run.checkpoint() as folder:
            (folder / "big").write_bytes(bytes(17_000_000))
    """
    world(step + RAISE_ON_MARK.replace("\n", "\n    "), "data[83]['mark'] = 1")
    cli("run", "world.py", "--dir", "run")
    before = contents("run")
    assert cli("replay", "run", "--isolate").stdout.splitlines()[-1] == "seq-83"
    assert contents("run") == before


def test_a_harmless_infinity_neither_hides_a_nan_nor_costs_checkpoints(world, cli):
    harmless = "best=np.inf, norm=np.inf if run.step == 1 else 1"
    world(f"run.log({harmless}, loss=update(batch))", "data[130]['x'][0, 0] = np.nan", every=5)
    assert "loss is NaN at step 17" in cli("run", "world.py", "--dir", "run").stderr
    assert "The same failure came back: loss is NaN" in cli("replay", "run").stdout
    assert "at step 15" in cli("resume", "run", "--skip=seq-130").stdout


def test_a_loss_that_falls_below_zero_has_not_diverged(world, cli):
    world("1 / (50 - run.step)\nrun.log(loss=1 - run.step / 3)", epochs=3)
    cli("run", "world.py", "--dir", "run")
    found = json.loads(cli("replay", "run", "--json").stdout)
    assert (found["verdict"], found["diverged_at"]) == ("reproduced", None)


def test_a_failure_after_the_last_checkpoint_and_the_loop_is_traced_back(world, verdict):
    file = world("update(batch)", "data[83]['x'][0, 0] = np.nan", every=20)
    after = "    int(weights.value[0])\n\ndef config"
    file.write_text(file.read_text().replace("def config", after))
    assert verdict()["tags"] == ["seq-83"]


def test_an_evaluation_of_one_batch_does_not_blur_the_verdict(world, verdict):
    evaluate = "list(Loader(MapDataset([dict(x=1)]), batch_size=1, fixed_epoch=1))"
    world(f"{RAISE_ON_MARK}{evaluate}", "data[83]['mark'] = 1")
    assert verdict()["tags"] == ["seq-83"]


AUGMENTED = """
    from toolkit import params, runs
    from toolkit.datasets import Loader, MapDataset, PostprocessingDataset

    def scale(seq, *, rng, **_):
        return {"x": float(seq["x"] * rng.random())}

    def train(least: float, small: float = 1.0):
        items = [{"x": small if number == 333 else 1.0} for number in range(2000)]
        data = PostprocessingDataset(MapDataset(items), map_seq=scale)
        for batch in Loader(data, batch_size=10):
            assert batch["x"].min() > least

    config = lambda: params.of(train)
"""


def test_a_draw_of_the_augmentation_that_breaks_any_sequence_blames_nobody(write, verdict):
    write("world.py", AUGMENTED)
    found = verdict("least=0.002")
    assert (found["verdict"], found["tags"]) == ("chance", [])


def test_a_sequence_that_half_of_the_draws_break_is_named(write, verdict):
    write(
        "world.py", AUGMENTED.replace("for batch in", "for _ in range(9):\n          for batch in")
    )
    assert verdict("least=1e-9", "small=2e-9")["tags"] == ["seq-333"]
