"""A table of runs: what tells each from the others, and the mean and spread over seeds."""

import contextlib
import functools
import itertools
import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit._secrets import HIDDEN
from toolkit._suggest import did_you_mean
from toolkit.diagnostics._api import printable
from toolkit.params._api import told_apart
from toolkit.runs._report import _report
from toolkit.runs._report._chart import is_high_good
from toolkit.runs._report._differences import Inputs, doubts, why_not_alike
from toolkit.runs._report._summary import RunSummary, format_duration
from toolkit.runs._store._checkpoints import Score, read_checkpoint
from toolkit.runs._store._metrics import format_number, to_json_value

# Settings that only say where the results go, so each seed has its own.
_OUTPUT = re.compile(
    r"(.*\.)?(out|output|(out(put)?|save|log(ging)?|work|run|exp|results?|wandb)_?(dir|folder|name))"
)
_LEAST_ROOM_ON_ONE_LINE = 56  # For settings and metrics together.
_MOST_LEFT_OUT = _SEEDS_COMPARED = 8


class Item(NamedTuple):
    """A setting or a metric, as `key=value`. Where room is short, those of a low `rank` stay."""

    text: str
    short: str
    rank: int


@dataclass(eq=False)
class ListedRun:
    name: str
    inputs: Inputs
    settings: list[Item]

    @property
    def summary(self) -> RunSummary:
        return self.inputs.summary

    @functools.cached_property
    def best(self) -> Score | None:
        """That of the checkpoint which `keep_best` has kept."""
        with contextlib.suppress(ToolkitError, OSError):
            return read_checkpoint(self.summary.folder.checkpoints / "best").score
        return None

    @property
    def metrics(self) -> dict[str, float]:
        if self.best is None or self.best.value is None:
            return self.summary.metrics
        return {**self.summary.metrics, f"best_{self.best[0]}": self.best.value}


class Spread(NamedTuple):
    """`std` is the sample's standard deviation."""

    mean: float
    std: float


class Pool(NamedTuple):
    """Finished runs that differ in their seed alone, and the last metrics that all of them have."""

    entries: list[ListedRun]
    metrics: dict[str, Spread]
    doubts: list[str]

    @property
    def seeds(self) -> list[str]:
        return [entry.inputs.seed or "" for entry in self.entries]

    @property
    def settings(self) -> list[Item]:
        first, *others = self.entries
        return [item for item in first.settings if all(item in one.settings for one in others)]


