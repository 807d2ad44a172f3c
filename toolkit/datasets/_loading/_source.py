"""What a `LoaderHandle` needs of a source of batches, such as our `Loader` or PyTorch's.

A source gives the batch at any address. It does not know where the loader is.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from toolkit.datasets._base._spec import Seq
from toolkit.datasets._dataset import Dataset

Share = tuple[int, int]  # A rank, and the world size.
# Batches are read for the loop, for a pass that a resumed program makes again, or for a peek.
Purpose = Literal["loop", "again", "peek"]


class BatchAddress(NamedTuple):
    """Names one batch, so that any process can fetch it again. It is saved as JSON.

    A change of ranks deals the rest of an epoch anew. For each one so far in this epoch, `history`
    has the `(steps, sequences)` that were done by then.
    """

    epoch: int
    batch: int
    rank: int
    world_size: int
    history: tuple[tuple[int, int], ...] = ()


class SequenceAddress(NamedTuple):
    """One sequence, or one chunk of it: the one that `LoaderHandle.tags(batch)[number]` names."""

    batch: BatchAddress
    number: int


class Position(NamedTuple):
    """`step` batches of `epoch` are done. Each source saves the fields that it needs.

    Attributes:
        sequences: How many all ranks together had in those steps.
        history: As in a `BatchAddress`.
        batches: How many the epoch has, if that is known.
        cut: Which of the epoch's recorded orders it is in.
        newest: The last epoch that was begun. A loop inside a loop may take epochs of its own.
        passes: The epochs done, without those that a look at one batch or an inner loop took.
    """

    epoch: int
    step: int = 0
    sequences: int = 0
    history: tuple[tuple[int, int], ...] = ()
    batches: int | None = None
    cut: int = 0
    newest: int = 0
    passes: int = 0

    def address(self, share: Share) -> BatchAddress:
        return BatchAddress(self.epoch, self.step, share[0], share[1], self.history)

    def next_epoch(self, *, ran_dry: bool = False) -> "Position":
        passes = self.passes + (ran_dry or self.step != 1)
        return Position(max(self.epoch, self.newest) + 1, newest=self.newest, passes=passes)

    def dealt_anew(self) -> "Position":
        """Return this position for other ranks, which share what is left of the epoch."""
        if not self.step or (self.step, self.sequences) in self.history:
            return self
        return self._replace(history=(*self.history, (self.step, self.sequences)))


class Fetched(NamedTuple):
    """A batch that has been read.

    Attributes:
        tags: None if `BatchSource.tags_for_report` has them. A batch with no tags is passed over.
        done: How many sequences of the epoch all ranks have had with it, if the source counts.
    """

    tags: list[str] | None
    batch: Any
    done: int = 0


class EpochReading(ABC):
    """One rank's way through an epoch. Its batches are asked for in order."""

    batches: int | None = None  # These two are as in a `Position`.
    cut: int = 0

    def has(self, number: int) -> bool:
        """Tell whether the epoch may go on to this batch."""
        return self.batches is None or number < self.batches

    def revise(self, address: BatchAddress, sequences: Sequence[SequenceAddress] | None) -> None:
        """In a replay, hear what the next batch is made of. None leaves it as it is."""
        raise NotImplementedError

    def tags(self, address: BatchAddress) -> list[str] | None:
        """Name the next batch's sequences before it is read, or leave that to the source."""
        return None

    @abstractmethod
    def fetch(self, address: BatchAddress) -> Fetched | None:
        """Return None past the epoch's end."""

    def deliver(self, address: BatchAddress, fetched: Fetched) -> Any:
        """Return what the user's loop gets."""
        return fetched.batch

    def can_go_on(self) -> bool:
        """Tell whether a later iteration may take it up, so that a stream is not read again."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of workers and files."""


class BatchSource(ABC):
    """A method without a docstring is as that of `LoaderHandle`.

    Attributes:
        restarts: Each iteration is a new epoch, as in PyTorch. If not, it is the rest of the last.
        is_replayed: Batches are read in this process, and can be revised.
    """

    restarts: ClassVar[bool]
    name: str | None = None
    dataset: Dataset | None = None
    is_replayed = False

    @property
    @abstractmethod
    def label(self) -> str:
        """What a crash report calls the loader."""

    @abstractmethod
    def open(self, position: Position, share: Share, purpose: Purpose) -> EpochReading: ...

    def tags_for_report(self, address: BatchAddress) -> list[str]:
        """Name a batch as it is given, if that needs no reading. It never raises."""
        return []

    def more_facts(self) -> dict[str, object]:
        """What else a crash report says of the batch that was handed out last."""
        return {}

    @abstractmethod
    def state(self, position: Position, share: Share) -> dict[str, Any]: ...

    @abstractmethod
    def position_in(self, state: Mapping[str, Any], share: Share) -> Position:
        """Return where the loader goes on from a state, or refuse that."""

    @abstractmethod
    def content(self, position: Position, share: Share, used: Position) -> dict[str, Any]:
        """`used` is the position after the last batch of all, perhaps in an earlier epoch."""

    @abstractmethod
    def stored_sample(self) -> tuple[dict[str, str], bool]:
        """Return a `Sample` of the rows that no user's code makes, and whether that is all rows."""

    @abstractmethod
    def expect_content(self, saved: Mapping[str, Any], *, lenient: bool) -> None: ...

    @abstractmethod
    def count(self, address: BatchAddress) -> int | None: ...

    @abstractmethod
    def tags(self, address: BatchAddress) -> list[str]: ...

    def lengths(self, address: BatchAddress) -> list[tuple[int, ...]] | None:
        return None

    @abstractmethod
    def read(self, sequence: SequenceAddress) -> Seq: ...

    def origin(self, sequence: SequenceAddress) -> tuple[Any, Any] | None:
        """Return another library's dataset that has the sequence, past any subset, and its key."""
        return None

    def data_since(self, address: BatchAddress) -> int:
        return 1

    def left_out_elsewhere(self) -> list[str]:
        """Return the tags of items that an earlier loader leaves out, as in another fold."""
        return []

    @abstractmethod
    def items(self, tag: str) -> list[Any]: ...

    @abstractmethod
    def knows(self, tag: str, epoch: int) -> bool | None: ...

    @abstractmethod
    def find(self, tag: str, address: BatchAddress) -> list[BatchAddress]: ...

    @abstractmethod
    def leave_out(self, tags: Collection[str]) -> None: ...
