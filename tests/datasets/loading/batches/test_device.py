import copy

import pytest

from toolkit import ToolkitError
from toolkit.datasets import Loader

torch = pytest.importorskip("torch")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("options", [{}, {"pack": 9}, {"pad_side": "left"}])
def test_batches_arrive_as_tensors_on_the_device(ramps, contents, device, options):
    data = ramps([3, 1, 4, 1, 5, 9, 2])
    plain, loader = (Loader(data, batch_size=2, device=to, **options) for to in (None, device))
    assert loader.peek()["data"].device.type == device
    expected, found = list(plain), list(copy.deepcopy(loader))
    assert contents(found) == contents(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.lengths["data"].device.type == "cpu"
        for name in ("mask", "segments", "positions"):
            derived = getattr(ours, name)("data")
            assert derived.device.type == device
            assert derived.tolist() == getattr(theirs, name)("data").tolist()


@NEEDS_GPU
def test_a_copy_never_overwrites_a_batch_that_the_gpu_has_yet_to_use(ramps):
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in Loader(ramps([50_000] * 40), batch_size=2, device="cuda"):
        busy @ busy
        sums.append(batch["data"].sum())
    expected = [int(batch["data"].sum()) for batch in Loader(ramps([50_000] * 40), batch_size=2)]
    assert [total.item() for total in sums] == expected


def test_a_device_that_does_not_exist_is_refused_at_once(ramps):
    with pytest.raises(ToolkitError, match="expected a PyTorch device"):
        Loader(ramps([1]), batch_size=1, device="gpu")
    if not torch.cuda.device_count():
        with pytest.raises(ToolkitError, match="finds no GPU"):
            Loader(ramps([1]), batch_size=1, device="cuda")
