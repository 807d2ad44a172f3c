"""Where an attached `DataLoader` is, and its walk through the epochs."""

import functools
import warnings
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from toolkit._errors import ToolkitRuntimeError, ToolkitValueError
from toolkit._integrations._torch_loader._accelerate import Preparation
from toolkit._integrations._torch_loader._indexed import Indexed, index_sampler, length_of
from toolkit._integrations._torch_loader._orders import Records
from toolkit._integrations._torch_loader._replaying import Replayed, as_sequence
from toolkit._integrations._torch_loader._source import (
    Member,
    Omissions,
    Reading,
    Source,
    derive_seed,
)
from toolkit._integrations._torch_loader._streams import Stream
from toolkit._integrations._torch_loader._workers import Assignments
from toolkit.datasets import Seq
from toolkit.datasets._api import BatchAddress, LoaderHandle, SequenceAddress, Stage, supervisor
from toolkit.diagnostics._api import loop_context, mark_progress
from toolkit.runs._api import Attempt, Loaders

_VERSION = 1
# Tells a loop that fetches ahead of the end, while the iteration stays open for its last batch.
NO_MORE = object()


@dataclass(frozen=True)
class _Position:
    """`step` batches of `epoch` are done.

    Attributes:
        count: How many batches the epoch has, if that is known.
        newest: The last epoch that was begun. A loop inside a loop takes epochs of its own.
        looks: How often the program took one batch, as by `next(iter(loader))`, before its loop.
    """

    epoch: int = 1
    step: int = 0
    count: int | None = None
    newest: int = 0
    looks: int = 0

    def next_epoch(self) -> "_Position":
        return replace(self, epoch=max(self.epoch, self.newest) + 1, step=0, count=None)


class _Progress:
    """The batch that one iteration is at. A crash report may keep it after the loop is over."""

    def __init__(self, name: str, address: BatchAddress) -> None:
        self.name, self.address = name, address
        self.tags: list[str] = []

    def facts(self) -> dict[str, object]:
        epoch, batch, *_ = self.address
        return {"loader": self.name, "epoch": epoch, "batch": batch, "tags": self.tags}


