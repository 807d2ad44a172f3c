"""A run as one self-contained HTML page, with no script."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from toolkit.diagnostics._api import page, render_fragment
from toolkit.runs._report import _report
from toolkit.runs._report._report import Section
from toolkit.runs._report._summary import RunSummary
from toolkit.runs._store import _metrics

_WIDTH, _HEIGHT = 420, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 410, 10, 168
_MAX_POINTS = 700
_MAX_DOTS = 40

_STYLE = """
.run h2 { margin: 1.6em 0 .5em; font-size: 1.1em; }
.run .rows td { padding: .1em 1.5em .1em 0; vertical-align: top; overflow-wrap: anywhere;
  font-family: ui-monospace, monospace; font-size: .9em; }
.run .rows td:first-child { overflow-wrap: normal; }
.run .rows td:nth-child(3) { opacity: .65; }
.run .words { white-space: pre-wrap; overflow-wrap: anywhere; }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1em; }
.curves figure { margin: 0; }
.curves figcaption { overflow-wrap: anywhere; }
.curves text { fill: currentColor; font-size: 11px; opacity: .7; }
.curves .grid { stroke: currentColor; opacity: .15; }
.curves polyline { fill: none; stroke: #3b82f6; stroke-width: 1.4; stroke-linejoin: round; }
.curves circle { fill: #3b82f6; }
.curves .broken { stroke: #e5484d; stroke-dasharray: 3 3; }
"""


def render_page(summary: RunSummary) -> str:
    settings = [(key, s.text, s.where) for key, s in summary.settings.items()]
    body = [
        f"<h1>{escape(_report.title(summary))}</h1>",
        *map(_section, _report.failure(summary)),
        _curves(summary),
        *map(_section, _report.background(summary)),
        f"<details><summary>All settings</summary>{_table(settings)}</details>",
    ]
    return page(_report.title(summary), f'<div class="run">{"".join(body)}</div>', _STYLE)


def _section(section: Section) -> str:
    text = f'<pre class="words">{escape(section.text)}</pre>' if section.text else ""
    crash = render_fragment(section.report) if section.report else ""
    return f"<h2>{escape(section.title)}</h2>{_table(section.rows)}{text}{crash}"


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f'<table class="rows">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'


def _curves(summary: RunSummary) -> str:
    series: dict[str, list[tuple[float, float]]] = {}
    for row in _metrics.read_rows(summary.folder.metrics):
        step = row.pop("step", 0)
        for name, value in row.items():
            series.setdefault(name, []).append((step, value))
    figures = "".join(_figure(name, points) for name, points in series.items())
    return f'<h2>Metrics</h2><div class="curves">{figures}</div>' if figures else ""


def _figure(name: str, points: list[tuple[float, float]]) -> str:
    first, last = min(step for step, _ in points), max(step for step, _ in points)
    finite = _thinned([point for point in points if math.isfinite(point[1])])
    broken = [step for step, value in points if not math.isfinite(value)]
    low = min((value for _, value in finite), default=0.0)
    high = max((value for _, value in finite), default=0.0)

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * _share(step, first, last):.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM + (_TOP - _BOTTOM) * _share(value, low, high):.1f}"

    shapes = []
    for level in sorted({low, low / 2 + high / 2, high}):
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{_RIGHT}"/>')
        shapes.append(
            f'<text x="{_LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{level:.4g}</text>'
        )
    shapes.append(f'<text x="{_LEFT}" y="{_HEIGHT - 4}">step {first}</text>')
    shapes.append(f'<text x="{_RIGHT}" y="{_HEIGHT - 4}" text-anchor="end">{last}</text>')
    shapes.append(f'<polyline points="{" ".join(f"{x(s)},{y(v)}" for s, v in finite)}"/>')
    if len(finite) <= _MAX_DOTS:
        shapes += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5"/>' for s, v in finite]
    caption = f"<b>{escape(name)}</b> {_metrics.format_number(points[-1][1])}"
    if broken:
        shapes.append(f'<path class="broken" d="M{x(broken[0])} {_TOP}V{_BOTTOM}"/>')
        caption += f" ({len(broken)} not finite, the first at step {broken[0]})"
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{drawing}</figure>"


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keep each stretch's lowest and highest point, so that a single spike still shows."""
    if len(points) <= _MAX_POINTS:
        return points
    values = np.array([value for _, value in points], float)
    kept = set()
    for stretch in np.array_split(np.arange(len(points)), _MAX_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return [points[index] for index in sorted(kept)]
