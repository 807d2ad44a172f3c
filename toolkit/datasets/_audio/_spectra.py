"""Spectral features, with RETURNN's definitions. Each returns `(filters, frames)`.

The keywords with defaults are what `feature_options` can set. Mel spectra equal librosa's, but are
computed here: in blocks that stay in the processor's cache, with filters that are made only once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from toolkit._extras import require
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array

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


def librosa() -> Any:
    return require("librosa", purpose="Computing audio features")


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
    features: Array = librosa().feature.mfcc(S=librosa().power_to_db(mel), n_mfcc=framing.filters)
    # The signal's energy takes the place of the first coefficient.
    features[0] = librosa().feature.rms(
        y=audio, frame_length=framing.window, hop_length=framing.step, center=center
    )
    return features


def log_mel_filterbank(audio: Array, framing: Framing) -> Array:
    # The floor lies far above the rounding errors of float32, which is twice as fast.
    return _log_mel(audio.astype(np.float32, copy=False), framing)


def log_log_mel_filterbank(audio: Array, framing: Framing) -> Array:
    return np.asarray(librosa().amplitude_to_db(_log_mel(audio, framing)))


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
    spectrum = librosa().stft(
        audio,
        n_fft=2 * framing.filters,
        win_length=framing.window,
        hop_length=framing.step,
        center=center,
    )
    return np.asarray(np.abs(spectrum[1:]))


SPECTRA: dict[str, Callable[..., Array]] = {
    function.__name__: function
    for function in (
        mfcc,
        log_mel_filterbank,
        log_log_mel_filterbank,
        db_mel_filterbank,
        linear_spectrogram,
    )
}


def count_frames(name: str, samples: int, framing: Framing, *, center: bool) -> int:
    """Return how many frames `SPECTRA[name]` makes of a signal."""
    size = 2 * framing.filters if name == "linear_spectrogram" else framing.window
    padded = samples + 2 * (size // 2) if center else samples
    return max(1 + (padded - size) // framing.step, 0)


def too_short(reason: object) -> DataError:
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
        raise too_short(f"it has {len(audio)} samples, and a window has {framing.window}")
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
