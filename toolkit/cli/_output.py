"""How commands print: colour on a terminal only, and a user's text stays text."""

import contextlib
import json
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from toolkit import ToolkitError, diagnostics
from toolkit._libraries import library_of
from toolkit.diagnostics._api import print_report
from toolkit.diagnostics._api import printable as _printable

if TYPE_CHECKING:
    from rich.console import Console

BAD_INPUT = 2

_UNLIMITED_WIDTH = 10_000


def printable(text: object) -> str:
    """Spell out control characters, which could otherwise drive the terminal."""
    return _printable(str(text))


def console(*, stderr: bool = False) -> "Console":
    """Return a console that reads no markup, and does not wrap lines in a pipe."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(printable(header), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    out = console()
    with out.capture() as rendered:
        out.print(table)
    print(*(line.rstrip() for line in rendered.get().splitlines()), sep="\n")


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


@contextlib.contextmanager
def bad_input_exits() -> Iterator[None]:
    """Exit with status 2 on an error: ours and the system's as a message, others as a report."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ToolkitError) or (isinstance(error, OSError) and not _in_user(error)):
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
            print(f"error: {printable(message)}", file=sys.stderr)
        else:
            print_report(diagnostics.capture(error))
        raise SystemExit(BAD_INPUT) from None


def _in_user(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return not all(library_of(frame.f_code.co_filename) for frame, _ in frames)


def say(text: str = "", *, stderr: bool = False) -> None:
    print(printable(text), file=sys.stderr if stderr else sys.stdout, flush=True)
