"""Ranks agree on the weights and differ in their data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.replay._audit._events import Check, Outcome, Rule
from toolkit.replay._audit._values import Where, digest, here
from toolkit.runs._api import weights_of

_LEAST_BATCHES = 3


class _Update(NamedTuple):
    """Digests: of the weights before it, and of the gradients after `backward` and at `step`."""

    weights: dict[str, bytes]
    after_backward: bytes
    at_step: bytes
    model_at: Where | None
    clip_at: Where | None
    step_at: Where | None


@dataclass
class _RanksFacts:
    updates: list[_Update] = field(default_factory=list)
    inputs: list[frozenset[bytes]] = field(default_factory=list)
    batches: list[tuple[bytes, ...]] = field(default_factory=list)
    loader_at: Where | None = None
    is_wrapped: bool = False


class RanksRule(Rule):
    checks = {  # noqa: RUF012
        "agree": Check("Ranks agree on the weights", "there is one rank"),
        "differ": Check("Ranks differ in their data", "there is one rank"),
    }

    def begin(self) -> None:
        self._facts, self._gradients = _RanksFacts(), b""
        self._model_at: Where | None = None
        self._clip_at: Where | None = None

    def after_backward(self, losses: Sequence[Any]) -> None:
        if self.program.world[1] == 1 or self.program.is_sharded:
            return
        calls = [call for call in self.program.calls if call.is_trained]
        self._facts.inputs.append(frozenset(call.digest for call in calls))
        self._model_at, self._clip_at = calls[0].where if calls else here(), None
        optimizers = self.program.observer.living("optimizer")
        self._gradients = digest(*(w.grad for one in optimizers[:1] for w in weights_of(one)))

    def clip(self, weights: list[Any], limit: float) -> None:
        self._clip_at = here()

    def before_update(self, optimizer: Any) -> None:
        if self._gradients and optimizer in self.program.observer.living("optimizer")[:1]:
            own = weights_of(optimizer)
            weights = {f"{self.program.name(w)} {[*w.shape]}": digest(w) for w in own}
            gradients = self._gradients, digest(*(weight.grad for weight in own))
            self._facts.updates.append(
                _Update(weights, *gradients, self._model_at, self._clip_at, here())
            )

    def finish(self) -> None:
        program, facts = self.program, self._facts
        if program.world[1] > 1:
            if program.is_sharded:
                self.doubt("agree", "the weights are sharded")
            for epoch in program.trained_epochs[:1]:
                facts.batches, facts.loader_at = epoch.batches, epoch.feed.made_at
            models = program.observer.living("model")
            facts.is_wrapped = any("DistributedDataParallel" in type(m).__name__ for m in models)
            self.outcome.facts = facts

    @staticmethod
    def compare(outcome: Outcome, first: list[Any], second: list[Any], folder: Path) -> None:
        if len(first) < 2:
            return
        steps = [*zip(*(facts.updates for facts in first), strict=False)]
        agreements = [_are_equal([one.weights for one in step]) for step in steps]
        is_replica = bool(steps) and _are_equal([[*one.weights] for one in steps[0]])
        # In tensor and pipeline parallelism the ranks have other weights, and may share a batch.
        shares_gradients = any(_are_equal([one.at_step for one in step]) for step in steps)
        if not (is_replica and (agreements[0] or first[0].is_wrapped or shares_gradients)):
            reason = "they do not hold copies of one model"
            outcome.untested = dict.fromkeys(RanksRule.checks, reason) | outcome.untested
            return
        outcome.held |= {"agree", "differ"}
        if not all(agreements):
            outcome.doubt("agree", "they part for some steps, as in local SGD")
            if not any(agreements[(parting := agreements.index(False)) :]):
                _explain(outcome, steps, parting)
        inputs = [*zip(*(facts.inputs for facts in first), strict=False)]
        batches = [*zip(*(facts.batches for facts in first), strict=False)]
        for seen in (inputs, batches):
            if not (seen and all(map(_are_equal, seen))):
                continue
            outcome.doubt("differ", "they had the same, but in too few different batches")
            if len({*seen}) >= _LEAST_BATCHES:
                words = (
                    f"All {len(first)} ranks train on the same batches, so the others add nothing. "
                    "Give the loader a DistributedSampler, or seed each rank's draws by its number."
                )
                outcome.fail("differ", first[0].loader_at or steps[0][0].model_at, words)


def _explain(outcome: Outcome, steps: list[tuple[_Update, ...]], parting: int) -> None:
    own, *others = steps[parting]
    name = next(n for n, value in own.weights.items() if any(o.weights[n] != value for o in others))
    when = f"after step {parting}" if parting else "from the start"
    words = f"The ranks' weights differ {when}, first {name.rpartition(' [')[0]}. "
    before = steps[max(parting - 1, 0)]
    if not parting:
        where, mend = own.model_at, "Broadcast them from rank 0, or wrap the model in DDP."
    elif _are_equal([one.at_step for one in before]):
        where = own.step_at
        mend = "The gradients are the same, so the rates or the optimizers are not."
    elif _are_equal([one.after_backward for one in before]):
        where = next((one.clip_at for one in before if one.clip_at), own.step_at)
        mend = "The gradients are the same after backward(), but not at step(). Whatever changes "
        mend += "them, such as a clip, must run on every rank."
    else:
        where = before[0].model_at
        mend = "The gradients are not averaged. Call the DDP wrapper itself, not its `module`."
    outcome.fail("agree", where, words + mend)


def _are_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)
