"""The text and audio datasets yield what RETURNN's yield, for the same dict and files."""

import copy
import gzip
import inspect
import json
import pickle
import random
import zipfile

import numpy as np
import pytest
import sentencepiece
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from returnn.datasets import init_dataset
from returnn.datasets.basic import get_dataset_class
from returnn.datasets.util import vocabulary as their_vocabularies
from returnn.sprint.cache import FileArchive
from returnn.util.file_cache import CachedFile

from toolkit.datasets import BytePairEncoding, Loader
from toolkit.registry import DATASETS, VOCABULARIES

WORDS = ["a", "ab", "Bab", "café", "baab", "[noise]", "(ab)", "a[x y]b", "$n"]
LINES = [" ".join(random.Random(n).choices(WORDS, k=n * 7 % 6)) for n in range(40)]
TEXT = "".join(f"{line}\n" for line in LINES)
VOCAB = {"vocab_file": "words.vocab", "seq_postfix": [0]}
ORDER = {"seq_ordering": "laplace:3", "partition_epoch": 2}


def assert_same(options):
    ours, theirs = DATASETS.build(options), init_dataset(copy.deepcopy(options))
    for epoch in (1, 2, 3):
        theirs.init_seq_order(epoch=epoch)
        seqs = list(ours.epoch(epoch))
        assert seqs
        for index, seq in enumerate(seqs):
            assert theirs.is_less_than_num_seqs(index)
            theirs.load_seqs(index, index + 1)
            assert seq.tag == theirs.get_tag(index)
            for key, array in seq.items():
                expected = theirs.get_data(index, key)
                if array.dtype == object:
                    assert array.item() == expected.item()
                else:
                    np.testing.assert_allclose(array, expected, rtol=1e-5, atol=5e-5, strict=True)
        if options.get("error_on_invalid_seq", True):
            assert theirs.num_seqs == len(seqs)
    for key, spec in ours.spec.items():
        if spec.has_time and options.get("error_on_invalid_seq", True):
            assert ours.lengths(key).tolist() == [len(seq[key]) for seq in ours]


@pytest.fixture(scope="module", autouse=True)
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_text_files(folder)
        write_audio_files(folder)
        yield


def write_text_files(folder):
    words = ["</s>", "UNK", "a", "ab", "café", "[END]", "[UNKNOWN]", "[START]", "[NOISE]"]
    ids = {word: n for n, word in enumerate(words)}
    segments = "".join(f"<segment><orth> {line}\n</orth></segment>" for line in LINES)
    factored = "".join(" ".join(f"{w}|{w[0]}" for w in line.split()) + "\n" for line in LINES)
    contents = {
        "text": TEXT,
        "padded": "".join(f"{' ' * (n % 3)}{line}\t\n" for n, line in enumerate(LINES) if line),
        "bliss.xml": f"<corpus><recording>{segments}</recording></corpus>",
        "words.vocab": repr(ids),
        "words.map": "".join(f"{word} {n}\n" for word, n in ids.items()),
        "symbols": "\n".join([*words[5:], " ", "_", *"abcf"]),
        "replace.json": json.dumps({"é": "a b", "B": ""}),
        "source.train": TEXT,
        "target.train": "".join(f"{line}\n" for line in reversed(LINES)),
        "source.factors": factored,
        "target.factors": TEXT,
    }
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
    (folder / "text.gz").write_bytes(gzip.compress(TEXT.encode()))
    for name in ("source", "target", "initial"):
        (folder / f"{name}.vocab.pkl").write_bytes(pickle.dumps(ids))
    sentencepiece.SentencePieceTrainer.train(
        input="text", model_prefix="pieces", vocab_size=25, minloglevel=2
    )


def write_audio_files(folder):
    rng, index = np.random.default_rng(0), []
    cache = FileArchive("features.cache", must_exists=False)
    with zipfile.ZipFile("clips.zip", "w") as clips:
        for n, text in enumerate([line for line in LINES if line][:12]):
            chapter = folder / ("train-clean-100", "train-other-500")[n % 2] / str(8 + n % 3) / "4"
            chapter.mkdir(parents=True, exist_ok=True)
            name, samples = (
                f"{8 + n % 3}-4-{n:04}",
                rng.uniform(-0.4, 0.4, 80 * rng.integers(15, 30)),
            )
            soundfile.write(chapter / f"{name}.flac", samples, 8000)
            with (chapter / f"{8 + n % 3}-4.trans.txt").open("a", encoding="utf-8") as file:
                print(name, text, file=file)
            clips.write(chapter / f"{name}.flac", f"clips/{name}.flac")
            index.append({"file": f"{name}.flac", "text": text, "duration": len(samples) / 8000})
            matrix = rng.normal(size=(len(text), 3))
            cache.add_feature_cache(name, matrix, [(0, 1)] * len(matrix))
        clips.writestr("clips.txt", repr(index))
    cache.finalize()
    cache.f.close()


SYMBOLS = {"orth_symbols_file": "symbols", "auto_replace_unknown_symbol": True}
WORD_MAP = {"orth_symbols_map_file": "words.map", "word_based": True}


