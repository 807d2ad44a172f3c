import pytest

torch = pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: torch.arange(12).view(3, 4), "Tensor(3, 4) int64 cpu, range [0, 11]"),
        (lambda: torch.tensor(0.5), "Tensor() float32 cpu, value 0.5"),
        (
            lambda: (torch.arange(-1, 9) / 0).bfloat16(),
            "Tensor(10,) bfloat16 cpu, 1 NaN, 9 inf",
        ),
        (
            lambda: torch.nn.Parameter(torch.ones(9)),
            "Parameter(9,) float32 cpu requires_grad, range [1, 1]",
        ),
        (lambda: torch.ones(9, dtype=torch.bool), "Tensor(9,) bool cpu, range [True, True]"),
        (lambda: torch.ones(9, dtype=torch.uint16), "Tensor(9,) uint16 cpu, range [1, 1]"),
        (lambda: torch.empty(2, 3, device="meta"), "Tensor(2, 3) float32 meta"),
        (
            lambda: torch.eye(9).to_sparse(),
            "Tensor(9, 9) float32 cpu sparse_coo, 9 stored, range [1, 1]",
        ),
        (
            lambda: torch.eye(9).to_sparse_csr(),
            "Tensor(9, 9) float32 cpu sparse_csr, 9 stored, range [1, 1]",
        ),
        (
            lambda: torch.ones(1).expand(10**6, 10**6),
            "Tensor(1000000, 1000000) float32 cpu, range [1, 1]",
        ),
        (lambda: torch.nn.Linear(2, 3), "Linear(in_features=2, out_features=3, bias=True)"),
    ],
)
def test_a_tensor_has_a_short_summary(shown, make, text):
    assert shown(make()) == text


def test_a_chain_goes_through_modules_to_a_parameter_and_its_gradient(report):
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(5, 7)])})
    model.layers[0].weight.grad = torch.full((7, 5), torch.nan)
    text = report("1 / 0, model.layers[0].weight.grad", {"model": model})
    assert "model.layers[0].weight = Parameter(7, 5)" in text
    assert "model.layers[0].weight.grad = Tensor(7, 5) float32 cpu, 35 NaN" in text


def test_a_slice_of_a_tensor_has_its_own_shape(report):
    text = report("1 / 0, logits[:, :-1]", {"logits": torch.ones(4, 9)})
    assert "logits[:, :-1] = Tensor(4, 8) float32 cpu, range [1, 1]" in text


def test_a_subclass_is_read_without_running_its_code(shown):
    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)

    assert shown(torch.ones(9).as_subclass(Logged)) == "Logged(9,) float32 cpu, range [1, 1]"
    assert calls == []


@pytest.mark.parametrize(
    "failure_source",
    [
        "raise RuntimeError('CUDA error: device-side assert triggered', [held] and 0)",
        "raise torch.OutOfMemoryError([held] and 'no room')",
        "try: raise torch.OutOfMemoryError()\nexcept Exception: raise OSError([held] and 0)",
    ],
)
def test_nothing_prints_a_tensor_after_a_device_error(report, failure_source):
    class Holder:
        def __init__(self):
            self.state = {"x": torch.ones(9)}

        def __repr__(self):
            return "read the tensor"

    names = {"torch": torch, "held": Holder()}
    assert "read the tensor" in report("raise RuntimeError([held] and 0)", names)
    assert "held = <Holder state={'x': <Tensor(9,)" in report(failure_source, names)


def test_torch_workers_show_their_own_variables(crash):
    result = crash("""
        import torch
        from torch.utils.data import DataLoader
        from toolkit import diagnostics

        class Clips:
            def __len__(self): return 2
            def __getitem__(self, index):
                path = f"clip_{index + 40}.wav"
                return {}[path]

        def rank_main(rank):
            port = 123 * 1000
            raise OSError(port % 7)

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                try:
                    list(DataLoader(Clips(), num_workers=1, multiprocessing_context=method))
                except KeyError as error:
                    print(diagnostics.capture(error).text())
            torch.multiprocessing.start_processes(rank_main, start_method="fork")
    """)
    assert result.stdout.count("in DataLoader worker process 0") == 2
    assert result.stdout.count("path = 'clip_40.wav'\nKeyError: 'clip_40.wav'\n") == 2
    assert "port = 123000" in result.stderr


def test_only_plain_tensors_in_main_memory_are_read_after_a_device_error(report):
    class Remote(torch.Tensor): ...

    names = {"near": torch.ones(9), "far": torch.ones(9).as_subclass(Remote)}
    text = report("raise RuntimeError([near, far] and 'CUDA out of memory')", names)
    assert "near = Tensor(9,) float32 cpu, range [1, 1]" in text
    assert "far = Remote(9,) float32 cpu, values not read" in text
