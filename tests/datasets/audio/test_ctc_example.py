import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "configs" / "ctc.py"


def test_the_ctc_example_learns(tmp_path):
    for library in ("torch", "sentencepiece", "soxr"):
        pytest.importorskip(library)
    program = f"""
import runpy, sys
from toolkit.cli import main
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
sys.argv = ["toolkit", "run", {str(EXAMPLE)!r}, "epochs=2", "--dir", "run"]
main()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    (metrics,) = tmp_path.glob("run/**/metrics.jsonl")
    losses = [
        row["loss"] for row in map(json.loads, metrics.read_text().splitlines()) if "loss" in row
    ]
    assert losses[-1] < losses[0] / 3
