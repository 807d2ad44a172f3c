"""`toolkit sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from toolkit._errors import ToolkitValueError
from toolkit.cli._arguments import Config, JsonFlag, Stall, StopOnNan, Trackers
from toolkit.cli._output import say
from toolkit.cli._report import print_runs
from toolkit.cli._settings import complete_key


def sweep(
    config: Config,
    values: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=A,B]...",
            help="Values to combine. Commas inside brackets or quotes do not split.",
            autocompletion=complete_key,
        ),
    ] = None,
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
    seed: Annotated[
        list[str] | None,
        typer.Option(metavar="N,M", help="Run each combination with each seed; 0 by default."),
    ] = None,
    stall: Stall = None,
    stop_on_nan: StopOnNan = None,
    trackers: Trackers = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every combination of some values, with each seed.

    All combinations are checked first; there may be 1,000 runs. Exits 0 if every run is done, and
    1 if not. Each job reads the config file when it starts, so leave that alone while jobs wait.

    With the --dir of an earlier sweep, its finished runs stay, unfinished ones go on, and new
    values or seeds are added. The config must still give the earlier runs' settings.

    On Slurm, a job that is preempted or within 90 s of its time limit gets 70 s to stop, and is
    requeued. One that scancel ends is not. An --sbatch option wins over ours.

    Secrets reach the jobs through the environment, which Slurm keeps in its private state.
    submitit's logs are in the sweep's .submitit/ folder. A path with % is reached through a link in
    ~/.cache/toolkit/sweeps/, which all nodes must see.
    """
    from toolkit.runs._api import (
        RunRequest,
        RunTable,
        find_runs,
        plan_sweep,
        run_locally,
        run_on_slurm,
        summarize,
    )

    if (minutes or sbatch) and not slurm:
        raise ToolkitValueError("--minutes and --sbatch need --slurm.")
    request = RunRequest(dir, None, False, tuple(trackers or ()), stall, stop_on_nan)
    root, members = plan_sweep(config, values or (), seed or (), request)
    due = [member for member in members if member.status not in ("done", "running")]
    kept = f"; {len(members) - len(due)} more are there already" * (len(due) < len(members))
    say(f"{len(due)} runs in {root}{kept}", stderr=True)
    if due and slurm:
        run_on_slurm(root, due, jobs, sbatch or (), minutes or 60)
    elif due:
        run_locally(root, due, jobs or 1)
    print_runs(RunTable([*map(summarize, find_runs(root, depth=1))], root), as_json=as_json)
    raise typer.Exit(int(any(member.status != "done" for member in members)))
