"""`toolkit registry`."""

import dataclasses
import itertools
from typing import Annotated

import typer

from toolkit.cli._arguments import JsonFlag
from toolkit.cli._output import console, print_json, printable


def registry(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="A registry, or an entry to show with its whole docstring."
        ),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also list what this config registers.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List what is registered, where, and with which arguments."""
    from toolkit.params._api import import_config
    from toolkit.registry._api import list_entries

    if config is not None:
        import_config(config)
    entries = list_entries(name)
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return

    from rich.text import Text

    out = console()
    if not entries:
        out.print("Nothing is registered there. For your own entries, add --config FILE.")
    for title, group in itertools.groupby(entries, key=lambda entry: entry.registry):
        out.print(printable(title), style="bold underline")
        for entry in group:
            head = [(printable(entry.name), "bold cyan"), (printable(entry.place), "dim")]
            out.print(Text.assemble("  ", head[0], "  ", head[1]), soft_wrap=True)
            if entry.error:
                body = Text(printable(f"broken: {entry.error}"), style="red")
            else:
                doc = entry.doc if name not in (None, title) else entry.summary
                arguments = f"Arguments: {', '.join(entry.arguments) or 'none'}"
                body = Text(printable(f"{doc}\n{arguments}".lstrip()))
            for line in body.wrap(out, out.width - 4):
                line.rstrip()
                out.print(Text("    ") + line, soft_wrap=True)
