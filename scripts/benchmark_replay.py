"""What `replay --isolate` costs, in replays: one guilty sequence in a batch of 64."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
import numpy as np
{imports}
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

def train():
    rng = np.random.default_rng(0)
    data = [dict(x=rng.normal(size=16).astype("f"), y=rng.integers(10)) for _ in range(640)]
    data[357]["y"] = 10
    {setup}
    for batch in Loader(MapDataset(data), batch_size=64):
        {step}
        runs.current().log(loss=loss)

def config():
    return params.of(train)
"""
PROGRAMS = {
    "PyTorch": {
        "imports": "import torch",
        "setup": "model = torch.nn.Linear(16, 10); adam = torch.optim.Adam(model.parameters())",
        "step": "b = batch.to_torch(); loss = torch.nn.functional.cross_entropy(model(b['x']), "
        "b['y']); loss.backward(); adam.step()",
    },
    "NumPy": {
        "imports": "",
        "setup": "weights = rng.normal(size=(10, 16))",
        "step": "loss = (weights[batch['y']] * batch['x']).mean()",
    },
}
ROUNDS = 3


def toolkit(folder: str, *arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "toolkit", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    for name, parts in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job.py").write_text(JOB.format(**parts))
            toolkit(folder, "run", "job.py", "--dir", "run")
            once = min(toolkit(folder, "replay", "run")[0] for _ in range(ROUNDS))
            seconds, said = min(
                toolkit(folder, "replay", "run", "--isolate") for _ in range(ROUNDS)
            )
            if said.split()[-1] != "seq-357":
                raise SystemExit(f"The wrong verdict:\n{said}")
            print(f"{name}: replay {once:.2f} s, --isolate {seconds:.2f} s, {seconds / once:.2f}x")


if __name__ == "__main__":
    main()
