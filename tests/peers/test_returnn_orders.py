"""The same dataset dict gives the same sequences, in the same order, here and in RETURNN."""

import copy
import itertools
import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from toolkit.datasets import DataError, HDFWriter, LaplaceOrdering, Spec
from toolkit.registry import DATASETS

returnn_datasets = pytest.importorskip("returnn.datasets")

pytestmark = pytest.mark.filterwarnings("ignore:Dataset .* has no effect")

SIZES = {"a": 37, "b": 23, "c": 12}
SPEC = {"data": Spec("float32", (None, 2)), "classes": Spec("int32", (None,), 5)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """a, b and c have tags of their own; `again` has a's in another order, with other data."""
    folder = tmp_path_factory.mktemp("orders")
    rng = np.random.default_rng(0)
    tags = {name: [f"{name}/{i}" for i in range(size)] for name, size in SIZES.items()}
    tags["again"] = tags["a"][::-1]
    for name, own in tags.items():
        with HDFWriter(folder / f"{name}.hdf", SPEC) as writer:
            for tag in own:
                data = rng.random((rng.integers(1, 9), 2), np.float32)
                classes = np.append(rng.integers(1, 5, rng.integers(1, 4)), 0).astype(np.int32)
                writer.write(tag, {"data": data, "classes": classes})
    every = [tag for name in SIZES for tag in tags[name]]
    lengths = {tag: int(rng.integers(1, 7)) for tag in every}
    (folder / "lengths.py").write_text(repr(lengths))
    (folder / "lengths.json").write_text(json.dumps({t: {"data": n} for t, n in lengths.items()}))
    (folder / "keep.txt").write_text("\n".join(tag for i, tag in enumerate(every) if i % 4))
    (folder / "some.txt").write_text("\n".join(tags["a"][30:4:-1]))
    lines = [";".join(rng.choice(tags["a"], rng.integers(1, 4))) for _ in range(20)]
    (folder / "joined.txt").write_text("\n".join(lines))
    for number in range(9):
        with HDFWriter(folder / f"part{number}.hdf", SPEC) as writer:
            for i in range(3):
                data = np.ones((rng.integers(1, 4000), 2), np.float32)
                writer.write(f"{number}/{i}", {"data": data, "classes": np.int32([i])})
    return folder


def theirs(options, epoch, limit=1000):
    dataset = returnn_datasets.init_dataset(copy.deepcopy(options))
    dataset.init_seq_order(epoch=epoch)
    seqs = []
    for index in itertools.takewhile(dataset.is_less_than_num_seqs, range(limit)):
        dataset.load_seqs(index, index + 1)
        arrays = {key: dataset.get_data(index, key).tolist() for key in dataset.get_data_keys()}
        seqs.append((dataset.get_tag(index), arrays))
    return seqs


def with_seed_handed_on(options):
    """RETURNN ignores `fixed_random_seed` on a wrapper that draws nothing; we hand it on."""
    if "fixed_random_seed" not in options:
        return options
    seed, children = {"fixed_random_seed": options["fixed_random_seed"]}, options["datasets"]
    if isinstance(children, list):
        return {**options, "datasets": [seed | child for child in children]}
    return {**options, "datasets": {name: seed | child for name, child in children.items()}}


def assert_same(options, epoch, limit=1000, for_returnn=dict):
    seqs = itertools.islice(DATASETS.build(options).epoch(epoch), limit)
    ours = [(seq.tag, {key: array.tolist() for key, array in seq.items()}) for seq in seqs]
    expected = theirs(for_returnn(options), epoch, limit)
    assert [tag for tag, _ in ours] == [tag for tag, _ in expected]
    assert ours == expected


def hdf(folder, *names, **options):
    return {"class": "HDFDataset", "files": [str(folder / f"{n}.hdf") for n in names], **options}


EPOCHS = st.integers(1, 9)
ORDERINGS = st.one_of(
    st.sampled_from(["default", "reverse", "sorted", "sorted_reverse", "default_every_n:5"]),
    st.tuples(st.sampled_from(["random", "random_sample"]), st.sampled_from(["", ":2"])).map(
        "".join
    ),
    st.tuples(
        st.sampled_from(["laplace", "sort_bin_shuffle", "sort_bin_shuffle_x2"]),
        st.sampled_from(["", ":1", ":3", ":.1", ":.4", ":.100", ":5:2", ":.3:3"]),
    ).map("".join),
)
SEEDS = st.fixed_dictionaries(
    {}, optional={"fixed_random_seed": st.integers(0, 3), "random_seed_offset": st.integers(0, 99)}
)
CUTS = st.sampled_from([{}, {"partition_epoch": 2}, {"partition_epoch": 3}, {"repeat_epoch": 2}])
SHARDS = st.sampled_from(
    [{}, {"_num_shards": 2, "_shard_index": 1}, {"_num_shards": 3, "_shard_index": 0}]
)
ORDERS = st.builds(lambda o, s, c: {"seq_ordering": o, **s, **c}, ORDERINGS, SEEDS, CUTS)
# A wrapper orders with the code of a source, so it needs fewer examples.
FEWER = settings(max_examples=30)


@settings(max_examples=100)
@given(ORDERS, SHARDS, st.booleans(), st.booleans(), st.booleans(), EPOCHS)
def test_common_options(folder, order, shard, unique, filtered, lengths_file, epoch):
    options = hdf(folder, "a", "b", "again", **order, **shard, unique_seq_tags=unique)
    if filtered:
        options["seq_list_filter_file"] = str(folder / "keep.txt")
    if lengths_file:
        options["seq_order_seq_lens_file"] = str(folder / "lengths.py")
    try:
        DATASETS.build(options).epoch(epoch)
    except DataError:
        assume(False)  # The filter left nothing.
    assert_same(options, epoch)


def test_an_ordering_function(folder):
    def ordering(*, epoch, **_):
        return "sorted" if epoch == 1 else "laplace:3"

    for epoch in (1, 2):
        assert_same(hdf(folder, "a", seq_ordering=ordering), epoch)


def test_the_seed_offset_of_the_environment(folder, monkeypatch):
    monkeypatch.setenv("RETURNN_RANDOM_SEED_OFFSET", "7")
    assert_same(hdf(folder, "a", seq_ordering="random"), 1)


@FEWER
@given(ORDERS, SEEDS, SHARDS, EPOCHS)
def test_a_join_with_a_control_dataset(folder, order, seeds, shard, epoch):
    options = {
        "class": "MetaDataset",
        "datasets": {"x": hdf(folder, "a"), "y": hdf(folder, "again", **order)},
        "data_map": {"data": ("x", "data"), "classes": ("y", "classes")},
        "seq_order_control_dataset": "y",
    }
    assert_same({**options, **seeds, **shard}, epoch, for_returnn=with_seed_handed_on)


@FEWER
@given(ORDERS, st.booleans(), st.booleans(), EPOCHS)
def test_a_join_that_orders_itself(folder, order, listed, lengths_file, epoch):
    replaced = {} if order["seq_ordering"] == "default" else {"seq_ordering": "random"}
    options = {
        "class": "MetaDataset",
        "datasets": {"x": hdf(folder, "a"), "y": hdf(folder, "again", **replaced)},
        "data_map": {"data": ("x", "data"), "classes": ("y", "classes")},
        "seq_list_file": str(folder / "some.txt") if listed else None,
        "seq_lens_file": str(folder / "lengths.json") if lengths_file else None,
    }
    assert_same({**options, **order}, epoch)


@FEWER
@given(ORDERS, ORDERS, SEEDS, EPOCHS)
def test_concatenated_datasets(folder, first, second, seeds, epoch):
    parts = [hdf(folder, "b", **first), hdf(folder, "a", **second)]
    options = {"class": "ConcatDataset", "datasets": parts, **seeds}
    assert_same(options, epoch, for_returnn=with_seed_handed_on)


def combined(folder, orders, **options):
    return {
        "class": "CombinedDataset",
        "datasets": {n: hdf(folder, n, **order) for n, order in zip("cab", orders, strict=True)},
        "data_map": {
            ("a", "data"): "data",
            ("b", "data"): "data",
            ("b", "classes"): "classes",
            ("c", "classes"): "other",
        },
        **options,
    }


@FEWER
@given(st.tuples(ORDERS, ORDERS, ORDERS), ORDERS, st.booleans(), EPOCHS)
def test_a_combined_pool(folder, orders, own, by_dataset, epoch):
    own = {**own, "seq_ordering": "random_dataset"} if by_dataset else own
    assert_same(combined(folder, orders, **own), epoch)


@FEWER
@given(
    st.tuples(ORDERS, ORDERS, ORDERS), SEEDS, st.sampled_from([None, 0.3, 1.0, "remaining"]), EPOCHS
)
def test_interleaving(folder, orders, seeds, scale, epoch):
    own = {"seq_ordering": "interleave", "interleave_gumbel_scale": scale, **seeds}
    assert_same(
        combined(folder, orders, **own), epoch, for_returnn=dict if scale else with_seed_handed_on
    )


@FEWER
@given(
    ORDERS,
    st.fixed_dictionaries(
        {},
        optional={
            "remove_in_between_postfix": st.just({"classes": 0}),
            "repeat_in_between_last_frame_up_to_multiple_of": st.just({"data": 3, "classes": 2}),
            "pad_narrow_data_to_multiple_of_target_len": st.just({"data": ("classes", 2)}),
            "epoch_wise_filter": st.integers(1, 9).map(lambda n: {(2, 6): {"max_mean_len": n}}),
        },
    ),
    EPOCHS,
)
def test_concatenated_sequences(folder, order, more, epoch):
    options = {
        "class": "ConcatSeqsDataset",
        "dataset": hdf(folder, "a"),
        "seq_list_file": str(folder / "joined.txt"),
        "seq_len_file": str(folder / "lengths.py"),
    }
    assert_same({**options, **order, **more}, epoch)


@FEWER
@given(st.sampled_from(["default", "random"]), st.integers(1, 3), SEEDS, SHARDS, EPOCHS)
def test_distributed_files(folder, ordering, parts, seeds, shard, epoch):
    pytest.importorskip("tree")
    options = {
        "class": "DistributeFilesDataset",
        "files": [str(folder / f"part{number}.hdf") for number in range(9)],
        "get_sub_epoch_dataset": lambda files: {
            "class": "HDFDataset",
            "files": files,
            "seq_ordering": "random",
        },
        "seq_ordering": ordering,
        "partition_epoch": parts,
        "sharding_fix": True,
        "use_worker_proc": False,
    }
    assert_same({**options, **seeds, **shard}, epoch)


@FEWER
@given(st.sampled_from(["default", "random", "sorted"]), SEEDS, CUTS, EPOCHS)
def test_generated_datasets(ordering, seeds, cut, epoch):
    common = {"num_seqs": 6, "seq_ordering": ordering, **seeds, **cut}
    if ordering != "sorted":  # RETURNN does not sort generated data.
        assert_same({"class": "Task12AXDataset", **common}, epoch)
    assert_same({"class": "DummyDataset", "input_dim": 3, "output_dim": 4, **common}, epoch)


def test_an_infinite_dataset():
    assert_same({"class": "Task12AXDataset"}, 3, limit=30)


@pytest.mark.parametrize("window", [2, 3, 5])
def test_window(window):
    dummy = {"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 2, "seq_len": 4}
    assert_same({**dummy, "window": window}, 1)


@pytest.mark.parametrize("size", [1, 4, 37, 50])
def test_laplace_ordering_of_a_stream(folder, size):
    from returnn.datasets.postprocessing import LaplaceOrdering as TheirOrdering

    options = {"class": "PostprocessingDataset", "dataset": hdf(folder, "a", seq_ordering="random")}
    ours = DATASETS.build({**options, "map_seq_stream": LaplaceOrdering(size)}).epoch(2)
    expected = theirs({**options, "map_seq_stream": TheirOrdering(size)}, 2)
    assert [seq.tag for seq in ours] == [tag for tag, _ in expected]
