"""PyTorch programs under `toolkit run --`: their numbers, their metrics, replays and resumes."""

import json
import re
import shutil
import sys

import pytest

pytest.importorskip("torch")


@pytest.fixture
def observe(cli):
    def observe(*words, options=(), **more):
        return cli("run", "--dir", "r", *options, "--", sys.executable, *words, **more)

    return observe


@pytest.fixture
def rows(metrics):
    return lambda: metrics("r")


def verdict_of(cli, *options, **more):
    done = cli("replay", "r", "--json", *options, **more)
    return json.loads(done.stdout), done.stderr


MANY_WAYS = """
import json, random, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader

class Noisy:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 9 and fails:
            raise OSError("unreadable")
        return torch.randn(3) + random.random() + np.random.rand() + index / 16

def batches(loader):
    iterator = iter(loader)
    assert isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter)
    for _ in range(len(iterator)):
        try:
            yield next(iterator)
        except OSError:
            pass

torch.manual_seed(0), random.seed(0), np.random.seed(0)
fails, expected = False, []
model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 1))
compiled = torch.compile(model, backend="eager", fullgraph=True)

for x in DataLoader(Noisy(), 8):  # No optimizer yet.
    loss = model(x).square().mean()
    loss.backward()
    expected.append({"loss": loss.item()})

optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
kept = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True)
for epoch, loader in enumerate([kept, kept, DataLoader(Noisy(), 4, shuffle=True)]):
    optimizer.param_groups[0]["lr"], total = 0.01 / (epoch + 1), 0
    for number, x in enumerate(loader):
        loss = compiled(x).square().mean() / 2
        scaler.scale(loss).backward()
        total += loss.item()
        if number % 2:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            expected.append({"loss": total, "lr": 0.01 / (epoch + 1)})
            total = 0

fails, critic = True, nn.Linear(3, 1)
second = torch.optim.LBFGS(critic.parameters(), 0.5, max_iter=3)
for x in batches(DataLoader(Noisy(), 4, shuffle=True)):
    loss = model(x).square().mean()
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    expected.append({"loss": loss.item(), "lr": 0.01 / 3})

    def closure():
        second.zero_grad()
        loss = (critic(x) - 1).square().mean()
        loss.backward()
        return loss

    expected.append({"loss_2": second.step(closure).item(), "lr_2": 0.5})
print(json.dumps([expected, torch.rand(1).item(), random.random(), np.random.rand()]))
"""


def test_it_changes_no_number_and_logs_each_update(python, observe, write, rows):
    write("train.py", MANY_WAYS)
    alone, observed = python("train.py"), observe("train.py")
    assert (observed.returncode, observed.stdout) == (0, alone.stdout), observed.stderr
    assert "may lack" not in observed.stderr
    logged = rows()
    assert [row.pop("step") for row in logged] == [*range(1, 9), 9, 9, 10, 10, 11, 11]
    assert logged == [pytest.approx(row) for row in json.loads(alone.stdout)[0]]


COMPILED = """
import os, torch
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters(), 0.1)

@torch.compile(backend="eager")
def step(x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss

print([step(torch.randn(4, 3)).item() for _ in range(4)])
print(sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])
"""


def test_a_compiled_step_gets_no_graph_break_and_is_logged(python, observe, write, rows):
    write("train.py", COMPILED)
    alone, observed = python("train.py"), observe("train.py")
    assert observed.stdout == alone.stdout, observed.stderr
    assert [row["loss"] for row in rows()] == json.loads(alone.stdout.splitlines()[0])


UNSEEDED = """
import os, shutil, torch
from torch.utils.data import DataLoader

class Noisy:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.randn(3) * (torch.nan if index == 17 else 1)

model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(2):
    for x in DataLoader(Noisy(), 4, shuffle=True, num_workers=2):
        loss = model(x).square().mean()
        print("loss", loss.item(), x.nan_to_num().sum().item())
        optimizer.zero_grad(), loss.backward(), optimizer.step()
"""


