"""Which of a program's `DataLoader`s are one loader, and which of their items are the same."""

import contextlib
import hashlib
import itertools
import math
import os
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from toolkit._generators import OwnGenerators
from toolkit._integrations._torch_loader._indexed import length_of
from toolkit._integrations._torch_loader._source import through_subsets
from toolkit._integrations._torch_loader._tags import id_tags
from toolkit.datasets._api import stored_columns
from toolkit.runs._api import Attempt, LineFile, json_lines

_VERSION = 1
# Reinforcement learning makes new data without end, and each loader costs files and time.
_MOST_LOADERS = 16  # From one line of code.
# The values that are taken from an array or list, and from one within that.
_SAMPLED, _SAMPLED_WITHIN = 256, 4
_DEEPEST = 6
_FEWEST_LISTED = 8  # So few labels may all differ by chance.


@dataclass(eq=False)
class Lineage:
    """A loader, and those that the program makes in its place, as for each epoch.

    Attributes:
        is_shared: It takes every further dataset from its line of code.
        dataset: The id of the latest one's.
        listings: Those that its dataset had at the first pass.
    """

    number: int
    is_shared: bool
    dataset: int = 0
    listings: dict[str, list[str]] | None = None
    source: Any = None


class Lineages:
    """Two folds or shards of one size are two loaders, since `seq-5` is another item in each.

    The run notes each dataset's number, so that it stays if a resume passes over finished folds.
    """

    def __init__(self, attempt: Attempt, *, writes: bool) -> None:
        self.of_loader: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
        self.has_trainer = False  # One whose checkpoints the run goes on from.
        self._attempt, self._writes = attempt, writes
        self._by_origin: dict[object, dict[object, Lineage]] = {}  # And then by their data.
        self._fingerprints: dict[int, str] = {}  # By the id of a living dataset.
        self._numbers: dict[int, None] = {}  # Those in use, in the order in which they were taken.
        self._path = attempt.folder.state / "loaders" / f"rank{attempt.rank}.jsonl"
        self._noted: defaultdict[str, list[tuple[int, bool]]] = defaultdict(list)
        for note in json_lines(self._path):
            self._noted[note["dataset"]].append((note["loader"], note["is_shared"]))

    def find(self, loader: DataLoader[Any]) -> Lineage:
        frames = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        dataset, made_here = loader.dataset, self._by_origin.setdefault(frames, {})
        fingerprint = self._fingerprint(dataset)
        # An `id` names its item in any dataset.
        key: object = length_of(dataset) if id_tags(dataset) else fingerprint
        noted = self._noted[fingerprint]
        is_full = len(made_here) >= _MOST_LOADERS or "shared" in made_here
        if key not in made_here and (noted[0][1] if noted else is_full):
            key = "shared"
        earlier = made_here.get(key)
        if any(code.co_name == "skip_first_batches" for code, _ in frames):  # Accelerate's resume.
            earlier = next((one for one in self._all()[::-1] if one.dataset == id(dataset)), None)
        elif earlier is not None and earlier.source is None:  # It is made beside it.
            earlier = None
        found = earlier or Lineage(self._take_number(noted), is_shared=key == "shared")
        found.dataset = id(dataset)
        made_here[key] = self.of_loader[loader] = found
        if (found.number, found.is_shared) not in noted:
            noted.append((found.number, found.is_shared))
            self._note(fingerprint, found)
        return found

    def prefix_of(self, loader: DataLoader[Any], size: int | None) -> str:
        """Return what comes before `seq-5`, if that place held another item in an earlier pass."""
        lineage = self.of_loader[loader]
        if lineage.is_shared:
            return f"{self._fingerprint(loader.dataset)}/"
        now = dict(_listings_of(loader.dataset, size))
        first = lineage.listings = now if lineage.listings is None else lineage.listings
        changed = [keys for name, keys in now.items() if first.get(name, keys) != keys]
        return f"{_digest(changed)}/" if changed else ""

    def _all(self) -> list[Lineage]:
        return [one for some in self._by_origin.values() for one in some.values()]

    def _take_number(self, noted: list[tuple[int, bool]]) -> int:
        """Data that has been repaired is not noted, and gets its old number by counting on.

        But inside a loop that skips an item, such as a task, it may be the next task's data.
        """
        last = next(reversed(self._numbers), 0)
        if any(one.source and one.source.is_skipping for one in self._all()):
            last = max([last, *(number for some in self._noted.values() for number, _ in some)])
        following = itertools.count(last + 1)
        wanted = itertools.chain((number for number, _ in noted), following)
        number = next(number for number in wanted if number not in self._numbers)
        self._numbers[number] = None
        return number

    def _note(self, fingerprint: str, lineage: Lineage) -> None:
        if self._writes and os.getpid() == self._attempt.process:
            self._path.parent.mkdir(exist_ok=True)
            note = {
                "dataset": fingerprint,
                "loader": lineage.number,
                "is_shared": lineage.is_shared,
            }
            LineFile(self._path).append({"version": _VERSION, **note})

    def _fingerprint(self, dataset: Any) -> str:
        """A dataset keeps its first, since it may fill a cache."""
        if (found := self._fingerprints.get(id(dataset))) is None:
            with OwnGenerators(0):  # It may draw to tell its length.
                found = _digest([length_of(dataset), *_held_by(dataset, _SAMPLED, 0)])
            with contextlib.suppress(TypeError):  # Nothing tells when a list is gone.
                weakref.finalize(dataset, self._fingerprints.pop, id(dataset), None)
                self._fingerprints[id(dataset)] = found
        return found


