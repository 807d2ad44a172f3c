"""Which metric is the training loss, and where it leaves its usual level.

Each value is compared with the median of those just before it. It is a spike if it lies further
from that than the curve's own noise can be expected to reach in a run of this length, and far
enough to matter. Medians over blocks of rows are judged alike, which finds a lasting jump that
hides in the noise, and a rise that takes some steps. Spikes so frequent that they would pass for
the noise are told from it by coming once in each epoch.
"""

import array
import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from toolkit import ToolkitError, __version__
from toolkit._chance import is_beyond_luck
from toolkit._run_record import read_json, write_json
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._metrics import format_number, losses_among

_Values = NDArray[np.float64]
_Marks = NDArray[np.bool_]

# With these words, a name is about the loss but is not its value: `loss_std`, `loss/grad_norm`.
_ABOUT_THE_LOSS = re.compile(
    r"lr|rate|acc(uracy)?|norm|grad(ient)?s?|std|var|max|count|tokens|ratio|scal(e|er|ing)|weights"
    r"|lambda|lossless|lossy|gloss\w*|val|valid(ation)?|dev|eval|test"
)
_OTHER_LOSSES = r"(train )?(bits per \w+|bp[bcd]|cross entropy|b?ce|mae|rmse|l1)( train)?"
_SMOOTHED = re.compile(r"epoch|avg|average|running|ema|smooth(ed)?")

_HISTORY = 15  # The rows whose median is the usual level.
_LEAST_ROWS = 12  # Fewer tell too little about the noise.
_LEAST_SCORE = 6.0  # In units of the noise.
_RECORD = 20  # So many times the highest value so far is a spike, whatever the noise.
_MOST_STEPS_OF_A_FALL = 100  # Between rows that are further apart, a fall is just learning.
# A long curve is searched in pieces. Their margins are wider than all windows together.
_PIECE, _MARGIN = 1 << 15, 256
_SHORTEST_EPOCH, _MOST_RECURRING = 5, 1000
BYTES_WORTH_A_NOTE = 10_000_000


@dataclass(frozen=True)
class Spike:
    """A loss at one step, beside what was usual just before.

    Attributes:
        first_step: Where the loss began to leave its level.
        step: Where it was furthest from it.
        value: The loss at `step`.
        level: The median before `first_step`.
        spread: The noise before `first_step`, as a standard deviation that ignores outliers.
    """

    metric: str
    first_step: int
    step: int
    value: float
    level: float
    spread: float

    @property
    def is_fall(self) -> bool:
        return self.value < self.level

    @property
    def size(self) -> float:
        """The distance from the level in spreads, each at least 1% of the level."""
        unit = max(self.spread, abs(self.level) / 100, abs(self.value) / 1e12)
        return abs(self.value - self.level) / unit if unit else 0.0

    def __str__(self) -> str:
        since = f", beginning at step {self.first_step}" if self.first_step != self.step else ""
        return (
            f"{self.metric} {'fell' if self.is_fall else 'rose'} from about {self.level:.3g} "
            f"to {format_number(self.value)} at step {self.step}{since}"
        )


def words_in(name: str) -> list[str]:
    """Split a metric's name, such as `train/lossScale`."""
    return re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def loss_metric(names: Iterable[str]) -> str | None:
    """Return the metric that is the training loss of each step, if there is one."""
    words = {name: words_in(name) for name in names}
    own_values = [n for n in words if not any(map(_ABOUT_THE_LOSS.fullmatch, words[n]))]
    losses = losses_among(own_values) or [
        name for name in own_values if re.fullmatch(_OTHER_LOSSES, " ".join(words[name]))
    ]

    def rank(name: str) -> tuple[bool, ...]:
        own = words[name]
        return any(map(_SMOOTHED.fullmatch, own)), own != ["loss"], "total" not in own

    return min(losses, key=rank, default=None)


