"""Failures that no rank has alone. Each trial has them all."""

import json
import os
import re
import sys

import pytest

JOB = """
    import datetime, torch, torch.distributed as dist
    from toolkit import runs
    from toolkit.datasets import Loader, MapDataset

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    with runs.start({{}}, dir="run") as run:
        for batch in Loader(MapDataset([{{"y": int(n != 5)}} for n in range(32)]), batch_size=2):
            y = batch.to_torch()["y"]
            {step}
            run.log(loss=1.0)
    dist.destroy_process_group()
"""
# Like srun, it gives its input to every task, and lets them share its output.
SRUN = """
import os, subprocess, sys
first = next(at for at, word in enumerate(sys.argv) if at and not word.startswith("--"))
count = int(dict(word.partition("=")[::2] for word in sys.argv[1:first])["--nodes"])
print(f"srun starts {count} tasks", file=sys.stderr)
print("A prolog's greeting", flush=True)
tasks = [
    subprocess.Popen(
        sys.argv[first:], stdin=subprocess.PIPE, bufsize=0,
        env=os.environ | {"SLURM_NODEID": str(node), "SLURMD_NODENAME": "127.0.0.1"},
    )
    for node in range(count)
]
for line in sys.stdin.buffer:
    for task in tasks:
        task.stdin.write(line)
for task in tasks:
    task.communicate()
"""


@pytest.mark.timeout(600)
def test_a_sequence_that_makes_the_ranks_gather_other_shapes_is_found_and_skipped(
    write, torchrun, cli
):
    gather = "y = y[y > 0]; dist.all_gather([torch.empty_like(y) for _ in range(2)], y)"
    assert torchrun(write("job.py", JOB.format(step=gather))).returncode == 1
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    done = cli("replay", "run", "--isolate", "--json", env=env, timeout=550)
    assert "with all 2 ranks" in done.stderr
    assert json.loads(done.stdout)["tags"] == ["seq-5"]
    assert torchrun("-m", "toolkit", "resume", "run", "--skip=seq-5").returncode == 0


def test_ranks_share_files_and_a_debugger_but_no_hash_seed(write, torchrun, cli, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    step = """
            if batch.index == 0:
                open(f"hash{run.rank}", "w").write(str(hash("a"))), dist.barrier()
            if open("hash0").read() != open("hash1").read():
                y.all() and dist.all_reduce(y)"""
    assert torchrun(write("job.py", JOB.format(step=step.strip()))).returncode == 1
    slowly = "import time; time.sleep(0.5)\np 'de' + 'bugged'\nq\n"
    done = cli("replay", "run", "--pdb", env={"GLOO_SOCKET_IFNAME": "lo"}, input=slowly)
    assert re.search("(?s)with all 2 ranks.*'debugged'.*The same failure came back", done.stdout)


def test_inside_an_allocation_each_machine_starts_and_confines_its_own_ranks(
    write, torchrun, cli, tmp_path
):
    step = "open(f'seen{dist.get_rank()}', 'w').close(); y.all() and dist.all_reduce(y)"
    assert torchrun(write("job.py", JOB.format(step=step))).returncode == 1
    for seen in tmp_path.glob("seen?"):
        seen.unlink()
    srun = write("bin/srun", f"#!{sys.executable}\n{SRUN}")
    srun.chmod(0o755)
    path = f"{srun.parent}{os.pathsep}{os.environ['PATH']}"
    env = {"GLOO_SOCKET_IFNAME": "lo", "SLURM_JOB_NUM_NODES": "2", "PATH": path}
    done = cli("replay", "run", "--json", env=env)
    assert json.loads(done.stdout)["verdict"] == "reproduced"
    assert "srun starts 2 tasks" in done.stderr
    assert not list(tmp_path.glob("seen?"))


def test_an_allocation_that_has_ended_gives_no_verdict(write, torchrun, cli):
    assert torchrun(write("job.py", JOB.format(step="y.all() and dist.all_reduce(y)"))).returncode
    srun = write("bin/srun", "#!/bin/sh\nexit 3\n")
    srun.chmod(0o755)
    path = f"{srun.parent}{os.pathsep}{os.environ['PATH']}"
    done = cli("replay", "run", env={"SLURM_JOB_NUM_NODES": "2", "PATH": path})
    assert done.returncode == 2
    assert "srun could not run the trial on 2 machines: it has exited with 3" in done.stderr
