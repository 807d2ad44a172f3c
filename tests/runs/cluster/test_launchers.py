import json

import pytest


def attempts(tmp_path, run="run"):
    return json.loads((tmp_path / run / "run.json").read_text())["attempts"]


def under_torchrun(tmp_path, rank, agent, **more):
    error_file = tmp_path / agent / "attempt_0/0/error.json"
    error_file.parent.mkdir(parents=True, exist_ok=True)
    return {
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_PORT": "1",
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_ERROR_FILE": str(error_file),
        **more,
    }


def test_ranks_meet_under_mpirun_and_under_one_srun_for_each_node(
    launch, statuses, loops, tmp_path
):
    mpi = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "5"}
    launches = [
        [{**mpi, "OMPI_COMM_WORLD_RANK": str(rank)} for rank in range(2)],
        [under_torchrun(tmp_path, n, f"node{n}", SLURM_STEP_ID=str(n)) for n in range(2)],
    ]
    ranks = [p for each in launches for p in launch("run", loops, "epochs=1", each=each)]
    assert statuses(ranks) == [0] * 4
    folders = list((tmp_path / "runs").iterdir())
    assert [attempts(tmp_path, folder)[0]["world_size"] for folder in folders] == [2, 2]


def test_a_restart_goes_on_when_rank_0_is_on_a_new_machine_and_a_reused_id_starts_afresh(
    launch, statuses, loops, tmp_path
):
    def run(first, second, count="0", **env):
        each = [
            under_torchrun(tmp_path, rank, agent, TORCHELASTIC_RESTART_COUNT=count)
            for rank, agent in enumerate([first, second])
        ]
        statuses(launch("run", loops, "style=plain", each=each, **env))
        return [len(attempts(tmp_path, folder)) for folder in sorted((tmp_path / "runs").iterdir())]

    # The checkpoint makes rank 0 wait until rank 1 has joined.
    loops.write_text(loops.read_text().replace("checkpoint():", "checkpoint(all_ranks=True):"))
    assert run("a", "b", TROUBLE="2seq-4:0:SIGKILL 2seq-6:1:SIGKILL", SAVE="1") == [1]
    assert run("new", "b") == [2]
    assert run("c", "d", count="1") == [2, 1]


LIGHTNING = """
import lightning, torch
from toolkit import runs

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        print("ranks", runs.current().rank, self.global_rank)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

with runs.start({}, dir="run") as run:
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=2, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""


def test_lightnings_own_launcher_gives_one_run(python, write, report, tmp_path):
    pytest.importorskip("lightning")
    done = python(write("fit.py", LIGHTNING), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert [attempt["world_size"] for attempt in attempts(tmp_path)] == [2]
    assert "ranks 1 1" in (tmp_path / "run/output.rank1.log").read_text()
    assert report()["status"] == "done"


def test_a_torchrun_run_resumes_alone_inside_a_one_task_srun_shell(cli, write):
    source = (
        "import os\nfrom toolkit import params\ndef train(): print('rank', os.environ['RANK'])\n"
    )
    config = write("show.py", source + "def config(): return params.of(train)\n")
    cli(
        "run", config, "--dir=run", env={"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    )
    shell = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    assert "rank 0" in cli("resume", "run", env=shell).stdout
