"""How two runs differ, beside their settings: in what went into them, and where they part.

Each comparison is a function in `_COMPARISONS`. What one cannot compare, it says.
"""

import contextlib
import difflib
import functools
import itertools
import os
import re
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit import ToolkitError
from toolkit.datasets._api import BatchAddress, differing_rows, sample_size
from toolkit.params._api import told_apart
from toolkit.runs._participants._provenance import has_sources, kept_sources
from toolkit.runs._report._curves import Points, read_columns
from toolkit.runs._report._summary import RunSummary
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._inputs import MOST_FILES, LoaderData, read_batches, read_data
from toolkit.runs._store._metrics import format_number
from toolkit.runs._store._positions import describe_batch, read_steps
from toolkit.runs._store._spikes import words_in

_SEED_SETTING = re.compile(r"(random_?|manual_?|rng_?)?seed", re.IGNORECASE)
_LONG_SEED = 2**32  # The one that PyTorch starts with is longer.
# Metrics that tell of the machine, and so differ in any two runs.
_OF_THE_MACHINE = re.compile(
    r"(run|wall)?time(stamp)?|sec(ond)?s?|ms|dt|duration|elapsed|eta|speed|throughput|fps|mfu"
    r"|mem(ory)?"
)
_MOST_NAMES = 4


class RunDifference(NamedTuple):
    """`a` or `b` is None where that run lacks the thing. `step` is where the runs part."""

    kind: str
    key: str
    a: str | None
    b: str | None
    step: int | None = None


class Uncompared(NamedTuple):
    kind: str
    text: str


Findings = Iterator[RunDifference | Uncompared]


class KeptSource(NamedTuple):
    """`digests` has each version that ran, and `copy` is of the last."""

    digests: tuple[str, ...]
    copy: Path


class Inputs:
    """What went into a run. Each part is read when it is first needed."""

    def __init__(self, summary: RunSummary) -> None:
        self.summary, self.folder, self.record = summary, summary.folder, summary.record
        self.data = read_data(self.folder)

    @functools.cached_property
    def seed_setting(self) -> str | None:
        """The key of the program's own seed. Deep in a config, one is only a part's."""
        keys = [
            key
            for key, setting in self.summary.settings.items()
            if _SEED_SETTING.fullmatch(key if self.record.config else key.rpartition(".")[2])
            and setting.text != "None"
        ]
        return min(keys, key=len, default=None)

    @functools.cached_property
    def seed(self) -> str | None:
        """None for an unchanged program that is not known to set one."""
        if self.seed_setting and not self.record.seed_given:
            return self.summary.settings[self.seed_setting].text
        own = self.data.torch_seed
        if own is not None and own < _LONG_SEED and not self.record.seed_given:
            return str(own)
        return None if self.record.observed else str(self.record.seed)

    @functools.cached_property
    def code(self) -> dict[str, KeptSource]:
        """By their paths from the program's own file, so that two checkouts compare."""
        files: dict[str, KeptSource] = {}
        for attempt in self._attempts:
            kept = kept_sources(self.folder, self.record, attempt)
            for entry, copy in kept:
                name = os.path.relpath(entry.path, os.path.dirname(kept[0][0].path))
                earlier = files[name].digests if name in files else ()
                files[name] = KeptSource(tuple(dict.fromkeys([*earlier, entry.digest])), copy)
        return files

    @property
    def lists_code(self) -> bool:
        return all(has_sources(self.folder, attempt) for attempt in self._attempts)

    @functools.cached_property
    def loaders(self) -> dict[str, LoaderData]:
        """An older run knows its data only through its checkpoints."""
        if not self.folder.data.exists():
            with contextlib.suppress(ToolkitError, OSError):
                checkpoint = latest_checkpoint(self.folder)
                return {
                    name: LoaderData.of(state, state.get("content", {}).get("stored", {}))
                    for name, state in (checkpoint.state["loaders"] if checkpoint else {}).items()
                }
        return self.data.loaders

    @property
    def facts(self) -> dict[str, str | None]:
        """What else makes it another experiment."""
        attempts = [self.record.attempts[number - 1] for number in self._attempts]
        skipped = sorted(tag for tags in self.record.skipped.values() for tag in tags)
        changes = [
            f"at step {attempt.step}: {change}"
            for attempt in attempts[1:]
            for change in attempt.changes
        ]
        return {
            "ranks": ", ".join(dict.fromkeys(str(attempt.world_size) for attempt in attempts)),
            "skipped": shlex.join(skipped) or None,
            "changed at a resume": "; ".join(changes) or None,
        }

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """Those that its command has set or its program has read, as `$NAME`."""
        given = self.record.observed.variables if self.record.observed else {}
        read = {
            name: " then ".join("(not set)" if value is None else value or "''" for value in values)
            for name, values in self.data.variables.items()
        }
        return {f"${name}": t for name, t in (given | read).items() if name != "PYTHONHASHSEED"}

    @property
    def command(self) -> str | None:
        """A program's command line. That of a config tells nothing beside its settings."""
        if observed := self.record.observed:
            return shlex.join([os.path.basename(observed.words[0]), *observed.words[1:]])
        return shlex.join(["python", *self.record.command[1:]]) if self.record.script else None

    @property
    def _attempts(self) -> range:
        """Those whose steps count, from 1: one without a checkpoint has begun anew."""
        attempts = self.record.attempts
        starts = [number for number, one in enumerate(attempts, 1) if one.checkpoint is None]
        return range(max(starts, default=1), len(attempts) + 1)


