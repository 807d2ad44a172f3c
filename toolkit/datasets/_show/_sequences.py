"""Looking at sequences: decoding them, and saying where they lie and what sets them apart."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from toolkit._errors import ToolkitKeyError
from toolkit._suggest import did_you_mean
from toolkit.datasets._audio._recordings import Recordings
from toolkit.datasets._audio._speech import SpeechRows
from toolkit.datasets._base._spec import TEXT_KINDS, Array, Seq, describe, unwrapped
from toolkit.datasets._core._rows import Rows, each_tag
from toolkit.datasets._core._tags import encode_tags, sample_tags
from toolkit.datasets._core._views import source_of
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._folder import SoundRows
from toolkit.datasets._inspection import Selection
from toolkit.datasets._loading._content import leaves_of
from toolkit.datasets._show._media import Media, as_media, sound
from toolkit.datasets._show._rendering import Section, Shown, Value
from toolkit.datasets._tar import TarRows
from toolkit.datasets._text._vocabulary import BYTE_LABELS, Vocabulary
from toolkit.datasets._wrappers._postprocessing import PostprocessingDataset
from toolkit.datasets._wrappers._wrapper import Wrapper, descendants

_MAX_SEQUENCES = 64
_SEARCHED_IN_A_STREAM = 1_000_000  # It may never end.
_TAGS_SUGGESTED_FROM = 2000
_MAX_KEYS = 16
_MAX_LOCATIONS = 4
# Of content for each key. In a terminal it is shared among the sequences that are shown.
_CHARACTERS = 4000
_LEAST_CHARACTERS = 160
_NUMBERS_ON_A_PAGE = 24
_RATE_KEY = re.compile(r"rate|^sr$|^1$")  # torchaudio gives `(samples, rate, ...)`.
_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)

Place = tuple[Rows, int]


class Names(NamedTuple):
    """What a key's numbers below `size` stand for."""

    size: int
    decode: Callable[[list[int]], str]
    least_axes: int = 0  # A tokenizer says nothing of `labels` that are one class.

    @classmethod
    def of(cls, labels: Sequence[str]) -> "Names":
        if labels == BYTE_LABELS:
            return cls(len(labels), lambda ids: bytes(ids).decode(errors="replace"))
        gap = "" if np.median([len(label) for label in labels]) <= 1 else " "
        return cls(len(labels), lambda ids: gap.join(labels[label] for label in ids))


