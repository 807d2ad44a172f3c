"""Means and variances of every numeric key."""

from dataclasses import dataclass, field

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array
from toolkit.datasets._hdf._moments import Moments
from toolkit.datasets._inspection._selection import Selection, Tick


@dataclass
class KeyStats:
    """Each feature's statistics, over all frames of one key."""

    moments: Moments = field(default_factory=Moments)
    minimum: Array = field(default_factory=lambda: np.array(np.inf))
    maximum: Array = field(default_factory=lambda: np.array(-np.inf))

    def add(self, frames: Array) -> None:
        if len(frames):
            self.moments.add(frames)
            self.minimum = np.minimum(self.minimum, frames.min(axis=0))
            self.maximum = np.maximum(self.maximum, frames.max(axis=0))

    def columns(self) -> dict[str, Array]:
        mean, variance = self.moments.mean, self.moments.variance
        return {"mean": mean, "variance": variance, "min": self.minimum, "max": self.maximum}

    def as_dict(self) -> dict[str, object]:
        lists = {name: column.tolist() for name, column in self.columns().items()}
        return {"frames": self.moments.count, **lists}


def measure(selection: Selection, tick: Tick) -> tuple[int, dict[str, KeyStats]]:
    """Return the number of sequences, and the statistics of the keys that have frames."""
    spec = selection.dataset.spec
    stats = {key: KeyStats() for key in spec if spec[key].dtype.kind in "biuf"}
    count = 0
    for seq in selection.read(tick):
        count += 1
        for key, running in stats.items():
            if spec[key].dtype.kind == "f" and not np.isfinite(seq[key]).all():
                raise DataError(
                    "expected finite numbers, found NaN or infinity. `toolkit data check` lists "
                    "all such sequences.",
                    dataset=selection.dataset.name,
                    tag=seq.tag,
                    key=key,
                )
            running.add(seq[key] if spec[key].has_time else seq[key][None])
    return count, {key: one for key, one in stats.items() if one.moments.count}
