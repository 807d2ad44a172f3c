"""`toolkit cache`."""

import sys
import time
from typing import Annotated

import typer

from toolkit.cli._arguments import JsonFlag
from toolkit.cli._output import print_json, print_table, printable

Folder = Annotated[
    str | None,
    typer.Option("--dir", metavar="DIR", help="Another cache, such as a CachedDataset's dir."),
]


def list_(folder: Folder = None, as_json: JsonFlag = False) -> None:
    """List downloads, converted tables, indexes and cached datasets."""
    from toolkit.datasets._api import cache_root, list_entries

    root = cache_root(folder)
    entries = list_entries(root)[::-1]
    if as_json:
        fields = ("kind", "about", "size", "last_used")
        rows = [{name: getattr(entry, name) for name in fields} for entry in entries]
        print_json(
            [{"name": one.folder.name, **row} for one, row in zip(entries, rows, strict=True)]
        )
        return
    if entries:
        print_table(
            ["Name", "Size", "Last used", "Made from"],
            [(one.short_name, _size(one.size), _when(one.last_used), one.about) for one in entries],
        )
    print(printable(f"{_summary([entry.size for entry in entries])} in {root}"))


list_.__name__ = "list"


def clear(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Only these entries, or kinds such as download."),
    ] = None,
    folder: Folder = None,
) -> None:
    """Remove what is cached, but for what a running program uses."""
    from toolkit.datasets._api import cache_root, clear_cache

    root = cache_root(folder)
    removed, kept = clear_cache(root, names or [])
    print(printable(f"Removed {_summary([entry.size for entry in removed])} from {root}"))
    for entry in kept:
        line = f"Kept {entry.short_name} ({entry.about}): it is in use, or not yours to remove."
        print(printable(line), file=sys.stderr)


def _summary(sizes: list[int]) -> str:
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'} ({_size(sum(sizes))})"


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