def test_a_nan_without_a_seed_replays_to_the_digit_and_is_shown_and_skipped(
    cli, observe, write, rows
):
    write("train.py", UNSEEDED)
    run = observe("train.py")
    assert run.returncode == 0
    assert "loss is NaN at step" in run.stderr
    assert json.loads(cli("report", "r", "--json").stdout)["status"] == "crashed"
    step = next(row["step"] for row in rows() if row["loss"] == "NaN")
    verdict, said = verdict_of(cli, "--isolate", "--all")
    assert re.findall(r"(?m)^loss .*\d$", said)[:step] == run.stdout.splitlines()[:step]
    assert (verdict["tags"], verdict["conclusive"]) == (["seq-17"], True)
    assert "'seq-17'" in cli("data", "show", "r", "--step", step).stdout
    resumed = cli("resume", "r", "--skip", "seq-17")
    assert "again from the beginning" in resumed.stderr
    assert "nan" not in resumed.stdout
    assert [row["step"] for row in rows()] == [*range(1, 25)]


LONG = """
import sys, torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
loader = DataLoader(torch.randint(9, (20, 3)), 4, shuffle=True)
step = 0
for epoch in range(3):
    for x in loader if sys.argv[1] == "loader" else (torch.randint(9, (4, 3)) for _ in range(5)):
        step += 1
        optimizer.param_groups[0]["lr"] = 0.1 / step
        if optimizer.state and int(optimizer.state[model[0].weight]["step"]) == 12:
            x[2, 1] = 999
        loss = model(x).square().mean()
        print("loss", loss.item())
        optimizer.zero_grad(), loss.backward(), optimizer.step()
"""


@pytest.mark.parametrize("data", ["loader", "none"])
def test_a_late_failure_replays_from_a_snapshot(data, cli, observe, write, tmp_path):
    write("train.py", LONG)
    run = observe("train.py", data, env={"TOOLKIT_SNAPSHOT_SECONDS": "0"})
    assert run.returncode == 1
    older, newer = sorted((tmp_path / "r/checkpoints").glob("[0-9]*"))
    shutil.rmtree(newer)
    verdict, said = verdict_of(cli, "--all")
    assert verdict["verdict"] == "reproduced"
    assert f"since checkpoint {older.name}" in said
    losses = re.findall(r"(?m)^loss .*\d$", said)
    assert len(losses) < 4
    assert losses[-1] == run.stdout.splitlines()[-1]
    if data == "none":
        (remark,) = verdict["remarks"]
        assert re.match(r"Row 2 of the input of Sequential raises.*\n.*\[\d, 999, \d\]", remark)
        assert verdict["tags"] == []


@pytest.mark.parametrize(
    ("loss", "found"),
    [
        ("cross_entropy(model(x), y)", r"cross_entropy raises the IndexError.*\n.*\n.*2: \[7\]"),
        ("mse_loss(model(x)[:, 0], 1 / (y - 7))", r"mse_loss brings a NaN.*\n.*\n.*2: \[inf\]"),
    ],
    ids=["label", "target"],
)
def test_a_row_that_fails_only_in_the_loss_is_shown(loss, found, cli, observe, write):
    write(
        "train.py",
        f"""
        import torch
        from torch.nn.functional import cross_entropy, mse_loss
        model, x, y = torch.nn.Linear(1, 3), torch.ones(4, 1), torch.tensor([0, 1, 7, 2])
        {loss}.backward()
        """,
    )
    observe("train.py")
    assert re.search(f"Row 2 of the input of {found}", verdict_of(cli)[0]["remarks"][-1])


def test_a_program_without_backward_has_the_loss_that_grad_was_given(observe, write, rows):
    write(
        "train.py",
        """
        import torch
        from torch.autograd import grad
        weight, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], 0.0)
        for size in (1.0, 2.0, 3.0):
            (slope,) = grad(weight.square().sum(), weight, create_graph=True)
            (weight.grad,) = grad(scaler.scale(size * slope.sum()), weight)
            optimizer.step()
        grad(weight.sum(), weight), (9 * weight.sum()).backward(), optimizer.step()
        """,
    )
    observe("train.py")
    assert [row.get("loss") for row in rows()] == [None, 4, 6, 9]


def test_a_nan_that_ends_the_run_later_is_not_shown_with_later_batches(observe, write):
    write(
        "train.py",
        """
        import torch
        model, x = torch.nn.Linear(1, 1), torch.ones(20, 1)
        x[5] = torch.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches = iter(torch.utils.data.DataLoader(x, 4))
        for _ in range(4):
            optimizer.zero_grad(), model(next(batches)).sum().backward(), optimizer.step()
        """,
    )
    said = observe("train.py").stderr
    assert "FloatingPointError: loss is NaN at step 2, in epoch 1, batch 1" in said
    assert "seq-12" not in said


