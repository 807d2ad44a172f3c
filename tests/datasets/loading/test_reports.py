import numpy as np
import pytest

from toolkit import diagnostics
from toolkit.datasets import DataError, HDFDataset, HDFWriter, Loader, PostprocessingDataset


def report_of(function):
    with pytest.raises(ZeroDivisionError) as caught:
        function()
    return diagnostics.capture(caught.value, with_vars=False).text()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_crash_in_the_loop_shows_the_batch(ramps, num_workers):
    def train():
        loader = Loader(
            ramps([1] * 9),
            batch_size=2,
            name="lessons",
            num_workers=num_workers,
            start_method="fork",
        )
        for batch in loader:
            list(Loader(ramps([1]), batch_size=1, name="exam"))
            print(1 / (batch.index - 2))

    report = report_of(train)
    assert all(fact in report for fact in ("lessons", "epoch", "seq-4", "seq-5"))
    assert not any(other in report for other in ("exam", "seq-3", "seq-6"))


def test_a_crash_while_fetching_shows_that_batch_and_not_the_one_before(ramps):
    def fail(seq, *, seq_idx, **_):
        return {**seq, "id": np.int32(1 // (seq_idx - 3))}

    loader = Loader(PostprocessingDataset(ramps([1] * 9), map_seq=fail), batch_size=2)
    report = report_of(lambda: list(loader))
    assert "was fetching batch 1 of epoch 1" in report
    assert (report.count("seq-2"), report.count("seq-1")) == (1, 0)


def test_a_crash_after_a_break_shows_no_batch(ramps):
    def train():
        for _ in Loader(ramps([1] * 9), batch_size=2):
            break
        return 1 / 0

    assert "seq-0" not in report_of(train)


@pytest.mark.parametrize("damage", ["truncated", "replaced"])
def test_a_file_that_changes_between_batches_is_a_data_error(tmp_path, damage):
    def write(path, value):
        with HDFWriter(path) as writer:
            for index in range(8):
                writer.write(f"clip-{index}", {"data": np.full(9000, value, np.float32)})
        return path

    path = write(tmp_path / "a.hdf", 1)
    iteration = iter(Loader(HDFDataset(files=[path]), batch_size=2))
    first = next(iteration)
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:4000])
    else:
        write(tmp_path / "b.hdf", 2).replace(path)
    with pytest.raises(DataError, match=r"a\.hdf"):
        list(iteration)
    assert first["data"].min() == first["data"].max() == 1
