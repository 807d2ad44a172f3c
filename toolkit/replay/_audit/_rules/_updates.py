"""What takes part in the loss and wants a gradient is updated."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.replay._audit._events import Check, Outcome, Rule
from toolkit.replay._audit._values import Where, digest, here, some, tensors, torch
from toolkit.runs._api import weights_of

_LEAST_STEPS = 3
_MOST_SUSPECTS = 4
_ROUNDED_SHARE = 2 / 3
_SAMPLE = 4096


@dataclass
class _Weight:
    """`layer` owns it, and was called at `where`, inside the outermost module `caller`."""

    tensor: Any
    layer: Any
    caller: Any
    where: Where | None
    first: bytes
    gradients: int = 0
    wants_gradient: bool = False
    has_trained_mode: bool = False


class UpdatesRule(Rule):
    checks = {  # noqa: RUF012
        "moved": Check("Weights that get gradients are updated", "no weight got any"),
        "reached": Check("Gradients reach the weights behind the loss", "no optimizer has stepped"),
        "rounding": Check(
            "16-bit weights do not round most updates away", "PyTorch has stepped none"
        ),
    }

    def begin(self) -> None:
        self._weights: dict[int, _Weight] = {}
        self._rounded: set[Any] = set()
        # In the second trial: the suspects that are yet to be tried, and those that took part.
        self._untried: list[list[str]] = [*(self.errand or ())]
        self._shown: list[list[str]] = []
        self._is_poisoned = False
        if self.errand:
            self.outcome.facts = self._shown, self._untried

    def layer(self, module: Any, output: Any) -> Any:
        if self.errand is not None:
            return self._poison(module, output)
        # Inside `torch.utils.checkpoint`, unlike `no_grad`, this one is off too.
        wants = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
        wants &= not torch.is_inference_mode_enabled()
        # Attention never calls the layer that holds its last weights.
        is_whole = isinstance(module, torch.nn.MultiheadAttention)
        for tensor in module.parameters(recurse=is_whole):
            if tensor.requires_grad and wants:
                weight = self._weights.get(id(tensor)) or self._meet(tensor, module)
                weight.wants_gradient |= bool(tensors(output))
                weight.has_trained_mode |= module.training
        return None

    def _meet(self, tensor: Any, layer: Any) -> _Weight:
        def count(_: object) -> None:
            weight.gradients += 1

        weight = _Weight(tensor, layer, self.program.stack[0], here(), digest(tensor))
        tensor.register_post_accumulate_grad_hook(count)
        return self._weights.setdefault(id(tensor), weight)

    def before_update(self, optimizer: Any) -> None:
        for tensor in weights_of(optimizer):  # The program may have set them by hand.
            if (weight := self._weights.get(id(tensor))) and tensor.grad is not None:
                weight.gradients += bool(not weight.gradients and tensor.grad.any())
        is_own = type(optimizer).__module__.startswith("torch.optim")
        if is_own and self.program.steps >= 1 and optimizer not in self._rounded:
            self._rounded.add(optimizer)
            self._check_rounding(optimizer)

    def finish(self) -> None:
        if self.errand is not None:
            return
        if self.program.is_sharded:
            self.outcome.untested = dict.fromkeys(self.checks, "the weights are sharded")
        elif (
            max(self.program.steps, self.program.backwards * self.program.has_ended) >= _LEAST_STEPS
        ):
            still = [w for w in self._weights.values() if digest(w.tensor) == w.first]
            self._check_moved([weight for weight in still if weight.gradients >= _LEAST_STEPS])
            self._check_reached([w for w in still if w.wants_gradient and not w.gradients])

    def _check_moved(self, still: list[_Weight]) -> None:
        program = self.program
        held = {id(w) for one in program.observer.living("optimizer") for w in weights_of(one)}
        trained = [w for w in self._weights.values() if digest(w.tensor) != w.first]
        if not trained and still and not program.optimizers:
            words = f"{self._names(still)} got gradients in {program.backwards} backward passes"
            words += ", but no weight has changed. Call optimizer.step() after backward()."
            self.fail("moved", still[0].where, words)
            return
        self.outcome.held |= {"moved"} if trained else set()
        if still:
            self.doubt("moved", f"{some(self._layers(still))} did not change, which may be meant")
        left_out = [w for w in still if id(w.tensor) not in held]
        if trained:
            left_out = [w for w in left_out if not self._is_meant_to_stay(w, trained)]
        if not left_out:
            return
        first = left_out[0]
        mend = "Make the optimizer last, over all weights that train. If these are to stay as "
        mend += "they are, say so with requires_grad_(False), which also saves time."
        if all(part is not first.layer for part in first.caller.modules()):
            mend = f"They are not registered in {type(first.caller).__name__}, so parameters() "
            mend += "lacks them. Keep layers in attributes, an nn.ModuleList or an nn.ModuleDict."
        words = f"{self._names(left_out)} got gradients, but no optimizer has them, and they have"
        self.fail("moved", first.where, f"{words} not changed in {program.steps} steps. {mend}")

    def _is_meant_to_stay(self, weight: _Weight, trained: list[_Weight]) -> bool:
        """A teacher or a perceptual loss is a model apart, with weights from elsewhere."""
        if not weight.has_trained_mode and any(one.has_trained_mode for one in trained):
            return True
        model = self.program.locate(weight.tensor)[0]
        is_apart = all(
            one.caller is not weight.caller and self.program.locate(one.tensor)[0] is not model
            for one in trained
        )
        return is_apart and (id(model) in self.program.loaded or not weight.has_trained_mode)

    def _check_reached(self, unreached: list[_Weight]) -> None:
        held = {id(w): one for one in self.program.optimizers for w in weights_of(one)}
        groups: dict[tuple[int, str], list[_Weight]] = {}
        for weight in unreached:
            model, path = self.program.locate(weight.layer)
            is_teacher = not weight.has_trained_mode and weight.caller.training
            if id(weight.tensor) in held and not is_teacher:
                groups.setdefault((id(model), path.partition(".")[0]), []).append(weight)
        self.outcome.held |= {"reached"} if held else set()
        if len(groups) > _MOST_SUSPECTS:
            self.doubt("reached", f"{len(groups)} parts got none, too many to try each")
        self.outcome.facts = [
            ([self._key(w.layer) for w in group], self._layers(group), group[-1].where)
            for group in [*groups.values()][:_MOST_SUSPECTS]
        ]

    def _layers(self, weights: list[_Weight]) -> list[str]:
        things = (w.tensor if [*w.layer.children()] else w.layer for w in weights)
        return [*dict.fromkeys(map(self.program.name, things))]

    def _names(self, weights: list[_Weight]) -> str:
        return f"The weights of {some(self._layers(weights))}"

    def _check_rounding(self, optimizer: Any) -> None:
        """Take the step again in float32, at the rate that a warm-up leads to."""
        lost = total = 0
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is None or weight.dtype not in (torch.bfloat16, torch.float16):
                    continue
                stride = weight.numel() // _SAMPLE | 1
                own, gradient = (
                    t.detach().flatten()[::stride].cpu() for t in (weight, weight.grad)
                )
                exact = own.float()
                exact.grad = gradient.float()
                rates = (group.get(key, 0) for key in ("lr", "initial_lr", "max_lr"))
                rate = max(*map(float, rates), float(optimizer.defaults["lr"]))
                type(optimizer)([exact], lr=rate).step()
                scale = weight.numel() / len(own)
                lost += scale * int(((exact.to(own.dtype) == own) & (gradient != 0)).sum())
                total, kind = total + scale * int((gradient != 0).sum()), own.dtype
        if total:
            self.hold("rounding")
            if 2 * lost > total:
                self.doubt("rounding", f"they round away {lost / total:.0%}")
        if lost > _ROUNDED_SHARE * total > 0:
            words = f"The weights are {str(kind).removeprefix('torch.')}, which rounds away "
            words += f"{lost / total:.0%} of the updates at a learning rate of {rate:g}. Keep the "
            self.fail("rounding", here(), words + "weights in float32, and use torch.autocast.")

    # A layer without gradients may just be unused. The second trial shows which: it makes the
    # layer's output NaN, and sees whether the loss is.

    @functools.cache  # noqa: B019
    def _key(self, module: Any) -> str:
        model, path = self.program.locate(module)
        shapes = [tuple(weight.shape) for weight in module.parameters()]
        return f"{type(model).__name__} {path} {shapes}"

    @property
    def is_busy(self) -> bool:
        return bool(self._untried) and self.program.steps < 2 * _LEAST_STEPS + 4 * _MOST_SUSPECTS

    def _poison(self, module: Any, output: Any) -> Any:
        if self.program.steps < _LEAST_STEPS - 1 or not self._untried:
            return None
        if self._key(module) not in self._untried[0]:
            return None
        self._is_poisoned = True

        def poisoned(value: Any) -> Any:
            return value * torch.nan if value.is_floating_point() else value

        return torch.utils._pytree.tree_map_only(torch.Tensor, poisoned, output)

    def before_backward(self, losses: Sequence[Any]) -> bool | None:
        if not self._is_poisoned:
            return None
        if is_nan := any(loss.isnan().any() for loss in losses):
            self._shown.append(self._untried[0])
        return is_nan or None

    def after_update(self, optimizer: Any) -> None:
        if self._is_poisoned:
            self._is_poisoned = False
            del self._untried[0]

    @staticmethod
    def plan(facts: list[Any]) -> Any:
        return [keys for keys, _, _ in facts[0]] or None if facts else None

    @staticmethod
    def compare(outcome: Outcome, first: list[Any], second: list[Any], folder: Path) -> None:
        suspects = first[0] if first else []
        shown, untried = second[0] if second else ([], suspects)
        if untried:
            outcome.doubt("reached", "some got none, and a second trial has not come to them")
        if cut := [(names, where) for keys, names, where in suspects if keys in shown]:
            words = (
                f"The weights of {some([name for own, _ in cut for name in own])} take part in the "
                "loss and are in an optimizer, but get no gradient. The graph is cut after them, "
                "as by detach(), item(), numpy() or torch.tensor()."
            )
            outcome.fail("reached", cut[-1][1], words)
