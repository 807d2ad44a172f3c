import pickle
import zipfile

import pytest

from toolkit.datasets import DataError, LibriSpeechCorpus

RAW = {"features": "raw"}


@pytest.fixture
def root(tmp_path, archive, sound):
    """Two parts as archives, and unpacked under `LibriSpeech`."""
    parts = {
        "dev-clean": {(100, 0): "A BB", (99, 1): "B", (99, 0): "A B A"},
        "dev-other": {(5, 0): "AA"},
    }
    for part, texts in parts.items():
        members = {}
        for (speaker, seq), text in texts.items():
            stem = f"LibriSpeech/{part}/{speaker}/7/{speaker}-7"
            members[f"{stem}-{seq:04}.flac"] = sound([1] * (speaker + seq), "FLAC")
            line = f"{speaker}-7-{seq:04} {text}\r\n\r\n"
            members[f"{stem}.trans.txt"] = members.get(f"{stem}.trans.txt", "\ufeff") + line
        zipfile.ZipFile(archive(f"{part}.zip", members)).extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("use_zip", [False, True])
def test_utterances_come_in_numeric_order_with_audio_and_labels(root, use_zip):
    dataset = LibriSpeechCorpus(
        root if use_zip else root / "LibriSpeech",
        "dev",
        RAW,
        chars={"labels": ["@", "a", "b"]},
        orth_post_process="lowercase",
        use_zip=use_zip,
    )
    dataset = pickle.loads(pickle.dumps(dataset))
    assert dataset.tags[1:] == ["dev-clean-99-7-0001", "dev-clean-100-7-0000", "dev-other-5-7-0000"]
    assert dataset.lengths("data").tolist() == [99, 100, 100, 5]
    assert dataset[3]["data"].tolist() == [[1]] * 5
    assert (dataset[2]["raw"].item(), dataset[2]["classes"].tolist()) == ("a bb", [1, 0, 2, 2])


def test_a_curriculum_chooses_parts_and_short_texts(root):
    rules = {
        (1, 1): {"subdirs": ["dev-other"]},
        (2, 2): {"max_mean_len": 1.5, "use_new_filter": True},
        (3, 3): {"max_mean_len": 9},
    }
    dataset = LibriSpeechCorpus(root / "LibriSpeech", "dev", None, epoch_wise_filter=rules)
    epochs = [[seq["raw"].item() for seq in dataset.epoch(n)] for n in (1, 2, 3, 4)]
    assert epochs == [["AA"], ["B", "AA"], ["B", "AA", "A BB"], ["A B A", "B", "A BB", "AA"]]


def test_what_is_missing_or_malformed_is_named(root):
    folder = root / "LibriSpeech"
    with pytest.raises(FileNotFoundError, match=r"'train'.*dev-clean"):
        LibriSpeechCorpus(folder, "train", RAW)
    (folder / "dev-other/5/7/5-7-0000.flac").unlink()
    with pytest.raises(FileNotFoundError, match=r"5-7-0000\.flac', sequence 'dev-other-5-7-0000'"):
        LibriSpeechCorpus(folder, "dev-other", RAW)[0]
    (folder / "dev-other/5/7/5-7.trans.txt").write_text("5-7-0000 A\nHELLO\n")
    with pytest.raises(DataError, match=r"trans\.txt', line 2.*'HELLO'"):
        LibriSpeechCorpus(folder, "dev", RAW)
