"""Walking through a shard once, and keeping in the cache where each member lies."""

import contextlib
import copy
import json
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array
from toolkit.datasets._bytes import CacheEntry, PinnedFile, is_full_disk, shown
from toolkit.datasets._bytes._compression import UNPACKING_ERRORS, unpacker_of
from toolkit.datasets._tar._decoders import Form, decoder_of

# An entry holds index.npz, and content.tar if the shard is compressed. The index has `members`,
# with the fields below for each, and `names`: JSON with the tags, suffixes and forms they refer to.
_FORMAT = 1
SAMPLE, SUFFIX, START, SIZE, FORM, LENGTH = range(6)
NO_FORM = -1

_BLOCK = 1 << 20
_METADATA = re.compile(r"__[^/]*__(/|$)")


class Shard:
    """A tar file whose members can be read at random.

    Args:
        wanted: The suffixes to index, or None for all.
        raw: Suffixes that are not going to be decoded.
    """

    def __init__(self, file: PinnedFile, wanted: Sequence[str] | None, raw: Sequence[str]) -> None:
        self.file = self.content = file
        self._wanted, self._raw = wanted, raw
        key = [file.identity, wanted, raw]
        self._entry = CacheEntry("tar", _FORMAT, key, about=shown(file.location))

    def index_unless_busy(self) -> None:
        self._entry.build_unless_busy(self._build)

    def index(self) -> tuple[list[str], list[str], list[Form], Array]:
        """Return the tags, the suffixes, the forms without their axis 0, and the members."""
        folder = self._entry.get(self._build)
        if (folder / "content.tar").exists():
            self.content = PinnedFile(folder / "content.tar", dataset=self.file.dataset)
        try:
            with np.load(folder / "index.npz", allow_pickle=False) as index:
                members, names = index["members"], json.loads(index["names"].tobytes())
        except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile):
            raise self.file.error(f"its index in the cache is damaged. Remove {folder}.") from None
        forms = [Form(dtype, tuple(shape), variant) for dtype, shape, variant in names["forms"]]
        return names["tags"], names["suffixes"], forms, members

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.content is not self.file:
            self.index()  # Holds on to the unpacked copy, or makes it again.

    def _build(self, folder: Path) -> None:
        tags: dict[str, int] = {}
        suffixes: dict[str, int] = {}
        forms: dict[Form, int] = {}
        members = []
        for tag, suffix, member, stream in self._members(folder):
            sample = tags.setdefault(tag, len(tags))
            kind = suffixes.setdefault(suffix, len(suffixes))
            if self._wanted is not None and suffix not in self._wanted:
                continue
            number, length = NO_FORM, 0
            if form := self._probe(suffix, member, stream):
                # Axis 0 is kept apart, so that recordings of all lengths share one form.
                length = form.shape[0] if form.shape else 1
                shape = (0, *form.shape[1:]) if form.shape else ()
                number = forms.setdefault(form._replace(shape=shape), len(forms))
            members.append((sample, kind, member.offset_data, member.size, number, length))
        names = json.dumps({"tags": [*tags], "suffixes": [*suffixes], "forms": [*forms]})
        table = np.array(members, np.int64).reshape(-1, 6)
        np.savez(folder / "index.npz", members=table, names=np.frombuffer(names.encode(), np.uint8))

    def _probe(self, suffix: str, member: tarfile.TarInfo, stream: IO[bytes]) -> Form | None:
        """A damaged member has no form. It fails when it is read, so that it can be left out."""
        probe = None if suffix in self._raw else decoder_of(suffix).probe
        if probe is None:
            return None
        with contextlib.suppress(ValueError):
            return probe(os.pread(stream.fileno(), member.size, member.offset_data))
        return None

    def _members(self, folder: Path) -> Iterator[tuple[str, str, tarfile.TarInfo, IO[bytes]]]:
        file = copy.copy(self.file)  # Once it is unpacked, a download may leave the cache.
        path = file.path
        try:
            with open(_unpacked(path, folder / "content.tar"), "rb") as stream:
                for member in _walk(stream):
                    folder_name, slash, name = member.name.rpartition("/")
                    stem, _, suffix = name.partition(".")
                    # As in WebDataset: hidden files and those without a suffix are no samples.
                    if member.isdir() or not stem or not suffix or _METADATA.match(member.name):
                        continue
                    if not member.isreg() or member.issparse():
                        raise file.error(
                            f"expected {member.name!r} to be a plain file, not a link or sparse. "
                            "Make the shard with `tar --dereference --hard-dereference`."
                        )
                    yield folder_name + slash + stem, suffix.lower(), member, stream
        except (
            *UNPACKING_ERRORS,
            tarfile.TarError,
            ValueError,
            MemoryError,
            OverflowError,
        ) as error:
            if isinstance(error, DataError) or is_full_disk(error):
                raise
            problem = "expected a whole tar file, found a truncated, damaged or foreign one"
            raise file.error(f"{problem} ({error}).") from None
        file.check()


def _unpacked(path: str, target: Path) -> str | Path:
    with open(path, "rb") as file:
        opener = unpacker_of(file.read(10))
    if opener is None:
        return path
    with opener(path) as packed, target.open("wb") as plain:
        shutil.copyfileobj(packed, plain, _BLOCK)
    return target


def _walk(stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """`tarfile` takes a damaged header, or the end of a cut file, for the end of the archive."""
    size = os.fstat(stream.fileno()).st_size
    with tarfile.open(fileobj=stream, mode="r:", errors="replace", encoding="utf-8") as archive:
        while member := archive.next():
            if member.size < 0 or (member.isreg() and member.offset_data + member.size > size):
                raise EOFError(f"it ends inside {member.name!r}")
            yield member
        end = stream.seek(archive.offset)
    if size - end < tarfile.BLOCKSIZE:
        raise EOFError("the mark at its end is missing")
    while block := stream.read(_BLOCK):
        if block.strip(b"\0"):
            raise EOFError(f"there is more after byte {end}, but no member's header")
