"""WebDataset shards. Each is walked through once, and the cache keeps where its members lie."""

import collections
import contextlib
import copy
import fnmatch
import json
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, Indices, Spec, as_python_value
from toolkit.datasets._bytes._content import unpack, unpacking
from toolkit.datasets._bytes._files import (
    PinnedFile,
    fetch_ahead,
    find_files,
    lacks_files,
    mixed_splits,
    open_file,
    pin_files,
)
from toolkit.datasets._bytes._media import (
    DAMAGE,
    shared_palette,
)
from toolkit.datasets._bytes._members import Decoder, Decoding, Form
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._file_rows import FileRows
from toolkit.datasets._core._rows import Padded, pad_keys, sort_key
from toolkit.datasets._core._tags import Strings
from toolkit.datasets._dataset import Dataset, DatasetOptions

# An entry holds index.npz, and content.tar if the shard is compressed. The index has `members`,
# with the fields below for each, and `names`: JSON with the tags, suffixes and forms they refer to.
# Version 2 has upright sizes, palettes, and the forms of compressed members.
INDEX_VERSION = 2
SAMPLE, SUFFIX, START, SIZE, FORM, LENGTH = range(6)
NO_FORM = -1

_BLOCK = 1 << 20
_LARGEST_MEMBER = 0x7FFFF000  # What the system reads in one call.
_MOST_PADDING = 1 << 25
_METADATA = re.compile(r"__[^/]*__(/|$)")


class TarShard:
    """A tar file whose members can be read at random.

    Args:
        wanted: The suffixes to index, or None for all.
        pattern: The names of the members to index, or None for all.
    """

    def __init__(
        self,
        file: PinnedFile,
        wanted: Sequence[str] | None,
        pattern: str | None,
        decoding: Decoding,
    ) -> None:
        self.file = self.content = file
        self._wanted, self._pattern, self._decoding = wanted, pattern, decoding
        options = wanted, decoding.raw, *([pattern] if pattern else [])
        self._entry = file.cache_entry("tar", decoding.version, *options)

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
        forms = [Form(dtype, tuple(shape), *rest) for dtype, shape, *rest in names["forms"]]
        return names["tags"], names["suffixes"], forms, members

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.content is not self.file:
            self.index()  # Holds on to the unpacked copy, or makes it again.

    def _build(self, folder: Path) -> None:
        tags: dict[str, int] = {}
        suffixes: dict[str, int] = {}
        forms: dict[Form, int] = {}
        palettes: dict[str, bytes | None] = {}
        members = []
        for tag, suffix, member, stream in self._members(folder):
            sample = tags.setdefault(tag, len(tags))
            kind = suffixes.setdefault(suffix, len(suffixes))
            if self._wanted is not None and suffix not in self._wanted:
                continue
            number, length = NO_FORM, 0
            read = partial(os.pread, stream.fileno(), member.size, member.offset_data)
            if form := self._decoding.probe(suffix, read):
                if form.palette:
                    form = self._with_palette(form, suffix, palettes)
                # Axis 0 is kept apart, so that recordings of all lengths share one form.
                length = form.shape[0] if form.shape else 1
                shape = (0, *form.shape[1:]) if form.shape else ()
                number = forms.setdefault(form._replace(shape=shape), len(forms))
            members.append((sample, kind, member.offset_data, member.size, number, length))
        names = json.dumps({"tags": _as_text([*tags]), "suffixes": [*suffixes], "forms": [*forms]})
        table = np.array(members, np.int64).reshape(-1, 6)
        np.savez(folder / "index.npz", members=table, names=np.frombuffer(names.encode(), np.uint8))

    def _with_palette(self, form: Form, suffix: str, palettes: dict[str, bytes | None]) -> Form:
        """Once two palettes differ, the key is colours, and no further one need be kept."""
        if self._decoding.version == 1:
            return form._replace(palette="")
        if (known := palettes.get(suffix, b"")) is not None:
            palettes[suffix] = shared_palette([known, bytes.fromhex(form.palette)])
        return form if palettes[suffix] else Form(form.dtype, (*form.shape, 3), "RGB")

    def _members(self, folder: Path) -> Iterator[tuple[str, str, tarfile.TarInfo, IO[bytes]]]:
        file = copy.copy(self.file)  # Once it is unpacked, a download may leave the cache.
        pattern = self._pattern and self._pattern.removeprefix("./")
        with (
            file.expecting("tar", tarfile.TarError, OverflowError, RecursionError),
            _plain_tar(file, folder / "content.tar") as (stream, reach),
        ):
            for member in _walk(stream, reach):
                folder_name, slash, name = member.name.rpartition("/")
                stem, _, suffix = name.partition(".")
                # As in WebDataset: hidden files and those without a suffix are no samples.
                if member.isdir() or not stem or not suffix or _METADATA.match(member.name):
                    continue
                if pattern and not fnmatch.fnmatchcase(member.name.removeprefix("./"), pattern):
                    continue
                if not member.isreg() or member.issparse():
                    raise DataError(
                        f"expected {member.name!r} to be a plain file, not a link or sparse. "
                        "Make the shard with `tar --dereference --hard-dereference`."
                    )
                yield folder_name + slash + stem, _replaced(suffix.lower()), member, stream
        file.check()


