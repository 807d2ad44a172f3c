"""Making a run's folder, or making an existing one ready to go on. Rank 0 does it for all."""

import contextlib
import importlib
import itertools
import math
import os
import platform
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from toolkit import _startup, params
from toolkit._errors import (
    ResumeRefusedError,
    ToolkitError,
    ToolkitFileExistsError,
    ToolkitRuntimeError,
    ToolkitValueError,
    contextmanager,
)
from toolkit._files import write_atomically
from toolkit._libraries import library_of
from toolkit._run_record import AttemptRecord, Command, RunRecord
from toolkit._secrets import MaskedArguments, redact_file, remember, withheld
from toolkit.params import Params
from toolkit.params._api import (
    changed_settings,
    restore_words,
    save_what_can_be,
    secrets_of,
    tree_of,
)
from toolkit.runs._live import _arguments, _ranks, _siblings
from toolkit.runs._live._current import run_of_parent
from toolkit.runs._live._output import protect_secrets
from toolkit.runs._participants._provenance import git_state, package_versions, uncommitted_diff
from toolkit.runs._store import _metrics, _notices, _undo
from toolkit.runs._store._before_spikes import BEFORE_SPIKES
from toolkit.runs._store._checkpoints import (
    checkpoints_after,
    latest_checkpoint,
    numbered_paths,
    read_checkpoint,
    recover,
    trainer_checkpoints,
)
from toolkit.runs._store._folder import (
    RUNS,
    RunFolder,
    discard,
    find_runs,
    last_sign_of_life,
    locked,
)
from toolkit.runs._store._positions import forget_nan_after

_MAX_SEED = 2**32 - 1
# Freed when the run ends, so that a full disk has room for the crash that it caused.
_RESERVE_BYTES = 128 << 10
_JOINED = "joined"
_imported_in = None
with contextlib.suppress(OSError):
    _imported_in = os.getcwd()


class Skipping(NamedTuple):
    """The tags that each loader is to leave out, and the newest checkpoint that they spared."""

    tags: dict[str, list[str]]
    checkpoint: str | None


@dataclass(frozen=True)
class RunRequest:
    """What to run, where and how.

    Attributes:
        seed: None if the user gave none.
        stop_on_nan: True ends the run at the first NaN, and False never; None if the loss stays so.
        inexact: Do not compare a resume with the steps that the earlier attempt took.
        is_from_script: The user started their own script, and not a command of ours.
        repeats: The record of a run that this one repeats, whose seed it takes.
        config: The config file; None, like `function`, for a user's own script.
        observed: The command under which a program runs that knows nothing of the run.
        is_dir_chosen: False where `dir` is only a proposal, which may differ between ranks.
    """

    dir: str | os.PathLike[str] | None = None
    seed: int | None = None
    resume: bool = False
    trackers: tuple[str, ...] = ()
    stall: float | None = None
    stop_on_nan: bool | None = None
    config: Path | None = None
    function: str | None = None
    overrides: tuple[str, ...] = ()
    skipping: Skipping | None = None
    inexact: bool = False
    is_from_script: bool = False
    repeats: RunRecord | None = None
    observed: Command | None = None
    is_dir_chosen: bool = True

    def __post_init__(self) -> None:
        seed, stall = self.seed, self.stall
        if seed is not None and not (isinstance(seed, int) and 0 <= seed <= _MAX_SEED):
            raise ToolkitValueError(f"The seed must be from 0 to {_MAX_SEED}; found {seed!r}.")
        if stall is not None and not (isinstance(stall, int | float) and 0 <= stall < math.inf):
            raise ToolkitValueError(f"stall must be seconds, or 0 for no limit; found {stall!r}.")

    @property
    def options(self) -> dict[str, Any]:
        """What a command hands on to the program that it starts, as JSON."""
        names = ("resume", "trackers", "stall", "stop_on_nan", "inexact", "skipping")
        return {name: getattr(self, name) for name in names}

    def with_options(self, options: Mapping[str, Any]) -> "RunRequest":
        """Those that were given win, and trackers are added."""
        given = {name: value for name, value in options.items() if value is not None}
        given["resume"] |= self.resume
        given["trackers"] = (*self.trackers, *options["trackers"])
        given["skipping"] = options["skipping"] and Skipping(*options["skipping"])
        return replace(self, **given)


