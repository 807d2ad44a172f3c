"""One metric of one or more runs, as HTML. Hovering and the switches need CSS alone, no script."""

import math
import re
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from toolkit.runs._report._curves import Curve, Point, extremes, point_at
from toolkit.runs._store._metrics import format_number
from toolkit.runs._store._spikes import words_in

_WIDTH, _HEIGHT = 520, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 500, 14, 226
_MAX_DOTS = 40
_MOST_SPIKES = 20
_TICKS = 5
_LOW_IS_GOOD = re.compile(r"loss(es)?|err(or)?s?|[wcp]er|ppl|perplexity|nll|r?mse|mae|fid|bp[bc]")
_HIGH_IS_GOOD = re.compile(
    r"acc(uracy)?\d*|top\d+|f\d(score)?|au(ro|pr)?c|m?ap\d*|recall|precision|m?iou|dice|mcc|r2"
    r"|bleu|rouge[l12]?|meteor|chrf|psnr|ssim|ndcg|mrr|pearson|spearman|rewards?|win|success"
)
# With these, a name is about a loss or a reward, but is not one: `loss_scale`, `reward_std`.
_NEITHER = re.compile(r"scale|weight|std|var|coef|time|norm|grad|count|steps?|neg(ative)?|rejected")

STYLE = """
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 26rem), 1fr));
  gap: 2em; }
.charts figure { margin: 0; min-width: 0; }
.charts figcaption { display: flex; justify-content: space-between; gap: 1em;
  overflow-wrap: anywhere; }
.charts label { color: var(--muted); white-space: nowrap; cursor: pointer; }
.plot { position: relative; }
.plot svg { display: block; }
.plot text { fill: var(--muted); font-size: 11px; }
.plot .grid { stroke: var(--line); }
.plot polyline { fill: none; stroke: var(--run); stroke-width: 1.4; stroke-linejoin: round;
  stroke-linecap: round; stroke-opacity: .85; }
.plot circle { fill: var(--run); }
.plot .spike { fill: none; stroke: var(--error); stroke-width: 1.5; }
.plot .resume path { stroke: var(--run); stroke-dasharray: 1 3; }
.plot .resume text { fill: var(--run); }
.plot .nan path { stroke: var(--error); stroke-dasharray: 4 3; }
.plot .nan text { fill: var(--error); }
.plot .log, figure:has(:checked) .linear { display: none; }
figure:has(:checked) .plot .log { display: inline; }
.at { position: absolute; top: 0; bottom: 0; }
.at:hover { background: #8883; }
.at > div { display: none; position: absolute; top: 100%; left: 0; z-index: 1; padding: .3em .6em;
  border: 1px solid var(--line); border-radius: 4px; background: var(--panel); font-size: 12px;
  white-space: nowrap; pointer-events: none; }
.at.late > div { left: auto; right: 0; }
.at:hover > div { display: block; }
.at p { margin: .15em 0; }
.chip { display: inline-block; min-width: 1.5em; border-radius: 3px; background: var(--run);
  color: #fff; font-size: 11px; text-align: center; }
.values { width: 100%; font-size: 13px; border-collapse: collapse; }
.values th { color: var(--muted); font-weight: normal; }
.values th, .values td { padding: 0 .8em 0 0; text-align: left; vertical-align: top; }
.values .name { overflow-wrap: anywhere; }
.values small { color: var(--muted); }
.broken { color: var(--error); }
"""


class Axis(NamedTuple):
    """Puts the numbers from `low` to `high` at the coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def place(self, numbers: ArrayLike) -> NDArray[np.float64]:
        # Halves, because the difference of two large numbers may be too large for a float.
        scaled = np.log10 if self.is_log else lambda number: np.divide(number, 2)
        low, high = scaled(self.low), scaled(self.high)
        offsets = scaled(np.asarray(numbers, np.float64)) - low
        shares = offsets / (high - low) if high > low else offsets + 0.5
        return np.asarray(self.start + (self.end - self.start) * shares)

    def ticks(self, *, whole: bool = False) -> list[float]:
        """Return a few round numbers."""
        low, high = self.low, self.high
        if self.is_log and high > 10 * low:
            powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
            if len(powers) > 2:
                return [10.0**power for power in powers[:: math.ceil(len(powers) / _TICKS)]]
            near = (f"{k}e{p}" for p in (powers.start - 1, *powers) for k in (1, 2, 5))
            return [number for number in map(float, near) if low <= number <= high]
        least = max(high / _TICKS - low / _TICKS, float(whole))
        if low == high or least < 1e-300:
            return [low]
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)] or [low]


class Series(NamedTuple):
    """One run's part of a chart. `label` is HTML, and empty if the page has only this run."""

    number: int
    label: str
    curve: Curve
    resumes: Sequence[int]