@contextlib.contextmanager
def _plain_tar(file: PinnedFile, target: Path) -> Iterator[tuple[IO[bytes], Callable[[int], int]]]:
    """Yield the tar file, and a function that makes it reach a byte and returns its size.

    A compressed one is unpacked only as far as its headers lead, so a foreign one hardly at all.
    """
    with open_file(file.path) as stored:
        if (packed := unpacking(stored, limited=False)) is stored:
            yield stored, lambda end: file.size
            return
        with target.open("wb") as plain, target.open("rb") as stream:
            size = 0

            def reach(end: int) -> int:
                nonlocal size
                while size < end and (block := packed.read(_BLOCK)):
                    size += plain.write(block)
                    plain.flush()
                return size

            yield stream, reach


def _walk(stream: IO[bytes], reach: Callable[[int], int]) -> Iterator[tarfile.TarInfo]:
    """`tarfile` takes a damaged header, or the end of a cut file, for the end of the archive."""
    reach(_BLOCK)
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
        while member := archive.next():
            if member.isreg() and member.size > _LARGEST_MEMBER:
                raise ValueError(f"{member.name!r} has {member.size:,} bytes, and 2 GB is the most")
            last = member.offset_data + (member.size if member.isreg() else 0)
            if member.size < 0 or reach(last + _BLOCK) < last:  # The next header comes along.
                raise EOFError(f"it ends inside {member.name!r}")
            yield member
        end = stream.seek(archive.offset)
    if (size := reach(end + _MOST_PADDING)) - end < tarfile.BLOCKSIZE:
        raise EOFError("the mark at its end is missing")
    rest = iter(lambda: stream.read(_BLOCK), b"")
    if reach(size + 1) > size or any(block.strip(b"\0") for block in rest):
        raise EOFError(f"there is more after byte {end}, but no member's header")


def _as_text(names: list[str]) -> list[str]:
    """Bytes that are not UTF-8 become U+FFFD or, where names would then be equal, as in `\\xe9`."""
    if "".join(names).isascii():
        return names
    counts = collections.Counter(tags := list(map(_replaced, names)))
    return [
        tag if counts[tag] == 1 else _replaced(name, "backslashreplace")
        for name, tag in zip(names, tags, strict=True)
    ]


def _replaced(name: str, errors: str = "replace") -> str:
    return name.encode(errors="surrogateescape").decode(errors=errors)


_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_UP_TO_A_SPLIT = re.compile(r"(?i)([^/]*/)*?((train|test)(ing)?|val|valid|validation|dev)/")
_BYTE = np.dtype(np.uint8).str


