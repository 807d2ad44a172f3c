"""`toolkit check`, `show` and `diff`."""

from typing import Annotated

import typer

from toolkit import params
from toolkit.cli._arguments import Config, JsonFlag, Overrides
from toolkit.cli._output import console, print_json, print_table, printable

Compared = Annotated[str, typer.Argument(help="A config file, or a run's folder.")]


def check(config: Config, overrides: Overrides = None) -> None:
    """Report every fault of a config. Builds nothing."""
    from toolkit.params._inspection import check_file

    count = check_file(config, overrides or [])
    print(printable(f"{config}: OK, {count} settings"))


def show(
    config: Config,
    overrides: Overrides = None,
    origins: Annotated[bool, typer.Option("--origins", help="Where each value was set.")] = False,
    docs: Annotated[bool, typer.Option("--docs", help="Each setting's description.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a config. A * marks what differs from the defaults."""
    from rich.text import Text

    from toolkit.params._inspection import describe_settings

    rows = describe_settings(params.load(config, *overrides or ()), with_help=docs)
    if as_json:
        print_json([row._asdict() for row in rows])
        return
    lines = []
    for row in rows:
        line = Text().append("  " if row.is_default else "* ", "yellow")
        line.append(printable(row.key), "dim" if row.is_default else "bold cyan")
        line.append(" : ", "dim")
        line.append(printable(row.value), "dim" if row.is_default else "green")
        if origins:
            line.append(printable(f"  # {' <- '.join(row.origins[::-1])}"), "magenta")
        if row.help:
            line.append(printable(f"\n      {row.help}"), "italic")
        lines.append(line)
    console().print(Text("\n").join(lines), soft_wrap=True)


def diff(a: Compared, b: Compared, as_json: JsonFlag = False) -> None:
    """List the settings that differ between two configs or runs."""
    from toolkit.params._diff import diff

    differences = diff(a, b)
    if as_json:
        print_json([difference._asdict() for difference in differences])
    elif differences:
        print_table(["key", a, b], [[text or "(absent)" for text in row] for row in differences])
    else:
        print("No differences.")
