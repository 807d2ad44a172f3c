"""Long sequences made of short ones."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._run_seed import cached_for_run
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._bytes._content import read_tag_list
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._rows import Fingerprint, Location, Rows, Stream, digest
from toolkit.datasets._core._tags import decode_tags, encode_tags
from toolkit.datasets._core._views import Selected
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._order import EpochWiseFilter, LengthTable, Order
from toolkit.datasets._wrappers._wrapper import Lookup, Wrapper, own_order


class ConcatSeqsDataset(Wrapper):
    """Concatenates listed sequences of a dataset along time.

    A key without a time axis gains one, with a frame per part. The three options that act
    between parts change every part but the last, in the order given here.

    Args:
        dataset: Holds the parts.
        seq_list_file: Each line is the tags of one sequence's parts, and is that sequence's tag. A
            line with a part that the dataset's filter bars is left out.
        seq_len_file: A dict from a part's tag to its length, to sort by. By default, the lengths
            that `dataset` sorts by.
        seq_tag_delim: Stands between the tags of a line.
        remove_in_between_postfix: Key -> the label that ends each part, and is dropped.
        repeat_in_between_last_frame_up_to_multiple_of: Key -> m. Pads with the last frame.
        pad_narrow_data_to_multiple_of_target_len: Key -> (other key, m). Cuts or pads to m times
            the other key's length.
        epoch_wise_filter: (first epoch, last epoch or None) -> {"max_mean_len": n}. In those
            epochs, keeps the shortest sequences, up to the one that takes their mean length to n.
            In YAML, write the range as `[1, 5]:`.
    """

    dataset: Dataset

    def __init__(
        self,
        dataset: DatasetLike,
        seq_list_file: FilePath,
        seq_len_file: FilePath | None = None,
        seq_tag_delim: str = ";",
        remove_in_between_postfix: Mapping[str, int] | None = None,
        repeat_in_between_last_frame_up_to_multiple_of: Mapping[str, int] | None = None,
        pad_narrow_data_to_multiple_of_target_len: Mapping[str, Sequence[Any]] | None = None,
        epoch_wise_filter: Mapping[Any, Mapping[str, Any]] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self.dataset = self._wrap(dataset)
        self._epoch_filter = EpochWiseFilter(epoch_wise_filter, dataset=self.name)
        postfixes = remove_in_between_postfix or {}
        multiples = repeat_in_between_last_frame_up_to_multiple_of or {}
        targets = pad_narrow_data_to_multiple_of_target_len or {}
        for key in postfixes:
            self._require_time(key, "remove_in_between_postfix")
        option = "repeat_in_between_last_frame_up_to_multiple_of"
        self._seams = _Seams(
            dict(postfixes),
            {key: self._multiple(key, given, option) for key, given in multiples.items()},
            {key: self._target(key, given) for key, given in targets.items()},
            self.name,
        )
        if not seq_tag_delim:
            raise ToolkitValueError(f"Dataset {self.name!r}: seq_tag_delim must not be empty.")
        self._file, self._delimiter = seq_list_file, seq_tag_delim
        self._lines = encode_tags(read_tag_list(seq_list_file, dataset=self.name))
        self._part_lengths = LengthTable(seq_len_file, self.name) if seq_len_file else None
        self._require_corpus()  # A tag that is not there is reported now.

    def _own_types(self) -> Mapping[str, Spec]:
        return _with_time(self.dataset.spec)

    def _target(self, key: str, given: Sequence[Any]) -> tuple[str, int]:
        option = "pad_narrow_data_to_multiple_of_target_len"
        if not isinstance(given, list | tuple) or len(given) != 2:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: {option}[{key!r}] must be (other key, multiple); "
                f"found {given!r}."
            )
        self._require_time(given[0], option)
        return given[0], self._multiple(key, given[1], option)

    def _multiple(self, key: str, given: object, option: str) -> int:
        self._require_time(key, option)
        return whole_number(given, f"{option}[{key!r}]", dataset=self.name, minimum=1)

    def _require_time(self, key: str, option: str) -> None:
        spec = self._child_spec("dataset", key, option)
        if not spec.has_time:
            problem = f"{option} needs a key with a time axis, found {spec}."
            raise DataError(problem, dataset=self.name, key=key)

    @cached_for_run
    def _plan(self) -> "_PartList":
        lines, delimiter = decode_tags(self._lines), self._delimiter
        where: dict[str, Any] = {"dataset": self.name, "file": self._file}
        if not lines:
            raise DataError("expected lines of tags, found none.", **where)
        tags = encode_tags(tag.strip() for line in lines for tag in line.split(delimiter))
        counts = np.array([line.count(delimiter) + 1 for line in lines])
        takes_last = self._order_options.is_of_old_run
        lookup = Lookup(self.dataset, repr(self.dataset.name), takes_last=takes_last, **where)
        kept = ~np.logical_or.reduceat(lookup.is_barred(tags), counts.cumsum() - counts)
        if not kept.any():
            problem = "each line has a part that the seq_list_filter_file of its dataset bars."
            raise DataError(problem, **where)
        tags = tags[kept.repeat(counts)]
        return _PartList(
            tags=self._lines[kept],
            parts=lookup.find(tags, "seq_list_file"),
            starts=np.cumsum([0, *counts[kept]]),
            part_lengths=self._part_lengths.of(tags) if self._part_lengths else None,
        )

    def _options_idle_in_old_runs(self) -> list[str]:
        return []  # What a filter takes out shows in the digest of the lines.

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        if not order.is_of_old_run:
            self._refuse_order_of("dataset", own_order(self), "Set it on the ConcatSeqsDataset.")
        return super()._arrange_epoch(epoch, order)

    @property
    def _ordering_children(self) -> Iterable[Dataset]:
        return []

    def _data_fingerprint(self) -> Fingerprint:
        lengths, seams = self._plan.part_lengths, self._seams
        return {
            "seq_list_file": digest(self._plan.tags),
            "seq_len_file": None if lengths is None else digest(lengths),
            "between parts": str([seams.postfixes, seams.multiples, seams.targets]),
            "epoch_wise_filter": repr(self._epoch_filter),
            **super()._data_fingerprint(),
        }

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        source = self._stored_in("dataset", epoch, order)
        return _ConcatenatedRows(source, self._plan, self._seams)

    def _filter_epoch(self, rows: Selected, epoch: int) -> Selected:
        return self._epoch_filter.apply(rows, epoch)


@dataclass(frozen=True, repr=False)
class _PartList:
    """Each line's tag, and all lines' parts end to end, as indices of the source."""

    tags: Array
    parts: Indices
    starts: Indices
    part_lengths: Array | None

    def parts_of(self, index: int) -> list[int]:
        return self.parts[self.starts[index] : self.starts[index + 1]].tolist()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Seams:
    """What happens at the end of a part that another follows."""

    postfixes: Mapping[str, int]
    multiples: Mapping[str, int]
    targets: Mapping[str, tuple[str, int]]
    dataset: str

    def lengths(self, key: str, length_of: Any) -> Any:
        """Return the new length, or lengths, given a function from key to the original's."""
        if key in self.targets:
            other, multiple = self.targets[key]
            return length_of(other) * multiple
        kept = length_of(key) - (key in self.postfixes)
        return kept + -kept % self.multiples.get(key, 1)

    def apply(self, part: Mapping[str, Array], key: str, tag: str) -> Array:
        fail = functools.partial(DataError, dataset=self.dataset, tag=tag, key=key)
        array = part[key]
        if key in self.postfixes:
            if array[-1:].tolist() != [self.postfixes[key]]:
                found = array[-1] if len(array) else "an empty part"
                raise fail(
                    f"remove_in_between_postfix expected each part to end in "
                    f"{self.postfixes[key]}, found {found}."
                )
            array = array[:-1]
        length = self.lengths(key, lambda each: len(part[each]))
        if length <= len(array):
            return array[:length]
        if not len(array):
            raise fail(f"expected a last frame to pad a part to {length} with, found it empty.")
        return np.concatenate([array, array[-1:].repeat(length - len(array), axis=0)])


