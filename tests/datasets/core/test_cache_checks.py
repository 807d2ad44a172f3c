"""A cache is never stale, and freezes no augmentation."""

import contextvars
import gc
import os
import random
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from toolkit import ToolkitWarning
from toolkit.datasets import CachedDataset, MapDataset, PostprocessingDataset

COUNT = 300
RARE = 101  # None of the sequences that are read to check a cache.
OWN_NUMPY, OWN_PYTHON = np.random.default_rng(0), random.Random(0)


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[{"dir": "cache", "num_workers": 0}, {"max_bytes": 10**6}], ids=str)
def either(request):
    return request.param


def mapped(function, count=COUNT):
    numbers = MapDataset([{"x": number} for number in range(count)])
    return PostprocessingDataset(numbers, map_seq=lambda seq: {"x": function(int(seq["x"]))})


def cached(function, count=COUNT, **options):
    return CachedDataset(mapped(function, count), **(options or {"dir": "cache", "num_workers": 0}))


def read(dataset, epoch=1):
    return [int(seq["x"]) for seq in dataset.epoch(epoch)]


def entries():
    return len([name for name in os.listdir("cache") if os.path.isdir(f"cache/{name}")])


def test_a_variable_of_the_environment_counts_even_for_one_sequence(monkeypatch):
    for value in (1, 2, 1):
        monkeypatch.setenv("SCALE", str(value))
        assert cached(lambda x: int(os.environ["SCALE"]) * (x == RARE))[RARE]["x"] == value


@pytest.mark.parametrize("workers", [0, 2])
def test_one_of_many_files_that_native_code_reads_counts(workers):
    def features(x):
        with h5py.File(os.path.join(".", "%d.h5" % x)) as file:  # noqa: UP031
            return int(file["x"][()])

    def store(name, value):
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"] = value

    for name in range(40):
        store(name, 0)
    for value in (1, 2):
        store(23, value)
        for _ in range(2):
            assert cached(features, 40, dir="cache", num_workers=workers)[23]["x"] == value
    assert entries() == 2


def test_a_name_that_goes_straight_to_native_code_counts():
    os.mkdir("sizes")
    for size in (1, 2):
        with open(f"sizes/{RARE}.bin", "wb") as file:
            file.write(bytes(size))
        dataset = cached(lambda x: os.stat(f"sizes/{x}.bin").st_size if x == RARE else 0)
        assert dataset[RARE]["x"] == size


def test_what_nothing_else_shows_is_found_by_computing_it_again(monkeypatch):
    for value in (1, 2):
        monkeypatch.setattr(time, "altzone", value)
        assert read(cached(lambda x: time.altzone, 20)) == [value] * 20
        assert read(cached(lambda x: time.altzone, 20, dir="keyed", key="v1")) == [value] * 20


def test_installed_code_counts_though_its_version_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for value in (1, 2):
        folder = tmp_path / str(value) / "site-packages"
        folder.mkdir(parents=True)
        (folder / "installed.py").write_text(f"def f(x): return {value} * (x == {RARE})")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "installed", raising=False)
        assert cached(__import__("installed").f)[RARE]["x"] == value
    del sys.modules["installed"]


def test_a_tokenizer_that_has_been_called_is_the_same_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "7": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    dataset = mapped(lambda x: tokenizer(str(x))["input_ids"][0], 9)
    for length in (4, 5):
        assert CachedDataset(dataset, dir="cache")[7]["x"] == 1
        tokenizer("7", truncation=True, max_length=length)
    assert entries() == 1


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        np.random.rand,
        OWN_NUMPY.random,
        OWN_PYTHON.random,
        lambda: np.random.default_rng().random(),
    ],
)
def test_an_augmentation_that_seldom_acts_is_not_frozen(draw, either):
    with pytest.warns(ToolkitWarning, match="nothing is cached"):
        cached(lambda x: x + (draw() < 1e-9), **either)


def test_nor_is_one_whose_generator_is_hidden_from_the_garbage_collector(either):
    own = np.random.default_rng(0)
    dataset = mapped(lambda x: x + (own.random() < 1e-9), 30)
    gc.freeze()
    with pytest.warns(ToolkitWarning, match="draws random numbers"):
        CachedDataset(dataset, **either)


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: OWN_NUMPY.random()).result()


@pytest.mark.parametrize("place", ["library", "its sibling", "thread", "local", "context", "array"])
def test_nor_wherever_its_generator_is_kept(place, write, monkeypatch):
    write("site-packages/kept.py", "import random\nSTATE = {'rng': random.Random(0)}")
    write("site-packages/noisy.py", "import kept\ndef draw(): return kept.STATE['rng'].random()")
    monkeypatch.syspath_prepend("site-packages")
    kept, noisy = __import__("kept"), __import__("noisy")
    del sys.modules["kept"]
    monkeypatch.setitem(sys.modules, "noisy", sys.modules.pop("noisy"))
    local, variable = threading.local(), contextvars.ContextVar("rng")
    local.rng, array = random.Random(0), np.array([random.Random(0)])
    token = variable.set(random.Random(0))
    draw = {
        "library": lambda: kept.STATE["rng"].random(),
        "its sibling": noisy.draw,
        "thread": in_a_thread,
        "local": lambda: local.rng.random(),
        "context": lambda: variable.get().random(),
        "array": lambda: array[0].random(),
    }[place]
    with pytest.warns(ToolkitWarning, match="draws random numbers"):
        cached(lambda x: x + (draw() < 1e-9), max_bytes=1000)
    variable.reset(token)


def test_looking_for_generators_holds_on_to_none_of_the_programs_objects():
    thing = set()
    watched = weakref.ref(thing)
    gc.disable()
    try:
        cached(int, max_bytes=1000)
        del thing
        assert watched() is None
    finally:
        gc.enable()


def test_nor_is_one_with_a_generator_of_torch(either):
    torch = pytest.importorskip("torch")
    for own in (None, torch.Generator()):
        with pytest.warns(ToolkitWarning, match="draws random numbers"):
            cached(lambda x, own=own: x + int(torch.rand((), generator=own) < 0), **either)


@pytest.mark.filterwarnings("ignore:.*nothing is cached")
def test_nor_one_that_draws_for_one_sequence_or_takes_rng_or_the_time(either):
    rare = cached(lambda x: random.getrandbits(40) if x == RARE else x, **either)
    timed = cached(lambda x: time.perf_counter_ns(), **either)
    noisy = PostprocessingDataset(mapped(int), map_seq=lambda _, rng: {"x": rng.integers(1 << 40)})
    for dataset in (rare, timed, CachedDataset(noisy, **either)):
        assert read(dataset, 1)[RARE] != read(dataset, 2)[RARE]


def test_code_that_seeds_its_own_draws_or_uses_temporary_files_is_cached(either):
    def seeded(x):
        tempfile.TemporaryDirectory().cleanup()
        np.random.seed(x)
        return np.random.randint(1000)

    expected = read(mapped(seeded, 30))
    assert read(cached(seeded, 30, **either)) == expected  # A warning would be an error.


def test_a_function_that_the_program_changes_between_epochs_is_followed(either):
    settings = {"add": 0}
    dataset = cached(lambda x: x + settings["add"], 3, **either)
    assert read(dataset, 1) == [0, 1, 2]
    settings["add"] = 10
    with pytest.warns(ToolkitWarning, match="has changed since it was cached"):
        assert read(dataset, 2) == [10, 11, 12]
