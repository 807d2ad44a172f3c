"""What an audit's rule hears of the program, and what it says."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from toolkit.replay._audit._values import Where, digest, here, is_tensor, tensors, torch

_NO_INPUTS = ("label", "target", "mask", "position", "type")


@dataclass(eq=False)
class Feed:
    """A loader, and those that the program makes in its place."""

    loader: Any
    made_at: Where | None
    epochs: list["Iteration"] = field(default_factory=list)

    @property
    def trains(self) -> bool:
        return any(epoch.trains for epoch in self.epochs)

    @property
    def is_held_out(self) -> bool:
        return not self.trains and any(epoch.uses for epoch in self.epochs)


@dataclass(eq=False)
class Iteration:
    """One iteration over a loader.

    Attributes:
        number: Its place among those of all loaders.
        batches: For each, the digests of its parts.
        rows: How many items the last batch has, if that is known.
        uses: How often a model was called on its batches.
        has_ended: It has come to its end, or to where the audit has cut it.
    """

    feed: Feed
    number: int
    where: Where | None
    batches: list[tuple[bytes, ...]] = field(default_factory=list)
    rows: int | None = None
    uses: int = 0
    steps: int = 0
    trains: bool = False
    has_ended: bool = False


@dataclass(eq=False)
class Call:
    """A call of a module from outside any other.

    Attributes:
        epoch: That of the batch which was handed out last; `is_first` since then.
        layers: The modules that it has called.
        is_trained: A backward pass has since come through its output.
    """

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    where: Where | None
    epoch: Iteration | None
    is_first: bool
    has_grad: bool
    layers: list[Any] = field(default_factory=list)
    is_trained: bool = False

    @functools.cached_property
    def input(self) -> Any:
        """The tensor that holds the data, as opposed to masks and targets."""
        named = [*enumerate(self.args), *self.kwargs.items()]
        parts = (v.items() if isinstance(v, Mapping) else [(k, v)] for k, v in named)
        named = [pair for part in parts for pair in part]
        named.sort(key=lambda pair: pair[0] != "input_ids")
        data = (v for name, v in named if not any(word in str(name) for word in _NO_INPUTS))
        return next((one for one in tensors([*data]) if one.ndim and one.dtype != torch.bool), None)

    @functools.cached_property
    def digest(self) -> bytes:
        return digest(*tensors([self.args, self.kwargs]))


@dataclass
class Op:
    """A call of one of PyTorch's functions, which has just returned."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any

    @functools.cached_property
    def where(self) -> Where | None:
        return here()

    @property
    def is_loss(self) -> bool:
        is_named = (
            self.name.endswith("_loss") or "cross_entropy" in self.name or self.name == "kl_div"
        )
        return is_named and is_tensor(self.get(0, "input")) and is_tensor(self.get(1, "target"))

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Finding(NamedTuple):
    check: str
    message: str
    where: Where | None


@dataclass
class Outcome:
    """What one rule has found in one process.

    Attributes:
        held: The checks that were tried and passed, at least once.
        untested: Why others could not be tried, or were not shown to hold. It outranks `held`.
        facts: What `Rule.compare` needs.
    """

    findings: list[Finding] = field(default_factory=list)
    held: set[str] = field(default_factory=set)
    untested: dict[str, str] = field(default_factory=dict)
    facts: Any = None

    def fail(self, check: str, where: Where | None, message: str) -> None:
        """Only the first finding at a line counts."""
        if all((one.check, one.where) != (check, where) for one in self.findings):
            self.findings.append(Finding(check, message, where))

    def doubt(self, check: str, reason: str) -> None:
        """What was seen is no finding, but it is not what the law says either."""
        self.untested.setdefault(check, reason)

    def has_failed(self, check: str) -> bool:
        return any(one.check == check for one in self.findings)


class Check(NamedTuple):
    """`law` is said when it holds, and `needs` when it was not tried."""

    law: str
    needs: str


class Orders(NamedTuple):
    """What a trial is to do.

    Attributes:
        folder: Where its processes leave what they find.
        rules: Each rule's name, with what it has asked for after the first trial.
        is_first: Only the first trial shortens the epochs.
        cuts_evaluation: It also shortens those of loaders that do not train.
    """

    folder: Path
    rules: dict[str, Any]
    is_first: bool = True
    cuts_evaluation: bool = True


class Listener:
    """Override the events that matter. What a listener itself does with PyTorch is not heard."""

    def seeded(self, generator: str, seed: object) -> None:
        """The program has seeded a global generator, or made one of NumPy's from a seed."""

    def batch(self, epoch: Iteration, batch: Any) -> None:
        """A loader hands out a batch."""

    def op(self, op: Op) -> None:
        """Heard for thousands of calls, so it must be quick."""

    def op_in_worker(self, op: Op) -> None:
        """Heard in a loader's worker, by a copy of the listener."""

    def layer(self, module: Any, output: Any) -> Any:
        """Any module has returned. Anything but None takes the output's place."""

    def call(self, call: Call) -> None:
        """An outermost module has returned."""

    def before_backward(self, losses: Sequence[Any]) -> bool | None:
        """True leaves the backward pass out."""

    def after_backward(self, losses: Sequence[Any]) -> None:
        pass

    def clip(self, weights: list[Any], limit: float) -> None:
        """The program is about to clip their gradients."""

    def before_update(self, optimizer: Any) -> None:
        """Its gradients are ready, also where it has called a closure for them."""

    def after_update(self, optimizer: Any) -> None:
        pass

    def stepped(self, thing: Any, where: Where | None) -> None:
        """`step` is called on an optimizer, a schedule or a scaler."""

    def logged(self, values: Mapping[str, Any]) -> None:
        """The program calls `run.log`."""

    def saved(self, run: Any) -> bool | None:
        """The program saves a checkpoint that a resume would begin at. True leaves it out."""

    def finish(self) -> None:
        """The trial is over."""


class Rule(Listener):
    """One law of training, with an instance in each process of a trial.

    Attributes:
        checks: The parts of the law, by a name that no other rule's part has.
        errand: In the second trial, what `plan` has returned.
    """

    checks: ClassVar[dict[str, Check]]

    def __init__(self, program: Any, errand: Any) -> None:
        self.program, self.errand, self.outcome = program, errand, Outcome()
        self.fail, self.doubt = self.outcome.fail, self.outcome.doubt
        self.hold = self.outcome.held.add
        self.begin()

    def begin(self) -> None:
        """Set up what the rule keeps."""

    @property
    def is_busy(self) -> bool:
        """Whether the second trial must go on for this rule."""
        return False

    @staticmethod
    def plan(facts: list[Any]) -> Any:
        """Given each rank's facts from the first trial, return an errand for a second, or None."""

    @staticmethod
    def compare(outcome: Outcome, first: list[Any], second: list[Any], folder: Path) -> None:
        """Judge by the facts of several processes. `second` is empty without an errand."""
