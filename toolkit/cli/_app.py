"""The table of commands."""

import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from toolkit import __version__
from toolkit.cli import _cache, _config, _data, _replay, _report, _run, _settings, _sweep
from toolkit.cli._output import bad_input_exits
from toolkit.params._api import add_working_folder


class _Command(TyperCommand):
    """Knows its config's settings, and shows arguments as their metavars are written."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after --"] = args[args.index("--") + 1 :] if "--" in args else None
        ctx.meta[_settings.WORDS] = args[: args.index("--")] if "--" in args else list(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if type(error).__name__ == "NoSuchOption":  # Of click, or of the copy that typer has.
                _settings.refuse_as_option(ctx, vars(error)["option_name"])
            raise

    def get_help(self, ctx: Any) -> str:
        return super().get_help(ctx) + _settings.settings_help(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        others = [p for p in self.get_params(ctx) if not isinstance(p, TyperArgument)]
        options = [row for option in others if (row := option.get_help_record(ctx))]
        for title, rows in (("Arguments", self._arguments()), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[tuple[str, str]]:
        arguments = (p for p in self.params if isinstance(p, TyperArgument))
        return [(a.metavar or str(a.name).upper(), a.help or "") for a in arguments]


def _group(purpose: str, *commands: Callable[..., None], is_top: bool = False) -> typer.Typer:
    group = typer.Typer(
        help=purpose,
        no_args_is_help=True,
        add_completion=is_top,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        group.command(cls=_Command)(command)
    return group


app = _group(
    "Run machine-learning experiments, and find out why they died.",
    _run.run,
    _replay.audit,
    _report.runs,
    _report.report,
    _replay.replay,
    _run.resume,
    _sweep.sweep,
    _config.check,
    _config.show,
    _report.diff,
    _config.registry,
    is_top=True,
)
_DATA_COMMANDS = (_data.info, _data.show, _data.check, _data.stats, _data.dump)
app.add_typer(_group("Look at, check, measure or convert a dataset.", *_DATA_COMMANDS), name="data")
_CACHE_COMMANDS = (_cache.list_, _cache.clear)
app.add_typer(_group("List or clear downloads and converted data.", *_CACHE_COMMANDS), name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"toolkit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does in an ASCII locale.
    if not sys.flags.safe_path:
        with contextlib.suppress(OSError):  # The folder may be gone.
            add_working_folder(Path.cwd())
    with contextlib.suppress(KeyError, AttributeError):  # typer has no hook for its scripts.
        sys.modules["typer._completion_shared"]._completion_scripts["zsh"] = _settings.ZSH_SCRIPT
    with bad_input_exits():
        app(prog_name="toolkit")
