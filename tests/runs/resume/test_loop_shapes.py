"""Whatever stands between a loader and its loop, a resume is exact or refused."""

import collections
import contextlib
import itertools
import json
import os
import queue
import random
import threading
import warnings
import weakref

import pytest

from toolkit import ToolkitError, ToolkitWarning, runs
from toolkit.datasets import Dataset, Loader

SIZE = 5


class Crash(Exception):
    pass


class Noisy(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"x": index + random.random() / 2}


class Job:
    """Stands for a model: it keeps what it was trained on. It crashes around one checkpoint."""

    def __init__(self, run, kind, save_at=0, crash_at=0):
        self.run, self.seen, self.counts = run, [], collections.Counter()
        self.kind, self.save_at, self.crash_at = kind, save_at, crash_at
        run.watch(job=self)

    def state_dict(self):
        return {"text": json.dumps([self.seen, self.counts])}

    def load_state_dict(self, state):
        self.seen, counts = json.loads(state["text"])
        self.counts.update(counts)

    def loader(self):
        if self.kind == "Loader":
            return Loader(Noisy(seq_ordering="random"), batch_size=1)
        data = pytest.importorskip("torch.utils.data")
        return self.run.attach(data.DataLoader(Noisy(), shuffle=True))

    def train(self, batch, *counts):
        self.seen.append([float(batch["x"][0]), random.random(), *counts])
        self.run.log(loss=1.0)

    def save(self):
        if self.run.step == self.save_at:
            with self.run.checkpoint():
                pass
        if self.run.step >= self.crash_at > 0:
            raise Crash

    def step(self, batch, *counts):
        self.train(batch, *counts)
        self.save()


def forever(loader):
    while True:
        yield from loader


def one_ahead(loader):
    waiting = None
    for batch in loader:
        if waiting is not None:
            yield waiting
        waiting = batch
    if waiting is not None:
        yield waiting


class Prefetcher:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.waiting = next(self.batches, None)

    def next(self):
        batch, self.waiting = self.waiting, next(self.batches, None)
        return batch


def enumerated(job, loader):
    while loader.epoch <= 2:
        for number, batch in enumerate(loader):
            job.step(batch, number)
        job.seen.append("end")


def enumerated_from_a_start_with_bars(job, loader):
    tqdm = pytest.importorskip("tqdm").tqdm
    for epoch in range(loader.epoch, 3):
        for number, batch in enumerate(tqdm(job.run.track(loader), disable=True), start=10 * epoch):
            job.step(batch, epoch, number)


def enumerated_from_the_runs_step(job, loader):
    for number, batch in enumerate(forever(loader), start=job.run.step):
        if number == 10:
            break
        job.step(batch, number)


def enumerated_and_added_to_the_runs_step(job, loader):
    done = job.run.step
    for number, batch in enumerate(itertools.islice(forever(loader), 10 - done)):
        job.step(batch, done + number)


def enumerated_over_all_epochs(job, loader):
    for number, batch in enumerate(itertools.islice(forever(loader), 11)):
        job.step(batch, number)


def sliced(job, loader):
    for turn in range(job.counts["turns"], 4):
        for number, batch in enumerate(itertools.islice(loader, 3)):
            job.step(batch, turn, number)
        job.counts["turns"] += 1


def slices_of_one_iteration(job, loader):
    batches = forever(loader)
    while job.counts["turns"] < 4:
        for batch in itertools.islice(batches, 3):
            job.step(batch, job.counts["turns"])
        job.counts["turns"] += 1


def after_an_example(job, loader):
    example = next(iter(loader))
    while loader.epoch <= 3 and job.run.step < 10:
        for batch in loader:
            job.step(batch, int(example["x"][0]))


def after_a_look_by_break(job, loader):
    for _ in loader:
        break
    while loader.epoch <= 3 and job.run.step < 10:
        for batch in loader:
            job.step(batch)


def after_a_pass_for_statistics(job, loader):
    total = sum(int(batch["x"][0]) for batch in loader)
    while loader.epoch <= 3:
        for batch in loader:
            job.step(batch, total)


def with_a_look_inside(job, loader):
    while job.run.step < 10:
        for batch in loader:
            job.train(batch)
            next(iter(loader))
            job.save()


def like_nanogpt(job, loader):
    batches = forever(loader)
    batch = next(batches)
    while job.run.step < 11:
        job.save()
        for _ in range(1):
            held, dropout = batch, random.random()
            batch = next(batches)
        job.train(held, dropout)


