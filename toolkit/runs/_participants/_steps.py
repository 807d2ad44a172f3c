"""Logging the loss and the learning rate of a program that logs nothing itself."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from toolkit import _startup
from toolkit._errors import ResumeRefusedError
from toolkit._libraries import Patches
from toolkit._logging import log as logger
from toolkit.datasets._api import outer_frames
from toolkit.diagnostics._api import mark_progress
from toolkit.runs._participants._observer import Observer, weights_of
from toolkit.runs._participants._participant import Attempt, Participant
from toolkit.runs._store._positions import LoaderPosition

_MOST_PARTS = 4096  # Of one loss. An attack may take gradients without end, and no update.


class _Shield:
    """A block whose fault never ends the training. It tells of the first, and goes on."""

    _has_told = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and self.absorbs(error)

    def absorbs(self, error: BaseException) -> bool:
        is_meant = isinstance(error, FloatingPointError | ResumeRefusedError)
        if is_meant or not isinstance(error, Exception):
            return False
        if not self._has_told:
            self._has_told = True
            kind = type(error).__name__
            logger.warning("The run may lack some steps or batches: %s: %s", kind, error)
        return True


shielded = _Shield()


class Steps(Participant):
    """Hears backward passes and updates, and logs a row for each update.

    Its loss is the sum of what was given to `backward` since the last one. A step lasts until an
    optimizer has its second update, and a second optimizer's values are `loss_2` and `lr_2`.

    Args:
        log: Is `MetricsQueue.add`.

    Attributes:
        observer: Knows the program's objects.
        models: Those that an optimizer has trained.
        before_update, before_first_update: Each is called with an optimizer that is about to step.
        before_row: Each is called with a row's step, and whether it is the first optimizer's. True
            drops that row.
    """

    def __init__(self, attempt: Attempt, log: Callable[..., None]) -> None:
        super().__init__(attempt)
        self.observer = Observer(on_made=self._made, on_first_step=self._give_place)
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self.before_update: list[Callable[[Any], None]] = []
        self.before_first_update: list[Callable[[Any], None]] = []
        self.before_row: list[Callable[[int, bool], bool]] = []
        self._log, self._patches = log, Patches()
        self._loss: Any = None
        self._of_grad: list[Any] = []  # What `autograd.grad` was given since the last update.
        self._hears_of_grad = False
        self._scale: Any = None  # What the next loss has been multiplied by.
        self._is_in_backward = self._has_closure_run = self._has_heard = False
        self._stepping: int | None = None  # The id of the outermost optimizer that is at it.
        self._rate: Any = None
        self._places: list[weakref.ref[Any]] = []
        # Where each optimizer was made, and those from there that had trained by then.
        self._origins: weakref.WeakKeyDictionary[Any, tuple[object, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self._in_step: set[int] | None = None  # The places that this step has had.
        self._newest: weakref.ref[Any] | None = None  # The optimizer that was made last.
        self._unheard: tuple[int, Sequence[LoaderPosition]] | None = None

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass waits for its update."""
        return self._loss is not None

    def start(self) -> None:
        self.observer.start()
        self._patches.on_import(["torch"], self._hook)

    def finishing(self) -> None:
        if self._unheard is not None:
            self._log_if_weights_moved()

    def close(self) -> None:
        self._patches.undo()
        self.observer.close()

    def _hook(self, torch: Any) -> None:
        self._is_compiling, patches = torch.compiler.is_compiling, self._patches
        hooks, scaler = sys.modules["torch.optim.optimizer"], torch.amp.GradScaler
        patches.on_undo(hooks.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(hooks.register_optimizer_step_post_hook(self._after_step).remove)
        backward, scale, update = torch.autograd.backward, scaler.scale, scaler.update

        @functools.wraps(backward)
        def observed_backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kw: Any) -> Any:
            if self._is_in_backward:
                return backward(tensors, grad_tensors, *args, **kw)
            self._is_in_backward = True
            try:
                backward(tensors, grad_tensors, *args, **kw)
            finally:
                self._is_in_backward = False
            with shielded:
                if grad_tensors is None:
                    self._add_loss([tensors] if isinstance(tensors, torch.Tensor) else tensors)
                elif _is_weighted_loss(tensors, grad_tensors):
                    self._add_loss([tensors.detach() * grad_tensors.detach()])
            return None

        @functools.wraps(scale)
        def observed_scale(scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            if not self._is_compiling():
                self._scale = getattr(scaler, "_scale", None)
            return scaled

        @functools.wraps(update)
        def observed_update(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_compiling() and self._loss is not None and scaler.is_enabled():
                with shielded:  # The scaler has skipped the update.
                    self._log_row(0, None)
            return update(scaler, *args, **kwargs)

        def hide_from_compiler(_: object) -> None:
            patches.replace(torch.autograd, "backward", torch.compiler.disable(observed_backward))

        patches.replace(torch.autograd, "backward", observed_backward)
        patches.replace(scaler, "scale", observed_scale)
        patches.replace(scaler, "update", observed_update)
        patches.on_import(["torch._dynamo"], hide_from_compiler)

    def _hear_of_grad(self) -> None:
        """An update had no loss, so the program may get its gradients from `autograd.grad`.

        No other is given this hook, since compilers call that function too.
        """
        torch, self._hears_of_grad = sys.modules["torch"], True
        if (run_engine := getattr(torch.autograd, "_engine_run_backward", None)) is None:
            return

        def observed(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            gradients = run_engine(outputs, *args, **kwargs)
            with shielded:
                # With `create_graph`, the gradient is only a part of the loss.
                is_last = not (self._is_in_backward or self._is_compiling() or args[2])
                if is_last and all(type(o) is torch.Tensor and o.numel() == 1 for o in outputs):
                    self._of_grad += self._values_of(outputs)
                    del self._of_grad[:-_MOST_PARTS]
            return gradients

        self._patches.replace(
            torch.autograd, "_engine_run_backward", torch.compiler.disable(observed)
        )

    def _made(self, thing: Any) -> None:
        if hasattr(thing, "param_groups"):
            if self._newest is None and os.getpid() == self.attempt.process:
                _startup.take_ownership(is_driver=False)
            self._newest = weakref.ref(thing)
            site = [(frame.f_code, frame.f_lasti) for frame in outer_frames()]
            trained = filter(None, (held() for held in self._places))
            earlier = [one for one in trained if self._origins.get(one, [None])[0] == site]
            self._origins[thing] = site, weakref.WeakSet(earlier)

    def _give_place(self, optimizer: Any) -> None:
        """An optimizer takes the place, and so the metrics' names, of one that it replaces.

        That one is gone, has its weights, or was made by the same call, as for the fold before.
        """
        if self._stepping is not None:  # It is the inner one of a wrapper.
            return
        own = set(map(id, weights_of(optimizer)))
        with shielded:
            for hear in self.before_first_update:
                hear(optimizer)
            living = self.observer.living("model")
            self.models.update(m for m in living if not own.isdisjoint(map(id, weights_of(m))))
        _, earlier = self._origins.get(optimizer, (None, ()))
        for place, held in enumerate(self._places):
            other = held()
            if other is None or other in earlier or not own.isdisjoint(map(id, weights_of(other))):
                self._places[place] = weakref.ref(optimizer)
                return
        self._places.append(weakref.ref(optimizer))

    def _add_loss(self, losses: Sequence[Any]) -> None:
        # An optimizer such as L-BFGS tries many points in one step.
        if self._has_closure_run or os.getpid() != self.attempt.process:
            self._scale = None
            return
        self._has_closure_run = self._stepping is not None
        self.attempt.backward_passes += 1
        if self._unheard is not None:
            self._log_if_weights_moved()
        for value in self._values_of(losses):
            self._loss = value if self._loss is None else self._loss + value
        mark_progress()
        if self._newest is None:
            self._log_row(0, None)
        elif not self._has_heard and (optimizer := self._newest()):
            self._unheard = _version(optimizer), list(self.attempt.positions.values())

    def _values_of(self, losses: Sequence[Any]) -> list[Any]:
        scale, self._scale, values = self._scale, None, []
        for loss in losses:
            loss = loss.to_local() if hasattr(loss, "to_local") else loss
            # A copy, since the program may go on to change its own in place.
            value = loss.item() if loss.is_cpu else loss.detach().float().sum()
            if scale is not None:
                value = value / (scale.item() if loss.is_cpu else scale.to(value.device))
            values.append(value)
        return values

    def _log_if_weights_moved(self) -> None:
        """A compiled optimizer calls no hook, so its update shows at the next backward pass."""
        optimizer = self._newest and self._newest()
        if optimizer and self._unheard and _version(optimizer) != self._unheard[0]:
            self._log_row(0, optimizer.param_groups[0].get("lr"), self._unheard[1])

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if self._is_compiling() or self._stepping is not None:
            return
        self._stepping, self._unheard = id(optimizer), None
        self._has_heard = not self.attempt.is_fast_forwarding  # There, nothing is compiled.
        with shielded:
            for hear in self.before_update:
                hear(optimizer)
            self._rate = optimizer.param_groups[0].get("lr")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._is_compiling() or self._stepping != id(optimizer):
            return
        self._stepping, self._has_closure_run = None, False
        if os.getpid() == self.attempt.process:
            with shielded:
                self._log_row(self._place_of(optimizer), self._rate)
        else:
            _startup.warn_of_unrecorded_training(os.getpid())

    def _place_of(self, optimizer: Any) -> int:
        for place, held in enumerate(self._places):
            if held() is optimizer:
                return place
        return 0

    def _log_row(
        self, place: int, rate: Any, loaders: Sequence[LoaderPosition] | None = None
    ) -> None:
        loss, self._loss, step = self._loss, None, self.attempt.step
        values, self.attempt.thread = {}, threading.get_ident()
        if self._of_grad:
            loss, self._of_grad = sum(self._of_grad) if loss is None else loss, []
        elif loss is None and not self._hears_of_grad:
            self._hear_of_grad()
        if loss is not None:
            values[f"loss_{place + 1}" if place else "loss"] = loss
        if rate is not None:
            values[f"lr_{place + 1}" if place else "lr"] = rate
        if self._in_step is None or place in self._in_step:
            self._in_step, step = {place}, step + 1
        else:
            self._in_step.add(place)
        mark_progress()
        if self.before_row and any(hear(step, place == 0) for hear in self.before_row):
            return
        self._log(step, values, loaders=loaders)
        if place == 0:
            self.attempt.tell("logged")


def _is_weighted_loss(output: Any, gradient: Any) -> bool:
    """As in a GAN's `score.backward(minus_one)`. Larger outputs are a pipeline's activations."""
    tensor = sys.modules["torch"].Tensor
    return all(isinstance(one, tensor) and one.numel() == 1 for one in (output, gradient))


def _version(optimizer: Any) -> int:
    """Return a number that grows whenever its weights are written to."""
    return sum(weight._version for weight in weights_of(optimizer))
