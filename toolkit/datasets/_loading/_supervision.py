"""How a run follows and steers loaders, which cannot import it."""

import contextlib
import os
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
        """Meet a loader: when it is made and, since that may be before the run, when it is used."""

    def substitute(self, loader: "Loader") -> "Iterator[Batch] | None":
        """Return the batches that an iteration gives in place of its own, in a replay."""

    def peek(self, loader: "Loader", place: Place) -> "Batch | None":
        """Fetch the batch at `place` for `Loader.peek`; None if the epoch ends before it."""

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
        with contextlib.suppress(ValueError):  # In a forked child, it is gone already.
            _supervisors.remove(new)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_supervisors.clear)  # It must not speak for its parent.
