"""The loader: its options, and what users and runs can ask of it."""

import functools
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, Never

from toolkit._errors import ToolkitIndexError, ToolkitTypeError, ToolkitValueError
from toolkit.datasets._dataset import DatasetLike, as_dataset
from toolkit.datasets._loading import _lightning, _state
from toolkit.datasets._loading._batch import Batch
from toolkit.datasets._loading._cursor import Cursor
from toolkit.datasets._loading._epoch import Recipe
from toolkit.datasets._loading._options import (
    Chunking,
    PerKey,
    for_time_keys,
    number,
    one_of,
    optional_number,
    per_key,
    size_and_step,
)
from toolkit.datasets._loading._padding import Multiples, Padding, PadOptions
from toolkit.datasets._loading._planned import PlannedEpoch
from toolkit.datasets._loading._prefetching import Prefetching
from toolkit.datasets._loading._ranks import choose_rank
from toolkit.datasets._loading._rules import Batching, Rules
from toolkit.datasets._loading._source import BatchSource
from toolkit.datasets._loading._state import Position
from toolkit.datasets._loading._supervision import Place, Supervisor, supervisor
from toolkit.diagnostics._api import loop_context
from toolkit.registry._api import check_arguments


class Loader:
    """Padded batches of a dataset. One iteration is the rest of the current epoch.

    Where an option is a number or a dict, the number applies to every key with a time axis.

    Args:
        dataset: A dataset, or a `{"class": ...}` dict.
        batch_size: The most sequences in a batch.
        max_frames: The most that sequences times the longest may come to. A longer sequence is a
            batch of its own.
        min_seq_length: Drops shorter sequences.
        max_seq_length: Drops longer sequences.
        chunking: Cuts sequences into chunks: a size, `(size, step)` or `"size:step"`.
        min_chunk_size: Drops shorter chunks.
        drop_last: Drops an epoch's last batch if it has room for more, and the last batches that
            do not go round all ranks.
        pad_values: What to pad with; 0 by default.
        pad_to_multiple: Rounds up the rows and the time: a number for both, or
            `{"rows": 8, "time": 32}`.
        num_workers: How many processes fetch ahead; 0 fetches in this one.
        prefetch_factor: How many batches each worker may be ahead.
        start_method: How workers start; by default, as `multiprocessing` starts processes.
        rank: This process's rank; by default torchrun's, or that in an `srun` step.
        world_size: The number of ranks, likewise.
        shard: False gives every rank every batch.
        uneven: What to do when the batches do not go round all ranks: `"split"` the last ones,
            `"drop"` them, or `"allow"` some ranks one step fewer.
        fixed_epoch: Makes each iteration the whole of this epoch, for evaluation.
        name: Names the loader in runs and reports.
    """

    __module__ = "toolkit.datasets"

    _refused_options: ClassVar[Mapping[str, str]] = {
        "shuffle": 'the order is the dataset\'s, so give it seq_ordering="random"',
        "sampler": "the order is the dataset's seq_ordering, and the loader deals out to ranks",
        "seed": "the order is the dataset's, so give it random_seed_offset",
        "collate_fn": "change sequences with a PostprocessingDataset, and batches in your loop",
        "max_seqs": "batch_size limits the sequences here, and max_frames the frames",
        "multiprocessing_context": "pass start_method",
    }

    def __init__(
        self,
        dataset: DatasetLike,
        *,
        batch_size: int | None = None,
        max_frames: PerKey | None = None,
        min_seq_length: PerKey | None = None,
        max_seq_length: PerKey | None = None,
        chunking: Chunking | None = None,
        min_chunk_size: PerKey | None = None,
        drop_last: bool = False,
        pad_values: float | Mapping[str, Any] | None = None,
        pad_to_multiple: Multiples | None = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shard: bool = True,
        uneven: Literal["split", "drop", "allow"] = "split",
        fixed_epoch: int | None = None,
        name: str | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            check_arguments(Loader, (dataset,), unknown, label="Loader")
        batching = Batching(
            optional_number("batch_size", batch_size),
            per_key("max_frames", max_frames),
            per_key("min_seq_length", min_seq_length, least=0) or None,
            per_key("max_seq_length", max_seq_length),
            size_and_step(chunking),
            per_key("min_chunk_size", min_chunk_size, least=0) or None,
            bool(drop_last),
        )
        padding = PadOptions.read(pad_values, pad_to_multiple)
        one_of("uneven", uneven, ("split", "drop", "allow"))
        if start_method is not None:
            one_of("start_method", start_method, multiprocessing.get_all_start_methods())
        self._prefetching = Prefetching(
            number("num_workers", num_workers, least=0),
            number("prefetch_factor", prefetch_factor),
            start_method,
        )
        self.name = name
        self.fixed_epoch = optional_number("fixed_epoch", fixed_epoch)
        self.rank, self.world_size = choose_rank(
            optional_number("rank", rank, least=0), optional_number("world_size", world_size)
        )
        self.dataset = as_dataset(dataset)
        self._share = (self.rank, self.world_size) if shard else (0, 1)
        self._recipe = Recipe(self.dataset, batching, padding, uneven)
        self._source = BatchSource(self._recipe, name)
        self._cursor = self._new_cursor()
        self._check_against_dataset()
        self._supervisor()

    @property
    def epoch(self) -> int:
        """The current epoch, from 1. It goes up when an iteration ends."""
        self._supervisor()
        return self._cursor.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A loader with a `fixed_epoch` stays at that one.

        A state that was just loaded is kept if it lies in that epoch, so a loop that calls this
        before every epoch still resumes exactly.
        """
        epoch = number("set_epoch (epochs count from 1)", epoch)
        if self.fixed_epoch is None and not (epoch == self.epoch and self._cursor.resumed):
            self._cursor.move_to(Position(epoch))

    def __iter__(self) -> Iterator[Batch]:
        report = None
        if watching := self._supervisor():
            if (substitute := watching.substitute(self)) is not None:
                return substitute
            report = functools.partial(watching.moved, self)
        if self.fixed_epoch:
            return self._new_cursor().start(report)
        if self._cursor.position == Position(1) and (done := _lightning.epochs_done()):
            self._cursor.move_to(Position(done + 1))
        return self._cursor.start(report)

    def peek(self) -> Batch:
        """Return the next batch without consuming it; after an epoch's last, the next epoch's."""
        self._supervisor()
        place = self._cursor.place
        batch = self._peek_at(place)
        if batch is None and place.batch:
            batch = self._peek_at(self._start_of(place.epoch + 1))
        if batch is None:
            raise ToolkitIndexError(f"{self._source} has no batch to peek at: the epoch is empty.")
        return batch

    def __len__(self) -> int:
        if _lightning.is_calling() and self._length_may_change():
            raise ToolkitTypeError(f"{self._source} may have another length in each epoch.")
        return self.num_batches(self.epoch)

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length, which a stream lacks.

    def num_batches(self, epoch: int | None = None) -> int:
        """Count this rank's batches in the whole of `epoch`, by default the current one."""
        place = self._start_of(epoch)
        count = self._source.epoch(place.epoch).count(place)
        if count is None:
            raise self._unknown_in_a_stream("number of batches")
        return count

    def padding_share(self, key: str | None = None, *, epoch: int | None = None) -> float:
        """Return the share of padding, from 0 to 1, in all ranks' batches of an epoch.

        It is measured in the frames of `key`, by default of all keys with a time axis.
        """
        place = self._start_of(epoch)._replace(history=())
        planned = self._source.epoch(place.epoch)
        if not isinstance(planned, PlannedEpoch):
            raise self._unknown_in_a_stream("share of padding")
        keys = for_time_keys("padding_share", {key: 1}, planned.spec) if key else planned.time_keys
        return planned.padding_share(place, list(keys))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed out, as JSON values, for any rank."""
        position, world_size = self._cursor.consumed, self._cursor.world_size
        return _state.to_state(position, world_size, self._recipe.uneven, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, which may come from any rank of any number of ranks."""
        position = _state.from_state(
            state, self._cursor.world_size, self._recipe.uneven, self._identity, str(self._source)
        )
        if self.fixed_epoch is None:
            self._cursor.move_to(position, resumed=True)

    def __repr__(self) -> str:
        epoch, step, *_ = self._cursor.position
        shown = {
            "name": self.name,
            "batch_size": self._recipe.batching.batch_size,
            "max_frames": self._recipe.batching.max_frames,
            **({"rank": self.rank, "world_size": self.world_size} if self.world_size > 1 else {}),
            "epoch": epoch,
            "step": step,
        }
        options = ", ".join(f"{key}={value!r}" for key, value in shown.items() if value is not None)
        return f"Loader({self.dataset.name!r}, {options})"

    # For runs, which replay any batch. None of these moves the loader.

    def _fetch(self, place: Place, rows: Sequence[int] | None = None) -> Batch:
        """Fetch the batch at `place` in this process, or only some of its rows."""
        batch = self._source.fetch(place, rows)
        if batch is None:
            raise ToolkitIndexError(
                f"{self._source} has no batch {place.batch} in epoch {place.epoch} for rank "
                f"{place.rank} of {place.world_size}."
            )
        return batch

    def _tags_at(self, place: Place) -> list[str]:
        """Name each row of the batch at `place`. Only a stream is read for that."""
        return self._source.known_tags(place) or self._fetch(place).tags

    def _places_up_to(self, place: Place, count: int) -> list[Place]:
        """List a rank's last `count` batches, ending with `place`."""
        return self._source.places_up_to(place, count, first_epoch=self.fixed_epoch or 1)

    def _in_use(self, batch: Batch) -> AbstractContextManager[None]:
        """In a generator: show `batch` in the report of a crash in the loop that consumes it."""
        return loop_context(lambda: self._source.facts(batch.epoch, batch.index, batch.tags))

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return _state.identity(self._recipe)

    def _supervisor(self) -> Supervisor | None:
        """Return the run's supervisor, which by then has put this loader where it resumes."""
        if watching := supervisor():
            watching.adopt(self)
        return watching

    def _new_cursor(self) -> Cursor:
        return Cursor(self._source, *self._share, self._prefetching, self.fixed_epoch or 1)

    def _start_of(self, epoch: int | None) -> Place:
        if epoch is None or epoch == self.epoch:
            return self._cursor.place._replace(batch=0)
        return Place(number("epoch", epoch), 0, *self._share)

    def _peek_at(self, place: Place) -> Batch | None:
        count = self._source.epoch(place.epoch).count(place)
        if count is not None and place.batch >= count:
            return None
        watching = supervisor()
        return watching.peek(self, place) if watching else self._source.fetch(place)

    def _check_against_dataset(self) -> None:
        shards = self.dataset._num_shards
        if shards > 1 and self._cursor.world_size > 1:
            raise ToolkitValueError(
                f"{self._source}: the dataset already cuts each epoch into {shards} shards, and "
                f"dealing one of them out to {self.world_size} ranks would lose data. Remove the "
                "dataset's shard options, or pass shard=False."
            )
        batching, padding = self._recipe.batching, self._recipe.padding
        # A misspelt key is found now; but a user's dataset is not read for its keys without need.
        if batching.needs_lengths or padding.values is not None:
            Rules(batching, self.dataset.spec)
            Padding(padding, self.dataset.spec)

    def _length_may_change(self) -> bool:
        if self.fixed_epoch:
            return False
        if self._recipe.batching.needs_lengths or self._cursor.position.history:
            return True
        return not self._source.has_constant_size()

    def _unknown_in_a_stream(self, what: str) -> ToolkitTypeError:
        return ToolkitTypeError(
            f"{self._source}: the {what} is unknown, because the dataset is a stream. "
            "Iterate over the loader to find it."
        )