def like_nanogpt_saving_last(job, loader):
    batches = enumerate(forever(loader))
    number, batch = next(batches)
    while job.run.step < 11:
        job.train(batch, number)
        number, batch = next(batches)
        job.save()


def saving_before_the_next_batch(job, loader):
    batches = forever(loader)
    batch = next(batches)
    while job.run.step < 11:
        job.step(batch)
        batch = next(batches)


def in_pairs(job, loader):
    while loader.epoch <= 3:
        for number, (batch, following) in enumerate(itertools.pairwise(loader)):
            job.step(batch, number, float(following["x"][0]))


def through_a_generator_that_is_one_ahead(job, loader):
    while loader.epoch <= 2:
        for number, batch in enumerate(one_ahead(loader)):
            job.step(batch, number)
        job.seen.append("end")


def through_a_prefetcher(job, loader):
    while loader.epoch <= 2:
        prefetcher = Prefetcher(loader)
        batch = prefetcher.next()
        while batch is not None:
            job.step(batch)
            batch = prefetcher.next()
        job.seen.append("end")


def through_a_filter(job, loader):
    while loader.epoch <= 3:
        for batch in (each for each in loader if int(each["x"][0]) != 2):
            job.step(batch)


def through_a_generator_that_drops_and_copies(job, loader):
    def cleaned(batches):
        for batch in batches:
            if job.run.step == 0 and job.counts["dropped"] == 0:
                job.counts["dropped"] = 1
                continue
            copied = {"x": batch["x"] + 0}
            yield copied

    while loader.epoch <= 2:
        for batch in cleaned(loader):
            job.step(batch)


def with_a_break(job, loader):
    while job.counts["turns"] < 4:
        for number, batch in enumerate(loader):
            job.step(batch, number)
            if number >= 2:
                break
        job.counts["turns"] += 1


def over_the_steps_that_are_left(job, loader):
    batches = forever(loader)
    for _ in range(10 - job.run.step):
        for _ in range(2):
            batch = next(batches)
        job.step(batch)


def zipped_from_the_runs_step(job, loader):
    for number, batch in zip(range(job.run.step, 10), forever(loader), strict=False):
        job.step(batch, number)


def over_an_endless_count(job, loader):
    for _ in itertools.count():
        for batch in loader:
            job.step(batch)
        if loader.epoch > 2:
            break


def passing_over_the_epochs_done(job, loader):
    for epoch in range(1, 3):
        if epoch < loader.epoch:
            continue
        for batch in loader:
            job.step(batch, epoch)


def chained(job, loader):
    other = job.loader()
    while other.epoch <= 1:
        for number, batch in enumerate(itertools.chain(loader, other)):
            job.step(batch, number)


def by_next_with_a_save_after_each_epoch(job, loader):
    while job.counts["turns"] < 3:
        batches = iter(loader)
        for _ in range(len(loader)):
            job.train(next(batches))
        job.counts["turns"] += 1
        job.save()


def zipped_with_a_save_after_each_epoch(job, loader):
    while job.counts["turns"] < 3:
        for number, batch in zip(range(SIZE), loader, strict=False):
            job.train(batch, number)
        job.counts["turns"] += 1
        job.save()


def like_nanogpt_with_accumulation(job, loader):
    def get_batch():
        return {"x": next(iter(loader))["x"] + 0}

    batch, iteration = get_batch(), job.run.step
    while True:
        job.save()
        for _ in range(2):
            job.seen.append([float(batch["x"][0]), random.random()])
            batch = get_batch()
        job.run.log(loss=1.0)
        iteration += 1
        if iteration > 9:
            break


def copied_two_ahead(job, loader):
    def to_device(batches):
        waiting = collections.deque()
        for batch in batches:
            waiting.append({"x": batch["x"] + 0})
            if len(waiting) > 2:
                yield waiting.popleft()

    for batch in itertools.islice(to_device(forever(loader)), 11):
        job.step(batch)


EXACT = [
    by_next_with_a_save_after_each_epoch,
    zipped_with_a_save_after_each_epoch,
    like_nanogpt_with_accumulation,
    copied_two_ahead,
    enumerated,
    enumerated_from_a_start_with_bars,
    enumerated_from_the_runs_step,
    enumerated_and_added_to_the_runs_step,
    enumerated_over_all_epochs,
    sliced,
    slices_of_one_iteration,
    after_an_example,
    after_a_look_by_break,
    after_a_pass_for_statistics,
    with_a_look_inside,
    like_nanogpt,
    like_nanogpt_saving_last,
    saving_before_the_next_batch,
    in_pairs,
    through_a_generator_that_is_one_ahead,
    through_a_prefetcher,
    through_a_filter,
    through_a_generator_that_drops_and_copies,
    with_a_break,
    over_the_steps_that_are_left,
    zipped_from_the_runs_step,
    over_an_endless_count,
    passing_over_the_epochs_done,
    chained,
]

