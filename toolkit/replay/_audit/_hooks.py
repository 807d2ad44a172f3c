"""Joining the libraries that an audited program uses, so that its rules hear what it does."""

import contextlib
import functools
import os
import pickle
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from toolkit._libraries import library_of
from toolkit.datasets import Batch, Loader
from toolkit.datasets._api import outer_frames
from toolkit.diagnostics._api import Mark
from toolkit.replay._audit._events import Call, Feed, Iteration, Op
from toolkit.replay._audit._program import AuditedProgram
from toolkit.replay._audit._rules import RULES
from toolkit.replay._audit._values import Where, digest, here, leaves, tensors, torch
from toolkit.replay._trial._offline import CHANGING, refuse_requests, silence_trackers
from toolkit.runs import Run
from toolkit.runs._api import Trackers, inner, unwrapped

Method = Callable[..., Any]
_TRAINER_STEPS, _TRAINER_BATCHES = 4, 3
_MOST_CALLS = 1024


def begin(orders: str) -> None:
    """Make this Python a part of the trial whose orders are in that file."""
    program = AuditedProgram(pickle.loads(Path(orders).read_bytes()), RULES)
    program.start()
    silence_trackers()
    refuse_requests((*CHANGING, "POST"))
    _Loaders(program).join(Loader)
    _join_runs(program)
    for owner, name in ((random, "seed"), (np.random, "seed"), (np.random, "default_rng")):
        _join_seeding(program, owner, name)
    joins: dict[str, Callable[[AuditedProgram, Any], object]] = {
        "torch": _TorchHooks,
        "transformers.trainer": _join_transformers,
        "lightning.pytorch.trainer.trainer": _join_lightning,
        "pytorch_lightning.trainer.trainer": _join_lightning,
    }
    program.patches.on_import(joins, lambda module: joins[module.__name__](program, module))


def _around(program: AuditedProgram, owner: Any, name: str, method: Method) -> None:
    """While the program is listened to, `method` is called instead, with the old one first."""
    old = getattr(owner, name)

    @functools.wraps(old)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(old, *args, **kwargs) if program.is_listening else old(*args, **kwargs)

    setattr(owner, name, wrapper)


def _join_seeding(program: AuditedProgram, owner: ModuleType, name: str) -> None:
    def seed(old: Method, *args: Any, **kwargs: Any) -> Any:
        value = next(iter([*args, *kwargs.values()]), None)
        is_ours = library_of(sys._getframe(2).f_code.co_filename) == "toolkit"
        if isinstance(value, int | np.integer) and not is_ours:
            program.tell("seeded", f"{owner.__name__}.{name}", int(value))
        return old(*args, **kwargs)

    _around(program, owner, name, seed)


def _join_runs(program: AuditedProgram) -> None:
    def log(old: Method, run: Run, *args: Any, **values: Any) -> None:
        program.run_seed = run.seed
        program.tell("logged", values)
        old(run, *args, **values)
        if not (program.feeds or program.has_models):
            program.count_step()

    # This one, since `Run.checkpoint` looks at its caller.
    def save(old: Method, run: Run, name: str | None, **options: Any) -> Any:
        if name is None and program.tell("saved", run):
            return _unused_folder()
        return old(run, name, **options)

    _around(program, Trackers, "start", lambda *_: None)
    _around(program, Run, "log", log)
    _around(program, Run, "_checkpoint", save)


@contextlib.contextmanager
def _unused_folder() -> Iterator[Path]:
    yield Path(tempfile.mkdtemp())


class _Loaders:
    def __init__(self, program: AuditedProgram) -> None:
        self._program = program
        self._made_at: dict[int, Where | None] = {}

    def join(self, kind: type) -> None:
        def construct(old: Method, loader: Any, *args: Any, **kwargs: Any) -> None:
            self._made_at[id(loader)] = here()
            old(loader, *args, **kwargs)

        _around(self._program, kind, "__init__", construct)
        _around(self._program, kind, "__iter__", self._iterate)

    def _iterate(self, old: Method, loader: Any) -> Any:
        program, made_at = self._program, self._made_at.get(id(loader))
        alike = (f for f in program.feeds if f.made_at == made_at)
        feed = next((one for one in alike if one.loader.dataset is loader.dataset), None)
        if feed is None:
            program.feeds.append(feed := Feed(loader, made_at))
        feed.loader, epoch = loader, Iteration(feed, len(program.epochs), here())
        feed.epochs.append(epoch)
        program.epochs.append(epoch)
        return _Shortened(program, epoch, old(loader))


