"""`toolkit run`, `resume`, `replay` and `sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from toolkit._errors import ToolkitValueError
from toolkit.cli._arguments import Config, JsonFlag, Overrides, RunArgument
from toolkit.cli._output import printable
from toolkit.cli._report import print_runs

Seed = Annotated[int, typer.Option(metavar="N", help="Seeds random, NumPy and PyTorch.")]
TensorBoard = Annotated[
    bool, typer.Option("--tensorboard", help="Also write the metrics for TensorBoard.")
]


def run(
    config: Config,
    overrides: Overrides = None,
    dir: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", help="The run's folder; by default a new one in runs/."
        ),
    ] = None,
    seed: Seed = 0,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on if DIR holds a run, as a requeued job should.")
    ] = False,
    tensorboard: TensorBoard = False,
) -> None:
    """Run an experiment.

    Exits 0 when it is done, 1 after a crash, and 2 for a bad config, before anything is built.
    """
    from toolkit.runs._api import Request, run_config

    request = Request(dir, seed, resume, tensorboard, overrides=tuple(overrides or ()))
    raise typer.Exit(run_config(config, request))


def resume(run: RunArgument, overrides: Overrides = None) -> None:
    """Go on with a run from its last checkpoint.

    The values come from the run's saved config, and the code from today's files.
    """
    from toolkit.runs._api import RunFolder, resume_run

    raise typer.Exit(resume_run(RunFolder.existing(run), overrides or ()))


def replay(
    run: RunArgument,
    last: Annotated[
        int, typer.Option(metavar="N", min=1, help="Replay the last N batches up to the crash.")
    ] = 1,
    isolate: Annotated[
        bool,
        typer.Option("--isolate", help="Find the guilty sequences; the last line has their tags."),
    ] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at the failure.")] = False,
) -> None:
    """Run only the batch that crashed.

    Exits 1 if it crashes again and 0 if not. The run's folder is not changed.
    """
    from toolkit.runs._api import RunFolder, _replay

    crashed = _replay.replay(RunFolder.existing(run), _say, last=last, isolate=isolate, pdb=pdb)
    raise typer.Exit(int(crashed))


def sweep(
    config: Config,
    values: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=A,B...",
            help="Values to combine. Commas inside brackets or quotes do not split.",
        ),
    ],
    dir: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Holds the runs; by default a new one in runs/."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs at once; by default 1 here, and all on Slurm."),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a Slurm job array.")] = False,
    minutes: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=3, help="Slurm's time limit, 60 by default. A job then is requeued."
        ),
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="An sbatch option, such as gres=gpu:1. Repeatable."
        ),
    ] = None,
    seed: Seed = 0,
    tensorboard: TensorBoard = False,
    as_json: JsonFlag = False,
) -> None:
    """Run every combination of some values.

    All combinations are checked first. Exits 0 if every run is done, and 1 if not.
    """
    import functools

    from toolkit.runs._api import _sweep, summarize

    if (minutes or sbatch) and not slurm:
        raise ToolkitValueError("--minutes and --sbatch need --slurm.")
    say = functools.partial(_say, stderr=True)
    options = ["--seed", str(seed), *(["--tensorboard"] if tensorboard else [])]
    root, members = _sweep.plan_sweep(config, values, dir, options)
    say(f"{len(members)} runs in {root}")
    if slurm:
        _sweep.run_on_slurm(root, members, jobs, sbatch or (), minutes or 60, say)
    else:
        _sweep.run_locally(root, members, jobs or 1, say)
    summaries = [summarize(member.folder) for member in members if member.folder.holds_run()]
    print_runs(summaries, root, as_json=as_json)
    raise typer.Exit(int(sum(summary.status == "done" for summary in summaries) < len(members)))


def _say(message: str, *, stderr: bool = False) -> None:
    typer.echo(printable(message), err=stderr)
