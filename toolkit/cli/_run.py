"""`toolkit run` and `resume`."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from toolkit._errors import ToolkitValueError
from toolkit.cli._arguments import (
    Config,
    Overrides,
    RunArgument,
    Seed,
    Stall,
    StopOnNan,
    Trackers,
)
from toolkit.cli._output import say


def run(
    context: typer.Context,
    config: Config,
    overrides: Overrides = None,
    dir: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", help="The run's folder; by default a new one in runs/."
        ),
    ] = None,
    seed: Seed = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on if DIR holds a run, as a requeued job should.")
    ] = False,
    stall: Stall = None,
    stop_on_nan: StopOnNan = None,
    trackers: Trackers = None,
) -> None:
    """Run an experiment: a config, or after -- the command of any training program.

    A config exits 0 when it is done, 1 after a crash, and 2 if it is bad, before anything is built.
    A command, as in `toolkit run -- python train.py`, exits as it does alone.
    """
    from toolkit.runs._api import RunRequest, run_command, run_config

    if resume and dir is None:
        raise ToolkitValueError("--resume needs --dir, the folder in which to look for the run.")
    request = RunRequest(dir, seed, resume, tuple(trackers or ()), stall, stop_on_nan)
    if context.meta["after --"] == (words := [config, *(overrides or ())]):
        run_command(words, request)
    raise typer.Exit(run_config(config, replace(request, overrides=tuple(words[1:]))))


def resume(
    run: RunArgument,
    overrides: Overrides = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="TAG", help="Leave this sequence out from now on. Repeatable."),
    ] = None,
    skip_from: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Leave out the tags in this file, one to a line."),
    ] = None,
    before: Annotated[
        int | None,
        typer.Option(metavar="STEP", min=0, help="Go on from a checkpoint before this step."),
    ] = None,
    inexact: Annotated[
        bool, typer.Option("--inexact", help="Go on though the steps do not come again alike.")
    ] = False,
    stall: Stall = None,
    stop_on_nan: StopOnNan = None,
    trackers: Trackers = None,
) -> None:
    """Go on with a run from its last checkpoint, or from its start if it has none.

    The values come from the run's saved config, and the code from today's files; only what could
    not be saved, such as a lambda, comes from the config file again. The run of a command starts
    that again, with any words after -- added to it. A secret from the command line must be given
    again. The folder may have been moved or copied. A refused resume exits with 2, and leaves the
    folder as it was.

    Another seed or other data is refused. Data is compared by a sample: up to 1,024 rows or eight
    blocks from all over, within two seconds; of your own dataset or a stream, the epoch's first
    rows. Random augmentation, a path's folder, the last digits of floats and a repaired row are no
    change. To go on with edited data, resume once with TOOLKIT_ACCEPT_CHANGED_DATA=1; with another
    number of rows, give the Loader a new name. A skipped tag that names a place, such as seq-2, is
    no longer skipped if other content takes that place.

    If settings, versions and ranks are unchanged, the first five steps that are taken again must
    have the same batches, rates and losses: within 0.01% on the same CPU, and 2% elsewhere. After
    an edit of your code, a difference is only told.
    """
    from toolkit.runs._api import RunFolder, RunRequest, resume_run

    request = RunRequest(
        trackers=tuple(trackers or ()),
        stall=stall,
        stop_on_nan=stop_on_nan,
        inexact=inexact,
        overrides=(*(overrides or ()),),
    )
    folder, plan = RunFolder.existing(run), None
    tags = [*(skip or ()), *(_tags_in(skip_from) if skip_from else ())]
    if tags or before is not None:
        from toolkit.replay._api import plan_skipping

        tell = functools.partial(say, stderr=True)
        plan = functools.partial(plan_skipping, folder, tags, before, request.overrides, tell)
    raise typer.Exit(resume_run(folder, request, plan))


def _tags_in(file: Path) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ToolkitValueError(f"Cannot read the tags in {file} as UTF-8 text: {error}") from None
    if not (tags := [line.strip() for line in lines if line.strip()]):
        raise ToolkitValueError(f"{file} has no tags. It needs one to a line.")
    return tags
