"""`toolkit audit`. Starting PyTorch is the cost, so one program has several unrelated faults."""

import http.server
import json
import re
import sys
import threading

import pytest

pytest.importorskip("torch")

CLASSIFIER = """
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader

class Points:
    def __init__(self, x, noise):
        self.x, self.noise = x, noise
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        noise = self.noise * torch.randn(2, 8)  # augment
        return self.x[index] + noise, int(self.x[index, 0, 0] > 0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))
        self.frozen, self.unused = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 1)
        self.head = nn.Linear(16, 2)
    def forward(self, x):
        hidden = self.frozen(self.body(x))
        self.aside = self.unused(hidden)
        return self.head(hidden.flatten(1))  # head

torch.manual_seed(0)
x, model = torch.randn(200, 2, 8), Net()
train = DataLoader(Points(x[:160], 0.1), 6, shuffle=True)
valid = DataLoader(Points(x[160:], 0), 10)  # valid
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # schedule
for epoch in range(100):
    model.train()
    for inputs, labels in train:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)  # loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # update
    schedule.step()
    model.eval()
    with torch.no_grad():
        [model(inputs) for inputs, _ in valid]  # evaluate
    torch.save(model.state_dict(), "model.pt")
"""
TEXT = """
import random, torch
from torch import nn
from torch.nn import functional as F

def batch():
    rows = [[*(random.randrange(2, 50) for _ in range(n)), 1] for n in (14, 5, 8, 10)]
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.rnn = nn.GRU(8, 8, batch_first=True)
    def forward(self, tokens):
        return self.out(self.rnn(self.words(tokens))[0])

model = Model()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
while True:
    tokens = batch()
    logits, targets = model(tokens)[:, :-1], tokens[:, 1:]  # call
    F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0).backward()  # loss
    optimizer.step(), optimizer.zero_grad()  # update
"""


@pytest.fixture
def audit(cli, write):
    """Return each finding's rule and the comment on its line, or else that line; and the answer."""

    def audit(text, *edits, command=(sys.executable,), options=(), env=None):
        for old, new in edits:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        lines = write("train.py", text).read_text().splitlines()
        done = cli("audit", "--json", *options, "--", *command, "train.py", env=env)
        assert done.stdout, done.stderr
        answer = json.loads(done.stdout)
        assert done.returncode == bool(answer["findings"])
        assert [one for one in answer["untested"] if "the rule met" in one["reason"]] == []
        places = [lines[int(one["where"].split(":")[1]) - 1] for one in answer["findings"]]
        marks = [line.rpartition("# ")[2].strip() for line in places]
        return [(f["rule"], m) for f, m in zip(answer["findings"], marks, strict=True)], answer

    return audit


def test_a_schedule_is_not_blamed_before_its_fold_has_had_an_epoch(audit):
    program = """
import torch
for fold in range(9):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for x in torch.utils.data.DataLoader(torch.randn(20, 2), 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    schedule.step()
"""
    assert audit(program)[0] == []


def test_a_loop_that_takes_its_batches_with_next_is_not_cut_short(audit):
    program = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches = iter(torch.utils.data.DataLoader(torch.randn(400, 2), 4))
for _ in range(len(batches)):
    model(next(batches)).square().mean().backward()
    optimizer.step()  # update