def render_chart(name: str, lines: Sequence[Series], columns: int) -> str:
    """`columns` is the most places at which hovering gives values."""
    steps = np.unique(np.concatenate([line.curve.points[0] for line in lines]))
    values = np.concatenate([line.curve.finite[1] for line in lines])
    x = Axis(float(steps[0]), float(steps[-1]), _LEFT, _RIGHT)
    shapes = [*_step_labels(x), *(mark for line in lines for mark in _marks(line, x))]
    switch = ""
    if len(values):
        shapes.append(_drawing(lines, x, Axis(*_range(values), _BOTTOM, _TOP)))
    if len(positive := values[values > 0]):
        shapes.append(_drawing(lines, x, Axis(*_range(positive), _BOTTOM, _TOP, is_log=True)))
        omits = " (values above 0)" if len(positive) < len(values) else ""
        switch = f'<label><input type="checkbox"> log scale{omits}</label>'
    centers = steps if len(steps) <= columns else np.linspace(x.low, x.high, columns)
    return (
        f"<figure><figcaption><b>{escape(name)}</b>{switch}</figcaption>"
        f'<div class="plot"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(name)}">{"".join(shapes)}</svg>'
        f"{''.join(_hover_columns(lines, x, centers))}</div>{_values(name, lines)}</figure>"
    )


def chip(number: int) -> str:
    return f'<b class="chip">{number}</b> '


