"""SplitDataset."""

import collections
import gc
import random

import numpy as np
import pytest

from toolkit import runs
from toolkit.datasets import (
    CachedDataset,
    CombinedDataset,
    ConcatDataset,
    DataError,
    DummyDataset,
    LmDataset,
    Loader,
    MapDataset,
    MetaDataset,
    PostprocessingDataset,
    Spec,
    SplitDataset,
    TableDataset,
    TokenDataset,
)
from toolkit.datasets._api import set_run_seed

PARTS = ("train", "valid", "test")


def named(numbers, **options):
    items = [{"id": f"item-{n}", "x": n, "y": min(n % 10, 2), "who": n // 5} for n in numbers]
    return MapDataset(items, tag="id", **options)


def xs(dataset):
    return [int(seq["x"]) for seq in dataset.epoch(1)]


def split(dataset, **settings):
    return [set(xs(SplitDataset(dataset, part, test=0.2, **settings))) for part in PARTS]


def test_the_parts_never_change():
    assert xs(SplitDataset(named(range(50)), "valid")) == [0, 13, 14, 37, 42]
    assert xs(SplitDataset(MapDataset([{"x": n} for n in range(50)]), "valid")) == [5, 34, 35, 38]


@pytest.mark.parametrize("settings", [{}, {"group": "who"}])
def test_parts_cover_the_data_once_and_stay_as_it_grows_in_any_order_and_run(settings):
    before = split(named(range(500)), **settings)
    assert sorted(n for part in before for n in part) == list(range(500))
    assert [len(part) / 500 for part in before] == pytest.approx([0.7, 0.1, 0.2], abs=0.08)
    set_run_seed(7)
    try:
        after = split(named(random.Random(0).sample(range(700), 700)), **settings)
    finally:
        set_run_seed(None)
    assert [part & set(range(500)) for part in after] == before


@pytest.fixture
def table(tmp_path):
    def table(name, numbers, header="name,x,y,w", row="r{0},{0},{1},{2}"):
        lines = [header, *(row.format(n, n % 3, n / 7) for n in numbers)]
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    return table


def test_the_parts_of_rows_and_lines_never_change(table):
    path = table("rows.csv", range(50))
    assert xs(SplitDataset(TableDataset(path), "valid")) == [8, 11, 27, 34, 39, 42, 49]
    with_ids = TableDataset(table("ids.csv", range(50), "id,x,y,w"))
    assert xs(SplitDataset(with_ids, "valid")) == [0, 23, 35, 46, 47]
    lines = LmDataset(path, orth_vocab={"class": "Utf8ByteTargets"})
    assert SplitDataset(lines, "valid").tags == [f"line-{n}" for n in (4, 15, 16, 23, 33, 42)]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("sorted.csv", "name,x,y,w", "r{0},{0},{1},{2}"),
        ("saved.tsv", "\tw\ty\tx\tname\tnew", "9\t{2:.15f}\t{1}.0\t{0}\tR{0}\tNA"),
        ("other.jsonl", "", '{{"x": {0}, "name": "r{0}", "w": {2}, "y": {1}, "index": 5}}'),
    ],
)
def test_rows_without_ids_stay_when_a_table_is_sorted_and_grows(table, name, header, row):
    before = split(TableDataset(table("rows.csv", range(300))))
    assert [len(part) / 300 for part in before] == pytest.approx([0.7, 0.1, 0.2], abs=0.06)
    path = table(name, random.Random(0).sample(range(400), 400), header, row)
    after = split(TableDataset([table("a.csv", range(400, 450)), path], columns=["x"]))
    assert [part & set(range(300)) for part in after] == before