CRASHES = {
    slices_of_one_iteration: [(1, 1), (2, 4), (5, 5), (7, 9)],
    by_next_with_a_save_after_each_epoch: [(5, 5), (10, 10)],
    zipped_with_a_save_after_each_epoch: [(5, 5), (10, 10)],
    copied_two_ahead: [(2, 2), (3, 4), (5, 5), (9, 9)],
    with_a_break: [(1, 1), (3, 4), (4, 4), (8, 9)],
}


def attempt(folder, loop, kind, *crash):
    with runs.start({}, dir=folder, resume=True) as run, contextlib.suppress(Crash):
        job = Job(run, kind, *crash)
        loop(job, job.loader())
    return job.seen


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
@pytest.mark.parametrize("loop", EXACT)
def test_it_resumes_exactly_and_without_a_warning(tmp_path, loop, kind):
    warnings.simplefilter("error", ToolkitWarning)
    whole = attempt(tmp_path / "whole", loop, kind)
    # Each attempt saves after one step, and crashes there or some steps later.
    # Both kinds are followed by the same code, so they share the places out.
    crashes = [(1, 1), (2, 4), (4, 4), (5, 5), (7, 8)] if kind == "Loader" else [(3, 4), (5, 7)]
    for crash in CRASHES.get(loop, crashes):
        attempt(tmp_path / "cut", loop, kind, *crash)
    assert attempt(tmp_path / "cut", loop, kind) == whole


def epochs_from_zero(job, loader):
    for epoch in range(3):
        for batch in loader:
            job.step(batch, epoch)


def epochs_from_the_loader(job, loader):
    for epoch in range(loader.epoch - 1, 3):
        for batch in loader:
            job.step(batch, epoch)


def steps_from_zero(job, loader):
    batches = forever(loader)
    for step in range(10):
        job.step(next(batches), step)


def steps_from_the_run(job, loader):
    batches = forever(loader)
    for step in range(job.run.step, 10):
        job.step(next(batches), step)


def zipped(job, loader):
    for number, batch in zip(range(10), forever(loader), strict=False):
        job.step(batch, number)


def zipped_as_advised(job, loader):
    for number, batch in enumerate(itertools.islice(forever(loader), 10)):
        job.step(batch, number)


def cycled(job, loader):
    for batch in itertools.islice(itertools.cycle(loader), 12):
        job.step(batch)


def cycled_as_advised(job, loader):
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 12):
        job.step(batch)


def counted_by_hand(job, loader, step=0):
    while step < 10:
        for batch in loader:
            step += 1
            job.step(batch, step)


def three_epochs(loader):
    for _ in range(3):
        yield from loader


def epochs_in_a_generator(job, loader):
    for batch in three_epochs(loader):
        job.step(batch)


def through_a_thread(job, loader):
    waiting, is_done = queue.Queue(), threading.Event()
    batches = iter(loader)

    def fill():
        try:
            for batch in itertools.islice(batches, 4):
                waiting.put(batch)
        except ToolkitError as error:
            waiting.put(error)
        is_done.set()

    threading.Thread(target=fill).start()
    is_done.wait()
    while not waiting.empty():
        if isinstance(batch := waiting.get(), Exception):
            raise batch
        job.step(batch)


@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
@pytest.mark.parametrize(
    ("loop", "save_at", "advice", "mended"),
    [
        (epochs_from_zero, 7, r"for epoch in range\(loader.epoch - 1, 3\)", epochs_from_the_loader),
        (steps_from_zero, 1, r"for step in range\(run.step, 10\)", steps_from_the_run),
        (steps_from_zero, 7, r"for step in range\(run.step, 10\)", steps_from_the_run),
        (zipped, 7, r"enumerate\(itertools.islice\(loader, n\)\)", zipped_as_advised),
        (cycled, 2, r"chain.from_iterable", cycled_as_advised),
        (cycled, 7, r"chain.from_iterable", None),
        (epochs_in_a_generator, 7, r"range\(loader.epoch - 1, 3\)", None),
        (through_a_thread, 2, "in a thread", None),
    ],
)
def test_a_loop_that_would_go_wrong_is_told_early_and_refused_until_it_is_mended(
    tmp_path, kind, loop, save_at, advice, mended
):
    with pytest.warns(ToolkitWarning, match=advice):
        attempt(tmp_path / "cut", loop, kind, save_at, save_at)
    with pytest.raises(ToolkitError, match=advice):
        attempt(tmp_path / "cut", loop, kind)
    if mended:
        assert attempt(tmp_path / "cut", mended, kind) == attempt(tmp_path / "whole", mended, kind)


