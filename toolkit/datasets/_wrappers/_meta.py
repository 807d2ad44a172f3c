"""Joining datasets by tag."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._errors import DataError, note_tag, tag_being_read, unless_excused
from toolkit.datasets._base._run_seed import cached_for_run
from toolkit.datasets._base._spec import Array, Indices, Seq, Spec
from toolkit.datasets._bytes._content import read_plain_pickle, read_tag_list
from toolkit.datasets._bytes._paths import FilePath, has_suffix
from toolkit.datasets._core._namesakes import MADE_UP
from toolkit.datasets._core._rows import (
    Fingerprint,
    Location,
    Padded,
    Progressing,
    Rows,
    Stream,
    digest,
    each_tag,
    iterate,
    read_noting_tag,
)
from toolkit.datasets._core._tags import MISSING, decode_tags, encode_tags
from toolkit.datasets._core._views import Selected, View
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._order import Inherited, LengthTable, Order
from toolkit.datasets._wrappers._wrapper import (
    TYPES_ARE_GIVEN,
    KeyMap,
    Lookup,
    Wrapper,
    as_pair,
    barred,
    has_filter,
    own_order,
    stated_order,
)


class MetaDataset(Wrapper):
    """Joins datasets by tag, so that one sequence has keys from each.

    Tags are those of the main dataset: `seq_order_control_dataset`, else the one behind "data".

    Without such a key, it is the first in `data_map`. A tag that another dataset lacks or has twice
    is an error, and one that its filter bars is left out. The order in effect replaces the others'
    `seq_ordering`. With a stream as the control dataset, or with another program such as RASR,
    which is handed the epoch's tags, the join is a stream.

    Args:
        datasets: Name -> dataset.
        data_map: New key -> (name of a dataset, its key).
        seq_list_file: The tags to join: a tag list, a .pkl with a list per dataset, or a dict from
            dataset to tag list. By default, all of the main dataset's. Line `i` of all lists is one
            sequence.
        seq_order_control_dataset: The dataset whose epochs give the order. Without one, this
            dataset's own options do or, if it has none, the main dataset's.
        seq_lens_file: JSON, tag -> key -> length; the lengths of "data" are sorted by.
        data_dims: RETURNN's; has no effect.
        data_dtypes: RETURNN's; has no effect.
    """

    datasets: Mapping[str, Dataset]
    data_map: Mapping[str, tuple[str, str]]
    seq_order_control_dataset: str | None

    def __init__(
        self,
        datasets: Mapping[str, DatasetLike],
        data_map: Mapping[str, Sequence[str]],
        seq_list_file: FilePath | Mapping[str, FilePath] | None = None,
        seq_order_control_dataset: str | None = None,
        seq_lens_file: FilePath | None = None,
        data_dims: Mapping[str, Any] | None = None,
        data_dtypes: Mapping[str, str] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self._warn_if_set(TYPES_ARE_GIVEN, data_dims=data_dims, data_dtypes=data_dtypes)
        self.data_map = _pairs(data_map, self.name)
        self.seq_order_control_dataset = control = seq_order_control_dataset
        used = [label for label, _ in self.data_map.values()]
        self._main = control or (self.data_map["data"][0] if "data" in self.data_map else used[0])
        self.datasets = self._children = self._build_named(datasets, [*used, self._main])
        self._own_types()  # Refuses keys that are not there.
        # Children that cannot look up a tag, but can read a list of tags in its order.
        self._streamed = {
            label: follow
            for label, child in self.datasets.items()
            if label != self._main and (follow := getattr(child, "_stream_of_tags", None))
        }
        self._lists = _read_lists(seq_list_file, self.datasets, self.name) if seq_list_file else {}
        order = self._order_options
        if seq_lens_file and (control or order.length_table):
            self._warn_no_effect("seq_lens_file", "the lengths to sort by come from elsewhere")
        elif seq_lens_file:
            table = LengthTable(seq_lens_file, self.name, key="data")
            self._order_options = dataclasses.replace(order, length_table=table)
        if not control and order.tag_filter is None and not self._streamed:
            self._require_corpus()  # Every tag will be needed, so a missing one is reported now.

    def _own_types(self) -> Mapping[str, Spec]:
        return self._joined_spec

    @cached_for_run
    def _joined_spec(self) -> dict[str, Spec]:
        return {key: self._child_spec(*source, "data_map") for key, source in self.data_map.items()}

    @cached_for_run
    def _key_maps(self) -> dict[str, KeyMap]:
        maps = {}
        for label in self.datasets:
            names = {key: own for key, (source, own) in self.data_map.items() if source == label}
            maps[label] = KeyMap({key: self._joined_spec[key] for key in names}, names)
        return maps

    @property
    def _follows_main(self) -> bool:
        if self.seq_order_control_dataset:
            return True
        if self._lists or self._order_options.is_of_old_run:
            return False
        orders_itself = own_order(self).keys() - {"_num_shards"}
        return not orders_itself and bool(stated_order(self.datasets[self._main]))

    @property
    def _ordering_children(self) -> Iterable[Dataset]:
        return [self.datasets[self._main]] if self._follows_main else []

    def _options_idle_in_old_runs(self) -> list[str]:
        control = self.seq_order_control_dataset
        filtered = [label for label, child in self.datasets.items() if has_filter(child)]
        return [
            *(self._order_options.given() if control else []),
            *([f"the order of {self._main}"] if self._follows_main and not control else []),
            *(f"the filter of {label}" for label in filtered if label != control),
        ]

    def _origins_of(self, key: str) -> list[tuple[Dataset, str]]:
        label, own = self.data_map[key]
        return [(self.datasets[label], own)]

    def _data_fingerprint(self) -> Fingerprint:
        lists = {f"{label}.listed": digest(each.tags) for label, each in self._lists.items()}
        joins = {"data_map": str(self.data_map), "control": self.seq_order_control_dataset}
        return {**joins, **lists, **super()._data_fingerprint()}

    # A "line" is one of the tag lists, or without them, an index of the main dataset.

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        if self._streamed:
            why = f"joins {list(self._streamed)}, which can only be read in order"
            raise self._no_random_access(why)
        lead, lines = self._main_rows(epoch, order), self._kept_lines
        if order.tag_filter and not order.is_of_old_run:  # What it bars needs no partner.
            kept = order.listed(lead, np.arange(len(lead)), {}, "the dataset")
            lead, lines = _SortedByData(lead.source, lead.indices[kept]), lines[kept]
        return self._join(lead, self._partners_at(lines), lines, epoch, order)

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        if not order.is_of_old_run:
            self._refuse_idle_orders()
        if self._follows_main:
            lead = self._ordered(epoch, order, self._main_epoch)
            if isinstance(lead, Stream):
                return self._follow_stream(lead, epoch, order)
            lines, tags = self._names_of(lead.tag_array())
            partners = self._find_partners(tags)
        else:
            lead = order.select(self._main_rows(epoch, order), epoch, self._order_memo)
            lines = self._kept_lines[lead.indices]
            partners = self._partners_at(lines)
        joined = self._join(lead, partners, lines, epoch, order)
        if not self._streamed:
            return joined
        join = functools.partial(self._join_streamed, joined, lines, epoch, order)
        return Stream(self._joined_spec, join, len(joined))

    def _refuse_idle_orders(self) -> None:
        in_effect, leader = stated_order(self), self._main if self._follows_main else None
        for label in self.datasets:
            if label != leader:
                advice = f"Set it on the join, or set seq_order_control_dataset={label!r}."
                self._refuse_order_of(label, in_effect, advice)

    @cached_for_run
    def _lookups(self) -> dict[str, Lookup]:
        takes_last = self._order_options.is_of_old_run
        return {
            label: Lookup(child, repr(label), self.name, takes_last=takes_last)
            for label, child in self.datasets.items()
            if label not in self._streamed
        }

    @property
    def _asker(self) -> str:
        """Names, in an error, where the tags that are looked up come from."""
        return "seq_list_file" if self._lists else repr(self._main)

    def _unbarred(self, tags: Mapping[str, Array], *, may_be_none: bool = False) -> Indices:
        """Return the sequences that no filter leaves out, given their tags in each dataset."""
        is_barred = np.logical_or.reduce(
            [
                barred(self.datasets[label], own)
                if label in self._streamed
                else self._lookups[label].is_barred(own)
                for label, own in tags.items()
            ]
        )
        if len(is_barred) and is_barred.all() and not may_be_none:
            problem = "the seq_list_filter_file of its datasets leave no sequence that all have."
            raise DataError(problem, dataset=self.name)
        return np.flatnonzero(~is_barred)

    # With the join's own order, all lines are looked up once.

    def _listed_tags(self, label: str) -> Array:
        return (self._lists[label] if self._lists else self._lookups[self._main]).tags

    @cached_for_run
    def _kept_lines(self) -> Indices:
        return self._unbarred({label: self._listed_tags(label) for label in self.datasets})

    @cached_for_run
    def _tables(self) -> dict[str, Indices]:
        """For each dataset, the index of the sequence on each line, or `MISSING`."""
        lookups = self._lookups.items()
        return {label: lookup.index.find(self._listed_tags(label)) for label, lookup in lookups}

    def _indices_at(self, label: str, lines: Indices) -> Indices:
        if label == self._main and not self._lists and not self._order_options.is_of_old_run:
            return lines
        lookup, indices = self._lookups[label], self._tables[label][lines]
        if (indices == MISSING).any() or lookup.index.repeated[indices].any():
            lookup.find(self._listed_tags(label)[lines], self._asker)  # Says what is wrong.
        return indices

    def _main_rows(self, epoch: int, order: Order) -> Selected:
        indices = self._indices_at(self._main, self._kept_lines)
        return _SortedByData(self._stored_in(self._main, epoch, order), indices)

    def _partners_at(self, lines: Indices) -> dict[str, Indices]:
        others = [label for label in self._lookups if label != self._main]
        return {label: self._indices_at(label, lines) for label in others}

    # With the main dataset's order, each epoch's tags are looked up as they come.

    @functools.cached_property
    def _has_filtered_partner(self) -> bool:
        return any(has_filter(self.datasets[each]) for each in self.datasets if each != self._main)

    def _main_epoch(self, epoch: int, handed: Inherited) -> Rows | Stream:
        lead = self.datasets[self._main]._epoch(epoch, handed)
        if isinstance(lead, Stream) or not self._has_filtered_partner:
            return lead
        kept = self._unbarred(self._names_of(lead.tag_array())[1])
        return Selected(lead, kept, lead.rng_keys(kept))

    def _names_of(self, tags: Array) -> tuple[Indices | None, dict[str, Array]]:
        """Return the lines of the main dataset's `tags`, and their tags in each other dataset."""
        others = [label for label in self.datasets if label != self._main]
        if not self._lists:
            return None, dict.fromkeys(others, tags)
        lines = self._lists[self._main].find(tags, repr(self._main))
        return lines, {label: self._lists[label].tags[lines] for label in others}

    def _find_partners(self, tags: Mapping[str, Array]) -> dict[str, Indices]:
        others = [label for label in tags if label in self._lookups]
        return {label: self._lookups[label].find(tags[label], self._asker) for label in others}

    # Joining.

    @cached_for_run
    def _counts_twice(self) -> str | None:
        """A tag such as `seq-0` that the main dataset gives to several sequences.

        Several sequences may share a name and so a partner, but equal numbers are an accident.
        """
        if len(self.datasets) < 2 or self._order_options.is_of_old_run:
            return None
        if self.datasets[self._main]._stored_rows_if_any() is None:
            return None
        index = self._lookups[self._main].index
        return next(filter(MADE_UP.fullmatch, decode_tags(index.tags[index.repeated])), None)

    def _join(
        self,
        lead: Rows,
        partners: Mapping[str, Indices],
        lines: Indices | None,
        epoch: int,
        order: Order,
    ) -> Rows:
        if tag := self._counts_twice:
            self._lookups[self._main].find(encode_tags([tag]), "each other dataset")
        parts = [self._key_maps[self._main].rows(lead)]
        for label, indices in partners.items():
            rows = Selected(self._stored_in(label, epoch, order), indices)
            parts.append(self._key_maps[label].rows(rows))
        keys = [key for key, (label, _) in self.data_map.items() if label not in self._streamed]
        spec = {key: self._joined_spec[key] for key in keys}
        return _Joined(lead, parts, spec, lines if self._lists else None)

    def _join_streamed(
        self, joined: Rows, lines: Indices | None, epoch: int, order: Order
    ) -> Progressing:
        """Hand the epoch's tags to the children that are streams, and read them side by side."""
        handed, streams = order.handed_down(shard=False), []
        with contextlib.ExitStack() as readers:
            for label, follow in self._streamed.items():
                tags = self._lists[label].tags[lines] if self._lists else joined.tag_array()
                its_order = self.datasets[label]._order_options.under(handed)
                stream = self._key_maps[label].epoch(follow(decode_tags(tags), epoch, its_order))
                streams.append(readers.enter_context(contextlib.closing(iterate(stream))))
            steps = zip(each_tag(joined), *streams, strict=True)
            for index, (tag, *partners) in enumerate(steps):
                if (arrays := unless_excused(read_noting_tag, joined, index)) is None:
                    continue
                for partner, _ in partners:
                    arrays.update(partner)
                done = (index + 1) / len(joined)
                yield Seq(tag, {key: arrays[key] for key in self.data_map}), done

    def _follow_stream(self, control: Stream, epoch: int, order: Order) -> Stream:
        if self._streamed:
            raise DataError(
                f"{list(self._streamed)} must be told an epoch's tags beforehand, but "
                f"{self._main!r}, which gives the order, is a stream too. Let a dataset that can "
                "be read in any order be the seq_order_control_dataset.",
                dataset=self.name,
            )
        join = functools.partial(self._join_stream, control, epoch, order)
        is_thinned = self._has_filtered_partner and not order.is_of_old_run
        return Stream(self._joined_spec, join, None if is_thinned else control.count)

    def _join_stream(self, control: Stream, epoch: int, order: Order) -> Progressing:
        others = [label for label in self.datasets if label != self._main]
        stored = {label: self._stored_in(label, epoch, order) for label in others}
        key_maps = self._key_maps
        for seq, done in control.open():
            _, tags = self._names_of(encode_tags([seq.tag]))
            if self._has_filtered_partner and not len(self._unbarred(tags, may_be_none=True)):
                continue
            arrays = key_maps[self._main].apply(seq)
            for label, index in self._find_partners(tags).items():
                arrays |= key_maps[label].apply(stored[label].read(index.item()))
            yield Seq(seq.tag, {key: arrays[key] for key in self.data_map}), done


