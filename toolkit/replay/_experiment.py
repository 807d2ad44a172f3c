"""An experiment on the user's program, and the trace that one trial of it leaves.

Both are plain data. They pass between our own processes, and the judge sees nothing else. A trial
numbers its batches from 0, on each rank, in the order in which the program asks for them.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

from toolkit.datasets._api import BatchAddress
from toolkit.replay._oracles import Symptom
from toolkit.runs._api import RankPosition, describe_batch

EVERY_LOADER = "*"
# A failure may show only at a later log call or update, up to this many batches after its cause.
SOON = 32
# A fault that this share of the sequences has is not a matter of a few bad examples.
COMMON_SHARE = 0.25
Part = TypeVar("Part")


class Start(NamedTuple):
    """The state that a trial begins with.

    Attributes:
        checkpoint: Its name; None for the run's start.
        last: Jump to the last so many batches before the failure; None to run them all.
        from_failure: Take the watched objects and the generators that were saved at the failure.
        fast_forward: The seconds allowed for running the loop up to this snapshot without training.
    """

    checkpoint: str | None = None
    last: int | None = None
    from_failure: bool = False
    fast_forward: float = 0


class Horizon(NamedTuple):
    """Where a trial ends: `beyond` batches past the `position` of the failure.

    With `seconds`, it ends early once it has spent that long past the position.
    """

    position: RankPosition
    beyond: int = 0
    seconds: float | None = None


class Use(NamedTuple):
    """A sequence of the batch at `address`, which a trial gives in its batch `number`."""

    number: int
    rank: int
    loader: str
    address: BatchAddress
    tag: str


# Interventions.

Source = Literal["earlier", "later", "half", "copies"]


@dataclass(frozen=True)
class Swap:
    """From batch `since` on, each sequence gives way to a stand-in of about its length.

    Attributes:
        source: Batches before that one, which the run has come through; the epoch's last batches;
            one half of the sequences nearby; or copies of one row of each batch.
        variant: Which order of the stand-ins, which half, or which row.
        avoid: Tags under suspicion, which cannot stand in.
    """

    since: int
    source: Source = "earlier"
    variant: int = 0
    avoid: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True)
class Keep:
    """Under a `Swap`, these are given all the same."""

    uses: frozenset[Use]


@dataclass(frozen=True)
class Drop:
    """The places of these stay empty. A batch with nothing left is passed over."""

    uses: frozenset[Use]


@dataclass(frozen=True)
class Resize:
    """Under a `Swap`, batches have `factor` times as many rows, and at least one."""

    factor: float


@dataclass(frozen=True)
class Reseed:
    """From batch `since` on the program draws other numbers, and so does what a `Keep` gives."""

    since: int
    seed: int


@dataclass(frozen=True)
class CapRate:
    """From batch `since` on, no PyTorch optimizer has a learning rate above `most`."""

    since: int
    most: float


@dataclass(frozen=True)
class Skip:
    """These `(loader, tag)` are left out from the start, as by `resume --skip`."""

    tags: frozenset[tuple[str, str]]


@dataclass(frozen=True)
class OwnCode:
    """The program has the source files that the run had."""


@dataclass(frozen=True)
class Anew:
    """The program runs from its first line, and is no fork of one that has made its data."""


Intervention = Swap | Keep | Drop | Resize | Reseed | CapRate | Skip | OwnCode | Anew


class Probe:
    """Something more to find out. It changes none of the program's numbers."""


@dataclass(frozen=True)
class Echo(Probe):
    """Shows what the program prints, and keeps the report of its failure. `pdb` stops there."""

    pdb: bool = False


@dataclass(frozen=True)
class FindNan(Probe):
    """Follows every operation from batch `since` on."""

    since: int


@dataclass(frozen=True)
class FindRows(Probe):
    """From the logged `step` on, looks for the rows of a module's input that fail alone."""

    step: int


@dataclass(frozen=True)
class ReadAlone(Probe):
    """Reads the sequence that has raised a `kind` of exception, and the rest of its epoch.

    It reads for `seconds`, or after a second find for `most_seconds`, and answers `ReadFailures`.
    """

    use: Use
    kind: str
    seconds: float
    most_seconds: float


class ReadFailures(NamedTuple):
    """`uses` fail alike under any draws, and the tags in `others` otherwise. See also `Swept`."""

    uses: list[Use]
    others: list[str]
    batches: dict[tuple[int, ...], int]
    is_complete: bool = False