class _ConcatenatedRows(Rows):
    def __init__(self, source: Rows, plan: _PartList, seams: _Seams) -> None:
        self.spec = _with_time(source.spec)
        self.exact_lengths = source.exact_lengths
        self._source, self._plan, self._seams = source, plan, seams

    def __len__(self) -> int:
        return len(self._plan.tags)

    def read(self, index: int) -> dict[str, Array]:
        *inner, last = map(self._source.read, self._plan.parts_of(index))
        tag = self._plan.tags[index].decode()
        return {
            key: np.concatenate([*(self._seams.apply(part, key, tag) for part in inner), last[key]])
            if spec.has_time
            else np.stack([part[key] for part in (*inner, last)])
            for key, spec in self._source.spec.items()
        }

    def tags(self, indices: Indices) -> list[str]:
        return decode_tags(self._plan.tags[indices])

    def locate(self, index: int) -> list[Location]:
        return [found for part in self._plan.parts_of(index) for found in self._source.locate(part)]

    def tag_array(self) -> Array:
        return self._plan.tags

    def lengths(self, key: str) -> Indices:
        if not self._source.spec[key].has_time:
            return np.diff(self._plan.starts)
        parts, last = self._plan.parts, self._plan.starts[1:] - 1
        lengths = self._seams.lengths(key, lambda each: self._source.lengths(each)[parts])
        lengths[last] = self._source.lengths(key)[parts[last]]
        return np.add.reduceat(lengths, self._plan.starts[:-1])

    def sort_lengths(self) -> Indices:
        lengths = self._plan.part_lengths
        lengths = self._source.sort_lengths()[self._plan.parts] if lengths is None else lengths
        return np.add.reduceat(lengths, self._plan.starts[:-1])


def _with_time(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    return {
        key: spec if spec.has_time else replace(spec, shape=(None, *spec.shape))
        for key, spec in specs.items()
    }
