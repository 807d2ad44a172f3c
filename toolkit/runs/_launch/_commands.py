"""Running a config file, and going on with a run. Both return the process's exit status."""

import collections
import functools
import inspect
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit import params
from toolkit._errors import ResumeRefusedError, ToolkitValueError
from toolkit._logging import log
from toolkit._run_record import RunRecord
from toolkit._secrets import MaskedArguments, remember
from toolkit.datasets._api import rank_from_environment
from toolkit.diagnostics._api import printable
from toolkit.params._api import check, split_config
from toolkit.runs._launch._observing import resume_command
from toolkit.runs._live import _ranks
from toolkit.runs._live._lifecycle import is_clean_exit, print_crash, recording, taking_part
from toolkit.runs._live._opening import RunRequest, Skipping, changes_from_saved
from toolkit.runs._live._run import attempt_of
from toolkit.runs._participants._participant import Attempt
from toolkit.runs._participants._stopping import STOPPED
from toolkit.runs._resume import (
    Handover,
    config_file,
    recorded_overrides,
    saved_tree,
    script_command,
    secret_overrides,
)
from toolkit.runs._store import _undo
from toolkit.runs._store._folder import RunFolder, locked
from toolkit.runs._store._positions import first_nan


def run_config(config: str, request: RunRequest) -> int:
    """Load, check and run `config`: a file, `file.py:function`, or another run's folder."""
    remember(MaskedArguments(request.overrides).secrets)
    file, function = split_config(config)
    earlier = RunFolder(file)
    if earlier.holds_run():
        request = replace(request, repeats=earlier.read())
        file, function = config_file(earlier), earlier.read().function
    if request.dir is not None and RunFolder(request.dir).holds_run() and request.resume:
        folder = RunFolder(request.dir)
        _finish_undoing(folder)
        record = folder.read()
        check_same_config(folder, record, file, function)
        if not earlier.holds_run():
            check_same_settings(folder, record, config, request.overrides)
        return resume_run(folder, replace(request, overrides=_news(request.overrides, record)))
    if earlier.holds_run():
        tree = saved_tree(earlier, request.overrides)
    else:
        tree = checked_tree(config, request.overrides)
    return _execute(tree, replace(request, config=file.absolute(), function=function))


def resume_run(
    folder: RunFolder, request: RunRequest, plan_skipping: Callable[[], Skipping] | None = None
) -> int:
    _finish_undoing(folder)
    record, request = folder.read(), replace(request, dir=folder.path, resume=True)
    if cwd := folder.locate(record.cwd):  # The config may hold relative paths.
        os.chdir(cwd)
    else:
        log.info("The run was started in %s, which is gone. Staying in %s.", record.cwd, Path.cwd())
    is_alone = "RANK" not in os.environ and rank_from_environment()[1] == 1
    if record.latest.distributed and is_alone and not record.observed:
        os.environ.update(_ranks.one_rank_environment())
    if plan_skipping and rank_from_environment()[0] == 0:  # The others read it in the record.
        request = replace(request, skipping=plan_skipping())
    if record.observed:
        resume_command(folder, record.observed, request)
    if record.config is None:
        command, overrides = script_command(folder, request.overrides)
        handover = Handover(str(folder.path), overrides, request.options)
        os.execve(sys.executable, command, {**os.environ, **handover.environment()})
    tree = saved_tree(folder, request.overrides)
    return _execute(tree, replace(request, config=config_file(folder)))


def checked_tree(config: str, overrides: Sequence[str]) -> params.Params:
    tree = params.load(config, *overrides)
    check(tree)
    if not hasattr(tree, "Instantiate"):
        raise ToolkitValueError(
            f"{config} has settings, but names nothing to run. Make its root a call: "
            "params.of(train, ...) in Python, or a top-level `class` key in a data file."
        )
    return tree


