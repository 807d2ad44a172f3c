"""The table of commands."""

import typer

from toolkit.cli import _config, _data, _registry, _report, _run
from toolkit.cli._output import bad_input_exits

app = typer.Typer(
    help="Run machine-learning experiments, and find out why they died.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(_run.app)
app.add_typer(_report.app)
app.add_typer(_config.app)
app.command()(_registry.registry)
app.add_typer(_data.app, name="data")


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    with bad_input_exits():
        app(prog_name="toolkit")
