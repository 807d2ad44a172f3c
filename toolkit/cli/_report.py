"""`toolkit runs`, `report` and `diff`."""

import atexit
import contextlib
import gc
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolkit import ToolkitError
from toolkit._errors import ToolkitFileNotFoundError
from toolkit._logging import log
from toolkit._run_record import RECORD_NAME
from toolkit.cli._arguments import JsonFlag, RunArgument
from toolkit.cli._output import console, print_json, print_table, printable, say
from toolkit.cli._pages import write_page

if TYPE_CHECKING:
    from toolkit.runs._api import RunTable

Compared = Annotated[str, typer.Argument(help="A config file, or a run's folder.")]

_COLUMNS_OF_A_PIPE = 160
_MOST_LONE_PACKAGES = 5


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The modules and the ranks' reports are no garbage, but take long to search."""
    gc.disable()
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.enable()


def runs(
    dirs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DIR]...", help="Where to look; by default runs/."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write one self-contained page, with curves overlaid."),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="METRIC",
            help="Put the best last value first: the highest if the name says so, as accuracy "
            "does, and else the lowest.",
        ),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order round.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List runs, with the settings that differ between them, and means over seeds.

    A mean is of the last values of finished runs with the same settings, code, data files, ranks
    and skips. Of two with one seed, the later counts. A program's own setting `seed` is a seed too,
    and settings such as `out_dir` may differ.

    A + counts what the terminal has no room for; --json has it all. Last values come from the last
    2 MB of a run's rows, and the page reads every row.
    """
    from toolkit.runs._api import RUNS, RunTable, find_runs, render_comparison, summarize

    if missing := next((dir for dir in dirs or () if not dir.is_dir()), None):
        raise ToolkitFileNotFoundError(f"There is no folder {str(missing)!r}.")
    dirs, summaries = dirs or [RUNS], []
    root = Path() if dirs[1:] else dirs[0]
    for folder in {one.path: one for dir in dirs for one in find_runs(dir)}.values():
        try:
            summaries.append(summarize(folder))
        except (ToolkitError, OSError) as error:
            log.warning("skipping %s", printable(f"{folder}: {error}"))
    table = RunTable(summaries, root, sort=sort, reverse=reverse)
    if html is not None:
        write_page(html, render_comparison(table), as_json)
    if html is None or as_json:
        print_runs(table, as_json=as_json)


def print_runs(table: "RunTable", *, as_json: bool) -> None:
    if as_json:
        print_json(table.as_json())
    elif table.entries:
        print(table.as_text(shutil.get_terminal_size((_COLUMNS_OF_A_PIPE, 0)).columns))
    else:
        print(f"No runs in {printable(table.root)}.")


@_without_collections()
def report(
    run: RunArgument,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write one self-contained page, with metric curves."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a run was, how far and how fast it came, and how it failed.

    Steps a second are those of the last rows. The wait for data is that of the last attempt, after
    its first step, on the rank that waited most. It is unknown if a thread fetches the batches.

    A spike is a training loss that the curve's own noise does not explain, beside the median of the
    15 rows before it. It is a rise of a fifth or more (in the first 15 rows, to ten times the
    level), or after 30 rows a sudden fall of 60% to below any level so far. Changes below 2% of the
    first loss, or of 2 if that is less, do not count. A lasting jump counts once. Jumps that come
    in every epoch are no noise, however short the epochs. The loss is the metric `loss`, or one
    such as `train/loss` or `nll`. Log each step's own: a running mean hides spikes.

    A running run is asked for each rank's step and stack through its folder, from any machine that
    may write there. The answers get 10 s, or 1 s with more than 64 ranks.
    """
    from toolkit.diagnostics._api import print_report
    from toolkit.runs import _api

    summary = _api.summarize(_api.RunFolder.existing(run))
    if html is not None:
        write_page(html, _api.render_page(summary), as_json)
        if not as_json:
            return
    live = _api.look_at(summary) if summary.status == "running" else None
    if as_json:
        print_json(_api.as_json(summary, live))
        return
    out = console()
    out.print(printable(_api.title(summary)), style="bold", soft_wrap=True)
    for section in _api.sections(summary, live):
        out.print(f"\n{section.title}", style="bold cyan")
        if section.report is not None:
            print_report(section.report, sys.stdout)
        else:
            print(textwrap.indent(printable(section.text or _aligned(section.rows)), "  "))


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    # Not a rich table: that would break a command to paste over several lines.
    widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def diff(a: Compared, b: Compared, as_json: JsonFlag = False) -> None:
    """List the settings that differ between two configs or runs.

    For two runs, also the seed, commit, code by file, versions and data, and the first step at
    which their batches or metrics part. Standard error names what could not be compared.

    Data is the first 100 files that Python opened to read during the run, and up to 1,024 rows of
    each loader. A file that a script read before runs.start counts if a setting such as data_file
    names it. Hidden files are left out. Of one above 64 MB, or past 256 MB in all, only some blocks
    are compared. Batches are rank 0's, by their tags. Timings and memory figures do not count.
    """
    from toolkit.params._api import diff

    settings, unsaved = diff(a, b)
    rows = [difference._asdict() for difference in settings]
    why = f"Not compared, since their values cannot be saved: {', '.join(unsaved)}"
    uncompared = [why] if unsaved else []
    if all(Path(path, RECORD_NAME).is_file() for path in (a, b)):
        from toolkit.runs._api import RunFolder, compare_runs, summarize

        others, unknown = compare_runs(summarize(RunFolder(a)), summarize(RunFolder(b)))
        rows += [difference._asdict() for difference in others]
        uncompared += [f"Not compared: {text}." for text in unknown]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(["key", a, b], _difference_rows(rows))
    else:
        print("No differences in what can be compared." if uncompared else "No differences.")
    sys.stdout.flush()
    for text in uncompared:
        say(text, stderr=True)


def _difference_rows(differences: Sequence[dict[str, Any]]) -> Iterator[list[str]]:
    """Another environment has hundreds of packages more or fewer, so those share a row."""
    lone = [d for d in differences if d.get("kind") == "version" and None in (d["a"], d["b"])]
    for one in differences:
        if one not in lone or len(lone) <= _MOST_LONE_PACKAGES:
            is_named = one.get("kind") in ("code", "version", "data", "batches", "metrics")
            key = f"{one['kind']} {one['key']}" if is_named else one["key"]
            yield [key, one["a"] or "(absent)", one["b"] or "(absent)"]
        elif one is lone[0]:
            counts = (sum(other[side] is not None for other in lone) for side in "ab")
            yield ["packages that the other lacks", *map(str, counts)]
