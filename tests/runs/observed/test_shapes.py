"""Programs under `toolkit run --` that are not one loop in the main thread, or end oddly."""

import json
import re
import sys
import textwrap

import pytest

pytest.importorskip("torch")

HEAD = """
import os, sys, threading, torch
from torch.utils.data import DataLoader, Subset, TensorDataset

def data(bad=None):
    labels = torch.arange(48) % 3
    if bad is not None:
        labels[bad] = 7
    return TensorDataset(torch.arange(48.0)[:, None] / 48, labels)

def train(dataset):
    model, seen = torch.nn.Linear(1, 3), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in DataLoader(dataset, 4, shuffle=True):
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        seen += (x[:, 0] * 48).round().int().tolist()
    print(sorted(seen), flush=True)
"""


@pytest.fixture
def observe(cli, write):
    def observe(program):
        write("train.py", HEAD + textwrap.dedent(program))
        return cli("run", "--dir", "r", "--", sys.executable, "train.py")

    return observe


@pytest.fixture
def statuses(cli):
    return lambda: [run["status"] for run in json.loads(cli("runs", ".", "--json").stdout)]


def guilty(cli):
    return json.loads(cli("replay", "r", "--isolate", "--json").stdout)["tags"]


def test_an_item_is_found_in_its_fold_and_left_out_of_the_later_ones(observe, cli):
    observe(
        """
        torch.manual_seed(18)  # It is in the fold's first batch, so no stand-in has been tried.
        whole = data(bad=5)
        for fold in range(3):
            kept = [i for i in range(48) if i // 16 != fold]
            train(Subset(whole, kept[::-1] if fold == 2 else kept))
        """
    )
    assert guilty(cli) == ["seq-5"]
    folds = list(map(json.loads, cli("resume", "r", "--skip=seq-5").stdout.splitlines()))
    assert folds == [[i for i in range(48) if i // 16 != fold and i != 5] for fold in range(3)]


def test_loaders_from_one_line_are_one_only_over_the_same_data(observe, tmp_path):
    pytest.importorskip("pandas")
    done = observe(
        """
        import numpy as np, pandas as pd

        class Own:
            def __init__(self, **held):
                vars(self).update(held)

            def __len__(self):
                return 600

            def __getitem__(self, index):
                return index

        numbers = lambda start: np.arange(start, start + 600)
        kinds = [
            lambda n, epoch: TensorDataset(torch.tensor(numbers(n))),
            lambda n, epoch: Subset(range(900), numbers(n)),
            lambda n, epoch: [{"x": x} for x in numbers(n)],
            lambda n, epoch: Own(files=[f"{x}.png" for x in numbers(n)], epoch=epoch),
            lambda n, epoch: Own(table=pd.DataFrame({"x": numbers(n)})),
            lambda n, epoch: Own(path=f"shard{n}.bin"),
            lambda n, epoch: Own(shard=n),
            lambda n, epoch: Own(values=torch.zeros(3, device="meta"), shard=n),
        ]
        for make in kinds:
            for epoch, n in enumerate([0, 9, 0, 9]):
                list(DataLoader(make(n + 10 * kinds.index(make), epoch), 600))
        """
    )
    assert "warning" not in done.stderr
    orders = sorted((tmp_path / "r/.state/orders").glob("*/rank0"))
    assert [len(list(folder.iterdir())) for folder in orders] == [2] * 16


def test_data_that_is_new_each_time_makes_a_bounded_number_of_loaders(observe, tmp_path):
    observe("for size in range(30): list(DataLoader(torch.rand(4 + size // 2), 4))")
    assert len(list((tmp_path / "r/.state/orders").iterdir())) == 17


SHARDS = """
model = torch.nn.Linear(1, 3)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
for shard in range(COUNT):
    numbers = range(shard * 8, shard * 8 + 8)
    rows = [{KEY: n, "x": torch.tensor([1.0 * n]), "y": 7 if n == BAD else n % 3} for n in numbers]
    for batch in DataLoader(rows, 2, shuffle=True):
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
        print(*batch[KEY].tolist())
"""


@pytest.mark.parametrize(("key", "count"), [("number", 22), ("id", 6)])
def test_shards_that_share_a_loader_keep_their_items_apart(key, count, observe, cli):
    bad = 8 * (count - 2) + 5
    batches = observe(f"KEY, COUNT, BAD = {key!r}, {count}, {bad}" + SHARDS).stdout.splitlines()
    step = 4 * (count - 3) + 2
    shown = cli("data", "show", "r", f"--step={step}").stdout
    assert re.findall(rf"^ +{key}\b.* (\d+)$", shown, re.M) == batches[step - 1].split()
    (tag,) = guilty(cli)
    assert re.fullmatch(r"\w+/seq-5" if key == "number" else str(bad), tag)
    assert re.search(r"^ +y\b.* 7$", cli("data", "show", "r", f"--tag={tag}").stdout, re.M)
    trained = cli("resume", "r", f"--skip={tag}").stdout.split()
    assert sorted(map(int, trained)) == [n for n in range(8 * count) if n != bad]


def test_a_skip_stays_with_its_fold_if_the_resume_passes_over_finished_ones(observe, cli):
    observe(
        """
        for fold in range(4):
            if not os.path.exists(f"fold{fold}.done"):
                dataset = data(bad=5 if fold == 1 else None)
                dataset.tensors[0].add_(fold)
                train(dataset)
                open(f"fold{fold}.done", "w").close()
        """
    )
    folds = map(json.loads, cli("resume", "r", "--skip=loader#2:seq-5").stdout.splitlines())
    assert [n for fold in folds for n in fold] == [n for n in range(48, 192) if n != 53]


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=train, args=[data(9)]).start()",
        "from concurrent.futures import ThreadPoolExecutor\n"
        "ThreadPoolExecutor().submit(train, data(9)).result()",
    ],
)
def test_a_failure_of_the_thread_that_trains_is_the_runs(start, observe, statuses, tmp_path):
    assert "toolkit replay r --isolate" in observe(start).stderr
    assert statuses() == ["crashed"]
    assert re.search(r"tags = \[.*'seq-9'", (tmp_path / "r/crash.txt").read_text())


