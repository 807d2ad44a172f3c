"""`MapDataset` over a Hugging Face dataset: batches straight from its Arrow table.

The rows are those that indexing the dataset gives, in the same dtypes. Where only its own code
can make them (a transform, an image to decode, another framework's tensors), it is asked for each.
Missing values come as they do from a table, and pictures as they do from a tar shard.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from toolkit._errors import warn
from toolkit.datasets import DataError, Spec
from toolkit.datasets._api import (
    Choice,
    Fingerprint,
    Indices,
    ItemRows,
    Location,
    Padded,
    Rows,
    RunSeed,
    Selected,
    TableRows,
    as_python_value,
    kind_of,
    pick_keys,
    shared_palette,
    sort_key,
    tags_fingerprint,
    upright,
)

T = TypeVar("T")
# Takes a row's number and the library's value, and returns the value to use.
Mend = Callable[[int, Any], Any]

_NAME = "Hugging Face dataset"
_PLAIN_FORMATS = (None, "numpy", "torch")
_SAMPLED_PICTURES = 32


def arrow_rows(
    source: Any,
    *,
    dataset: str,
    keys: Sequence[str] | None,
    spec: Mapping[str, Spec] | None,
    tag: str | None,
) -> Rows | None:
    """Return the rows of a `datasets.Dataset`, or None to have it read item by item."""
    import datasets

    if not len(source) or type(source).__getitem__ is not datasets.Dataset.__getitem__:
        return None
    if not hasattr(source, "_indices"):  # The one thing that we read and it does not promise.
        warn(f"Dataset {dataset!r} reads row by row: it does not know this version of `datasets`.")
        return None
    if tag is not None and tag not in source.column_names:  # A transform may make it.
        return None
    mends: dict[str, Mend] = {}
    item = functools.partial(_item, source, keys, tag, dataset, mends)
    # Only where reading an item has no effects: a transform may draw random numbers.
    if source.format["type"] in _PLAIN_FORMATS and not source.format["format_kwargs"]:
        if not RunSeed().is_of_old_run:
            names = set(keys or source.column_names) & set(source.column_names) - {tag}
            found = {key: _mend_for(source, key, dataset, spec) for key in sorted(names)}
            mends |= {key: mend for key, mend in found.items() if mend}
        items = ItemRows(item, len(source), dataset=dataset, spec=spec)
        if rows := _direct_rows(source, items, Choice(dataset, list(items.spec), tag, items.spec)):
            return rows
        if tag is None and mends:
            return items
    if tag is None:
        return None
    # Reading the tags from the column spares a transform one pass, and it need not keep them.
    tags = _table_rows(source, Choice(dataset, [tag], tag)).tags(_selection(source))
    return ItemRows(item, len(source), dataset=dataset, spec=spec, tags=tags)


class _WholeTable:
    """All rows of a dataset's table, whichever of them it selects."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.name = _NAME
        self.mapped: Any = None  # The library does not change files that it has mapped.

    def tables(self) -> list[Any]:
        return [self._source.data.table]

    def content_hashes(self) -> None:
        """What its rows hold changes with each `map`."""


class _ArrowRows(Selected):
    """A corpus, although made like an epoch. Its tags and fingerprint are those of `ItemRows`."""

    def __init__(self, source: Any, choice: Choice, items: ItemRows) -> None:
        self._dataset, self._items = source, items
        super().__init__(_table_rows(source, choice), _selection(source))
        self._has_tags = choice.tag is not None
        leaves = {key: kind_of(source.data.schema.field(key).type).leaf for key in self.spec}
        self._texts = [key for key in self.spec if leaves[key] in ("text", "bytes")]

    def tags(self, indices: Indices) -> list[str]:
        if self._has_tags:
            return super().tags(indices)
        return [f"seq-{index}" for index in indices.tolist()]

    def tag_array(self) -> Any:
        return Rows.tag_array(self)

    def identities(self, indices: Indices) -> Indices:
        return indices

    @property
    def _direct(self) -> Rows:
        """The program may yet call `set_transform`, after which only the items will do."""
        return self._items if self._dataset.format["type"] == "custom" else cast(Rows, super())

    def lengths(self, key: str) -> Indices:
        return self._direct.lengths(key)

    def sort_lengths(self) -> Indices:
        return self.lengths(sort_key(self.spec))

    def fingerprint(self) -> Fingerprint:
        return tags_fingerprint(self)

    def locate(self, index: int) -> list[Location]:
        return [Location(_NAME, index)]

    def read(self, index: int) -> dict[str, Any]:
        return self.read_many(np.array([index]))[0]

    def read_many(self, indices: Indices) -> list[dict[str, Any]]:
        """Text stays an array for a `map_seq`, as it is from any other `MapDataset`."""
        seqs = self._naming_faults(self._direct.read_many, indices)
        for key in self._texts:
            for seq in seqs:
                seq[key] = np.asarray(seq[key])
        return seqs

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return self._naming_faults(self._direct.gather, indices, pad_values)

    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]:
        return self._naming_faults(self._direct.concatenated, indices, keys)

    def _naming_faults(self, fetch: Callable[..., T], indices: Indices, *more: object) -> T:
        """The table's errors count rows before the selection, which the user does not see."""
        try:
            return fetch(indices, *more)
        except DataError as error:
            for index in indices[self.indices[indices] == error.row][:1].tolist():
                error.tag, error.row = self.tags(np.array([index]))[0], index
            raise


