import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class Whiten(nn.Module):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)


class Length(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + (x * self.scale).square().sum(-1, keepdim=True).sqrt()


class Model(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.encoder = nn.ModuleDict({"layers": nn.Sequential(nn.Identity(), layer)})
        self.head, self.call = nn.Linear(4, 3), call

    def forward(self, x):
        logits = self.head(self.call(self.encoder["layers"], x))
        return logits.masked_fill(torch.arange(3, device=x.device) == 2, -torch.inf)


def train(model, *batches):
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches:
        loss = nn.functional.cross_entropy(model(x), torch.zeros(2, dtype=int, device=x.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def good():
    return torch.arange(8.0).reshape(2, 4)


def silent():
    return good() * torch.tensor([[1.0], [0.0]])


def test_a_healthy_step_with_a_mask_has_no_origin(found):
    assert found(lambda: train(Model(Whiten()), good()))[0] is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_forward_nan_is_named_with_its_module_line_and_inputs(found, device, autocast):
    model = Model(Whiten()).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        origin, line = found(lambda: train(model, silent().to(device), good().to(device)))
    assert (origin.kind, origin.operation, origin.direction) == ("made", "div", "forward")
    assert (origin.module, origin.module_type) == ("encoder.layers.1", "Whiten")
    assert "x.std" in line
    assert [summary.split()[:2] for summary in origin.inputs] == [
        ["Tensor(2,", "4)"],
        ["Tensor(2,", "1)"],
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: checkpoint(layer, x.requires_grad_(), use_reentrant=True),
    ],
    ids=["plain", "checkpoint", "reentrant"],
)
def test_a_backward_nan_is_named_by_its_forward_line(found, device, call):
    model = Model(Length(), call).to(device)
    origin, line = found(lambda: train(model, silent().to(device), good().to(device)))
    assert (origin.direction, origin.module) == ("backward", "encoder.layers.1")
    assert (origin.operation, origin.value) == ("SqrtBackward0", "infinity")
    assert ".sqrt()" in line
    assert "It became NaN in `PowBackward0`" in origin.describe()


def test_a_custom_function_and_a_change_to_a_view_are_named_in_backward(found):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.sqrt()

        @staticmethod
        def backward(context, gradient):
            return gradient / 0

    def change(x):
        x = x.clone()
        x[:1].sqrt_()
        return x * 2

    for function, text in ((Root.apply, "x.sqrt()"), (change, ".sqrt_()")):
        x = torch.zeros(2, requires_grad=True)
        origin, line = found(lambda: torch.autograd.grad(function(x).sum(), x)[0].sum().item())  # noqa: B023
        assert origin.direction == "backward"
        assert text in line


def test_a_compiled_model_and_a_part_that_is_called_alone_keep_their_paths(found):
    model = Model(Whiten())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert found(lambda: train(compiled, silent()))[0].module == "encoder.layers.1"
    assert found(lambda: model.encoder["layers"][1](silent()))[0].module == "encoder.layers.1"


def test_a_nan_in_the_data_is_not_blamed_on_a_layer(found):
    x = good()
    x[0, 0] = torch.nan
    origin, _ = found(lambda: train(Model(Length()), x))
    assert origin.kind == "data"
    assert "came in with the data" in origin.describe()


def test_a_nan_in_the_weights_or_the_optimizer_is_named(found):
    model = Model(Length())
    optimizer = torch.optim.Adam(model.parameters())
    model.head(good()).sum().backward()
    optimizer.step()
    optimizer.state[model.head.bias]["exp_avg"][0] = torch.nan
    origin, _ = found(lambda: (optimizer.step(), model(good()).sum().item()))
    assert origin.holder == "the optimizer's exp_avg of the parameter head.bias"
    origin, _ = found(lambda: train(model, good()))
    assert (origin.kind, origin.holder) == ("weights", "the parameter head.bias")


@pytest.mark.parametrize(
    "remove",
    [
        lambda x: torch.where(x.isnan(), 0, x),
        torch.nan_to_num,
        lambda x: x.masked_fill_(x.isnan(), 0),
        lambda x: x[~x.isnan()],
        lambda x: x[1:],
        torch.nansum,
    ],
)
@pytest.mark.parametrize("is_removed_first", [True, False])
def test_a_nan_that_is_removed_is_not_it(found, remove, is_removed_first):
    def step(fails):
        harmless = torch.arange(3.0) / torch.arange(3.0)
        x = remove(harmless) if is_removed_first else harmless
        real = (x - 5 * fails).log()
        return (real if is_removed_first else real[1:]).sum().item(), harmless

    assert ".log()" in found(lambda: step(True))[1]
    if is_removed_first:
        assert found(lambda: remove(torch.arange(3.0) / torch.arange(3.0)).sum().item())[0] is None


def test_a_nan_in_ignored_padding_is_not_it(found):
    def step():
        rows = torch.tensor([[0.0], [1.0]])
        padded = rows / rows
        logits = padded + torch.tensor([[1.0, 1.0], [1.0, -1.0]]).sqrt()
        return nn.functional.cross_entropy(logits, torch.tensor([-100, 0])).item()

    assert found(step)[0].operation == "sqrt"


def test_a_nan_that_where_hides_only_in_forward_is_explained(found):
    x = torch.tensor([-1.0, 1.0], requires_grad=True)

    def step():
        torch.where(x > 0, x.sqrt(), 0).sum().backward()
        return x.grad.norm().item()

    origin, _ = found(step)
    assert origin.operation == "sqrt"
    assert "came back in the gradient" in origin.describe()


def test_a_row_that_is_wholly_masked_is_blamed_on_the_softmax(found):
    def step():
        scores = good().masked_fill(good() > 2, -torch.inf)
        return scores.softmax(-1).sum().item()

    origin, line = found(step)
    assert "softmax" in line
    assert "constant that the program set with `masked_fill`" in origin.describe()


def test_an_overflow_is_named_whether_it_is_logged_or_becomes_nan(found):
    def overflow():
        return (good() * 100).exp()

    for step in (lambda: overflow().sum().item(), lambda: overflow().softmax(-1).sum().item()):
        origin, _ = found(step)
        assert (origin.operation, origin.value) == ("exp", "infinity")


def test_uninitialised_memory_is_named_only_if_it_is_read(found, request):
    # In this mode, PyTorch fills new memory with NaN.
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)

    def step(rows):
        buffer = torch.empty(2, 4)
        for row in range(rows):
            buffer[row] = good()[row]
        return buffer.sum().item()

    assert found(lambda: step(2))[0] is None
    origin, line = found(lambda: step(1))
    assert origin.kind == "uninitialised"
    assert "torch.empty" in line


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_that_the_scaler_skips_is_not_it(found, device):
    model = Model(Whiten()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        scaler = torch.amp.GradScaler(device, init_scale=2.0**40)
        with torch.autocast(device, torch.float16):
            loss = model(x.to(device))[:, :2].float().sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        return loss, norm

    assert found(lambda: step(good())[0].item())[0] is None
    assert found(lambda: step(good())[1].item())[0].kind == "scaled"
    origin, _ = found(lambda: (step(good()), step(silent())[0].item()))
    assert (origin.kind, origin.module) == ("made", "encoder.layers.1")


def test_a_nan_that_an_operation_refuses_is_named(found):
    def step():
        with pytest.raises(RuntimeError, match="probability"):
            torch.multinomial(Whiten()(silent()).abs(), 1)

    assert "x.std" in found(step)[1]


def test_the_numbers_are_those_of_an_unwatched_run(found):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.lstm, self.norm = nn.LSTM(4, 4, batch_first=True), nn.BatchNorm1d(4)

        def forward(self, x):
            mask = nn.Transformer.generate_square_subsequent_mask(2)
            self.norm(x / x)
            return self.lstm(self.attention(x[None], mask))[0][0]

    plain = Model(Mixed())
    watched = copy.deepcopy(plain)
    torch.manual_seed(0)
    train(plain, good(), good())
    drawn = torch.rand(1)
    torch.manual_seed(0)
    found(lambda: train(watched, good(), good()))
    assert torch.rand(1) == drawn
    torch.testing.assert_close(
        watched.state_dict(), plain.state_dict(), rtol=0, atol=0, equal_nan=True
    )


def test_unusual_tensors_pass(found):
    def step():
        table = nn.Embedding(3, 2, sparse=True)
        table(torch.tensor([1])).sum().backward()
        torch.optim.SGD(table.parameters(), 0.1).step()
        torch.ones(2, device="meta").exp()
        torch.ones(2).to(torch.float8_e4m3fn).float()
        torch.vmap(torch.func.grad(torch.sin))(torch.ones(2))
        with torch.inference_mode():
            return (torch.zeros(2, dtype=torch.complex64) / 0).abs().sum().item()

    assert found(step)[0].operation == "div"


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_an_optimizer_that_makes_the_nan_shows_the_tensors_at_fault(found, option):
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))
    used.grad, unused.grad = torch.ones(2), torch.zeros(3)
    optimizer = torch.optim.Adam([used, unused], eps=0, **{option: True})
    origin, line = found(lambda: (optimizer.step(), unused.sum().item()))
    assert "optimizer.step()" in line
    assert "(3,)" in origin.inputs[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_of_two_frameworks_the_one_that_made_the_last_bad_number_is_named(found):
    def step(offset):
        skipped = Whiten()(silent()).sum().item()
        return skipped, np.log(np.ones(2) - offset).sum()

    assert found(lambda: step(0))[0].operation == "div"
    assert found(lambda: step(2))[0].operation == "log"
