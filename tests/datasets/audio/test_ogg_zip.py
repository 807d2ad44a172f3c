import gzip
import pickle
import zipfile

import numpy as np
import pytest

from toolkit import ToolkitError
from toolkit.datasets import DataError, Loader, OggZipDataset

RAW = {"features": "raw"}
WORDS = {"labels": ["UNK", "one", "two"]}


@pytest.fixture
def corpus(archive, sound):
    """Write an archive with the given clips, as file name -> samples or bytes."""

    def corpus(clips, name="clips", compression=zipfile.ZIP_STORED):
        index = [
            {"file": file, "text": f"One twö {n}", "duration": len(clip) / 100}
            for n, (file, clip) in enumerate(clips.items())
        ]
        members = {
            f"{name}/{file}": clip if isinstance(clip, bytes) else sound(clip, file.split(".")[1])
            for file, clip in clips.items()
        }
        return archive(f"{name}.zip", {f"{name}.txt": repr(index), **members}, compression)

    return corpus


def tags(dataset, epoch=1):
    return [seq.tag for seq in dataset.epoch(epoch)]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_sequence_has_audio_labels_bytes_and_text(corpus, compression):
    clips = {"a.wav": [100, -400, 200], "b.flac": [0, 0], "c.ogg": np.arange(900)}
    path = corpus(clips, compression=compression)
    dataset = OggZipDataset(path, audio=RAW, targets=WORDS, targets_post_process="lowercase")
    dataset = pickle.loads(pickle.dumps(dataset))
    assert dataset[0]["data"].tolist() == [[0.25], [-1], [0.5]]
    assert dataset[1]["data"].tolist() == [[0], [0]]
    assert dataset[0]["classes"].tolist() == [1, 0, 0]
    assert dataset[0]["orth"].tobytes().decode() == dataset[0]["raw"].item() == "One twö 0"
    (batch,) = Loader(dataset, max_frames=5000)
    assert batch["raw"].tolist() == ["One twö 0", "One twö 1", "One twö 2"]
    for key in ("data", "classes", "orth"):
        assert dataset.lengths(key).tolist() == batch.lengths[key].tolist()
    assert dataset.lengths("data").tolist() == [3, 2, 900]


def test_archives_are_chained_and_sorted_by_duration(corpus):
    paths = [corpus({"a.wav": [1] * 50}, "first"), corpus({"b.wav": [1] * 25}, "second")]
    dataset = OggZipDataset(paths, audio=None, targets=None, seq_ordering="sorted")
    assert (tags(dataset), list(dataset.spec)) == (["b.wav", "a.wav"], ["orth", "raw"])


def test_an_unpacked_archive_and_a_separate_index_work(corpus, tmp_path):
    path = corpus({"a.wav": [5]})
    zipfile.ZipFile(path).extractall(tmp_path)
    assert OggZipDataset(tmp_path / "clips", audio=RAW, targets=None)[0]["data"].tolist() == [[1]]
    index = "\ufeff[\r\n{'file': 'a.wav', 'seq_name': 's', 'text': 'two', 'duration': 1},\r\n]"
    (tmp_path / "clips.txt.gz").write_bytes(gzip.compress(index.encode()))
    seq = OggZipDataset([path, tmp_path / "clips.txt.gz"], audio=RAW, targets=WORDS)[0]
    assert (seq.tag, seq["classes"].tolist()) == ("s", [2])


def test_a_renamed_archive_needs_its_content_name(corpus, tmp_path):
    path = corpus({"a.wav": [5]}).rename(tmp_path / "other.zip")
    with pytest.raises(DataError, match=r"'other\.txt'.*found 'clips\.txt'.*content_name"):
        OggZipDataset(path, audio=RAW, targets=None)
    assert len(OggZipDataset(path, audio=RAW, targets=None, content_name="clips")[0]["data"]) == 1