@pytest.mark.filterwarnings("ignore:.*skips")
@pytest.mark.parametrize(
    "options",
    [
        {"orth_vocab": VOCAB, "corpus_file": ["text", "text.gz", "bliss.xml", "padded"]},
        {"orth_vocab": VOCAB, "orth_post_process": "get_remove_chars('()'), lowercase"},
        {"orth_vocab": {"class": "Utf8ByteTargets"}, "orth_post_process": "lowercase_keep_special"},
        {"orth_vocab": {"class": "CharacterTargets", "vocab_file": "symbols", "unknown_label": 1}},
        {"orth_vocab": {"class": "SentencePieces", "model_file": "pieces.model", "add_bos": True}},
        {**SYMBOLS, "skip_empty_lines": False, "add_delayed_seq_data": True},
        {**SYMBOLS, "word_end_symbol": "_", "orth_replace_map_file": "replace.json"},
        {**SYMBOLS, "unknown_symbol": None, "parse_orth_opts": {"remove_chars": "a"}},
        {**WORD_MAP, "auto_replace_unknown_symbol": True, "seq_end_symbol": None},
        {**WORD_MAP, "error_on_invalid_seq": False, "partition_epoch": 1},
    ],
)
def test_lm_dataset(options):
    assert_same({"class": "LmDataset", "corpus_file": "text", **ORDER, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"class": "TranslationDataset", "file_postfix": "train", "source_postfix": "b </s>"},
        {
            "class": "TranslationFactorsDataset",
            "file_postfix": "factors",
            "source_factors": "initial",
        },
    ],
)
def test_translation_datasets(options):
    assert_same(
        {"path": ".", "unknown_label": "UNK", "target_postfix": " </s>", **ORDER, **options}
    )


PIECES = st.text("ab", min_size=1, max_size=3)


@given(
    merges=st.lists(st.tuples(PIECES, PIECES, st.booleans()), min_size=1, max_size=25),
    labels=st.lists(st.tuples(PIECES, st.sampled_from(["", "@@"])).map("".join), unique=True),
    words=st.lists(st.text("ab", min_size=1, max_size=7) | st.sampled_from(["$a", "{", "}", "$"])),
    header=st.sampled_from(["", "#version: 0.2\n"]),
)
def test_byte_pair_encoding(tmp_path_factory, merges, labels, words, header):
    codes = tmp_path_factory.mktemp("bpe") / "codes"
    codes.write_text(header + "".join(f"{a} {b}{'</w>' * end}\n" for a, b, end in merges))
    options = {"vocab_file": None, "bpe_file": str(codes), "labels": ["UNK", "$a", *labels]}
    theirs = their_vocabularies.BytePairEncoding(**options)
    assert BytePairEncoding(**options).encode(" ".join(words)) == theirs.get_seq(" ".join(words))


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize(
    "options",
    [
        {"audio": {}, "fixed_random_subset": 0.7},
        {"audio": {"with_delta": 2, "norm_mean": "per_seq", "norm_std_dev": "per_seq"}},
        {"audio": {"features": "log_mel_filterbank", "window_len": 0.0252, "join_frames": 3}},
        {"audio": {"features": "log_log_mel_filterbank", "norm_mean": np.arange(40)}},
        {"audio": {"features": "db_mel_filterbank", "feature_options": {"center": False}}},
        {"audio": {"features": "linear_spectrogram", "num_feature_filters": 128}},
        {"audio": {"features": "raw", "preemphasis": 0.97, "num_channels": 1, "join_frames": 7}},
        {"audio": None, "epoch_wise_filter": {(1, 2): {"max_mean_len": 20}}},
    ],
)
def test_ogg_zip_dataset(options):
    assert_same(
        {"class": "OggZipDataset", "path": "clips.zip", "targets": VOCAB, **ORDER, **options}
    )


@pytest.mark.parametrize(
    "options",
    [
        {"fixed_random_subset": 9, "orth_post_process": "lowercase"},
        {
            "epoch_wise_filter": {
                (1, 2): {"max_mean_len": 9},
                (2, 3): {"subdirs": ["train-other-500"]},
            },
            "partition_epoch": 1,
        },
        {"epoch_wise_filter": {(2, None): {"max_mean_len": 12, "use_new_filter": True}}},
    ],
)
def test_librispeech_corpus(options):
    corpus = {"path": ".", "prefix": "train", "audio": {"features": "raw"}, "targets": VOCAB}
    assert_same({"class": "LibriSpeechCorpus", **corpus, **ORDER, **options})


def test_sprint_cache_dataset():
    data = {"data": {"filename": "features.cache"}, "again": {"filename": "features.cache"}}
    assert_same({"class": "SprintCacheDataset", "data": data, **ORDER})


def test_a_cached_file_stands_for_its_path():
    targets = {"vocab_file": CachedFile("words.vocab")}
    clips = {"class": "OggZipDataset", "path": CachedFile("clips.zip"), "audio": None}
    cache = {"data": {"filename": CachedFile("features.cache")}}
    assert len(Loader({**clips, "targets": targets}, batch_size=1)) == 12
    assert len(DATASETS.build({"class": "SprintCacheDataset", "data": cache})) == 12


def options_of(cls):
    signatures = (inspect.signature(base.__init__) for base in cls.__mro__[:-1])
    parameters = [p for signature in signatures for p in signature.parameters.values()]
    return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


@pytest.mark.parametrize(
    "name",
    [
        *("LmDataset", "TranslationDataset", "TranslationFactorsDataset", "OggZipDataset"),
        *("LibriSpeechCorpus", "SprintCacheDataset", "ExternSprintDataset", *VOCABULARIES),
    ],
)
def test_each_of_returnns_options_is_taken_or_refused_by_name(name):
    ours = DATASETS.get(name, None) or VOCABULARIES[name]
    theirs = getattr(their_vocabularies, name, None) or get_dataset_class(name)
    own = {p.name for p in inspect.signature(theirs).parameters.values() if p.kind != p.VAR_KEYWORD}
    assert own <= options_of(ours) | set(getattr(ours, "_refused_options", ()))
