"""The first release's examples, unchanged, against today's code."""

import json
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parent / "samples/configs"


def test_the_crash_demo_fails_on_the_same_batch_and_is_isolated(cli):
    crashed = cli("run", CONFIGS / "crash_demo.py", "--dir", "run")
    assert "['seq-144', 'seq-192', 'seq-79', 'seq-133', 'seq-137', 'seq-72']" in crashed.stderr
    isolated = cli("replay", "run", "--isolate")
    assert isolated.returncode == 1
    assert isolated.stdout.splitlines()[-2:] == ["This sequence alone fails:", "seq-137"]


@pytest.mark.parametrize(
    ("config", "needs", "overrides", "last_row"),
    [
        (
            "quickstart.py",
            "numpy",
            ["epochs=1", "model.dim=8", "model.context=1", "loader.dataset.partition_epoch=50"],
            {"epoch": 1},
        ),
        ("own_data.py", "numpy", [], {"step": 24, "accuracy": 1.0}),
        ("digits.yaml", "sklearn", ["epochs=1"], {"step": 46, "dev_accuracy": 0.794}),
        ("jax_lm.py", "jax", ["epochs=1", "loader.dataset.partition_epoch=20"], {"step": 1}),
    ],
)
def test_an_example_trains_as_it_did(python, cli, tmp_path, config, needs, overrides, last_row):
    pytest.importorskip(needs)
    if config == "own_data.py":
        assert python(CONFIGS / config).returncode == 0
    done = cli("run", CONFIGS / config, *overrides, "--dir", "run")
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert {key: found[key] for key in last_row} == pytest.approx(last_row, abs=0.01)