def test_columns_that_are_not_read_may_hold_anything(table, tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    odd = [{"x": n, "ids": [n, 1], "chat": [{"raw": b"\xff"}], "flag": None} for n in range(50)]
    odd = pa.Table.from_pylist(odd).append_column("at", pa.array(range(50), pa.timestamp("ns")))
    parquet.write_table(odd, tmp_path / "a.parquet")
    priced = table("a.csv", range(50), "My shop\n\nx;price", "{0};{1},5 $")
    for path in (tmp_path / "a.parquet", priced):
        assert set.union(*split(TableDataset(path, columns=["x"]))) == set(range(50))


def test_lines_stay_when_a_text_is_sorted_and_grows(table):
    def held_out(numbers, **options):
        path = table(f"{len(numbers)}.txt", numbers, "")
        lines = LmDataset(path, orth_vocab={"class": "Utf8ByteTargets"}, **options)
        return {int(bytes(seq["data"]).split(b",")[1]) for seq in SplitDataset(lines, "valid")}

    assert held_out(range(200)) == held_out(range(299, -1, -1), tag_prefix="s") & set(range(200))


@pytest.mark.parametrize(
    "other",
    [
        lambda path: TableDataset(path, columns=["x"], spec={"x": Spec("float32", ())}),
        lambda path: PostprocessingDataset(TableDataset(path), map_seq=lambda seq: {"x": seq["x"]}),
        lambda path: CachedDataset(TableDataset(path, seq_ordering="random"), 10**6),
        lambda path: ConcatDataset([TableDataset(path), TableDataset(path)]),
    ],
)
def test_other_columns_and_wrappers_give_the_same_parts(table, other):
    path = table("rows.csv", range(200))
    assert split(other(path)) == split(TableDataset(path))


@pytest.mark.parametrize("name", ["id", "image_id", "PassengerId"])
def test_with_a_column_of_ids_the_other_columns_may_change(table, name):
    before = split(TableDataset(table("a.csv", range(200), f"{name},x,y,w")))
    after = table("b.csv", range(199, -1, -1), f"{name},x,y,z", "r{0},{0},fixed,new")
    assert split(TableDataset(after)) == before


def test_the_ids_of_classes_do_not_decide(table):
    rows = TableDataset(table("a.csv", range(200), "name,x,class_id,w"))
    assert [{x % 3 for x in part} for part in split(rows)] == [{0, 1, 2}] * 3


def test_equal_rows_are_shared_out(table):
    rows = TableDataset(table("rows.csv", range(900), "x", "{1}"))
    counts = collections.Counter(xs(SplitDataset(rows, "valid")))
    assert [counts[x] for x in range(3)] == pytest.approx([30] * 3, abs=15)


def items(**options):
    return MapDataset([{"name": f"r{n}", "x": n} for n in range(200)], **options)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda path: TableDataset(path, tag="name"), TableDataset),
        (lambda path: TableDataset(path, tag="name"), lambda path: TableDataset(path, tag="x")),
        (
            lambda path: TableDataset(path, tag="name", columns=["w", "y"]),
            lambda path: TableDataset(path, columns=["x", "y"]),
        ),
        (lambda path: items(tag="name"), lambda path: items()),
        (lambda path: MapDataset(items().source[5:]), lambda path: items()),
        (TableDataset, lambda path: items()),
    ],
)
def test_parts_that_name_the_same_rows_differently_are_refused(table, one, other):
    path = table("rows.csv", range(200))
    for part in (SplitDataset(one(path), "train"), SplitDataset(other(path), "valid")):
        with pytest.raises(ValueError, match="same rows under different tags"):
            part.epoch(1)


def test_parts_of_other_data_are_not_refused(table):
    train = SplitDataset(TableDataset(table("a.csv", range(200)), tag="name"), "train")
    valid = SplitDataset(TableDataset(table("b.csv", range(200, 400))), "valid")
    assert max(xs(train)) < min(xs(valid))
    draws = np.random.default_rng(0).integers(1000, size=(2, 300))  # Some are in both by chance.
    train, valid = (MapDataset([{"x": x} for x in own]) for own in draws)
    train, valid = SplitDataset(train, "train"), SplitDataset(valid, "valid")
    assert set(xs(train)) & set(xs(valid))