def _mend_for(source: Any, key: str, dataset: str, spec: Mapping[str, Spec] | None) -> Mend | None:
    """Return what a column needs for its rows to have one type, if the library's do not."""
    feature, form = source.features[key], source.format["type"]
    if type(feature).__name__ == "Image" and feature.decode and form is None:
        return _Pictures(source, key, dataset, may_differ=spec is None)
    if spec is not None or _is_decoded(feature):
        return None
    try:
        rows = _table_rows(source, Choice(dataset, [key]))
    except DataError:  # The library may still read it.
        return None
    kind, dtype = kind_of(source.data.schema.field(key).type), rows.spec[key].dtype
    if dtype.kind == "f" and form is not None and str(kind.leaf).startswith("float"):
        return None  # It makes NaN by itself.
    # Uneven lists fit no array, and NumPy's format puts dicts into one.
    are_dicts = form == "numpy" and kind.depth > 0 and kind.leaf == "structures"
    if not (are_dicts or (kind.is_numeric and dtype.hasobject)) and not len(rows.null_rows(key)):
        return None
    return functools.partial(_from_table, Selected(rows, _selection(source)), key)


def _from_table(rows: Rows, key: str, index: int, value: object) -> Any:
    array = rows.read(index)[key]
    return array.astype(np.float64) if array.dtype.kind == "f" else array  # As Python's floats.


class _Pictures:
    """Turns Pillow's images into pixels of one mode, which some rows from all over decide."""

    def __init__(self, source: Any, key: str, dataset: str, *, may_differ: bool) -> None:
        self._place: dict[str, Any] = {"dataset": dataset, "key": key}
        column = source.select_columns([key])
        sample: list[tuple[Any, ...]] = []
        for index in np.unique(np.linspace(0, len(source) - 1, _SAMPLED_PICTURES).astype(int)):
            with contextlib.suppress(Exception):  # A bad row is reported when its turn comes.
                image = upright(column[int(index)][key])
                sample.append((image.mode, image.width, image.format, _palette(image)))
        modes, widths, forms, palettes = ({one[at] for one in sample} for at in range(4))
        is_mask = modes == {"P"} and forms <= {"PNG", "TIFF", None}  # As it stores them.
        self._palette = shared_palette(palettes) if is_mask else None
        self._is_rgb = self._palette is None and (len(modes) > 1 or modes <= {"RGB", "P", "CMYK"})
        self._are_objects = may_differ and len(widths) > 1

    def __call__(self, index: int, image: Any) -> Any:
        if not hasattr(image, "getpalette"):
            return image
        image = upright(image)
        if self._is_rgb:
            image = image.convert("RGBA").convert("RGB") if image.mode != "RGB" else image
        elif image.mode == "P" and not (
            self._palette and shared_palette([self._palette, _palette(image)])
        ):
            raise DataError(
                "this picture has a palette of its own, so its numbers mean other colours than in "
                "the rest. For colours, use cast_column with datasets.Image(mode='RGB').",
                row=index,
                **self._place,
            )
        pixels = np.array(image)
        return as_python_value(pixels) if self._are_objects else pixels


def _palette(image: Any) -> bytes:
    return bytes(image.getpalette() or ())


def _direct_rows(source: Any, items: ItemRows, choice: Choice) -> Rows | None:
    """Return None unless Arrow gives what `items` would. Those then also report any bad row."""
    if not all(_is_plain(source, key, spec) for key, spec in items.spec.items()):
        return None
    try:
        rows = _ArrowRows(source, choice, items)
        ours, theirs = rows.read(0), items.read(0)
    except DataError:
        return None
    for key, array in theirs.items():
        if not np.array_equal(ours[key], array, equal_nan=array.dtype.kind == "f"):
            return None
    return rows


def _is_plain(source: Any, key: str, spec: Spec) -> bool:
    """Whether the library hands out a column's values as they are stored."""
    if key not in source.column_names or _is_decoded(source.features[key]):
        return False
    kind = kind_of(source.data.schema.field(key).type)
    if not spec.dtype.hasobject:
        return kind.is_numeric
    leaves = ("text", "bytes") if source.format["type"] else ("text", "bytes", "structures")
    return kind.leaf in leaves and kind.depth == len(spec.shape) <= 1


def _is_decoded(feature: Any) -> bool:
    if isinstance(feature, dict | list):
        return any(map(_is_decoded, feature.values() if isinstance(feature, dict) else feature))
    if hasattr(feature, "feature"):
        return _is_decoded(feature.feature)
    return hasattr(feature, "decode_example")


def _table_rows(source: Any, choice: Choice) -> TableRows:
    return TableRows([_WholeTable(source)], choice, _selection(source))


def _selection(source: Any) -> Indices:
    if source._indices is None:
        return np.arange(len(source))
    return np.asarray(source._indices.column(0).to_numpy(), np.int64)


def _item(
    source: Any,
    keys: Sequence[str] | None,
    tag: str | None,
    dataset: str,
    mends: Mapping[str, Mend],
    index: int,
) -> Any:
    item = source[index]
    if not isinstance(item, Mapping):
        return item
    if source.format["type"] != "custom":
        item = {**item, **{key: mends[key](index, item[key]) for key in mends.keys() & item.keys()}}
    return pick_keys(item, keys, tag, index, dataset)
