"""The files that an observed program makes. Its trials must not find them.

A program that looks for its own checkpoint would go on from there, and not repeat the run. One that
refuses an output folder which exists would not start at all.
"""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolkit._libraries import Patches, library_of
from toolkit._logging import log
from toolkit._secrets import hide_known
from toolkit.diagnostics._api import printable
from toolkit.runs._participants._participant import Attempt, Participant
from toolkit.runs._participants._provenance import NO_DATA, hear_of_files
from toolkit.runs._store._folder import RunFolder, discard, last_sign_of_life
from toolkit.runs._store._inputs import json_lines
from toolkit.runs._store._metrics import LineFile

_MOST_PATHS = 2000
_SMALL_BYTES, _MOST_ENTRIES = 1 << 20, 1000
_SECONDS_TO_EXIT = 5  # Libraries close their logs after the run has ended.
# These write from native code, which Python's audit hook does not see. The path is argument 2.
_SAVERS = {"torch": ("save", "f"), "safetensors.torch": ("save_file", "filename")}


class Outputs(Participant):
    """Notes each path that the program makes, and each that it read at its start and replaces."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._path = attempt.folder.outputs / f"rank{attempt.rank}.jsonl"
        self._notes, self._patches = LineFile(self._path), Patches()
        self._made: set[Path] = set()
        self._read: set[str] = set()
        self._is_training = False

    def start(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        if self.attempt.resumed_from is None and not self.attempt.part:
            self._path.write_bytes(b"")
        hear_of_files(self._hear, self._patches)
        self._patches.on_import(_SAVERS, self._wrap_saver)

    def logged(self) -> None:
        self._is_training = True
        self.attempt.mute(self.logged)
        self._notes.append({"trains_since": time.time()})

    def close(self) -> None:
        self._patches.undo()

    def _wrap_saver(self, module: Any) -> None:
        name, keyword = _SAVERS[module.__name__]
        original = getattr(module, name)

        @functools.wraps(original)
        def save(*args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(Exception):  # It may be an open file.
                self._hear(os.fsdecode(kwargs.get(keyword) or args[1]), True)
            return original(*args, **kwargs)

        for owner in {module, sys.modules[original.__module__]}:  # Pickle looks in the second.
            self._patches.replace(owner, name, save)

    def _hear(self, file: str, is_written: bool) -> None:
        if not is_written:
            if not (self._is_training or file.endswith(".pyc")) and len(self._read) < _MOST_PATHS:
                self._read.add(os.path.abspath(file))
            return
        path, cwd = Path(os.path.abspath(file)), self.attempt.record.cwd
        is_known = not self._made.isdisjoint([path, *path.parents])
        is_other = NO_DATA.search(str(path).removeprefix(cwd + os.sep)) or library_of(str(path))
        is_ours = path.is_relative_to(self.attempt.folder.path)
        if is_known or is_other or is_ours or "__pycache__" in file:
            return
        if not os.path.lexists(path) and len(self._made) < _MOST_PATHS:
            self._made.add(path)
            self._notes.append({"made": hide_known(str(path))})
        elif self._is_training and str(path) in self._read:
            self._read.remove(str(path))
            self._notes.append({"replaced": hide_known(str(path))})


def hide_outputs(folder: RunFolder) -> None:
    """Remove them in a confined process. A cache stays, and so does what has changed since.

    A cache was complete before the first step, and is a file or a large folder.
    """
    record, notes = folder.read(), _read_notes(folder)
    beats = [folder.lock.stat().st_mtime] if folder.lock.exists() else []
    ended = record.latest.ended or max(last_sign_of_life(folder, record), *beats, 0)
    began = min(notes["trains_since"], default=ended)
    for path in map(Path, notes["made"]):
        with contextlib.suppress(OSError):
            found = [one.lstat() for one in itertools.islice(_within(path), _MOST_ENTRIES)]
            newest = max(one.st_mtime for one in found)
            is_small = len(found) < _MOST_ENTRIES and sum(s.st_size for s in found) < _SMALL_BYTES
            is_cache = newest < began and not (is_small and path.is_dir())
            is_needed = folder.path.resolve().is_relative_to(path.resolve())
            if not (is_cache or is_needed or newest > ended + _SECONDS_TO_EXIT):
                discard(path)


def tell_of_replaced_inputs(folder: RunFolder) -> None:
    if paths := list(dict.fromkeys(_read_notes(folder)["replaced"])):
        words = "The run has replaced what it read at its start, so trials begin with the later %s."
        log.info(words, printable(", ".join(paths)))


def _within(path: Path) -> Iterator[Path]:
    yield path
    if not path.is_symlink():
        yield from path.rglob("*")


def _read_notes(folder: RunFolder) -> defaultdict[str, list[Any]]:
    """Return what all ranks have noted, by kind."""
    notes = defaultdict(list)
    for note in itertools.chain(*map(json_lines, sorted(folder.outputs.glob("*")))):
        for kind, value in note.items():
            notes[kind].append(value)
    return notes