class RunTable:
    """`left_out` says why a run is in no mean, though others with its settings have other seeds."""

    def __init__(
        self,
        summaries: Sequence[RunSummary],
        root: Path,
        *,
        sort: str | None = None,
        reverse: bool = False,
    ) -> None:
        self.root, self._sort = root, sort
        inputs = [Inputs(summary) for summary in summaries]
        self.entries = [
            ListedRun(_name(one.summary, root), one, settings)
            for one, settings in zip(inputs, _telling_settings(inputs), strict=True)
        ]
        self.pools: list[Pool] = []
        self.left_out: dict[ListedRun, str] = {}
        families = defaultdict(list)
        for entry in self.entries:
            families[_experiment(entry.inputs)].append(entry)
        for family in families.values():
            if len({_seeds(entry.inputs) for entry in family}) > 1:
                self._pool(family)
        if sort is None:
            self.entries = self.entries[::-1] if reverse else self.entries
        elif self.entries:
            self._sort_by(sort, reverse=reverse)

    def _pool(self, family: list[ListedRun]) -> None:
        self.left_out |= {e: e.summary.status for e in family if e.summary.status != "done"}
        done = [entry for entry in family if entry.summary.status == "done"]
        # A seed may make or split the data. Where two seeds had the same, it does not.
        by_seed = {_seeds(entry.inputs): entry.inputs for entry in done}
        pairs = itertools.combinations(list(by_seed.values())[:_SEEDS_COMPARED], 2)
        is_fixed = any(not why_not_alike(*pair, by_sample=True) for pair in pairs)

        def why_apart(one: ListedRun, other: ListedRun) -> str | None:
            return why_not_alike(one.inputs, other.inputs, by_sample=is_fixed)

        groups: list[list[ListedRun]] = []
        for entry in sorted(done, key=lambda one: -one.summary.record.latest.started):
            group = next((group for group in groups if not why_apart(group[0], entry)), None)
            if group is None:
                groups.append([entry])
            elif twin := next((e for e in group if _seeds(e.inputs) == _seeds(entry.inputs)), None):
                self.left_out[entry] = f"{twin.name} is a later run of its seed"
            else:
                group.append(entry)
        groups.sort(key=len, reverse=True)
        for first, *others in groups:
            main = groups[0][0]
            notes = [] if first is main else [f"{why_apart(main, first)} is not as in {main.name}"]
            if others:
                notes += [text for one in others for text in doubts(first.inputs, one.inputs)]
                entries = [entry for entry in family if entry is first or entry in others]
                self.pools.append(Pool(entries, _spreads(entries), list(dict.fromkeys(notes))))
            elif notes:
                self.left_out[first] = notes[0]

    def _sort_by(self, metric: str, *, reverse: bool) -> None:
        known = dict.fromkeys(name for entry in self.entries for name in entry.metrics)
        if metric not in known:
            raise ToolkitValueError(
                f"No run has the metric {metric!r} to sort by."
                + (did_you_mean(metric, known) or f" They have: {', '.join(known) or 'none'}.")
            )
        sign = -1 if bool(self._is_high_good(metric)) != reverse else 1

        def place(value: float) -> tuple[bool, float]:
            return (True, 0) if math.isnan(value) else (False, sign * value)

        self.entries.sort(key=lambda entry: place(entry.metrics.get(metric, math.nan)))
        self.pools.sort(key=lambda pool: place(pool.metrics.get(metric, (math.nan,))[0]))

    def _is_high_good(self, metric: str) -> bool | None:
        for score in filter(None, (entry.best for entry in self.entries)):
            if metric in (score[0], f"best_{score[0]}"):
                return score.mode == "max"
        return is_high_good(metric)

    def rank(self, metric: str) -> int:
        return [metric == self._sort, is_high_good(metric) is not None, True].index(True)

    def metrics(self, source: ListedRun | Pool) -> list[Item]:
        texts = {name: f"{name}={value}" for name, value in values_of(source).items()}
        return [Item(text, text, self.rank(name)) for name, text in texts.items()]

    def notes(self) -> Iterator[str]:
        if self._sort and self._is_high_good(self._sort) is None:
            yield f"Sorted by value, since the name {self._sort!r} does not tell which end is best."
        for doubt in dict.fromkeys(doubt for pool in self.pools for doubt in pool.doubts):
            names = [pool.entries[0].name for pool in self.pools if doubt in pool.doubts]
            whose = (
                "each mean"
                if len(names) == len(self.pools)
                else f"the mean with {', '.join(names)}"
            )
            yield f"The runs of {whose}: {doubt}."
        for entry, reason in list(self.left_out.items())[:_MOST_LEFT_OUT]:
            yield f"In no mean: {entry.name} ({reason})."
        if len(self.left_out) > _MOST_LEFT_OUT:
            yield f"In no mean: {len(self.left_out) - _MOST_LEFT_OUT} more."

    def as_json(self) -> list[dict[str, Any]]:
        means = {
            entry: {
                "runs": [str(one.summary.folder) for one in pool.entries],
                "mean": {name: to_json_value(one.mean) for name, one in pool.metrics.items()},
                "std": {name: to_json_value(one.std) for name, one in pool.metrics.items()},
                "notes": pool.doubts,
            }
            for pool in self.pools
            for entry in pool.entries
        }
        return [
            _report.as_json(entry.summary, with_spikes=False)
            | {"seed": _as_number(entry.inputs.seed), "over_seeds": means.get(entry)}
            for entry in self.entries
        ]

    def as_text(self, width: int) -> str:
        rows = [
            _Line([entry.name, *cells(entry)], entry.settings, self.metrics(entry))
            for entry in self.entries
        ]
        parts = [_fitted(["run", "status", "seed", "duration"], "last metrics", rows, width)]
        if means := [_Line([seeds_of(p)], p.settings, self.metrics(p)) for p in self.pools]:
            parts.append(_fitted(["seeds"], "mean ± standard deviation", means, width))
        if notes := "\n".join(map(printable, self.notes())):
            parts.append(notes)
        return "\n\n".join(parts)


