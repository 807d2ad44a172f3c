"""`toolkit check`, `show` and `registry`."""

import itertools
import os
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit import params
from toolkit.cli._arguments import Config, JsonFlag, Overrides
from toolkit.cli._output import console, print_json, printable, say

if TYPE_CHECKING:
    from toolkit.registry._api import Description


def check(config: Config, overrides: Overrides = None) -> None:
    """Report every fault of a config. Builds nothing.

    It imports the targets, and checks names, types, references and the toolkit's own options,
    each alone and together, without reading data. Exits 2 if there is a fault.
    """
    from toolkit.params._api import check_file

    count = check_file(config, overrides or [])
    print(printable(f"{config}: OK, {count} settings"))


def show(
    config: Config,
    overrides: Overrides = None,
    origins: Annotated[bool, typer.Option("--origins", help="Where each value was set.")] = False,
    docs: Annotated[bool, typer.Option("--docs", help="Each setting's description.")] = False,
    defaults: Annotated[
        bool, typer.Option("--defaults", help="Import the targets, to learn their defaults.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a config. A * marks what differs from the defaults.

    Credentials are hidden. Only a .py config runs code, so without --defaults a YAML, JSON or TOML
    file has no defaults: there * marks what replaces an inherited value or was overridden. An
    override that Hydra does not take imports its node's target, to learn the value's type.
    """
    from rich.text import Text

    from toolkit.params._api import describe_settings

    tree = params.load(config, *overrides or ())
    rows = describe_settings(tree, with_help=docs, importing=defaults)
    if as_json:
        print_json([row._asdict() for row in rows])
        return
    lines = []
    for row in rows:
        line = Text().append("* " if row.is_default is False else "  ", "yellow")
        line.append(printable(row.key), "dim" if row.is_default else "bold cyan")
        line.append(" : ", "dim")
        line.append(printable(row.value), "dim" if row.is_default else "green")
        if origins:
            line.append(printable(f"  # {' <- '.join(row.origins[::-1])}"), "magenta")
        if row.help:
            line.append(printable(f"\n      {row.help}"), "italic")
        lines.append(line)
    console().print(Text("\n").join(lines), soft_wrap=True)
    if not defaults and any(row.is_default is None and row.key.endswith("cls") for row in rows):
        print("Defaults are not shown. --defaults imports the targets for them.", file=sys.stderr)


def registry(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]",
            help="A registry, for a line on each entry, or an entry, for all about it.",
        ),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also list what this config registers.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List what is registered: your own entries first, then the names of the built-in ones."""
    from toolkit.params._api import import_config
    from toolkit.registry._api import list_entries

    if config is None and name and os.path.isfile(name):
        name, config = None, name
    if config is not None:
        import_config(config)
    entries = list_entries(name)
    if as_json:
        print_json([entry.describe()._asdict() for entry in entries])
    elif name is not None and any(entry.title != name for entry in entries):
        say("\n\n".join(_detail(entry.describe()) for entry in entries))
    else:
        _print_lines([entry.describe() for entry in entries if name or not entry.is_built_in])
        built_in = [] if name else [entry for entry in entries if entry.is_built_in]
        for title, group in itertools.groupby(built_in, key=lambda entry: entry.title):
            say(f"{title} (built in)\n{_paragraph(', '.join(entry.name for entry in group))}")
        own = "" if config else " For a config's own entries, add --config FILE."
        say(f"\nFor detail: toolkit registry NAME.{own}", stderr=True)


def _print_lines(entries: "list[Description]") -> None:
    from rich.text import Text

    out = console()
    for title, group in itertools.groupby(entries, key=lambda entry: entry.registry):
        rows = [(one.name, _place(one), "broken" if one.error else one.summary) for one in group]
        names, places = (max(len(row[column]) for row in rows) for column in (0, 1))
        say(title)
        for name, place, summary in rows:
            line = Text.assemble(
                (printable(f"  {name:{names}}  "), "bold cyan"),
                (printable(f"{place:{places}}  "), "dim"),
                printable(summary),
            )
            line.rstrip()
            line.truncate(max(out.width, names + len(place) + 5), overflow="ellipsis")
            out.print(line, soft_wrap=True)


def _detail(entry: "Description") -> str:
    head = f"{entry.registry}/{entry.name}  {_place(entry)}"
    if entry.error:
        return f"{head}\n  broken: {entry.error}"
    arguments = _paragraph(f"Arguments: {', '.join(entry.arguments) or 'none'}")
    return "\n\n".join(filter(None, [head, textwrap.indent(entry.doc, "  "), arguments]))


def _place(entry: "Description") -> str:
    return entry.place.removeprefix(os.getcwd() + os.sep)


def _paragraph(text: str) -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    return textwrap.indent(textwrap.fill(text, width - 2, break_long_words=False), "  ")
