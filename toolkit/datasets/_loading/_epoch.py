"""One epoch's batches, for any rank of any number of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._errors import DataError
from toolkit.datasets._loading._padding import Padding, PadOptions
from toolkit.datasets._loading._rules import Batching, Rules
from toolkit.datasets._loading._supervision import Place
from toolkit.datasets._rows import Padded
from toolkit.datasets._spec import Spec

# What an epoch leaves out or exceeds, in words for the user, by the kind of cause.
Losses = dict[str, str]


class Step(NamedTuple):
    """One rank's batch. `done` counts what all ranks have had of the epoch after this step."""

    keys: dict[str, Padded]
    done: int
    complete_frac: float | None
    tags: list[str] | None = None  # None where `Epoch.tags` gives them without reading.


Steps = Generator[Step, None, Losses]


@dataclass(frozen=True)
class Recipe:
    """All that an epoch's batches depend on."""

    dataset: Dataset
    batching: Batching
    padding: PadOptions
    uneven: str


class Epoch(ABC):
    """Each method takes a `Place` in this epoch, which says who asks and for which step."""

    is_stream: ClassVar[bool] = False

    def __init__(self, recipe: Recipe, number: int, spec: Mapping[str, Spec]) -> None:
        self.number = number
        self.spec = spec
        self.time_keys = frozenset(key for key in spec if spec[key].has_time)
        self.label_keys = frozenset(key for key in spec if _holds_labels(spec[key]))
        self._name = recipe.dataset.name
        self._rules = Rules(recipe.batching, spec)
        self._padding = Padding(recipe.padding, spec)
        self._planned_budgets: Mapping[str, int] = {}  # Those that rest on estimated lengths.
        # Splitting makes small batches, which `drop_last` is there to prevent.
        dropping = recipe.batching.drop_last and recipe.uneven == "split"
        self._uneven = "drop" if dropping else recipe.uneven

    @abstractmethod
    def count(self, place: Place) -> int | None:
        """Count the rank's steps; None if only reading tells. Raises if the ranks cannot agree."""

    @abstractmethod
    def losses(self, place: Place) -> Losses:
        """Say what is known, without reading, to be left out."""

    @abstractmethod
    def tags(self, place: Place) -> list[str]:
        """Name a batch's sequences; none if only reading tells."""

    @abstractmethod
    def fetch(self, place: Place, rows: Sequence[int] | None = None) -> Step | None:
        """Fetch a batch, or some of its rows; None after the last."""

    @abstractmethod
    def steps(self, place: Place, stride: int = 1) -> Steps:
        """Yield every `stride`-th batch from `place` on; return the losses that reading showed."""

    def overshoot(self, step: Step) -> Losses:
        """Say so if a batch that was planned within `max_frames` came out above it."""
        for key, budget in self._planned_budgets.items():
            lengths = step.keys[key].lengths
            rows = int(np.count_nonzero(lengths))
            if rows > 1 and (frames := rows * int(lengths.max())) > budget:
                self._planned_budgets = {}
                return {
                    "overshoot": f"a batch has {frames} frames of {key!r}, though max_frames is "
                    f"{budget}. Batches are planned by the lengths before map_seq, which makes "
                    "sequences longer. Lower max_frames to leave room for that."
                }
        return {}

    def _filter_losses(self, dropped: int, total: int) -> Losses:
        if not dropped:
            return {}
        loss = f"{self._rules.filters} drops {dropped} of {total} sequences in epoch {self.number}"
        if dropped == total:
            raise DataError(f"{loss}, which leaves none. Loosen the limit.", dataset=self._name)
        return {"filter": f"{loss}."}

    def _uneven_losses(self, dropped: int, world_size: int) -> Losses:
        option = "drop_last" if self._rules.drop_last else 'uneven="drop"'
        loss = (
            f"{option} drops the last {dropped} sequence{'s' * (dropped != 1)} of epoch "
            f"{self.number}, so that all {world_size} ranks take the same number of steps."
        )
        return {"uneven": loss} if dropped else {}

    def _cannot_split(self, world_size: int, reason: str) -> ToolkitValueError:
        return ToolkitValueError(
            f"Loader of {self._name!r}: {world_size} ranks cannot take the same number of steps in "
            f'epoch {self.number}, because {reason}. Pass uneven="drop" to leave out the last '
            'batches, or uneven="allow" to let some ranks take one step fewer (DDP then needs its '
            "join context)."
        )


def last_change(place: Place) -> tuple[int, int]:
    """Return the steps and sequences that were done when the present ranks took over."""
    return place.history[-1] if place.history else (0, 0)


def _holds_labels(spec: Spec) -> bool:
    return spec.dtype.kind in "iu" and (spec.num_classes is not None or spec.shape in ((), (None,)))
