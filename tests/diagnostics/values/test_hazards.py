"""Values that it would kill the process to read."""

import pytest

SHOW = """
    from toolkit import diagnostics

    class Holder:
        def __init__(self, array): self.parts = {"array": array}
        def __repr__(self): return f"Holder({self.parts})"

    class Wordy(Exception):
        def __str__(self): return str(self.args[0])

    def show(array):
        held = Holder(array)
        for kind in (ValueError, Wordy):
            try:
                raise kind([array, held, array[1:]])
            except Exception as error:
                print(diagnostics.capture(error).text())
"""


def test_a_tensor_whose_storage_was_freed_or_shrunk_is_not_read(crash):
    pytest.importorskip("torch")
    result = crash(f"""{SHOW}
    import collections, torch
    for size in (0, 2004):
        flat = torch.ones(1000)
        view = flat[500:504]
        flat.untyped_storage().resize_(size)
        held = Holder(collections.deque([view]) if size else view)
        for kind in (ValueError, Wordy):
            try:
                raise kind([view, held])
            except Exception as error:
                print(diagnostics.capture(error).text())
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("view = Tensor(4,) float32 cpu, storage freed") == 4


def test_an_array_whose_memory_was_closed_or_whose_file_shrank_is_not_read(crash):
    result = crash(f"""{SHOW}
    import mmap, os
    import numpy as np
    mapped = np.memmap("data", "float32", "w+", shape=(10_000,))
    show(mapped)
    os.truncate("data", 0)
    show(mapped[5000:])
    shared = mmap.mmap(-1, 80)
    array = np.ndarray(10, buffer=shared)
    shared.close()
    show(array)
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("array = ndarray(10000,) float32, range [0, 0]") == 2
    assert result.stdout.count("array = ndarray(5000,) float32, memory unmapped") == 2
    assert result.stdout.count("array = ndarray(10,) float64, memory unmapped") == 2


def test_after_one_failed_read_of_a_device_no_other_is_tried(report, monkeypatch):
    torch = pytest.importorskip("torch")
    tries = []

    class Remote(torch.Tensor): ...

    def fail(tensor):
        tries.append(tensor)
        raise RuntimeError

    monkeypatch.setattr(torch, "aminmax", fail)
    names = {name: torch.ones(9).as_subclass(Remote) for name in "abc"}
    assert report("raise OSError([a, b, c] and 0)", names).count("values not read") == 3
    assert len(tries) == 1


@pytest.mark.parametrize(
    "failure",
    [
        "table = torch.nn.Embedding(3, 2).cuda(); table(ids).sum().item()",
        "ids.new_empty(1 << 45)",
    ],
    ids=["device-side assert", "out of memory"],
)
def test_a_report_survives_a_failure_on_a_gpu(crash, failure):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs CUDA")
    result = crash(f"import torch\nids = torch.arange(9).cuda()\n{failure}")
    assert result.returncode == 1
    assert "ids = Tensor(9,) int64 cuda:0, values not read" in result.stderr
