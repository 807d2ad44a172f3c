"""Sequences and batches from token files."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Indices, Spec
from toolkit.datasets._bytes import PinnedFile
from toolkit.datasets._core._file_rows import EndToEndRows
from toolkit.datasets._core._rows import Padded
from toolkit.datasets._tokens._formats import Spans


class TokenRows(EndToEndRows):
    """Reads with `pread`, not through a mapping: so a process holds no more than its batch."""

    def __init__(
        self, files: Sequence[PinnedFile], spans: Sequence[Spans], dtype: np.dtype[Any]
    ) -> None:
        super().__init__([file.name for file in files], [len(one.starts) for one in spans])
        self._files = files
        self._stored = dtype
        self._starts = np.concatenate([one.starts for one in spans])
        self._lengths = np.concatenate([one.lengths for one in spans])
        # Embeddings take no narrower ids, and padding with -100 needs a sign.
        fits = np.can_cast(dtype, np.int32)
        wide = dtype if dtype.kind == "f" else np.int32 if fits else np.int64
        self.spec = {"data": Spec(wide, (None,))}

    def lengths(self, key: str) -> Indices:
        return self._lengths

    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]:
        lengths = self._lengths[indices]
        starts, sizes = self._starts[indices], lengths * self._stored.itemsize
        if len(self._files) == 1:
            pieces = self._files[0].read_ranges(starts.tolist(), sizes.tolist())
        else:
            pieces = self._read_scattered(
                self.file_numbers(indices), starts.tolist(), sizes.tolist()
            )
        tokens = np.frombuffer(b"".join(pieces), self._stored)
        return {key: Padded(tokens.astype(self.spec[key].dtype), lengths) for key in keys}

    def _read_scattered(self, numbers: Indices, starts: list[int], sizes: list[int]) -> list[bytes]:
        places: dict[int, list[int]] = {}
        for place, number in enumerate(numbers.tolist()):
            places.setdefault(number, []).append(place)
        pieces = [b""] * len(starts)
        for number, mine in places.items():
            ranges = [starts[place] for place in mine], [sizes[place] for place in mine]
            for place, piece in zip(mine, self._files[number].read_ranges(*ranges), strict=True):
                pieces[place] = piece
        return pieces