@dataclass
class Viewer:
    """Looks at the sequences of a dataset, or of another library's loader if that is None.

    Attributes:
        for_page: Also makes pictures and sound, and keeps more of each text.
        names: For keys whose names the dataset does not have.
    """

    dataset: Dataset | None
    for_page: bool = False
    names: Mapping[str, Names] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.dataset is not None:
            self.names = {**self.names, **names_in(self.dataset)}

    def in_batch(self, batch: Sequence[Seq], picked: Sequence[int]) -> Section:
        """Show `batch[i]` for each `i` in `picked`, and compare it with the others."""
        batch, shown, places = list(map(unwrapped, batch)), picked[:_MAX_SEQUENCES], {}
        if self.dataset is not None and (rows := self.dataset._stored_rows_if_any()) is not None:
            found = _find(rows, [batch[at].tag for at in shown])
            places = {tag: (rows, index) for tag, index in found.items()}
        traits, sequences = list(map(_traits, batch)), []
        for at in shown:
            others = traits[:at] + traits[at + 1 :]
            sequences.append(self._show(batch[at], places.get(batch[at].tag), others, len(shown)))
        return Section("", sequences, len(picked) - len(shown))

    def first(self, dataset: Dataset, count: int) -> Section:
        selection, shown = Selection.stored(dataset), list[Shown]()
        for part in selection.parts:
            if isinstance(part, Rows):
                tags = enumerate(each_tag(part))
                some = (self._show_row(part, index, tag, count) for index, tag in tags)
            else:
                some = (self._show(seq, None, [], count) for seq, _ in part.open())
            shown += itertools.islice(some, count - len(shown))
        return Section("", shown, (selection.count or len(shown)) - len(shown))

    def tagged(self, dataset: Dataset, tags: Sequence[str]) -> Section:
        shown: dict[str, list[Shown]] = {tag: [] for tag in tags}
        known: list[str] = []
        for part in Selection.stored(dataset).parts:
            if isinstance(part, Rows):
                all_tags = part.tag_array()
                known = known or part.tags(np.arange(min(len(part), _TAGS_SUGGESTED_FROM)))
                for index in np.flatnonzero(np.isin(all_tags, encode_tags(shown))).tolist():
                    tag = all_tags[index].decode()
                    if len(shown[tag]) < _MAX_SEQUENCES:
                        shown[tag].append(self._show_row(part, index, tag, 1))
                continue
            for seq, _ in itertools.islice(part.open(), _SEARCHED_IN_A_STREAM):
                known += [seq.tag] * (len(known) < _TAGS_SUGGESTED_FROM)
                if seq.tag in shown and len(shown[seq.tag]) < _MAX_SEQUENCES:
                    shown[seq.tag].append(self._show(seq, None, [], 1))
                    if all(shown.values()):
                        break
        for tag in shown:
            if not shown[tag]:
                hint = did_you_mean(tag, known) or f" It has the tags {sample_tags(known)}."
                problem = f"Found no sequence {tag!r} in dataset {dataset.name!r}."
                raise ToolkitKeyError(problem + hint)
        return Section("", list(itertools.chain(*shown.values())))

    def _show_row(self, rows: Rows, index: int, tag: str, among: int) -> Shown:
        try:
            seq = Seq(tag, rows.read(index))
        except Exception as error:  # A user's code may raise anything, and that is what to show.
            shown = self._show(Seq(tag, {}), (rows, index), [], among)
            shown.problem = f"{type(error).__name__}: {error}"[:_CHARACTERS]
            return shown
        return self._show(seq, (rows, index), [], among)

    def _show(
        self, seq: Seq, place: Place | None, others: Sequence[Mapping[str, "_Traits"]], among: int
    ) -> Shown:
        seq, keys = unwrapped(seq), list(seq)[:_MAX_KEYS]
        characters = max(_CHARACTERS // among, _LEAST_CHARACTERS)
        limits = (characters // 40, characters)
        limits = (_NUMBERS_ON_A_PAGE, _CHARACTERS) if self.for_page else limits
        locations = place[0].locate(place[1])[:_MAX_LOCATIONS] if place else []
        shown = Shown(seq.tag, list(map(str, locations)), more_keys=len(seq) - len(keys))
        for key, array, names in self._before_mapping(place):
            if key not in seq or (names and key not in self.names):
                shown.values.append(read_value(f"made from {key}", array, names, *limits))
        media = _media_of(seq, keys, place) if self.for_page else {}
        for key in keys:
            array = np.asarray(seq[key])
            remarks = _remarks(_Traits.of(array), [each[key] for each in others if key in each])
            value = read_value(key, array, self.names.get(key), *limits)
            shown.values.append(
                value._replace(remarks="; ".join(remarks), media=media.get(key, ()))
            )
        shown.values += [Value(key, "", "", media=media[key]) for key in media if key not in seq]
        return shown

    def _before_mapping(self, place: Place | None) -> Iterator[tuple[str, Array, Names | None]]:
        """A user's function may drop the text and the class names that its input had."""
        parts = () if self.dataset is None else descendants(self.dataset)
        if place is None or not any(isinstance(each, PostprocessingDataset) for each in parts):
            return
        rows, index = source_of(*place)
        specs = {
            key: spec
            for key, spec in rows.spec.items()
            if spec.dtype.hasobject or (spec.labels and not spec.shape)
        }
        with contextlib.suppress(Exception):  # Why it cannot be read is shown anyway.
            arrays = unwrapped(Seq("", rows.read(index) if specs else {}))
            for key, spec in list(specs.items())[:_MAX_KEYS]:
                if spec.labels or arrays[key].dtype.hasobject:
                    yield key, arrays[key], Names.of(spec.labels) if spec.labels else None


def _media_of(seq: Seq, keys: list[str], place: Place | None) -> dict[str, tuple[Media, ...]]:
    """Return each key's pictures and sound, and the recording that features were made from."""
    parts = {key: _parts(np.asarray(seq[key]), key) for key in keys}
    samples, rate = _recording(*source_of(*place)) if place and keys else (None, None)
    stated = (own[name] for own in parts.values() for name in own if _RATE_KEY.search(name))
    rate = next((one for one in stated if type(one) is int and one in _USUAL_RATES), rate)
    found = {}
    for key, own in parts.items():
        each = (as_media(own[at], at, rate=rate, are_frames=samples is not None) for at in own)
        found[key] = tuple(filter(None, each))
    if samples is not None and not any("audio/" in one.type for one in sum(found.values(), ())):
        found["the recording"] = (sound(samples, rate),)
    return found


def _parts(array: Array, key: str) -> dict[str, object]:
    """A table may hold a picture's file, or samples and their rate, in a structure."""
    value = array.item() if not array.ndim else array
    parts = itertools.islice(leaves_of(value, key), _MAX_KEYS)
    return {
        name: np.array(one) if isinstance(one, list) and one and type(one[0]) is float else one
        for name, one in parts
    }


def _recording(rows: Rows, index: int) -> tuple[Array | None, int | None]:
    """Return the samples that a source has stored for a sequence, and their rate."""
    with contextlib.suppress(Exception):  # Why it cannot be read is shown anyway.
        if isinstance(rows, SoundRows):
            return rows.read(index)["data"], rows.rate
        if isinstance(rows, SpeechRows) and isinstance(rows._data, Recordings):
            return rows._data._features._at_sample_rate(*rows._data._decode(index))
        if isinstance(rows, TarRows):
            for key, rate in rows.sample_rates.items():
                return unwrapped(Seq("", rows.read(index)))[key], rate
    return None, None


def _traits(seq: Seq) -> dict[str, "_Traits"]:
    return {key: _Traits.of(np.asarray(seq[key])) for key in seq}


class _Traits(NamedTuple):
    """Of one array. `low` and `high` are over its finite numbers, if it has any."""

    length: int | None
    nans: int = 0
    infinities: int = 0
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, array: Array) -> "_Traits":
        length = len(array) if array.ndim else None
        if array.dtype.kind not in "iuf":
            return cls(length)
        finite, nans = array[np.isfinite(array)], int(np.isnan(array).sum())
        bounds = (finite.min().item(), finite.max().item()) if finite.size else ()
        return cls(length, nans, array.size - finite.size - nans, *bounds)


def _remarks(own: _Traits, others: Sequence[_Traits]) -> Iterator[str]:
    """Say what is not finite, and where the sequence lies outside the range of the others."""
    for kind, count, elsewhere in (
        ("NaN", own.nans, sum(bool(each.nans) for each in others)),
        ("infinite", own.infinities, sum(bool(each.infinities) for each in others)),
    ):
        if count:
            among = f" ({elsewhere or 'none'} of the {len(others)} others have any)"
            yield f"{count:,} {kind}{among if others else ''}"
    lengths = [each.length for each in others if each.length is not None]
    if own.length is not None and lengths and not min(lengths) <= own.length <= max(lengths):
        word = "longest" if own.length > max(lengths) else "shortest"
        yield f"the {word}, with length {own.length:,} (others: {_span(lengths)})"
    if own.low is None or own.high is None:
        return
    bounds = [bound for each in others for bound in (each.low, each.high) if bound is not None]
    if bounds and (own.low < min(bounds) or own.high > max(bounds)):
        yield f"values {_span([own.low, own.high])} (others: {_span(bounds)})"
    elif not others and own.length is not None:
        yield f"values {_span([own.low, own.high])}"


def _span(numbers: Sequence[float]) -> str:
    low, high = (
        f"{number:.4g}" if isinstance(number, float) else str(number)
        for number in (min(numbers), max(numbers))
    )
    return low if low == high else f"{low} to {high}"


def _find(rows: Rows, tags: Collection[str]) -> dict[str, int]:
    """Give each tag's index. One that several sequences have could be any, so it is left out."""
    known, wanted = rows.tag_array(), encode_tags(tags)
    candidates = np.flatnonzero(np.isin(known, wanted))
    indices = (candidates[known[candidates] == tag] for tag in wanted)
    return {tag: found.item() for tag, found in zip(tags, indices, strict=True) if len(found) == 1}


def read_value(key: str, array: Array, names: Names | None, numbers: int, characters: int) -> Value:
    """Decode the start of an array: at most so many `numbers`, or `characters` of text."""
    words = None
    if array.dtype.kind in TEXT_KINDS:
        value = (array[:characters] if array.ndim else array).tolist()
        start, words = repr(value), value if isinstance(value, str) else None
    elif names and array.dtype.kind in "iu" and names.least_axes <= array.ndim < 2:
        # A label that has no name is often the very fault that is being looked for.
        ids = array.ravel()[:characters].tolist()
        runs = [
            (is_named, names.decode(list(run)) if is_named else _unnamed(list(run)))
            for is_named, run in itertools.groupby(ids, lambda label: 0 <= label < names.size)
        ]
        more = " ..." * (array.size > characters)
        start = " ".join(repr(text) if is_named else text for is_named, text in runs) + more or "''"
        words = " ".join(text for _, text in runs) + more
    else:
        start = _numbers(array, numbers)
    return Value(key, describe(array), _cut(start, characters), words and _cut(words, characters))


def _cut(text: str, characters: int) -> str:
    return text[:characters] + "..." * (len(text) > characters)


def names_in(dataset: Dataset) -> dict[str, Names]:
    names = {key: Names.of(spec.labels) for key, spec in dataset.spec.items() if spec.labels}
    for key in dataset.spec:
        if vocabulary := _vocabulary(dataset, key):
            names[key] = Names(vocabulary.num_labels, functools.partial(_decode, vocabulary))
    return names


def _decode(vocabulary: Vocabulary, ids: list[int]) -> str:
    return vocabulary.decode(np.array(ids))


def _unnamed(ids: list[int]) -> str:
    counts = ((label, len(list(same))) for label, same in itertools.groupby(ids))
    return " ".join(f"<{label}>" + f"x{count}" * (count > 1) for label, count in counts)


def _vocabulary(dataset: Dataset, key: str) -> Vocabulary | None:
    """Return the vocabulary that made a key's labels, however deep it is wrapped."""
    own = getattr(dataset, "vocabularies", None)
    if isinstance(own, Mapping) and isinstance(found := own.get(key), Vocabulary):
        return found
    origins = dataset._origins_of(key) if isinstance(dataset, Wrapper) else []
    first, *others = [_vocabulary(*origin) for origin in origins] or [None]
    agree = first and all(other and other.labels == first.labels for other in others)
    return first if agree else None


def _numbers(array: Array, count: int) -> str:
    start = array.ravel()[:count].tolist()
    text = " ".join(f"{number:.4g}" if type(number) is float else str(number) for number in start)
    return text + " ..." * (array.size > len(start))