def compare_runs(a: RunSummary, b: RunSummary) -> tuple[list[RunDifference], list[str]]:
    """Return the differences, and what could not be compared."""
    sides = Inputs(a), Inputs(b)
    found = [finding for compare in _COMPARISONS for finding in compare(*sides)]
    return (
        [one for one in found if isinstance(one, RunDifference)],
        list(dict.fromkeys(one.text for one in found if isinstance(one, Uncompared))),
    )


def why_not_alike(a: Inputs, b: Inputs, *, by_sample: bool) -> str | None:
    """Name something, beside settings and seed, that makes them two experiments."""
    comparisons = [_code, _files, _facts, *([_loaders] if by_sample else [])]
    comparisons += [] if a.lists_code and b.lists_code else [_commit]
    found = (one for compare in comparisons for one in compare(a, b))
    return next((f"{one.kind}: {one.key}" for one in found if isinstance(one, RunDifference)), None)


def doubts(a: Inputs, b: Inputs) -> Iterator[str]:
    """Yield what a reader of their mean should know."""
    if a.record.latest.versions != b.record.latest.versions:
        yield "their packages' versions differ"
    if any(isinstance(one, RunDifference) for one in _loaders(a, b)):
        yield "their data differs, as it does where the seed makes or splits it"
    if any(one.kind == "data" for one in _files(a, b)):
        yield "their data files may differ"
    if not all(side.lists_code and side.folder.data.exists() for side in (a, b)):
        yield "their code or data was not all recorded"
    elif not (a.data.files or any(loader.sample for loader in a.loaders.values())):
        yield "their data was not compared, for lack of a file or a loader's sample"


def _differing(
    kind: str, a: Mapping[str, str | None], b: Mapping[str, str | None]
) -> Iterator[RunDifference]:
    for key in {**a, **b}:
        if a.get(key) != b.get(key):
            shown = told_apart([a.get(key) or "", b.get(key) or ""])
            yield RunDifference(kind, key, shown[0] or None, shown[1] or None)


def _seed(a: Inputs, b: Inputs) -> Findings:
    own = a.data.torch_seed, b.data.torch_seed
    if a.seed != b.seed:
        if not all(side.seed_setting and not side.record.seed_given for side in (a, b)):
            yield RunDifference("seed", "seed", a.seed or "not set", b.seed or "not set")
    elif None not in own and own[0] != own[1]:
        texts = [f"{seed}{' (not set)' * ((seed or 0) >= _LONG_SEED)}" for seed in own]
        yield RunDifference("seed", "PyTorch's seed", texts[0], texts[1])
    elif a.seed is None:
        yield Uncompared("seed", "the seed, which only the program knows")


