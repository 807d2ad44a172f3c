"""An observed loader as a source of batches: its tags, its sampler's indices, and their log."""

import contextlib
import copy
import inspect
import itertools
import json
import operator
import weakref
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset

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
    read_here,
    read_log,
)
from toolkit._integrations._torch_loader._source import Preparation, TorchSource
from toolkit._integrations._torch_loader._tags import Tags, id_tags
from toolkit._libraries import library_of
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
from toolkit.runs._api import LineFile, shielded

_MOST_BYTES = 256 << 20  # Of one loader's orders, for all ranks together.
_LEAST_EPOCHS, _MOST_EPOCHS = 4, 1000
# These hold no batch back, or we know which.
_KNOWN_WRAPPERS = ("tqdm", "rich", "accelerate", "transformers", "lightning", "pytorch_lightning")
_LISTS_OF_KEYS = (list, tuple, range, np.ndarray, torch.Tensor)

# Where a trainer knows the user's rows better than the dataset that it has made of them.
tags_of_dataset: "weakref.WeakKeyDictionary[Any, Sequence[str]]" = weakref.WeakKeyDictionary()


def gives_only_the_rest(sampler: object) -> bool:
    """As that of accelerate's `skip_first_batches` does."""
    return type(sampler).__name__ == "SkipBatchSampler"


class ObservedSource(TorchSource):
    """A run holds the loader weakly, so that its dataset and workers go when they would alone."""

    def __init__(
        self, run: Run, loader: DataLoader[Any], lineages: Lineages, skipped: SkippedItems
    ) -> None:
        self.is_starting, self._lineages, self._skipped = False, lineages, skipped
        self.live: LiveReading | None = None
        self.wrapped: WrappedPass | None = None
        self.passes: Passes | None = None
        self.unsampled = self.read_again = 0
        self.open_iterator: weakref.ref[FollowedIterator] | None = None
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
        self._attempt.join(self.passes)
        if self.passes.is_resuming and not self.passes.goes_on:  # It may have been cut short.
            self.handle.end_iteration()

    def begin_pass(self, loader: DataLoader[Any]) -> None:
        """Decide how the batches that were done at a resume's checkpoint are passed over."""
        self.unsampled = self.read_again = 0
        if (passes := self.passes) is None:
            return
        done = self.handle.position().step
        if self.handle.is_fetched_ahead:  # Hugging Face's own count, or none if it is to skip none.
            done = getattr(index_sampler(loader), "skip_batches", 0)
        if passes.is_resuming and passes.goes_on and done:
            self.read_again = done if passes.must_read_again(loader, done) else 0
            self.unsampled = done - self.read_again
        passes.begin(loader, "iter")

    def prepare(self, loader: DataLoader[Any], *, is_fetched_ahead: bool) -> None:
        """The program has called `iter`."""
        if (earlier := self.open_iterator and self.open_iterator()) and earlier.is_used_up:
            earlier.leave()  # Lightning takes its count of batches, and leaves the iterator open.
        if not self.is_replayed or self.loader is not loader or self._has_other_data():
            self.use(loader)
        handle = self.handle
        handle.is_fetched_ahead = is_fetched_ahead
        if self.passes:
            self.passes.holds_draws = is_fetched_ahead and not loader.num_workers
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
            self._stand_ins[size] = read_here(loader, keys)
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
        done = position.step if gives_only_the_rest(index_sampler(self.loader)) else 0
        reading.batches = None if length is None else done + length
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

    def _begin_log(self, position: Position, share: Share, reading: "LiveReading") -> LineFile:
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


def indices_in(keys: Any, *, is_batched: bool) -> list[int] | None:
    """Return None if they are not whole numbers, or can be gone through only once."""
    if is_batched and not isinstance(keys, _LISTS_OF_KEYS):
        return None
    try:
        return list(map(operator.index, keys if is_batched else [keys]))
    except TypeError:
        return None


class FollowedIterator:
    """What `iter(loader)` gives. It tells the handle of each batch, unless it has lost track."""

    def __init__(self, source: ObservedSource, loader: DataLoader[Any]) -> None:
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


class TappedSampler:
    def __init__(self, sampler: Any, source: ObservedSource) -> None:
        self._sampler, self._source = sampler, source

    def __iter__(self) -> "Tap":
        return Tap(iter(self._sampler), self._source)

    def __len__(self) -> int:
        return len(self._sampler)


class Tap:
    """Passes a sampler's indices on to PyTorch, without those that the run skips.

    Attributes:
        waiting: The tags of each batch that the loop has yet to get.
        unlogged: The planned indices of each batch that the log lacks.
        is_lost: The sampler gives something else than whole numbers.
    """

    def __init__(self, keys: Iterator[Any], source: ObservedSource) -> None:
        self._keys, self._names, self._is_batched = keys, source.names, source.is_batched
        self._omissions, self._source = source.omissions, source if source.passes else None
        self._ahead: list[Any] = []
        self._last: list[TaggedItem] = []
        self.waiting: deque[list[str]] = deque()
        self.unlogged: deque[list[int]] = deque()
        self.is_lost = False

    def __iter__(self) -> "Tap":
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
            with shielded:
                source.passes.begin(source.loader, "order")
            deque(itertools.islice(self._keys, source.unsampled), maxlen=0)
        keys = next(self._keys, NO_MORE)
        if keys is NO_MORE or self.is_lost:
            return keys
        if (indices := indices_in(keys, is_batched=self._is_batched)) is None:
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


class LiveReading(EpochReading):
    """`error` is what the program's own reading has raised, and `held` a batch not handed out."""

    log: LineFile
    failed: BatchAddress  # Where `error` was raised.

    def __init__(self, iterator: Any, tap: Tap) -> None:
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
        mark_progress()

    def deliver(self, address: BatchAddress, fetched: Fetched) -> Any:
        return self.held.pop()  # The handle keeps `fetched`, which must not keep the batch alive.


@dataclass
class WrappedPass:
    """A pass whose batches go through other code, which may hold one back from the loop."""

    passes_before: int  # The program's backward passes.
    batches: int = 0
    tags: deque[list[str]] = field(default_factory=lambda: deque(maxlen=2))

    @classmethod
    def taken_by(cls, frame: FrameType, backward_passes: int) -> "WrappedPass | None":
        code = frame.f_code
        is_the_loop = Mark(frame).takes_next_item() and not code.co_flags & inspect.CO_GENERATOR
        is_known = library_of(code.co_filename) in _KNOWN_WRAPPERS
        return None if is_the_loop or is_known else cls(backward_passes)
