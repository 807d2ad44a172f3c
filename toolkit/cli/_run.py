"""`toolkit run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from toolkit import params, runs


def run(
    config: Annotated[str, typer.Argument(help="The config file.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    dir: Annotated[Path | None, typer.Option(help="The run's folder.")] = None,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
) -> None:
    """Run an experiment."""
    tree = params.load(config, *overrides or ())
    try:
        with runs.start(tree, dir=dir, seed=seed) as started:
            print(f"Run folder: {started.dir}")
            tree.Instantiate()
    except Exception:
        sys.stderr.write((started.dir / "crash.txt").read_text())
        raise typer.Exit(1) from None
