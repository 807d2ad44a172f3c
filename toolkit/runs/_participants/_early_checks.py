"""The audit's two rules that cost nothing, checked in a live run's first updates."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from toolkit._errors import warn
from toolkit._libraries import Patches
from toolkit._run_record import write_json
from toolkit.runs._participants._observer import (
    Observer,
    checksum,
    is_readable,
    unwrapped,
    weights_of,
)
from toolkit.runs._participants._participant import Attempt, Participant
from toolkit.runs._participants._steps import shielded

_UPDATES = 4
_ADVICE = "`toolkit audit` says more."


@dataclass
class _Watch:
    """One optimizer's last weight with a gradient.

    Attributes:
        used: The checksum of the gradient that the last update has left, until the next arrives.
        is_kept: That gradient has been there at each backward pass since.
    """

    weight: Any
    updates: int = 0
    stale_updates: int = 0
    used: int | None = None
    is_kept: bool = False


class EarlyChecks(Participant):
    """It waits for the device a few times. After that, one hook stays and returns at once."""

    def __init__(self, attempt: Attempt, observer: Observer) -> None:
        super().__init__(attempt)
        self._observer, self._patches, self._on_weights = observer, Patches(), Patches()
        self._watches: dict[int, _Watch] = {}
        self._left_out: dict[str, tuple[Any, int | None]] = {}
        self._is_over = attempt.rank > 0

    def start(self) -> None:
        if not self._is_over:
            self._patches.on_import(["torch"], self._hook)

    def close(self) -> None:
        self._patches.undo()
        self._on_weights.undo()

    def _hook(self, torch: Any) -> None:
        self._is_compiling = torch.compiler.is_compiling
        hooks = sys.modules["torch.optim.optimizer"]
        self._patches.on_undo(hooks.register_optimizer_step_post_hook(self._after_step).remove)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._is_compiling() or self._is_over:
            return
        findings: list[str] = []
        with shielded:
            findings = self._follow(optimizer)
        if self._is_over:
            self._on_weights.undo()
        for finding in findings:
            warn(f"{finding} {_ADVICE}")

    def _follow(self, optimizer: Any) -> list[str]:
        weights = [w for w in weights_of(optimizer) if w.grad is not None and is_readable(w.grad)]
        if not weights:
            return []
        if not self._watches:
            self._left_out = {name: (w, checksum(w)) for name, w in self._outside_optimizers()}
        if (watch := self._watches.get(id(optimizer))) is None:
            watch = self._watches[id(optimizer)] = _Watch(weights[-1])
            hook = watch.weight.register_hook(functools.partial(_on_gradient, watch))
            self._on_weights.on_undo(hook.remove)
        watch.updates += 1
        watch.stale_updates += watch.is_kept and watch.used is None
        watch.used = None if watch.weight.grad is None else checksum(watch.weight.grad)
        watch.is_kept = bool(watch.used)
        # An optimizer may be made anew for each step.
        return self._conclude() if _UPDATES in (watch.updates, len(self._watches) // 2) else []

    def _outside_optimizers(self) -> list[tuple[str, Any]]:
        """List the weights with gradients that no optimizer has, in a model that one trains."""
        held = {id(w) for one in self._observer.living("optimizer") for w in weights_of(one)}
        return [
            (name, weight)
            for model in map(unwrapped, self._observer.living("model"))
            if not held.isdisjoint(map(id, model.parameters()))
            for path, part in model.named_modules()
            for name, weight in part.named_parameters(path, recurse=False)
            if part.training and weight.grad is not None and id(weight) not in held
        ]

    def _conclude(self) -> list[str]:
        findings, self._is_over = [], True
        if any(watch.stale_updates == _UPDATES - 1 for watch in self._watches.values()):
            findings.append("Gradients are never cleared: each update uses all earlier ones again.")
        sums = self._left_out
        still = [
            n for n, w in self._outside_optimizers() if n in sums and sums[n][1] == checksum(w)
        ]
        if still := [name for name in still if sums[name][1] is not None]:
            more = f" and {len(still) - 1} more weights" * (len(still) > 1)
            findings.append(
                f"No optimizer has {still[0]}{more}, which get gradients but never move."
            )
        self._left_out = {}
        for watch in self._watches.values():
            watch.weight = None
        if findings or self.attempt.folder.findings.exists():
            write_json(self.attempt.folder.findings, {"version": 1, "findings": findings})
        return findings


def _on_gradient(watch: _Watch, _: object) -> None:
    """A gradient is about to be added to what the weight holds."""
    if watch.weight is not None and watch.is_kept:
        held = watch.weight.grad
        now = None if held is None else checksum(held)
        watch.is_kept, watch.used = bool(now) and watch.used in (None, now), None
