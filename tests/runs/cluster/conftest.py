import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

# Loops whose numbers depend on every batch, on the generators and on the code between epochs.
LOOPS = '''
import ctypes, os, pathlib, random, re, signal, time
import numpy as np
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

class Total:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]

def trouble(run, moment):
    """TROUBLE lists `moment:rank:what`. A moment is a tag, or a word such as `between`."""
    for when, rank, what in (item.split(":") for item in os.getenv("TROUBLE", "").split()):
        if when not in moment or rank not in ("*", os.getenv("RANK", "0")):
            continue
        pathlib.Path(f"reached{run.rank}").touch()
        if what.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, what))
        elif what == "frozen":
            lock = ctypes.create_string_buffer(256)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(lock)  # Holds the GIL.
        elif what == "native":
            lock = ctypes.create_string_buffer(256)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        elif what == "regex":
            subject = "a" * 60 + "b"
            re.fullmatch("(a+)+", subject)
        elif what == "gate":
            while not os.path.exists("open"):
                time.sleep(0.02)
        else:
            time.sleep(float(what))

def ahead(batches):
    batches = iter(batches)
    held = next(batches, None)
    for batch in batches:
        yield held
        held = batch
    yield from [held] if held is not None else []

def train(loader, style: str = "watch", epochs: int = 3, pause: float = 0.0, every: int = 1):
    run, total, gathered = runs.current(), Total(), 0.0
    if style in ("watch", "ahead", "break", "files"):
        run.watch(total=total)
    if style in ("own", "files") and run.last_checkpoint:
        total.value = float((run.last_checkpoint / "total").read_text())
    if style == "handler":
        signal.signal(signal.SIGTERM, lambda *_: print("my handler", flush=True))
    while loader.epoch <= epochs:
        for batch in ahead(loader) if style == "ahead" else loader:
            trouble(run, [f"{batch.epoch}{tag}" for tag in batch.tags])
            time.sleep(pause)
            gathered += float(batch["data"].sum()) * random.random()
            if (batch.index + 1) % every == 0:
                total.value, gathered = total.value * 0.9 + gathered, 0.0
                run.log(total=total.value)
            if style in ("own", "break") and run.stopping:
                if style == "own":
                    with run.checkpoint() as folder:
                        (folder / "total").write_text(repr(total.value))
                print("left at", run.step)
                return
        trouble(run, ["between"])
        total.value += random.random()
        if os.getenv("SAVE"):
            with run.checkpoint():
                trouble(run, ["saving"])

def config():
    data = params.of(MapDataset, source=params.of(list_of, count=16))
    return params.of(train, loader=params.of(Loader, dataset=data, batch_size=2))

def list_of(count: int):
    return [{"data": np.full((1, 1), n, np.float32)} for n in range(count)]
'''


@pytest.fixture
def loops(write):
    return write("loops.py", LOOPS)


@pytest.fixture
def report(cli):
    return lambda run="run": json.loads(cli("report", run, "--json").stdout)


@pytest.fixture
def wait_for():
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait_for


@pytest.fixture
def launch(tmp_path):
    """Start `toolkit` once for each rank, as plain processes, and return them."""
    started = []

    def launch(*args, ranks=1, each=None, **env):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(ranks)}
        own = [{**shared, "RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
        common = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "toolkit", *map(str, args)],
                env={**common, **variables},
                cwd=tmp_path,
                start_new_session=True,
            )
            for variables in each or own
        ]
        started.extend(processes)
        return processes

    yield launch
    for process in started:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def statuses():
    return lambda processes: [process.wait(60) for process in processes]