def read_metric(path: Path, name: str, start: int = 0) -> tuple[NDArray[np.int64], _Values]:
    """Pick one metric's steps and values out, from a byte on. To parse rows is far slower."""
    key = re.escape(json.dumps(name).encode())
    row = re.compile(rb'\{"step": (-?\d++),[^\n]*? %b: "?+([-+.\deNaInfity]++)"?+[,}]' % key)
    steps, values = array.array("q"), array.array("d")
    with path.open("rb") as file:
        file.seek(start)
        while text := file.read(1 << 18) + file.readline():
            found = row.findall(text)
            steps.extend(map(int, map(itemgetter(0), found)))
            values.extend(map(float, map(itemgetter(1), found)))
    return np.asarray(steps), np.asarray(values)


def spikes_in(folder: RunFolder, metrics: Iterable[str]) -> list[Spike]:
    """Search a run's training loss. A long one takes seconds, so the result is kept."""
    path, note = folder.metrics, folder.state / "spikes.json"
    if (metric := loss_metric(metrics)) is None:
        return []
    status = path.stat()
    key = [__version__, metric, status.st_size, status.st_mtime_ns]
    with contextlib.suppress(OSError, ToolkitError):
        if (noted := read_json(note)).get("key") == key:
            return [Spike(*fields) for fields in noted["spikes"]]
    spikes = find_spikes(metric, *read_metric(path, metric))
    if status.st_size > BYTES_WORTH_A_NOTE:
        with contextlib.suppress(OSError):
            write_json(note, {"key": key, "spikes": [*map(astuple, spikes)]})
    return spikes


def spike_at(metric: str, steps: ArrayLike, values: ArrayLike, step: int) -> Spike | None:
    """Describe any step, however usual. None if it has no finite value, or is the only one."""
    curve = _Loss(metric, steps, values)
    rows = np.flatnonzero(curve.steps == step)
    if not len(rows) or len(curve.steps) < 2:
        return None
    # A step in the midst of a spike is compared with the time before that.
    for spike in find_spikes(metric, steps, values):
        if spike.first_step <= step <= spike.step:
            first = int((curve.steps == spike.first_step).argmax())
            break
    else:
        first = int(rows[0])
    distances = abs(curve.values[rows] - curve.usual(first)[0])
    return curve.describe(first, int(rows[distances.argmax()]))


def find_spikes(metric: str, steps: ArrayLike, values: ArrayLike) -> list[Spike]:
    """Return a loss's spikes, the largest first. Values that are not finite are left out."""
    curve = _Loss(metric, steps, values)
    if len(curve.values) < _LEAST_ROWS or not curve.values.any():
        return []
    kept: list[_Excursion] = []
    for found in sorted(curve.excursions(), key=lambda one: (one.first, one.width)):
        if not (kept and found.belongs_to(kept[-1])):
            kept.append(found)
    return sorted((curve.describe(one.first, one.peak) for one in kept), key=lambda s: -s.size)


class _Excursion(NamedTuple):
    """Rows away from the level: from `first`, until `end` or for longer than we looked."""

    width: int
    level: float
    value: float
    first: int
    peak: int
    end: int

    def belongs_to(self, earlier: "_Excursion") -> bool:
        """Tell whether this is the same event again, its aftermath, or the way back from it."""
        change, before = self.value - self.level, earlier.value - earlier.level
        if change * before < 0:
            has_lasted = earlier.end - earlier.first > _HISTORY // 2
            return has_lasted and abs(self.value - earlier.level) < abs(before)
        is_aftermath = self.width > 1 or abs(change) < abs(before) / 10
        return self.first < earlier.end + is_aftermath * 2 * _HISTORY * self.width


