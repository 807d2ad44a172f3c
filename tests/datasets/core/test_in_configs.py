"""A RETURNN dict means the same in a config, and after that is saved and loaded again."""

import math

import pytest

from toolkit import params
from toolkit.datasets import (
    CachedDataset,
    ConcatDataset,
    DummyDataset,
    LaplaceOrdering,
    PostprocessingDataset,
    Sequential,
    Spec,
)
from toolkit.registry import DATASETS

DUMMY = {"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 6}
WORDS = {"dtype": "int32", "shape": [None], "num_classes": 9}
STATIC = {"class": "StaticDataset", "data": [{"data": [1, 2]}, {"data": [3]}]}


def as_nodes(value):
    if not isinstance(value, dict):
        return value
    items = {key: as_nodes(item) for key, item in value.items()}
    return params.of(items.pop("class"), **items) if "class" in items else items


@pytest.mark.parametrize("suffix", [".txt", ".pb"])
@pytest.mark.parametrize(
    "options",
    [
        {**DUMMY, "seq_ordering": "random", "_num_shards": 2, "_shard_index": 1},
        {**DUMMY, "estimated_num_seqs": 281241 / 20, "cache_byte_size": 1e9},
        {**STATIC, "spec": {"data": WORDS}},
        {**STATIC, "spec": {"data": Spec(**WORDS)}},
        {"class": "CachedDataset", "dataset": DUMMY, "max_bytes": 1e9},
        {
            "class": "CombinedDataset",
            "datasets": {"a": DUMMY, "b": STATIC},
            "data_map": {("a", "data"): "data", ("b", "data"): "words"},
            "seq_ordering": "random_dataset",
        },
        {
            "class": "PostprocessingDataset",
            "dataset": STATIC,
            "map_seq_stream": Sequential(LaplaceOrdering(2)),
        },
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_nodes_give_the_epochs_of_the_dict(tmp_path, options, suffix):
    path = tmp_path / f"saved{suffix}"
    params.save(as_nodes(options), path)
    assert b"datasets._" not in path.read_bytes()
    assert list(params.load(path).Instantiate().epoch(2)) == list(DATASETS.build(options).epoch(2))


def test_counts_in_yaml_stay_counts(write):
    path = write("data.yaml", "class: DummyDataset\ninput_dim: 2\noutput_dim: 3\nnum_seqs: 7")
    assert len(params.load(path).Instantiate()) == 7


def test_a_whole_number_may_be_written_as_a_float():
    assert len(list(DummyDataset(2, 3, 1e1, partition_epoch=2.0).epoch(2))) == 5
    assert len(list(CachedDataset(DUMMY, math.inf).epoch(1))) == 6
    with pytest.raises(ValueError, match=r"partition_epoch must be a whole number; found 2\.5"):
        DummyDataset(2, 3, 10, partition_epoch=2.5)


def test_a_child_may_be_a_function_that_returns_it():
    assert len(ConcatDataset([lambda: DUMMY, lambda: DummyDataset(2, 3, 1)])) == 7


def test_a_stream_is_true_though_it_has_no_length():
    assert PostprocessingDataset(DUMMY, map_seq_stream=LaplaceOrdering(2))
    assert not DummyDataset(2, 3, 0)
