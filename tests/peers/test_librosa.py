"""Spectral features, beside those of librosa."""

import zipfile

import librosa
import numpy as np
import pytest
import soundfile

from toolkit.datasets import AudioFeatures, OggZipDataset


@pytest.fixture
def features(tmp_path):
    """Return the features of a 1 kHz tone, after checking the length that was promised."""
    soundfile.write(tmp_path / "tone.wav", np.sin(2 * np.pi * np.arange(1680) / 8) / 4, 8000)
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        archive.write(tmp_path / "tone.wav", "clips/tone.wav")
        archive.writestr("clips.txt", repr([{"file": "tone.wav", "text": "", "duration": 0.21}]))

    def features(**audio):
        dataset = OggZipDataset(tmp_path / "clips.zip", audio=audio, targets=None)
        assert dataset.lengths("data").tolist() == [len(dataset[0]["data"])]
        return dataset[0]["data"]

    return features


def test_spectra_peak_at_the_tone(features):
    mel = features(features="log_mel_filterbank", num_feature_filters=20)
    centres = librosa.mel_frequencies(22, fmax=4000)[1:-1]
    assert mel.shape == (22, 20)
    assert mel[10].argmax() == np.abs(centres - 1000).argmin()
    assert features(features="linear_spectrogram", num_feature_filters=128)[10].argmax() == 31


def test_the_first_mfcc_is_the_energy(features):
    options = {"n_mels": 20, "center": False}
    mfcc = features(num_feature_filters=13, with_delta=2, feature_options=options)
    assert mfcc.shape == (19, 39)
    assert mfcc[:, 0] == pytest.approx(0.5**0.5, abs=0.01)


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize(("rate", "filters"), [(8000, 128), (16000, 80), (22050, 23), (44100, 1)])
def test_log_mel_features_equal_librosas_for_a_loud_tone_and_for_noise(rate, filters):
    ours = AudioFeatures(features="log_mel_filterbank", num_feature_filters=filters)
    for audio in (np.sin(np.arange(rate) / 7), np.random.default_rng(0).uniform(-1, 1, rate)):
        framing = {"n_fft": int(0.025 * rate), "hop_length": int(0.01 * rate)}
        scaled = audio / np.abs(audio).max()
        mel = librosa.feature.melspectrogram(y=scaled, sr=rate, n_mels=filters, **framing)
        assert np.abs(ours(audio, rate) - np.log(mel.clip(min=1e-3)).T).max() < 1e-4