def test_a_folds_optimizers_log_as_those_before_also_if_these_are_kept(observe, write, rows):
    write(
        "train.py",
        """
        import torch
        kept = []
        for fold in (1, 2):
            weights = [torch.nn.Parameter(torch.ones(())) for _ in "ab"]
            kept += [torch.optim.SGD([weight], 0.0) for weight in weights]
            for size, weight, optimizer in zip((1, 10), weights, kept[-2:]):
                (fold * size * weight).backward(), optimizer.step()
        """,
    )
    observe("train.py")
    losses = [(row["step"], *item) for row in rows() for item in row.items() if "loss" in item[0]]
    assert losses == [(1, "loss", 1), (1, "loss_2", 10), (2, "loss", 2), (2, "loss_2", 20)]


def test_a_loss_is_logged_with_the_weight_that_backward_was_given(cli, observe, write, rows):
    write(
        "train.py",
        """
        import sys, torch
        weights = torch.tensor([2.0, 3.0], requires_grad=True)
        weights.exp().backward(torch.ones(2))
        if sys.argv[1:]:
            weights.sum().backward(torch.tensor(-1.0))
        raise SystemExit(0)
        """,
    )
    observe("train.py")
    assert "It has logged no loss" in cli("replay", "r").stderr
    cli("resume", "r", "--", "weighted")
    assert [row["loss"] for row in rows()] == [-5]


def test_rows_that_only_inherit_a_nan_from_the_model_are_not_shown(cli, observe, write):
    write(
        "train.py",
        """
        import torch
        class Model(torch.nn.Linear):
            def forward(self, x):  # Its rows are in the second axis.
                return super().forward(x + torch.tensor([[0], [torch.nan], [0]])).flatten(0, 1)
        model, criterion = Model(2, 1), torch.nn.MSELoss()
        criterion(model(torch.ones(4, 3, 2)), torch.ones(12, 1)).backward()
        """,
    )
    assert observe("train.py").returncode == 0
    verdict, _ = verdict_of(cli, "--isolate")
    assert (verdict["verdict"], verdict["remarks"]) == ("unseen", [])
    assert "run.attach" not in verdict["message"]


def test_a_nan_in_the_weights_is_named_though_the_trial_was_forked_with_the_model(
    cli, observe, write
):
    write(
        "train.py",
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 1))
        model[0].bias.data.fill_(torch.nan)
        for x in torch.utils.data.DataLoader(torch.ones(4, 1), 2):
            model[0](x).sum().backward()
        """,
    )
    observe("train.py")
    nan = verdict_of(cli, "--isolate")[0]["nan"]
    assert (nan["kind"], nan["holder"], nan["module"]) == ("weights", "the parameter 0.bias", "0")


def test_an_exception_that_the_program_turns_into_an_exit_is_the_failure(cli, observe, write):
    write(
        "train.py",
        """
        import sys, torch
        try:
            for x in torch.utils.data.DataLoader(range(16), 4):
                if 6 in x:
                    raise ValueError("six")
            raise OSError("at the end")
        except Exception:
            sys.exit(3)
        """,
    )
    run = observe("train.py")
    assert (run.returncode, "SystemExit" in run.stderr) == (3, False)
    verdict, _ = verdict_of(cli, "--isolate")
    assert verdict["tags"] == ["seq-6"]
    assert "Without them, another failure follows: OSError: at the end" in verdict["remarks"]


def test_a_fault_in_the_observer_does_not_end_the_training(observe, write):
    write(
        "train.py",
        """
        import pathlib, torch
        pathlib.Path("r/.state/orders").write_text("in the way")
        weight = torch.ones(1, requires_grad=True)
        for x in torch.utils.data.DataLoader(range(4)):
            (weight * x).sum().backward()
        print(weight.grad.item())
        """,
    )
    done = observe("train.py")
    assert (done.returncode, done.stdout) == (0, "6.0\n")
    assert done.stderr.count("may lack some steps or batches") == 1


def test_a_stall_names_its_batch(observe, write, tmp_path):
    write(
        "train.py",
        """
        import time, torch
        for x in torch.utils.data.DataLoader(range(8), 2):
            time.sleep(100 * (5 in x))
        """,
    )
    assert observe("train.py", options=["--stall", "2"]).returncode == 1
    assert "['seq-4', 'seq-5']" in (tmp_path / "r/crash.txt").read_text()


def test_ranks_share_one_run_and_a_rank_replays_its_own_batches(cli, observe, write, tmp_path):
    write(
        "train.py",
        """
        import torch
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
        torch.distributed.init_process_group("gloo")
        labels = torch.arange(32) % 3
        labels[21] = 8
        data = TensorDataset(torch.randn(32, 2), labels)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)):
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    assert observe(*torchrun, "--nproc-per-node=2", "train.py", env=env).returncode == 1
    assert len(list(tmp_path.rglob("run.json"))) == 1
    assert "['seq-21', 'seq-23']" in (tmp_path / "r/crashes/rank1.txt").read_text()
    assert verdict_of(cli, "--isolate", env=env)[0]["tags"] == ["seq-21"]


