"""The batches of a dataset that a sampler indexes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset

from toolkit._errors import ResumeRefusedError, ToolkitValueError, add_note
from toolkit._generators import OwnGenerators
from toolkit._integrations._torch_loader._batches import (
    Assignments,
    Omissions,
    StandInWorker,
    TaggedItem,
    TorchBatches,
    WorkerFailure,
    derive_seed,
    start,
    with_workers_of,
)
from toolkit._integrations._torch_loader._orders import (
    DatasetGenerators,
    IndexOrder,
    Records,
    mixing_in,
    recut,
    reseed,
)
from toolkit._integrations._torch_loader._tags import Tags
from toolkit.datasets._api import BatchAddress, EpochReading, Fetched, Lookback, note_tag

# A sampler with more batches than this, or no length, may be endless. It is asked as they are due.
_MOST_LISTED = 10**8
_REMEMBERED_BATCHES = 4096
_NEIGHBOURS = 1024

Plan = IndexOrder | Lookback[list[Any]]
Task = tuple[int, list[TaggedItem]]


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def innermost_sampler(loader: DataLoader[Any]) -> Any:
    sampler = index_sampler(loader)
    while getattr(sampler, "batch_sampler", None) is not None:  # As accelerate wraps it.
        sampler = sampler.batch_sampler
    return sampler


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


class _IndexedReader(Dataset[Fetched | WorkerFailure]):  # type: ignore[misc]
    """Reads and collates as a `DataLoader` does, with draws that depend on the batch alone."""

    def __init__(
        self, loader: DataLoader[Any], assignments: Assignments, *, seeds_dataset: bool
    ) -> None:
        self.dataset: Any = loader.dataset
        self.generators = DatasetGenerators(self.dataset if seeds_dataset else None)
        self._assignments = assignments
        self._collate = loader.collate_fn
        self._in_workers = loader.num_workers > 0
        self._collates_items = loader.batch_sampler is not None
        # With `batch_size=None`, a batch sampler's whole list is the dataset's index.
        self._takes_lists = not self._collates_items and isinstance(loader.sampler, BatchSampler)
        self.is_batched = self._collates_items or self._takes_lists

    def __getitem__(self, task: Task) -> Fetched | WorkerFailure:
        if not self._in_workers:
            return self.fetch(*task)
        self._assignments.note_reading(task[0])
        try:
            return self.fetch(*task)
        except Exception as error:
            return WorkerFailure(error)
        finally:
            self._assignments.note_reading(-1)

    def fetch(self, seed: int, members: Sequence[TaggedItem]) -> Fetched:
        if not members:
            return Fetched([], None)
        self.generators.seed(seed)
        with OwnGenerators(seed):
            return Fetched([member.tag for member in members], self._collate(self._read(members)))

    def item(self, member: TaggedItem) -> Any:
        try:
            if getattr(type(self.dataset), "__getitem__", None) is Dataset.__getitem__:
                return self.dataset.__getitems__([member.key])  # Keras reads only whole batches.
            return self.dataset[[member.key] if self._takes_lists else member.key]
        except Exception as error:
            _blame(error, member)
            raise

    def _read(self, members: Sequence[TaggedItem]) -> Any:
        if not self.is_batched:
            return self.item(members[0])
        name = "__getitem__" if self._takes_lists else "__getitems__"
        if not (read_many := getattr(self.dataset, name, None)):
            return [self.item(member) for member in members]
        try:
            return read_many([member.key for member in members])
        except Exception as error:
            for member in members:  # The dataset does not say which it was.
                if _fails_alike(functools.partial(read_many, [member.key]), error):
                    _blame(error, member)
                    break
            raise


class _Tasks:
    """The sampler of our own loader. It outlives an epoch, as persistent workers do."""

    def __init__(self) -> None:
        self.due: Iterator[Task] = iter(())
        self.epoch = 0

    def __iter__(self) -> Iterator[Task]:
        return self.due


class Indexed(TorchBatches):
    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        tags: Tags,
        omissions: Omissions,
        records: Records,
    ) -> None:
        super().__init__(loader, seed, tags.prefix, omissions)
        self.tags = tags
        self._records, self.assignments = records, Assignments(loader)
        self._reader = _IndexedReader(loader, self.assignments, seeds_dataset=records.seeds_all)
        self._size = length_of(loader.dataset) or 0
        self._plans: dict[tuple[int, int], Plan] = {}
        self._tasks = _Tasks()
        self._persistent: DataLoader[Any] | None = None

    def begin(self, address: BatchAddress, cut: int | None) -> EpochReading:
        if cut is None:
            return _IndexedReading(self, self._plan(address))
        old = self._records.load(address.epoch, 0, cut) if address.batch else None
        plan: Plan | None = None
        if old is not None and old.world_size == address.world_size:
            plan = self._records.load(address.epoch, address.rank, cut)
        if isinstance(plan, IndexOrder) and self._fits(plan, address, cut):
            self._records.forget_after(address.epoch, cut)
        else:
            plan = self._draw(address)
            if old is not None and isinstance(plan, IndexOrder) and plan.length:
                plan, cut = self._recut(old, plan, address, cut), cut + 1
            if isinstance(plan, IndexOrder):
                self._records.save(address.epoch, plan, cut)
        return _IndexedReading(self, plan, cut)

    def first_batches(self, address: BatchAddress, variant: int) -> Iterator[Any]:
        plan: Plan | None = self._records.load(address.epoch, address.rank)
        if plan is None and isinstance(plan := self._draw(address), IndexOrder):
            return
        # In the other order, so that a dataset's own generator draws differently too.
        numbers = range(address.batch)[:: -1 if variant else 1]
        tasks = [self._task(plan, address._replace(batch=number)) for number in numbers]
        tasks = [(seed ^ variant, members) for seed, members in tasks]
        seed = derive_seed(self.seed, address.epoch, address.rank) ^ variant
        results = start(with_workers_of(self.loader, self._reader, seed, sampler=tasks))
        if variant:
            results = reversed(list(results))
        yield from (WorkerFailure.check(result).batch for result in results)

    def items(self, tag: str) -> list[Any]:
        index = self.tags.index(tag)
        return (
            [] if index is None else [self.item(TaggedItem(tag, index), BatchAddress(1, 0, 0, 1))]
        )

    def _fits(self, order: IndexOrder, address: BatchAddress, cut: int) -> bool:
        """Tell whether the sampler still makes batches like those that the epoch has left."""
        size = getattr(index_sampler(self.loader), "batch_size", None)
        if type(index_sampler(self.loader)) is BatchSampler and order.has(address.batch + 1):
            return order.size == self._size and len(order.get(address.batch) or ()) == size
        length = length_of(index_sampler(self.loader))
        return not cut and (order.size, order.length) == (self._size, length)

    def _recut(
        self, first: IndexOrder, new: IndexOrder, address: BatchAddress, cut: int
    ) -> IndexOrder:
        loaded = [self._records.load(address.epoch, rank, cut) for rank in range(first.world_size)]
        old = [order for order in loaded if order is not None]
        drops_last = getattr(index_sampler(self.loader), "drop_last", False)
        found = recut(old, address.batch, new, address.rank, drop_last=drops_last)
        if found is None or len(old) < len(loaded):
            raise ResumeRefusedError(
                "The DataLoader's batches, or the number of ranks, have changed in mid-epoch, and "
                "its sampler's batches cannot be cut anew. Finish this epoch as it was begun."
            )
        return found

    def results(self, plan: Plan, first: BatchAddress) -> Iterator[Fetched | WorkerFailure]:
        numbers = itertools.takewhile(plan.has, itertools.count(first.batch))
        self._tasks.epoch = first.epoch
        self._tasks.due = (self._task(plan, first._replace(batch=number)) for number in numbers)
        loader = self._persistent
        if loader is None:
            seed = derive_seed(self.seed, first.epoch, first.rank)
            persists = self.loader.persistent_workers
            loader = with_workers_of(
                self.loader, self._reader, seed, sampler=self._tasks, persistent_workers=persists
            )
            self._persistent = loader if persists else None
        results: Iterator[Fetched | WorkerFailure] = start(loader)
        return results

    def stop_workers(self) -> None:
        loader, self._persistent = self._persistent, None
        if (iteration := getattr(loader, "_iterator", None)) is not None:
            iteration._shutdown_workers()

    def is_taken_from(self, epoch: int) -> bool:
        """Tell whether an inner loop has given that epoch's persistent workers other tasks."""
        return self._persistent is not None and self._tasks.epoch != epoch

    def count(self, address: BatchAddress) -> int | None:
        plan = self._plan(address)
        return plan.length if isinstance(plan, IndexOrder) else None

    def planned(self, address: BatchAddress) -> list[TaggedItem] | None:
        return self._members(self._plan(address), address.batch)

    def has(self, address: BatchAddress) -> bool:
        return self._plan(address).has(address.batch)

    def kept(self, address: BatchAddress) -> list[TaggedItem] | None:
        return self.kept_of(self._plan(address), address.batch)

    def kept_of(self, plan: Plan, number: int) -> list[TaggedItem] | None:
        planned = self._members(plan, number)
        if planned is None or not self.omissions.tags:
            return planned
        near = (number + way * far for far in range(1, _NEIGHBOURS) for way in (-1, 1))
        batches = (self._members(plan, other) or () for other in near if other >= 0)
        return self.omissions.apply(planned, itertools.chain.from_iterable(batches))

    def collate(self, members: Sequence[TaggedItem], address: BatchAddress) -> Any:
        with self._stand_in.at_work():
            return self._reader.fetch(self._seed_at(address), members).batch

    def item(self, member: TaggedItem, address: BatchAddress) -> Any:
        with self._stand_in.at_work(), OwnGenerators(self._seed_at(address)):
            return self._reader.item(member)

    def knows(self, tag: str) -> bool | None:
        if (index := self.tags.index(tag)) is not None and self._size:
            return index < self._size or None  # A sampler's own mistake can be skipped too.
        return None if self.tags.own is None and self.tags.is_a_place(tag) else False

    def find(self, tag: str, address: BatchAddress) -> list[BatchAddress]:
        found: list[BatchAddress] = []
        for rank in range(address.world_size):
            plan, index = self._plan(address._replace(rank=rank)), self.tags.index(tag)
            if isinstance(plan, IndexOrder):
                numbers = [] if index is None else plan.batches_with(index)
            else:
                searched = range(address.batch + _REMEMBERED_BATCHES)
                numbers = [n for n in searched if tag in dict(self._members(plan, n) or ())]
            found += [address._replace(batch=number, rank=rank) for number in numbers]
        return sorted(found)

    @functools.cached_property
    def _stand_in(self) -> StandInWorker:
        return StandInWorker(self.loader, self.loader.dataset, 0, self.seed)

    def _task(self, plan: Plan, address: BatchAddress) -> Task:
        seed, members = self._seed_at(address), self.kept_of(plan, address.batch) or []
        self.assignments.give(seed, address, members)
        return seed, members

    def _seed_at(self, address: BatchAddress) -> int:
        return derive_seed(self.seed, *address[:3])

    def _members(self, plan: Plan, number: int) -> list[TaggedItem] | None:
        keys = plan.get(number)
        if keys is None:
            return None
        return [TaggedItem(self.tags.of(key), key) for key in keys]

    def _plan(self, address: BatchAddress) -> Plan:
        """For a replay, which looks at a few epochs and ranks over and over."""
        key = address.epoch, address.rank
        if key not in self._plans:
            plan = self._recorded(address) or self._draw(address)
            self._plans = {**dict(list(self._plans.items())[-3:]), key: plan}
        return self._plans[key]

    def _recorded(self, address: BatchAddress) -> IndexOrder | None:
        order = self._records.load(address.epoch, address.rank)
        if order is None or order.world_size != address.world_size:
            return None
        if address.world_size > 1:  # The sampler here is not that rank's.
            if order.size != self._size:
                raise ToolkitValueError(
                    f"The dataset had {order.size} items, and has {self._size}."
                )
            return order
        is_recut = self._records.is_recut(address.epoch, address.rank)
        length = order.length if is_recut else length_of(index_sampler(self.loader))
        return order if (order.size, order.length) == (self._size, length) else None

    def _draw(self, address: BatchAddress) -> Plan:
        sampler, seed = index_sampler(self.loader), derive_seed(self.seed, address.epoch)
        is_batched = self._reader.is_batched

        def batches() -> Iterator[list[Any]]:
            reseed(sampler, seed)
            return (list(keys) if is_batched else [keys] for keys in sampler)

        def one_by_one() -> Iterator[list[Any]]:
            generators = OwnGenerators(seed)
            with generators, mixing_in(self._records.run_seed, sampler):
                rest = batches()
            while True:
                with generators, mixing_in(self._records.run_seed, sampler):
                    batch = next(rest, None)
                if batch is None:
                    return
                yield batch

        with OwnGenerators(seed), mixing_in(self._records.run_seed, sampler):
            if (length := length_of(sampler)) is not None and length <= _MOST_LISTED:
                most = 2 * length + _REMEMBERED_BATCHES  # An endless one may state a length too.
                order = IndexOrder.of(
                    itertools.islice(batches(), most), self._size, address.world_size
                )
                if order is not None and order.length < most:
                    return order
        return Lookback(one_by_one, _REMEMBERED_BATCHES)


class _IndexedReading(EpochReading):
    def __init__(self, indexed: Indexed, plan: Plan, cut: int = 0) -> None:
        self.batches, self.cut = plan.length if isinstance(plan, IndexOrder) else None, cut
        self._indexed, self._plan = indexed, plan
        self._results: Iterator[Fetched | WorkerFailure] | None = None

    def has(self, number: int) -> bool:
        return self._plan.has(number)

    def tags(self, address: BatchAddress) -> list[str]:
        return [member.tag for member in self._indexed.kept_of(self._plan, address.batch) or ()]

    def fetch(self, address: BatchAddress) -> Fetched | None:
        if self._plan.get(address.batch) is None:
            return None
        if self._results is None or self._indexed.is_taken_from(address.epoch):
            self._results = self._indexed.results(self._plan, address)
        return WorkerFailure.check(next(self._results))


def _blame(error: Exception, member: TaggedItem) -> None:
    add_note(error, f"While reading the sequence {member.tag!r}")
    note_tag(error, member.tag)


def _fails_alike(read: Any, error: Exception) -> bool:
    try:
        read()
    except Exception as other:
        return type(other) is type(error)
    return False
