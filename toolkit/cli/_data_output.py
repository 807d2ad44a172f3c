"""What `toolkit data` prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from toolkit.cli._output import print_table, say
from toolkit.datasets._api import Findings, Info, KeyStats, Lengths, LoaderInfo, Overlap

_BAR_WIDTH = 40
_MAX_FEATURES_SHOWN = 256
_MAX_OVERLAPS_SHOWN = 50


def sequences(count: int) -> str:
    return f"{count:,} sequence{'s' * (count != 1)}"


def print_info(info: Info, loader: LoaderInfo | None) -> None:
    title = info.kind if info.name == info.kind else f"{info.kind} {info.name!r}"
    counts = [] if info.sequences is None else [sequences(info.sequences)]
    if info.sequences_in_epoch is None:
        counts.append("a stream of unknown length")
    elif info.sequences_in_epoch != info.sequences:
        counts.append(f"{sequences(info.sequences_in_epoch)} in epoch 1")
    say(f"{title}: {', '.join(counts)}")
    if loader is not None:
        say(f"Loader: {_describe_loader(loader)}")
    say()
    rows = [
        [name, key.dtype, key.shape, key.num_classes or "", *_length_cells(key.lengths)]
        for name, key in info.keys.items()
    ]
    print_table(["key", "dtype", "shape", "classes", "frames", "min", "median", "max"], rows)
    _print_missing({name: key.missing for name, key in info.keys.items() if key.missing})
    if info.sampled:
        say(f"These figures are those of the first {sequences(info.sampled)}.")
    for name, key in info.keys.items():
        if key.lengths and key.lengths.minimum < key.lengths.maximum:
            say(f"\nLengths of {name!r}")
            _print_histogram(key.lengths)
    for example in info.examples:
        say(f"\nSequence {example.tag!r}")
        for name, text in example.keys.items():
            say(f"  {name}: {text}")


def _print_missing(counts: Mapping[str, int]) -> None:
    for key, count in counts.items():
        say(f"{key!r} has missing values in {sequences(count)}.")


def _describe_loader(loader: LoaderInfo) -> str:
    if loader.batches is None:
        return "the batches and the padding of a stream are unknown until it is read"
    by_key = ", ".join(f"{key} {share:.1%}" for key, share in loader.padding_share_by_key.items())
    details = f" ({by_key})" if len(loader.padding_share_by_key) > 1 else ""
    batches = f"{loader.batches:,} batch{'es' * (loader.batches != 1)}"
    return f"{batches} in epoch {loader.epoch}, {loader.padding_share:.1%} padding{details}"


def _length_cells(lengths: Lengths | None) -> list[object]:
    if lengths is None:
        return [""] * 4
    return [f"{lengths.total:,}", lengths.minimum, f"{lengths.median:.10g}", lengths.maximum]


def _print_histogram(lengths: Lengths) -> None:
    most, digits = max(one.count for one in lengths.histogram), len(str(lengths.maximum))
    for one in lengths.histogram:
        span = f"{one.shortest}-{one.longest}" if one.shortest < one.longest else str(one.longest)
        bar = "#" * -(-one.count * _BAR_WIDTH // most)
        say(f"  {span:>{2 * digits + 1}}  {one.count:>{len(f'{most:,}')},}  {bar}".rstrip())


def print_findings(by_dataset: Mapping[str, Findings], comparisons: Sequence[Overlap]) -> None:
    for number, (name, findings) in enumerate(by_dataset.items()):
        if len(by_dataset) > 1:
            say(f"{chr(10) * bool(number)}{name}:")
        _print_findings(findings)
    for one in comparisons:
        if not one.pairs:
            small = f", but for {sequences(one.by_chance)} small enough to repeat by chance"
            say(f"\n{one.held_out!r} is apart from {one.training!r}{small * bool(one.by_chance)}.")
            continue
        say(
            f"\n{len(one.pairs):,} of the {sequences(one.count)} of {one.held_out!r} "
            f"{'are' if len(one.pairs) > 1 else 'is'} also in the training data {one.training!r}:"
        )
        for tag, training_tag in one.pairs[:_MAX_OVERLAPS_SHOWN]:
            say(f"  {tag!r} is {training_tag!r} there")
        if len(one.pairs) > _MAX_OVERLAPS_SHOWN:
            say(f"  ... and {len(one.pairs) - _MAX_OVERLAPS_SHOWN:,} more; --json has all.")


def findings_as_json(
    by_dataset: Mapping[str, Findings], comparisons: Sequence[Overlap]
) -> dict[str, Any]:
    """Add them up. Where there are several, each problem also names its dataset."""
    total = Findings()
    problems = []
    for name, found in by_dataset.items():
        total.checked += found.checked
        total.bad += found.bad
        total.complete &= found.complete
        total.missing = dict(Counter(total.missing) + Counter(found.missing))
        place = {"dataset": name} if len(by_dataset) > 1 else {}
        problems += [place | asdict(problem) for problem in found.problems]
    overlaps = [
        {
            "dataset": one.held_out,
            "tag": tag,
            "training_dataset": one.training,
            "training_tag": twin,
        }
        for one in comparisons
        for tag, twin in one.pairs
    ]
    return {**asdict(total), "problems": problems, "overlaps": overlaps}


def _print_findings(findings: Findings) -> None:
    for one in findings.problems:
        places = {"sequence": one.tag, "key": one.key, "file": one.file}
        where = ", ".join(f"{word} {name!r}" for word, name in places.items() if name is not None)
        say(f"{where}: {one.problem}" if where else one.problem)
    _print_missing(findings.missing)
    checked = sequences(findings.checked)
    if not findings.complete:
        say(f"The check stopped after {checked}: the rest cannot be reached.")
    else:
        say(f"Checked {checked}: {f'{findings.bad:,} bad' if findings.bad else 'all are good'}.")


def print_stats(count: int, keys: Mapping[str, KeyStats]) -> None:
    say(f"{sequences(count)}{'' if keys else ', and no numbers to measure'}")
    for key, stats in keys.items():
        say(f"\n{key!r}: {stats.moments.count:,} frames")
        columns = stats.columns()
        table = np.stack([column.ravel() for column in columns.values()], axis=1)
        rows = [
            [feature, *(f"{value:.6g}" for value in row)]
            for feature, row in enumerate(table[:_MAX_FEATURES_SHOWN].tolist())
        ]
        print_table(["feature", *columns], rows)
        if len(table) > len(rows):
            say(f"... and {len(table) - len(rows):,} more features; --json has all.")
