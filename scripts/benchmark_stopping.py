"""What being ready to stop adds to a step, beside an all-reduce of a flag; and a report's time.

Two ranks on gloo take empty steps, so the figures are the whole cost. The report is that of a real
stall on two ranks, with the waiting rank's files copied to make 1,024.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 1024
JOB = """
import time
import numpy as np, torch, torch.distributed as dist
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

def train(hang: bool = False):
    run, flag = runs.current(), torch.zeros(1)
    dist.init_process_group("gloo")
    loader = Loader(MapDataset([{"data": np.zeros(1)}] * 2000), batch_size=1)

    def measure(name, ask):
        best = float("inf")
        for _ in range(5):
            dist.barrier()
            started = time.perf_counter()
            for batch in loader:
                if hang and (batch.index, run.rank) == (5, 1):
                    time.sleep(1000)
                ask()
            best = min(best, time.perf_counter() - started)
        if run.rank == 0 and not hang:
            print(f"{name:<28}{best / len(loader) * 1e6:8.1f} us a step")

    def all_reduce():
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return flag.item()

    measure("an all-reduce of a flag", all_reduce)
    measure("not asking", lambda: None)
    measure("run.stopping", lambda: run.stopping)
    model = torch.nn.Linear(1, 1)
    run.watch(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    measure("run.watch", lambda: None)

def config():
    return params.of(train)
"""


def launch(folder: Path, *arguments: str) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "toolkit", "run", "job.py", *arguments],
            env={**os.environ, **shared, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            cwd=folder,
            stderr=subprocess.DEVNULL,
        )
        for rank in range(2)
    ]
    for rank in ranks:
        rank.wait()


def multiply(run: Path) -> None:
    record = json.loads((run / "run.json").read_text())
    record["attempts"][-1]["world_size"] = RANKS
    (run / "run.json").write_text(json.dumps(record))
    for file in list(run.rglob("rank0.json")):
        for rank in range(2, RANKS):
            shutil.copy(file, file.with_name(f"rank{rank}.json"))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.py").write_text(JOB)
        launch(folder, "--dir=steps")
        launch(folder, "hang=true", "--stall=3", "--dir=hung")
        multiply(folder / "hung")
        started = time.perf_counter()
        command = [sys.executable, "-m", "toolkit", "report", "hung"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        print(f"toolkit report, {RANKS} ranks: {time.perf_counter() - started:.2f} s")
        print(report.stdout.partition("\n")[0])


if __name__ == "__main__":
    main()