class _Loss:
    def __init__(self, metric: str, steps: ArrayLike, values: ArrayLike) -> None:
        is_finite = np.isfinite(values := np.asarray(values, np.float64))
        self.metric, self.steps, self.values = metric, np.asarray(steps), values
        if not (
            is_finite.all() and -1e290 < values.min(initial=0) <= values.max(initial=0) < 1e290
        ):
            # Differences of the largest floats would overflow.
            self.steps, self.values = self.steps[is_finite], values[is_finite].clip(-1e290, 1e290)

    def usual(self, row: int) -> tuple[float, float]:
        """Return the level and the spread before a row; near the start, those around it."""
        before = self.values[max(row - 4 * _HISTORY, 0) : row]
        level = np.median(before[-_HISTORY:] if row else self.values[1:4])
        if len(before) < 5:
            before = np.delete(self.values[:_HISTORY], row)
        # Differences leave out the trend. For normal noise, their median is 0.954 deviations.
        changes = abs(np.diff(before))
        return float(level), float(np.median(changes) / 0.954) if len(changes) else 0.0

    def describe(self, first: int, peak: int) -> Spike:
        first_step, step = int(self.steps[first]), int(self.steps[peak])
        return Spike(self.metric, first_step, step, float(self.values[peak]), *self.usual(first))

    def excursions(self) -> Iterator[_Excursion]:
        first = abs(self.values[:5])
        # What counts as near zero follows from where the loss began. A start far above that of a
        # cross-entropy only tells of a bad initialization.
        scale = min(float(max(first[0], np.median(first)) or abs(self.values).mean()), 2.0)
        is_signed = bool(np.mean(self.values < 0) > 0.01)
        for width in (1, 4, 16, 64):
            if len(self.values) < _LEAST_ROWS * width:
                break
            whole = len(self.values) // width * width
            values = _medians(self.values[:whole].reshape(-1, width)) if width > 1 else self.values
            levels = _medians_before(values, _HISTORY) if width > 1 else self._levels
            kind = _Kind(scale, is_signed, is_smoothed=width > 1, has_zeros=not values.all())
            rises = _beyond_noise(functools.partial(_rises, kind), values, levels)
            falls = np.zeros_like(rises)
            if width == 1 and not is_signed:
                # A loss near zero swings by many powers of ten, so that no height is beyond noise.
                highest = np.maximum.accumulate(values)[_HISTORY - 1 : -1]
                rises[_HISTORY:] |= values[_HISTORY:] > _RECORD * np.maximum(highest, scale)
            for at in np.flatnonzero(rises).tolist():
                rises[at] = not self._is_common(kind, width, at * width, levels[at], values[at])
            if width == 1:
                rises[_once_an_epoch(kind, values, levels)] = True
                # To come back from a spike is no fall, so the lowest level so far counts.
                lowest = np.minimum.accumulate(levels)
                falls = _beyond_noise(functools.partial(_falls, kind), values, lowest)
                falls[1:] &= np.diff(self.steps) <= _MOST_STEPS_OF_A_FALL
            for sign, marked in ((1, rises), (-1, falls)):
                for block in np.flatnonzero(marked & ~np.roll(marked, 1)).tolist():
                    yield self._follow(sign, width, block * width, levels[block], values[block])

    def _is_common(self, kind: "_Kind", width: int, row: int, level: float, value: float) -> bool:
        """Tell whether such a rise is that of a second kind of batch, as in a mixture of tasks."""
        if width > 4 and row:  # A lasting jump lifts the low values too.
            around = (
                self.values[max(row - _HISTORY * width, 0) : row],
                self.values[row:][: 2 * width],
            )
            before, after = (np.quantile(part, 0.2) for part in around)
            if after - before > (value - level) / 5:
                return False
        near = self.values[max(row - 500, 0) : row + 500]
        usual = np.append(self._levels[max(row - 500, 0) : row + 500], level)
        distances = _rises(kind._replace(has_zeros=False), np.append(near, value), usual).distances
        is_as_high = distances[:-1] > 0.7 * distances[-1]
        jumps = np.count_nonzero(is_as_high[1:] & ~is_as_high[:-1])
        return bool(jumps >= max(10, len(near) / 20))

    @functools.cached_property
    def _levels(self) -> _Values:
        return _medians_before(self.values, _HISTORY)

    def _follow(self, sign: int, width: int, row: int, level: float, value: float) -> _Excursion:
        """Find the rows around a marked block in which the loss stays away from its level."""
        start = max(row - _HISTORY * width, 1)
        away = sign * (self.values[start : row + 4 * _HISTORY * width] - level)
        inside = row - start + int(away[row - start :][:width].argmax())
        # Noise next to a spike is not its beginning: a trial would look at the wrong batch.
        distance = abs(value - level)
        margin = min(max(4 * self.usual(row)[1], abs(level) / 20, distance / 8), distance / 2)
        near = np.flatnonzero(away <= margin)
        first = int(near[near < inside].max(initial=-1)) + 1
        end = int(near[near > inside].min(initial=len(away)))
        # Of a lasting jump, the first row that is about as far out as any, not its noisiest.
        reach = away[first:end]
        is_lasting = np.median(reach) > 0.6 * reach.max() and len(reach) > _HISTORY
        peak = first + int((reach >= np.median(reach) - margin if is_lasting else reach).argmax())
        furthest = float(self.values[start + peak])
        return _Excursion(width, level, furthest, start + first, start + peak, start + end)


