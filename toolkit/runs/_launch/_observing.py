"""`toolkit run -- COMMAND`: a run of a program that knows nothing of it.

The command takes this process's place, so its status, signals and terminal are its own. A start-up
hook then calls `begin` in the Python that runs the program.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from toolkit import _startup
from toolkit._errors import ToolkitError, ToolkitFileNotFoundError, ToolkitValueError
from toolkit._logging import log
from toolkit._run_record import Command
from toolkit._secrets import MaskedArguments, in_variable
from toolkit.diagnostics._api import printable
from toolkit.params._api import tree_of
from toolkit.runs import _resume
from toolkit.runs._launch._lifetime import last_to_the_end
from toolkit.runs._launch._spawning import lending, observe, observe_in_trial
from toolkit.runs._launch._start import trial_server
from toolkit.runs._live._lifecycle import recording
from toolkit.runs._live._opening import RunRequest, Skipping, own_script
from toolkit.runs._participants._environment import OF_THE_MOMENT
from toolkit.runs._store._checkpoints import trainer_checkpoints
from toolkit.runs._store._folder import RUNS, RunFolder

_HASH_SEED = "PYTHONHASHSEED"
_POLL_SECONDS = 0.1


def run_command(command: Sequence[str], request: RunRequest) -> NoReturn:
    if request.seed is not None:
        raise ToolkitValueError(
            "--seed would change the program's numbers. Give the program its own flag, after --."
        )
    is_resume = request.resume and request.dir and (folder := RunFolder(request.dir)).holds_run()
    if is_resume and folder.read().observed is None:
        raise ToolkitValueError(f"{folder} is no run of a command: {folder.command('resume')}")
    _become(command, [], request, {})


def resume_command(folder: RunFolder, first: Command, request: RunRequest) -> NoReturn:
    """Start the command again. What the user adds to it is the program's own way to resume."""
    record = folder.read()
    words, cwd, variables = first.words, first.cwd, {}
    if folder.one_of_several.exists():  # The whole command would train the others again too.
        last = record.latest
        if last.launch or (last.distributed and last.world_size > 1 and not first.part):
            raise ToolkitValueError(
                f"{folder} is one of several runs that its command has made, and a launcher "
                f"started its ranks. Give that launcher's own command: toolkit run --dir "
                f"{shlex.quote(str(folder))} --resume -- COMMAND"
            )
        log.info("Its command has made other runs too, so only this run's program is started.")
        words, cwd, variables = record.command, record.cwd, first.variables
    command, added = _resume.with_secrets(folder, words, request.overrides)
    if added:
        tags = request.skipping.tags if request.skipping else {}
        request = replace(request, skipping=Skipping(tags, None))
    os.chdir(folder.locate(cwd) or os.curdir)
    _become(command, added, request, variables)


def _become(
    words: Sequence[str], added: Sequence[str], request: RunRequest, variables: dict[str, str]
) -> NoReturn:
    command = [*words, *added]
    if (program := shutil.which(command[0])) is None:
        raise ToolkitFileNotFoundError(f"There is no program {command[0]!r} to run.")
    is_python = re.fullmatch(r"(python|pypy)[\d.t]*", os.path.basename(program))
    flags = next((at for at, word in enumerate(command[1:], 1) if word[:1] != "-"), None)
    if is_python and any(re.match(r"-[a-zA-Z]*[IES]", word) for word in command[1:flags]):
        raise ToolkitValueError("With -I, -E or -S, Python ignores the hook that begins the run.")
    is_direct = bool(is_python) or os.path.basename(program) in _startup.LAUNCHERS
    identity = os.urandom(8).hex()
    title = next((Path(word).stem for word in command if word.endswith((".py", ".sh"))), "run")
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{title}-{identity[:4]}"
    folder = RunFolder(request.dir or RUNS / name)
    shown = [MaskedArguments(some).shown for some in (words, added)]
    orders = {
        "process": os.getpid(),
        "dir": str(folder.path),
        "is_named": request.dir is not None,
        "options": request.options,
        "command": [*shown, os.getcwd(), identity, is_direct],
        "known": [_digest(*variable) for variable in os.environ.items()],
    }
    os.environ.update(variables)
    # A set of strings would have another order in each attempt and trial.
    earlier = folder.read().observed if folder.holds_run() else None
    accident = earlier and earlier.variables.get(_HASH_SEED)
    os.environ.setdefault(_HASH_SEED, accident or str(int(identity[-8:], 16)))
    if not is_direct:
        _tell_if_no_run_is_made(folder)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has had them ignored.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, _startup.environment_with_hook(os.environ, orders))


