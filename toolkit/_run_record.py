"""A run's `run.json`. It is here because `params` needs it as well as `runs`."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from toolkit._errors import ToolkitValueError
from toolkit._files import write_atomically

RECORD_NAME = "run.json"
NEWEST_VERSION = 3

Status = Literal["running", "done", "crashed", "interrupted", "stopped", "died"]
_Record = TypeVar("_Record", "RunRecord", "AttemptRecord", "GitState", "Command")

# The file lacks these keys, and does not have them as null, while their values are unknown.
_OPTIONAL_KEYS = ("dir", "step", "ended", "observed", "part")


@dataclass
class GitState:
    commit: str
    branch: str
    dirty: bool


@dataclass
class Command:
    """What `toolkit run --` was given.

    Attributes:
        added: What the last resume has put after the `words`.
        id: Is the same in all the programs that one such command starts.
        is_direct: It is Python or a launcher of ranks, and no script that may start many programs.
        variables: Those that the command has set for the program, as a shell script may.
        part: Who had the run last, if the program spawns ranks: `spawn1` for those of its first
            call, and `after-spawn1` for the program itself once they have ended without a step.
    """

    words: list[str]
    added: list[str]
    cwd: str
    id: str
    is_direct: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    part: str | None = None


@dataclass
class AttemptRecord:
    """One start or resume.

    Attributes:
        changes: Describes each setting that differs from the attempt before.
        skipped: By loader, the tags that it was the first to leave out.
        checkpoint: The name of the one that it began at, and `step` its step. Version 1 has none.
        launch: What stays the same across torchrun's restarts; `agent` names that torchrun.
    """

    command: list[str]
    cwd: str
    host: str
    pid: int
    started: float
    versions: dict[str, str]
    git: GitState | None
    overrides: list[str]
    changes: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    checkpoint: str | None = None
    step: int | None = None
    world_size: int = 1
    distributed: bool = False
    launch: str | None = None
    agent: str | None = None
    ended: float | None = None


@dataclass
class RunRecord:
    """The fields are in the file's order. One that an older version lacks has its default.

    Attributes:
        config: The config file and its `function`; or else `script`, the user's own. A notebook
            has neither.
        job_command: Starts this run alone, where `command` starts a whole sweep.
        observed: For a program that knows nothing of the run. `command` is then its own process's.
        first_version: The version that the run was started with, whose numbers it goes on with.
        skipped: By loader, all the tags that it leaves out.
        secret_variables: The environment variables that gave the config its secrets.
    """

    status: Status = "running"
    dir: str | None = None
    config: str | None = None
    function: str | None = None
    script: str | None = None
    job_command: list[str] | None = None
    observed: Command | None = None
    seed: int = 0
    seed_given: bool = False
    first_version: int = NEWEST_VERSION
    skipped: dict[str, list[str]] = field(default_factory=dict)
    attempts: list[AttemptRecord] = field(default_factory=list)
    secret_variables: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    cwd: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    git: GitState | None = None
    trackers: list[str] = field(default_factory=list)
    stall: float | None = None
    stop_on_nan: bool | None = None
    inexact: bool = False

    @property
    def latest(self) -> AttemptRecord:
        return self.attempts[-1]

    @property
    def source(self) -> str | None:
        """The file that the program begins in."""
        return self.config or self.script

    def to_json(self) -> str:
        """A line for each key. `indent` would take Python's slow encoder through every version."""

        def known(record: object) -> dict[str, Any]:
            return {
                k: v for k, v in vars(record).items() if not (v is None and k in _OPTIONAL_KEYS)
            }

        items = {"version": NEWEST_VERSION, **known(self)}.items()
        lines = ",\n".join(f'  "{key}": {json.dumps(value, default=known)}' for key, value in items)
        return f"{{\n{lines}\n}}\n"


def read_record(folder: Path) -> RunRecord:
    """Return the record of the run in `folder`, in whichever version it was written."""
    file = folder / RECORD_NAME
    data = read_json(file)
    version = data.get("version")
    if not isinstance(version, int) or "attempts" not in data:
        raise ToolkitValueError(f"{file} was not written by the toolkit.")
    if version > NEWEST_VERSION:
        raise ToolkitValueError(
            f"{file} has format version {version}, and this toolkit reads up to "
            f"{NEWEST_VERSION}. Upgrade the toolkit."
        )
    data.setdefault("first_version", version)
    if version == 1 and data.get("tensorboard"):
        data["trackers"] = ["tensorboard"]
    if version < 3:  # False was the default then, and no choice.
        data["stop_on_nan"] = data.get("stop_on_nan") or None
    try:
        attempts = [_from_json(AttemptRecord, attempt) for attempt in data["attempts"]]
        return _from_json(RunRecord, data | {"attempts": attempts})
    except (TypeError, AttributeError) as error:
        raise ToolkitValueError(f"{file} is damaged: {error}") from None


def _from_json(kind: type[_Record], data: dict[str, Any]) -> _Record:
    if data.get("git"):
        data = data | {"git": _from_json(GitState, data["git"])}
    if data.get("observed"):
        data = data | {"observed": _from_json(Command, data["observed"])}
    return kind(**{one.name: data[one.name] for one in fields(kind) if one.name in data})


def locate_recorded(folder: Path, recorded: str) -> Path | None:
    """Find a path that the run recorded, also if it has since moved together with the run.

    A run that was copied with its project belongs to the copy, and must not write into the first.
    """
    home, record = os.path.abspath(folder), read_record(folder)

    def moved(path: str) -> str:
        return os.path.normpath(os.path.join(home, os.path.relpath(path, record.dir or home)))

    is_with_project = record.source is not None and os.path.exists(moved(record.source))
    places = (moved(recorded), recorded) if is_with_project else (recorded, moved(recorded))
    return next((Path(path) for path in places if os.path.exists(path)), None)


def read_json(path: Path) -> dict[str, Any]:
    """Read one of the JSON objects in a run's folder."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ToolkitValueError(f"{path} is damaged: {error}") from None
    if not isinstance(data, dict):
        raise ToolkitValueError(f"{path} is damaged: expected a JSON object.")
    return data


def write_json(path: Path, data: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(data))