class _Kind(NamedTuple):
    scale: float
    is_signed: bool
    is_smoothed: bool
    has_zeros: bool


class _Departures(NamedTuple):
    """The rows whose distance from their level `matters`, and the curve that has their noise."""

    matters: _Marks
    values: _Values
    levels: _Values
    distances: _Values
    is_large: ArrayLike = False

    @property
    def jitter(self) -> _Values:
        changes = abs(np.diff(self.values, prepend=self.values[1]))
        return _quantile_around(changes, 0.5, ahead=64) / 0.954

    @property
    def noise(self) -> _Values:
        """Jitter and swing are 1 for normal noise. The swing is larger for a skewed curve."""
        above = self.values - self.levels
        swing = _quantile_around(above, 0.85, ahead=64)
        if np.any(self.is_large):  # A long rise must not pass for its own noise.
            swing = np.where(self.is_large, _quantile_around(above, 0.85, ahead=0), swing)
        return np.maximum(self.jitter, swing / 1.09).clip(abs(self.values).max() * 1e-15 + 1e-300)


def _rises(kind: _Kind, values: _Values, levels: _Values) -> _Departures:
    least = np.full(len(values), 0.5 if kind.is_smoothed else 0.2)
    least[:_HISTORY] = 9.0  # The first updates of a healthy run often overshoot.
    if kind.is_signed:
        matters = values - levels > least * np.maximum(abs(levels), kind.scale / 2)
        return _Departures(matters, values, levels, (values - levels) / 2)
    # A batch's loss has a long upper tail, and its logarithm has not.
    floor = kind.scale / 50
    distances = _log(values, floor) - _log(levels, floor)
    matters = distances > np.log1p(least)
    if kind.has_zeros:
        # A loss that is often 0, as a hinge's is, has no level to speak of. It must pass its start.
        matters &= (_quantile_around(values, 0.05, ahead=64) > 0) | (values > 2 * kind.scale)
    logs = _log(values, floor / 1e6), _log(levels, floor / 1e6)
    return _Departures(matters, *logs, distances, is_large=distances > math.log(8))


def _falls(kind: _Kind, values: _Values, levels: _Values) -> _Departures:
    """Training is meant to lower the loss, so a fall must be steep and take most of it."""
    levels = np.minimum(levels, _medians_before(values, 3))
    floor = kind.scale if kind.is_signed else kind.scale / 10
    matters = levels - values > 0.6 * np.maximum(abs(levels), floor)
    matters[: 2 * _HISTORY] = False
    if kind.is_signed or not matters.any():
        return _Departures(matters, -values, -levels, (levels - values) / 2)
    # Single rows of a noisy loss come near zero by chance, and many in a row do not.
    ahead = sliding_window_view(np.pad(values, (0, 7), constant_values=np.inf), 8)
    before = sliding_window_view(np.pad(values[:-1], (_HISTORY, 0), "edge"), _HISTORY)
    lowest = functools.reduce(np.minimum, before.T)
    lasts = matters & (functools.reduce(np.maximum, ahead.T) < lowest / 4)
    distances = np.where(lasts, np.inf, levels - values)
    return _Departures(lasts | (matters & (lowest > 0)), -values, -levels, distances)