def check_same_config(
    folder: RunFolder, record: RunRecord, file: Path, function: str | None
) -> None:
    def spelt(name: str, function: str | None) -> str:
        return name if function in (None, "config") else f"{name}:{function}"

    made_from = spelt(Path(record.config or "a script").name, record.function)
    if made_from != (given := spelt(file.name, function)):
        raise ToolkitValueError(f"{folder} is a run of {made_from}, not of {given}.")


def check_same_settings(
    folder: RunFolder, record: RunRecord, config: str, overrides: Sequence[str]
) -> None:
    """The run goes on with its saved values, so the file must still give those."""
    first, *later = record.attempts
    tree = params.load(config, *recorded_overrides(folder, [first]), *secret_overrides(overrides))
    if changes := changes_from_saved(folder, tree.Override(*recorded_overrides(folder, later))):
        raise ResumeRefusedError(
            f"{config} no longer makes the config of the run {folder}: "
            f"{'; '.join(changes.values())}. To go on with the run's own values: "
            f"{folder.command('resume')}. To change some, add them to that command as KEY=VALUE."
        )


def _finish_undoing(folder: RunFolder) -> None:
    """A launcher may have killed a refused resume before it had put the saved config back."""
    if _undo.is_due(folder) and rank_from_environment()[0] == 0:
        with locked(folder):
            _undo.undo_if_due(folder)


def _news(overrides: tuple[str, ...], record: RunRecord) -> tuple[str, ...]:
    """Leave out what a requeued command only repeats: a choice of Hydra's cannot be made twice."""
    shown = MaskedArguments(overrides).shown
    first, *later = (attempt.overrides for attempt in record.attempts)
    is_repeat = shown == first and all(set(given) <= set(first) for given in later)
    return secret_overrides(overrides) if is_repeat else overrides


def _execute(tree: params.Params, request: RunRequest) -> int:
    attempt = None
    try:
        with recording(tree, request, functools.partial(taking_part, fatal=True)) as run:
            attempt = attempt_of(run)
            if attempt.rank == 0:
                print(_greeting(attempt))
            if len(attempt.record.attempts) > 1 and not request.resume:  # torchrun's restart.
                tree = saved_tree(attempt.folder, secret_overrides(request.overrides))
            run_target(tree)
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 0
        end = attempt.end if attempt else None
        if end and end.status == "stopped" and not end.is_refused:
            return code or STOPPED
        if attempt and print_crash(attempt, error):
            return code or (128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
        if is_clean_exit(error):
            return 0
        raise
    if run.rank == 0:
        print(_farewell(attempt_of(run).folder))
    return 0


def _greeting(attempt: Attempt) -> str:
    if len(attempt.record.attempts) == 1:
        return f"Run folder: {attempt.folder}"
    if attempt.resumed_from:
        return f"Resuming {attempt.folder} from {attempt.resumed_from}, at step {attempt.step}"
    why = "" if attempt.record.latest.skipped else ": it has no checkpoint"  # A skip has said why.
    return f"Resuming {attempt.folder} from the start{why}"


def _farewell(folder: RunFolder) -> str:
    if (nan := first_nan(folder)) is None:
        return f"Done: {folder}"
    command = folder.command("replay", "--isolate")
    return printable(f"Done, but {nan}: {folder}\nTo find the cause: {command}")


def run_target(tree: params.Params) -> None:
    """Build the tree, and do whatever work its target has only handed back."""
    result: Any = tree.Instantiate()
    futures = sys.modules.get("concurrent.futures")
    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        import asyncio

        asyncio.run(_awaited(result))
    elif inspect.isgenerator(result) or isinstance(result, map | filter):
        collections.deque(result, maxlen=0)
    elif futures and isinstance(result, futures.Future):
        result.result()
    elif isinstance(result, functools.partial) and result.func is tree.cls:
        raise ToolkitValueError(
            "The config's root is a params.partial, so nothing was called. Make it params.of."
        )


async def _awaited(work: Awaitable[object] | AsyncIterator[object]) -> None:
    if isinstance(work, AsyncIterator):
        async for _ in work:
            pass
    else:
        await work
