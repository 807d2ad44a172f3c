"""A corpus too large to open at once, a few files per epoch."""

import copy
import dataclasses
import gc
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError, add_note
from toolkit.datasets._base._errors import DataError, blaming, is_url, shown
from toolkit.datasets._base._options import function_name, whole_number, with_plain_paths
from toolkit.datasets._base._spec import Spec
from toolkit.datasets._bytes._content import read_lines, read_literal
from toolkit.datasets._bytes._files import PinnedFile, fetch_ahead, find_files, pin_files
from toolkit.datasets._bytes._paths import FilePath, absolute, has_suffix, no_such_file
from toolkit.datasets._core._checks import merge_classes, spec_difference
from toolkit.datasets._core._file_rows import among_files, short_names
from toolkit.datasets._core._namesakes import LikelyNamesakes, TagScope
from toolkit.datasets._core._rows import Fingerprint, Rows, Stream, digest
from toolkit.datasets._core._views import Selected
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._loading._ranks import choose_rank
from toolkit.datasets._order import Inherited, Order, Shard
from toolkit.datasets._wrappers._wrapper import KeyMap, Wrapper, descendants, has_filter

_STATES_AN_ORDER = {"seq_ordering", "seq_order_control_dataset", "map_seq_stream"}
_COUNTER = re.compile(r"((.*::)?(seq-|line-))?\d+(\.epoch.*)?")
_FIRST_COUNTER = re.compile(r"(.*::)?(seq-|line-)?0*[01]")


