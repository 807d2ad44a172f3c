"""The loss is what it seems."""

import weakref
from typing import Any

from toolkit.replay._audit._events import Check, Op, Rule
from toolkit.replay._audit._values import Where, is_tensor, torch

_BINARY = ("sub", "rsub", "mul", "rmul", "truediv", "div", "add", "radd")
_ELEMENTWISE = ("pow", "square", "abs", "neg", "log", "exp", "sqrt", "float", *_BINARY)
_RESHAPING = (
    *("View", "Reshape", "UnsafeView", "Transpose", "Permute", "Squeeze", "Unsqueeze", "T"),
    *("Slice", "Select", "Clone", "ToCopy", "Alias", "Index"),
)
# By loss: what it does to its input itself, and the last operations after which that is wrong.
_EXPECTED = {
    "cross_entropy": ("softmax", ("Softmax", "Sigmoid")),
    "binary_cross_entropy_with_logits": ("sigmoid", ("Softmax", "Sigmoid")),
}


class LossRule(Rule):
    """An operation counts only if a backward pass comes through it."""

    checks = {  # noqa: RUF012
        "shapes": Check(
            "No loss averages (N, 1) broadcast with (N,)", "there was no backward pass"
        ),
        "logits": Check("The loss gets the kind of input it expects", "it is no cross-entropy"),
    }

    def begin(self) -> None:
        # By id, since tensors compare by value. Each is dropped with its tensor.
        self._broadcast: dict[int, tuple[Where | None, str]] = {}
        self._widened: dict[int, Where | None] = {}

    def op(self, op: Op) -> None:
        if not (is_tensor(op.result) and torch.is_grad_enabled()):
            return
        if op.name in ("getitem", "unsqueeze", "view", "reshape") and 1 in op.result.shape:
            self._remember(self._widened, op.result, op.where)
        if op.result.grad_fn is None:
            return
        if op.is_loss:
            self._check_input(op)
            is_elementwise = op.name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
            if is_elementwise and (words := _mismatch(op.get(0, "input"), op.get(1, "target"))):
                self._if_used(op, "shapes", op.where, words)
        elif op.name in _ELEMENTWISE or op.name in ("mean", "sum"):
            self._follow_broadcast(op)

    def after_backward(self, losses: Any) -> None:
        self.hold("shapes")

    def _follow_broadcast(self, op: Op) -> None:
        """A table of all pairs may be meant. One that is only averaged is not."""
        found = next((self._broadcast[id(a)] for a in op.args if id(a) in self._broadcast), None)
        if op.name in ("mean", "sum"):
            if found is not None and op.result.numel() == 1:
                self._if_used(op, "shapes", *found)
            return
        pair = [one for one in op.args if is_tensor(one) and one.numel() > 1]
        if len(pair) == 2 and pair[0] is not pair[1]:
            is_one_sided = pair[0].requires_grad != pair[1].requires_grad
            words = _mismatch(*pair) if is_one_sided and op.name in _BINARY else None
            if words and all(self._widened.get(id(one), 0) != op.where for one in pair):
                found = op.where, words
            elif not all(id(one) in self._broadcast for one in pair):  # A mask picks some pairs.
                found = None
        if found is not None:
            self._remember(self._broadcast, op.result, found)

    def _check_input(self, op: Op) -> None:
        given = op.get(0, "input")
        node = _origin(given.grad_fn)
        last, before = _name(node), _name(node and _origin(node.next_functions[0][0]))
        words = None
        if op.name in _EXPECTED and last in _EXPECTED[op.name][1]:
            words = f"{op.name} applies {_EXPECTED[op.name][0]} itself, but its input has been "
            words += f"through {last.lower()} already, so the model can never be sure. "
            words += "Give it the logits."
        elif {last, before} <= {"Softmax", "LogSoftmax", "Sigmoid"} and before != "LogSoftmax":
            words = f"The input of {op.name} has been through {before.lower()} and then through "
            words += f"{last.lower().replace('log', 'log_')}. Leave the first out."
        elif op.name in ("nll_loss", "kl_div") and given.detach().max() > 1e-3:
            if op.name == "nll_loss" and op.result.ndim:  # It may only pick each row's value.
                return
            kind = "probabilities" if last == "Softmax" else "values above 0"
            words = f"{op.name} expects logarithms of probabilities, but gets {kind}. Use "
            words += "log_softmax before it"
            words += ", or cross_entropy on the logits." if op.name == "nll_loss" else "."
        if "cross_entropy" in op.name or op.name in ("nll_loss", "kl_div"):
            self._if_used(op, "logits", op.where, words)

    def _if_used(self, op: Op, check: str, where: Where | None, words: str | None) -> None:
        def on_gradient(_: object) -> None:
            if self.program.is_in_backward:
                self.fail(check, where, words) if words else self.hold(check)

        op.result.register_hook(on_gradient)

    @staticmethod
    def _remember(table: dict[int, Any], tensor: Any, value: Any) -> None:
        table[id(tensor)] = value
        weakref.finalize(tensor, table.pop, id(tensor), None)


def _mismatch(first: Any, second: Any) -> str | None:
    shapes = tuple(first.shape), tuple(second.shape)
    sizes = [[size for size in shape if size != 1] for shape in shapes]
    pairs = zip(*map(reversed, shapes), strict=False)
    if sizes[0] != sizes[1] or len(shapes[0]) == len(shapes[1]) or all(a == b for a, b in pairs):
        return None
    return (
        f"Shapes {shapes[0]} and {shapes[1]} are broadcast, so the loss pairs each prediction with "
        "every row's target. Give both one shape, as with squeeze(1)."
    )


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0] if node is not None else ""


def _origin(node: Any) -> Any:
    """Return the last operation that has changed the values, if it has an input."""
    while _name(node) in _RESHAPING:
        node = node.next_functions[0][0]
    return node if node is not None and node.next_functions else None