@contextmanager
def opened(tree: Params, request: RunRequest, rank: int, world_size: int) -> Iterator[RunFolder]:
    """Open the folder that all ranks share, and hold it."""
    script = _main_file() if request.observed else None if request.config else own_script()
    words = [*request.observed.words, *request.observed.added] if request.observed else []
    declared, unexplained = _arguments.read_declarations(script, words) if script else ([], [])
    # A script that starts its own run has parsed its arguments, and the tree is the result.
    withheld[:] = [*declared, *(unexplained if request.observed else ())]
    protect_secrets(tree, request.overrides, request.dir)
    wanted = None if request.dir is None else RunFolder(request.dir).path
    parent, name = (wanted.parent, wanted.name) if wanted else (RUNS.absolute(), "")
    place = _ranks.meeting_place(parent, name if request.is_dir_chosen else "")
    if rank > 0 and (folder := run_of_parent(rank)):
        _notices.Barrier(folder, _JOINED).answer(0, str(world_size))
        yield folder
        return
    if rank > 0:
        answer = _ranks.ask(place, rank)
        if "error" in answer:
            raise ToolkitRuntimeError(f"Rank 0 could not open the run: {answer['error']}")
        os.environ.update(answer["environment"])
        _ranks.note_agent(RunFolder(answer["path"]))
        yield RunFolder(answer["path"])
        return
    with contextlib.ExitStack() as stack:
        afterwards = stack.enter_context(contextlib.ExitStack())  # Once the lock is free.
        try:
            restarted = _restarted_run(request, place, world_size)
            source = request.config or script
            if wanted and request.observed and not restarted:
                folder = _open_for_program(tree, request, wanted, source, world_size, stack)
            else:
                folder = _open(tree, request, source, restarted, world_size, stack)
            _ranks.note_agent(folder)
        except ToolkitError as error:
            if world_size > 1:
                stack.enter_context(_ranks.answering(place, {"error": str(error)}, world_size))
            raise
        if world_size > 1:
            environment = _ranks.store_environment(is_again=restarted is not None)
            answer = {"path": str(folder.path), "environment": environment}
            stack.enter_context(_ranks.answering(place, answer, world_size))
            os.environ.update(environment)
        if request.observed and wanted and folder.path != wanted and world_size == 1:
            afterwards.callback(_siblings.keep_if_worthwhile, folder, wanted, request.observed)
        stack.callback(folder.reserve.unlink, missing_ok=True)
        with contextlib.suppress(OSError):
            write_atomically(folder.reserve, os.urandom(_RESERVE_BYTES))
        yield folder


def ranks_that_joined(folder: RunFolder) -> int | None:
    """Return the world size, if ranks that rank 0 has started by itself have entered its run."""
    if "WORLD_SIZE" not in os.environ and "LOCAL_RANK" not in os.environ:
        return None  # Spares a lone run a look at the disk.
    told = _notices.Barrier(folder, _JOINED).answers().get(0)
    return int(told) if told else None


