"""Which of a program's `DataLoader`s are one loader, and which of their items are the same."""

import contextlib
import itertools
import math
import os
import sys
import traceback
import weakref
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

# Reinforcement learning makes new data without end, and each loader costs files and time.
_MOST_DATASETS = 64
# The values that are taken from an array or list, and from one within that.
_SAMPLED, _SAMPLED_WITHIN = 256, 4
_DEEPEST = 6


@dataclass(eq=False)
class Lineage:
    """A loader, and those that the program makes in its place, as for each epoch."""

    name: str
    dataset: int = 0  # The id of the latest one's.
    source: Any = None


class Lineages:
    """Two folds or shards of one size are two loaders, since `seq-5` is another item in each."""

    def __init__(self) -> None:
        self.of_loader: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
        self._by_origin: dict[object, dict[int, Lineage]] = {}  # And then by fingerprint.
        self._fingerprints: dict[int, int] = {}  # By the id of a living dataset.
        self._numbers = itertools.count(1)

    def find(self, loader: DataLoader[Any]) -> Lineage:
        frames = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        dataset = loader.dataset
        made_here = self._by_origin.setdefault((frames, length_of(dataset)), {})
        is_full = len(made_here) >= _MOST_DATASETS
        fingerprint = next(reversed(made_here)) if is_full else self._fingerprint(dataset)
        earlier = made_here.get(fingerprint)
        if any(code.co_name == "skip_first_batches" for code, _ in frames):  # Accelerate's resume.
            known = (one for some in self._by_origin.values() for one in some.values())
            earlier = next(reversed([one for one in known if one.dataset == id(dataset)]), None)
        elif earlier is not None and earlier.source is None:  # It is made beside it.
            earlier = None
        found = earlier or Lineage(f"loader#{next(self._numbers)}")
        found.dataset = id(dataset)
        made_here[fingerprint] = self.of_loader[loader] = found
        return found

    def _fingerprint(self, dataset: Any) -> int:
        """A dataset keeps its first, since it may fill a cache. An `id` is a tag in any order."""
        if (found := self._fingerprints.get(id(dataset))) is None:
            with OwnGenerators(0):  # It may draw to tell its length.
                found = 0 if id_tags(dataset) else hash(tuple(_held_by(dataset, _SAMPLED, 0)))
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
