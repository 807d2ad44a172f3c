import json


def test_quickstart_beats_a_bigram_model(cli, repo, tmp_path):
    done = cli("run", repo / "configs/quickstart.py", "epochs=1", "model.dim=128")
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert folder.name in done.stdout + done.stderr
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["dev_bits_per_byte"] < 3.3
    assert "model.dim : 128" in (folder / "params.txt").read_text()


def test_a_misspelt_override_is_refused_and_creates_nothing(cli, repo, tmp_path):
    done = cli("run", repo / "configs/quickstart.py", "epoch=1")
    assert done.returncode == 2
    assert "'epochs'" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_crash_demo_shows_its_variables_and_tags(cli, repo, tmp_path):
    done = cli("run", repo / "configs/crash_demo.py", "--dir", "demo")
    assert done.returncode == 1
    for report in (done.stderr, (tmp_path / "demo/crash.txt").read_text()):
        assert "embeddings = " in report
        assert "seq-137" in report