def test_a_failure_of_another_thread_is_not(observe, statuses):
    observe("train(data())\nthreading.Thread(target=lambda: 1 / 0).start()")
    assert statuses() == ["done"]


@pytest.mark.parametrize(
    ("bad", "code", "status"), [(None, 0, "done"), (9, 3, "crashed")], ids=["done", "crashed"]
)
def test_a_hard_exit_is_an_end(bad, code, status, observe, statuses):
    done = observe(
        f"try:\n    train(data({bad}))\nexcept IndexError:\n    os._exit(3)\nos._exit(0)"
    )
    assert (done.returncode, statuses()) == (code, [status])


def test_a_program_that_starts_itself_again_is_one_run(observe, cli, statuses):
    observe(
        """
        if "AGAIN" not in os.environ:
            os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "AGAIN": "1"})
        train(data(9))
        """
    )
    assert statuses() == ["crashed"]
    assert cli("resume", "r", "--skip=seq-9").returncode == 0
    assert statuses() == ["done"]


@pytest.mark.parametrize(
    "start",
    [
        "import multiprocessing\nmultiprocessing.get_context('fork').Pool(1).map(train, [data()])",
        "import joblib\njoblib.Parallel(2)([joblib.delayed(train)(data())])",
    ],
    ids=["fork", "joblib"],
)
def test_a_pools_worker_that_trains_says_so_and_makes_no_run(start, observe, statuses):
    pytest.importorskip("joblib")
    assert observe(start).stderr.count("are not recorded") == 1
    assert statuses() == ["done"]


RESUMING = """
os.makedirs("out")
model = torch.nn.Linear(1, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
dataset = data()
dataset.tensors[0][9] = torch.nan
for epoch in range(torch.load("last.pt") if os.path.exists("last.pt") else 0, 2):
    for x, y in DataLoader(dataset, 4):
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.save(epoch + 1, "draft.pt")
    os.replace("draft.pt", "last.pt")
    with open("out/log.txt", "a") as log:
        print(epoch, file=log)
"""


@pytest.mark.parametrize("more", [{}, {"TOOLKIT_CONFINEMENT": "redirect"}], ids=str)
def test_a_replay_does_not_find_what_the_run_has_made_and_leaves_it(more, observe, cli, tmp_path):
    observe(RESUMING)
    checkpoint = (tmp_path / "last.pt").read_bytes()
    done = cli("replay", "r", "--isolate", "--json", env=more)
    assert json.loads(done.stdout)["tags"] == ["seq-9"], done.stderr
    assert (tmp_path / "last.pt").read_bytes() == checkpoint
    assert (tmp_path / "out/log.txt").read_text() == "0\n1\n"


def test_a_replay_names_a_checkpoint_that_the_run_began_at_and_replaced(observe, cli, tmp_path):
    sys.modules["torch"].save(0, tmp_path / "last.pt")
    observe(RESUMING)
    assert re.search(r"begin with the later \S+last.pt", cli("replay", "r").stderr)


def test_a_replay_finds_the_runs_caches(observe, cli):
    observe(
        """
        if not os.path.exists("cache"):
            print("building")
            os.mkdir("cache")
            torch.save(torch.zeros(1 << 19), "cache/tokens.pt")
            torch.save(3, "sizes.pt")
        torch.load("sizes.pt")
        train(data(47))
        """
    )
    done = cli("replay", "r")
    assert "The same failure came back" in done.stderr + done.stdout
    assert "building" not in done.stderr + done.stdout


