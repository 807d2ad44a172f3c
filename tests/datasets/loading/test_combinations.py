"""The loader's two laws, over seeded draws of sources, wrappers, batchers, workers and ranks."""

import collections
import io
import itertools
import json
import random
import tarfile

import numpy as np
import pytest

from toolkit import datasets
from toolkit.datasets import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
END = 9999
# Every token but the last is unique, so that a batch's content says where it is from.
DOCUMENTS = [
    np.array([*range(100 * number, 100 * number + 1 + number**2 % 11), END], np.int32)
    for number in range(1, 25)
]
HALVES = DOCUMENTS[:9], DOCUMENTS[9:]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


def write_hdf(path, documents):
    with datasets.HDFWriter(path) as writer:
        for tokens in documents:
            writer.write(f"doc-{tokens[0]}", {"data": tokens})


def write_parquet(path, documents):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    parquet.write_table(arrow.table({"data": documents}), path, row_group_size=4)


def write_jsonl(path, documents):
    pytest.importorskip("pyarrow")
    path.write_text("".join(json.dumps({"data": each.tolist()}) + "\n" for each in documents))


def write_tokens(path, documents):
    np.concatenate(documents).astype(np.uint16).tofile(path)


def write_tar(path, documents):
    with tarfile.open(path, "w") as archive:
        for tokens in documents:
            np.save(content := io.BytesIO(), tokens)
            member = tarfile.TarInfo(f"doc-{tokens[0]}.npy")
            member.size = content.tell()
            archive.addfile(member, io.BytesIO(content.getvalue()))


def in_memory(files, **options):
    rows = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    return datasets.MapDataset(rows, **options)


SOURCES = {
    "memory": (".jsonl", write_jsonl, in_memory, {}),
    "hdf": (".hdf", write_hdf, datasets.HDFDataset, {}),
    "parquet": (".parquet", write_parquet, datasets.TableDataset, {}),
    "jsonl": (".jsonl", write_jsonl, datasets.TableDataset, {}),
    "tokens": (".bin", write_tokens, datasets.TokenDataset, {"dtype": "uint16", "separator": END}),
    "tar": (".tar", write_tar, datasets.TarDataset, {"keys": {"data": "npy"}}),
}


def rotate(seq, *, rng, **_):
    return {"data": np.roll(seq["data"], rng.integers(9))}


def swap_pairs(seqs, **_):
    for first in seqs:
        yield from reversed([first, *itertools.islice(seqs, 1)])


# Each takes a function that opens files, the files, and the options for the order.
WRAPPERS = {
    "plain": lambda read, files, order: read(files, **order),
    "map_seq": lambda read, files, order: datasets.PostprocessingDataset(
        read(files, **order), map_seq=rotate
    ),
    "stream": lambda read, files, order: datasets.PostprocessingDataset(
        read(files, **order), map_seq_stream=swap_pairs
    ),
    "cached": lambda read, files, order: datasets.CachedDataset(read(files, **order)),
    "on disk": lambda read, files, order: datasets.CachedDataset(
        read(files, **order), dir=files[0].parent / "cache"
    ),
    "concat": lambda read, files, order: datasets.ConcatDataset(
        [read([each], **order) for each in files]
    ),
    "meta": lambda read, files, order: datasets.MetaDataset(
        datasets={"a": read(files)}, data_map={"data": ("a", "data")}, **order
    ),
    "combined": lambda read, files, order: datasets.CombinedDataset(
        datasets={"a": read(files[:1]), "b": read(files[1:])},
        data_map={("a", "data"): "data", ("b", "data"): "data"},
        **order,
    ),
    "distributed": lambda read, files, order: datasets.DistributeFilesDataset(
        files=files, get_sub_epoch_dataset=lambda some: read(some, **order), partition_epoch=1
    ),
}
BATCHERS = [
    {"batch_size": 3},
    {"max_frames": 30},
    {"max_frames": 30, "pad_side": "left", "pad_to_multiple": 2},
    {"batch_size": 4, "chunking": 5},
    {"batch_size": 2, "pack": 16},
    {"batch_size": 3, "pack": 6, "chunking": 6},
]


