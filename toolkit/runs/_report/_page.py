"""One run, or several, as one self-contained HTML page with no script."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from toolkit import ToolkitError
from toolkit.diagnostics._api import page, render_fragment
from toolkit.runs._report import _chart, _report
from toolkit.runs._report._curves import Curve, read_curves
from toolkit.runs._report._report import ReportPart
from toolkit.runs._report._summary import RunSummary
from toolkit.runs._report._table import (
    ListedRun,
    Pool,
    RunTable,
    cells,
    most_telling,
    seeds_of,
    values_of,
)
from toolkit.runs._store._checkpoints import read_checkpoint
from toolkit.runs._store._metrics import read_rows
from toolkit.runs._store._spikes import Spike, loss_metric

Curves = dict[str, Curve]

_MOST_METRICS, _MOST_SETTINGS = 3, 4
# No red, which marks a NaN.
_COLORS = ("#3b82f6", "#e08600", "#16a34a", "#a855f7", "#0891b2", "#db61a2", "#8a8f1c", "#a1724f")
_STYLE = """
.run > h1 { font-size: 1.5em; overflow-wrap: anywhere; }
.run > h2 { margin: 1.6em 0 .5em; font-size: 1.1em; }
.run .wide { overflow-x: auto; }
.run .rows td, .run .rows th { padding: .1em 1.5em .1em 0; vertical-align: top; text-align: left;
  overflow-wrap: anywhere; font-family: ui-monospace, monospace; font-size: .9em; }
.run .rows td:first-child, .run .wide td, .run .wide th { overflow-wrap: normal; }
.run .wide tr + tr { border-top: 1px solid var(--line); }
.run .wide table { border-collapse: collapse; }
.run .items span { display: inline-block; margin-right: .5em; overflow-wrap: anywhere; }
.run .items { min-width: 20em; }
.run .items summary { color: var(--muted); }
.run .wide .name { min-width: 14em; overflow-wrap: anywhere; }
.run .name small { display: block; color: var(--error); }
.run .rows label { cursor: pointer; }
.run > .rows td:nth-child(3), .run > details td:nth-child(3) { opacity: .65; }
.run .words { white-space: pre-wrap; overflow-wrap: anywhere; }
.run { padding-bottom: 4em; }
"""


def render_page(summary: RunSummary) -> str:
    settings = [(key, s.text, s.where) for key, s in summary.settings.items()]
    (curves,) = _read([summary])
    body = [
        *map(_section, _report.failure(summary, _spikes(curves))),
        _charts([summary], [curves], [""]),
        *map(_section, _report.background(summary)),
        f"<details><summary>All settings</summary>{_table(settings)}</details>",
    ]
    return _page(_report.title(summary), body, 1)


def render_comparison(table: RunTable) -> str:
    summaries = [entry.summary for entry in table.entries]
    labels = [_chart.chip(number) + escape(one.name) for number, one in enumerate(table.entries, 1)]
    curves = _read(summaries)
    body = [_overview(table, curves, labels), _means(table), _charts(summaries, curves, labels)]
    return _page(f"Runs in {table.root}/", body if summaries else ["<p>No runs.</p>"], len(labels))


def _page(title: str, body: Sequence[str], runs: int) -> str:
    rules = (
        f".r{number} {{ --run: {_COLORS[(number - 1) % len(_COLORS)]}; }}"
        f".run:has(#r{number}:not(:checked)) .charts .r{number} {{ display: none; }}\n"
        for number in range(1, runs + 1)
    )
    content = f'<div class="run"><h1>{escape(title)}</h1>{"".join(body)}</div>'
    return page(title, content, _STYLE + _chart.STYLE + "".join(rules))


def _section(section: ReportPart) -> str:
    text = f'<pre class="words">{escape(section.text)}</pre>' if section.text else ""
    crash = render_fragment(section.report) if section.report else ""
    return f"<h2>{escape(section.title)}</h2>{_table(section.rows)}{text}{crash}"


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    return f'<table class="rows">{"".join(f"<tr>{_cells(row)}</tr>" for row in rows)}</table>'


def _cells(texts: Sequence[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _overview(table: RunTable, curves: Sequence[Curves], labels: Sequence[str]) -> str:
    metrics, rows = _main_metrics(table), []
    for number, (entry, label) in enumerate(zip(table.entries, labels, strict=True), 1):
        switch = f'<label><input type="checkbox" id="r{number}" checked> {label}</label>'
        events = escape("; ".join(_events(entry.summary, _spikes(curves[number - 1]))))
        facts = _cells([_report.status_words(entry.summary), *cells(entry)[1:]])
        rows.append(
            f'<tr class="r{number}"><td class="name">{switch}<small>{events}</small></td>'
            f"{facts}{_values_and_settings(entry, metrics)}</tr>"
        )
    return _wide(["run", "status", "seed", "duration", *metrics, "settings"], rows)


def _means(table: RunTable) -> str:
    metrics = _main_metrics(table)
    chips = {
        entry: f'<span class="r{number}">{_chart.chip(number)}</span>'
        for number, entry in enumerate(table.entries, 1)
    }
    rows = [
        f"<tr><td>{''.join(chips[entry] for entry in pool.entries)}</td>"
        f"{_cells([seeds_of(pool)])}{_values_and_settings(pool, metrics)}</tr>"
        for pool in table.pools
    ]
    means = _wide(["runs", "seeds", *metrics, "settings"], rows) if rows else ""
    notes = "<br>".join(map(escape, table.notes()))
    title = "<h2>Mean ± standard deviation over seeds</h2>"
    return f"{title}{means}<p><small>{notes}</small></p>" if means or notes else ""


def _main_metrics(table: RunTable) -> list[str]:
    """These get a column. Each metric's last values also stand under its chart."""
    counts = Counter(name for entry in table.entries for name in entry.metrics)
    return sorted(counts, key=lambda name: (table.rank(name), -counts[name]))[:_MOST_METRICS]


