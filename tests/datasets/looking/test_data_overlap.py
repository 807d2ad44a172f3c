"""`toolkit data check` finds held-out sequences in the training data, and raises no false alarm."""

import json
import keyword
import random
import string
import uuid

import numpy as np
import pytest

CONFIG = """
import numpy as np
from toolkit import params
from toolkit.datasets import Loader, MapDataset, PostprocessingDataset

def photos(start, stop, label=0):
    draw = lambda seed: np.random.default_rng(seed).random((4, 4))
    return [{{"x": draw(seed), "y": label}} for seed in range(start, stop)]

def rows(seed, count, columns, kinds):
    table = np.random.default_rng(seed).integers(kinds, size=(count, columns))
    return [{{"x": row}} for row in table / 7]

def noisy(items):
    return PostprocessingDataset(
        MapDataset(items), map_seq=lambda seq, rng: {{**seq, "x": seq["x"] + rng.random()}}
    )

def looked_up(start):
    return PostprocessingDataset(
        MapDataset([{{"n": n}} for n in range(50)]),
        map_seq=lambda seq: photos(start + seq["n"], start + seq["n"] + 1)[0],
    )

def load(data, **options):
    data = MapDataset(data) if isinstance(data, list) else data
    return params.of(Loader, dataset=data, batch_size=2, **options)

def main(**data): ...

def config():
    return params.of(main, {})
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train=load(photos(0, 50)), dev=load(photos(49, 60))", [("seq-0", "seq-49")]),
        ("train=load(photos(0, 50)), dev=load(photos(49, 60, label=1))", [("seq-0", "seq-49")]),
        ("train=load(noisy(photos(0, 50))), val=load(photos(49, 60))", [("seq-0", "seq-49")]),
        ("train=load(photos(0, 9) * 5), test=load(photos(8, 20))", [("seq-0", "seq-8")]),
        ("a=load(photos(0, 9)), b=load(photos(8, 20), fixed_epoch=1)", [("seq-0", "seq-8")]),
        ("loader=load(photos(0, 9)), dev=load(photos(8, 9))", [("seq-0", "seq-8")]),
        (
            "train=load(rows(0, 99, 4, 50)), dev=load(rows(0, 20, 4, 50))",
            [(f"seq-{n}", f"seq-{n}") for n in range(20)],
        ),
        ("train=load(photos(0, 50)), dev=load(photos(50, 60))", []),
        ("train=load(rows(0, 300, 3, 3)), dev=load(rows(1, 100, 3, 3))", []),
        ("train=load(rows(0, 600, 5, 10)), dev=load(rows(1, 600, 5, 10))", []),
        ("train=load(looked_up(0)), dev=load(looked_up(50))", []),
        ("train=load(noisy(photos(0, 50))), scored=load(photos(0, 20), fixed_epoch=1)", []),
        ("train=load(photos(0, 50)), eval_train=load(photos(0, 50))", []),
        ("corpus=MapDataset(photos(0, 20)), a=load(photos(0, 9)), dev=load(photos(9, 20))", []),
        (
            "folds=[dict(train=load(photos(a, a + 9)), dev=load(photos(b, b + 9))) "
            "for a, b in [(0, 9), (9, 0)]]",
            [],
        ),
    ],
)
def test_the_content_decides(data, write, arguments, expected):
    write("lab.py", CONFIG.format(arguments))
    found = json.loads(data("check", "lab.py", "--json", status=int(bool(expected))).stdout)
    assert [(one["tag"], one["training_tag"]) for one in found["overlaps"]] == expected


def test_a_row_with_another_id_is_the_same_row(data, write):
    table = np.random.default_rng(0).random((30, 5))[[*range(20), 7, *range(20, 29)]]
    rows = [",".join(map(str, [number, *row])) for number, row in enumerate(table.tolist())]
    for name, own in (("train.csv", rows[:20]), ("test.csv", rows[20:])):
        write(name, "\n".join(["PassengerId,a,b,c,d,e", *own]))
    found = data("check", "train.csv", "test.csv", status=1).stdout
    assert found.endswith(":\n  'test.csv:0' is 'train.csv:7' there\n")


WORDS = sorted({word.lower() for word in [*keyword.kwlist, *dir(np), *dir(str)] if word.isalpha()})
NAMES = {
    "hash": lambda draw: f"data/{draw.choice(['cats', 'dogs/old'])}/{draw.getrandbits(128):x}.wav",
    "uuid": lambda draw: uuid.UUID(int=draw.getrandbits(128)),
    "video": lambda draw: "".join(draw.choices(string.ascii_letters + string.digits, k=11)),
    "short hash": lambda draw: f"{draw.getrandbits(48):012x}",
}
BY_CHANCE = {
    "words": lambda draw: " ".join(draw.choices(WORDS, k=2)),
    "code": lambda draw: f"https://example.com/products/item-{draw.randrange(10**5):08}.html",
    "catalogue": lambda draw: f"{random.Random(draw.randrange(300)).getrandbits(64):x}",
    "time": lambda draw: (
        f"2020-01-01T{draw.randrange(24)}:{draw.randrange(60)}:{draw.randrange(60)}"
    ),
}


@pytest.mark.parametrize("kind", [*NAMES, *BY_CHANCE])
def test_a_few_copies_of_short_names_are_found_unless_such_come_by_chance(data, write, kind):
    draw, make = random.Random(0), (NAMES | BY_CHANCE)[kind]
    rows = [f"{make(draw)},{draw.randrange(2)}" for _ in range(1000)]
    is_copied = kind in NAMES
    for name, own in (("train.csv", rows[:700]), ("test.csv", rows[700 - 2 * is_copied :])):
        write(name, "\n".join(["name,label", *own]))
    found = json.loads(data("check", "train.csv", "test.csv", "--json", status=is_copied).stdout)
    assert [one["tag"] for one in found["overlaps"]] == ["test.csv:0", "test.csv:1"] * is_copied


def test_files_are_told_apart_by_their_names(data, write):
    sentence = "the quick brown fox jumps over the lazy dog and runs far away into the woods"
    words = np.random.default_rng(0).choice(sentence.split(), (60, 12))
    lines = [*map(" ".join, words)]
    write("train.txt", "\n".join(lines[:50] + ["Thank you."] * 5))
    write("dev.txt", "\n".join(["Thank you.", *lines[49:]]))
    assert data("check", "train.txt", "dev.txt", status=1).stdout.endswith(
        "1 of the 12 sequences of 'dev' is also in the training data 'train':\n"
        "  'line-1' is 'line-49' there\n"
    )


def test_a_test_file_without_labels_is_compared_too(data, tmp_path):
    pytest.importorskip("pyarrow")
    rows = [",".join(map(str, row)) for row in np.random.default_rng(0).random((40, 10))]
    header = ",".join("abcdefghij")
    (folder := tmp_path / "data").mkdir()
    (folder / "train.csv").write_text("\n".join([f"{header},y", *(f"{r},1" for r in rows[:30])]))
    (folder / "test.csv").write_text("\n".join([header, *rows[28:]]))
    assert len(json.loads(data("check", folder, "--json", status=1).stdout)["overlaps"]) == 2


def test_copies_of_a_picture_are_found_at_another_size(data, write, tmp_path):
    image = pytest.importorskip("PIL.Image")
    for part, seeds in {"train": range(9), "val": range(8, 12)}.items():
        (tmp_path / part / "cat").mkdir(parents=True)
        for seed in seeds:
            pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype="uint8")
            image.fromarray(pixels).save(tmp_path / part / f"cat/{seed}.png")
    sizes = {"train": 12, "val": 8}
    parts = (f"{k}=params.of('FolderDataset', root='{k}', size={n})" for k, n in sizes.items())
    shown = data("check", write("c.py", CONFIG.format(", ".join(parts))), "--json", status=1)
    assert [one["tag"] for one in json.loads(shown.stdout)["overlaps"]] == ["cat/8.png"]
