"""The loader: its options, and what users can ask of it."""

import functools
import importlib
import multiprocessing
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, ClassVar, Literal, Never

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._libraries import Patches
from toolkit.datasets._base._errors import excusing
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._core._rows import count_of
from toolkit.datasets._dataset import DatasetLike, as_dataset
from toolkit.datasets._loading._batchers import make_batcher
from toolkit.datasets._loading._batches import Batch, Delivery
from toolkit.datasets._loading._content import accepts_changes
from toolkit.datasets._loading._dataset_source import DatasetSource
from toolkit.datasets._loading._epochs import EpochRecipe, PlannedEpoch
from toolkit.datasets._loading._handle import LoaderHandle
from toolkit.datasets._loading._options import (
    Batching,
    Chunking,
    Multiples,
    PadOptions,
    PerKey,
    for_time_keys,
    number,
    one_of,
    optional_number,
    read_option,
)
from toolkit.datasets._loading._ranks import (
    ALONE,
    choose_rank,
    is_launched_by_lightning,
    rank_in_process_group,
)
from toolkit.datasets._loading._source import BatchAddress
from toolkit.datasets._loading._workers import Prefetching
from toolkit.registry._api import check_arguments

_WHOLE_EVALUATIONS_SINCE = 3  # The version of run folders. Older runs keep their numbers.


