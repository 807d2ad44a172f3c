"""CPU time from FLAC files to 80 log-mel features, beside RETURNN and, if it is installed, Lhotse.

    OMP_NUM_THREADS=1 python scripts/benchmark_audio.py [--utterances 40] [--rounds 9]

The utterances have LibriSpeech's format and lengths, and are noise that compresses as speech does.
All readers take turns in each round, after one round to warm up; the median round counts.
"""

import argparse
import importlib.util
import json
import statistics
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from returnn.datasets import init_dataset
from scipy.signal import lfilter

from toolkit.datasets import AudioDataset, OggZipDataset

RATE = 16_000
AUDIO = {"features": "log_mel_filterbank", "num_feature_filters": 80}

Reader = Callable[[], list[Any]]


def write_corpus(folder: Path, count: int) -> float:
    """Write the same files loose with a manifest and into a zip archive; return their seconds."""
    rng, index = np.random.default_rng(0), []
    with zipfile.ZipFile(folder / "corpus.zip", "w") as archive:
        for number in range(count):
            samples = int(rng.uniform(8, 16) * RATE)
            noise = lfilter([0.01], [1, -1.6, 0.8], rng.standard_normal(samples))
            name = f"{number}.flac"
            soundfile.write(folder / name, noise * np.sin(np.arange(samples) / 3000), RATE)
            archive.write(folder / name, f"corpus/{name}")
            index.append({"file": name, "text": "a", "duration": samples / RATE})
        archive.writestr("corpus.txt", repr(index))
    lines = [json.dumps({**each, "audio_filepath": each["file"]}) for each in index]
    (folder / "manifest.jsonl").write_text("\n".join(lines))
    return sum(each["duration"] for each in index)


def ours(dataset: Any) -> Reader:
    return lambda: [seq["data"] for seq in dataset.epoch(1)]


def returnn(folder: Path) -> Reader:
    path = str(folder / "corpus.zip")
    dataset = init_dataset(
        {"class": "OggZipDataset", "path": path, "audio": AUDIO, "targets": None}
    )

    def read() -> list[Any]:
        dataset.init_seq_order(epoch=1)
        features = []
        for index in range(dataset.num_seqs):
            dataset.load_seqs(index, index + 1)
            features.append(dataset.get_data(index, "data"))
        return features

    return read


def lhotse(folder: Path) -> Reader:
    """Its own filterbank, in torch: the same amount of work, but other values."""
    library = importlib.import_module("lhotse")
    library.set_current_audio_backend("LibsndfileBackend")
    extractor = library.Fbank(library.FbankConfig(num_filters=80))
    cuts = [library.Recording.from_file(path).to_cut() for path in sorted(folder.glob("*.flac"))]
    return lambda: [cut.compute_features(extractor) for cut in cuts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds = write_corpus(folder, arguments.utterances)
        readers = {
            "RETURNN": returnn(folder),
            "OggZipDataset": ours(OggZipDataset(folder / "corpus.zip", audio=AUDIO, targets=None)),
            "AudioDataset": ours(
                AudioDataset(folder / "manifest.jsonl", audio=AUDIO, targets=None)
            ),
        }
        expected = np.concatenate(readers["RETURNN"]())
        error = max(np.abs(np.concatenate(read()) - expected).max() for read in readers.values())
        if importlib.util.find_spec("lhotse"):
            readers["Lhotse"] = lhotse(folder)
            readers["Lhotse"]()
        times: dict[str, list[float]] = {name: [] for name in readers}
        for _ in range(arguments.rounds):
            for name, read in readers.items():
                start = time.process_time()
                read()
                times[name].append(time.process_time() - start)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        speed = f"{seconds / median:6.0f} s of audio per CPU second"
        print(f"{name:14} {speed}, {medians['RETURNN'] / median:.2f} times RETURNN's")
    print(f"The largest difference from RETURNN's values is {error:.1e}.")


if __name__ == "__main__":
    main()
