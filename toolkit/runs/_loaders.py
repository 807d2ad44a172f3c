"""A run's loaders: what each is called, where it is, and where it resumes."""

import itertools
import json
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.datasets import Batch, Loader
from toolkit.datasets._loading._supervision import Place, Stage
from toolkit.params._build import building_path
from toolkit.runs._continuity import RandomContinuity
from toolkit.runs._positions import Cursor, PositionFile


class LoaderKeeper:
    """Supervises the loaders of a run. It keeps none of them alive."""

    def __init__(
        self, saved: Mapping[str, Any], positions: PositionFile | None, continuity: RandomContinuity
    ) -> None:
        self._saved = dict(saved)
        self._positions = positions
        self._continuity = continuity
        self._keys: weakref.WeakKeyDictionary[Loader, str] = weakref.WeakKeyDictionary()
        self._loaders: weakref.WeakValueDictionary[str, Loader] = weakref.WeakValueDictionary()
        self._setups: dict[str, str] = {}
        self._cursors: dict[str, Cursor] = {}
        self._open_stages: dict[str, Stage] = {}
        self._iterating: weakref.WeakSet[Loader] = weakref.WeakSet()

    def adopt(self, loader: Loader) -> None:
        if loader in self._keys:
            return
        key = self._keys[loader] = loader.name or self._unused_key(loader)
        self._loaders[key] = loader
        state = self._saved.pop(key, None)
        if state is not None:
            try:
                loader.load_state_dict(state)
            except Exception as error:
                error.add_note(f"While putting the loader {key!r} back where the checkpoint was")
                raise

    def substitute(self, loader: Loader) -> Iterator[Batch] | None:
        self._iterating.add(loader)  # As opposed to peeking.
        return None

    def moved(
        self, loader: Loader, place: Place, stage: Stage, tags: Callable[[], Sequence[str]]
    ) -> None:
        if self._positions is None:
            return
        self.adopt(loader)
        key = self._keys[loader]
        cursor = self._cursors.pop(key, None)
        if stage == "fetching" or cursor is None:
            cursor = Cursor(key, place, stage, None)
        if stage in ("fetching", "in use"):
            self._open_stages[key] = stage
            cursor = cursor._replace(tags=cursor.tags or self._positions.affordable(tags))
        self._cursors[key] = cursor._replace(stage=stage)
        self._positions.write(self._cursors.values())
        if stage != "abandoned" and loader.fixed_epoch is None and loader in self._iterating:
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
        candidates = [c for c in self._cursors.values() if c.stage != "finished"]
        self._cursors |= {c.loader: c._replace(stage="abandoned") for c in candidates}
        for facts in failed_in:
            if cursor := next((c for c in candidates if _is_described(c, facts)), None):
                candidates.remove(cursor)
                del self._cursors[cursor.loader]  # The innermost goes last.
                stage, tags = self._open_stages[cursor.loader], facts.get("tags")
                self._cursors[cursor.loader] = cursor._replace(stage=stage, tags=tags)
        self._positions.write(self._cursors.values(), ended=time.time())
        self._positions.close()

    def _unused_key(self, loader: Loader) -> str:
        """Return the config path, or else a number in order of creation.

        A loader that is made anew in each epoch keeps its key, so that a resumed or replayed run,
        which skips epochs, calls it the same.
        """
        path = building_path()
        numbered = (f"{path or 'loader'}#{number}" for number in itertools.count(2 if path else 1))
        setup = json.dumps(loader.state_dict())
        for key in itertools.chain([path] if path else [], numbered):
            replaceable = key not in self._loaders or loader.fixed_epoch is not None
            if key not in self._setups or (replaceable and self._setups[key] == setup):
                break
        self._setups[key] = setup
        return key


def _is_described(cursor: Cursor, facts: Mapping[str, Any]) -> bool:
    same_place = (cursor.place.epoch, cursor.place.batch) == (
        facts.get("epoch"),
        facts.get("batch"),
    )
    return same_place and (not cursor.tags or list(cursor.tags) == facts.get("tags"))
