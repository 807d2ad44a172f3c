"""Training and evaluation are in their modes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from toolkit.replay._audit._events import Call, Check, Iteration, Op, Rule
from toolkit.replay._audit._values import Where, here, some, torch
from toolkit.runs._api import weights_of

_LEAST_TIMES = 2


class _Seen(NamedTuple):
    """A call, with the mode of its module, and its layers that depend on the mode.

    Attributes:
        stray: Dropout that was on although the module around it was in evaluation mode.
    """

    call: Call
    is_training: bool
    layers: list[Any]
    stray: list[tuple[str, Where | None]]


class ModesRule(Rule):
    checks = {  # noqa: RUF012
        "training": Check("Training is in training mode", "no model has trained"),
        "evaluation": Check("Evaluation is in evaluation mode", "none came in the first steps"),
    }

    def begin(self) -> None:
        self._seen: list[_Seen] = []
        self._unjudged: list[_Seen] = []  # Since the last batch or backward pass.
        self._scored: list[_Seen] = []
        self._evaluations: list[_Seen] = []
        self._layers: list[Any] = []
        self._stray: list[tuple[str, Where | None]] = []
        self._in_eval_mode: dict[Any, list[_Seen]] = {}
        self._last: _Seen | None = None
        self._pending: list[_Seen] = []  # What the last backward pass has come through.

    def layer(self, module: Any, output: Any) -> None:
        if _depends_on_mode(module):
            self._layers.append(module)
            outermost = self.program.stack[0]
            if module.training and not outermost.training and module not in outermost.modules():
                self._stray.append((f"This {type(module).__name__} is not registered, and", here()))

    def op(self, op: Op) -> None:
        stack = self.program.stack
        if op.is_loss or op.name == "eq":
            if self._last is not None and not torch.is_grad_enabled():
                self._scored.append(self._last)
                self._last = None
        elif stack and _rate_of_dropout(op) and not _depends_on_mode(stack[-1]):
            self._layers.append(stack[-1])
            is_on = "dropout" not in op.name or op.get(2, "training", op.kwargs.get("train", True))
            if is_on and not (stack[-1].training or stack[0].training):
                self._stray.append((f"This {op.name} in {self.program.name(stack[-1])}", op.where))

    def call(self, call: Call) -> None:
        active = [one for one in self._layers if one.training == call.module.training]
        self._last = seen = _Seen(call, call.module.training, active, self._stray)
        self._layers, self._stray = [], []
        self._unjudged.append(seen)
        if len(self._seen) < 4096:
            self._seen.append(seen)
            call.digest  # noqa: B018 - The program may change its input later.

    def batch(self, epoch: Iteration, batch: Any) -> None:
        self._evaluations += [seen for seen in self._unjudged if seen in self._scored]
        self._unjudged, self._scored = [], []

    def after_backward(self, losses: Sequence[Any]) -> None:
        if not self.program.feeds:  # Only then is a score between two steps no part of either.
            self._evaluations += [seen for seen in self._scored if not seen.call.has_grad]
        trained = [seen for seen in self._unjudged if seen.call.is_trained]
        self._pending, self._unjudged, self._scored = trained, [], []
        if not self.program.observer.living("optimizer"):  # The program updates by hand.
            for seen in trained:
                self.before_update(seen.call.module)

    def before_update(self, optimizer: Any) -> None:
        own = {id(weight) for weight in weights_of(optimizer) if weight.grad is not None}
        updated = [
            s for s in self._pending if not own.isdisjoint(map(id, s.call.module.parameters()))
        ]
        for seen in updated:
            name = type(seen.call.module).__name__
            self.hold("training")
            if not seen.is_training:
                self.doubt("training", f"{name} is trained in evaluation mode, {_excuse(seen)}")
            # To keep a backbone's statistics while the rest trains is a common choice.
            is_choice = any(one.is_training for one in updated) and all(
                map(_has_statistics, seen.layers)
            )
            if seen.is_training or not seen.layers or is_choice:
                continue
            times = self._in_eval_mode.setdefault(seen.call.module, [])
            times.append(seen)
            if len(times) == _LEAST_TIMES and not self.outcome.has_failed("training"):
                words = (
                    f"{name} is trained in evaluation mode from step {self.program.steps} on, "
                    f"which changes the work of {self._names(seen)}. Call train() on it before "
                    "training, and after each evaluation."
                )
                self.fail("training", seen.call.where, words)

    def finish(self) -> None:
        self._evaluations += self._scored
        trained = [seen.call for seen in self._seen if seen.call.is_trained]
        inputs = {call.digest for call in trained}
        held = {id(w) for one in self.program.optimizers for w in weights_of(one)}
        held |= {id(w) for call in trained if not held for w in call.module.parameters()}
        # A training batch may be scored for the log, and a generator be sampled.
        scored = [
            s for s in self._evaluations if s.call.digest not in inputs and not _is_in_training(s)
        ]
        held_out = [s for s in self._seen if s.call.epoch and s.call.epoch.feed.is_held_out]
        for seen in [*held_out, *scored]:
            if seen.call.is_trained or held.isdisjoint(map(id, seen.call.module.parameters())):
                continue
            name = type(seen.call.module).__name__
            self.hold("evaluation")
            if seen.is_training:
                self.doubt("evaluation", f"{name} is evaluated in training mode, {_excuse(seen)}")
            for what, where in seen.stray[:1]:
                words = f"{what} stays on in evaluation mode, so the results are random. Use a "
                words += "registered nn.Dropout, or pass training=self.training."
                self.fail("evaluation", where or seen.call.where, words)
            if seen.is_training and seen.layers and not self._is_sampling(seen):
                learns = any(map(_has_statistics, seen.layers))
                effect = "learns from held-out data" if learns else "is random"
                words = f"{name} is evaluated in training mode, so with {self._names(seen)} it "
                words += f"{effect}. Call eval() on it first."
                self.fail("evaluation", seen.call.where, words)
                return

    def _is_sampling(self, seen: _Seen) -> bool:
        """Monte Carlo dropout runs the same input again and again."""
        at = next((n for n, one in enumerate(self._seen) if one is seen), 0)
        near = [
            one for one in self._seen[max(0, at - 2) : at + 3] if one.call.where == seen.call.where
        ]
        is_unbroken = not any(one.call.is_trained for one in self._seen[max(0, at - 1) : at + 2])
        same = [one for one in near if one.call.digest == seen.call.digest]
        return len(same) >= 3 or (len(same) == 2 and is_unbroken)

    def _names(self, seen: _Seen) -> str:
        return some([*dict.fromkeys(map(self.program.name, seen.layers))])


def _excuse(seen: _Seen) -> str:
    return "which may be meant" if seen.layers else "but has no dropout or running statistics"


def _is_in_training(seen: _Seen) -> bool:
    """It is a pass over the training data that does not train, as to renew statistics."""
    epoch = seen.call.epoch
    return epoch is not None and epoch.feed.trains and not epoch.trains


def _has_statistics(module: Any) -> bool:
    return getattr(module, "running_mean", None) is not None


def _depends_on_mode(module: Any) -> bool:
    nn = torch.nn
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return bool(module.p > 0)
    if isinstance(module, nn.RNNBase):
        return bool(module.dropout > 0 and module.num_layers > 1)
    return _has_statistics(module) or (
        isinstance(module, nn.MultiheadAttention) and module.dropout > 0
    )


def _rate_of_dropout(op: Op) -> float:
    if op.name == "scaled_dot_product_attention":
        return float(op.get(4, "dropout_p", 0))
    is_dropout = op.name.startswith(("dropout", "alpha_dropout", "feature_alpha_dropout"))
    return float(op.get(1, "p", 0.5)) if is_dropout else 0
