"""Noting on disk which batch each loader is at."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from toolkit._errors import contextmanager
from toolkit.datasets._api import Stage
from toolkit.diagnostics._api import loops_of
from toolkit.runs._participants._participant import Attempt, BatchEvent, EndEvent, Participant
from toolkit.runs._store._positions import LoaderPosition, PositionFile

# Tags cost about as much as a small batch does. After the first batches, a loop that does next to
# nothing with them goes without.
_BATCHES_ALWAYS_TAGGED = 1000
_SECONDS_WORTH_TAGS = 0.001


class Positions(Participant):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._file = PositionFile(attempt.folder, attempt.rank)
        self._open_stages: dict[str, Stage] = {}
        self._batches = itertools.count()
        self._last_asked: dict[str, float] = {}

    @property
    def loaders(self) -> list[LoaderPosition]:
        """Where each loader is, the most recently moved last."""
        return list(self._file.loaders.values())

    def batch(self, event: BatchEvent) -> None:
        name, address, stage, tags, _ = event
        last = self._file.loaders.get(name)
        if stage in ("fetching", "in use"):
            self._open_stages[name] = stage
            if last is not None and last.address is address:
                # A stream's tags are known only once the batch is fetched.
                found = tags() if last.tags == [] else last.tags
            else:
                found = tags() if self._can_afford_tags(name) else None
            self._put(LoaderPosition(name, address, stage, found))
        elif last is not None:  # Its address may be that of a peek which failed inside the loop.
            self._put(last._replace(stage=stage))

    @contextmanager
    def peeking(self, event: BatchEvent) -> Iterator[None]:
        """The loop may peek while it has a batch in hand, which is noted again afterwards."""
        name = event.loader
        before = self._file.loaders.get(name, LoaderPosition(name, event.address, "finished", None))
        stage_before = self._open_stages.get(name, "fetching")
        self.batch(event)
        yield
        self._put(before)
        self._open_stages[name] = stage_before

    def end(self, event: EndEvent) -> None:
        # A loader cannot tell an exception from a `break`; the exception knows the loops it left.
        failed_in: Sequence[Mapping[str, Any]] = loops_of(event.error) if event.error else ()
        for position in self.loaders:
            if facts := next((f for f in failed_in if _describes(f, position)), None):
                stage = self._open_stages[position.loader]
                self._put(position._replace(stage=stage, tags=facts.get("tags")))
            elif position.stage != "finished" and (event.error or not event.is_abrupt):
                self._put(position._replace(stage="abandoned"))
        # A rank that was stopped in a step has not ended by itself, and can be replayed.
        self._file.close(self.attempt.step, ended=not (event.is_abrupt and event.report is None))

    def _put(self, position: LoaderPosition) -> None:
        self._file.put(position, self.attempt.step)

    def _can_afford_tags(self, loader: str) -> bool:
        """Decide it for a loader's next batch, by how long its last one took."""
        now = time.perf_counter()
        took, self._last_asked[loader] = now - self._last_asked.get(loader, 0.0), now
        return next(self._batches) < _BATCHES_ALWAYS_TAGGED or took > _SECONDS_WORTH_TAGS


def _describes(facts: Mapping[str, Any], position: LoaderPosition) -> bool:
    return (
        position.stage != "finished"
        and position.address[:2] == (facts.get("epoch"), facts.get("batch"))
        and (not position.tags or list(position.tags) == facts.get("tags"))
    )