class TarDataset(Dataset):
    """WebDataset shards. A member's suffix is its key, and the rest of its name is the tag.

    It decodes npy, cls, txt, json, images and audio, also compressed, as in txt.gz. Anything else,
    a pickle too, stays bytes. Each shard is indexed once, into the cache, and then read at random.

    Images are upright, and RGB if their modes differ. PNGs that share a palette, as masks do, give
    class numbers. Images of several sizes are objects, to resize in a `map_seq`. Audio is float32,
    at one rate. Every sample must have every key, and a member has under 2 GB. A cut shard is
    refused at once, and a damaged member when it is read. A tag that several shards have becomes
    `SHARD::TAG`.

    Args:
        files: Paths, URLs, folders or patterns, also such as "train-{000..127}.tar".
        keys: The suffixes to read, by default all. Or each key's name, with one suffix or with
            several of which a sample has one, as in {"image": ["jpg", "png"], "label": "cls"}.
        raw: Suffixes to leave as bytes.
        members: A pattern of the members to read, such as "train/*". Shards that hold folders of
            several splits need one; "*" reads all.
    """

    files: tuple[str, ...]

    def __init__(
        self,
        files: FilePath | Iterable[FilePath],
        *,
        keys: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        raw: Sequence[str] = (),
        members: str | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        chosen, wanted = None, None
        if keys is not None:
            if not isinstance(keys, Mapping) or not keys:
                keys = {suffix: suffix for suffix in self._suffixes(keys, "keys")}
            chosen = {key: self._suffixes(names, "keys") for key, names in keys.items()}
            wanted = sorted({name for names in chosen.values() for name in names})
        undecoded = sorted(self._suffixes(raw, "raw")) if raw else []
        decoding = Decoding(tuple(undecoded), INDEX_VERSION if run_version() >= 3 else 1)
        if not isinstance(members, str | None):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: expected a pattern such as 'train/*' as `members`, "
                f"found {members!r:.200}."
            )
        paths = find_files(files, "files", dataset=self.name, suffixes=_SUFFIXES)
        pinned = pin_files(paths, dataset=self.name)
        self.files = tuple(file.name for file in pinned)
        fetch_ahead(pinned)
        shards = [TarShard(file, wanted, members, decoding) for file in pinned]
        for shard in shards:
            shard.index_unless_busy()
        self._corpus: TarRows = TarRows(shards, chosen, decoding, dataset=self.name)
        if not (members or self._order_options.tag_filter) and run_version() >= 3:
            self._require_one_split()

    def _tag_scopes(self) -> Sequence[tuple[str, int]]:
        return self._corpus.scopes

    def _require_one_split(self) -> None:
        found = (_UP_TO_A_SPLIT.match(f"{name}/") for name in self._corpus.folders)
        if two := mixed_splits(sorted({start[0] for start in found if start})):
            raise DataError(
                f"its samples lie in folders of several splits, such as {two[0]!r} and {two[1]!r}. "
                f"Choose one, as in members={two[0] + '*'!r}. To read all, pass members='*'.",
                dataset=self.name,
                file=self.files[0],
            )

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        is_foreign = lacks_files(paths[0], _SUFFIXES, dataset=cls.__name__)
        return None if is_foreign else {"files": paths}

    def _suffixes(self, given: object, option: str) -> list[str]:
        names = [given] if isinstance(given, str) else given
        if isinstance(names, Sequence) and names and all(isinstance(one, str) for one in names):
            return [name.lower().lstrip(".") for name in names]
        raise ToolkitTypeError(
            f"Dataset {self.name!r}: expected suffixes such as 'jpg' in `{option}`, "
            f"found {given!r:.200}."
        )


class _TarKey(NamedTuple):
    members: Array  # One for each sample.
    decode: Callable[[bytes], Any]
    is_packed: bool


