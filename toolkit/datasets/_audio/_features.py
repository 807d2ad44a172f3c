"""From an audio file to its features: the `audio` option of the speech datasets."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from os import PathLike
from typing import Any, BinaryIO, ClassVar, NoReturn, TypeAlias

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._extras import require
from toolkit._suggest import did_you_mean
from toolkit.datasets._audio._spectra import SPECTRA, Framing, count_frames, librosa
from toolkit.datasets._errors import DataError
from toolkit.datasets._files import FilePath, read_text
from toolkit.datasets._options import warn_no_effect, whole_number
from toolkit.datasets._spec import Array, Spec
from toolkit.registry._api import check_arguments

_Statistic: TypeAlias = float | Array | FilePath | None

_PER_SEQ = "per_seq"
_SMALLEST_STD_DEV = 0.01
_NO_RANDOMNESS = (
    "a dataset's audio is the same in every epoch. Augment it in a PostprocessingDataset, "
    "whose map_seq gets each sequence's own rng"
)


class _NoRandomState:
    """What users' functions get as `random_state`: RETURNN's signatures fit, and a draw fails."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ToolkitValueError(f"random_state.{name} is not supported: {_NO_RANDOMNESS}.")


@dataclass(kw_only=True, eq=False)
class AudioFeatures:
    """The fields are RETURNN's audio options. The manual describes them."""

    features: str | Callable[..., Array] = "mfcc"
    window_len: float = 0.025
    step_len: float = 0.01
    num_feature_filters: int | None = None
    feature_options: Mapping[str, Any] | None = None
    with_delta: bool | int = False
    norm_mean: _Statistic = None
    norm_std_dev: _Statistic = None
    join_frames: int | None = None
    sample_rate: int | None = None
    num_channels: int | None = None
    peak_normalization: bool = True
    preemphasis: float | None = None
    pre_process: Callable[..., Array] | None = None
    post_process: Callable[..., Array] | None = None
    random_permute: Any = None
    dataset: str = field(default="", init=False)

    _refused_options: ClassVar = {
        "random_state": _NO_RANDOMNESS,
        "raw_ogg_opts": "Ogg files are decoded to samples; use features='raw'",
    }

    @classmethod
    def from_option(cls, audio: Mapping[str, Any], *, dataset: str) -> "AudioFeatures":
        """Check the `audio` dict, and read the files that it names."""
        if not isinstance(audio, Mapping):
            raise ToolkitTypeError(
                f"Dataset {dataset!r}: audio must be a dict such as {{'features': 'raw'}}, "
                f"or None; found {audio!r}."
            )
        check_arguments(cls, (), audio, label="audio")
        self = cls(**audio)
        self.dataset = dataset
        self._check_kind()
        self._check_numbers()
        self.norm_mean = self._load_statistic("norm_mean", self.norm_mean)
        self.norm_std_dev = self._load_statistic("norm_std_dev", self.norm_std_dev)
        if self.features == "raw":
            for option in ("window_len", "step_len", "feature_options"):
                if audio.get(option):
                    warn_no_effect(option, "raw audio has no frames", dataset=dataset)
        return self

    @property
    def spec(self) -> Spec:
        """The type of what `extract` returns."""
        channels = () if self.num_channels is None else (self.num_channels,)
        return Spec(np.float32, (None, *channels, self._frame_size * (self.join_frames or 1)))

    def extract(self, file: BinaryIO, tag: str) -> Array:
        """Decode a file and return its features."""
        with _sound(file) as sound:
            audio, rate = sound.read(dtype="float64"), sound.samplerate
            self._check_format(rate, sound.channels)
            # An MP3 file's header only estimates its length.
            if len(audio) != sound.frames and sound.format != "MP3":
                raise DataError(
                    f"its header promises {sound.frames} samples, but {len(audio)} can be decoded. "
                    "The file is damaged."
                )
        features = self._analyse(self._prepare(audio, rate), rate)
        if self.with_delta:
            orders = range(1, self.with_delta + 1)
            with _librosa_errors():
                deltas = [librosa().feature.delta(features, order=n, axis=0) for n in orders]
            features = np.concatenate([features, *deltas], axis=-1, dtype=np.float32)
        features = self._join(self._normalize(features))
        return self.post_process(features, seq_name=tag) if self.post_process else features

    def count_frames(self, file: BinaryIO, tag: str) -> int:
        """Return the length of `extract`: from the header, unless a user's function decides it."""
        if self.pre_process or self.post_process or callable(self.features):
            return len(self.extract(file, tag))
        with _sound(file) as sound:
            frames, rate = int(sound.frames), sound.samplerate
        if self.features != "raw":
            center = (self.feature_options or {}).get("center", True)
            frames = count_frames(self.features, frames, self._framing(rate), center=center)
        return -(-frames // (self.join_frames or 1))

    @property
    def _filters(self) -> int:
        return self.num_feature_filters or (1 if self.features == "raw" else 40)

    @property
    def _frame_size(self) -> int:
        return self._filters * (self.with_delta + 1)

    def _framing(self, rate: int) -> Framing:
        window, step = int(self.window_len * rate), int(self.step_len * rate)
        if min(window, step) < 1:
            raise self._refusal(f"window_len and step_len must be a sample or more at {rate} Hz")
        return Framing(rate, window, step, self._filters)

    def _prepare(self, audio: Array, rate: int) -> Array:
        if self.preemphasis:
            audio[1:] -= self.preemphasis * audio[:-1]
        if self.peak_normalization and (peak := np.abs(audio).max(initial=0)):
            audio /= peak
        if self.pre_process:
            return self.pre_process(audio=audio, sample_rate=rate, random_state=_NoRandomState())
        return audio

    def _analyse(self, audio: Array, rate: int) -> Array:
        options = self.feature_options or {}
        if self.features == "raw":
            channels = () if self.num_channels is None else (self.num_channels,)
            features = audio.reshape(len(audio), *channels, 1)
        elif callable(self.features):
            known = {"window_len": self.window_len, "step_len": self.step_len, "sample_rate": rate}
            known |= {"num_feature_filters": self._filters, **options}
            features = self.features(audio=audio, random_state=_NoRandomState(), **known)
        else:
            with _librosa_errors():
                features = SPECTRA[self.features](audio, self._framing(rate), **options).T
        return np.array(features, np.float32, order="C")

    def _normalize(self, features: Array) -> Array:
        mean, std_dev = self.norm_mean, self.norm_std_dev
        if mean is not None and len(features):
            features -= features.mean(axis=0) if isinstance(mean, str) else mean
        if std_dev is not None and len(features):
            per_seq = isinstance(std_dev, str)
            features /= features.std(axis=0).clip(min=_SMALLEST_STD_DEV) if per_seq else std_dev
        return features

    def _join(self, features: Array) -> Array:
        if not self.join_frames:
            return features
        count = -(-len(features) // self.join_frames)
        frames = np.arange(count * self.join_frames).reshape(count, self.join_frames)
        grouped = np.moveaxis(features.take(frames, axis=0, mode="clip"), 1, -2)
        return grouped.reshape(count, *features.shape[1:-1], self.join_frames * features.shape[-1])

    def _check_format(self, rate: int, channels: int) -> None:
        if self.sample_rate not in (None, rate):
            raise DataError(
                f"expected audio at {self.sample_rate} Hz, found {rate} Hz. Resample the file."
            )
        if channels != (self.num_channels or 1) and not self.pre_process:
            raise DataError(
                f"expected audio with {self.num_channels or 1} channel(s), found {channels}. "
                "Set num_channels, with features='raw', or mix the channels down in pre_process."
            )

    def _check_kind(self) -> None:
        if self.random_permute:
            raise self._refusal(f"random_permute is not supported: {_NO_RANDOMNESS}")
        if self.features == "raw":
            if self._filters != 1:
                raise self._refusal("raw audio has num_feature_filters=1")
            return
        if self.num_channels is not None:
            raise self._refusal("num_channels needs features='raw'")
        if callable(self.features):
            return
        if self.features not in SPECTRA:
            known = ["raw", *SPECTRA]
            raise self._refusal(
                f"features={self.features!r} is not supported.{did_you_mean(self.features, known)} "
                f"Use a function, or one of {known}"
            )
        spectrum, options = SPECTRA[self.features], self.feature_options or {}
        check_arguments(spectrum, (None, None), options, label="feature_options")

    def _check_numbers(self) -> None:
        for option in ("num_feature_filters", "join_frames", "sample_rate", "num_channels"):
            if (value := getattr(self, option)) is not None:
                setattr(self, option, whole_number(value, option, dataset=self.dataset, minimum=1))
        if not isinstance(self.with_delta, bool):
            self.with_delta = whole_number(self.with_delta, "with_delta", dataset=self.dataset)
        for option in ("window_len", "step_len"):
            if not isinstance(value := getattr(self, option), Real) or value <= 0:
                raise self._refusal(f"{option} must be a number of seconds; found {value!r}")

    def _load_statistic(self, option: str, value: Any) -> _Statistic:
        if isinstance(value, int | float | None) or (isinstance(value, str) and value == _PER_SEQ):
            return value
        file = value if isinstance(value, str | PathLike) else None
        expected = f"expected {self._frame_size} numbers as {option}"
        text = "" if file is None else read_text(file, dataset=self.dataset)
        try:
            vector = np.array(value) if file is None else np.loadtxt(text.split("\n"), ndmin=1)
            vector = vector.astype(np.float32)
        except ValueError as error:
            raise DataError(f"{expected}: {error}", dataset=self.dataset, file=file) from None
        if vector.shape != (self._frame_size,):
            problem = f"{expected}, found the shape {vector.shape}."
            raise DataError(problem, dataset=self.dataset, file=file)
        return vector

    def _refusal(self, problem: str) -> ToolkitValueError:
        return ToolkitValueError(f"Dataset {self.dataset!r}, option audio: {problem}.")


@contextlib.contextmanager
def _sound(file: BinaryIO) -> Iterator[Any]:
    soundfile = require("soundfile", purpose="Reading audio")
    try:
        with soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"expected audio such as WAV, FLAC or Ogg, found a foreign or damaged file "
            f"({error.error_string or 'it cannot be decoded'})."
        ) from None


@contextlib.contextmanager
def _librosa_errors() -> Iterator[None]:
    try:
        yield
    except librosa().ParameterError as error:
        raise DataError(f"its features cannot be computed; it may be too short: {error}.") from None
