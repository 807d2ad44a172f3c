"""A seeded program repeats. A second trial takes the first steps again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit._libraries import library_of
from toolkit.datasets._api import outer_frames
from toolkit.replay._audit._events import Check, Iteration, Op, Outcome, Rule
from toolkit.replay._audit._values import (
    NOISE,
    NOISE_ON_A_GPU,
    Where,
    as_array,
    here,
    is_tensor,
    leaves,
    torch,
)

_STEPS = 2
_MOST_OPS, _MOST_OPS_IN_A_WORKER = 2000, 200
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "kaiming", "xavier", "dropout")
_BATCH = "the loader's batch"


class _Operation(NamedTuple):
    name: str
    where: Where | None
    values: list[float]


@dataclass
class _RepeatFacts:
    """`trace` has the operations up to the first batch, and as many after it."""

    seeds: list[object] = field(default_factory=list)
    trace: list[_Operation] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    noise: float = NOISE
    workers: str = ""


class RepeatRule(Rule):
    checks = {"repeats": Check("A seeded program repeats", "it sets no seed")}  # noqa: RUF012

    def begin(self) -> None:
        self._facts = _RepeatFacts(workers=self.program.orders.folder.name)
        self._room, self._room_in_worker = _MOST_OPS, _MOST_OPS_IN_A_WORKER

    @property
    def is_busy(self) -> bool:
        return bool(self.program.steps < _STEPS)

    def seeded(self, generator: str, seed: object) -> None:
        if self.is_busy and generator.startswith("torch"):
            self._facts.seeds.append(seed)

    def op(self, op: Op) -> None:
        if self._room > 0 and self.is_busy and (entry := _entry(op)):
            self._room -= 1
            self._facts.trace.append(entry)

    def op_in_worker(self, op: Op) -> None:
        worker = torch.utils.data.get_worker_info()
        if worker and self._room_in_worker > 0 and self.is_busy and (entry := _entry(op)):
            self._room_in_worker -= 1
            name = f"worker-{self.program.world[0]}-{len(self.program.epochs)}-{worker.id}"
            with open(self.program.orders.folder / name, "a") as file:
                file.write(json.dumps(entry) + "\n")

    def batch(self, epoch: Iteration, batch: Any) -> None:
        if self.is_busy:
            if len(self.program.epochs) == len(epoch.batches) == 1:
                self._room = _MOST_OPS
            values = [value for leaf in leaves(batch) for value in _fingerprint(leaf)]
            self._facts.trace.append(_Operation(_BATCH, epoch.feed.made_at, values))

    def logged(self, values: Mapping[str, Any]) -> None:
        if self.program.run_seed is not None and not self._facts.seeds:
            self._facts.seeds.append(self.program.run_seed)
        if self.is_busy and not self.program.has_models:
            self._add_losses([value for name, value in values.items() if "loss" in name])

    def before_backward(self, losses: Sequence[Any]) -> None:
        if self.is_busy:
            self._add_losses(losses)
            self._facts.noise = NOISE if losses[0].is_cpu else NOISE_ON_A_GPU

    def _add_losses(self, losses: Sequence[Any]) -> None:
        values = [float(loss.detach().sum() if is_tensor(loss) else loss) for loss in losses]
        self._facts.losses += values
        self._facts.trace.append(_Operation("the loss", here(), values))

    def finish(self) -> None:
        self.outcome.facts = self._facts
        if not self._facts.losses:
            self.outcome.untested["repeats"] = f"no loss was logged in the first {_STEPS} steps"

    @staticmethod
    def plan(facts: list[Any]) -> Any:
        return True if facts and all(one.seeds and one.losses for one in facts) else None

    @staticmethod
    def compare(outcome: Outcome, first: list[Any], second: list[Any], folder: Path) -> None:
        if RepeatRule.plan(first) and len(second) < len(first):
            outcome.untested["repeats"] = "a second trial has failed"
        for rank, (old, new) in enumerate(zip(first, second, strict=False)):
            if old.seeds != new.seeds or not new.losses:
                outcome.untested["repeats"] = "it has another seed each time"
            elif _agree(old.losses, new.losses[: len(old.losses)], old.noise):
                outcome.held.add("repeats")
            elif not outcome.findings:
                entry = _first_difference(old.trace, new.trace, old.noise)
                if entry is None or entry.name == _BATCH:
                    entry = _in_workers(folder / old.workers, folder / new.workers, rank) or entry
                what = entry.name if entry else "the loss"
                words = (
                    "The program sets a seed, but a second run has other losses. The first to "
                    f"differ is {what if ' ' in what else f'`{what}`'}. Look for a generator that "
                    "the seed does not reach, a draw before the seed, or the order of a set."
                )
                outcome.fail("repeats", entry and entry.where, words)


def _entry(op: Op) -> _Operation | None:
    """A library's own operations are left out, since some hold memory that is not yet set."""
    if not is_tensor(op.result) or "empty" in op.name:
        return None
    is_own = not library_of(next(outer_frames()).f_code.co_filename)
    is_computed = torch.is_grad_enabled() and op.result.grad_fn is not None
    if not (is_own or is_computed or op.name.startswith(_DRAWS)):
        return None
    return _Operation(op.name, op.where, _fingerprint(op.result))


def _fingerprint(value: Any) -> list[float]:
    """A few numbers that noise changes little, and another order much."""
    if (array := as_array(value)) is None or not array.size:
        return []
    sizes = np.abs(np.nan_to_num(array, posinf=0, neginf=0))
    return [float(sizes.sum()), float(sizes @ np.linspace(0, 1, len(sizes)))]


def _agree(old: Sequence[float], new: Sequence[float], noise: float) -> bool:
    return len(old) == len(new) and np.allclose(old, new, rtol=noise, atol=0, equal_nan=True)


def _first_difference(
    old: Sequence[_Operation], new: Sequence[_Operation], noise: float
) -> _Operation | None:
    pairs = zip(old, new, strict=False)
    return next(
        (a for a, b in pairs if a.name != b.name or not _agree(a.values, b.values, noise)), None
    )


def _in_workers(old: Path, new: Path, rank: int) -> _Operation | None:
    def read(path: Path) -> list[_Operation]:
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        rows = (json.loads(line) for line in lines if line.endswith("\n"))
        return [_Operation(name, where and Where(*where), values) for name, where, values in rows]

    paths = sorted(old.glob(f"worker-{rank}-*"))
    found = (_first_difference(read(path), read(new / path.name), NOISE) for path in paths)
    return next(filter(None, found), None)