def fresh_folder(title: str) -> Path:
    """Make a folder under `runs/` that no other process has, even in the same second."""
    RUNS.mkdir(exist_ok=True)
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{title}"
    for number in itertools.count(1):
        path = RUNS / (stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _open_for_program(
    tree: Params,
    request: RunRequest,
    wanted: Path,
    script: Path | None,
    world_size: int,
    stack: contextlib.ExitStack,
) -> RunFolder:
    command = _masked(cast(Command, request.observed))
    with _siblings.taking_turn(wanted, command):
        folder, has_sibling = _siblings.folder_of_program(
            wanted, command, script, _own_command(), resumes=request.resume
        )
        skipping = request.skipping if folder.path == wanted else None
        own = replace(request, dir=folder.path, skipping=skipping)
        _open(tree, own, script, None, world_size, stack)
        if has_sibling:
            folder.one_of_several.touch()
        elif command.is_direct:
            discard(folder.one_of_several)
    return folder


def _open(
    tree: Params,
    request: RunRequest,
    source: Path | None,
    restarted: RunFolder | None,
    world_size: int,
    stack: contextlib.ExitStack,
) -> RunFolder:
    try:
        folder = restarted or RunFolder(
            request.dir or fresh_folder(source.stem if source else "run")
        )
        may_resume = request.resume or restarted is not None
        _check_free(folder, may_resume)
        stack.enter_context(locked(folder, is_restart=restarted is not None))
        _check_free(folder, may_resume)  # Another process may have come and gone meanwhile.
        _undo.undo_if_due(folder)
        resumed = folder.holds_run()
        # torchrun's restart goes on with the saved config, whatever the file says by now.
        saves_tree = not resumed or (request.resume and (request.overrides or not request.config))
        is_compared = resumed and request.resume and not request.observed
        changes = _changes(folder, tree, request) if is_compared else []
        record = _reopen(folder, request) if resumed else _new_record(folder, request, source)
        if restarted is None:
            discard(folder.agents)
        if saves_tree:
            for path in folder.params:
                save_what_can_be(tree, path)
        secrets = secrets_of(tree)
        record.secret_variables = [name for name, text in os.environ.items() if text in secrets]
        # What an earlier attempt's parser has explained is on disk already.
        explained = _arguments.among(record.command, withheld)
        withheld[:] = [value for value in withheld if value not in explained]
        _record_attempt(folder, record, request, source, world_size, changes)
    except OSError as error:
        if isinstance(error, ToolkitError):
            raise
        raise ToolkitRuntimeError(f"Cannot set up the run's folder: {error}") from error
    return folder


def _check_free(folder: RunFolder, may_resume: bool) -> None:
    if folder.holds_run():
        if not may_resume:
            raise ToolkitFileExistsError(
                f"{folder} already holds a run, which is never overwritten. Choose another "
                "folder, or go on with that run: --resume, or resume=True in a script."
            )
    elif not folder.state.exists():  # With it, these are the remains of a start that was killed.
        ours = [*folder.params, folder.metrics, folder.checkpoints, folder.config_copy]
        ours += [folder.output(0), folder.git_diff, *folder.crash_files()]
        if taken := [path.name for path in ours if path.exists()]:
            raise ToolkitFileExistsError(
                f"{folder} is not a run, but has {', '.join(taken)}, which a run would overwrite. "
                "Choose another folder."
            )


def _restarted_run(request: RunRequest, place: Path, world_size: int) -> RunFolder | None:
    """Return the run that torchrun has stopped, if it has started this process in its place."""
    if _ranks.launch_id() is None:
        return None
    candidates = find_runs(Path(request.dir), depth=0) if request.dir else find_runs(RUNS, depth=1)
    for folder in reversed(candidates):
        with contextlib.suppress(ToolkitError):
            if _ranks.is_restart_of(folder, place, world_size):
                return folder
    return None


def _main_file() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file).resolve() if file is not None and os.path.isfile(file) else None


def own_script() -> Path | None:
    """Return the user's own script. A notebook, a test runner or another tool is not one."""
    if (script := _main_file()) is None:
        return None
    is_installed = script.is_relative_to(Path(sysconfig.get_path("scripts")).resolve())
    return None if is_installed or library_of(str(script)) else script


