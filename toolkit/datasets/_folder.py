"""Pictures or recordings, with a folder for each class."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar, Unpack

import numpy as np

from toolkit._errors import ToolkitError, ToolkitValueError, warn
from toolkit._split_names import HELD_OUT
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError, MissingFileError, blame, shown
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._progress import progress
from toolkit.datasets._base._spec import Array, Indices, Spec, Uneven, as_python_value
from toolkit.datasets._bytes import _media as media
from toolkit.datasets._bytes._files import files_under, is_folder, mixed_splits, open_file
from toolkit.datasets._bytes._paths import FilePath, absolute, as_paths
from toolkit.datasets._core._rows import Fingerprint, Location, Padded, Rows, digest, pad
from toolkit.datasets._dataset import Dataset, DatasetOptions

Value = TypeVar("Value")

_KINDS = {
    **dict.fromkeys([*media.PICTURES, "jfif", "jpe"], "pictures"),
    **dict.fromkeys([*media.SOUNDS, "aif", "aiff", "au"], "recordings"),
}
# Data rather than strays, so that passing over them must not be silent.
_UNREADABLE = {
    "pictures": {"heic", "heif", "avif", "jxl", "jp2", "dng", "cr2", "nef", "arw", "dcm"},
    "recordings": {"m4a", "aac", "wma", "amr", "webm", "sph"},
}
# What archivers and file servers leave behind. Hidden files are not even listed.
_LITTER = re.compile(r"(^|/)(__MACOSX|@eaDir)/")
_TRAINING = ("train", "Train", "TRAIN", "training", "Training")
_DEEP_PICTURES_SAMPLED = 200
_CHANGED = "The file is damaged, or was replaced after the dataset was built."


class FolderDataset(Dataset):
    """Pictures or recordings, with a folder for each class.

    The keys are `data` and `label`, and a tag is the path below `root`, as in "cats/7.jpg".
    `spec["label"].labels` has the names of the classes, in the order of their numbers.

    A picture is `uint8` of the shape `(height, width, 3)`, as a viewer shows it: upright, in RGB,
    and on white where it is transparent. A recording is `float32` of the shape `(samples,)`, with
    its channels averaged. The kind with more files is read.

    A class's files may lie at any depth. Hidden files, those of other kinds, and those outside the
    classes' folders are passed over. A damaged file is an error when it is read, so
    `toolkit data check` lists them.

    Args:
        root: The folder of the classes' folders, or its URL.
        size: Scales each picture's shorter side to this, and keeps the square in the middle.
            Without it, pictures that differ in size have the `spec` of objects. To batch them,
            resize them in a `map_seq`.
        bits: For pictures that are stored in 16 bits, how many are in use, such as 12 for many
            scans. The upper 8 of those are kept, so all pictures have one scale. It is needed if
            none of 200 pictures from all over the folder reaches a quarter of the range.
        sample_rate: Converts all recordings to this rate. Without it, they must have one rate.
        labels: The classes, in the order of their numbers. By default the folders, sorted. A
            folder with a `train` beside it takes that one's numbers, so that a class that it lacks
            shifts no other.

    Attributes:
        sample_rate: That of all recordings; None for pictures.
    """

    root: str
    sample_rate: int | None

    def __init__(
        self,
        root: FilePath,
        *,
        size: int | None = None,
        bits: int | None = None,
        sample_rate: int | None = None,
        labels: Sequence[str] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        size, sample_rate = (
            None if value is None else whole_number(value, option, dataset=self.name, minimum=1)
            for option, value in (("size", size), ("sample_rate", sample_rate))
        )
        if bits not in (None, *range(8, 17)):
            raise ToolkitValueError(f"Dataset {self.name!r}: bits must be 8 to 16; found {bits!r}.")
        given, *more = as_paths(root, "root", dataset=self.name)
        if more:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected one folder as `root`, found {1 + len(more)}. "
                "Put a FolderDataset for each into a ConcatDataset."
            )
        self.root = absolute(given).rstrip("/") or "/"
        if not is_folder(self.root, dataset=self.name):
            raise MissingFileError("there is no such folder.", dataset=self.name, file=self.root)
        kind, names = self._choose_files(size, sample_rate)
        classes = self._choose_classes(kind, names, labels)
        if kind == "pictures":
            self._corpus = PictureRows(
                self.root, names, classes, self.name, size, bits and int(bits)
            )
            self.sample_rate = None
        else:
            self._corpus = sounds = SoundRows(self.root, names, classes, self.name, sample_rate)
            self.sample_rate = sounds.rate
            self._warn_if_set("it is for pictures", bits=bits)

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        names = _listing(paths[0], cls.__name__) if len(paths) == 1 else []
        is_mostly_media = any(2 * len(own) > len(names) for own in _by_kind(names).values())
        # A Kaldi folder may hold its recordings too.
        return {"root": paths[0]} if is_mostly_media and "wav.scp" not in names else None

    def _choose_files(self, size: int | None, sample_rate: int | None) -> tuple[str, list[str]]:
        names = _listing(self.root, self.name)
        found = _by_kind(names)
        if size and sample_rate:
            raise self._refusal("`size` is for pictures and `sample_rate` for sound; found both.")
        if not size and not sample_rate and 0 < len(found["pictures"]) == len(found["recordings"]):
            raise self._refusal(
                "it has as many pictures as recordings. Choose with `size` or `sample_rate`."
            )
        kind = max(found, key=lambda each: len(found[each]))
        kind = "pictures" if size else "recordings" if sample_rate else kind
        if not found[kind]:
            wanted = kind if size or sample_rate else "pictures or recordings"
            seen = f"only files such as {names[0]!r}" if names else "no files"
            raise self._refusal(f"expected a folder of {wanted} for each class, found {seen}.")
        if lost := [name for name in names if _suffix(name) in _UNREADABLE[kind]]:
            warn(
                f"Dataset {self.name!r} passes over {len(lost)} {kind} in a format that it cannot "
                f"decode, such as {lost[0]!r}. Convert them."
            )
        return kind, found[kind]

    def _choose_classes(
        self, kind: str, names: list[str], labels: Sequence[str] | None
    ) -> list[str]:
        own = _classes(names)
        if labels is not None:
            if isinstance(labels, str) or len(set(labels)) < len(labels):
                raise self._refusal(f"expected different names as `labels`, found {labels!r:.200}.")
            if odd := [name for name in own if name not in labels]:
                hint = did_you_mean(odd[0], labels)
                raise self._refusal(f"`labels` lacks its class {odd[0]!r}.{hint}")
            return list(labels)
        self._require_classes(own, names)
        if (training := self._training_folder()) is None:
            return own
        known = _classes(_by_kind(_listing(training, self.name))[kind])
        return own if set(own).isdisjoint(known) else list(dict.fromkeys([*known, *own]))

    def _require_classes(self, own: list[str], names: list[str]) -> None:
        """Refuse the folder above the right one, whose "classes" would be learnt just as well."""
        splits = [name for name in own if HELD_OUT.search(name) or "train" in name.lower()]
        is_wrapper = len(own) == 1 and len(_classes([name.partition("/")[2] for name in names])) > 1
        two = mixed_splits(f"{name}/" for name in own) if 2 * len(splits) > len(own) else None
        if two or is_wrapper:
            inner = os.path.join(shown(self.root), two[0] if two else own[0])
            raise self._refusal(
                f"expected a folder for each class, found {own!s:.200}. Give the one that holds "
                f"the classes, as in {inner!r}. If these are the classes, name them in `labels`."
            )

    def _training_folder(self) -> str | None:
        """Return `train` for `val`, `train2017` for `val2017`, `train/png` for `test/png`."""
        parts = self.root.rsplit("/", 2)
        for start, word in itertools.product((-1, -2), _TRAINING):
            other = "/".join([*parts[:start], *(HELD_OUT.sub(word, one) for one in parts[start:])])
            if other != self.root and is_folder(other, dataset=self.name):
                return other
        beside = (f"{self.root.rpartition('/')[0]}/{word}" for word in _TRAINING)
        found = next((other for other in beside if is_folder(other, dataset=self.name)), None)
        return None if found == self.root else found

    def _refusal(self, problem: str) -> DataError:
        return DataError(problem, dataset=self.name, file=self.root)


def _listing(root: str, dataset: str) -> list[str]:
    start = len(os.path.expanduser(root).rstrip("/")) + 1
    names = (path[start:] for path in files_under(root, dataset=dataset))
    return [name for name in names if not _LITTER.search(name)]


def _by_kind(names: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"pictures": [], "recordings": []}
    for name in names:
        if "/" in name and (kind := _KINDS.get(_suffix(name))):
            found[kind].append(name)
    return found


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _classes(names: list[str]) -> list[str]:
    return sorted({name.partition("/")[0] for name in names if "/" in name})


class FolderRows(Rows):
    """A subclass adds "data" to `spec`. Files are read as they are when their turn comes."""

    spec: dict[str, Spec]

    def __init__(self, root: str, names: list[str], classes: list[str], dataset: str) -> None:
        self._root, self._names, self._dataset = root, names, dataset
        numbers = {name: number for number, name in enumerate(classes)}
        self._labels = np.array([numbers[name.partition("/")[0]] for name in names], np.int64)
        self.spec = {"data": Spec(object, ()), "label": Spec("int64", (), labels=classes)}

    def __len__(self) -> int:
        return len(self._names)

    def tags(self, indices: Indices) -> list[str]:
        names = (self._names[index] for index in indices.tolist())
        return [os.fsencode(name).decode(errors="backslashreplace") for name in names]

    def lengths(self, key: str) -> Indices:
        return np.ones(len(self), np.int64)

    def locate(self, index: int) -> list[Location]:
        return [Location(shown(f"{self._root}/{self._names[index]}"))]

    def fingerprint(self) -> Fingerprint:
        return super().fingerprint() | {"classes": digest(ascii(self.spec["label"].labels))}

    def read(self, index: int) -> dict[str, Array]:
        return {"data": self._data(index).copy(), "label": np.array(self._labels[index])}

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        """Labels alone decode nothing."""
        labels = Padded(self._labels[indices], np.ones(len(indices), np.int64))
        return {
            key: labels if key == "label" else self._batch(indices.tolist(), value)
            for key, value in pad_values.items()
        }

    def _data(self, index: int) -> Array:
        raise NotImplementedError

    def _batch(self, indices: list[int], pad_value: Any) -> Padded:
        return pad(list(map(self._data, indices)), self.spec["data"], pad_value)

    def _decoded(self, index: int, decode: Callable[[BinaryIO], Value]) -> Value:
        try:
            with open_file(f"{self._root}/{self._names[index]}") as file:
                return decode(file)
        except DataError as error:
            blame(error, **self._place(index))
            raise
        except media.DAMAGE as error:
            if isinstance(error, ToolkitError):
                raise
            raise self._error(index, f"it cannot be decoded: {error!s:.300}.") from None

    def _header(self, index: int, read: Callable[[BinaryIO], Value]) -> Value | None:
        """A damaged file has none. It fails when it is read, so that it can be left out."""
        try:
            return self._decoded(index, read)
        except DataError:
            return None

    def _error(self, index: int, problem: str) -> DataError:
        return DataError(problem, **self._place(index))

    def _place(self, index: int) -> dict[str, Any]:
        tag = self.tags(np.array([index]))[0]
        return {"dataset": self._dataset, "file": self.locate(index)[0].file, "tag": tag}


class PictureRows(FolderRows):
    def __init__(
        self,
        root: str,
        names: list[str],
        classes: list[str],
        dataset: str,
        size: int | None,
        bits: int | None,
    ) -> None:
        super().__init__(root, names, classes, dataset)
        self._size, self._given_bits = size, bits
        if self._header(0, lambda file: media.deep_peak(file.read())) is not None:
            self._bits()  # Refuses now, and not in the middle of an epoch.
        self._sizes = {(size, size): 0} if size else self._two_sizes()
        if len(self._sizes) == 1:
            self.spec["data"] = Spec("uint8", (*next(iter(self._sizes)), 3))

    def _bits(self) -> int:
        if self._given_bits is None and (peak := self._deep_peak) < 1 << 14:
            used = max(peak.bit_length() + peak.bit_length() % 2, 8)
            raise DataError(
                f"its pictures are stored in 16 bits, but their values reach only {peak}, so they "
                f"would come out nearly black. If the scanner gives {used} bits, pass bits={used}. "
                "If they are meant to be dark, pass bits=16.",
                dataset=self._dataset,
                file=self._root,
            )
        return self._given_bits or 16

    @functools.cached_property
    def _deep_peak(self) -> int:
        """Look at pictures of 16 bits until one shows that their range is in use."""
        order = np.random.RandomState(0).permutation(len(self)).tolist()
        peaks = (self._header(at, lambda file: media.deep_peak(file.read())) for at in order)
        highest = 0
        for peak in itertools.islice(filter(None, peaks), _DEEP_PICTURES_SAMPLED):
            if (highest := max(highest, peak)) >= 1 << 14:
                break
        return highest

    def _two_sizes(self) -> dict[tuple[int, int], int]:
        """Return the first picture of each size, and stop at the second size."""
        sizes: dict[tuple[int, int], int] = {}
        with progress(f"Reading the sizes in {shown(self._root)}", len(self)) as tick:
            for index in range(len(self)):
                if header := self._header(index, lambda file: media.describe_picture(file.read())):
                    sizes.setdefault((header.height, header.width), index)
                if len(sizes) > 1:
                    break
                tick()
        if not sizes:
            self._pixels(0)
        return sizes

    def _pixels(self, index: int) -> Array:
        return self._decoded(
            index, lambda file: media.rgb_pixels(file.read(), self._size, self._bits)
        )

    def _data(self, index: int) -> Array:
        pixels, shape = self._pixels(index), self.spec["data"].shape
        if not shape:
            return as_python_value(pixels.copy()).view(Uneven)
        if pixels.shape != shape:
            raise self._error(
                index, f"expected the shape {shape}, found {pixels.shape}. {_CHANGED}"
            )
        return pixels

    def _batch(self, indices: list[int], pad_value: Any) -> Padded:
        if len(self._sizes) == 1:
            return super()._batch(indices, pad_value)
        if len(indices) == 1:
            return Padded(self._pixels(indices[0])[None].copy(), np.ones(1, np.int64))
        two = (f"{self._names[at]!r} is {w} by {h}" for (h, w), at in self._sizes.items())
        raise DataError(
            f"expected pictures of one size for a batch, but {' and '.join(two)}. Pass size=224 or "
            "the like, or resize them in a map_seq and give their shape in map_outputs.",
            dataset=self._dataset,
        )


class SoundRows(FolderRows):
    def __init__(
        self, root: str, names: list[str], classes: list[str], dataset: str, rate: int | None
    ) -> None:
        super().__init__(root, names, classes, dataset)
        self.spec["data"] = Spec("float32", (None,))
        samples, rates = np.zeros((2, len(self)), np.int64)
        with progress(f"Reading the lengths in {shown(root)}", len(self)) as tick:
            for index in range(len(self)):
                if header := self._header(index, media.count_samples):
                    samples[index], rates[index] = header.samples, header.rate
                tick()
        self.rate = rate or self._one_rate(rates)
        self._lengths = -(-samples * self.rate // rates.clip(min=1))

    def _one_rate(self, rates: Indices) -> int:
        if not (counts := collections.Counter(rates[rates > 0].tolist())):
            self._decoded(0, media.count_samples)
        rate: int = counts.most_common(1)[0][0]
        if len(odd := np.flatnonzero((rates > 0) & (rates != rate))):
            raise self._error(
                int(odd[0]),
                f"expected {rate} Hz as in most files, found {rates[odd[0]]} Hz ({len(odd)} of "
                f"{len(self)} differ). To convert them, pass sample_rate={rate}.",
            )
        return rate

    def lengths(self, key: str) -> Indices:
        return self._lengths if key == "data" else super().lengths(key)

    def _data(self, index: int) -> Array:
        audio, rate = self._decoded(
            index, lambda file: media.decode_audio(file, media.Span(), np.float32)
        )
        audio = audio if audio.ndim == 1 else audio.mean(axis=1)
        audio = audio if rate == self.rate else media.resampled(audio, rate, self.rate)
        if len(audio) != (expected := self._lengths[index]):
            raise self._error(index, f"expected {expected} samples, found {len(audio)}. {_CHANGED}")
        return audio
