"""A row's output depends neither on other rows nor on padding.

The model is called again, in evaluation mode, with one thing in its input changed.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from toolkit._errors import contextmanager
from toolkit._generators import OwnGenerators
from toolkit.replay._audit._events import Call, Check, Op, Rule
from toolkit.replay._audit._values import Where, here, padding_of, tensors, torch

# The second trial repeats the steps before, and has no experiments.
_FIRST_STEP = 2
_MOST_TRIES = 6
# One batch may have sizes or values that mislead.
_LEAST_TIMES = 2
# Without a loader, the first axis need not be rows: it may be a graph's nodes.
_NEVER_ACROSS_ROWS = ("view", "reshape", "softmax", "log_softmax")
_LEAST_PADDING_FOR_A_CONVOLUTION = 8
_NOISE_OF_HALVES = 1e-2

Edit = Callable[[Any], Any]
Trace = list[tuple[str, str, Where | None, Any]]


class RowsRule(Rule):
    checks = {  # noqa: RUF012
        "rows": Check("In evaluation mode, rows do not affect each other", "no rows were known"),
        "padding": Check("A row's output does not depend on padding", "none could be cut"),
        "documents": Check("Packed documents do not see each other", "no position_ids restart"),
    }

    def begin(self) -> None:
        self._tries, self._passes, self._failures = (Counter[object]() for _ in range(3))
        self._is_half = False  # Some operation has been, though the output may not show it.

    def call(self, call: Call) -> None:
        program = self.program
        if program.steps < _FIRST_STEP or call.input is None or not call.has_grad:
            return
        if call.epoch is not None and not call.epoch.feed.trains:
            return
        for check, experiment in (
            ("rows", self._swap_a_row),
            ("padding", self._cut_padding),
            ("documents", self._swap_a_document),
        ):
            key = check, call.module
            is_settled = self._passes[key] or self.outcome.has_failed(check)
            if is_settled or self._tries[key] >= _MOST_TRIES:
                continue
            self._tries[key] += 1
            if program.is_sharded:
                self.outcome.untested[check] = "the weights are sharded"
                continue
            result = None
            # The model may need the shapes that it has had.
            with contextlib.suppress(Exception), _left_as_it_is(call.module):
                result = experiment(call)
            if result is True:
                self._passes[key] += 1
                self.hold(check)
            elif result:
                self._failures[key] += 1
                self.doubt(check, "one batch has failed, and no second could confirm it")
                if self._failures[key] >= _LEAST_TIMES:
                    self.fail(check, *result)

    def _run(self, call: Call, edit: Edit, trace: Trace | None = None, seed: int = 0) -> Any:
        """Return what the model gives to a loss of its own, or else its first array."""
        predictions, stack, halves = [], [call.module], (torch.float16, torch.bfloat16)

        def hear(_: Any, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function, "__name__", "").strip("_")
            if getattr(function, "__module__", None) and "distributed" in function.__module__:
                raise RuntimeError("The other ranks may not take part.")
            op = Op(name, args, kwargs or {}, function(*args, **(kwargs or {})))
            predictions.extend([op.get(0, "input")] * op.is_loss)
            self._is_half |= any(one.dtype in halves for one in tensors(op.result)[:1])
            for result in tensors(op.result)[:1] if trace is not None else ():
                trace.append((name, self.program.name(stack[-1]), here(), result.cpu().clone()))  # type: ignore[union-attr]
            return op.result

        def own(value: Any) -> Any:
            return edit(value).clone()

        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, own, (call.args, call.kwargs)
        )
        mode = type("Trace", (torch.overrides.TorchFunctionMode,), {"__torch_function__": hear})
        hooks = torch.nn.modules.module
        with contextlib.ExitStack() as blocks:
            device = call.input.device
            is_full = call.input.dtype not in halves  # Autocast's noise would hide a small change.
            exact = torch.autocast(device.type, enabled=False) if is_full else torch.no_grad()
            for block in (torch.no_grad(), exact, _draws_of(seed, device)):
                blocks.enter_context(block)
            if trace is not None:
                blocks.enter_context(
                    hooks.register_module_forward_pre_hook(lambda m, _: stack.append(m))
                )
                blocks.enter_context(
                    hooks.register_module_forward_hook(lambda *_: stack.pop() and None)
                )
            with mode():
                output = call.module(*args, **kwargs)
        arrays = (one for one in [*predictions, *tensors(output)] if one.is_floating_point())
        return next(one for one in arrays if one.ndim)

    def _swap_a_row(self, call: Call) -> Any:
        data, rows = call.input, call.epoch.rows if call.epoch else None
        has_time = data.ndim > 2 or (data.ndim == 2 and not data.is_floating_point())
        axes = [0, 1] if has_time else [0]
        if rows is not None and rows not in [data.shape[axis] for axis in axes]:
            return None
        if rows is not None and data.shape[0] == rows and data.shape[1:2] != (rows,):
            axes = [0]
        base, found = self._run(call, _same), None
        if _changes(base, self._run(call, _same)).any():
            return None
        for axis in axes:
            count = data.shape[axis]
            if count < 2:
                return None
            other = data.clone()
            other.select(axis, 0).copy_(data.select(axis, 1))
            edit = _replacing(data, other)
            changes = _changes(base, self._run(call, edit))
            sizes = {count * (size - less) for size in (1, *data.shape) for less in (0, 1)}
            if not changes.any() or not sizes & {*base.shape[:2]}:
                return None
            if _is_confined(changes, count):
                # Where both axes have that size, the model may take the wrong one for the rows.
                return axis == 0 or data.shape[0] != rows or None
            if found is None and rows in (None, count):
                found = self._first_mixing(call, edit, count, is_known=rows is not None)
        return found

    def _first_mixing(self, call: Call, edit: Edit, rows: int, *, is_known: bool) -> Any:
        before: Trace = []
        after: Trace = []
        self._run(call, _same, before), self._run(call, edit, after)
        for (name, layer, where, old), (*_, new) in zip(before, after, strict=False):
            is_comparable = rows in old.shape and old.shape == new.shape
            if not is_comparable or _is_confined(_changes(old, new), rows):
                continue
            # These are statistics of the batch on purpose, as in a GAN's critic.
            is_meant = name == "batch_norm" or len(self.program.observer.living("optimizer")) > 1
            if (is_meant or not is_known) and name not in _NEVER_ACROSS_ROWS:
                self.doubt("rows", f"they may mix on purpose in `{name}`, in {layer}")
                return None
            return where, (
                f"With another first row in the batch, the other rows' outputs change. They mix "
                f"first in `{name}`, in {layer}. Look for a reshape where a transpose is needed, "
                "the wrong dim, or a missing batch_first=True."
            )
        return None

    def _cut_padding(self, call: Call) -> Any:
        data = call.input
        if (padding := padding_of(data)) is None:
            return None
        (rows, time), length = data.shape[:2], min(padding.lengths)
        row, kept = padding.lengths.index(length), length + 1  # An end token may look like padding.
        if any(isinstance(m, torch.nn.modules.conv._ConvNd) for m in call.layers):
            # It sees a few frames past the end, and has to.
            kept = (length + time) // 2
            if time - length < _LEAST_PADDING_FOR_A_CONVOLUTION:
                return None

        def alone(value: Any) -> Any:
            is_square = value.shape == (time, time) and value is not data
            return value[[row, row]] if value.shape[:1] == (rows,) and not is_square else value

        def cut(value: Any) -> Any:
            if value.shape == (time, time) and value is not data:  # A mask of attention.
                return value[:kept, :kept]
            if value.shape[:2] != (rows, time):
                return alone(value)
            if len(value[row, kept:].unique()) > 1:
                raise ValueError("It holds more than padding there.")
            return alone(value)[:, :kept]

        if time in (rows, kept):
            return None
        whole, short = self._run(call, alone), self._run(call, cut)
        if _changes(whole, self._run(call, alone, seed=1)).any():  # Another shape has other draws.
            return None
        if whole.shape != short.shape:
            whole, short = (
                _by_time(t, size)[:, : length - 1] for t, size in ((whole, time), (short, kept))
            )
        change = float((whole - short).abs().max() / whole.abs().max())
        noise = 10 * max(_noise(whole), _NOISE_OF_HALVES * self._is_half)
        if not change > noise:
            return change <= noise or None
        return call.where, (
            f"The output of {type(call.module).__name__} for a row of length {length} changes by "
            f"{change:.1%} when it is padded to {time} and not to {kept}, so it depends on the "
            "rest of the batch. Mask the padding in pooling and attention, and pack a recurrent "
            "layer's input."
        )

    def _swap_a_document(self, call: Call) -> Any:
        data, positions = call.input, call.kwargs.get("position_ids")
        if positions is None or positions.shape != data.shape or data.ndim != 2:
            return None
        is_start = (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1) & (positions[:, :-2] > 1)
        if not is_start.any():
            return None
        row, before = is_start.nonzero()[0].tolist()
        start, other = before + 1, data.clone()
        other[row, :start] = data[row, start + 1]
        outputs = self._run(call, _same), self._run(call, _replacing(data, other))
        changes = _changes(*outputs).reshape(len(data), -1, outputs[0].shape[-1])
        if not changes[row, start : start + 2].any():
            return bool(changes.any()) or None
        return call.where, (
            f"In {type(call.module).__name__}, a packed document's output changes with the one "
            "before it, though its position_ids begin again. Give the attention a mask for each "
            "document, or use a kernel that reads their bounds."
        )


@contextmanager
def _left_as_it_is(model: Any) -> Iterator[None]:
    """A model may keep a state between its calls."""
    kept = [(part, {**vars(part)}, {**part._buffers}) for part in model.modules()]
    try:
        for part, *_ in kept:
            part.training = False
        yield
    finally:
        for part, attributes, buffers in kept:
            vars(part).update(attributes)
            part._buffers.update(buffers)


@contextmanager
def _draws_of(seed: int, device: Any) -> Iterator[None]:
    with OwnGenerators(seed), torch.random.fork_rng([device] * (device.type == "cuda")):
        torch.manual_seed(seed)
        yield


def _same(value: Any) -> Any:
    return value


def _replacing(old: Any, new: Any) -> Edit:
    return lambda value: new if value is old else value


def _noise(values: Any) -> float:
    return _NOISE_OF_HALVES if values.element_size() < 4 else 1e-3 if values.is_cuda else 1e-4


def _changes(old: Any, new: Any) -> Any:
    if not old.is_floating_point():
        return old != new
    scale = old.nan_to_num(0, 0, 0).abs().max() if old.numel() else 0
    return (old - new).abs() > _noise(old) * scale


def _is_confined(changes: Any, rows: int) -> bool:
    """Tell whether only the first row has changed, however the rows are laid out."""
    if changes.shape[:2] == (rows, rows) and not changes[1:, 1:].any():  # A table of pairs.
        return True
    for axis in (n for n, size in enumerate(changes.shape) if size and size % rows == 0):
        along = changes.movedim(axis, 0).reshape(changes.shape[axis], -1).any(1)
        if not along.view(rows, -1)[1:].any() or not along.view(-1, rows)[:, 1:].any():
            return True
    return False


def _by_time(output: Any, time: int) -> Any:
    """Give the output for two rows the shape (2, time, ...). A language model's may lack a step."""
    if len(output) != 2:
        return output.reshape(2, -1, output.shape[-1])
    return output if output.shape[1] in (time, time - 1) else output.movedim(-1, 1)