def tokens_in(batches):
    return collections.Counter(
        token for b in batches for token in b["data"][b.mask("data")].tolist()
    )


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("source", SOURCES)
def test_an_epoch_has_everything_once_and_resumes_anywhere(tmp_path, contents, source, wrapper):
    suffix, write, kind, options = SOURCES[source]
    files = [tmp_path / f"part-{number}{suffix}" for number in range(2)]
    for path, documents in zip(files, HALVES, strict=True):
        write(path, documents)
    everything = collections.Counter(np.concatenate(DOCUMENTS).tolist())
    draw = random.Random(f"{source} {wrapper}")

    def read(some, **order):
        return kind([type(tmp_path)(each) for each in some], **options, **order)

    for batcher in draw.sample(BATCHERS, 3):
        order = {"seq_ordering": draw.choice(["default", "random", "sorted", "laplace:3"])}
        data = WRAPPERS[wrapper](read, files, order)

        def ranks(count, state=None, data=data, batcher=batcher, **more):
            loaders = [
                Loader(data, rank=rank, world_size=count, uneven="allow", **batcher, **more)
                for rank in range(count)
            ]
            for loader in loaders if state else ():
                loader.load_state_dict(json.loads(json.dumps(state)))
            return loaders

        world_size = draw.randint(1, 3)
        walks = [
            [(batch, loader.state_dict()) for _ in range(2) for batch in loader]
            for loader in ranks(world_size)
        ]
        batches = [batch for walk in walks for batch, _ in walk]
        for epoch in (1, 2):
            assert tokens_in(b for b in batches if b.epoch == epoch) == everything, batcher

        last, state = draw.choice(walks[0])
        done = [b for b in batches if (b.epoch, b.index) <= (last.epoch, last.index)]
        workers = {"num_workers": draw.choice([0, 0, 2]), "start_method": "fork"}
        rebuilt = WRAPPERS[wrapper](read, files, order)
        for loader, walk in zip(ranks(world_size, state, rebuilt, **workers), walks, strict=True):
            rest = [batch for _ in range(last.epoch, 3) for batch in loader]
            expected = [b for b, _ in walk if (b.epoch, b.index) > (last.epoch, last.index)]
            assert contents(rest) == contents(expected), batcher

        others = [batch for loader in ranks(world_size % 3 + 1, state) for batch in loader]
        assert tokens_in(b for b in [*done, *others] if b.epoch == last.epoch) == everything, (
            batcher
        )


def test_a_map_seq_gets_each_row_fresh_and_a_later_fault_stops_no_earlier_batch(tmp_path):
    h5py = pytest.importorskip("h5py")
    rows = [np.arange(number % 7 + 1, dtype=np.int32) + number % 5 for number in range(2000)]
    rows[1500] = np.full(1000, 3, np.int32)  # Too long to be read ahead.
    rows[900] = np.array([19], np.int32)
    spec = {"data": datasets.Spec("int32", (None,), num_classes=20)}
    with datasets.HDFWriter(path := tmp_path / "rows.hdf", spec=spec) as writer:
        for number, row in enumerate(rows):
            writer.write(f"row-{number}", {"data": row})

    def add_one(seq):
        data = seq["data"]
        data += 1
        return {"data": data % 20, "number": np.array(int(seq.tag[4:]))}

    def check(loader, count):
        for number, batch in zip(range(count), loader, strict=False):
            if number % 9 == 4:
                loader.peek()
            assert batch["number"].tolist() == list(range(10 * number, 10 * number + 10))
            expected = np.concatenate(rows[10 * number : 10 * number + 10]) + 1
            assert batch["data"][batch.mask("data")].tolist() == (expected % 20).tolist()
        assert number == count - 1

    def loader():
        mapped = datasets.PostprocessingDataset(datasets.HDFDataset(path), map_seq=add_one)
        return Loader(mapped, batch_size=10)

    check(loader(), 200)
    with h5py.File(path, "r+") as file:
        file["inputs"][sum(map(len, rows[:900]))] = 20
    check(damaged := loader(), 90)
    with pytest.raises(datasets.DataError, match="row-900"):
        next(iter(damaged))
