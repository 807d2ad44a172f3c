"""What `toolkit run --` adds to a step, beside the same program alone.

The program trains a small transformer on one CPU thread, so a step is short and the share is large.
A pair, one alone and one observed, takes turns of ten steps on one core, since the machine's speed
changes more from second to second than the two differ. Its ratio is the median over those turns.
Then `toolkit audit` is timed beside starting the program and taking ten steps. Last, the time for
which a checkpoint of 269 MB of weights holds the loop up, beside `torch.save` with `fsync`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
import itertools, statistics, sys, time, torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
tokens = torch.randint(100, (3200, 32))
data = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 4)
layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
model = nn.Sequential(nn.Embedding(100, 64), *layers, nn.Flatten(), nn.Linear(32 * 64, 4))
optimizer, times = torch.optim.AdamW(model.parameters()), []
loader = torch.utils.data.DataLoader(data, 8, shuffle=True)
takes_turns = sys.argv[1:] == ["turns"]
for x, y in itertools.islice(loader, 10 if sys.argv[1:] == ["short"] else None):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    times.append(time.perf_counter())
    if takes_turns and len(times) == 10:
        print(statistics.median(b - a for a, b in itertools.pairwise(times)), flush=True)
        times.clear()
        sys.stdin.readline()
"""
CHECKPOINTS = """
import os, statistics, time, torch
from toolkit import runs

model, ratios = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(16)]), []
with runs.start({}, dir="run") as run:
    run.watch(model=model)
    for _ in range(8):
        began = time.perf_counter()
        with open("plain.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            os.fsync(file.fileno())
        between = time.perf_counter()
        run.checkpoint()
        ratios.append((time.perf_counter() - between) / (between - began))
        run.last_checkpoint  # Waits, so that the next plain save has the disk to itself.
print(statistics.median(ratios[1:]))
"""
TURNS = 39
ALONE = [sys.executable, "train.py"]
OBSERVED = [sys.executable, "-m", "toolkit", "run", "--", *ALONE]
AUDITED = [sys.executable, "-m", "toolkit", "audit", "--", *ALONE]


def steps_in_turns(folder: str) -> list[tuple[float, ...]]:
    """Return each turn's seconds a step, alone and observed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([*ALONE, "turns"], cwd=folder, bufsize=0, **pipes) as alone,
        subprocess.Popen([*OBSERVED, "turns"], cwd=folder, bufsize=0, **pipes) as observed,
    ):
        for process in (alone, observed):
            process.stdout.readline()
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})

        def turn(process: subprocess.Popen[bytes]) -> float:
            process.stdin.write(b"\n")
            return float(process.stdout.readline())

        return [(turn(alone), turn(observed)) for _ in range(TURNS)]


def whole_seconds(command: list[str], folder: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PROGRAM)
        pairs = [steps_in_turns(folder) for _ in range(parser.parse_args().pairs)]
        audits = [
            whole_seconds(AUDITED, folder) / whole_seconds([*ALONE, "short"], folder)
            for _ in range(3)
        ]
        held_up = float(subprocess.check_output([sys.executable, "-c", CHECKPOINTS], cwd=folder))
    ratios = sorted(statistics.median(ours / plain for plain, ours in pair) for pair in pairs)
    alone, observed = zip(*(turn for pair in pairs for turn in pair), strict=True)
    print(f"alone     {statistics.median(alone) * 1e3:6.2f} ms a step")
    print(f"observed  {statistics.median(observed) * 1e3:6.2f} ms a step")
    print(f"ratio     {statistics.median(ratios):6.3f} (from {ratios[0]:.3f} to {ratios[-1]:.3f})")
    print(f"audit     {statistics.median(audits):6.2f} times a start and ten steps")
    print(f"checkpoint{held_up:6.2f} times torch.save with fsync")


if __name__ == "__main__":
    main()
