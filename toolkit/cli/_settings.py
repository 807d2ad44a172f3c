"""A config's settings on the command line: in the help, in completion, and for a wrong option."""

import contextlib
import io
import itertools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import typer

from toolkit import ToolkitError, params
from toolkit._errors import ToolkitValueError
from toolkit._secrets import MaskedArguments
from toolkit.cli._output import printable

WORDS = "words"  # In a context's `meta`: the command's arguments, as they were typed.

_MAX_KEY_COLUMN = 44
# With typer's own, the first Tab of a session only loads it, and no file is found after `KEY=`.
ZSH_SCRIPT = """\
#compdef toolkit

_toolkit() {
  local answer=$(_TYPER_COMPLETE_ARGS="${words[1,CURRENT]}" _TOOLKIT_COMPLETE=complete_zsh toolkit)
  [[ $answer == _files ]] && compset -P 1 '*='
  eval ${=answer}
}

if [[ $funcstack[1] == _toolkit ]]; then _toolkit "$@"; else compdef _toolkit toolkit; fi
"""


class _Typed(NamedTuple):
    """What is known of a command line that is unfinished or wrong, and so cannot be parsed."""

    config: str
    rest: list[str]  # The words after it, without the command's options.

    @classmethod
    def read(cls, context: Any, words: Sequence[str]) -> "_Typed | None":
        from toolkit.params._api import is_config

        arguments = context.command.params
        metavars = " ".join(str(one.metavar) for one in arguments)
        if not re.search(r"\b(CONFIG|RUN) \[?KEY=", metavars):
            return None
        valued = {
            name for one in arguments if not getattr(one, "is_flag", True) for name in one.opts
        }
        pairs = itertools.pairwise(["", *words])
        own = [word for before, word in pairs if before not in valued and not word.startswith("-")]
        own = list(itertools.dropwhile(lambda word: not is_config(word), own))
        return cls(own[0], own[1:]) if own else None

    def load(self) -> params.Params:
        """The overrides may swap a target, and with it the keys. They may also be unfinished."""
        with contextlib.suppress(ToolkitError):
            return params.load(self.config, *(word for word in self.rest if "=" in word))
        return params.load(self.config)


def settings_help(context: Any) -> str:
    """List the settings and variants of the config that the command line names, if it names one."""
    from toolkit.params._api import describe_settings, variants_in

    if (typed := _Typed.read(context, context.meta.get(WORDS, ()))) is None:
        return ""
    try:
        tree = typed.load()
    except ToolkitError as error:
        return printable(f"\n\nThe settings of {typed.config} cannot be listed: {error}")
    settings = describe_settings(tree, with_help=True, importing=False)
    rows = {f"{one.key}={one.value}": one.help for one in settings if not _is_private(one.key)}
    parts = [_section(f"Settings of {typed.config}", rows)]
    if any(one.is_default is None and one.key.endswith("cls") for one in settings):
        parts.append(f"For those that the file leaves out: toolkit show {typed.config} --defaults")
    if variants := variants_in(typed.config, tree):
        parts.append(_section("Variants, to add as FILE.py:NAME+NAME", variants))
    return printable("".join(f"\n\n{part}" for part in parts))


def _section(title: str, rows: dict[str, str]) -> str:
    column = max((len(name) for name in rows if len(name) <= _MAX_KEY_COLUMN), default=0)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    lines = [f"{title}:"]
    for name, text in rows.items():
        sentence = re.split(r"(?<=\.) (?=[A-Z`])", " ".join(text.split()))[0]
        line = f"  {name:{column}}  {sentence}".rstrip()
        end = max(width - 3, len(name) + 4)
        lines.append(line if len(line) <= end + 3 else f"{line[:end]}...")
    return "\n".join(lines)


def _is_private(key: str) -> bool:
    return re.search(r"(^|\.)_\w*[^_]$", key) is not None


def refuse_as_option(context: Any, option: str) -> None:
    """Say which setting an unknown option, as in `--lr 0.1`, was meant for, if there is one."""
    from toolkit.params._api import hint_for

    words = context.meta[WORDS]
    if not option.startswith("--") or (typed := _Typed.read(context, words)) is None:
        return
    value = "true"
    for word, following in itertools.pairwise([*words, "--"]):
        if word.startswith(f"{option}="):
            value = word.partition("=")[2]
        elif (
            word == option and not re.match(r"--|[\w.]+=", following) and following != typed.config
        ):
            value = following
    name = option.removeprefix("--")
    value = MaskedArguments([f"{name}={value}"]).shown[0].partition("=")[2]
    if hint := hint_for(typed.load(), name, value):
        raise ToolkitValueError(
            f"There is no option {option}: a setting is KEY=VALUE. {hint}"
        ) from None


def complete_key(ctx: typer.Context, incomplete: str) -> list[str]:
    from toolkit.params._api import list_settings

    # bash hands `a.py:wide` and `dim=3` over as three words each.
    words = re.sub("\0([:=]+)\0?", r"\1", "\0".join(ctx.meta[WORDS])).split("\0")
    typed = _Typed.read(ctx, words)
    if typed is None or (typed.rest and not typed.rest[-1].partition("=")[2]):
        return []  # A value is being typed, which may be a file.
    try:
        # The shell would take what a config prints for our answer.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            settings = list_settings(typed.load())
    except (Exception, SystemExit):  # The command itself will say what is wrong.
        return []
    # `layers.0.dim` means `layers[0].dim`, and needs no quotes.
    values = {re.sub(r"\['?([\w-]+)'?\]", r".\1", one.key): one.text for one in settings}
    keys = [key for key in values if key.startswith(incomplete) and re.fullmatch(r"[\w.-]+", key)]
    found = [f"{key}=" for key in keys if not _is_private(key)]
    # After a single match, bash and zsh would put a space.
    if len(found) == 1 and os.getenv("_TOOLKIT_COMPLETE") != "complete_fish":
        now = re.fullmatch(r"'?([\w./-]+)'?", values[found[0][:-1]])
        found.append(found[0] + (now[1] if now else "VALUE"))
    return found