class DistributeFilesDataset(Wrapper):
    """Deals files out to `partition_epoch` epochs and to shards, and opens only one epoch's.

    `seq_ordering` is the order of the files: "default" or "random".

    It is for a corpus that is too large to open at once. Each epoch gets about as many bytes. Tags
    that count from 0 in each epoch get its files' name, and classes are numbered as in the first
    file.

    Args:
        files: A list of paths or URLs, or of groups that belong together; a .txt, .json or .py
            file that holds the list; a function that returns it; or a pattern such as "*.hdf".
        get_sub_epoch_dataset: Takes one epoch's entries of `files` and returns their dataset,
            which states its own `seq_ordering` and has no `partition_epoch`.
        distrib_shard_files: Gives each rank its own files. Ranks then take different numbers of
            steps, and the loader needs `shard=False`.
        sharding_fix: RETURNN's; files are always sharded once, as if it were true.
        use_worker_proc: RETURNN's; has no effect.
        preload_next_n_sub_epochs: For how many epochs ahead URLs are fetched; by default 1. Earlier
            ones may leave the cache, which needs room for these and the present epoch.
        buffer_size: RETURNN's; has no effect.
    """

    files: Sequence[Any]
    get_sub_epoch_dataset: Callable[[list[Any]], DatasetLike]

    def __init__(
        self,
        files: Sequence[Any] | FilePath | Callable[[], Sequence[Any]],
        get_sub_epoch_dataset: Callable[[list[Any]], DatasetLike],
        *,
        distrib_shard_files: bool = False,
        sharding_fix: bool | None = None,
        use_worker_proc: bool = False,
        preload_next_n_sub_epochs: int | None = None,
        buffer_size: int | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        if not callable(get_sub_epoch_dataset):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: get_sub_epoch_dataset must be a function from a list of "
                f"files to a dataset; found {get_sub_epoch_dataset!r}."
            )
        self.get_sub_epoch_dataset = get_sub_epoch_dataset
        self.files = _file_list(files, self.name)
        self._folder = os.getcwd()
        urls = list(filter(is_url, _paths(self.files)))
        # These are never read: a pin that was would keep its file in the cache for good.
        self._remote = dict(zip(urls, pin_files(urls, dataset=self.name), strict=True))
        self._fetching: dict[str, PinnedFile] = {}
        ahead = 1 if preload_next_n_sub_epochs is None else preload_next_n_sub_epochs
        self._epochs_ahead = whole_number(ahead, "preload_next_n_sub_epochs", dataset=self.name)
        self._sizes = [sum(map(self._size, _paths(entry))) for entry in self.files]
        self._children = {}
        self._open: tuple[list[int], Dataset] | None = None
        self._first_spec: Mapping[str, Spec] | None = None
        if distrib_shard_files:
            self._shard_by_rank()
        if sharding_fix is False:
            self._warn_no_effect("sharding_fix=False", "sharding twice would lose data")
        self._warn_if_set(
            "to read ahead, use Loader(num_workers=...)",
            use_worker_proc=use_worker_proc,
            preload_next_n_sub_epochs=preload_next_n_sub_epochs and not urls,
            buffer_size=buffer_size,
        )
        self._entries(1, self._order_options)  # Refuses bad options before the first epoch.

    def _size(self, path: object) -> int:
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"expected paths in files, found {path!r}.", dataset=self.name)
        if isinstance(path, str) and path in self._remote:
            return copy.copy(self._remote[path]).size
        try:
            return os.path.getsize(absolute(path))
        except (FileNotFoundError, NotADirectoryError):
            raise no_such_file(path, dataset=self.name) from None

    def _shard_by_rank(self) -> None:
        if self._order_options.shard.total > 1:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected distrib_shard_files or _num_shards, found both."
            )
        shard = Shard(*choose_rank(None, None))
        self._order_options = dataclasses.replace(self._order_options, own_shard=shard)

    def _own_types(self) -> Mapping[str, Spec]:
        if self._first_spec is None:
            self._dataset_of(self._entries(1, self._order_options))
        return self._first_spec or {}

    @property
    def _varies_by_epoch(self) -> bool:
        return True

    def _origins_of(self, key: str) -> list[tuple[Dataset, str]]:
        return [] if self._open is None else [(self._open[1], key)]

    def _fingerprint(self) -> Fingerprint:
        names = [os.path.basename(shown(path)) for path in _paths(self.files)]
        given = [] if self._order_options.is_of_old_run else self._within_an_epoch().given()
        return {
            **({"options in effect": str(given)} if given else {}),
            "class": type(self).__name__,
            **self._order_options.fingerprint(draws=True),
            "number of files": len(names),
            "file names": digest("\n".join(names)),
            "file sizes": digest(np.array(self._sizes)),
            "get_sub_epoch_dataset": function_name(self.get_sub_epoch_dataset),
        }

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        raise self._no_random_access("opens one epoch's files at a time")

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        full_epoch, part = divmod(epoch - 1, order.partition_epoch)
        run = order.shard.number * order.partition_epoch + part
        handed = order.handed_down(shard=False)._replace(salt=order.salt + run)
        entries = self._entries(epoch, order)
        dataset = self._dataset_of(entries)
        if order.is_of_old_run:
            rows = dataset._epoch(full_epoch + 1, handed)
        else:
            rows = self._fitted_epoch(dataset, entries, full_epoch + 1, handed)
        if self._remote:
            coming = range(epoch, epoch + 1 + self._epochs_ahead)
            self._fetch([entry for later in coming for entry in self._entries(later, order)])
        if isinstance(rows, Stream) or order.shard.total == 1:
            return rows
        every = np.arange(len(rows))
        return Selected(rows, every, rows.rng_keys(every) * order.shard.total + order.shard.number)

    def _within_an_epoch(self) -> Order:
        """Return the options that act on an epoch's sequences, and not on the files."""
        return dataclasses.replace(
            self._order_options,
            seq_ordering="default",
            partition_epoch=1,
            fixed_random_seed=None,
            own_shard=None,
        )

    def _fitted_epoch(
        self, dataset: Dataset, entries: list[int], epoch: int, handed: Inherited
    ) -> Rows | Stream:
        """Return an epoch of some files, with tags and class numbers that suit all the others."""
        if scope := self._tag_scope(dataset, entries):
            rows = scope.epoch(scope.call(dataset._epoch, epoch, handed))
        else:
            rows = dataset._epoch(epoch, handed)
        rows, order = self._renumbering(dataset.spec).epoch(rows), self._within_an_epoch()
        return order.arrange(rows, epoch) if order.given() else rows

    def _tag_scope(self, dataset: Dataset, entries: list[int]) -> TagScope | None:
        """Name an epoch's files if their tags only count from 0, as other epochs' will too."""
        if len(self.files) < 2 or entries == list(range(len(self.files))):
            return None
        if not has_filter(dataset) and (stored := dataset._stored_rows_if_any()):
            if not _FIRST_COUNTER.fullmatch(stored.tags(np.arange(1))[0]):
                return None
            if entries[0] == 0 and stored.numbering() is None:
                return None  # Stored numbers may go on through all the files.
        names = short_names(list(_paths(_anchored(self.files, self._folder))))
        firsts = np.cumsum([0, *(len(list(_paths(entry))) for entry in self.files)])
        first, *others = (names[firsts[entry]] for entry in entries)
        name = f"{first}+{digest(str(others))}" if others else first
        return TagScope(name, LikelyNamesakes([name], _COUNTER))

    def _renumbering(self, spec: Mapping[str, Spec]) -> KeyMap:
        tables = {}
        for key, first in self._own_types().items():
            both, sources = [first, spec[key]], ["the first of files", "an epoch's files"]
            with blaming(dataset=self.name):
                joint, (_, tables[key]) = merge_classes(both, sources=sources, key=key)
            if first.labels and (new := (joint.labels or ())[len(first.labels) :]):
                raise DataError(
                    f"expected only the classes that the first of files names, found {new[0]!r}. "
                    "Give the Spec in get_sub_epoch_dataset, or that file, the names of all.",
                    dataset=self.name,
                    key=key,
                )
        return KeyMap(self._own_types(), {key: key for key in tables}, tables)

    def _entries(self, epoch: int, order: Order) -> list[int]:
        ordering, count = order.ordering_text(epoch), len(self.files)
        if ordering not in ("default", "random"):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected the seq_ordering 'default' or 'random' for its "
                f"files, found {ordering!r}. Order sequences in get_sub_epoch_dataset."
            )
        runs = order.partition_epoch * order.shard.total
        if count < runs:
            raise DataError(
                f"expected a file for each of {order.partition_epoch} epochs (partition_epoch) x "
                f"{order.shard.total} shards, found only {count} files.",
                dataset=self.name,
            )
        entries = list(range(count))
        if ordering == "random":
            np.random.RandomState(order.seed(epoch)).shuffle(entries)
        starts = [*_run_starts([self._sizes[entry] for entry in entries], runs), count]
        run = order.shard.number * order.partition_epoch + (epoch - 1) % order.partition_epoch
        return entries[starts[run] : starts[run + 1]]

    def _fetch(self, entries: list[int]) -> None:
        """Start to download these entries, and let go of all others, to make room in the cache."""
        urls = filter(is_url, _paths([self.files[entry] for entry in entries]))
        earlier = self._fetching
        self._fetching = {url: earlier.get(url) or copy.copy(self._remote[url]) for url in urls}
        fetch_ahead(file for url, file in self._fetching.items() if url not in earlier)

    def _dataset_of(self, entries: list[int]) -> Dataset:
        """Build the dataset of some files. Only the latest is kept open."""
        if self._open is None or self._open[0] != entries:
            self._open = None
            if self._remote and self._first_spec:
                gc.collect()  # Until a dataset is collected, its files cannot leave the cache.
            self._fetch(entries)
            dataset = self._build(entries)
            if self._first_spec is None:
                self._first_spec = dataset.spec
                has_names = any(each.labels for each in dataset.spec.values())
                if has_names and entries != [0] and not self._order_options.is_of_old_run:
                    # Every rank and every resume must number the classes alike.
                    self._first_spec = self._build([0]).spec
            self._check_spec(dataset.spec, next(_paths(self.files[entries[0]])))
            self._open = entries, dataset
        return self._open[1]

    def _build(self, entries: list[int]) -> Dataset:
        files = [self.files[entry] for entry in entries]
        if os.getcwd() != self._folder:
            files = _anchored(files, self._folder)
        # A tag that is made of a file's name must not depend on which files an epoch has.
        with among_files(_paths(_anchored(self.files, self._folder))):
            try:
                described = self.get_sub_epoch_dataset(files)
            except Exception as error:
                add_note(error, f"While dataset {self.name!r} called it with {len(files)} files")
                raise
            dataset = self._build_child("what get_sub_epoch_dataset returned", described)
        for each in descendants(dataset, ordering=True):
            if each._order_options.partition_epoch > 1:
                raise DataError(
                    f"expected no partition_epoch from get_sub_epoch_dataset, found it on "
                    f"{each.name!r}. It would skip part of each epoch's files.",
                    dataset=self.name,
                )
        if not _states_an_order(described):
            raise DataError(
                "expected a seq_ordering from get_sub_epoch_dataset, found none. The option on "
                "this dataset orders only files; write 'default' to keep their sequences' order.",
                dataset=self.name,
            )
        return dataset

    def _check_spec(self, spec: Mapping[str, Spec], file: FilePath) -> None:
        first = self._own_types()
        for key in sorted(first.keys() | spec.keys()):
            both = key in first and key in spec
            difference = spec_difference(first[key], spec[key]) if both else "it in only some"
            if difference:
                problem = f"expected the same type in every epoch's files, found {difference}."
                raise DataError(problem, dataset=self.name, file=file, key=key)