def _new_record(folder: RunFolder, request: RunRequest, source: Path | None) -> RunRecord:
    record = RunRecord(
        dir=str(folder.path),
        config=str(request.config) if request.config else None,
        function=request.function,
        script=str(source) if source and not request.config else None,
        job_command=_job_command(),
    )
    if request.seed is not None:
        record.seed, record.seed_given = request.seed, True
    elif earlier := request.repeats:
        record.seed, record.seed_given = earlier.seed, earlier.seed_given
        record.first_version = earlier.first_version
    return record


def _job_command() -> list[str] | None:
    """Return what starts this run alone, where the script's own command starts a whole sweep."""
    if "hydra.core.hydra_config" not in sys.modules:
        return None
    command = importlib.import_module("toolkit._integrations._hydra").job_command()
    return MaskedArguments(command).shown if command else None


def _changes(folder: RunFolder, tree: Params, request: RunRequest) -> list[str]:
    """Return the settings that a resume changes. Refuse those that would not take effect."""
    record = folder.read()
    changes = changes_from_saved(folder, tree)
    seeds = [text for key, text in changes.items() if key.rpartition(".")[2] == "seed"]
    seeds = seeds if latest_checkpoint(folder) else []  # That would put the generators back.
    if request.seed not in (None, record.seed):
        seeds.append(f"the seed is {request.seed}, and was {record.seed}")
    if seeds:
        raise ResumeRefusedError(
            f"{folder} cannot go on with another seed: {seeds[0]}. Start a new run in another "
            "folder, or resume this one with its own seed."
        )
    lost = [name for name in record.secret_variables if name not in os.environ]
    if lost and not MaskedArguments(request.overrides).secrets:
        # The config may have fallen back on a default, and no saved value would show that.
        raise ResumeRefusedError(
            f"{folder} had a secret from the variable {lost[0]}, which is not set now. Set it, "
            "if need be to nothing, and resume again."
        )
    return list(changes.values())


def save_settings(
    settings: Mapping[str, object], folder: RunFolder | None, unparsed: Sequence[str] = ()
) -> None:
    """Save what an observed program has parsed. Without a folder, only learn its secrets."""
    remember(secrets := list(secrets_of(tree := tree_of(settings))))
    has_news = bool(secrets or withheld)
    parsed = {*_arguments.among(sys.argv[1:], withheld)} - {*_arguments.among(unparsed, withheld)}
    withheld[:] = {*withheld} - parsed | {*secrets}
    for path in folder.params if folder else ():
        save_what_can_be(tree, path)
    if folder and has_news and (orders := _startup.read_orders()):
        record = folder.read()
        record.command = record.latest.command = _own_command()
        if record.observed:
            words, added, *_ = orders["command"]
            record.observed = _masked(replace(record.observed, words=words, added=added))
        folder.write(record)


def _own_command() -> list[str]:
    return [sys.executable, *_arguments.masked(sys.orig_argv[1:], withheld)]


def _masked(command: Command) -> Command:
    words, added = (_arguments.masked(some, withheld) for some in (command.words, command.added))
    variables = {name: text for name, text in command.variables.items() if text not in withheld}
    return replace(command, words=words, added=added, variables=variables)


def changes_from_saved(folder: RunFolder, tree: Params) -> dict[str, str]:
    """Describe each setting in which `tree` differs from the run's saved config, by its key."""
    saved = params.load(folder.path)
    if folder.read().first_version < 3:  # An untyped `no` was text then, and stays so.
        restore_words(saved, tree)
    return changed_settings(saved, tree)


