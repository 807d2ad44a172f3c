"""Each source of text or speech reads a folder at a URL as it reads the same folder here."""

import pickle

import pytest

from toolkit.registry import DATASETS

AUDIO = {"audio": {"features": "raw"}, "targets": None}
SOURCES = {
    "kaldi": lambda at: {"class": "AudioDataset", "source": f"{at}/kaldi", **AUDIO},
    "manifest": lambda at: {"class": "AudioDataset", "source": f"{at}/m.json", **AUDIO},
    "zip": lambda at: {"class": "OggZipDataset", "path": f"{at}/c.zip", **AUDIO},
    "librispeech": lambda at: {"class": "LibriSpeechCorpus", "path": at, "prefix": "dev", **AUDIO},
    "pairs": lambda at: {"class": "TranslationDataset", "path": at, "file_postfix": "x"},
    "lines": lambda at: {
        "class": "LmDataset",
        "corpus_file": f"{at}/*.x",
        "orth_vocab": {"vocab_file": f"{at}/source.vocab.pkl"},
    },
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_url_gives_what_the_folder_gives(tmp_path, monkeypatch, sound, archive, kind):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    monkeypatch.setenv("TOOLKIT_CACHE_DIR", str(tmp_path / "cache"))
    clip, words = sound([1, 2, 3], "FLAC"), pickle.dumps({"UNK": 0, "a": 1})
    index = repr([{"file": "a", "text": "a", "duration": 1}])
    files = {
        "kaldi/wav.scp": b"a a.flac",
        "kaldi/a.flac": clip,
        "m.json": b'{"audio_filepath": "kaldi/a.flac"}',
        "c.zip": archive("c.zip", {"c.txt": index, "c/a": clip}).read_bytes(),
        "dev-clean/1/2/1-2.trans.txt": b"1-2-0000 a",
        "dev-clean/1/2/1-2-0000.flac": clip,
        **dict.fromkeys(["source.x", "target.x"], b"a a"),
        **dict.fromkeys(["source.vocab.pkl", "target.vocab.pkl"], words),
    }
    url = f"memory://{tmp_path.name}"
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        memory.pipe(f"{url}/{name}", content)
    here, there = (list(DATASETS.build(SOURCES[kind](at))) for at in (str(tmp_path), url))
    assert here == there != []
