"""How a run follows and steers loaders, which cannot import it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from toolkit.datasets._loading._batch import Batch
    from toolkit.datasets._loading._loader import Loader


class Place(NamedTuple):
    """Names one batch, so that any process can fetch it again. It is saved as JSON.

    A change of ranks deals the rest of an epoch anew. For each one so far in this epoch, `history`
    has the `(steps, sequences)` that were done by then.
    """

    epoch: int
    batch: int
    rank: int
    world_size: int
    history: tuple[tuple[int, int], ...] = ()


Stage = Literal["fetching", "in use", "finished", "abandoned"]


class Supervisor(Protocol):
    def adopt(self, loader: "Loader") -> None:
        """Meet a loader: at the end of its `__init__`, and again as each iteration starts."""

    def substitute(self, loader: "Loader") -> "Iterator[Batch] | None":
        """Return the batches that an iteration gives in place of its own, in a replay."""

    def moved(
        self, loader: "Loader", place: Place, stage: Stage, tags: Callable[[], Sequence[str]]
    ) -> None:
        """Follow an iteration.

        Each batch is "fetching", then "in use". After the last comes "finished"; "abandoned"
        comes if the iteration is closed early, by a `break` or an exception in the user's loop.
        """


_supervisors: list[Supervisor] = []


def supervisor() -> Supervisor | None:
    """Return the supervisor of this process's loaders, if there is one."""
    return _supervisors[-1] if _supervisors else None


@contextlib.contextmanager
def supervised_by(new: Supervisor) -> Iterator[None]:
    _supervisors.append(new)
    try:
        yield
    finally:
        _supervisors.remove(new)


def leave_supervision() -> None:
    """For a forked worker, which must not speak for its parent."""
    _supervisors.clear()