def test_counts_go_on_in_a_loop_that_freezes_the_garbage_collector(python, write):
    script = f"""
        import gc, sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from test_loop_shapes import attempt, forever, itertools

        def loop(job, loader):
            for number, batch in enumerate(itertools.islice(forever(loader), 11)):
                job.step(batch, number)
                if number == 0:
                    gc.freeze()

        attempt("cut", loop, "Loader", 7, 7)
        print([row[2] for row in attempt("cut", loop, "Loader")], gc.get_freeze_count() > 0)
    """
    done = python(write("frozen.py", script))
    assert done.stdout.splitlines()[-1:] == [f"{[*range(11)]} True"], done.stderr


def test_a_counter_that_ends_the_loop_must_be_restored(tmp_path):
    attempt(tmp_path / "cut", counted_by_hand, "Loader", 3, 3)
    with pytest.raises(ToolkitError, match="`step` was 3 at the checkpoint"):
        attempt(tmp_path / "cut", counted_by_hand, "Loader")

    def mended(job, loader):
        counted_by_hand(job, loader, job.run.step)

    assert attempt(tmp_path / "cut", mended, "Loader") == attempt(
        tmp_path / "all", mended, "Loader"
    )


@pytest.mark.filterwarnings("ignore:A resume would be refused")
def test_a_start_that_was_given_by_hand_for_one_resume_is_refused_in_the_next(tmp_path):
    def starting_at(start):
        def loop(job, loader):
            for epoch in range(start, 4):
                for batch in loader:
                    job.step(batch, epoch)

        return loop

    attempt(tmp_path / "cut", starting_at(0), "Loader", 7, 7)
    attempt(tmp_path / "cut", starting_at(1), "Loader", 12, 12)
    with pytest.raises(ToolkitError, match=r"range\(loader.epoch - 1, 4\)"):
        attempt(tmp_path / "cut", starting_at(1), "Loader")
    whole = attempt(tmp_path / "whole", starting_at(0), "Loader")
    assert attempt(tmp_path / "cut", starting_at(2), "Loader") == whole


@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
def test_looks_are_no_epochs(tmp_path, kind):
    def loop(job, loader):
        next(iter(loader))
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                next(iter(loader))
                job.step(batch, epoch, loader.epoch)

    attempt(tmp_path / "run", loop, kind, 7, 7)
    assert [row[2:] for row in attempt(tmp_path / "run", loop, kind)] == [[1, 1]] * 5 + [[2, 2]] * 5


def test_the_advice_allows_for_a_pass_before_the_loop(tmp_path):
    def loop(job, loader):
        list(loader)
        epochs_from_zero(job, loader)

    with pytest.warns(ToolkitWarning, match=r"range\(loader.epoch - 2, 3\)"):
        attempt(tmp_path / "run", loop, "Loader", 7, 7)
    with pytest.raises(ToolkitError, match=r"range\(loader.epoch - 2, 3\)"):
        attempt(tmp_path / "run", loop, "Loader")


def test_a_range_of_epochs_is_right_while_it_is_in_its_first(tmp_path):
    with pytest.warns(ToolkitWarning):
        attempt(tmp_path / "cut", epochs_from_zero, "Loader", 2, 2)
    whole = attempt(tmp_path / "whole", epochs_from_zero, "Loader")
    assert attempt(tmp_path / "cut", epochs_from_zero, "Loader") == whole


def test_a_range_of_epochs_that_had_ended_is_not_run_again(tmp_path):
    with runs.start({}, dir=tmp_path / "run") as run:
        job = Job(run, "Loader")
        epochs_from_zero(job, loader := job.loader())
        with run.checkpoint():
            assert loader.epoch == 4
    with pytest.raises(ToolkitError, match=r"range\(loader.epoch - 1, 3\)"):
        attempt(tmp_path / "run", epochs_from_zero, "Loader")


def test_reading_the_loops_variables_keeps_none_alive_and_unsets_none(tmp_path):
    class Large:
        pass

    with runs.start({}, dir=tmp_path / "run") as run:
        loader, large = Loader(Noisy(), batch_size=1), Large()
        for epoch in range(loader.epoch, 2):
            for _ in loader:
                with run.checkpoint():
                    pass
            alive = weakref.ref(large)
            large = None
            assert (alive(), epoch) == (None, 1)
