"""What runs ask of datasets, through the names that `datasets` offers to other packages."""

import pickle

import numpy as np
import pytest

from toolkit.datasets import ConcatDataset, Loader, MapDataset, PostprocessingDataset, Seq
from toolkit.datasets._api import ignores_run_seed, set_run_seed, show_sequences, tag_being_read


@pytest.fixture(autouse=True)
def _no_run_afterwards():
    yield
    set_run_seed(None)


def shuffled(**options):
    return MapDataset([[number] for number in range(20)], seq_ordering="random", **options)


def test_the_order_follows_a_run_that_starts_later_also_in_another_process(tags):
    dataset = ConcatDataset([shuffled()], random_seed_offset="run")
    assert tags(dataset) == tags(shuffled())
    set_run_seed(3)
    sent = pickle.dumps(dataset)
    assert tags(dataset) == tags(shuffled(random_seed_offset=3)) != tags(shuffled())
    set_run_seed(None)
    assert tags(pickle.loads(sent)) == tags(shuffled(random_seed_offset=3))


def test_only_a_shuffle_that_nobody_chose_a_seed_for_ignores_the_run():
    set_run_seed(3)
    assert ignores_run_seed(ConcatDataset([shuffled()]))
    chosen = [shuffled(random_seed_offset="run"), shuffled(fixed_random_seed=1), MapDataset([[1]])]
    assert not any(map(ignores_run_seed, chosen))


def test_the_users_own_exception_carries_the_tag():
    dataset = PostprocessingDataset(
        shuffled(), map_seq=lambda seq: {"data": [1 // int(seq["data"][0])]}
    )
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(dataset, batch_size=4))
    assert tag_being_read(caught.value) == "seq-0"
    assert tag_being_read(ValueError("While reading sequence 'seq-0'")) is None


def test_a_sequence_is_shown_with_what_sets_it_apart_and_in_bounded_space():
    values = {"a": [1.0, 2.0], "b": [0.0], "odd": [np.nan, 50.0, *[1.0] * 100_000]}
    batch = [Seq(tag, {"x": np.array(each)}) for tag, each in values.items()]
    shown = show_sequences(None, batch, [2])
    assert shown.splitlines()[-1].strip().split("; ") == [
        "1 NaN (none of the 2 others have any)",
        "the longest, with length 100,002 (others: 1 to 2)",
        "values 1 to 50 (others: 0 to 2)",
    ]
    assert len(shown) < 1000
