import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.datasets import Loader, PostprocessingDataset


def streamed(data, function=lambda seqs, **_: seqs, *, counted=False):
    return PostprocessingDataset(
        data, map_seq_stream=function, map_seq_stream_preserves_num_seqs=counted
    )


def rows(batches):
    return [(batch.index, batch.tags, batch["data"].tolist()) for batch in batches]


@pytest.mark.filterwarnings("ignore:.*drops")
@given(
    sizes=st.lists(st.integers(1, 9), min_size=8, max_size=30),
    limit=st.sampled_from([{"batch_size": 3}, {"max_frames": 27}]),
    extra=st.sampled_from([{}, {"chunking": (4, 3)}, {"min_seq_length": 3}, {"drop_last": True}]),
    uneven=st.sampled_from(["split", "drop", "allow"]),
    world_size=st.integers(1, 3),
)
def test_a_stream_is_batched_as_its_sequences_are(ramps, sizes, limit, extra, uneven, world_size):
    data = ramps([5, 5, 5, *sizes])
    for rank in range(world_size):
        options = {**limit, **extra, "uneven": uneven, "rank": rank, "world_size": world_size}
        assert rows(Loader(streamed(data, counted=True), **options)) == rows(
            Loader(data, **options)
        )


def test_only_a_counted_stream_has_a_length(ramps):
    assert len(Loader(streamed(ramps([1] * 5), counted=True), batch_size=2)) == 3
    loader = Loader(streamed(ramps([1] * 5)), batch_size=2)
    for unknown in (loader.__len__, loader.padding_share):
        with pytest.raises(TypeError, match="is a stream"):
            unknown()
    assert loader
    assert len(list(loader)) == 3


def test_ranks_cannot_split_a_stream_of_unknown_length(ramps, ids):
    data = streamed(ramps([1] * 5))
    with pytest.raises(ValueError, match=r'unknown length.*uneven="drop".*uneven="allow"'):
        iter(Loader(data, batch_size=2, rank=0, world_size=2))
    with pytest.warns(UserWarning, match="drops the last 1 sequence"):
        assert ids(Loader(data, batch_size=2, rank=0, world_size=2, uneven="drop")) == [[0, 1]]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_stream_resumes_from_every_state(ramps, contents, num_workers):
    def thin_out(seqs, *, rng, **_):
        return (seq for seq in seqs if rng.random() < 0.8)

    def new(**options):
        return Loader(streamed(ramps(range(1, 9)), thin_out), max_frames=14, **options)

    loader = new()
    states, batches = zip(*((loader.state_dict(), b) for _ in "12" for b in loader), strict=True)
    for done, state in enumerate(states, 1):
        resumed = new(num_workers=num_workers, start_method="fork")
        resumed.load_state_dict(state)
        passes = [list(resumed) for _ in range(state["epoch"], 3)]
        assert contents(itertools.chain(*passes)) == contents(batches[done:])


def test_a_stream_resumes_on_other_ranks(ramps, ids):
    def new(rank, world_size):
        data = streamed(ramps([1] * 13), counted=True)
        return Loader(data, batch_size=2, rank=rank, world_size=world_size)

    first = new(1, 2)
    next(iter(first))
    loaders = [new(rank, 3) for rank in range(3)]
    for loader in loaders:
        loader.load_state_dict(first.state_dict())
    assert [len(loader) for loader in loaders] == [3, 3, 3]
    rest = [i for loader in loaders for batch in ids(loader) for i in batch]
    assert sorted(rest) == list(range(4, 13))


def test_a_new_iteration_goes_on_without_reading_the_stream_again(ramps):
    data = ramps([1] * 4)
    loader = Loader(streamed(data), batch_size=2)
    data.reads.clear()
    batches = [next(iter(loader)) for _ in range(3)]
    assert [(batch.epoch, batch.index) for batch in batches] == [(1, 0), (1, 1), (2, 0)]
    assert data.reads == [0, 1, 2, 3, 0, 1]


def test_an_endless_stream_gives_batches_for_as_long_as_one_likes(ramps):
    def endless(seqs, **_):
        return ({"data": np.ones(2, np.int32), "id": np.int32(i)} for i in itertools.count())

    loader = Loader(streamed(ramps([1]), endless), batch_size=2, num_workers=1, start_method="fork")
    assert next(itertools.islice(loader, 50, None))["id"].tolist() == [100, 101]


def test_a_failure_that_is_read_ahead_comes_after_the_earlier_batches(ramps):
    def fail(seqs, **_):
        yield from itertools.islice(seqs, 9)
        raise OverflowError

    loader = Loader(
        streamed(ramps([1] * 20), fail, counted=True), batch_size=2, rank=1, world_size=2
    )
    seen = []
    with pytest.raises(OverflowError):
        seen.extend(batch["id"].tolist() for batch in loader)
    assert seen == [[2, 3], [6, 7]]


def test_what_a_worker_filters_from_a_stream_is_said_once(ramps):
    data = streamed(ramps([1, 5, 1]))
    loader = Loader(data, batch_size=2, max_seq_length=2, num_workers=1, start_method="fork")
    with warnings.catch_warnings(record=True, action="always") as said:
        assert len([*loader, *loader]) == 2
    assert sum("drops 1 of 3" in str(warning.message) for warning in said) == 1
