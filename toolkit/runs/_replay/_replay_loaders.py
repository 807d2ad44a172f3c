"""What loaders give in a replay."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.datasets import Batch, Loader
from toolkit.datasets._api import Place, Stage
from toolkit.runs._launch._handover import Trial
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._participants._loaders import CallSite, LoaderKeeper, call_site
from toolkit.runs._store._positions import Position


class ReplayOver(BaseException):
    """The batch after the crash was asked for. `except Exception` in a loop must not catch it."""


class ReplayKeeper(LoaderKeeper):
    """Gives the crashed loader its batch, and every other loader one batch per iteration.

    `tell` learns when the crashed batch is `reached`, and the `tags` of the batches of the crash.
    """

    def __init__(
        self,
        saved: Mapping[str, Any],
        continuity: Continuity,
        position: Position,
        trial: Trial,
        tell: Callable[..., None],
    ) -> None:
        super().__init__(saved, None, continuity)
        self._target = position.batch
        self._at_crash = {cursor.loader: cursor for cursor in position.cursors}
        self._trial = trial
        self._tell = tell
        self._tags: dict[str, list[str]] = {}
        # By call site: a `next(iter(loader))` for an example must leave the batch to the loop,
        # while one that is the loop must come to an end.
        self._left: dict[CallSite, Iterator[Place]] = {}

    def adopt(self, loader: Loader) -> None:
        if loader in self._keys:
            return
        super().adopt(loader)
        cursor = self._at_crash.get(self._keys[loader])
        if cursor and self._target and not self._trial.catch_up:
            loader.set_epoch(cursor.place.epoch)

    def substitute(self, loader: Loader) -> Iterator[Batch] | None:
        super().substitute(loader)
        if loader.fixed_epoch is None:
            self._continuity.batch_requested()
        if self._target is None:
            return None
        if self._keys[loader] != self._target.loader:
            return None if self._trial.catch_up else self._one_batch(loader)
        places = loader._places_up_to(self._target.place, self._trial.last)
        return self._crashed_batches(loader, self._left.setdefault(call_site(), iter(places)))

    def peek(self, loader: Loader, place: Place) -> Batch | None:
        target = self._target
        if target and target.loader == self._keys[loader] and target.stage == "fetching":
            return self._fetch(loader, target.place)
        return super().peek(loader, place)

    def moved(
        self, loader: Loader, place: Place, stage: Stage, tags: Callable[[], Sequence[str]]
    ) -> None:
        cursor = self._at_crash.get(self._keys[loader])
        has_gone_past = cursor is not None and place[:2] > cursor.place[:2]
        if self._trial.catch_up and has_gone_past and stage == "in use" and not loader.fixed_epoch:
            raise ReplayOver

    def starved(self, error: BaseException) -> bool:
        """Tell whether the program only wanted more than one batch of another loader."""
        is_cut_short = self._target is not None and not self._trial.catch_up
        return isinstance(error, StopIteration) and is_cut_short and not self._left

    def _crashed_batches(self, loader: Loader, places: Iterator[Place]) -> Iterator[Batch]:
        for place in places:
            loader.set_epoch(place.epoch)
            self._tell(reached=True)
            yield from self._hand_out(loader, place)
        raise ReplayOver

    def _one_batch(self, loader: Loader) -> Iterator[Batch]:
        epoch, cursor = loader.epoch, self._at_crash.get(self._keys[loader])
        if cursor and cursor.is_open and cursor.place.epoch == epoch:
            yield from self._hand_out(loader, cursor.place)
        else:
            yield from self._hand_out(loader, Place(epoch, batch=0, rank=0, world_size=1))
        loader.set_epoch(epoch + 1)

    def _hand_out(self, loader: Loader, place: Place) -> Iterator[Batch]:
        batch = self._fetch(loader, place)
        with loader._in_use(batch):
            yield batch

    def _fetch(self, loader: Loader, place: Place) -> Batch:
        key = self._keys[loader]
        cursor = self._at_crash.get(key)
        if not (cursor and cursor.is_open and cursor.place == place):
            return loader._fetch(place)
        if key not in self._tags:
            self._tags[key] = loader._tags_at(place)
            self._tell(tags=self._tags)
        return loader._fetch(place, self._trial.rows.get(key))