def _wide(headers: Sequence[str], rows: Sequence[str]) -> str:
    head = f"<tr>{_cells(headers, 'th')}</tr>"
    return f'<div class="wide"><table class="rows">{head}{"".join(rows)}</table></div>'


def _values_and_settings(source: ListedRun | Pool, metrics: Sequence[str]) -> str:
    shown, values = most_telling(source.settings, _MOST_SETTINGS), values_of(source)
    settings = " ".join(f"<span>{escape(item.short)}</span>" for item in shown)
    if more := len(source.settings) - len(shown):
        whole = " ".join(f"<span>{escape(item.text)}</span>" for item in source.settings)
        settings += f"<details><summary>{more} more</summary>{whole}</details>"
    return f'{_cells([values.get(name, "") for name in metrics])}<td class="items">{settings}</td>'


def _events(summary: RunSummary, spikes: Sequence[Spike]) -> Iterator[str]:
    if steps := _resume_steps(summary):
        yield f"resumed at step {', '.join(map(str, steps))}"
    if nan := summary.nan:
        yield f"{nan.metric} is {nan.value} at step {nan.step}"
    if spikes:
        yield f"spike at step {spikes[0].step}"
    if summary.endings:
        yield summary.endings[0].headline


def _stretches(runs: int) -> int:
    """With many runs each gets less detail, so that a browser can still open the page."""
    return min(max(6000 // max(runs, 1), 50), 500)


def _read(summaries: Sequence[RunSummary]) -> list[Curves]:
    stretches = _stretches(len(summaries))
    return [read_curves(s.folder.metrics, stretches, loss_metric(s.metrics)) for s in summaries]


def _spikes(curves: Curves) -> list[Spike]:
    return [spike for curve in curves.values() for spike in curve.spikes]


def _charts(
    summaries: Sequence[RunSummary], curves: Sequence[Curves], labels: Sequence[str]
) -> str:
    lines: dict[str, list[_chart.Series]] = {}
    for number, (summary, label) in enumerate(zip(summaries, labels, strict=True), 1):
        resumes = _resume_steps(summary)
        for name, curve in curves[number - 1].items():
            lines.setdefault(name, []).append(_chart.Series(number, label, curve, resumes))
    columns = _stretches(len(summaries)) // 6
    charts = "".join(_chart.render_chart(name, own, columns) for name, own in lines.items())
    return f'<h2>Metrics</h2><div class="charts">{charts}</div>' if charts else ""


def _resume_steps(summary: RunSummary) -> list[int]:
    steps = (_resume_step(summary, index) for index in range(1, len(summary.record.attempts)))
    return sorted({step for step in steps if step is not None})


def _resume_step(summary: RunSummary, index: int) -> int | None:
    folder, attempt = summary.folder, summary.record.attempts[index]
    if attempt.step is not None or attempt.checkpoint is None:
        return attempt.step or 0
    # Version 1 did not record it. The checkpoint may be pruned, or replaced by one of its name.
    with contextlib.suppress(ToolkitError, OSError):
        checkpoint = read_checkpoint(folder.checkpoints / attempt.checkpoint)
        if checkpoint.time <= attempt.started:
            return checkpoint.step
    repeated = next(read_rows(folder.earlier / str(index) / folder.metrics.name), None)
    return int(repeated["step"]) - 1 if repeated else None
