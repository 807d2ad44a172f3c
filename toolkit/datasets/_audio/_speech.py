"""What the corpora of transcribed audio share."""

import contextlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, TypeVar

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit._generators import OwnGenerators
from toolkit.datasets._audio._features import AudioFeatures, as_features
from toolkit.datasets._audio._kaldi import Matrices
from toolkit.datasets._audio._recordings import Archive, Folder, Recordings, Utterance
from toolkit.datasets._base._errors import DataError, blame, blaming
from toolkit.datasets._base._options import with_plain_paths
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, Indices, Spec, ignoring
from toolkit.datasets._bytes._content import read_tag_list
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._checks import check_seq
from toolkit.datasets._core._rows import Location, Padded, Rows, pad
from toolkit.datasets._core._tags import Strings, sample_tags
from toolkit.datasets._core._views import Chained, Selected
from toolkit.datasets._text._drawing import DrawingDataset, DrawingRows, count_each
from toolkit.datasets._text._vocabulary import (
    BYTE_LABELS,
    Cleaner,
    Cleaning,
    Vocabulary,
    as_cleaner,
    as_vocabulary,
    label_spec,
)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outputs:
    """Which keys a dataset makes of an utterance, and how."""

    dataset: str
    audio: AudioFeatures | None
    vocabulary: Vocabulary | None
    clean: Cleaner | None
    text_keys: Sequence[str]
    ignore_labels: Sequence[int]


class SpeechRows(DrawingRows):
    """The utterances that one `index` file lists, and the lengths that orders sort them by."""

    def __init__(
        self,
        entries: Sequence[Utterance],
        sort_lengths: Sequence[int],
        data: Recordings | Matrices | None,
        outputs: Outputs,
        index: str,
    ) -> None:
        self._outputs, self._data, self._index = outputs, data, index
        self._tags = Strings(entry.tag for entry in entries)
        self._texts = Strings(entry.text or "" for entry in entries)
        # Where others have a text, an empty one would pass for silence.
        self._lacks_text = np.array([entry.text is None for entry in entries], bool)
        self._lacks_text &= not self._lacks_text.all() and run_version() >= 3
        has_speakers = "speaker" in outputs.text_keys
        self._speakers = Strings(entry.speaker or "" for entry in entries if has_speakers)
        self._lines = np.array([entry.line for entry in entries], np.int64)
        self._sort_lengths = np.array(sort_lengths, np.int64)
        ones = np.ones(len(entries), np.int64)
        self._lengths = {"orth": self._texts.sizes, "raw": ones, "speaker": ones}
        spec = {} if data is None else {"data": data.spec}
        if outputs.vocabulary is not None:
            spec["classes"] = label_spec(outputs.vocabulary, np.int32)
        self.spec = dict(ignoring(outputs.ignore_labels, spec)) | {
            key: Spec(np.uint8, (None,), labels=BYTE_LABELS) if key == "orth" else Spec(object, ())
            for key in outputs.text_keys
        }
        self.draws = {"classes": 1} if outputs.vocabulary and outputs.vocabulary._draws else {}

    def __len__(self) -> int:
        return len(self._tags)

    def read(self, index: int) -> dict[str, Array]:
        return {key: self.draw(index, key, None) for key in self.spec}

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        # Key by key, so that no audio is decoded for those who want only the text.
        return {
            key: pad([self.draw(at, key, None) for at in indices.tolist()], self.spec[key], value)
            for key, value in pad_values.items()
        }

    def draw(self, index: int, key: str, rng: np.random.Generator | None) -> Array:
        value, spec = {key: self._at(index, key, self._make, rng)}, {key: self.spec[key]}
        dataset = self._outputs.dataset
        return check_seq(value, spec, dataset=dataset, tag=self._tags[index], origin="source")[key]

    def tags(self, indices: Indices) -> list[str]:
        return self._tags.take(indices)

    def tag_array(self) -> Array:
        return self._tags.to_array()

    def locate(self, index: int) -> list[Location]:
        listed = Location(self._index, int(self._lines[index]) or None, "line")
        return [listed] if self._data is None else [Location(self._data.path(index)), listed]

    def lengths(self, key: str) -> Indices:
        if key not in self._lengths:
            self._lengths[key] = count_each(len(self), lambda at: self._at(at, key, self._count))
        return self._lengths[key]

    def sort_lengths(self) -> Indices:
        return self._sort_lengths

    def has_estimated_lengths(self, key: str) -> bool:
        return key == "data"

    def tries_to_draw(self, index: int) -> bool:
        rng = self.fixed_rng(index, "data")
        before = rng.bit_generator.state
        # What goes wrong here will go wrong again, and be reported, when the sequence is read.
        with contextlib.suppress(Exception):
            if self._data is not None:
                self._data.read(index, self._tags[index], rng)
        return rng.bit_generator.state != before

    def _make(self, index: int, key: str, rng: np.random.Generator | None) -> Any:
        outputs, text = self._outputs, self._texts[index]
        if key in self.draws:
            rng = rng or self.fixed_rng(index, key)
        if key == "data" and self._data is not None:
            return self._data.read(index, self._tags[index], rng if key in self.draws else None)
        if key == "classes" and (vocabulary := outputs.vocabulary) is not None:
            text = outputs.clean(text) if outputs.clean else text
            return np.array(vocabulary._sample(text, rng), np.int32)
        if key == "speaker":
            return self._speakers[index]
        if key == "orth":
            return np.frombuffer(bytearray(text.encode()), np.uint8)
        return None if self._lacks_text[index] else text

    def _count(self, index: int, key: str) -> int:
        audio = self._outputs.audio
        must_decode = audio is not None and audio._has_functions and "data" not in self.draws
        if key == "data" and self._data is not None and not must_decode:
            return self._data.count(index)
        return len(self._make(index, key, None))

    def _at(self, index: int, key: str, function: Callable[..., Result], *more: Any) -> Result:
        try:
            return function(index, key, *more)
        except Exception as error:
            file, line, _ = self.locate(index)[0 if key == "data" else -1]
            place = {"file": file, "line": line, "tag": self._tags[index], "key": key}
            blame(error, dataset=self._outputs.dataset, **place)
            raise