def test_subsets_and_filters_choose_sequences(corpus, write):
    names = [f"{n}.wav" for n in range(8)]
    path = corpus({name: [1] * 25 * (n + 1) for n, name in enumerate(names)})
    options = {"path": path, "audio": None, "targets": None}
    np.random.RandomState(42).shuffle(shuffled := list(names))
    assert tags(OggZipDataset(**options, fixed_random_subset=0.45)) == shuffled[:3]
    assert tags(OggZipDataset(**options, segment_file=write("keep", "3.wav\nx\n"))) == ["3.wav"]
    with pytest.raises(DataError, match=r"leaves nothing.*'0\.wav'.*'x'"):
        OggZipDataset(**options, segment_file=write("keep", "x\n"))
    curriculum = OggZipDataset(**options, epoch_wise_filter={(1, 1): {"max_mean_len": 50}})
    assert (tags(curriculum, 1), tags(curriculum, 2)) == (names[:3], names)


def test_raw_options_apply_in_order(corpus, write):
    path = corpus({"a.wav": [[8192, 0], [8192, 16384], [0, 0]]})
    audio = {**RAW, "num_channels": 2, "preemphasis": 0.5, "peak_normalization": False}
    audio |= {"norm_mean": write("mean", "0.25\n"), "norm_std_dev": 0.125, "join_frames": 2}
    dataset = OggZipDataset(path, audio=audio, targets=None)
    assert dataset[0]["data"].tolist() == [[[0, -1], [-2, 2]], [[-3, -3], [-4, -4]]]
    assert (dataset.spec["data"].shape, dataset.lengths("data").tolist()) == ((None, 2, 2), [2])


def test_users_functions_may_change_the_length(corpus):
    options = {"path": corpus({"a.wav": [1, 2, 3, 4]}), "targets": None}
    halve = OggZipDataset(**options, audio={**RAW, "pre_process": lambda audio, **_: audio[::2]})
    assert halve.lengths("data").tolist() == [2]


@pytest.mark.parametrize(
    ("clip", "audio", "message"),
    [
        (b"not audio at all", RAW, "foreign or damaged"),
        ([1, 2], {**RAW, "sample_rate": 16000}, "expected audio at 16000 Hz, found 8000"),
        ([[1, 2]], RAW, r"1 channel\(s\), found 2"),
    ],
)
def test_bad_audio_names_file_and_tag(corpus, clip, audio, message):
    dataset = OggZipDataset(corpus({"a.wav": clip}), audio=audio, targets=None, name="dev")
    with pytest.raises(DataError, match=rf"'dev'.*clips\.zip/clips/a\.wav.*'a\.wav'.*{message}"):
        dataset[0]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("[{'text': 'a', 'duration': 1.0, 'file': 'gone.wav'}]", r"gone\.wav.*no such file"),
        ("[{'text': 'a', 'file': 'a.wav'}]", "duration.*as entry 0"),
        ("[print('run')]", "never run"),
        ("[]", "one or more dicts"),
        ("\n", "empty file"),
    ],
)
def test_a_bad_index_is_explained(archive, index, message):
    with pytest.raises(DataError, match=message):
        OggZipDataset(archive("c.zip", {"c.txt": index}), audio=RAW, targets=None)[0]


def test_a_damaged_or_truncated_archive_is_an_error(corpus):
    path = corpus({"a.wav": [0x4141] * 8})
    path.write_bytes(path.read_bytes().replace(b"AAAA", b"AAAB", 1))
    dataset = OggZipDataset(path, audio=RAW, targets=None)
    with pytest.raises(DataError, match=r"damaged.*CRC"):
        dataset[0]
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match=r"truncated .* after its index was read"):
        dataset[0]
    with pytest.raises(DataError, match="expected a zip archive"):
        OggZipDataset(path, audio=RAW, targets=None)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ({"random_permute": {"rnd_scale": 1}}, "Did you mean 'rnd_scale_"),
        ({"resample": True}, "set sample_rate"),
        ({"features": "f0"}, "features='f0' is not supported"),
        ({"raw_ogg_opts": {}}, "'raw_ogg_opts' is not supported"),
        ({"step_length": 0.01}, "Did you mean 'step_len'"),
        ({"feature_options": {"nmels": 3}}, "Did you mean 'n_mels'"),
        ({"norm_mean": np.zeros(3)}, "expected 40 numbers"),
    ],
)
def test_audio_options_that_cannot_work_are_refused_at_once(corpus, audio, message):
    with pytest.raises(ToolkitError, match=message):
        OggZipDataset(corpus({"a.wav": [1]}), audio=audio, targets=None)
