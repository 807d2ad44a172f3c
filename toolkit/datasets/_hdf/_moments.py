"""Mean and variance in one pass."""

import numpy as np

from toolkit.datasets._base._spec import Array

# Merging costs a dozen NumPy calls, so short sequences are merged many at a time.
_VALUES_PER_MERGE = 1 << 16


class Moments:
    """Running statistics of frames, in float64.

    Each block is centred on its own mean and then merged (Chan, Golub and LeVeque). Summing
    squares instead would lose every digit of a variance that is small beside the mean.
    """

    def __init__(self) -> None:
        self.count = 0
        self.frame_shape: tuple[int, ...] | None = None
        self._merged = 0
        self._mean: Array = np.zeros(())
        self._squared_deviations: Array = np.zeros(())
        self._waiting: list[Array] = []

    def add(self, frames: Array) -> None:
        """Take in frames, along axis 0."""
        if len(frames):
            self._waiting.append(frames.astype(np.float64))
            self.count += len(frames)
            self.frame_shape = frames.shape[1:]
            if (self.count - self._merged) * (frames.size // len(frames)) >= _VALUES_PER_MERGE:
                self._merge()

    @property
    def mean(self) -> Array:
        self._merge()
        return np.asarray(self._mean)

    @property
    def variance(self) -> Array:
        """The mean squared deviation, over all frames."""
        self._merge()
        return np.asarray(self._squared_deviations / self.count)

    def _merge(self) -> None:
        if not self._waiting:
            return
        block = np.concatenate(self._waiting)
        self._waiting.clear()
        mean = block.mean(axis=0)
        shift, share = mean - self._mean, len(block) / self.count
        self._squared_deviations = (
            self._squared_deviations
            + np.square(block - mean).sum(axis=0)
            + np.square(shift) * (self._merged * share)
        )
        self._mean = self._mean + shift * share
        self._merged = self.count