def _reopen(folder: RunFolder, request: RunRequest) -> RunRecord:
    """Move what the last attempt left after its checkpoint to `earlier/`."""
    record = folder.read()
    recover(folder)
    record.latest.ended = record.latest.ended or last_sign_of_life(folder, record)
    skipping, checkpoint = request.skipping, latest_checkpoint(folder)
    if record.observed:
        checkpoint = next(iter(trainer_checkpoints(folder)), None)
    if skipping is not None:
        title = skipping.checkpoint
        checkpoint = read_checkpoint(folder.checkpoints / title) if title else None
    size = checkpoint.state["metrics_bytes"] if checkpoint else 0
    earlier = folder.earlier / str(len(record.attempts))
    _undo.begin(folder, earlier, size)
    earlier.mkdir(parents=True, exist_ok=True)
    if record.observed:  # A resume cannot go on from these, and its own steps will replace theirs.
        _undo.discard_checkpoints(
            folder, [*numbered_paths(folder), *folder.checkpoints.glob(BEFORE_SPIKES)]
        )
    if skipping is not None:
        for loader, tags in skipping.tags.items():
            known = record.skipped.get(loader, ())
            record.skipped[loader] = list(dict.fromkeys([*known, *tags]))
        for later in checkpoints_after(folder, checkpoint):
            (aside := earlier / folder.checkpoints.name).mkdir(exist_ok=True)
            shutil.move(later, aside / later.name)
    _metrics.set_aside(folder.metrics, size, earlier / folder.metrics.name)
    # A skip is the cure for what was not finite. If that comes again, it is noted again.
    forget_nan_after(folder, checkpoint.time if checkpoint and not skipping else 0)
    for path in folder.params:
        write_atomically(earlier / path.name, path.read_bytes())
    for path in folder.of_one_attempt():
        if not (earlier / path.name).exists():
            path.rename(earlier / path.name)
    return record


def _record_attempt(
    folder: RunFolder,
    record: RunRecord,
    request: RunRequest,
    source: Path | None,
    ranks: int,
    changes: list[str],
) -> None:
    code_folder = source.parent if source else Path.cwd()
    if source is not None and source.is_file():
        folder.config_copy.mkdir(exist_ok=True)
        copy = redact_file(source.name, source.read_bytes())
        write_atomically(folder.config_copy / source.name, copy)
    if (git := git_state(code_folder)) and git.dirty:
        write_atomically(folder.git_diff, uncommitted_diff(code_folder))
    checkpoint = latest_checkpoint(folder)
    attempt = AttemptRecord(
        command=_own_command(),
        cwd=os.getcwd(),
        host=platform.node(),
        pid=os.getpid(),
        started=time.time(),
        versions=package_versions(),
        git=git,
        overrides=MaskedArguments(request.overrides).shown,
        changes=changes,
        skipped=request.skipping.tags if request.skipping else {},
        checkpoint=checkpoint.path.name if checkpoint else None,
        step=checkpoint.step if checkpoint else 0,
        world_size=ranks,
        distributed=ranks > 1 or "MASTER_ADDR" in os.environ,
        launch=_ranks.launch_id(),
        agent=_ranks.agent_id(),
    )
    if not record.attempts:
        record.command, record.versions, record.git = attempt.command, attempt.versions, git
        record.cwd = (record.script and _starting_folder()) or attempt.cwd
    elif request.observed or (record.script and source and request.is_from_script):
        # The settings are saved as this command makes them, so a replay must use it too.
        if record.command[1:] != attempt.command[1:]:
            attempt.changes = changes or ["the command line"]
        record.command = attempt.command
    record.attempts.append(attempt)
    record.status, record.observed = "running", request.observed and _masked(request.observed)
    # An option that is not given now stays as it was given before.
    record.trackers = list(dict.fromkeys([*record.trackers, *request.trackers]))
    record.inexact |= request.inexact
    if request.stall is not None:
        record.stall = request.stall or None
    if request.stop_on_nan is not None:
        record.stop_on_nan = request.stop_on_nan
    folder.checkpoints.mkdir(exist_ok=True)
    folder.metrics.touch()
    folder.write(record)  # Last: a folder with this file in it is complete.


def _starting_folder() -> str | None:
    """The script or Hydra may have changed the folder, but its command works only in the first."""
    # Python has made the script's path absolute. If it was typed so, our import is the earliest.
    file, typed = str(sys.modules["__main__"].__file__), os.sep + sys.argv[0]
    return file.removesuffix(typed) if file.endswith(typed) else _imported_in