class SkippedItems:
    """What any loader leaves out, so that a later one over the same items does too."""

    def __init__(self) -> None:
        # By the id of each whole dataset, past any subset: that, and its items by their keys.
        self._wholes: dict[int, tuple[Any, dict[int, Any]]] = {}

    def add(self, dataset: Any, index: int) -> None:
        with contextlib.suppress(IndexError):  # A sampler's mistake has no item.
            whole, index = through_subsets(dataset, index)
            _, items = self._wholes.setdefault(id(whole), (whole, {}))
            # A list may be shuffled, so its item is known by its identity.
            items |= {id(whole[index]): whole[index]} if type(whole) is list else {index: None}

    def indices_in(self, dataset: Any) -> list[int]:
        if isinstance(dataset, Subset):
            wanted = self.indices_in(dataset.dataset)
            return np.flatnonzero(np.isin(dataset.indices, wanted)).tolist() if wanted else []
        _, items = self._wholes.get(id(dataset), (None, {}))
        if items and type(dataset) is list:
            return [index for index, item in enumerate(dataset) if id(item) in items]
        return list(items)


def _digest(values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=6).hexdigest()


def _listings_of(dataset: Any, size: int | None) -> Iterator[tuple[str, list[str]]]:
    """Sample each attribute that names every item, as paths or indices do and labels do not."""
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        is_flat = isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 1
        if (is_flat or type(value) in (list, range)) and len(value) == size:
            rows = _sample_of(value, _SAMPLED) or []
            keys = [row[0] if type(row) is tuple and row else row for row in rows]
            names = [
                str(key) for key in keys if isinstance(key, int | np.integer | str | os.PathLike)
            ]
            if len(set(names)) == len(rows) >= _FEWEST_LISTED:
                yield name, names


def _held_by(value: Any, count: int, depth: int) -> Iterator[str]:
    """Yield a sample of the text and numbers in a dataset. No item is read, as that may draw."""
    if isinstance(value, str | bytes | int | float | np.generic | os.PathLike):
        yield str(value)
    elif depth < _DEEPEST:
        is_dataset = isinstance(value, Dataset) or hasattr(type(value), "column_names")
        if (parts := _sample_of(value, count)) is None:
            parts = _attributes_of(value) if is_dataset or not depth else []
        elif len(parts) > _SAMPLED_WITHIN:  # They are rows, and not a few columns or datasets.
            count = _SAMPLED_WITHIN
        for part in parts:
            yield from _held_by(part, count, depth + 1)


def _sample_of(value: Any, count: int) -> list[Any] | None:
    def spread(size: int) -> list[int]:
        return [int(place) for place in np.linspace(0, size - 1, min(size, count))]

    if isinstance(value, np.memmap):  # Its pages may be far away.
        return [value.filename, value.offset]
    if isinstance(value, np.ndarray | torch.Tensor):
        with contextlib.suppress(Exception):  # It may be sparse, or have no values.
            places = np.unravel_index(spread(math.prod(value.shape)), value.shape)
            return list(value[places].tolist())
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return list(value.iloc[spread(len(value))].to_numpy().tolist())
    if type(value) in (list, tuple, range):
        return [value[place] for place in spread(len(value))]
    return list(itertools.islice(value.values(), count)) if type(value) is dict else None


def _attributes_of(dataset: Any) -> list[Any]:
    """Beside the items themselves, a number is a setting, such as the epoch."""
    values = list(getattr(dataset, "__dict__", {}).values())
    has_items = bool(stored_columns(dataset))
    return [one for one in values if not (has_items and isinstance(one, int | float))]
