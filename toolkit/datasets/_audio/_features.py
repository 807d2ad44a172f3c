"""From samples to features: the `audio` option of the speech datasets.

The spectra have RETURNN's definitions, and each returns `(filters, frames)`. Their keywords with
defaults are what `feature_options` can set. Mel spectra equal librosa's, but are computed here: in
blocks that stay in the processor's cache, with filters that are made only once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._extras import lazily, require
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._options import warn_no_effect, whole_number
from toolkit.datasets._base._spec import Array, Spec
from toolkit.datasets._bytes._content import read_text
from toolkit.datasets._bytes._media import resampled
from toolkit.datasets._bytes._paths import FilePath
from toolkit.registry._api import check_arguments

librosa = lazily("librosa", purpose="Computing audio features")

_NOISE_FLOOR = 1e-3
# Products of this size stay in the cache, and BLAS starts no threads for them.
_FRAMES_PER_BLOCK, _FILTERS_PER_BAND = 80, 16
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic from there on.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27


class Framing(NamedTuple):
    """How a signal is analysed; `window` and `step` are in samples."""

    rate: int
    window: int
    step: int
    filters: int


class _Band(NamedTuple):
    """Some neighbouring filters, and their weights in the only bins where those are not 0."""

    filters: slice
    bins: slice
    weights: Array


def mfcc(
    audio: Array,
    framing: Framing,
    *,
    n_mels: int = 128,
    fmin: float = 0,
    fmax: float | None = None,
    center: bool = True,
) -> Array:
    mel = _mel(audio, framing._replace(filters=n_mels), fmin, fmax, center)
    features: Array = librosa.feature.mfcc(S=librosa.power_to_db(mel), n_mfcc=framing.filters)
    # The signal's energy takes the place of the first coefficient.
    features[0] = librosa.feature.rms(
        y=audio, frame_length=framing.window, hop_length=framing.step, center=center
    )
    return features


def log_mel_filterbank(audio: Array, framing: Framing) -> Array:
    # The floor lies far above the rounding errors of float32, which is twice as fast.
    return _log_mel(audio.astype(np.float32, copy=False), framing)


def log_log_mel_filterbank(audio: Array, framing: Framing) -> Array:
    return np.asarray(librosa.amplitude_to_db(_log_mel(audio, framing)))


def db_mel_filterbank(
    audio: Array,
    framing: Framing,
    *,
    fmin: float = 0,
    fmax: float | None = None,
    min_amp: float = 1e-10,
    center: bool = True,
) -> Array:
    return np.asarray(20 * np.log10(_mel(audio, framing, fmin, fmax, center).clip(min=min_amp)))


def linear_spectrogram(audio: Array, framing: Framing, *, center: bool = True) -> Array:
    sizes = {"n_fft": 2 * framing.filters, "win_length": framing.window, "hop_length": framing.step}
    return np.asarray(np.abs(librosa.stft(audio, center=center, **sizes)[1:]))


_SPECTRA: dict[str, Callable[..., Array]] = {
    "mfcc": mfcc,
    "log_mel_filterbank": log_mel_filterbank,
    "log_log_mel_filterbank": log_log_mel_filterbank,
    "db_mel_filterbank": db_mel_filterbank,
    "linear_spectrogram": linear_spectrogram,
}


def _too_short(reason: object) -> DataError:
    return DataError(f"its features cannot be computed; it may be too short: {reason}.")


def _log_mel(audio: Array, framing: Framing) -> Array:
    mel = _mel(audio, framing)
    return np.asarray(np.log(np.maximum(mel, _NOISE_FLOOR, out=mel), out=mel))


def _mel(
    audio: Array, framing: Framing, fmin: float = 0, fmax: float | None = None, center: bool = True
) -> Array:
    # This older interface works in place and gives real numbers, which saves a fifth of the time.
    rfft = require("scipy.fftpack", purpose="Computing audio features").rfft
    if audio.ndim != 1 or audio.dtype.kind != "f":
        raise DataError(f"expected mono samples as floats, found {audio.dtype}{list(audio.shape)}.")
    padded = np.pad(audio, framing.window // 2) if center else audio
    if len(padded) < framing.window:
        raise _too_short(f"it has {len(audio)} samples, and a window has {framing.window}")
    window, bands = _analysis(framing, fmin, fmax or framing.rate / 2, audio.dtype)
    frames = sliding_window_view(padded, framing.window)[:: framing.step]
    mel = np.empty((len(frames), framing.filters), audio.dtype)
    for at in range(0, len(frames), _FRAMES_PER_BLOCK):
        block = slice(at, at + _FRAMES_PER_BLOCK)
        power = rfft(frames[block] * window, overwrite_x=True)
        power *= power
        for band in bands:
            np.matmul(power[:, band.bins], band.weights, out=mel[block, band.filters])
    if not np.isfinite(mel.max()):
        raise DataError("its features cannot be computed: some of its samples are not finite.")
    return mel.T


@functools.lru_cache(maxsize=16)
def _analysis(
    framing: Framing, fmin: float, fmax: float, dtype: np.dtype[Any]
) -> tuple[Array, list[_Band]]:
    """Return a Hann window, and triangles of equal area that are evenly spaced in mel."""
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(framing.window) / framing.window)
    mels = np.linspace(_to_mel(fmin), _to_mel(fmax), framing.filters + 2)
    above_knee = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    corners = np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, above_knee)
    # Each frequency but 0 comes twice in a spectrum: as its real and as its imaginary part.
    bins = (np.arange(framing.window) + 1) // 2 * (framing.rate / framing.window)
    triangles = [
        np.interp(bins, three, [0, 2 / (three[2] - three[0]), 0])
        for three in sliding_window_view(corners, 3)
    ]
    weights, bands = np.array(triangles, np.float32).T.astype(dtype), []
    for at in range(0, framing.filters, _FILTERS_PER_BAND):
        filters = slice(at, at + _FILTERS_PER_BAND)
        used = np.flatnonzero(weights[:, filters].any(axis=1))
        span = slice(used[0], used[-1] + 1) if len(used) else slice(1)
        bands.append(_Band(filters, span, weights[span, filters].copy()))
    return window.astype(dtype), bands


def _to_mel(hertz: float) -> float:
    if hertz < _KNEE_HZ:
        return hertz * _KNEE_MEL / _KNEE_HZ
    return float(_KNEE_MEL + np.log(hertz / _KNEE_HZ) / _LOG_STEP)


@dataclass(frozen=True, kw_only=True)
class Permutation:
    """The option `random_permute`: random changes of loudness, speed, tempo and pitch.

    Each change happens with the chance `switch`, by an amount from `lower` to `upper`.
    """

    rnd_scale_lower: float = 0.8
    rnd_scale_upper: float = 1.0
    rnd_zoom_switch: float = 0.2
    rnd_zoom_lower: float = 0.9
    rnd_zoom_upper: float = 1.1
    rnd_zoom_order: int = 3
    rnd_stretch_switch: float = 0.2
    rnd_stretch_lower: float = 0.9
    rnd_stretch_upper: float = 1.2
    rnd_pitch_switch: float = 0.2
    rnd_pitch_lower: float = -1.0
    rnd_pitch_upper: float = 1.0

    @classmethod
    def from_option(cls, option: Any) -> "Permutation | None":
        if not option:
            return None
        ranges = {} if option is True else option
        if not isinstance(ranges, Mapping):
            raise ToolkitTypeError(f"random_permute must be True or a dict; found {option!r}.")
        check_arguments(cls, (), ranges, label="random_permute")
        return cls(**ranges)

    def apply(self, audio: Array, rate: int, rng: np.random.Generator) -> Array:
        audio = audio * rng.uniform(self.rnd_scale_lower, self.rnd_scale_upper)
        if rng.random() < self.rnd_zoom_switch:
            factor = rng.uniform(self.rnd_zoom_lower, self.rnd_zoom_upper)
            zoom = require("scipy.ndimage", purpose="random_permute").zoom
            audio = zoom(audio, (factor, 1)[: audio.ndim], order=self.rnd_zoom_order)
        # librosa has time as the last axis.
        if rng.random() < self.rnd_stretch_switch:
            tempo = rng.uniform(self.rnd_stretch_lower, self.rnd_stretch_upper)
            audio = librosa.effects.time_stretch(audio.T, rate=tempo).T
        if rng.random() < self.rnd_pitch_switch:
            semitones = rng.uniform(self.rnd_pitch_lower, self.rnd_pitch_upper)
            audio = librosa.effects.pitch_shift(audio.T, sr=rate, n_steps=semitones).T
        return audio


_Statistic: TypeAlias = float | Array | FilePath | None

_PER_SEQ = "per_seq"
_SMALLEST_STD_DEV = 0.01
_NO_GENERATOR = (
    "there is no generator to draw from. Outside a dataset, pass rng=. A dataset hands one out "
    "only if the function draws for its shortest or its longest sequence, so draw for every one"
)


class _NoRandomState:
    """What users' functions get as `random_state` where nothing should be drawn."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ToolkitValueError(f"random_state.{name} was used, but {_NO_GENERATOR}.")


