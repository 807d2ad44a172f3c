"""Running an unchanged program's loop up to its snapshot, without the training.

A snapshot has the weights, but not the program's counters, nor its place in a stream or a file. The
loop itself brings those back. It is quick, since each model gives an answer that it has given
before, and no gradient or update is computed.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sized
from types import MethodType
from typing import Any, NamedTuple

from toolkit._libraries import Patches
from toolkit.replay._trial._server import silenced
from toolkit.runs._api import TrialParticipant, unwrapped

_KEPT_ANSWERS = 6  # Of each model, since one may take gigabytes.
_SECONDS_TO_JUDGE = 10


class _Remembered(NamedTuple):
    """A model's answers by the outline of their input, and a zero for each weight."""

    answers: dict[object, Any]
    gradients: dict[Any, Any]


class FastForward(TrialParticipant):
    """It lasts from the program's first update until the snapshot is loaded.

    Args:
        on_step: Is called about once a second, with the seconds that all of it is likely to take.
    """

    def __init__(self, on_step: Callable[[float], None]) -> None:
        self._on_step, self._patches, self._quiet = on_step, Patches(), contextlib.ExitStack()
        # Both are weak, since the snapshot names objects by counting those that are alive.
        self._idle: weakref.WeakSet[Any] = weakref.WeakSet()
        self._models: weakref.WeakKeyDictionary[Any, _Remembered] = weakref.WeakKeyDictionary()
        self._is_inside, self._began, self._told = False, 0.0, 0.0

    def start(self) -> None:
        def stop_compiling(_: object) -> None:
            compiler = sys.modules["torch"].compiler
            if hasattr(compiler, "set_stance"):
                self._quiet.enter_context(compiler.set_stance("force_eager"))

        self._patches.on_import(["torch._dynamo"], stop_compiling)

    def update(self, optimizer: Any) -> None:
        if not self.attempt.is_fast_forwarding or self.attempt.resumed_from is None:
            return
        if not self._began:
            self._begin()
        if optimizer not in self._idle:
            self._idle.add(optimizer)
            self._skip_updates(optimizer)
        if (now := time.monotonic()) > self._told + 1:
            self._told, spent = now, now - self._began
            share = max(self.attempt.step, 1) / self.attempt.resumed_from.step
            self._on_step(spent / share if spent > _SECONDS_TO_JUDGE else spent)

    def watch(self) -> None:
        """The snapshot is loaded."""
        self._patches.undo()
        self._quiet.close()
        self._models.clear()
        for optimizer in self._idle:
            optimizer.step = getattr(optimizer.step, "real", optimizer.step)

    def _begin(self) -> None:
        torch = sys.modules["torch"]
        self._began = self._told = time.monotonic()
        self._quiet.enter_context(silenced())  # It would print losses that the run never had.
        call, loop = torch.nn.Module.__call__, (os.getpid(), threading.get_ident())

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # What a worker or a thread makes may be used after the snapshot.
            is_real = self._is_inside or (os.getpid(), threading.get_ident()) != loop
            if is_real or next(module.parameters(), None) is None:
                return call(module, *args, **kwargs)
            self._is_inside = True
            try:
                return self._answer(unwrapped(module), args, kwargs)
            finally:
                self._is_inside = False

        def backward(*_: object, **__: object) -> None:
            for model in self._models.values():
                for weight, zero in model.gradients.items():
                    if weight.requires_grad and weight.grad is None:
                        weight.grad = zero

        self._patches.replace(torch.nn.Module, "__call__", call_module)
        self._patches.replace(torch.autograd, "backward", backward)

    def _answer(self, model: Any, args: Any, kwargs: Any) -> Any:
        torch = sys.modules["torch"]
        trees = torch.utils._pytree
        inputs = trees.tree_leaves((args, kwargs))
        if any(isinstance(one, torch.Tensor) and one.requires_grad for one in inputs):
            return model(*args, **kwargs)  # It is to be differentiated, as for a penalty.
        answers, gradients = self._models.setdefault(model, _Remembered({}, {}))
        if (key := (model.training, *kwargs, *map(_outline, inputs))) not in answers:
            if len(answers) == _KEPT_ANSWERS:
                del answers[next(iter(answers))]
            with torch.no_grad():
                answers[key] = model(*args, **kwargs)
            for weight in model.parameters():
                if weight.requires_grad and weight not in gradients:
                    gradients[weight] = torch.zeros_like(weight)
        return trees.tree_map_only(torch.Tensor, torch.clone, answers[key])

    def _skip_updates(self, optimizer: Any) -> None:
        def idle(_: Any, closure: Callable[[], Any] | None = None, **__: object) -> Any:
            return closure and closure()

        real, hooked = optimizer.step, sys.modules["torch"].optim.Optimizer.profile_hook_step(idle)

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if self.attempt.is_fast_forwarding:
                return hooked(optimizer, *args, **kwargs)
            return real(*args, **kwargs)  # A schedule that is made meanwhile keeps this method.

        vars(step)["real"] = real
        optimizer.step = MethodType(step, optimizer)


def _outline(value: object) -> object:
    """Return what the shape of a model's answer may depend on."""
    if isinstance(value, bool | None):
        return value
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return len(value) if isinstance(value, Sized) else type(value)