"""
    assert [mark for _, mark in audit(program)[0]] == ["update"]


def test_a_sound_program_has_no_finding_and_leaves_no_file(audit, tmp_path):
    found, answer = audit(CLASSIFIER)
    assert found == []
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
    held = {
        "updates",
        "gradients",
        "schedules",
        "modes",
        "rows",
        "loss",
        "data",
        "variety",
        "repeat",
    }
    assert {one["rule"] for one in answer["held"]} == held
    assert {"ranks", "resume", "targets"} <= {one["rule"] for one in answer["untested"]}


def test_each_of_several_faults_is_found_at_its_line(audit):
    found, answer = audit(
        CLASSIFIER,
        ("        optimizer.zero_grad()\n", ""),
        ("    schedule.step()\n", ""),
        ("    model.eval()\n", ""),
        ("model(inputs), labels", "model(inputs).softmax(1), labels"),
        ("x[160:], 0", "x[140:], 0"),
        ("torch.randn(2, 8)  #", "torch.tensor(np.random.rand(2, 8)).float()  #"),
        ("self.body(x))", "self.body(x).detach())"),
    )
    assert found == [
        ("updates", "hidden = self.frozen(self.body(x).detach())"),
        ("gradients", "update"),
        ("schedules", "schedule"),
        ("modes", "evaluate"),
        ("loss", "loss"),
        ("data", "valid"),
        ("repeat", "augment"),
    ]
    assert "model.body.0 (Linear) take part" in answer["findings"][0]["message"]
    assert answer["findings"][5]["message"].startswith("20 of the 60 held-out items")


def test_other_faults_are_found_and_a_rule_can_be_turned_off(audit):
    clip = "        nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
    found, answer = audit(
        CLASSIFIER,
        (clip, ""),
        ("# update\n", f"# update\n{clip[:-1]}  # clip\n"),
        ("for epoch in", "model.head = nn.Linear(16, 2)\nfor epoch in"),
        ("    model.train()\n", ""),
        ("hidden.flatten(1)", "hidden.transpose(0, 1).reshape(len(x), -1)"),
        ("        noise =", "        np.random.seed(3), np.random.rand()  # seed\n        noise ="),
        ("x[160:], 0", "255 * x[160:], 0"),
        ("model(inputs), labels", "model(inputs).softmax(1), labels"),
        options=["--ignore", "loss"],
    )
    assert found == [
        ("updates", "head"),
        ("gradients", "clip"),
        ("modes", "loss"),
        ("rows", "head"),
        ("data", "valid"),
        ("variety", "seed"),
    ]
    assert "loss" not in {one["rule"] for one in answer["held"]}


@pytest.mark.parametrize(
    ("edits", "expected", "words"),
    [
        ([], [], ""),
        ([("8, 8, batch_first", "8, 4, bidirectional=True, batch_first")], ["loss"], "model.rnn"),
        ([("tokens[:, 1:]", "tokens[:, :-1]"), (", ignore_index=0", "")], ["loss"] * 2, "to copy"),
        (
            [
                ("[:, :-1], tokens[:, 1:]", "[:, :-2], tokens[:, 2:]"),
                ("    tokens = b", "    random.seed(0)  # seed\n    tokens = b"),
            ],
            ["loss", "seed"],
            "shifted twice.*same batch",
        ),
        (
            [
                ("targets.flatten()", "(targets * (targets != 1)).flatten()"),
                ("Model()", "Model().bfloat16()"),
                ("0.01", "1e-6"),
            ],
            ["update", "loss"],
            "bfloat16.*learn to stop",
        ),
    ],
)
def test_a_language_model_without_a_loader(audit, edits, expected, words):
    found, answer = audit(TEXT, *edits)
    assert [mark for _, mark in found] == expected
    assert re.search(words, json.dumps(answer["findings"]))
    if not edits:
        assert sum(one["rule"] == "targets" for one in answer["held"]) == 4


def test_what_is_harmless_but_not_as_a_law_says_is_not_listed_as_held(audit):
    found, answer = audit(
        CLASSIFIER,
        (", nn.Dropout(0.1)", ""),
        ("    model.train()\n", ""),
        ("torch.manual_seed(0)\n", ""),
        ("Points(x[160:], 0)", "Points(x[159:], 0)"),
        ("zero_grad()", "zero_grad() if epoch or not optimizer.state else None"),
        ("in train:", "in itertools.islice(train, 6 if epoch else 2):"),
        ("import numpy", "import itertools, numpy"),
        options=["--ignore=updates"],
    )
    assert found == []
    reasons = {one["message"]: one["reason"] for one in answer["untested"]}
    assert "Net is trained in evaluation mode" in reasons["Training is in training mode"]
    assert reasons["No gradient is used twice"] == "one was, but in a single update"
    assert reasons["Held-out items are not in the training set"].startswith("1 of them")


def test_pooling_over_padding_and_a_loss_that_broadcasts(audit):
    found, answer = audit(
        TEXT,
        ("self.words(tokens))[0])", "self.words(tokens))[0].mean(1))[:, :1]"),
        ("model(tokens)[:, :-1], tokens[:, 1:]", "model(tokens), tokens[:, 0].float()"),
        (
            "F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)",
            "((logits - targets).abs().mean() + F.kl_div(logits.sigmoid(), logits.exp()))",
        ),
    )
    assert found == [("rows", "call"), ("loss", "loss"), ("loss", "loss")]
    assert answer["findings"][2]["message"].startswith("kl_div expects logarithms")


def test_ranks_that_part_and_share_their_data(audit):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    found, answer = audit(
        """
        import torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(torch.randn(64, 4), 4, shuffle=True):  # loader
            optimizer.zero_grad(), model(x).square().mean().backward()
            if torch.distributed.get_rank() == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # clip
            optimizer.step()
        """,
        command=[sys.executable, *torchrun, "--nproc-per-node=2"],
        options=["--ignore=repeat"],
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert found == [("ranks", "clip"), ("ranks", "loader")]
    assert answer["extent"].endswith("on 2 ranks")


def test_under_lightning_the_evaluation_is_reached(audit):
    pytest.importorskip("lightning")
    found, _ = audit(
        """
        import lightning, torch
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 1)
            def training_step(self, x, _):
                return self.layer(x).square().mean()
            validation_step = training_step
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        x = torch.randn(4000, 8)
        valid = DataLoader(x[2000:], 8)  # valid
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=50)
        trainer.fit(Model(), DataLoader(x[:3000], 8), valid)
        """
    )
    assert found == [("data", "valid")]


CONFIG = """
import numpy as np
from toolkit import params, runs
from toolkit.datasets import Loader, MapDataset

