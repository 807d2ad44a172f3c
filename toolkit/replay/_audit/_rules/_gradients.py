"""An update uses its own batches' gradients, once."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from toolkit.replay._audit._events import Check, Rule
from toolkit.replay._audit._values import Where, digest, here, some, torch
from toolkit.runs._api import weights_of

_LEAST_TIMES = 2
_LEAST_WASTED = 3


@dataclass(eq=False)
class _Backward:
    """`used` has the time at which each optimizer, or None for the program itself, has used it."""

    where: Where | None
    time: int
    step: int
    inputs: set[bytes]
    is_exempt: bool
    holders: int = 0
    used: dict[Any, int] = field(default_factory=dict)


class GradientsRule(Rule):
    """Keeps, for each weight, the backward passes that its gradient is the sum of."""

    checks = {  # noqa: RUF012
        "once": Check("No gradient is used twice", "there were too few updates"),
        "cleared": Check("No gradient is cleared before its update", "there were too few updates"),
        "clipping": Check("Clipping acts on what the update uses", "PyTorch's was not called"),
    }

    def begin(self) -> None:
        self._weights: dict[int, Any] = {}
        self._sources: dict[int, list[_Backward]] = {}
        self._norms: dict[int, float] = {}
        self._backwards: list[_Backward] = []
        self._clock, self._times = itertools.count(), Counter[object]()
        self._is_by_hand = self._has_clipped = False
        self._idle_clip: Where | None = None
        self._state = b""

    def layer(self, module: Any, output: Any) -> None:
        self._weights.update((id(w), w) for w in module.parameters(False) if w.requires_grad)

    def before_backward(self, losses: Sequence[Any]) -> None:
        program = self.program
        optimizers = program.observer.living("optimizer")
        self._weights.update((id(w), w) for one in optimizers for w in weights_of(one))
        if not optimizers:  # The program updates by hand, which only the weights show.
            before, self._state = self._state, digest(*self._weights.values())
            if before not in (b"", self._state):
                self._refresh()
                self._use(None, [*self._weights.values()])
        self._refresh()

    def after_backward(self, losses: Sequence[Any]) -> None:
        calls = [call for call in self.program.calls if call.is_trained]
        # It may be after the gradient of an input, as for an adversarial example.
        inputs = (call.input for call in calls if call.input is not None)
        is_exempt = any(one.is_leaf and one.requires_grad for one in inputs)
        digests = {call.digest for call in calls}
        backward = _Backward(here(), next(self._clock), self.program.steps, digests, is_exempt)
        self._backwards.append(backward)
        for key, weight in self._weights.items():
            norm = _norm(weight)
            backward.is_exempt |= not math.isfinite(norm)  # A loss scaler leaves those out.
            if norm and norm != self._norms.get(key):
                self._sources.setdefault(key, []).append(backward)
                backward.holders += 1
            self._norms[key] = norm
        backward.is_exempt |= not backward.holders  # It has reached no weight.

    def _refresh(self) -> None:
        """A gradient that the program has changed since its update is kept on purpose."""
        for key, sources in [*self._sources.items()]:
            norm = _norm(self._weights[key])
            if not norm or (norm != self._norms[key] and all(one.used for one in sources)):
                for backward in self._sources.pop(key):
                    backward.holders -= 1
            self._norms[key] = norm

    def clip(self, weights: list[Any], limit: float) -> None:
        if not math.isfinite(limit):  # It only measures.
            return
        self._refresh()
        sources = (one for weight in weights for one in self._sources.get(id(weight), ()))
        is_by_hand = any(id(w) not in self._sources and _norm(w) for w in weights)
        if not (is_by_hand or any(not one.used for one in sources)):
            self._idle_clip = here()
            return
        self._has_clipped = True
        self.hold("clipping")
        for scaler in self.program.observer.living("scaler"):
            scale = float(scaler._scale) if getattr(scaler, "_scale", None) is not None else 1
            states = vars(scaler).get("_per_optimizer_states", {}).values()
            if limit < scale / 100 and all(one["stage"].name != "UNSCALED" for one in states):
                words = (
                    f"The gradients are clipped to {limit:g} while they are {scale:g} times too "
                    "large, so next to nothing is left. Call scaler.unscale_(optimizer) first."
                )
                self.fail("clipping", here(), words)

    def before_update(self, optimizer: Any) -> None:
        self._refresh()
        weights = weights_of(optimizer)
        self._is_by_hand |= any(id(w) not in self._sources and _norm(w) for w in weights)
        self._use(optimizer, weights)

    def after_update(self, optimizer: Any) -> None:
        self._norms.update((id(weight), _norm(weight)) for weight in weights_of(optimizer))

    def _use(self, optimizer: Any, weights: list[Any]) -> None:
        stale: list[Any] = []
        foreign: dict[Where | None, list[Any]] = {}
        for weight in weights:
            sources = self._sources.get(id(weight), [])
            stale += [weight] * any(optimizer in one.used for one in sources)
            if (own := next((one for one in reversed(sources) if not one.used), None)) is not None:
                # Another optimizer's step was complete before this one's backward pass began.
                others = (one for one in sources if one.used and optimizer not in one.used)
                for one in others:
                    if one.where != own.where and min(one.used.values()) < own.time:
                        foreign.setdefault(one.where, []).append(weight)
        now = next(self._clock)
        for backward in {one for weight in weights for one in self._sources.get(id(weight), ())}:
            backward.used.setdefault(optimizer, now)
        where = self._backwards[-1].where if optimizer is None else here()
        self._times.update([("stale", where)] * bool(stale) + [*foreign])
        if stale or foreign:
            self.doubt("once", "one was, but in a single update")
        if self._times["stale", where] >= _LEAST_TIMES and stale:
            words = f"This update uses gradients of {self._names(stale)} that an earlier one has "
            words += "used already, so they pile up. Call zero_grad() once for each update."
            self.fail("once", where, words)
        for origin, some_weights in foreign.items() if not stale else ():
            if self._times[origin] >= _LEAST_TIMES:
                words = f"This update also uses gradients that the backward pass at {origin} has "
                words += f"left in {self._names(some_weights)}, which was for another optimizer. "
                self.fail("once", where, words + "Call zero_grad() just before its own backward().")

    def _names(self, weights: list[Any]) -> str:
        return some([self.program.name(weight) for weight in weights])

    def finish(self) -> None:
        if self.program.is_sharded:
            self.outcome.findings.clear()
            self.outcome.untested = dict.fromkeys(self.checks, "the weights are sharded")
            return
        if self._idle_clip and not self._has_clipped and self.program.steps >= _LEAST_TIMES:
            words = "This clip finds no gradient that an update is yet to use, so it does nothing. "
            self.fail("clipping", self._idle_clip, words + "Put it between backward() and step().")
        elif self._idle_clip:
            self.doubt("clipping", f"the clip at {self._idle_clip} has found none at times")
        if self._is_by_hand:
            self.outcome.untested["cleared"] = "the program sets gradients by hand"
        elif self.program.observer.living("optimizer"):
            self._check_wasted()
        if self.program.steps > _LEAST_TIMES and self._backwards:
            self.outcome.held |= {"once", "cleared"} if self.program.optimizers else {"once"}

    def _check_wasted(self) -> None:
        """A second pass over the same batch, as in sharpness-aware training, makes up for one."""
        used = {one for backward in self._backwards if backward.used for one in backward.inputs}
        steps: dict[Where | None, list[int]] = {}
        for one in self._backwards:
            if one.used or one.holders:
                continue
            self.doubt("cleared", "some were, which may be meant")
            if not (one.is_exempt or (one.inputs and one.inputs <= used)):
                steps.setdefault(one.where, []).append(one.step)
        for where, own in steps.items():
            # What is left over at an epoch's end is no habit.
            is_habit = len({*own}) >= max(_LEAST_WASTED, 0.75 * self.program.steps)
            if is_habit or (len(own) >= _LEAST_WASTED and not self.program.optimizers):
                words = f"The gradients of {len(own)} backward passes here were cleared before any "
                words += "update had used them. Call zero_grad() only after step()."
                self.fail("cleared", where, words)


def _norm(weight: Any) -> float:
    if (gradient := weight.grad) is None:
        return 0.0
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return float(torch.linalg.vector_norm(values.detach(), 1, dtype=torch.float64))