def test_other_settings_are_refused_also_if_one_side_has_more_rows():
    train, test = SplitDataset(named(range(200)), "train"), named(range(250))
    with pytest.raises(ValueError, match="Give all parts the same settings"):
        xs(SplitDataset(test, "test", test=0.2))
    assert len(train)


@pytest.mark.parametrize("change", [None, "rows", "column", "tag", "order"])
def test_weights_are_scored_only_while_their_rows_keep_their_parts(tmp_path, table, change):
    before = items() if change == "order" else TableDataset(table("a.csv", range(200)))
    weights = {"sum": 0}
    with runs.start({}, dir=tmp_path / "run") as run:
        run.watch(weights=weights)
        weights["sum"] = sum(xs(SplitDataset(before, "train")))
        run.checkpoint()
    gc.collect()
    after = {
        None: lambda: before,
        "rows": lambda: TableDataset(table("b.csv", range(299, -1, -1))),
        "column": lambda: TableDataset(
            table("b.csv", range(200), "name,x,y,w,z", "r{0},{0},{1},{2},1")
        ),
        "tag": lambda: TableDataset(tmp_path / "a.csv", tag="name"),
        "order": lambda: MapDataset(before.source[::-1]),
    }[change]()
    with runs.start({}, dir=tmp_path / "scoring"):
        runs.load(tmp_path / "run").restore(weights=weights)
        if change in (None, "rows"):
            assert xs(SplitDataset(after, "valid"))
        else:
            with pytest.raises(ValueError, match="had these rows in other parts"):
                xs(SplitDataset(after, "valid"))


def test_equal_tags_share_a_part_also_in_two_datasets():
    twice = ConcatDataset([named(range(100)), named([*range(100), *range(50)])])
    assert split(twice) == split(named(range(100)))
    assert sum(map(len, split(twice, stratify="y"))) == 100


def test_stratify_gives_each_class_its_share_and_a_tiny_one_stays_in_training():
    dataset = named([*range(300), -1])
    dataset.source[-1]["y"] = 9
    counts = [
        collections.Counter(int(seq["y"]) for seq in part)
        for part in (SplitDataset(dataset, name, test=0.2, stratify="y") for name in PARTS)
    ]
    assert counts == [{0: 21, 1: 21, 2: 168, 9: 1}, {0: 3, 1: 3, 2: 24}, {0: 6, 1: 6, 2: 48}]


