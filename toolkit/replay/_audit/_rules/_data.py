"""Held-out data is apart from the training data, and like it."""

import itertools
import linecache
import math
import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from toolkit._chance import is_beyond_luck
from toolkit._generators import OwnGenerators
from toolkit._split_names import role_by_name
from toolkit.datasets._api import stored_columns
from toolkit.replay._audit._events import Call, Check, Feed, Rule
from toolkit.replay._audit._values import Where, as_array, digest, is_tensor, leaves

_SECONDS_TO_READ = 5
_MOST_ITEMS = 1_000_000
_OVER_ALL_ITEMS = ("RandomSampler", "SequentialSampler", "DistributedSampler", "BatchSamplerShard")
_LEAST_VALUES = 4
_LEAST_ROWS, _MOST_ROWS = 8, 256
# Augmentation changes a row's spread by less than the first. A short row's own says little.
_OTHER_SCALE, _OTHER_SCALE_OF_SHORT_ROWS, _SHORT_ROW = 2.5, 10, 16


class _Items(NamedTuple):
    """Those of `dataset` that a loader gives. Of very many, only the first have `indices`."""

    dataset: Any
    indices: Sequence[int]
    count_of_all: int


class DataRule(Rule):
    checks = {  # noqa: RUF012
        "apart": Check(
            "Held-out items are not in the training set",
            "no loader was evaluated on; let the program evaluate within 20 updates",
        ),
        "scale": Check("Held-out inputs are on the training's scale", "no such floats were seen"),
    }

    def begin(self) -> None:
        self._inputs: dict[tuple[Any, Feed], list[np.ndarray]] = {}
        self._places: dict[Feed, Where | None] = {}

    def call(self, call: Call) -> None:
        data = call.input
        if call.epoch and call.is_first and data is not None and data.is_floating_point():
            rows = self._inputs.setdefault((call.module, call.epoch.feed), [])
            rows += [
                row for row in map(as_array, data[: _MOST_ROWS - len(rows)]) if row is not None
            ]

    def finish(self) -> None:
        program = self.program
        if not (epochs := program.trained_epochs):
            return
        training = epochs[0].feed
        # A later fold trains on what an earlier one has held out.
        later = (e.number for e in program.epochs if e.trains and e.feed is not training)
        end = next((number for number in later if number > epochs[-1].number), math.inf)
        held_out = [f for f in program.feeds if f.is_held_out and f.epochs[0].number < end]
        for feed in held_out:
            self._check_scale(training, feed)
            with OwnGenerators(0):
                self._check_overlap(training, feed.loader, feed.made_at, len(held_out) == 1)
        if not held_out and end == math.inf:  # The first evaluation may come long after our end.
            with OwnGenerators(0):
                for loader in _named_as_held_out(training.loader):
                    self._check_overlap(training, loader, None, True)

    def _check_scale(self, training: Feed, feed: Feed) -> None:
        for (module, own), rows in self._inputs.items():
            usual = self._inputs.get((module, training), [])
            if own is not feed or min(len(usual), len(rows)) < _LEAST_ROWS:
                continue
            if is_short := min(map(len, [*usual, *rows])) < _SHORT_ROW:
                sizes = [np.array([np.abs(row).mean() for row in one]) for one in (usual, rows)]
            else:
                sizes = [np.array([row.std() for row in one]) for one in (usual, rows)]
            low, high = sorted(sizes, key=np.median)
            limit = _OTHER_SCALE_OF_SHORT_ROWS if is_short else _OTHER_SCALE
            self.hold("scale")
            is_apart = np.quantile(high, 0.05) > np.quantile(low, 0.95)
            if np.median(high) <= limit * np.median(low):
                continue
            self.doubt("scale", "they differ, but so do the rows of each")
            if is_apart:
                both = map(np.concatenate, (rows, usual))
                theirs, ours = (f"{np.mean(one):.3g} ± {np.std(one):.3g}" for one in both)
                words = f"The held-out inputs of {type(module).__name__} are {theirs}, and those "
                words += f"in training {ours}. Scale and normalize both in the same way."
                self.fail("scale", feed.made_at, words)

    def _check_overlap(self, training: Feed, loader: Any, at: Where | None, is_only: bool) -> None:
        own, other = _items(loader), _items(training.loader)
        if own is None or other is None:
            self.outcome.untested["apart"] = "a loader reads a stream"
            return
        # Augmentation makes equal items differ, so what they are made from is compared first.
        for keys in (_places, _stored, _read):
            held, trained = keys(own, other), keys(other, own)
            counts = Counter(trained)
            shared = sum(key in counts for key in held)
            twins = sum(count for count in counts.values() if count > 1)
            # Where there are few possible items, some are in both by chance.
            chance = (twins + 1) / (len(trained) + 1)
            if shared and (
                keys is _places or is_beyond_luck(shared / len(held), len(held), chance)
            ):
                by_default = is_only and len(held) < len(trained)
                if shared == len(held) and not _is_called_held_out(loader, at, by_default):
                    reason = "all that was evaluated is training data, and not named as held out"
                    self.outcome.untested["apart"] = reason
                    return
                words = f"{shared:,} of the {len(held):,} held-out items that were compared are in "
                words += f"the training set of {training.made_at} too, so the score is too good. "
                words += "Split once, into parts that do not overlap."
                self.fail("apart", at or training.made_at, words)
                return
            sizes = own.count_of_all, other.count_of_all
            if keys is not _places and (len(held), len(trained)) == sizes:
                if shared:
                    self.doubt("apart", f"{shared:,} of them are, which chance explains")
                self.hold("apart")
                return
        share = f"{len(trained):,} of {other.count_of_all:,} training items"
        self.doubt("apart", f"no more than chance explains are in the {share} that were read")