class _Shortened:
    """A loader's iterator, which ends when the audit has seen enough of the epoch."""

    def __init__(self, program: AuditedProgram, epoch: Iteration, batches: Iterator[Any]) -> None:
        self._program, self._epoch, self._batches = program, epoch, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __iter__(self) -> "_Shortened":
        return self

    def __len__(self) -> int:
        return len(self._epoch.feed.loader)

    def __next__(self) -> Any:
        program, epoch = self._program, self._epoch
        if not program.is_listening:
            return next(self._batches)
        has_loop = program.run_seed is not None or "jax" in sys.modules
        if epoch.batches and has_loop and not program.has_models:
            self._count_without_torch()
        try:
            if epoch.has_ended or (program.is_long_enough(epoch) and _expects_an_end()):
                raise StopIteration
            batch = next(self._batches)
        except StopIteration:
            epoch.has_ended = True
            raise
        with program.deaf():
            epoch.batches.append(tuple(map(digest, leaves(batch))))
        epoch.rows, program.epoch = _rows(epoch.feed.loader, batch), epoch
        program.tell("batch", epoch, batch)
        return batch

    def _count_without_torch(self) -> None:
        """No backward pass shows which loader trains. It is the first that has no fixed epoch."""
        program, epoch = self._program, self._epoch
        feeds = (f for f in program.feeds if getattr(f.loader, "fixed_epoch", None) is None)
        epoch.uses += 1
        if epoch.feed is next(feeds, None):
            epoch.trains = True
            program.count_step()


def _expects_an_end() -> bool:
    """A bare `next` does not: it has counted the batches, or its sampler never ends."""
    for frame in outer_frames():
        code = frame.f_code
        if not Mark(frame).is_call() or "StopIteration" in code.co_names:
            return True
        if code.co_name not in ("__next__", "<listcomp>"):  # These pass the end on.
            break
    return False


def _rows(loader: Any, batch: Any) -> int | None:
    if isinstance(batch, Batch):
        return max(map(len, batch.lengths.values()), default=None)
    sampler = loader.batch_sampler
    while hasattr(sampler, "batch_sampler"):  # As accelerate wraps it.
        sampler = sampler.batch_sampler
    size = getattr(sampler, "batch_size", None)
    return size if isinstance(size, int) else None


