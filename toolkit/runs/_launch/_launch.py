"""Running a config file, and going on with a run. Both return the process's exit status."""

import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit import params
from toolkit._errors import ToolkitFileNotFoundError, ToolkitValueError
from toolkit._secrets import HIDDEN
from toolkit.params._api import check, fill_unsaved, import_config, split_config, unsaved_keys
from toolkit.runs._launch._handover import Handover
from toolkit.runs._live import _ranks
from toolkit.runs._live._lifecycle import is_clean_exit, print_crash, recording
from toolkit.runs._live._opening import Request
from toolkit.runs._live._run import Run
from toolkit.runs._store._folder import RunFolder

CRASHED = 1
INTERRUPTED = 128 + signal.SIGINT


def run_config(config: str, request: Request) -> int:
    """Load, check and run `config`: a file, `file.py:function`, or another run's folder."""
    file, function = split_config(config)
    if request.resume and request.dir is None:
        raise ToolkitValueError("--resume needs --dir, the folder in which to look for the run.")
    if request.dir is not None and request.resume and RunFolder(request.dir).holds_run():
        folder = RunFolder(request.dir)
        made_from = Path(folder.read()["config"] or "a script").name
        if made_from != file.name:
            raise ToolkitValueError(f"{folder} is a run of {made_from}, not of {file.name}.")
        return resume_run(folder, request.overrides)
    if (earlier := RunFolder(file)).holds_run():
        tree = saved_tree(earlier, request.overrides)
        file, function = _config_file(earlier), earlier.read()["function"]
    else:
        tree = checked_tree(config, request.overrides)
    return _execute(tree, dataclasses.replace(request, config=file.absolute(), function=function))


def resume_run(folder: RunFolder, overrides: Sequence[str]) -> int:
    record = folder.read()
    if cwd := folder.locate(record["cwd"]):  # The config may hold relative paths.
        os.chdir(cwd)
    else:
        _say(f"The run was started in {record['cwd']}, which is gone. Staying in {os.getcwd()}.")
    if record["attempts"][-1]["distributed"] and not {"RANK", "SLURM_STEP_ID"} & set(os.environ):
        os.environ.update(_ranks.one_rank_environment())
    if record["config"] is None:
        handover = Handover(str(folder.path), list(overrides))
        os.execve(sys.executable, script_command(folder), {**os.environ, **handover.environment()})
    tree = saved_tree(folder, overrides)
    file = _config_file(folder)
    return _execute(tree, Request(folder.path, resume=True, config=file, overrides=(*overrides,)))


def checked_tree(config: str, overrides: Sequence[str]) -> params.Params:
    tree = params.load(config, *overrides)
    check(tree)
    if not hasattr(tree, "Instantiate"):
        raise ToolkitValueError(
            f"{config} has settings, but names nothing to run. Make its root a call: "
            "params.of(train, ...) in Python, or a top-level `class` key in a data file."
        )
    return tree


def saved_tree(folder: RunFolder, overrides: Sequence[str] = ()) -> params.Params:
    """Return the run's saved values, bound to today's code."""
    record = folder.read()
    file = _config_file(folder)
    import_config(file)
    tree = params.load(folder.path)
    if unsaved := unsaved_keys(tree):
        config = f"{file}:{record['function']}" if record["function"] else file
        first = record["attempts"][0]["overrides"]
        fill_unsaved(tree, params.load(config, *(o for o in first if HIDDEN not in o)))
    given = [item for attempt in record["attempts"] for item in attempt["overrides"]]
    given = [item for item in given if HIDDEN in item]
    for key in (_keys(given) & set(unsaved)) - _keys(overrides):
        _say(f"warning: {key} was not saved, as it held a secret. To set it, give it again.")
    check(tree.Override(*overrides))
    return tree


def _keys(overrides: Sequence[str]) -> set[str]:
    return {item.partition("=")[0] for item in overrides}


def script_command(folder: RunFolder) -> list[str]:
    """Return the command that starts a run's own script again."""
    record = folder.read()
    if record["script"] is None:
        raise ToolkitValueError(
            f"The run {folder} was made by runs.start() in a notebook or under another program, "
            "so there is nothing to start again. To go on with it from there, call "
            f"runs.start(tree, dir={str(folder)!r}, resume=True)."
        )
    return [sys.executable, *record["command"][1:]]


def _config_file(folder: RunFolder) -> Path:
    recorded = folder.read()["config"]
    if recorded is None:
        raise ToolkitValueError("That run was made by a script, not from a config file.")
    if (file := folder.locate(recorded)) is None:
        raise ToolkitFileNotFoundError(
            f"The run {folder} takes its code from {recorded}, which is gone. "
            f"Put it back; there is a copy in {folder.config_copy}."
        )
    return file


def _execute(tree: params.Params, request: Request) -> int:
    run = None
    try:
        with recording(tree, request, fatal=True) as run:
            attempts = run._folder.read()["attempts"]
            if run.rank == 0:
                print(_greeting(run, attempts))
            if len(attempts) > 1 and not request.resume:  # torchrun has restarted us.
                tree = saved_tree(run._folder)
            tree.Instantiate()
    except BaseException as error:
        if run is None or run._report is None:
            if is_clean_exit(error):
                return 0
            raise
        print_crash(run, run._report, error)
        return _exit_status(error)
    if run.rank == 0:
        print(f"Done: {run._folder}")
    return 0


def _greeting(run: Run, attempts: list[dict[str, Any]]) -> str:
    if len(attempts) == 1:
        return f"Run folder: {run._folder}"
    if checkpoint := attempts[-1]["checkpoint"]:
        return f"Resuming {run._folder} from checkpoint {checkpoint}, at step {run.step}"
    return f"Resuming {run._folder} from the start: it has no checkpoint"


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else CRASHED


def _say(message: str) -> None:
    print(message, file=sys.stderr)
