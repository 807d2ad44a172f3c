import bz2
import gzip
import json
import lzma
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import ToolkitError, datasets
from toolkit.datasets import DataError, Loader, PostprocessingDataset, Spec

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [
    {"id": "a", "ids": [1, 2, 3], "score": 0.5, "text": "héllo", "mask": [True, False, True]},
    {"id": "b", "ids": [], "score": 2.0, "text": "", "mask": []},
    {"id": "c", "ids": [4], "score": -1.0, "text": "2020-01-01", "mask": [False]},
]
CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "bot", "content": "2020-01-01"}]},
    {"messages": [{"role": "user", "content": "Bye"}]},
]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def save(path, content):
    """Write bytes as they are, and rows or a table in the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes) or path.suffix == ".jsonl":
        path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
        return path
    table = pa.Table.from_pylist(content) if isinstance(content, list) else pa.table(content)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=2)
    else:
        lz4 = pa.ipc.IpcWriteOptions(compression="lz4") if path.suffix == ".feather" else None
        open_writer = pa.ipc.new_file if lz4 else pa.ipc.new_stream
        with open_writer(str(path), table.schema, options=lz4) as writer:
            writer.write_table(table, max_chunksize=2)
    return path


def table(files, **options):
    return datasets.TableDataset(files, **options)


def values(dataset):
    return [{key: array.tolist() for key, array in seq.items()} for seq in dataset]


def failure(files, **options):
    with pytest.raises(DataError) as caught:
        values(table(files, **options))
    return caught.value


every_format = pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather", "jsonl"])


@every_format
def test_each_column_is_a_key(tmp_path, suffix):
    dataset = table(save(tmp_path / f"a.{suffix}", ROWS))
    assert values(dataset) == ROWS
    assert dataset.spec == {
        "id": Spec("string", ()),
        "ids": Spec("int64", (None,)),
        "score": Spec("float64", ()),
        "text": Spec("string", ()),
        "mask": Spec("bool", (None,)),
    }
    assert dataset.lengths("ids").tolist() == [3, 0, 1]
    assert dataset.tags == [f"a.{suffix}:{row}" for row in range(3)]


@every_format
def test_a_batch_is_padded_and_belongs_to_the_caller(tmp_path, suffix):
    dataset = table(save(tmp_path / f"a.{suffix}", ROWS), tag="id", columns=["ids", "text"])
    for _ in range(2):
        (batch,) = Loader(dataset, batch_size=3, pad_values={"ids": -100})
        assert list(batch.tags) == ["a", "b", "c"]
        assert batch["ids"].tolist() == [[1, 2, 3], [-100] * 3, [4, -100, -100]]
        assert batch["text"].tolist() == ["héllo", "", "2020-01-01"]
        batch["ids"][:] = 9
        dataset[0]["ids"][:] = 9


@given(
    files=st.lists(
        st.lists(st.lists(st.integers(0, 99), max_size=5), min_size=1, max_size=5),
        min_size=1,
        max_size=3,
    ),
    size=st.integers(1, 6),
)
def test_batches_hold_the_rows_however_files_and_chunks_are_cut(tmp_path_factory, files, size):
    folder, expected = tmp_path_factory.mktemp("cut"), {}
    for number, rows in enumerate(files):
        kind = pa.large_list if number % 2 else pa.list_
        save(folder / f"{number}.arrow", {"x": pa.array([[7], *rows], kind(pa.int16()))[1:]})
        expected |= {f"{number}.arrow:{at}": row for at, row in enumerate(rows)}
    found = {}
    for batch in Loader(table(folder, seq_ordering="random"), batch_size=size):
        assert batch["x"].dtype == np.int16
        for tag, row, length in zip(batch.tags, batch["x"], batch.lengths["x"], strict=True):
            found[tag] = row[:length].tolist()
            assert not row[length:].any()
    assert found == expected


@every_format
def test_even_nested_lists_are_frames_and_uneven_ones_stay_lists(tmp_path, suffix):
    rows = [
        {"even": [[1.0, 2.0]], "uneven": [[1], [2, 3]], "words": ["a", "b"]},
        {"even": [], "uneven": [], "words": []},
        {"even": [[3.0, 4.0], [5.0, 6.0]], "uneven": [[4, 5, 6]], "words": ["c"]},
    ]
    dataset = table(save(tmp_path / f"a.{suffix}", rows))
    assert values(dataset) == rows
    assert dataset.spec["even"] == Spec("float64", (None, 2))
    (batch,) = Loader(dataset, batch_size=3)
    assert batch["even"].shape == (3, 2, 2)
    assert batch["words"].tolist() == [["a", "b"], ["", ""], ["c", ""]]
    error = failure(tmp_path / f"a.{suffix}", spec={"uneven": Spec("int64", (None, 1))})
    assert (error.row, error.key) == (0, "uneven")


def test_arrows_other_types_are_read(tmp_path):
    columns = {
        "fixed": pa.array([[0, 0], [1, 2], [3, 4]], pa.list_(pa.float32(), 2))[1:],
        "half": pa.array([np.float16([1.5]), np.float16([2, 3])]),
        "category": pa.array(["x", "y"]).dictionary_encode(),
        "coded": pa.array([7, 7]).dictionary_encode(),
        "blob": pa.array([b"\0\xff", b""]),
        "large": pa.array(["p", "q"], pa.large_string()),
    }
    expected = pa.table(columns).to_pylist()
    assert values(table(save(tmp_path / "a.arrow", columns))) == expected


@every_format
def test_text_and_structures_reach_a_map_seq_as_python_values(tmp_path, suffix):
    rows = [{**chat, "text": "hi", "meta": {"n": [1]}} for chat in CHATS]
    seen = []

    def measure(seq):
        seen.append(dict(seq))
        return {**seq, "data": np.arange(len(seq["messages"]))}

    dataset = table(save(tmp_path / f"a.{suffix}", rows))
    outputs = {**dataset.spec, "data": Spec("int64", (None,))}
    mapped = PostprocessingDataset(dataset, map_seq=measure, map_outputs=outputs)
    (batch,) = Loader(mapped, batch_size=2)
    assert batch.lengths["data"].tolist() == [2, 1]
    assert seen[-2:] == rows
    assert isinstance(seen[-1]["messages"], list)
    assert isinstance(seen[-1]["text"], str)
    assert seen[-1]["text"].item() == "hi"


def test_json_objects_keep_exactly_their_own_keys_and_types(tmp_path):
    rows = [
        {"messages": []},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "tool", "content": [{"n": 1}], "name": None}]},
    ]
    assert values(table(save(tmp_path / "a.jsonl", rows))) == rows


def test_a_vocabulary_encodes_a_column_of_text(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"text": "b a b"}, {"text": "a"}])
    words = {"labels": ["a", "b"], "unknown_label": None}
    dataset = table(path, vocabularies={"text": words}, seq_ordering="sorted")
    assert dataset.spec["text"] == Spec("int32", (None,), labels=["a", "b"])
    assert [seq["text"].tolist() for seq in dataset.epoch(1)] == [[0], [1, 0, 1]]
    save(path, [{"text": "a"}, {"text": "a zebra"}])
    for use in (lambda one: one.lengths("text"), lambda one: list(Loader(one, batch_size=2))):
        with pytest.raises(DataError, match=r"line 2.*'a.jsonl:1'.*'text'.*'zebra'"):
            use(table(path, vocabularies={"text": words}))


def test_a_declared_spec_converts_and_checks(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"x": [1, 2], "y": [3, -100]}, {"x": [0.5, 1], "y": [300]}])
    assert table(path, spec={"x": Spec("float32", (2,))})[1]["x"].dtype == np.float32
    assert "fit int8, found 300" in str(failure(path, spec={"y": Spec("int8", (None,))}))
    classes = {"y": Spec("int32", (None,), 301)}
    assert failure(path, spec=classes).tag == "a.jsonl:0"
    assert table(path, spec=classes, ignore_labels=[-100])[0]["y"].tolist() == [3, -100]


@every_format
@pytest.mark.parametrize("bad", [None, [1, None]])
def test_a_null_names_its_file_row_and_column(tmp_path, suffix, bad):
    good = save(tmp_path / f"a.{suffix}", [{"x": [1], "y": 1}])
    path = save(tmp_path / f"b.{suffix}", [{"x": x, "y": 1} for x in ([1], [], [2], bad)])
    error = failure([good, path])
    assert (error.file, error.row, error.key) == (str(path), 3, "x")
    assert "null" in str(error)
    assert len(table([good, path], columns=["y"])) == 5


@every_format
def test_a_type_that_changes_between_files_is_refused(tmp_path, suffix):
    paths = [save(tmp_path / f"{n}.{suffix}", [{"x": x}]) for n, x in enumerate([[1], ["one"]])]
    error = failure(paths)
    assert (error.file, error.row, error.key) == (str(paths[1]), 0, "x")
    assert "lists of int64" in error.problem


def test_widths_that_differ_between_files_need_a_spec(tmp_path):
    for bits in (32, 64):
        save(
            tmp_path / f"{bits}.parquet",
            {"x": pa.array([[bits]], pa.list_(pa.type_for_alias(f"i{bits // 8}")))},
        )
    assert "declare its `spec`" in str(failure(tmp_path))
    assert values(table(tmp_path, spec={"x": Spec("int32", (None,))})) == [{"x": [32]}, {"x": [64]}]


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        (b'{"x": "one"}', "x", "changes its type"),
        (b'{"x": true}', "x", "changes its type"),
        (b'{"x": [1]}', "x", "changes its type"),
        (b'{"x": 99999999999999999999}', "x", "64 bits"),
        (b'{"y": 1}', "x", "lacks the column"),
        (b'{"x": 1, "y": 1}', "y", "rows before this one lack"),
        (b'{"x": 1', None, "broken line"),
        (b'{"x": 1} {"x": 2}', None, "broken line"),
        (b"[" * 100_000, None, "broken line"),
        (b"7", None, "JSON object"),
        (b'{"x": "caf\xe9"}', None, "UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_line_of_jsonl_is_named(tmp_path, line, key, words):
    error = failure(save(tmp_path / "a.jsonl", b'{"x": 1}\n\n{"x": 2.5}\n' + line + b'\n{"x": 3}'))
    assert (error.line, error.key) == (4, key)
    assert words in error.problem


def test_types_widen_and_are_checked_all_through_a_long_file(tmp_path):
    rows = [{"x": 1, "tokens": [], "filler": "." * 5000}] * 1000
    rows += [{"x": 0.5, "tokens": [7], "filler": ""}]
    dataset = table(save(tmp_path / "a.jsonl", rows), columns=["x", "tokens"])
    assert dataset.spec == {"x": Spec("float64", ()), "tokens": Spec("int64", (None,))}
    assert values(dataset)[-2:] == [{"x": 1.0, "tokens": []}, {"x": 0.5, "tokens": [7]}]
    error = failure(save(tmp_path / "a.jsonl", [*rows, {**rows[0], "x": "?"}]))
    assert (error.line, error.row, error.key) == (1002, 1001, "x")


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("jsonl.gz", gzip.compress),
        ("json.gz", gzip.compress),
        ("jsonl.bz2", bz2.compress),
        ("jsonl.xz", lzma.compress),
        ("JSONL.ZST", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_jsonl_may_be_compressed(tmp_path, suffix, pack):
    content = pack(jsonl(ROWS[:1])) + pack(jsonl(ROWS[1:]))
    path = save(tmp_path / f"a.{suffix}", content)
    assert values(table(tmp_path)) == ROWS
    assert "truncated" in str(failure(save(path, content[:-6])))


CSV = 'id,n,x,ok,text\n007,1,1.5,true,"a, ""b""\nc"\n008,-2,3,False,\n'
SAVED_AS = {
    "plain": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": lambda text: text.rstrip("\n"),
    "empty lines": lambda text: "\n" + text + "\n  \n",
}


@pytest.mark.parametrize("change", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("delimiter", [*",;\t|", "; "])
def test_text_files_are_read_as_people_save_them(tmp_path, change, delimiter):
    text = CSV.replace(",", delimiter).replace(f"a{delimiter} ", "a, ")
    dataset = table(save(tmp_path / "a.csv", change(text).encode()), tag="id")
    assert dataset.tags == ["007", "008"]
    assert values(dataset) == [
        {"n": 1, "x": 1.5, "ok": True, "text": 'a, "b"\nc'},
        {"n": -2, "x": 3.0, "ok": False, "text": ""},
    ]
    assert values(table(save(tmp_path / "a.jsonl", change(jsonl(ROWS).decode()).encode()))) == ROWS


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ('a,b\n1,"x\ny"\n2,z\nn/a,w\n', 5, "found 'n/a'"),
        ("a,b\n1,x\n,y\n", 3, "null"),
        ("a;b\n1,5;x\n2,5;y\n", 2, "found '1,5'"),
        ("a,b\n1,x\n2\n", 3, "expected 2 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', 2, "quote=None"),
        ("My report,,\nname,kind,text\nx,y,z\n", 2, "first line"),
        ("a,a\n1,2\n", 1, "several"),
        ("a,b;c\n1,2\n", 1, "delimiter"),
        ("1.5,2.5\n3.5,4.5\n", 1, "header"),
        ("a\n1\n99999999999999999999\n", 3, "64 bits"),
    ],
)
def test_a_doubtful_csv_file_is_refused_with_its_line(tmp_path, content, line, words):
    error = failure(save(tmp_path / "a.csv", content.encode()))
    assert error.line == line
    assert words in error.problem


def test_the_ways_out_that_csv_errors_name_work(tmp_path):
    path = save(tmp_path / "a.csv", b'a,b;c\n1;"x" y\n2;z\nn/a;"\n')
    dataset = table(path, delimiter=";", quote=None, spec={"a,b": Spec("string", ())})
    assert values(dataset)[::2] == [{"a,b": "1", "c": '"x" y'}, {"a,b": "n/a", "c": '"'}]


def test_what_pandas_writes_is_read_without_its_index(tmp_path):
    pandas = pytest.importorskip("pandas")
    rows = [{"n": 1, "x": 0.1 + 0.2, "text": 'a,"b"\n'}, {"n": 2, "x": 1e-30, "text": "NA"}]
    frame = pandas.DataFrame(rows, index=["p", "q"])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv.gz", sep="\t")
    frame.to_feather(tmp_path / "a.feather")
    assert values(table(tmp_path)) == rows * 4


def test_patterns_and_folders_give_files_in_sorted_order(tmp_path, monkeypatch):
    for name in ("b/0", "a/1", "a/0", "_temporary/0", ".hidden/0"):
        save(tmp_path / f"data/{name}.parquet", [{"x": name}])
    (tmp_path / "data/notes.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    found = [table("data"), table("data/[ab]/*.parquet")]
    found.append(table(["data/a/{0..1}.parquet", "data/b"]))
    monkeypatch.chdir("/")
    for dataset in found:
        assert dataset.tags == ["a/0.parquet:0", "a/1.parquet:0", "b/0.parquet:0"]
        assert values(pickle.loads(pickle.dumps(dataset)))[2] == {"x": "b/0"}
    with pytest.raises(FileNotFoundError, match="none matches"):
        table(tmp_path / "*.csv")


def test_a_folder_that_mixes_splits_gets_a_warning(tmp_path):
    for name in ("train-0", "test-0"):
        save(tmp_path / f"{name}.jsonl", ROWS)
    with pytest.warns(UserWarning, match=r"\['test', 'train'\]"):
        table(tmp_path)


@every_format
def test_a_misspelt_column_gets_a_suggestion(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", ROWS)
    for options in ({"columns": ["scor"]}, {"tag": "scor"}, {"spec": {"scor": Spec("f4", ())}}):
        assert "Did you mean 'score'" in str(failure(path, **options))


@pytest.mark.parametrize(
    "options", [{"columns": []}, {"tag": 0}, {"delimiter": "\\t"}, {"vocabularies": {"class": "X"}}]
)
def test_a_wrong_option_is_named(tmp_path, options):
    with pytest.raises(ToolkitError, match=next(iter(options))):
        table(save(tmp_path / "a.jsonl", ROWS), **options)


def test_empty_files_add_nothing_but_no_rows_at_all_is_an_error(tmp_path):
    save(tmp_path / "0.jsonl", b"")
    save(tmp_path / "1.csv", b"a,b\n")
    save(tmp_path / "2.parquet", {"other": pa.array([], "int8")})
    assert "expected rows" in str(failure(tmp_path))
    save(tmp_path / "3.arrow", ROWS)
    assert values(table(tmp_path)) == ROWS


def test_a_mapped_file_that_is_cut_gives_an_error_and_no_crash(tmp_path):
    path = save(tmp_path / "a.arrow", {"x": [list(range(5000))] * 4})
    dataset = table(path)
    os.truncate(path, 100)
    with pytest.raises(DataError, match="truncated"):
        dataset[3]


def test_many_files_take_no_descriptors(tmp_path):
    for number in range(60):
        save(tmp_path / f"{number:02}.{'arrow' if number % 2 else 'jsonl'}", [{"x": [number]}])
    before = len(os.listdir("/dev/fd"))
    dataset = table(tmp_path)
    assert next(iter(Loader(dataset, batch_size=60)))["x"].ravel().tolist() == list(range(60))
    assert len(os.listdir("/dev/fd")) < before + 5


@pytest.mark.parametrize("items", [[5, None], ["a", None]])
def test_a_null_among_a_dictionarys_values_is_a_null(tmp_path, items):
    column = pa.array(items).dictionary_encode(null_encoding="encode")
    error = failure(save(tmp_path / "a.arrow", {"x": column}))
    assert (error.row, error.key) == (1, "x")


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_tensors_keep_their_shape(tmp_path, name):
    tensors = np.arange(18.0).reshape(3, 2, 3)
    path = save(tmp_path / name, {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    assert Loader(table(path), batch_size=3).peek()["x"].tolist() == tensors.tolist()
    turned = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors.transpose(0, 2, 1))
    assert "permutation" in str(failure(save(tmp_path / f"b{name}", {"x": turned})))


@pytest.mark.parametrize("pair", [([1.5], [True]), ([[1.5]], [[True]]), ([{"a": 1}], ["b"])])
def test_a_type_that_changes_inside_lists_is_refused_in_either_order(tmp_path, pair):
    for items in pair, pair[::-1]:
        error = failure(save(tmp_path / "a.jsonl", [{"x": item} for item in items]))
        assert (error.row, error.key) == (1, "x")


def test_the_first_cell_decides_a_tie_between_numbers_and_text(tmp_path):
    assert failure(save(tmp_path / "a.csv", b"x\n1\nnone\n")).line == 3
    assert values(table(save(tmp_path / "b.csv", b"x\nhi\n42\n"))) == [{"x": "hi"}, {"x": "42"}]


def test_a_spec_beside_a_vocabulary_is_not_passed_over(tmp_path):
    path, vocabularies = save(tmp_path / "a.jsonl", ROWS), {"text": {"class": "Utf8ByteTargets"}}
    with pytest.raises(ValueError, match="vocabulary of 'text'"):
        table(path, vocabularies=vocabularies, spec={"text": Spec("int64", (None,))})


def test_sparks_own_records_are_left_out_of_a_folder_named_like_a_file(tmp_path):
    for name in "part-0", "_temporary/part-1":
        save(tmp_path / "out.parquet" / f"{name}.parquet", [{"x": name}])
    assert values(table(tmp_path / "out.parquet")) == [{"x": "part-0"}]


def test_the_command_takes_json_lines_under_the_suffix_json(tmp_path, cli):
    path = save(tmp_path / "corpus.json", jsonl(ROWS))
    assert "TableDataset: 3 sequences" in cli("data", "info", path).stdout