class _TorchHooks:
    def __init__(self, program: AuditedProgram, module: ModuleType) -> None:
        self._program = program
        self._batch: object = None  # The one that the last call has had.
        self._updating: list[Any] = []
        _Loaders(program).join(torch.utils.data.DataLoader)
        _join_seeding(program, module, "manual_seed")
        _around(program, torch.nn.Module, "__call__", self._call_module)
        for name in ("_load_from_state_dict", "__setstate__"):
            _around(program, torch.nn.Module, name, self._load)
        _around(program, torch.autograd, "backward", self._backward)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            _around(program, torch.nn.utils, name, self._clip)
            setattr(torch.nn.utils.clip_grad, name, getattr(torch.nn.utils, name))
        program.follow_steps(torch.amp.GradScaler)
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(self._before_step)
        hooks.register_optimizer_step_post_hook(self._after_step)
        self._hear_functions()

    def _hear_functions(self) -> None:
        program = self._program

        def hear(mode: Any, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if not program.is_deaf and (name := getattr(function, "__name__", "")) != "__get__":
                op = Op(name.strip("_") if name[:2] == "__" else name, args, kwargs or {}, result)
                program.tell("op" if os.getpid() == program.process else "op_in_worker", op)
            return result

        members = {"__torch_function__": hear}
        type("Audit", (torch.overrides.TorchFunctionMode,), members)().__enter__()

    def _load(self, old: Method, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._program.loaded.add(id(module))
        return old(module, *args, **kwargs)

    def _call_module(self, old: Method, module: Any, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        # Under DDP, Lightning calls its module's `training_step` by way of `forward`.
        is_detour = "forward" in vars(module) and hasattr(type(module), "training_step")
        if is_detour or unwrapped(module) is not module:
            return old(module, *args, **kwargs)
        if is_outermost := not program.stack:
            program.call_in_progress = self._new_call(module, args, kwargs)
        if (call := program.call_in_progress) is not None:
            call.layers.append(module)
        program.stack.append(module)
        try:
            output = old(module, *args, **kwargs)
            replacement = program.tell("layer", module, output)
        finally:
            program.stack.pop()
            program.call_in_progress = call if program.stack else None
        output = output if replacement is None else replacement
        if is_outermost and call is not None and next(module.parameters(), None) is not None:
            self._end_call(call, output)
        return output

    def _new_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        epoch = self._program.epoch
        is_first = self._batch != (epoch, epoch and len(epoch.batches))
        return Call(module, args, kwargs, here(), epoch, is_first, torch.is_grad_enabled())

    def _end_call(self, call: Call, output: Any) -> None:
        program, epoch = self._program, call.epoch
        self._batch = epoch, epoch and len(epoch.batches)

        def on_gradient(_: object) -> None:
            if program.is_in_backward:
                call.is_trained = True

        with program.deaf():
            wanting = [tensor for tensor in tensors(output) if tensor.grad_fn is not None]
            for tensor in wanting:
                tensor.register_hook(on_gradient)
            program.name(call.module)  # At the program's end its variables are gone.
        if epoch is not None:
            epoch.uses += 1
        program.tell("call", call)
        program.calls += [call] * bool(wanting)
        del program.calls[:-_MOST_CALLS]

    def _backward(self, old: Method, losses: Any, *args: Any, **kwargs: Any) -> None:
        program, listed = self._program, losses if isinstance(losses, Sequence) else [losses]
        if program.tell("before_backward", listed):
            program.calls.clear()
            return
        program.is_in_backward = True
        try:
            with program.deaf():
                old(losses, *args, **kwargs)
        finally:
            program.is_in_backward = False
        trained = {call.epoch for call in program.calls if call.is_trained}
        trained = trained or {call.epoch for call in program.calls[-1:]}  # The graph is cut.
        for epoch in program.epochs:
            # Of loaders that are zipped, only the last has the calls.
            is_beside = epoch.batches and not (epoch.uses or epoch.has_ended)
            epoch.trains |= epoch in trained or bool(is_beside and len(epoch.batches) > 1)
        program.tell("after_backward", listed)
        program.calls.clear()
        program.count_backward()

    def _clip(self, old: Method, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit: Any = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        self._program.tell("clip", weights, float(limit))
        with self._program.deaf():
            return old(weights, *args, **kwargs)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        program = self._program
        if not program.is_listening or self._updating or inner(optimizer) is not optimizer:
            return None
        self._updating.append(optimizer)
        program.tell("stepped", optimizer, here())
        closure = next(iter(args[1:]), kwargs.get("closure"))
        if not callable(closure):
            program.tell("before_update", optimizer)
            program.is_deaf = True
            return None
        results: list[Any] = []

        def heard_closure() -> Any:
            """L-BFGS goes on to try other points, which are no steps of the training."""
            results.append(closure())
            if len(results) == 1:
                program.tell("before_update", optimizer)
                program.is_deaf = True
            return results[-1]

        if len(args) > 1:
            return (args[0], heard_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": heard_closure}

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._updating and self._updating[0] is optimizer:
            self._updating.clear()
            self._program.is_deaf = False
            self._program.tell("after_update", optimizer)
            self._program.count_update(optimizer)


def _join_transformers(program: AuditedProgram, module: Any) -> None:
    callback = sys.modules["transformers.trainer_callback"].TrainerCallback

    def train(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def evaluate_early(_: Any, args: Any, state: Any, control: Any, **more: Any) -> None:
            control.should_evaluate |= program.steps == _TRAINER_STEPS

        program.has_trainer = True
        if trainer.eval_dataset is not None and program.orders.is_first:
            trainer.add_callback(type("Audit", (callback,), {"on_step_end": evaluate_early}))
        return old(trainer, *args, **kwargs)

    _around(program, module.Trainer, "train", train)


def _join_lightning(program: AuditedProgram, module: Any) -> None:
    """It counts its batches, and evaluates only after an epoch that had them all."""

    def fit(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        program.has_trainer = True
        if program.orders.is_first:
            training = _TRAINER_STEPS * trainer.accumulate_grad_batches
            for name, most in (("train", training), ("val", _TRAINER_BATCHES)):
                if limit := getattr(trainer, name := f"limit_{name}_batches"):
                    setattr(trainer, name, min(limit, most) if isinstance(limit, int) else most)
            trainer.val_check_interval, trainer.check_val_every_n_epoch = 1.0, 1
        return old(trainer, *args, **kwargs)

    _around(program, module.Trainer, "fit", fit)
