import ast
import contextlib
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from toolkit import runs

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


class Crash(Exception):
    pass


class Noisy(data.Dataset):
    """Item `i` is `i` plus a little from each global generator. It notes what it reads."""

    def __init__(self, size=22, notes=None):
        self.size, self.notes = size, notes

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.notes:
            with open(self.notes, "a") as file:
                print(index, file=file)
        return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 4


class OwnNoise(data.Dataset):
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index + self.rng.random() / 2


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        own = range(info.id, 22, info.num_workers) if info else range(22)
        return (Noisy()[index] for index in random.sample(own, len(own)))


class OwnGenerator(data.Sampler):
    def __init__(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return 22

    def __iter__(self):
        return iter(self.rng.permutation(22))


class Buckets:
    """A batch sampler without a length."""

    def __iter__(self):
        order = random.sample(range(22), 22)
        return (order[start : start + 4] for start in range(0, 22, 4))


LOADERS = {
    "shuffled": lambda: data.DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: data.DataLoader(Noisy(), 4, True, num_workers=1, persistent_workers=True),
    "generator": lambda: data.DataLoader(
        Noisy(), 4, True, generator=torch.Generator().manual_seed(3)
    ),
    "own noise": lambda: data.DataLoader(data.Subset(OwnNoise(), range(22)), 4, True),
    "own noise in a worker": lambda: data.DataLoader(OwnNoise(), 4, True, num_workers=1),
    "own sampler": lambda: data.DataLoader(Noisy(), 4, sampler=OwnGenerator(5)),
    "no length": lambda: data.DataLoader(Noisy(), batch_sampler=Buckets()),
    "distributed": lambda: data.DataLoader(
        Noisy(), 4, sampler=data.DistributedSampler(Noisy(), 1, 0)
    ),
    "stream": lambda: data.DataLoader(NoisyStream(), 4),
    "stream with workers": lambda: data.DataLoader(NoisyStream(), 4, num_workers=2),
}


def train(folder, make, crash_at=None, *, every=2, peeks=False, remakes=False, prepare=None):
    """Return the epoch, the batch and a draw for each step. Three epochs have six steps each."""
    seen = []
    with runs.start({}, dir=folder, resume=True) as run:
        loader = (prepare or (lambda attach, loader: attach(loader)))(run.attach, make())
        if peeks:
            next(iter(loader))
        first = int((run.last_checkpoint / "epoch").read_text()) if run.last_checkpoint else 0
        for epoch in range(first, 3):
            if isinstance(loader.sampler, data.DistributedSampler):
                loader.sampler.set_epoch(epoch)
            for batch in run.attach(make()) if remakes else loader:
                if run.step == crash_at:
                    raise Crash
                seen.append((epoch, batch.tolist(), torch.rand(()).item()))
                run.log(loss=1)
                if run.step % every == 0:
                    with run.checkpoint() as files:
                        (files / "epoch").write_text(str(epoch))
    return seen


def resumed(folder, make, crash_at, **options):
    with pytest.raises(Crash):
        train(folder, make, crash_at, **options)
    return train(folder, make, **options)


def orders(seen):
    return [[int(x) for e, batch, _ in seen if e == epoch for x in batch] for epoch in range(3)]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("crash_at", [7, 9], ids=["at an epoch's end", "in mid-epoch"])
def test_a_resume_has_the_order_and_the_draws_of_an_undisturbed_run(tmp_path, kind, crash_at):
    make = LOADERS[kind]
    whole = train(tmp_path / "whole", make)
    assert all(sorted(order) == list(range(22)) for order in orders(whole))
    assert len({tuple(order) for order in orders(whole)}) == 3
    assert resumed(tmp_path / "cut", make, crash_at) == whole[crash_at - 1 :]


def test_a_datasets_own_seed_still_chooses_its_draws(tmp_path):
    first, again, other = (
        train(tmp_path / str(number), lambda seed=seed: data.DataLoader(OwnNoise(seed), 4))
        for number, seed in enumerate([1, 1, 2])
    )
    assert first == again != other
    assert first[0][1] != first[6][1]


def test_persistent_workers_do_not_outlive_a_crash(tmp_path):
    before = set(multiprocessing.active_children())
    with pytest.raises(Crash):
        train(tmp_path / "run", LOADERS["persistent"], 3)
    assert set(multiprocessing.active_children()) <= before


def test_a_sampler_that_is_seeded_by_chance_still_gives_each_item_once(tmp_path):
    notes = tmp_path / "read"
    make = lambda: data.DataLoader(Noisy(notes=notes), 4, sampler=OwnGenerator())  # noqa: E731
    with pytest.raises(Crash):
        train(tmp_path / "run", make, 2)
    before = notes.read_text().split()[:8]
    notes.unlink()
    train(tmp_path / "run", make)
    after = notes.read_text().split()[8:]  # The first batches are read again, to compare them.
    assert len(after) == 14 + 2 * 22
    assert sorted(map(int, before + after[:14])) == list(range(22))


@pytest.mark.parametrize("habit", ["peeks", "remakes"])
@pytest.mark.parametrize("crash_at", [7, 9])
def test_a_resume_is_exact_for_a_program_that(tmp_path, habit, crash_at):
    make, options = LOADERS["shuffled"], {habit: True}
    whole = train(tmp_path / "whole", make, **options)
    assert len({tuple(order) for order in orders(whole)}) == 3
    assert resumed(tmp_path / "cut", make, crash_at, **options) == whole[crash_at - 1 :]


def test_a_resume_at_the_end_of_a_zip_ends_the_longer_loaders_epoch_too(tmp_path):
    def epochs(run):
        shorter, longer = (run.attach(data.DataLoader(range(size))) for size in (2, 3))
        iter(longer)  # This alone uses up nothing.
        for _ in range(2):
            yield from (int(item) for _, item in zip(shorter, longer, strict=False))

    for taken, rest in ((1, [1, 0, 1]), (2, [0, 1])):
        with runs.start({}, dir=tmp_path / str(taken)) as run:
            items = epochs(run)
            assert [next(items) for _ in range(taken)] == [0, 1][:taken]
            with run.checkpoint():
                pass
        with runs.start({}, dir=tmp_path / str(taken), resume=True) as run:
            assert list(epochs(run)) == rest


def test_the_number_of_workers_changes_nothing(tmp_path):
    assert train(tmp_path / "a", LOADERS["shuffled"]) == train(tmp_path / "b", LOADERS["workers"])


def test_the_users_seed_chooses_the_order_and_two_loaders_differ(tmp_path):
    def first_epochs(seed):
        with runs.start({}, dir=tmp_path / f"{seed}-{time.time_ns()}") as run:
            torch.manual_seed(seed)
            loaders = [run.attach(data.DataLoader(range(20), 20, shuffle=True)) for _ in "ab"]
            return [next(iter(loader)).tolist() for loader in loaders]

    one, other = first_epochs(1)
    assert one != other
    assert first_epochs(1) == [one, other] != first_epochs(2)


@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerate_prepares_it_before_or_after(tmp_path, order):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)

    def prepare(attach, loader):
        first, second = (accelerator.prepare, attach)[:: 1 if order == "before" else -1]
        return second(first(loader))

    make = LOADERS["shuffled"]
    whole = train(tmp_path / "whole", make, prepare=prepare)
    assert resumed(tmp_path / "cut", make, 9, prepare=prepare) == whole[8:]
    with runs.start({}, dir=tmp_path / "ends") as run:
        for make in LOADERS["shuffled"], LOADERS["stream"]:
            ends = [
                accelerator.gradient_state.end_of_dataloader for _ in prepare(run.attach, make())
            ]
            assert ends == [False] * 5 + [True]


