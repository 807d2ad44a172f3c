import collections
import subprocess
import sys

import numpy as np
import pytest

from toolkit.datasets import (
    LmDataset,
    Loader,
    SamplingBytePairEncoding,
    SentencePieces,
    TableDataset,
)

TEXT = "the otter swims there\nthe other otters swim\nthese swans trot to the otter\n" * 4


def train(folder, kind):
    sentencepiece = pytest.importorskip("sentencepiece")
    (folder / "text").write_text(TEXT)
    sentencepiece.SentencePieceTrainer.train(
        input=str(folder / "text"),
        model_prefix=str(folder / "pieces"),
        model_type=kind,
        vocab_size=32,
        hard_vocab_limit=False,
        user_defined_symbols=["<sep>"],
        minloglevel=2,
    )
    return str(folder / "pieces.model")


@pytest.mark.parametrize(("kind", "nbest_size"), [("unigram", -1), ("unigram", 3), ("bpe", -1)])
def test_sentence_pieces_are_drawn_as_often_as_the_library_draws_them(tmp_path, kind, nbest_size):
    options = {"model_file": train(tmp_path, kind), "nbest_size": nbest_size, "alpha": 0.2}
    library = sys.modules["sentencepiece"].SentencePieceProcessor(**options, enable_sampling=True)
    ours, rng = SentencePieces(**options, enable_sampling=True), np.random.default_rng(0)
    text, count = "the  otter?!", 4000
    theirs = collections.Counter(tuple(library.encode(text)) for _ in range(count))
    mine = collections.Counter(tuple(ours.encode(text, rng)) for _ in range(count))
    assert len(mine) > 1
    # The library's draws cannot be seeded, so this leaves room for 7 standard deviations.
    assert max(abs(mine[cut] - theirs[cut]) for cut in mine | theirs) < 0.08 * count
    assert ours.labels.index("<sep>") in ours.encode("the<sep>otter", rng)


def test_sampled_pieces_differ_by_epoch_repeat_in_another_process_and_keep_the_budget(tmp_path):
    pieces = {"class": "SentencePieces", "model_file": train(tmp_path, "unigram")}
    options = {
        "corpus_file": str(tmp_path / "text"),
        "orth_vocab": {**pieces, "enable_sampling": True},
    }
    dataset = LmDataset(**options, add_delayed_seq_data=True, delayed_seq_data_start_symbol="<s>")
    first, second = ([seq["data"].tolist() for seq in dataset.epoch(n)] for n in (1, 2))
    assert first != second
    assert [dataset.orth_vocab.decode(ids) for ids in first] == TEXT.splitlines()
    for batch in Loader(dataset, max_frames=50):
        assert batch["data"].size <= 50
        length = batch.lengths["data"][0]
        assert batch["delayed"][0, 1:length].tolist() == batch["data"][0, : length - 1].tolist()
    program = "from toolkit.datasets import LmDataset\n"
    program += f"print([seq['data'].tolist() for seq in LmDataset(**{options!r}).epoch(2)])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{second}\n"


def test_sampling_bpe_takes_long_pieces_or_by_chance_short_ones():
    labels = ["UNK", "a@@", "ab@@", "b@@", "c", "bc", "abx@@"]
    pieces, rng = (
        SamplingBytePairEncoding(labels=labels, breadth_prob=0.5),
        np.random.default_rng(0),
    )
    assert pieces.encode("abc abd") == [2, 4, 0]
    cuts = {tuple(pieces.encode("abc", rng)) for _ in range(50)}
    assert cuts == {(2, 4), (1, 5), (1, 3, 4)}
    assert {pieces.decode(cut) for cut in cuts} == {"abc"}


def test_a_column_of_a_table_is_drawn_anew_in_each_epoch(tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "a.csv").write_text("text,name,n\n" + "abc abc abc,x,7\n" * 8)
    labels = ["UNK", "a@@", "ab@@", "b@@", "c", "bc"]
    pieces = SamplingBytePairEncoding(labels=labels, breadth_prob=0.5)
    dataset = TableDataset(tmp_path / "a.csv", vocabularies={"text": pieces})
    first, second = ([seq["text"].tolist() for seq in dataset.epoch(n)] for n in (1, 2))
    assert first != second
    assert set(map(pieces.decode, first)) == {"abc abc abc"}
    (batch,) = Loader(dataset, batch_size=8, pack=9)
    rows = dict(zip(batch.tags, batch["text"], strict=True))
    assert [np.trim_zeros(rows[tag]).tolist() for tag in dataset.tags] == first
    assert (batch["name"].tolist(), batch["n"].tolist()) == (["x"] * 8, [7] * 8)
