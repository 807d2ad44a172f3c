"""`toolkit data`."""

import typer

app = typer.Typer(help="Look at, validate, measure or convert a dataset.", no_args_is_help=True)
