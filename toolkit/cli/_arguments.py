"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG",
        help="A .py file (FILE.py:NAME calls another function than config), a .yaml, .json, "
        ".toml, .txt or .pb file, or a run's folder.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as model.dim=128."),
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