def _commit(a: Inputs, b: Inputs) -> Findings:
    def state(side: Inputs) -> dict[str, str | None]:
        git, file = side.record.latest.git, side.folder.git_diff
        changes = file.exists() and f"git.diff, checksum {zlib.crc32(file.read_bytes()):08x}"
        return {"commit": git.commit[:12] if git else None, "uncommitted changes": changes or None}

    return _differing("git", state(a), state(b))


def _code(a: Inputs, b: Inputs) -> Findings:
    for name in {**a.code, **b.code}:
        one, other = a.code.get(name), b.code.get(name)
        if one and other and one.digests != other.digests:
            yield RunDifference("code", name, *_describe_edit(one, other))
        elif not (one and other) and (b if one else a).lists_code:
            yield RunDifference("code", name, one and "used", other and "used")
    for side in (a, b):
        if not side.lists_code:
            yield Uncompared("code", f"the modules of {side.folder}, which it has not listed")


def _describe_edit(a: KeptSource, b: KeptSource) -> tuple[str, str]:
    """Show the first line that differs, if both runs have a copy."""
    with contextlib.suppress(OSError):
        old, new = (one.copy.read_text("utf-8", "replace").splitlines() for one in (a, b))
        edits = [
            e for e in difflib.SequenceMatcher(None, old, new).get_opcodes() if e[0] != "equal"
        ]
        if edits:
            _, start, end, new_start, new_end = edits[0]
            lines = ["".join(some[:1]).strip() for some in (old[start:end], new[new_start:new_end])]
            count = sum(max(edit[2] - edit[1], edit[4] - edit[3]) for edit in edits)
            more = f" (and {count - 1} more)" * (count > 1)
            first, second = (text or "-" for text in told_apart(lines))
            return f"line {start + 1}: {first}", f"line {new_start + 1}: {second}{more}"
    return " then ".join(a.digests), " then ".join(b.digests)


def _versions(a: Inputs, b: Inputs) -> Findings:
    return _differing("version", a.record.latest.versions, b.record.latest.versions)


def _facts(a: Inputs, b: Inputs) -> Findings:
    return _differing("setup", a.facts, b.facts)


def _surroundings(a: Inputs, b: Inputs) -> Findings:
    def facts(side: Inputs) -> dict[str, str | None]:
        return {**side.variables, "command": side.command, "host": side.record.latest.host}

    return _differing("setup", facts(a), facts(b))


def _files(a: Inputs, b: Inputs) -> Findings:
    files, others = a.data.files, b.data.files
    for name in (name for name in files if name in others):
        one, other = files[name], others[name]
        is_read_alike = (one.modified is None) == (other.modified is None)
        if one.digest is None or other.digest is None:
            yield Uncompared("secret", f"{name}, which holds a credential")
        elif one.size != other.size or (one.digest != other.digest and is_read_alike):
            texts = [f"{file.size:,} bytes, digest {file.digest:.8}" for file in (one, other)]
            yield RunDifference("data", name, texts[0], texts[1])
        elif one != other:
            yield Uncompared("data", f"most of {name}, which is large and may have been written to")
    if max(len(files), len(others)) >= MOST_FILES:
        yield Uncompared("limit", f"the files that were read after the first {len(files)}")
    elif lone := sorted(files.keys() ^ others.keys()):
        yield Uncompared("data", f"files that only one run read: {_some(lone)}")