@dataclass(frozen=True)
class Experiment:
    """`ranks` has one that runs alone, or all of the run's."""

    start: Start
    horizon: Horizon
    ranks: tuple[int, ...] = (0,)
    interventions: tuple[Intervention, ...] = ()
    probes: tuple[Probe, ...] = ()

    def plus(self, *interventions: Intervention) -> Self:
        return replace(self, interventions=(*self.interventions, *interventions))

    def probed(self, *probes: Probe) -> Self:
        return replace(self, probes=probes)

    def until(self, beyond: int, seconds: float | None = None) -> Self:
        return replace(self, horizon=Horizon(self.horizon.position, beyond, seconds))

    def at(self, start: Start, position: RankPosition | None = None) -> Self:
        horizon = self.horizon if position is None else Horizon(position)
        return replace(self, start=start, horizon=horizon)

    def has(self, kind: type) -> bool:
        return self.get(kind) is not None

    def get(self, kind: type[Part]) -> Part | None:
        """Return the intervention or the probe of that kind."""
        parts = (*self.interventions, *self.probes)
        return next((part for part in reversed(parts) if isinstance(part, kind)), None)


class Given(NamedTuple):
    """A batch that the program has asked for.

    Attributes:
        step: The last that had been logged by then.
        resumes: False for a loader that starts afresh each time, as one for evaluation.
        length: The number of batches in its epoch, if that is known.
        memory: The bytes that the process held, on the host and on the device.
        swapped: How many stand-ins it has.
        stretch: How many times as long as its stand-ins its own sequences are.
    """

    number: int
    rank: int
    loader: str
    address: BatchAddress
    tags: tuple[str, ...] = ()
    step: int = 0
    resumes: bool = True
    length: int | None = None
    memory: tuple[int, ...] = ()
    swapped: int = 0
    stretch: float = 1.0

    @property
    def uses(self) -> list[Use]:
        place = self.number, self.rank, self.loader, self.address
        return [Use(*place, tag) for tag in dict.fromkeys(self.tags)]

    def __str__(self) -> str:
        return describe_batch(self.loader, self.address)


class Progress(NamedTuple):
    """How far a trial has come.

    Attributes:
        reached: Whether it came to the position of the failure.
        beyond: How many batches past that it asked for.
        is_threaded: A thread fetches ahead, so the count of batches differs between trials.
    """

    reached: bool = False
    beyond: int = 0
    is_threaded: bool = False


@dataclass
class Trace:
    """What one trial showed.

    Attributes:
        given: The batches, by number and rank.
        symptom: How it failed, if it did.
        has_ended: The program came to its own end, before the horizon.
        has_runs_data: By loader, whether a sample shows its rows to lie where the run had them.
        refusal: Why the run could not be rebuilt, or a loader not put back where it was.
        shortfall: Why a fast-forward has not come to its snapshot.
        losses: By step, the oracle's metric, or else the loss.
        rates: By batch, the highest learning rate of the update that followed it.
        answers: What the probes found, by their kind and a key of their choice.
    """

    given: dict[tuple[int, int], Given] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    symptom: Symptom | None = None
    has_loaders: bool = False
    has_ended: bool = False
    has_runs_data: dict[str, bool] = field(default_factory=dict)
    refusal: str | None = None
    shortfall: str | None = None
    losses: dict[int, float] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)
    answers: dict[tuple[type[Probe], Any], Any] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def batches(self) -> list[Given]:
        return [self.given[key] for key in sorted(self.given)]

    @property
    def end(self) -> int:
        """The number that a next batch would have."""
        return max(self.given, default=(-1, 0))[0] + 1

    @property
    def uses(self) -> list[Use]:
        return [use for batch in self.batches for use in batch.uses]

    @property
    def trouble(self) -> str:
        return self.refusal or (self.symptom.headline if self.symptom else "")

    @property
    def bytes_per_batch(self) -> int:
        """How much the process grows, if it does so in most batches after its first."""
        growth = 0
        for sizes in zip(*(batch.memory for batch in self.batches[2:]), strict=False):
            rises = sum(later > earlier for earlier, later in itertools.pairwise(sizes))
            if 2 * rises > len(sizes) > 4:
                growth = max(growth, (sizes[-1] - sizes[0]) // (len(sizes) - 1))
        return growth

    def answer(self, kind: type[Probe]) -> Any:
        return self.answers.get((kind, None))

    def found_by(self, kind: type[Probe]) -> dict[Any, Any]:
        return {key: value for (probe, key), value in self.answers.items() if probe is kind}


class OutOfBudget(Exception):
    """The time for trials is used up."""


class Lab(Protocol):
    """Runs experiments: in confined processes, or on a made-up program in a test."""

    @property
    def is_quick(self) -> bool:
        """Whether a trial costs so little that dozens more do not matter."""

    @property
    def seconds_left(self) -> float:
        """What remains of the budget."""

    def run(self, experiment: Experiment, attempt: int = 0) -> Trace:
        """Each `attempt` is made once, and remembered. Raises `OutOfBudget`."""