def _range(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _step_labels(x: Axis) -> Iterator[str]:
    yield f'<text x="0" y="{_HEIGHT - 6}">step</text>'
    for step in x.ticks(whole=True):
        where = f'x="{x.place(step):.1f}" y="{_HEIGHT - 6}"'
        yield f'<text {where} text-anchor="middle">{step:.0f}</text>'


def _marks(line: Series, x: Axis) -> Iterator[str]:
    marks = [("resume", step, "resumed", _TOP + 12) for step in line.resumes]
    if broken := line.curve.first_broken:
        words = f"{_spelt(broken.value)} in {line.number}" if line.label else _spelt(broken.value)
        marks.append(("nan", broken.step, words, _TOP - 4))
    for kind, step, words, height in marks:
        if x.low <= step <= x.high:
            left = f"{x.place(step):.1f}"
            yield (
                f'<g class="r{line.number} {kind}"><path d="M{left} {_TOP}V{_BOTTOM}"/>'
                f'<text x="{left}" y="{height}" dx="-2" text-anchor="end">{words}</text></g>'
            )


def _drawing(lines: Sequence[Series], x: Axis, y: Axis) -> str:
    shapes = []
    ticks = y.ticks()
    for level, label in zip(y.place(ticks), _tick_labels(ticks), strict=True):
        shapes.append(
            f'<path class="grid" d="M{_LEFT} {level:.1f}H{_RIGHT}"/>'
            f'<text x="{_LEFT - 6}" y="{level:.1f}" dy="4" text-anchor="end">{label}</text>'
        )
    shapes += [f'<g class="r{line.number}">{"".join(_strokes(line, x, y))}</g>' for line in lines]
    return f'<g class="{"log" if y.is_log else "linear"}">{"".join(shapes)}</g>'


def _strokes(line: Series, x: Axis, y: Axis) -> Iterator[str]:
    """A value that the axis has no place for leaves a gap."""
    steps, values = line.curve.points
    shown = np.flatnonzero(np.isfinite(values) & ((values > 0) | (not y.is_log)))
    for piece in np.split(shown, np.flatnonzero(np.diff(shown) > 1) + 1) if len(shown) else ():
        lefts, tops = x.place(steps[piece]).tolist(), y.place(values[piece]).tolist()
        spots = list(zip(lefts, tops, strict=True))
        yield f'<polyline points="{" ".join(f"{a:.1f},{b:.1f}" for a, b in spots)}"/>'
        if len(steps) <= _MAX_DOTS or len(spots) == 1:
            yield from (f'<circle cx="{a:.1f}" cy="{b:.1f}" r="2.2"/>' for a, b in spots)
    for spike in line.curve.spikes[:_MOST_SPIKES]:
        if spike.value > 0 or not y.is_log:
            spot = f'cx="{x.place(spike.step):.1f}" cy="{y.place(spike.value):.1f}"'
            yield f'<circle class="spike" {spot} r="5"/>'


def _hover_columns(lines: Sequence[Series], x: Axis, centers: np.ndarray) -> Iterator[str]:
    borders = (centers[:-1] + centers[1:]) / 2
    edges = np.array([_LEFT - 8, *x.place(borders), _RIGHT + 8]) * 100 / _WIDTH
    points = [line.curve.points for line in lines]
    parts = [np.split(own, own[0].searchsorted(borders), axis=1) for own in points]
    for left, right, *nearby in zip(edges[:-1], edges[1:], *parts, strict=True):
        texts = "".join(
            f'<p class="r{line.number}">{chip(line.number) if line.label else ""}{_near(own)}</p>'
            for line, own in zip(lines, nearby, strict=True)
            if own.size
        )
        if texts:
            yield (
                f'<div class="at{" late" if left > 50 else ""}" '
                f'style="left:{left:.2f}%;width:{right - left:.2f}%"><div>{texts}</div></div>'
            )


def _near(points: np.ndarray) -> str:
    """Give values that were logged, never means: the lowest, the highest, and one not finite."""
    is_finite = np.isfinite(points[1])
    shown = list(dict.fromkeys(extremes(points[:, is_finite]))) if is_finite.any() else []
    if not is_finite.all():
        shown.append(point_at(points, is_finite.argmin()))
    return ", ".join(f"{_spelt(value)} at step {step}" for step, value in sorted(shown))


def is_high_good(name: str) -> bool | None:
    """Return None where a metric's name does not tell which end is the best."""
    words = words_in(name)
    words += re.findall(r"[a-z\d]+", name.lower())  # As for `mIoU`.
    low, high, neither = (
        any(map(pattern.fullmatch, words)) for pattern in (_LOW_IS_GOOD, _HIGH_IS_GOOD, _NEITHER)
    )
    # Both are in `top1_error` and `dice_loss`.
    return None if neither or not (low or high) else not low


def _values(name: str, lines: Sequence[Series]) -> str:
    best = is_high_good(name)
    ends = [extremes(line.curve.finite) if line.curve.finite.size else None for line in lines]
    reached = [end[best].value for end in ends if end] if best is not None else []
    record = (max if best else min)(reached) if len(reached) > 1 else None
    titles = [f"best ({t})" if i == best else t for i, t in enumerate(("lowest", "highest"))]
    headers = ["run"] * bool(lines[0].label) + ["last", *titles]
    rows = [f"<tr>{''.join(f'<th>{header}</th>' for header in headers)}</tr>"]
    for line, end in zip(lines, ends, strict=True):
        cells = [f'<td class="name">{line.label}</td>'] * bool(line.label)
        cells.append(_cell(line.curve.last))
        cells += [_cell(p, i == best and p.value == record) for i, p in enumerate(end or ())]
        rows.append(f'<tr class="r{line.number}">{"".join(cells)}</tr>')
        if broken := line.curve.first_broken:
            note = f"{line.curve.broken} not finite, the first at step {broken.step}"
            rows.append(f'<tr class="r{line.number} broken"><td colspan="4">{note}</td></tr>')
        if spikes := line.curve.spikes[:_MOST_SPIKES]:
            steps = ", ".join(map(str, sorted(spike.step for spike in spikes)))
            note = f"{'spikes at steps' if len(spikes) > 1 else 'a spike at step'} {steps}"
            rows.append(f'<tr class="r{line.number} broken"><td colspan="4">{note}</td></tr>')
    return f'<table class="values">{"".join(rows)}</table>'


def _cell(point: Point, is_record: bool = False) -> str:
    value = f"<b>{_spelt(point.value)}</b>" if is_record else _spelt(point.value)
    return f"<td>{value} <small>at&nbsp;{point.step}</small></td>"


def _spelt(value: float) -> str:
    if value.is_integer() and abs(value) < 1e12:  # A count, such as of tokens.
        return str(int(value))
    return format_number(value).replace("nan", "NaN")


def _tick_labels(ticks: list[float]) -> list[str]:
    """Use as few digits as tell the ticks apart and state them truly."""
    gap = min(np.diff(ticks), default=abs(ticks[0]))
    for digits in range(4, 17):
        labels = [f"{tick:.{digits}g}" for tick in ticks]
        if all(abs(float(a) - b) <= gap / 100 for a, b in zip(labels, ticks, strict=True)):
            break
    return labels
