"""What the corpora of transcribed audio share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._audio._clips import Store
from toolkit.datasets._audio._features import AudioFeatures
from toolkit.datasets._checks import check_seq
from toolkit.datasets._errors import blame, blaming
from toolkit.datasets._rows import Padded, Rows, pad
from toolkit.datasets._spec import Array, Indices, Spec
from toolkit.datasets._strings import Strings
from toolkit.datasets._text._characters import BYTE_LABELS
from toolkit.datasets._text._cleaning import Cleaner
from toolkit.datasets._text._columns import label_spec
from toolkit.datasets._text._vocabulary import Vocabulary, as_vocabulary
from toolkit.datasets._views import Selected

Result = TypeVar("Result")


class Utterance(NamedTuple):
    """One entry of a corpus' index."""

    tag: str
    text: str
    file: str
    sort_length: int


@dataclass(frozen=True)
class Outputs:
    """Which keys a dataset makes of an utterance, and how."""

    dataset: str
    audio: AudioFeatures | None
    vocabulary: Vocabulary | None
    clean: Cleaner | None
    spec: Mapping[str, Spec]

    @classmethod
    def from_options(
        cls,
        audio: Mapping[str, Any] | None,
        targets: Vocabulary | Mapping[str, Any] | None,
        *,
        dataset: str,
        clean: Cleaner | None = None,
        with_orth: bool = False,
    ) -> "Outputs":
        """Build the features and the vocabulary."""
        with blaming(dataset=dataset):
            vocabulary = None if targets is None else as_vocabulary(targets, option="targets")
        features = None if audio is None else AudioFeatures.from_option(audio, dataset=dataset)
        spec = {"data": features.spec} if features else {}
        if vocabulary is not None:
            spec["classes"] = label_spec(vocabulary, np.int32)
        if with_orth:
            spec["orth"] = Spec(np.uint8, (None,), labels=BYTE_LABELS)
        return cls(dataset, features, vocabulary, clean, {**spec, "raw": Spec(object, ())})

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """The vocabulary of each key that has one."""
        return {} if self.vocabulary is None else {"classes": self.vocabulary}


class SpeechRows(Rows):
    """The utterances of one archive or folder."""

    def __init__(self, utterances: Sequence[Utterance], store: Store, outputs: Outputs) -> None:
        self.spec = outputs.spec
        self._outputs = outputs
        self._tags = Strings(utterance.tag for utterance in utterances)
        self._texts = Strings(utterance.text for utterance in utterances)
        self._clips = store.clips([utterance.file for utterance in utterances if outputs.audio])
        self._sort_lengths = np.array([utterance.sort_length for utterance in utterances], np.int64)
        self._lengths = {"orth": self._texts.sizes, "raw": np.ones(len(utterances), np.int64)}

    def __len__(self) -> int:
        return len(self._tags)

    def read(self, index: int) -> dict[str, Array]:
        return {key: self._array(index, key) for key in self.spec}

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        # Key by key, so that no audio is decoded for those who want only the text.
        return {
            key: pad([self._array(index, key) for index in indices.tolist()], self.spec[key], value)
            for key, value in pad_values.items()
        }

    def tags(self, indices: Indices) -> list[str]:
        return self._tags.take(indices)

    def tag_array(self) -> Array:
        return self._tags.to_array()

    def lengths(self, key: str) -> Indices:
        if key not in self._lengths:
            counts = (self._at(index, key, self._count) for index in range(len(self)))
            self._lengths[key] = np.fromiter(counts, np.int64, len(self))
        return self._lengths[key]

    def sort_lengths(self) -> Indices:
        return self._sort_lengths

    def _array(self, index: int, key: str) -> Array:
        value, spec = {key: self._at(index, key, self._make)}, {key: self.spec[key]}
        dataset = self._outputs.dataset
        return check_seq(value, spec, dataset=dataset, tag=self._tags[index], origin="source")[key]

    def _make(self, index: int, key: str) -> Any:
        outputs, text = self._outputs, self._texts[index]
        if key == "data" and outputs.audio:
            with self._clips.open(index, whole=True) as file:
                return outputs.audio.extract(file, self._tags[index])
        if key == "classes" and outputs.vocabulary is not None:
            ids = outputs.vocabulary.encode(outputs.clean(text) if outputs.clean else text)
            return np.array(ids, np.int32)
        return np.frombuffer(bytearray(text.encode()), np.uint8) if key == "orth" else text

    def _count(self, index: int, key: str) -> int:
        if key == "data" and self._outputs.audio:
            with self._clips.open(index, whole=False) as file:
                return self._outputs.audio.count_frames(file, self._tags[index])
        return len(self._make(index, key))

    def _at(self, index: int, key: str, function: Callable[[int, str], Result]) -> Result:
        try:
            return function(index, key)
        except Exception as error:
            file = self._clips.path(index) if key == "data" else None
            blame(error, dataset=self._outputs.dataset, file=file, tag=self._tags[index], key=key)
            raise


def random_subset(rows: Rows, size: float | None, seed: int, *, dataset: str) -> Rows:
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
