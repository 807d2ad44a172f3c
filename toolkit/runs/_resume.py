"""Building a run's program again, for a resume or a replay.

A config's saved values are bound to today's code. A user's own script is started again, and its
`runs.start` finds in the environment what to do.
"""

import functools
import json
import os
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from toolkit import params
from toolkit._errors import ResumeRefusedError, ToolkitFileNotFoundError, ToolkitValueError
from toolkit._libraries import library_of
from toolkit._run_record import AttemptRecord
from toolkit._secrets import HIDDEN, MaskedArguments, remember
from toolkit.params._api import (
    check,
    fill_unsaved,
    import_config,
    list_settings,
    secrets_of,
    unsaved_keys,
    with_pluses,
)
from toolkit.runs._live._opening import changes_from_saved
from toolkit.runs._store._folder import RunFolder


def saved_tree(folder: RunFolder, overrides: Sequence[str] = ()) -> params.Params:
    remember(MaskedArguments(overrides).secrets)
    record, file = folder.read(), config_file(folder)
    import_config(folder.path)
    tree = params.load(folder.path)
    require_secrets(folder, record.attempts, unsaved_keys(tree), overrides)
    if unsaved_keys(tree):
        config = f"{file}:{record.function}" if record.function else file
        fill_unsaved(tree, params.load(config, *recorded_overrides(folder, record.attempts[:1])))
    # An earlier version let options pass that are refused today.
    check(tree.Override(*overrides), rehearses=record.first_version >= 3)
    remember(secrets_of(tree))  # For a replay's reports, which no live run has told.
    return tree


def config_file(folder: RunFolder) -> Path:
    recorded = folder.read().config
    if recorded is None:
        raise ToolkitValueError("That run was made by a script, not from a config file.")
    if (file := folder.locate(recorded)) is None:
        raise ToolkitFileNotFoundError(
            f"The run {folder} takes its code from {recorded}, which is gone. "
            f"Put it back; there is a copy in {folder.config_copy}."
        )
    return file


def recorded_overrides(folder: RunFolder, attempts: Sequence[AttemptRecord]) -> list[str]:
    """Return them in order, without those whose value is only the mask of a secret."""
    items = [item for attempt in attempts for item in attempt.overrides if HIDDEN not in item]
    return in_todays_spelling(folder, items)


def in_todays_spelling(folder: RunFolder, words: list[str]) -> list[str]:
    """Before version 3, an override could add a key without a `+`."""
    is_old = bool(words) and folder.read().first_version < 3
    return with_pluses(params.load(folder.path), words) if is_old else words


def secret_overrides(overrides: Sequence[str]) -> tuple[str, ...]:
    """Return those that a run does not save."""
    pairs = zip(overrides, MaskedArguments(overrides).shown, strict=True)
    return tuple(item for item, shown in pairs if HIDDEN in shown)


def require_secrets(
    folder: RunFolder,
    attempts: Sequence[AttemptRecord],
    unsaved: Sequence[str],
    overrides: Sequence[str],
) -> None:
    """Refuse to go on with another value than the run had, where that was a secret override."""
    latest = {_key(item): item for attempt in attempts for item in attempt.overrides}
    given = set(map(_key, overrides))
    missing = [
        f"{key}={item.partition('=')[2]}"
        for key, item in latest.items()
        if HIDDEN in item and key not in given and any(lost.startswith(key) for lost in unsaved)
    ]
    if missing:
        raise secrets_lacking(folder, missing)


def secrets_lacking(folder: RunFolder, masked: Sequence[str]) -> ToolkitValueError:
    words = shlex.join(word.replace(HIDDEN, "VALUE") for word in masked)
    error = ToolkitValueError()
    error.args = (  # Set afterwards, or VALUE in a URL would be hidden as a password.
        f"The run {folder} was given a secret, which is never saved. Give it again, at the end of "
        f"this command: {words}",
    )
    return error


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


_VARIABLE = "TOOLKIT_HANDOVER"


@dataclass(frozen=True)
class Handover:
    """A resume has `options`, fields of its `RunRequest`. A replay has `pipes` to its parent."""

    folder: str
    overrides: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    pipes: list[int] | None = None

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


def receive() -> Handover | None:
    """Return what the parent process asked for. Our own children will not see it."""
    text = os.environ.pop(_VARIABLE, None)
    return None if text is None else Handover(**json.loads(text))