def cells(entry: ListedRun) -> list[str]:
    """Return its status, seed and duration."""
    summary, nan = entry.summary, entry.summary.nan
    status = summary.status + (f" ({nan.value} at step {nan.step})" if nan else "")
    return [status, entry.inputs.seed or "-", format_duration(summary.seconds)]


def values_of(source: ListedRun | Pool) -> dict[str, str]:
    if isinstance(source, ListedRun):
        return {name: format_number(value) for name, value in source.metrics.items()}
    spreads = source.metrics.items()
    return {name: f"{mean:.5g}" + f"±{std:.2g}" * (std > 0) for name, (mean, std) in spreads}


def seeds_of(pool: Pool) -> str:
    seeds = ",".join(sorted(pool.seeds, key=lambda seed: (len(seed), seed)))
    return seeds if len(seeds) <= 16 else f"{len(pool.seeds)} seeds"


def most_telling(items: Sequence[Item], count: int) -> list[Item]:
    kept = sorted(items, key=lambda item: item.rank)[:count]
    return [item for item in items if item in kept]


def _name(summary: RunSummary, root: Path) -> str:
    relative = os.path.relpath(summary.folder.path, root)
    return summary.folder.path.name if relative == os.curdir else relative


def _as_number(seed: str | None) -> int | str | None:
    return int(seed) if seed and seed.isdecimal() else seed


def _seeds(run: Inputs) -> tuple[str | None, ...]:
    return run.seed, run.seed_setting and run.summary.settings[run.seed_setting].whole


def _experiment(run: Inputs) -> object:
    """Return what is the same for all of its seeds."""
    if run.seed is None or (run.record.config and not run.summary.settings):  # Or it is damaged.
        return run
    if HIDDEN in _settings(run).get("command", ""):  # That may be what sets it apart.
        return run
    own = str(run.record.dir or run.folder.path)
    settings = {
        key: text.replace(own, "")
        for key, text in _settings(run).items()
        if key != run.seed_setting and not _is_output(key, text)
    }
    return frozenset(settings.items())


def _settings(run: Inputs) -> dict[str, str]:
    """A program is known by its name, and without settings by its whole command."""
    settings = {key: setting.whole for key, setting in run.summary.settings.items()}
    if run.command and not settings:
        settings = {"command": run.command}
    elif run.record.script:
        settings = {"script": Path(run.record.script).name, **settings}
    return settings | {
        name: text
        for name, text in run.variables.items()
        if not ("SEED" in name.upper() or (name.endswith("TASK_ID") and text == run.seed))
    }


def _telling_settings(runs: Sequence[Inputs]) -> Iterator[list[Item]]:
    """Yield each run's settings that differ from another's.

    A key that another run lacks only for having another class is left out: the class says that.
    """
    settings = [_settings(run) for run in runs]
    scopes = [{key: _scope(key, own) for key in own} for own in settings]
    by_key: defaultdict[str, list[str]] = defaultdict(list)
    by_scope: defaultdict[object, list[str]] = defaultdict(list)
    members: Counter[object] = Counter({(): len(runs)})
    for own, scope in zip(settings, scopes, strict=True):
        for key, text in own.items():
            by_key[key].append(text)
            by_scope[scope[key], key].append(text)
            members[(*scope[key], (key, text))] += 1
    shown = {key: dict(zip(texts, told_apart(texts), strict=True)) for key, texts in by_key.items()}
    varying = {place for place, texts in by_scope.items() if len(set(texts)) > 1}
    for run, own, scope in zip(runs, settings, scopes, strict=True):
        items = []
        for key, text in own.items():
            is_in_all = len(by_scope[scope[key], key]) == members[scope[key]]
            is_seed = key == run.seed_setting and not run.record.seed_given
            if (len(shown[key]) > 1 or not is_in_all) and not is_seed:
                reasons = [_is_class(key), (scope[key], key) in varying, True]
                rank = len(reasons) if _is_output(key, text) else reasons.index(True)
                value = shown[key][text]
                brief = value.rpartition(".")[2] if key.rpartition(".")[2] == "cls" else value
                items.append(Item(f"{key}={value}", f"{_short_key(key, own)}={brief}", rank))
        yield items