def _beyond_noise(
    find: Callable[[_Values, _Values], _Departures], values: _Values, levels: _Values
) -> _Marks:
    """Mark the rows whose distance is more than noise may take a value above its level."""
    count = len(values)
    # From few rows, the noise itself is uncertain.
    least, marks = _LEAST_SCORE * (1 + 10 / count), np.zeros(count, np.bool_)

    def pieces() -> Iterator[tuple[int, slice, _Departures]]:
        for start in range(0, count, _PIECE):
            wide = slice(max(start - _MARGIN, 0), start + _PIECE + _MARGIN)
            own = slice(start - wide.start, start - wide.start + _PIECE)
            yield start, own, find(values[wide], levels[wide])

    if not any(
        one.matters[own].any() and (one.matters & (one.distances > one.jitter * least))[own].any()
        for _, own, one in pieces()
    ):
        return marks
    scores, suspects = np.empty(count), []
    for start, own, one in pieces():
        noise, distances = one.noise[own], one.distances[own]
        scores[start : start + _PIECE] = (one.values - one.levels)[own] / noise
        rows = np.flatnonzero(one.matters[own] & (distances > noise * least))
        suspects.append((start + rows, distances[rows], noise[rows]))
    # Extend the tail of the usual scores, as an exponential one, to what one run in 100 reaches.
    # The spikes themselves must not lengthen it: leave out the top, and what follows a high score.
    scores = scores[np.roll(scores < _LEAST_SCORE, 1)]
    scores.sort()
    low = high = 0.0
    if len(scores) > 3:
        low, high = np.quantile(scores[:-3], [0.75, 0.95], overwrite_input=True)
    reach = high + (high - low) * math.log(5 * count) / math.log(5)
    for rows, distances, noise in suspects:
        marks[rows] = distances > noise * max(reach, least)
    return marks


def _once_an_epoch(kind: _Kind, values: _Values, levels: _Values) -> NDArray[np.intp]:
    """Return the rows of brief jumps, if each epoch has as many as the others.

    Those of a long tail, or of a second kind of batch, fall into the epochs by chance.
    """
    found = _rises(kind, values[:_PIECE], levels[:_PIECE])
    distances = found.distances
    is_high = distances > np.maximum(3 * found.jitter, 0.2)
    is_high[_HISTORY:] &= found.matters[_HISTORY:]
    is_high &= distances > 2 * np.roll(distances, -1)  # A ramp is no jump.
    is_high |= np.roll(is_high, -1) & (distances > 0.8 * np.roll(distances, -1))
    if is_high.sum() < _SHORTEST_EPOCH:
        return np.empty(0, np.intp)
    rows = np.flatnonzero(is_high & (distances > np.median(distances[is_high]) / 2))
    rows = rows[:_MOST_RECURRING]
    gap = (rows[-1] - rows[0]) / (len(rows) - 1)
    odds = 50 if np.median(distances[rows]) > math.log(6) else 2000  # Small jumps need more proof.
    lengths = range(max(int(0.7 * gap), _SHORTEST_EPOCH), int(3.3 * gap) if 4 < gap < 50 else 0)
    for length in lengths:
        counts = np.bincount(rows // length)[rows[0] // length :]
        each = round(length / gap)
        chance = math.comb(length, each) * (1 / gap) ** each * (1 - 1 / gap) ** (length - each)
        share = float(np.mean(counts == each))
        if share >= 0.7 and is_beyond_luck(share, len(counts), chance, 1 / odds):
            return rows
    return np.empty(0, np.intp)


def _log(values: _Values, floor: float) -> _Values:
    return np.log(np.maximum(values, max(floor, 1e-300)))


def _medians(rows: _Values) -> _Values:
    """Of two middle values, take the upper. In pieces, because sorting copies each window."""
    medians, count = np.empty(len(rows)), _PIECE // rows.shape[1]
    for start in range(0, len(rows), count):
        medians[start : start + count] = np.sort(rows[start : start + count])[:, rows.shape[1] // 2]
    return medians


def _medians_before(values: _Values, count: int) -> _Values:
    return _medians(sliding_window_view(np.pad(values[:-1], (count, 0), "edge"), count))


def _quantile_around(values: _Values, share: float, *, ahead: int) -> _Values:
    """Return, for each value, a quantile of up to 128 that end `ahead` rows after it.

    Eight neighbours share one window.
    """
    ends = (np.arange(0, len(values), 8) + ahead).clip(8, len(values))
    windows = sliding_window_view(np.pad(values, (128, 0), constant_values=np.inf), 128)
    ranks = (share * (np.minimum(ends, 128) - 1)).astype(int)
    parts = np.array_split(np.arange(len(ends)), len(ends) // 500 + 1)
    found = [np.sort(windows[ends[part]])[np.arange(len(part)), ranks[part]] for part in parts]
    return np.concatenate(found).repeat(8)[: len(values)]