class TorchHandle(LoaderHandle):
    """As in PyTorch, each iteration is a new epoch, however far the last one came.

    Attributes:
        has_trainer: The loop counts epochs and batches itself, so it must not be given an empty
            pass, nor an epoch with a batch fewer.
        is_fetched_ahead: The loop holds the next batch while it works on one.
        last_tags: Those of the batch that was given last.
    """

    def __init__(
        self, attempt: Attempt, loader: DataLoader[Any], name: str | None, *, resumes: bool
    ) -> None:
        self.name, self.resumes = name, resumes
        self.has_trainer = self.is_fetched_ahead = False
        self.last_tags: list[str] = []
        self.attempt = attempt
        self._share = attempt.rank, attempt.world_size
        self._position = _Position()
        self._left_out: frozenset[str] = frozenset()
        self._current: _Progress | None = None  # The iteration that the position belongs to.
        self._latest: _Progress | None = None  # The last that had it, also once it is over.
        self._assignments: Assignments | None = None
        self._looks_to_come = 0
        self._has_looped = False
        self._picked: dict[SequenceAddress, Member] = {}
        self.use(loader)

    def use(self, loader: DataLoader[Any]) -> None:
        self.loader, self.preparation = loader, Preparation.of(loader)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._size = length_of(loader.dataset)
        self._users_seed = self.preparation.shared_seed(index_sampler(loader))
        vars(self).pop("_source", None)

    def release(self) -> None:
        """Let go of the dataset. The run keeps the position, for a loader that is made anew."""
        for name in ("loader", "preparation", "_source"):
            vars(self).pop(name, None)

    def succeed(self, earlier: "TorchHandle") -> None:
        """Go on counting epochs, or a loader that is made for each epoch would repeat one order."""
        self._position, self._has_looped = earlier._position, earlier._has_looped
        self._current = earlier._current

    def end_epoch(self) -> None:
        """End the epoch that a resume is in, unless an iteration has taken it up."""
        if self._position.step and self._current is None:
            self._position = self._position.next_epoch()

    def blame_lost_batch(self, error: BaseException) -> None:
        """If a worker has died, make the batch that it was reading the place of the failure."""
        lost = self._assignments.lost_by(error) if self._assignments else None
        if lost and (progress := self._latest) and (loaders := self.attempt.find(Loaders)):
            progress.address, progress.tags = lost
            loaders.failed_to_fetch(self, *lost)

    def step_among(self, count: int) -> int:
        """Return the step at the same share of an epoch that has `count` batches now."""
        return self._position.step * count // (self._position.count or count)

    def length(self) -> int:
        rank, world_size = self._share
        if self.attempt.replaying and world_size > 1 and (order := self._records.newest(rank)):
            return order.length
        return len(self.loader)

    def iterate(self) -> Generator[Any, None, None]:
        if self._looks_to_come:
            self._looks_to_come -= 1
            return self._look_again(self._position.looks - self._looks_to_come)
        if not self.resumes:
            self._position, self._current = _Position(), None
        if watching := supervisor():
            watching.adopt(self)
            watching.iteration_starts(self)
        return self._iterate()

    def state(self) -> dict[str, Any]:
        position = self._position
        if self.is_fetched_ahead and self._current is not None and position.step:
            position = replace(position, step=position.step - 1)
        looks = position.looks if self._has_looped else 0
        return {"version": _VERSION, "size": self._size, **vars(position), "looks": looks}

    def restore(self, state: Mapping[str, Any], *, loop_was_over: bool) -> None:
        if state.keys() != self.state().keys() or state["version"] > _VERSION:
            raise ToolkitValueError(
                "The saved state is not that of a DataLoader, or is from a newer toolkit. Make "
                "the loaders in the order that the run did."
            )
        if state["size"] != self._size and state["step"]:
            raise ToolkitValueError(
                f"The DataLoader's dataset had {state['size']} items, and has {self._size} now. "
                "In mid-epoch it can only go on with the same data."
            )
        position = _Position(**{name: state[name] for name in vars(self._position)})
        self._position, self._current, self._has_looped = position, None, position.looks > 0
        self._looks_to_come = position.looks
        if loop_was_over:
            self.end_epoch()

    def next_address(self) -> BatchAddress:
        return BatchAddress(self._position.epoch, self.state()["step"], *self._share)

    def go_to(self, address: BatchAddress) -> None:
        self._position = _Position(address.epoch, address.batch, looks=self._position.looks)
        self._share, self._current = (address.rank, address.world_size), None

    def count(self, address: BatchAddress) -> int | None:
        return self._source.count(address)

    def tags(self, address: BatchAddress) -> list[str]:
        return [member.tag for member in self._source.planned(address) or ()]

    def lengths(self, address: BatchAddress) -> list[tuple[int, ...]] | None:
        return None

    def read(self, sequence: SequenceAddress) -> Seq:
        member = (self._source.planned(sequence.batch) or [])[sequence.number]
        item = self._source.item(member, sequence.batch)
        return as_sequence(member, item, self.loader.dataset)

    def knows(self, tag: str) -> bool | None:
        return self._source.knows(tag)

    def find(self, tag: str, address: BatchAddress) -> list[BatchAddress]:
        return self._source.find(tag, address)

    def leave_out(self, tags: Collection[str]) -> None:
        self._left_out |= frozenset(tags)
        vars(self).pop("_source", None)

    def replay_as(self, rank: int, world_size: int) -> None:
        self._share = rank, world_size

    @functools.cached_property
    def _name(self) -> str:
        loaders = self.attempt.find(Loaders)
        return loaders.names[self] if loaders else ""

    @functools.cached_property
    def _records(self) -> Records:
        return Records(self.attempt, self._name)

    @functools.cached_property
    def _source(self) -> Source:
        has_peers = self._share[1] > 1
        keeps_count = has_peers or self.has_trainer or self.preparation.counts_batches
        drops_last = getattr(self.loader.batch_sampler, "drop_last", False)
        keeps_sizes = drops_last or (has_peers and not self.resumes)
        omissions = Omissions(self._left_out, keeps_count, keeps_sizes)
        proposed = derive_seed(self.attempt.record["seed"], self._users_seed, self._name)
        seed = self._records.seed(proposed)
        # Skipping a training sequence must not take the one of that number from an evaluation.
        prefix = "" if self.resumes else f"{self._name}/"
        if self._is_stream:
            return Stream(self.loader, seed, prefix, omissions)
        self._assignments = Assignments(self.loader)
        return Indexed(self.loader, seed, prefix, omissions, self._records, self._assignments)

    def _iterate(self) -> Generator[Any, None, None]:
        if self._current is not None:  # An earlier iteration is still open.
            self._position = self._position.next_epoch()
        progress = _Progress(self._name, self._address)
        try:
            with loop_context(progress.facts):
                was_in_mid_epoch = self._position.step > 0
                gave_any = yield from self._epoch(progress)
                if self.has_trainer and was_in_mid_epoch and not gave_any:
                    self._position = self._position.next_epoch()
                    yield from self._epoch(progress)
        except BaseException as error:
            if self._leave(progress) and isinstance(error, GeneratorExit):
                if not (self._has_looped or self.has_trainer):
                    self._position = replace(self._position, looks=self._position.looks + 1)
                self._report(progress, "abandoned")
            raise
        self._has_looped = True
        self._leave(progress)
        self._report(progress, "finished")

    def _epoch(self, progress: _Progress) -> Generator[Any, None, bool]:
        self._current = self._latest = progress
        epoch, gave_any = self._position.epoch, False
        with self.preparation.epoch(epoch):
            reading = self._begin(self._address)
            number = self._first_batch(reading)
            self._move(epoch, number, reading)
            in_hand = None
            while reading.count is None or number < reading.count:
                address = BatchAddress(epoch, number, *self._share)
                self._has_looped |= gave_any
                progress.address, progress.tags = address, reading.tags(number)
                self._report(progress, "fetching")
                if (fetched := reading.fetch(number)) is None:
                    break
                number += 1
                self._current = self._latest = progress
                self._move(epoch, number, reading)
                if not fetched.tags:
                    continue
                self.last_tags = fetched.tags
                used = in_hand if self.is_fetched_ahead and in_hand else (address, fetched.tags)
                (progress.address, progress.tags), in_hand = used, (address, fetched.tags)
                self._report(progress, "in use")
                gave_any = True
                yield self.preparation.deliver(
                    fetched.batch, functools.partial(reading.has, number)
                )
            if self.is_fetched_ahead and in_hand:
                progress.address, progress.tags = in_hand
                self._report(progress, "in use")
                yield NO_MORE
        return gave_any

    def _begin(self, address: BatchAddress) -> Reading:
        watching = supervisor()
        if not (self.attempt.replaying and watching):
            return self._source.begin(address)
        revise = functools.partial(watching.revise, self)
        return Replayed(self._source, address, revise, self._picked)

    def _first_batch(self, reading: Reading) -> int:
        step, old, new = self._position.step, self._position.count, reading.count
        if not (step and old and new) or old == new:
            return step
        first = self.step_among(new)
        warnings.warn(
            f"The epoch had {old} batches and has {new} now, so the loader {self._name!r} goes on "
            f"at batch {first}, not {step}. This epoch may repeat or miss some sequences.",
            stacklevel=1,
        )
        return first

    def _look_again(self, epoch: int) -> Generator[Any, None, None]:
        """A resumed program looks at a batch as it did before. That must not use up its epoch."""
        address = BatchAddress(epoch, 0, *self._share)
        reading = Replayed(self._source, address, lambda _: None, {})
        number = 0
        while reading.has(number) and not reading.tags(number):
            number += 1
        if fetched := reading.fetch(number):
            yield self.preparation.deliver(fetched.batch, lambda: True)
        raise ToolkitRuntimeError(
            f"When the run began, it took one batch from the loader {self._name!r} before its "
            "loop. A resumed program must do so too. Do it in both cases, or in neither: take "
            "that batch before run.attach."
        )

    @property
    def _address(self) -> BatchAddress:
        return BatchAddress(self._position.epoch, self._position.step, *self._share)

    def _move(self, epoch: int, step: int, reading: Reading) -> None:
        old = self._position
        self._position = _Position(epoch, step, reading.count, max(old.newest, epoch), old.looks)

    def _leave(self, progress: _Progress) -> bool:
        """End an iteration, and tell whether it still had the say."""
        if self._current is not progress:
            return False
        self._position, self._current = self._position.next_epoch(), None
        return True

    def _report(self, progress: _Progress, stage: Stage) -> None:
        mark_progress()
        watching = supervisor()
        # An earlier run's iteration may be collected during this one, and must not take its state.
        if watching and (stage != "abandoned" or watching is self.attempt.find(Loaders)):
            watching.adopt(self)
            watching.moved(self, progress.address, stage, lambda: progress.tags)