def test_it_gives_what_the_loader_gives(tmp_path):
    table = torch.arange(10) * 2
    lists = data.BatchSampler(range(10), 4, drop_last=False)
    loaders = [
        data.DataLoader(table, 3, drop_last=True, collate_fn=sum),
        data.DataLoader(table, batch_size=None),
        data.DataLoader(table, batch_size=None, sampler=lists),
        data.DataLoader(data.Subset(table, [7, 1, 3]), 2),
        data.DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a"]),
        data.DataLoader([], 2),
    ]
    with runs.start({}, dir=tmp_path / "run") as run:
        for loader in loaders:
            attached = run.attach(loader)
            assert [batch.tolist() for batch in attached] == [batch.tolist() for batch in loader]
            assert len(attached) == len(iter(attached)) == len(loader)
            assert isinstance(attached, data.DataLoader)
            assert attached.dataset is loader.dataset


def test_a_workers_init_function_is_given_the_users_dataset(tmp_path):
    class Opened(data.Dataset):
        def __getitem__(self, index):
            return self.handle

    def set_up(number):
        data.get_worker_info().dataset.handle = 10 + number

    loader = data.DataLoader(Opened(), sampler=range(2), num_workers=2, worker_init_fn=set_up)
    with runs.start({}, dir=tmp_path / "run") as run:
        assert [int(batch) for batch in run.attach(loader)] == [10, 11]


