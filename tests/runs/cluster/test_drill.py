import random
import signal
import time

import pytest

DDP = """
import os, time
import numpy as np, torch
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

def items():
    return [{"data": np.float32([[n % 7, n % 3]])} for n in range(40)]

def train(loader):
    run = runs.current()
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(run.rank)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run.watch(model=model, optimizer=optimizer, schedule=schedule)
    while loader.epoch <= 12:
        for batch in loader:
            loss = model(batch.to_torch()["data"]).square().mean()
            loss.backward()
            if batch.index % 2:
                optimizer.step()
                optimizer.zero_grad()
            run.log(loss=loss)
            time.sleep(float(os.getenv("PAUSE", 0)))
        schedule.step()
        with run.checkpoint():
            pass
    torch.distributed.destroy_process_group()

def config():
    data = params.of(MapDataset, source=params.of(items), seq_ordering="random")
    return params.of(train, loader=params.of(Loader, dataset=data, batch_size=2))
"""


def test_two_ranks_that_are_stopped_and_killed_at_random_give_the_same_numbers(
    launch, statuses, write, metrics, report, wait_for, tmp_path
):
    pytest.importorskip("torch")
    config, rng, rows = write("ddp.py", DDP), random.Random(14), tmp_path / "run/metrics.jsonl"
    assert statuses(launch("run", config, "--dir=plain", ranks=2)) == [0, 0]

    def logged():
        return len(rows.read_bytes().splitlines()) if rows.exists() else 0

    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        goal = logged() + rng.randint(3, 15)
        ranks = launch("run", config, "--dir=run", "--resume", ranks=2, PAUSE="0.2")
        wait_for(lambda goal=goal: logged() >= goal)
        time.sleep(rng.random() / 5)
        rng.choice(ranks).send_signal(number)
        ended = statuses(ranks)
        if number == signal.SIGTERM:
            assert (ended, report()["status"]) == ([143, 143], "stopped")
            assert f"at step {logged()}" in (tmp_path / "run/output.log").read_text()[-100:]
    assert statuses(launch("resume", "run", ranks=2)) == [0, 0]
    assert metrics("run") == metrics("plain")


COUNTING = """
import os, sys, threading
import numpy as np
from toolkit import runs
from toolkit.datasets import Loader, MapDataset

events = []
def note(event, _):
    if event.startswith(("open", "os.", "glob", "pathlib")):
        events.append(threading.current_thread().name)

with runs.start({}, stall=600) as run:
    data = MapDataset([{"data": np.zeros(1)}] * 50 * int(os.environ["WORLD_SIZE"]))
    for batch in Loader(data, batch_size=1):
        if batch.index == 5:
            sys.addaudithook(note)
        run.log(stopping=run.stopping)
    print(run.step, events.count("MainThread"), flush=True)
    os._exit(0)
"""


def test_a_steps_file_operations_do_not_grow_with_the_ranks(python, write):
    script = write("count.py", COUNTING)
    few, many = (python(script, env={"RANK": "0", "WORLD_SIZE": n}).stdout for n in ("2", "1024"))
    assert few.startswith("50 ")
    assert many == few
