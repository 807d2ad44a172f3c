"""The batch at any place, without regard to where a loader is."""

import functools
from collections.abc import Sequence
from typing import Any

from toolkit._errors import ToolkitError
from toolkit.datasets._loading._batch import Batch
from toolkit.datasets._loading._epoch import Epoch, Losses, Recipe, Step, last_change
from toolkit.datasets._loading._planned import PlannedEpoch
from toolkit.datasets._loading._streamed import StreamedEpoch
from toolkit.datasets._loading._supervision import Place
from toolkit.datasets._options import warn
from toolkit.datasets._rows import Stream, count_of
from toolkit.diagnostics._api import loop_context

_EPOCHS_KEPT = 2


class BatchSource:
    """Plans epochs, keeps the latest plans, and turns their steps into batches."""

    def __init__(self, recipe: Recipe, name: str | None) -> None:
        self.recipe = recipe
        self.name = name
        self._epochs: dict[int, Epoch] = {}
        self._losses_told: set[str] = set()

    def __str__(self) -> str:
        return f"Loader {self.name!r}" if self.name else f"Loader of {self.recipe.dataset.name!r}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": {}}

    def epoch(self, number: int) -> Epoch:
        epoch = self._epochs.pop(number, None)
        if epoch is None:
            while len(self._epochs) >= _EPOCHS_KEPT:
                del self._epochs[next(iter(self._epochs))]
            rows = self.recipe.dataset._epoch(number)
            if isinstance(rows, Stream):
                epoch = StreamedEpoch(self.recipe, number, rows)
            else:
                epoch = PlannedEpoch(self.recipe, number, rows)
        self._epochs[number] = epoch
        return epoch

    def tell(self, losses: Losses) -> None:
        """Warn of each kind of loss the first time that it occurs."""
        for kind, loss in losses.items():
            if kind not in self._losses_told:
                self._losses_told.add(kind)
                warn(f"{self}: {loss}")

    def fetch(self, place: Place, rows: Sequence[int] | None = None) -> Batch | None:
        """Fetch a batch in this process; None if the epoch ends before `place`."""
        epoch = self.epoch(place.epoch)
        try:
            step = epoch.fetch(place, rows)
        except BaseException as error:
            self.note_place(error, place)
            tags = self.tags_for_report(place)
            tags = [tags[row] for row in rows] if rows and tags else tags
            with loop_context(lambda: self.facts(place.epoch, place.batch, tags)):
                raise
        return step and make_batch(epoch, place, step)

    def has_constant_size(self) -> bool:
        """Say whether every epoch can be expected to have the same number of sequences."""
        dataset = self.recipe.dataset
        sizes = {count_of(dataset._epoch(number)) for number in (1, 2)}
        # The parts of an epoch differ by one sequence, which the first two need not show.
        return len(sizes) == 1 and dataset._epochs_per_pass == 1

    def known_tags(self, place: Place) -> list[str]:
        """Name a batch's sequences without reading: in a stream, none."""
        return self.epoch(place.epoch).tags(place)

    def places_up_to(self, place: Place, count: int, first_epoch: int) -> list[Place]:
        """List the rank's last `count` batches, back to the last change of ranks at most."""
        places: list[Place] = []
        while True:
            first = max(last_change(place)[0], place.batch + 1 - (count - len(places)))
            places[:0] = [place._replace(batch=batch) for batch in range(first, place.batch + 1)]
            if len(places) >= count or place.history or place.epoch <= first_epoch:
                return places
            place = place._replace(epoch=place.epoch - 1, batch=0)
            epoch = self.epoch(place.epoch)
            steps = epoch.count(place)
            steps = sum(1 for _ in epoch.steps(place)) if steps is None else steps
            place = place._replace(batch=steps - 1)

    def facts(self, epoch: int, batch: int, tags: Sequence[str]) -> dict[str, object]:
        """Return what a crash report shows of a batch."""
        name = self.name or self.recipe.dataset.name
        return {"loader": name, "epoch": epoch, "batch": batch, "tags": tags}

    def tags_for_report(self, place: Place) -> list[str]:
        try:
            return self.known_tags(place)
        except (ToolkitError, OSError):  # The tags may be in the very file that failed.
            return []

    def note_place(self, error: BaseException, place: Place) -> None:
        if isinstance(error, Exception):
            error.add_note(f"{self} was fetching batch {place.batch} of epoch {place.epoch}.")


def make_batch(epoch: Epoch, place: Place, step: Step) -> Batch:
    arrays, lengths = {}, {}
    for key, padded in step.keys.items():
        arrays[key], lengths[key] = padded
    return Batch(
        arrays,
        lengths,
        place.epoch,
        place.batch,
        step.complete_frac,
        step.tags or functools.partial(epoch.tags, place),
        epoch.time_keys,
        epoch.label_keys,
    )