def _file_list(files: object, dataset: str) -> list[Any]:
    path = files if isinstance(files, str | os.PathLike) else None
    if path is None:
        files = files() if callable(files) else files
    elif has_suffix(path, ".txt"):
        files = [line for line in read_lines(path, dataset=dataset) if not line.startswith("#")]
    elif has_suffix(path, ".json") or has_suffix(path, ".py"):
        files = read_literal(path, dataset=dataset)
    elif (matches := find_files(path, "files", dataset=dataset)) != [path]:
        files = matches
    if not isinstance(files, list | tuple):
        raise DataError(
            "expected files to be a list, or a .txt, .json or .py file that holds one; found a "
            f"{type(files).__name__}.",
            dataset=dataset,
            file=path,
        )
    return list(with_plain_paths(files))


def _anchored(entry: Any, folder: str) -> Any:
    """Return an entry of `files` with its paths as they were meant, seen from `folder`."""
    if isinstance(entry, Mapping):
        return {name: _anchored(item, folder) for name, item in entry.items()}
    if isinstance(entry, list | tuple):
        items = [_anchored(item, folder) for item in entry]
        return getattr(entry, "_make", type(entry))(items)
    if is_url(entry):
        return entry
    path = os.path.join(folder, os.path.expanduser(entry))
    return Path(path) if isinstance(entry, Path) else path


def _paths(entry: Any) -> Iterator[Any]:
    if isinstance(entry, Mapping | list | tuple):
        for item in entry.values() if isinstance(entry, Mapping) else entry:
            yield from _paths(item)
    else:
        yield entry


def _states_an_order(described: object) -> bool:
    if isinstance(described, Mapping):
        return bool(_STATES_AN_ORDER & described.keys()) or _states_an_order([*described.values()])
    if isinstance(described, list | tuple):
        return any(map(_states_an_order, described))
    return isinstance(described, Dataset)


def _run_starts(sizes: Sequence[int], runs: int) -> list[int]:
    """Cut `sizes` into consecutive runs of about equal sums, at the places where RETURNN does."""
    starts, filled, rest = [0], 0, sum(sizes)
    goal = rest / runs
    for position, size in enumerate(sizes):
        rest -= size
        later_runs = runs - len(starts)
        needed_later = len(sizes) - position <= later_runs
        if not needed_later and (not later_runs or filled + size <= goal):
            filled += size
            continue
        closer_with_it = abs(filled + size - goal) <= abs(filled - goal)
        stays = not needed_later and (starts[-1] == position or closer_with_it)
        starts.append(position + stays)
        filled, goal = 0 if stays else size, rest / later_runs
    return starts
