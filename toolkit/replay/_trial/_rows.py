"""Where no loader names the sequences: finding the rows of a model's input that fail alone."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from toolkit._generators import OwnGenerators
from toolkit.datasets import Seq

_LOSS_FUNCTION = re.compile(r"[a-z]\w*_loss|\w*cross_entropy\w*|kl_div")
_MOST_TRIED = 4096
_MOST_ROWS_SHOWN = 3
_MOST_VALUES_SHOWN = 128


class RowFinder:
    """Hears each outermost call of a module or a loss. One that fails is called with each row.

    Args:
        is_near: Tells whether the trial has come near the failure.
        tell: Hears what was found: in words, and the rows themselves.
    """

    def __init__(
        self, torch: Any, is_near: Callable[[], bool], tell: Callable[[tuple[str, list[Seq]]], None]
    ) -> None:
        self._torch, self._is_near, self._tell = torch, is_near, tell
        self._is_inside = self._has_met_nan = False
        torch.compile = lambda model=None, **_: (lambda late: late) if model is None else model
        call, losses = torch.nn.Module.__call__, torch.nn.functional

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            own = functools.partial(call, module)
            return self._observe(type(module).__name__, own, *args, **kwargs)

        torch.nn.Module.__call__ = call_module
        for name in filter(_LOSS_FUNCTION.fullmatch, dir(losses)):
            setattr(losses, name, self._wrapped(getattr(losses, name)))

    def _wrapped(self, function: Any) -> Any:
        @functools.wraps(function)
        def observed(*args: Any, **kwargs: Any) -> Any:
            return self._observe(function.__name__, function, *args, **kwargs)

        return observed

    def _observe(self, name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or not self._is_near():
            return call(*args, **kwargs)
        self._is_inside = True
        try:
            output = call(*args, **kwargs)
        except Exception as error:
            if not (self._has_met_nan and self._is_spoilt((args, kwargs), ())):
                self._look(name, call, args, kwargs, type(error))
            raise
        else:
            # Later modules, such as the loss, only get the NaN from this one.
            if not self._has_met_nan and self._is_spoilt((args, kwargs), output):
                self._has_met_nan = True
                self._look(name, call, args, kwargs, None)
            return output
        finally:
            self._is_inside = False

    def _tensors(self, value: Any) -> Iterator[Any]:
        leaves = self._torch.utils._pytree.tree_leaves(value)
        return (leaf for leaf in leaves if isinstance(leaf, self._torch.Tensor))

    def _is_spoilt(self, inputs: Any, output: Any) -> bool:
        """A mask, or a logit that is masked, may be infinite on purpose. A loss may not."""
        if isinstance(output, self._torch.Tensor) and not output.ndim:
            return not output.isfinite()
        first = next(self._tensors(inputs), None)
        has_nan = any(tensor.isnan().any() for tensor in self._tensors(output))
        return has_nan or (first is not None and not first.isfinite().all())

    def _look(self, name: str, call: Any, args: Any, kwargs: Any, raised: type | None) -> None:
        torch, inputs = self._torch, (args, kwargs)
        count = next((len(tensor) for tensor in self._tensors(inputs) if tensor.ndim), 0)

        def has_rows(value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.shape[:1] == (count,)

        def fails(row: int) -> bool | None:
            # Twice, since batch normalization refuses a single row.
            own = torch.utils._pytree.tree_map(
                lambda v: v[[row, row]] if has_rows(v) else v, inputs
            )
            try:
                return self._is_spoilt(own, call(*own[0], **own[1])) and raised is None
            except Exception as error:
                return type(error) is raised or None

        # After a device-side assert, nothing can be tried.
        with contextlib.suppress(RuntimeError), torch.no_grad(), OwnGenerators(0):
            results = [fails(row) for row in range(min(count, _MOST_TRIED))]
            bad = [row for row, result in enumerate(results) if result]
            given = [*enumerate(args, 1), *kwargs.items()]
            shown = [(key, t) for key, value in given for t in self._tensors(value) if has_rows(t)]
            # If all rows fail, it is the weights or the code, unless the only one is not finite.
            if bad and (False in results or (count == 1 and self._is_spoilt(inputs, ()))):
                words = _describe(name, bad, results, shown, raised)
                self._tell((words, [_as_seq(row, shown) for row in bad[:_MOST_ROWS_SHOWN]]))


def _as_seq(row: int, given: list[Any]) -> Seq:
    own = {f"argument {name}": tensor[row].detach().cpu() for name, tensor in given}
    arrays = {key: (t.float() if t.is_floating_point() else t).numpy() for key, t in own.items()}
    return Seq(f"row {row}", arrays)


def _describe(
    model: str, bad: list[int], results: list[bool | None], given: list[Any], raised: type | None
) -> str:
    how = f"raises the {raised.__name__}" if raised else "brings a NaN or an infinity"
    others = f", and {results.count(False)} other rows do not" * (False in results)
    lines = []
    for row in bad[:_MOST_ROWS_SHOWN]:
        lines.append(f"Row {row} of the input of {model} {how} by itself{others}:")
        lines += [f"  argument {name}: {_values(tensor[row])}" for name, tensor in given]
    if rest := bad[_MOST_ROWS_SHOWN:]:
        lines.append(f"So do {len(rest)} more rows.")
    return "\n".join(lines)


def _values(row: Any) -> str:
    flat = row.detach().flatten().cpu()
    if len(flat) <= _MOST_VALUES_SHOWN:
        words = (
            f"{value:.6g}" if isinstance(value, float) else str(value) for value in flat.tolist()
        )
        return f"[{', '.join(words)}]"
    flat, shape = flat.double(), list(row.shape)
    if len(odd := (~flat.isfinite()).nonzero()):
        at = int(odd[0])
        return f"shape {shape}; {len(odd)} not finite, the first {flat[at]} at {at}"
    low, high = int(flat.argmin()), int(flat.argmax())
    return f"shape {shape}, from {flat[low]:.8g} at {low} to {flat[high]:.8g} at {high}"
