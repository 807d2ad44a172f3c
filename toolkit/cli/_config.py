"""`toolkit check`, `show` and `diff`."""

import typer

app = typer.Typer()
