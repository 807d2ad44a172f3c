"""The order, the noise and the batch do not come again and again."""

import itertools
import pickle
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit._generators import OwnGenerators, copy_generators, to_json
from toolkit.replay._audit._events import Check, Iteration, Op, Rule
from toolkit.replay._audit._values import Where, digest, here, is_tensor, tensors, torch

_LEAST_TIMES = 4
_ITEMS_READ = 4
_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "uniform", "dropout")
_GLOBAL_GENERATORS = {
    "random.seed": "python",
    "numpy.random.seed": "numpy",
    "torch.manual_seed": "torch",
}
_SEED_ONCE = "Seed once, before the loop."

Seeding = tuple[str, object, Where | None]


class VarietyRule(Rule):
    checks = {  # noqa: RUF012
        "batches": Check("The steps have different batches", "there is no loader, and one input"),
        "order": Check("Epochs begin with different batches", "no loader has shuffled two"),
        "noise": Check("Random draws do not come again", "there were too few steps"),
    }

    def begin(self) -> None:
        self._steps: list[tuple[set[bytes], set[Seeding], set[tuple[Where | None, bytes]]]] = []
        self._seedings: set[Seeding] = set()
        self._draws: set[tuple[Where | None, bytes]] = set()
        self._own_seeds: dict[Where | None, int] = {}
        self._classes: list[set[int]] = []
        self._where: Where | None = None

    def seeded(self, generator: str, seed: object) -> None:
        self._seedings.add((generator, seed, here()))

    def op(self, op: Op) -> None:
        is_draw = op.name.startswith(_DRAWS) and is_tensor(op.result)
        if is_draw and op.result.numel() >= _LEAST_TIMES:
            if "dropout" not in op.name:
                self._draws.add((op.where, digest(op.result)))
                if (own := op.kwargs.get("generator")) is not None and torch.is_grad_enabled():
                    self._own_seeds[op.where] = own.initial_seed()
            elif op.result is not op.args[0] and op.result.numel() >= 64:
                self._draws.add((op.where, digest(torch.get_rng_state())))
        elif op.is_loss and op.result.requires_grad:
            target = op.get(1, "target")
            if target.ndim == 1 and not target.is_floating_point() and len(target) >= 8:
                self._classes.append({*target.tolist()})

    def after_backward(self, losses: Sequence[Any]) -> None:
        calls = [call for call in self.program.calls if call.is_trained]
        self._where = calls[0].where if calls else here()
        self._steps.append(({call.digest for call in calls}, self._seedings, self._draws))
        self._seedings, self._draws = set(), set()

    def finish(self) -> None:
        epochs = self.program.trained_epochs
        if len(steps := self._steps[1:]) >= _LEAST_TIMES:
            self._check_steps(steps, epochs)
        if epochs:
            self._check_order(epochs)
            self._check_items(epochs)

    def _check_steps(self, steps: list[Any], epochs: list[Iteration]) -> None:
        inputs, seedings, draws = zip(*steps, strict=True)
        # Each backward pass of a GAN's step has its own, so half of them are all of one kind.
        again, repeated = (
            [one for one, n in Counter(itertools.chain(*seen)).items() if 2 * n >= len(steps)]
            for seen in (seedings, draws)
        )
        is_same = bool(inputs[0]) and all(one == inputs[0] for one in inputs)
        self.hold("noise")
        if repeated:
            self.doubt("noise", f"those at {repeated[0][0]} do, which may be meant")
        if not is_same and inputs[0]:
            self.hold("batches")
        # PyTorch does not show when a generator of the program's own is seeded.
        own = ((at, self._own_seeds.get(at)) for at, _ in repeated)
        again += [("manual_seed", seed, at) for at, seed in own if seed is not None]
        if again and (is_same or repeated):
            (generator, seed, where), what = again[0], "batch" if is_same else "random draws"
            is_whole = is_same and not repeated and generator.startswith("torch")
            words = (
                f"{generator}({seed}) is called for each step, and every step has the same {what}."
            )
            if not is_whole:
                self.fail("batches" if is_same else "noise", where, f"{words} {_SEED_ONCE}")
        elif is_same and epochs and _length(epochs[0].feed.loader) > 1:
            if all(len(epoch.batches) == 1 for epoch in epochs):
                words = "Each step begins the loader again, and so gets its first batch. Make the "
                words += "iterator once, or loop over the loader."
                self.fail("batches", epochs[0].where, words)
            elif len({*epochs[0].batches}) > 1:
                words = "The loader gives other batches, but the model gets the same input in each "
                self.fail("batches", self._where, words + "step. Pass it the loop's own variable.")
            else:
                words = "Every batch of this loader is the same. Its dataset must use the index."
                self.fail("batches", epochs[0].feed.made_at, words)

    def _check_order(self, epochs: list[Iteration]) -> None:
        loader = epochs[0].feed.loader
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        kind, firsts = type(sampler).__name__, [epoch.batches[:2] for epoch in epochs]
        if kind == "SequentialSampler" and len(self._classes) >= _LEAST_TIMES:
            labels = tensors(getattr(loader.dataset, "tensors", None))
            has_others = len(set().union(*self._classes)) > 1 or any(
                t.ndim == 1 and len(t.unique()) > 1 for t in labels
            )
            pure = sum(len(one) == 1 for one in self._classes)
            if has_others and pure >= 0.6 * len(self._classes):
                words = "This loader does not shuffle, and its data is sorted by class, so most "
                words += "batches have only one. Pass shuffle=True."
                self.fail("order", epochs[0].feed.made_at, words)
        shuffles = "Random" in kind or getattr(sampler, "shuffle", None) is True
        if len(epochs) < 2 or len(firsts[0]) < 2 or _length(loader) < 3:
            return
        # A part that varies, such as the labels, and yet is the same in each epoch.
        parts = [[*zip(*batches, strict=False)] for batches in firsts]
        is_same = any(
            len({*same}) == 1 and len({*same[0]}) > 1 for same in zip(*parts, strict=False)
        )
        is_same &= (epochs[0].rows or 0) >= _LEAST_TIMES or all(one == firsts[0] for one in firsts)
        if not is_same and firsts[0] != firsts[1]:
            self.hold("order")
        elif is_same and shuffles and (len(epochs) > 2 or firsts[0] == firsts[1]):
            mend = _SEED_ONCE
            if hasattr(sampler, "set_epoch"):
                mend = "Call sampler.set_epoch(epoch) before each."
            words = f"This loader shuffles, but {len(epochs)} epochs begin with the same batches."
            self.fail("order", epochs[0].where, f"{words} {mend}")

    def _check_items(self, epochs: list[Iteration]) -> None:
        """Read a few items here, and see what that does to the generators."""
        loader = epochs[0].feed.loader
        dataset = loader.dataset
        if not hasattr(loader, "worker_init_fn") or _length(dataset) < _ITEMS_READ:
            return
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return
        own = _generators_in(dataset)
        before, states, seedings = [_state_of(one) for one in own], [], []
        for index in range(_ITEMS_READ):
            self._seedings = set()
            with OwnGenerators(index), self.program.hearing(self):
                start = to_json(copy_generators())
                dataset[index]
                states.append(
                    {k: v for k, v in to_json(copy_generators()).items() if v != start[k]}
                )
            seedings.append(self._seedings)
        for generator, seed, where in set.intersection(*seedings):
            kind = _GLOBAL_GENERATORS.get(generator)
            if kind is None or all(kind in one and one[kind] == states[0][kind] for one in states):
                words = f"{generator}({seed}) is called for each item, so all get the same draws."
                self.fail("noise", where, f"{words} {_SEED_ONCE}")
        is_copied = loader.num_workers > 1 or (loader.num_workers and not loader.persistent_workers)
        if is_copied and loader.worker_init_fn is None and not any(seedings):
            moved = [one for one, state in zip(own, before, strict=True) if _state_of(one) != state]
            if moved and own == _generators_in(dataset) and not _asks_for_its_worker(dataset):
                words = (
                    f"The dataset draws from a {type(moved[0]).__name__} of its own. Each worker "
                    "gets a copy of that in each epoch, and makes the same draws again. Use the "
                    "global generators, which PyTorch seeds for each worker."
                )
                self.fail("noise", epochs[0].feed.made_at, words)


def _length(thing: Any) -> int:
    try:
        return len(thing)
    except TypeError:
        return 0


def _generators_in(thing: Any, depth: int = 3) -> list[Any]:
    kinds = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
    if isinstance(thing, kinds):
        is_shared = thing is torch.default_generator or isinstance(thing, random.SystemRandom)
        return [] if is_shared else [thing]
    parts = thing[:16] if isinstance(thing, list) else getattr(thing, "__dict__", {}).values()
    is_plain = depth and not isinstance(thing, type | type(random))
    return [one for part in parts for one in _generators_in(part, depth - 1)] if is_plain else []


def _state_of(generator: Any) -> bytes:
    is_torchs = isinstance(generator, torch.Generator)
    return digest(generator.get_state()) if is_torchs else pickle.dumps(generator)


def _asks_for_its_worker(dataset: Any) -> bool:
    """Such a dataset may seed its generator itself, in a worker only."""
    codes = (getattr(member, "__code__", None) for member in vars(type(dataset)).values())
    return any(code and "get_worker_info" in code.co_names for code in codes)
