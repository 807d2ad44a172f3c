"""A `DataLoader` as a source of batches. As in PyTorch, each iteration is a new epoch."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from toolkit._errors import ResumeRefusedError, contextmanager
from toolkit._generators import OwnGenerators
from toolkit._integrations._torch_loader._batches import (
    Assignments,
    Omissions,
    TaggedItem,
    TorchBatches,
    derive_seed,
)
from toolkit._integrations._torch_loader._indexed import Indexed, index_sampler, length_of
from toolkit._integrations._torch_loader._orders import Records, seed_of
from toolkit._integrations._torch_loader._streams import Streamed
from toolkit._integrations._torch_loader._tags import Tags, id_tags
from toolkit.datasets import Seq
from toolkit.datasets._api import (
    BatchAddress,
    BatchSource,
    Digests,
    EpochReading,
    Fetched,
    LoaderHandle,
    Position,
    Purpose,
    Sample,
    SequenceAddress,
    Share,
    as_sample,
    digests,
    is_in_older_run,
    is_stored,
    leaves_of,
    require_same,
    sample_size,
    spread_over,
    stored_columns,
    take_sample,
)
from toolkit.runs import Run
from toolkit.runs._api import attempt_of, parts_of

_VERSION = 2
_MOST_CHARACTERS = 200  # Of a value that is shown as text.
# Of the batches in a sample.
_MOST_BATCHES = 16
_MOST_SECONDS = 1.0
_MOST_KEYS = 64


class TorchSource(BatchSource):
    """A run keeps it, and so its `handle`, after the user has let go of the loader."""

    restarts = True

    def __init__(
        self,
        run: Run,
        loader: DataLoader[Any],
        name: str | None,
        *,
        resumes: bool,
        tags: Sequence[str] | None,
    ) -> None:
        self.run, self.name, self.loaders = run, name, parts_of(run).loaders
        self._attempt = attempt_of(run)
        share = self._attempt.rank, self._attempt.world_size
        self.handle = LoaderHandle(self, share, fixed_epoch=None if resumes else 1)
        is_for_this = tags is not None and len(tags) == length_of(loader.dataset)
        self._given_tags = tags if is_for_this else None
        self._left_out: frozenset[str] = frozenset()
        self._samples = BatchSamples()
        self._assignments: Assignments | None = None  # A report needs them after `release`.
        self._saved_cutting: dict[str, Any] = {}
        self._picked: dict[SequenceAddress, TaggedItem] = {}
        self.use(loader)

    def use(self, loader: DataLoader[Any]) -> None:
        self.loader, self.preparation = loader, Preparation.of(loader)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._size = length_of(loader.dataset)
        self._cutting = {"batch_size": loader.batch_size, "ranks": self.handle.share[1]}
        self._cutting |= {"num_workers": max(loader.num_workers, 1)} if self._is_stream else {}
        self._users_seed = self.preparation.shared_seed(index_sampler(loader))
        vars(self).pop("_batches", None)

    def release(self) -> None:
        """Let go of the dataset. The run keeps the position, for a loader that is made anew."""
        for name in ("loader", "preparation", "_batches", "_given_tags"):
            vars(self).pop(name, None)

    def blame_lost_batch(self, error: BaseException) -> None:
        """If a worker has died, make the batch that it was reading the place of the failure."""
        if self._assignments and self.loaders and (lost := self._assignments.lost_by(error)):
            self.handle.blame(*lost)
            self.loaders.failed_to_fetch(self.handle, *lost)

    def stop_workers(self) -> None:
        if isinstance(batches := vars(self).get("_batches"), Indexed):
            batches.stop_workers()

    @functools.cached_property
    def label(self) -> str:
        return self.loaders.names[self.handle] if self.loaders else ""

    def length(self) -> int:
        rank, world_size = self.handle.share
        if self.is_replayed and world_size > 1 and (order := self._records.newest(rank)):
            return order.length
        return len(self.loader)

    def step_among(self, count: int) -> int:
        """Return the step from which an epoch of `count` batches has as many left as this one."""
        state = self.handle.state()
        if not self.is_replayed:  # The rest of the epoch may be cut into other batches.
            reading = self._batches.begin(self.handle.next_address(), state["cut"])
            newest = max(state["newest"], state["epoch"])
            state |= {"count": reading.batches, "cut": reading.cut, "newest": newest}
            self.handle.restore(state, loop_was_over=False)
        return max(count - (int(state["count"] or count) - int(state["step"])), 0)

    def open(self, position: Position, share: Share, purpose: Purpose) -> EpochReading:
        address, batches, is_for_loop = position.address(share), self._batches, purpose == "loop"
        if isinstance(batches, Indexed) and batches.tags.own and not self._given_tags:
            # The program may have shuffled its list, or added to it.
            batches.tags.own = id_tags(self.loader.dataset) or batches.tags.own
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.preparation.epoch(address.epoch))
            samples = None
            if self.is_replayed:
                reading: EpochReading = _ReplayedReading(batches, address, self._picked)
            elif is_for_loop:
                self._require_same_cutting(address)
                self._samples.compare(batches, address.rank, f"The loader {self.label!r}")
                reading = batches.begin(address, position.cut)
                samples = self._samples if self.handle.resumes else None
            else:
                reading = batches.begin(address, None)
            return _PreparedReading(reading, batches, self.preparation, samples, stack.pop_all())

    def state(self, position: Position, share: Share) -> dict[str, Any]:
        epoch, step, _, _, count, cut, newest, passes = position
        data = {"version": _VERSION, "size": self._size, "cutting": self._cutting}
        place = {"epoch": epoch, "step": step, "count": count}
        return {**data, **place, "newest": newest, "cut": cut, "passes": passes}

    def position_in(self, state: Mapping[str, Any], share: Share) -> Position:
        if "size" not in state or state["version"] > _VERSION:
            raise ResumeRefusedError(
                "The saved state is not that of a DataLoader, or is from a newer toolkit. Make "
                "the loaders in the order that the run did."
            )
        if state["size"] != self._size and state["step"]:
            raise ResumeRefusedError(
                f"The DataLoader's dataset had {state['size']} items, and has {self._size} now. "
                "In mid-epoch it can only go on with the same data."
            )
        # Where no order is recorded, only the same batches lead to the same place.
        if state["step"] and state["count"] is None:
            self._saved_cutting = state.get("cutting", {})
        # Version 1 counted the looks in place of the passes.
        passes = state.get("passes", state["epoch"] - 1 - state.get("looks", 0))
        later = {name: state[name] for name in ("cut", "newest") if name in state}
        return Position(
            state["epoch"], state["step"], batches=state["count"], passes=passes, **later
        )

    def content(self, position: Position, share: Share, used: Position) -> dict[str, Any]:
        if "loader" not in vars(self):  # It is released, and the next one may have other data.
            return {}
        return self._samples.content(self.loader.dataset, position.step > 0)

    def stored_sample(self) -> tuple[Sample, bool]:
        if is_stored(dataset := self.loader.dataset):
            sample = _take_stored(dataset, None, 0)
            return sample, sample_size(sample) == self._size
        rows = [] if self._is_stream else spread_over(self._size or 0)
        while isinstance(dataset, Subset):
            dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
        with OwnGenerators(0):  # It may draw to tell its length.
            columns = stored_columns(dataset) if rows else {}
        return take_sample(lambda row: {n: one[row] for n, one in columns.items()}, rows), False

    def expect_content(self, saved: Mapping[str, Any], *, lenient: bool) -> None:
        self._samples.expect(saved, lenient=lenient)

    def count(self, address: BatchAddress) -> int | None:
        return self._batches.count(address)

    def tags(self, address: BatchAddress) -> list[str]:
        return [member.tag for member in self._batches.planned(address) or ()]

    def read(self, sequence: SequenceAddress) -> Seq:
        member = (self._batches.planned(sequence.batch) or [])[sequence.number]
        arrays = dict(_arrays_in(self._batches.item(member, sequence.batch)))
        whole, index = self.origin(sequence)
        if whole is not self.loader.dataset:
            arrays["origin"] = np.asarray(f"item {index} of the whole {type(whole).__name__}")
        return Seq(member.tag, arrays)

    def origin(self, sequence: SequenceAddress) -> tuple[Any, Any]:
        member = (self._batches.planned(sequence.batch) or [])[sequence.number]
        return through_subsets(self.loader.dataset, member.key)

    def items(self, tag: str) -> list[Any]:
        return self._new_batches(frozenset()).items(tag)

    def knows(self, tag: str, epoch: int) -> bool | None:
        return self._batches.knows(tag)

    def find(self, tag: str, address: BatchAddress) -> list[BatchAddress]:
        return self._batches.find(tag, address)

    def leave_out(self, tags: Collection[str]) -> None:
        self._left_out |= frozenset(tags)
        vars(self).pop("_batches", None)

    @functools.cached_property
    def _records(self) -> Records:
        return Records(self._attempt, self.label, writes=not self.is_replayed)

    @functools.cached_property
    def _batches(self) -> TorchBatches:
        return self._new_batches(self._left_out)

    def _new_batches(self, left_out: frozenset[str]) -> TorchBatches:
        handle, has_peers = self.handle, self.handle.share[1] > 1
        keeps_count = has_peers or handle.has_trainer or self.preparation.counts_batches
        drops_last = getattr(self.loader.batch_sampler, "drop_last", False)
        keeps_sizes = drops_last or (has_peers and not (handle.resumes and is_in_older_run()))
        omissions = Omissions(left_out, keeps_count, keeps_sizes)
        proposed = derive_seed(self._attempt.record.seed, self._users_seed, self.label)
        own = self._given_tags or id_tags(self.loader.dataset)
        seed, has_own_tags = self._records.first_setup(proposed, has_own_tags=own is not None)
        # Skipping a training sequence must not take the one of that number from an evaluation.
        prefix = "" if handle.resumes else f"{self.label}/"
        if self._is_stream:
            return Streamed(self.loader, seed, prefix, omissions)
        tags = Tags(prefix, own if has_own_tags else None)
        if has_own_tags and own is None and not all(map(tags.is_a_place, left_out)):
            raise ResumeRefusedError(
                f"The run skips items of the loader {self.label!r} by their `id`, and now some "
                "have none, or share one. Give each item an id of its own again."
            )
        indexed = Indexed(self.loader, seed, tags, omissions, self._records)
        self._assignments = indexed.assignments
        return indexed

    def _require_same_cutting(self, address: BatchAddress) -> None:
        saved, self._saved_cutting = self._saved_cutting, {}
        changes = [f"{key}={old!r}" for key, old in saved.items() if self._cutting.get(key) != old]
        if changes and address.batch:
            raise ResumeRefusedError(
                f"The loader {self.label!r} finds its place by reading the epoch's batches again, "
                f"so it would repeat or miss items. Finish this epoch with {', '.join(changes)}."
            )


def through_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(dataset, Subset):  # As from `random_split`.
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return dataset, index


def _arrays_in(item: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in leaves_of(item, name):
        if hasattr(type(value), "to_dict") and hasattr(type(value), "keys"):  # As a graph has.
            yield from _arrays_in(value.to_dict(), "" if value is item else key)
        else:
            yield key, _as_array(value)


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    with contextlib.suppress(ValueError, TypeError):  # Its parts may have different shapes.
        if (array := np.asarray(value)).dtype != object:
            return array
    return np.asarray(repr(value)[:_MOST_CHARACTERS])


def is_prepared(loader: object) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and type(loader) in (
        module.DataLoaderShard,
        module.DataLoaderDispatcher,
    )


def is_dispatched(loader: Any) -> bool:
    """Tell whether rank 0 reads for all ranks."""
    is_dispatcher = is_prepared(loader) and type(loader).__name__ == "DataLoaderDispatcher"
    return is_dispatcher and loader.state.num_processes > 1


class Preparation:
    """That of a plain `DataLoader`, which is none."""

    counts_batches = False
    chosen_epoch: int | None = None  # What the user last gave to the loader's `set_epoch`.

    @staticmethod
    def of(loader: object) -> "Preparation":
        return _Accelerated(loader) if is_prepared(loader) else Preparation()

    def shared_seed(self, sampler: object) -> int:
        return seed_of(sampler)

    @contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        yield

    def deliver(self, batch: Any, has_more: Callable[[], bool]) -> Any:
        return batch


class _Accelerated(Preparation):
    """What a loader that accelerate has prepared does beside reading, which we do in its place.

    Its own iteration stays a batch ahead of the loop, to learn which is the last. That would put
    every position and every crash report off by one.
    """

    counts_batches = True  # It steps the optimizer at the last batch, which must come.

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._utils = sys.modules["accelerate.utils"]
        self._device = loader.state.device if hasattr(loader, "state") else loader.device

    def shared_seed(self, sampler: object) -> int:
        if kinds := getattr(self._loader, "rng_types", None):
            generator = self._loader.synchronized_generator
            shared = [kind for kind in kinds if kind != "generator" or generator is not None]
            self._utils.synchronize_rng_states(shared, generator)
        return seed_of(sampler)

    @contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        chosen, self.chosen_epoch = self.chosen_epoch, None
        self._loader.begin()
        self._loader.set_epoch(number - 1 if chosen is None else chosen)
        try:
            yield
        finally:
            self._loader.end()

    def deliver(self, batch: Any, has_more: Callable[[], bool]) -> Any:
        self._loader.end_of_dataloader = not has_more()
        if self._device is None:
            return batch
        return self._utils.send_to_device(
            batch, self._device, non_blocking=self._loader._non_blocking
        )


class _PreparedReading(EpochReading):
    """Adds what accelerate would do to another reading, and samples its first batches."""

    def __init__(
        self,
        reading: EpochReading,
        batches: TorchBatches,
        preparation: Preparation,
        samples: "BatchSamples | None",
        epoch: contextlib.ExitStack,
    ) -> None:
        self.batches, self.cut = reading.batches, reading.cut
        self._reading, self._batches, self._samples = reading, batches, samples
        self._preparation, self._epoch = preparation, epoch

    def has(self, number: int) -> bool:
        return self._reading.has(number)

    def revise(self, address: BatchAddress, sequences: Sequence[SequenceAddress] | None) -> None:
        self._reading.revise(address, sequences)

    def tags(self, address: BatchAddress) -> list[str] | None:
        return self._reading.tags(address)

    def fetch(self, address: BatchAddress) -> Fetched | None:
        started = time.monotonic()
        if (fetched := self._reading.fetch(address)) is not None and self._samples:
            self._samples.note(self._batches, address, fetched, time.monotonic() - started)
        return fetched

    def deliver(self, address: BatchAddress, fetched: Fetched) -> Any:
        return self._preparation.deliver(fetched.batch, lambda: self.has(address.batch + 1))

    def close(self) -> None:
        self._epoch.close()


class _ReplayedReading(EpochReading):
    """`picked` remembers stand-ins, since a stream would have to be read again to find one."""

    def __init__(
        self, batches: TorchBatches, start: BatchAddress, picked: dict[SequenceAddress, TaggedItem]
    ) -> None:
        self.batches = batches.count(start)
        self._batches, self._start, self._picked = batches, start, picked
        self._chosen: tuple[BatchAddress, list[TaggedItem]] | None = None

    def has(self, number: int) -> bool:
        return self._batches.has(self._start._replace(batch=number))

    def revise(self, address: BatchAddress, sequences: Sequence[SequenceAddress] | None) -> None:
        if sequences is not None:
            self._chosen = address, [self._pick(sequence, address) for sequence in sequences]

    def tags(self, address: BatchAddress) -> list[str]:
        return [member.tag for member in self._members(address) or ()]

    def fetch(self, address: BatchAddress) -> Fetched | None:
        if (members := self._members(address)) is None:
            return None
        batch = self._batches.collate(members, address) if members else None
        return Fetched([member.tag for member in members], batch)

    def _members(self, address: BatchAddress) -> list[TaggedItem] | None:
        if self._chosen and self._chosen[0] == address:
            return self._chosen[1]
        return self._batches.kept(address)

    def _pick(self, sequence: SequenceAddress, address: BatchAddress) -> TaggedItem:
        if sequence in self._picked:
            return self._picked[sequence]
        member = (self._batches.planned(sequence.batch) or [])[sequence.number]
        if sequence.batch != address:
            self._picked[sequence] = member
        return member


class BatchSamples:
    """A state's `content`: a sample of `stored` rows, or of batches `used` before an `address`.

    A plain container is sampled all over. Reading any other dataset may fail, hang, open files that
    its workers would share, or draw from its own generator. So the run only notes an epoch's first
    batches as they pass, and a resume reads those again.
    """

    def __init__(self) -> None:
        self._rows: list[Digests] = []
        self._seconds = 0.0
        self._used: dict[str, Any] = {}
        self._expected: Mapping[str, Any] = {}
        self._is_lenient = False

    def note(
        self, batches: TorchBatches, address: BatchAddress, fetched: Fetched, seconds: float
    ) -> None:
        """Hear of a batch, and how long it took to fetch."""
        if address.batch == 0:
            self._rows, self._seconds, self._used = [], 0.0, {}
        is_next = 2 * address.batch == len(self._rows) < 2 * _MOST_BATCHES
        if not is_next or self._seconds > _MOST_SECONDS or is_stored(batches.loader.dataset):
            return
        self._rows += _halves(fetched.batch)
        self._seconds += seconds if address.batch else 0  # The first waits for the workers.
        self._used = {
            "address": [address.epoch, address.batch + 1, address.rank, address.world_size],
            "left_out": len(batches.omissions.tags),
            "is_stream": isinstance(batches, Streamed),
        }

    def content(self, dataset: Any, is_in_mid_epoch: bool) -> dict[str, Any]:
        if self._expected:
            return dict(self._expected)
        if is_stored(dataset):  # Taken each time, since the program may write to it.
            return {"stored": _take_stored(dataset, None, 0)}
        # A later epoch may be read with other settings, and a stream need not repeat.
        may_differ = self._used.get("is_stream") or hasattr(dataset, "set_epoch")
        if not self._used or (may_differ and not is_in_mid_epoch):
            return {}
        return {"used": as_sample(self._rows), **self._used}

    def expect(self, saved: Mapping[str, Any], *, lenient: bool) -> None:
        self._expected, self._is_lenient = saved, lenient

    def compare(self, batches: TorchBatches, rank: int, who: str) -> None:
        """Before the first batch: by then the program has restored its data, and set its epoch."""
        saved, self._expected = self._expected, {}
        dataset, is_stream = batches.loader.dataset, isinstance(batches, Streamed)
        require = functools.partial(
            require_same, who=who, is_stream=is_stream, lenient=self._is_lenient
        )
        if (stored := saved.get("stored")) and is_stored(dataset):
            require(stored, functools.partial(_take_stored, dataset, sample_size(stored)))
        if not saved.get("used") or saved["left_out"] != len(batches.omissions.tags):
            return
        address = BatchAddress(*saved["address"])
        if address.rank != rank:  # Another rank has other batches.
            return

        def read(variant: int) -> Sample:
            self._rows = [
                half for batch in batches.first_batches(address, variant) for half in _halves(batch)
            ]
            return as_sample(self._rows)

        require(saved["used"], read)
        self._used = {key: value for key, value in saved.items() if key != "used"}


def _take_stored(dataset: Any, size: int | None, seed: int) -> Sample:
    return take_sample(dataset.__getitem__, spread_over(len(dataset)), size)


def _halves(batch: Any) -> Iterator[Digests]:
    """Two rows for a batch, so that even one batch shows which keys tell its items apart."""
    parts = list(leaves_of(batch))[:_MOST_KEYS] if batch is not None else []
    for is_second in (False, True):
        half: Digests = {}
        for key, value in parts:
            # What the user's collate function makes may be anything.
            with contextlib.suppress(Exception):
                if isinstance(value, list | tuple) or len(getattr(value, "shape", ())):
                    middle = (len(value) + 1) // 2
                    rows = value[middle:] if is_second else value[:middle]
                    half |= digests({key: rows}) if len(rows) else {}
                elif not is_second:
                    half |= digests({key: value})
        yield half
