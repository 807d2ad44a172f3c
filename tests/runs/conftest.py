import io
import json
import subprocess
import sys

import pytest

from toolkit.cli import main

EXPERIMENT = '''
import os, random, signal, sys, time
import numpy as np
from toolkit import params, runs
from toolkit.datasets import Dataset, Loader, PostprocessingDataset

class Numbers(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"data": np.full(3, index, np.float32)}

def jitter(seq, *, rng, epoch, **_):
    if os.getenv("BAD_FETCH") in [f"{since}:{seq.tag}" for since in [epoch, *range(2, epoch)]]:
        if os.getenv("FATAL"):
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError("unreadable")
    return {"data": seq["data"] + rng.random(dtype=np.float32) / 2}

def misbehave(batch, variable):
    """The environment says `how:epoch:tag+tag`."""
    how, epoch, tags = os.getenv(variable, ":0:").split(":")
    if batch.epoch == int(epoch) and set(tags.split("+")) <= set(batch.tags):
        print("failing on", batch["data"][:, 0].tolist())
        if how == "raise":
            raise ValueError(f"bad batch of {len(batch.tags)}")
        if how == "hang":
            time.sleep(100)
        os.kill(os.getpid(), getattr(signal, how))

def train(loader, dev, epochs: int = 3, scale: float = 1.0, every: int = 0, hook=None):
    run = runs.current()
    total = random.random()
    if run.last_checkpoint:
        total = float((run.last_checkpoint / "total").read_text())

    def save():
        with run.checkpoint(keep=2) as folder:
            (folder / "total").write_text(repr(total))

    while loader.epoch <= epochs:
        for batch in run.track(loader):
            misbehave(batch, "BAD_TRAIN")
            total += scale * float(batch["data"].sum()) * np.random.rand() + random.random()
            run.log(total=hook(total) if hook else total)
            if every and run.step % every == 0:
                save()
        for batch in dev:
            misbehave(batch, "BAD_DEV")
        run.log(dev=total)
        if not every:
            save()

def config():
    data = params.of(PostprocessingDataset, dataset=params.of(Numbers, seq_ordering="random"),
                     map_seq=jitter)
    return params.of(
        train,
        loader=params.of(Loader, dataset=data, batch_size=4),
        dev=params.of(Loader, dataset=params.of(Numbers), batch_size=4, fixed_epoch=1),
    )
'''


@pytest.fixture
def cli(cli, tmp_path):
    """A report only reads, so without options for a process it gets none."""

    def command(*args, **options):
        if options or args[0] != "report":
            return cli(*args, **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", ["toolkit", *map(str, args)])
            patch.setattr(sys, "path", [*sys.path])
            patch.setattr(sys, "stdout", out := io.StringIO())
            patch.setattr(sys, "stderr", err := io.StringIO())
            with pytest.raises(SystemExit) as end:
                main()
        return subprocess.CompletedProcess(args, end.value.code, out.getvalue(), err.getvalue())

    return command


@pytest.fixture
def experiment(write):
    """A config whose failures are switched on by BAD_TRAIN, BAD_DEV and BAD_FETCH."""
    return write("experiment.py", EXPERIMENT)


@pytest.fixture
def metrics(tmp_path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def metrics(run):
        lines = (tmp_path / run / "metrics.jsonl").read_text().splitlines()
        rows = (json.loads(line, parse_constant=refuse) for line in lines)
        return [{name: row[name] for name in row if name != "_time"} for row in rows]

    return metrics


@pytest.fixture
def contents(tmp_path):
    """Every file of a folder, to show that nothing in it changed."""
    return lambda run: {p: p.read_bytes() for p in (tmp_path / run).rglob("*") if p.is_file()}