@dataclass(kw_only=True, eq=False)
class AudioFeatures:
    """The speech datasets' `audio` options as a function of samples, for use in a `map_seq`.

    The result is float32 `(frames, dim)`. The steps are: resampling, `preemphasis`,
    `peak_normalization`, `random_permute`, `pre_process`, `features`, `with_delta`, normalization,
    `join_frames` and `post_process`. The spectra are librosa's, and take these `feature_options`:

    - "mfcc", with the RMS energy in place of the first: `n_mels`, `fmin`, `fmax`, `center`.
    - "log_mel_filterbank", `log(max(mel power, 0.001))`; "log_log_mel_filterbank", that in
      decibels.
    - "db_mel_filterbank", `20 log10(max(mel power, min_amp))`: `fmin`, `fmax`, `min_amp`, `center`.
    - "linear_spectrogram", magnitudes without the constant term: `center`.

    A function of yours may draw from `random_state`, a NumPy `RandomState` for each sequence and
    epoch. A dataset finds that out by calling it on its shortest and longest sequence. If it draws,
    `max_frames` plans by the lengths before the draw, so leave room; if not, by computing the
    features.

    Args:
        features: "raw", the name of a spectrum such as "log_mel_filterbank", or a function.
        window_len: A frame's length, in seconds.
        step_len: From one frame to the next, in seconds.
        num_feature_filters: The size of a frame. The default is 40, or 1 for "raw".
        feature_options: Further arguments of the spectrum or the function.
        with_delta: Appends this many orders of differences.
        norm_mean: Is subtracted: a number, an array, a text file of numbers, or "per_seq".
        norm_std_dev: Divides, and is given in the same way. Both fit a frame before it is joined.
        join_frames: Stacks this many frames into one, and repeats the last to fill up.
        sample_rate: Audio at another rate is an error, unless `resample` is set.
        resample: Convert audio to `sample_rate`.
        num_channels: For "raw" only; the shape becomes `(frames, channels, 1)`.
        peak_normalization: Divides the samples by their largest magnitude.
        preemphasis: Subtracts this share of the sample before.
        pre_process: A function of `audio`, `sample_rate` and `random_state` that returns samples.
        post_process: A function of the features and `seq_name` that returns features.
        random_permute: True draws a loudness from 0.8 to 1 and, each with a chance of 0.2, a speed
            ("zoom") from 0.9 to 1.1, a tempo ("stretch") from 0.9 to 1.2, and a pitch within a
            semitone. A dict changes these, as in `{"rnd_zoom_switch": 0.5, "rnd_scale_lower": 1,
            "rnd_pitch_upper": 2}`.
    """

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
    resample: bool = False
    num_channels: int | None = None
    peak_normalization: bool = True
    preemphasis: float | None = None
    pre_process: Callable[..., Array] | None = None
    post_process: Callable[..., Array] | None = None
    random_permute: Any = None

    _refused_options: ClassVar = {
        "random_state": "each sequence gets its own; see random_seed_offset",
        "raw_ogg_opts": "Ogg files are decoded to samples; use features='raw'",
    }

    def __post_init__(self) -> None:
        self._check_kind()
        self._check_numbers()
        self._permutation = Permutation.from_option(self.random_permute)
        self._mean = self._load_statistic("norm_mean", self.norm_mean)
        self._std_dev = self._load_statistic("norm_std_dev", self.norm_std_dev)

    @property
    def spec(self) -> Spec:
        """The type of the features."""
        channels = () if self.num_channels is None else (self.num_channels,)
        return Spec(np.float32, (None, *channels, self._frame_size * (self.join_frames or 1)))

    def __call__(
        self,
        samples: npt.ArrayLike,
        sample_rate: int | None = None,
        *,
        rng: np.random.Generator | None = None,
        tag: str = "",
    ) -> Array:
        """Return the features of `samples`: floats, with time as axis 0 and any channels after it.

        Args:
            samples: They are left as they are. A dataset's "raw" data fits.
            sample_rate: Their rate. The default is the option of that name.
            rng: For options that draw.
            tag: What `post_process` gets as `seq_name`.
        """
        audio, rate = np.asarray(samples), sample_rate or self.sample_rate
        if rate is None:
            raise self._refusal("pass the samples' sample_rate, or set the option of that name")
        while audio.ndim > 1 and audio.shape[-1] == 1:
            audio = audio[..., 0]
        if audio.dtype.kind != "f" or audio.ndim not in (1, 2):
            raise DataError(
                f"expected samples as floats from -1 to 1, in the shape (time,) or "
                f"(time, channels); found {audio.dtype}{list(audio.shape)}."
            )
        return self._extract(audio.astype(self._precision), rate, tag, rng)

    # What the datasets call.

    @property
    def _precision(self) -> type[np.floating[Any]]:
        """The type to decode to."""
        is_enough = self.features == "log_mel_filterbank" and not self.pre_process
        return np.float32 if is_enough else np.float64

    @property
    def _may_draw(self) -> bool:
        return bool(self.pre_process) or callable(self.features)

    @property
    def _has_functions(self) -> bool:
        """Whether a function of the user's may change the number of frames."""
        return self._may_draw or bool(self.post_process)

    def _extract(self, audio: Array, rate: int, tag: str, rng: np.random.Generator | None) -> Array:
        """Return the features of samples, which are overwritten."""
        audio, rate = self._at_sample_rate(audio, rate)
        self._check_channels(1 if audio.ndim == 1 else audio.shape[1])
        random_state = np.random.RandomState(rng.bit_generator) if rng else _NoRandomState()
        audio = self._prepare(audio, rate, rng)
        if self.pre_process:
            audio = self.pre_process(audio=audio, sample_rate=rate, random_state=random_state)
        features = self._analyse(audio, rate, random_state)
        if self.with_delta:
            orders = range(1, self.with_delta + 1)
            with _librosa_errors():
                deltas = [librosa.feature.delta(features, order=n, axis=0) for n in orders]
            features = np.concatenate([features, *deltas], axis=-1, dtype=np.float32)
        features = self._join(self._normalize(features))
        return self.post_process(features, seq_name=tag) if self.post_process else features

    def _count_frames(self, samples: int, rate: int) -> int:
        """Return the length of `_extract`, as far as the built-in steps decide it."""
        if self.resample and self.sample_rate:
            samples, rate = -(-samples * self.sample_rate // rate), self.sample_rate
        if self.features != "raw":
            framing, center = self._framing(rate), (self.feature_options or {}).get("center", True)
            size = 2 * framing.filters if self.features == "linear_spectrogram" else framing.window
            padded = samples + 2 * (size // 2) if center else samples
            samples = max(1 + (padded - size) // framing.step, 0)
        return -(-samples // (self.join_frames or 1))

    def _at_sample_rate(self, audio: Array, rate: int) -> tuple[Array, int]:
        if self.sample_rate is None or self.sample_rate == rate:
            return audio, rate
        if not self.resample:
            raise DataError(
                f"expected audio at {self.sample_rate} Hz, found {rate} Hz. "
                "Set the audio option resample=True."
            )
        return resampled(audio, rate, self.sample_rate), self.sample_rate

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

    def _prepare(self, audio: Array, rate: int, rng: np.random.Generator | None) -> Array:
        if self.preemphasis:
            audio[1:] -= self.preemphasis * audio[:-1]
        if self.peak_normalization and (peak := max(audio.max(initial=0), -audio.min(initial=0))):
            audio /= peak
        if self._permutation is None:
            return audio
        if rng is None:
            raise self._refusal("random_permute draws at random, so pass rng=")
        with _librosa_errors():
            return self._permutation.apply(audio, rate, rng)

    def _analyse(self, audio: Array, rate: int, random_state: object) -> Array:
        options = self.feature_options or {}
        if self.features == "raw":
            channels = () if self.num_channels is None else (self.num_channels,)
            features = audio.reshape(len(audio), *channels, 1)
        elif callable(self.features):
            known = {"window_len": self.window_len, "step_len": self.step_len, "sample_rate": rate}
            known |= {"num_feature_filters": self._filters, **options}
            features = self.features(audio=audio, random_state=random_state, **known)
        else:
            with _librosa_errors():
                features = _SPECTRA[self.features](audio, self._framing(rate), **options).T
        return np.array(features, np.float32, order="C")

    def _normalize(self, features: Array) -> Array:
        mean, std_dev = self._mean, self._std_dev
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

    def _check_channels(self, channels: int) -> None:
        if channels != (self.num_channels or 1) and not self.pre_process:
            raise DataError(
                f"expected audio with {self.num_channels or 1} channel(s), found {channels}. "
                "Set num_channels, with features='raw', or mix the channels down in pre_process."
            )

    def _check_kind(self) -> None:
        if self.resample not in (True, False) or (self.resample and not self.sample_rate):
            raise self._refusal("to resample, set sample_rate to the rate and resample=True")
        if self.features == "raw":
            if self._filters != 1:
                raise self._refusal("raw audio has num_feature_filters=1")
            return
        if self.num_channels is not None:
            raise self._refusal("num_channels needs features='raw'")
        if callable(self.features):
            return
        if self.features not in _SPECTRA:
            known = ["raw", *_SPECTRA]
            raise self._refusal(
                f"features={self.features!r} is not supported.{did_you_mean(self.features, known)} "
                f"Use a function, or one of {known}"
            )
        spectrum, options = _SPECTRA[self.features], self.feature_options or {}
        check_arguments(spectrum, (None, None), options, label="feature_options")

    def _check_numbers(self) -> None:
        for option in ("num_feature_filters", "join_frames", "sample_rate", "num_channels"):
            if (value := getattr(self, option)) is not None:
                setattr(self, option, whole_number(value, option, minimum=1))
        if not isinstance(self.with_delta, bool):
            self.with_delta = whole_number(self.with_delta, "with_delta")
        for option in ("window_len", "step_len"):
            if not isinstance(value := getattr(self, option), Real) or value <= 0:
                raise self._refusal(f"{option} must be a number of seconds; found {value!r}")

    def _load_statistic(self, option: str, value: Any) -> _Statistic:
        if isinstance(value, int | float | None) or (isinstance(value, str) and value == _PER_SEQ):
            return value
        file = value if isinstance(value, str | PathLike) else None
        expected = f"expected {self._frame_size} numbers as {option}"
        text = "" if file is None else read_text(file)
        try:
            vector = np.array(value) if file is None else np.loadtxt(text.split("\n"), ndmin=1)
            vector = vector.astype(np.float32)
        except ValueError as error:
            raise DataError(f"{expected}: {error}", file=file) from None
        if vector.shape != (self._frame_size,):
            raise DataError(f"{expected}, found the shape {vector.shape}.", file=file)
        return vector

    def _refusal(self, problem: str) -> ToolkitValueError:
        return ToolkitValueError(f"The audio options cannot be used: {problem}.")


def as_features(audio: AudioFeatures | Mapping[str, Any], *, dataset: str) -> AudioFeatures:
    if isinstance(audio, AudioFeatures):
        return audio
    if not isinstance(audio, Mapping):
        raise ToolkitTypeError(
            f"Dataset {dataset!r}: audio must be a dict such as {{'features': 'raw'}}, "
            f"or None; found {audio!r}."
        )
    check_arguments(AudioFeatures, (), audio, label="audio")
    if audio.get("features") == "raw":
        for option in ("window_len", "step_len", "feature_options"):
            if audio.get(option):
                warn_no_effect(option, "raw audio has no frames", dataset=dataset)
    return AudioFeatures(**audio)


@contextlib.contextmanager
def _librosa_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # By name, since importing librosa takes seconds and log-mel features do without it.
        if type(error).__name__ != "ParameterError":
            raise
        raise _too_short(error) from None
