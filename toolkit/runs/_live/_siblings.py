"""The folders of the programs that one command starts, in turn or at once: `DIR`, `DIR-2`, ..."""

import contextlib
import glob
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from toolkit._errors import contextmanager
from toolkit._logging import log
from toolkit._run_record import Command, RunRecord
from toolkit.runs._store._checkpoints import remove_if_empty
from toolkit.runs._store._folder import RunFolder, discard, is_alive

_POLL_SECONDS = 0.02
_TURN_SECONDS = 60  # One that has had its turn for so long was killed in it.


@contextmanager
def taking_turn(wanted: Path, command: Command) -> Iterator[None]:
    """Let one program at a time choose a folder. `mkdir` is atomic also between machines."""
    token = wanted.parent / f".turn-{command.id}"
    with contextlib.suppress(OSError):  # Opening the folder says what is wrong, if anything is.
        token.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                token.mkdir()
                break
            with contextlib.suppress(FileNotFoundError):
                if time.time() - token.stat().st_mtime > _TURN_SECONDS:
                    break
            time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            token.rmdir()


def folder_of_program(
    wanted: Path, command: Command, script: Path | None, own_words: list[str], *, resumes: bool
) -> tuple[RunFolder, bool]:
    """Return this program's folder, and whether another of the command's has one before it."""
    has_sibling = False
    for number in itertools.count(1):
        folder = RunFolder(wanted if number == 1 else f"{wanted}-{number}")
        if not folder.holds_run():
            if number == 1 or not folder.path.exists():
                break
            continue
        record = folder.read()
        is_same_script = script == (record.script and folder.locate(record.script))
        if record.observed and record.observed.id == command.id:
            if not is_alive(folder) and discard_if_idle(folder):
                break
            has_sibling = True
            if is_same_script:
                folder.one_of_several.touch()
        elif number == 1 and (command.is_direct or not resumes):
            break
        elif resumes and is_same_script:
            is_only = number == 1 and not folder.one_of_several.exists()
            if is_only or _was_started_so(record, command, own_words):
                break
    return folder, has_sibling


def _was_started_so(record: RunRecord, command: Command, own_words: list[str]) -> bool:
    variables = record.observed and record.observed.variables
    return (record.command[1:], variables) == (own_words[1:], command.variables)


def has_living_sibling(folder: RunFolder) -> bool:
    others = folder.path.parent.glob(f"{glob.escape(folder.path.name)}-[0-9]*")
    return any(is_alive(RunFolder(path)) for path in others)


def keep_if_worthwhile(folder: RunFolder, wanted: Path, command: Command) -> None:
    with taking_turn(wanted, command):
        if folder.holds_run() and not (is_alive(folder) or discard_if_idle(folder)):
            log.info("This program has a run of its own: %s", folder)


def discard_if_idle(folder: RunFolder) -> bool:
    """Take an observed run away that has ended well without a step. The user's files stay."""
    record = folder.read()
    if record.status != "done" or len(record.attempts) > 1 or folder.metrics.stat().st_size:
        return False
    ours = [*folder.params, folder.config_copy, folder.git_diff, folder.metrics, folder.tensorboard]
    logs = map(folder.output, range(record.latest.world_size))
    for path in (folder.record, *ours, *logs, folder.state):
        discard(path)
    remove_if_empty(folder.checkpoints, folder.path)
    return True