class Loader:
    """Padded or packed batches of a dataset. One iteration is the rest of the current epoch.

    Give `batch_size`, `max_frames` or both. An option that is *per key* takes a number for every
    key with a time axis, or a dict such as `{"data": 4000}`. The filters come first, then
    `truncate`, then `chunking`.

    **Lengths.** Batches are planned from lengths alone, which `batch_size` by itself does not need.
    A built-in dataset takes them from its index. One of your own is read once by each process,
    unless it defines `lengths(key)`. Behind a `map_seq`, `max_frames` and `padding_share` go by the
    function's inputs: one warning tells of a batch over the budget, and one of a batch that could
    have been twice as large. Filters, chunking and packing go by its outputs, which costs one more
    pass over each epoch; a `CachedDataset` around it avoids that.

    **Packing.** Each row takes the longest sequences that still fit, from a window of the epoch's
    order: 256 rows, or four batches if that is more. Rows follow that order. Only an epoch's last
    batches have fewer rows, unless `pad_to_multiple={"rows": batch_size}`. All keys with a time
    axis are packed alike, and a sequence takes the largest of its shares of a row in all of them.

    **Ranks.** At each step the ranks take the next batches, one each. Unless they are given, `rank`
    and `world_size` come from the first of these that applies:

    1. `RANK` and `WORLD_SIZE`, as torchrun, accelerate and DeepSpeed set them.
    2. Lightning's `LOCAL_RANK`, `NODE_RANK` and `WORLD_SIZE`. It starts its ranks in `fit`, so
        until then a loader is alone. On several machines, a run may ask for `LOCAL_WORLD_SIZE`.
    3. The variables of Open MPI, MVAPICH or MPICH.
    4. The tasks of an `srun` step. A batch script is one process, and so is a program that is typed
        into the shell of `srun --pty`.
    5. An initialised `torch.distributed`.

    With several ranks, a sequence from a nearby step takes the place of one that a run skips, so
    that `all_gather` gets equally many rows from each. Where lengths are planned, it is the closest
    that keeps the batch within its size. In a packed batch the place stays empty if none fits.

    **Workers.** They seed the global generators of `random`, NumPy and torch for each batch, from
    its epoch, step and rank and the run's seed, and a replay makes the same draws. Without workers
    nothing is seeded. They start with an iteration, and end with it or with the main process,
    however that dies. They ignore Ctrl-C, SIGTERM, SIGUSR1 and SIGUSR2, which reach every process
    of a job and are the main one's to act on; a program that they start does not. They also run
    inside a joblib job or a `multiprocessing` pool. A worker's exception is raised as itself when
    the loop reaches its batch, and one that is killed gives an error that names that batch's tags.

    **Streams.** An epoch behind a `map_seq_stream`, or of unknown length, is read in order, by at
    most one worker. Every rank reads all of it and keeps its own batches. It resumes by reading up
    to the position, so it must give the same sequences again. `len` raises a `TypeError` unless its
    count is known and `batch_size` is the only limit, and what was dropped is said at its end.
    Several ranks need `uneven="drop"` or `"allow"`, unless its count is known. Then the loader
    reads three steps ahead to split the last ones; if those hold too few sequences, all ranks raise
    there.

    **Lightning** would cut every epoch to the first one's length, so it is not told a length that
    may change, as with `max_frames`. It then shows no total, wants `limit_train_batches` and
    `val_check_interval` as whole numbers, and has a wrapper as its `train_dataloader`.

    Args:
        dataset: A dataset, or a `{"class": ...}` dict.
        batch_size: The most rows in a batch. Without `pack`, a row is a sequence. It is RETURNN's
            `max_seqs`.
        max_frames: The most that rows times the longest may come to, per key. A longer sequence is
            a batch of its own. It is RETURNN's `batch_size`.
        pack: Fills rows of this many frames with whole sequences, end to end, per key. A longer
            sequence is refused.
        min_seq_length: Drops shorter sequences, per key. One warning says how many.
        max_seq_length: Drops longer sequences, likewise.
        truncate: Keeps only this many frames from the start of each sequence, per key.
        chunking: Cuts sequences into chunks, per key: a size, `(size, step)` or `"size:step"`. A
            chunk starts at every step, so the last ones are shorter, and it has its sequence's tag.
            All chunked keys must give equally many. Keys that a dict leaves out stay whole in each.
        min_chunk_size: Drops shorter chunks, per key.
        drop_last: Drops an epoch's last batch if it has room for more, and the last batches that
            do not go round all ranks.
        pad_values: One value, or a dict by key; by default 0, -100 for `labels`, and "" for text.
            Ids whose type cannot hold it, as `uint16` with -100, come in a wider one. A `uint8` key
            counts as ids only if it has `num_classes`, or is `labels`.
        pad_to_multiple: Rounds shapes up, on top of `max_frames`: `{"rows": 8, "time": 32}`,
            `(rows, time)`, or one number for both. The time is per key.
        pad_side: `"left"` puts the padding before each sequence, as generating text needs it.
        device: Gives what `Batch.to_torch` would. For CUDA, each batch is pinned and copied on a
            side stream, so that neither the loop nor the running step waits for the copy.
        num_workers: How many processes fetch ahead; 0 fetches in this one.
        prefetch_factor: How many batches each worker may be ahead.
        start_method: How workers start; by default, as `multiprocessing` starts processes. Except
            with `"fork"`, the dataset must pickle, and the script needs its
            `if __name__ == "__main__":`. A dataset that touches CUDA needs `"spawn"`, since even
            `torch.cuda.is_available()` spoils a fork. So does JAX, because of its threads.
        rank: This process's rank; by default its launcher's.
        world_size: The number of ranks, likewise.
        shard: Whether the batches are dealt out to the ranks. By default they are, but with a
            `fixed_epoch` every rank gets every batch, unless `rank` or `world_size` is given. A
            dataset with shards of its own needs False: dealing those out again is refused.
        uneven: What to do when the batches do not go round all ranks. `"split"` splits the last
            ones, and refuses before the epoch's first batch if they have too few sequences.
            `"drop"` leaves them out, with one warning. `"allow"` gives them to the first ranks,
            which take one more step; DDP then needs its `join` context.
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
        "pin_memory": "pass device, which pins each batch and copies it",
    }
    _check_option = staticmethod(read_option)  # For a config's check, which builds nothing.

    def __init__(
        self,
        dataset: DatasetLike,
        *,
        batch_size: int | None = None,
        max_frames: PerKey | None = None,
        pack: PerKey | None = None,
        min_seq_length: PerKey | None = None,
        max_seq_length: PerKey | None = None,
        truncate: PerKey | None = None,
        chunking: Chunking | None = None,
        min_chunk_size: PerKey | None = None,
        drop_last: bool = False,
        pad_values: float | Mapping[str, Any] | None = None,
        pad_to_multiple: Multiples | None = None,
        pad_side: Literal["right", "left"] = "right",
        device: Any = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shard: bool | None = None,
        uneven: Literal["split", "drop", "allow"] = "split",
        fixed_epoch: int | None = None,
        name: str | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            check_arguments(Loader, (dataset,), unknown, label="Loader")
        batching = Batching(
            read_option("batch_size", batch_size),
            read_option("max_frames", max_frames),
            read_option("min_seq_length", min_seq_length) or None,
            read_option("max_seq_length", max_seq_length),
            read_option("chunking", chunking),
            read_option("min_chunk_size", min_chunk_size) or None,
            bool(drop_last),
            read_option("truncate", truncate),
            read_option("pack", pack),
        )
        padding = PadOptions.read(pad_values, pad_to_multiple, pad_side)
        if batching.pack and padding.left:
            raise ToolkitValueError("Loader: packed rows are padded at their end. Remove pad_side.")
        one_of("uneven", uneven, ("split", "drop", "allow"))
        if start_method is not None:
            one_of("start_method", start_method, multiprocessing.get_all_start_methods())
        prefetching = Prefetching(
            read_option("num_workers", num_workers),
            read_option("prefetch_factor", prefetch_factor),
            start_method,
        )
        fixed_epoch = read_option("fixed_epoch", fixed_epoch)
        ranks = read_option("rank", rank), read_option("world_size", world_size)
        if None not in ranks:  # Else a launcher has a say, and a config's check has none.
            choose_rank(*ranks)
        self.dataset = as_dataset(dataset)
        self._ranks = choose_rank(*ranks)
        in_lockstep = self.dataset._num_shards > 1
        recipe = EpochRecipe(self.dataset, batching, padding, uneven, in_lockstep=in_lockstep)
        delivery = None if device is None else Delivery(device)
        self._source = DatasetSource(recipe, name, prefetching, delivery)
        self._handle = LoaderHandle(self._source, ALONE, fixed_epoch=fixed_epoch)
        self._shard = True if shard is None and (rank, world_size) != (None, None) else shard
        self._follows_launcher = world_size is None
        self._deal()
        self._join_run()
        self._check_keys()
        join_libraries()

    @property
    def name(self) -> str | None:
        """Names the loader in runs and reports."""
        return self._source.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._source.name = self._source.epochs.name = name

    @property
    def fixed_epoch(self) -> int | None:
        """The epoch that each iteration is the whole of, if there is one."""
        return self._handle.fixed_epoch

    @fixed_epoch.setter
    def fixed_epoch(self, epoch: int | None) -> None:
        was_dealt = self._is_dealt
        self._handle.fix_epoch(optional_number("fixed_epoch", epoch))
        if self._is_dealt != was_dealt:
            self._deal()

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._ranks[0]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._ranks[1]

    @property
    def epoch(self) -> int:
        """From 1. It goes up when an iteration ends, or when one starts after the last batch."""
        self._join_run()
        return self._handle.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A loader with a `fixed_epoch` stays at that one.

        A state that was just loaded is kept if it lies in that epoch, so a loop that calls this
        before every epoch still resumes exactly.
        """
        epoch = number("set_epoch (epochs count from 1)", epoch)
        self._join_run()
        self._handle.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:
        self._join_run()
        return self._handle.followed(self._handle.iterate)

    def peek(self) -> Batch:
        """Return the next batch without consuming it; after an epoch's last, the next epoch's.

        `next(iter(loader))` takes nothing from the next loop either, but such looks in a row give
        one batch after another.
        """
        self._join_run()
        batch: Batch = self._handle.peek()
        return batch

    def __len__(self) -> int:
        return self.num_batches(self.epoch)

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length, which a stream lacks.

    def num_batches(self, epoch: int | None = None) -> int:
        """Count this rank's batches in the whole of `epoch`, by default the current one."""
        count = self._handle.count(self._start_of(epoch))
        if count is None:
            raise self._unknown_in_a_stream("number of batches")
        return count

    def padding_share(self, key: str | None = None, *, epoch: int | None = None) -> float:
        """Return the share of padding, from 0 to 1, in all ranks' batches of an epoch.

        It is measured in the frames of `key`, by default of all keys with a time axis.
        """
        address = self._start_of(epoch)._replace(history=())
        planned = self._source.epochs[address.epoch]
        if not isinstance(planned, PlannedEpoch):
            raise self._unknown_in_a_stream("share of padding")
        keys = for_time_keys("padding_share", {key: 1}, planned.spec) if key else planned.time_keys
        with excusing(self._source.recipe.left_out):
            share = planned.padding_share(address, list(keys))
        return share

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, as JSON values, for any rank.

        A state that is taken inside the loop after the last batch resumes with one empty pass, so
        that the code after the loop still runs for that epoch.
        """
        self._join_run()
        state = self._handle.state(self._handle.position())
        return {**state, "content": self._handle.content()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, which may come from any rank of any number of ranks.

        Workers, padding and device may differ. Other data, another order, or other options for
        what is in a batch are refused, with a list of the differences.
        """
        self._join_late_ranks()
        self._source.position_in(state, self._handle.share)  # Its faults come first.
        if not accepts_changes():
            self._handle.expect_content(state.get("content", {}), lenient=False)
        self._handle.restore(state, loop_was_over=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        join_libraries()  # In a rank that Lightning has spawned, no loader was ever made.

    def __repr__(self) -> str:
        epoch, step, *_ = self._handle.position()
        batching = self._source.recipe.batching
        shown = {
            "name": self.name,
            "batch_size": batching.batch_size,
            "max_frames": batching.max_frames,
            "pack": batching.pack,
            **({"rank": self.rank, "world_size": self.world_size} if self.world_size > 1 else {}),
            "epoch": epoch,
            "step": step,
        }
        options = ", ".join(f"{key}={value!r}" for key, value in shown.items() if value is not None)
        return f"Loader({self.dataset.name!r}, {options})"

    def _start_of(self, epoch: int | None) -> BatchAddress:
        is_current = epoch in (self.epoch, None)
        here = self._handle.next_address()._replace(batch=0)
        return here if is_current else here._replace(epoch=number("epoch", epoch), history=())

    @property
    def _is_dealt(self) -> bool:
        """With all of an evaluation on each rank, a mean is right whichever ranks take part."""
        if self._shard is None:
            return not self.fixed_epoch or run_version() < _WHOLE_EVALUATIONS_SINCE
        return bool(self._shard)

    def _deal(self) -> None:
        share, shards = self._ranks if self._is_dealt else ALONE, self.dataset._num_shards
        if shards > 1 and share[1] > 1:
            raise ToolkitValueError(
                f"{self._source}: the dataset already cuts each epoch into {shards} shards, and "
                f"dealing one of them out to {share[1]} ranks would lose data. Remove the "
                "dataset's shard options, or pass shard=False."
            )
        self._handle.deal_to(share, follows_launcher=self._follows_launcher and self._is_dealt)

    def _join_run(self) -> None:
        self._join_late_ranks()
        self._handle.meet_supervisor()

    def _join_late_ranks(self) -> None:
        """Take the rank that Lightning has given this process since the loader was made."""
        if self._ranks == ALONE != rank_in_process_group() and is_launched_by_lightning():
            join_ranks(self)

    def _check_keys(self) -> None:
        """Find a misspelt key now; but do not read a user's dataset for its keys without need."""
        recipe = self._source.recipe
        batching, padding = recipe.batching, recipe.padding
        if batching.needs_lengths or batching.truncate or padding.values is not None:
            with excusing(recipe.left_out):
                make_batcher(batching, padding, self.dataset.spec, self.dataset.name)

    def _unknown_in_a_stream(self, what: str) -> ToolkitTypeError:
        return ToolkitTypeError(
            f"{self._source}: the {what} is unknown, because the dataset is a stream. "
            "Iterate over the loader to find it."
        )


def handle_of(loader: Loader) -> LoaderHandle:
    return loader._handle


def join_ranks(loader: Loader) -> None:
    """Give a loader this process's rank in `torch.distributed`, unless it has one."""
    if loader._ranks == ALONE and loader._follows_launcher and not loader._source.is_replayed:
        loader._ranks = rank_in_process_group()
        loader._deal()


def length_may_change(loader: Loader) -> bool:
    """Tell whether a later epoch may have another number of batches."""
    recipe = loader._source.recipe
    if loader.fixed_epoch:
        return False
    if recipe.batching.needs_lengths or loader._handle.position().history:
        return True
    with excusing(recipe.left_out):
        sizes = {count_of(recipe.dataset._epoch(number)) for number in (1, 2)}
    # The parts of an epoch differ by one sequence, which the first two need not show.
    return len(sizes) > 1 or recipe.dataset._epochs_per_pass > 1


# Libraries that meet a `Loader` before any run could be told, and would mistake or refuse it.
# By the library's module. Ours have `adapt(module)`, which changes nothing for other loaders.
_ADAPTERS = {
    "lightning.pytorch.strategies.strategy": "_lightning",
    "pytorch_lightning.strategies.strategy": "_lightning",
    "transformers.trainer": "_hf_feeds",
    "trl.trainer.sft_trainer": "_trl",
}


@functools.cache
def join_libraries() -> None:
    """Adapt those that are imported, and the others when they are."""
    Patches().on_import(_ADAPTERS, _adapt)


def _adapt(module: ModuleType) -> None:
    name = f"toolkit._integrations._trainers.{_ADAPTERS[module.__name__]}"
    importlib.import_module(name).adapt(module)