@pytest.mark.parametrize(("wrapper", "fact"), [("ahead", "tags_if_prefetched"), ("same", "tags")])
def test_a_report_has_the_batch_that_a_prefetcher_held_back(wrapper, fact, observe, tmp_path):
    observe(
        f"""
        import itertools
        ahead = lambda loader: (held for held, _ in itertools.pairwise(loader))
        same = lambda loader: (batch for batch in loader)
        model = torch.nn.Linear(1, 3)
        for x, y in {wrapper}(DataLoader(data(21), 2)):
            torch.nn.functional.cross_entropy(model(x), y).backward()
        """
    )
    facts = re.findall(r"(tags\w*) = (\[.*?\])", (tmp_path / "r/crash.txt").read_text())
    assert facts[-1] == (fact, "['seq-20', 'seq-21']")


def test_an_exit_with_a_failure_is_reported_at_the_programs_line(observe, tmp_path):
    done = observe(
        """
        def check(labels):
            if labels.max() > 2:
                sys.exit(4)

        for x, y in DataLoader(data(9), 2):
            check(y)
        """
    )
    report = (tmp_path / "r/crash.txt").read_text()
    assert (done.returncode, "_lifetime.py" in report) == (4, False)
    assert "sys.exit(4)" in report
    assert "['seq-8', 'seq-9']" in report


def test_of_two_jumps_of_the_rate_the_harmful_one_is_named(observe, cli):
    observe(
        """
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for rate in (0.001, 0.01, 1e20):
            optimizer.param_groups[0]["lr"] = rate
            for x, _ in DataLoader(data(), 4):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
        """
    )
    done = cli("replay", "r", "--isolate")
    assert "jumped from 0.01 to 1e+20 after step 24" in done.stdout + done.stderr


def test_a_skipped_item_is_followed_through_a_list_that_each_epoch_shuffles(observe, cli):
    observe(
        """
        import random
        items = list(data(bad=5))
        for epoch in range(3):
            train(items)
            random.Random(epoch).shuffle(items)
        """
    )
    epochs = list(map(json.loads, cli("resume", "r", "--skip=seq-5").stdout.splitlines()))
    assert epochs == [[i for i in range(48) if i != 5]] * 3


def test_a_graph_from_a_dataset_that_reads_only_batches_is_shown(observe, cli):
    observe(
        """
        class Graph:
            def __init__(self, number):
                self.parts = {"nodes": torch.full([3], number), "ragged": [[1], Graph]}

            keys = lambda self: self.parts.keys()
            to_dict = lambda self: self.parts

        class Graphs(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitems__ = lambda self, numbers: list(map(Graph, numbers))

        list(DataLoader(Graphs(), 2, collate_fn=len))
        """
    )
    assert "nodes: int64[3] 2 2 2" in cli("data", "show", "r", "--tag=seq-2").stdout


@pytest.mark.parametrize(
    ("change", "tag"),
    [
        ("rows.ids = list(range(8 * epoch, 8 * epoch + 8))", r"\w+/seq-5"),
        ("rows.size += 8", "seq-29"),
    ],
    ids=["other items", "more items"],
)
def test_a_dataset_that_changes_between_epochs_keeps_its_items_apart(change, tag, observe, cli):
    program = f"""
        class Rows:
            whole, ids, size = data(bad=29), range(48), {8 * ("ids" in change)}
            __len__ = lambda self: self.size
            __getitem__ = lambda self, index: self.whole[self.ids[index]]

        model, rows = torch.nn.Linear(1, 3), Rows()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader, held_out = DataLoader(rows, 2), DataLoader(torch.ones(60))
        for epoch in range(5):
            {change}
            for x, y in loader:
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                print(*(x[:, 0] * 48).round().int().tolist())
            list(held_out)
        """
    observe(program)
    (found,) = guilty(cli)
    assert re.fullmatch(tag, found)
    trained = map(int, cli("resume", "r", f"--skip={found}").stdout.split())
    assert set(range(40)).difference(trained) == {29}


def test_a_sequence_is_shown_with_the_file_that_it_is_read_from(observe, cli, write):
    for name, text in {"index": "c b a", "a.txt": "1", "b.txt": "2", "c.txt": "three"}.items():
        write(name, text)
    observe(
        """
        import functools
        names = functools.cache(lambda: open("index").read().split())

        class Numbers:
            files = ["a.txt", "b.txt", "c.txt"]
            __len__ = lambda self: 3
            __getitem__ = lambda self, index: int(open(f"{names()[index]}.txt").read())

        list(DataLoader(Numbers(), 3))
        """
    )
    shown = cli("data", "show", "r", "--tag=seq-0").stdout
    assert "Sequence 'seq-0'\n  in c.txt\n  cannot be read: ValueError" in shown


def test_a_skipped_tasks_loader_does_not_hand_its_name_on(observe, cli):
    observe(
        """
        whole = data(bad=21)
        for task in DataLoader(range(3)):
            train(Subset(whole, range(16 * int(task), 16 * int(task) + 16)))
        """
    )
    done = cli("resume", "r", "--skip=loader#1:seq-1", "--skip=loader#3:seq-5")
    tasks = map(json.loads, done.stdout.splitlines())
    assert {n for task in tasks for n in task} == {*range(16), *range(32, 48)}
