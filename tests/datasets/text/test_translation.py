import pickle

import pytest

from toolkit.datasets import DataError, Loader, TranslationDataset, TranslationFactorsDataset


@pytest.fixture
def folder(tmp_path):
    vocabularies = {
        "source": {"?": 0, "a": 1, "b": 2, "b!": 3},
        "target": {"?": 0, "x": 1, "</S>": 4},
        "kind": {"?": 0, "n": 1, "</S>": 2},
    }
    for name, ids in vocabularies.items():
        (tmp_path / f"{name}.vocab.pkl").write_bytes(pickle.dumps(ids))
    return tmp_path


def read(dataset, key):
    assert dataset.lengths(key).tolist() == [len(seq[key]) for seq in dataset]
    seqs = [seq[key].tolist() for seq in dataset.epoch(1)]
    (batch,) = Loader(dataset, max_frames=1000)
    rows = zip(batch[key], batch.lengths[key], strict=True)
    assert [row[:length].tolist() for row, length in rows] == seqs
    return seqs


def test_lines_pair_up_however_the_files_were_saved(folder, save, write):
    save("source.train", "a b c\n\nb\n")
    write("target.train", "x\ny\n\n")
    dataset = TranslationDataset(
        folder, "train", target_postfix=" </S>", unknown_label="?", seq_ordering="sorted"
    )
    assert read(dataset, "data") == [[], [2], [1, 2, 0]]
    assert read(dataset, "classes") == [[0, 4], [4], [1, 4]]
    assert [spec.num_classes for spec in dataset.spec.values()] == [4, 5]
    assert dataset.vocabularies["classes"].decode([1, 4]) == "x </S>"


def test_a_postfix_is_appended_as_text(folder, write):
    write("source.dev", "a b\n\n" * 5)
    dataset = TranslationDataset(
        folder, "dev", source_postfix="!", unknown_label="?", source_only=True
    )
    assert read(dataset, "data") == [[1, 3], [0]] * 5
    assert list(dataset.spec) == ["data"]


def test_a_stray_carriage_return_does_not_shift_the_lines(folder, write):
    (folder / "source.train").write_bytes(b"a\rb\na\n")
    write("target.train", "x\nx\n")
    assert read(TranslationDataset(folder, "train"), "data") == [[1, 2], [1]]


def test_search_needs_no_reference(folder, write):
    write("source.test", "a\n")
    dataset = TranslationDataset(folder, "test", search_without_reference=True)
    assert (list(dataset[0]), list(dataset.vocabularies)) == (["data"], ["data", "classes"])


def test_different_line_counts_name_both_files(folder, write):
    write("source.train", "a\nb\n")
    write("target.train", "x\n")
    with pytest.raises(DataError, match=r"target\.train.*expected 2 lines.*source\.train.*found 1"):
        TranslationDataset(folder, "train")


def test_unknown_labels_can_differ_by_key(folder, write):
    write("source.train", "c\nc\n")
    write("target.train", "x\nz\n")
    dataset = TranslationDataset(folder, "train", unknown_label={"data": "?"})
    assert dataset[0]["data"].tolist() == [0]
    with pytest.raises(DataError, match=r"target\.train', line 2.*key 'classes': 'z'"):
        dataset[1]
    with pytest.raises(DataError, match=r"source\.vocab\.pkl.*unknown_label is 'UNK'"):
        TranslationDataset(folder, "train", unknown_label="UNK")


def test_a_list_of_line_numbers_fixes_the_sequences(folder, save, write):
    write("source.train", "a\nb\na b\n")
    options = {"path": folder, "file_postfix": "train", "source_only": True}
    dataset = TranslationDataset(**options, seq_list_file=save("list", "2\n\nline-0\n2\n"))
    assert [seq.tag for seq in dataset.epoch(1)] == ["line-2", "line-0", "line-2"]
    with pytest.raises(DataError, match=r"line 2.*from 0 to 2, found '3'"):
        TranslationDataset(**options, seq_list_file=save("list", "0\n3\n"))


def test_each_factor_is_a_key_with_the_postfix(folder, write):
    write("source.train", "a|b\nb\n" * 5)
    write("target.train", "x|n y|v\n\n" * 5)
    dataset = TranslationFactorsDataset(
        folder, "train", target_factors="kind", target_postfix=" </S>", unknown_label="?"
    )
    dataset = pickle.loads(pickle.dumps(dataset))
    assert read(dataset, "data") == [[0], [2]] * 5
    assert read(dataset, "classes") == [[1, 0, 4], [4]] * 5
    assert read(dataset, "kind") == [[1, 0, 2], [2]] * 5


def test_a_word_without_all_its_factors_is_named(folder, write):
    write("source.train", "a+n\nb+n a\n")
    dataset = TranslationFactorsDataset(
        folder, "train", source_factors=["kind"], factor_separator="+", source_only=True
    )
    with pytest.raises(DataError, match=r"line 2.*'line-1'.*2 factors.*'data\+kind'.*1 in 'a'"):
        list(dataset.epoch(1))
