"""Making an HDF file that appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit._errors import ToolkitFileExistsError, ToolkitValueError

if TYPE_CHECKING:
    import h5py


def prepare_target(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Refuse, before any work is done, a path that could not be written at the end."""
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
        raise ToolkitValueError(f"Cannot make the folder of {os.fspath(path)!r}: {error}") from None
    return target


@contextlib.contextmanager
def drafted(target: Path, *, overwrite: bool) -> Iterator["h5py.File"]:
    """Yield a new file, which takes the name `target` if the block succeeds."""
    import h5py

    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with h5py.File(draft, "w-") as h5:
            yield h5
        with draft.open("rb") as written:
            os.fsync(written.fileno())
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