class _Joined(View):
    """The keys of equally long `parts`, side by side, with the tags and order of `lead`."""

    def __init__(
        self, lead: Rows, parts: list[Rows], spec: Mapping[str, Spec], identities: Indices | None
    ) -> None:
        super().__init__(lead, spec)
        self.exact_lengths = all(part.exact_lengths for part in parts)
        self._parts = parts
        self._identities = identities

    def read(self, index: int) -> dict[str, Array]:
        arrays = {key: array for part in self._parts for key, array in part.read(index).items()}
        return {key: arrays[key] for key in self.spec}

    def lengths(self, key: str) -> Indices:
        return next(part for part in self._parts if key in part.spec).lengths(key)

    def locate(self, index: int) -> list[Location]:
        return list(dict.fromkeys(found for part in self._parts for found in part.locate(index)))

    def identities(self, indices: Indices) -> Indices:
        own = self._identities
        return super().identities(indices) if own is None else own[indices]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        padded = {}
        for part in self._parts:
            if wanted := {key: value for key, value in pad_values.items() if key in part.spec}:
                try:
                    padded.update(part.gather(indices, wanted))
                except Exception as error:  # The part's tags may differ from the join's.
                    tags = dict(zip(part.tags(indices), self.tags(indices), strict=True))
                    if (tag := tag_being_read(error)) in tags:
                        note_tag(error, tags[tag])
                    raise
        return {key: padded[key] for key in pad_values}


