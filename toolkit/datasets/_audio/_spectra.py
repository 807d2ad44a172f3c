"""Spectral features by librosa, with RETURNN's definitions. Each returns `(filters, frames)`.

The keywords with defaults are what `feature_options` can set.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from toolkit._extras import require
from toolkit.datasets._spec import Array

_NOISE_FLOOR = 1e-3


class Framing(NamedTuple):
    """How a signal is analysed; `window` and `step` are in samples."""

    rate: int
    window: int
    step: int
    filters: int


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
    mel = _mel(audio, framing._replace(filters=n_mels), fmin=fmin, fmax=fmax, center=center)
    features: Array = librosa().feature.mfcc(S=librosa().power_to_db(mel), n_mfcc=framing.filters)
    # The signal's energy takes the place of the first coefficient.
    features[0] = librosa().feature.rms(
        y=audio, frame_length=framing.window, hop_length=framing.step, center=center
    )
    return features


def log_mel_filterbank(audio: Array, framing: Framing) -> Array:
    return np.asarray(np.log(_mel(audio, framing).clip(min=_NOISE_FLOOR)))


def log_log_mel_filterbank(audio: Array, framing: Framing) -> Array:
    return np.asarray(librosa().amplitude_to_db(log_mel_filterbank(audio, framing)))


def db_mel_filterbank(
    audio: Array,
    framing: Framing,
    *,
    fmin: float = 0,
    fmax: float | None = None,
    min_amp: float = 1e-10,
    center: bool = True,
) -> Array:
    mel = _mel(audio, framing, fmin=fmin, fmax=fmax, center=center)
    return np.asarray(20 * np.log10(mel.clip(min=min_amp)))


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


def _mel(audio: Array, framing: Framing, **options: Any) -> Array:
    rate, window, step, filters = framing
    mel: Array = librosa().feature.melspectrogram(
        y=audio, sr=rate, n_fft=window, hop_length=step, n_mels=filters, **options
    )
    return mel
