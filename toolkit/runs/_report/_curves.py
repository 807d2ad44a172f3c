"""A run's metrics as curves of bounded size, and its spikes, read in one pass."""

import array
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit.runs._store._metrics import TIME, parse_row
from toolkit.runs._store._spikes import Spike, find_spikes

# Two rows: steps, and values.
Points = NDArray[np.float64]

_CHUNK_BYTES = 1 << 20


class Point(NamedTuple):
    step: int
    value: float


class Curve:
    """One metric. However many points are added, every spike is among those that it keeps.

    Attributes:
        points: In the order of their steps.
        broken: How many values were not finite.
        spikes: The largest first; only the training loss has any.
    """

    last: Point

    def __init__(self, max_stretches: int) -> None:
        self._max_stretches = max_stretches
        self.points: Points = np.empty((2, 0))
        self.broken = 0
        self.spikes: list[Spike] = []
        self.first_broken: Point | None = None

    def add(self, points: Points) -> None:
        self.last = point_at(points, -1)
        broken = np.flatnonzero(~np.isfinite(points[1]))
        self.broken += len(broken)
        if self.first_broken is None and len(broken):
            self.first_broken = point_at(points, broken[0])
        joined = np.concatenate([self.points, points], axis=1)
        self.points = _thinned(joined[:, joined[0].argsort(kind="stable")], self._max_stretches)

    @property
    def finite(self) -> Points:
        return self.points[:, np.isfinite(self.points[1])]


def point_at(points: Points, index: int | np.integer[Any]) -> Point:
    return Point(int(points[0, index]), float(points[1, index]))


def extremes(points: Points) -> tuple[Point, Point]:
    """Return the lowest and the highest of finite points; of equal ones, the first."""
    return point_at(points, points[1].argmin()), point_at(points, points[1].argmax())


def read_curves(path: Path, max_stretches: int, loss: str | None) -> dict[str, Curve]:
    """Only the metric `loss` is held whole, for as long as it takes to find its spikes."""
    curves: dict[str, Curve] = defaultdict(lambda: Curve(max_stretches))
    steps, values = array.array("d"), array.array("d")
    for name, points in _pieces(path):
        curves[name].add(points)
        if name == loss:
            steps.frombytes(points[0].tobytes())
            values.frombytes(points[1].tobytes())
    if loss and steps:
        curves[loss].spikes = find_spikes(loss, steps, values)
    return dict(curves)


def read_columns(path: Path) -> dict[str, Points]:
    """Return every value of each metric, in the order in which they were logged."""
    pieces = defaultdict(list)
    for name, points in _pieces(path):
        pieces[name].append(points)
    return {name: np.concatenate(own, axis=1) for name, own in pieces.items()}


def _pieces(path: Path) -> Iterator[tuple[str, Points]]:
    if path.exists():
        with path.open("rb") as file:
            while text := file.read(_CHUNK_BYTES) + file.readline():
                yield from _columns(text).items()


def _columns(text: bytes) -> dict[str, Points]:
    try:
        return dict(_transposed(json.loads(b"[%b]" % text.rstrip().replace(b"\n", b","))))
    except (ValueError, TypeError):  # A line is cut. One by one takes several times as long.
        return dict(_transposed(list(filter(None, map(parse_row, text.splitlines())))))


def _transposed(rows: list[dict[str, Any]]) -> Iterator[tuple[str, Points]]:
    """Rows may have any names. No loop over them is in Python, where it would take most time."""
    numbers = defaultdict[str, int](count(1).__next__, step=0)
    owners = np.fromiter(map(numbers.__getitem__, chain.from_iterable(rows)), np.int32)
    values = np.fromiter(chain.from_iterable(map(dict.values, rows)), np.float64, len(owners))
    row_of = np.arange(len(rows)).repeat(np.fromiter(map(len, rows), np.intp, len(rows)))
    groups = np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=1).cumsum())
    steps = np.zeros(len(rows))
    steps[row_of[groups[0]]] = values[groups[0]]
    for name, group in zip(numbers, groups, strict=False):
        if name not in ("step", TIME):
            yield name, np.stack([steps[row_of[group]], values[group]])


def _thinned(points: Points, max_stretches: int) -> Points:
    """Keep both ends, and of each stretch the lowest, the highest and a point that is not finite.

    A stretch is a power of two of steps, so thinning again later loses nothing more.
    """
    steps, values = points
    if len(steps) <= 2 * max_stretches:
        return points
    width = 1 << int((steps[-1] - steps[0]) // max_stretches).bit_length()
    starts = np.flatnonzero(np.diff(steps // width, prepend=-np.inf))
    sizes = np.diff(starts, append=len(steps))
    is_broken = ~np.isfinite(values)
    finite = np.where(is_broken, np.nan, values)
    kept = [np.array([0, len(steps) - 1])]
    for is_wanted in (
        finite == np.fmin.reduceat(finite, starts).repeat(sizes),
        finite == np.fmax.reduceat(finite, starts).repeat(sizes),
        is_broken,
    ):
        wanted = np.append(np.flatnonzero(is_wanted), len(steps) - 1)
        kept.append(wanted[wanted.searchsorted(starts)])
    return points[:, np.unique(np.concatenate(kept))]
