"""Following every `DataLoader` of a program, without changing its order or its draws.

In a run, PyTorch's own iterator reads, and we only note the indices that its sampler gives. A trial
reads those indices in its own process, with the draws that the iterator and its workers made.
"""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections import deque
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from toolkit._integrations._torch_loader._followed import (
    FollowedIterator,
    LiveReading,
    ObservedSource,
    Tap,
    TappedSampler,
    WrappedPass,
    gives_only_the_rest,
    indices_in,
)
from toolkit._integrations._torch_loader._indexed import index_sampler
from toolkit._integrations._torch_loader._lineages import Lineages, SkippedItems
from toolkit._libraries import Patches
from toolkit.datasets._api import NO_MORE
from toolkit.runs import Run
from toolkit.runs._api import attempt_of, shielded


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
        caller = sys._getframe(1).f_code.co_qualname.partition(".")[0]
        with shielded:
            is_own = os.getpid() == attempt.process and attempt.end is None
            if is_own and _is_followable(loader) and caller != "DataLoaderDispatcher":
                lineage = lineages.of_loader.get(loader) or lineages.find(loader)
                if lineage.source is None:
                    lineage.source = ObservedSource(run, loader, lineages, skipped)
                if lineage.source.passes is None and lineages.has_trainer:
                    lineage.source.keep_passes()
                lineage.source.prepare(loader, is_fetched_ahead=caller == "DataLoaderShard")
                source = lineage.source
        if source is None:
            return iterate(loader)
        if run.replaying:
            return TrialIterator(source, loader, functools.partial(iterate, loader))
        source.is_starting, began = True, time.perf_counter()
        try:
            with shielded:
                source.begin_pass(loader)
            return LiveIterator(source, loader, iterate(loader))
        finally:
            source.is_starting = False
            source.handle.waited += time.perf_counter() - began  # It has started the workers.

    def tapped_sampler(loader: DataLoader[Any]) -> Any:
        sampler, source = sampler_of.fget(loader), None
        with contextlib.suppress(TypeError):  # A subclass may be unhashable.
            source = (lineage := lineages.of_loader.get(loader)) and lineage.source
        if not (source and source.is_starting):
            return sampler
        is_ours_to_skip = gives_only_the_rest(sampler) and (source.unsampled or source.read_again)
        return TappedSampler(sampler.batch_sampler if is_ours_to_skip else sampler, source)

    patches.replace(DataLoader, "__init__", observed_init)
    patches.replace(DataLoader, "__iter__", observed_iter)
    patches.replace(DataLoader, "_index_sampler", property(tapped_sampler))
    return lineages


def _is_followable(loader: DataLoader[Any]) -> bool:
    is_plain = type(loader)._get_iterator is DataLoader._get_iterator
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    return is_plain and is_indexed and getattr(loader, "in_order", True)


class LiveIterator(FollowedIterator):
    def __init__(self, source: ObservedSource, loader: DataLoader[Any], iterator: Any) -> None:
        super().__init__(source, loader)
        tap = iterator._sampler_iter
        self._iterator, self._tap = iterator, tap if isinstance(tap, Tap) else None
        self._reading, self._to_read_again = LiveReading(iterator, tap), source.read_again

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
        while self._to_read_again:
            self._to_read_again -= 1
            next(self._iterator)
            reading.pass_over()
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
                self._source.wrapped = WrappedPass.taken_by(sys._getframe(1), backward)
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

    def _unfollowed(self) -> Any:
        if isinstance(tap := self._iterator._sampler_iter, Tap):
            tap.waiting.clear()
            tap.unlogged.clear()
        return next(self._iterator)


class TrialIterator(FollowedIterator):
    """It asks the sampler just as PyTorch does, only so that the same numbers are drawn."""

    def __init__(self, source: ObservedSource, loader: DataLoader[Any], iterate: Any) -> None:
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
            if keys is not None and indices_in(keys, is_batched=self._source.is_batched) is None:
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
