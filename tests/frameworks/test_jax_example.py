import json


def test_the_jax_example_learns_and_compiles_few_shapes(cli, repo, tmp_path):
    done = cli("run", repo / "configs/jax_lm.py", "epochs=2", "--dir", "run")
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert second["bits_per_byte"] < min(first["bits_per_byte"], 6)  # Guessing takes 8.
    assert second["compiled_shapes"] <= 4