class _SortedByData(Selected):
    """RETURNN sorts a join by the main dataset's key "data", whatever that sorts itself by."""

    def sort_lengths(self) -> Indices:
        timed = "data" in self.spec and self.spec["data"].has_time
        return self.lengths("data") if timed else super().sort_lengths()


def _pairs(data_map: object, dataset: str) -> dict[str, tuple[str, str]]:
    entries = data_map.items() if isinstance(data_map, Mapping) else ()
    pairs = {key: pair for key, own in entries if isinstance(key, str) and (pair := as_pair(own))}
    if not pairs or len(pairs) < len(entries):
        raise ToolkitValueError(
            f"Dataset {dataset!r}: data_map must map each new key to (dataset, its key), as in "
            f"{{'data': ('audio', 'data')}}; found {data_map!r}."
        )
    return pairs


def _read_lists(
    given: FilePath | Mapping[str, FilePath], labels: Iterable[str], dataset: str
) -> dict[str, Lookup]:
    """Return each dataset's tags. One line of all the lists is one sequence."""
    lists, files = {}, {}
    shared = None if isinstance(given, Mapping) else _read_list(given, dataset)
    for label in labels:
        file = files[label] = given.get(label) if isinstance(given, Mapping) else given
        content = _read_list(file, dataset) if shared is None and file else shared
        tags = content.get(label) if isinstance(content, dict) else content
        if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
            found = "none" if tags is None else f"a {type(tags).__name__} with other things"
            problem = f"expected seq_list_file to give a list of tags for {label!r}, found {found}."
            raise DataError(problem, dataset=dataset, file=file)
        lists[label] = encode_tags(tags)
    counts = {label: len(tags) for label, tags in lists.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        problem = f"expected equally many tags for each dataset, and at least one; found {counts}."
        raise DataError(problem, dataset=dataset, file=file)
    # A tag may be listed twice. Which line a control dataset means matters only if they differ.
    are_alike = len({tags.tobytes() for tags in lists.values()}) == 1
    return {
        label: Lookup(tags, "seq_list_file", dataset, files[label], takes_last=are_alike)
        for label, tags in lists.items()
    }


def _read_list(path: FilePath, dataset: str) -> Any:
    read = read_plain_pickle if has_suffix(path, ".pkl") else read_tag_list
    return read(path, dataset=dataset)