def _loaders(a: Inputs, b: Inputs) -> Findings:
    for name in (name for name in a.loaders if name in b.loaders):
        one, other, key = a.loaders[name], b.loaders[name], f"loader {name!r}"
        size = min(sample_size(one.sample), sample_size(other.sample))
        if one.rows != other.rows and None not in (one.rows, other.rows):
            yield RunDifference("data", key, f"{one.rows:,} sequences", f"{other.rows:,} sequences")
        elif changed := differing_rows(one.sample, other.sample):
            count, keys = len({*itertools.chain(*changed.values())}), _some(map(repr, changed))
            yield RunDifference("data", key, f"a sample of {size}", f"{count} differ, in {keys}")
        elif size and one.sample.keys() != other.sample.keys():
            yield RunDifference(
                "data", key, f"keys {_some(one.sample)}", f"keys {_some(other.sample)}"
            )
        elif one.tags != other.tags and one.tags and other.tags:
            yield RunDifference("data", key, "its tags and lengths", "others")
        elif not (one.is_whole and other.is_whole):
            extent = f"beyond a sample of {size}" if size else "of which there is no sample"
            yield Uncompared("data", f"the data of the {key}, {extent}")
    if lone := sorted(a.loaders.keys() ^ b.loaders.keys()):
        yield Uncompared("data", f"loaders that only one run has noted: {_some(lone)}")
    for side in (a, b):
        if not side.folder.data.exists():
            yield Uncompared("data", f"the data files of {side.folder}, which it has not listed")
    if not any(side.loaders or side.data.files for side in (a, b)):
        yield Uncompared("data", "the data, since neither run has noted a file or a loader")


def _batches(a: Inputs, b: Inputs) -> Findings:
    batches, others = read_batches(a.folder), read_batches(b.folder)
    shared = [place for place in batches if place in others]
    if parted := next((place for place in shared if batches[place] != others[place]), None):
        loader, epoch, number = parted
        rows = ((step, at[:2]) for step, name, at in read_steps(a.folder) if name == loader)
        step = next((step for step, reached in rows if reached >= (epoch, number)), None)
        key = "part after the last row" if step is None else f"part at step {step}"
        where = describe_batch(loader, BatchAddress(epoch, number, 0, 1))
        yield RunDifference("batches", key, where, "other sequences, or another order", step)
    elif not shared:
        yield Uncompared("batches", "the batches, of which the runs have noted none in common")
    elif lone := len(batches) + len(others) - 2 * len(shared):
        yield Uncompared("batches", f"{lone:,} batches that only one run has noted")


def _metrics(a: Inputs, b: Inputs) -> Findings:
    columns, others = read_columns(a.folder.metrics), read_columns(b.folder.metrics)
    partings, unmatched = [], []
    for name in (name for name in columns if name in others):
        if any(map(_OF_THE_MACHINE.fullmatch, words_in(name))):
            continue
        one, other = _at_shared_steps(columns[name], others[name])
        apart = np.flatnonzero((one[1] != other[1]) & ~(np.isnan(one[1]) & np.isnan(other[1])))
        if len(apart):
            partings.append((int(one[0, apart[0]]), name, one[1, apart[0]], other[1, apart[0]]))
        elif not one.size:
            unmatched.append(name)
    if partings:
        step, name, *values = min(partings, key=lambda parting: parting[0])
        texts = [format_number(float(value)) for value in values]
        texts = [repr(float(value)) for value in values] if texts[0] == texts[1] else texts
        first, second = (f"{name}={text}" for text in texts)
        yield RunDifference("metrics", f"part at step {step}", first, second, step)
    if unmatched := unmatched + sorted(columns.keys() ^ others.keys()):
        yield Uncompared("metrics", f"metrics with no step in common: {_some(unmatched)}")


def _at_shared_steps(a: Points, b: Points) -> tuple[Points, Points]:
    count = min(a.shape[1], b.shape[1])
    if np.array_equal(a[0, :count], b[0, :count]):  # Then a step may have several rows.
        return a[:, :count], b[:, :count]
    _, in_a, in_b = np.intersect1d(a[0], b[0], return_indices=True)
    return a[:, in_a], b[:, in_b]


def _ends(a: Inputs, b: Inputs) -> Findings:
    def end(summary: RunSummary) -> dict[str, str | None]:
        return {"status": summary.status, "last step": str(summary.metrics.get("step", 0))}

    return _differing("end", end(a.summary), end(b.summary))


def _some(names: Iterable[str]) -> str:
    shown = sorted(names)
    more = f" and {len(shown) - _MOST_NAMES} more" if len(shown) > _MOST_NAMES else ""
    return ", ".join(shown[:_MOST_NAMES]) + more


_COMPARISONS: list[Callable[[Inputs, Inputs], Findings]] = [
    *(_seed, _commit, _code, _versions, _facts, _surroundings),
    *(_files, _loaders, _batches, _metrics, _ends),
]
