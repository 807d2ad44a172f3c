"""The audio option `random_permute`: random changes of loudness, speed, tempo and pitch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit._errors import ToolkitTypeError
from toolkit._extras import require
from toolkit.datasets._audio._spectra import librosa
from toolkit.datasets._base._spec import Array
from toolkit.registry._api import check_arguments


@dataclass(frozen=True, kw_only=True)
class Permutation:
    """Each change happens with the chance `switch`, by an amount from `lower` to `upper`."""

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
            audio = librosa().effects.time_stretch(audio.T, rate=tempo).T
        if rng.random() < self.rnd_pitch_switch:
            semitones = rng.uniform(self.rnd_pitch_lower, self.rnd_pitch_upper)
            audio = librosa().effects.pitch_shift(audio.T, sr=rate, n_steps=semitones).T
        return audio
