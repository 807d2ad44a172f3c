"""Opening what an index names as an utterance's audio: a file, a place in one, or a command."""

import contextlib
import io
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from typing import BinaryIO, cast

from toolkit.datasets._audio._clips import Folder, Window
from toolkit.datasets._audio._indexes._entry import Index
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes import is_file, is_url, open_file
from toolkit.datasets._core._strings import Strings

_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")
_RANGES = re.compile(r"\[[\d:,]*\]$")


def is_command(source: str) -> bool:
    return source.endswith("|")


def base_folder(index: Index, *, dataset: str) -> Folder:
    """Return where relative paths start: where the first of them leads to a file."""
    usual, other = (Folder(folder, dataset=dataset) for folder in index.folders)
    for entry in index.entries:
        path = _split(_RANGES.sub("", entry.source))[0]
        if not (is_command(path) or is_url(path) or os.path.isabs(path)):
            moved = not is_file(usual.location(path)) and is_file(other.location(path))
            return other if moved else usual
    return usual


class Sources:
    """The `Clips` of an index. Commands run in the folder that was current when it was read."""

    def __init__(self, sources: Sequence[str], folder: Folder) -> None:
        self._sources, self._folder = Strings(sources), folder
        self._working_folder = os.getcwd()

    def path(self, index: int) -> str:
        source = self._sources[index]
        return source if is_command(source) else self._folder.path(source)

    @contextlib.contextmanager
    def open(self, index: int, *, whole: bool) -> Iterator[BinaryIO]:
        if is_command(source := self._sources[index]):
            yield io.BytesIO(self._run(source.removesuffix("|")))
            return
        path, offset = _split(source)
        with open_file(self._folder.location(path), dataset=None) as file:
            # Also at offset 0: soundfile would take a name that ends in ".raw" for a format.
            size = os.fstat(file.fileno()).st_size - offset
            yield cast(BinaryIO, Window(file.fileno(), offset, max(size, 0)))

    def _run(self, command: str) -> bytes:
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self._working_folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-1000:]
            raise DataError(f"the command ended with the status {done.returncode}: {said!r}")
        return done.stdout


def _split(source: str) -> tuple[str, int]:
    match = _IN_ARCHIVE.fullmatch(source)
    return (match[1], int(match[2])) if match else (source, 0)
