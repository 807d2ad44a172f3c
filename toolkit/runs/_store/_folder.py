"""A run's folder: its layout, its `run.json`, and its lock."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from toolkit._errors import (
    ToolkitFileNotFoundError,
    ToolkitRuntimeError,
    ToolkitValueError,
    contextmanager,
)
from toolkit._files import write_atomically
from toolkit._run_record import RECORD_NAME, RunRecord, Status, locate_recorded, read_record

RUNS = Path("runs")
_URL = re.compile(r"[A-Za-z][A-Za-z\d+.-]+:/")  # `Path` makes one slash of the two.


def refuse_url(path: str | os.PathLike[str]) -> None:
    if _URL.match(os.fspath(path)):
        raise ToolkitValueError(
            f"A run needs a folder on a mounted file system; {os.fspath(path)!r} is a URL. "
            "Choose a local or shared folder, and copy it afterwards."
        )


class RunFolder:
    """Where each thing is. docs/formats.md describes the files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        refuse_url(path)
        # Absolute, because the user's code may change the working folder.
        self.path = Path(os.path.abspath(path))
        self.record = self.path / RECORD_NAME
        self.params = (self.path / "params.txt", self.path / "params.pb")
        self.config_copy = self.path / "config"
        self.git_diff = self.path / "git.diff"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.restored = self.path / "restored"
        self.crashes = self.path / "crashes"
        self.earlier = self.path / "earlier"
        self.state = self.path / ".state"
        self.lock = self.state / "lock"
        self.drafts = self.state / "drafts"
        self.positions = self.state / "positions"
        self.live = self.state / "live"
        self.notices = self.live / "notices"
        self.agents = self.state / "agents"
        self.random = self.state / "random"
        self.reserve = self.state / "reserve"
        self.steps = self.state / "steps.jsonl"
        self.tails = self.state / "tails.jsonl"
        self.batches = self.state / "batches.jsonl"
        self.data = self.state / "data.jsonl"
        self.outputs = self.state / "outputs"
        self.code = self.state / "code"
        self.undo = self.state / "undo"
        self.nan_notes = self.state / "nan"
        self.findings = self.state / "findings.json"
        self.one_of_several = self.state / "one-of-several"  # Its command has made other runs too.
        self.at_failure = self.state / "failure"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        if not folder.holds_run():
            found = "it has no run.json" if folder.path.exists() else "it does not exist"
            raise ToolkitFileNotFoundError(
                f"{os.fspath(path)!r} is not a run's folder: {found}. `toolkit runs` lists runs."
            )
        return folder

    def __str__(self) -> str:
        """The shortest spelling, for messages and for commands to paste."""
        here = Path.cwd()
        inside = self.path.is_relative_to(here) and self.path != here
        shown = str(self.path.relative_to(here) if inside else self.path)
        return f"./{shown}" if shown.startswith("-") else shown

    def command(self, verb: str, *options: str) -> str:
        """Return a command on this run, for the user to paste."""
        return " ".join(["toolkit", verb, shlex.quote(str(self)), *options])

    def holds_run(self) -> bool:
        return self.record.is_file()

    def locate(self, recorded: str) -> Path | None:
        """Find a path that the run recorded, also if it has since moved together with the run."""
        return locate_recorded(self.path, recorded)

    def output(self, rank: int) -> Path:
        return self.path / ("output.log" if rank == 0 else f"output.rank{rank}.log")

    def crash(self, rank: int, world_size: int, suffix: str) -> Path:
        if world_size == 1:
            return self.path / f"crash{suffix}"
        return self.crashes / f"rank{rank}{suffix}"

    def crash_files(self) -> list[Path]:
        paths = (self.crash(0, 1, ".txt"), self.crash(0, 1, ".json"), self.crashes)
        return [path for path in paths if path.exists()]

    def of_one_attempt(self) -> list[Path]:
        """Return what describes the last attempt alone, and a resume moves to `earlier/`."""
        return [*self.crash_files(), *filter(Path.exists, (self.config_copy, self.git_diff))]

    def read(self) -> RunRecord:
        return read_record(self.path)

    def write(self, record: RunRecord) -> None:
        write_atomically(self.record, record.to_json())


def find_runs(root: Path, depth: int = 4) -> list[RunFolder]:
    """Return the runs at or under `root`."""
    folder = RunFolder(root)
    if folder.holds_run():
        return [folder]
    children = sorted(root.glob("[!.]*/")) if depth else []
    return [run for child in children for run in find_runs(child, depth - 1)]


def last_sign_of_life(folder: RunFolder, record: RunRecord) -> float:
    files = [folder.metrics, folder.output(0), *folder.positions.glob("*")]
    return max([record.latest.started, *(f.stat().st_mtime for f in files if f.exists())])


