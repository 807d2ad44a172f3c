"""Programs that start their ranks with `torch.multiprocessing.spawn`, under `toolkit run --`."""

import json

import pytest

pytest.importorskip("torch")

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
PROGRAM = """
import argparse, socket, torch
from torch.distributed import all_gather, init_process_group
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def train(rank, port, features, options):
    init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    labels = torch.arange(32) % 3
    labels[21] = 8
    data = TensorDataset(features, labels)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if options.gathers:
        all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
    for x, y in DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank, shuffle=False)):
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gathers", action="store_true")
    options, features = parser.parse_args(), torch.randn(32, 2)
    print("mean", sum(batch.sum() for batch in DataLoader(features, 8)) / 64)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(train, (port, features, options), nprocs=2)
"""


def guilty(cli):
    done = cli("replay", "r", "--isolate", "--json", env=LOOPBACK)
    return json.loads(done.stdout)["tags"], done.stderr


def test_spawned_ranks_are_the_run_which_replays_and_resumes(cli, write, metrics, tmp_path):
    done = cli("run", "--dir", "r", "--", "python", write("train.py", PROGRAM), env=LOOPBACK)
    assert (done.returncode, "not recorded" in done.stderr) == (1, False)
    assert len(list(tmp_path.rglob("run.json"))) == 1
    assert "['seq-21', 'seq-23']" in (tmp_path / "r/crashes/rank1.txt").read_text()
    assert "gathers : False" in (tmp_path / "r/params.txt").read_text()
    assert "mean" in (tmp_path / "r/output.log").read_text()
    before = metrics("r")
    assert guilty(cli)[0] == ["seq-21"]
    assert cli("resume", "r", "--skip=seq-21", env=LOOPBACK).returncode == 0
    assert (metrics("r")[:5], len(metrics("r"))) == (before, 8)


def test_ranks_that_need_each_other_replay_together(cli, write):
    write("train.py", PROGRAM)
    cli("run", "--dir", "r", "--", "python", "train.py", "--gathers", env=LOOPBACK)
    tags, said = guilty(cli)
    assert (tags, "with all 2 ranks" in said) == (["seq-21"], True), said


def test_the_program_has_the_run_again_after_children_that_did_not_train(cli, write):
    program = """
        import torch
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(abs, nprocs=2, start_method="fork")
            labels = torch.arange(16) % 3
            labels[9] = 8
            model = torch.nn.Linear(2, 3)
            for x, y in torch.utils.data.DataLoader([*zip(torch.randn(16, 2), labels)], 4, True):
                torch.nn.functional.cross_entropy(model(x), y).backward()
    """
    done = cli("run", "--dir", "r", "--", "python", write("train.py", program))
    assert done.stderr.count("IndexError: Target 8") == 1
    assert guilty(cli)[0] == ["seq-9"]
