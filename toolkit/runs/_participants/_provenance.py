"""What a run was made from: the user's own source files, its data, the packages and the git state.

Each attempt lists its files in `.state/code/attempt<N>.jsonl`. A copy lies under the digest of its
content, so an unchanged file is stored once.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import stat
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from toolkit import ToolkitError, params
from toolkit._files import write_atomically
from toolkit._libraries import Patches, library_of
from toolkit._run_record import GitState, RunRecord
from toolkit._secrets import HIDDEN, hide_known, is_secret_name, listeners, redact_file
from toolkit.datasets._api import LoaderHandle, cache_root
from toolkit.runs._participants._participant import Attempt, CheckpointEvent, EndEvent, Participant
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._inputs import MOST_FILES, DataFile, LoaderData
from toolkit.runs._store._metrics import LineFile

# A file past these limits has a digest, and no copy.
_MAX_FILE_BYTES = 1_000_000
_MAX_ATTEMPT_BYTES = 10_000_000
_MAX_DIFF_BYTES = 10_000_000
_GIT_SECONDS = 20

# Past these limits, a data file's digest is of some blocks of it.
_MAX_DATA_FILE_BYTES, _MAX_DATA_BYTES = 64 << 20, 256 << 20
_BLOCKS, _BLOCK_BYTES = 16, 16 << 10
_MAX_CREDENTIAL_FILE_BYTES = 4096
_CODE_SUFFIXES = (".py", ".pyc", *EXTENSION_SUFFIXES)
_INPUT_SETTING = re.compile(r"(?!.*(out|log|save)).*(data|file|path|input|corpus|train|val|test)")
# The system's files, and hidden ones, which hold caches and credentials.
NO_DATA = re.compile(r"^/(proc|sys|dev(?!/shm)|etc|run|usr/(lib|share))/|(^|/)(\.|torchinductor_)")


class ChangedSource(NamedTuple):
    """One of the user's files that is no longer as the run had it.

    Attributes:
        path: Where it is today, or was, if it is gone.
        copy: What the run has kept of it; None if it was too large or compiled, or is damaged.
        is_whole: Whether `copy` is exactly what ran. One with a credential hidden is not.
    """

    path: Path
    copy: Path | None
    is_whole: bool


class KeptFile(NamedTuple):
    """A line of an attempt's list. With `has_secrets`, the digest is that of the copy.

    The file's own digest, beside a copy that lacks only a password, would confirm a guess at it.
    """

    path: str
    digest: str
    has_secrets: bool

    def copy_in(self, folder: RunFolder) -> Path:
        return folder.code / self.digest / Path(self.path).name


class SourceKeeper(Participant):
    """Keeps the program's file and the user's own modules, as rank 0 and its forks import them."""

    def __init__(self, attempt: Attempt, on_source: Callable[[str], None]) -> None:
        super().__init__(attempt)
        self._on_source = on_source
        self._is_wanted = attempt.rank == 0 and attempt.record.source is not None
        self._list = LineFile(_list_of(attempt.folder, len(attempt.record.attempts)))
        self._modules: set[str] = set()
        self._libraries: set[str] = set()
        self._files: set[str] = set()
        self._room = _MAX_ATTEMPT_BYTES
        self._patches = Patches()

    def start(self) -> None:
        if not (self._is_wanted and (source := self.attempt.record.source)):
            return
        self._keep(str(self.attempt.folder.locate(source) or source))
        self._keep_modules()
        original = SourceFileLoader.get_code

        # A late import is kept at once: the user may edit the file while the run goes on.
        def get_code(loader: SourceFileLoader, name: str) -> Any:
            self._keep(loader.path)
            return original(loader, name)

        listeners.append(self._hide)
        self._patches.on_undo(lambda: listeners.remove(self._hide))
        self._patches.replace(SourceFileLoader, "get_code", get_code)

    def checkpoint(self, event: CheckpointEvent) -> None:
        self._keep_modules()

    def end(self, event: EndEvent) -> None:
        self._keep_modules()

    def close(self) -> None:
        self._patches.undo()

    def _hide(self, secrets: list[str]) -> None:
        """A literal may prove to be a credential only later, as when it is put into a variable."""
        folder = self.attempt.folder
        with contextlib.suppress(OSError):
            for copy in [*folder.code.glob("*/*"), *folder.config_copy.glob("*")]:
                text = os.fsdecode(copy.read_bytes())
                if (shown := hide_known(text, secrets)) != text:
                    write_atomically(copy, os.fsencode(shown))
            text = folder.data.read_text("utf-8")  # It has the environment's variables.
            if (shown := hide_known(text, secrets)) != text:
                folder.data.write_text(shown, "utf-8")  # In place, since it is open.

    def _keep_modules(self) -> None:
        """Those from before the start, and those of other loaders, such as compiled ones."""
        names = sys.modules.copy().keys() - self._modules if self._is_wanted else set()
        self._modules |= names
        for name in sorted(names):
            if name.partition(".")[0] in self._libraries:  # Those have thousands.
                continue
            with contextlib.suppress(AttributeError, KeyError):
                # Through the dict, since a lazy module's attributes import things.
                file = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]
                self._keep(file)
                if isinstance(file, str) and library_of(file):
                    self._libraries.add(name)

    def _keep(self, file: object) -> None:
        if not isinstance(file, str) or library_of(file) or os.path.basename(file) == "toolkit":
            return
        with contextlib.suppress(OSError):  # A full disk must not fail an import.
            if (file := os.path.abspath(file)) not in self._files:
                self._files.add(file)
                self.attempt.folder.code.mkdir(exist_ok=True)
                self._list.append(self._store(Path(file)))

    def _store(self, file: Path) -> KeptFile:
        is_compiled = file.name.endswith((".pyc", *EXTENSION_SUFFIXES))
        if is_compiled or file.stat().st_size > min(_MAX_FILE_BYTES, self._room):
            return KeptFile(str(file), _digest(file.read_bytes()), False)
        content = file.read_bytes()
        self._room -= len(content)
        self._on_source(os.fsdecode(content))
        shown = redact_file(file.name, content)
        entry = KeptFile(str(file), _digest(shown), shown != content)
        if _content(copy := entry.copy_in(self.attempt.folder)) != shown:
            with contextlib.suppress(OSError):  # Its digest tells a reader that it is not whole.
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(shown)
        return entry


class DataKeeper(Participant):
    """Notes each file that rank 0 opens to read, and a sample of each loader's rows."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._notes, self._patches = LineFile(attempt.folder.data), Patches()
        self._loaders: set[str] = set()
        self._paths: set[str] = set()
        self._files_left, self._bytes_left = MOST_FILES, _MAX_DATA_BYTES

    def start(self) -> None:
        if self.attempt.rank > 0:
            return
        folder = self.attempt.folder
        if self.attempt.resumed_from is None and not self.attempt.part:
            folder.batches.unlink(missing_ok=True)
            folder.data.write_bytes(b"")
        self._ours = tuple(f"{path}{os.sep}" for path in (folder.path, cache_root()))
        hear_of_files(self._hear, self._patches)
        if self.attempt.record.config or self.attempt.record.observed:
            return
        with contextlib.suppress(ToolkitError):  # A script may have read its data before the run.
            for key, value in params.load(folder.path).ToDict(flat=True).items():
                for file in value if isinstance(value, list) else [value]:
                    if isinstance(file, str) and _INPUT_SETTING.match(key):
                        with contextlib.suppress(OSError, ValueError):
                            self.opened(file)

    def close(self) -> None:
        self._patches.undo()

    def sample(self, name: str, handle: LoaderHandle) -> None:
        if self.attempt.rank > 0 or name in self._loaders:
            return
        self._loaders.add(name)
        try:
            sample, is_whole = handle.source.stored_sample()
            data = LoaderData.of(handle.state(), sample, is_whole=is_whole)
        except Exception:  # Bad data fails in its turn, with its tag.
            data = LoaderData.of({}, {})
        with contextlib.suppress(OSError):
            self._notes.append({"loader": name, **data._asdict()})
        self._note_seed()

    def end(self, event: EndEvent) -> None:
        if self.attempt.rank == 0 and not self._loaders:
            self._note_seed()

    def _note_seed(self) -> None:
        """Of the generators, only PyTorch's tells what the program has seeded it with."""
        if torch := sys.modules.get("torch"):
            with contextlib.suppress(OSError):
                self._notes.append({"torch_seed": torch.initial_seed()})

    def _hear(self, file: str, is_written: bool) -> None:
        if not is_written:
            self.opened(file)

    def opened(self, file: str) -> None:
        if not self._files_left or file.endswith(_CODE_SUFFIXES) or library_of(file):
            return
        record, path = self.attempt.record, os.path.abspath(file)
        name = path.removeprefix(record.cwd + os.sep)
        is_other = path.startswith(self._ours) or path == record.source or NO_DATA.search(name)
        if is_other or path in self._paths or not stat.S_ISREG((status := os.stat(path)).st_mode):
            return
        self._paths.add(path)
        if not record.attempts[0].started <= status.st_mtime <= time.time() + 1:  # Else its output.
            self._files_left -= 1
            self._notes.append({"file": hide_known(name), **self._describe(path, status)._asdict()})

    def _describe(self, path: str, status: os.stat_result) -> DataFile:
        size = status.st_size
        with open(path, "rb") as file:
            if size <= _MAX_CREDENTIAL_FILE_BYTES:
                content = file.read()  # Its digest would confirm a guess at a password in it.
                if is_secret_name(Path(path).stem) or redact_file(path, content) != content:
                    return DataFile(None, None, None)
                return DataFile(size, _digest(content), None)
            if size <= max(min(_MAX_DATA_FILE_BYTES, self._bytes_left), _BLOCKS * _BLOCK_BYTES):
                self._bytes_left -= size
                return DataFile(size, hashlib.file_digest(file, "sha256").hexdigest()[:16], None)
            starts = (n * (size - _BLOCK_BYTES) // (_BLOCKS - 1) for n in range(_BLOCKS))
            blocks = b"".join(os.pread(file.fileno(), _BLOCK_BYTES, start) for start in starts)
        return DataFile(size, _digest(blocks), status.st_mtime_ns)


_file_listeners: set[Callable[[str, bool], object]] = set()
# Which of an audit event's details is the path.
_PATH_IN_EVENT = {"open": 0, "os.mkdir": 0, "os.rename": 1, "os.symlink": 1, "os.link": 1}


def hear_of_files(listener: Callable[[str, bool], object], patches: Patches) -> None:
    """Until `patches` are undone, tell of each path and whether this process is about to write."""
    _add_audit_hook()
    _file_listeners.add(listener)
    patches.on_undo(lambda: _file_listeners.discard(listener))


@functools.cache
def _add_audit_hook() -> None:
    """Python's audit hook sees every way to open a file, but cannot be removed, so there is one."""

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event in _PATH_IN_EVENT:
            is_written = event != "open" or bool(details[2] & (os.O_WRONLY | os.O_CREAT))
            for listener in list(_file_listeners):
                with contextlib.suppress(Exception):  # The program's own call says what is wrong.
                    listener(os.fsdecode(details[_PATH_IN_EVENT[event]]), is_written)

    sys.addaudithook(hear)
    os.register_at_fork(after_in_child=_file_listeners.clear)


def has_sources(folder: RunFolder, attempt: int | None = None) -> bool:
    """Tell whether an attempt has listed its files. Older runs kept only the program's own."""
    return _list_of(folder, attempt or len(folder.read().attempts)).exists()


def kept_sources(folder: RunFolder, record: RunRecord, attempt: int) -> list[tuple[KeptFile, Path]]:
    """Return an attempt's files, the program's own first, each with the place for its copy."""
    if has_sources(folder, attempt):
        lines = _list_of(folder, attempt).read_bytes().splitlines(keepends=True)
        entries = [KeptFile(*json.loads(x)) for x in dict.fromkeys(lines) if x.endswith(b"]\n")]
        return [(entry, entry.copy_in(folder)) for entry in entries]
    parent = folder.path if attempt == len(record.attempts) else folder.earlier / str(attempt)
    copy = parent / folder.config_copy.name / Path(record.source or "").name
    if record.source is None or (content := _content(copy)) is None:
        return []
    return [(KeptFile(record.source, _digest(content), HIDDEN.encode() in content), copy)]


def changed_sources(folder: RunFolder, attempt: int | None = None) -> list[ChangedSource]:
    """Compare the user's files with those of an attempt, counted from 1; by default the last."""
    record = folder.read()
    kept = kept_sources(folder, record, attempt or len(record.attempts))
    # Workers that are started for each epoch may have imported several versions of one file.
    versions = Counter(entry.path for entry, _ in kept)
    changed = {}
    for entry, copy in kept:
        path = folder.locate(entry.path) or Path(entry.path)
        today, then = _content(path), _content(copy)
        if then is not None and _digest(then) != entry.digest:
            then = None  # It was cut short, or redacted later.
        if today is not None and _digest(today) == entry.digest:
            continue
        if not (entry.has_secrets and today and then and _is_same_but_secrets(path, today, then)):
            is_whole = then is not None and not entry.has_secrets and versions[entry.path] == 1
            changed[path] = ChangedSource(path, None if then is None else copy, is_whole)
    return list(changed.values())


def _is_same_but_secrets(path: Path, today: bytes, then: bytes) -> bool:
    """The run may have known credentials that we do not, so a mask also stands for any value."""
    lines, old_lines = redact_file(path.name, today).splitlines(), then.splitlines()
    return len(lines) == len(old_lines) and all(
        line == old
        or re.fullmatch(b"[^'\"]+".join(map(re.escape, old.split(HIDDEN.encode()))), line)
        for line, old in zip(lines, old_lines, strict=True)
    )


def _list_of(folder: RunFolder, attempt: int) -> Path:
    return folder.code / f"attempt{attempt}.jsonl"


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def uncommitted_diff(code_folder: Path) -> bytes:
    diff = _git(code_folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD") or b""
    if len(diff) > _MAX_DIFF_BYTES:
        end = diff.rfind(b"\n", 0, _MAX_DIFF_BYTES)  # Half a credential might not be recognised.
        diff = diff[:end] + b"\n# Cut: the diff has %d bytes.\n" % len(diff)
    return b"".join(map(_without_secrets, re.split(rb"(?m)^(?=diff --git )", diff)))


def _without_secrets(section: bytes) -> bytes:
    """Hide the credentials in one file's changes, by the rules for that kind of file."""
    header, mark, changes = section.partition(b"\n@@")
    name = os.fsdecode(header.partition(b"\n")[0]).rstrip('"')
    return header + mark + redact_file(name, changes, is_diff=True)


def package_versions() -> dict[str, str]:
    # The folders' names hold both facts; `importlib.metadata` would parse every package's README.
    versions = {}
    for entry in reversed(sys.path):
        with contextlib.suppress(OSError):
            for info in (name for name in os.listdir(entry or ".") if name.endswith(".dist-info")):
                name, _, version = info.removesuffix(".dist-info").rpartition("-")
                versions[name.lower().replace("_", "-")] = version
    return {"python": platform.python_version(), **dict(sorted(versions.items()))}


def git_state(code_folder: Path) -> GitState | None:
    head = _git(code_folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
    if head is None:
        return None
    commit, branch = os.fsdecode(head).split()
    changes = _git(code_folder, "status", "--porcelain", "--untracked-files=no")
    return GitState(commit, branch, dirty=bool(changes))


def _git(folder: Path, *arguments: str) -> bytes | None:
    """Return git's answer; None without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return None