def _named_as_held_out(training: Any) -> Iterator[Any]:
    """Yield a stand-in loader for each such variable with a dataset of the training's kind."""
    kinds, source = set[type](), training.dataset
    if type(source) in (list, tuple) or is_tensor(source):  # A `val_losses` is one of those too.
        return
    while type(source).__name__ == "Subset":
        kinds, source = {type(source)}, source.dataset
    for name, value in list(vars(sys.modules["__main__"]).items()):
        is_alike = type(value) in {*kinds, type(source)} and value is not source
        if is_alike and role_by_name([name]) == "held out":
            yield SimpleNamespace(dataset=value)


def _items(loader: Any) -> _Items | None:
    dataset, samplers = loader.dataset, getattr(loader, "batch_sampler", None)
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return None
    indices: Sequence[int] = range(min(len(dataset), _MOST_ITEMS))
    kinds = {type(one).__name__ for one in (samplers, getattr(samplers, "sampler", None))}
    if samplers is not None and kinds.isdisjoint(_OVER_ALL_ITEMS):
        keys = (int(key) for batch in samplers for key in batch)
        indices = sorted({*itertools.islice(keys, len(indices))})
    count = len(dataset) if len(dataset) > _MOST_ITEMS else len(indices)
    while type(dataset).__name__ == "Subset":
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    # If there is no time for all, those that are read must be from all over the data.
    return _Items(dataset, random.Random(0).sample(indices, len(indices)), count)


def _places(items: _Items, other: _Items) -> list[Any]:
    return [*items.indices] if items.dataset is other.dataset else []


def _stored(items: _Items, other: _Items) -> list[Any]:
    """Digest the dataset's arrays and lists that have the content of each item."""
    own, others = _columns(items.dataset), _columns(other.dataset)
    columns = [own[name] for name in sorted(own.keys() & others.keys())]
    rows = ([column[index] for column in columns] for index in items.indices)
    return _in_time(map(_key, rows)) if columns else []


def _columns(dataset: Any) -> dict[str, Any]:
    columns = stored_columns(dataset).items()
    return {
        name: one for name, one in columns if len(one) and any(map(_is_content, leaves(one[0])))
    }


def _is_content(value: Any) -> bool:
    """Numbers and short names, such as `0001.png`, may be the same for other items."""
    if isinstance(value, str | os.PathLike):
        return os.path.isfile(value) or len(str(value).split()) >= _LEAST_VALUES
    return (array := as_array(value)) is not None and array.size >= _LEAST_VALUES


def _read(items: _Items, other: _Items) -> list[Any]:
    return _in_time(_key(items.dataset[index]) for index in items.indices)


def _key(item: Any) -> bytes:
    parts = [*leaves(item)]
    return digest(*([part for part in parts if _is_content(part)] or parts))


def _in_time(keys: Iterable[bytes]) -> list[bytes]:
    deadline = time.monotonic() + _SECONDS_TO_READ
    return [*itertools.takewhile(lambda _: time.monotonic() < deadline, keys)]


def _is_called_held_out(loader: Any, made_at: Where | None, by_default: bool) -> bool:
    """All of it is training data, so only its name can tell whether that is meant."""
    line = linecache.getline(*made_at) if made_at else ""
    names = [match[0] if (match := re.match(r"\s*[\w.]+\s*=(?!=)", line)) else ""]
    dataset, program = loader.dataset, vars(sys.modules["__main__"])
    names += [name for name, value in program.items() if value is dataset]
    stored = getattr(dataset, "__dict__", {})
    names += [stored[name] for name in ("split", "part") if isinstance(stored.get(name), str)]
    role = role_by_name(names)
    return by_default if role in (None, "evaluation") else role == "held out"