def discard(path: Path) -> None:
    """Delete what can be. Of a link, only the link goes: its target is the user's."""
    with contextlib.suppress(OSError):
        is_folder = path.is_dir() and not path.is_symlink()
        shutil.rmtree(path, ignore_errors=True) if is_folder else path.unlink()


def record_status(folder: RunFolder, status: Status) -> None:
    """A crash on any rank outranks the rest: a launcher stops the other ranks because of it."""
    if status in ("done", "stopped") and folder.crash_files():
        return
    record = folder.read()
    if record.status != status:  # Else another rank has said it.
        record.status, record.latest.ended = status, time.time()
        folder.write(record)


# The lock lasts as long as its process: it keeps others out, and tells alive from dead. `flock`
# does that on one machine. Many clusters have none, or one that other machines do not see, so the
# holder also keeps its name and the time in the lock's file.

# `is_alive` takes the lock for an instant, which must not turn a resume away.
_PATIENCE_SECONDS = 0.5
# After an elastic restart, the old rank 0 may still be ending on another machine.
_RESTART_SECONDS = 60
_HEARTBEAT_SECONDS = 5
_LEASE_SECONDS = 60  # After so long without a heartbeat, a holder on another machine is dead.

_held: dict[int, float] = {}  # The time of each descriptor's last heartbeat.


class _Holder(NamedTuple):
    host: str
    pid: int
    time: float


@contextmanager
def locked(folder: RunFolder, *, is_restart: bool = False) -> Iterator[None]:
    """Be the only process that runs in this folder."""
    folder.state.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, folder, _RESTART_SECONDS if is_restart else _PATIENCE_SECONDS)
    except BaseException:
        _held.pop(descriptor, None)
        os.close(descriptor)
        raise
    try:
        yield
    finally:
        if _held.pop(descriptor, None):
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, 0)
            os.close(descriptor)


def heartbeat() -> None:
    """Renew this process's locks, if that is due."""
    for descriptor, last in list(_held.items()):
        if time.time() > last + _HEARTBEAT_SECONDS:
            _sign(descriptor)


def is_alive(folder: RunFolder) -> bool:
    """Tell whether a process is running in this folder."""
    try:
        with folder.lock.open("rb") as file:
            has_flock = _flock(file.fileno(), fcntl.LOCK_SH)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return _living_holder(folder, has_flock=has_flock) is not None


def _acquire(descriptor: int, folder: RunFolder, seconds: float) -> None:
    deadline, first_seen = time.monotonic() + seconds, None
    while True:
        is_in_doubt = False
        with contextlib.suppress(BlockingIOError):
            has_flock = _flock(descriptor, fcntl.LOCK_EX)
            if (holder := _living_holder(folder, has_flock=has_flock)) is None:
                own = _sign(descriptor)
                if not has_flock:  # Of two that signed at once, the later one stays.
                    time.sleep(_PATIENCE_SECONDS)
                if has_flock or _read_holder(folder) in (own, None):
                    return
            else:  # One that was killed on another machine is waited out, as a requeue needs.
                first_seen = first_seen or holder
                is_in_doubt = holder == first_seen and holder.host != socket.gethostname()
        if time.monotonic() > deadline and not is_in_doubt:
            raise ToolkitRuntimeError(
                f"The run {folder} is still running in another process. Stop that one first."
            )
        time.sleep(0.02)


def _flock(descriptor: int, kind: int) -> bool:
    """Return False on a file system without locks. `BlockingIOError` means that it is taken."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _sign(descriptor: int) -> _Holder:
    holder = _Holder(socket.gethostname(), os.getpid(), time.time())
    _held[descriptor] = holder.time
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, json.dumps(holder).ljust(320).encode(), 0)
        os.fsync(descriptor)  # NFS would keep it from other machines.
    return holder


def _read_holder(folder: RunFolder) -> _Holder | None:
    try:
        return _Holder(*json.loads(folder.lock.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _living_holder(folder: RunFolder, *, has_flock: bool) -> _Holder | None:
    """Return the holder that `flock`, which has found none, could not have seen."""
    if (holder := _read_holder(folder)) is None:
        return None
    if holder.host != socket.gethostname():
        return holder if abs(time.time() - holder.time) < _LEASE_SECONDS else None
    if has_flock:
        return None
    try:
        os.kill(holder.pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:  # It is another user's.
        pass
    return holder


def _let_go_in_child() -> None:
    # A forked worker shares the lock, and would make a killed run look alive.
    while _held:
        os.close(_held.popitem()[0])


os.register_at_fork(after_in_child=_let_go_in_child)