def _is_output(key: str, text: str) -> bool:
    """A bare `output` may as well be a kind of layer, so its value must look like a place."""
    key = key[1:].lower() if key.startswith("$") else key
    is_bare = key.rpartition(".")[2] in ("out", "output")
    return bool(_OUTPUT.fullmatch(key) and (not is_bare or re.search(r"/|[a-z_-]\d|\.[a-z]", text)))


def _is_class(key: str) -> bool:
    return key in ("script", "cls") or key.endswith(".cls")


def _scope(key: str, settings: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """Return the classes of the nodes above it."""
    above = ["script", "cls", *(key[: dot.end()] + "cls" for dot in re.finditer(r"\.", key))]
    above = above[: above.index(key)] if key in above else above
    return tuple((name, settings[name]) for name in above if name in settings)


def _short_key(key: str, settings: dict[str, str]) -> str:
    """Return its shortest ending that no other key has."""
    key, others = key.removesuffix(".cls"), [f".{k.removesuffix('.cls')}" for k in settings]
    endings = [key[dot.end() :] for dot in re.finditer(r"\.", key)][::-1]
    return next((e for e in endings if sum(k.endswith(f".{e}") for k in others) == 1), key)


def _spreads(entries: Sequence[ListedRun]) -> dict[str, Spread]:
    rows = [entry.metrics for entry in entries]
    columns = {k: [row[k] for row in rows] for k in rows[0] if all(k in row for row in rows)}
    return {
        name: Spread(float(statistics.mean(values)), statistics.stdev(values))
        if all(map(math.isfinite, values))
        else Spread(sum(values), math.nan)
        for name, values in columns.items()
    }


# Fitting a terminal.


class _Line(NamedTuple):
    cells: list[str]
    settings: list[Item]
    metrics: list[Item]


def _fitted(headers: list[str], last_header: str, lines: Sequence[_Line], width: int) -> str:
    """Give each a line. Where that leaves too little room, its name and settings get their own."""
    rows = [headers, *([*map(printable, line.cells)] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = [[*map(str.ljust, row, widths)] for row in rows]

    def settings(room: int) -> list[str]:
        return ["settings", *(_within(line.settings, room) for line in lines)]

    def metrics(room: int) -> list[str]:
        return [last_header, *(_within(line.metrics, room) for line in lines)]

    room = width - sum(widths) - 2 * len(widths) - 2
    wanted = [max(map(len, column(10**6))) for column in (settings, metrics)]
    has_settings = any(line.settings for line in lines)
    if room >= min(sum(wanted), _LEAST_ROOM_ON_ONE_LINE // (1 if has_settings else 2)):
        middle = settings(max(room - wanted[1], room // 2))
        used = max(map(len, middle))
        columns = zip(padded, middle, metrics(room - used), strict=True)
        text = ["  ".join([*row, own.ljust(used), last]) for row, own, last in columns]
    else:
        lasts, text = metrics(width - sum(widths[1:]) - 2 * len(widths)), []
        rooms = [width - len(row[0]) - 2 for row in rows[1:]]
        owns = ["settings", *map(_within, (line.settings for line in lines), rooms)]
        for row, own, last in zip(padded, owns, lasts, strict=True):
            text += [f"{row[0].rstrip()}  {own}", "  ".join(["", *row[1:], last])]
    return "\n".join(line.rstrip() for line in text)


def _within(items: Sequence[Item], room: int) -> str:
    """Write as many as fit, and count the rest."""
    text = printable(" ".join(item.text for item in items))
    count = min(len(items), max(room // 4, 1))
    while len(text) > room and count:
        words = [item.short for item in most_telling(items, count)]
        rest = f" +{len(items) - count}" if count < len(items) else ""
        text, count = printable(" ".join(words)) + rest, count - 1
        if not count and len(text) > room:
            return f"{text[: room - len(rest) - 3]}...{rest}" if room > len(rest) + 6 else ""
    return text
