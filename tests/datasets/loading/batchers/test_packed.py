import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import ToolkitError
from toolkit.datasets import DataError, Loader, MapDataset, PostprocessingDataset


def documents(batch, key="data"):
    """Take a packed batch apart by its segments."""
    return [
        values[segments == number].tolist()
        for values, segments in zip(batch[key], batch.segments(key), strict=True)
        for number in range(1, segments.max() + 1)
    ]


def streamed(data):
    return PostprocessingDataset(data, map_seq_stream=lambda seqs, **_: seqs)


def test_a_row_holds_whole_sequences_end_to_end(ramps):
    (batch,) = Loader(ramps([4, 3, 2, 2]), batch_size=2, pack=6, pad_values={"data": -1})
    assert batch["data"].tolist() == [[1, 2, 3, 4, 2001, 2002], [1001, 1002, 1003, 3001, 3002, -1]]
    assert batch.segments("data").tolist() == [[1, 1, 1, 1, 2, 2], [1, 1, 1, 2, 2, 0]]
    assert batch.positions("data").tolist() == [[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 1, 0]]
    assert batch.tags == ["seq-0", "seq-2", "seq-1", "seq-3"]
    assert batch["id"].tolist() == [0, 2, 1, 3]
    assert batch.lengths["data"].tolist() == batch.mask("data").sum(1).tolist() == [6, 5]


@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=60),
    rows=st.integers(1, 4),
    multiple=st.sampled_from([None, {"rows": 3, "time": 5}]),
)
def test_each_sequence_comes_whole_and_once(ramps, sizes, rows, multiple):
    data = ramps(sizes, seq_ordering="random")
    loader = Loader(data, batch_size=rows, pack=12, pad_to_multiple=multiple)
    count, share, batches = len(loader), loader.padding_share(), list(loader)
    assert sorted(tag for batch in batches for tag in batch.tags) == sorted(data.tags)
    for batch in batches:
        expected = [data[number]["data"].tolist() for number in batch["id"][: len(batch.tags)]]
        assert list(filter(None, documents(batch))) == list(filter(None, expected))
        places = batch.positions("data")[batch.mask("data")].tolist()
        assert places == [place for document in expected for place in range(len(document))]
    shape = (-(-rows // 3) * 3, 15) if multiple else (rows, 12)
    assert all(batch["data"].shape == shape for batch in batches[:-1])
    assert count == len(batches)
    assert share == pytest.approx(1 - sum(sizes) / sum(batch["data"].size for batch in batches))


@pytest.fixture(scope="module")
def sizes():
    return np.clip(np.random.default_rng(0).lognormal(5, 0.9, 20_000), 8, 2048).astype(int)


def test_rows_are_nearly_full(ramps, sizes):
    loader = Loader(ramps(sizes, seq_ordering="random"), batch_size=8, pack=2048)
    assert loader.padding_share() < 0.005


def test_packing_keeps_to_the_epochs_order_and_does_not_sort_by_length(ramps, sizes):
    batches = list(Loader(ramps(sizes[:9000] // 16 + 1), batch_size=8, pack=129))
    order = np.concatenate([batch["id"] for batch in batches])
    assert np.abs(order - np.arange(len(order))).max() < 4000
    longest = [batch.positions("data").max() for batch in batches[:30]]
    assert abs(np.corrcoef(longest, range(30))[0, 1]) < 0.5


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"rank": 1, "world_size": 3, "uneven": "allow"}]
)
def test_a_stream_is_packed_as_its_sequences_are(ramps, contents, options):
    data = ramps(np.random.default_rng(1).integers(0, 9, 1500))
    planned, stream = (
        Loader(each, batch_size=5, pack=8, **options) for each in (data, streamed(data))
    )
    without_progress = [[(*b[:3], b[4]) for b in contents(loader)] for loader in (planned, stream)]
    assert without_progress[0] == without_progress[1]
    progress = [batch.complete_frac for batch in stream]
    assert progress == sorted(progress)


@pytest.mark.parametrize("wrap", [streamed, lambda data: data])
def test_a_sequence_longer_than_a_row_is_refused_unless_it_is_cut(ramps, wrap):
    data = wrap(ramps([2, 7]))
    with pytest.raises(
        DataError, match=r"'seq-1'.*at most 4 frames.*found 7.*truncate=4.*chunking=4"
    ):
        list(Loader(data, batch_size=9, pack=4))
    (batch,) = Loader(data, batch_size=9, pack=4, truncate=4)
    assert sorted(documents(batch)) == [[1, 2], [1001, 1002, 1003, 1004]]
    (batch,) = Loader(data, batch_size=9, pack=4, chunking=4)
    assert sorted(documents(batch)) == [[1, 2], [1001, 1002, 1003, 1004], [1005, 1006, 1007]]


def test_packing_goes_by_what_a_map_seq_returns(ramps):
    def twice(seq, **_):
        return {**seq, "data": np.repeat(seq["data"], 2)}

    loader = Loader(PostprocessingDataset(ramps([1, 2, 1, 2]), map_seq=twice), batch_size=1, pack=6)
    assert [batch.lengths["data"].tolist() for batch in loader] == [[6], [6]]


def test_each_key_may_have_rows_of_its_own_length():
    sizes = [(4, 1), (4, 1), (2, 2), (8, 1)]
    data = MapDataset(
        [
            {"data": np.full((n, 2), i + 1.0), "classes": np.full(m, i + 1), "text": f"number {i}"}
            for i, (n, m) in enumerate(sizes)
        ]
    )
    (batch,) = Loader(data, batch_size=9, pack={"data": 8, "classes": 2})
    assert batch["data"].shape == (3, 8, 2)
    assert batch["classes"].tolist() == [[3, 3], [4, 0], [1, 2]]
    assert batch.segments("data")[2].tolist() == [1, 1, 1, 1, 2, 2, 2, 2]
    assert batch["text"].tolist() == [f"number {tag[-1]}" for tag in batch.tags]
    with pytest.raises(ToolkitError, match=r"none for \['classes'\]"):
        Loader(data, batch_size=9, pack={"data": 8})


def test_max_frames_counts_whole_rows_and_drop_last_a_batch_with_too_few(ramps):
    assert [len(b["data"]) for b in Loader(ramps([4] * 5), max_frames=9, pack=4)] == [2, 2, 1]
    assert len(Loader(ramps([4] * 5), batch_size=2, pack=4, drop_last=True)) == 2
    assert len(Loader(ramps([4] * 4), batch_size=2, pack=4, drop_last=True)) == 2


def test_packed_rows_are_not_padded_on_the_left(ramps):
    with pytest.raises(ToolkitError, match="Remove pad_side"):
        Loader(ramps([1]), batch_size=1, pack=4, pad_side="left")


def test_a_saved_state_of_a_packing_loader_still_resumes(ramps, ids):
    """The state counts sequences in the packed order, so this holds that order in place."""
    sample = json.loads(
        (Path(__file__).parents[1] / "samples" / "state-v1-packed.json").read_text()
    )
    data = ramps([1 + i * i % 13 for i in range(2000)], seq_ordering="random")
    loader = Loader(data, batch_size=2, pack=16)
    loader.load_state_dict(sample["state"])
    assert ids(itertools.islice(loader, 3)) == sample["next batches"]
    with pytest.raises(ValueError, match="pack: 16 in the state, None here"):
        Loader(data, batch_size=2).load_state_dict(sample["state"])