def catch_up(tree: params.Params, handover: Handover) -> None:
    """Bring the tree that the script has made up to the run's values."""
    folder = RunFolder(handover.folder)
    saved, attempts = params.load(folder.path), folder.read().attempts
    unsaved = unsaved_keys(saved)
    require_secrets(folder, attempts, unsaved, handover.overrides)
    tree.Override(*recorded_overrides(folder, attempts))
    if changed := changes_from_saved(folder, tree):
        raise ToolkitValueError(
            f"The script no longer makes the config of the run {folder}: "
            f"{'; '.join(changed.values())}. The script as it was is in {folder.config_copy}."
        )
    before = {setting.key: setting.value for setting in list_settings(tree)}
    tree.Override(*handover.overrides)
    for key in changes_from_saved(folder, tree) if handover.pipes is None else ():
        if holder := _holder_of_copy(key.rpartition(".")[2], before.get(key)):
            raise ResumeRefusedError(
                f"The new {key} would have no effect: before runs.start, the script has put its "
                f"value into {holder}. Read it from the config after runs.start. Or start the "
                f"script yourself with the new value, and dir={str(folder)!r}, resume=True."
            )


def _holder_of_copy(name: str, value: object) -> str | None:
    """An override is written into the config alone. Name what the script has taken from it."""
    if not isinstance(value, int | float | str):
        return None
    for frame, _ in traceback.walk_stack(None):
        if library_of(frame.f_code.co_filename):
            continue
        for variable, held in {**frame.f_globals, **frame.f_locals}.items():
            if variable == name and type(held) is type(value) and held == value:
                return f"the variable {variable}"
            torch = sys.modules.get("torch")
            if torch and issubclass(type(held), torch.optim.Optimizer) and type(value) is float:
                own = "lr" if name in ("learning_rate", "rate") else name
                if held.defaults.get(own) == value:
                    return f"the optimizer {variable}"
    return None


def script_command(folder: RunFolder, given: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the command that starts the script again, and those of `given` that are overrides.

    The others take the place of the secrets that were masked in the recorded command.
    """
    record = folder.read()
    if record.script is None and not record.observed:
        raise ToolkitValueError(
            f"The run {folder} was made by runs.start() in a notebook or under another program, "
            "so there is nothing to start again. To go on with it from there, call "
            f"runs.start(config, dir={str(folder)!r}, resume=True)."
        )
    python, *words = record.job_command or record.command
    # The program of a command may have another environment than the toolkit that was called.
    python = python if record.observed and os.path.exists(python) else sys.executable
    command = [python, *in_todays_spelling(folder, words)]
    if record.script and (script := folder.locate(record.script)):
        command = [str(script) if word == record.script else word for word in command]
    return with_secrets(folder, command, given)


def with_secrets(
    folder: RunFolder, recorded: Sequence[str], given: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Put words of `given` in the place of a command's masked secrets, and return the others."""
    command, unused, missing = list(recorded), list(given), []
    for at in (at for at, word in enumerate(recorded) if HIDDEN in word):
        name, is_apart = _name_of_secret(recorded, at)
        word = next((word for word in unused if _gives(word, name, recorded[at])), None)
        if word is None:
            missing.append(f"{name}={recorded[at]}" if is_apart and name else recorded[at])
        else:
            unused.remove(word)
            command[at] = word.partition("=")[2] if is_apart and name else word
    if missing:
        raise secrets_lacking(folder, ["--", *missing])
    return command, unused


def _name_of_secret(command: Sequence[str], at: int) -> tuple[str | None, bool]:
    """Return a masked word's flag or key, and whether that is a word of its own."""
    name, equals, _ = command[at].partition("=")
    if equals and HIDDEN not in name and "://" not in name:
        return name, False
    flag = command[at - 1]
    return (flag if flag.startswith("-") and "=" not in flag else None), True


def _gives(word: str, name: str | None, masked: str) -> bool:
    if HIDDEN in word:
        return False
    if name is not None:
        return word.startswith(f"{name}=")
    if masked == HIDDEN:
        return "=" not in word or MaskedArguments([word]).shown == [masked]
    return bool(re.fullmatch(".+".join(map(re.escape, masked.split(HIDDEN))), word))


def _spare_the_run(folder: str, event: str, arguments: tuple[Any, ...]) -> None:
    """A script may begin by clearing its output folder, which a resume must not do to the run."""
    is_removal = event == "shutil.rmtree" and _VARIABLE in os.environ  # Until `runs.start`.
    if is_removal and Path(folder).resolve().is_relative_to(
        Path(os.fsdecode(arguments[0])).resolve()
    ):
        raise ResumeRefusedError(
            f"Before runs.start the script deletes {os.fsdecode(arguments[0])}, and with it the "
            f"run {folder} that is to be resumed. Take that line out, or move the run elsewhere."
        )


if (_text := os.getenv(_VARIABLE)) and (_asked := Handover(**json.loads(_text))).pipes is None:
    sys.addaudithook(functools.partial(_spare_the_run, _asked.folder))
