"""A resume gives the undisturbed numbers.

The second trial goes a few steps past its first checkpoint, and is then resumed from that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.replay._audit._events import Check, Outcome, Rule
from toolkit.replay._audit._values import NOISE, NOISE_ON_A_GPU, Where, here

RESUMED = "resumed"  # This file names the run to resume.
_LOSSES = 3
_MOST_STEPS = 200


@dataclass
class _ResumeFacts:
    """`losses` are the first after the checkpoint that was saved at `where`."""

    is_resumed: bool
    has_saved: bool = False
    where: Where | None = None
    losses: list[float] = field(default_factory=list)
    noise: float = NOISE


class ResumeRule(Rule):
    checks = {  # noqa: RUF012
        "resumes": Check(
            "A resume gives the same numbers", "no run.checkpoint came in the first steps"
        )
    }

    def begin(self) -> None:
        self._note = self.program.orders.folder / RESUMED
        self._facts = self.outcome.facts = _ResumeFacts(self._note.exists())

    @property
    def _is_counting(self) -> bool:
        facts = self._facts
        return (facts.has_saved or facts.is_resumed) and len(facts.losses) < _LOSSES

    @property
    def is_busy(self) -> bool:
        is_waiting = not (self._facts.has_saved or self._facts.is_resumed)
        return self._is_counting or (is_waiting and self.program.steps < _MOST_STEPS)

    def saved(self, run: Any) -> bool | None:
        facts = self._facts
        if self.program.world[1] > 1:
            self.outcome.untested["resumes"] = "there are several ranks"
        elif facts.has_saved or facts.is_resumed:
            return True if self.errand else None  # The resume must begin at the first.
        else:
            facts.has_saved, facts.where = True, here()
            if self.errand:
                self._note.write_bytes(bytes(run.dir))
        return None

    def logged(self, values: Mapping[str, Any]) -> None:
        if self._is_counting and "loss" in values and not self.program.has_models:
            self._facts.losses.append(float(values["loss"]))

    def before_backward(self, losses: Sequence[Any]) -> None:
        if self._is_counting:
            self._facts.losses.append(sum(float(loss.detach().sum()) for loss in losses))
            self._facts.noise = NOISE if losses[0].is_cpu else NOISE_ON_A_GPU

    @staticmethod
    def plan(facts: list[Any]) -> Any:
        return True if len(facts) == 1 and facts[0].has_saved else None

    @staticmethod
    def compare(outcome: Outcome, first: list[Any], second: list[Any], folder: Path) -> None:
        if not ResumeRule.plan(first):
            return
        if not (second and second[0].losses):
            outcome.untested["resumes"] = f"no step followed a checkpoint within {_MOST_STEPS}"
        elif len(second) < 2 or not second[1].losses:
            words = "A resume from this checkpoint is refused or fails before its first step. "
            outcome.fail("resumes", second[0].where, words + "`toolkit resume` will say why.")
        else:
            calm, resumed = (facts.losses[: len(second[1].losses)] for facts in second[:2])
            outcome.held.add("resumes")
            if not np.allclose(calm, resumed[: len(calm)], second[0].noise, 0, equal_nan=True):
                shown = [", ".join(f"{loss:.6g}" for loss in one) for one in (calm, resumed)]
                words = (
                    f"After this checkpoint the losses are {shown[0]}, but after a resume from it "
                    f"{shown[1]}. It lacks some state, such as a counter or a generator of your "
                    "own. Give that to run.watch."
                )
                outcome.fail("resumes", second[0].where, words)