def _tell_if_no_run_is_made(folder: RunFolder) -> None:
    """Leave a child behind for it: a shell script may drop the hook, and nothing would tell."""
    command = os.getpid()
    if os.fork():
        return
    try:
        os.setsid()
        os.closerange(0, 2)
        while os.getppid() == command and not folder.holds_run():
            time.sleep(_POLL_SECONDS)
        if not folder.holds_run():
            print(
                f"warning: No Python under this command has made the run {folder}. One that "
                "imports NumPy or PyTorch does, unless PYTHONPATH was replaced: a script must "
                "add to it, as in PYTHONPATH=$PYTHONPATH:src.",
                file=sys.stderr,
                flush=True,
            )
    finally:
        os._exit(0)


def begin(orders: dict[str, Any]) -> None:
    """Make this process's program a run, or a trial of one, until it ends."""
    _startup.take_ownership(is_driver="command" in orders)  # A trial has no command.
    if _starts_its_own_run():
        return
    try:
        if handover := _resume.receive():
            trial_server().find_run_again(handover)
            session = trial_server().serving_trials(handover)
        else:
            session = recording(tree_of({}), _request(orders), lending)
        run = session.__enter__()
    except ToolkitError as error:  # Nothing has been trained yet, so end as a command does.
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
        os._exit(2)
    last_to_the_end(session, run)
    if run.replaying and (observed := run._attempt.record.observed) and observed.part:
        observe_in_trial(run, observed.part)
    else:
        observe(run)
    if run.rank == 0 and not run.replaying and str(run.dir) == orders["dir"]:
        print(_greeting(run._attempt.folder), file=sys.stderr)


def _starts_its_own_run() -> bool:
    """`runs.start` would take our run's place anyway, but this spares making it."""
    with contextlib.suppress(OSError):
        script = own_script()
        return bool(script and re.search(rb"(?m)^[^#\n]*\bruns\.start\(", script.read_bytes()))
    return False


def _request(orders: dict[str, Any]) -> RunRequest:
    known = set(orders["known"])
    variables = {
        name: value
        for name, value in os.environ.items()
        if not (_digest(name, value) in known or OF_THE_MOMENT.search(name))
        and not in_variable(name, value)
    }
    paths = variables.pop("PYTHONPATH", "").split(os.pathsep)
    if paths := [path for path in paths if path not in ("", _startup.SITE)]:
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    command = replace(Command(*orders["command"]), variables=variables)
    request = RunRequest(orders["dir"], observed=command, is_dir_chosen=orders["is_named"])
    return request.with_options(orders["options"])


def _digest(name: str, value: str) -> int:
    return zlib.crc32(os.fsencode(f"{name}={value}"))


def _greeting(folder: RunFolder) -> str:
    record = folder.read()
    if len(record.attempts) == 1:
        return f"Run folder: {folder}"
    if record.latest.checkpoint and (saved := trainer_checkpoints(folder)):
        file, step = saved[0].state["file"], saved[0].step
        return f"Resuming {folder} at step {step}, from the Trainer's checkpoint {file}"
    if record.observed and record.observed.added:
        return (
            f"Starting the program of {folder} again, with your arguments. Where it goes on is up "
            "to the program; the run counts its steps from 1."
        )
    return (
        f"Starting the program of {folder} again from the beginning. If it looks for its own "
        "checkpoint, it goes on from that. If it has a flag to resume with, give that: "
        f"{folder.command('resume', '-- FLAG')}"
    )