BAD_BY_CHANCE = """
    import random, threading, numpy as np, torch
    from rich.console import Console  # It draws as it loads.

    {choice}
    labels = torch.zeros(200, dtype=torch.int64)
    labels[bad] = 7
    print(bad)
    model = torch.nn.Linear(1, 2)
    for x, y in torch.utils.data.DataLoader([*zip(torch.rand(200, 1), labels)], 2):
        torch.nn.functional.cross_entropy(model(x), y).backward()
"""


def test_every_trial_has_the_runs_draws_after_a_librarys_and_from_a_new_generator(
    cli, observe, write
):
    # With a thread, no trial is forked from the running program.
    choice = "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    choice += "; bad = random.randrange(100) + np.random.default_rng().integers(100)"
    bad = observe(write("train.py", BAD_BY_CHANCE.format(choice=choice))).stdout.strip()
    verdict, said = verdict_of(cli, "--isolate")
    assert verdict["tags"] == [f"seq-{bad}"], said


SHUFFLED = """
    import os, random, torch

    labels = [7 * (row % 16 == 0) for row in range(96)]
    random.Random({seed}).shuffle(labels)
    print(*(f"seq-{{row}}" for row, label in enumerate(labels) if label))

    class Rows:
        def __init__(self):
            {keeping}

        def __len__(self):
            return 96

        def __getitem__(self, row):
            return torch.ones(1), labels[row]

    model = torch.nn.Linear(1, 2)
    for x, y in torch.utils.data.DataLoader(Rows(), 48):
        torch.nn.functional.cross_entropy(model(x), y).backward()
"""


@pytest.mark.parametrize(
    ("seed", "keeping", "starts_again"),
    [("0", "self.labels = labels", False), ("0", "pass", True)],
)
def test_a_place_is_blamed_once_it_is_shown_to_hold_the_same_row(
    cli, observe, write, seed, keeping, starts_again
):
    bad = observe(write("train.py", SHUFFLED.format(seed=seed, keeping=keeping))).stdout.split()
    verdict, said = verdict_of(cli, "--isolate")
    assert sorted(verdict["tags"]) == sorted(bad), said
    assert ("Starting the program again" in said) == starts_again


@pytest.mark.parametrize("keeping", ["self.labels = labels", "pass"])
def test_no_place_is_blamed_in_data_that_each_start_shuffles_anew(cli, observe, write, keeping):
    observe(write("train.py", SHUFFLED.format(seed="os.urandom(8)", keeping=keeping)))
    verdict, said = verdict_of(cli, "--isolate")
    assert (verdict["conclusive"], verdict["tags"]) == (False, []), said


def test_data_that_lies_elsewhere_at_each_start_gets_no_tag_blamed(cli, observe, write):
    choice = "import os, time; bad = int(os.getenv('BAD') or time.time_ns() // 1000 % 190)"
    observe(write("train.py", BAD_BY_CHANCE.format(choice=choice)), env={"BAD": "199"})
    verdict, said = verdict_of(cli, "--isolate")
    assert (verdict["verdict"], verdict["tags"]) == ("undecided", []), said
    assert "each time that the program starts" in verdict["message"]
