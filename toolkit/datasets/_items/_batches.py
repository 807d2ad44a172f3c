"""Rows over a user's `__getitems__`, which gives a whole batch at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit._errors import add_note
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices, describe
from toolkit.datasets._core._checks import labels_fit
from toolkit.datasets._core._rows import Padded, fill_padding, pad
from toolkit.datasets._items._one_by_one import ItemRows


class BatchedItemRows(ItemRows):
    """`fetch_batch` returns a list of items, as PyTorch has it, or a dict of padded arrays."""

    _was_compared = False

    def __init__(
        self, fetch_batch: Callable[[Indices], object], *args: Any, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self._fetch_batch = fetch_batch

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        try:
            padded = self._gather(indices, pad_values)
        except Exception as error:
            failure = error
        else:
            if not self._was_compared:
                self._compare(padded, indices)
            return padded
        self.read_many(indices)  # Reading one by one finds the sequence to blame, if any.
        add_note(failure, f"While __getitems__ of dataset {self._dataset!r} read a batch")
        raise failure

    def _gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        batch = self._fetch_batch(indices.copy())
        if isinstance(batch, Mapping) and batch.keys() == self.spec.keys():
            return {
                key: self._trim(key, batch[key], indices, pad_values[key]) for key in pad_values
            }
        if not isinstance(batch, Sequence) or len(batch) != len(indices):
            found = list(batch) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise DataError(
                f"expected __getitems__ to return a list of {len(indices)} items, or a dict with "
                f"the keys {list(self.spec)}; found {found}.",
                dataset=self._dataset,
            )
        seqs = list(map(self.checked, batch, indices.tolist(), self.tags(indices)))
        return {
            key: pad([seq[key] for seq in seqs], self.spec[key], value)
            for key, value in pad_values.items()
        }

    def _trim(self, key: str, given: object, indices: Indices, pad_value: Any) -> Padded:
        """Cut a padded array to its longest row, and replace whatever it was padded with."""
        spec = self.spec[key]
        try:
            values = np.asarray(given, object if spec.dtype.hasobject else None)
        except ValueError:
            problem = "expected __getitems__ to return a padded array, found rows that differ."
            advice = "Pad them, or return a list of items."
            raise DataError(f"{problem} {advice}", dataset=self._dataset, key=key) from None
        lengths = self.lengths(key)[indices] if spec.has_time else np.ones(len(indices), np.int64)
        shape = (len(indices), *(int(lengths.max()) if n is None else n for n in spec.shape))
        if spec.has_time and values.ndim > 1:
            values = values[:, : shape[1]]
        if values.shape != shape or values.dtype != spec.dtype:
            raise DataError(
                f"expected __getitems__ to return {spec.dtype}{list(shape)}, with a row for each "
                f"index; found {describe(np.asarray(given))}.",
                dataset=self._dataset,
                key=key,
            )
        values = values.copy()
        if spec.has_time and spec.num_classes:
            fill_padding(values, lengths, 0)
        if not labels_fit(values, spec):
            problem = f"__getitems__ returned a label outside the {spec.num_classes} classes."
            raise DataError(problem, dataset=self._dataset, key=key)
        if spec.has_time and (pad_value != 0 or not spec.num_classes):
            fill_padding(values, lengths, pad_value)
        return Padded(values, lengths)

    def _compare(self, padded: Mapping[str, Padded], indices: Indices) -> None:
        """Replay and `toolkit data` read single items, so both methods must give the same."""
        for row, (seq, tag) in enumerate(
            zip(self.read_many(indices), self.tags(indices), strict=True)
        ):
            for key, (values, lengths) in padded.items():
                own = values[row, : lengths[row]] if self.spec[key].has_time else values[row, ...]
                if not _same(own, seq[key]):
                    raise DataError(
                        "expected __getitems__ to give what __getitem__ gives, padded at the end "
                        "and in the order of the indices; found other values.",
                        dataset=self._dataset,
                        tag=tag,
                        key=key,
                    )
        self._was_compared = True


def _same(first: Array, second: Array) -> bool:
    if first.shape == second.shape and first.dtype.kind in "fc":
        # Arithmetic on a whole batch may round differently.
        return bool(np.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True))
    return bool(np.array_equal(first, second))