def _functions_draw(parts: Sequence[SpeechRows]) -> bool:
    """Try the user's functions on the shortest and the longest utterance.

    Those that draw nothing keep exact lengths, which can only be found by running them.
    """
    ends = [
        (int(part.sort_lengths()[index]), number, int(index))
        for number, part in enumerate(parts)
        if len(part)
        for index in (part.sort_lengths().argmin(), part.sort_lengths().argmax())
    ]
    tried = dict.fromkeys([min(ends), max(ends)] if ends else [])
    with OwnGenerators(0):
        return any(parts[number].tries_to_draw(index) for _, number, index in tried)


class SegmentList:
    """The option `segment_file`: the tags to keep, or with no file, all."""

    def __init__(self, file: FilePath | None, *, dataset: str) -> None:
        file = with_plain_paths(file)
        self._place: dict[str, Any] = {"dataset": dataset, "file": file}
        self._listed = read_tag_list(file, dataset=dataset) if file else None
        self._wanted = set(self._listed or ())
        self._seen: list[str] = []

    def has(self, tag: str) -> bool:
        if len(self._seen) < 4:
            self._seen.append(tag)
        return self._listed is None or tag in self._wanted

    def require_some(self, kept: Sized) -> None:
        if self._listed is not None and not len(kept):
            raise DataError(
                f"segment_file leaves nothing. The dataset has the tags {sample_tags(self._seen)}; "
                f"the file lists {sample_tags(self._listed)}.",
                **self._place,
            )


def _random_subset(rows: Rows, size: float | None, seed: int, *, dataset: str) -> Rows:
    """Apply `fixed_random_subset`: a count, or a fraction that is rounded down."""
    if not size:
        return rows
    count = size * len(rows) // 1 if isinstance(size, Real) and 0 < size < 1 else size
    if not isinstance(count, Real) or count < 1 or count % 1:
        raise ToolkitValueError(
            f"Dataset {dataset!r}: fixed_random_subset must be a count, or a fraction that keeps "
            f"at least one of the {len(rows)} sequences; found {size!r}."
        )
    if size == 1 and isinstance(size, float):
        raise ToolkitValueError(
            f"Dataset {dataset!r}: fixed_random_subset=1.0 is ambiguous. Write 1 for one "
            "sequence, or None for all."
        )
    return Selected(rows, np.random.RandomState(seed).permutation(len(rows))[: int(count)])


class EpochFilter(Protocol):
    def apply(self, rows: Selected, epoch: int) -> Selected: ...


class SpeechDataset(DrawingDataset):
    """A corpus of `SpeechRows`, with an `epoch_wise_filter`."""

    targets: Vocabulary | None
    vocabularies: Mapping[str, Vocabulary]
    _epoch_filter: EpochFilter
    _scopes: Sequence[tuple[str, int]] = ()

    def _choose_outputs(
        self,
        audio: AudioFeatures | Mapping[str, Any] | None,
        targets: Vocabulary | Mapping[str, Any] | None,
        cleaning: Cleaning,
        text_keys: Sequence[str],
    ) -> None:
        if cleaning and targets is None:
            self._warn_no_effect("targets_post_process", "targets is None")
        clean = as_cleaner(cleaning, option="targets_post_process")
        with blaming(dataset=self.name):
            self.targets = None if targets is None else as_vocabulary(targets, option="targets")
            features = None if audio is None else as_features(audio, dataset=self.name)
        self.vocabularies = {} if self.targets is None else {"classes": self.targets}
        ignored = self._ignore_labels
        self._outputs = Outputs(self.name, features, self.targets, clean, text_keys, ignored)

    def _whole_files(self, store: Folder | Archive, entries: list[Utterance]) -> Recordings | None:
        audio = self._outputs.audio
        return None if audio is None else Recordings(store, entries, audio)

    def _join(self, parts: Sequence[SpeechRows], subset: float | None, seed: int = 42) -> None:
        """Make the corpus, once it is known whether its audio is drawn at random."""
        if seed != 42 and not subset:
            self._warn_no_effect("fixed_random_subset_seed", "there is no fixed_random_subset")
        audio = self._outputs.audio
        if audio and (audio.random_permute or (audio._may_draw and _functions_draw(parts))):
            for part in parts:
                part.draws, part.exact_lengths = {**part.draws, "data": 2}, False
        self._corpus = _random_subset(Chained(parts), subset, seed, dataset=self.name)

    def _tag_scopes(self) -> Sequence[tuple[str, int]]:
        return self._scopes

    def _filter_epoch(self, rows: Selected, epoch: int) -> Selected:
        return self._epoch_filter.apply(rows, epoch)

    def _data_fingerprint(self) -> dict[str, Any]:
        return {**super()._data_fingerprint(), "epoch_wise_filter": repr(self._epoch_filter)}
