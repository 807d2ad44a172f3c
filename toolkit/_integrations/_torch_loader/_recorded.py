"""A trial's batches of an observed loader: those in the run's log, read as its workers did."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from toolkit._errors import ToolkitValueError
from toolkit._generators import OwnGenerators
from toolkit._integrations._torch_loader._batches import Omissions, TaggedItem
from toolkit._integrations._torch_loader._indexed import Indexed, innermost_sampler, length_of
from toolkit._integrations._torch_loader._orders import IndexOrder, Records
from toolkit._integrations._torch_loader._tags import Tags
from toolkit.datasets._api import BatchAddress, Lookback
from toolkit.runs._api import json_lines

LOG_VERSION = 1
_REMEMBERED_BATCHES = 4096


def cutting_of(loader: DataLoader[Any]) -> list[Any]:
    """Describe what makes the batches. If the user has changed that, a trial makes its own."""
    sampler = innermost_sampler(loader)
    size, drops_last = getattr(sampler, "batch_size", None), getattr(sampler, "drop_last", False)
    kinds = f"{type(sampler).__name__} of {type(getattr(sampler, 'sampler', None)).__name__}"
    return [
        length_of(loader.dataset),
        size if type(size) is int else None,
        drops_last is True,
        kinds,
    ]


def read_facts(path: Path) -> dict[str, Any]:
    facts: dict[str, Any] = next(json_lines(path), {})
    if facts.get("version", 0) > LOG_VERSION:
        raise ToolkitValueError(f"{path} was written by a newer toolkit. Upgrade it to go on.")
    return facts


def read_log(path: Path) -> tuple[dict[str, Any], list[list[int]]]:
    return read_facts(path), list(json_lines(path))[1:]


class WorkerStandIn:
    """Stands in for one of PyTorch's, with its generators and its `get_worker_info()`."""

    def __init__(self, loader: DataLoader[Any], number: int, base_seed: int) -> None:
        seed, self._generators = base_seed + number, OwnGenerators(0)
        self._info = torch_worker.WorkerInfo(
            id=number, num_workers=loader.num_workers, seed=seed, dataset=loader.dataset
        )
        with self.at_work():
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            np.random.seed(torch_worker._generate_state(base_seed, number))
            if loader.worker_init_fn is not None:
                loader.worker_init_fn(number)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        outer, torch_worker._worker_info = torch_worker._worker_info, self._info
        try:
            with self._generators:
                yield
        finally:
            torch_worker._worker_info = outer


def read_here(loader: DataLoader[Any], keys: Any, seed: int = 0) -> Any:
    """Make the batch of a sampler's keys in this process. `seed` is that of a worker."""
    is_collated = loader.batch_sampler is not None
    fetcher = _MapDatasetFetcher(loader.dataset, is_collated, loader.collate_fn, False)
    worker = WorkerStandIn(loader, 0, seed) if loader.num_workers else None
    with worker.at_work() if worker else contextlib.nullcontext():
        return fetcher.fetch(keys)


class Recorded(Indexed):
    """The batches that the run had, and after those the rest of their epoch in some order."""

    def __init__(
        self,
        loader: DataLoader[Any],
        tags: Tags,
        omissions: Omissions,
        records: Records,
        log_path: Callable[[int, int], Path],
        workers: list[WorkerStandIn],
    ) -> None:
        """`workers` is the source's own list, since persistent ones outlast an epoch."""
        super().__init__(loader, 0, tags, omissions, records)
        self._log_path, self._workers = log_path, workers

    def collate(self, members: Sequence[TaggedItem], address: BatchAddress) -> Any:
        workers, count = self._workers, self.loader.num_workers
        if count and not workers:
            seed = read_facts(self._log_path(address.epoch, address.rank)).get("seed", 0)
            workers += [WorkerStandIn(self.loader, number, seed) for number in range(count)]
        with workers[address.batch % count].at_work() if count else contextlib.nullcontext():
            return self.loader.collate_fn(self._reader._read(members))

    def _recorded(self, address: BatchAddress) -> Any:
        ranks = range(address.world_size)
        logs = [read_log(self._log_path(address.epoch, rank)) for rank in ranks]
        facts, batches = logs[address.rank]
        if not self._is_like_today(facts, address):
            return None
        due = None if facts["batches"] is None else facts["batches"] - len(batches)
        if due is None or due > 0:
            drawn = self._draw(address)
            if not isinstance(drawn, IndexOrder) or due is None:
                later = itertools.takewhile(drawn.has, itertools.count(len(batches)))
                rest = [*itertools.islice(map(drawn.get, later), _REMEMBERED_BATCHES)]
                return Lookback(lambda: iter([*batches, *rest]), _REMEMBERED_BATCHES)
            batches += _rest(
                drawn, [log[1] for log in logs], address.rank, due, facts["cutting"][1]
            )
        return IndexOrder.of(batches, self._size, address.world_size)

    def _is_like_today(self, facts: Mapping[str, Any], address: BatchAddress) -> bool:
        # A rank that is replayed alone may be given another sampler.
        compared = slice(None if address.world_size == 1 else -1)
        is_alike = facts.get("cutting", [])[compared] == cutting_of(self.loader)[compared]
        return bool(is_alike and facts["ranks"] == address.world_size)


def _rest(
    drawn: IndexOrder, done: list[list[list[int]]], rank: int, due: int, size: int | None
) -> list[list[int]]:
    """Make `due` more batches for a rank, of the indices in `drawn` that no rank has `done`."""
    planned = drawn.batches(max(0, drawn.length - due))
    if size is None or not planned:  # Only the sampler knows which sequences may go together.
        return planned
    seen = {index for batches in done for batch in batches for index in batch}
    indices = drawn.indices.tolist()
    unseen = [index for index in indices if index not in seen]
    own = unseen if drawn.is_a_share else unseen[rank :: len(done)]
    pool = itertools.chain(own, itertools.cycle(indices))
    last = min(size, len(own) - size * (due - 1)) if len(done) == 1 else size
    sizes = [*[size] * (due - 1), last if last > 0 else len(planned[-1])]
    return [list(itertools.islice(pool, count)) for count in sizes]
