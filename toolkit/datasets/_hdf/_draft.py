"""Making an HDF file that appears whole or not at all."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit._errors import ToolkitFileExistsError, ToolkitValueError
from toolkit.datasets._bytes import is_url, shown
from toolkit.datasets._bytes._cache import is_full_disk

if TYPE_CHECKING:
    import h5py


def prepare_target(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Refuse, before any work is done, a path that could not be written at the end."""
    if is_url(path):
        raise ToolkitValueError(
            f"Cannot write to the URL {shown(path)!r}. Write a file, and upload it."
        )
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists() and not target.is_file():
        raise ToolkitValueError(f"Cannot write {os.fspath(path)!r}: it is not an ordinary file.")
    if target.exists() and not overwrite:
        raise ToolkitFileExistsError(
            f"{os.fspath(path)!r} already exists. Choose another path, or replace it with "
            "overwrite=True (on the command line, --overwrite)."
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if is_full_disk(error):
            raise
        raise ToolkitValueError(f"Cannot make the folder of {os.fspath(path)!r}: {error}") from None
    return target


class _Sink(io.FileIO):
    """Keeps a failed write from HDF5, which could then neither close the file nor exit cleanly."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        try:
            while len(rest) and self.failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0


@contextlib.contextmanager
def drafted(target: Path, *, overwrite: bool) -> Iterator["h5py.File"]:
    """Yield a new file, which takes the name `target` if the block succeeds."""
    import h5py

    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with _Sink(draft, "x+") as sink:
            try:
                with h5py.File(sink, "w") as h5:
                    yield h5
            except Exception:
                if sink.failure is None:
                    raise
            if sink.failure is not None:
                raise OSError(sink.failure.errno, sink.failure.strerror, str(target))
            os.fsync(sink.fileno())
        if overwrite:
            draft.replace(target)
        elif not _claim(draft, target):
            spare = draft.rename(draft.with_name(draft.stem[1:] + target.suffix))
            raise ToolkitFileExistsError(
                f"{str(target)!r} appeared while it was being written, and was left as it is. "
                f"The new data is in {str(spare)!r}."
            )
    finally:
        draft.unlink(missing_ok=True)


def _claim(draft: Path, target: Path) -> bool:
    """Give `draft` the name `target`, unless that is taken. A link does both in one step."""
    try:
        os.link(draft, target)
    except OSError:  # The name is taken, or the file system has no links.
        if target.exists():
            return False
        draft.replace(target)
    return True
