"""The `window` option: each frame of `data` together with its neighbours."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Seq, Spec
from toolkit.datasets._core._rows import Rows, Stream
from toolkit.datasets._core._views import View


class Window:
    """Stacks `size` frames, zero-padded at both ends. An even size grows by one, as RETURNN's."""

    def __init__(self, size: int, dataset: str) -> None:
        self.size = size | 1
        self._dataset = dataset

    def spec(self, source: Mapping[str, Spec]) -> Mapping[str, Spec]:
        if self.size == 1:
            return source
        match source.get("data"):
            case Spec(dtype=dtype, shape=(None, int(dim)), num_classes=None) if dtype.kind != "O":
                return {**source, "data": Spec(dtype, (None, dim * self.size))}
            case found:
                raise DataError(
                    f"window={self.size} needs features of shape (None, dim), but found "
                    f"{found or f'only the keys {list(source)}'}. Leave the option out.",
                    dataset=self._dataset,
                    key="data",
                )

    def rows(self, source: Rows) -> Rows:
        return source if self.size == 1 else _WindowedRows(source, self)

    def epoch(self, source: Rows | Stream) -> Rows | Stream:
        if isinstance(source, Rows):
            return self.rows(source)
        if self.size == 1:
            return source
        return Stream(self.spec(source.spec), functools.partial(self._open, source), source.count)

    def apply(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        frames = arrays["data"]
        padded = np.pad(frames, [(self.size // 2, self.size // 2), (0, 0)])
        shifted = [padded[at : at + len(frames)] for at in range(self.size)]
        return {**arrays, "data": np.concatenate(shifted, axis=1)}

    def _open(self, source: Stream) -> Iterator[tuple[Seq, float | None]]:
        return ((Seq(seq.tag, self.apply(seq)), done) for seq, done in source.open())


class _WindowedRows(View):
    def __init__(self, source: Rows, window: Window) -> None:
        super().__init__(source, window.spec(source.spec))
        self._window = window

    def read(self, index: int) -> dict[str, Array]:
        return self._window.apply(self.source.read(index))
