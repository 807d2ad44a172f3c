"""Following every `DataLoader` of a program, without changing its order or its draws.

In a run, PyTorch's own iterator reads, and we only note the indices that its sampler gives. A trial
reads those indices in its own process, with the draws that the iterator and its workers made.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import json
import operator
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from toolkit._generators import OwnGenerators
from toolkit._integrations._torch_loader._batches import Omissions, TaggedItem, TorchBatches
from toolkit._integrations._torch_loader._indexed import index_sampler, length_of
from toolkit._integrations._torch_loader._lineages import Lineages, SkippedItems
from toolkit._integrations._torch_loader._passes import Passes
from toolkit._integrations._torch_loader._recorded import (
    LOG_VERSION,
    Recorded,
    WorkerStandIn,
    cutting_of,
    read_facts,
    read_log,
)
from toolkit._integrations._torch_loader._source import Preparation, TorchSource
from toolkit._integrations._torch_loader._tags import Tags, id_tags
from toolkit._libraries import Patches, library_of
from toolkit.datasets._api import (
    NO_MORE,
    BatchAddress,
    EpochReading,
    Fetched,
    Position,
    Purpose,
    Share,
    spread_over,
)
from toolkit.diagnostics._api import Mark, mark_progress
from toolkit.runs import Run
from toolkit.runs._api import LineFile, attempt_of, shielded

_MOST_BYTES = 256 << 20  # Of one loader's orders, for all ranks together.
_LEAST_EPOCHS, _MOST_EPOCHS = 4, 1000
_LIGHTNING = ("lightning", "pytorch_lightning")
# These hold no batch back, or we know which.
_KNOWN_WRAPPERS = ("tqdm", "rich", "accelerate", "transformers", *_LIGHTNING)
_LISTS_OF_KEYS = (list, tuple, range, np.ndarray, torch.Tensor)

# Where a trainer knows the user's rows better than the dataset that it has made of them.
tags_of_dataset: "weakref.WeakKeyDictionary[Any, Sequence[str]]" = weakref.WeakKeyDictionary()


def follow_loaders(run: Run, patches: Patches) -> Lineages:
    attempt, skipped = attempt_of(run), SkippedItems()
    lineages = Lineages(attempt, writes=not run.replaying)
    construct, iterate, sampler_of = (
        DataLoader.__init__,
        DataLoader.__iter__,
        DataLoader._index_sampler,
    )

    @functools.wraps(construct)
    def observed_init(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        construct(loader, *args, **kwargs)
        with shielded:
            if _is_followable(loader):
                lineages.find(loader)

    @functools.wraps(iterate)
    def observed_iter(loader: DataLoader[Any]) -> Any:
        source = None
        # accelerate stays one batch ahead of the loop. Its dispatcher deals out what rank 0 reads.
        code = sys._getframe(1).f_code
        caller = code.co_qualname.partition(".")[0]
        with shielded:
            is_own = os.getpid() == attempt.process and attempt.end is None
            if is_own and _is_followable(loader) and caller != "DataLoaderDispatcher":
                lineage = lineages.of_loader.get(loader) or lineages.find(loader)
                if lineage.source is None:
                    lineage.source = _ObservedSource(run, loader, lineages, skipped)
                if lineage.source.passes is None and library_of(code.co_filename) in _LIGHTNING:
                    lineage.source.keep_passes()
                lineage.source.prepare(loader, is_fetched_ahead=caller == "DataLoaderShard")
                source = lineage.source
        if source is None:
            return iterate(loader)
        if run.replaying:
            return _TrialIterator(source, loader, functools.partial(iterate, loader))
        source.is_starting, began = True, time.perf_counter()
        try:
            if source.passes:
                source.passes.begin(loader, "iter")
            return _LiveIterator(source, loader, iterate(loader))
        finally:
            source.is_starting = False
            source.handle.waited += time.perf_counter() - began  # It has started the workers.

    def tapped_sampler(loader: DataLoader[Any]) -> Any:
        sampler, source = sampler_of.fget(loader), None
        with contextlib.suppress(TypeError):  # A subclass may be unhashable.
            source = (lineage := lineages.of_loader.get(loader)) and lineage.source
        return _TappedSampler(sampler, source) if source and source.is_starting else sampler

    patches.replace(DataLoader, "__init__", observed_init)
    patches.replace(DataLoader, "__iter__", observed_iter)
    patches.replace(DataLoader, "_index_sampler", property(tapped_sampler))
    return lineages


def _is_followable(loader: DataLoader[Any]) -> bool:
    is_plain = type(loader)._get_iterator is DataLoader._get_iterator
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    return is_plain and is_indexed and getattr(loader, "in_order", True)


class _ObservedSource(TorchSource):
    """A run holds the loader weakly, so that its dataset and workers go when they would alone."""

    def __init__(
        self, run: Run, loader: DataLoader[Any], lineages: Lineages, skipped: SkippedItems
    ) -> None:
        self.is_starting, self._lineages, self._skipped = False, lineages, skipped
        self.live: _LiveReading | None = None
        self.wrapped: _WrappedPass | None = None
        self.passes: Passes | None = None
        self.open_iterator: weakref.ref[_Iterator] | None = None
        self.workers: list[WorkerStandIn] = []
        self._log_sizes: deque[tuple[Path, int]] = deque()
        self._data: object = None  # The last epoch's cutting, and some of its tags.
        self._data_since = 1
        self._stand_ins: dict[int, Any] = {}
        name = f"loader#{lineages.of_loader[loader].number}"
        super().__init__(run, loader, name, resumes=True, tags=None)

    def use(self, loader: DataLoader[Any]) -> None:
        self.loader = loader if self.run.replaying else weakref.proxy(loader)
        self.preparation, self._is_stream = Preparation(), False
        self._size, self._cutting = length_of(loader.dataset), {}
        self.is_batched = loader.batch_sampler is not None or isinstance(
            loader.sampler, BatchSampler
        )
        own = None
        with contextlib.suppress(TypeError):  # A list cannot be a weak key.
            own = tags_of_dataset.get(loader.dataset)
        own = own or id_tags(loader.dataset)
        self.names = Tags("" if own else self._lineages.prefix_of(loader, self._size), own)
        vars(self).pop("_batches", None)

    def keep_passes(self) -> None:
        self.handle.meet_supervisor()
        self.passes = Passes(self._attempt, self.label)
        if self.passes.is_resuming and not self.passes.goes_on:  # It may have been cut short.
            self.handle.end_iteration()

    def prepare(self, loader: DataLoader[Any], *, is_fetched_ahead: bool) -> None:
        """The program has called `iter`."""
        if (earlier := self.open_iterator and self.open_iterator()) and earlier.is_used_up:
            earlier.leave()  # Lightning takes its count of batches, and leaves the iterator open.
        if not self.is_replayed or self.loader is not loader or self._has_other_data():
            self.use(loader)
        handle = self.handle
        handle.is_fetched_ahead = is_fetched_ahead
        if not self.run.replaying:  # Lightning may have started other ranks since.
            handle.deal_to((self._attempt.rank, self._attempt.world_size), follows_launcher=True)
        handle.meet_supervisor()
        if self.names.prefix and self._left_out:
            handle.leave_out(self._left_out)  # Only now may they name items of this dataset.
        if self.names.prefix and isinstance(loader.dataset, Subset | list):
            handle.leave_out(self.left_out_elsewhere())
        position = handle.position()
        if position.batches and position.step >= position.batches:
            handle.end_iteration()
        # The order is drawn before the first batch is asked for.
        if self._attempt.resumed_from and not self._attempt.is_fast_forwarding:
            self._attempt.tell("checkpoint_read")

    def is_passed_over(self, number: int) -> bool:
        """Tell whether that batch of this pass lies before the snapshot of a fast-forward."""
        attempt, snapshot = self._attempt, self._attempt.resumed_from
        if not (attempt.is_fast_forwarding and snapshot):
            return False
        if snapshot.state["snapshot"]["loader"] != self.label:
            return True
        # A trainer that fetches ahead had one batch in hand.
        is_held = self.handle.is_fetched_ahead and number == self.handle.position().step
        return attempt.step + is_held < snapshot.step

    def stand_in(self, loader: DataLoader[Any], keys: Any) -> Any:
        """Return a batch of as many items. Reading each would take about as long as the run."""
        if (size := len(keys) if self.is_batched else 1) not in self._stand_ins:
            is_collated = loader.batch_sampler is not None
            fetcher = _MapDatasetFetcher(loader.dataset, is_collated, loader.collate_fn, False)
            worker = WorkerStandIn(loader, 0, 0) if loader.num_workers else None
            with worker.at_work() if worker else contextlib.nullcontext():
                self._stand_ins[size] = fetcher.fetch(keys)
        return copy.deepcopy(self._stand_ins[size])

    def _has_other_data(self) -> bool:
        size = length_of(self.loader.dataset)
        prefix = "" if self.names.own else self._lineages.prefix_of(self.loader, size)
        return (size, prefix) != (self._size, self.names.prefix)

    @property
    def is_skipping(self) -> bool:
        """Whether it is in a pass that leaves items out."""
        iterator = self.open_iterator() if self.open_iterator else None
        return bool(self._left_out) and iterator is not None and not iterator.is_over

    @property
    def omissions(self) -> Omissions:
        keeps_sizes = self.handle.share[1] > 1 or cutting_of(self.loader)[2]
        return Omissions(self._left_out, True, keeps_sizes)

    def open(self, position: Position, share: Share, purpose: Purpose) -> EpochReading:
        if self.live is None:
            return super().open(position, share, purpose)
        reading, self.live = self.live, None
        with OwnGenerators(0):  # A sampler may draw to tell its length.
            length = length_of(index_sampler(self.loader))
        # Under Hugging Face's resume, the sampler has only the rest of the epoch.
        done = 0 if self.passes else position.step
        reading.batches = None if length is None else done + length
        if self.passes:
            self.passes.is_resuming = False
        reading.log = self._begin_log(position, share, reading)
        return reading

    def content(self, position: Position, share: Share, used: Position) -> dict[str, Any]:
        return {}

    def position_in(self, state: Mapping[str, Any], share: Share) -> Position:
        if self._attempt.is_fast_forwarding:  # Its dataset may yet grow to that size.
            state = {**state, "size": self._size}
        return super().position_in(state, share)

    def data_since(self, address: BatchAddress) -> int:
        return int(read_facts(self.log_path(address.epoch, address.rank)).get("data_since", 1))

    def more_facts(self) -> dict[str, object]:
        """A prefetcher works on the batch before, but looks just like a loop that skips one."""
        if (wrapped := self.wrapped) is None or len(wrapped.tags) < 2:
            return {}
        unused = wrapped.batches - (self._attempt.backward_passes - wrapped.passes_before)
        return {"tags_if_prefetched": wrapped.tags[0]} if unused > 1 else {}

    def leave_out(self, tags: Collection[str]) -> None:
        super().leave_out(tags)
        for index in (one for one in map(self.names.index, tags) if one is not None):
            self._skipped.add(self.loader.dataset, index)

    def left_out_elsewhere(self) -> list[str]:
        return self.names.of_all(self._skipped.indices_in(self.loader.dataset))

    def log_path(self, epoch: int, rank: int) -> Path:
        """One line of facts, and then one with each batch's indices."""
        return self._attempt.folder.state / "orders" / self.label / f"rank{rank}" / f"{epoch}.jsonl"

    def _begin_log(self, position: Position, share: Share, reading: "_LiveReading") -> LineFile:
        path = self.log_path(position.epoch, share[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        done = read_log(path)[1][: position.step] if position.step else []
        cutting = cutting_of(self.loader)
        data = [cutting, self.names.of_all(spread_over(len(self.names.own or ())) or [0])]
        if self._data not in (None, data):
            self._data_since = position.epoch
        self._data = data
        facts: dict[str, Any] = {
            "version": LOG_VERSION,
            "data_since": self._data_since,
            "ranks": share[1],
            "batches": reading.batches,
        }
        facts |= {"cutting": cutting, "seed": reading.iterator._base_seed}
        path.write_text("".join(f"{json.dumps(line)}\n" for line in [facts, *done]))
        sizes = self._log_sizes
        if sizes:
            sizes[-1] = sizes[-1][0], sizes[-1][0].stat().st_size
        sizes.append((path, 0))
        room = _MOST_BYTES // max(1, share[1] * sizes[max(-2, -len(sizes))][1])
        while len(sizes) > min(max(room, _LEAST_EPOCHS), _MOST_EPOCHS):
            sizes.popleft()[0].unlink(missing_ok=True)
        return LineFile(path)

    def _new_batches(self, left_out: frozenset[str]) -> TorchBatches:
        omissions = Omissions(left_out, True, self.omissions.keeps_sizes)
        return Recorded(
            self.loader, self.names, omissions, self._records, self.log_path, self.workers
        )


def _indices_in(keys: Any, *, is_batched: bool) -> list[int] | None:
    """Return None if they are not whole numbers, or can be gone through only once."""
    if is_batched and not isinstance(keys, _LISTS_OF_KEYS):
        return None
    try:
        return list(map(operator.index, keys if is_batched else [keys]))
    except TypeError:
        return None


class _Iterator:
    """What `iter(loader)` gives. It tells the handle of each batch, unless it has lost track."""

    def __init__(self, source: _ObservedSource, loader: DataLoader[Any]) -> None:
        self._source, self._loader = source, loader
        self._batches: Generator[Any, None, None] | None = None
        self._goes_on_at: BatchAddress | None = None
        self.is_over = False
        source.open_iterator = weakref.ref(self)

    def __iter__(self) -> Any:
        return self

    def __len__(self) -> int:
        return len(index_sampler(self._loader))

    @property
    def is_used_up(self) -> bool:
        position = self._source.handle.position()
        return self.is_over or 0 < (position.batches or 0) <= position.step

    def leave(self) -> None:
        self.is_over = True
        if self._batches is not None:
            self._batches.close()


class _TappedSampler:
    def __init__(self, sampler: Any, source: _ObservedSource) -> None:
        self._sampler, self._source = sampler, source

    def __iter__(self) -> "_Tap":
        return _Tap(iter(self._sampler), self._source)

    def __len__(self) -> int:
        return len(self._sampler)


class _Tap:
    """Passes a sampler's indices on to PyTorch, without those that the run skips.

    Attributes:
        waiting: The tags of each batch that the loop has yet to get.
        unlogged: The planned indices of each batch that the log lacks.
        is_lost: The sampler gives something else than whole numbers.
    """

    def __init__(self, keys: Iterator[Any], source: _ObservedSource) -> None:
        self._keys, self._names, self._is_batched = keys, source.names, source.is_batched
        self._omissions, self._source = source.omissions, source if source.passes else None
        self._ahead: list[Any] = []
        self._last: list[TaggedItem] = []
        self.waiting: deque[list[str]] = deque()
        self.unlogged: deque[list[int]] = deque()
        self.is_lost = False

    def __iter__(self) -> "_Tap":
        return self

    def __next__(self) -> Any:
        keys = self._ahead.pop() if self._ahead else self._take()
        if keys is NO_MORE:
            raise StopIteration
        return keys

    def look_ahead(self) -> None:
        """Without workers, PyTorch would ask the sampler in the next moment."""
        if not self._ahead:
            self._ahead.append(self._take())

    def _take(self) -> Any:
        if (source := self._source) and source.passes:
            self._source = None
            source.passes.begin(source.loader, "order")
        keys = next(self._keys, NO_MORE)
        if keys is NO_MORE or self.is_lost:
            return keys
        if (indices := _indices_in(keys, is_batched=self._is_batched)) is None:
            self.is_lost = True
            return keys
        tags = self._names.of_all(indices)
        if self._omissions.tags:
            planned = list(map(TaggedItem, tags, indices))
            if not (kept := self._omissions.apply(planned, iter(self._last))):
                return self._take()
            if kept != planned:
                tags, keys = [one.tag for one in kept], [one.key for one in kept]
                keys = keys if self._is_batched else keys[0]
            self._last = kept
        self.waiting.append(tags)
        self.unlogged.append(indices)
        return keys


class _LiveReading(EpochReading):
    """`error` is what the program's own reading has raised, and `held` a batch not handed out."""

    log: LineFile
    failed: BatchAddress  # Where `error` was raised.

    def __init__(self, iterator: Any, tap: _Tap) -> None:
        self.iterator, self._tap = iterator, tap
        self.error: BaseException | None = None
        self.held: list[Any] = []

    def tags(self, address: BatchAddress) -> list[str]:
        return self._tap.waiting[0] if self._tap.waiting else []

    def fetch(self, address: BatchAddress) -> Fetched | None:
        waiting, unlogged = self._tap.waiting, self._tap.unlogged
        while unlogged:
            self.log.write(f"{unlogged.popleft()}")  # A list of numbers is JSON as it is.
        tags = waiting.popleft() if waiting else None
        try:
            self.held.append(next(self.iterator))
        except StopIteration:
            return None
        except BaseException as error:
            self.error, self.failed = error, address
            raise
        return Fetched(tags or None, None)

    def pass_over(self) -> None:
        """The log has that batch already."""
        self._tap.waiting.popleft()
        self._tap.unlogged.popleft()

    def deliver(self, address: BatchAddress, fetched: Fetched) -> Any:
        return self.held.pop()  # The handle keeps `fetched`, which must not keep the batch alive.


@dataclass
class _WrappedPass:
    """A pass whose batches go through other code, which may hold one back from the loop."""

    passes_before: int  # The program's backward passes.
    batches: int = 0
    tags: deque[list[str]] = field(default_factory=lambda: deque(maxlen=2))

    @classmethod
    def taken_by(cls, frame: FrameType, backward_passes: int) -> "_WrappedPass | None":
        code = frame.f_code
        is_the_loop = Mark(frame).takes_next_item() and not code.co_flags & inspect.CO_GENERATOR
        is_known = library_of(code.co_filename) in _KNOWN_WRAPPERS
        return None if is_the_loop or is_known else cls(backward_passes)


class _LiveIterator(_Iterator):
    def __init__(self, source: _ObservedSource, loader: DataLoader[Any], iterator: Any) -> None:
        super().__init__(source, loader)
        tap = iterator._sampler_iter
        self._iterator, self._tap = iterator, tap if isinstance(tap, _Tap) else None
        self._reading = _LiveReading(iterator, tap)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A program may ask `isinstance` which of PyTorch's iterators it has."""
        return type(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __next__(self) -> Any:
        tap, reading, handle = self._tap, self._reading, self._source.handle
        # Persistent workers have one iterator, which a later `iter` starts anew.
        if tap is None or self.is_over or self._iterator._sampler_iter is not tap:
            return self._unfollowed()
        if self._batches is None and (passes := self._source.passes) and passes.is_resuming:
            self._pass_over(handle.position().step if passes.goes_on else 0)
        if not self._loader.num_workers:
            tap.look_ahead()
        if tap.is_lost:
            self.leave()
            return self._unfollowed()
        try:
            if self._batches is None:
                if self._goes_on_at is not None:
                    handle.go_to(self._goes_on_at)
                self._source.live, self._batches = reading, handle.iterate()
                backward = attempt_of(self._source.run).backward_passes
                self._source.wrapped = _WrappedPass.taken_by(sys._getframe(1), backward)
            batch = next(self._batches, NO_MORE)
        except BaseException as error:
            self._batches, is_programs, reading.error = None, error is reading.error, None
            if is_programs:  # The program may pass over it, and go on.
                self._goes_on_at = reading.failed._replace(batch=reading.failed.batch + 1)
                raise
            self.is_over = True
            if not shielded.absorbs(error):
                raise
            return reading.held.pop() if reading.held else self._unfollowed()
        if batch is NO_MORE:
            self.is_over = True
            handle.use_held_batch()
            raise StopIteration
        if wrapped := self._source.wrapped:
            wrapped.batches += 1
            wrapped.tags.append(handle.last_tags)
        return batch

    def _pass_over(self, count: int) -> None:
        for _ in range(count):
            next(self._iterator)
            self._reading.pass_over()
            mark_progress()

    def _unfollowed(self) -> Any:
        if isinstance(tap := self._iterator._sampler_iter, _Tap):
            tap.waiting.clear()
            tap.unlogged.clear()
        return next(self._iterator)


class _TrialIterator(_Iterator):
    """It asks the sampler just as PyTorch does, only so that the same numbers are drawn."""

    def __init__(self, source: _ObservedSource, loader: DataLoader[Any], iterate: Any) -> None:
        super().__init__(source, loader)
        self._iterate, self._fallback, self._passed_over = iterate, None, 0
        sampler, is_kept = index_sampler(loader), loader.persistent_workers and source.workers
        if not is_kept:
            self._keys = iter(sampler)
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            source.workers.clear()
        if loader.num_workers:
            self._keys = iter(sampler)
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._ahead = deque(itertools.islice(self._keys, ahead))

    def __next__(self) -> Any:
        if self._fallback is not None:
            return next(self._fallback)
        if self.is_over:
            raise StopIteration
        self._ahead.extend(itertools.islice(self._keys, 1))
        keys, handle = self._ahead.popleft() if self._ahead else None, self._source.handle
        if self._batches is None:
            if keys is not None and _indices_in(keys, is_batched=self._source.is_batched) is None:
                self._fallback = self._iterate()
                return next(self)
            is_before_snapshot = attempt_of(self._source.run).is_fast_forwarding
            if is_before_snapshot and keys is None:
                self.is_over = True
                raise StopIteration
            if self._source.is_passed_over(self._passed_over):
                self._passed_over += 1
                return self._source.stand_in(self._loader, keys)
            if self._goes_on_at is not None:
                handle.go_to(self._goes_on_at)
            self._batches = handle.iterate()
        here = handle.next_address()
        try:
            batch = next(self._batches, NO_MORE)
        except Exception:
            self._batches, self._goes_on_at = None, here._replace(batch=here.batch + 1)
            raise
        if batch is NO_MORE:
            self.is_over = True
            handle.use_held_batch()
            raise StopIteration
        return batch
