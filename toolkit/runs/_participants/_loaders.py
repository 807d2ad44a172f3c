"""A run's loaders: what each is called, where it is, and where it resumes."""

import functools
import itertools
import json
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.datasets import Batch, Loader
from toolkit.datasets._api import Place, Stage
from toolkit.params._api import building_path
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._store._positions import Cursor, PositionFile

CallSite = tuple[tuple[int, int], ...]


def call_site() -> CallSite:
    """Return what two calls share if a loop has come round to the same one again."""
    return tuple((id(frame.f_code), line) for frame, line in traceback.walk_stack(sys._getframe(1)))


class LoaderKeeper:
    """Supervises the loaders of a run. It keeps none of them alive."""

    def __init__(
        self, saved: Mapping[str, Any], positions: PositionFile | None, continuity: Continuity
    ) -> None:
        self._saved = dict(saved)
        self._positions = positions
        self._continuity = continuity
        self._keys: weakref.WeakKeyDictionary[Loader, str] = weakref.WeakKeyDictionary()
        self._loaders: weakref.WeakValueDictionary[str, Loader] = weakref.WeakValueDictionary()
        self._setups: dict[str, str] = {}
        self._sites: dict[str, CallSite] = {}
        self._open_stages: dict[str, Stage] = {}
        self._iterated: weakref.WeakSet[Loader] = weakref.WeakSet()

    def adopt(self, loader: Loader) -> None:
        if loader in self._keys:
            return
        key = self._keys[loader] = str(loader.name or self._key_for(loader))
        self._loaders[key] = loader
        state = self._saved.pop(key, None)
        if state is not None:
            try:
                loader.load_state_dict(state)
            except Exception as error:
                error.add_note(f"While putting the loader {key!r} back where the checkpoint was")
                raise
            loader._cursor.owes_empty_pass &= key not in self._continuity.iterated_anew

    def substitute(self, loader: Loader) -> Iterator[Batch] | None:
        self._iterated.add(loader)
        if not loader._cursor.owes_empty_pass:
            self._continuity.iteration_started(self._keys[loader], *loader._cursor.position[:2])
        return None

    def peek(self, loader: Loader, place: Place) -> Batch | None:
        if self._positions is None:
            return loader._source.fetch(place)
        key = self._keys[loader]
        # The loop may peek while it has a batch in hand.
        before = self._positions.cursors.get(key, Cursor(key, place, "finished", None))
        stage_before = self._open_stages.get(key, "fetching")
        self._note(key, place, "fetching", functools.partial(loader._source.tags_for_report, place))
        batch = loader._source.fetch(place)
        self._positions.put(before)
        self._open_stages[key] = stage_before
        return batch

    def moved(
        self, loader: Loader, place: Place, stage: Stage, tags: Callable[[], Sequence[str]]
    ) -> None:
        key = self._keys[loader]
        self._note(key, place, stage, tags)
        if stage == "abandoned":
            self._continuity.loop_left(key)
        elif loader.fixed_epoch is None:
            self._continuity.batch_requested()

    def states(self) -> dict[str, Any]:
        """Return where every training loader is, including any that is yet to be made again."""
        moving = {k: v for k, v in self._loaders.items() if v.fixed_epoch is None}
        states = {**self._saved, **{key: loader.state_dict() for key, loader in moving.items()}}
        return dict(json.loads(json.dumps(states)))  # As they will be read back: no tuples.

    def close(self, failed_in: Sequence[Mapping[str, Any]] = ()) -> None:
        """Note the end of the run. `failed_in` has the facts of the loops that a crash left.

        A loader cannot tell an exception from a `break`; the exception's traceback can.
        """
        if self._positions is None:
            return
        for cursor in list(self._positions.cursors.values()):
            if cursor.stage == "finished":
                continue
            if facts := next((f for f in failed_in if _is_described(cursor, f)), None):
                stage = self._open_stages[cursor.loader]
                self._positions.put(cursor._replace(stage=stage, tags=facts.get("tags")))
            else:
                self._positions.put(cursor._replace(stage="abandoned"))
        self._positions.close()

    def _note(
        self, key: str, place: Place, stage: Stage, tags: Callable[[], Sequence[str]]
    ) -> None:
        if self._positions is None:
            return
        last = self._positions.cursors.get(key)
        if stage in ("fetching", "in use"):
            self._open_stages[key] = stage
            if last is not None and last.place is place:
                # A stream's tags are known only once the batch is fetched.
                found = tags() if last.tags == [] else last.tags
            else:
                found = tags() if self._positions.can_afford_tags(key) else None
            self._positions.put(Cursor(key, place, stage, found))
        elif last is not None:  # Its place may be that of a peek which failed inside the loop.
            self._positions.put(last._replace(stage=stage))

    def _key_for(self, loader: Loader) -> str:
        """Return the config path, or else a number in order of creation.

        A loader that is made anew in each epoch keeps its key, so that a resumed or replayed run,
        which skips epochs, calls it the same.
        """
        path = building_path()
        numbered = (f"{path or 'loader'}#{number}" for number in itertools.count(2 if path else 1))
        setup, site = json.dumps(loader.state_dict()), call_site()

        def is_free(key: str) -> bool:
            if key not in self._setups:
                return True
            holder = self._loaders.get(key)
            is_remade = holder is None or (holder in self._iterated and self._sites[key] == site)
            return self._setups[key] == setup and (is_remade or loader.fixed_epoch is not None)

        key = next(filter(is_free, itertools.chain([path] if path else [], numbered)))
        self._setups[key], self._sites[key] = setup, site
        return key


def _is_described(cursor: Cursor, facts: Mapping[str, Any]) -> bool:
    same_place = (cursor.place.epoch, cursor.place.batch) == (
        facts.get("epoch"),
        facts.get("batch"),
    )
    return same_place and (not cursor.tags or list(cursor.tags) == facts.get("tags"))