class TarRows(FileRows):
    """One row for each name in a shard.

    Args:
        keys: The suffixes that each key may have. By default, each suffix is a key.

    Attributes:
        folders: Those that samples lie in, inside the shards.
        scopes: Each shard, and its number of samples.
    """

    def __init__(
        self,
        shards: Sequence[TarShard],
        keys: Mapping[str, Sequence[str]] | None,
        decoding: Decoding,
        *,
        dataset: str,
    ) -> None:
        self._shards, self._dataset = shards, dataset
        self._tags = Strings()
        self.folders: set[str] = set()
        self.sample_rates: dict[str, int] = {}
        counts, members, suffixes, forms = self._read_indexes()
        super().__init__([shard.file.name for shard in shards], counts)
        self.scopes = [(shard.file.location, n) for shard, n in zip(shards, counts, strict=True)]
        fail = partial(DataError, dataset=dataset, file=self.names[0])
        if not len(self):
            raise fail("expected members with names such as 0001.jpg, found none.")
        for names in [*(keys or {}).values(), *([suffix] for suffix in decoding.raw)]:
            if set(names).isdisjoint(suffixes):
                raise fail(
                    f"expected `keys` and `raw` to name some of {suffixes}, found {names[0]!r}."
                    + did_you_mean(names[0], suffixes)
                )
        self._keys: dict[str, _TarKey] = {}
        specs = {}
        for key, names in (keys or {suffix: [suffix] for suffix in suffixes}).items():
            numbers = [suffixes.index(name) for name in names if name in suffixes]
            own = self._one_each(key, members[np.isin(members[:, SUFFIX], numbers)])
            decoder, *others = set(map(decoding.decoder, names))
            if others:
                raise fail(f"expected suffixes of one kind, found {list(names)}.", key=key)
            self._keys[key] = _TarKey(own, decoder.decode, any(map(decoding.is_packed, names)))
            specs[key] = self._choose_spec(key, decoder, forms)
        self.spec = specs

    def tags(self, indices: Indices) -> list[str]:
        return self._tags.take(indices)

    def tag_array(self) -> Array:
        return self._tags.to_array()

    def lengths(self, key: str) -> Indices:
        if not self.spec[key].has_time:
            return np.ones(len(self), np.int64)
        return self._keys[key].members[:, LENGTH].copy()

    def sort_lengths(self) -> Indices:
        """Without a time axis, a sample goes by its size in bytes."""
        if self.spec[key := sort_key(self.spec)].has_time:
            return self.lengths(key)
        sizes: Indices = np.sum([one.members[:, SIZE] for one in self._keys.values()], axis=0)
        return sizes

    def read(self, index: int) -> dict[str, Array]:
        return self._read_keys(index, self._keys)

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        if len(pad_values) == len(self._keys):
            return super().gather(indices, pad_values)
        seqs = [self._read_keys(index, pad_values) for index in indices.tolist()]  # Only labels.
        return pad_keys(seqs, self.spec, pad_values)

    def _read_keys(self, index: int, keys: Collection[str]) -> dict[str, Array]:
        contents = zip(keys, self._contents(index, keys), strict=True)
        return {key: self._array(key, index, content) for key, content in contents}

    def _contents(self, index: int, keys: Collection[str]) -> list[bytes]:
        starts = [self._keys[key].members.item(index, START) for key in keys]
        sizes = [self._keys[key].members.item(index, SIZE) for key in keys]
        return self._shards[self.file_and_row(index)[0]].content.read_ranges(starts, sizes)

    def _array(self, key: str, index: int, content: bytes) -> Array:
        value, spec = self._decode(key, index, content), self.spec[key]
        if spec.dtype.hasobject:
            return as_python_value(value)
        length = self._keys[key].members.item(index, LENGTH)
        shape = (length, *spec.shape[1:]) if spec.has_time else spec.shape
        if spec.has_time and not length and value.shape[:1] == (0,):
            return np.empty((0, *(size or 0 for size in spec.shape[1:])), spec.dtype)
        if value.shape != shape:
            problem = f"its header promises the shape {shape}, but it has {value.shape}."
            raise self._error(f"{problem} It is damaged.", key, index)
        return value

    def _decode(self, key: str, index: int, content: bytes) -> Array:
        _, decode, is_packed = self._keys[key]
        try:
            value: Array = decode(unpack(content) if is_packed else content)
        except DAMAGE as error:
            problem = f"the member cannot be decoded: {str(error).rstrip('.'):.300}."
            raise self._error(problem, key, index) from None
        return value

    def _read_indexes(self) -> tuple[list[int], Array, list[str], list[Form]]:
        """Number the samples, suffixes and forms of all shards together."""
        suffixes: dict[str, int] = {}
        forms: dict[Form, int] = {}
        counts, tables = [], []
        for shard in self._shards:
            tags, own_suffixes, own_forms, members = shard.index()
            kinds = [suffixes.setdefault(suffix, len(suffixes)) for suffix in own_suffixes]
            numbers = [forms.setdefault(form, len(forms)) for form in own_forms]
            members[:, SAMPLE] += len(self._tags)
            members[:, SUFFIX] = np.array(kinds, np.int64)[members[:, SUFFIX]]
            members[:, FORM] = np.array([*numbers, NO_FORM])[members[:, FORM]]
            self._tags.extend([tag.encode(errors="replace") for tag in tags])
            self.folders.update(tag.rpartition("/")[0] for tag in tags)
            counts.append(len(tags))
            tables.append(members)
        return counts, np.concatenate(tables), list(suffixes), list(forms)

    def _one_each(self, key: str, members: Array) -> Array:
        counts = np.bincount(members[:, SAMPLE], minlength=len(self))
        if len(odd := np.flatnonzero(counts != 1)):
            raise self._error(
                f"expected one member for this key, found {counts[odd[0]] or 'none'} ({len(odd)} "
                f"of {len(self)} samples do not have one). Choose the keys that all have, as in "
                "keys=['cls'] or keys={'image': ['jpg', 'png']}.",
                key,
                int(odd[0]),
            )
        ordered: Array = members[members[:, SAMPLE].argsort()]
        return ordered

    def _choose_spec(self, key: str, decoder: Decoder, all_forms: Sequence[Form]) -> Spec:
        """Arrays that one spec cannot describe, such as images of many sizes, are objects."""
        members = self._keys[key].members
        if decoder.probe is None:
            return Spec(object, ())
        # An empty array says nothing of the type, as long as another one does.
        says = (members[:, LENGTH] > 0) | (not members[:, LENGTH].any())
        numbers, firsts = np.unique(np.where(says, members[:, FORM], NO_FORM), return_index=True)
        found = sorted(zip(firsts.tolist(), numbers.tolist(), strict=True))
        forms = {first: all_forms[number] for first, number in found if number != NO_FORM}
        if not forms:
            self._decode(key, 0, self._contents(0, [key])[0])
            raise self._error("the header of every such member is damaged.", key, 0)
        first = next(iter(forms.values()))
        is_colour = decoder.is_image and all(form.dtype == _BYTE for form in forms.values())
        is_mixed = len({form.variant for form in forms.values()}) > 1
        palettes = (bytes.fromhex(form.palette) for form in forms.values())
        if is_colour and (is_mixed or shared_palette(palettes) is None):
            forms = {at: Form(_BYTE, (0, form.shape[1], 3), "RGB") for at, form in forms.items()}
            first = next(iter(forms.values()))
        for index, form in forms.items():
            if (form.dtype, form.variant) != (first.dtype, first.variant):
                raise self._error(
                    f"expected {first.name} as in the samples before, found "
                    f"{form.name}. To decode it yourself in a map_seq, name it in `raw`.",
                    key,
                    index,
                )
        if first.variant.endswith(" Hz"):
            self.sample_rates[key] = int(first.variant.split()[0])
        if decoder.is_image:
            decode = partial(decoder.decode, mode=first.variant)
            self._keys[key] = self._keys[key]._replace(decode=decode)
        heights = np.unique(members[members[:, FORM] != NO_FORM, LENGTH])
        is_even = len({form.shape for form in forms.values()}) == 1
        is_even &= not decoder.is_image or len(heights) == 1
        if not is_even or np.dtype(first.dtype).kind in "SUV":
            return Spec(object, ())
        axis = heights[0] if decoder.is_image else None
        return Spec(first.dtype, (axis, *first.shape[1:]) if first.shape else ())

    def _error(self, problem: str, key: str, index: int) -> DataError:
        file = self.names[self.file_and_row(index)[0]]
        return DataError(problem, dataset=self._dataset, file=file, tag=self._tags[index], key=key)