def train(is_watched: bool = True):
    run, weights = runs.current(), np.zeros(4)
    data = [{"x": np.full(4, n, "f")} for n in range(16)]
    loader = Loader(MapDataset(data, seq_ordering="random"), batch_size=2)
    if is_watched and run.last_checkpoint:
        weights = np.load(run.last_checkpoint / "w.npy")
    while loader.epoch <= 100:
        for batch in loader:
            weights += 0.1 * (batch["x"].mean(0) - weights)
            run.log(loss=np.square(weights - 8).mean())
        with run.checkpoint() as folder:
            np.save(folder / "w.npy", weights)

def config():
    return params.of(train)
"""


def test_a_numpy_config_is_repeated_and_resumed(cli, write, tmp_path):
    write("job.py", CONFIG)
    sound = json.loads(cli("audit", "job.py", "--json").stdout)
    assert sound["findings"] == []
    assert {"repeat", "resume", "variety"} <= {one["rule"] for one in sound["held"]}
    faulty = cli("audit", "job.py", "is_watched=false")
    assert (faulty.returncode, "job.py:15: [resume]" in faulty.stdout) == (1, True), faulty.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", sys.executable, "-c", "pass"], "has seen no step of a training"),
        (["--", sys.executable, "-c", "1 / 0"], "ZeroDivisionError"),
        (["--budget=0.1", "--", sys.executable, "-c", "while 1: pass"], "--budget SECONDS"),
        (["--ignore=row", "--", sys.executable], "no rule 'row'"),
        (["--", "./srun", "python"], "srun ... toolkit audit"),
    ],
)
def test_what_cannot_be_audited_is_no_pass(cli, write, words, message):
    write("srun", "#!/bin/sh\n").chmod(0o755)
    done = cli("audit", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_program_can_read_from_a_server_but_sends_it_nothing(cli):
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.command} {self.path}")
            self.send_response(204), self.end_headers()

        do_POST = do_PUT = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        calls = f"""import contextlib, http.client, itertools
for method, path in itertools.product(("GET", "POST", "PUT"), ("/tokenizer.json", "/token")):
    with contextlib.suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", {server.server_port})
        connection.request(method, path), connection.getresponse()"""
        try:
            cli("audit", "--", sys.executable, "-c", calls)
        finally:
            server.shutdown()
    assert heard == ["GET /tokenizer.json", "GET /token", "POST /token"]


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_live_run_tells_once_of_the_faults_that_cost_nothing(cli, write, is_faulty):
    text = CLASSIFIER.replace("range(100)", "range(1)")
    if is_faulty:
        text = text.replace("optimizer.zero_grad()", "pass")
        text = text.replace("for epoch in", "model.head = nn.Linear(16, 2)\nfor epoch in")
    done = cli("run", "--dir", "r", "--", sys.executable, write("train.py", text))
    assert done.returncode == 0
    report = cli("report", "r").stdout
    for words in ("Gradients are never cleared", "No optimizer has head.weight"):
        assert (done.stderr.count(words), report.count(words)) == (is_faulty, is_faulty)


@pytest.mark.parametrize("scored", ["(train_set, test_set)", "()"])
def test_a_test_set_that_is_wholly_in_the_training_set_is_found_by_its_name(cli, write, scored):
    program = """
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        x, model = torch.randn(64, 8), torch.nn.Linear(8, 1)
        train_set, test_set = TensorDataset(x), TensorDataset(x[:16])
        for (rows,) in DataLoader(train_set, 8, shuffle=True):
            model.zero_grad()
            model(rows).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        model.eval()
        for dataset in (train_set, test_set):
            with torch.no_grad():
                [model(rows) for (rows,) in DataLoader(dataset, 8)]
    """
    script = write("t.py", program.replace("(train_set, test_set)", scored))
    found = json.loads(cli("audit", "--json", "--", "python", script).stdout)
    assert [one["message"][:12] for one in found["findings"]] == ["16 of the 16"]