def test_a_worker_outlives_a_request_to_stop_that_is_not_from_its_parent(tmp_path):
    class Signalled(Noisy):
        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGTERM)
            return index

    with runs.start({}, dir=tmp_path / "run") as run:
        assert len(list(run.attach(data.DataLoader(Signalled(), 4, num_workers=1)))) == 6


def test_another_batch_size_goes_on_at_the_same_item_and_other_data_is_refused(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path / "run", lambda: data.DataLoader(Noisy(24), 4), 2)
    with pytest.raises(ValueError, match="had 24 items, and has 30"):
        train(tmp_path / "run", lambda: data.DataLoader(Noisy(30), 4))
    seen = train(tmp_path / "run", lambda: data.DataLoader(Noisy(24), 5))
    assert [len(batch) for _, batch, _ in seen[:4]] == [5, 5, 5, 1]
    assert orders(seen)[0] == list(range(8, 24))


def test_a_resume_reads_the_first_version_of_the_state_and_the_order(tmp_path):
    sample, run = Path(__file__).with_name("samples") / "dataloader-v1", tmp_path / "run"
    with pytest.raises(Crash):
        train(run, LOADERS["shuffled"], 2)
    for name in ("1.npz", "seed.json"):
        shutil.copyfile(sample / name, next(run.rglob(name)))
    (file,) = run.rglob(".toolkit.json")
    saved = json.loads(file.read_text())
    saved["progress"]["loaders"]["loader#1"] = json.loads((sample / "state.json").read_text())
    file.write_text(json.dumps(saved))
    assert orders(train(run, LOADERS["shuffled"]))[0] == list(range(9, -1, -1))