def test_stratify_keeps_groups_whole():
    parts = split(named(range(300)), stratify="y", group="who")
    assert sum(len({n // 5 for n in part}) for part in parts) == 60
    assert [sum(n % 10 == 0 for n in part) for part in parts] == [21, 3, 6]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        lambda inner: CachedDataset(inner, 10**6),
        lambda inner: PostprocessingDataset(inner, map_seq=dict),
        lambda inner: CombinedDataset({"a": inner}, {"a": {"x": "x"}}, seq_ordering="reverse"),
        lambda inner: MetaDataset({"a": inner}, {"x": ("a", "x")}, seq_order_control_dataset="a"),
    ],
)
def test_the_order_inside_holds_for_the_part_and_changes_no_member(wrap):
    expected = xs(SplitDataset(named(range(100)), "train"))
    found = xs(SplitDataset(wrap(named(range(100), seq_ordering="random")), "train"))
    assert sorted(found) == expected != found


def test_a_part_can_be_split_again():
    rest = SplitDataset(named(range(500)), "train")
    assert 25 < len(SplitDataset(rest, "valid")) < 65


def test_parts_that_would_overlap_are_refused():
    dataset = named(range(200))
    train, test = SplitDataset(dataset, "train"), SplitDataset(dataset, "test", test=0.1)
    with pytest.raises(ValueError, match=r"'train' and 'test' overlap.*test=0.0.*test=0.1"):
        train.epoch(1)
    other_train = SplitDataset(dataset, "train", test=0.1)  # Now they are of two splits.
    assert not set(xs(test)) & set(xs(other_train))

    def shuffled(seed):
        return MapDataset([{"x": n} for n in random.Random(seed).sample(range(90), 90)])

    train, valid = SplitDataset(shuffled(1), "train"), SplitDataset(shuffled(2), "valid")
    with pytest.raises(ValueError, match="same rows in different orders"):
        valid.epoch(1)


def test_a_state_of_another_part_or_of_less_data_is_refused():
    state = Loader(SplitDataset(named(range(50)), "train"), batch_size=2).state_dict()
    for count, part in [(50, "valid"), (51, "train")]:
        with pytest.raises(ValueError, match="cannot resume"):
            Loader(SplitDataset(named(range(count)), part), batch_size=2).load_state_dict(state)


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        ("val", {}, "Did you mean 'valid'"),
        ("valid", {"valid": 10}, "a share below 1"),
        ("train", {"valid": 0.5, "test": 0.5}, "nothing to train on"),
        ("test", {}, "test=0.0 leave it none of the 50"),
        ("train", {"group": "whom"}, "Did you mean 'who'"),
        ("train", {"stratify": "x"}, "50 values in 50 sequences"),
    ],
)
def test_mistakes_are_named(part, settings, message):
    with pytest.raises((ValueError, KeyError, DataError), match=message):
        SplitDataset(named(range(50)), part, **settings)


def test_a_missing_group_and_a_stream_are_refused():
    with pytest.raises(DataError, match="'seq-1', key 'who': expected a group"):
        SplitDataset(MapDataset([{"who": 1.0}, {"who": np.nan}]), "train", group="who")
    with pytest.raises(ValueError, match="only be read in order"):
        SplitDataset(DummyDataset(1, 2, None), "train")


def test_parts_that_overlap_are_refused_by_index_too():
    data = named(range(300, 400))
    train = PostprocessingDataset(SplitDataset(data, "train"), map_seq=dict)
    assert train[0]
    test = SplitDataset(data, "test", test=0.2)
    for part in (train, test):
        with pytest.raises(ValueError, match="overlap"):
            part[0]


def test_a_test_part_that_restored_weights_were_trained_on_is_refused(tmp_path):
    data, weights = named(range(400, 500)), {"sum": 0}
    with runs.start({}, dir=tmp_path / "run") as run:
        run.watch(weights=weights)
        weights["sum"] = sum(xs(SplitDataset(data, "train", valid=0.2)))
        run.checkpoint()
    gc.collect()
    with runs.start({}, dir=tmp_path / "scoring"):
        runs.load(tmp_path / "run").restore(weights=weights)
        assert xs(SplitDataset(data, "valid", valid=0.1))
        with pytest.raises(ValueError, match=r"were trained on (\d+) of the \1 .* test=0.0"):
            xs(SplitDataset(data, "test", test=0.2))
    gc.collect()
    assert xs(SplitDataset(data, "test", test=0.2))


def test_letter_case_splits_no_group_and_makes_no_class():
    rows = [{"x": n, "who": f"{'pP'[n % 2]}{n // 2}"} for n in range(200)]
    valid = xs(SplitDataset(MapDataset(rows), "valid", group="who"))
    assert {n ^ 1 for n in valid} == set(valid)
    with pytest.raises(DataError, match="classes 'a' and 'A'"):
        SplitDataset(MapDataset([{"y": y} for y in "aAb" * 20]), "valid", stratify="y")


def test_windows_that_overlap_are_not_split(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1000))
    assert len(SplitDataset(TokenDataset(tmp_path / "tokens.npy", length=9, stride=8), "valid"))
    with pytest.raises(ValueError, match=r"windows.*overlap"):
        SplitDataset(TokenDataset(tmp_path / "tokens.npy", length=16, stride=8), "valid")