def test_a_loader_that_iterates_in_its_own_way_is_refused(tmp_path):
    class Twice(data.DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with (
        runs.start({}, dir=tmp_path / "run") as run,
        pytest.raises(TypeError, match="Twice iterates"),
    ):
        run.attach(Twice(range(4)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_report_has_the_batch_and_the_item_that_could_not_be_read(tmp_path, workers):
    class Broken(Noisy):
        def __getitems__(self, indices):
            return [1 / (index - 9) for index in indices]

    with pytest.raises(ZeroDivisionError) as caught, runs.start({}, dir=tmp_path / "run") as run:
        list(run.attach(data.DataLoader(Broken(), 4, num_workers=workers)))
    assert "While reading the sequence 'seq-9'" in caught.value.__notes__
    report = next((tmp_path / "run").rglob("crash*.txt")).read_text()
    assert "['seq-8', 'seq-9', 'seq-10', 'seq-11']" in report


def test_a_report_has_the_batch_of_a_worker_that_died_and_not_the_loops(tmp_path):
    class Fatal(Noisy):
        def __getitem__(self, index):
            while index == 9 and not (tmp_path / "in the loop").exists():
                time.sleep(0.01)
            return os.kill(os.getpid(), signal.SIGKILL) if index == 9 else index

    def loop(run):
        for _ in run.attach(data.DataLoader(Fatal(), 4, num_workers=2)):
            (tmp_path / "in the loop").touch()
            time.sleep(60)

    with pytest.raises(RuntimeError, match="worker"), runs.start({}, dir=tmp_path / "run") as run:
        loop(run)
    tags = ["seq-8", "seq-9", "seq-10", "seq-11"]
    assert f"batch = 2, tags = {tags}" in (tmp_path / "run/crash.txt").read_text()
    position = (tmp_path / "run/.state/positions/rank0.json").read_text()
    assert "fetching" in position
    assert "seq-9" in position


@pytest.mark.parametrize("dataset", [Noisy, NoisyStream])
def test_with_drop_last_a_batch_stays_full_without_a_skipped_item(tmp_path, dataset):
    def batches(run):
        return [
            batch.int().tolist()
            for batch in run.attach(data.DataLoader(dataset(), 4, drop_last=True))
        ]

    with runs.start({}, dir=tmp_path / "run") as run:
        before = batches(run)
    file = tmp_path / "run/run.json"
    skipped = {"loader#1": ["seq-5", "seq-6"]}
    file.write_text(json.dumps({**json.loads(file.read_text()), "skipped": skipped}))
    with runs.start({}, dir=tmp_path / "run", resume=True) as run:
        after = batches(run)
    assert after == [before[0], before[1][::3] + before[0][:2], *before[2:]]


EXPERIMENT = """
    import os, torch
    from torch.utils import data
    from toolkit import params, runs

    class Items(data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {"x": torch.rand(2), "y": 7 if index == 29 else index % 3}

    class Stream(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return (Items()[index] for index in range(info.id, 40, info.num_workers))

    def train(kind: str):
        run, items = runs.current(), Items()
        if kind == "stream":
            loader = data.DataLoader(Stream(), 4, num_workers=2)
        else:
            ranks, rank = int(os.getenv("WORLD_SIZE", 1)), int(os.getenv("RANK", 0))
            part = data.Subset(items, range(40))
            sampler = data.DistributedSampler(part, ranks, rank)
            loader = data.DataLoader(part, 4, sampler=sampler, num_workers=1)
        for batch in run.attach(loader):
            loss = torch.nn.functional.cross_entropy(batch["x"].repeat(1, 2), batch["y"])
            run.log(loss=loss, rows=len(batch["y"]))

    def config():
        return params.of(train, kind="indexed")
"""


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_replay_names_the_item_and_a_resume_goes_on_without_it(tmp_path, write, cli, kind):
    assert cli("run", write("e.py", EXPERIMENT), f"kind={kind}", "--dir", "r").returncode == 1
    lines = (tmp_path / "r/metrics.jsonl").read_text().splitlines()
    replay = cli("replay", "r", "--isolate").stdout
    assert shlex.split(replay.splitlines()[-1]) == ["seq-29"], replay
    assert "values 7 (others: 0 to" in replay
    assert kind == "stream" or "item 29 of the whole Items" in replay
    assert cli("resume", "r", "--skip", "seq-29").returncode == 0
    after = (tmp_path / "r/metrics.jsonl").read_text().splitlines()
    assert [x.split('"_time"')[0] for x in after[: len(lines)]] == [
        x.split('"_time"')[0] for x in lines
    ]
    assert sum(json.loads(line)["rows"] for line in after) == 39


def test_a_streams_item_that_cannot_be_read_gets_no_verdict(write, cli):
    unreadable = EXPERIMENT.replace("7 if index == 29", "1 / 0 if index == 29")
    cli("run", write("e.py", unreadable), "kind=stream", "--dir", "r")
    found = json.loads(cli("replay", "r", "--isolate", "--json").stdout)
    assert (found["verdict"], found["tags"]) == ("unseen", [])


def test_a_replay_has_the_batches_of_the_rank_that_failed(write, torchrun, cli):
    bad_on_rank_1 = next(iter(data.DistributedSampler(range(40), 2, 1)))
    config = write("e.py", EXPERIMENT.replace("29", str(bad_on_rank_1)))
    assert torchrun("-m", "toolkit", "run", config, "--dir", "r").returncode != 0
    replay = cli("replay", "r", "--isolate").stdout
    assert "on rank 1" in replay
    assert replay.splitlines()[-1] == f"seq-{bad_on_rank_1}", replay


def test_an_earlier_runs_iteration_that_is_collected_late_takes_no_state(tmp_path):
    def attached(run):
        return run.attach(torch.utils.data.DataLoader(range(4)))

    with runs.start({}, dir=tmp_path / "run") as run:
        left_open = iter(attached(run))
        next(left_open)
        with run.checkpoint():
            pass
    with runs.start({}, dir=tmp_path / "run", resume=True) as run:
        del left_open
        assert [int(item) for item in attached(run)] == [1, 2, 3]


def rows(ids):
    return [{"id": name, "x": number} for number, name in enumerate(ids)]


def hugging_face(ids):
    return pytest.importorskip("datasets").Dataset.from_list(rows(ids))


def numbers(items):
    return [item["x"] for item in items]


def with_skips(folder, dataset, *tags):
    """Return the batches of a run, or of its resume without `tags`."""
    if tags:
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps({**record, "skipped": {"loader#1": tags}}))
    with runs.start({}, dir=folder, resume=True) as run:
        return list(run.attach(data.DataLoader(dataset, 4, collate_fn=numbers)))


def reported_tags(folder, dataset, before_each_epoch=lambda: None):
    """Return the tags that a crash in the second epoch's first batch is reported with."""

    def loop(loader):
        list(loader)
        before_each_epoch()
        for _ in loader:
            raise Crash

    with pytest.raises(Crash), runs.start({}, dir=folder) as run:
        loop(run.attach(data.DataLoader(dataset, 4, collate_fn=numbers)))
    return ast.literal_eval(re.search(r"tags = (\[.*?])", (folder / "crash.txt").read_text())[1])


def test_a_report_has_no_batch_of_a_failure_that_the_program_got_over(tmp_path):
    def train(loader):
        for _ in loader:
            raise Crash

    def try_each(run):
        for name in "abcdef":
            with contextlib.suppress(Crash):
                train(run.attach(data.DataLoader(rows([name]), collate_fn=numbers)))
        train(run.attach(data.DataLoader(rows(["last"]), collate_fn=numbers)))

    with pytest.raises(Crash), runs.start({}, dir=tmp_path) as run:
        try_each(run)
    assert re.findall(r"tags = (.*)", (tmp_path / "crash.txt").read_text()) == ["['last']"]


def test_a_report_has_no_batch_of_a_loop_that_was_left(tmp_path):
    def train(loader):
        batches = iter(loader)
        for _ in batches:
            break
        raise Crash

    with pytest.raises(Crash), runs.start({}, dir=tmp_path) as run:
        train(run.attach(data.DataLoader(rows("ab"), collate_fn=numbers)))
    assert "tags = " not in (tmp_path / "crash.txt").read_text()


PLACES = ["seq-0", "seq-1", "seq-2"]


@pytest.mark.parametrize("make", [rows, hugging_face])
@pytest.mark.parametrize(
    ("ids", "tags"),
    [
        (["a", "b c", "é"], ["a", "b c", "é"]),
        ([7, 0, 12], ["7", "0", "12"]),
        (["a", "b", "a"], PLACES),
        (["a", None, "c"], PLACES),
        (["a", "", "c"], PLACES),
        ([0.5, 1.5, 2.5], PLACES),
    ],
)
def test_tags_are_the_ids_if_each_item_has_its_own(tmp_path, make, ids, tags):
    assert reported_tags(tmp_path / "run", make(ids)) == tags


@pytest.mark.parametrize(
    ("make", "tags"),
    [
        (lambda: hugging_face("abcdb").select([3, 0, 1]).with_format("torch", ["x"]), "dab"),
        (lambda: data.Subset(hugging_face("abcd"), torch.tensor([2, 0]).tolist()), "ca"),
        (lambda: data.ConcatDataset([rows("ab"), data.Subset(rows("cd"), [1])]), "abd"),
        (lambda: data.ConcatDataset([rows("ab"), rows("a")]), PLACES),
        (lambda: data.ConcatDataset([rows("ab"), [{"x": 0}]]), PLACES),
    ],
)
def test_ids_follow_their_rows_through_selections_and_joins(tmp_path, make, tags):
    assert reported_tags(tmp_path / "run", make()) == list(tags)


def test_ids_follow_a_list_that_the_program_shuffles(tmp_path):
    items = rows("abc")
    assert reported_tags(tmp_path / "run", items, items.reverse) == ["c", "b", "a"]


def test_a_skipped_id_stays_with_its_row_or_the_resume_is_refused(tmp_path):
    assert with_skips(tmp_path / "run", rows("abc")) == [[0, 1, 2]]
    assert with_skips(tmp_path / "run", rows("abc"), "a") == [[1, 2]]
    assert with_skips(tmp_path / "run", rows("bac")) == [[0, 2]]
    with pytest.raises(ValueError, match="an id of its own"):
        with_skips(tmp_path / "run", rows("abb"))


@pytest.mark.parametrize(
    ("sample", "tag"), [("dataloader-v1/seed.json", "seq-1"), ("dataloader-seed-v2.json", "b")]
)
def test_a_stored_run_keeps_its_own_tags(tmp_path, sample, tag):
    with_skips(tmp_path / "run", rows("abc"))
    shutil.copyfile(Path(__file__).with_name("samples") / sample, next(tmp_path.rglob("seed.json")))
    assert with_skips(tmp_path / "run", rows("abc"), tag) == [[0, 2]]


def test_a_streams_first_batch_is_filled_from_the_next(tmp_path):
    class Counting(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    def batches():
        with runs.start({}, dir=tmp_path / "run", resume=True) as run:
            return [int(x) for x in run.attach(data.DataLoader(Counting(), 1, drop_last=True))]

    assert batches() == [0, 1, 2]
    file = tmp_path / "run/run.json"
    skipped = {"loader#1": ["seq-0"]}
    file.write_text(json.dumps({**json.loads(file.read_text()), "skipped": skipped}))
    assert batches() == [1, 1, 2]


GATHERING = """
    import torch, torch.distributed as dist
    from torch.utils import data
    from toolkit import params, runs
    from toolkit.datasets import Loader, MapDataset

    def train():
        dist.init_process_group("gloo")
        run, items = runs.current(), [{"id": f"row{n}", "x": n} for n in range(16)]
        sampler = data.DistributedSampler(items, shuffle=False)
        theirs = run.attach(data.DataLoader(items, 4, sampler=sampler))
        ours = Loader(MapDataset(items, tag="id"), batch_size=4, device="cpu")
        for batches in zip(theirs, ours):
            for batch in batches:
                parts = [torch.empty(4, dtype=torch.int64) for _ in range(2)]
                dist.all_gather(parts, batch["x"])
                if 13 in batch["x"]:
                    raise ValueError("a bad row")
            run.log(rows=len(torch.cat(parts).unique()))

    def config():
        return params.of(train)
"""


def test_after_a_skip_the_ranks_still_gather_batches_of_one_shape(tmp_path, write, torchrun):
    assert torchrun("-m", "toolkit", "run", write("e.py", GATHERING), "--dir", "r").returncode != 0
    skips = ["--skip=loader#1:row13", "--skip=loader#2:row13"]
    resumed = torchrun("-m", "toolkit", "resume", "r", *skips)
    assert resumed.returncode == 0, resumed.stderr
    lines = (tmp_path / "r/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["rows"] for line in lines] == [8, 8]
